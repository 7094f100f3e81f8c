"""Sequence parallelism, in which several chips share one row: `learner.sequence_parallel`.

Each chip takes a part of the row, and treats it as a short row of its own. So the mesh and the
weights' shards stay as they are, and only the mixers and the loss reach across the parts.

The row's blocks go to the chips in a zigzag: 0 1 2 2 1 0 0 1 2. A late block attends to more keys
than an early one, and this order gives every chip the same amount of work.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int, Shaped

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh, by_rows
from slicerl.kernels.interface import (
    Attend,
    Delta,
    DeltaFilters,
    DeltaInputs,
    Kernels,
    Keys,
    Mixers,
    Queries,
    Sinks,
    windows_by_size,
)
from slicerl.learner.packing import Microbatch

type Part = Shaped[Array, "chip part_token ..."]
type Whole = Shaped[Array, "chip token ..."]
"""A whole row, of which each chip that shares it has a copy."""


class LocalTargets(NamedTuple):
    """A row's trained tokens, each listed on the chip that has the input which predicts it."""

    token: Int[Array, "chip part_token"]
    """Which of the row's trained tokens these are."""
    source: Int[Array, "chip part_token"]
    """Where in the part the inputs that predict them are."""
    real: Bool[Array, "chip part_token"]
    found_at: Int[Array, "chip token"]
    """Where each of the row's trained tokens is, once the chips' lists are gathered."""


