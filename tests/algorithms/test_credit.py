"""Rewards and roles for each reply, from a played group to the gradient of each token."""

import asyncio
import collections
import dataclasses
import json
import logging
import math
import re
import runpy

import jax
import numpy as np
import openai
import pytest

import slicerl
from slicerl import LearnerConfig, Score
from slicerl.algorithms.advantages import has_advantage, step_advantages
from slicerl.algorithms.credit import has_signal
from slicerl.algorithms.datums import rl_datums, with_advantages
from slicerl.algorithms.losses import LossInputs, policy_loss
from slicerl.algorithms.presets import PRESETS, Algorithm
from slicerl.config import Config
from slicerl.envs.graders import weighted_sum
from slicerl.errors import AlarmError
from slicerl.learner.packing import pack
from slicerl.monitor import trackers
from slicerl.monitor.alarms import Alarms
from slicerl.monitor.metrics import episode_record, step_metrics
from slicerl.monitor.text import credited_transcripts
from slicerl.preflight import episode as trial
from slicerl.preflight.check import check
from slicerl.replay.reuse import ReusePool
from slicerl.replay.schedule import Schedule
from slicerl.rollout.scripted import ScriptedSampler
from slicerl.types import Group, Problem, Ticket
from tests import runs, tiny
from tests.end_to_end.recipes import with_no_grader
from tests.rollout.scripted import played_together

HI = [{"role": "user", "content": "hi"}]
LONGEST = 8
PLAIN = LearnerConfig(scaling="none")


@dataclasses.dataclass
class Game:
    play: object
    score_group: object = None
    max_turns: int = 3

    def problems(self, split):
        return [Problem(f"p{number}", HI) for number in range(4 * (split == "train"))]


def settings(model, **more):
    limits = {"sampling.max_prompt_tokens": 32, "sampling.max_new_tokens": LONGEST}
    more = {name.replace("__", "."): value for name, value in more.items()}
    return {"model.name": model, "env.grader_processes": 0, **limits, **more}


def play(model, game, scripts, **more):
    episodes = slicerl.play_scripted(game, scripts, config=settings(model, **more))
    return Group(Ticket("train", 0, 0, Problem("p", HI)), tuple(episodes))


