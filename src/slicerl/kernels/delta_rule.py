"""The gated delta rule (Yang and others, "Gated Delta Networks", 2024), as array operations.

First q, k and v go through a short causal convolution and a SiLU, and q and k are normalised. Each
head then keeps a memory S of shape [key_dim, value_dim], and computes for each token

    S = exp(log_decay) * S
    S = S + outer(k, beta * (v - k @ S))
    output = q @ S

`decode_step` does just that. `prefill_chunk` and `packed_row` solve a chunk of tokens at once: what
a token writes depends linearly on what the tokens before it wrote, so one triangular system gives
all of it. Here "before it" is any mask of ancestors, and each token starts from one of several
memories. So a chunk of a packed row may hold the ends and the beginnings of many sequences.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from slicerl.kernels.interface import DeltaFilters, DeltaInputs, DeltaOutputs, DeltaState
from slicerl.kernels.shapes import DELTA_CHUNK, DELTA_REMAT_CHUNKS
from slicerl.kernels.spans import SequenceSpans

_NORM_EPSILON = 1e-6

type _Memories = Float32[Array, "memory key_head group key_dim value_dim"]
type _Channels = Float[Array, "*batch key_head channel"]


def decode_step(
    inputs: DeltaInputs, filters: DeltaFilters, states: DeltaState
) -> tuple[DeltaOutputs, DeltaState]:
    """Advances a batch of sequences by one token each.

    It uses no matmul, so an accelerator does not round the memories.
    """
    history = jnp.concatenate([states.recent, channels(inputs)[:, :, None]], 2)
    q, k, v, log_decay, beta = convolve(inputs, filters, jnp.unstack(history, axis=2))
    q = q[:, :, None, :, None]
    k = k[:, :, None, :, None]
    memory = states.memory * jnp.exp(log_decay)[..., None, None]
    written = beta[..., None] * (v - (k * memory).sum(-2))
    # The output is computed from the old memory, so that one pass over it gives both sums.
    outputs = (q * memory).sum(-2) + (q * k).sum(-2) * written
    new_states = DeltaState(history[:, :, 1:], memory + k * written[..., None, :])
    return outputs.astype(inputs.v.dtype), new_states


def prefill_chunk(
    inputs: DeltaInputs, filters: DeltaFilters, state: DeltaState, count: Int[Array, ""]
) -> tuple[DeltaOutputs, DeltaState]:
    """Advances one sequence by the first `count` tokens of a chunk. The others are padding."""
    tokens = len(inputs.q)
    taps = filters.q.shape[-1]
    is_real = jnp.arange(tokens)[:, None, None] < count
    history = jnp.concatenate(
        [state.recent.swapaxes(0, 1), jnp.where(is_real, channels(inputs), 0)]
    )
    # Padding neither decays the memory nor writes to it.
    inputs = inputs._replace(
        log_decay=jnp.where(is_real, inputs.log_decay, 0), beta=jnp.where(is_real, inputs.beta, 0)
    )
    convolved = convolve(inputs, filters, [history[tap : tap + tokens] for tap in range(taps)])
    terms = _ChunkTerms.of(convolved, ancestors=jnp.tri(tokens, dtype=bool))
    outputs, (memory,) = terms.apply(
        state.memory[None], starts_from=jnp.ones((1, tokens), bool), ends=jnp.array([tokens - 1])
    )
    recent = jax.lax.dynamic_slice_in_dim(history, count, taps - 1).swapaxes(0, 1)
    return outputs.astype(inputs.v.dtype), DeltaState(recent, memory)


def packed_row(
    positions: Int[Array, " token"],
    inputs: DeltaInputs,
    filters: DeltaFilters,
    chunk: int = DELTA_CHUNK,
) -> DeltaOutputs:
    """Computes the rule over one packed row for training, as a scan over chunks of tokens.

    The scan carries two memories: the one after the last token, and the one after the last shared
    prompt, from which each later reply starts. The chunks are grouped into segments of up to
    `DELTA_REMAT_CHUNKS`, and the backward pass recomputes one segment at a time.
    """
    length = len(positions)
    segments = math.ceil(length / (chunk * DELTA_REMAT_CHUNKS))
    grid = segments, math.ceil(length / (chunk * segments)), chunk

    def padded(array: Array) -> Array:
        return jnp.pad(array, [(0, math.prod(grid) - length)] + [(0, 0)] * (array.ndim - 1))

    def in_chunks(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda array: array.reshape(*grid, *array.shape[1:]), tree)

    spans = SequenceSpans.of(padded(positions))
    convolved = _convolve_row(jax.tree.map(padded, inputs), filters, spans.previous)
    indices = jnp.arange(math.prod(grid))
    is_fork = jnp.zeros(len(indices), bool).at[spans.fork].set(True, wrap_negative_indices=False)
    masks = jax.vmap(jax.vmap(_chunk_masks))(*in_chunks((spans, indices, is_fork)))

    _, heads, group, value_dim = inputs.v.shape
    empty = jnp.zeros((2, heads, group, inputs.k.shape[-1], value_dim))
    _, outputs = jax.lax.scan(jax.checkpoint(_scan_segment), empty, (in_chunks(convolved), masks))
    return outputs.reshape(-1, heads, group, value_dim)[:length].astype(inputs.v.dtype)


def channels(inputs: DeltaInputs) -> _Channels:
    """Returns q, k and v side by side, as the convolution takes them."""
    values = inputs.v.reshape(*inputs.q.shape[:-1], -1)
    return jnp.concatenate([inputs.q, inputs.k, values], -1)


def convolve(
    inputs: DeltaInputs, filters: DeltaFilters, history: Sequence[_Channels]
) -> DeltaInputs:
    """Returns the inputs after the convolution, the SiLU and the normalisation, in float32.

    `history` has the channels that each tap multiplies, oldest first.
    """
    heads, key_dim, taps = filters.q.shape
    weights = jnp.concatenate([filters.q, filters.k, filters.v.reshape(heads, -1, taps)], 1)
    weights = weights.astype(jnp.float32)
    total = sum(earlier * weights[..., tap] for tap, earlier in enumerate(history))
    q, k, v = jnp.split(jax.nn.silu(total), [key_dim, 2 * key_dim], -1)
    return inputs._replace(
        q=_normalised(q) / math.sqrt(key_dim), k=_normalised(k), v=v.reshape(inputs.v.shape)
    )


def _normalised(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + _NORM_EPSILON)


@jax.checkpoint
def _convolve_row(
    inputs: DeltaInputs, filters: DeltaFilters, previous: Int[Array, " token"]
) -> DeltaInputs:
    """Convolves a packed row, where `previous` is the token before each in its sequence, or -1."""
    history = [channels(inputs)]
    while len(history) < filters.q.shape[-1]:
        earlier = history[0].at[previous]
        history.insert(0, earlier.get(mode="fill", fill_value=0, wrap_negative_indices=False))
    return convolve(inputs, filters, history)


class _ChunkTerms(NamedTuple):
    """The terms of a chunk that depend on no memory, so that many chunks compute them at once."""

    q: Float32[Array, "token key_head key_dim"]
    k: Float32[Array, "token key_head key_dim"]
    v: Float32[Array, "key_head group token value_dim"]
    memory_decay: Float32[Array, "key_head group token"]
    """The share of its starting memory that is left at each token."""
    decay: Float32[Array, "key_head group token ancestor"]
    """The share of what an ancestor wrote that is left at each token."""
    solver: Float32[Array, "key_head group token ancestor"]
    """Maps the starting memories' errors on v to what each token writes."""
    attention: Float32[Array, "key_head group token ancestor"]
    """Maps what the tokens write to their outputs."""

    @staticmethod
    def of(inputs: DeltaInputs, ancestors: Bool[Array, "token ancestor"]) -> "_ChunkTerms":
        """Computes the terms of convolved inputs. A token counts as one of its own `ancestors`."""
        q, k, v, log_decay, beta = inputs
        log_total = jnp.einsum(
            "ta,ahg->hgt", ancestors.astype(jnp.float32), log_decay, precision="highest"
        )
        log_between = log_total[..., None] - log_total[..., None, :]
        decay = jnp.exp(jnp.where(ancestors, log_between, -jnp.inf))
        beta = jnp.moveaxis(beta, 0, -1)[..., None]
        overlap = beta * decay * jnp.einsum("thk,ahk->hta", k, k)[:, None]
        solver = jax.scipy.linalg.solve_triangular(
            overlap, beta * jnp.eye(len(q)), lower=True, unit_diagonal=True
        )
        attention = decay * jnp.einsum("thk,ahk->hta", q, k)[:, None]
        v = jnp.moveaxis(v, 0, 2)
        return _ChunkTerms(q, k, v, jnp.exp(log_total), decay, solver, attention)

    def apply(
        self,
        memories: _Memories,
        starts_from: Bool[Array, "memory token"],
        ends: Int[Array, " end"],
    ) -> tuple[Float32[Array, "token key_head group value_dim"], _Memories]:
        """Returns the chunk's outputs, and the memory after each of the tokens `ends`."""
        left = starts_from[:, None, None] * self.memory_decay

        def read_memory(x: Float32[Array, "token key_head key_dim"]) -> Array:
            return (left[..., None] * jnp.einsum("thk,mhgkv->mhgtv", x, memories)).sum(0)

        written = self.solver @ (self.v - read_memory(self.k))
        outputs = read_memory(self.q) + self.attention @ written
        # This is not a matmul, because an accelerator would round the memories in one.
        old = (jnp.moveaxis(left[..., ends], -1, 0)[..., None, None] * memories).sum(1)
        written_at_ends = self.decay[:, :, ends, :, None] * written[:, :, None]
        new = jnp.einsum("thk,hgetv->ehgkv", self.k, written_at_ends)
        return jnp.moveaxis(outputs, 2, 0), old + new


