"""The sampler's compiled programs, and how their layers read and write the cache.

All shapes are fixed, so nothing compiles once the sampler is warm. Each chip holds the cache of
one data-parallel rank and of its own heads. Page numbers are therefore local to a chip, and no part
of the cache ever moves between chips.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int, Integer, PyTree, Shaped

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh, by_rows, everywhere
from slicerl.kernels.interface import (
    ZERO_STATE,
    AttentionMetadata,
    Contexts,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    Kernels,
    Keys,
    KVCache,
    NewTokens,
    Queries,
    Sinks,
    StateIndices,
)
from slicerl.model.architecture import Architecture
from slicerl.model.decoder import Decoder, PolicyLogits
from slicerl.model.skeleton import Skeleton, Weights
from slicerl.model.spec import AttentionSpec, DeltaSpec
from slicerl.sampler.inputs import NO_TOKEN, CopyBatch, DecodeState, PrefillBatch
from slicerl.sampler.sampling import Sampled, apply_top_k_top_p, sample
from slicerl.sampler.sizes import SamplerSizes
from slicerl.types import Lora
from slicerl.weights import shards
from slicerl.worker.job import Job, Trainable

type LayerCache = KVCache | DeltaState
"""One layer's cache. Each array begins with [page or state, head]."""

_CACHE_LAYOUT = P(ROWS, MODEL)
_TOKEN_LAYOUT = P(ROWS, None, MODEL)
"""The sharding of a layer's inputs and outputs, which begin with [dp_rank, token, head]."""


@dataclass(frozen=True, kw_only=True)
class SamplerSpec:
    """All of a job that the programs depend on. Equal specs give the same programs."""

    architecture: Architecture
    lora: Lora | None
    trainable: Trainable
    dtype: str
    real_tokens: int
    stop_ids: tuple[int, ...]
    sizes: SamplerSizes

    @staticmethod
    def of(job: Job, sizes: SamplerSizes) -> "SamplerSpec":
        return SamplerSpec(
            architecture=job.architecture.with_kv_heads(sizes.kv_heads),
            lora=job.lora,
            trainable=job.trainable,
            dtype=job.config.model.dtype,
            real_tokens=job.real_tokens,
            stop_ids=() if job.config.sampling.ignore_eos else job.stop_ids,
            sizes=sizes,
        )


class DecodeOutput(NamedTuple):
    """What one call of the decode program sampled, in the `steps` steps that it took."""

    steps: Int[Array, ""]
    tokens: Int[Array, "step dp_rank slot"]
    """NO_TOKEN where a slot was idle."""
    logprobs: Float32[Array, "step dp_rank slot"]
    routing: Integer[Array, "step dp_rank slot layer*choice"] | None
    """The experts that computed each step's input token."""


class _DecodeCarry(NamedTuple):
    caches: list[LayerCache]
    state: DecodeState[Array]
    output: DecodeOutput


class _MixerFunctions(NamedTuple):
    """The model's `CachedMixers`: what its layers call to mix tokens, each with its own cache."""

    attend: Callable[..., tuple[Array, LayerCache]]
    delta: Callable[..., tuple[Array, LayerCache]]


