"""The delta rule's decode step as one Pallas kernel for TPUs.

It reads and writes each live slot's state once, in its pool, and the convolution's inputs too.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels import delta_rule
from slicerl.kernels.delta_launcher import decoding_cost
from slicerl.kernels.delta_rule import advance_token, channel_taps, channels, convolve, normalise
from slicerl.kernels.interface import (
    ZERO_STATE,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    StateIndices,
)
from slicerl.kernels.tpu.delta_launcher import CORES, DeltaBlocks, buffer_bytes
from slicerl.kernels.tpu.paged_write import Interpret, hbm_output, pinned_to_hbm


class _LiveSlots(NamedTuple):
    """The live slots and their states, in order. Spare entries after them write state 0."""

    slot: Int[Array, " turn"]
    source: Int[Array, " turn"]
    target: Int[Array, " turn"]

    @staticmethod
    def of(indices: StateIndices) -> "_LiveSlots":
        """The spare entries have a slot of their own, which follows the batch's."""
        slots = len(indices.target)
        live_until = jnp.cumsum(indices.target != 0)
        slot = (live_until <= jnp.arange(slots + CORES)[:, None]).sum(1)
        source = indices.source.at[slot].get(mode="fill", fill_value=ZERO_STATE)
        return _LiveSlots(slot, source, indices.target.at[slot].get(mode="fill", fill_value=0))


@functools.partial(jax.jit, static_argnames=("interpret", "blocks"), inline=True)
def decode_in_place(
    inputs: DeltaInputs,
    filters: DeltaFilters,
    pool: DeltaState,
    indices: StateIndices,
    *,
    interpret: Interpret,
    blocks: DeltaBlocks = DeltaBlocks(),  # noqa: B008
) -> tuple[DeltaOutputs, DeltaState]:
    """Computes `Kernels.decoding_delta`, on a grid of (core, block of heads, live slot).

    The two cores of a v4 or v5p take every other live slot. Other chips run both shares.
    """
    slots, key_heads, group, value_dim = inputs.v.shape
    is_live = indices.target != 0
    gates = jnp.concatenate(delta_rule.gates(inputs, filters), -1)
    # Each head's inputs are rows of float32, which a kernel can slice at will.
    x = channels(inputs).astype(jnp.float32)[:, :, None]
    gates = jnp.broadcast_to(gates[..., None], (*gates.shape, value_dim))
    taps = channel_taps(filters)[None]
    outputs = jax.ShapeDtypeStruct((slots + 1, key_heads, group, value_dim), jnp.float32)

    arrays: list[Any] = [x, gates, taps, outputs, *pool, *pool]
    each = sum(buffer_bytes(array.shape[2:], array.dtype) for array in arrays)
    most = max(1, blocks.buffer_bytes // each)
    heads = max(count for count in range(1, most + 1) if key_heads % count == 0)

    def spec(array: Array | jax.ShapeDtypeStruct, table: str) -> pl.BlockSpec:
        """Picks the entry of `array` that a field of `_LiveSlots` names, or the nearest one."""

        def index(core: Array, block: Array, turn: Array, live: _LiveSlots) -> tuple:
            entry = jnp.clip(getattr(live, table)[turn * CORES + core], 0, array.shape[0] - 1)
            return entry, block, *[0] * (array.ndim - 2)

        return pl.BlockSpec((None, heads, *array.shape[2:]), index)

    def pool_specs(table: str) -> DeltaState:
        return jax.tree.map(lambda array: spec(array, table), pool)

    kernel = pl.pallas_call(
        functools.partial(_step_kernel, filters.is_mamba),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(CORES, key_heads // heads, jnp.maximum(1, pl.cdiv(is_live.sum(), CORES))),
            in_specs=[pool_specs("source"), *(spec(array, "slot") for array in (x, gates, taps))],
            out_specs=[pool_specs("target"), spec(outputs, "slot")],
        ),
        out_shape=[DeltaState(*(hbm_output(array, interpret) for array in pool)), outputs],
        input_output_aliases={3: 0, 4: 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
        cost_estimate=decoding_cost(pool, slots),
        name="delta_step",
        interpret=interpret,
    )
    pool = DeltaState(*(pinned_to_hbm(array, interpret) for array in pool))
    pool, outputs = kernel(_LiveSlots.of(indices), pool, x, gates, taps)
    return jnp.where(is_live[:, None, None, None], outputs[:slots], 0).astype(inputs.v.dtype), pool


def _step_kernel(
    is_mamba: bool,
    live: _LiveSlots,
    old: DeltaState,
    x: Float32[Ref, "head 1 channel"],
    gates: Float32[Ref, "head gate*group value_dim"],
    taps: Float32[Ref, "head tap channel"],
    new: DeltaState,
    outputs: Float[Ref, "head group value_dim"],
) -> None:
    """Advances one slot's state for a block of key heads."""
    heads, group, key_dim, value_dim = old.memory.shape
    reach = old.recent.shape[1]
    has_state = live.source[pl.program_id(2) * CORES + pl.program_id(0)] != ZERO_STATE

    @pl.loop(0, heads)
    def _(head: Array) -> None:
        recent = jnp.where(has_state, old.recent[head].astype(jnp.float32), 0)
        history = [*jnp.split(recent, reach), x[head]]
        new.recent[head] = jnp.concatenate(history[1:]).astype(new.recent.dtype)
        convolved = convolve(history, jnp.split(taps[head], taps.shape[1]))
        q, k, *values = jnp.split(
            convolved, [key_dim, *range(2 * key_dim, x.shape[2], value_dim)], 1
        )
        q, k = (row[0][:, None] for row in ((q, k) if is_mamba else normalise(q, k, key_dim)))
        for member, v in enumerate(values):
            own = (gates[head, pl.ds(row, 1)] for row in range(member, gates.shape[1], group))
            memory = jnp.where(has_state, old.memory[head, member], 0)
            output, new.memory[head, member] = advance_token(memory, q, k, v, *own)
            outputs[head, pl.ds(member, 1)] = output