def going_on(messages, reply):
    return [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": "go"}]


def conversations(model, *episodes, **more):
    """A group of conversations. Each is its replies and a score, or None to run into a limit."""
    scores = {texts[0]: (len(texts), score) for texts, score in episodes}

    async def converse(problem, policy):
        first = await policy.reply(HI)
        turns, score = scores[first]
        messages = going_on(HI, first)
        for _ in range(turns - 1 + (score is None)):
            messages = going_on(messages, await policy.reply(messages))
        return score

    return play(model, Game(converse), [texts for texts, _ in episodes], **more)


def text_of(tokens):
    return "".join(tiny.CHARACTERS[t - len(tiny.SPECIAL)] for t in tokens if t >= len(tiny.SPECIAL))


def trained(group, config=PLAIN, field="advantages"):
    """What the learner is given for each reply that it trains, by the reply's text."""
    found = {}
    for datum in rl_datums([group], step_advantages([group], config, LONGEST), 0, config, 24):
        edges = np.flatnonzero(np.diff(datum.trained, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            (value,) = set(getattr(datum, field)[start:stop])
            assert found.setdefault(text_of(datum.tokens[start:stop]), value) is value
    return found


def shown(episode):
    """The label of each reply in the episode's transcripts, by its text."""
    row = episode_record(Problem("p", []), episode)
    row["other_transcripts"] = episode.other_transcripts
    messages = [message for own in credited_transcripts(row) for message in own]
    return {one["content"]: one["role"] for one in messages if "(" in one["role"]}


XYX = ["x", "y", "x"]


@pytest.fixture(scope="module")
def duels(model):
    """Role x has signal. Role y has none, and one of its replies is not to be trained."""
    return conversations(
        model,
        (["a", "bb", "ccc"], Score(0, {"fun": 1}, [1, 5, 0], XYX)),
        (["dd", "e", "f" * LONGEST], Score(0, {}, [3, None, 4], XYX)),
        (["gggg", "h"], Score(0, {"fun": 2}, np.array([2, 5]), ("x", "y"))),
    )


@pytest.mark.parametrize(
    "changes",
    [{"algorithm": name} for name in PRESETS if name not in ("sft", "dpo", "distill")]
    + [{"ratio": "sequence"}, {"scaling": "batch"}],
    ids=str,
)
def test_each_tokens_gradient_is_that_of_its_own_reply_under_every_preset(duels, changes):
    config = LearnerConfig(**changes)
    algorithm = Algorithm.of(config)
    rewards = np.array([1.0, 0, 3, 4, 2])
    spreads = {"none": 1, "batch": np.std([*rewards, 5, 5], ddof=1)}
    centred = (rewards - 2) * (5 / 4 if config.algorithm == "rloo" else 1)
    scaled = centred / spreads.get(algorithm.scaling, rewards.std(ddof=1))
    advantage = dict(zip("acdfg", scaled, strict=True)) | {"b": 0, "h": 0}
    # The tokens in the loss, stop tokens included.
    episodes = [{"a": 2, "b": 3, "c": 4}, {"d": 3, "f": LONGEST}, {"g": 5, "h": 2}]
    left_out = "bh" * algorithm.mask_flat + "f" * algorithm.mask_truncated
    sizes = [sum(count for key, count in own.items() if key not in left_out) for own in episodes]
    wanted = {}
    for own, size in zip(episodes, sizes, strict=True):
        divisors = {"sequence": 3 * size, "sum": 3, "constant": 3 * 24}
        divisor = divisors.get(algorithm.aggregation, sum(sizes))
        wanted |= {key: -advantage[key] / divisor for key in own if key not in left_out}

    datums = rl_datums([duels], step_advantages([duels], config, LONGEST), 0, config, 24)
    (batch,) = pack(datums, 1, [128]).microbatches
    row = jax.tree.map(lambda array: array[0], batch)

    def loss(logprobs):
        tokens = LossInputs(
            logprobs, row.sampler_logprobs, row.advantages, None, None, row.sequence
        )
        return (policy_loss(tokens, row.sampler_logprobs, algorithm.clipping) * row.weights).sum()

    gradient = np.asarray(jax.jit(jax.grad(loss))(row.sampler_logprobs))
    letters = (row.sequence > 0) & (row.target >= len(tiny.SPECIAL))
    assert set(text_of(row.target[letters])) == set(wanted) - set("gh")  # Their advantages are 0.
    expected = [wanted[letter] for letter in text_of(row.target[letters])]
    np.testing.assert_allclose(gradient[letters], expected, atol=1e-6)


def test_a_reply_of_none_is_not_trained_even_by_a_kl_term(duels):
    assert set(trained(duels, LearnerConfig(kl_coef=0.1))) == {
        "a",
        "bb",
        "ccc",
        "dd",
        "f" * 8,
        "gggg",
        "h",
    }


def test_a_length_penalty_costs_only_the_long_reply(duels):
    config = LearnerConfig(scaling="none", overlong_tokens=2, overlong_penalty=5.0)
    found = trained(duels, config)
    assert (found["f" * 8], found["dd"], found["bb"]) == (-1 - 1, 3 - 1, 0)


def test_either_list_may_come_alone_and_an_episode_may_have_neither(model):
    steps = conversations(model, (["a", "b"], Score(9, {}, [1, 2])), (["c", "d"], 4.5))
    assert trained(steps) == {"a": -2, "b": -1, "c": 1.5, "d": 1.5}
    sides = conversations(
        model, (["a", "b", "c"], Score(1, roles=[0, 1, None])), (["d"], Score(0, roles=[0]))
    )
    assert trained(sides) == {"a": 0.5, "b": 0, "d": -0.5}


@pytest.mark.parametrize("score", [Score(None, {}, [9]), Score(1, {}, [math.nan])])
def test_an_episode_with_no_grade_is_not_trained_and_moves_no_other(model, score):
    group = conversations(
        model, (["a"], Score(0, {}, [1])), (["b"], score), (["c"], Score(0, {}, [0]))
    )
    assert trained(group, LearnerConfig(scaling="none", kl_coef=0.1)) == {"a": 0.5, "c": -0.5}
    assert group.episodes[1].reward is None and group.episodes[1].error


@pytest.mark.parametrize("penalty", [{}, {"overlong_tokens": LONGEST}])
@pytest.mark.parametrize("rewards", [([1, -100], [2, -300]), ([1, 1], [1, 1]), ([-1, -1], [-2, 0])])
def test_a_limit_is_never_better_than_finishing_in_any_role(model, rewards, penalty):
    group = conversations(
        model,
        (["aaa", "bbb"], Score(0, {}, rewards[0], ["x", "y"])),
        (["ccc", "ddd"], Score(0, {}, rewards[1], ["x", "y"])),
        (["l", "m", "n"], None),
    )
    found = trained(group, LearnerConfig(**penalty))
    assert found["l"] == found["m"] == found["n"] == min(found.values()) < 0


def test_a_fixed_limit_reward_is_compared_in_each_role(model):
    finished = ["a", "b"], Score(0, {}, [0, 4], ["x", "y"])
    group = conversations(model, finished, (["l", "m", "n"], None), env__limit_reward=-4)
    assert trained(group) == {"a": 3, "b": 6, "l": -2, "m": -2, "n": -2}


def test_signal_is_a_difference_within_a_role_whatever_the_episodes_rewards(model, duels):
    flat = conversations(
        model,
        (["a", "b"], Score(1, {}, [1, -1], ["x", "y"])),
        (["c", "d"], Score(0, {}, [1, -1], ["x", "y"])),
    )
    assert has_signal(duels.episodes) and has_advantage(duels, PLAIN)
    assert not has_signal(flat.episodes) and not has_advantage(flat, PLAIN) and not trained(flat)
    pool = ReusePool(Config(replay=slicerl.ReplayConfig(reuse_age=1)))
    pool.refill(0, [duels])
    assert pool.refill(1, [flat])[0][0] is duels
    metrics = step_metrics(0, [duels])
    assert (metrics["flat_groups"], step_metrics(0, [flat])["flat_groups"]) == (0, 1)
    assert (metrics["reward"], metrics["role/x/reward"], metrics["role/y/reward"]) == (0, 2, 5)
    assert metrics["group_reward_std"] == pytest.approx(2.5**0.5 / 2)


def test_the_alarm_says_when_no_reply_has_a_peer(model):
    group = conversations(model, (["a"], Score(1, roles=["x"])), (["b"], Score(0, roles=["y"])))
    alarms = Alarms(Config(alarms=slicerl.AlarmConfig(no_signal_steps=1)), True, [])
    metrics = {"step": 0, "grad_norm": 0, "trained_tokens": 0, "signal": False}
    with pytest.raises(AlarmError, match="No reply has another of its role"):
        alarms.watch(metrics | step_metrics(0, [group]), [group], math.inf)


def test_ones_own_advantages_get_each_role_apart_or_all_that_they_ask_for(duels):
    calls = []

    def released(rewards, parts=2):
        calls.append((rewards.tolist(), parts))
        return rewards

    assert trained(duels, LearnerConfig(advantages=released))["h"] == 5
    assert calls == [([1, 0, 3, 4, 2], 2), ([5, 5], 2)]

    def informed(rewards, roles, samples, *, lengths, parts=None):
        assert rewards.tolist() == [1, 5, 0, 3, 4, 2, 5] and "".join(roles) == "xyxxxxy"
        assert samples.tolist() == [0, 0, 0, 1, 1, 2, 2]
        np.testing.assert_equal(parts, {"fun": [1, 1, 1, np.nan, np.nan, 2, 2]})
        return lengths

    found = trained(duels, LearnerConfig(advantages=informed))
    assert found == {"a": 2, "bb": 3, "ccc": 4, "dd": 3, "f" * 8: 8, "gggg": 5, "h": 2}


def test_ones_own_advantages_see_whole_episodes_too(model):
    group = conversations(model, (["a", "bb"], Score(1, {"fun": 3})), (["c"], Score(0, {"fun": 4})))
    config = LearnerConfig(advantages=lambda rewards, parts, lengths, roles: parts["fun"] * lengths)
    assert trained(group, config) == {"a": 15, "bb": 15, "c": 8}


def test_a_trackers_table_shows_what_a_reply_earned(model):
    (episode,) = conversations(model, (["a"], Score(0, {}, [2], ["x"]))).episodes
    (row,) = trackers._table([episode_record(Problem("p", HI), episode)])
    assert row[1:3] == ["hi", "assistant (x, reward 2.000): a"]


def as_given(group):
    """Each trained reply's own reward, as it reaches the learner."""
    return trained(group, LearnerConfig(advantages=lambda rewards: rewards))


@pytest.mark.parametrize("way", ["policy", "endpoint"])
def test_a_reward_stays_with_its_reply_when_that_is_dropped_repeated_or_branched_from(model, way):
    async def agent(problem, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="any") as client:

            async def ask(messages):
                if way == "policy":
                    return await policy.reply(messages)
                response = await client.chat.completions.create(model="any", messages=messages)
                return response.choices[0].message.content

            await ask(HI)
            kept = going_on(HI, await ask(HI))
            left = going_on(kept, await ask(kept))
            await ask([{"role": "user", "content": "aside"}])
            await ask([*kept[:-1], {"role": "user", "content": "or"}])
            await ask(left)
        return Score(0, {}, [1, 2, 3, None, 5, 6], list("pqpqpq"))

    group = play(model, Game(agent, max_turns=6), [list("abcdef")])
    assert len(group.episodes[0].traces) == 4
    assert as_given(group) == {"a": 1, "b": 2, "c": 3, "e": 5, "f": 6}
    stored = with_advantages(group, step_advantages([group], PLAIN, 8)[0], Algorithm())
    assert shown(stored.episodes[0]) == {
        "a": "assistant (p, reward 1.000, advantage -2.000)",
        "b": "assistant (q, reward 2.000, advantage -2.000)",
        "c": "assistant (p, reward 3.000, advantage +0.000)",
        "d": "assistant (q, not trained)",
        "e": "assistant (p, reward 5.000, advantage +2.000)",
        "f": "assistant (q, reward 6.000, advantage +2.000)",
    }


def test_replies_that_are_awaited_at_once_count_in_the_order_of_asking(model):
    async def at_once(problem, policy):
        prompts = [[{"role": "user", "content": text}] for text in ("1", "2")]
        replies = await asyncio.gather(*map(policy.reply, prompts))
        return Score(0, {}, [len(reply) for reply in replies])

    texts = {"1": "long", "2": "s"}

    def says(request):
        return [*tiny.ids(texts[text_of(request.tokens[2:3])]), tiny.END]

    episodes, _ = played_together(model, [at_once], turns=2, says=says)
    assert as_given(Group(None, tuple(episodes))) == {"long": 4, "s": 1}


def test_concurrent_requests_and_choices_are_listed_in_the_order_of_the_lists(model):
    async def agent(problem, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="any") as client:
            asks = [([{"role": "user", "content": str(n)}], n) for n in (1, 2, 3)]
            create = client.chat.completions.create
            await asyncio.gather(*(create(model="any", messages=one, n=n) for one, n in asks))
        replies = await policy.replies()
        roles = [reply.messages[0]["content"] for reply in replies]
        assert sorted(roles) == list("122333")
        return Score(0, {}, [len(reply.text) for reply in replies], roles)

    texts = ["a" * length for length in range(1, 7)]
    assert as_given(play(model, Game(agent), [texts])) == {text: len(text) for text in texts}


def test_lists_for_requests_that_raced_are_warned_of(model, caplog):
    async def agent(problem, policy):
        async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="any") as client:
            create = client.chat.completions.create
            await asyncio.gather(*(create(model="any", messages=HI) for _ in range(2)))
        return Score(0, {}, [1, 2])

    generate = ScriptedSampler.generate
    both_open = asyncio.Barrier(2)

    async def overlapping(*args, **options):
        await both_open.wait()
        return await generate(*args, **options)

    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.WARNING, "slicerl"):
        patch.setattr(ScriptedSampler, "generate", overlapping)
        play(model, Game(agent), [["a", "b"]])
    assert "Make the lists from `await policy.replies()`" in caplog.text


def test_a_reply_that_is_cancelled_on_its_way_back_takes_no_entry(model):
    async def impatient(problem, policy):
        assert policy.base_url  # The worker is then asked for the count of tokens.
        late = asyncio.create_task(policy.reply(HI))
        await asyncio.sleep(0)
        runs.wait_for(lambda: policy.sampled_tokens, every=0.001)
        late.cancel()
        await policy.reply([{"role": "user", "content": "again"}])
        return Score(0, {}, [7])

    assert as_given(play(model, Game(impatient), [["a", "b"]])) == {"b": 7}


async def two_roles(problem, policy):
    await policy.reply(HI)
    await policy.reply([{"role": "user", "content": "other"}])
    return Score(None, roles=["x", "y"])


async def by_length(problem, outcomes, run):
    return [
        Score(0, {}, [len(reply.text) for reply in one.replies], one.score.roles)
        for one in outcomes
    ]


def test_score_group_gives_lists_too(model):
    group = play(model, Game(two_roles, by_length), [["a", "bbbbb"], ["ccc", "d"]])
    assert trained(group) == {"a": -1, "ccc": 1, "bbbbb": 2, "d": -2}


def returning(score, from_group=False):
    async def own(problem, policy):
        await two_roles(problem, policy)
        return 0 if from_group else score

    async def score_group(problem, outcomes, run):
        return [score] * len(outcomes)

    return Game(own, score_group if from_group else None)


def graded_by(score):
    return lambda response, answer: score


ROWS = [{"question": f"q{number}", "prompt": "p", "answer": "a"} for number in range(4)]
ONE = Score(0, {}, [1])
MISTAKES = [
    (returning(ONE), "play returned a Score whose reply_rewards has length 1, but .* 2 replies"),
    (returning(Score(0, {}, [])), "has length 0"),
    (returning(Score(0, {}, [1, 2], ["x"]), True), "score_group returned .* roles has length 1"),
    (returning(Score(0, {}, [1, math.inf])), "reply_rewards must be finite"),
    (returning(Score(0, {}, [math.nan, 1]), True), "reply_rewards must be finite"),
    (returning(Score(0, {}, [1, "2"])), "reply_rewards hold '2', which is not a number"),
    (returning(Score(0, {}, {0: 1, 1: 2})), "not a list with an entry for each reply"),
    (returning(Score(0, roles="xy")), "roles are 'xy', not a list"),
    (returning(Score(0, roles=[0.5, 1])), "neither text nor a whole number"),
    (slicerl.Dataset(train=ROWS, grader=graded_by(Score(0, {}, [1, 2]))), "has length 2"),
    (slicerl.Dataset(train=ROWS, grader=graded_by(Score(0, {}, [math.nan]))), "must be finite"),
    (slicerl.Dataset(train=ROWS, grader=weighted_sum(a=(1, graded_by(ONE)))), "a sum of rewards"),
    (
        slicerl.Dataset(train=ROWS, reward_funcs=[lambda completions: [ONE] * len(completions)]),
        "a sum of rewards",
    ),
]


@pytest.mark.parametrize(("env", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_check_finds_lists_that_are_wrong(model, tmp_path, monkeypatch, env, message):
    async def in_this_process(self, function, *args):
        return await asyncio.to_thread(function, *args)

    monkeypatch.setattr(trial.GradingPool, "run", in_this_process)
    (error,) = check(settings(model, run_dir=str(tmp_path / "run")), env).errors
    assert re.search(message, str(error))


def test_check_finds_a_parameter_of_advantages_that_is_never_given(model, tmp_path):
    given = runs.values(model, tmp_path, learner__advantages=lambda rewards, length: rewards)
    (error,) = check(given).errors
    assert "needs length" in error.cause and "parts, lengths, roles, samples" in error.remedy


def test_an_adaptive_mixture_favours_the_lesson_whose_replies_differ(model, duels):
    lessons = {name: slicerl.Lesson(Game(None)) for name in ("duels", "flat")}
    mixture = slicerl.Mixture(lessons, adaptive=True)
    schedule = Schedule(mixture, mixture.problems("train"), 0, 4, None)
    flat = conversations(model, (["a"], Score(1, {}, [1])), (["b"], Score(0, {}, [1])))
    for step in range(20):
        tickets = schedule.tickets(step)
        played = [duels if one.problem.lesson == "duels" else flat for one in tickets]
        schedule.observe(
            step, [Group(*pair) for pair in zip(tickets, (g.episodes for g in played), strict=True)]
        )
    assert [one.problem.lesson for one in schedule.tickets(20)].count("duels") >= 3


def test_the_card_game_pays_each_side_and_is_evaluated_on_other_hands(model):
    game = runpy.run_path(str(runs.ROOT / "experiments/self_play.py"))
    env, deal = game["env"], game["deal"]
    hands = [{frozenset(one.answer["hand"]) for one in env.problems(s)} for s in ("train", "eval")]
    assert (len(hands[0]), len(hands[1])) == (96, 30) and hands[0].isdisjoint(hands[1])

    config = settings(model, sampling__max_prompt_tokens=96)
    problem = deal(list("1279"), "High Low")
    episodes = slicerl.play_scripted(env, [["9", "2"], ["9", "9"]], config=config, problem=problem)
    assert [[(one.role, one.reward) for one in own.replies] for own in episodes] == [
        [("High", 1.5), ("Low", -1.5)],
        [("High", None), ("Low", -8)],
    ]


async def opposed(problem, policy):
    """Role x is paid for the letter z, and y is fined for it. The last reply is not trained."""
    first = await policy.reply(problem.messages)
    second = await policy.reply(going_on(problem.messages, first))
    await policy.reply([{"role": "user", "content": "aside"}])
    return Score(0.5, {}, [first.count("z"), -second.count("z"), None], ["x", "y", "z"])


SHORT = {"steps": 1, "sampling__max_episode_tokens": 96, "eval__problems": 0}


@pytest.mark.parametrize("mode", ["debug", pytest.param("local", marks=pytest.mark.slow)])
def test_a_run_trains_stores_and_shows_each_replys_own_advantage(model, tmp_path, capsys, mode):
    more = {"cluster__mode": mode, "replay__resample_flat": 1, "learner__algorithm": "dr_grpo"}
    given = runs.values(model, tmp_path, **SHORT, **more)
    (step,) = runs.train(given, Game(opposed)).steps()
    lines = runs.command(capsys, "rollouts", given["run_dir"], "--json").splitlines()
    rows = list(map(json.loads, lines))
    assert rows == slicerl.open_run(given["run_dir"]).rollouts()

    earned = collections.defaultdict(list)
    for row in rows:
        edges = np.flatnonzero(np.diff(row["sampled"], prepend=False, append=False))
        assert not np.array(row["advantages"])[~np.array(row["sampled"])].any()
        for start, stop in edges.reshape(-1, 2):
            given_text = text_of(row["tokens"][:start])
            sign = 0 if "aside" in given_text[:6] else 1 if start == edges[0] < 9 else -1
            (advantage,) = set(row["advantages"][start:stop])
            reward = sign * row["tokens"][start:stop].count(*tiny.ids("z"))
            earned[row["index"], sign].append((reward, advantage))
    for pairs in earned.values():
        rewards, advantages = np.array(pairs).T
        assert len(pairs) == 8 and advantages == pytest.approx(rewards - rewards.mean())
    with_advantage = sum(np.count_nonzero(row["advantages"]) for row in rows)
    assert 0 < with_advantage <= step["trained_tokens"] < step["sampled_tokens"]
    assert step["reward"] == 0.5 and step["updated"] and step["mismatch_kl"] < 1e-9
    text = runs.command(capsys, "rollouts", given["run_dir"])
    assert "assistant (x, reward 1.000, advantage +0." in text and "(z, not trained)" in text


@pytest.mark.slow
def test_distillation_leaves_out_a_reply_of_none(model, tmp_path):
    teacher = tiny.make_model(tmp_path / "teacher", seed=1)
    history = runs.train(with_no_grader(model, teacher, tmp_path, **SHORT), Game(opposed))
    taught = 0
    for row in history.rollouts():
        is_aside = row["part"] == row["replies"][2]["part"]
        assert any(row["advantages"]) != is_aside
        taught += 0 if is_aside else sum(row["sampled"])
    assert history.steps()[0]["trained_tokens"] == taught
