"""A layer's gated delta rule: its projections, gates and norm."""

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, PRNGKeyArray

from slicerl.kernels.interface import (
    Delta,
    DeltaFilters,
    DeltaInputs,
)
from slicerl.kernels.keep import Keep
from slicerl.model.layers.hidden import TOKEN_AXES, kept, tokens_first
from slicerl.model.layers.projections import Joined, Parameters, project
from slicerl.model.norm import Norm
from slicerl.model.spec import DeltaSpec, Fused, NormSpec


class GatedDelta(eqx.Module):
    """The projections, gates and norm around the gated delta rule's kernel.

    Levanter's layer has the tensors of Qwen3-Next, and lets state cross between packed sequences.
    """

    in_proj_qkv: hax.nn.Linear
    in_proj_z: hax.nn.Linear
    in_proj_b: hax.nn.Linear
    in_proj_a: hax.nn.Linear
    out_proj: hax.nn.Linear
    conv1d: Parameters
    A_log: hax.NamedArray
    dt_bias: hax.NamedArray
    norm: Norm
    spec: DeltaSpec = eqx.field(static=True)
    joined: Joined | None = None
    is_by_head: bool = eqx.field(static=True, default=False)
    """Whether the outputs of `in_proj_qkv` are in the order of `by_head`."""

    @staticmethod
    def init(spec: DeltaSpec, norm: NormSpec, embed: hax.Axis, key: PRNGKeyArray) -> "GatedDelta":
        channels = spec.convolved.size
        values = hax.Axis("delta", spec.value_heads * spec.value_dim)
        head = hax.Axis("value_head", spec.value_heads)
        keys = iter(jax.random.split(key, 6))

        def projection(size: int) -> hax.nn.Linear:
            outputs = hax.Axis("delta", size)
            return hax.nn.Linear.init(embed, outputs, key=next(keys), use_bias=False)

        filters = hax.make_axes(channel=channels, input=1, tap=spec.taps)
        return GatedDelta(
            in_proj_qkv=projection(channels),
            in_proj_z=projection(values.size),
            in_proj_b=projection(head.size),
            in_proj_a=projection(head.size),
            out_proj=hax.nn.Linear.init(values, embed, key=next(keys), use_bias=False),
            conv1d=Parameters.init(*filters, key=next(keys)),
            A_log=hax.zeros(head),
            dt_bias=hax.zeros(head),
            # This norm multiplies by its weight alone, even where the model's others add one to it.
            norm=Norm.of(NormSpec(eps=norm.eps), hax.Axis("value_size", spec.value_dim)),
            spec=spec,
        )

    def __call__(self, x: hax.NamedArray, delta: Delta) -> hax.NamedArray:
        def grouped(values: Array) -> Float32[Array, "row token key_head group"]:
            return values.reshape(*values.shape[:2], self.spec.key_heads, self.spec.group)

        projected = project(self, x, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        qkv, z, b, a = (kept(tokens_first(out).array, Keep.PROJECTIONS) for out in projected)
        step = jax.nn.softplus(a.astype(jnp.float32) + self.dt_bias.array)
        log_decay = -jnp.exp(self.A_log.array.astype(jnp.float32)) * step
        beta = jax.nn.sigmoid(b.astype(jnp.float32))
        q, k, v = split_fused(self.spec.projected, qkv, 2, self.is_by_head)
        taps = split_filters(self.spec.convolved, self.conv1d.weight.array[:, 0], self.is_by_head)
        filters = DeltaFilters(taps[0], taps[1], in_groups(self.spec, taps[2], 1))
        v = in_groups(self.spec, v, 3)
        mixed = delta(DeltaInputs(q, k, v, grouped(log_decay), grouped(beta)), filters)

        axes = (*TOKEN_AXES, "key_head", "group", "value_size")
        normed = self.norm(hax.named(mixed.astype(x.dtype), axes)).rearrange(axes).array
        gate = jax.nn.silu(z.astype(jnp.float32))
        gated = (normed.reshape(gate.shape) * gate).astype(x.dtype)
        return self.out_proj(hax.named(gated, (*TOKEN_AXES, "delta")))


def in_groups(spec: DeltaSpec, values: Array, axis: int) -> Array:
    """Splits the axis of a key head's values into its group of heads, and their entries."""
    return values.reshape(*values.shape[:axis], spec.group, -1, *values.shape[axis + 1 :])


def split_fused(fused: Fused, array: Array, axis: int, is_by_head: bool) -> list[Array]:
    """Returns the parts of a fused axis, each with an axis of heads and one of entries."""

    def with_heads(array: Array) -> Array:
        return array.reshape(*array.shape[:axis], fused.heads, -1, *array.shape[axis + 1 :])

    ends = np.cumsum(fused.widths[:-1])
    if is_by_head:
        return jnp.split(with_heads(array), ends, axis + 1)
    return list(map(with_heads, jnp.split(array, fused.heads * ends, axis)))


def split_filters(fused: Fused, taps: Float[Array, "channel tap"], is_by_head: bool) -> list[Array]:
    """Returns the convolution's filters for each part of its channels, as [head, entry, tap]."""
    if is_by_head:  # Every chip has all filters, and a look-up takes its own from them.
        parts = np.split(np.arange(fused.size), fused.heads * np.cumsum(fused.widths[:-1]))
        taps = taps[np.hstack([part.reshape(fused.heads, -1) for part in parts]).ravel()]
    return split_fused(fused, taps, 0, is_by_head)


def by_head(fused: Fused, stored: Array, axis: int) -> Array:
    """Reorders a fused axis, so that each head's parts are together."""
    return jnp.concatenate(split_fused(fused, stored, axis, False), axis + 1).reshape(stored.shape)


def as_stored(fused: Fused, array: Array, axis: int) -> Array:
    """The inverse of `by_head`."""
    parts = split_fused(fused, array, axis, True)
    return jnp.concatenate([jax.lax.collapse(part, axis, axis + 2) for part in parts], axis)
