"""The sampler's compiled programs. All shapes are fixed, so nothing compiles once it is warm."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled, Wrapped
from jaxtyping import Array, Float, Float32, Int, Integer, PyTree, Shaped

from slicerl.devices.mesh import ROWS, by_rows, everywhere
from slicerl.kernels.interface import (
    DeltaState,
    Kernels,
    KVCache,
)
from slicerl.kernels.matmul import matmul
from slicerl.model.architecture import Architecture
from slicerl.model.decoder import Decoder, PolicyLogits
from slicerl.model.joining import JoinedSkeleton
from slicerl.model.skeleton import Skeleton, Weights
from slicerl.model.spec import AttentionSpec, DeltaSpec
from slicerl.sampler import inputs
from slicerl.sampler.chips import CACHE_LAYOUT, drop_rank_axis, per_chip
from slicerl.sampler.delta_cache import CachedDeltaRule
from slicerl.sampler.inputs import NO_TOKEN, CopyBatch, DecodeState, PrefillBatch
from slicerl.sampler.paged_cache import PagedAttention
from slicerl.sampler.sampling import Sampled, apply_top_k_top_p, sample
from slicerl.sampler.sizes import SamplerSizes
from slicerl.types import Lora
from slicerl.weights import shards
from slicerl.worker.job import Job, Trainable

type LayerCache = KVCache | DeltaState | None
"""One layer's cache, if it has one. Each array begins with [page or state, head]."""


