"""Plays an agent against scripted replies, and holds it to what every stock client must do."""

import asyncio
import inspect
import json
from dataclasses import dataclass
from unittest import mock

import slicerl
from slicerl.rollout.server import EpisodeServer
from slicerl.types import Episode
from tests.chat import families

QWEN = families.FAMILIES["qwen3"]
SUM = "3" * 999
"""What the tool returns. It is long, so that it can fill a context."""
ROOMY = {"sampling.max_prompt_tokens": 30_000, "sampling.max_new_tokens": 300}


def add(a: int, b: int) -> str:
    """Adds."""
    return SUM


def call_of(name, **arguments):
    """A reply that thinks, speaks and calls a tool, and is spelt unlike the template's own."""
    call = json.dumps({"name": name, "arguments": arguments}, separators=(",", ":"))
    return f"<think>hm</think>Wait.<tool_call>{call}</tool_call>"


ADDING = (call_of("add", b=2, a=1), QWEN.answer)


@dataclass
class Played:
    """One episode of `agent(base_url)`, which may be async or blocking."""

    agent: object
    max_turns: int
    returned: object = None
    raised: Exception | None = None
    episode: Episode | None = None
    requests: int = 0

    def problems(self, split):
        return [slicerl.Problem("p", [{"role": "user", "content": "hi"}])]

    async def play(self, problem, policy):
        try:
            if inspect.iscoroutinefunction(self.agent):
                self.returned = await self.agent(policy.base_url)
            else:
                self.returned = await asyncio.to_thread(self.agent, policy.base_url)
        except Exception as error:
            self.raised = error
            raise
        return 1


def play(model, agent, script, values=None, turns=None):
    played = Played(agent, turns or len(script))
    config = {"model.name": model, "env.limit_reward": -1, **ROOMY, **(values or {})}
    complete = EpisodeServer.complete
    with mock.patch.object(EpisodeServer, "complete", autospec=True, side_effect=complete) as spy:
        (played.episode,) = slicerl.play_scripted(played, [list(script)], config=config)
    played.requests = spy.call_count
    return played


def check_client(model, agent, script, is_overflow):
    """A tool round is one trace, and both limits end the agent with the first refusal."""
    whole = play(model, agent, script)
    (trace,) = whole.episode.traces
    decode = families.make_tokenizer(QWEN.end).decode
    assert decode(trace.tokens[trace.sampled], False) == QWEN.end.join([*script, ""])
    assert SUM in decode(trace.tokens[~trace.sampled])
    assert (whole.episode.reward, whole.requests) == (1, 2)

    prompt = int(trace.sampled.argmax()) + 50
    tight = {"sampling.max_prompt_tokens": prompt, "sampling.max_episode_tokens": prompt + 300}
    full = play(model, agent, script, tight)
    assert is_overflow(full.raised), repr(full.raised)
    assert (full.episode.finish, full.episode.reward, full.requests) == ("token_limit", -1, 2)

    short = play(model, agent, script, {"sampling.max_turns": 1})
    assert (short.episode.finish, short.episode.reward, short.requests) == ("turn_limit", -1, 2)
    return whole.returned
