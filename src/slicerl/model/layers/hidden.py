"""What all parts of a layer do with hidden states: order their axes, norm, scale and keep them."""

import haliax as hax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from slicerl.kernels.keep import Keep
from slicerl.model.norm import Norm

TOKEN_AXES = ("batch", "position")


def tokens_first(x: hax.NamedArray) -> hax.NamedArray:
    return x.rearrange((*TOKEN_AXES, ...))


def normed(norm: Norm | None, x: hax.NamedArray) -> hax.NamedArray:
    return x if norm is None else norm(x).rearrange(x.axes)


def scaled(x: hax.NamedArray, factor: float) -> hax.NamedArray:
    """Multiplies in float32, since rounding the factor to bfloat16 would bias every value alike."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


def kept[Result](result: Result, level: Keep) -> Result:
    """Marks a result that the backward pass does not recompute at this level and above."""
    return checkpoint_name(result, level.name)
