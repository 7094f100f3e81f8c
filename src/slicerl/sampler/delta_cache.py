"""How the sampler's delta-rule layers read and write their pool of recurrent states."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int, PyTree

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.interface import (
    ZERO_STATE,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    Kernels,
    StateIndices,
)
from slicerl.model.spec import DeltaSpec
from slicerl.sampler.chips import CACHE_LAYOUT, TOKEN_LAYOUT, drop_rank_axis, per_chip
from slicerl.sampler.inputs import DecodeState, PrefillBatch
from slicerl.sampler.sizes import SamplerSizes

type _DeltaResult = tuple[DeltaOutputs, DeltaState]
type _ApplyDelta = Callable[[DeltaState, DeltaSpec, DeltaInputs, DeltaFilters], _DeltaResult]


@dataclass(frozen=True)
class CachedDeltaRule:
    """Makes the function by which a delta-rule layer reads, advances and writes its states."""

    sizes: SamplerSizes
    kernels: Kernels

    def empty_cache(self, mixer: DeltaSpec, dtype: np.dtype) -> DeltaState:
        """Returns a layer's pool. Each rank has an extra state 0, to which idle slots write."""
        leading = (self.sizes.dp_ranks * (1 + self.sizes.states), mixer.key_heads)
        return DeltaState(
            recent=jnp.zeros((*leading, mixer.taps - 1, mixer.channels), dtype),
            memory=jnp.zeros((*leading, mixer.group, mixer.key_dim, mixer.value_dim), jnp.float32),
        )

    def for_decode(self, state: DecodeState[Array], step: Int[Array, ""]) -> _ApplyDelta:
        return self._apply(self._decode, (state, jnp.full(self.sizes.dp_ranks, step)))

    def for_prefill(self, batch: PrefillBatch[Array]) -> _ApplyDelta:
        return self._apply(self._prefill, batch)

    def _decode(
        self,
        inputs: DeltaInputs,
        filters: DeltaFilters,
        pool: DeltaState,
        work: tuple[DecodeState[Array], Array],
    ) -> _DeltaResult:
        state, step = work
        assert state.states is not None
        first, own = jnp.unstack(state.states, axis=-1)
        live = state.remaining > 0
        source = jnp.where(
            live & (state.position > 0), jnp.where(step == 0, first, own), ZERO_STATE
        )
        places = StateIndices(source, jnp.where(live, own, 0))
        return self.kernels.decoding_delta(inputs, filters, pool, places)

    def _prefill(
        self,
        inputs: DeltaInputs,
        filters: DeltaFilters,
        pool: DeltaState,
        batch: PrefillBatch[Array],
    ) -> _DeltaResult:
        assert batch.states is not None
        lengths = batch.lengths.reshape(-1, self.sizes.delta_tokens)
        source, target = jnp.unstack(batch.states, axis=-1)
        places = StateIndices(jnp.where(lengths[:, 0] > 1, source, ZERO_STATE), target)
        return self.kernels.prefill_delta(inputs, filters, pool, places, (lengths > 0).sum(1))

    def _apply(self, advance: Callable[..., _DeltaResult], work: PyTree) -> _ApplyDelta:
        def on_chip(
            inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, work: PyTree
        ) -> _DeltaResult:
            outputs, pool = advance(drop_rank_axis(inputs), filters, pool, drop_rank_axis(work))
            return outputs[None], pool

        in_specs = (TOKEN_LAYOUT, P(MODEL), CACHE_LAYOUT, P(ROWS))
        apply = per_chip(on_chip, self.kernels.mesh, in_specs, (TOKEN_LAYOUT, CACHE_LAYOUT))
        return lambda pool, _, inputs, filters: apply(inputs, filters, pool, work)
