"""One row on several chips: `learner.sequence_parallel`.

Each chip takes a part of the row, and treats it as a short row of its own. So the mesh and the
weights' shards stay as they are, and only attention and the loss reach across the parts.

A row is dealt in blocks, back and forth: to chips 0 1 2 2 1 0 0 1 2. A late block attends to more
keys than an early one, and this gives every chip as much to do.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int, Shaped

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh, by_rows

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
        by_heads = NamedSharding(self.mesh, P(ROWS, None, MODEL))
        joined = _joined(self.count, by_heads, keys)
        by_round = joined.reshape(len(keys), self.count, -1, self.block, *keys.shape[2:])
        by_round = by_round.swapaxes(1, 2)
        goes_back = jnp.arange(by_round.shape[1]).reshape(-1, 1, 1, 1, 1) % 2 == 1
        return jnp.where(goes_back, by_round[:, :, ::-1], by_round).reshape(joined.shape)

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
    of_whole = jax.lax.with_sharding_constraint(of_whole, sharding)
    by_part = of_whole.reshape(chips // count, count, count, -1, *rest).swapaxes(1, 2)
    received = jax.lax.with_sharding_constraint(by_part.reshape(of_whole.shape), sharding)
    total = received.reshape(chips, count, -1, *rest).sum(1, dtype=jnp.float32)
    return (total.astype(of_whole.dtype),)


_joined.defvjp(lambda count, sharding, parts: (_joined(count, sharding, parts), None), _summed)
