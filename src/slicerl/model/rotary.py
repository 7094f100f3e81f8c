"""Rotary embeddings from a table of frequencies. Levanter's own classes ignore several of YaRN's fields."""

from dataclasses import dataclass

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.layers.rotary import RotaryEmbeddings

type Turns = tuple[hax.NamedArray, hax.NamedArray]


class TableRope(RotaryEmbeddings):
    frequencies: tuple[float, ...] = eqx.field(static=True)
    scale: float = eqx.field(static=True)

    def __call__(self, q: hax.NamedArray, position_ids: hax.NamedArray) -> hax.NamedArray:
        return rotate(q, self.turns(position_ids))

    def turns(self, positions: hax.NamedArray) -> Turns:
        """The cosine and the signed sine of each position's angles. Every layer uses the same."""
        angles = positions.array[..., None].astype(jnp.float32) * np.array(
            self.frequencies, np.float32
        )
        cos, sin = self.scale * jnp.cos(angles), self.scale * jnp.sin(angles)
        # Without the barrier, XLA computes the angles again for every head of every layer.
        cos, sin = jax.lax.optimization_barrier(
            (jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1))
        )
        names = (*(axis.name for axis in positions.axes), "head_size")
        return hax.named(cos, names), hax.named(sin, names)


def rotate(x: hax.NamedArray, turns: Turns) -> hax.NamedArray:
    cos, sin = turns
    swapped = hax.roll(x, x.axis_size("head_size") // 2, "head_size")
    return (x * cos + swapped * sin).astype(x.dtype).rearrange(x.axes)


@dataclass(frozen=True)
class TableRopeConfig:
    """All that Levanter's attention asks of a rope config is `build`."""

    frequencies: tuple[float, ...]
    scale: float

    def build(self, head_size: hax.Axis) -> TableRope:
        return TableRope(self.frequencies, self.scale)
