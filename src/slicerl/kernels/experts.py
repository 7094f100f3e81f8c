"""Routed experts: how they are spread over chips, and how one chip computes its own with a gmm.

The unit of work is a pair of a token and one of its chosen experts. Every chip computes the pairs
that fall on its own experts, and the chips' results are summed. No pair is ever dropped.

The chips of a tensor-parallel group have the same tokens, and each takes some of the experts. With
`expert_parallel` above 1, that many data shards also form a pool. A pool shares its tokens and
divides the experts further, so its chips gather tokens rather than all the weights.

All collectives are left to XLA, since two inside a `shard_map` can deadlock on virtual devices.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.mesh import DATA, MODEL, REPLICA, ROWS, AnyMesh, by_rows
from slicerl.kernels.interface import Activate, ExpertLinear, ExpertWeights, Hidden
from slicerl.kernels.shapes import pairs_per_round

_POOL = "pool"


class Routed(NamedTuple):
    """One chip's tokens, and how they are routed among that chip's own experts."""

    x: Float[Array, "token embed"]
    expert_ids: Int[Array, "token choice"]
    """The id after the chip's last expert means none, so such pairs sort last."""
    routing_weights: Float32[Array, "token choice"]


type ChipExperts = Callable[[Routed, ExpertWeights, int], Float[Array, "token embed"]]
"""Computes one chip's share of the output. The integer is the number of chips that have a share."""

type _Pairs = Float[Array, "pair width"]
type Gmm = Callable[[_Pairs, Float[Array, "expert out inner"], Int[Array, " expert"]], _Pairs]
"""A grouped matmul, `gmm(x, weight, group_sizes)`.

It multiplies the first `group_sizes[0]` rows of `x` by `weight[0].T`, the next `group_sizes[1]` by
`weight[1].T`, and so on. For rows after the last group it may return anything, even NaN.
"""


