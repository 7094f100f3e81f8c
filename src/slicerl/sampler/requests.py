"""The messages between a controller and its sampler: requests, replies and dispatches.

For a mixture of experts, a reply also carries its *routing*: the experts that computed each token.
Routing is a tuple of arrays of shape [token, layer, choice], which follow each other along the
tokens. The prompt has an array of its own, so that a group can share it and pickle writes it once.
"""

import hashlib
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

_COLDEST = 1e-5


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample one reply."""

    max_new_tokens: int
    seed: tuple[int, int]
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    """The reply ends with the token that completes one of these strings."""
    stop_ids: frozenset[int] = frozenset()
    """It also ends with any of these tokens, as it does with the model's own stop tokens."""


def reply_seed(entropy: Sequence[int], number: int = 0) -> tuple[int, int]:
    """Returns the seed of an episode's reply with this number."""
    high, low = np.random.SeedSequence([*entropy, number]).generate_state(2).tolist()
    return high, low


def safe_temperature(temperature: float) -> float:
    """Returns 0, which is greedy, in place of one so low that dividing by it could overflow."""
    return 0.0 if temperature < _COLDEST else temperature


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request for one reply."""

    episode: int
    """The request's id, and its priority: lower numbers go first.

    It is its episode's number, or a fresh one if that episode already has a request running.
    """
    tokens: tuple[int, ...]
    params: SamplingParams
    shared: int
    """How many leading tokens the whole group has in common. Decoding reads them once for all."""
    scope: str = ""
    """A salt for the prefix cache: only requests with the same scope share pages."""
    routed_before: int = 0
    """How many leading tokens' routing the caller already has from an earlier turn."""
    streams: bool = False
    """Whether each dispatch reports the request's new tokens."""


@dataclass
class Reply:
    """The tokens sampled for a request, each with its log-prob and the version that chose it."""

    episode: int
    """The id of the request."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Literal["stop", "length"] = "length"
    prefilled_tokens: int = 0
    """How many known tokens had to be computed for it, because the cache did not have them."""
    preempted: int = 0
    routing: tuple[np.ndarray, ...] | None = None
    """The experts of each token from position `routed_before` on, prompt included.

    The last token has no entry, since the model never ran on it. A dense model gives None.
    """
    routed_before: int = 0


@dataclass(frozen=True)
class Command:
    """The input of one dispatch. Every host cancels, then admits, and then runs a few steps."""

    cancel: tuple[int, ...] = ()
    admit: tuple[Request, ...] = ()


@dataclass(kw_only=True)
class DispatchResult:
    """The output of one dispatch: the replies that ended in it, and its counters.

    An engine that overlaps dispatches answers each command with the output of the one before.
    """

    replies: list[Reply] = field(default_factory=list)
    streamed: dict[int, list[int]] = field(default_factory=dict)
    """The new tokens of each streaming request that has not ended, by its id."""
    sampled_tokens: int = 0
    steps: int = 0
    """How many decode steps it took."""
    slot_steps: int = 0
    """Decode steps times the batch's width, which is the most that `sampled_tokens` could be."""
    prefilled_tokens: int = 0
    waiting: int = 0
    """How many requests found no room to run."""
    live_tokens: int = 0
    """The tokens in running requests' pages when decoding began. A shared page counts once."""
    is_in_flight: bool = False
    """Whether the device has further work, whose output the next command brings."""

    @property
    def has_worked(self) -> bool:
        return bool(self.sampled_tokens or self.prefilled_tokens or self.is_in_flight)


class PromptRoutingInterner:
    """Makes replies whose prompts were routed alike hold the same array for that prompt."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[bytes, np.ndarray] = weakref.WeakValueDictionary()

    def intern(self, reply: Reply) -> None:
        if reply.routing and not reply.routed_before:
            prompt, *rest = reply.routing
            digest = hashlib.sha256(prompt.tobytes()).digest()
            reply.routing = (self._arrays.setdefault(digest, prompt), *rest)


def join_routing(replies: Iterable[Reply]) -> tuple[np.ndarray, ...] | None:
    """Returns the routing of consecutive turns as one record, or None for a dense model.

    A token that a later turn computed again keeps its first entry, which matches its log-prob.
    """
    parts: list[np.ndarray] = []
    for reply in replies:
        if reply.routing is None:
            return None
        repeated = sum(map(len, parts)) - reply.routed_before
        if repeated < 0:
            raise ValueError(f"The routing of {-repeated} tokens of a trace was not recorded.")
        for part in reply.routing:
            if repeated < len(part):
                # A view would keep all of the part in memory.
                parts.append(part[repeated:].copy() if repeated else part)
            repeated = max(0, repeated - len(part))
    return tuple(parts)