class ModelRunner:
    """Builds the jitted programs `new_caches`, `copy_pages`, `prefill` and `decode`.

    It holds no arrays. The engine passes the weights and the caches in, and the programs update
    the caches in place.
    """

    def __init__(self, spec: SamplerSpec, kernels: Kernels) -> None:
        self._spec = spec
        self._kernels = kernels
        self._attention = _PagedAttention(spec.sizes, kernels)
        self._delta = _CachedDeltaRule(spec.sizes, kernels)
        self._mixers = [layer.mixer for layer in spec.architecture.layers]
        self._dtype = kernels.compute_dtype(spec.dtype)
        self._skeleton = Skeleton(spec.architecture, stacked=False, lora=spec.lora)
        self.leaves = self._skeleton.leaves

        self.published: shards.Abstract = {}
        """The shapes of the trained weights, which arrive from the learner with each version."""
        self.base: shards.Abstract = {}
        """The shapes of the other weights, which are read once from the model's files."""
        for leaf in self.leaves.values():
            is_trained = leaf.name in spec.trainable
            if is_trained or not leaf.is_adapter:
                part = self.published if is_trained else self.base
                part.update(shards.abstract([leaf], kernels.mesh, self._dtype, fsdp=False))

        self.cache_sharding = NamedSharding(kernels.mesh, _CACHE_LAYOUT)
        self.new_caches = jax.jit(self._new_caches, out_shardings=self.cache_sharding)
        jit = functools.partial(jax.jit, compiler_options=kernels.sampling_options)
        self.copy_pages = jit(self._copy_pages, donate_argnums=0, out_shardings=self.cache_sharding)
        results = self.cache_sharding, everywhere(kernels.mesh)
        prefill = kernels.in_precision(self._dtype, self._prefill)
        decode = kernels.in_precision(self._dtype, self._decode)
        self.prefill = jit(prefill, donate_argnums=1, out_shardings=results)
        self.decode = jit(decode, donate_argnums=1, out_shardings=results)

    def model_of(self, weights: Weights) -> Decoder:
        """Returns the model that has these arrays as its weights. Nothing is copied.

        The programs take a flat dict and build the model as they are traced, since JAX would walk
        a tree of modules in Python at every call.
        """
        return self._skeleton.fill(weights)

    def _new_caches(self) -> list[LayerCache]:
        return [_empty_cache(mixer, self._spec.sizes, self._dtype) for mixer in self._mixers]

    def _copy_pages(self, caches: list[LayerCache], copies: CopyBatch[Array]) -> list[LayerCache]:
        """Copies one page after another, since a copy's target can be an earlier one's source."""

        def on_chip(caches: list[LayerCache], copies: CopyBatch[Array]) -> list[LayerCache]:
            copies = _drop_rank_axis(copies)

            def in_layer(
                mixer: AttentionSpec | DeltaSpec, cache: LayerCache, n: Array
            ) -> LayerCache:
                if isinstance(cache, DeltaState):
                    return cache
                pairs = copies.window_pairs if self._spec.sizes.slides(mixer) else copies.pairs
                assert pairs is not None
                source, target = pairs[n]
                return jax.lax.dynamic_update_index_in_dim(cache, cache[source], target, 0)

            def copy_nth(n: Array, caches: list[LayerCache]) -> list[LayerCache]:
                return [in_layer(*layer, n) for layer in zip(self._mixers, caches, strict=True)]

            return jax.lax.fori_loop(0, copies.live, copy_nth, caches)

        mesh = self._kernels.mesh
        return _per_chip(on_chip, mesh, (_CACHE_LAYOUT, P(ROWS)), _CACHE_LAYOUT)(caches, copies)

    def _prefill(
        self, weights: Weights, caches: list[LayerCache], batch: PrefillBatch[Array]
    ) -> tuple[list[LayerCache], Integer[Array, "dp_rank token layer*choice"] | None]:
        """Computes a batch's tokens into the caches. Returns those, and the tokens' routing."""
        model = self.model_of(weights)
        positions = batch.lengths - 1
        mixers = _MixerFunctions(self._attention.for_prefill(batch), self._delta.for_prefill(batch))
        forward, caches = model.forward_cached(
            batch.tokens, positions, mixers, self._kernels, caches, real=positions >= 0
        )
        return caches, None if forward.choices is None else self._flat_routing(forward.choices)

    def _decode(
        self, weights: Weights, caches: list[LayerCache], state: DecodeState[Array]
    ) -> tuple[list[LayerCache], DecodeOutput]:
        """Decodes for `decode_steps` steps, or until every slot is done."""
        model = self.model_of(weights)
        most_steps = self._spec.sizes.decode_steps

        def is_unfinished(carry: _DecodeCarry) -> Array:
            return (carry.output.steps < most_steps) & (carry.state.remaining > 0).any()

        shape = (most_steps, *state.token.shape)
        routing = None
        architecture = self._spec.architecture
        if experts := architecture.experts:
            choices = jnp.zeros((*shape, architecture.routed_layers, experts.chosen))
            routing = self._flat_routing(choices)
        no_tokens = jnp.full(shape, NO_TOKEN, jnp.int32)
        no_output = DecodeOutput(jnp.int32(0), no_tokens, jnp.zeros(shape), routing)
        step = functools.partial(self._decode_step, model)
        carry = jax.lax.while_loop(is_unfinished, step, _DecodeCarry(caches, state, no_output))
        return carry.caches, carry.output

    def _decode_step(self, model: Decoder, carry: _DecodeCarry) -> _DecodeCarry:
        caches, state, output = carry
        step = output.steps
        positions = self._shard_by_rank(state.position)
        live = state.remaining > 0
        mixers = _MixerFunctions(
            self._attention.for_decode(state), self._delta.for_decode(state, step)
        )
        forward, caches = model.forward_cached(
            state.token, positions, mixers, self._kernels, caches, real=live
        )
        sampled = self._sample(forward.hidden, model.head_weight, state, positions)

        known = state.known[..., step]
        tokens = jnp.where(known == NO_TOKEN, sampled.tokens, known)
        stopped = jnp.isin(tokens, jnp.array(self._spec.stop_ids, jnp.int32))
        state = state._replace(
            token=tokens,
            remaining=jnp.where(live & ~stopped, state.remaining - 1, 0),
            position=state.position + live,
        )
        routing = output.routing
        if routing is not None and forward.choices is not None:
            routing = routing.at[step].set(self._flat_routing(forward.choices))
        output = DecodeOutput(
            steps=step + 1,
            tokens=output.tokens.at[step].set(jnp.where(live, tokens, NO_TOKEN)),
            logprobs=output.logprobs.at[step].set(sampled.logprobs),
            routing=routing,
        )
        return _DecodeCarry(caches, state, output)

    def _sample(
        self,
        hidden: Float[Array, "dp_rank slot embed"],
        head_weight: Float[Array, "vocab embed"],
        state: DecodeState[Array],
        positions: Int[Array, "dp_rank slot"],
    ) -> Sampled:
        """Computes each slot's logits, and samples a token with its request's own parameters."""

        def merge_ranks(array: Array) -> Array:
            return array.reshape(-1, *array.shape[2:])

        def split_ranks(array: Array) -> Array:
            return self._shard_by_rank(array.reshape(positions.shape))

        slots: DecodeState[Array] = jax.tree.map(merge_ranks, state)
        greedy = slots.temperature == 0
        temperature = jnp.where(greedy, 1, slots.temperature)[:, None]
        to_logits = PolicyLogits(temperature, self._spec.real_tokens, len(head_weight))
        logits = self._kernels.decoding_logits(merge_ranks(hidden), head_weight, to_logits)
        live = slots.remaining > 0
        logits = apply_top_k_top_p(logits, live * slots.top_k, jnp.where(live, slots.top_p, 1))
        return jax.tree.map(split_ranks, sample(logits, slots.seed, merge_ranks(positions), greedy))

    def _flat_routing(
        self, choices: Shaped[Array, "*batch layer choice"]
    ) -> Integer[Array, "*batch layer*choice"]:
        """Merges the last two axes, since a TPU would pad each layer's few choices to a row."""
        dtype = routing_dtype(self._spec.architecture)
        return jax.lax.collapse(choices, choices.ndim - 2).astype(dtype)

    def _shard_by_rank(self, array: Array) -> Array:
        return jax.lax.with_sharding_constraint(array, by_rows(self._kernels.mesh))


