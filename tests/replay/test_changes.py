"""Where the order of problems goes on after a change of the data, the mixture or the step."""

import json
import random
import shutil
from collections import Counter

import pytest

from slicerl import Lesson, Mixture
from slicerl.checkpoints.changes import with_first
from slicerl.checkpoints.released import problems_hash
from slicerl.config import settings
from slicerl.replay.changes import Course
from slicerl.rundir.records import read_record_if_any, write_record
from slicerl.types import Group, Problem


class Numbers:
    def __init__(self, numbers, word="q"):
        self._problems = [
            Problem(str(one), [{"role": "user", "content": f"{word} {one}"}]) for one in numbers
        ]

    def problems(self, split):
        return self._problems


class Run:
    """Deals tickets as the learner does, and keeps the schedule's state as a checkpoint does."""

    def __init__(self, folder):
        self.folder = folder
        self.state = None
        self.step = 0

    def train(self, env, width, steps, *, lag=0, extra=0, solved=(), saves=True):
        """Returns the ids that were trained. Each step is given `extra` tickets once it is open."""
        config = settings.build({"run_dir": str(self.folder), "sampling.prompts_per_step": width})
        problems = env.problems("train")
        url = f"{self.folder}/run.json"
        identity = {"data": problems_hash(problems), "prompts_per_step": width}
        write_record(url, with_first(identity, read_record_if_any(url)))
        self.course = Course(config, env, problems)
        self.course.write_problems()
        self.schedule = schedule = self.course.schedule(self.state, self.step)
        trained = []
        for step in range(self.step, self.step + steps):
            for opened in range(step, step + lag + 1):
                schedule.tickets(opened)
            tickets = schedule.tickets_at(step, range(width + extra))
            schedule.drop(one.problem for one in tickets if one.problem.id in solved)
            schedule.observe(step, [Group(one, ()) for one in tickets])
            trained += [one.problem.id for one in tickets]
        if saves:
            self.state = json.loads(json.dumps(schedule.state()))
            self.step += steps
        return trained


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


def ids(numbers, lesson=""):
    return sorted(f"{lesson}{one}" for one in numbers)


def of_lesson(trained, name):
    return [one for one in trained if one.startswith(f"{name}/")]


@pytest.mark.parametrize("lag", [0, 2])
def test_another_width_cuts_the_same_order_into_other_steps(run, tmp_path, lag):
    task = Numbers(range(10))
    trained = run.train(task, 4, 2, lag=lag) + run.train(task, 3, 3, lag=lag)
    trained += run.train(task, 7, 2, lag=lag)
    assert trained == Run(tmp_path / "whole").train(task, 1, 31)
    assert run.schedule.epoch == run.schedule.epoch_at(7) == 3.1


def test_a_pass_goes_on_with_the_problems_that_it_has_not_had(run):
    before = run.train(Numbers(range(10)), 2, 7, lag=2)[10:]
    changed = Numbers(reversed(range(3, 15)))
    to_come = set(ids(range(3, 15))) - set(before)
    after = run.train(changed, 1, 2, lag=2)
    assert run.course.notes == [
        f"The task goes on in pass 2, which has {len(to_come)} of its 12 problems still to come."
    ]
    after += run.train(changed, 1, len(to_come) - 2, lag=2)
    assert sorted(after) == sorted(to_come)
    assert run.course.notes == []
    assert run.schedule.epoch == run.schedule.epoch_at(run.step) == 2
    assert sorted(run.train(changed, 4, 3)) == ids(range(3, 15))


def test_other_problems_with_the_same_ids_begin_a_first_pass(run):
    run.train(Numbers(range(10)), 4, 3)
    assert sorted(run.train(Numbers(range(10), "other"), 5, 2)) == ids(range(10))
    assert run.schedule.epoch == 1


