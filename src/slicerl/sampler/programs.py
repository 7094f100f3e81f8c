"""The sampler's compiled programs. Each has one shape, so nothing compiles twice and rounding never varies."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from slicerl.devices.mesh import MODEL, ROWS, by_rows, compute_dtype, everywhere, platform_of
from slicerl.model import cpu_dots, forward, head
from slicerl.model.skeleton import Skeleton, Weights
from slicerl.sampler.attention import AttendCached, Partial, Rows, attend_masked, attend_tiles
from slicerl.sampler.kernel import append, attend_live
from slicerl.sampler.sample import draw, keep_likeliest
from slicerl.sampler.sizes import SamplerSizes, tpu_head_size
from slicerl.weights import shards
from slicerl.worker.job import Job

_CACHE = P(ROWS, MODEL)
_HEADS = P(ROWS, None, MODEL)


class Cache(NamedTuple):
    """One layer's."""

    prompts: Rows
    slots: Rows


class Slots(NamedTuple):
    """Decoding's input, each [bank, slot]. A slot with nothing `remaining` is idle."""

    token: Any
    remaining: Any
    cached: Any
    prompt_row: Any
    prompt_length: Any
    seat: Any
    seed: Any
    temperature: Any
    top_p: Any
    top_k: Any

    @staticmethod
    def idle(sizes: SamplerSizes) -> "Slots":
        shape = (sizes.banks, sizes.slots)
        whole = [np.zeros(shape, np.int32) for _ in range(6)]
        ones = [np.ones(shape, np.float32) for _ in range(2)]
        return Slots._make(
            [*whole, np.zeros((*shape, 2), np.uint32), *ones, np.zeros(shape, np.int32)]
        )


class Stretch(NamedTuple):
    """Prefill's input: for each bank, the next `count` tokens of one sequence, and what is cached before them."""

    tokens: Any
    count: Any
    prompt_row: Any
    prompt_length: Any
    slot: Any
    cached: Any

    @staticmethod
    def idle(sizes: SamplerSizes) -> "Stretch":
        tokens = np.zeros((sizes.banks, sizes.prefill_tokens), np.int32)
        return Stretch(tokens, *(np.zeros(sizes.banks, np.int32) for _ in range(5)))


