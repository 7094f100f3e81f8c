import math

import numpy as np
import pytest
from scipy import stats

import slicerl
from slicerl.config import settings
from slicerl.envs.dataset import first_of_each
from slicerl.monitor import comparison
from slicerl.monitor.metrics import evaluation, rewards_by_problem
from slicerl.rundir.history import evaluation_metrics
from slicerl.types import Group, Ticket
from tests import engines


def rows(*numbers):
    return [{"question": f"q{number}", "answer": str(number)} for number in numbers]


def played(sets, rewards):
    problems = slicerl.Dataset(eval=sets).problems("eval")
    groups = []
    for problem, reward in zip(problems, rewards, strict=True):
        episode = engines.episode([0], [1], [0.0], reward, "stop")
        groups.append(Group(Ticket("eval", 0, 0, problem), (episode,)))
    return groups


def test_each_set_counts_the_same_whatever_its_size_and_may_share_rows():
    groups = played({"easy": rows(1, 2, 3, 4), "hard": rows(4, 5)}, [1, 1, 1, 0, 0, 0])
    metrics = evaluation_metrics(evaluation(0, groups, settings.build({"alarms.top_reward": 1})))
    assert (metrics["eval/easy/reward"], metrics["eval/hard/reward"]) == (0.75, 0)
    assert metrics["eval_reward"] == metrics["eval_pass@1"] == 0.375
    assert metrics["eval_stderr"] == pytest.approx(stats.sem([1, 1, 1, 0]) / 2)
    assert metrics["eval_problems"] == len(rewards_by_problem(groups)) == 6


def test_a_set_with_no_grade_leaves_the_whole_without_a_score():
    groups = played({"easy": rows(1), "hard": rows(2)}, [1, None])
    assert (
        evaluation(0, groups, settings.build({"alarms.top_reward": 1}))["scores"]["reward"] is None
    )


def test_copies_in_a_set_are_one_problem():
    assert list(rewards_by_problem(played(rows(1, 1, 2), [1, 0, None])).values()) == [0.5, None]


def test_a_limit_holds_for_each_set():
    problems = slicerl.Dataset(eval={"a": rows(1, 2, 3), "b": rows(4, 5, 6)}).problems("eval")
    assert [problem.answer for problem in first_of_each(problems, 2)] == ["1", "2", "4", "5"]


def test_the_faults_of_all_sets_are_named_together():
    with pytest.raises(slicerl.InputError) as refused:
        slicerl.Dataset(eval={"a/b": rows(1), "none": [], "lost": "lost.jsonl"}).problems("eval")
    assert len(refused.value.parts()) == 3


def test_the_error_of_a_difference_is_that_of_a_paired_t_test():
    chance = np.random.default_rng(0)
    before = chance.random(50)
    after = before + chance.normal(0.02, 0.05, 50)
    one = {str(index): value for index, value in enumerate(before)} | {"ungraded": None, "own": 1}
    other = {str(index): after[index] for index in reversed(range(50))} | {"ungraded": 1}
    found = comparison.difference(one, other)
    assert math.isclose(found.mean / found.stderr, stats.ttest_rel(after, before).statistic)
    assert (found.problems, found.better) == (50, (after > before).sum())
