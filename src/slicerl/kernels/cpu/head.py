"""Log-probs in tiles of tokens by ids, each small enough for the processor's cache.

A CPU is short of arithmetic rather than of memory, so the head's products are kept for the backward
pass. That is written out, since it must skip the tokens past the last real one. Only the softmax's
derivative is by hand: `to_logits` is differentiated by JAX.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.cpu.matmul import transposed
from slicerl.kernels.interface import Targets, TokenScores, ToLogits
from slicerl.kernels.softmax import EXCLUDED
from slicerl.kernels.xla import product


class Tiling(NamedTuple):
    ids: int = 2048
    tokens: tuple[int, ...] = (512, 128)
    """Long chunks are faster, and short ones waste less at the end. Each divides the one before."""


class _Chunk(NamedTuple):
    """Some tokens of every row. Its arrays are [row, token, ...]."""

    start: Int[Array, ""]
    size: int

    def take(self, array: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, self.start, self.size, 1)

    def put(self, array: Array, part: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(array, part, self.start, 1)


@dataclass(frozen=True)
class _Head:
    to_logits: ToLogits
    with_entropy: bool
    vocab_size: int
    width: int
    """Of a slice of the vocabulary. The last slice overlaps the one before, rather than pad it."""
    chunks: tuple[int, ...]

    @property
    def slices(self) -> int:
        return -(-self.vocab_size // self.width)

    def first_id(self, number: Array) -> Array:
        return jnp.minimum(number * self.width, self.vocab_size - self.width)

    def ids(self, number: Array) -> Int[Array, " id"]:
        return self.first_id(number) + jnp.arange(self.width)

    def logits(self, number: Array, products: Array) -> Float32[Array, "row token id"]:
        logits = self.to_logits(products, self.ids(number))
        if self.vocab_size % self.width == 0:
            return logits
        return jnp.where(self.ids(number) >= number * self.width, logits, EXCLUDED)

    def over_chunks[State](
        self, visit: Callable[[_Chunk, State], State], state: State, tokens: Array
    ) -> State:
        """Covers the first `tokens` of each row, with the longest chunks that fit."""
        wanted = tokens + -tokens % self.chunks[-1]
        done = jnp.zeros_like(tokens)
        for size in self.chunks:
            state = jax.lax.fori_loop(
                done // size,
                wanted // size,
                lambda number, state, size=size: visit(_Chunk(number * size, size), state),
                state,
            )
            done = wanted - wanted % size
        return state


class _Inputs(NamedTuple):
    ids: Int[Array, "row token"]
    tokens: Int[Array, ""]
    """How many are real in the fullest row."""


class _Softmax(NamedTuple):
    """Of one slice of the vocabulary."""

    peak: Float32[Array, "row token"]
    total: Float32[Array, "row token"]
    spread: Float32[Array, "row token"]
    """How far the logits are below the peak, weighted as they are in the total."""
    wanted: Float32[Array, "row token"]
    """The target's logit, if it is in this slice."""


class _Saved(NamedTuple):
    hidden: Float[Array, "row token embed"]
    weight: Float[Array, "vocab embed"]
    inputs: _Inputs
    products: Float32[Array, "slice row token id"]
    entropy: Float32[Array, "row token"]
    normaliser: Float32[Array, "row token"]


def tiled_logprobs(
    targets: Targets,
    weight: Float[Array, "vocab embed"],
    to_logits: ToLogits,
    with_entropy: bool,
    tiling: Tiling,
) -> TokenScores:
    length = targets.ids.shape[1]
    chunks = tuple(size for size in tiling.tokens if size <= length) or (length,)
    padding = [(0, 0), (0, -length % chunks[-1])]
    head = _Head(to_logits, with_entropy, len(weight), min(tiling.ids, len(weight)), chunks)
    inputs = _Inputs(jnp.pad(targets.ids, padding), targets.real.sum(1).max())
    scores = _scores(head, jnp.pad(targets.hidden, [*padding, (0, 0)]), weight, inputs)
    return jax.tree.map(lambda array: array[:, :length], scores)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(head: _Head, hidden: Array, weight: Array, inputs: _Inputs) -> TokenScores:
    return _forward(head, hidden, weight, inputs, keeps=False)[0]


