"""The delta rule's decoding step as a Pallas kernel, which reads and writes each memory once.

Taking the memories out of their pool and putting them back would triple that traffic.
"""

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float32

from slicerl.kernels.delta_rule import channels, convolved
from slicerl.kernels.interface import (
    BLANK,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    Places,
)
from slicerl.kernels.tpu.paged_attention import Interpret, left_in_place

type Memories = Float32[Array, "place key_head group key_size value_size"]

_MOST_BLOCK_BYTES = 2**20


def decode_in_place(
    inputs: DeltaInputs,
    filters: DeltaFilters,
    pool: DeltaState,
    places: Places,
    *,
    interpret: Interpret,
) -> tuple[DeltaOutputs, DeltaState]:
    seen = jnp.concatenate([places.read(pool.recent), channels(inputs)[:, :, None]], 2)
    ready = convolved(inputs, filters, jnp.unstack(seen, axis=2))
    outputs, memory = _step_memories(ready, pool.memory, places, interpret)
    recent = places.write(pool.recent, seen[:, :, 1:])
    return outputs.astype(inputs.v.dtype), DeltaState(recent, memory)


def _step_memories(
    ready: DeltaInputs, pool: Memories, places: Places, interpret: Interpret
) -> tuple[Array, Memories]:
    slots, key_heads, group, value_size = ready.v.shape
    key_size = ready.k.shape[-1]
    most = max(1, _MOST_BLOCK_BYTES // (4 * group * key_size * value_size))
    heads = max(count for count in range(1, most + 1) if key_heads % count == 0)
    blocks = key_heads // heads

    # Keys run down a memory's rows, so each query and each key is a column.
    columns = jnp.stack([ready.q, ready.k], 2).reshape(slots, blocks, 2 * heads, key_size).mT
    gates = jnp.exp(ready.log_decay)[..., None], ready.beta[..., None]
    rows = jnp.stack(jnp.broadcast_arrays(ready.v, *gates), 3)

    def of_slot(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, heads, group, *shape), lambda block, slot, *_: (slot, block, 0, 0, 0)
        )

    def of_place(which: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, heads, group, key_size, value_size),
            lambda block, slot, *places: (jnp.maximum(places[which][slot], 0), block, 0, 0, 0),
        )

    of_columns = pl.BlockSpec(
        (None, None, key_size, 2 * heads), lambda block, slot, *_: (slot, block, 0, 0)
    )
    placed = jax.ShapeDtypeStruct if interpret else pltpu.HBM
    kernel = pl.pallas_call(
        _step,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(blocks, slots),
            in_specs=[of_columns, of_slot(3, value_size), of_place(0)],
            out_specs=[of_slot(1, value_size), of_place(1)],
        ),
        out_shape=[
            jax.ShapeDtypeStruct((slots, key_heads, group, 1, value_size), jnp.float32),
            placed(pool.shape, pool.dtype),
        ],
        input_output_aliases={4: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="delta_step",
        interpret=interpret,
    )
    outputs, pool = kernel(*places, columns, rows, left_in_place(pool, interpret))
    return outputs.reshape(ready.v.shape), pool


def _step(*refs: Ref) -> None:
    sources, _targets, columns, rows, old, outputs, new = refs
    heads, group, *_ = old.shape
    is_blank = sources[pl.program_id(1)] == BLANK
    for head in range(heads):
        q = columns[:, pl.ds(2 * head, 1)]
        k = columns[:, pl.ds(2 * head + 1, 1)]
        for member in range(group):
            v, decay, beta = (rows[head, member, pl.ds(row, 1)] for row in range(3))
            memory = jnp.where(is_blank, 0, old[head, member]) * decay
            memory += k * (beta * (v - (k * memory).sum(0, keepdims=True)))
            new[head, member] = memory
            outputs[head, member] = (q * memory).sum(0, keepdims=True)
