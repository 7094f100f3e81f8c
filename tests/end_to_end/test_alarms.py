"""Each alarm, with its fault planted in a real run."""

import functools

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import slicerl
from slicerl import cli
from slicerl.checkpoints import store
from slicerl.rundir.history import History
from slicerl.sampler.engine import SamplerEngine
from tests import runs, tiny
from tests.letters import share_of_a


def train(model, folder, grader, **changes):
    given = runs.values(model, folder, **({"steps": 12, "env__grader_processes": 0} | changes))
    return runs.train(given, slicerl.Dataset(train=runs.QUESTIONS, grader=grader))


def alarm(model, folder, grader, **changes):
    """The diagnosis, and after how many steps it came."""
    with pytest.raises(slicerl.AlarmError) as raised:
        train(model, folder, grader, **changes)
    history = History.open(str(folder / "run"))
    assert store.newest(history).step == len(history.steps())
    assert "user: say a" in str(raised.value)
    return str(raised.value), len(history.steps())


def zero(response, answer):
    return 0.0


def saying(folder, characters):
    """A model that says any of `characters`, whatever it is asked. `None` is the stop token."""
    path = f"{tiny.make_model(folder)}/model.safetensors"
    weights = {
        name: np.ones_like(w) if "norm" in name else np.zeros_like(w)
        for name, w in load_file(path).items()
    }
    weights["model.embed_tokens.weight"] += 1
    weights["lm_head.weight"][[tiny.END if c is None else tiny.ids(c)[0] for c in characters]] = 1
    save_file(weights, path)
    return str(folder)


@pytest.mark.parametrize(
    ("characters", "causes"),
    [
        ("0123456789", {"truncated"}),
        ([*"abc", None], {"No answer found"}),
        ("7", {"truncated", "Repetition", "Identical samples"}),
        ([None], {"Identical samples", "No answer found"}),
    ],
)
def test_no_signal_names_its_causes(tmp_path, characters, causes):
    diagnosis, steps = alarm(saying(tmp_path / "model", characters), tmp_path, zero)
    assert steps == 5
    assert "at a reward of 0.000" in diagnosis
    assert {
        c
        for c in ("truncated", "Repetition", "Identical samples", "No answer found")
        if c in diagnosis
    } == causes


def test_replies_that_are_all_masked_are_no_signal_either(tmp_path):
    diagnosis, _ = alarm(
        saying(tmp_path / "model", "ab"), tmp_path, share_of_a, learner__algorithm="dapo"
    )
    assert "learner.mask_truncated" in diagnosis


def test_a_reward_that_collapses_is_an_alarm(model, tmp_path):
    calls = iter(range(10**6))
    _, steps = alarm(
        model, tmp_path, lambda response, answer: len(response) % 2 * (next(calls) < 40), steps=30
    )
    assert 11 <= steps <= 12


def test_failed_gradings(model, tmp_path):
    diagnosis, steps = alarm(model, tmp_path, lambda response, answer: None)
    assert (steps, "96 of the last 96 gradings failed" in diagnosis) == (3, True)


def test_a_gradient_that_is_not_finite(model, tmp_path):
    diagnosis, steps = alarm(
        model, tmp_path, share_of_a, learner__loss=lambda tokens: tokens.logprobs**0.5
    )
    assert (steps, "not finite 2 times" in diagnosis) == (2, True)


@pytest.mark.parametrize("grader", [share_of_a, zero])
def test_a_faulty_transfer_is_caught_after_a_restart_before_it_is_trained_on(
    model, tmp_path, monkeypatch, grader
):
    before = runs.final_state(train(model, tmp_path, grader, steps=2, replay__max_lag=2).run_dir)
    swap = SamplerEngine.swap

    def swap_with_two_layers_mixed_up(self, version):
        swap(self, version)
        arrays = self._weights
        for first in [name for name in arrays if ".0.mlp" in name]:
            second = first.replace(".0.mlp", ".1.mlp")
            arrays[first], arrays[second] = arrays[second], arrays[first]

    monkeypatch.setattr(SamplerEngine, "swap", swap_with_two_layers_mixed_up)
    diagnosis, steps = alarm(model, tmp_path, grader, replay__max_lag=2)
    assert (steps, "Sampler and learner disagree" in diagnosis) == (3, True)
    assert runs.final_state(str(tmp_path / "run")) == before
    assert len(train(model, tmp_path, grader, steps=4, alarms__mismatch_kl=0).steps()) == 4


def capped(top, response, answer):
    return top * min(1.0, 4 * share_of_a(response, answer))


@pytest.mark.parametrize(
    ("grader", "top", "steps"),
    [(functools.partial(capped, 7), None, 50), (lambda response, answer: 1, 1, 7)],
)
def test_a_solved_task_only_warns(model, tmp_path, capsys, grader, top, steps):
    limits = {"alarms__no_signal_steps": 2, "alarms__top_reward": top}
    assert len(train(model, tmp_path, grader, steps=steps, **limits).steps()) == steps
    assert "The task looks solved" in capsys.readouterr().err


def test_alarms_can_be_turned_off(model, tmp_path):
    off = {"alarms__no_signal_steps": 0, "alarms__ungraded_share": 0}
    history = train(
        model, tmp_path, lambda response, answer: None if len(response) % 4 else 0, **off
    )
    assert len(history.steps()) == 12


def test_the_exit_status_is_3(model, tmp_path, capsys):
    given = runs.values(model, tmp_path, steps=20, env__grader="regex:never said", env__eval=None)
    with pytest.raises(SystemExit, match="3"):
        cli.run(["train", *runs.flags(given)])
    err = capsys.readouterr().err
    assert "5 steps in a row had no signal" in err
    assert "Traceback" not in err
