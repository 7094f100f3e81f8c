"""A layer's gated delta rule: its projections, gates and norm."""

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray

from slicerl.kernels.interface import (
    Delta,
    DeltaFilters,
    DeltaInputs,
)
from slicerl.kernels.keep import Keep
from slicerl.model.layers.hidden import TOKEN_AXES, kept, tokens_first
from slicerl.model.layers.projections import Joined, Parameters, project
from slicerl.model.norm import Norm
from slicerl.model.spec import DeltaSpec, NormSpec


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
        channels = spec.key_heads * spec.channels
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
        q, k, v = self._split(qkv)
        all_taps = self.conv1d.weight.array[:, 0]
        if self.is_by_head:  # Every chip has all filters, and a look-up takes its own from them.
            all_taps = all_taps[_stored_channels(self.spec)]
        taps = self._split(all_taps.T)
        filters = DeltaFilters(*(jnp.moveaxis(part, 0, -1) for part in taps))
        mixed = delta(DeltaInputs(q, k, v, grouped(log_decay), grouped(beta)), filters)

        axes = (*TOKEN_AXES, "key_head", "group", "value_size")
        normed = self.norm(hax.named(mixed.astype(x.dtype), axes)).rearrange(axes).array
        gate = jax.nn.silu(z.astype(jnp.float32))
        gated = (normed.reshape(gate.shape) * gate).astype(x.dtype)
        return self.out_proj(hax.named(gated, (*TOKEN_AXES, "delta")))

    def _split(self, channels: Float[Array, "*batch channel"]) -> tuple[Array, Array, Array]:
        """Splits the convolution's channels into queries, keys and values, each by key head."""
        split = _split_by_head if self.is_by_head else _split_stored
        q, k, v = split(self.spec, channels, channels.ndim - 1)
        return q, k, v.reshape(*v.shape[:-1], self.spec.group, -1)


def by_head(spec: DeltaSpec, stored: Array, axis: int) -> Array:
    """Reorders an axis of channels, so that each key head's query, key and values are together.

    They are stored as all queries, then all keys, and then all values.
    """
    return jnp.concatenate(_split_stored(spec, stored, axis), axis + 1).reshape(stored.shape)


def as_stored(spec: DeltaSpec, array: Array, axis: int) -> Array:
    """The inverse of `by_head`."""
    parts = _split_by_head(spec, array, axis)
    return jnp.concatenate([jax.lax.collapse(part, axis, axis + 2) for part in parts], axis)


def _stored_channels(spec: DeltaSpec) -> Int[np.ndarray, " channel"]:
    """Returns where each channel of `by_head` is stored."""
    keys = spec.key_heads * spec.key_dim
    parts = np.split(np.arange(spec.key_heads * spec.channels), [keys, 2 * keys])
    return np.hstack([part.reshape(spec.key_heads, -1) for part in parts]).ravel()


def _split_stored(spec: DeltaSpec, array: Array, axis: int) -> list[Array]:
    keys = spec.key_heads * spec.key_dim
    return [_with_heads(spec, part, axis) for part in jnp.split(array, [keys, 2 * keys], axis)]


def _split_by_head(spec: DeltaSpec, array: Array, axis: int) -> list[Array]:
    return jnp.split(_with_heads(spec, array, axis), [spec.key_dim, 2 * spec.key_dim], axis + 1)


def _with_heads(spec: DeltaSpec, array: Array, axis: int) -> Array:
    return array.reshape(*array.shape[:axis], spec.key_heads, -1, *array.shape[axis + 1 :])
