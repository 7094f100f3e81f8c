"""The recording policy, with the real chat template and a scripted sampler."""

import asyncio
import contextlib
import copy
import os
import sys

import numpy as np
import pytest

from slicerl import Dataset, GradingError, InputError, RunError, Score
from slicerl.envs.graders import weighted_sum
from slicerl.sampler.client import SamplerClient
from tests import tiny
from tests.rollout.scripted import OK, PROBLEM, played_group, played_together

PROMPT = [tiny.BOS, tiny.USER, *tiny.ids("hi"), tiny.END, *tiny.ids("\n"), tiny.ASSISTANT]


def played(model, play, values=None, **options):
    """The episode, and the requests that it made."""
    (episode,), requests = played_together(model, [play], values, **options)
    return episode, requests


@pytest.fixture
def generated(monkeypatch):
    """The sampler and the keywords of each call of `generate`."""
    calls = []
    generate = SamplerClient.generate

    def noting(sampler, *args, **options):
        calls.append({"sampler": sampler, **options})
        return generate(sampler, *args, **options)

    monkeypatch.setattr(SamplerClient, "generate", noting)
    return calls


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


def test_turns_share_a_trace_until_the_history_is_rewritten(model, generated):
    episode, requests = played(model, talking(3), turns=3)
    (trace,) = episode.traces
    assert trace.tokens[trace.sampled].tolist() == OK * 3
    assert [request.shared for request in requests] == [6, 6, 6]
    assert [call["may_continue"] for call in generated] == [True, True, False]
    assert episode.prefilled_tokens == (~trace.sampled).sum() - 1

    episode, _ = played(model, talking(2, edit=lambda said: "no"), turns=2)
    assert [trace.tokens[trace.sampled].tolist() for trace in episode.traces] == [OK, OK]


def test_an_episode_keeps_its_slot_after_each_reply_but_its_last(model, generated):
    claims = []

    async def play(problem, policy):
        for _ in range(3):
            await policy.reply(problem.messages)
            sampler = generated[0]["sampler"]
            claims.append((sampler.may_ask(0), 3 - sampler.free_slots))
        return 1

    played(model, play, {"sampling.slots": 3}, turns=3)
    assert claims == [(True, 1), (True, 1), (False, 0)]


def test_two_replies_at_once_are_two_traces_with_seeds_of_their_own(model):
    episode, requests = played(model, two_at_once, turns=2)
    assert [trace.tokens.tolist() for trace in episode.traces] == [PROMPT + OK] * 2
    assert len({request.params.seed for request in requests}) == 2


def test_evaluation_has_its_own_length_of_reply(model):
    values = {"sampling.max_new_tokens": 2, "eval.max_new_tokens": 300}
    says = tiny.ids("z") * 300
    assert played(model, talking(1), values, says=says)[0].sampled_tokens == 2
    assert played(model, talking(1), values, says=says, split="eval")[0].sampled_tokens == 300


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
        (talking(1, "good"), {}, "returned 'good', which is not a number"),
        (talking(1, Score(1, {"verdict": "good"})), {}, "part 'verdict' is 'good'"),
        (talking(1, Score(1, {"tests": {"a": 1}})), {}, "part 'tests' is {'a': 1}"),
        (two_at_once, {}, "a second reply, but room is kept for only one"),
    ],
)
def test_misuse_is_refused(model, play, values, message):
    with pytest.raises(InputError, match=message):
        played(model, play, values)


@pytest.mark.parametrize("reward", [-1.0, None])
def test_a_limit_gives_the_reward_that_is_set_for_it(model, reward):
    episode, _ = played(model, talking(3), {"env.limit_reward": reward}, turns=2)
    assert (episode.finish, episode.reward, episode.error) == ("turn_limit", reward, None)


def test_a_part_that_is_not_finite_is_left_out(model):
    episode, _ = played(model, talking(1, Score(1, {"a": float("nan"), "b": True})))
    assert (episode.reward, episode.metrics) == (1, {"b": 1})


def test_a_play_that_asks_for_no_reply_has_no_grade_and_says_why(model):
    episode, _ = played(model, talking(0))
    assert episode.reward is None
    assert "without a reply" in episode.error


def test_a_request_that_timed_out_is_never_trained_and_costs_no_turn(model):
    async def play(problem, policy):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(policy.reply([{"role": "user", "content": "slow"}]), 0.02)
        return len(await policy.reply(problem.messages))

    def says(request):
        return OK if list(request.tokens) == PROMPT else tiny.ids("z") * 400

    episode, requests = played(model, play, {"sampling.max_new_tokens": 400}, says=says)
    assert len(requests) == 2
    assert [trace.tokens.tolist() for trace in episode.traces] == [PROMPT + OK]


def test_what_an_episode_does_to_its_problem_or_messages_reaches_nothing_else(model):
    before = copy.deepcopy(PROBLEM)

    async def play(problem, policy):
        problem.messages.append({"role": "user", "content": [{"type": "text", "text": "more"}]})
        problem.answer.append(1)
        await policy.reply(problem.messages)
        problem.messages[-1]["content"][0]["text"] = "changed"
        return len(problem.messages) + len(problem.answer)

    episodes, _ = played_together(model, [play] * 3)
    assert [episode.reward for episode in episodes] == [3] * 3
    assert episodes[0].messages[1]["content"] == "more"
    assert before == PROBLEM


