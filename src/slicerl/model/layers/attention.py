"""A layer's attention: its projections, norms and rotary embedding."""

from typing import NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from slicerl.kernels.interface import Attend, Keys
from slicerl.kernels.keep import Keep
from slicerl.model.layers.hidden import kept, normed, scaled, tokens_first
from slicerl.model.layers.projections import Joined, project
from slicerl.model.norm import Norm, unit_rms
from slicerl.model.rope import Rope
from slicerl.model.spec import AttentionSpec, NormSpec

type KeysAndValues = tuple[Keys, Keys]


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
    k_proj: hax.nn.Linear | None
    v_proj: hax.nn.Linear | None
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

        has_keys = spec.kv_layer is None
        has_values = has_keys and not spec.values_from_keys
        return Attention(
            q_proj=projection((kv_head, group, query_size), q_key),
            k_proj=projection((kv_head, size), k_key) if has_keys else None,
            v_proj=projection((kv_head, size), v_key) if has_values else None,
            o_proj=hax.nn.Linear.init((heads, size), embed, key=o_key, use_bias=spec.output_bias),
            q_norm=qk_norm(kv_head, group),
            k_norm=qk_norm(kv_head) if has_keys else None,
            sinks=hax.zeros((kv_head, group)) if spec.sinks else None,
            spec=spec,
        )

    def __call__(
        self,
        x: hax.NamedArray,
        rotary: RotaryTable | None,
        attend: Attend,
        borrowed: KeysAndValues | None = None,
    ) -> tuple[hax.NamedArray, KeysAndValues]:
        """Returns the output, and the keys and values. Those may be `borrowed` from a layer."""
        spec = self.spec
        fields = ("q_proj", "k_proj", "v_proj")[: 1 if borrowed else 3 - spec.values_from_keys]
        q, *kv = (kept(tokens_first(out), Keep.PROJECTIONS) for out in project(self, x, *fields))
        gate = None
        if spec.gated:
            gate = q["head_size", spec.head_dim :]
            q = q["head_size", : spec.head_dim]
        if self.joined is not None and spec.qk_norm == "head" and len(kv) == 2:
            q, *k = self._norm_at_once(q, *kv)
        else:
            q, k = normed(self.q_norm, q), [normed(self.k_norm, k) for k in kv[:1]]
        q = scaled(q, spec.scale) if rotary is None else rotary.rotate(q, spec.scale)
        attended_to = borrowed or self._keys_and_values(k[0], kv[-1], rotary)
        sinks = None if self.sinks is None else self.sinks.array.astype(jnp.float32)
        attended = hax.named(attend(q.array, *attended_to, sinks).astype(x.dtype), q.axes)
        if gate is not None:
            attended *= hax.nn.sigmoid(gate)
        heads = attended.flatten_axes(("kv_head", "q_heads_per_group"), "heads")
        return self.o_proj(heads), attended_to

    def _keys_and_values(
        self, k: hax.NamedArray, v: hax.NamedArray, rotary: RotaryTable | None
    ) -> KeysAndValues:
        if self.spec.value_norm:
            assert self.k_norm is not None
            v = unit_rms(v, ("head_size",), self.k_norm.eps).astype(v.dtype)
        return (k if rotary is None else rotary.rotate(k)).array, v.array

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
        both = hax.where(is_query, self.q_norm(heads), self.k_norm(heads)).rearrange(heads.axes)
        return both[group, :queries], both[group, queries]
