"""The RMS norm of every family, with a derivative that reads its input as seldom as it can."""

import functools

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float32

from slicerl.kernels.keep import Keep
from slicerl.model.spec import NormSpec

type _Wide = Float32[Array, "*shape"]


class Norm(hax.nn.RmsNorm):
    """Haliax's RMS norm, but computed in float32 and rounded once, at the end."""

    plus_one: bool = eqx.field(static=True, default=False)
    """Whether it multiplies by one more than its weight."""

    @staticmethod
    def of(spec: NormSpec, axes: hax.AxisSpec) -> "Norm":
        """Returns a norm whose weight does not yet change its output."""
        weight = hax.zeros(axes) if spec.plus_one else hax.ones(axes)
        return Norm(axes, weight=weight, bias=None, eps=spec.eps, plus_one=spec.plus_one)

    def __call__(self, x: hax.NamedArray) -> hax.NamedArray:
        unit = unit_rms(x, self.weight.axis_names, self.eps)
        weight = self.weight.astype(jnp.float32)
        return (unit * (1 + weight if self.plus_one else weight)).astype(x.dtype)


def unit_rms(x: hax.NamedArray, axes: tuple[str, ...], eps: float) -> hax.NamedArray:
    """An RMS norm with no weight. The result is in float32."""
    return hax.named(_unit_rms(x.array.astype(jnp.float32), x.axis_indices(axes), eps), x.axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _unit_rms(x: _Wide, axes: tuple[int, ...], eps: float) -> _Wide:
    return x * _inverse_rms(x, axes, eps)


@_unit_rms.defjvp
def _unit_rms_jvp(
    axes: tuple[int, ...], eps: float, primals: tuple[_Wide], tangents: tuple[_Wide]
) -> tuple[_Wide, _Wide]:
    (x,), (change,) = primals, tangents
    # It is one number for each vector, and spares the backward pass a reduction.
    inverse = checkpoint_name(_inverse_rms(x, axes, eps), Keep.ATTENTION.name)
    unit = x * inverse
    scaled = change * inverse
    return unit, scaled - unit * jnp.mean(scaled * unit, axes, keepdims=True)


def _inverse_rms(x: _Wide, axes: tuple[int, ...], eps: float) -> _Wide:
    return jax.lax.rsqrt(jnp.mean(jnp.square(x), axes, keepdims=True) + eps)
