"""The gated delta rule, as plain array operations that every set uses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from slicerl.kernels.interface import DeltaFilters, DeltaInputs, DeltaOutputs, DeltaState
from slicerl.kernels.lineage import Lineage
from slicerl.kernels.shapes import DELTA_CHUNK, DELTA_STRETCH

# Part: The delta rule for a chunk of tokens at once (Yang and others, "Gated Delta Networks",
# 2024).
#
# What a token writes depends linearly on what the tokens before it wrote, so one triangular system
# gives all of it. Here "before it" is any mask of ancestors, and each token starts from one of
# several memories. So a chunk may hold the ends and beginnings of many sequences.

type Memories = Float32[Array, "memory key_head group key_size value_size"]


class ChunkTerms(NamedTuple):
    """All that does not depend on the memories, and so can be computed for many chunks at once."""

    q: Float32[Array, "token key_head key_size"]
    k: Float32[Array, "token key_head key_size"]
    v: Float32[Array, "key_head group token value_size"]
    kept: Float32[Array, "key_head group token"]
    """The share of its starting memory that is left at each token."""
    decay: Float32[Array, "key_head group token ancestor"]
    solver: Float32[Array, "key_head group token ancestor"]
    """Makes what each token writes of the errors that the starting memories would make."""
    attention: Float32[Array, "key_head group token ancestor"]

    @staticmethod
    def of(inputs: DeltaInputs, ancestors: Bool[Array, "token ancestor"]) -> "ChunkTerms":
        """A token is one of its own `ancestors`."""
        q, k, v, log_decay, beta = inputs
        log_kept = jnp.einsum(
            "ta,ahg->hgt", ancestors.astype(jnp.float32), log_decay, precision="highest"
        )
        between = log_kept[..., None] - log_kept[..., None, :]
        decay = jnp.exp(jnp.where(ancestors, between, -jnp.inf))
        beta = jnp.moveaxis(beta, 0, -1)[..., None]
        overlap = beta * decay * jnp.einsum("thk,ahk->hta", k, k)[:, None]
        solver = jax.scipy.linalg.solve_triangular(
            overlap, beta * jnp.eye(len(q)), lower=True, unit_diagonal=True
        )
        attention = decay * jnp.einsum("thk,ahk->hta", q, k)[:, None]
        return ChunkTerms(q, k, jnp.moveaxis(v, 0, 2), jnp.exp(log_kept), decay, solver, attention)

    def apply(
        self, memories: Memories, starts_from: Bool[Array, "memory token"], ends: Int[Array, " end"]
    ) -> tuple[Float32[Array, "token key_head group value_size"], Memories]:
        """The outputs, and the memory after each of the tokens `ends`."""
        kept = starts_from[:, None, None] * self.kept

        def recalled(x: Array) -> Array:
            return (kept[..., None] * jnp.einsum("thk,mhgkv->mhgtv", x, memories)).sum(0)

        written = self.solver @ (self.v - recalled(self.k))
        outputs = recalled(self.q) + self.attention @ written
        # Not a product, which an accelerator would round.
        old = (jnp.moveaxis(kept[..., ends], -1, 0)[..., None, None] * memories).sum(1)
        left = self.decay[:, :, ends, :, None] * written[:, :, None]
        new = jnp.einsum("thk,hgetv->ehgkv", self.k, left)
        return jnp.moveaxis(outputs, 2, 0), old + new


# Part: The short convolution in front of the delta rule, over q, k and v side by side.

type Channels = Float[Array, "*batch key_head channel"]

_EPSILON = 1e-6


def channels(inputs: DeltaInputs) -> Channels:
    values = inputs.v.reshape(*inputs.q.shape[:-1], -1)
    return jnp.concatenate([inputs.q, inputs.k, values], -1)


def taps_of(filters: DeltaFilters) -> int:
    return filters.q.shape[-1]


def convolved(
    inputs: DeltaInputs, filters: DeltaFilters, history: Sequence[Channels]
) -> DeltaInputs:
    """What the rule itself takes, in float32. `history` is what each tap meets, oldest first."""
    heads, key_size, taps = filters.q.shape
    weights = jnp.concatenate([filters.q, filters.k, filters.v.reshape(heads, -1, taps)], 1)
    weights = weights.astype(jnp.float32)
    total = sum(met * weights[..., tap] for tap, met in enumerate(history))
    q, k, v = jnp.split(jax.nn.silu(total), [key_size, 2 * key_size], -1)
    return inputs._replace(
        q=_normalised(q) / math.sqrt(key_size), k=_normalised(k), v=v.reshape(inputs.v.shape)
    )


def _normalised(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + _EPSILON)


# Part: The delta rule from stored states, for the sampler.


def step(
    inputs: DeltaInputs, filters: DeltaFilters, states: DeltaState
) -> tuple[DeltaOutputs, DeltaState]:
    """It has no matrix products, so an accelerator rounds nothing."""
    seen = jnp.concatenate([states.recent, channels(inputs)[:, :, None]], 2)
    q, k, v, log_decay, beta = convolved(inputs, filters, jnp.unstack(seen, axis=2))
    q = q[:, :, None, :, None]
    k = k[:, :, None, :, None]
    memory = states.memory * jnp.exp(log_decay)[..., None, None]
    written = beta[..., None] * (v - (k * memory).sum(-2))
    # From the old memory, so that one pass over it gives both sums.
    outputs = (q * memory).sum(-2) + (q * k).sum(-2) * written
    after = DeltaState(seen[:, :, 1:], memory + k * written[..., None, :])
    return outputs.astype(inputs.v.dtype), after


def chunk(
    inputs: DeltaInputs, filters: DeltaFilters, state: DeltaState, count: Int[Array, ""]
) -> tuple[DeltaOutputs, DeltaState]:
    tokens = len(inputs.q)
    taps = taps_of(filters)
    is_real = jnp.arange(tokens)[:, None, None] < count
    seen = jnp.concatenate([state.recent.swapaxes(0, 1), jnp.where(is_real, channels(inputs), 0)])
    # Padding neither decays the memory nor writes to it.
    inputs = inputs._replace(
        log_decay=jnp.where(is_real, inputs.log_decay, 0), beta=jnp.where(is_real, inputs.beta, 0)
    )
    ready = convolved(inputs, filters, [seen[tap : tap + tokens] for tap in range(taps)])
    outputs, (memory,) = ChunkTerms.of(ready, jnp.tri(tokens, dtype=bool)).apply(
        state.memory[None], jnp.ones((1, tokens), bool), jnp.array([tokens - 1])
    )
    recent = jax.lax.dynamic_slice_in_dim(seen, count, taps - 1).swapaxes(0, 1)
    return outputs.astype(inputs.v.dtype), DeltaState(recent, memory)


# Part: The delta rule over one packed row.
#
# Two memories pass from chunk to chunk: that after the last token, and that after the last shared
# prompt, which each of its later replies starts from.


class _Ties(NamedTuple):
    """How a chunk's tokens are tied to each other and to the two memories."""

    ancestors: Bool[Array, "token ancestor"]
    starts_from: Bool[Array, "memory token"]
    ends: Int[Array, " memory"]
    """The token after which each memory is taken anew, or -1."""