def routing_dtype(architecture: Architecture) -> np.dtype:
    """Returns the smallest integer type that can hold the number of any expert."""
    return np.min_scalar_type(architecture.experts.count - 1 if architecture.experts else 0)


class _QKV(NamedTuple):
    q: Float[Array, "token kv_head group size"]
    k: Float[Array, "token kv_head size"]
    v: Float[Array, "token kv_head size"]


class _CacheAccess(NamedTuple):
    """Where each token's key and value are stored, and which pages the token attends to."""

    pages: Int[Array, " token"]
    offsets: Int[Array, " token"]
    reads: AttentionMetadata


type _Attend = Callable[
    [KVCache, AttentionSpec, Queries, Keys, Keys, Sinks | None], tuple[Queries, KVCache]
]


@dataclass(frozen=True)
class _PagedAttention:
    """Makes the function by which a layer stores new tokens in its cache and attends to that.

    The attention metadata is computed once for a step, and all layers of a kind share it.
    """

    sizes: SamplerSizes
    kernels: Kernels

    def for_decode(self, state: DecodeState[Array]) -> _Attend:
        return self._attend(self.kernels.append, self._accesses(self._decode_access, state))

    def for_prefill(self, batch: PrefillBatch[Array]) -> _Attend:
        return self._attend(self.kernels.write, self._accesses(self._prefill_access, batch))

    def _decode_access(self, state: DecodeState[Array], window: int | None) -> _CacheAccess:
        size = self.sizes.page_tokens
        lengths = jnp.where(state.remaining > 0, state.position + 1, 0)
        contexts = Contexts(state.pages, jnp.arange(len(lengths)), lengths)
        most_shared = self.sizes.prompt_tokens // size
        reads = self.kernels.decode_metadata(
            contexts, size, state.shared_pages, most_shared, window
        )
        return self._access(contexts, reads)

    def _prefill_access(self, batch: PrefillBatch[Array], window: int | None) -> _CacheAccess:
        contexts = Contexts(batch.pages, batch.sequence, batch.lengths)
        reads = self.kernels.prefill_metadata(contexts, self.sizes.page_tokens, window)
        return self._access(contexts, reads)

    def _access(self, contexts: Contexts, reads: AttentionMetadata) -> _CacheAccess:
        number, offsets = jnp.divmod(jnp.maximum(contexts.lengths - 1, 0), self.sizes.page_tokens)
        pages = jnp.where(contexts.lengths > 0, contexts.pages[contexts.sequence, number], 0)
        return _CacheAccess(pages, offsets, reads)

    def _accesses(
        self, access_of: Callable[..., _CacheAccess], inputs: PyTree
    ) -> dict[bool, _CacheAccess]:
        """Returns the access of the sliding-window layers (True) and of the others (False)."""

        def on_chip(inputs: PyTree) -> dict[bool, _CacheAccess]:
            inputs = _drop_rank_axis(inputs)
            accesses = {False: access_of(inputs, None)}
            if window := self.sizes.window:
                accesses[True] = access_of(inputs._replace(pages=inputs.window_pages), window)
            return jax.tree.map(lambda array: array[None], accesses)

        return _per_chip(on_chip, self.kernels.mesh, P(ROWS), P(ROWS))(inputs)

    def _attend(
        self, store: Callable[[KVCache, NewTokens], KVCache], accesses: dict[bool, _CacheAccess]
    ) -> _Attend:
        def pad_heads(array: Array) -> Array:
            padding = (0, self.sizes.head_size - array.shape[-1])
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])

        def on_chip(
            cache: KVCache, new: _QKV, sinks: Sinks | None, access: _CacheAccess
        ) -> tuple[Array, KVCache]:
            access = _drop_rank_axis(access)
            q, k, v = map(pad_heads, _drop_rank_axis(new))
            cache = store(cache, NewTokens(jnp.stack([k, v], 2), access.pages, access.offsets))
            attended = self.kernels.paged_attention(q, cache, access.reads, sinks)
            return attended[None, ..., : new.q.shape[-1]], cache

        in_specs = (_CACHE_LAYOUT, _TOKEN_LAYOUT, P(MODEL), P(ROWS))
        attend = _per_chip(on_chip, self.kernels.mesh, in_specs, (_TOKEN_LAYOUT, _CACHE_LAYOUT))
        return lambda cache, spec, q, k, v, sinks: attend(
            cache, _QKV(q, k, v), sinks, accesses[self.sizes.slides(spec)]
        )


