import time
from unittest import mock

import jax
import pytest

from slicerl.cluster.host import BusyClock
from slicerl.worker import progress


@pytest.fixture
def clock_on(monkeypatch):
    made = []
    progress.has_moved()  # Forgets the programs of earlier tests.

    def make(platform):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: platform)
            made.append(BusyClock(jax))
        return made[-1]

    yield make
    for clock in made:
        jax.monitoring.unregister_scalar_listener(clock._on_start)
        jax.monitoring.unregister_event_duration_listener(clock._on_end)


def spin(seconds):
    began = time.process_time()
    while time.process_time() - began < seconds:
        pass


def test_on_an_accelerator_it_runs_during_a_compile_and_only_then(clock_on):
    clock = clock_on("tpu")
    seen = []

    @jax.jit
    def slow_to_trace(x):
        time.sleep(0.1)
        seen.append(clock.seconds())
        return jax.jit(lambda y: y + 1)(x)

    spin(0.02)
    assert clock.seconds() == 0
    slow_to_trace(1.0)
    compiled = clock.seconds()
    assert 0.1 <= seen[0] < compiled
    slow_to_trace(2.0)
    spin(0.02)
    assert clock.seconds() == compiled


def test_on_an_accelerator_it_runs_while_queued_programs_end(clock_on):
    ended = jax.numpy.zeros(1).block_until_ready()
    stuck = mock.Mock(is_ready=lambda: False)
    clock = clock_on("tpu")
    progress.note_queued(ended)
    progress.note_queued(stuck)
    time.sleep(0.05)
    moved = clock.seconds()
    time.sleep(0.05)
    assert clock.seconds() == moved >= 0.05
    stuck.is_ready = lambda: True
    assert clock.seconds() > moved


def test_on_the_cpu_computing_counts(clock_on):
    clock = clock_on("cpu")
    before = clock.seconds()
    spin(0.05)
    assert clock.seconds() - before >= 0.05
