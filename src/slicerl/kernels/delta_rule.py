"""The arithmetic of the gated delta rule (Yang and others, "Gated Delta Networks", 2024).

First q, k and v go through a short causal convolution and a SiLU, and q and k are normalised. Each
head then keeps a memory S of shape [key_dim, value_dim], and computes for each token

    S = exp(log_decay) * S
    S = S + outer(k, beta * (v - k @ S))
    output = q @ S

Mamba-2 (Dao and Gu, "Transformers are SSMs", 2024) is the same with less. Its convolution has a
bias, nothing is normalised, it writes `beta * v` with no correction, and it adds `skip * v` to the
output.

`advance_token` does just that, for decoding. `advance_chunk` does it for a chunk of tokens at once:
what a token writes depends linearly on what the tokens before it wrote, so one triangular system
gives all of it. Here "before it" is any mask of ancestors, and each token starts from one of
several memories. So a chunk of a packed row may hold the ends and beginnings of many sequences.

All sets run these functions, in float32: as array operations, or inside their Pallas kernels.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from slicerl.kernels.interface import (
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    StateIndices,
)

_NORM_EPSILON = 1e-6

type Memory = Float32[Array, "*head key_dim value_dim"]
type Pairs = Float32[Array, "token ancestor"]
"""A number for each token of a chunk and each of its ancestors there. All others are 0."""


class Dot(Protocol):
    """A matmul with a float32 result. `axes` names the axis of each operand that is summed over."""

    def __call__(self, a: Array, b: Array, axes: tuple[int, int] = (1, 0), /) -> Array: ...


# The convolution.


def convolve(
    history: Sequence[Float32[Array, "*batch dim"]], taps: Sequence[Float32[Array, "*#batch dim"]]
) -> Float32[Array, "*batch dim"]:
    """Returns the SiLU of the convolution. `history` has what each tap multiplies, oldest first.

    If there is one more of the `taps`, the first is a bias.
    """
    biases = taps[: -len(history)]
    products = (x * tap for x, tap in zip(history, taps[len(biases) :], strict=True))
    total = _total([*products, *biases])
    return total * jax.lax.logistic(total)


def normalise(q: Float[Array, "... dim"], k: Array, key_dim: int) -> tuple[Array, Array]:
    """Scales the convolved q and k to their lengths. `dim` is `key_dim` and any padding."""

    def scaled(x: Array, length: float) -> Array:
        wide = x.astype(jnp.float32)
        squares = (wide * wide).sum(-1, keepdims=True)
        return (wide * (length * jax.lax.rsqrt(squares + _NORM_EPSILON))).astype(x.dtype)

    return scaled(q, 1 / math.sqrt(key_dim)), scaled(k, 1)


def channels(inputs: DeltaInputs) -> Float[Array, "*batch key_head channel"]:
    """Returns q, k and v side by side, as `DeltaState.recent` holds them."""
    values = inputs.v.reshape(*inputs.q.shape[:-1], -1)
    return jnp.concatenate([inputs.q, inputs.k, values], -1)


def channel_taps(filters: DeltaFilters) -> Float32[Array, "key_head tap channel"]:
    """Returns the filters for the `channels`."""
    heads, _, taps = filters.q.shape
    joined = jnp.concatenate([filters.q, filters.k, filters.v.reshape(heads, -1, taps)], 1)
    return joined.mT.astype(jnp.float32)


def gates(inputs: DeltaInputs, filters: DeltaFilters) -> list[Float32[Array, "*batch head group"]]:
    """Returns the last arguments of `advance_token`."""
    skips = [] if filters.skip is None else [jnp.broadcast_to(filters.skip, inputs.beta.shape)]
    return [inputs.log_decay, inputs.beta, *skips]


def split_channels(joined: Float[Array, "... channel"], key_dim: int) -> list[Array]:
    """Returns the parts of q, of k and of v. That of v has the whole group in one axis."""
    return jnp.split(joined, [key_dim, 2 * key_dim], -1)


# One token.


def advance_token(
    memory: Memory,
    q: Float32[Array, "*#head key_dim 1"],
    k: Float32[Array, "*#head key_dim 1"],
    v: Float32[Array, "*head 1 value_dim"],
    log_decay: Float32[Array, "*head 1 #value_dim"],
    beta: Float32[Array, "*head 1 #value_dim"],
    skip: Float32[Array, "*head 1 #value_dim"] | None = None,
) -> tuple[Float32[Array, "*head 1 value_dim"], Memory]:
    """Returns a token's output and the new memory. It has no matmul, which would round that."""

    def read(x: Array, memory: Array) -> Array:
        return (x * memory).sum(-2, keepdims=True)

    memory *= jnp.exp(log_decay)
    written = beta * (v - read(k, memory) if skip is None else v)
    # The output is computed from the old memory, so that one pass over it gives both sums.
    output = read(q, memory) + read(q, k) * written
    return output if skip is None else output + skip * v, memory + k * written


