"""The sampler's compiled programs. Their shapes are fixed, so none compiles once warm."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int, Integer, PyTree

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh, by_rows, everywhere
from slicerl.kernels.interface import (
    BLANK,
    Contexts,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    Kernels,
    Keys,
    KVCache,
    NewTokens,
    Places,
    Queries,
    Reads,
    Sinks,
)
from slicerl.model import forward
from slicerl.model.architecture import Architecture
from slicerl.model.forward import PolicyLogits
from slicerl.model.modules import Decoder
from slicerl.model.skeleton import Skeleton, Weights
from slicerl.model.spec import AttentionSpec, DeltaSpec
from slicerl.sampler.inputs import NO_TOKEN, Copies, DecodeState, PrefillBatch
from slicerl.sampler.routing_log import entry_type
from slicerl.sampler.sampling import Sampled, keep_likeliest, sample
from slicerl.sampler.sizes import SamplerSizes
from slicerl.types import Lora
from slicerl.weights import shards
from slicerl.worker.job import Job, Trainable

# Part: What each layer keeps of a sequence, as arrays. Each chip has its own rank and heads.

type Mixer = AttentionSpec | DeltaSpec
type LayerCache = KVCache | DeltaState
"""Each array begins with [place, head]. A rank's place 0 is nobody's: idle slots write there."""

CACHE_LAYOUT = P(ROWS, MODEL)
TOKEN_LAYOUT = P(ROWS, None, MODEL)
"""Of a layer's inputs and outputs: [dp_rank, token, head, ...]."""


def empty(mixer: Mixer, sizes: SamplerSizes, dtype: np.dtype) -> LayerCache:
    if isinstance(mixer, DeltaSpec):
        leading = (sizes.dp_ranks * (1 + sizes.states), mixer.key_heads)
        return DeltaState(
            recent=jnp.zeros((*leading, mixer.taps - 1, mixer.channels), dtype),
            memory=jnp.zeros((*leading, mixer.group, mixer.key_dim, mixer.value_dim), jnp.float32),
        )
    pages = sizes.window_pages if sizes.slides(mixer) else sizes.pages
    leading = (sizes.dp_ranks * (1 + pages), sizes.kv_heads)
    return jnp.zeros((*leading, 2, sizes.page_tokens, sizes.head_size), dtype)


def page_copier(
    mixers: list[Mixer], sizes: SamplerSizes, mesh: AnyMesh
) -> Callable[[list[LayerCache], Copies[Array]], list[LayerCache]]:
    def copy_pages(caches: list[LayerCache], copies: Copies[Array]) -> list[LayerCache]:
        """One after another, since a copy's target can be an earlier one's source."""
        copies = of_this_rank(copies)

        def in_layer(mixer: Mixer, cache: LayerCache, number: Array) -> LayerCache:
            if isinstance(cache, DeltaState):
                return cache
            pairs = copies.window_pairs if sizes.slides(mixer) else copies.pairs
            assert pairs is not None
            source, target = pairs[number]
            return jax.lax.dynamic_update_index_in_dim(cache, cache[source], target, 0)

        def copy(number: Array, caches: list[LayerCache]) -> list[LayerCache]:
            return [in_layer(*layer, number) for layer in zip(mixers, caches, strict=True)]

        return jax.lax.fori_loop(0, copies.live, copy, caches)

    return jax.shard_map(
        copy_pages,
        mesh=mesh,
        in_specs=(CACHE_LAYOUT, P(ROWS)),
        out_specs=CACHE_LAYOUT,
        check_vma=False,
    )


def of_this_rank(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array[0], tree)


# Part: Storing tokens in the paged cache and attending to it, on each chip by itself.


class _Projected(NamedTuple):
    """One chip's tokens."""

    q: Float[Array, "token kv_head group size"]
    k: Float[Array, "token kv_head size"]
    v: Float[Array, "token kv_head size"]


class _Access(NamedTuple):
    """Where each token is stored, and what it attends to. Layers of one window have the same."""

    pages: Int[Array, " token"]
    offsets: Int[Array, " token"]
    reads: Reads


type AttendAndStore = Callable[
    [KVCache, AttentionSpec, Queries, Keys, Keys, Sinks | None], tuple[Queries, KVCache]
]


