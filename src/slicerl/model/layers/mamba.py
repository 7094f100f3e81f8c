"""A layer's Mamba-2: its projections, time steps and gated norm, on the delta rule's kernels."""

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from slicerl.kernels.interface import Delta, DeltaFilters, DeltaInputs
from slicerl.kernels.keep import Keep
from slicerl.model.layers.delta import in_groups, split_filters, split_fused
from slicerl.model.layers.hidden import TOKEN_AXES, kept, tokens_first
from slicerl.model.layers.projections import Joined, Parameters, project
from slicerl.model.norm import Norm, unit_rms
from slicerl.model.spec import MambaSpec, NormSpec


class Mamba(eqx.Module):
    """The projections, time steps and norm around the kernel. `MambaSpec` relates their names."""

    in_proj: hax.nn.Linear
    out_proj: hax.nn.Linear
    conv1d: Parameters
    A_log: hax.NamedArray
    dt_bias: hax.NamedArray
    D: hax.NamedArray
    norm: Norm
    """It has a weight for every value, but norms each key head's values by themselves."""
    spec: MambaSpec = eqx.field(static=True)
    joined: Joined | None = None
    is_by_head: bool = eqx.field(static=True, default=False)
    """Whether the outputs of `in_proj` are in the order of `by_head`."""

    @staticmethod
    def init(spec: MambaSpec, norm: NormSpec, embed: hax.Axis, key: PRNGKeyArray) -> "Mamba":
        values = hax.Axis("delta", spec.value_heads * spec.value_dim)
        head = hax.Axis("value_head", spec.value_heads)
        filters = hax.make_axes(channel=spec.convolved.size, input=1, tap=spec.taps)
        in_key, out_key, filter_key = jax.random.split(key, 3)
        projected = values.resize(spec.projected.size)
        return Mamba(
            in_proj=hax.nn.Linear.init(embed, projected, key=in_key, use_bias=False),
            out_proj=hax.nn.Linear.init(values, embed, key=out_key, use_bias=False),
            conv1d=Parameters(
                Parameters.init(*filters, key=filter_key).weight, hax.zeros(filters[0])
            ),
            A_log=hax.zeros(head),
            dt_bias=hax.zeros(head),
            D=hax.ones(head),
            norm=Norm.of(norm, hax.Axis("value", values.size)),
            spec=spec,
        )

    def __call__(self, x: hax.NamedArray, delta: Delta) -> hax.NamedArray:
        spec = self.spec
        (projected,) = project(self, x, "in_proj")
        fused = kept(tokens_first(projected).array, Keep.PROJECTIONS)
        z, v, k, q, dt = split_fused(spec.projected, fused, 2, self.is_by_head)
        log_rate, step_bias, skip = (
            vector.array.astype(jnp.float32).reshape(spec.key_heads, spec.group)
            for vector in (self.A_log, self.dt_bias, self.D)
        )
        step = jax.nn.softplus(dt.astype(jnp.float32) + step_bias)
        assert self.conv1d.bias is not None
        taps = jnp.hstack([self.conv1d.bias.array[:, None], self.conv1d.weight.array[:, 0]])
        v_taps, k_taps, q_taps = split_filters(spec.convolved, taps, self.is_by_head)
        mixed = delta(
            DeltaInputs(q, k, in_groups(spec, v, 3), -jnp.exp(log_rate) * step, step),
            DeltaFilters(q_taps, k_taps, in_groups(spec, v_taps, 1), skip),
        )

        gated = mixed.reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        unit = unit_rms(
            hax.named(gated, (*TOKEN_AXES, "key_head", "value")), ("value",), self.norm.eps
        )
        normed = (jax.lax.collapse(unit.array, 2) * self.norm.weight.array).astype(x.dtype)
        return self.out_proj(hax.named(normed, (*TOKEN_AXES, "delta")))