class Programs:
    def __init__(self, job: Job, sizes: SamplerSizes, mesh: Mesh) -> None:
        self._job, self._sizes, self._mesh = job, sizes, mesh
        self._product = cpu_dots.for_few_tokens if platform_of(mesh) == "cpu" else None
        self._on_tpu = platform_of(mesh) == "tpu"
        self._head_size = (
            tpu_head_size(job.architecture.head_dim) if self._on_tpu else job.architecture.head_dim
        )
        self.dtype = compute_dtype(job.config.model.dtype, mesh)
        self.skeleton = Skeleton(job.architecture, stacked=False, lora=job.lora)
        self.weights = shards.abstract(self.skeleton.leaves.values(), mesh, self.dtype, fsdp=False)
        self.stop_ids = () if job.config.sampling.ignore_eos else job.stop_ids

        cache = NamedSharding(mesh, _CACHE)
        self.new_caches = jax.jit(self._new_caches, out_shardings=cache)
        self.prefill = jax.jit(
            self._prefill, static_argnames="into_slot", donate_argnums=1, out_shardings=cache
        )
        self.decode = jax.jit(
            self._decode, donate_argnums=1, out_shardings=(cache, everywhere(mesh))
        )

    def _new_caches(self) -> list[Cache]:
        model, sizes = self._job.architecture, self._sizes

        def rows(count: int, length: int) -> Rows:
            shape = (sizes.banks * count, model.kv_heads, length, self._head_size)
            return Rows(jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype))

        return [
            Cache(rows(sizes.prompts, sizes.prompt_tokens), rows(sizes.slots, sizes.slot_tokens))
            for _ in range(model.layers)
        ]

    def _prefill(
        self, weights: Weights, caches: list[Cache], stretch: Stretch, into_slot: bool
    ) -> list[Cache]:
        positions = (stretch.prompt_length + stretch.cached)[:, None] + jnp.arange(
            self._sizes.prefill_tokens
        )
        attend = self._on_each_chip(functools.partial(self._attend_stretch, into_slot), stretch)
        return forward.unrolled(
            self.skeleton.fill(weights),
            stretch.tokens,
            positions,
            attend,
            self._mesh,
            self._product,
            caches,
        )[1]

    def _decode(
        self, weights: Weights, caches: list[Cache], slots: Slots
    ) -> tuple[list[Cache], Any]:
        """Decodes until every slot is done or the steps are used up. An idle slot's token is -1."""
        model = self.skeleton.fill(weights)

        def unfinished(state: tuple) -> jax.Array:
            step, _, slots, _, _ = state
            return (step < self._sizes.decode_steps) & (slots.remaining > 0).any()

        def advance(state: tuple) -> tuple:
            step, caches, slots, tokens, logprobs = state
            positions = jax.lax.with_sharding_constraint(
                slots.prompt_length + slots.cached, by_rows(self._mesh)
            )
            attend = self._on_each_chip(self._attend_slots, slots)
            hidden, caches = forward.unrolled(
                model, slots.token, positions, attend, self._mesh, self._product, caches
            )
            token, logprob = self._sample(hidden, model.get_lm_head().array, slots, positions)
            live = slots.remaining > 0
            stopped = jnp.isin(token, jnp.array(self.stop_ids, jnp.int32))
            remaining = jnp.where(live & ~stopped, slots.remaining - 1, 0)
            slots = slots._replace(token=token, remaining=remaining, cached=slots.cached + live)
            tokens, logprobs = (
                tokens.at[step].set(jnp.where(live, token, -1)),
                logprobs.at[step].set(logprob),
            )
            return step + 1, caches, slots, tokens, logprobs

        shape = (self._sizes.decode_steps, *slots.token.shape)
        start = (0, caches, slots, jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32))
        steps, caches, _, tokens, logprobs = jax.lax.while_loop(unfinished, advance, start)
        return caches, (steps, tokens, logprobs)

    def _sample(
        self, hidden: jax.Array, weight: jax.Array, slots: Slots, positions: jax.Array
    ) -> list[jax.Array]:
        hidden, flat, positions = jax.tree.map(
            lambda a: a.reshape(-1, *a.shape[2:]), (hidden, slots, positions)
        )
        greedy = flat.temperature == 0
        temperature = jnp.where(greedy, 1, flat.temperature)[:, None]
        logits = head.logits(
            hidden, weight, temperature, self._job.real_tokens, self._product or cpu_dots.plain
        )
        if self._on_tpu:
            # Each chip computes its part of the vocabulary, and then trades it for all the logits of some slots.
            for spec in P(ROWS, MODEL), P((*ROWS, MODEL)):
                logits = jax.lax.with_sharding_constraint(logits, NamedSharding(self._mesh, spec))
        evaluation = self._job.config.eval
        if evaluation.top_k is not None or evaluation.top_p < 1:
            limited = ((flat.top_k > 0) | (flat.top_p < 1)) & (flat.remaining > 0)
            top_k = jnp.where(flat.top_k > 0, flat.top_k, len(weight))
            logits = jax.lax.cond(
                limited.any(), lambda: keep_likeliest(logits, top_k, flat.top_p), lambda: logits
            )
        drawn = draw(logits, flat.seed, positions, greedy)
        return [
            jax.lax.with_sharding_constraint(a.reshape(slots.token.shape), by_rows(self._mesh))
            for a in drawn
        ]

    def _on_each_chip(
        self, attend: Callable[..., tuple[jax.Array, Cache]], inputs: Slots | Stretch
    ) -> Any:
        """Each chip attends over its own bank and heads, so indices are local and no cache ever moves."""

        size = self._job.architecture.head_dim

        def widened(array: jax.Array) -> jax.Array:
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, self._head_size - size)])

        def local(cache: Cache, *banked: Any) -> tuple[jax.Array, Cache]:
            q, k, v, inputs = jax.tree.map(lambda array: array[0], banked)
            mixed, cache = attend(cache, widened(q), widened(k), widened(v), inputs)
            return mixed[None, ..., :size], cache

        specs = (_CACHE, _HEADS, _HEADS, _HEADS, P(ROWS))
        mapped = jax.shard_map(
            local, mesh=self._mesh, in_specs=specs, out_specs=(_HEADS, _CACHE), check_vma=False
        )
        return lambda cache, q, k, v: mapped(cache, q, k, v, inputs)

    def _attend_cached(self, tile_rows: int, block: int) -> AttendCached:
        if self._on_tpu:
            return functools.partial(attend_live, block=block)
        return functools.partial(attend_tiles, tile_rows=tile_rows, block=block)

    def _attend_slots(
        self, cache: Cache, q: jax.Array, k: jax.Array, v: jax.Array, slots: Slots
    ) -> tuple[jax.Array, Cache]:
        sizes = self._sizes
        count, heads, group, size = q.shape
        live = slots.remaining > 0
        if self._on_tpu:
            own = append(cache.slots, slots.cached, live, k, v)
        else:
            own = cache.slots.write(jnp.arange(count), slots.cached, live, k, v)
        from_own = self._attend_cached(count, sizes.slot_block)(
            q, own, jnp.where(live, slots.cached + 1, 0)
        )

        # The queries of a group sit side by side, so that its prompt is read once for all of them.
        row = jnp.where(live, slots.prompt_row, sizes.prompts)
        sitter = (
            jnp.zeros((sizes.prompts, sizes.fanout), jnp.int32)
            .at[row, slots.seat]
            .set(jnp.arange(count), mode="drop")
        )
        lengths = jnp.zeros(sizes.prompts, jnp.int32).at[row].set(slots.prompt_length, mode="drop")
        seated = q[sitter].swapaxes(1, 2).reshape(sizes.prompts, heads, -1, size)
        tile_rows = math.gcd(
            sizes.prompts, math.ceil(count / sizes.fanout), 4
        )  # No more than full groups fill.
        shared = self._attend_cached(tile_rows, sizes.prompt_block)(seated, cache.prompts, lengths)
        from_prompt = Partial(
            *(
                a.reshape(sizes.prompts, heads, sizes.fanout, group, -1)[
                    slots.prompt_row, :, slots.seat
                ]
                for a in shared
            )
        )
        return from_own.merge(from_prompt).result(), cache._replace(slots=own)

    def _attend_stretch(
        self,
        into_slot: bool,
        cache: Cache,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        stretch: Stretch,
    ) -> tuple[jax.Array, Cache]:
        count, heads, group, size = q.shape
        index = jnp.arange(count)
        live = index < stretch.count
        if into_slot:
            cache = cache._replace(
                slots=cache.slots.write(stretch.slot[None], stretch.cached + index, live, k, v)
            )
        else:
            written = cache.prompts.write(
                stretch.prompt_row[None], stretch.prompt_length + index, live, k, v
            )
            cache = cache._replace(prompts=written)

        queries = q.swapaxes(0, 1).reshape(1, heads, count * group, size)
        causal = jnp.repeat(index, group)[:, None] >= index
        mixed = attend_masked(queries, Rows(k.swapaxes(0, 1)[None], v.swapaxes(0, 1)[None]), causal)
        attend = self._attend_cached(1, self._sizes.prompt_block)
        mixed = mixed.merge(
            attend(queries, cache.prompts.row(stretch.prompt_row), stretch.prompt_length[None])
        )
        if into_slot:
            attend = self._attend_cached(1, self._sizes.slot_block)
            mixed = mixed.merge(
                attend(queries, cache.slots.row(stretch.slot), stretch.cached[None])
            )
        return mixed.result().reshape(heads, count, group, size).swapaxes(0, 1), cache