@dataclass(frozen=True)
class CacheAttention:
    """Each chip has its own rank and heads: page numbers are local, and no cache moves."""

    sizes: SamplerSizes
    kernels: Kernels

    def decoding(self, state: DecodeState[Array]) -> AttendAndStore:
        return self._attending(self.kernels.append, self._by_window(self._of_decoding, state))

    def prefilling(self, batch: PrefillBatch[Array]) -> AttendAndStore:
        return self._attending(self.kernels.write, self._by_window(self._of_prefill, batch))

    def _of_decoding(self, state: DecodeState[Array], window: int | None) -> _Access:
        size = self.sizes.page_tokens
        lengths = jnp.where(state.remaining > 0, state.position + 1, 0)
        contexts = Contexts(state.pages, jnp.arange(len(lengths)), lengths)
        most_shared = self.sizes.prompt_tokens // size
        reads = self.kernels.decode_reads(contexts, size, state.shared_pages, most_shared, window)
        return self._access(contexts, reads)

    def _of_prefill(self, batch: PrefillBatch[Array], window: int | None) -> _Access:
        contexts = Contexts(batch.pages, batch.sequence, batch.lengths)
        reads = self.kernels.prefill_reads(contexts, self.sizes.page_tokens, window)
        return self._access(contexts, reads)

    def _access(self, contexts: Contexts, reads: Reads) -> _Access:
        number, offsets = jnp.divmod(jnp.maximum(contexts.lengths - 1, 0), self.sizes.page_tokens)
        pages = jnp.where(contexts.lengths > 0, contexts.pages[contexts.sequence, number], 0)
        return _Access(pages, offsets, reads)

    def _by_window(self, find: Callable[..., _Access], inputs: PyTree) -> dict[bool, _Access]:
        """For the layers whose window slides, and for the others."""

        def local(inputs: PyTree) -> dict[bool, _Access]:
            inputs = of_this_rank(inputs)
            found = {False: find(inputs, None)}
            if self.sizes.window:
                found[True] = find(inputs._replace(pages=inputs.window_pages), self.sizes.window)
            return jax.tree.map(lambda array: array[None], found)

        return jax.shard_map(
            local, mesh=self.kernels.mesh, in_specs=P(ROWS), out_specs=P(ROWS), check_vma=False
        )(inputs)

    def _attending(
        self, store: Callable[[KVCache, NewTokens], KVCache], accesses: dict[bool, _Access]
    ) -> AttendAndStore:
        def widened(array: Array) -> Array:
            padding = (0, self.sizes.head_size - array.shape[-1])
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])

        def local(
            cache: KVCache, new: _Projected, sinks: Sinks | None, access: _Access
        ) -> tuple[Array, KVCache]:
            access = of_this_rank(access)
            q, k, v = map(widened, of_this_rank(new))
            cache = store(cache, NewTokens(jnp.stack([k, v], 2), access.pages, access.offsets))
            mixed = self.kernels.cached_attention(q, cache, access.reads, sinks)
            return mixed[None, ..., : new.q.shape[-1]], cache

        mapped = jax.shard_map(
            local,
            mesh=self.kernels.mesh,
            in_specs=(CACHE_LAYOUT, TOKEN_LAYOUT, P(MODEL), P(ROWS)),
            out_specs=(TOKEN_LAYOUT, CACHE_LAYOUT),
            check_vma=False,
        )
        return lambda cache, spec, q, k, v, sinks: mapped(
            cache, _Projected(q, k, v), sinks, accesses[self.sizes.slides(spec)]
        )


# Part: The delta-rule layers' way from one stored state to the next, on each chip by itself.

type _Result = tuple[DeltaOutputs, DeltaState]
type _OnOneChip = Callable[[DeltaInputs, DeltaFilters, DeltaState, PyTree], _Result]
type ReadAndWrite = Callable[[DeltaState, DeltaSpec, DeltaInputs, DeltaFilters], _Result]


