"""Whatever ends a run, its finished steps are saved and its last good checkpoint is safe."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

import slicerl
from slicerl.checkpoints import store
from slicerl.cluster.calls import reporting
from slicerl.rundir.history import History
from tests import runs
from tests.letters import share_of_a

TASK = slicerl.Dataset(train=runs.QUESTIONS, grader=share_of_a)


@pytest.fixture
def given(model, tmp_path):
    return runs.values(model, tmp_path, env__grader_processes=0)


def on_disk(given):
    return sorted(int(path.name[5:13]) for path in Path(given["run_dir"]).glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("rate", "steps"),
    [
        (1e38, 3),  # No step follows the update.
        (1e38, 4),  # The loss stays finite, and the run ends before the alarm.
        (1e38, 9),
        (1e10, 9),  # The sampler's log-probs are NaN.
    ],
)
def test_weights_that_overflow_leave_the_last_good_checkpoint(given, rate, steps, capsys):
    given |= {"checkpoint_every": 1, "keep_checkpoints": 1}
    runs.train(given | {"steps": 2}, TASK)
    assert on_disk(given) == [2]
    good = runs.final_state(given["run_dir"])

    with pytest.raises(slicerl.AlarmError, match="not finite") as alarm:
        runs.train(given | {"steps": steps, "learner.learning_rate": rate}, TASK)
    assert "The last good checkpoint, at step 2, is kept in" in str(alarm.value)
    assert f"learner.learning_rate was 0.01, and is now {rate}" in capsys.readouterr().err
    assert runs.final_state(given["run_dir"]) == good

    history = runs.train(given | {"steps": 3}, TASK)
    assert [start["step"] for start in history.starts.values()] == [0, 2, 2]
    assert np.isfinite([row["loss"] for row in history.steps()]).all()
    assert on_disk(given) == [3]


class Counting:
    """Knows which step is being played. The log of steps may trail it."""

    def __init__(self):
        self.episodes = 0

    @property
    def step(self):
        return (self.episodes - 1) // 32

    def problems(self, split):
        return TASK.problems(split)

    async def play(self, problem, policy):
        self.episodes += 1
        return await TASK.play(problem, policy)


def test_a_last_batch_whose_gradient_is_not_finite_costs_no_step(given):
    env = Counting()

    def advantages(rewards):
        scale = 1e30 if env.step == 3 else 1  # Its norm overflows.
        return scale * (rewards - rewards.mean())

    history = runs.train(given | {"learner.advantages": advantages}, env)
    assert [row["grad_norm"] is None for row in history.steps()] == [False, False, False, True]
    assert store.newest(history).step == 4


def test_a_finished_run_is_mended_from_an_older_checkpoint_and_keeps_its_settings(given, capsys):
    given |= {"checkpoint_every": 2}
    whole = runs.final_state(runs.train(given, TASK).run_dir)
    (shard,) = Path(given["run_dir"]).glob("checkpoints/step-00000004-*/*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-4096] + bytes(4096))
    runs.train(given, TASK)
    assert f"{shard} is damaged" in capsys.readouterr().err
    assert runs.final_state(given["run_dir"]) == whole

    before = runs.contents(given["run_dir"])
    other = slicerl.Dataset(train=runs.QUESTIONS, grader=lambda response, answer: len(response))
    with pytest.raises(slicerl.InputError, match=r'is now "rloo"; the grader has changed'):
        runs.train(given | {"learner.algorithm": "rloo"}, other)
    assert runs.contents(given["run_dir"]) == before


class FailsAfterTwoSteps(Counting):
    def __init__(self, place, error):
        super().__init__()
        self._place = place
        self._error = error

    def _fail_if_due(self, place):
        if place == self._place and self.step == 2:
            raise self._error

    async def play(self, problem, policy):
        reward = await super().play(problem, policy)
        self._fail_if_due("play")
        return reward

    def advantages(self, rewards):
        self._fail_if_due("advantages")
        return rewards - rewards.mean()


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("play", KeyError("mine")),
        ("play", asyncio.CancelledError()),
        ("advantages", KeyError("mine")),
    ],
)
def test_an_error_in_users_code_ends_the_run_after_a_save(given, place, error, capsys):
    failing = FailsAfterTwoSteps(place, error)
    if place == "advantages":
        given["learner.advantages"] = failing.advantages
    with pytest.raises((KeyError, slicerl.RunError), match=r"mine|CancelledError"):
        runs.train(given, failing)
    assert store.newest(History.open(given["run_dir"])).step == 2
    assert "The checkpoint at step 2 is saved" in capsys.readouterr().err


def test_on_ray_a_cancelled_error_is_reported_and_is_no_lost_worker():
    with pytest.raises(slicerl.RunError, match="CancelledError") as raised, reporting("rollout-0"):
        raise asyncio.CancelledError
    assert type(raised.value) is slicerl.RunError
