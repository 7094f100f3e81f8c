"""The CPU's head, which computes tiles of tokens by ids that fit the processor's cache."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.head import (
    Chunk,
    Inputs,
    Logits,
    Slices,
    SliceSummary,
    Softmax,
    on_padded_rows,
    sum_of,
)
from slicerl.kernels.interface import Targets, TokenScores, ToLogits
from slicerl.kernels.matmul import matmul, transposed

type _Matrices = list[Float[Array, "vocab inner"]]
type _AllRaw = Float32[Array, "slice row token id"]
type _Saved = tuple[Inputs, _Matrices, Int[Array, ""], Softmax, _AllRaw]


def tiled_logprobs(
    targets: Targets,
    weight: Float[Array, "vocab embed"],
    to_logits: ToLogits,
    with_entropy: bool,
    slice_ids: int = 2048,
    chunk_sizes: tuple[int, ...] = (512, 128),
) -> TokenScores:
    """Scans over slices of the vocabulary, and within each loops over chunks of tokens.

    A CPU is short of arithmetic rather than of memory, so the matmuls' results are saved for the
    backward pass. Long chunks are faster, and short ones waste less at the end of a row. Each of
    the `chunk_sizes` must divide the one before it.
    """
    length = targets.ids.shape[1]
    chunk_sizes = tuple(size for size in chunk_sizes if size <= length) or (length,)
    slices = Slices(len(weight), min(slice_ids, len(weight)))
    head = _TiledHead(to_logits, with_entropy, slices, chunk_sizes)
    return on_padded_rows(functools.partial(_tiled, head), targets, weight, chunk_sizes[-1])


class _TiledHead(NamedTuple):
    """The static arguments of `_tiled`."""

    to_logits: ToLogits
    with_entropy: bool
    slices: Slices
    chunk_sizes: tuple[int, ...]

    def take(self, matrices: _Matrices, number: Array) -> list[Float[Array, "id inner"]]:
        first_id, width = self.slices.first_id(number), self.slices.width
        return [jax.lax.dynamic_slice_in_dim(matrix, first_id, width) for matrix in matrices]

    def logits(self, number: Array, raw: Logits) -> Logits:
        return self.slices.masked(number, self.to_logits(raw, self.slices.ids(number)))

    def summary(self, number: Array, raw: Logits, ids: Int[Array, "row token"]) -> SliceSummary:
        logits = self.logits(number, raw)
        in_slice = (ids - self.slices.first_id(number))[..., None]
        target_logit = jnp.take_along_axis(logits, in_slice, -1, mode="clip")[..., 0]
        target_logit = jnp.where(ids // self.slices.width == number, target_logit, 0)
        return SliceSummary.of(logits, target_logit, self.with_entropy)

    def over_chunks[State](
        self, body: Callable[[Chunk, State], State], state: State, real_tokens: Int[Array, ""]
    ) -> State:
        """Folds `body` over the first `real_tokens` of each row, in the longest chunks that fit."""
        wanted = real_tokens + -real_tokens % self.chunk_sizes[-1]
        done = jnp.zeros_like(real_tokens)
        for size in self.chunk_sizes:
            state = jax.lax.fori_loop(
                done // size,
                wanted // size,
                lambda number, state, size=size: body(Chunk(number * size, size), state),
                state,
            )
            done = wanted - wanted % size
        return state


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled(
    head: _TiledHead, inputs: Inputs, matrices: _Matrices, ids: Array, real_tokens: Array
) -> TokenScores:
    return _forward(head, inputs, matrices, ids, real_tokens, saves_raw=False)[0]


def _forward(
    head: _TiledHead,
    inputs: Inputs,
    matrices: _Matrices,
    ids: Int[Array, "row token"],
    real_tokens: Int[Array, ""],
    saves_raw: bool = True,
) -> tuple[TokenScores, _Saved]:
    type State = tuple[_AllRaw, SliceSummary]
    slices = head.slices

    def score_slice(all_raw: _AllRaw, number: Array) -> State:
        parts = head.take(matrices, number)

        def score_tile(chunk: Chunk, state: State) -> State:
            all_raw, summary = state
            raw = sum_of(map(matmul, chunk.take(inputs), parts))
            if saves_raw:
                corner = number, 0, chunk.start, 0
                all_raw = jax.lax.dynamic_update_slice(all_raw, raw[None], corner)
            return all_raw, chunk.put(summary, head.summary(number, raw, chunk.take(ids)))

        zeros = jnp.zeros(ids.shape)
        empty = SliceSummary(peak=zeros, total=zeros + 1, moment=zeros, target_logit=zeros)
        return head.over_chunks(score_tile, (all_raw, empty), real_tokens)

    all_raw = jnp.zeros((slices.length if saves_raw else 0, *ids.shape, slices.width))
    all_raw, summaries = jax.lax.scan(score_slice, all_raw, jnp.arange(slices.length))
    softmax = summaries.softmax(ids)
    return softmax.scores, (inputs, matrices, real_tokens, softmax, all_raw)


def _backward(
    head: _TiledHead, saved: _Saved, grad: TokenScores
) -> tuple[Inputs, _Matrices, None, None]:
    type Sums = tuple[list[Array], list[Array]]
    """The gradients of the inputs, and those of the matrices or of a slice of each."""
    inputs, matrices, real_tokens, softmax, all_raw = saved
    slices = head.slices
    rows, dtype = len(softmax.ids), matrices[0].dtype
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)

    def tile_gradient(number: Array, chunk: Chunk) -> Float[Array, "row*token id"]:
        corner = number, 0, chunk.start, 0
        raw = jax.lax.dynamic_slice(all_raw, corner, (1, rows, chunk.size, slices.width))[0]
        to_logits = functools.partial(head.logits, number)
        grad_raw = chunk.take(softmax).grad_raw(
            to_logits, raw, None, slices.ids(number), chunk.take(grad), head.with_entropy
        )
        return grad_raw.astype(dtype).reshape(-1, slices.width)

    def add_slice(sums: Sums, number: Array) -> tuple[Sums, None]:
        parts = head.take(matrices, number)

        def add_tile(chunk: Chunk, sums: Sums) -> Sums:
            grad_inputs, grad_parts = sums
            grad_raw = tile_gradient(number, chunk)

            def add_to_input(total: Array, part: Array) -> Array:
                return total + dot(grad_raw, part).reshape(total.shape)

            def add_to_part(total: Array, x: Array) -> Array:
                return total + dot(transposed(grad_raw), x.reshape(len(grad_raw), -1))

            own = list(map(add_to_input, chunk.take(grad_inputs), parts))
            grad_parts = list(map(add_to_part, grad_parts, chunk.take(inputs)))
            return chunk.put(grad_inputs, own), grad_parts

        def put(whole: Array, part: Array) -> Array:
            first_id = slices.first_id(number)
            return jax.lax.dynamic_update_slice_in_dim(whole, part.astype(dtype), first_id, 0)

        grad_inputs, grad_matrices = sums
        start = grad_inputs, [jnp.zeros(part.shape) for part in parts]
        grad_inputs, grad_parts = head.over_chunks(add_tile, start, real_tokens)
        return (grad_inputs, list(map(put, grad_matrices, grad_parts))), None

    # The scan runs in reverse, so that the last slice's zeros in the overlap are overwritten.
    zeros = [jnp.zeros(x.shape) for x in inputs], [jnp.zeros_like(matrix) for matrix in matrices]
    sums, _ = jax.lax.scan(add_slice, zeros, jnp.arange(slices.length), reverse=True)
    grad_inputs, grad_matrices = sums
    return [grad_x.astype(dtype) for grad_x in grad_inputs], grad_matrices, None, None


_tiled.defvjp(_forward, _backward)