@dataclass(frozen=True)
class CacheDelta:
    sizes: SamplerSizes
    kernels: Kernels

    def decoding(self, state: DecodeState[Array], step: Int[Array, ""]) -> ReadAndWrite:
        return self._on_each_chip(self._step, (state, jnp.full(self.sizes.dp_ranks, step)))

    def prefilling(self, batch: PrefillBatch[Array]) -> ReadAndWrite:
        return self._on_each_chip(self._runs, batch)

    def _step(
        self,
        inputs: DeltaInputs,
        filters: DeltaFilters,
        pool: DeltaState,
        work: tuple[DecodeState[Array], Array],
    ) -> _Result:
        state, step = work
        assert state.states is not None
        first, own = jnp.unstack(state.states, axis=-1)
        live = state.remaining > 0
        source = jnp.where(live & (state.position > 0), jnp.where(step == 0, first, own), BLANK)
        places = Places(source, jnp.where(live, own, 0))
        return self.kernels.decoding_delta(inputs, filters, pool, places)

    def _runs(
        self,
        inputs: DeltaInputs,
        filters: DeltaFilters,
        pool: DeltaState,
        batch: PrefillBatch[Array],
    ) -> _Result:
        """One after another, since a run may fork the state that an earlier one leaves."""

        def by_run(array: Array) -> Array:
            return array.reshape(-1, self.sizes.delta_tokens, *array.shape[1:])

        def advance(
            pool: DeltaState, run: tuple[DeltaInputs, Array, Array]
        ) -> tuple[DeltaState, DeltaOutputs]:
            inputs, lengths, (source, target) = run
            places = Places(jnp.where(lengths[0] > 1, source, BLANK), target)
            count = (lengths > 0).sum()
            outputs, state = self.kernels.delta_chunk(inputs, filters, places.read(pool), count)
            return places.write(pool, state), outputs

        assert batch.states is not None
        runs = jax.tree.map(by_run, inputs), by_run(batch.lengths), batch.states
        pool, outputs = jax.lax.scan(advance, pool, runs)
        return jax.lax.collapse(outputs, 0, 2), pool

    def _on_each_chip(self, advance: _OnOneChip, work: PyTree) -> ReadAndWrite:
        def local(
            inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, work: PyTree
        ) -> _Result:
            outputs, pool = advance(of_this_rank(inputs), filters, pool, of_this_rank(work))
            return outputs[None], pool

        mapped = jax.shard_map(
            local,
            mesh=self.kernels.mesh,
            in_specs=(TOKEN_LAYOUT, P(MODEL), CACHE_LAYOUT, P(ROWS)),
            out_specs=(TOKEN_LAYOUT, CACHE_LAYOUT),
            check_vma=False,
        )
        return lambda pool, _, inputs, filters: mapped(inputs, filters, pool, work)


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


class Decoded(NamedTuple):
    steps: Int[Array, ""]
    tokens: Int[Array, "step dp_rank slot"]
    """NO_TOKEN where a slot was idle."""
    logprobs: Float32[Array, "step dp_rank slot"]
    routing: Integer[Array, "step dp_rank slot layer*choice"] | None
    """Of the token that each step began with."""


class _Mixers(NamedTuple):
    """Each is called only with its own kind of cache."""

    attend: Callable[..., tuple[Array, LayerCache]]
    delta: Callable[..., tuple[Array, LayerCache]]


class _Loop(NamedTuple):
    caches: list[LayerCache]
    state: DecodeState[Array]
    decoded: Decoded