@pytest.mark.parametrize("seed", range(40))
def test_no_problem_is_skipped_or_repeated_wherever_changes_and_crashes_fall(run, seed):
    """Problems 0 to 5 are always there, so in the end each must have come once in every pass."""
    rng = random.Random(seed)
    counts = Counter()
    for _ in range(6):
        task = Numbers([*range(6), *rng.sample(range(6, 20), rng.randrange(6))])
        how = {"lag": rng.randrange(3), "extra": rng.randrange(3)}
        width, steps = rng.randint(1, 7), rng.randint(1, 4)
        lost = run.train(task, width, steps, saves=False, **how)
        assert run.train(task, width, steps, **how) == lost
        counts.update(lost)
    last = Numbers(range(6))
    counts.update(run.train(last, 1, 1))
    counts.update(run.train(last, 1, 6 * 100 - round(6 * run.schedule.epoch)))
    assert [counts[one] for one in ids(range(6))] == [100] * 6


def test_lessons_keep_their_own_order_as_others_come_and_go(run, tmp_path):
    a, b, c = (Lesson(Numbers(range(9), word)) for word in "abc")
    first = run.train(Mixture({"a": a, "b": b}), 2, 4, lag=2)
    second = run.train(Mixture({"a": a, "c": Lesson(c.env, weight=3)}), 4, 3, lag=2)
    assert Counter(one[0] for one in second) == {"a": 3, "c": 9}
    assert sorted(of_lesson(second, "c")) == ids(range(9), "c/")
    third = run.train(Mixture({"b": b, "a": a}), 2, 8, lag=2)
    whole = Run(tmp_path / "whole").train(Mixture({"a": a, "b": b}), 2, 15)
    assert of_lesson(first + second + third, "a") == of_lesson(whole, "a")
    assert of_lesson(first + third, "b") == of_lesson(whole, "b")[:12]


def test_other_weights_hold_from_the_first_step_though_more_were_open(run):
    a, b = (Numbers(range(20), word) for word in "ab")
    before = run.train(Mixture({"a": Lesson(a), "b": Lesson(b)}), 4, 1, lag=2)
    after = run.train(Mixture({"a": Lesson(a, weight=3), "b": Lesson(b)}), 4, 6, lag=2)
    assert Counter(one[0] for one in after[:4]) == {"a": 3, "b": 1}
    assert sorted(of_lesson(before + after, "a")) == ids(range(20), "a/")


def test_a_task_that_becomes_a_lesson_keeps_its_place_and_what_it_has_solved(run):
    task = Numbers(range(8))
    before = run.train(task, 3, 1, solved=ids(range(8)))
    mixture = Mixture({"new": Lesson(Numbers(range(8), "new")), "old": Lesson(task)})
    after = of_lesson(run.train(mixture, 2, 10), "old")
    assert sorted(after[:5]) == sorted(after[5:]) == ids(set(ids(range(8))) - set(before), "old/")


def test_solved_problems_come_back_if_no_others_are_left(run):
    run.train(Numbers(range(8)), 8, 1, solved=["0", "1"])
    assert sorted(run.train(Numbers(range(2)), 2, 1)) == ["0", "1"]


def test_a_rollback_that_upsets_the_count_of_epochs_is_named(run, caplog):
    task = Numbers(range(8))
    run.train(task, 3, 1)
    given = {"run_dir": str(run.folder), "epochs": 2, "sampling.prompts_per_step": 5}
    course = Course(settings.build(given), task, task.problems("train"))
    course.offset = 3 - 5
    course.schedule(run.state, 1)
    assert not caplog.text
    course.schedule(None, 0)
    assert "gone back to before a change" in caplog.text


def test_with_no_list_and_no_transcripts_a_lesson_begins_again_and_says_so(run):
    run.train(Numbers(range(8)), 3, 1)
    shutil.rmtree(run.folder / "problems")
    assert sorted(run.train(Numbers(range(9)), 9, 1)) == ids(range(9))
    assert run.course.notes == ["The task begins the first pass over its 9 problems."]
