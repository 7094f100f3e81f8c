"""What a controller says to a sampler, and what it hears back."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_new_tokens: int
    seed: tuple[int, int]
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    """The reply ends with the token that completes one of these."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One reply to sample. `episode` names it, so requests that overlap have a number each."""

    episode: int
    tokens: tuple[int, ...]
    params: SamplingParams
    shared: int
    """How many leading tokens the whole group has in common. Decoding reads them once for all."""
    scope: str = ""
    """Only requests of one scope share pages."""
    routed_before: int = 0
    """How many leading tokens' routing the caller has, from an earlier turn."""
    streams: bool = False
    """Whether each dispatch reports its new tokens."""


@dataclass
class Reply:
    episode: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Literal["stop", "length"] = "length"
    prefilled_tokens: int = 0
    """Given or sampled before, and computed for this request since the cache did not have them."""
    preempted: int = 0
    routing: tuple[np.ndarray, ...] | None = None
    """With experts: those of each token from `routed_before` on, in the prompt too. The last token
    has no entry, since it was never computed."""
    routed_before: int = 0


@dataclass(frozen=True)
class Command:
    """Carried out in this order, on every host alike; then the sampler decodes for a while."""

    cancel: tuple[int, ...] = ()
    admit: tuple[Request, ...] = ()


@dataclass(kw_only=True)
class DispatchResult:
    """What one dispatch did."""

    replies: list[Reply] = field(default_factory=list)
    streamed: dict[int, list[int]] = field(default_factory=dict)
    """By request, the new tokens of replies that stream and go on."""
    sampled_tokens: int = 0
    slot_steps: int = 0
    """Decode steps times the batch's width: the most that `sampled_tokens` could have been."""
    prefilled_tokens: int
    waiting: int
    """How many requests found no room."""
    live_tokens: int
    """In the pages of running requests, as decoding began. A shared page counts once."""

    @property
    def has_worked(self) -> bool:
        return bool(self.sampled_tokens or self.prefilled_tokens)
