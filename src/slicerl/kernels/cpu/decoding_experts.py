"""The experts for prefill and decoding on a CPU, where reading the weights is most of the cost.

XLA copies a weight that it takes out of a stack, so an expert by itself costs over twice what it
does in a product with the whole stack. If most experts have tokens, one such product takes each
one's first tile. Further tiles, and all of them if few experts have tokens, go one by one.
"""

import math

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float

from slicerl.kernels.expert_parallel import Routed
from slicerl.kernels.interface import Activate, ExpertLinear, ExpertWeights

_VECTOR = 16
_UNEVEN_LOAD = 2
_SHARE_WORTH_THE_STACK = 0.4


def decoding_experts(
    activate: Activate, routed: Routed, weights: ExpertWeights, chips: int
) -> Float[Array, "token embed"]:
    """A token's bits do not depend on the others: all tiles are alike, and its sum is in order."""
    x, choices, shares = routed
    none = choices.size
    tile = _VECTOR * math.ceil(_UNEVEN_LOAD * choices.size / (weights.experts * chips * _VECTOR))
    order = jnp.argsort(choices.ravel(), stable=True)
    edges = (choices.reshape(-1, 1) < jnp.arange(weights.experts + 1)).sum(0)
    loads = jnp.diff(edges)

    def compute(results: Array, mlps: ExpertWeights, experts: Array, number: Array) -> Array:
        places = (edges[experts] + number * tile)[:, None] + jnp.arange(tile)
        pairs = jnp.where(places < edges[experts + 1, None], order[places], none)
        found = _mlps(activate, mlps, x[pairs // choices.shape[1]])
        return results.at[pairs].set(found, mode="drop")

    def first_tiles(results: Array) -> Array:
        return compute(results, weights, jnp.arange(weights.experts), jnp.array(0))

    is_busy = (loads > 0).mean() > _SHARE_WORTH_THE_STACK
    results = jnp.zeros((choices.size, x.shape[1]), x.dtype)
    results = jax.lax.cond(is_busy, first_tiles, lambda results: results, results)

    tiles = -(-loads // tile)
    stops = jnp.maximum(tiles - is_busy, 0).cumsum()

    def further_tile(step: Array, results: Array) -> Array:
        expert = (step >= stops).sum()
        mlp = jax.tree.map(lambda array: array[expert][None], weights)
        return compute(results, mlp, expert[None], tiles[expert] - (stops[expert] - step))

    results = jax.lax.fori_loop(0, stops[-1], further_tile, results)
    return (results.reshape(*choices.shape, -1) * shares[..., None]).sum(1).astype(x.dtype)


def _mlps(
    activate: Activate, weights: ExpertWeights, x: Float[Array, "expert token embed"]
) -> Float[Array, "expert token embed"]:
    def project(linear: ExpertLinear, x: Float[Array, "expert inner token"]) -> Array:
        """With the tokens last, the weights are read as they lie."""
        result = barrier(jnp.matmul(linear.weight, x, preferred_element_type=jnp.float32))
        return (result if linear.bias is None else result + linear.bias[..., None]).astype(x.dtype)

    x = barrier(x.mT)
    active = activate(project(weights.gate, x), project(weights.up, x))
    return project(weights.down, barrier(active)).mT
