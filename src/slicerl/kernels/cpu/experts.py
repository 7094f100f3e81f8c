"""One chip's routed experts on a CPU, where `ragged_dot` multiplies every token by every expert.

Both kernels sort the pairs of a token and an expert by expert, and cut each expert's pairs into
tiles. Training is bound by arithmetic, so it takes a tile through its expert's whole MLP while that
tile is in the processor's cache. Decoding is bound by reading the weights, so it reads them once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Float32, Int, PyTree

from slicerl.kernels.cpu.quantized import quantized_matmul
from slicerl.kernels.experts import Routed
from slicerl.kernels.interface import Activate, ExpertAdapter, ExpertLinear, ExpertWeights
from slicerl.kernels.keep import Keep
from slicerl.kernels.matmul import matmul, matmul_tokens_last, transposed
from slicerl.kernels.quantization import Quantized

TILE_SIZES = (256, 64)
"""Training's tiles. Each matmul repacks its weights, so large ones are quicker but waste more."""

# Decoding's tile is whole vectors of floats, with room for twice an even load.
_VECTOR = 16
_LOAD_MARGIN = 2
_BUSY_SHARE = 0.4
"""If more than this share of the experts have tokens, one matmul with all of them is quicker."""

type _Tokens = Float[Array, "token embed"]
type _Inputs = Float[Array, "pair inner"]
type _Outputs = Float[Array, "pair out"]


