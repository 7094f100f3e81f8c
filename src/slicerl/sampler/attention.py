"""Attention over the two-part cache. Each part is attended apart, and the results are merged."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, PyTree

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels.interface import Kernels, Keys, Queries
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.softmax import Partial
from slicerl.sampler.inputs import DecodeState, PrefillBatch
from slicerl.sampler.sizes import SamplerSizes

CACHE_LAYOUT = P(ROWS, MODEL)
_HEADS = P(ROWS, None, MODEL)


class LayerCache(NamedTuple):
    prompts: KVCache
    slots: KVCache


class _Projected(NamedTuple):
    """One chip's tokens."""

    q: Float[Array, "token kv_head group size"]
    k: Float[Array, "token kv_head size"]
    v: Float[Array, "token kv_head size"]


type AttendAndStore = Callable[[LayerCache, Queries, Keys, Keys], tuple[Queries, LayerCache]]


@dataclass(frozen=True)
class CacheAttention:
    sizes: SamplerSizes
    kernels: Kernels

    def decoding(self, state: DecodeState[Array]) -> AttendAndStore:
        return self._on_each_chip(self._decode, state)

    def prefilling(self, batch: PrefillBatch[Array], into_slot: bool) -> AttendAndStore:
        return self._on_each_chip(functools.partial(self._prefill, into_slot=into_slot), batch)

    def _on_each_chip(
        self, attend: Callable[..., tuple[Array, LayerCache]], inputs: PyTree
    ) -> AttendAndStore:
        """Each chip attends over its own rank and heads: indices are local, and no cache moves."""

        def widened(array: Array) -> Array:
            padding = (0, self.sizes.head_size - array.shape[-1])
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [padding])

        def local(cache: LayerCache, new: _Projected, inputs: PyTree) -> tuple[Array, LayerCache]:
            new, inputs = jax.tree.map(lambda array: array[0], (new, inputs))
            mixed, cache = attend(cache, jax.tree.map(widened, new), inputs)
            return mixed[None, ..., : new.q.shape[-1]], cache

        mapped = jax.shard_map(
            local,
            mesh=self.kernels.mesh,
            in_specs=(CACHE_LAYOUT, _HEADS, P(ROWS)),
            out_specs=(_HEADS, CACHE_LAYOUT),
            check_vma=False,
        )
        return lambda cache, q, k, v: mapped(cache, _Projected(q, k, v), inputs)

    def _decode(
        self, cache: LayerCache, new: _Projected, state: DecodeState[Array]
    ) -> tuple[Array, LayerCache]:
        live = state.remaining > 0
        own = self.kernels.append(cache.slots, NewTokens(new.k, new.v, state.cached, live))
        lengths = jnp.where(live, state.cached + 1, 0)
        from_own = self.kernels.cached_attention(
            new.q, own, lengths, block=self.sizes.slot_block, tile_rows=self.sizes.slots
        )
        from_prompt = self._attend_prompts(new.q, cache.prompts, state)
        return from_own.merge(from_prompt).result(), cache._replace(slots=own)

    def _attend_prompts(self, q: Array, prompts: KVCache, state: DecodeState[Array]) -> Partial:
        """The queries of a group sit side by side, so that its prompt is read once for all."""
        sizes = self.sizes
        slots, heads, group, size = q.shape
        row = jnp.where(state.remaining > 0, state.prompt_row, sizes.prompts)
        sitter = jnp.zeros((sizes.prompts, sizes.fanout), jnp.int32)
        sitter = sitter.at[row, state.seat].set(jnp.arange(slots), mode="drop")
        lengths = jnp.zeros(sizes.prompts, jnp.int32).at[row].set(state.prompt_length, mode="drop")
        seated = q[sitter].swapaxes(1, 2).reshape(sizes.prompts, heads, -1, size)
        full_groups = math.ceil(slots / sizes.fanout)
        tile_rows = math.gcd(sizes.prompts, full_groups, 4)
        by_prompt = self.kernels.cached_attention(
            seated, prompts, lengths, block=sizes.prompt_block, tile_rows=tile_rows
        )

        def by_slot(array: Array) -> Array:
            by_seat = array.reshape(sizes.prompts, heads, sizes.fanout, group, -1)
            return by_seat[state.prompt_row, :, state.seat]

        return jax.tree.map(by_slot, by_prompt)

    def _prefill(
        self, cache: LayerCache, new: _Projected, batch: PrefillBatch[Array], into_slot: bool
    ) -> tuple[Array, LayerCache]:
        kernels = self.kernels
        count, heads, group, size = new.q.shape
        index = jnp.arange(count)
        start = batch.cached if into_slot else batch.prompt_length
        stored = NewTokens(new.k, new.v, start + index, index < batch.length)
        if into_slot:
            cache = cache._replace(slots=kernels.write(cache.slots, batch.slot, stored))
        else:
            cache = cache._replace(prompts=kernels.write(cache.prompts, batch.prompt_row, stored))

        queries = new.q.swapaxes(0, 1).reshape(1, heads, count * group, size)

        def attend_row(row: KVCache, length: Array, block: int) -> Partial:
            return kernels.cached_attention(queries, row, length[None], block=block, tile_rows=1)

        chunk = KVCache(new.k.swapaxes(0, 1)[None], new.v.swapaxes(0, 1)[None])
        causal = jnp.repeat(index, group)[:, None] >= index
        mixed = kernels.prefill_attention(queries, chunk, causal)
        prompt = cache.prompts.row(batch.prompt_row)
        mixed = mixed.merge(attend_row(prompt, batch.prompt_length, self.sizes.prompt_block))
        if into_slot:
            own = cache.slots.row(batch.slot)
            mixed = mixed.merge(attend_row(own, batch.cached, self.sizes.slot_block))
        return mixed.result().reshape(heads, count, group, size).swapaxes(0, 1), cache
