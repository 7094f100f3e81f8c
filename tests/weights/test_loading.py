import json
import math
import socket
import subprocess
import sys
import threading
import types
from collections import defaultdict

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from slicerl import storage
from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import build_mesh
from slicerl.model.architecture import EMBEDDING, HEAD
from slicerl.model.skeleton import Skeleton
from slicerl.weights import levanter, loading, pieces, published, shards
from tests import engines, runs, tiny
from tests.weights import hosts, levanter_models


@pytest.mark.slow
def test_each_host_of_a_real_slice_reads_little_more_than_its_own_shards(tmp_path):
    model = tiny.make_model(tmp_path / "model", "tied", **hosts.CONFIG)
    weights = load_file(f"{model}/model.safetensors")
    save_file(weights | {HEAD: weights[EMBEDDING]}, f"{model}/model.safetensors")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        leader = f"127.0.0.1:{probe.getsockname()[1]}"
    source = engines.make_job(model).source
    levanter.write(f"{tmp_path}/whole", source.architecture, source.tensors(), np.dtype("f4"), 0)
    theirs = levanter_models.load(tmp_path / "whole", model)
    levanter_models.save(theirs, tmp_path / "levanter", levanter_models.mesh_of(4, 1))
    words = [sys.executable, "-m", hosts.__name__, model, str(tmp_path), leader]
    started = [
        subprocess.Popen([*words, str(rank)], cwd=runs.ROOT, stdout=subprocess.PIPE, text=True)
        for rank in range(hosts.HOSTS)
    ]
    try:
        outputs = [host.communicate(timeout=400)[0] for host in started]
    finally:
        for host in started:
            host.kill()
    for rank, output in enumerate(outputs):
        costs = json.loads(output.splitlines()[-1])
        shares = {case: round(cost["share"], 3) for case, cost in costs.items()}
        print(shares)
        assert max(shares.values()) <= 1.25, shares
        # Whatever every host holds, such as a norm, the first has saved.
        foreign = [file for file in costs["same mesh"]["opened"] if f"host-{rank}" not in file]
        assert all(file.startswith("host-0") for file in foreign) and len(foreign) <= 3


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    return engines.make_job(tiny.make_model(folder, "tied", vocab_size=67, attention_bias=True))


def targets_of(job, shape, *, is_learner):
    leaves = Skeleton(job.architecture, stacked=is_learner).leaves
    mesh = build_mesh(jax.devices(), MeshShape(*shape))
    return leaves, shards.abstract(leaves.values(), mesh, np.dtype("float32"), fsdp=is_learner)


@pytest.fixture
def four_hosts(monkeypatch):
    """Layouts are chosen as if each device had a host of its own."""
    monkeypatch.setattr(loading, "_host", lambda device: device.id)


@pytest.mark.usefixtures("four_hosts")
@pytest.mark.parametrize(
    ("shape", "is_learner"), [((1, 2, 2), True), ((2, 2, 1), True), ((1, 2, 2), False)]
)
def test_devices_read_whole_rows_and_exchange_them_exactly(job, shape, is_learner):
    leaves, targets = targets_of(job, shape, is_learner=is_learner)
    tensors = pieces.from_model_files(job.source.tensors())
    with jax.set_mesh(build_mesh(jax.devices()[-2:], MeshShape(1, 2, 1))):
        loaded = loading.load(tensors, leaves, targets)
    expected = engines.file_weights(job)
    read = defaultdict(int)
    own = 0
    for name, leaf in leaves.items():
        whole = np.stack([expected[one] for one in leaf.tensor_names]).reshape(leaf.shape)
        np.testing.assert_array_equal(loaded[name], whole)
        assert loaded[name].sharding == targets[name].sharding
        own += loaded[name].addressable_data(0).size
        stored = tensors.boxes(leaf.tensor_names[0])
        row = math.prod(expected[leaf.tensor_names[0]].shape[1:])
        for device, box in loading.choose(leaf, targets[name].sharding, stored).boxes.items():
            read[device] += len(leaf.tensor_names) * pieces.extent(box)[0] * row
    assert max(read.values()) <= 1.02 * own


@pytest.mark.usefixtures("four_hosts")
def test_published_weights_arrive_with_no_program_on_the_mesh(job, monkeypatch):
    leaves, targets = targets_of(job, (1, 2, 2), is_learner=False)
    expected = engines.file_weights(job)
    held = [(pieces.Piece(name, pieces.whole(a.shape)), a) for name, a in expected.items()]
    chunks = tuple(published.to_store(held, engines.STORE))
    monkeypatch.setattr(loading, "_exchange", None)
    loaded = engines.receive(chunks, leaves, targets)
    np.testing.assert_array_equal(loaded[EMBEDDING], expected[EMBEDDING])


def test_requests_overlap_and_only_so_much_is_read_ahead(job, monkeypatch):
    leaves, targets = targets_of(job, (1, 4, 1), is_learner=False)
    tensors = pieces.from_model_files(job.source.tensors())
    monkeypatch.setattr(loading, "_AHEAD_BYTES", 30_000)
    monkeypatch.setattr(loading, "_REQUEST_BYTES", 1000)
    seen = types.SimpleNamespace(requests=0, ahead=0, most_ahead=0)
    lock = threading.Lock()
    together = threading.Barrier(8, timeout=30)
    read = storage.read
    finish = loading._PendingArray.finish

    def reading(url, start, stop):
        with lock:
            seen.requests += 1
            is_early = seen.requests <= together.parties
            seen.ahead += stop - start
            seen.most_ahead = max(seen.most_ahead, seen.ahead)
        if is_early:
            together.wait()
        return read(url, start, stop)

    def finishing(self):
        array = finish(self)
        with lock:
            seen.ahead -= array.nbytes
        return array

    monkeypatch.setattr(storage, "read", reading)
    monkeypatch.setattr(loading._PendingArray, "finish", finishing)
    loaded = loading.load(tensors, leaves, targets)
    largest = max(array.nbytes for array in loaded.values())
    assert seen.ahead == 0
    assert seen.most_ahead <= 30_000 + largest < sum(array.nbytes for array in loaded.values())


def test_only_boxes_that_touch_are_merged():
    square = [((row, row + 2), (column, column + 3)) for row in (0, 2) for column in (0, 3)]
    apart = ((0, 2), (9, 12))
    assert sorted(loading.merged([*square, apart, apart])) == [apart, ((0, 4), (0, 6))]
