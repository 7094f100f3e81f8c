"""Each of a learner's hosts gets its own rows, and their routing from where that is kept."""

import asyncio
import pickle
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.faults import EXPERIMENT
from slicerl.algorithms.datums import episode_datums
from slicerl.cluster.buffer import BufferActor
from slicerl.cluster.kept_routing import RoutingStore, _take_records
from slicerl.config import Config, SamplingConfig
from slicerl.devices.hardware import MeshShape
from slicerl.learner.client import LearnerFacts, TeacherClient
from slicerl.learner.packing import RoutingSpan, lay_out
from slicerl.learner.sizes import LearnerSizes, RowLayout
from slicerl.rundir.history import History
from slicerl.types import Episode, KeptRouting, Trace, Version
from tests import runs, tiny
from tests.cluster.pretend import pretend_cluster

HOSTS = 64
LENGTH = 512
PROMPT = 24
TOKEN_SHAPE = 48, 8
LAYOUTS = {
    "plain": (1, 1),
    "rows shared in a host": (4, 1),
    "rows shared by two hosts": (8, 1),
    "layers shared in a host": (1, 4),
    "layers shared by two hosts": (1, 8),
}
"""Sequence and tensor parallelism, on hosts of four chips."""


def hosts_with(parts, model):
    mesh = MeshShape(2, 2 * HOSTS // model, model)
    sizes = LearnerSizes(mesh, (LENGTH,), RowLayout(parts))
    shards = [sorted({(4 * host + chip) // model for chip in range(4)}) for host in range(HOSTS)]
    return [LearnerFacts(sizes, False, tuple(own)) for own in shards]


def routing_of(tokens):
    """A record from which each token can be told."""
    return np.broadcast_to(tokens[:-1, None, None] % 251, (len(tokens) - 1, *TOKEN_SHAPE)).astype(
        np.uint8
    )


def played(groups, lengths):
    """Returns datums of groups of 16, and the hosts' stores with their routing."""
    random = np.random.default_rng(0)
    buffer = BufferActor(Config(sampling=SamplingConfig(prompts_per_step=groups, group_size=16)))
    asyncio.run(buffer.set_learner_hosts([None] * HOSTS))
    stores = [RoutingStore(rank, [], lifetime=1) for rank in range(HOSTS)]
    datums = []
    for index in range(groups):
        prompt = random.integers(0, 10**6, PROMPT, np.int32)
        episodes = []
        for sample in range(16):
            tokens = np.append(
                prompt, random.integers(0, 10**6, lengths(random) - PROMPT, np.int32)
            )
            sampled = np.arange(len(tokens)) >= PROMPT
            record = tuple(np.split(routing_of(tokens), [PROMPT - 1]))
            trace = Trace(tokens, sampled, np.zeros(len(tokens), np.float32), tokens * 0, record)
            episodes.append(Episode(sample, (trace,), [], "stop", 1.0))
        episodes, records = _take_records(episodes, asyncio.run(buffer.keepers(index)))
        for rank, some in records.items():
            stores[rank].keep(Version(1, 0), some)
        for episode in episodes:
            datums += episode_datums(episode, 0, index, advantage=1.0, weight=1.0)
    return datums, stores


def packed_for(datums, hosts):
    sizes = hosts[0].sizes
    shards = [host.data_shards for host in hosts]
    return lay_out(datums, sizes.rows, sizes.lengths, 1, sizes.layout.sequence_parallel, shards)


@pytest.fixture(scope="module")
def full_length():
    return played(64, lambda _: LENGTH)


@pytest.fixture(scope="module")
def uneven():
    return played(20, lambda random: random.integers(PROMPT + 1, LENGTH))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_host_receives_at_most_one_and_a_half_times_its_share(full_length, layout):
    datums, _ = full_length
    hosts = hosts_with(*LAYOUTS[layout])
    packing = packed_for(datums, hosts)
    record_bytes = np.prod(TOKEN_SHAPE)
    for rank, host in enumerate(hosts):
        rows = packing.rows_for(host.data_shards)
        kept = sum(datum.routing.shape[0] for datum in datums if datum.routing.host == rank)
        spans = [span for span in rows.routing.values() if span.record.host != rank]
        fetched = sum(span.stop - span.start for span in spans)
        received = len(pickle.dumps(rows)) + (kept + fetched) * record_bytes
        # Its chips take 45 bytes for each token, and here one for each recorded choice.
        tokens = len(datums) * LENGTH * len(host.data_shards) / host.sizes.mesh.rows
        assert received <= 1.5 * tokens * (45 + record_bytes)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_input_is_on_its_shard_once_with_its_own_routing(uneven, layout):
    datums, stores = uneven
    hosts = hosts_with(*LAYOUTS[layout])
    packing = packed_for(datums, hosts)

    def read(spans):
        return [stores[span.record.host].read_own([span])[0] for span in spans]

    targets = {}
    for host in hosts:
        for number, batch in enumerate(packing.rows_for(host.data_shards).with_routing(read)):
            routing = batch.routing.reshape(*batch.tokens.shape, -1)
            assert (routing == np.where(batch.is_input, batch.tokens % 251, -1)[..., None]).all()
            for shard, target, sequence in zip(
                host.data_shards, batch.target, batch.sequence, strict=True
            ):
                targets[number, shard] = target[sequence > 0]
    trained = np.concatenate([datum.tokens[datum.trained] for datum in datums])
    np.testing.assert_array_equal(np.sort(np.concatenate([*targets.values()])), np.sort(trained))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_datum_gets_its_own_results_also_from_a_teacher_that_was_replaced(uneven, layout):
    datums, _ = uneven
    hosts = hosts_with(*LAYOUTS[layout])

    class Teacher:
        """A token's log-prob is its id. After the first call, the hosts are in another order."""

        async def call(self, method, *args):
            if method.__name__ == "teacher_facts":
                return list(hosts)
            given = [[batch.target for batch in args[0].make(rank)] for rank in range(HOSTS)]
            if hosts[0].data_shards[0]:
                return given
            hosts.reverse()
            return [[0 * target for target in own] for own in given]

    found = asyncio.run(TeacherClient(Teacher()).forward(datums))
    for datum, logprobs in zip(datums, found, strict=True):
        np.testing.assert_array_equal(logprobs, datum.tokens * datum.trained)


def test_a_prompt_whose_routing_is_kept_is_shared_as_far_as_it_was_routed_alike():
    tokens = np.arange(40, dtype=np.int32)
    trace = Trace(tokens, tokens >= 30, tokens * 0.0, tokens * 0, (routing_of(tokens),))
    changed = routing_of(tokens)
    changed[12, 3, 1] += 1
    traces = trace, trace, replace(trace, routing=(changed,))
    buffer = BufferActor(Config())
    asyncio.run(buffer.set_learner_hosts([None]))
    episodes = [Episode(0, traces, [], "stop", 1.0)]
    (episode,), _ = _take_records(episodes, asyncio.run(buffer.keepers(0)))
    datums = episode_datums(episode, 0, 0, advantage=1.0, weight=1.0)
    for some, inputs in (datums[:2], 2 * 39 - 29), (datums, 3 * 39 - 2 * 12):
        (batch,) = lay_out(some, 1, [128], hosts=[[0]]).rows_for([0]).microbatches
        assert batch.is_input.sum() == inputs


def test_records_are_freed_once_no_step_can_use_them():
    store = RoutingStore(0, [], lifetime=2)

    def has(version):
        try:
            return bool(store.read([RoutingSpan(KeptRouting(0, str(version), (1, 1, 1), 0), 0, 1)]))
        except KeyError:
            return False

    def keep(version):
        store.keep(version, {str(version): (np.zeros((1, 1, 1), np.uint8),)})

    for step in range(5):
        keep(Version(1, step))
    assert [has(Version(1, step)) for step in range(5)] == [False, False, True, True, True]
    keep(Version(2, 0))
    assert not has(Version(1, 4))
    keep(Version(1, 9))  # It comes late, from before the rollback.
    assert has(Version(2, 0))


@pytest.mark.slow
def test_two_hosts_replay_kept_routing_and_pass_over_a_damaged_checkpoint(tmp_path, monkeypatch):
    settings = {
        "run_dir": tmp_path / "run",
        "model.name": tiny.make_model(tmp_path / "model", "granitemoe"),
        "checkpoint_every": 1,
        "sampling.prompts_per_step": 3,
        "replay.max_lag": 0,
        "learner.sequence_parallel": 4,
        "learner.updates_per_step": 2,
        "cluster.learner_slice": "v5litepod-4",
        "cluster.rollout_slice": "v6e-1",
    }
    monkeypatch.setenv("FAULT_SIGNALS", str(tmp_path))

    def train(steps):
        command = [*EXPERIMENT, *runs.flags(settings | {"steps": steps})]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stderr

    with pretend_cluster() as pod:
        pod.add_slice("learner", "v5litepod-4", hosts=2)
        pod.add_slice("rollout", "v6e-1")
        assert "not verified" not in train(2)
        (file,) = tmp_path.glob("run/checkpoints/step-00000002-*/host-0001-*.safetensors")
        file.write_bytes(file.read_bytes()[:-4] + b"\x01\x02\x03\x04")
        log = train(3)
    assert log.index("The learner is up") < log.index(f"{file} is damaged")
    assert "Resuming from the checkpoint at step 1." in log
    steps = [step for step in History.open(str(tmp_path / "run")).steps() if step["trained_tokens"]]
    assert steps
    for step in steps:
        assert step["mismatch_kl"] < 1e-8
        assert step["routing_differed"] == 0