async def cancelling(problem, policy):
    asyncio.current_task().cancel()
    await policy.reply(problem.messages)


async def exiting(problem, policy):
    sys.exit(0)


@pytest.mark.parametrize(
    ("play", "named"), [(cancelling, "CancelledError"), (exiting, "SystemExit")]
)
def test_a_play_that_cancels_or_exits_is_an_ordinary_error(model, play, named):
    with pytest.raises(RunError, match=named):
        played(model, play)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_copy_that_play_forks_ends_there_and_reaches_no_grader(model):
    def forking(number):
        async def play(problem, policy):
            await policy.reply(problem.messages)
            await policy.run(abs, 0)
            if child := os.fork():
                os.waitpid(child, 0)
            return await policy.run(abs, number if child else 99)

        return play

    episodes, _ = played_together(model, map(forking, range(4)), {"env.grader_processes": 1})
    assert [episode.reward for episode in episodes] == [0, 1, 2, 3]


def test_a_stop_string_ends_the_reply_as_finished_and_the_next_turn_extends_its_ids(model):
    says = tiny.ids("ab##cd")
    episode, _ = played(model, talking(2), {"sampling.stop": ["##"]}, turns=2, says=says)
    (trace,) = episode.traces
    assert trace.tokens[trace.sampled].tolist() == says[:4] * 2
    assert trace.tokens[len(PROMPT) + 4] == tiny.END
    assert (episode.finish, episode.messages[-1]["content"]) == ("stop", "ab##")


def test_a_last_assistant_message_is_continued_and_graded_whole(model):
    async def play(problem, policy):
        begun = [*problem.messages, {"role": "assistant", "content": "it is "}]
        env = Dataset(grader=lambda response, answer: response == "it is ok")
        return await env.play(type(problem)("p", begun), policy)

    episode, _ = played(model, play)
    (trace,) = episode.traces
    assert trace.tokens.tolist() == PROMPT + tiny.ids("it is ") + OK
    assert trace.tokens[trace.sampled].tolist() == OK
    assert (episode.reward, episode.messages[-1]["content"]) == (1, "it is ok")


@pytest.mark.parametrize(("closed", "reward"), [(False, 0), (True, 1)])
def test_thinking_that_the_template_opened_must_be_closed_to_be_paid(tmp_path, closed, reward):
    template = tiny.TEMPLATE.replace("<|assistant|>{% endif", "<|assistant|><think>{% endif")
    model = tiny.make_model(tmp_path, template=template, special=["<think>", "</think>"])

    async def play(problem, policy):
        return await Dataset().play(type(problem)("p", problem.messages, "7"), policy)

    says = [tiny.TOKENS + 1] * closed + [*tiny.ids("#### 7"), tiny.END]
    episode, _ = played(model, play, says=says)
    assert episode.reward == reward
    assert episode.messages[-1]["content"].startswith("<think>")


def test_broken_tool_calls_are_counted_even_if_the_turns_run_out(tmp_path):
    model = tiny.make_model(tmp_path, special=['<tool_call>{"name": "f", "arguments": {,}}'])
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]

    async def play(problem, policy):
        while True:
            await policy.reply(problem.messages, tools)

    episode, _ = played(model, play, turns=2, says=[tiny.TOKENS, tiny.END])
    assert (episode.finish, episode.metrics) == ("turn_limit", {"broken_calls": 2})


def with_context(response, answer, prompt, row, *, tokens, truncated=False):
    return (prompt, row["level"], tokens, truncated) == answer


@pytest.mark.parametrize(
    ("prompt", "most", "processes"), [("hi", 2, 0), (PROBLEM.messages, 8, 1)], ids=["text", "chat"]
)
def test_a_grader_gets_the_prompt_row_tokens_and_truncation_that_it_names(
    model, prompt, most, processes
):
    expected = (prompt, 7, min(most, len(OK)), most < len(OK))
    grader = weighted_sum(named=(1, with_context), plain=(2, lambda response, answer: 1))
    env = Dataset(train=[{"question": prompt, "answer": expected, "level": 7}], grader=grader)
    values = {"sampling.max_new_tokens": most, "env.grader_processes": processes}
    (episode,), _ = played_group(model, env, [0], values)
    assert (episode.reward, episode.error) == (3, None)


def test_a_grader_keeps_its_own_default_for_a_name_that_it_could_be_given(model):
    env = Dataset(
        train=[{"question": "hi", "answer": 1}],
        grader=lambda response, answer, prompt="Judge it.": prompt == "Judge it.",
    )
    assert played_group(model, env, [0])[0][0].reward == 1


def test_a_grader_that_returns_a_dict_of_parts_is_shown_score(model):
    env = Dataset(train=[{"question": "hi", "answer": 1}], grader=lambda *_: {"right": 1})
    (episode,), _ = played_group(model, env, [0])
    assert episode.reward is None
    assert "slicerl.Score(reward, parts)" in episode.error
