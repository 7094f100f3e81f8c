"""keep_best and keep_every, on made-up steps."""

import math
import random

import pytest

from slicerl import InputError
from slicerl.checkpoints import store
from slicerl.checkpoints.journal import Journal
from slicerl.checkpoints.manager import FOR_GOOD, TO_BE_SCORED
from slicerl.checkpoints.ranking import check_keep_best
from slicerl.checkpoints.store import Best, Checkpoint
from slicerl.config import settings
from slicerl.types import Problem
from tests.rundir.stored import GOOD, NAN_IN_LEARNER, commit, write

BEST = {"keep_best": "eval_reward", "keep_checkpoints": 1}


def step(journal: Journal, number: int, state=None, **metrics):
    """Makes and saves version `number`."""
    record = {"step": number - 1} | GOOD | metrics
    journal.observe(record)
    journal.write_step(record, [])
    saved = write(journal, number)
    commit(journal, Checkpoint(saved.folder, number, saved.files, state or {TO_BE_SCORED: True}))


def score(journal, version, value, name="reward"):
    journal.write_evaluation({"version": version, "scores": {name: value}})
    journal.settle()


@pytest.mark.parametrize("seed", range(6))
def test_the_best_survives_however_late_its_score_comes_and_wherever_the_run_is_killed(run, seed):
    chance = random.Random(seed)
    scores = {version: chance.choice([0.1, 0.5, 0.7, 0.9, math.nan]) for version in range(1, 9)}
    scored = 0
    for last in (chance.randint(1, 7), 8):
        with run.opened(BEST) as journal:
            journal.begin()
            for version in range(journal.saved_step + 1, last + 1):
                step(journal, version)
                while scored < version and (version == 8 or chance.random() < 0.4):
                    scored += 1
                    score(journal, scored, scores[scored])
    finite = {version: value for version, value in scores.items() if value == value}
    top = max(finite, key=finite.get)
    assert store.best(run.history()) == Best(top, "eval_reward", finite[top])
    assert store.choose(run.history(), "best").step == top
    good = max((version for version in finite if version < 8), key=finite.get)
    assert set(run.on_disk()) == {top, good, 7, 8}


def test_a_loss_is_best_where_it_is_lowest(run):
    with run.opened({"keep_best": "eval_loss"}) as journal:
        journal.begin()
        for version, loss in enumerate([3.0, 1.0, 2.0, 2.5], 1):
            step(journal, version)
            score(journal, version, loss, "loss")
    assert (store.best(run.history()).step, run.on_disk()) == (2, [2, 3, 4])


def test_weights_that_prove_diverged_do_not_cost_the_best_before_them(run):
    with run.opened(BEST) as journal:
        journal.begin()
        for version, reward in enumerate([0.8, 0.1, 0.9], 1):
            step(journal, version)
            score(journal, version, reward)
        record = {"step": 3} | GOOD | NAN_IN_LEARNER
        journal.observe(record)
        journal.write_step(record, [])
    assert store.best(run.history()) == Best(1, "eval_reward", 0.8)


def test_a_resume_that_forgets_the_settings_removes_nothing_that_they_kept(run):
    with run.opened(BEST) as journal:
        journal.begin()
        for version, reward in enumerate([9, 1, 1], 1):
            step(journal, version, {FOR_GOOD: version == 2, TO_BE_SCORED: True})
            score(journal, version, reward)
    run.train(range(3, 7), saves=[5, 6, 7], changes={"keep_checkpoints": 1})
    assert {1, 2} <= set(run.on_disk())
    assert 3 not in run.on_disk()


def test_scores_of_another_evaluation_set_are_ranked_apart(run, monkeypatch):
    for first, rewards in ((1, [0.9, 0.8]), (3, [0.2, 0.1, 0.1])):
        monkeypatch.setattr("tests.rundir.stored.BASIS", {"problems": str(first), "grader": "g"})
        with run.opened(BEST) as journal:
            journal.begin()
            for version, reward in enumerate(rewards, first):
                step(journal, version)
                score(journal, version, reward)
    assert (store.best(run.history()).step, run.on_disk()) == (3, [1, 3, 4, 5])


def test_a_save_of_the_starting_weights_hides_no_loss_of_work_and_blocks_no_start(run):
    with run.opened(BEST) as journal:
        journal.begin()
        write(journal, 0)  # Cut off before its marker.
    assert run.resumes_from() == 0
    with run.opened(BEST) as journal:
        journal.begin()
        commit(journal, write(journal, 0))
        step(journal, 1)
    run.file(1, "checkpoint.json").unlink()
    with pytest.raises(InputError, match="no sound checkpoint"):
        run.resumes_from()


def test_a_run_with_no_best_says_why(run, caplog):
    run.train(range(2), saves=[2])
    with pytest.raises(InputError, match=r"without keep_best\.\n.*--step 2"):
        store.choose(run.history(), "best")
    run.train(range(2, 3), saves=[3], changes={"keep_best": "eval_env/rihgt"})
    assert "keep_best is eval_env/rihgt, but there is no such metric" in caplog.text
    with pytest.raises(InputError, match="none has a score of eval_env/rihgt"):
        store.choose(run.history(), "best")


@pytest.mark.parametrize(
    ("metric", "sets", "said"),
    [
        ("eval_reward", [""], None),
        ("env/right", [], None),
        ("eval/hard/pass@4", ["easy", "hard"], None),
        ("eval_rewrd", [""], "Did you mean eval_reward?"),
        ("eval_reward", [], "evaluates nothing"),
        ("eval/hrad/reward", ["easy", "hard"], "eval/hard/reward"),
        ("eval_pass@8", [""], "eval.samples is 4"),
    ],
)
def test_a_metric_that_the_run_will_not_have_is_refused(metric, sets, said):
    config = settings.build({"keep_best": metric, "eval.samples": 4})
    held_out = [Problem(name, [], eval_set=name) for name in sets]
    errors = list(map(str, check_keep_best(config, held_out)))
    assert [said in error for error in errors] == ([] if said is None else [True])


def test_forgotten_settings_remove_neither_an_unmarked_nor_an_unscored_checkpoint(run):
    run.train(range(2), saves=[2])
    with run.opened(BEST | {"keep_every": 2}) as journal:
        journal.begin()
        for version in (3, 4, 5):
            step(journal, version, {TO_BE_SCORED: version == 3})
    with run.opened({"keep_checkpoints": 1}) as journal:
        journal.begin()
    assert run.on_disk() == [2, 3, 4, 5]
