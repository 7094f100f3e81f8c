"""A reward model's scores, and whole runs that are rewarded by them."""

import asyncio
import dataclasses
import json

import jax
import numpy as np
import pytest

import slicerl
from slicerl.learner.client import TeacherClient
from slicerl.learner.engine import LearnerEngine
from slicerl.learner.reward_model import RewardModel
from slicerl.preflight.reward_model import with_reward_model
from slicerl.types import Episode, Group, Problem, ReplyCredit, Ticket
from tests import engines, reference, runs
from tests.reference import preferences
from tests.runs import command

SCORES = reference.under(reference.load("preferences"), "scores/")
SHORT = {"sampling.max_prompt_tokens": 32, "sampling.max_new_tokens": 8}


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return preferences.make_reward_model(tmp_path_factory.mktemp("scorer"))


def rewarded(model, scorer, episodes, devices=1, **values):
    """The episodes of one group, once a real engine has scored them."""
    values = {name.replace("__", "."): value for name, value in values.items()}
    job = engines.make_job(model, {"env.reward_model": scorer, **SHORT, **values})
    job = with_reward_model(job, None, [], [])
    engine = LearnerEngine(job.teacher, jax.devices()[:devices], engines.STORE)
    engine.restore(None)
    reward_model = RewardModel(job, TeacherClient(engines.InlineGang(engine)))
    group = Group(Ticket("train", 0, 0, Problem("", [])), tuple(episodes))
    return asyncio.run(reward_model.rewarded([group]))[0].episodes


def said(messages, reward=0.0, **fields):
    return dataclasses.replace(Episode(0, (), messages, "stop", reward), **fields)


def scores_of(model, scorer, rows):
    return [one.reward for one in rewarded(model, scorer, [said(row["messages"]) for row in rows])]


@pytest.mark.parametrize(
    ("variant", "devices"),
    [
        ("llama", 1),
        *(pytest.param(name, 1, marks=pytest.mark.slow) for name in SCORES if name != "llama"),
        pytest.param("qwen3", 4, marks=pytest.mark.slow),
    ],
)
def test_the_scores_are_transformers(model, tmp_path, variant, devices):
    scorer = preferences.make_reward_model(tmp_path, variant)
    episodes = rewarded(model, scorer, map(said, preferences.conversations()), devices)
    np.testing.assert_allclose([one.reward for one in episodes], SCORES[variant], atol=2e-5)


def test_a_score_is_a_part_and_episodes_without_one_gain_nothing(model, scorer):
    first, second = preferences.conversations()[:2]
    too_long = [first[0], {"role": "assistant", "content": "b" * 400}]
    episodes = [
        said(first, 1.0, replies=tuple(ReplyCredit(0, 1, 2, 0, 1, False, r) for r in (3.0, None))),
        said(second, None, error="the grader failed"),
        said(too_long, 1.0),
        said(second, 0.0, finish="turn_limit", is_ended_by_limit=True, takes_worst_reward=True),
        # The task graded it, though its reward happens to be that of a limit.
        said(first, 1.0, finish="token_limit"),
        said(first, 1.0, finish="turn_limit", is_ended_by_limit=True),
    ]
    given = {"env__reward_model_weight": -10 / float(SCORES["llama"][0]), "env__limit_reward": 1}
    graded, failed, long, cut, caught, fixed = rewarded(model, scorer, episodes, **given)
    assert (caught.reward, fixed.reward) == (pytest.approx(-9, abs=1e-3), 1)
    assert graded.reward == pytest.approx(-9, abs=1e-3)
    assert cut.reward == min(graded.reward, caught.reward)
    assert graded.metrics == {"task": 1, "reward_model": pytest.approx(SCORES["llama"][0], 1e-4)}
    assert [reply.reward for reply in graded.replies] == [pytest.approx(-7, abs=1e-3), None]
    assert failed == episodes[1]
    assert long.reward is None and "Raise sampling.max_prompt_tokens" in long.error


def test_an_agents_thinking_is_scored_as_if_it_had_stayed_in_its_replies(model, scorer):
    ask, reply = preferences.conversations()[0]
    apart = reply | {"reasoning_content": "hm"}
    within = reply | {"content": f"<think>\nhm\n</think>\n\n{reply['content']}"}
    episodes = rewarded(model, scorer, [said([ask, one] * 2) for one in (apart, within)])
    assert episodes[0].reward == pytest.approx(episodes[1].reward, abs=2e-5)


def test_with_no_grader_it_is_the_reward_of_training_and_of_eval(model, scorer, tmp_path, capsys):
    given = runs.values(model, tmp_path, env__reward_model=scorer, steps=6, eval__samples=8)
    del given["env.grader"]
    history = runs.train(given)
    assert "Its score is the reward" in capsys.readouterr().err
    rows = [row for row in history.rollouts(0) if row["reward"] is not None]
    assert len(rows) > 20 and {tuple(row["metrics"]) for row in rows} == {("reward_model",)}
    expected = scores_of(model, scorer, rows)
    assert [row["reward"] for row in rows] == pytest.approx(expected, abs=2e-5)
    first, last = (record["scores"] for record in history.evaluations())
    assert last["reward"] > first["reward"] + 0.3 and "pass@1" not in last

    result = json.loads(command(capsys, "eval", given["run_dir"], "--json"))
    expected = scores_of(model, scorer, result["examples"])
    assert [row["reward"] for row in result["examples"]] == pytest.approx(expected, abs=2e-5)

    # It is known by its content, and not by its name.
    moved = preferences.make_reward_model(tmp_path / "moved")
    command(capsys, "check", *runs.flags(given | {"env.reward_model": moved}))
    preferences.make_reward_model(tmp_path / "moved", seed=4)
    flags = runs.flags(given | {"env.reward_model": moved})
    assert "reward" in command(capsys, "check", *flags, status=2)
    (tmp_path / "earlier.json").write_text(json.dumps(result))
    words = ["eval", given["run_dir"], "--against", tmp_path / "earlier.json"]
    assert "the reward model" in command(capsys, *words, "--env.reward_model", moved, status=2)


def length(completions, **_):
    return [float(len(completion)) for completion in completions]


@pytest.mark.slow
def test_it_is_added_to_reward_funcs(model, scorer, tmp_path):
    rows = [{"prompt": row["question"]} for row in runs.QUESTIONS]
    given = runs.values(model, tmp_path, steps=1)
    given = {name: value for name, value in given.items() if not name.startswith("env.")}
    given |= {"env.reward_model": scorer, "env.reward_model_weight": 0.5, "env.grader_processes": 0}
    run = slicerl.train(given, slicerl.Dataset(train=rows, reward_funcs=[length]))
    rows = list(runs.History.open(run.run_dir).rollouts(0))
    for row, score in zip(rows, scores_of(model, scorer, rows), strict=True):
        expected = len(row["messages"][-1]["content"]) + 0.5 * score
        assert row["reward"] == pytest.approx(expected, abs=2e-5)
