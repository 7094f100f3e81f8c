"""The published layouts of experts and wrapped models: loading them, and exporting them again."""

import json
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import slicerl
from slicerl.checkpoints.export import export
from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import build_mesh
from slicerl.errors import InputError
from slicerl.model.skeleton import Skeleton
from slicerl.weights import pieces, shards
from slicerl.weights.tensor_file import StorageFile
from tests import engines, tiny
from tests.checkpoints.handmade import run_with

LAYOUTS = ["qwen3_moe", "granitemoe", "gpt_oss", "gpt_oss_mxfp4", "qwen3_5_moe", "gemma3"]


def stored(folder):
    return load_file(f"{folder}/model.safetensors")


def rewritten(model, change):
    save_file(change(stored(model)), f"{model}/model.safetensors")
    return model


@pytest.mark.parametrize("variant", ["qwen3_moe", "gpt_oss_mxfp4", "qwen3_5_moe_text"])
def test_experts_load_exactly_onto_a_mesh(variant, tmp_path):
    job = engines.make_job(tiny.make_model(tmp_path, variant, dtype=ml_dtypes.bfloat16))
    model = slicerl.load_model(tmp_path, build_mesh(jax.devices(), MeshShape(1, 2, 2)))
    skeleton = Skeleton(job.architecture, stacked=True)
    arrays = [leaf for leaf in jax.tree.leaves(model) if isinstance(leaf, jax.Array)]
    weights = dict(zip(skeleton.leaves, arrays, strict=True))
    experts = next(array for name, array in weights.items() if ".experts.up_proj.weight" in name)
    assert experts.addressable_shards[0].data.size == experts.size // 4
    local = shards.local_shards(weights, skeleton.leaves)
    held = engines.read_all(pieces.Tensors((piece, array.__getitem__) for piece, array in local))
    np.testing.assert_equal(
        held, {n: a.astype(np.float32) for n, a in engines.file_weights(job).items()}
    )


@pytest.mark.parametrize("variant", ["qwen3_moe", "granitemoe", "gpt_oss_mxfp4"])
def test_reading_one_expert_fetches_no_other(variant, tmp_path, monkeypatch):
    job = engines.make_job(tiny.make_model(tmp_path, variant))
    tensor = next(
        t for name, t in job.source.tensors().items() if ".experts.up_proj.weight" in name
    )
    fetched = []
    read = StorageFile.read
    monkeypatch.setattr(StorageFile, "read", lambda f, a, b: fetched.append(b - a) or read(f, a, b))
    expert = tensor[(slice(2, 3),)]
    assert 0 < sum(fetched) <= expert.nbytes


@pytest.mark.parametrize("variant", LAYOUTS)
def test_an_export_has_the_originals_layout_and_the_rest_unchanged(variant, tmp_path):
    model = tiny.make_model(tmp_path / "model", variant)
    Path(model, "preprocessor_config.json").write_text("{}")
    later = tiny.make_model(tmp_path / "later", variant, seed=1)
    trained = engines.file_weights(engines.make_job(later))
    export(run_with(model, trained, tmp_path), f"{tmp_path}/out")

    exported = engines.make_job(f"{tmp_path}/out")
    assert exported.architecture == engines.make_job(model).architecture
    np.testing.assert_equal(engines.file_weights(exported), trained)
    assert "quantization_config" not in json.loads(exported.source.files["config.json"])
    carried = exported.architecture.files.carried
    assert Path(tmp_path, "out/preprocessor_config.json").exists() == bool(carried)
    if variant != "gpt_oss_mxfp4":
        rest = {name: array for name, array in stored(model).items() if name.startswith(carried)}
        assert bool(rest) == bool(carried)
        np.testing.assert_equal(stored(tmp_path / "out"), stored(later) | rest)


