"""A layer's matrices: those that share an input, and those that a module applies itself."""

import math
from collections.abc import Callable
from typing import ClassVar, Protocol

import equinox as eqx
import haliax as hax
from jaxtyping import PRNGKeyArray


class Joined(eqx.Module):
    """Several projections of one input as a single one. The sampler's model has these."""

    AXIS: ClassVar[str] = "mlp"
    """The axis of all outputs. Each of its `blocks` has an equal share of each part, in order."""

    projection: Callable[[hax.NamedArray], hax.NamedArray]
    parts: tuple[tuple[str, hax.AxisSpec], ...] = eqx.field(static=True)
    """The field that each part replaces, and the axes of its output."""
    blocks: int = eqx.field(static=True)

    def __call__(self, x: hax.NamedArray) -> dict[str, hax.NamedArray]:
        widths = [hax.axis_size(axes) // self.blocks for _, axes in self.parts]
        # Attention's rows are its heads, so XLA can tell when `_norm_at_once` undoes this split.
        row = math.gcd(*widths)
        shape = {"block": self.blocks, "row": sum(widths) // row, "entry": row}
        joined = self.projection(x).unflatten_axis(self.AXIS, shape)
        outputs = {}
        start = 0
        for (field, axes), width in zip(self.parts, widths, strict=True):
            stop = start + width // row
            flat = joined["row", start:stop].flatten_axes(tuple(shape), self.AXIS)
            outputs[field] = flat.unflatten_axis(self.AXIS, axes)
            start = stop
        return outputs


class _Projecting(Protocol):
    """A module with several projections of one input."""

    @property
    def joined(self) -> Joined | None: ...


def project(module: _Projecting, x: hax.NamedArray, *fields: str) -> list[hax.NamedArray]:
    """Applies each of these projections of a module to `x`, whether or not they are joined."""
    joined = {} if module.joined is None else module.joined(x)
    apart = {field: getattr(module, field) for field in fields if field not in joined}
    # With adapters first, the backward pass sums the wide layers' gradients of `x` before theirs.
    # Tensor-parallel chips then exchange that sum once, and not each of its terms.
    updates = {field: one.update(x) for field, one in apart.items() if hasattr(one, "update")}
    for field, one in apart.items():
        joined[field] = updates[field] + one.wrapped(x) if field in updates else one(x)
    return [joined[field] for field in fields]


class Parameters(eqx.Module):
    """A weight and a bias that the parent module applies itself."""

    weight: hax.NamedArray
    bias: hax.NamedArray | None
    weight_scale: hax.NamedArray | None = None
    """Each output's scale, if the weight is in 8 bits."""

    @staticmethod
    def init(*axes: hax.Axis, key: PRNGKeyArray, bias: bool = False) -> "Parameters":
        """Initialises the weight as a linear layer's, with its inputs along the last axis."""
        weight = hax.random.truncated_normal(key, axes, -3, 3) / math.sqrt(axes[-1].size)
        return Parameters(weight, hax.zeros(axes[:-1]) if bias else None)


class AdaptedParameters(eqx.Module):
    """LoRA on a weight that the parent module applies itself. The factors have PEFT's names."""

    wrapped: Parameters | None
    """None for the head, whose weight may be the embedding's."""
    lora_A: Parameters
    lora_B: Parameters
    scale: float = eqx.field(static=True)


def is_linear(node: object) -> bool:
    return isinstance(node, hax.nn.Linear)
