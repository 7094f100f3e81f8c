"""An episode's turns as the token sequences that the learner trains on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slicerl.sampler.requests import Reply
from slicerl.types import Trace


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    reply: Reply

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.reply.tokens


def traces(turns: Sequence[Turn]) -> tuple[Trace, ...]:
    """Turns share a trace for as long as each one's prompt continues the ids before it."""
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and _continues(turn, runs[-1][-1]):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return tuple(map(_trace, runs))


def _continues(turn: Turn, before: Turn) -> bool:
    seen = before.tokens
    return turn.prompt[: len(seen)] == seen


def _trace(turns: list[Turn]) -> Trace:
    tokens = np.array(turns[-1].tokens, np.int32)
    trace = Trace(
        tokens=tokens,
        sampled=np.zeros(len(tokens), bool),
        logprobs=np.zeros(len(tokens), np.float32),
        versions=np.zeros(len(tokens), np.int32),
    )
    for turn in turns:
        span = slice(len(turn.prompt), len(turn.prompt) + len(turn.reply.tokens))
        trace.sampled[span] = True
        trace.logprobs[span] = turn.reply.logprobs
        trace.versions[span] = turn.reply.versions
    return trace
