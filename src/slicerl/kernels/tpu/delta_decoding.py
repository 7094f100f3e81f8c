"""The delta rule's decode step as a Pallas kernel, which updates the memories in their pool.

It reads and writes each memory once. Gathering them and scattering them back would triple that.
"""

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float32, Int

from slicerl.kernels.delta_rule import channels, convolve
from slicerl.kernels.interface import (
    ZERO_STATE,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    StateIndices,
)
from slicerl.kernels.tpu.paged_attention import Interpret, hbm_output, pinned_to_hbm

_MAX_BLOCK_BYTES = 2**20

type _MemoryPool = Float32[Array, "state key_head group key_dim value_dim"]


def decode_in_place(
    inputs: DeltaInputs,
    filters: DeltaFilters,
    pool: DeltaState,
    indices: StateIndices,
    *,
    interpret: Interpret,
) -> tuple[DeltaOutputs, DeltaState]:
    """Computes `Kernels.decoding_delta`. The convolution's state is small, and left to XLA."""
    history = jnp.concatenate([indices.read(pool.recent), channels(inputs)[:, :, None]], 2)
    convolved = convolve(inputs, filters, jnp.unstack(history, axis=2))
    outputs, memory = _update_memories(convolved, pool.memory, indices, interpret)
    recent = indices.write(pool.recent, history[:, :, 1:])
    return outputs.astype(inputs.v.dtype), DeltaState(recent, memory)


def _update_memories(
    inputs: DeltaInputs, pool: _MemoryPool, indices: StateIndices, interpret: Interpret
) -> tuple[Float32[Array, "slot key_head group value_dim"], _MemoryPool]:
    """Launches the kernel on a grid of (block of heads, slot), with the pool aliased in and out."""
    slots, key_heads, group, value_dim = inputs.v.shape
    key_dim = inputs.k.shape[-1]
    max_heads = max(1, _MAX_BLOCK_BYTES // (4 * group * key_dim * value_dim))
    heads = max(count for count in range(1, max_heads + 1) if key_heads % count == 0)
    blocks = key_heads // heads

    # `key_dim` runs down a memory's rows, so each query and each key is passed as a column.
    columns = jnp.stack([inputs.q, inputs.k], 2).reshape(slots, blocks, 2 * heads, key_dim).mT
    gates = jnp.exp(inputs.log_decay)[..., None], inputs.beta[..., None]
    rows = jnp.stack(jnp.broadcast_arrays(inputs.v, *gates), 3)

    def slot_spec(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, heads, group, *shape), lambda block, slot, *_: (slot, block, 0, 0, 0)
        )

    def pool_spec(table: int) -> pl.BlockSpec:
        """Picks each slot's state from the sources (table 0) or from the targets (table 1)."""
        return pl.BlockSpec(
            (None, heads, group, key_dim, value_dim),
            lambda block, slot, *tables: (jnp.maximum(tables[table][slot], 0), block, 0, 0, 0),
        )

    columns_spec = pl.BlockSpec(
        (None, None, key_dim, 2 * heads), lambda block, slot, *_: (slot, block, 0, 0)
    )
    kernel = pl.pallas_call(
        _delta_step_kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(blocks, slots),
            in_specs=[columns_spec, slot_spec(3, value_dim), pool_spec(0)],
            out_specs=[slot_spec(1, value_dim), pool_spec(1)],
        ),
        out_shape=[
            jax.ShapeDtypeStruct((slots, key_heads, group, 1, value_dim), jnp.float32),
            hbm_output(pool, interpret),
        ],
        input_output_aliases={4: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="delta_step",
        interpret=interpret,
    )
    outputs, pool = kernel(*indices, columns, rows, pinned_to_hbm(pool, interpret))
    return outputs.reshape(inputs.v.shape), pool


def _delta_step_kernel(
    sources: Int[Ref, " slot"],
    _targets: Int[Ref, " slot"],
    columns: Float32[Ref, "key_dim 2*head"],
    rows: Float32[Ref, "head group 3 value_dim"],
    old: Float32[Ref, "head group key_dim value_dim"],
    outputs: Float32[Ref, "head group 1 value_dim"],
    new: Float32[Ref, "head group key_dim value_dim"],
) -> None:
    """Advances one slot's memories for a block of heads by one token.

    `columns` holds each head's q and k. `rows` holds v, the decay and beta.
    """
    heads, group, *_ = old.shape
    starts_at_zero = sources[pl.program_id(1)] == ZERO_STATE
    for head in range(heads):
        q = columns[:, pl.ds(2 * head, 1)]
        k = columns[:, pl.ds(2 * head + 1, 1)]
        for member in range(group):
            v, decay, beta = (rows[head, member, pl.ds(row, 1)] for row in range(3))
            memory = jnp.where(starts_at_zero, 0, old[head, member]) * decay
            memory += k * (beta * (v - (k * memory).sum(0, keepdims=True)))
            new[head, member] = memory
            outputs[head, member] = (q * memory).sum(0, keepdims=True)