@dataclass(frozen=True)
class RowParts:
    """The division of each row into `count` parts, in blocks of `block` tokens."""

    count: int
    block: int
    mesh: AnyMesh

    def all_gather(self, parts: Part) -> Whole:
        """Gives each chip all the parts of its row, one after another."""
        return _all_gather(self.count, by_rows(self.mesh), parts)

    def gather_keys(self, keys: Part) -> Whole:
        """Gives each chip the keys or values of all parts, in the row's order."""
        return self.to_row_order(_all_gather(self.count, self._by_heads, keys))

    def to_row_order(self, gathered: Whole) -> Whole:
        """Reorders a row whose parts lie one after another into its own order."""
        by_part = gathered.reshape(len(gathered), self.count, -1, self.block, *gathered.shape[2:])
        return _zigzag(by_part.swapaxes(1, 2)).reshape(gathered.shape)

    def to_part_order(self, row: Whole) -> Whole:
        """The inverse of `to_row_order`."""
        by_round = row.reshape(len(row), -1, self.count, self.block, *row.shape[2:])
        return _zigzag(by_round).swapaxes(1, 2).reshape(row.shape)

    def all_to_all(self, gathered: Shaped[Array, "chip token head ..."]) -> Array:
        """Has each chip send the n-th stretch of its tokens to the n-th chip of its row."""
        return _all_to_all(self.count, self._by_heads, gathered)

    @property
    def _by_heads(self) -> NamedSharding:
        return NamedSharding(self.mesh, P(ROWS, None, MODEL))

    def token_indices(self, chips: int, length: int) -> Int[Array, "chip part_token"]:
        """Returns where in its row each token of a part is. The indices ascend."""
        chip, token = jnp.indices((chips, length // self.count))
        round_, offset = jnp.divmod(token, self.block)
        block = round_ * self.count + self._turn(round_, chip % self.count)
        return jax.lax.with_sharding_constraint(block * self.block + offset, by_rows(self.mesh))

    def local_targets(
        self, source: Int[Array, "chip token"], real: Bool[Array, "chip token"]
    ) -> LocalTargets:
        """Gives each trained token to the chip that has its `source`.

        An input predicts at most one trained token, so a part has room for all of its own.
        """
        chips, length = source.shape
        part_length = length // self.count
        block, offset = jnp.divmod(source, self.block)
        round_, turn = jnp.divmod(block, self.count)
        owner = jnp.where(real, self._turn(round_, turn), self.count)
        is_mine = owner == jnp.arange(chips)[:, None] % self.count
        token = jnp.argsort(~is_mine, stable=True)[:, :part_length]
        # Only the chip that has a token knows its rank in the list. The others give 0.
        ranks = self.all_gather(jnp.where(is_mine, is_mine.cumsum(1) - 1, 0))
        rank = ranks.reshape(chips, self.count, length).sum(1)
        return LocalTargets(
            token=token,
            source=jnp.take_along_axis(round_ * self.block + offset, token, 1),
            real=jnp.take_along_axis(is_mine, token, 1),
            found_at=jnp.where(real, owner * part_length + rank, 0),
        )

    def _turn(self, round_: Array, part: Array) -> Array:
        """Returns when in a round a part gets its block. This is its own inverse."""
        return jnp.where(round_ % 2 == 1, self.count - 1 - part, part)


def part_mixers(
    kernels: Kernels,
    parts: RowParts,
    batch: Microbatch[Array],
    window_sizes: set[int | None],
    longest_sequence: int,
) -> Mixers:
    """Returns attention and the delta rule for rows that several chips share.

    For attention, each chip keeps its queries and gathers all keys. The delta rule runs through a
    row in order, so the chips exchange their parts of all heads for the whole row of a few heads.
    """
    token_indices = parts.token_indices(*batch.tokens.shape)
    windows = windows_by_size(batch.positions, window_sizes, longest_sequence)
    attention: dict[int | None, Attend] = {}
    for size, window in windows.items():
        attend = kernels.part_attention(batch.visible_until, token_indices, window)
        attention[size] = functools.partial(_attend, parts, attend)
    delta = functools.partial(_delta, parts, kernels.packed_delta(batch.positions))
    return Mixers(attention, delta)


def _attend(
    parts: RowParts, attend: Attend, q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None
) -> Queries:
    return attend(q, parts.gather_keys(k), parts.gather_keys(v), sinks)


def _delta(parts: RowParts, delta: Delta, inputs: DeltaInputs, filters: DeltaFilters) -> Array:
    """Runs the delta rule on whole rows, with each chip taking some of the heads.

    With more chips than heads, some compute the same ones, and their results are not used.
    """
    chips, _, heads, _ = inputs.q.shape
    shards = parts.mesh.shape[MODEL]
    head_groups = math.gcd(parts.count, heads // shards)

    def by_head_group(array: Array, axis: int, count: int) -> Array:
        """Puts `count` groups of heads in front. Each has some heads of every TP shard."""
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        split = jnp.moveaxis(array.reshape(*before, shards, head_groups, -1, *after), axis + 1, 0)
        return jnp.concatenate(
            [split.reshape(head_groups, *before, -1, *after)] * (count // head_groups)
        )

    def whole(part: Part) -> Whole:
        outgoing = by_head_group(part, 2, parts.count).swapaxes(0, 1)
        return parts.to_row_order(
            parts.all_to_all(outgoing.reshape(chips, -1, *outgoing.shape[3:]))
        )

    outputs = delta(
        jax.tree.map(whole, inputs),
        jax.tree.map(lambda array: by_head_group(array, 0, chips), filters),
    )
    received = parts.all_to_all(parts.to_part_order(outputs))
    by_group = received.reshape(chips, parts.count, inputs.v.shape[1], shards, -1)[:, :head_groups]
    return jnp.moveaxis(by_group, 1, 3).reshape(inputs.v.shape)


def _zigzag(by_round: Shaped[Array, "chip round turn ..."]) -> Array:
    rounds = jnp.arange(by_round.shape[1]).reshape(-1, *[1] * (by_round.ndim - 2))
    return jnp.where(rounds % 2 == 1, by_round[:, :, ::-1], by_round)


def _all_to_all(count: int, sharding: NamedSharding, gathered: Array) -> Array:
    """Swaps the axes of chips and stretches, which XLA compiles to an all-to-all."""
    chips, _length, *rest = gathered.shape
    gathered = jax.lax.with_sharding_constraint(gathered, sharding)
    by_part = gathered.reshape(chips // count, count, count, -1, *rest).swapaxes(1, 2)
    return jax.lax.with_sharding_constraint(by_part.reshape(gathered.shape), sharding)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _all_gather(count: int, sharding: NamedSharding, parts: Part) -> Whole:
    """Broadcasts the parts to all of a row's chips, which XLA compiles to an all-gather.

    It avoids `shard_map`, whose collectives all get one channel. Two of those can deadlock on a
    CPU's virtual devices.
    """
    chips, length, *rest = parts.shape
    parts = jax.lax.with_sharding_constraint(parts, sharding)
    rows = parts.reshape(chips // count, 1, count, length, *rest)
    copies = jnp.broadcast_to(rows, (chips // count, count, count, length, *rest))
    return jax.lax.with_sharding_constraint(copies.reshape(chips, count * length, *rest), sharding)


def _reduce_scatter(count: int, sharding: NamedSharding, _: None, grad_whole: Whole) -> tuple[Part]:
    """The backward pass of `_all_gather`. Each chip sums the gradients of its part in float32."""
    chips, _length, *rest = grad_whole.shape
    received = _all_to_all(count, sharding, grad_whole)
    total = received.reshape(chips, count, -1, *rest).sum(1, dtype=jnp.float32)
    return (total.astype(grad_whole.dtype),)


_all_gather.defvjp(
    lambda count, sharding, parts: (_all_gather(count, sharding, parts), None), _reduce_scatter
)
