"""The GPU's head, which takes one chunk of tokens against the whole vocabulary at a time."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.mesh import AnyMesh, weight_sharding
from slicerl.kernels.accumulation import TrainingWeight, Weight, read
from slicerl.kernels.head import (
    Chunk,
    Inputs,
    Logits,
    PerToken,
    Softmax,
    Weights,
    close_sum,
    is_frozen,
    on_padded_rows,
    open_sum,
    sum_of,
)
from slicerl.kernels.interface import MASK_VALUE, Targets, TokenScores, ToLogits
from slicerl.kernels.matmul import matmul

type _Matrix = Float[Array, "vocab inner"]
type _AllProbs = Float[Array, "row token vocab"] | None


def chunked_logprobs(
    targets: Targets,
    weight: Weight,
    to_logits: ToLogits,
    with_entropy: bool,
    keep_logits: bool,
    chunk_tokens: int,
    mesh: AnyMesh,
) -> TokenScores:
    """Loops over chunks of tokens. On one chip, each adds straight to the weight's gradient sum."""
    # Much of a short row is its prompt, so half of it can often be skipped.
    chunk_tokens = min(chunk_tokens, math.ceil(targets.ids.shape[1] / 2))
    head = _ChunkedHead(to_logits, with_entropy, keep_logits, chunk_tokens, mesh)
    return on_padded_rows(functools.partial(_chunked, head), targets, weight, chunk_tokens)


