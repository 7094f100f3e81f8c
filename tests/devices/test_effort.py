import time

import jax
import pytest

from slicerl.devices.activity import Effort


@pytest.fixture
def effort_on(monkeypatch):
    made = []

    def make(platform):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: platform)
            made.append(Effort(jax))
        return made[-1]

    yield make
    for effort in made:
        jax.monitoring.unregister_scalar_listener(effort._on_start)
        jax.monitoring.unregister_event_duration_listener(effort._on_end)


def spin(seconds):
    began = time.process_time()
    while time.process_time() - began < seconds:
        pass


def test_on_an_accelerator_it_runs_during_a_compile_and_only_then(effort_on):
    effort = effort_on("tpu")
    seen = []

    @jax.jit
    def slow_to_trace(x):
        time.sleep(0.1)
        seen.append(effort.seconds())
        return jax.jit(lambda y: y + 1)(x)

    spin(0.02)
    assert effort.seconds() == 0
    slow_to_trace(1.0)
    compiled = effort.seconds()
    assert 0.1 <= seen[0] < compiled
    slow_to_trace(2.0)
    spin(0.02)
    assert effort.seconds() == compiled


def test_on_the_cpu_computing_counts(effort_on):
    effort = effort_on("cpu")
    before = effort.seconds()
    spin(0.05)
    assert effort.seconds() - before >= 0.05
