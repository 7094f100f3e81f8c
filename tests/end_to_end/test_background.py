"""No step waits for a checkpoint, a transcript or an evaluation."""

import asyncio
import shutil
import threading
from pathlib import Path

import pytest

import slicerl
from slicerl import storage
from slicerl.checkpoints import store
from slicerl.checkpoints.manager import CheckpointManager
from slicerl.learner.engine import LearnerEngine
from slicerl.rundir.history import History
from tests import runs
from tests.letters import share_of_a

TASK = slicerl.Dataset(train=runs.QUESTIONS[:10], eval=runs.QUESTIONS[10:], grader=share_of_a)


@pytest.fixture
def updates(monkeypatch):
    """Grows by one with each update."""
    made = []
    optim_step = LearnerEngine.optim_step

    def counted(self, *arguments):
        made.append(optim_step(self, *arguments))
        return made[-1]

    monkeypatch.setattr(LearnerEngine, "optim_step", counted)
    return made


def before_each_write(monkeypatch, listener):
    put = storage.files._put

    def heard(fs, path, *arguments, **options):
        listener(path)
        return put(fs, path, *arguments, **options)

    monkeypatch.setattr(storage.files, "_put", heard)


@pytest.mark.parametrize("slow", ["checkpoints/step-00000002", "rollouts/00000001"])
def test_training_goes_on_during_a_write_and_a_checkpoint_holds_its_own_step(
    model, tmp_path, monkeypatch, updates, slow
):
    def hold(path):
        runs.wait_for(lambda: slow not in path or len(updates) >= 4, seconds=60)

    before_each_write(monkeypatch, hold)
    history = runs.train(runs.values(model, tmp_path / "long", checkpoint_every=2), TASK)
    waits = [row["checkpoint_wait_seconds"] for row in history.steps()]
    assert [wait > 0 for wait in waits] == [False, True, False, True]

    shutil.rmtree(store.newest(history).folder)
    short = runs.train(runs.values(model, tmp_path / "short", steps=2), TASK)
    assert runs.final_state(history.run_dir) == runs.final_state(short.run_dir)


def test_a_kill_at_any_write_loses_only_the_save_under_way(model, tmp_path, monkeypatch):
    given = runs.values(model, tmp_path, checkpoint_every=1, keep_checkpoints=1, eval__every=1)
    given["replay.max_lag"] = 2
    run = Path(given["run_dir"])
    copies = []
    committed = [0]
    one_at_a_time = threading.Lock()
    put = storage.files._put
    remove = storage.remove

    def copying_after(change):
        def changed(*arguments, **options):
            with one_at_a_time:
                change(*arguments, **options)
                markers = run.glob("checkpoints/*/checkpoint.json")
                committed.extend(int(marker.parent.name[5:13]) for marker in markers)
                if (run / "run.json").exists():
                    copy = shutil.copytree(run, tmp_path / str(len(copies)))
                    copies.append((copy, max(committed)))

        return changed

    monkeypatch.setattr(storage.files, "_put", copying_after(put))
    monkeypatch.setattr(storage, "remove", copying_after(remove))
    runs.train(given, TASK)
    monkeypatch.undo()

    assert {step for _, step in copies} == {0, 1, 2, 3, 4}
    for copy, step in copies:
        history = History.open(str(copy))
        checkpoint = CheckpointManager(str(copy), keep=1).choose(history)
        assert (checkpoint.step if checkpoint else 0) == step
        assert [row["step"] for row in history.steps()][:step] == list(range(step))
        assert [record["version"] for record in history.evaluations()][:step] == list(range(step))


class SlowToEvaluate:
    """An evaluation asks for no reply until `is_time()`."""

    def __init__(self, is_time):
        self._is_time = is_time
        self._held_out = {problem.id for problem in TASK.problems("eval")}

    def problems(self, split):
        return TASK.problems(split)

    async def play(self, problem, policy):
        async with asyncio.timeout(60):
            while problem.id in self._held_out and not self._is_time():
                await asyncio.sleep(0.01)
        return await TASK.play(problem, policy)


@pytest.mark.parametrize(("workers", "ahead"), [(1, 3), (2, 6)])
def test_steps_go_on_during_an_evaluation_that_still_sees_its_own_version(
    model, tmp_path, updates, workers, ahead
):
    """A lone worker must keep the evaluated version, which lasts for `max_lag` + 1 steps."""
    changes = {"steps": 6, "replay__max_lag": 2, "cluster__rollout_workers": workers}
    env = SlowToEvaluate(lambda: len(updates) >= ahead)
    history = runs.train(runs.values(model, tmp_path, **changes), env)
    plain = runs.train(runs.values(model, tmp_path / "plain", steps=1), TASK)
    assert history.evaluations()[0]["examples"] == plain.evaluations()[0]["examples"]
    assert max(row["max_lag"] for row in history.steps()) <= 2