class _ChunkMasks(NamedTuple):
    """How the tokens of a packed row's chunk depend on each other and on the two memories."""

    ancestors: Bool[Array, "token ancestor"]
    starts_from: Bool[Array, "memory token"]
    """A token whose sequence begins within the chunk starts from neither memory."""
    ends: Int[Array, " memory"]
    """The token after which each memory is replaced, or -1 to keep the memory."""


def _chunk_masks(
    spans: SequenceSpans, indices: Int[Array, " token"], is_fork: Bool[Array, " token"]
) -> _ChunkMasks:
    first = indices[0]
    from_last_token = spans.contains(first[None] - 1)[:, 0]
    from_prompt = ~from_last_token & (spans.fork >= 0) & (spans.prompt.start < first)
    last_fork = jnp.where(is_fork, indices - first, -1).max()
    return _ChunkMasks(
        ancestors=spans.contains(indices),
        starts_from=jnp.stack([from_last_token, from_prompt]),
        ends=jnp.stack([len(indices) - 1, last_fork]),
    )


def _scan_segment(
    memories: _Memories, segment: tuple[DeltaInputs, _ChunkMasks]
) -> tuple[_Memories, Float32[Array, "chunk token key_head group value_dim"]]:
    """Computes the terms of all chunks of a segment at once, and carries the memories through."""

    def advance(
        memories: _Memories, chunk: tuple[_ChunkTerms, _ChunkMasks]
    ) -> tuple[_Memories, Array]:
        terms, masks = chunk
        outputs, after = terms.apply(memories, masks.starts_from, masks.ends)
        return jnp.where(masks.ends.reshape(-1, 1, 1, 1, 1) >= 0, after, memories), outputs

    inputs, masks = segment
    terms = jax.vmap(_ChunkTerms.of)(inputs, masks.ancestors)
    return jax.lax.scan(advance, memories, (terms, masks))
