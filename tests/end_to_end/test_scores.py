"""Whole runs whose scores would mislead: few grades, no known top, a baseline that is cut off."""

import asyncio
import contextlib

import pytest

import slicerl
from slicerl.checkpoints import store
from slicerl.learner.evaluations import Evaluations
from slicerl.rundir.history import History
from tests import runs
from tests.letters import share_of_a

pytestmark = pytest.mark.slow


def failing_on_held_out(response, answer):
    if answer > 10:
        raise ValueError("no such answer")
    return 1.0 if answer == 10 else share_of_a(response, answer)


def test_a_mostly_ungraded_evaluation_alarms_and_a_resume_repeats_it(model, tmp_path):
    given = runs.values(model, tmp_path, steps=1, keep_best="eval_reward")
    with pytest.raises(slicerl.AlarmError, match=r"3 of its 4 gradings failed.*no such answer"):
        runs.train(given | {"env.grader": f"{__file__}:failing_on_held_out"})
    assert store.best(History.open(given["run_dir"])) is None
    evaluations = runs.train(given).evaluations()
    assert [(one["version"], one["scores"]["ungraded"]) for one in evaluations] == [(0, 0), (1, 0)]


def test_a_wrong_reply_in_the_right_format_is_not_solved(model, tmp_path):
    def accuracy(completions):
        return [0] * len(completions)

    def tidy(completions, trainer_state):
        assert trainer_state.epoch == trainer_state.global_step * 4 / 8
        return [1] * len(completions)

    rows = [{"prompt": row["question"]} for row in runs.QUESTIONS]
    env = slicerl.Dataset(train=rows[:8], eval=rows[8:10], reward_funcs=[accuracy, tidy])
    history = runs.train(runs.values(model, tmp_path, steps=2, learner__algorithm="scalerl"), env)
    assert [(step["reward"], step["solved_problems"]) for step in history.steps()] == [(1, 0)] * 2
    scores = history.evaluations()[-1]["scores"]
    assert scores["reward"] == 1 and "pass@1" not in scores


def test_a_baseline_that_a_stop_cuts_off_is_scored_on_the_resume(model, tmp_path, monkeypatch):
    evaluate = Evaluations._evaluate

    async def stopped_meanwhile(self, *arguments):
        # The evaluation is slow: it outlasts step 0, unless the learner waits for it.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                while not self._training.unsaved.is_set():
                    await asyncio.sleep(0.01)
        self._training.stop.set()
        await evaluate(self, *arguments)

    given = runs.values(model, tmp_path, steps=2, replay__max_lag=2)
    with monkeypatch.context() as patch, pytest.raises(slicerl.RunError, match="Stopped"):
        patch.setattr(Evaluations, "_evaluate", stopped_meanwhile)
        runs.train(given)
    assert [one["version"] for one in runs.train(given).evaluations()] == [0, 2]
