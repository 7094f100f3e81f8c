"""The decoder's logits against torch's, and its weights on their way between meshes."""

import ast
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

import slicerl
from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import build_mesh
from slicerl.model.decoder import PolicyLogits
from slicerl.weights import pieces, published, shards
from tests import engines, oracle, tiny
from tests.engines import file_weights
from tests.model.loaded import MODELS, REFERENCE, load, torchs_logits


@pytest.mark.parametrize("variant", MODELS)
def test_logits_match_transformers(variant, tmp_path):
    job = engines.make_job(tiny.make_model(tmp_path, variant))
    _, skeleton, weights = load(job, (1, 1, 1))
    kernels = engines.make_kernels("xla")
    tokens = REFERENCE["tokens"][None]
    length = tokens.shape[1]

    @jax.jit
    def logits(weights):
        model = skeleton.fill(weights)
        positions = np.arange(length)[None]
        windows = job.architecture.windows
        mixers = kernels.packed_mixers(np.full(tokens.shape, length), positions, length, windows)
        hidden, _ = model.forward(tokens, positions, mixers, kernels)
        policy = PolicyLogits(1, tiny.VOCAB_SIZE, tiny.VOCAB_SIZE, job.architecture.logit_cap)
        return policy(hidden[0, REFERENCE["positions"]] @ model.head_weight.T, None)

    np.testing.assert_allclose(logits(weights), torchs_logits(variant), atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", MODELS)
def test_the_oracle_matches_transformers(variant, tmp_path):
    job = engines.make_job(tiny.make_model(tmp_path, variant))
    logits = oracle.logits(job, file_weights(job), REFERENCE["tokens"])[REFERENCE["positions"]]
    np.testing.assert_allclose(logits, torchs_logits(variant), atol=1e-4, rtol=0)


@pytest.mark.parametrize("active", [None, (1, 2, 2), (1, 2, 1)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 2), (2, 1, 2)])
def test_loading_is_exact_on_any_mesh_under_any_active_mesh(shape, active, tmp_path):
    job = engines.make_job(tiny.make_model(tmp_path, "biased", dtype=ml_dtypes.bfloat16))
    if active:
        with jax.set_mesh(build_mesh(jax.devices()[-np.prod(active) :], MeshShape(*active))):
            _, skeleton, weights = load(job, shape)
    else:
        _, skeleton, weights = load(job, shape)

    mlp = weights["model.layers.*.mlp.up_proj.weight"]
    assert mlp.dtype == np.float32
    assert mlp.addressable_shards[0].data.shape == (2, 64 // shape[2], 32 // shape[1])
    held = engines.read_all(
        pieces.Tensors((p, a.__getitem__) for p, a in shards.local_shards(weights, skeleton.leaves))
    )
    np.testing.assert_equal(
        held, {name: a.astype(np.float32) for name, a in file_weights(job).items()}
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_move_exactly_between_meshes_in_small_chunks(model, dtype):
    job = engines.make_job(model)
    _, stacked, weights = load(job, (1, 4, 1))
    weights = {name: array.astype(dtype) for name, array in weights.items()}
    chunks = published.to_store(
        shards.local_shards(weights, stacked.leaves), engines.STORE, limit=600
    )
    assert max(sum(array.nbytes for array in chunk.handle) for chunk in chunks) <= 600

    mesh, separate, wanted = load(job, (1, 2, 2), stacked=False, fsdp=False)
    targets = shards.abstract(separate.leaves.values(), mesh, jax.numpy.dtype(dtype), fsdp=False)
    moved = engines.receive(chunks, separate.leaves, targets)
    assert all(np.array_equal(moved[name], wanted[name].astype(dtype)) for name in wanted)

    with pytest.raises(slicerl.RunError, match="do not cover"):
        engines.receive(chunks[1:], separate.leaves, targets)


def test_no_call_in_the_source_names_a_device_or_back_end():
    calls = [
        (path.name, node)
        for path in Path(slicerl.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
    ]
    assert sum("jit" in ast.unparse(call.func) for _, call in calls) > 5
    assert [
        name for name, call in calls if {"device", "backend"} & {word.arg for word in call.keywords}
    ] == []