class _ChunkedHead(NamedTuple):
    """The static arguments of `_chunked`."""

    to_logits: ToLogits
    with_entropy: bool
    keep_logits: bool
    chunk_tokens: int
    mesh: AnyMesh

    def gathered(self, matrix: _Matrix) -> _Matrix:
        """Shards an array as the head's weight is, but without FSDP."""
        if self.mesh.size == 1:
            return matrix
        axes = tuple(zip(("vocab", "embed"), matrix.shape, strict=True))
        sharding = weight_sharding(axes, self.mesh, fsdp=False)
        return jax.lax.with_sharding_constraint(matrix, sharding)

    def over_chunks[State](
        self, body: Callable[[Chunk, State], State], state: State, real_tokens: Int[Array, ""]
    ) -> State:
        """Folds `body` over the chunks that hold the first `real_tokens` of each row."""
        size = self.chunk_tokens

        def step(number: Array, state: State) -> State:
            return body(Chunk(number * size, size), state)

        return jax.lax.fori_loop(0, (real_tokens + size - 1) // size, step, state)


class _ChunkedResiduals(NamedTuple):
    """What `_chunked` saves. The `weights` are as they were given, and the `matrices` gathered."""

    inputs: Inputs
    weights: Weights
    matrices: list[_Matrix]
    real_tokens: Int[Array, ""]
    softmax: Softmax
    all_probs: _AllProbs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(
    head: _ChunkedHead, inputs: Inputs, weights: Weights, ids: Array, real_tokens: Array
) -> TokenScores:
    return _forward(head._replace(keep_logits=False), inputs, weights, ids, real_tokens)[0]


def _forward(
    head: _ChunkedHead, inputs: Inputs, weights: Weights, ids: Array, real_tokens: Array
) -> tuple[TokenScores, _ChunkedResiduals]:
    type State = tuple[Float32[Array, "row token 3"], _AllProbs]
    # The weight is gathered once here, or FSDP would gather it again for every chunk.
    matrices = list(map(head.gathered, read(weights)))
    vocab_size, dtype = len(matrices[0]), matrices[0].dtype

    def score_chunk(chunk: Chunk, state: State) -> State:
        results, all_probs = state
        raw = sum_of(map(matmul, chunk.take(inputs), matrices))
        logits = head.to_logits(raw, jnp.arange(vocab_size))
        lse = _logsumexp(logits)[..., None]
        probs = jnp.exp(logits - lse)
        logprob = jnp.take_along_axis(logits, chunk.take(ids)[..., None], -1) - lse
        entropy = jnp.zeros_like(logprob)
        if head.with_entropy:
            entropy = (probs * (lse - logits)).sum(-1, keepdims=True)
        if all_probs is not None:
            all_probs = chunk.put(all_probs, probs.astype(dtype))
        return chunk.put(results, jnp.concatenate([logprob, entropy, lse], -1)), all_probs

    # XLA cannot shard an array that it leaves unfilled.
    allocate = jax.lax.empty if head.mesh.size == 1 else jnp.zeros
    all_probs = allocate((*ids.shape, vocab_size), dtype) if head.keep_logits else None
    start = jnp.zeros((*ids.shape, 3), jnp.float32), all_probs
    results, all_probs = head.over_chunks(score_chunk, start, real_tokens)
    logprobs, entropy, lse = jnp.unstack(results, axis=-1)
    softmax = Softmax(ids, TokenScores(logprobs, entropy), lse)
    saved = _ChunkedResiduals(inputs, weights, matrices, real_tokens, softmax, all_probs)
    return softmax.scores, saved


def _logsumexp(logits: Logits) -> PerToken:
    """Returns the log-sum-exp in one pass over the logits, where JAX's takes two."""

    def merge(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        (peak, total), (other_peak, other_total) = one, other
        shrink = jnp.exp(-jnp.abs(peak - other_peak))
        merged = jnp.where(
            peak > other_peak, total + shrink * other_total, shrink * total + other_total
        )
        return jnp.maximum(peak, other_peak), merged

    nothing = np.float32(MASK_VALUE), np.float32(0)
    peak, total = jax.lax.reduce((logits, jnp.ones_like(logits)), nothing, merge, [logits.ndim - 1])
    return peak + jnp.log(total)


def _backward(
    head: _ChunkedHead, saved: _ChunkedResiduals, grad: TokenScores
) -> tuple[Inputs, list[Array | None], None, None]:
    type Sums = tuple[Array, Float32[Array, "*row vocab inner"] | None]
    inputs, weights, matrices, real_tokens, softmax, all_probs = saved
    vocabulary = jnp.arange(len(matrices[0]))

    def add_chunk(chunk: Chunk, sums: list[Sums]) -> list[Sums]:
        own_inputs = chunk.take(inputs)
        grad_raw = chunk.take(softmax).grad_raw(
            lambda raw: head.to_logits(raw, vocabulary),
            sum_of(map(matmul, own_inputs, matrices)),
            chunk.take(all_probs),
            vocabulary,
            chunk.take(grad),
            head.with_entropy,
        )
        grad_raw = grad_raw.astype(matrices[0].dtype)

        def add_term(sums: Sums, x: Array, matrix: _Matrix) -> Sums:
            grad_x, total = sums
            if total is not None:
                axes = "rtv,rte->rve" if total.ndim == 3 else "rtv,rte->ve"
                total += jnp.einsum(axes, grad_raw, x, preferred_element_type=jnp.float32)
            return chunk.put(grad_x, grad_raw @ matrix), total

        return list(map(add_term, sums, own_inputs, matrices))

    def open_rows(weight: Weight) -> Array | None:
        """Each chip sums its own row's chunks, so the chips exchange the gradient only once."""
        return None if is_frozen(weight) else jnp.zeros((len(softmax.ids), *weight.shape))

    def close_rows(weight: Weight, by_row: Array | None) -> Array | None:
        if by_row is None:
            return None
        total = jax.lax.reduce_sum(by_row.astype(weight.dtype), [0])
        if not isinstance(weight, TrainingWeight):
            return total
        weight.add_gradient(total)
        return None

    opened, closed = (open_sum, close_sum) if head.mesh.size == 1 else (open_rows, close_rows)
    start = list(zip(map(jnp.zeros_like, inputs), map(opened, weights), strict=True))
    grad_inputs, totals = zip(*head.over_chunks(add_chunk, start, real_tokens), strict=True)
    return list(grad_inputs), list(map(closed, weights, totals)), None, None


_chunked.defvjp(_forward, _backward)
