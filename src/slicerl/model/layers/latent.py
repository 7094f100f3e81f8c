"""A layer's multi-head latent attention (MLA), as DeepSeek-V2's paper describes it.

Training expands each token's latent into a key and a value for every head. Sampling *absorbs* that
matrix instead: it multiplies the queries and the outputs by it, and attends to the latents.
"""

from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from slicerl.kernels.interface import Attend
from slicerl.kernels.keep import Keep
from slicerl.model.layers.attention import RotaryTable
from slicerl.model.layers.hidden import TOKEN_AXES, kept, normed, scaled, tokens_first
from slicerl.model.norm import Norm
from slicerl.model.spec import LatentSpec

_BY_HEAD = (*TOKEN_AXES, "heads", "head_size")

type _Heads = Float[Array, "row token head size"]


class LatentAttention(eqx.Module):
    """The projections, norms and rotary embedding around an attention kernel.

    The queries come from `q_proj`, or from the three modules after it.
    """

    q_proj: hax.nn.Linear | None
    q_a_proj: hax.nn.Linear | None
    q_a_layernorm: Norm | None
    q_b_proj: hax.nn.Linear | None
    kv_a_proj_with_mqa: hax.nn.Linear
    kv_a_layernorm: Norm
    kv_b_proj: hax.nn.Linear
    o_proj: hax.nn.Linear
    spec: LatentSpec = eqx.field(static=True)

    @staticmethod
    def init(spec: LatentSpec, embed: hax.Axis, key: PRNGKeyArray) -> "LatentAttention":
        keys = iter(jax.random.split(key, 5))

        def linear(In: hax.AxisSpec, Out: hax.AxisSpec, bias: bool = False) -> hax.nn.Linear:
            return hax.nn.Linear.init(In, Out, key=next(keys), use_bias=bias)

        def heads(size: int) -> hax.AxisSpec:
            return hax.make_axes(heads=spec.heads, head_size=size)

        latent = hax.Axis("latent", spec.rank)
        narrow = latent.resize(spec.query_rank) if spec.query_rank else None
        queries = heads(spec.plain_dim + spec.rope_dim)
        with_key = latent.resize(spec.rank + spec.rope_dim)
        return LatentAttention(
            q_proj=None if narrow else linear(embed, queries),
            q_a_proj=linear(embed, narrow, spec.qkv_bias) if narrow else None,
            q_a_layernorm=Norm.of(spec.latent_norm, narrow) if narrow else None,
            q_b_proj=linear(narrow, queries) if narrow else None,
            kv_a_proj_with_mqa=linear(embed, with_key, spec.qkv_bias),
            kv_a_layernorm=Norm.of(spec.latent_norm, latent),
            kv_b_proj=linear(latent, heads(spec.plain_dim + spec.value_dim)),
            o_proj=linear(heads(spec.value_dim), embed, spec.output_bias),
            spec=spec,
        )

    def __call__(self, x: hax.NamedArray, rotary: RotaryTable, attend: Attend) -> hax.NamedArray:
        """Attends with a key and a value for each head, all padded to one size."""
        spec = self.spec
        q_plain, q_rotated = self._queries(x, rotary)
        k_rotated, latent = self._latents(x, rotary)
        expanded = kept(self.kv_b_proj(latent).rearrange(_BY_HEAD), Keep.PROJECTIONS)
        k_plain, v = jnp.split(expanded.array, [spec.plain_dim], -1)
        q = _joined(spec.head_dim, q_plain, q_rotated)
        k = _joined(spec.head_dim, k_plain, jnp.broadcast_to(k_rotated, q_rotated.shape))
        attended = attend(q[:, :, :, None], k, _joined(spec.head_dim, v), None)
        outputs = attended[:, :, :, 0, : spec.value_dim].astype(x.dtype)
        return self.o_proj(hax.named(outputs, _BY_HEAD))

    def absorbed(
        self, x: hax.NamedArray, rotary: RotaryTable, attend: Attend, kv_b_proj: hax.nn.Linear
    ) -> hax.NamedArray:
        """Attends to the latents. `kv_b_proj` is this layer's own, with its weights in reach.

        Both products take the whole of that matrix, since XLA would copy a part of it.
        """
        spec = self.spec
        q_plain, q_rotated = self._queries(x, rotary)
        padded = hax.named(_joined(spec.plain_dim + spec.value_dim, q_plain), _BY_HEAD)
        q_latent = _times(padded, kv_b_proj, "head_size").rearrange((*_BY_HEAD[:-1], "latent"))
        q = jnp.concatenate([q_rotated, q_latent.array], -1)
        k, latent = self._latents(x, rotary)
        k, v = (jnp.repeat(one, spec.copies, 2) for one in (k, latent.array[:, :, None]))
        attended = attend(q.reshape(*k.shape[:3], -1, q.shape[-1]), k, v, None)
        by_head = hax.named(attended.reshape(q_latent.array.shape), q_latent.axes).astype(x.dtype)
        return self.o_proj(_times(by_head, kv_b_proj, "latent")["head_size", spec.plain_dim :])

    def _queries(self, x: hax.NamedArray, rotary: RotaryTable) -> tuple[_Heads, _Heads]:
        """Returns the plain and the rotated part of the scaled queries."""
        if self.q_a_proj is not None:
            x = normed(self.q_a_layernorm, kept(self.q_a_proj(x), Keep.PROJECTIONS))
        projection = self.q_proj or self.q_b_proj
        assert projection is not None
        q = kept(projection(x).rearrange(_BY_HEAD), Keep.PROJECTIONS)
        plain, scale = self.spec.plain_dim, self.spec.scale
        rotated = self._rotated(q.array[..., plain:], rotary, scale)
        return scaled(q["head_size", :plain], scale).array, rotated

    def _latents(self, x: hax.NamedArray, rotary: RotaryTable) -> tuple[_Heads, hax.NamedArray]:
        """Returns the rotated key that all heads share, and the normed latent."""
        both = kept(tokens_first(self.kv_a_proj_with_mqa(x)), Keep.PROJECTIONS)
        key = self._rotated(both.array[:, :, None, self.spec.rank :], rotary)
        return key, normed(self.kv_a_layernorm, both["latent", : self.spec.rank])

    def _rotated(self, x: _Heads, rotary: RotaryTable, factor: float = 1) -> _Heads:
        if self.spec.interleaved:  # Queries and keys are reordered alike, so no score changes.
            x = x.reshape(*x.shape[:-1], -1, 2).mT.reshape(x.shape)
        return rotary.rotate(hax.named(x, _BY_HEAD), factor).array


def _joined(size: int, *parts: _Heads) -> _Heads:
    """Puts the parts of each head side by side, and pads them with zeros to `size`."""
    joined = jnp.concatenate(parts, -1)
    return jnp.pad(joined, [(0, 0)] * 3 + [(0, size - joined.shape[-1])])


def _times(x: hax.NamedArray, linear: Any, axis: str) -> hax.NamedArray:
    """Multiplies each head by its own part of a layer that may have an adapter, along any axis."""
    if isinstance(linear, hax.nn.Linear):
        return hax.dot(x, linear.weight, axis=axis)
    first, second = linear.lora_A, linear.lora_B
    if axis != "latent":
        first, second = second, first
    narrow = _times(x, first, axis) * linear.scale
    return _times(x, linear.wrapped, axis) + _times(narrow, second, linear.lora_A.Out.name)
