"""Arrays and weights in 8 bits, against NumPy."""

import haliax as hax
import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from slicerl.devices.mesh import AXES
from slicerl.kernels.gpu.quantized import QuantizedMatmuls
from slicerl.kernels.quantization import DTYPES, Quantized, QuantizedLinear, quantize
from slicerl.model.skeleton import Skeleton
from slicerl.weights import loading, pieces, shards
from slicerl.weights.quantized import load_quantized, quantize_weights
from tests import engines, tiny
from tests.kernels.helpers import slow

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("float8", 448)])
def test_each_entry_goes_to_the_nearest_value_of_its_rows_scale(name, largest):
    x = np.random.RandomState(0).normal(size=(5, 64)) * np.array([[1e-6], [1], [300], [0], [1]])
    x[4, 3] = -1000
    found = jax.jit(quantize, static_argnums=1)(x.astype(np.float32), DTYPES[name])
    assert found.values.dtype == DTYPES[name]
    scale = np.asarray(found.scale, np.float64)[:, None]
    np.testing.assert_allclose(scale[:, 0] * largest, np.abs(x).max(1), rtol=1e-6, atol=1e-19)
    grid = np.arange(256, dtype=np.uint8).view(DTYPES[name]).astype(np.float64)
    nearest = np.nanmin(np.abs((x / scale)[..., None] - grid), -1)
    np.testing.assert_allclose(np.abs(x - found.widened("float32")) / scale, nearest, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "tokens", "chips"),
    [("int8", 3, 1), ("int8", 70, 2), ("float8", 3, 2), ("float8", 70, 1)],
)
def test_a_gpus_linear_layer_rounds_its_tokens_only_if_they_are_many_and_in_float8(
    name, tokens, chips
):
    random = np.random.RandomState(0)
    # Each entry is near a value of float8, so that none lies between two.
    rounded = random.normal(0, 60, (2, tokens, 288)).astype(ml_dtypes.float8_e4m3fn).astype(float)
    scaled = rounded * random.uniform(0.98, 1.02, rounded.shape)
    rounded[..., 0] = scaled[..., 0] = 448
    scale = random.lognormal(0, 3, (2, tokens, 1))
    x = scaled * scale
    weight = quantize(random.normal(size=(48, 288)), DTYPES[name])
    bias = random.normal(size=48)
    inner, out = hax.make_axes(heads=2, head_size=144), hax.Axis("embed", 48)
    values = hax.named(weight.values.reshape(48, 2, 144), (out, *inner))
    scales = hax.named(weight.scale, out)
    linear = QuantizedLinear(values, hax.named(bias, out), inner, out, weight_scale=scales)
    inputs = hax.named(x.reshape(2, tokens, 2, 144), ("batch", "position", *inner))
    mesh = engines.make_kernels("gpu", chips, chips).mesh
    matmuls = QuantizedMatmuls(mesh, interpret=True, least_float8_weights=1)
    found = jax.jit(matmuls.dense)(linear, inputs).array

    seen = rounded if (name, tokens) == ("float8", 70) else scaled
    wanted = seen @ np.asarray(weight.widened("float32")).T + bias / scale
    np.testing.assert_allclose(found / scale, wanted, rtol=1e-5, atol=0.1)


@pytest.mark.parametrize("name", DTYPES)
def test_a_head_that_no_tile_divides_is_lowered_for_cuda(name):
    h100 = AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    mesh = AbstractMesh((1, 1, 2), AXES, (AxisType.Auto,) * 3, abstract_device=h100)
    shapes = (8, 2880), (49155, 2880), (49155,)
    hidden, *weight = map(jax.ShapeDtypeStruct, shapes, ["bfloat16", DTYPES[name], "float32"])
    traced = jax.jit(QuantizedMatmuls(mesh, interpret=False).head).trace(hidden, Quantized(*weight))
    assert "widening_matmul" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("family", "name"), [("gpt_oss", "float8"), slow("qwen3_5_moe_text", "int8")]
)
def test_a_learners_mesh_and_a_samplers_files_give_the_same_bits(family, name, tmp_path):
    job = engines.make_job(tiny.make_model(tmp_path, family))
    files = pieces.from_model_files(job.source.tensors())

    leaves = Skeleton(job.architecture, stacked=True, quantize=name).leaves
    wide = Skeleton(job.architecture, stacked=True).leaves
    mesh = engines.make_kernels("xla", 2, 2).mesh
    masters = loading.load(
        files, wide, shards.abstract(wide.values(), mesh, np.dtype("f"), fsdp=True)
    )

    def published(masters):
        return quantize_weights(jax.tree.map(lambda w: w.astype(BFLOAT16), masters), leaves)

    sent = jax.jit(published)(masters)

    separate = Skeleton(job.architecture, stacked=False, quantize=name).leaves
    mesh = engines.make_kernels("xla", 1, 2).mesh
    targets = {}
    for leaf in separate.values():
        targets |= shards.abstract([leaf], mesh, leaf.dtype or BFLOAT16, fsdp=False)
    loaded = load_quantized(files, separate, targets, BFLOAT16)

    assert sum(len(leaf.tensor_names) for leaf in leaves.values()) == len(loaded)
    for leaf in leaves.values():
        layers = np.asarray(sent[leaf.name]) if leaf.stacked else [np.asarray(sent[leaf.name])]
        for tensor, layer in zip(leaf.tensor_names, layers, strict=True):
            assert loaded[tensor].dtype == layer.dtype == targets[tensor].dtype
            assert np.asarray(loaded[tensor]).tobytes() == layer.tobytes(), tensor
    narrow = {tensor for tensor, array in loaded.items() if array.dtype == DTYPES[name]}
    matrices = {tensor for tensor in loaded if tensor.endswith("proj.weight")}
    assert narrow >= matrices
    assert loaded["model.embed_tokens.weight"].dtype == np.int8
    assert not any("norm" in tensor or "router" in tensor for tensor in narrow)
