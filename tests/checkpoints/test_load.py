"""`slicerl.load_model`, for each kind of name and of mesh."""

import shutil

import haliax as hax
import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from safetensors.numpy import load_file

import slicerl
from slicerl.config import ModelConfig
from slicerl.model.skeleton import Skeleton
from slicerl.weights.source import read_architecture
from tests import runs, tiny
from tests.runs import command

STORED = runs.ROOT / "tests/stored/release-0.1.0"


def arrays_of(model):
    return [leaf for leaf in jax.tree.leaves(model) if isinstance(leaf, jax.Array)]


def assert_holds(model, folder):
    """The model has the weights of a Hugging Face folder, in float32."""
    expected = load_file(f"{folder}/model.safetensors")
    leaves = Skeleton(read_architecture(ModelConfig(name=str(folder))), stacked=True).leaves
    for leaf, array in zip(leaves.values(), arrays_of(model), strict=True):
        stack = np.stack([expected[name] for name in leaf.tensor_names]).astype(np.float32)
        np.testing.assert_array_equal(array, stack.reshape(leaf.shape), strict=True)


def mesh_of(**sizes):
    devices = np.array(jax.devices()[: np.prod(list(sizes.values()))])
    return Mesh(devices.reshape(*sizes.values()), tuple(sizes))


def test_a_folder_loads_in_float32_onto_all_devices(tmp_path):
    tiny.make_model(tmp_path, dtype=ml_dtypes.bfloat16)
    model = slicerl.load_model(tmp_path)
    assert_holds(model, tmp_path)
    head = model.lm_head.weight.array
    assert head.addressable_data(0).size == head.size // jax.device_count()


@pytest.mark.parametrize(
    ("sizes", "parts"),
    [
        ({"replica": 1, "data": 2, "model": 2}, 4),
        ({"model": 2, "replica_dcn": 1, "data": 2}, 4),
        ({"data": 2, "batch": 2}, 2),
        ({"x": 2}, 1),
    ],
)
def test_it_lands_on_the_given_mesh_whichever_is_active(model, sizes, parts):
    mesh = mesh_of(**sizes)
    active = Mesh(np.array(jax.devices()[-2:]), ("other",))
    with jax.set_mesh(active), hax.axis_mapping({"embed": "other", "vocab": "other"}):
        loaded = slicerl.load_model(model, mesh)
    assert_holds(loaded, model)
    assert {array.sharding.mesh for array in arrays_of(loaded)} == {mesh}
    head = loaded.lm_head.weight.array
    assert head.addressable_data(0).size == head.size // parts


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_with_no_mesh_it_lands_on_the_active_one(model, axis_type):
    active = Mesh(np.array(jax.devices()[:2]), ("data",), axis_types=(axis_type,))
    with jax.set_mesh(active):
        loaded = slicerl.load_model(model)
    assert_holds(loaded, model)
    assert {array.sharding.mesh for array in arrays_of(loaded)} == {active}


@pytest.mark.parametrize("name", ["run", "lora-run@3", "derived-run"])
def test_a_run_loads_as_it_is_exported(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    command(capsys, "export", name.partition("@")[0], "exported")
    before = runs.contents(".")
    assert_holds(slicerl.load_model(name, mesh_of(data=1)), "exported")
    assert runs.contents(".") == before


def test_a_wrong_name_is_an_input_error(tmp_path):
    with pytest.raises(slicerl.InputError, match="does not exist"):
        slicerl.load_model(tmp_path / "nowhere")
    with pytest.raises(slicerl.InputError, match="no checkpoint after 7 steps"):
        slicerl.load_model(f"{STORED}/run@7")
    with pytest.raises(slicerl.InputError, match=r"model\.base is set, but .* is a run"):
        slicerl.load_model(STORED / "run", base=STORED / "model")
