"""The delta rule's decode step as one Pallas kernel for Triton.

It reads and writes each live slot's state once, in its pool, and the convolution's inputs too.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from slicerl.kernels.delta_launcher import decoding_cost
from slicerl.kernels.delta_rule import advance_token, convolve, gates, normalise
from slicerl.kernels.gpu.delta_launcher import (
    DeltaProgram,
    MemoryPart,
    masked_part,
    triton_size,
    wait_for_threads,
)
from slicerl.kernels.interface import (
    ZERO_STATE,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    StateIndices,
)

DECODING_PROGRAM = DeltaProgram(columns=64, warps=4)


@functools.partial(jax.jit, static_argnames=("interpret", "program"), inline=True)
def decode_in_place(
    inputs: DeltaInputs,
    filters: DeltaFilters,
    pool: DeltaState,
    indices: StateIndices,
    *,
    interpret: bool,
    program: DeltaProgram = DECODING_PROGRAM,
) -> tuple[DeltaOutputs, DeltaState]:
    """Computes `Kernels.decoding_delta`, with a program for each slot and key head."""
    slots, key_heads, _ = inputs.q.shape
    # The model cut q, k and v from one array each. Joined in that order, XLA need not copy them.
    x = jnp.concatenate([part.reshape(slots, -1) for part in inputs[:3]], 1)
    taps = jnp.concatenate([jax.lax.collapse(part, 0, -1).T for part in filters[:3]], 1).T
    results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), [pool, inputs.v])
    pool, outputs = pl.pallas_call(
        functools.partial(_step_kernel, interpret, program.columns, filters.is_mamba),
        grid=(key_heads, slots),
        out_shape=results,
        input_output_aliases={0: 0, 1: 1},
        compiler_params=triton.CompilerParams(num_warps=program.warps, num_stages=program.stages),
        cost_estimate=decoding_cost(pool, slots),
        name="delta_step",
        interpret=interpret,
    )(pool, indices, x, taps, jnp.stack(gates(inputs, filters)))
    return outputs, pool


def _step_kernel(
    interpret: bool,
    max_columns: int,
    is_mamba: bool,
    _: DeltaState,
    indices: StateIndices,
    x: Float[Ref, "slot all_channels"],
    taps: Float[Ref, "all_channels tap"],
    gates: Float[Ref, "gate slot key_head group"],
    pool: DeltaState,
    outputs: Float[Ref, "slot key_head group value_dim"],
) -> None:
    head, slot = pl.program_id(0), pl.program_id(1)
    source, target = (ref[slot] for ref in indices)
    has_state = source != ZERO_STATE
    source = jnp.maximum(source, 0)
    key_heads, group, key_dim, value_dim = pool.memory.shape[1:]
    reach = pool.recent.shape[2]
    columns = min(max_columns, triton_size(value_dim))
    blocks = [(member, start) for member in range(group) for start in range(0, value_dim, columns)]

    def store_output(member: int, start: int, output: Array) -> None:
        part = masked_part(outputs, slot, head, member, (start, columns))
        triton.store(part, output.astype(part.dtype), mask=jnp.arange(columns) < value_dim - start)

    def convolved(in_x: Array, in_head: int, count: int, size: int) -> Array:
        """Convolves `count` channels, padded to `size`, and moves their recent inputs along."""
        inside = jnp.arange(size) < count
        load = functools.partial(triton.load, mask=inside, other=0)
        recent = in_head, size
        history = [
            load(masked_part(pool.recent, source, head, tap, recent), mask=inside & has_state)
            for tap in range(reach)
        ]
        history.append(load(masked_part(x, slot, (in_x, size))))
        weights = [load(masked_part(taps, (in_x, size), tap)) for tap in range(taps.shape[1])]
        wait_for_threads(interpret)
        for tap, newer in enumerate(history[1:]):
            triton.store(masked_part(pool.recent, target, head, tap, recent), newer, mask=inside)
        history, weights = jax.tree.map(lambda x: x.astype(jnp.float32), (history, weights))
        return convolve(history, weights)

    @pl.when(target == 0)
    def idle() -> None:
        for member, start in blocks:
            store_output(member, start, jnp.zeros(columns))

    @pl.when(target != 0)
    def advance() -> None:
        def load_memory(member: int, start: int) -> Array:
            return MemoryPart(start, columns).load(pool.memory, (source, head, member), has_state)

        # Each block of the memory is asked for early, so that it arrives during the work before it.
        memory = load_memory(*blocks[0])
        size = triton_size(key_dim)
        q = convolved(head * key_dim, 0, key_dim, size)
        k = convolved((key_heads + head) * key_dim, key_dim, key_dim, size)
        q, k = (vector[:, None] for vector in ((q, k) if is_mamba else normalise(q, k, key_dim)))
        for number, (member, start) in enumerate(blocks, 1):
            upcoming = load_memory(*blocks[number]) if number < len(blocks) else memory
            in_head = 2 * key_dim + member * value_dim + start
            in_x = in_head + 2 * key_dim * (key_heads - 1) + head * group * value_dim
            v = convolved(in_x, in_head, value_dim - start, columns)[None]
            own = (gates[gate, slot, head, member] for gate in range(gates.shape[0]))
            output, memory = advance_token(memory, q, k, v, *own)
            MemoryPart(start, columns).store(pool.memory, (target, head, member), memory)
            store_output(member, start, output.reshape(columns))
            memory = upcoming
