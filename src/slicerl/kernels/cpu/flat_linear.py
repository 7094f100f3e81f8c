"""A Haliax linear layer as one matrix product."""

import math
from typing import NamedTuple

import haliax as hax
from jaxtyping import Array, Float


class Flat(NamedTuple):
    """A linear layer's weight as a matrix, and the axes that were folded to make a product."""

    weight: Float[Array, "out inner"]
    outward: tuple[hax.Axis, ...]
    inward: tuple[hax.Axis, ...]
    tokens: tuple[hax.Axis, ...]


def flatten(linear: hax.nn.Linear, x: hax.NamedArray) -> Flat:
    split = -1 if isinstance(linear.In, hax.Axis) else -len(linear.In)
    inward = linear.weight.axes[split:]
    return Flat(
        weight=linear.weight.array.reshape(-1, math.prod(axis.size for axis in inward)),
        outward=linear.weight.axes[:split],
        inward=inward,
        tokens=tuple(axis for axis in x.axes if axis not in inward),
    )


def biased(linear: hax.nn.Linear, outputs: Array, axes: tuple[hax.Axis, ...]) -> hax.NamedArray:
    named = hax.named(outputs.reshape([axis.size for axis in axes]), axes)
    return named if linear.bias is None else named + linear.bias
