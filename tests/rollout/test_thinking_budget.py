"""A reply that thinks for too long is told to answer."""

import pytest

from tests import tiny
from tests.rollout.scripted import OK, played_together

THINK, END_THINK = tiny.TOKENS, tiny.TOKENS + 1
BUDGET = {"sampling.thinking_tokens": 5, "sampling.max_new_tokens": 100}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("thinker"), special=("<think>", "</think>"))


def played(model, first):
    replies = []

    async def play(problem, policy):
        replies.append(await policy.reply(problem.messages))
        return 1.0

    def says(request):
        return first if request.tokens[-1] == tiny.ASSISTANT else OK

    (episode,), _ = played_together(model, [play], BUDGET, says=says)
    (trace,) = episode.traces
    assert episode.finish == "stop"
    return replies[0], trace


def test_the_words_that_end_the_thinking_are_seen_and_not_learned(thinker):
    reply, trace = played(thinker, [THINK, *tiny.ids("hmmmmmmm")])
    assert reply.startswith("<think>hmmm\n") and reply.endswith("answer now.\n</think>ok")
    assert trace.tokens[trace.sampled].tolist() == [THINK, *tiny.ids("hmmm"), *OK]
    assert trace.logprobs[trace.sampled].all() and not trace.logprobs[~trace.sampled].any()


@pytest.mark.parametrize(
    ("first", "wanted"),
    [([THINK, END_THINK, *tiny.ids("so, ")], "<think></think>so,ok"), (OK, "ok")],
)
def test_a_reply_that_is_not_thinking_goes_on(thinker, first, wanted):
    reply, trace = played(thinker, first)
    assert reply == wanted and trace.sampled[trace.sampled.argmax() :].all()
