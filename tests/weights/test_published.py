from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import build_mesh
from slicerl.learner.engine import LearnerEngine
from slicerl.learner.publisher import tensor_parallel_cuts
from slicerl.model.skeleton import Skeleton
from slicerl.types import TPShard, Version
from slicerl.weights import loading, pieces, published, shards
from tests import engines
from tests.engines import LocalStore


class Counting(LocalStore):
    def __init__(self):
        self.fetched = 0

    def get(self, handles):
        self.fetched += sum(array.nbytes for arrays in handles for array in arrays)
        return super().get(handles)


@pytest.fixture(scope="module")
def job(model):
    return engines.make_job(model)


def targets_on(skeleton, shape, fsdp):
    mesh = build_mesh(jax.devices()[: np.prod(shape)], MeshShape(*shape))
    return shards.abstract(skeleton.leaves.values(), mesh, np.dtype("float32"), fsdp=fsdp)


@pytest.mark.parametrize("learner_mesh", [(1, 1, 1), (1, 4, 1), (1, 2, 2)])
def test_a_host_fetches_exactly_the_bytes_that_its_chip_holds(job, learner_mesh):
    files = pieces.from_model_files(job.source.tensors())
    learner = Skeleton(job.architecture, stacked=True)
    weights = loading.load(files, learner.leaves, targets_on(learner, learner_mesh, fsdp=True))
    cuts = tensor_parallel_cuts(learner.leaves.values(), chips=2)
    held = shards.local_shards(weights, learner.leaves)
    chunks = published.to_store(held, LocalStore(), cuts, limit=2000)

    sampler = Skeleton(job.architecture, stacked=False)
    targets = targets_on(sampler, (1, 1, 2), fsdp=False)
    for device in jax.devices()[:2]:
        store = Counting()
        tensors = published.from_store(chunks, store)
        needed = 0
        for name, target in targets.items():
            index = target.sharding.devices_indices_map(target.shape)[device]
            box = sampler.leaves[name].tensor_box(index)
            part = tensors.read(name, box)
            np.testing.assert_array_equal(part, files.read(name, box))
            needed += part.nbytes
        assert store.fetched == needed < 0.6 * 4 * job.architecture.parameters


def test_the_store_gets_the_very_memory_that_the_devices_were_copied_to(model):
    class Uncopied(LocalStore):
        def put(self, arrays):
            assert not any(array.flags.owndata for array in arrays)
            return arrays

    job = engines.make_job(model, {"cluster.rollout_slice": "v6e-4", "sampling.tensor_parallel": 2})
    engine = LearnerEngine(job, jax.devices(), Uncopied())
    engine.restore(None)
    engine.snapshot()
    chunks = engine.upload(Version(1, 0))
    assert TPShard(1, 2) in {chunk.tp_shard for chunk in chunks}
    found = engines.read_all(published.from_store(chunks, LocalStore()))
    np.testing.assert_equal(found, engines.file_weights(job))


def test_a_key_value_head_is_never_split_between_tp_shards(job):
    leaves = Skeleton(job.architecture, stacked=True).leaves.values()
    attention = job.architecture.attention
    assert attention.heads > attention.kv_heads
    cuts = tensor_parallel_cuts(leaves, chips=attention.heads)
    assert cuts["model.layers.0.self_attn.q_proj.weight"].parts == attention.heads
    assert cuts["model.layers.0.self_attn.k_proj.weight"].parts == attention.kv_heads
    assert cuts["model.layers.0.self_attn.o_proj.weight"].dimension == 1


def test_a_worker_with_no_slice_gets_one_tp_shard(job):
    assert {chunk.tp_shard for chunk in engines.Learner(job).publish().chunks} == {TPShard(0, 1)}


def test_an_upload_and_a_save_at_once_each_get_every_shard(job):
    engine = LearnerEngine(job, jax.devices(), LocalStore())
    engine.restore(None)
    renew = jax.jit(lambda weights: jax.tree.map(jax.numpy.negative, weights))
    with ThreadPoolExecutor(1) as thread:
        for _ in range(100):
            # JAX lists an array's shards only once.
            engine._trained = engine._rounded = renew(engine._trained)
            engine.snapshot()
            uploading = thread.submit(engine.upload, Version(1, 0))
            engine.set_aside()
            sent = [array for chunk in uploading.result() for array in chunk.handle]
            kept = [array for piece, array in engine._set_aside if "/" not in piece.name]
            for arrays in sent, kept:
                assert sum(array.size for array in arrays) == job.architecture.parameters