def expert_parallel(
    on_one_chip: ChipExperts, rows: Routed, weights: ExpertWeights, mesh: AnyMesh, pool_size: int
) -> Hidden:
    """Divides the experts over the mesh, runs `on_one_chip` on each chip, and sums the results.

    The arrays of `rows` have an axis of rows in front, and their ids count all experts.
    """
    chips = pool_size * mesh.shape[MODEL]

    def own_share(rows: Routed, weights: ExpertWeights, first_expert: Array | int) -> Array:
        x, ids, routing_weights = (array.reshape(-1, array.shape[-1]) for array in rows)
        ids -= first_expert
        is_own = (ids >= 0) & (ids < weights.experts)
        routed = Routed(x, jnp.where(is_own, ids, weights.experts), routing_weights)
        return on_one_chip(routed, weights, chips).reshape(rows.x.shape)

    if mesh.size == 1:
        return own_share(rows, weights, 0)

    def on_each_chip(rows: Routed, weights: ExpertWeights, first_expert: Array) -> Array:
        return own_share(rows, jax.tree.map(lambda array: array[0], weights), first_expert[0])

    layout = _PoolLayout(mesh, pool_size)
    weights = layout.place_weights(weights)
    first_experts = jnp.arange(chips) * (weights.gate.weight.shape[1] // chips)
    by_chip = P(ROWS, layout.expert_axes)
    shares = jax.shard_map(
        on_each_chip,
        mesh=layout.mesh,
        in_specs=(by_chip, by_chip, P(layout.expert_axes)),
        out_specs=by_chip,
        check_vma=False,
    )(jax.tree.map(layout.place_tokens, rows), weights, first_experts)
    total = shares.sum(1).reshape(rows.x.shape)
    return jax.lax.with_sharding_constraint(total, by_rows(mesh))


def sorted_experts(
    gmm: Gmm, activate: Activate, routed: Routed, weights: ExpertWeights, chips: int
) -> Float[Array, "token embed"]:
    """Computes one chip's experts: it sorts the pairs by expert, and runs three grouped matmuls."""
    ids = routed.expert_ids.ravel()
    order = jnp.argsort(ids, stable=True)
    mlp = functools.partial(_grouped_mlp, gmm, activate, weights)
    round_size = pairs_per_round(len(order), chips)
    if round_size < len(order):
        return _in_rounds(mlp, routed, order, weights.experts, round_size)

    inverse = jnp.argsort(order)
    x = _permute(jnp.repeat(routed.x, routed.expert_ids.shape[1], 0), order, inverse)
    outputs = _permute(mlp(x, ids[order]), inverse, order)
    outputs = outputs.reshape(*routed.routing_weights.shape, -1)
    return (outputs * routed.routing_weights[..., None]).sum(1).astype(routed.x.dtype)


def _in_rounds(
    mlp: Callable[[_Pairs, Int[Array, " pair"]], _Pairs],
    routed: Routed,
    order: Int[Array, " pair"],
    no_expert: int,
    round_size: int,
) -> Float[Array, "token embed"]:
    """Computes the sorted pairs `round_size` at a time, and skips the rounds that have no expert.

    Most pairs belong to other chips, and sort last. So only an uneven load takes a second round.
    """
    rounds = math.ceil(len(order) / round_size)
    padding = 0, rounds * round_size - len(order)
    ids = jnp.pad(routed.expert_ids.ravel()[order], padding, constant_values=no_expert)
    ids = ids.reshape(rounds, round_size)
    pairs = jnp.pad(order, padding).reshape(rounds, round_size)

    def add_round(total: Array, pairs: Array, ids: Array) -> Array:
        tokens = pairs // routed.expert_ids.shape[1]
        outputs = mlp(routed.x[tokens], ids) * routed.routing_weights.ravel()[pairs, None]
        return total.at[tokens].add(outputs)

    @jax.checkpoint
    def add_round_if_needed(total: Array, one_round: tuple[Array, Array]) -> tuple[Array, None]:
        pairs, ids = one_round
        is_needed = ids[0] < no_expert
        return jax.lax.cond(is_needed, add_round, lambda *_: total, total, pairs, ids), None

    @jax.checkpoint
    def add_later_rounds(total: Array) -> Array:
        def run(total: Array) -> Array:
            return jax.lax.scan(add_round_if_needed, total, (pairs[1:], ids[1:]))[0]

        return jax.lax.cond(ids[1, 0] < no_expert, run, lambda total: total, total)

    total = add_round(jnp.zeros(routed.x.shape, jnp.float32), pairs[0], ids[0])
    return add_later_rounds(total).astype(routed.x.dtype)


def _grouped_mlp(
    gmm: Gmm, activate: Activate, weights: ExpertWeights, x: _Pairs, ids: Int[Array, " pair"]
) -> _Pairs:
    """Applies each sorted pair's expert. Pairs with no expert give zeros, and get no gradient."""
    one_hot = ids[:, None] == jnp.arange(weights.experts)
    group_sizes = one_hot.sum(0, dtype=jnp.int32)
    has_expert = ids[:, None] < weights.experts

    def project(linear: ExpertLinear, x: _Pairs) -> _Pairs:
        result = gmm(jnp.where(has_expert, x, 0), linear.weight, group_sizes)
        if linear.bias is not None:
            # The gradient of a look-up would be a scatter, summed in bfloat16.
            result += one_hot.astype(x.dtype) @ linear.bias
        return jnp.where(has_expert, result, 0)

    return project(weights.down, activate(project(weights.gate, x), project(weights.up, x)))


@jax.custom_vjp
def _permute(x: _Pairs, order: Int[Array, " pair"], inverse: Int[Array, " pair"]) -> _Pairs:
    """Returns `x[order]`. Its gradient is a gather too, which a TPU runs faster than a scatter."""
    return x[order]


_permute.defvjp(
    lambda x, order, inverse: (x[order], inverse),
    lambda inverse, grad_out: (grad_out[inverse], None, None),
)


class _PoolLayout:
    """Lays out tokens and weights so that each chip has its own copy of what it needs.

    Tokens become [pool, chip in the pool, token, ...], and weights [pool, expert, ...]. The copies
    are made outside the `shard_map`, so their gradients are summed outside it too.
    """

    def __init__(self, mesh: AnyMesh, pool_size: int) -> None:
        self.mesh = mesh if pool_size == 1 else _mesh_with_pools(mesh, pool_size)
        self.expert_axes = (MODEL,) if pool_size == 1 else (MODEL, _POOL)
        self._pools = mesh.shape[REPLICA] * mesh.shape[DATA] // pool_size
        self._chips = pool_size * mesh.shape[MODEL]

    def place_tokens(self, array: Array) -> Array:
        pooled = self._sharded(array.reshape(self._pools, 1, -1, array.shape[-1]), ROWS)
        return jnp.broadcast_to(pooled, (self._pools, self._chips, *pooled.shape[2:]))

    def place_weights(self, weights: ExpertWeights) -> ExpertWeights:
        return ExpertWeights(
            gate=self._place_linear(weights.gate, embed_axis=2),
            up=self._place_linear(weights.up, embed_axis=2),
            down=self._place_linear(weights.down, embed_axis=1),
        )

    def _place_linear(self, linear: ExpertLinear, embed_axis: int) -> ExpertLinear:
        bias = None if linear.bias is None else self._by_expert(linear.bias)
        return ExpertLinear(self._by_expert(linear.weight, embed_axis), bias)

    def _by_expert(self, array: Array, embed_axis: int | None = None) -> Array:
        """Pads the experts to a multiple of the chips, and gives each chip whole experts."""
        padding = -len(array) % self._chips
        array = jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))
        if embed_axis and _POOL in self.expert_axes:
            # The pool first exchanges its FSDP shards, so that a chip gathers only its own experts.
            array = self._sharded(array, self.expert_axes, *[None] * (embed_axis - 1), DATA)
        array = self._sharded(array, self.expert_axes)
        return jnp.broadcast_to(array, (self._pools, *array.shape))

    def _sharded(self, array: Array, *axes: str | tuple[str, ...] | None) -> Array:
        return jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, P(*axes)))


def _mesh_with_pools(mesh: AnyMesh, pool_size: int) -> AnyMesh:
    """Returns a mesh of the same devices in the same order, whose data axis is split into pools."""
    names = REPLICA, DATA, _POOL, MODEL
    sizes = mesh.shape[REPLICA], mesh.shape[DATA] // pool_size, pool_size, mesh.shape[MODEL]
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices.reshape(sizes), names)
    types = mesh.axis_types[:1] * len(names)
    return AbstractMesh(sizes, names, types, abstract_device=mesh.abstract_device)
