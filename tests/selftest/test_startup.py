"""What an engine does with the outcome of its self-test."""

import numpy as np
import pytest

from slicerl.devices.hardware import Hardware
from slicerl.errors import InputError
from slicerl.kernels import xla
from slicerl.selftest import records, startup, trial, tuning
from slicerl.selftest.blocks import with_choices
from slicerl.selftest.startup import trusted
from slicerl.selftest.suite import Suite
from tests.selftest import suites as broken
from tests.selftest.suites import only, suites


@pytest.fixture
def tested(monkeypatch):
    """Stands in for the trials. It lists the kernels tested, and has their set `seconds`."""

    class Tested(list):
        seconds = staticmethod(lambda kernels: 1.0)

    def measure(self, kernels):
        log.append(self.case.kernel)
        seconds = log.seconds(kernels)
        if seconds is None:
            return trial.Measurement(fault="does not compile")
        return trial.Measurement(error=0, piece_error=0, seconds=seconds)

    log = Tested()
    monkeypatch.setattr(trial.Trial, "compile", lambda *_: None)
    monkeypatch.setattr(trial.Trial, "measure", measure)
    return log


def tune(suite, tested, seconds):
    tested.seconds = lambda kernels: seconds.get(kernels.splash_blocks.tile, 1.0)
    return tuning.examine(suite, tuning.Rates(1e12, 1e9))


@pytest.mark.parametrize("kernels", ["xla", "cpu", "gpu", "tpu"])
def test_nothing_is_tested_on_a_cpu(model, kernels, tested):
    for suite in suites(model, kernels):
        assert trusted(suite) is suite.kernels
    assert not tested


def test_a_pass_holds_for_the_same_sizes_and_source(model, cache, tested, monkeypatch):
    for _ in range(2):
        trusted(suites(model)[0])
    assert tested == ["attention", "head"]
    trusted(suites(model, values={"model.dtype": "bfloat16"})[0])
    trusted(suites(model, values={"learner.microbatch_tokens": 384})[0])
    monkeypatch.setattr(records, "_source_hash", lambda: "another")
    trusted(suites(model)[0])
    for damage in b"", b"[1]", b"\xff{":
        for record in cache.rglob("*.json"):
            record.write_bytes(damage)
        trusted(suites(model)[0])
    assert tested == ["attention", "head"] * 7


def test_it_can_be_turned_off(model, cache, tested):
    trusted(suites(model, values={"cluster.self_test": False})[0])
    assert not tested


def test_a_kernel_that_does_not_compile_gives_way(model, cache, caplog):
    suite = only("paged_decoding", *suites(model, broken.DoesNotCompile))
    assert trusted(suite) == with_choices(suite.kernels, {"paged_decoding": "plain"})
    assert "kernel paged_decoding does not compile (NotImplementedError: unsup" in caplog.text
    assert "takes the plain kernel, which costs about" in caplog.text
    assert " ms for a call" in caplog.text


def test_the_run_stops_if_the_plain_kernel_does_not_fit(model, cache, tested, monkeypatch):
    monkeypatch.setattr(startup, "describe", lambda _: Hardware("tpu", 1, 2**20))
    tested.seconds = lambda _: None
    with pytest.raises(InputError, match=r"attention does not compile.*would need about"):
        trusted(suites(model)[0])


def test_the_run_stops_if_the_plain_kernel_fails_too(model, cache, tested):
    tested.seconds = lambda _: None
    with pytest.raises(InputError, match=r"attention does not compile.*plain kernel fails too"):
        trusted(suites(model)[0])


def test_a_reference_that_cannot_run_ends_no_run(model, cache, monkeypatch, caplog):
    monkeypatch.setattr(xla, "_chunked_attention", None)
    suite = only("attention", *suites(model))
    assert trusted(suite) == suite.kernels
    assert "attention could not be checked" in caplog.text
    assert not records.passed(suite, {"attention": "usual"})


def test_a_failure_on_another_host_counts_here(model, cache, tested, monkeypatch):
    others = iter([[0, 0], [0, 1], [0]])  # Its choices, its failures, and those of the plain one.
    monkeypatch.setattr(Suite, "from_all_hosts", lambda _, own: np.array([own, next(others)]))
    suite, _ = suites(model)
    assert trusted(suite) == with_choices(suite.kernels, {"head": "plain"})
    assert records.passed(suite, dict.fromkeys(suite.names, "usual")) == {"attention"}


def test_later_runs_use_the_fastest_sound_blocks(model, cache, tested):
    suite, _ = suites(model, "tpu")
    tune(suite, tested, {256: 0.97})
    assert trusted(suite).splash_blocks.tile == 512
    attention, _ = tune(suite, tested, {256: 0.5, 1024: None})
    assert attention["tried"] == {"usual": 1, "tile=1024": None, "tile=256": 0.5, "heads=2": 1}
    tested.clear()
    assert trusted(suite).splash_blocks.tile == 256
    assert not tested

    longer, _ = suites(model, "tpu", {"learner.microbatch_tokens": 1024})
    tested.seconds = lambda kernels: None if kernels.splash_blocks.tile == 256 else 1.0
    longer = only("attention", longer)
    assert trusted(longer) == longer.kernels


def test_a_repeatable_run_keeps_its_blocks(model, cache, tested, tmp_path):
    (tmp_path / "run.json").touch()
    values = {"run_dir": str(tmp_path), "replay.max_lag": 0}
    suite, _ = suites(model, "tpu", values)
    tune(suite, tested, {256: 0.5})
    assert trusted(suite).splash_blocks.tile == 256
    tune(suite, tested, {1024: 0.5})
    assert trusted(suite).splash_blocks.tile == 256
    lagging, _ = suites(model, "tpu", values | {"replay.max_lag": 1})
    assert trusted(lagging).splash_blocks.tile == 1024
