import dataclasses

import pytest

from slicerl.config import settings
from slicerl.monitor.alarms import Alarms, warn_of_no_pass
from slicerl.monitor.metrics import evaluation_record, pass_at, step_metrics
from slicerl.types import Group, Problem, Ticket
from tests import engines


def episode(reward, finish="stop", **parts):
    return dataclasses.replace(engines.episode([0], [1], [0.0], reward, finish), metrics=parts)


def group(episodes, name, question="?", answer=None):
    problem = Problem(str(name), [{"role": "user", "content": question}], answer)
    return Group(Ticket("eval", 0, 0, problem), tuple(episodes))


def scores(groups, values=None):
    config = settings.build(values or {})
    record = evaluation_record(0, groups, config)
    warn_of_no_pass(config, record)
    return record["scores"]


def test_evaluation_scores():
    assert pass_at(2, samples=4, passed=1) == 0.5
    rewards = [[1, 0, 0, 0], [1, 1, 1, None], [0, 0, 0.5, 0.5]]
    found = scores([group(map(episode, row), name) for name, row in enumerate(rewards)])
    assert found["reward"] == 0.5
    assert found["stderr"] == pytest.approx(0.25)
    assert [found[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([1.25 / 3, 0.5, 0.5])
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
    assert scores(groups, {"eval.pass_metric": "rigth"})["pass@1"] == 0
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
