import json
from collections import Counter

import pytest

import slicerl
from slicerl import Lesson, Mixture
from slicerl.replay.schedule import Schedule
from slicerl.types import Episode, Group
from tests import runs
from tests.letters import share_of_a

TASK = slicerl.Dataset(train=runs.QUESTIONS[:10], eval=runs.QUESTIONS[10:], grader=share_of_a)


def schedule(mixture, state=None):
    return Schedule(mixture, mixture.problems("train"), 0, 4, state)


def play(plan, steps, **rewards):
    """How many tickets each lesson got, when each of its groups has the given rewards."""
    dealt = Counter()
    for step in steps:
        tickets = plan.tickets(step)
        dealt.update(ticket.problem.lesson for ticket in tickets)
        groups = []
        for ticket in tickets:
            earned = rewards[ticket.problem.lesson]
            groups.append(Group(ticket, [Episode(0, (), [], "stop", reward) for reward in earned]))
        plan.observe(step, groups)
    return dealt


def test_weights_are_exact_shares():
    mixture = Mixture({"a": Lesson(TASK, weight=3), "b": Lesson(TASK)})
    assert play(schedule(mixture), range(10), a=[1, 1], b=[0, 1]) == {"a": 30, "b": 10}


def test_a_lesson_opens_when_another_has_reached_its_threshold_and_stays_open():
    plan = schedule(Mixture({"a": Lesson(TASK), "b": Lesson(TASK, after={"a": 0.9})}))
    assert play(plan, range(5), a=[0, 1]) == {"a": 20}
    assert play(plan, range(5, 8), a=[1, 1]) == {"a": 12}
    assert play(plan, range(8, 18), a=[0, 0], b=[0, 0]) == {"a": 20, "b": 20}


def test_an_adaptive_mixture_favours_what_has_signal_and_its_state_round_trips():
    mixture = Mixture(
        dict.fromkeys(("solved", "hopeless", "learning"), Lesson(TASK)), adaptive=True
    )
    rewards = {"solved": [1, 1], "hopeless": [0, 0], "learning": [0, 1]}
    plan = schedule(mixture)
    play(plan, range(30), **rewards)
    assert play(plan, range(30, 60), **rewards) == {"solved": 10, "hopeless": 10, "learning": 100}

    opened = plan.tickets(60)
    restored = schedule(mixture, json.loads(json.dumps(plan.state())))
    assert restored.tickets(60) == opened
    assert restored.tickets(61) == plan.tickets(61)


@pytest.mark.parametrize(
    ("lessons", "named"),
    [
        (
            {"a": Lesson(TASK, after={"b": 1}), "b": Lesson(TASK, after={"a": 1})},
            "wait for each other",
        ),
        ({"a": Lesson(TASK, after={"c": 1})}, "not a lesson"),
        ({"a": Lesson(TASK, weight=0)}, "weight"),
        ({"a": TASK}, "needs lessons"),
    ],
)
def test_a_mixture_that_cannot_work(lessons, named):
    with pytest.raises(slicerl.InputError, match=named):
        Mixture(lessons)


def test_a_curriculum_logs_each_lesson_and_resumes_exactly(model, tmp_path):
    mixture = Mixture(
        {"first": Lesson(TASK), "second": Lesson(TASK, after={"first": 0.05})}, adaptive=True
    )
    whole, parted = (
        runs.values(model, tmp_path / name, steps=16, env__grader_processes=0) for name in "ab"
    )
    rows = runs.train(whole, mixture).metrics()
    assert "lesson/second/reward" not in rows[2]
    assert rows[-3]["lesson/second/groups"] == rows[-3]["lesson/first/groups"] == 2
    assert rows[-1]["eval_lesson/second/reward"] > rows[0]["eval_lesson/second/reward"]
    runs.train(parted | {"steps": 13}, mixture)
    runs.train(parted, mixture)
    assert runs.final_state(parted["run_dir"]) == runs.final_state(whole["run_dir"])
