"""The `xla` set: every kernel as plain array operations, for any device.

It is the reference that the tests compare the other sets with. It is also their base class: each
overrides only what its device does better.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from slicerl.devices.mesh import AXES, MODEL, ROWS
from slicerl.kernels import delta_chunks, delta_rule
from slicerl.kernels.accumulation import Weight, read
from slicerl.kernels.attention_metadata import Contexts, is_visible
from slicerl.kernels.delta_launcher import Launcher
from slicerl.kernels.experts import Routed, expert_parallel, sorted_experts
from slicerl.kernels.gmm import Gmm
from slicerl.kernels.interface import (
    MASK_VALUE,
    Activate,
    Attend,
    AttentionMetadata,
    ChipQueries,
    Delta,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    ExpertIds,
    ExpertWeights,
    Hidden,
    Kernels,
    Keys,
    Queries,
    RoutingWeights,
    Sinks,
    StateIndices,
    Targets,
    TokenScores,
    ToLogits,
    Window,
)
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.matmul import matmul, training_dense
from slicerl.kernels.quantization import Matrix, Quantized, widening_matmul

GATHERED_NUMBERS = 2**25
"""The most entries of the cache that paged attention copies at once, unless one token has more."""
_QUERIES_AT_A_TIME = 256


class XlaKernels(Kernels):
    """The reference set. `Kernels` says what each method computes."""

    name = "xla"

    # Training.

    def packed_attention(
        self, visible_until: Int[Array, "row token"], longest: int, window: Window | None = None
    ) -> Attend:
        query_indices = jnp.arange(visible_until.shape[1])[None]
        return functools.partial(_masked_attention, visible_until, window, query_indices)

    def part_attention(
        self,
        visible_until: Int[Array, "row token"],
        query_indices: Int[Array, "row query"],
        window: Window | None = None,
    ) -> Attend:
        return functools.partial(_chunked_attention, visible_until, window, query_indices)

    def packed_delta(self, positions: Int[Array, "row token"]) -> Delta:
        def row(positions: Array, inputs: DeltaInputs, filters: DeltaFilters) -> DeltaOutputs:
            launcher = self.delta_launcher(inputs.k.dtype, inputs.k.shape[-1])
            return delta_chunks.packed_row(launcher, positions, inputs, filters)

        on_each_chip = jax.shard_map(
            jax.vmap(row),
            mesh=self.mesh,
            in_specs=(P(ROWS), P(ROWS, None, MODEL), P(ROWS, MODEL)),
            out_specs=P(ROWS, None, MODEL),
            check_vma=False,
        )
        return functools.partial(on_each_chip, positions)

    def delta_launcher(self, dtype: np.dtype, key_dim: int) -> Launcher:
        """Returns what runs the delta rule's chunked form, for a model that computes in `dtype`."""
        return Launcher(self.shapes.delta_chunk)

    def training_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return training_dense(linear, x) if self.mesh.size == 1 else read(linear)(x)

    def training_experts(
        self,
        x: Hidden,
        expert_ids: ExpertIds,
        routing_weights: RoutingWeights,
        weights: ExpertWeights,
        activate: Activate,
    ) -> Hidden:
        on_one_chip = functools.partial(self.chip_experts, activate)
        rows = Routed(x, expert_ids, routing_weights)
        return expert_parallel(on_one_chip, rows, weights, self.mesh, self.expert_parallel)

    def chip_experts(
        self, activate: Activate, routed: Routed, weights: ExpertWeights, chips: int
    ) -> Float[Array, "token embed"]:
        """Computes one chip's share of `training_experts`, where `chips` divide the experts."""
        return sorted_experts(self.gmm, activate, routed, weights, chips)

    @property
    def gmm(self) -> Gmm:
        """The grouped matmul."""
        return Gmm(self.shapes.max_expert_block)

    def head_logprobs(
        self,
        targets: Targets,
        weight: Weight,
        to_logits: ToLogits,
        *,
        with_entropy: bool,
    ) -> TokenScores:
        raw = matmul(targets.hidden, read(weight))
        if adapter := targets.adapter:
            raw += matmul(adapter.narrow, adapter.up)
        logprobs = jax.nn.log_softmax(to_logits(raw, jnp.arange(weight.shape[0])))
        return TokenScores(
            logprobs=jnp.take_along_axis(logprobs, targets.ids[..., None], -1)[..., 0],
            entropy=-(jnp.exp(logprobs) * logprobs).sum(-1),
        )

    def jit_accumulate(
        self, accumulate: Callable[..., tuple[PyTree, list[Array]]], out_shardings: PyTree
    ) -> Any:
        def results(*arguments: PyTree) -> PyTree:
            return accumulate(*arguments)[0]

        return jax.jit(
            results,
            donate_argnums=0,
            out_shardings=out_shardings,
            compiler_options=self.training_options,
        )

    # Prefill and decoding.

    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return linear(x)

    def decoding_experts(
        self,
        x: Hidden,
        expert_ids: ExpertIds,
        routing_weights: RoutingWeights,
        weights: ExpertWeights,
        activate: Activate,
    ) -> Hidden:
        return self.training_experts(x, expert_ids, routing_weights, weights, activate)

    def decoding_logits(
        self,
        hidden: Float[Array, "slot embed"],
        weight: Matrix,
        to_logits: ToLogits,
    ) -> Float32[Array, "slot vocab"]:
        raw = (
            widening_matmul(hidden, weight)
            if isinstance(weight, Quantized)
            else matmul(hidden, weight)
        )
        return to_logits(raw, jnp.arange(len(weight)))

    def attention_metadata(self, contexts: Contexts) -> AttentionMetadata:
        return _pages_to_gather(contexts)

    def paged_attention(
        self,
        new: NewTokens,
        cache: KVCache,
        metadata: AttentionMetadata,
        sinks: Sinks | None = None,
    ) -> tuple[ChipQueries, KVCache]:
        """Gathers a copy of each token's pages, and computes one masked softmax over them.

        It reads any set's cache, so that it can stand in for that set's kernel.
        """
        cache = cache.scatter(new.padded(cache.head_size), *metadata.destinations)
        attend_one = functools.partial(_gathered_attention, cache, sinks, new.latent_start)
        tokens = new.q, metadata.pages, metadata.is_visible
        numbers = metadata.pages.shape[1] * math.prod(cache.entries.shape[1:])
        batch = max(1, GATHERED_NUMBERS // numbers)
        return jax.lax.map(lambda token: attend_one(*token), tokens, batch_size=batch), cache

    def prefill_delta(
        self,
        inputs: DeltaInputs,
        filters: DeltaFilters,
        pool: DeltaState,
        indices: StateIndices,
        counts: Int[Array, " chunk"],
    ) -> tuple[DeltaOutputs, DeltaState]:
        launcher = self.delta_launcher(inputs.k.dtype, inputs.k.shape[-1])
        return delta_chunks.prefill(launcher, inputs, filters, pool, indices, counts)

    def decoding_delta(
        self, inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, indices: StateIndices
    ) -> tuple[DeltaOutputs, DeltaState]:
        return delta_rule.decode_step(inputs, filters, pool, indices)


def unsharded_kernels() -> XlaKernels:
    """Returns the reference set for a caller that has no mesh of ours, such as Levanter.

    Its mesh has one device, so the kernels place nothing and leave sharding to the caller.
    """
    return XlaKernels(AbstractMesh((1,) * len(AXES), AXES), jax.default_backend())


def _masked_attention(
    visible_until: Int[Array, "row token"],
    window: Window | None,
    query_indices: Int[Array, "#row query"],
    q: Queries,
    k: Keys,
    v: Keys,
    sinks: Sinks | None = None,
) -> Queries:
    """Computes attention over packed rows as one masked softmax, with all scores in memory."""
    key = jnp.arange(visible_until.shape[1])
    query = query_indices[:, None, None, :, None]
    mask = (key <= query) & (query < visible_until[:, None, None, None])
    if window is not None:
        query_positions = jnp.take_along_axis(window.positions, query_indices, 1)
        distance = query_positions[..., None] - window.positions[:, None]
        mask &= (distance < window.size)[:, None, None]
    scores = jnp.einsum("rqhgd,rthd->rhgqt", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(mask, scores, MASK_VALUE)
    probs = jax.nn.softmax(scores)
    if sinks is not None:
        # This is the share of the softmax that the sink leaves to the keys.
        probs *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1) - sinks[..., None])[..., None]
    return jnp.einsum("rhgqt,rthd->rqhgd", probs.astype(v.dtype), v)


