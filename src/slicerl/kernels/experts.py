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
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.mesh import DATA, MODEL, REPLICA, ROWS, AnyMesh, by_rows
from slicerl.kernels.accumulation import read
from slicerl.kernels.gmm import Blocks, Gmm
from slicerl.kernels.interface import Activate, ExpertAdapter, ExpertLinear, ExpertWeights, Hidden
from slicerl.kernels.keep import Keep
from slicerl.kernels.shapes import expert_block_rows, expert_blocks, pairs_per_round


class Routed(NamedTuple):
    """One chip's tokens, and how they are routed among that chip's own experts."""

    x: Float[Array, "token embed"]
    expert_ids: Int[Array, "token choice"]
    """The id after the chip's last expert means none, so such pairs sort last."""
    routing_weights: Float32[Array, "token choice"]


type ChipExperts = Callable[[Routed, ExpertWeights, int], Float[Array, "token embed"]]
"""Computes one chip's share of the output. The integer is the number of chips that have a share."""

type _Rows = Float[Array, "row width"]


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
        return own_share(rows, jax.tree.map(lambda array: array[0], weights), first_expert[0, 0])

    layout = _PoolLayout(mesh, pool_size)
    # The gradient is reduced over the chips before it is added to its sum, so no kernel can add it.
    weights = layout.place_weights(read(weights))
    first_experts = layout.places() * (weights.up.weight.shape[1] // mesh.shape[MODEL])
    by_chip = P(ROWS, MODEL)
    shares = jax.shard_map(
        on_each_chip, mesh=mesh, in_specs=by_chip, out_specs=by_chip, check_vma=False
    )(jax.tree.map(layout.place_tokens, rows), weights, first_experts)
    # `jnp.sum` would have the chips exchange their shares in float32.
    total = jax.lax.reduce_sum(shares.reshape(-1, chips, *shares.shape[2:]), [1])
    return jax.lax.with_sharding_constraint(total.reshape(rows.x.shape), by_rows(mesh))


def sorted_experts(
    gmm: Gmm, activate: Activate, routed: Routed, weights: ExpertWeights, chips: int
) -> Float[Array, "token embed"]:
    """Computes one chip's experts: it sorts the pairs by expert, and runs grouped matmuls."""
    x, ids, routing_weights = routed
    experts = weights.experts
    block_rows = expert_block_rows(ids.size // chips, experts, gmm.max_block_rows)
    count = expert_blocks(ids.size, experts, block_rows)
    round_blocks = expert_blocks(pairs_per_round(ids.size, chips), experts, block_rows)
    rounds = math.ceil(count / round_blocks)
    pairs, bounds = _sort(ids.ravel(), experts, rounds * round_blocks, block_rows)
    mlp = functools.partial(_grouped_mlp, gmm, activate, weights)
    if rounds > 1:
        return _in_rounds(mlp, routed, pairs.reshape(rounds, -1), bounds, round_blocks)

    rows = jnp.where(ids < experts, jnp.argsort(pairs)[: ids.size].reshape(ids.shape), -1)
    rows = checkpoint_name(rows, Keep.ATTENTION.name)
    tokens = pairs // ids.shape[1]
    shares = _spread(routing_weights.reshape(-1, 1), pairs, rows.reshape(-1, 1))
    shares = jnp.where(pairs[:, None] < ids.size, shares, 0)
    return _collect(mlp(_spread(x, tokens, rows), shares, Blocks.of(bounds, count)), tokens, rows)


def _sort(
    ids: Int[Array, " pair"], experts: int, blocks: int, block_rows: int
) -> tuple[Int[Array, " row"], Int[Array, " expert+1"]]:
    """Returns the pair in each row of the blocks, and `Blocks.bounds`.

    Pairs past the last real one are made up, so that each expert's fill whole blocks.
    """
    loads = (ids[:, None] == jnp.arange(experts)).sum(0)
    is_before = jnp.arange(experts) < jnp.arange(experts + 1)[:, None]
    bounds = (is_before * -(-loads // block_rows)).sum(1)
    made_up_until = (is_before[1:] * (-loads % block_rows)).sum(1)
    made_up = (jnp.arange(blocks * block_rows - len(ids))[:, None] >= made_up_until).sum(1)
    pairs = jnp.argsort(jnp.concatenate([ids, made_up]), stable=True)
    return checkpoint_name((pairs, bounds), Keep.ATTENTION.name)


def _in_rounds(
    mlp: Callable[[_Rows, Float32[Array, "row 1"], Blocks], _Rows],
    routed: Routed,
    pairs: Int[Array, "round row"],
    bounds: Int[Array, " expert+1"],
    round_blocks: int,
) -> Float[Array, "token embed"]:
    """Computes `round_blocks` blocks at a time, and skips the rounds that have only spare ones.

    Most pairs belong to other chips, and sort last. So only an uneven load takes a second round.
    """
    no_pair = routed.expert_ids.size
    rows = jnp.arange(pairs.size).reshape(pairs.shape)
    pairs = jnp.where(rows < bounds[-1] * (pairs.shape[1] // round_blocks), pairs, no_pair)

    def add_round(total: Array, number: Array | int) -> Array:
        own = pairs[number]
        tokens = own // routed.expert_ids.shape[1]
        x = routed.x.at[tokens].get(mode="fill", fill_value=0)
        shares = routed.routing_weights.ravel().at[own].get(mode="fill", fill_value=0)
        blocks = Blocks.of(jnp.clip(bounds - number * round_blocks, 0, round_blocks), round_blocks)
        outputs = mlp(x, shares[:, None], blocks)
        return total.at[tokens].add(outputs.astype(total.dtype), mode="drop")

    @jax.checkpoint
    def add_round_if_needed(total: Array, number: Array) -> tuple[Array, None]:
        is_needed = number * round_blocks < bounds[-1]
        return jax.lax.cond(is_needed, add_round, lambda total, _: total, total, number), None

    @jax.checkpoint
    def add_later_rounds(total: Array) -> Array:
        def run(total: Array) -> Array:
            return jax.lax.scan(add_round_if_needed, total, jnp.arange(1, len(pairs)))[0]

        return jax.lax.cond(round_blocks < bounds[-1], run, lambda total: total, total)

    total = add_round(jnp.zeros(routed.x.shape, jnp.float32), 0)
    return add_later_rounds(total).astype(routed.x.dtype)


def _grouped_mlp(
    gmm: Gmm,
    activate: Activate,
    weights: ExpertWeights,
    x: _Rows,
    shares: Float32[Array, "row 1"],
    blocks: Blocks,
) -> _Rows:
    """Applies each block's expert, and multiplies each row by its routing weight in `shares`.

    That happens before the down projection, whose result the backward pass therefore never needs.
    """

    def by_row(by_block: Float32[Array, "block out"]) -> Float32[Array, "row out"]:
        return jnp.repeat(by_block, len(x) // len(by_block), 0)

    def project(linear: ExpertLinear, x: _Rows, bias_factor: Array | int = 1) -> _Rows:
        result = gmm(x, linear.weight, blocks)
        if linear.scale is not None:
            result *= by_row(linear.scale[blocks.experts])
        if adapter := linear.adapter:
            result += gmm(gmm(x, adapter.down, blocks) * adapter.scale, adapter.up, blocks)
        if linear.bias is not None:
            # The gradient of a look-up would be a scatter, summed in bfloat16.
            one_hot = jax.nn.one_hot(blocks.experts, weights.experts, dtype=x.dtype)
            bias = jnp.matmul(one_hot, linear.bias, preferred_element_type=jnp.float32)
            is_used = jnp.arange(len(bias))[:, None] < blocks.bounds[-1]
            result += bias_factor * by_row(jnp.where(is_used, bias, 0))
        return result.astype(x.dtype)

    gate = checkpoint_name(project(weights.gate, x), Keep.GATE.name) if weights.gate else None
    up = checkpoint_name(project(weights.up, x), Keep.MATMULS.name)
    return project(weights.down, (activate(gate, up) * shares).astype(x.dtype), shares)


# Each of these two is the other's gradient, so both passes gather. A scatter would be slower.


@jax.custom_vjp
def _spread(
    x: Float[Array, "token width"], tokens: Int[Array, " row"], rows: Int[Array, "token choice"]
) -> _Rows:
    """Copies each token into its `rows`. A made-up row gets the last token."""
    return x.at[tokens].get(mode="clip")


@jax.custom_vjp
def _collect(
    y: _Rows, tokens: Int[Array, " row"], rows: Int[Array, "token choice"]
) -> Float[Array, "token width"]:
    """Sums each token's `rows`, except those that are negative."""
    chosen = jnp.where(rows[..., None] < 0, 0, y.at[rows].get(mode="clip"))
    return chosen.sum(1, dtype=jnp.float32).astype(y.dtype)


_spread.defvjp(
    lambda x, *places: (_spread(x, *places), places),
    lambda places, grad: (_collect(grad, *places), None, None),
)
_collect.defvjp(
    lambda y, *places: (_collect(y, *places), places),
    lambda places, grad: (_spread(grad, *places), None, None),
)


class _PoolLayout:
    """Lays out tokens and weights so that each chip has its own copy of what it needs.

    Tokens become [data shard, TP shard, token, ...], and weights [data shard, expert, ...]. The
    copies are made outside the `shard_map`, so their gradients are summed outside it too.

    The mesh has no axis for pools, and JAX allows no second mesh within the replicas' `shard_map`.
    So a pool is an axis of the arrays, which is merged into that of the data shards.
    """

    def __init__(self, mesh: AnyMesh, pool_size: int) -> None:
        self._mesh = mesh
        self._size = pool_size
        self._pools = mesh.shape[REPLICA] * mesh.shape[DATA] // pool_size
        self._shards = mesh.shape[MODEL]

    def places(self) -> Int[np.ndarray, "data_shard tp_shard"]:
        """Returns which of the equal runs of experts each chip has."""
        places = np.arange(self._shards * self._size).reshape(self._shards, self._size)
        return np.tile(places.T, (self._pools, 1))

    def place_tokens(self, array: Array) -> Array:
        pooled = self._sharded(array, ROWS).reshape(self._pools, 1, -1, array.shape[-1])
        gathered = jnp.broadcast_to(pooled, (self._pools, self._size, *pooled.shape[2:]))
        gathered = self._sharded(gathered.reshape(-1, 1, *pooled.shape[2:]), ROWS)
        return jnp.broadcast_to(gathered, (len(gathered), self._shards, *pooled.shape[2:]))

    def place_weights(self, weights: ExpertWeights) -> ExpertWeights:
        return ExpertWeights(
            gate=weights.gate and self._place_linear(weights.gate, embed_axis=2),
            up=self._place_linear(weights.up, embed_axis=2),
            down=self._place_linear(weights.down, embed_axis=1),
        )

    def _place_linear(self, linear: ExpertLinear, embed_axis: int) -> ExpertLinear:
        bias, scale = jax.tree.map(self._by_expert, (linear.bias, linear.scale))
        if adapter := linear.adapter:
            down, up = self._by_expert(adapter.down, 2), self._by_expert(adapter.up, 1)
            adapter = ExpertAdapter(down, up, adapter.scale)
        return ExpertLinear(self._by_expert(linear.weight, embed_axis), bias, scale, adapter)

    def _by_expert(self, array: Array, fsdp_axis: int | None = None) -> Array:
        """Pads the experts to a multiple of the chips, and gives each chip whole experts."""
        padding = -len(array) % (self._shards * self._size)
        array = jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))
        rest = array.shape[1:]
        if self._size == 1:
            return jnp.broadcast_to(self._sharded(array, MODEL), (self._pools, *array.shape))
        by_place = array.reshape(self._shards, self._size, -1, *rest).swapaxes(0, 1)
        by_place = by_place.reshape(self._size, -1, *rest)
        if fsdp_axis:
            by_place = self._exchanged(by_place, 1 + fsdp_axis)
        copies = jnp.broadcast_to(by_place, (self._pools, *by_place.shape))
        return self._sharded(jax.lax.collapse(copies, 0, 2), ROWS, MODEL)

    def _exchanged(self, by_place: Float[Array, "place expert ..."], axis: int) -> Array:
        """Has a pool exchange its FSDP shards of `axis`, so a chip gathers only its experts."""
        pools, shape = self._mesh.shape[DATA] // self._size, by_place.shape
        if shape[axis] % pools:
            return by_place
        split = by_place.reshape(*shape[:axis], pools, -1, *shape[axis + 1 :])
        by_pool = jnp.moveaxis(split, axis, 0)
        exchanged = self._sharded(jax.lax.collapse(by_pool, 0, 2), DATA, MODEL)
        return jnp.moveaxis(exchanged.reshape(by_pool.shape), 0, axis).reshape(shape)

    def _sharded(self, array: Array, *axes: str | tuple[str, ...] | None) -> Array:
        return jax.lax.with_sharding_constraint(array, NamedSharding(self._mesh, P(*axes)))