type _DeltaResult = tuple[DeltaOutputs, DeltaState]
type _ApplyDelta = Callable[[DeltaState, DeltaSpec, DeltaInputs, DeltaFilters], _DeltaResult]


@dataclass(frozen=True)
class _CachedDeltaRule:
    """Makes the function by which a delta-rule layer reads, advances and writes its states."""

    sizes: SamplerSizes
    kernels: Kernels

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
        """Computes chunk after chunk, since one may fork the state that an earlier one leaves."""

        def by_chunk(array: Array) -> Array:
            return array.reshape(-1, self.sizes.delta_tokens, *array.shape[1:])

        def advance(
            pool: DeltaState, chunk: tuple[DeltaInputs, Array, Array]
        ) -> tuple[DeltaState, DeltaOutputs]:
            inputs, lengths, (source, target) = chunk
            places = StateIndices(jnp.where(lengths[0] > 1, source, ZERO_STATE), target)
            count = (lengths > 0).sum()
            outputs, state = self.kernels.delta_chunk(inputs, filters, places.read(pool), count)
            return places.write(pool, state), outputs

        assert batch.states is not None
        chunks = jax.tree.map(by_chunk, inputs), by_chunk(batch.lengths), batch.states
        pool, outputs = jax.lax.scan(advance, pool, chunks)
        return jax.lax.collapse(outputs, 0, 2), pool

    def _apply(self, advance: Callable[..., _DeltaResult], work: PyTree) -> _ApplyDelta:
        def on_chip(
            inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, work: PyTree
        ) -> _DeltaResult:
            outputs, pool = advance(_drop_rank_axis(inputs), filters, pool, _drop_rank_axis(work))
            return outputs[None], pool

        in_specs = (_TOKEN_LAYOUT, P(MODEL), _CACHE_LAYOUT, P(ROWS))
        apply = _per_chip(on_chip, self.kernels.mesh, in_specs, (_TOKEN_LAYOUT, _CACHE_LAYOUT))
        return lambda pool, _, inputs, filters: apply(inputs, filters, pool, work)


def _empty_cache(
    mixer: AttentionSpec | DeltaSpec, sizes: SamplerSizes, dtype: np.dtype
) -> LayerCache:
    """Returns a layer's cache. Each rank has an extra entry 0, to which idle slots write."""
    if isinstance(mixer, DeltaSpec):
        leading = (sizes.dp_ranks * (1 + sizes.states), mixer.key_heads)
        return DeltaState(
            recent=jnp.zeros((*leading, mixer.taps - 1, mixer.channels), dtype),
            memory=jnp.zeros((*leading, mixer.group, mixer.key_dim, mixer.value_dim), jnp.float32),
        )
    pages = sizes.window_pages if sizes.slides(mixer) else sizes.pages
    leading = (sizes.dp_ranks * (1 + pages), sizes.kv_heads)
    return jnp.zeros((*leading, 2, sizes.page_tokens, sizes.head_size), dtype)


def _per_chip(function: Callable, mesh: AnyMesh, in_specs: PyTree, out_specs: PyTree) -> Callable:
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def _drop_rank_axis(tree: PyTree) -> PyTree:
    """Removes the leading axis, which has length 1 on a chip, since a chip is in one rank."""
    return jax.tree.map(lambda array: array[0], tree)