def test_a_wrapper_keeps_its_spelling_and_the_type_of_its_tower(tmp_path):
    def respelt(tensors):
        names = (name.replace("language_model.model.", "language_model.") for name in tensors)
        return {f"model.{name}": array for name, array in zip(names, tensors.values(), strict=True)}

    model = rewritten(tiny.make_model(tmp_path / "model", "gemma3"), respelt)
    run_dir = run_with(model, engines.file_weights(engines.make_job(model)), tmp_path)
    export(run_dir, f"{tmp_path}/out", "float16")
    types = {name: array.dtype.name for name, array in stored(tmp_path / "out").items()}
    assert types == {n: "float16" if "language" in n else "float32" for n in stored(model)}

    tiny.make_model(model, "gemma3", seed=1)
    with pytest.raises(InputError, match="has changed since the run"):
        export(run_dir, f"{tmp_path}/again")


def test_experts_export_without_their_base_model(tmp_path):
    model = tiny.make_model(tmp_path / "model", "granitemoe")
    original = stored(model)
    run_dir = run_with(model, engines.file_weights(engines.make_job(model)), tmp_path)
    shutil.rmtree(model)
    export(run_dir, f"{tmp_path}/out")
    np.testing.assert_equal(stored(tmp_path / "out"), original)


def test_a_wrapped_qwens_adapter_names_its_modules_for_both_classes(tmp_path):
    model = tiny.make_model(tmp_path / "model", "qwen3_5")
    stem = "layers.0.mlp.up_proj"
    outputs, inputs = stored(model)[f"model.language_model.{stem}.weight"].shape
    down, up = np.ones((2, inputs), np.float32), np.ones((outputs, 2), np.float32)
    adapters = {f"model.{stem}.lora_A.weight": down, f"model.{stem}.lora_B.weight": up}
    run_dir = run_with(model, adapters, tmp_path, **{"learner.lora_rank": 2})
    export(run_dir, f"{tmp_path}/out", adapter=True)
    config = json.loads(Path(tmp_path, "out/adapter_config.json").read_text())
    assert config["target_modules"] == [f"model.language_model.{stem}", f"model.{stem}"]
    saved = load_file(tmp_path / "out/adapter_model.safetensors")
    for module in config["target_modules"]:
        np.testing.assert_equal(saved[f"base_model.model.{module}.lora_B.weight"], up)


def test_a_wrappers_adapter_names_the_text_models_modules_alone(tmp_path):
    model = tiny.make_model(tmp_path / "model", "gemma3")
    stem = "layers.{}.self_attn.q_proj"
    adapters = {}
    for layer in 0, 1:
        adapters[f"model.{stem.format(layer)}.lora_A.weight"] = np.ones((2, 32), np.float32)
        adapters[f"model.{stem.format(layer)}.lora_B.weight"] = np.ones((64, 2), np.float32)
    run_dir = run_with(model, adapters, tmp_path, **{"learner.lora_rank": 2})
    export(run_dir, f"{tmp_path}/out", adapter=True)
    modules = [f"model.language_model.{stem.format(layer)}" for layer in (0, 1)]
    assert (
        json.loads(Path(tmp_path, "out/adapter_config.json").read_text())["target_modules"]
        == modules
    )
    assert f"base_model.model.{modules[1]}.lora_B.weight" in load_file(
        tmp_path / "out/adapter_model.safetensors"
    )


@pytest.mark.parametrize(
    ("variant", "name", "array", "named"),
    [
        ("qwen3_moe", "model.layers.1.mlp.experts.3.up_proj.weight", None, "lack"),
        ("qwen3_moe", "model.layers.1.mlp.experts.4.up_proj.weight", np.ones(1), "no place"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight", np.ones(1), "shapes"),
        ("qwen3_5", "model.audio.weight", np.ones(1), "no place"),
        (
            "gpt_oss",
            "model.layers.0.mlp.experts.down_proj",
            np.ones((4, 32, 32), np.uint8),
            "quantised",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_under_its_name_in_the_file(
    variant, name, array, named, tmp_path
):
    def changed(tensors):
        return {n: a for n, a in (tensors | {name: array}).items() if a is not None}

    with pytest.raises(InputError, match=f"{named}.*{name}"):
        engines.make_job(rewritten(tiny.make_model(tmp_path, variant), changed))
