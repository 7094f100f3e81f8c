"""Files in block-scaled FP8. tests/model holds a model of them against transformers."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from slicerl.checkpoints.export import export
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.weights.source import resolve
from tests import runs, tiny, tiny_families

# It divides no matrix of the tiny models evenly.
BLOCK = 7, 5
FP8 = {"quant_method": "fp8", "weight_block_size": list(BLOCK)}


def quantised(folder, variant, scale_type=np.float32):
    """Writes a model with its projections in FP8, and returns its tensors and their true values."""
    config = tiny.make_config(variant)
    tensors, random = tiny_families.make_weights(config), np.random.RandomState(0)
    true = dict(tensors)
    for name in [name for name in tensors if "_proj" in name]:
        values = random.normal(0, 9, tensors[name].shape).astype(ml_dtypes.float8_e4m3fn)
        *experts, rows, columns = values.shape
        blocks = -(-rows // BLOCK[0]), -(-columns // BLOCK[1])
        scales = random.uniform(0.01, 0.1, (*experts, *blocks)).astype(scale_type)
        tensors |= {name: values, f"{name}_scale_inv": scales}
        spread = np.kron(scales.astype(np.float32), np.ones(BLOCK, np.float32))
        true[name] = values.astype(np.float32) * spread[..., :rows, :columns]
    tiny.make_model(folder, variant)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8}))
    save_file(tensors, folder / "model.safetensors")
    return tensors, true


def source_of(folder):
    return resolve(ModelConfig(name=str(folder)))


@pytest.mark.parametrize("scale_type", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("variant", ["qwen3_moe", "qwen3_5_moe", "minimax_m2"])
def test_any_part_of_any_tensor_is_that_of_the_widened_model(variant, scale_type, tmp_path):
    _, true = quantised(tmp_path / "fp8", variant, scale_type)
    tiny.make_model(tmp_path / "wide", variant)
    save_file(true, tmp_path / "wide/model.safetensors")
    found, wanted = (source_of(tmp_path / name).tensors() for name in ("fp8", "wide"))
    random = np.random.RandomState(1)
    for name, tensor in wanted.items():
        part = tuple(slice(*sorted(random.choice(size + 1, 2, False))) for size in tensor.shape)
        for index in (slice(None),), part:
            np.testing.assert_array_equal(found[name][index], tensor[index], err_msg=name)


def test_other_scales_make_another_model(tmp_path):
    tensors, _ = quantised(tmp_path, "qwen3")
    before = source_of(tmp_path).fingerprint
    tensors["model.layers.1.mlp.up_proj.weight_scale_inv"] *= 2
    save_file(tensors, tmp_path / "model.safetensors")
    assert source_of(tmp_path).fingerprint != before


def test_scales_that_are_missing_misshapen_or_unannounced_are_refused(tmp_path):
    tensors, _ = quantised(tmp_path, "qwen3")
    name = "model.layers.1.mlp.up_proj.weight_scale_inv"
    scales = tensors.pop(name)
    for changed, message in (
        (tensors, r"quantised tensors: model.layers.1.mlp.up_proj.weight \(float8"),
        (tensors | {name: scales[1:]}, rf"{name} is \(9, 7\) and not \(10, 7\)"),
    ):
        save_file(changed, tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=message):
            source_of(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(tiny.make_config("qwen3")))
    with pytest.raises(InputError, match="has no place for"):
        source_of(tmp_path)


@pytest.mark.slow
def test_an_export_is_wide_with_its_draft_layer_and_names_no_code_that_it_lacks(tmp_path):
    model = tiny.make_model(tmp_path / "model", "deepseek_v3_fp8", auto_map={"AutoConfig": "a.B"})
    given = runs.values(model, tmp_path, steps=1, env__eval=None)
    runs.train(given)
    export(given["run_dir"], f"{tmp_path}/export", "bfloat16")
    config = json.loads((tmp_path / "export/config.json").read_text())
    assert not {"quantization_config", "auto_map"} & config.keys()
    (before,), (after,) = (
        source_of(folder).stored_model().carried.values() for folder in (model, tmp_path / "export")
    )
    whole = (slice(None),)
    np.testing.assert_array_equal(after[whole], before[whole].astype(ml_dtypes.bfloat16))
