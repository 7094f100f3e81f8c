"""One host of a real multi-process slice on loopback. It prints what each load cost it."""

import json
import sys
from collections import Counter

import jax
import numpy as np

from slicerl import storage
from slicerl.checkpoints import tensors
from slicerl.config import ModelConfig
from slicerl.devices import jax_compat
from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import build_mesh
from slicerl.model.skeleton import Skeleton
from slicerl.weights import loading, pieces, shards, tensor_file
from slicerl.weights.source import resolve
from tests import tiny
from tests.weights.levanter_models import tensorstore_count

HOSTS = 4
DEVICES = 2
CONFIG = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 1001}
CONFIG |= {"num_attention_heads": 8, "num_key_value_heads": 8}
READ = Counter()


def count_reads():
    read = storage.read

    def counting(url, *span):
        data = read(url, *span)
        READ[url, object()] = len(data)
        return data

    storage.read = counting


class Loads:
    def __init__(self, source):
        self._expected = tiny.make_weights(tiny.make_config("tied", **CONFIG))
        self._skeletons = {
            stacked: Skeleton(source.architecture, stacked=stacked) for stacked in (True, False)
        }
        self.costs = {}

    def load(self, case, open_tensors, shape, *, is_learner=True):
        leaves = self._skeletons[is_learner].leaves
        mesh = build_mesh(jax.devices(), MeshShape(*shape))
        targets = shards.abstract(leaves.values(), mesh, np.dtype("float32"), fsdp=is_learner)
        READ.clear()
        before = tensorstore_count("file/bytes_read")
        with jax.set_mesh(jax.sharding.Mesh(jax.local_devices()[:1], "other")):
            weights = loading.load(open_tensors(), leaves, targets)
        READ["tensorstore", None] = tensorstore_count("file/bytes_read") - before
        own = 0
        for name, array in weights.items():
            assert array.sharding == targets[name].sharding
            whole = np.stack([self._expected[one] for one in leaves[name].tensor_names])
            for shard in array.addressable_shards:
                np.testing.assert_array_equal(shard.data, whole.reshape(array.shape)[shard.index])
            own += sum({str(s.index): s.data.nbytes for s in array.addressable_shards}.values())
        opened = sorted({url.rpartition("/")[2] for url, _ in READ if url.endswith("safetensors")})
        self.costs[case] = {"share": READ.total() / own, "opened": opened}
        return shards.local_shards(weights, leaves)


def main(model, folder, leader, rank):
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax_compat.join_hosts(leader, HOSTS, int(rank), "127.0.0.1", 120)
    from jax.experimental import multihost_utils

    # In proportion to this model, as the real sizes are to one of billions of weights.
    tensors._FILE_BYTES = 2**18
    tensor_file._BLOCK_BYTES = 2**12
    tensor_file._OPENING_BYTES = 2**11
    source = resolve(ModelConfig(name=model), streams=True)
    count_reads()
    loads = Loads(source)

    def from_model():
        return pieces.from_model_files(source.tensors())

    def saved(held, name):
        tensors.to_folder(held, f"{folder}/{name}", f"host-{rank}")
        multihost_utils.sync_global_devices(name)
        files = [file for file in storage.names(f"{folder}/{name}") if file.endswith("tensors")]
        return lambda: tensors.from_folder(f"{folder}/{name}", files)

    wide = saved(loads.load("model, learner", from_model, (1, 8, 1)), "wide")
    loads.load("model, sampler", from_model, (1, 1, 8), is_learner=False)
    loads.load("same mesh", wide, (1, 8, 1))
    narrow = saved(loads.load("fewer columns, two replicas", wide, (2, 2, 2)), "narrow")
    loads.load("more columns", narrow, (1, 8, 1))
    loads.load("model, two replicas", from_model, (2, 4, 1))

    chunked = resolve(ModelConfig(name=f"{folder}/levanter", base=model), streams=True)

    def from_levanter():
        return pieces.from_model_files(chunked.tensors())

    loads.load("Levanter, learner", from_levanter, (1, 4, 2))
    loads.load("Levanter, sampler", from_levanter, (1, 1, 8), is_learner=False)
    print(json.dumps(loads.costs))


if __name__ == "__main__":
    main(*sys.argv[1:])