@dataclass(frozen=True, kw_only=True)
class SamplerSpec:
    """All of a job that the programs depend on. Equal specs give the same programs."""

    architecture: Architecture
    lora: Lora | None
    trainable: Trainable
    dtype: str
    quantize_weights: str | None
    real_tokens: int
    stop_ids: tuple[int, ...]
    sizes: SamplerSizes

    @staticmethod
    def of(job: Job, sizes: SamplerSizes) -> "SamplerSpec":
        return SamplerSpec(
            architecture=job.architecture.spread_over(sizes.mesh.model),
            lora=job.lora,
            trainable=job.trainable,
            dtype=job.config.model.dtype,
            quantize_weights=job.config.sampling.quantize_weights,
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
        self._attention = PagedAttention(spec.sizes, kernels, spec.architecture.attentions)
        self._delta = CachedDeltaRule(spec.sizes, kernels)
        self._mixers = [layer.mixer for layer in spec.architecture.layers]
        self.dtype = kernels.compute_dtype(spec.dtype)
        skeleton = Skeleton(
            spec.architecture, stacked=False, lora=spec.lora, quantize=spec.quantize_weights
        )
        self.leaves = skeleton.leaves

        self.published: shards.Abstract = {}
        """The shapes of the trained weights, which arrive from the learner with each version."""
        self.base: shards.Abstract = {}
        """The shapes of the other weights, which are read once from the model's files."""
        for leaf in self.leaves.values():
            is_trained = leaf.name in spec.trainable
            if is_trained or not leaf.is_adapter:
                part = self.published if is_trained else self.base
                part.update(shards.abstract([leaf], kernels.mesh, self.dtype, fsdp=False))

        tensors = self.base | self.published
        self._skeleton = JoinedSkeleton(skeleton, tensors, self.published, kernels.mesh)
        self.joined = self._skeleton.parts
        """The tensors that `join` makes one array of, by that array's name."""
        self.join = self._skeleton.join

        self.cache_sharding = NamedSharding(kernels.mesh, CACHE_LAYOUT)
        self.new_caches = jax.jit(self._new_caches, out_shardings=self.cache_sharding)
        options = kernels.sampling_options(has_8_bit_weights=bool(spec.quantize_weights))
        jit = functools.partial(jax.jit, compiler_options=options)
        self.copy_pages = jit(self._copy_pages, donate_argnums=0, out_shardings=self.cache_sharding)
        results = self.cache_sharding, everywhere(kernels.mesh)
        prefill = kernels.in_precision(self.dtype, self._prefill)
        decode = kernels.in_precision(self.dtype, self._decode)
        self.prefill = jit(prefill, donate_argnums=1, out_shardings=results)
        self.decode = jit(decode, donate_argnums=1, out_shardings=(*results, by_rows(kernels.mesh)))

    @functools.cached_property
    def compiled(self) -> dict[str, Future[Compiled]]:
        """Each program of `calls`. The first use traces them, and threads then compile them."""
        calls = self.calls()
        pool = ThreadPoolExecutor(len(calls), "compile")
        futures = {}
        for name, (program, arguments) in calls.items():
            futures[name] = pool.submit(program.lower(*arguments).compile)
        pool.shutdown(wait=False)
        return futures

    def model_of(self, weights: Weights) -> Decoder:
        """Returns the model that has these arrays as its weights. Nothing is copied.

        The programs take a flat dict and build the model as they are traced, since JAX would walk
        a tree of modules in Python at every call.
        """
        return self._skeleton.fill(weights)

    def resident(self) -> dict[str, PyTree]:
        """Returns the arrays that outlast a call, as abstract arrays with their shardings."""
        caches = _abstract(self.new_caches.eval_shape(), self.cache_sharding)
        return {"weights": self._skeleton.arrays, "cache": caches}

    def calls(self) -> dict[str, tuple[Wrapped, tuple]]:
        """Returns each program with its abstract arguments, by the name that `name_of` gives."""
        sizes = self._spec.sizes
        weights, caches = self.resident().values()
        by_rank = functools.partial(_abstract, sharding=by_rows(self._kernels.mesh))
        calls: dict[str, tuple[Wrapped, tuple]] = {}
        for width in reversed(sizes.widths):
            state = by_rank(inputs.decode_state([], width, sizes))
            calls[self.name_of("decode", width)] = self.decode, (weights, caches, state)
        for width in reversed(sizes.prefill_widths):
            batch = by_rank(inputs.prefill_batch([], width, sizes))
            calls[self.name_of("prefill", width)] = self.prefill, (weights, caches, batch)
        calls["copy"] = self.copy_pages, (caches, by_rank(inputs.page_copies([], sizes)))
        return calls

    def name_of(self, kind: Literal["decode", "prefill"], width: int) -> str:
        """Returns a name such as "decode_8". The widest program of each kind has no number."""
        sizes = self._spec.sizes
        widest = sizes.widths[-1] if kind == "decode" else sizes.prefill_tokens
        return kind if width == widest else f"{kind}_{width}"

    def _new_caches(self) -> list[LayerCache]:
        def empty(mixer: AttentionSpec | DeltaSpec | None) -> LayerCache:
            if isinstance(mixer, DeltaSpec):
                return self._delta.empty_cache(mixer, self.dtype)
            if mixer is None or mixer.kv_layer is not None:
                return None
            return self._attention.empty_cache(mixer, self.dtype)

        return list(map(empty, self._mixers))

    def _copy_pages(self, caches: list[LayerCache], copies: CopyBatch[Array]) -> list[LayerCache]:
        """Copies one page after another, since a copy's target can be an earlier one's source."""

        def on_chip(caches: list[LayerCache], copies: CopyBatch[Array]) -> list[LayerCache]:
            copies = drop_rank_axis(copies)

            def in_layer(
                mixer: AttentionSpec | DeltaSpec | None, cache: LayerCache, n: Array
            ) -> LayerCache:
                if not isinstance(cache, KVCache):
                    return cache
                pairs = copies.window_pairs if self._spec.sizes.slides(mixer) else copies.pairs
                assert pairs is not None
                source, target = pairs[n]
                update = jax.lax.dynamic_update_index_in_dim
                return jax.tree.map(lambda pool: update(pool, pool[source], target, 0), cache)

            def copy_nth(n: Array, caches: list[LayerCache]) -> list[LayerCache]:
                return [in_layer(*layer, n) for layer in zip(self._mixers, caches, strict=True)]

            return jax.lax.fori_loop(0, copies.live, copy_nth, caches)

        mesh = self._kernels.mesh
        return per_chip(on_chip, mesh, (CACHE_LAYOUT, P(ROWS)), CACHE_LAYOUT)(caches, copies)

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
    ) -> tuple[list[LayerCache], DecodeOutput, Int[Array, "dp_rank slot"]]:
        """Decodes for `decode_steps` steps, or until every slot is done.

        The last result is the next dispatch's `previous_tokens`.
        """
        model = self.model_of(weights)
        previous = jnp.take_along_axis(state.previous_tokens, state.previous_slot, 1)
        token = jnp.where(state.token == NO_TOKEN, previous, state.token)
        remaining = jnp.where(token == NO_TOKEN, 0, state.remaining)
        state = state._replace(token=jnp.maximum(token, 0), remaining=remaining)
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
        last = jnp.where(carry.state.remaining > 0, carry.state.token, NO_TOKEN)
        unused = self._spec.sizes.widths[-1] - last.shape[1]
        return carry.caches, carry.output, jnp.pad(last, ((0, 0), (0, unused)))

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
        sampled = self._sample(forward.hidden, model, state, positions)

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
        model: Decoder,
        state: DecodeState[Array],
        positions: Int[Array, "dp_rank slot"],
    ) -> Sampled:
        """Computes each slot's logits, and samples a token with its request's own parameters."""

        def merge_ranks(array: Array) -> Array:
            return array.reshape(-1, *array.shape[2:])

        def split_ranks(array: Array) -> Array:
            return self._shard_by_rank(array.reshape(positions.shape))

        def with_adapter(raw: Array, _all_ids: Array) -> Array:
            adapter = model.head_adapter(merge_ranks(hidden))
            return raw if adapter is None else raw + matmul(adapter.narrow, adapter.up)

        head_weight = model.decoding_head
        slots: DecodeState[Array] = jax.tree.map(merge_ranks, state)
        greedy = slots.temperature == 0
        temperature = jnp.where(greedy, 1, slots.temperature)[:, None]
        cap = self._spec.architecture.logit_cap
        to_logits = PolicyLogits(temperature, self._spec.real_tokens, len(head_weight), cap)
        raw = self._kernels.decoding_logits(merge_ranks(hidden), head_weight, with_adapter)
        live = slots.remaining > 0
        logits = apply_top_k_top_p(
            raw,
            live * slots.top_k,
            jnp.where(live, slots.top_p, 1),
            lambda raw: to_logits(raw, jnp.arange(len(head_weight))),
        )
        chips = self._spec.sizes.mesh.model
        shards = 1 if len(head_weight) % chips else chips
        sampled = sample(logits, slots.seed, merge_ranks(positions), greedy, shards)
        return jax.tree.map(split_ranks, sampled)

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


def _abstract(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Returns abstract arrays of the same shapes, with this sharding."""
    return jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), tree
    )