def decoding_experts(
    activate: Activate, routed: Routed, weights: ExpertWeights, chips: int
) -> _Tokens:
    """Computes the experts for a prefill batch or a decode step.

    XLA copies a weight that it takes out of a stack, which more than doubles an expert's cost. So
    if enough experts have tokens, one batched MLP with the whole stack computes the first tile of
    each. All other tiles go one by one.

    A token's bits do not depend on the other tokens, because all tiles have one shape, and a
    token's outputs are summed in the order of its choices.
    """
    x, ids, routing_weights = routed
    no_pair = ids.size
    tile = _VECTOR * math.ceil(_LOAD_MARGIN * ids.size / (weights.experts * chips * _VECTOR))
    order = jnp.argsort(ids.ravel(), stable=True)
    bounds = _expert_bounds(ids, weights.experts)
    loads = jnp.diff(bounds)

    def compute(outputs: Array, mlps: ExpertWeights, experts: Array, number: Array) -> Array:
        """Fills in the outputs of tile `number` of each of the `experts`, which have `mlps`."""
        indices = (bounds[experts] + number * tile)[:, None] + jnp.arange(tile)
        pairs = jnp.where(indices < bounds[experts + 1, None], order[indices], no_pair)
        found = _batched_mlp(activate, mlps, x[pairs // ids.shape[1]])
        return outputs.at[pairs].set(found, mode="drop")

    def first_tiles(outputs: Array) -> Array:
        return compute(outputs, weights, jnp.arange(weights.experts), jnp.array(0))

    is_busy = (loads > 0).mean() > _BUSY_SHARE
    outputs = jnp.zeros((ids.size, x.shape[1]), x.dtype)
    outputs = jax.lax.cond(is_busy, first_tiles, lambda outputs: outputs, outputs)

    tiles = -(-loads // tile)
    stops = jnp.maximum(tiles - is_busy, 0).cumsum()

    def further_tile(step: Array, outputs: Array) -> Array:
        expert = (step >= stops).sum()
        mlp = jax.tree.map(lambda array: array[expert][None], weights)
        return compute(outputs, mlp, expert[None], tiles[expert] - (stops[expert] - step))

    outputs = jax.lax.fori_loop(0, stops[-1], further_tile, outputs)
    return (outputs.reshape(*ids.shape, -1) * routing_weights[..., None]).sum(1).astype(x.dtype)


def _batched_mlp(
    activate: Activate, weights: ExpertWeights, x: Float[Array, "expert token embed"]
) -> Float[Array, "expert token embed"]:
    def project(linear: ExpertLinear, x: Float[Array, "expert inner token"]) -> Array:
        if linear.scale is None:
            result = matmul_tokens_last(linear.weight, x)
        else:
            result = quantized_matmul(Quantized(linear.weight, linear.scale), x)
        if adapter := linear.adapter:
            narrow = matmul_tokens_last(adapter.down, x) * adapter.scale
            result += matmul_tokens_last(adapter.up, narrow.astype(x.dtype))
        return (result if linear.bias is None else result + linear.bias[..., None]).astype(x.dtype)

    gate = project(weights.gate, x.mT) if weights.gate else None
    return project(weights.down, activate(gate, project(weights.up, x.mT))).mT


def _expert_bounds(ids: Int[Array, "token choice"], experts: int) -> Int[Array, " expert+1"]:
    """Returns where each expert's pairs begin once they are sorted, and where the last end."""
    return (ids.reshape(-1, 1) < jnp.arange(experts + 1)).sum(0)


class _ExpertTile(NamedTuple):
    """Consecutive sorted pairs that go through one expert.

    An expert's last tile reaches into the next experts' pairs, whose routing weights are 0 in it.
    """

    start: Int[Array, ""]
    tokens: Int[Array, " pair"]
    routing_weights: Float32[Array, "pair 1"]

    def read(self, by_pair: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(by_pair, self.start, len(self.tokens))

    def write(self, by_pair: Array, values: Array) -> Array:
        """Stores the tile's values. The next experts overwrite those of their own pairs."""
        return jax.lax.dynamic_update_slice_in_dim(by_pair, values, self.start, 0)


class _SortedPairs(NamedTuple):
    """A chip's pairs sorted by expert, with padding for one more tile after the last."""

    order: Int[Array, " pair"]
    tokens: Int[Array, " padded_pair"]
    routing_weights: Float32[Array, " padded_pair"]
    bounds: Int[Array, " expert+1"]

    @staticmethod
    def of(routed: Routed, experts: int, largest_tile: int) -> "_SortedPairs":
        _, ids, routing_weights = routed
        order = jnp.argsort(ids.ravel(), stable=True)
        padded = jnp.pad(order, (0, largest_tile))
        bounds = _expert_bounds(ids, experts)
        return _SortedPairs(order, padded // ids.shape[1], routing_weights.ravel()[padded], bounds)

    def over_tiles[Carry](
        self,
        expert: Int[Array, ""],
        sizes: Sequence[int],
        body: Callable[[_ExpertTile, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Folds `body` over an expert's tiles: of each size in turn, while the pairs fill one."""
        start, stop = self.bounds[expert], self.bounds[expert + 1]

        def step(first: Array, size: int, number: Array, carry: Carry) -> Carry:
            tile_start = first + number * size
            indices = tile_start + jnp.arange(size)
            tokens = self.tokens[indices]
            routing_weights = jnp.where(indices < stop, self.routing_weights[indices], 0)
            return body(_ExpertTile(tile_start, tokens, routing_weights[:, None]), carry)

        for size in sizes:
            count = (stop - start + sizes[-1] - 1) // size
            carry = jax.lax.fori_loop(0, count, functools.partial(step, start, size), carry)
            start += count * size
        return carry


class _PreActivations(NamedTuple):
    """The outputs of the gate and up projections, which the backward pass does not recompute."""

    gate: Float[Array, "pair width"] | None
    up: Float[Array, "pair width"]


class _GradientSums(NamedTuple):
    x: Float32[Array, "token embed"]
    routing_weights: Float32[Array, " padded_pair"]
    weights: PyTree
    """The current expert's, or None between two. XLA drops these matmuls for frozen experts."""


type _Residuals = tuple[Routed, ExpertWeights, _PreActivations]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def training_experts(
    activate: Activate, tile_sizes: tuple[int, ...], routed: Routed, weights: ExpertWeights
) -> _Tokens:
    """Computes the experts for training: a loop over the experts, and in it one over their tiles.

    The number of tiles is known only at run time, so the backward pass is written out.
    """
    return _forward(activate, tile_sizes, routed, weights)[0]


def _forward(
    activate: Activate, tile_sizes: tuple[int, ...], routed: Routed, weights: ExpertWeights
) -> tuple[_Tokens, _Residuals]:
    type Carry = tuple[_Tokens, _PreActivations]
    x = routed.x
    pairs = _SortedPairs.of(routed, weights.experts, tile_sizes[0])

    def add_expert(expert: Int[Array, ""], carry: Carry) -> Carry:
        gate, up, down = jax.tree.map(lambda array: array[expert], weights)

        def add_tile(tile: _ExpertTile, carry: Carry) -> Carry:
            total, saved = carry
            own = x[tile.tokens]
            inner = _PreActivations(_project(gate, own) if gate else None, _project(up, own))
            outputs = _project(down, activate(*inner)) * tile.routing_weights
            return total.at[tile.tokens].add(outputs), jax.tree.map(tile.write, saved, inner)

        return pairs.over_tiles(expert, tile_sizes, add_tile, carry)

    zeros = jnp.zeros((len(pairs.tokens), weights.up.weight.shape[1]), x.dtype)
    start = jnp.zeros(x.shape), _PreActivations(zeros if weights.gate else None, zeros)
    total, saved = jax.lax.fori_loop(0, weights.experts, add_expert, start)
    return total.astype(x.dtype), (routed, weights, checkpoint_name(saved, Keep.ATTENTION.name))


def _backward(
    activate: Activate, tile_sizes: tuple[int, ...], residuals: _Residuals, grad_total: _Tokens
) -> tuple[Routed, ExpertWeights]:
    routed, weights, saved = residuals
    x = routed.x
    pairs = _SortedPairs.of(routed, weights.experts, tile_sizes[0])

    def add_expert(
        sums: _GradientSums, numbered: tuple[Array, ExpertWeights]
    ) -> tuple[_GradientSums, ExpertWeights]:
        expert, mlp = numbered
        gate, up, down = mlp

        def add_tile(tile: _ExpertTile, sums: _GradientSums) -> _GradientSums:
            active, activate_vjp = jax.vjp(activate, *jax.tree.map(tile.read, saved))
            # These two are before the multiplication by the routing weights.
            grad_out = grad_total[tile.tokens]
            grad_active = _grad_input(down, grad_out)
            grad_routing = (grad_active * active).sum(-1, dtype=jnp.float32)
            if down.bias is not None:
                grad_routing += grad_out @ down.bias
            grad_gate, grad_up = activate_vjp((grad_active * tile.routing_weights).astype(x.dtype))
            grad_down = (grad_out * tile.routing_weights).astype(x.dtype)
            grad_mlp = ExpertWeights(
                gate=gate and _add_gradient(sums.weights.gate, gate, grad_gate, x[tile.tokens]),
                up=_add_gradient(sums.weights.up, up, grad_up, x[tile.tokens]),
                down=_add_gradient(sums.weights.down, down, grad_down, active),
            )
            grad_inputs = _grad_input(up, grad_up)
            if gate:
                grad_inputs += _grad_input(gate, grad_gate)
            grad_x = sums.x.at[tile.tokens].add(grad_inputs)
            return _GradientSums(grad_x, tile.write(sums.routing_weights, grad_routing), grad_mlp)

        sums = sums._replace(weights=jax.tree.map(lambda array: jnp.zeros(array.shape), mlp))
        sums = pairs.over_tiles(expert, tile_sizes, add_tile, sums)
        grad_mlp = jax.tree.map(lambda array: array.astype(x.dtype), sums.weights)
        return sums._replace(weights=None), grad_mlp

    zeros = _GradientSums(jnp.zeros(x.shape), jnp.zeros_like(pairs.routing_weights), None)
    sums, grad_weights = jax.lax.scan(add_expert, zeros, (jnp.arange(weights.experts), weights))
    grad_routing = sums.routing_weights[jnp.argsort(pairs.order)].reshape(routed.expert_ids.shape)
    grad_routing = jnp.where(routed.expert_ids < weights.experts, grad_routing, 0)
    no_gradient = cast(Array, None)
    return Routed(sums.x.astype(x.dtype), no_gradient, grad_routing), grad_weights


training_experts.defvjp(_forward, _backward)


def _project(linear: ExpertLinear, x: _Inputs) -> _Outputs:
    """Applies one expert's projection."""
    result = matmul(x, linear.weight)
    if adapter := linear.adapter:
        result += matmul(_narrow(adapter, x), adapter.up)
    result = result.astype(x.dtype)
    return result if linear.bias is None else result + linear.bias


def _narrow(adapter: ExpertAdapter, x: _Inputs) -> Float[Array, "pair rank"]:
    return (matmul(x, adapter.down) * adapter.scale).astype(x.dtype)


def _grad_input(linear: ExpertLinear, grad_out: _Outputs) -> _Inputs:
    grad_x = grad_out @ linear.weight
    if adapter := linear.adapter:
        grad_x += (grad_out @ adapter.up * adapter.scale) @ adapter.down
    return grad_x


def _add_gradient(
    sums: ExpertLinear, linear: ExpertLinear, grad_out: _Outputs, x: _Inputs
) -> ExpertLinear:
    """Adds one tile's gradient of a projection's weight, bias and adapter to `sums`."""

    def over_pairs(grad_out: Array, x: Array) -> Array:
        return jnp.matmul(transposed(grad_out), x, preferred_element_type=jnp.float32)

    bias = None if sums.bias is None else sums.bias + grad_out.sum(0)
    total = ExpertLinear(sums.weight + over_pairs(grad_out, x), bias)
    if adapter := linear.adapter:
        down = over_pairs(grad_out @ adapter.up * adapter.scale, x)
        more = ExpertAdapter(down, over_pairs(grad_out, _narrow(adapter, x)), adapter.scale)
        total = total._replace(adapter=jax.tree.map(jnp.add, sums.adapter, more))
    return total
