import asyncio

import pytest

from slicerl.envs.dataset import Dataset
from slicerl.envs.graders import math_answer, weighted_sum
from slicerl.preflight.grader import check_grader
from slicerl.rollout.grading import GradingPool
from slicerl.types import Score
from tests.envs.playing import ROWS


def check(grader, rows=ROWS, timeout=20, **settings):
    env = Dataset(train=rows, grader=grader, **settings)
    errors = asyncio.run(check_grader(env, env.problems("train"), GradingPool(0, timeout).run))
    return [str(error) for error in errors]


@pytest.mark.parametrize(
    "grader", ["math_answer", "exact_match", r"regex:(\d+)", lambda reply, answer: None]
)
def test_the_check_passes_sound_graders(grader):
    assert check(grader) == []


@pytest.mark.parametrize(
    ("grader", "settings", "message"),
    [
        ("math_anwser", {}, "Did you mean math_answer?"),
        ("no_such_package.graders:grade", {}, "ModuleNotFoundError"),
        ("no_such_file.py:grade", {}, "cannot read"),
        ("slicerl.envs.graders:exact_mach", {}, "Did you mean exact_match?"),
        (lambda reply, answer: int(reply) == 3, {}, "raised ValueError"),
        (lambda reply: 1, {}, "raised TypeError"),
        (lambda reply, answer: "1", {}, "returned '1', which is not a number"),
        (lambda *_: Score(1, {"why": "short"}), {}, "part 'why' is 'short', which is not a number"),
        (lambda *_: Score(1, {"judge": {"a": 1}}), {}, "part 'judge' is {'a': 1}"),
        (lambda *_: Score(1, [0.5]), {}, "parts are [0.5], not a dict"),
        ("regex:.*", {}, "gives an empty reply 1"),
        ("math_answer", {"answer_field": None}, "does not accept the gold answer"),
        (
            weighted_sum(a=(1, math_answer)),
            {"rows": [*ROWS, {"question": "a", "answer": "?"}]},
            "'?'",
        ),
    ],
)
def test_the_check_finds_faults(grader, settings, message):
    (error,) = check(grader, **settings)
    assert message in error


def test_the_check_only_warns_of_a_slow_grader(caplog):
    async def slow(response, answer):
        await asyncio.sleep(60)

    assert check(slow, timeout=0.01) == []
    assert "did not answer in time" in caplog.text


def test_the_check_warns_of_a_pattern_that_thinking_would_never_match(caplog):
    assert check("regex:(?s)<think>.*</think>") == []
    assert not caplog.text
    assert check("regex:<think>.*</think>") == []
    assert "Start it with (?s)" in caplog.text