def _forward(
    head: _Head, hidden: Array, weight: Array, inputs: _Inputs, keeps: bool = True
) -> tuple[TokenScores, _Saved]:
    def visit_slice(kept: Array, number: Array) -> tuple[Array, _Softmax]:
        part = jax.lax.dynamic_slice_in_dim(weight, head.first_id(number), head.width)

        def visit(chunk: _Chunk, state: tuple[Array, _Softmax]) -> tuple[Array, _Softmax]:
            kept, softmax = state
            products = product(chunk.take(hidden), part)
            if keeps:
                corner = number, 0, chunk.start, 0
                kept = jax.lax.dynamic_update_slice(kept, products[None], corner)
            found = _softmax(head, number, products, chunk.take(inputs.ids))
            return kept, jax.tree.map(chunk.put, softmax, found)

        zeros = jnp.zeros(inputs.ids.shape)
        empty = _Softmax(peak=zeros, total=zeros + 1, spread=zeros, wanted=zeros)
        return head.over_chunks(visit, (kept, empty), inputs.tokens)

    kept = jnp.zeros((head.slices if keeps else 0, *inputs.ids.shape, head.width))
    kept, parts = jax.lax.scan(visit_slice, kept, jnp.arange(head.slices))
    normaliser = jax.nn.logsumexp(parts.peak + jnp.log(parts.total), 0)
    depth = normaliser - parts.peak
    entropy = (jnp.exp(-depth) * (parts.spread + parts.total * depth)).sum(0)
    scores = TokenScores(parts.wanted.sum(0) - normaliser, entropy)
    return scores, _Saved(hidden, weight, inputs, kept, entropy, normaliser)


def _softmax(head: _Head, number: Array, products: Array, ids: Array) -> _Softmax:
    logits = head.logits(number, products)
    peak = logits.max(-1)
    below = peak[..., None] - logits
    weights = jnp.exp(-below)
    spread = (weights * below).sum(-1) if head.with_entropy else jnp.zeros_like(peak)
    place = (ids - head.first_id(number))[..., None]
    wanted = jnp.take_along_axis(logits, place, -1, mode="clip")[..., 0]
    return _Softmax(
        peak, weights.sum(-1), spread, jnp.where(ids // head.width == number, wanted, 0)
    )


def _backward(head: _Head, saved: _Saved, incoming: TokenScores) -> tuple[Array, Array, None]:
    weight = saved.weight
    rows, _, embed = saved.hidden.shape

    def of_tile(number: Array, chunk: _Chunk) -> Float[Array, "row token id"]:
        def column(array: Array) -> Array:
            return chunk.take(array)[..., None]

        corner = number, 0, chunk.start, 0
        products = jax.lax.dynamic_slice(saved.products, corner, (1, rows, chunk.size, head.width))
        logits, through_logits = jax.vjp(functools.partial(head.logits, number), products[0])
        logprobs = logits - column(saved.normaliser)
        chances = jnp.exp(logprobs)
        is_target = head.ids(number) == column(saved.inputs.ids)
        of_logits = column(incoming.logprobs) * (is_target - chances)
        if head.with_entropy:
            of_logits -= column(incoming.entropy) * chances * (logprobs + column(saved.entropy))
        return through_logits(of_logits)[0].astype(weight.dtype)

    def visit_slice(sums: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
        first = head.first_id(number)
        part = jax.lax.dynamic_slice_in_dim(weight, first, head.width)

        def visit(chunk: _Chunk, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            of_hidden, of_part = sums
            of_products = of_tile(number, chunk).reshape(-1, head.width)
            more = _dot(of_products, part).reshape(rows, -1, embed)
            of_hidden = chunk.put(of_hidden, chunk.take(of_hidden) + more)
            hidden = chunk.take(saved.hidden).reshape(-1, embed)
            return of_hidden, of_part + _dot(transposed(of_products), hidden)

        of_hidden, of_weight = sums
        start = of_hidden, jnp.zeros(part.shape)
        of_hidden, of_part = head.over_chunks(visit, start, saved.inputs.tokens)
        of_part = of_part.astype(weight.dtype)
        return (of_hidden, jax.lax.dynamic_update_slice_in_dim(of_weight, of_part, first, 0)), None

    # In reverse, so that the last slice's zeros in the overlap are written over.
    start = jnp.zeros(saved.hidden.shape), jnp.zeros_like(weight)
    sums, _ = jax.lax.scan(visit_slice, start, jnp.arange(head.slices), reverse=True)
    of_hidden, of_weight = sums
    return of_hidden.astype(saved.hidden.dtype), of_weight, None


_scores.defvjp(_forward, _backward)

_dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
