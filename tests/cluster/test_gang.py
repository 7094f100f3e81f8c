"""Halted chips and hung calls, on real Ray actors whose engine does as it is told."""

import asyncio
import contextlib
import pickle
import sys
import threading
import time

import numpy as np
import pytest

from slicerl.cluster.connection import connect
from slicerl.config import ClusterConfig, Config
from slicerl.errors import LostError, RunError
from slicerl.learner.client import LearnerHost
from slicerl.sampler.client import SamplerHost
from tests.cluster.nodes import whole

POLL_SECONDS = 0.1
"""So a call may take a second at least."""
HALTED = (
    "INTERNAL: Core halted unexpectedly: INTERNAL: Accelerator device halted prematurely, perhaps "
    "due to an on-device check-failure."
)


class JaxRuntimeError(RuntimeError):
    pass


class Engine:
    def __init__(self, rank):
        self._rank = rank
        self.compiled = 0.0

    def forward_backward(self, waits=(0, 0), compiles=(0, 0), batch=None, errors=(None, None)):
        if errors[self._rank]:
            raise JaxRuntimeError(errors[self._rank])
        for _ in range(int(compiles[self._rank] / 0.02)):
            time.sleep(0.02)
            self.compiled += 0.02
        threading.Event().wait(waits[self._rank])

    def restore(self, seconds):
        time.sleep(seconds)

    def seconds(self):
        return self.compiled


@pytest.fixture(scope="module")
def hosts():
    with connect(Config(cluster=ClusterConfig(mode="local"))):
        import ray
        import ray.cloudpickle

        from slicerl.cluster.host import Host

        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

        class Pretend(Host):
            def set_rank(self, rank):
                self._who = f"host {rank}"
                self._engine = self._busy_clock = Engine(rank)

        actors = [Pretend.spawn(max_concurrency=4) for _ in range(2)]
        ray.get([actor.set_rank.remote(rank) for rank, actor in enumerate(actors)])
        yield actors


@pytest.fixture
def play(hosts, monkeypatch):
    """Runs a scenario on a gang whose `forward_backward` has always been quick."""
    from slicerl.cluster.gang import Member, RayGang
    from slicerl.cluster.host import HostSpec

    # So short a watchdog would take a busy machine for a frozen process.
    monkeypatch.setattr("slicerl.cluster.gang.watch", lambda *_: asyncio.sleep(0))

    async def main(scenario, patience=1, earlier_calls=9, **settings):
        members = [
            Member(f"host {rank}", actor, HostSpec(rank, 2, rank, 2), patience)
            for rank, actor in enumerate(hosts)
        ]
        cluster = ClusterConfig(watchdog_seconds=POLL_SECONDS, **settings)
        with contextlib.closing(RayGang(members, cluster)) as gang:
            for _ in range(earlier_calls):
                await gang.call(Engine.forward_backward, batch=np.zeros(1000))
            await scenario(gang)

    return lambda scenario, **options: asyncio.run(main(scenario, **options))


def test_a_hung_call_is_noticed_from_the_pace_of_the_earlier_ones(play):
    from slicerl.cluster.calls import HungError

    with pytest.raises(HungError, match=r"host 0 and its peers hung.*for `forward_backward`"):
        play(lambda gang: gang.call(Engine.forward_backward, waits=(0, 15)))


def test_a_first_call_is_hung_once_it_no_longer_compiles(play):
    from slicerl.cluster.calls import HungError

    async def scenario(gang):
        await gang.call(Engine.forward_backward, waits=(2, 0), compiles=(0, 2))
        with pytest.raises(HungError, match="nothing to compile, and no program ended"):
            await gang.call(Engine.forward_backward, waits=(0, 15))

    play(scenario, earlier_calls=0)


