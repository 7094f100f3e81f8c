"""A product with a weight, summed in float32."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32


def product(
    x: Float[Array, "... inner"], weight: Float[Array, "out inner"]
) -> Float32[Array, "... out"]:
    flat = x.reshape(-1, x.shape[-1])
    result = jnp.einsum("ti,oi->to", flat, weight, preferred_element_type=jnp.float32)
    return result.reshape(*x.shape[:-1], -1)
