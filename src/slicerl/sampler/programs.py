"""The sampler's compiled programs. Their shapes are fixed, so none compiles once warm."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, Float32, Int

from slicerl.devices.mesh import by_rows, everywhere
from slicerl.kernels.interface import Kernels
from slicerl.kernels.kv_cache import KVCache
from slicerl.model import forward
from slicerl.model.architecture import Architecture
from slicerl.model.head import PolicyLogits
from slicerl.model.modules import Decoder
from slicerl.model.skeleton import Skeleton, Weights
from slicerl.sampler.attention import CACHE_LAYOUT, CacheAttention
from slicerl.sampler.inputs import NO_TOKEN, DecodeState, PrefillBatch
from slicerl.sampler.sample import Sampled, keep_likeliest, sample
from slicerl.sampler.sizes import SamplerSizes
from slicerl.sampler.staging import with_kv_heads
from slicerl.types import Lora
from slicerl.weights import shards
from slicerl.worker.job import Job


@dataclass(frozen=True, kw_only=True)
class SamplerSpec:
    """All of a job that the programs depend on. Equal specs give the same programs."""

    architecture: Architecture
    lora: Lora | None
    dtype: str
    real_tokens: int
    stop_ids: tuple[int, ...]
    sizes: SamplerSizes

    @staticmethod
    def of(job: Job, sizes: SamplerSizes) -> "SamplerSpec":
        return SamplerSpec(
            architecture=with_kv_heads(job.architecture, sizes.kv_heads),
            lora=job.lora,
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


class _Loop(NamedTuple):
    caches: list[KVCache]
    state: DecodeState[Array]
    decoded: Decoded


class Programs:
    def __init__(self, spec: SamplerSpec, kernels: Kernels) -> None:
        self._spec = spec
        self._kernels = kernels
        self._attention = CacheAttention(spec.sizes, kernels)
        self._dtype = kernels.compute_dtype(spec.dtype)
        self._skeleton = Skeleton(spec.architecture, stacked=False, lora=spec.lora)
        self.leaves = self._skeleton.leaves

        # With LoRA only the adapters are published. The base comes from the model's own files.
        self.base: shards.Abstract = {}
        self.published: shards.Abstract = {}
        for leaf in self.leaves.values():
            part = self.base if spec.lora and not leaf.is_adapter else self.published
            part.update(shards.abstract([leaf], kernels.mesh, self._dtype, fsdp=False))

        self.cache_sharding = NamedSharding(kernels.mesh, CACHE_LAYOUT)
        self.new_caches = jax.jit(self._new_caches, out_shardings=self.cache_sharding)
        in_place = functools.partial(
            jax.jit, out_shardings=self.cache_sharding, compiler_options=kernels.sampling_options
        )
        self.copy_pages = in_place(self._attention.copy_pages, donate_argnums=0)
        self.prefill = in_place(self._prefill, donate_argnums=1)
        self.decode = in_place(
            self._decode,
            donate_argnums=1,
            out_shardings=(self.cache_sharding, everywhere(kernels.mesh)),
        )

    def _new_caches(self) -> list[KVCache]:
        sizes = self._spec.sizes
        pages = sizes.dp_ranks * (1 + sizes.pages)
        shape = (pages, sizes.kv_heads, 2, sizes.page_tokens, sizes.head_size)
        return [jnp.zeros(shape, self._dtype) for _ in self._spec.architecture.layers]

    def _prefill(
        self, weights: Weights, caches: list[KVCache], batch: PrefillBatch[Array]
    ) -> list[KVCache]:
        model = self._skeleton.fill(weights)
        positions = batch.lengths - 1
        attend = self._attention.prefilling(batch)
        _, caches = forward.unrolled(model, batch.tokens, positions, attend, self._kernels, caches)
        return caches

    def _decode(
        self, weights: Weights, caches: list[KVCache], state: DecodeState[Array]
    ) -> tuple[list[KVCache], Decoded]:
        """Decodes until every slot is done or the steps are used up."""
        model = self._skeleton.fill(weights)
        most_steps = self._spec.sizes.decode_steps

        def unfinished(loop: _Loop) -> Array:
            return (loop.decoded.steps < most_steps) & (loop.state.remaining > 0).any()

        shape = (most_steps, *state.token.shape)
        nothing = Decoded(jnp.int32(0), jnp.full(shape, NO_TOKEN, jnp.int32), jnp.zeros(shape))
        loop = jax.lax.while_loop(
            unfinished, lambda loop: self._advance(model, loop), _Loop(caches, state, nothing)
        )
        return loop.caches, loop.decoded

    def _advance(self, model: Decoder, loop: _Loop) -> _Loop:
        caches, state, decoded = loop
        positions = self._by_rank(state.position)
        attend = self._attention.decoding(state)
        hidden, caches = forward.unrolled(
            model, state.token, positions, attend, self._kernels, caches
        )
        sampled = self._sample(hidden, model.head_weight, state, positions)

        live = state.remaining > 0
        known = state.known[..., decoded.steps]
        tokens = jnp.where(known == NO_TOKEN, sampled.tokens, known)
        stopped = jnp.isin(tokens, jnp.array(self._spec.stop_ids, jnp.int32))
        state = state._replace(
            token=tokens,
            remaining=jnp.where(live & ~stopped, state.remaining - 1, 0),
            position=state.position + live,
        )
        decoded = Decoded(
            steps=decoded.steps + 1,
            tokens=decoded.tokens.at[decoded.steps].set(jnp.where(live, tokens, NO_TOKEN)),
            logprobs=decoded.logprobs.at[decoded.steps].set(sampled.logprobs),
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

    def _by_rank(self, array: Array) -> Array:
        return jax.lax.with_sharding_constraint(array, by_rows(self._kernels.mesh))