def test_slow_calls_with_a_reason_are_no_hangs(play):
    async def scenario(gang):
        for _ in range(3):
            await gang.call(Engine.restore, 0)
        await asyncio.gather(
            gang.call(Engine.restore, 2.5),
            gang.call(Engine.forward_backward, waits=(2.5, 2.5), batch=np.zeros(2_000_000)),
        )

    play(scenario)


def test_a_host_that_waits_for_another_to_compile_is_not_hung(play):
    play(lambda gang: gang.call(Engine.forward_backward, waits=(2.5, 0), compiles=(0, 2.5)))


def test_a_worker_that_has_hung_before_is_given_longer(play):
    play(lambda gang: gang.call(Engine.forward_backward, waits=(2, 2)), patience=4)


def test_the_call_timeout_bounds_every_call(play):
    with pytest.raises(LostError, match=r"hung for cluster\.call_timeout_minutes"):
        play(lambda gang: gang.call(Engine.restore, 4), call_timeout_minutes=0.03)


@pytest.mark.parametrize(
    "message", [HALTED, "FAILED_PRECONDITION: The program continuator has halted unexpectedly."]
)
def test_a_halted_chip_is_a_lost_slice_and_says_which(play, message):
    from slicerl.cluster.calls import SickError

    with pytest.raises(SickError, match="a chip of host 1 halted") as caught:
        play(lambda gang: gang.call(Engine.forward_backward, errors=(None, message)))
    assert message in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).slice_number == 1


@pytest.mark.parametrize(
    "message",
    [
        "INTERNAL: Mosaic failed to compile TPU kernel: unsupported shape cast",
        "FAILED_PRECONDITION: Donation requested for invalid buffer",
        "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm",
    ],
)
def test_an_error_of_the_program_ends_the_run(play, message):
    with pytest.raises(RunError, match=message) as caught:
        play(lambda gang: gang.call(Engine.forward_backward, errors=(message, message)))
    assert not isinstance(caught.value, LostError)


def test_a_sick_slice_is_left_alone_for_a_while_and_so_is_one_that_hung_twice(hosts, monkeypatch):
    from ray.experimental.internal_kv import _internal_kv_list

    from slicerl.cluster import slices as health
    from slicerl.cluster.calls import HungError, SickError
    from slicerl.cluster.inventory import slices_in

    slices = slices_in([*whole("a", "v4-16", 2), *whole("b", "v4-16", 2)], {})
    known = health.SliceHealth()

    def sick():
        known.update(slices)
        names = [one.name for one in slices if known.is_sick(one)]
        marks = [f"{health.SICK_KEY}{name}/0".encode() for name in names]
        assert sorted(_internal_kv_list(health.SICK_KEY)) == marks
        return names

    known.record_failure(slices, LostError("a process was killed"))
    known.record_failure(slices[:1], HungError("once"))
    assert sick() == []
    halt = SickError("halted")
    halt.slice_number = 1
    known.record_failure(slices, halt)
    assert sick() == ["b"]
    known.record_failure(slices[:1], HungError("twice"))
    assert sick() == ["a", "b"]
    monkeypatch.setattr(health, "_QUARANTINE_SECONDS", 0)
    assert sick() == []


def test_the_time_limit_follows_the_usual_call_its_size_and_the_slowest(hosts):
    from slicerl.cluster.gang import CallTimings

    timings = CallTimings()
    for seconds in 500, 4:  # The first compiles.
        timings.record("forward_backward", 100, seconds)
        assert timings.time_limit("forward_backward", 100) is None
    for _ in range(3):
        timings.record("forward_backward", 100, 4)
    assert [timings.time_limit("forward_backward", size) for size in (1, 100, 3000)] == [
        40,
        40,
        1200,
    ]
    assert timings.time_limit("optim_step", 100) is None
    timings.record("forward_backward", 100, 90)
    assert timings.time_limit("forward_backward", 100) == 180


def test_every_paced_method_exists(hosts):
    from slicerl.cluster.gang import PACED

    assert all(hasattr(LearnerHost, name) or hasattr(SamplerHost, name) for name in PACED)
