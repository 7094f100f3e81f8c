import jax
import numpy as np
import pytest

from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import build_mesh
from slicerl.errors import StaleWeightsError
from slicerl.learner.engine import LearnerEngine
from slicerl.sampler import engine as sampler_engine
from slicerl.sampler.engine import SamplerEngine
from slicerl.types import Manifest, Version
from slicerl.weights.device_store import DeviceStore
from tests import engines

FIRST, SECOND, THIRD = (Version(1, step) for step in range(3))


def publish(learner, version, evaluated=None):
    learner.snapshot()
    return Manifest(version, tuple(learner.upload(version, evaluated)))


def start(job, chips, store):
    sampler = SamplerEngine(job, jax.devices()[:chips], store)
    learner = LearnerEngine(job, jax.devices()[:chips], store)
    learner.restore(None)
    return learner, sampler


@pytest.mark.parametrize(
    ("chips", "values"),
    [
        (1, {"learner.freeze": ["model.layers.0.*"]}),
        (4, {"sampling.tensor_parallel": 4, "learner.tensor_parallel": 2}),
        (2, {"sampling.tensor_parallel": 2, "sampling.quantize_weights": "float8"}),
    ],
    ids=["a frozen layer", "copied heads", "8 bits"],
)
def test_every_way_in_gives_the_arrays_of_the_models_files(model, monkeypatch, chips, values):
    def reversed_mesh(devices, shape: MeshShape):  # On a TPU the two meshes' orders may differ.
        return build_mesh(devices[::-1], shape)

    monkeypatch.setattr(sampler_engine, "build_mesh", reversed_mesh)
    job = engines.make_job(model, values)
    expected = engines.make_sampler(job, Manifest(FIRST, ()), chips)._weights
    for store in DeviceStore(), engines.STORE:
        learner, sampler = start(job, chips, store)
        engines.load(sampler, publish(learner, FIRST))
        for array in learner._trained.values():
            array.delete()  # As an update does.
        found = sampler._weights
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            assert found[name].sharding == array.sharding
            assert np.asarray(found[name]).tobytes() == np.asarray(array).tobytes()


def test_only_the_newest_and_the_evaluated_version_stay(model):
    learner, sampler = start(engines.make_job(model), 1, DeviceStore())
    first, second, third = (publish(learner, version, FIRST) for version in (FIRST, SECOND, THIRD))
    engines.load(sampler, third)
    engines.load(sampler, first)
    with pytest.raises(StaleWeightsError):
        sampler.stage(second)
    publish(learner, Version(1, 3))
    with pytest.raises(StaleWeightsError):
        sampler.stage(first)
