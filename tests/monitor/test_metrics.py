import dataclasses

import pytest

from slicerl.checkpoints.ranking import Ranking
from slicerl.config import settings
from slicerl.monitor.alarms import Alarms, check_evaluation, warn_of_weak_scores
from slicerl.monitor.metrics import evaluation, evaluation_record, is_pass, pass_at, step_metrics
from slicerl.monitor.progress import Progress, describe_evaluation
from slicerl.monitor.text import default_keys, format_scores
from slicerl.types import Group, Problem, Ticket
from tests import engines


def episode(reward, finish="stop", **parts):
    return dataclasses.replace(engines.episode([0], [1], [0.0], reward, finish), metrics=parts)


def group(episodes, name, question="?", answer=None, **where):
    problem = Problem(str(name), [{"role": "user", "content": question}], answer, **where)
    return Group(Ticket("eval", 0, 0, problem), tuple(episodes))


def scores(groups, values=None):
    config = settings.build({"alarms.top_reward": 1} | (values or {}))
    record = evaluation_record(0, groups, config)
    warn_of_weak_scores(config, record)
    return record["scores"]


def test_evaluation_scores():
    assert pass_at(2, samples=4, passed=1) == 0.5
    rewards = [[1, 0, 0, 0], [1, 1, 1, None], [0, 0, 0.5, 0.5]]
    found = scores([group(map(episode, row), name) for name, row in enumerate(rewards)])
    assert found["reward"] == 0.5
    assert found["stderr"] == pytest.approx(0.25)
    assert [found[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([1.25 / 3, 0.5, 2 / 3])
    assert found["ungraded"] == 1


@pytest.mark.parametrize(
    ("reward", "top", "passes"),
    [(0.7 + 0.2 + 0.1, 1, 1), (0.999, 1, 0), (1, 2, 0), (2, 2, 1), (0, 0, 1), (-0.5, 0, 0)],
)
def test_a_reply_passes_if_it_has_the_top_reward_up_to_rounding(reward, top, passes):
    assert scores([group([episode(reward)], 0)], {"alarms.top_reward": top})["pass@1"] == passes


def test_a_part_can_decide_a_pass_and_a_warning_offers_it(caplog):
    groups = [group([episode(0.9, right=1, short=0.5), episode(0, "turn_limit")], 0)]
    assert scores(groups, {"eval.pass_metric": "right"})["pass@1"] == 0.5
    assert not caplog.text
    assert scores(groups)["pass@1"] == 0
    assert "--eval.pass_metric right" in caplog.text
    assert "pass@1" not in scores(groups, {"eval.pass_metric": "rigth"})
    assert "'rigth' that eval.pass_metric names. Parts: right, short" in caplog.text


def test_copies_of_a_problem_are_samples_of_it():
    def written(times):
        return [
            group([episode(n % 2)], f"{n}/{copy}", f"{n // 2}?", answer=n)
            for n in range(30)
            for copy in range(times)
        ]

    once, often = scores(written(1)), scores(written(32))
    assert (often["problems"], often["stderr"]) == (30, pytest.approx(once["stderr"]))
    assert often["pass@32"] == 0.5


@pytest.mark.parametrize(("limit_reward", "warns"), [(0, True), (-1, False), (None, False)])
def test_the_turn_limit_is_counted_and_a_warning_says_if_it_pays(caplog, limit_reward, warns):
    episodes = [episode(limit_reward, "turn_limit")] * 6 + [episode(-1, answered=1)] * 2
    groups = [group(episodes, 0)]
    metrics = step_metrics(0, groups)
    assert (metrics["turn_limit"], metrics["episodes"]) == (0.75, 8)
    assert (metrics["env/answered"], metrics["env_episodes/answered"]) == (1, 2)

    alarms = Alarms(settings.build({"env.limit_reward": limit_reward}), True, [])
    learned = {"step": 0, "grad_norm": 1, "trained_tokens": 8, "mismatch_kl": 0, "signal": True}
    for _ in range(3):
        alarms.watch(metrics | learned, groups, 1)
    assert caplog.text.count("env.limit_reward") == warns


def test_every_k_is_over_the_same_problems():
    found = scores([group(map(episode, [1, 1, 1, None]), 0), group(map(episode, [0] * 4), 1)])
    assert [found[f"pass@{k}"] for k in (1, 2, 4)] == [0.5, 0.5, 0.5]


def test_there_is_no_pass_rate_unless_every_top_reward_is_known():
    config = settings.build({})
    wrong = episode(1, accuracy=0, format=1)
    known = dataclasses.replace(episode(2), top_reward=2)
    assert (is_pass(wrong, config), is_pass(known, config)) == (None, True)
    groups = [group([wrong], 0, eval_set="own"), group([known], 1, eval_set="built-in")]
    record = evaluation(0, groups, config)
    assert record["sets"]["built-in"]["pass@1"] == 1
    assert "pass@1" not in record["scores"] | record["sets"]["own"]
    assert "alarms.top_reward" in describe_evaluation(record["scores"])


def held_out(rewards, **where):
    failed = dataclasses.replace(episode(None), error="The grader raised.")
    return [
        group([failed if reward is None else episode(reward)], (number, where), **where)
        for number, reward in enumerate(rewards)
    ]


def test_ungraded_replies_are_counted_beside_the_score(caplog):
    groups = held_out([1, *[None] * 5], lesson="sums")
    note = "1.000 (5 of 6 replies not graded)"
    assert format_scores(scores(groups)) == f"reward {note}, sums {note}"
    assert "cannot count as the best" in caplog.text
    lost = [*held_out([1]), group([], "lost")]
    assert format_scores(scores(lost)) == "reward 1.000 (1 problem left out)"

    caplog.set_level("INFO")
    step = {"step": 0, "step_seconds": 1, "loss": 0.0}
    for played in (groups, groups[1:]):
        Progress(1, live=False).step(step | step_metrics(0, played))
    assert f"reward {note}" in caplog.text and "reward n/a (5 of 5 replies" in caplog.text
    assert default_keys([step_metrics(0, groups)])[1:4] == ["reward", "ungraded", "episodes"]


@pytest.mark.parametrize(
    ("groups", "alarms"),
    [
        (held_out([1, *[None] * 5]), True),
        (held_out([1] * 20, eval_set="a") + held_out([1, None, None, None], eval_set="b"), True),
        (held_out([1, None, None]), False),
        ([*held_out([1]), group([], "lost"), group([], "lost too")], False),
    ],
)
@pytest.mark.parametrize("metric", ["eval_reward", "eval_pass@1"])
def test_a_mostly_ungraded_evaluation_cannot_be_best(groups, alarms, metric):
    config = settings.build({"alarms.top_reward": 1})
    ranking = Ranking(metric)
    ranking.add_evaluation(evaluation(0, held_out([0, 1, None]), config))
    ranking.add_evaluation(evaluation(1, groups, config))
    assert ranking.best([0, 1]) == 0
    assert bool(check_evaluation(config, 1, groups)) == alarms
    assert not check_evaluation(settings.build({"alarms.ungraded_share": 0}), 1, groups)


@pytest.mark.parametrize("metric", ["reward", "lesson/sums/reward"])
def test_a_mostly_ungraded_step_cannot_be_best(metric):
    ranking = Ranking(metric)
    for step, rewards in enumerate([[0, 1], [1, None, None]]):
        ranking.add_step({"step": step} | step_metrics(step, held_out(rewards, lesson="sums")))
    assert ranking.best([1, 2]) == 1
