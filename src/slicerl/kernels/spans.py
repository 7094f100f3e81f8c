"""Finds the tokens of a packed row that make up each token's own sequence, from the positions.

A row holds each prompt once, followed by all of its replies:

    token     p p p a a b b b q q c
    position  0 1 2 3 4 3 4 5 0 1 2

So a row is made of runs of rising positions. A run that begins at position 0 is a prompt with its
first reply. Any other run is a later reply to that prompt. A token's sequence is therefore at most
two spans of the row: for the last `b`, the three `p` and the three `b`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Span(NamedTuple):
    """A range of indices in a row, for each token. It is empty unless `start < stop`."""

    start: Int[Array, "*token"]
    stop: Int[Array, "*token"]

    def contains(self, indices: Int[Array, "*token key"]) -> Bool[Array, "*token key"]:
        return (self.start[..., None] <= indices) & (indices < self.stop[..., None])


class SequenceSpans(NamedTuple):
    """Where in the row each token's sequence lies, up to and including the token."""

    prompt: Span
    """The shared prompt. It is empty if the prompt is in the token's own run."""
    own: Span
    """The token's own run."""

    @staticmethod
    def of(positions: Int[Array, " token"]) -> "SequenceSpans":
        indices = jnp.arange(len(positions))
        begins_run = positions != jnp.roll(positions, 1) + 1
        run_start = jax.lax.cummax(jnp.where(begins_run, indices, 0))
        prompt_start = jax.lax.cummax(jnp.where(positions == 0, indices, 0))
        prompt_stop = prompt_start + positions - (indices - run_start)
        return SequenceSpans(Span(prompt_start, prompt_stop), Span(run_start, indices + 1))

    def last(self, count: int) -> "SequenceSpans":
        """Returns the last `count` tokens of each sequence, which a sliding window shows."""
        prompt, own = self
        from_prompt = count - (own.stop - own.start)
        return SequenceSpans(
            Span(jnp.maximum(prompt.start, prompt.stop - from_prompt), prompt.stop),
            Span(jnp.maximum(own.start, own.stop - count), own.stop),
        )

    def contains(self, indices: Int[Array, "*token key"]) -> Bool[Array, "*token key"]:
        return self.prompt.contains(indices) | self.own.contains(indices)

    def overlaps(
        self, starts: Int[Array, " range"], stops: Int[Array, " range"]
    ) -> Bool[Array, "*token range"]:
        """Returns whether each token's sequence reaches into each of some ranges of indices."""
        prompt, own = (
            jnp.maximum(span.start[..., None], starts) < jnp.minimum(span.stop[..., None], stops)
            for span in self
        )
        return prompt | own

    def at(self, indices: Int[Array, "..."]) -> "SequenceSpans":
        """Returns the spans of the tokens at these indices."""
        return jax.tree.map(lambda array: array[indices], self)

    @property
    def fork(self) -> Int[Array, "*token"]:
        """The index of the last token of `prompt`, where the reply branches off, or -1."""
        return jnp.where(self.prompt.start < self.prompt.stop, self.prompt.stop - 1, -1)

    @property
    def previous(self) -> Int[Array, "*token"]:
        """The index of the token before this one in its sequence, or -1."""
        before = self.own.stop - 2
        return jnp.where(before >= self.own.start, before, self.fork)
