"""The recording policy, with the real chat template and a scripted sampler."""

import asyncio

import numpy as np
import pytest

from slicerl import GradingError, InputError, Score
from slicerl.rollout.episode import Attempt, RecordingPolicy
from slicerl.rollout.grading import GradingPool
from slicerl.sampler.client import SamplerClient
from slicerl.types import Problem, Ticket, Version
from slicerl.worker.tasks import until_done
from tests import engines, tiny
from tests.rollout.scripted import Playing, ScriptedSampler

PROBLEM = Problem("p", [{"role": "user", "content": "hi"}])
PROMPT = [tiny.BOS, tiny.USER, *tiny.ids("hi"), tiny.END, *tiny.ids("\n"), tiny.ASSISTANT]
OK = [*tiny.ids("ok"), tiny.END]


def played(model, play, values=None, *, turns=1, says=OK, split="train", step=3, sample=0):
    """The episode, and the requests that it made."""
    job = engines.make_job(model, values, turns)
    gang = ScriptedSampler(job, lambda request: says)
    gang.version = Version(1, 2)

    async def main():
        sampler = await SamplerClient.start(gang, lambda: None)

        async def dispatch():
            while True:
                await sampler.dispatch()
                await asyncio.sleep(0.001)

        attempt = Attempt(Ticket(split, step, 0, PROBLEM), sample, sampler.open())
        policy = RecordingPolicy(job, job.chat(), GradingPool(0, 10), sampler, attempt)
        return await until_done(policy.play(Playing(play)), dispatch())

    return asyncio.run(main()), gang.requests


def talking(replies, result=1.0, edit=lambda said: said):
    async def play(problem, policy):
        messages = list(problem.messages)
        for _ in range(replies):
            said = await policy.reply(messages)
            messages.append({"role": "assistant", "content": edit(said)})
            messages.append({"role": "user", "content": "go"})
        return result

    return play


def test_the_ids_that_were_seen_and_sampled_are_recorded_with_their_logprobs_and_versions(model):
    episode, _ = played(model, talking(1))
    (trace,) = episode.traces
    assert trace.tokens.tolist() == PROMPT + OK
    assert trace.sampled.tolist() == [False] * 7 + [True] * 3
    assert trace.versions.tolist() == [0] * 7 + [2] * 3
    np.testing.assert_allclose(trace.logprobs, [0] * 7 + [-token / 100 for token in OK])
    assert episode.messages[-1] == {"role": "assistant", "content": "ok"}
    assert (episode.finish, episode.reward, episode.error) == ("stop", 1, None)


def test_turns_share_a_trace_until_the_history_is_rewritten(model):
    episode, requests = played(model, talking(3), turns=3)
    (trace,) = episode.traces
    assert trace.tokens[trace.sampled].tolist() == OK * 3
    assert [(r.shared, r.may_continue) for r in requests] == [(6, True), (6, True), (6, False)]

    episode, _ = played(model, talking(2, edit=lambda said: "no"), turns=2)
    assert [trace.tokens[trace.sampled].tolist() for trace in episode.traces] == [OK, OK]


def test_the_seed_differs_by_step_sample_turn_and_split_and_by_nothing_else(model):
    def seeds(values=None, **where):
        return [r.params.seed for r in played(model, talking(2), values, turns=2, **where)[1]]

    assert seeds() == seeds({"sampling.slots": 3})
    others = seeds(step=4) + seeds(sample=1) + seeds(split="eval") + seeds({"seed": 1})
    assert len({*seeds(), *others}) == 10


@pytest.mark.parametrize(("split", "wanted"), [("train", (0.7, 1, None)), ("eval", (0.2, 0.9, 5))])
def test_only_evaluation_samples_with_its_own_params(model, split, wanted):
    values = {"sampling.temperature": 0.7, "eval.temperature": 0.2}
    _, (asked,) = played(
        model, talking(1), values | {"eval.top_p": 0.9, "eval.top_k": 5}, split=split
    )
    assert (asked.params.temperature, asked.params.top_p, asked.params.top_k) == wanted


@pytest.mark.parametrize(
    ("values", "replies", "finish", "reward"),
    [
        ({"sampling.max_new_tokens": 2}, 1, "length", 1),
        ({}, 3, "turn_limit", 0),
        ({"sampling.max_prompt_tokens": 8, "sampling.max_episode_tokens": 9}, 1, "token_limit", 1),
        ({"sampling.max_prompt_tokens": 8, "sampling.max_episode_tokens": 12}, 2, "token_limit", 0),
    ],
)
def test_each_limit_is_named(model, values, replies, finish, reward):
    episode, _ = played(model, talking(replies), values, turns=2)
    assert (episode.finish, episode.reward) == (finish, reward)


@pytest.mark.parametrize("result", [None, float("nan"), Score(float("inf"), {"part": 1})])
def test_what_is_no_finite_number_is_no_grade(model, result):
    episode, _ = played(model, talking(1, result))
    assert episode.reward is None
    assert "The grader returned" in episode.error


def test_a_failed_grading_keeps_the_transcript(model):
    async def play(problem, policy):
        await policy.reply(problem.messages)
        raise GradingError("the judge is down")

    episode, _ = played(model, play)
    assert (episode.reward, episode.error, episode.sampled_tokens) == (None, "the judge is down", 3)


async def two_at_once(problem, policy):
    await asyncio.gather(policy.reply(problem.messages), policy.reply(problem.messages))


@pytest.mark.parametrize(
    ("play", "values", "message"),
    [
        (talking(2), {}, "room is kept for only one"),
        (talking(1), {"sampling.max_prompt_tokens": 6}, "has 7 tokens"),
        (talking(1, "good"), {}, "The reward of an episode is 'good'"),
        (two_at_once, {}, "two replies at once"),
    ],
)
def test_misuse_is_refused(model, play, values, message):
    with pytest.raises(InputError, match=message):
        played(model, play, values)