def decode_step(
    inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, indices: StateIndices
) -> tuple[DeltaOutputs, DeltaState]:
    """Computes `Kernels.decoding_delta` as array operations, on a copy of each slot's state."""
    recent, memory = indices.read(pool)
    key_dim = inputs.k.shape[-1]
    history = jnp.concatenate([recent, channels(inputs)[:, :, None]], 2)
    convolved = convolve(jnp.unstack(history, axis=2), jnp.unstack(channel_taps(filters), axis=1))
    q, k, v = split_channels(convolved, key_dim)
    if not filters.is_mamba:
        q, k = normalise(q, k, key_dim)
    outputs, memory = advance_token(
        memory,
        q[:, :, None, :, None],
        k[:, :, None, :, None],
        v.reshape(inputs.v.shape)[..., None, :],
        *(gate[..., None, None] for gate in gates(inputs, filters)),
    )
    pool = indices.write(pool, DeltaState(history[:, :, 1:], memory))
    return outputs[..., 0, :].astype(inputs.v.dtype), pool


# One head's chunk of tokens.


class ChunkKeys(NamedTuple):
    """All that decides how the tokens of a chunk act on each other."""

    q: Float32[Array, "token key_dim"]
    k: Float32[Array, "token key_dim"]
    ancestors: Pairs
    """1 for each token of its sequence in the chunk, up to and including itself."""
    log_decay: Float32[Array, " token"]
    """The sum over the token's `ancestors`."""
    beta: Float32[Array, " token"] | None
    """None for Mamba-2, whose tokens unwrite nothing."""


def token_pairs(dot: Dot, keys: ChunkKeys) -> tuple[Pairs | None, Pairs]:
    """Returns how much of what each ancestor wrote a token unwrites, and how much it outputs."""
    q, k, ancestors, log_decay, beta = keys
    decay = ancestors * jnp.exp(ancestors * (log_decay[:, None] - log_decay[None, :]))
    overlap = None
    if beta is not None:
        token, ancestor = _indices(len(q))
        overlap = jnp.where(ancestor < token, beta[:, None] * decay * dot(k, k, (1, 1)), 0)
    return overlap, decay * dot(q, k, (1, 1))


def invert_by_blocks(dot: Dot, overlap: Pairs) -> Pairs:
    """Returns the inverse of `1 + overlap` by matmuls alone, for a power of two of tokens.

    Each round joins the inverses of two neighbouring diagonal blocks. A power series would take as
    many matmuls, but its terms grow exponentially when a token repeats.
    """
    token, ancestor = _indices(len(overlap))
    apart = token ^ ancestor
    inverse = jnp.where(apart == 0, 1, jnp.where(apart == 1, -overlap, 0))
    for level in range(1, len(overlap).bit_length() - 1):
        corners = jnp.where(apart >> level == 1, overlap, 0)
        inverse -= dot(dot(inverse, corners), inverse)
    return inverse


class ChunkTerms(NamedTuple):
    """The terms of a chunk that depend on no memory. Each tuple has an entry for each memory."""

    q: Float32[Array, "token key_dim"]
    k: Float32[Array, "token key_dim"]
    beta: Float32[Array, " token"]
    solver: Pairs | None
    """Maps the starting memories' errors on v to what each token writes. Mamba-2 has none."""
    attention: Pairs
    """Maps what the tokens write to their outputs."""
    left: tuple[Float32[Array, " token"], ...]
    """The share of the old memory that is left at each token. It is 0 unless it starts from it."""
    kept: tuple[Float32[Array, " token"], ...]
    """The share of what each token writes that is in the new memory."""


class ChunkValues(NamedTuple):
    """The terms that run along `value_dim`. A kernel may take any block of that axis by itself."""

    v: Float32[Array, "token value_dim"]
    carried: tuple[tuple[Float32[Array, " value_dim"], ...], ...]
    """For each new memory, the share of each old one that is in it. It is the same all along."""


def advance_chunk(
    dot: Dot, terms: ChunkTerms, values: ChunkValues, memories: tuple[Memory, ...]
) -> tuple[Float32[Array, "token value_dim"], tuple[Memory, ...]]:
    """Returns a chunk's outputs and the new memories."""

    def read(x: Float32[Array, "token key_dim"]) -> Array:
        pairs = zip(terms.left, memories, strict=True)
        return _total(left[:, None] * dot(x, memory) for left, memory in pairs)

    if terms.solver is None:
        written = terms.beta[:, None] * values.v
    else:
        written = dot(terms.solver, terms.beta[:, None] * (values.v - read(terms.k)))
    new_memories = []
    for kept, shares in zip(terms.kept, values.carried, strict=True):
        old = _total(share[None] * memory for share, memory in zip(shares, memories, strict=True))
        new_memories.append(old + dot(terms.k, kept[:, None] * written, (0, 0)))
    return read(terms.q) + dot(terms.attention, written), tuple(new_memories)


def _indices(tokens: int) -> tuple[Array, Array]:
    """Returns the row and the column of each entry of `Pairs`."""
    iota = functools.partial(jax.lax.broadcasted_iota, jnp.int32, (tokens, tokens))
    return iota(0), iota(1)


def _total(terms: Iterable[Array]) -> Array:
    """Adds the terms with no 0 in front, which a compiler must not drop from a sum of floats."""
    return functools.reduce(operator.add, terms)
