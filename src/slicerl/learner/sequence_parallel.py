"""One row on several chips: `learner.sequence_parallel`.

Each chip takes a part of the row, and treats it as a short row of its own. So the mesh and the
weights' shards stay as they are, and only the mixers and the loss reach across the parts.

A row is dealt in blocks, back and forth: to chips 0 1 2 2 1 0 0 1 2. A late block attends to more
keys than an early one, and this gives every chip as much to do.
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
    windows_at,
)
from slicerl.learner.packing import Microbatch
from slicerl.learner.spec import LearnerSpec

type Part = Shaped[Array, "chip part_token ..."]
type Whole = Shaped[Array, "chip token ..."]
"""The chips that share a row each have a copy."""


class Listed(NamedTuple):
    """A row's trained tokens, each on the chip that has the input which predicts it."""

    token: Int[Array, "chip part_token"]
    """Which of the row's trained tokens these are."""
    source: Int[Array, "chip part_token"]
    """Where in the part their inputs are."""
    real: Bool[Array, "chip part_token"]
    found_at: Int[Array, "chip token"]
    """Where each of the row's trained tokens is, once the chips' lists are joined."""


@dataclass(frozen=True)
class RowParts:
    count: int
    block: int
    mesh: AnyMesh

    def joined(self, parts: Part) -> Whole:
        """The parts one after another."""
        return _joined(self.count, by_rows(self.mesh), parts)

    def in_order(self, keys: Part) -> Whole:
        """Keys or values of all parts, as the row has them."""
        return self.ordered(_joined(self.count, self._by_heads, keys))

    def ordered(self, joined: Whole) -> Whole:
        """From the parts one after another to the row's own order."""
        by_part = joined.reshape(len(joined), self.count, -1, self.block, *joined.shape[2:])
        return _back_and_forth(by_part.swapaxes(1, 2)).reshape(joined.shape)

    def dealt(self, row: Whole) -> Whole:
        """The reverse of `ordered`."""
        by_round = row.reshape(len(row), -1, self.count, self.block, *row.shape[2:])
        return _back_and_forth(by_round).swapaxes(1, 2).reshape(row.shape)

    def traded(self, joined: Shaped[Array, "chip token head ..."]) -> Array:
        """Each chip sends its n-th stretch to the row's n-th chip."""
        return _traded(self.count, self._by_heads, joined)

    @property
    def _by_heads(self) -> NamedSharding:
        return NamedSharding(self.mesh, P(ROWS, None, MODEL))

    def places(self, chips: int, length: int) -> Int[Array, "chip part_token"]:
        """Where in its row each token of a part is. They ascend."""
        chip, token = jnp.indices((chips, length // self.count))
        round_, offset = jnp.divmod(token, self.block)
        block = round_ * self.count + self._turn(round_, chip % self.count)
        return jax.lax.with_sharding_constraint(block * self.block + offset, by_rows(self.mesh))

    def listed(self, source: Int[Array, "chip token"], real: Bool[Array, "chip token"]) -> Listed:
        """An input predicts at most one trained token, so a part has room for all of its own."""
        chips, length = source.shape
        part_length = length // self.count
        block, offset = jnp.divmod(source, self.block)
        round_, turn = jnp.divmod(block, self.count)
        owner = jnp.where(real, self._turn(round_, turn), self.count)
        is_mine = owner == jnp.arange(chips)[:, None] % self.count
        token = jnp.argsort(~is_mine, stable=True)[:, :part_length]
        # A token's rank is known to the chip that lists it, and 0 on the others.
        ranks = self.joined(jnp.where(is_mine, is_mine.cumsum(1) - 1, 0))
        rank = ranks.reshape(chips, self.count, length).sum(1)
        return Listed(
            token=token,
            source=jnp.take_along_axis(round_ * self.block + offset, token, 1),
            real=jnp.take_along_axis(is_mine, token, 1),
            found_at=jnp.where(real, owner * part_length + rank, 0),
        )

    def _turn(self, round_: Array, part: Array) -> Array:
        """When in a round a part is dealt its block. It is its own inverse."""
        return jnp.where(round_ % 2 == 1, self.count - 1 - part, part)


def _back_and_forth(by_round: Shaped[Array, "chip round turn ..."]) -> Array:
    rounds = jnp.arange(by_round.shape[1]).reshape(-1, *[1] * (by_round.ndim - 2))
    return jnp.where(rounds % 2 == 1, by_round[:, :, ::-1], by_round)


def _traded(count: int, sharding: NamedSharding, joined: Array) -> Array:
    """XLA makes an all-to-all of this."""
    chips, _length, *rest = joined.shape
    joined = jax.lax.with_sharding_constraint(joined, sharding)
    by_part = joined.reshape(chips // count, count, count, -1, *rest).swapaxes(1, 2)
    return jax.lax.with_sharding_constraint(by_part.reshape(joined.shape), sharding)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _joined(count: int, sharding: NamedSharding, parts: Part) -> Whole:
    """XLA makes an all-gather of this.

    Those of `shard_map` all get one channel, and on a CPU's virtual devices two can then deadlock.
    """
    chips, length, *rest = parts.shape
    parts = jax.lax.with_sharding_constraint(parts, sharding)
    rows = parts.reshape(chips // count, 1, count, length, *rest)
    copies = jnp.broadcast_to(rows, (chips // count, count, count, length, *rest))
    return jax.lax.with_sharding_constraint(copies.reshape(chips, count * length, *rest), sharding)


def _summed(count: int, sharding: NamedSharding, _: None, of_whole: Whole) -> tuple[Part]:
    """Each chip is sent all the gradients of its part, and sums them in float32."""
    chips, _length, *rest = of_whole.shape
    received = _traded(count, sharding, of_whole)
    total = received.reshape(chips, count, -1, *rest).sum(1, dtype=jnp.float32)
    return (total.astype(of_whole.dtype),)


_joined.defvjp(lambda count, sharding, parts: (_joined(count, sharding, parts), None), _summed)


# Part: Attention and the delta rule for a row that several chips share.
#
# For attention, each chip keeps its queries and gathers all keys. The delta rule goes through a row
# in order, so for that the chips trade their parts of all heads for the whole row of a few.


def part_mixers(
    kernels: Kernels, parts: RowParts, batch: Microbatch[Array], spec: LearnerSpec
) -> Mixers:
    places = parts.places(*batch.tokens.shape)
    windows = windows_at(batch.positions, spec.architecture.windows, spec.longest_sequence)
    attention: dict[int | None, Attend] = {}
    for size, window in windows.items():
        attend = kernels.part_attention(batch.visible_until, places, window)
        attention[size] = functools.partial(_attend, parts, attend)
    delta = functools.partial(_delta, parts, kernels.packed_delta(batch.positions))
    return Mixers(attention, delta)


def _attend(
    parts: RowParts, attend: Attend, q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None
) -> Queries:
    return attend(q, parts.in_order(k), parts.in_order(v), sinks)


def _delta(parts: RowParts, delta: Delta, inputs: DeltaInputs, filters: DeltaFilters) -> Array:
    """With more chips than heads, some compute the same ones, and their results are not used."""
    chips, _, heads, _ = inputs.q.shape
    shards = parts.mesh.shape[MODEL]
    lots = math.gcd(parts.count, heads // shards)

    def in_lots(array: Array, axis: int, count: int) -> Array:
        """Puts `count` lots of the heads in front. Each has some of every tensor-parallel shard."""
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        split = jnp.moveaxis(array.reshape(*before, shards, lots, -1, *after), axis + 1, 0)
        return jnp.concatenate([split.reshape(lots, *before, -1, *after)] * (count // lots))

    def whole(part: Part) -> Whole:
        addressed = in_lots(part, 2, parts.count).swapaxes(0, 1)
        return parts.ordered(parts.traded(addressed.reshape(chips, -1, *addressed.shape[3:])))

    outputs = delta(
        jax.tree.map(whole, inputs), jax.tree.map(lambda array: in_lots(array, 0, chips), filters)
    )
    received = parts.traded(parts.dealt(outputs))
    by_lot = received.reshape(chips, parts.count, inputs.v.shape[1], shards, -1)[:, :lots]
    return jnp.moveaxis(by_lot, 1, 3).reshape(inputs.v.shape)