class ModelRunner:
    def __init__(self, spec: SamplerSpec, kernels: Kernels) -> None:
        self._spec = spec
        self._kernels = kernels
        self._attention = CacheAttention(spec.sizes, kernels)
        self._delta = CacheDelta(spec.sizes, kernels)
        self._mixers = [layer.mixer for layer in spec.architecture.layers]
        self._dtype = kernels.compute_dtype(spec.dtype)
        self._skeleton = Skeleton(spec.architecture, stacked=False, lora=spec.lora)
        self.leaves = self._skeleton.leaves

        # Only what is trained is published. The rest comes from the model's own files.
        self.base: shards.Abstract = {}
        self.published: shards.Abstract = {}
        for leaf in self.leaves.values():
            is_trained = leaf.name in spec.trainable
            if is_trained or not leaf.is_adapter:
                part = self.published if is_trained else self.base
                part.update(shards.abstract([leaf], kernels.mesh, self._dtype, fsdp=False))

        self.cache_sharding = NamedSharding(kernels.mesh, CACHE_LAYOUT)
        self.new_caches = jax.jit(self._new_caches, out_shardings=self.cache_sharding)
        jit = functools.partial(jax.jit, compiler_options=kernels.sampling_options)
        copy_pages = page_copier(self._mixers, spec.sizes, kernels.mesh)
        self.copy_pages = jit(copy_pages, donate_argnums=0, out_shardings=self.cache_sharding)
        results = self.cache_sharding, everywhere(kernels.mesh)
        self.prefill = jit(self._prefill, donate_argnums=1, out_shardings=results)
        self.decode = jit(self._decode, donate_argnums=1, out_shardings=results)

    def _new_caches(self) -> list[LayerCache]:
        return [empty(mixer, self._spec.sizes, self._dtype) for mixer in self._mixers]

    def _prefill(
        self, weights: Weights, caches: list[LayerCache], batch: PrefillBatch[Array]
    ) -> tuple[list[LayerCache], Integer[Array, "dp_rank token layer*choice"] | None]:
        model = self._skeleton.fill(weights)
        positions = batch.lengths - 1
        mixers = _Mixers(self._attention.prefilling(batch), self._delta.prefilling(batch))
        walked, caches = forward.unrolled(
            model, batch.tokens, positions, mixers, self._kernels, caches, real=positions >= 0
        )
        return caches, None if walked.choices is None else self._entries(walked.choices)

    def _decode(
        self, weights: Weights, caches: list[LayerCache], state: DecodeState[Array]
    ) -> tuple[list[LayerCache], Decoded]:
        """Decodes until every slot is done or the steps are used up."""
        model = self._skeleton.fill(weights)
        most_steps = self._spec.sizes.decode_steps

        def unfinished(loop: _Loop) -> Array:
            return (loop.decoded.steps < most_steps) & (loop.state.remaining > 0).any()

        shape = (most_steps, *state.token.shape)
        routing = None
        if experts := model.architecture.experts:
            choices = jnp.zeros((*shape, model.architecture.routed_layers, experts.chosen))
            routing = self._entries(choices)
        no_tokens = jnp.full(shape, NO_TOKEN, jnp.int32)
        nothing = Decoded(jnp.int32(0), no_tokens, jnp.zeros(shape), routing)
        loop = jax.lax.while_loop(
            unfinished, lambda loop: self._advance(model, loop), _Loop(caches, state, nothing)
        )
        return loop.caches, loop.decoded

    def _advance(self, model: Decoder, loop: _Loop) -> _Loop:
        caches, state, decoded = loop
        positions = self._by_rank(state.position)
        live = state.remaining > 0
        mixers = _Mixers(
            self._attention.decoding(state), self._delta.decoding(state, decoded.steps)
        )
        walked, caches = forward.unrolled(
            model, state.token, positions, mixers, self._kernels, caches, real=live
        )
        sampled = self._sample(walked.hidden, model.head_weight, state, positions)

        known = state.known[..., decoded.steps]
        tokens = jnp.where(known == NO_TOKEN, sampled.tokens, known)
        stopped = jnp.isin(tokens, jnp.array(self._spec.stop_ids, jnp.int32))
        state = state._replace(
            token=tokens,
            remaining=jnp.where(live & ~stopped, state.remaining - 1, 0),
            position=state.position + live,
        )
        routing = decoded.routing
        if routing is not None and walked.choices is not None:
            routing = routing.at[decoded.steps].set(self._entries(walked.choices))
        decoded = Decoded(
            steps=decoded.steps + 1,
            tokens=decoded.tokens.at[decoded.steps].set(jnp.where(live, tokens, NO_TOKEN)),
            logprobs=decoded.logprobs.at[decoded.steps].set(sampled.logprobs),
            routing=routing,
        )
        return _Loop(caches, state, decoded)

    def _sample(
        self, hidden: Array, head_weight: Array, state: DecodeState[Array], positions: Array
    ) -> Sampled:
        def flat(array: Array) -> Array:
            return array.reshape(-1, *array.shape[2:])

        slots: DecodeState[Array] = jax.tree.map(flat, state)
        greedy = slots.temperature == 0
        temperature = jnp.where(greedy, 1, slots.temperature)[:, None]
        to_logits = PolicyLogits(temperature, self._spec.real_tokens, len(head_weight))
        logits = self._kernels.decoding_logits(flat(hidden), head_weight, to_logits)
        live = slots.remaining > 0
        logits = keep_likeliest(logits, live * slots.top_k, jnp.where(live, slots.top_p, 1))
        sampled = sample(logits, slots.seed, flat(positions), greedy)
        return jax.tree.map(lambda array: self._by_rank(array.reshape(positions.shape)), sampled)

    def _entries(self, choices: Array) -> Array:
        """Flat, since a TPU would pad each layer's few choices to a whole row."""
        return jax.lax.collapse(choices, choices.ndim - 2).astype(
            entry_type(self._spec.architecture)
        )

    def _by_rank(self, array: Array) -> Array:
        return jax.lax.with_sharding_constraint(array, by_rows(self._kernels.mesh))