def _chunked_attention(
    visible_until: Int[Array, "row token"],
    window: Window | None,
    query_indices: Int[Array, "row query"],
    q: Queries,
    k: Keys,
    v: Keys,
    sinks: Sinks | None = None,
) -> Queries:
    """Computes `_masked_attention` for a few queries at a time, for rows that are very long."""

    @jax.checkpoint
    def attend_one(query: tuple[Array, Array]) -> Array:
        index, vector = query
        out = _masked_attention(visible_until, window, index[:, None], vector[:, None], k, v, sinks)
        return out[:, 0]

    queries = query_indices.swapaxes(0, 1), q.swapaxes(0, 1)
    return jax.lax.map(attend_one, queries, batch_size=_QUERIES_AT_A_TIME).swapaxes(0, 1)


def _gathered_attention(
    cache: KVCache,
    sinks: Sinks | None,
    latent_start: int | None,
    q: Float[Array, "kv_head group head_dim"],
    pages: Int[Array, " page"],
    is_visible: Bool[Array, " key"],
) -> Float[Array, "kv_head group head_dim"]:
    """Computes one token's attention to its pages."""

    def gathered(pool: Array) -> Array:
        return jax.lax.collapse(jnp.moveaxis(pool[pages], (2, 0), (0, 2)), 2, 4)

    sides = gathered(cache.entries).astype(q.dtype)
    k, v = sides if cache.sides == 2 else jnp.split(sides[0], [latent_start or cache.head_size], -1)
    k, v = k[..., : q.shape[-1]], v[..., : q.shape[-1]]
    k_scales, v_scales = (1, 1) if cache.scales is None else gathered(cache.scales)[..., None, :]
    score = functools.partial(jnp.einsum, "hgd,htd->hgt", preferred_element_type=jnp.float32)
    scores = score(q[..., :latent_start], k) * k_scales
    if latent_start:
        scores += score(q[..., latent_start:], v) * v_scales
    scores = jnp.where(is_visible, scores, MASK_VALUE)
    if sinks is not None:
        scores = jnp.append(scores, sinks[..., None], -1)
    probs = (jax.nn.softmax(scores)[..., : k.shape[1]] * v_scales).astype(v.dtype)
    return jnp.einsum("hgt,htd->hgd", probs, v, preferred_element_type=jnp.float32).astype(q.dtype)


class PagesToGather(NamedTuple):
    """This set's attention metadata: the pages that each token may see, and a mask over them."""

    pages: Int[Array, "token page"]
    is_visible: Bool[Array, "token key"]
    destinations: tuple[Int[Array, " token"], Int[Array, " token"]]


def _pages_to_gather(contexts: Contexts) -> PagesToGather:
    count, page_tokens = contexts.pages_in_view(), contexts.page_tokens
    first_page = contexts.first_pages()[:, None]
    numbers = first_page + jnp.arange(count)
    keys = first_page * page_tokens + jnp.arange(count * page_tokens)
    pages = contexts.pages.at[contexts.sequence[:, None], numbers].get(mode="clip")
    mask = is_visible(keys, contexts.lengths[:, None], contexts.window)
    pages = jnp.where(numbers * page_tokens < contexts.lengths[:, None], pages, 0)
    return PagesToGather(pages, mask, contexts.destinations())
