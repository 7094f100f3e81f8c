"""The experts for training on a CPU. A tile goes through its expert's whole MLP in the cache."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Float32, Int, PyTree

from slicerl.kernels.cpu.attention import WORTH_KEEPING
from slicerl.kernels.cpu.matmul import transposed
from slicerl.kernels.expert_parallel import Routed
from slicerl.kernels.interface import Activate, ExpertLinear, ExpertWeights
from slicerl.kernels.xla import product

# Part: Goes through one chip's pairs of a token and an expert: expert by expert, and a tile at a
# time.
#
# XLA's `ragged_dot` on a CPU multiplies every token with every expert.


class Tile(NamedTuple):
    """An expert's last one reaches into the next experts' pairs, which have no share in it."""

    start: Int[Array, ""]
    tokens: Int[Array, " pair"]
    shares: Float32[Array, "pair 1"]

    def read(self, of_pairs: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(of_pairs, self.start, len(self.tokens))

    def write(self, of_pairs: Array, values: Array) -> Array:
        """What is not the expert's own is overwritten later."""
        return jax.lax.dynamic_update_slice_in_dim(of_pairs, values, self.start, 0)


class Pairs(NamedTuple):
    """Sorted by expert, with room for a tile after the last."""

    order: Int[Array, " pair"]
    tokens: Int[Array, " padded_pair"]
    shares: Float32[Array, " padded_pair"]
    edges: Int[Array, " expert+1"]
    """Where each expert's begin, and then those of none."""

    @staticmethod
    def of(choices: Array, shares: Array, experts: int, longest_tile: int) -> "Pairs":
        order = jnp.argsort(choices.ravel(), stable=True)
        padded = jnp.pad(order, (0, longest_tile))
        edges = (choices.reshape(-1, 1) < jnp.arange(experts + 1)).sum(0)
        return Pairs(order, padded // choices.shape[1], shares.ravel()[padded], edges)

    def tile(self, start: Array, stop: Array, size: int) -> Tile:
        places = start + jnp.arange(size)
        return Tile(
            start, self.tokens[places], jnp.where(places < stop, self.shares[places], 0)[:, None]
        )

    def over_tiles[Carry](
        self,
        start: Array,
        stop: Array,
        sizes: Sequence[int],
        visit: Callable[[Tile, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Of the largest of the `sizes` while the pairs fill one, and then of the next."""

        def step(first: Array, size: int, number: Array, carry: Carry) -> Carry:
            return visit(self.tile(first + number * size, stop, size), carry)

        for size in sizes:
            count = (stop - start + sizes[-1] - 1) // size
            carry = jax.lax.fori_loop(0, count, functools.partial(step, start, size), carry)
            start += count * size
        return carry


# Each product packs its weights anew, so large tiles are quicker. Small ones waste less.
TILES = (256, 64)


class _Inner(NamedTuple):
    """What each pair's activation takes."""

    gate: Float[Array, "pair width"]
    up: Float[Array, "pair width"]


class _Saved(NamedTuple):
    routed: Routed
    weights: ExpertWeights
    inner: _Inner


class _Gradients(NamedTuple):
    x: Array
    shares: Array
    """Of the sorted pairs."""
    weights: PyTree
    """Of one expert, or None between two. If it is frozen, XLA leaves out their products."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def tiled_experts(
    activate: Activate, tiles: tuple[int, ...], routed: Routed, weights: ExpertWeights
) -> Float[Array, "token embed"]:
    return _forward(activate, tiles, routed, weights)[0]


def _forward(
    activate: Activate, tiles: tuple[int, ...], routed: Routed, weights: ExpertWeights
) -> tuple[Array, _Saved]:
    x = routed.x
    pairs = Pairs.of(routed.choices, routed.shares, weights.experts, tiles[0])

    def of_expert(number: Array, carry: tuple[Array, _Inner]) -> tuple[Array, _Inner]:
        gate, up, down = jax.tree.map(lambda array: array[number], weights)

        def visit(tile: Tile, carry: tuple[Array, _Inner]) -> tuple[Array, _Inner]:
            total, kept = carry
            inner = _Inner(_project(gate, x[tile.tokens]), _project(up, x[tile.tokens]))
            result = _project(down, activate(*inner)) * tile.shares
            return total.at[tile.tokens].add(result), jax.tree.map(tile.write, kept, inner)

        return pairs.over_tiles(pairs.edges[number], pairs.edges[number + 1], tiles, visit, carry)

    unwritten = jnp.zeros((len(pairs.tokens), weights.gate.weight.shape[1]), x.dtype)
    start = jnp.zeros(x.shape), _Inner(unwritten, unwritten)
    total, inner = jax.lax.fori_loop(0, weights.experts, of_expert, start)
    return total.astype(x.dtype), _Saved(routed, weights, checkpoint_name(inner, WORTH_KEEPING))


def _backward(
    activate: Activate, tiles: tuple[int, ...], saved: _Saved, of_total: Array
) -> tuple[Routed, ExpertWeights]:
    routed, weights, inner = saved
    x = routed.x
    pairs = Pairs.of(routed.choices, routed.shares, weights.experts, tiles[0])

    def of_expert(
        sums: _Gradients, numbered: tuple[Array, ExpertWeights]
    ) -> tuple[_Gradients, ExpertWeights]:
        number, expert = numbered
        gate, up, down = expert

        def visit(tile: Tile, sums: _Gradients) -> _Gradients:
            active, backward = jax.vjp(activate, *map(tile.read, inner))
            of_result = of_total[tile.tokens]
            of_active = of_result @ down.weight
            of_share = (of_active * active).sum(-1, dtype=jnp.float32)
            if down.bias is not None:
                of_share += of_result @ down.bias
            of_gate, of_up = backward((of_active * tile.shares).astype(x.dtype))
            of_weights = ExpertWeights(
                _added(sums.weights.gate, of_gate, x[tile.tokens]),
                _added(sums.weights.up, of_up, x[tile.tokens]),
                _added(sums.weights.down, (of_result * tile.shares).astype(x.dtype), active),
            )
            of_x = sums.x.at[tile.tokens].add(of_gate @ gate.weight + of_up @ up.weight)
            return _Gradients(of_x, tile.write(sums.shares, of_share), of_weights)

        sums = sums._replace(weights=jax.tree.map(lambda array: jnp.zeros(array.shape), expert))
        sums = pairs.over_tiles(pairs.edges[number], pairs.edges[number + 1], tiles, visit, sums)
        return sums._replace(weights=None), jax.tree.map(lambda w: w.astype(x.dtype), sums.weights)

    start = _Gradients(jnp.zeros(x.shape), jnp.zeros_like(pairs.shares), None)
    sums, of_weights = jax.lax.scan(of_expert, start, (jnp.arange(weights.experts), weights))
    of_shares = sums.shares[jnp.argsort(pairs.order)].reshape(routed.shares.shape)
    of_shares = jnp.where(routed.choices < weights.experts, of_shares, 0)
    of_routed = Routed(sums.x.astype(x.dtype), cast(Array, None), of_shares)  # Choices have none.
    return of_routed, of_weights


tiled_experts.defvjp(_forward, _backward)


def _project(linear: ExpertLinear, x: Array) -> Array:
    result = product(x, linear.weight).astype(x.dtype)
    return result if linear.bias is None else result + linear.bias


def _added(sums: ExpertLinear, of_result: Array, x: Array) -> ExpertLinear:
    weight = sums.weight + jnp.matmul(transposed(of_result), x, preferred_element_type=jnp.float32)
    return ExpertLinear(weight, None if sums.bias is None else sums.bias + of_result.sum(0))