def packed_row(
    positions: Int[Array, " token"],
    inputs: DeltaInputs,
    filters: DeltaFilters,
    chunk: int = DELTA_CHUNK,
) -> DeltaOutputs:
    length = len(positions)
    stretches = math.ceil(length / (chunk * DELTA_STRETCH))
    grid = stretches, math.ceil(length / (chunk * stretches)), chunk

    def padded(array: Array) -> Array:
        return jnp.pad(array, [(0, math.prod(grid) - length)] + [(0, 0)] * (array.ndim - 1))

    def in_chunks(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda array: array.reshape(*grid, *array.shape[1:]), tree)

    lineage = Lineage.of(padded(positions))
    ready = _convolved(jax.tree.map(padded, inputs), filters, lineage.parent)
    places = jnp.arange(math.prod(grid))
    forks = jnp.zeros(len(places), bool).at[lineage.fork].set(True, wrap_negative_indices=False)
    ties = jax.vmap(jax.vmap(_ties))(*in_chunks((lineage, places, forks)))

    _, heads, group, value_size = inputs.v.shape
    empty = jnp.zeros((2, heads, group, inputs.k.shape[-1], value_size))
    _, outputs = jax.lax.scan(jax.checkpoint(_stretch), empty, (in_chunks(ready), ties))
    return outputs.reshape(-1, heads, group, value_size)[:length].astype(inputs.v.dtype)


@jax.checkpoint
def _convolved(
    inputs: DeltaInputs, filters: DeltaFilters, parent: Int[Array, " token"]
) -> DeltaInputs:
    history = [channels(inputs)]
    while len(history) < taps_of(filters):
        earlier = history[0].at[parent].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        history.insert(0, earlier)
    return convolved(inputs, filters, history)


def _ties(lineage: Lineage, places: Int[Array, " token"], forks: Bool[Array, " token"]) -> _Ties:
    first = places[0]
    goes_on = lineage.holds(first[None] - 1)[:, 0]
    is_forked = ~goes_on & (lineage.fork >= 0) & (lineage.inherited.start < first)
    last_fork = jnp.where(forks, places - first, -1).max()
    return _Ties(
        ancestors=lineage.holds(places),
        starts_from=jnp.stack([goes_on, is_forked]),
        ends=jnp.stack([len(places) - 1, last_fork]),
    )


def _stretch(memories: Memories, stretch: tuple[DeltaInputs, _Ties]) -> tuple[Memories, Array]:
    def advance(memories: Memories, tied: tuple[ChunkTerms, _Ties]) -> tuple[Memories, Array]:
        chunk, ties = tied
        outputs, after = chunk.apply(memories, ties.starts_from, ties.ends)
        return jnp.where(ties.ends.reshape(-1, 1, 1, 1, 1) >= 0, after, memories), outputs

    inputs, ties = stretch
    return jax.lax.scan(advance, memories, (jax.vmap(ChunkTerms.of)(inputs, ties.ancestors), ties))
