"""A layer's attention: its projections, norms and rotary embedding."""

from typing import NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from slicerl.kernels.interface import (
    Attend,
)
from slicerl.kernels.keep import Keep
from slicerl.model.layers.hidden import kept, scaled, tokens_first
from slicerl.model.layers.projections import Joined, project
from slicerl.model.norm import Norm
from slicerl.model.rope import Rope
from slicerl.model.spec import AttentionSpec, NormSpec


class RotaryTable(NamedTuple):
    """The cosines and sines of a rotary embedding, for each position and each entry of a head.

    The sine is negated in the first half of a head. Levanter's rotary classes are not used, because
    they ignore several of YaRN's fields.
    """

    cos: hax.NamedArray
    sin: hax.NamedArray

    @staticmethod
    def at(rope: Rope, positions: hax.NamedArray) -> "RotaryTable":
        frequencies = np.array(rope.frequencies, np.float32)
        angles = positions.array[..., None].astype(jnp.float32) * frequencies
        cos = rope.scale * jnp.cos(angles)
        sin = rope.scale * jnp.sin(angles)
        both_halves = jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)
        # Without the barrier, XLA computes the angles again for every head of every layer.
        cos, sin = jax.lax.optimization_barrier(both_halves)
        names = [axis.name for axis in positions.axes] + ["head_size"]
        return RotaryTable(hax.named(cos, names), hax.named(sin, names))

    def rotate(self, x: hax.NamedArray, factor: float = 1) -> hax.NamedArray:
        """Multiplies each head by `factor`, and rotates as many of its entries as the table has.

        `x` has the table's axes in their order, and perhaps others before the last.
        """
        width = self.cos.axis_size("head_size")
        if width < x.axis_size("head_size"):
            rotated = self.rotate(x["head_size", :width], factor)
            rest = scaled(x["head_size", width:], factor)
            return hax.named(jnp.concatenate([rotated.array, rest.array], -1), x.axes)
        # Haliax would broadcast the tables over the heads, and a scan would then hold those copies.
        shape = [axis.size if self.cos.has_axis(axis.name) else 1 for axis in x.axes]
        cos, sin = ((table.array * factor).reshape(shape) for table in self)
        swapped = jnp.roll(x.array, width // 2, -1)
        return hax.named((x.array * cos + swapped * sin).astype(x.dtype), x.axes)


class Attention(eqx.Module):
    """The projections, norms and rotary embedding around an attention kernel.

    It has the axes of Levanter's `Attention`, which lacks a norm over all heads at once, and stores
    its gate apart from the queries.
    """

    q_proj: hax.nn.Linear
    k_proj: hax.nn.Linear
    v_proj: hax.nn.Linear
    o_proj: hax.nn.Linear
    q_norm: Norm | None
    k_norm: Norm | None
    sinks: hax.NamedArray | None
    spec: AttentionSpec = eqx.field(static=True)
    joined: Joined | None = None

    @staticmethod
    def init(
        spec: AttentionSpec, norm: NormSpec, embed: hax.Axis, key: PRNGKeyArray
    ) -> "Attention":
        kv_head = hax.Axis("kv_head", spec.kv_heads)
        group = hax.Axis("q_heads_per_group", spec.heads // spec.kv_heads)
        size = hax.Axis("head_size", spec.head_dim)
        query_size = size.resize(2 * size.size) if spec.gated else size
        heads = hax.Axis("heads", spec.heads)
        q_key, k_key, v_key, o_key = jax.random.split(key, 4)

        def projection(axes: hax.AxisSpec, key: PRNGKeyArray) -> hax.nn.Linear:
            return hax.nn.Linear.init(embed, axes, key=key, use_bias=spec.qkv_bias)

        def qk_norm(*head_axes: hax.Axis) -> Norm | None:
            if spec.qk_norm is None:
                return None
            return Norm.of(norm, (*head_axes, size) if spec.qk_norm == "whole" else size)

        return Attention(
            q_proj=projection((kv_head, group, query_size), q_key),
            k_proj=projection((kv_head, size), k_key),
            v_proj=projection((kv_head, size), v_key),
            o_proj=hax.nn.Linear.init((heads, size), embed, key=o_key, use_bias=spec.output_bias),
            q_norm=qk_norm(kv_head, group),
            k_norm=qk_norm(kv_head),
            sinks=hax.zeros((kv_head, group)) if spec.sinks else None,
            spec=spec,
        )

    def __call__(
        self, x: hax.NamedArray, rotary: RotaryTable | None, attend: Attend
    ) -> hax.NamedArray:
        projected = project(self, x, "q_proj", "k_proj", "v_proj")
        q, k, v = (kept(tokens_first(output), Keep.PROJECTIONS) for output in projected)
        gate = None
        if self.spec.gated:
            gate = q["head_size", self.spec.head_dim :]
            q = q["head_size", : self.spec.head_dim]
        if self.joined is not None and self.spec.qk_norm == "head":
            q, k = self._norm_at_once(q, k, v)
        elif self.q_norm is not None and self.k_norm is not None:
            q = self.q_norm(q).rearrange(q.axes)
            k = self.k_norm(k).rearrange(k.axes)
        if rotary is None:
            q = scaled(q, self.spec.scale)
        else:
            q = rotary.rotate(q, self.spec.scale)
            k = rotary.rotate(k)
        sinks = None if self.sinks is None else self.sinks.array.astype(jnp.float32)
        attended = hax.named(attend(q.array, k.array, v.array, sinks).astype(x.dtype), q.axes)
        if gate is not None:
            attended *= hax.nn.sigmoid(gate)
        return self.o_proj(attended.flatten_axes(("kv_head", "q_heads_per_group"), "heads"))

    def _norm_at_once(
        self, q: hax.NamedArray, k: hax.NamedArray, v: hax.NamedArray
    ) -> tuple[hax.NamedArray, hax.NamedArray]:
        """Norms queries and keys in one launch, over all heads as they left a joined projection."""
        assert self.q_norm is not None and self.k_norm is not None
        group = "q_heads_per_group"
        queries = q.axis_size(group)
        together = jnp.concatenate([q.array, k.array[..., None, :], v.array[..., None, :]], -2)
        heads = hax.named(together, q.axis_names)
        is_query = hax.arange(heads.resolve_axis(group)) < queries
        normed = hax.where(is_query, self.q_norm(heads), self.k_norm(heads)).rearrange(heads.axes)
        return normed[group, :queries], normed[group, queries]
