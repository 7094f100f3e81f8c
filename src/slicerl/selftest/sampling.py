"""The cases of the sampler's kernels, in prefill and in decoding."""

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from slicerl.devices.mesh import MODEL
from slicerl.kernels.attention_metadata import Contexts
from slicerl.kernels.interface import ZERO_STATE, DeltaState, Kernels, StateIndices
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.quantization import DTYPES, Quantized, QuantizedLinear
from slicerl.kernels.xla import GATHERED_NUMBERS
from slicerl.model.spec import AttentionSpec, CacheHeads, DeltaSpec, ExpertsSpec, MlpSpec
from slicerl.selftest import inputs
from slicerl.selftest.case import BFLOAT16_TOLERANCE, FLOAT8_TOLERANCE, Case, Input, Random, Results
from slicerl.worker.job import Job

_READ_ONLY_PAGES = 64
"""Sequences take their earlier pages from so many, so that long ones need no large cache."""
_MOST_PROMPT_PAGES = 3
_GROUP = 7
"""How many neighbours share a prompt. Such groups straddle the kernels' tiles."""
_MOST_DELTA_SLOTS = 64


class CacheSizes(Protocol):
    """What the cases read of `SamplerSizes`."""

    @property
    def widths(self) -> tuple[int, ...]: ...
    @property
    def page_tokens(self) -> int: ...
    @property
    def sequence_tokens(self) -> int: ...
    @property
    def prompt_tokens(self) -> int: ...
    @property
    def prefill_tokens(self) -> int: ...
    @property
    def prefill_sequences(self) -> int: ...
    @property
    def window(self) -> int | None: ...
    @property
    def delta_tokens(self) -> int: ...
    def heads(self, attention: AttentionSpec) -> CacheHeads: ...


def sampling_cases(job: Job, kernels: Kernels, sizes: CacheSizes) -> list[Case]:
    """Returns a case for each kernel that the sampler uses, at one chip's sizes."""
    model = job.architecture
    sampler = _Sampler(job, kernels, sizes)
    widths = sorted({sizes.widths[0], sizes.widths[-1]})
    cases = []
    kinds = {
        ((one.window and sizes.window) or 0, sizes.heads(one)): one for one in model.attentions
    }
    for (window, _), spec in sorted(kinds.items()):
        cases.append(sampler.paged_prefill(spec, window))
        cases += [sampler.paged_decoding(spec, width, window) for width in widths]
    if model.delta:
        cases += [sampler.delta_prefill(model.delta), sampler.delta_decoding(model.delta)]
    if model.experts:
        batches = sizes.widths[-1], sizes.prefill_tokens
        cases += [sampler.experts(model.experts, tokens) for tokens in batches]
    if job.config.sampling.quantize_weights:
        cases += [sampler.matmuls_in_8_bits(tokens) for tokens in (widths[0], sizes.prefill_tokens)]
    return cases


@dataclass(frozen=True)
class _Sampler:
    job: Job
    kernels: Kernels
    sizes: CacheSizes

    def paged_prefill(self, spec: AttentionSpec, window: int) -> Case:
        """The batch has a prompt's start, the end of the longest sequence, and pieces between."""
        sizes, random = self.sizes, Random(np.dtype(np.float32))
        size, longest = sizes.page_tokens, sizes.sequence_tokens
        pages = self._read_only_pages(random, sizes.prefill_sequences)
        sequence, lengths = _zeros(sizes.prefill_tokens), _zeros(sizes.prefill_tokens)
        pieces = min(4, sizes.prefill_sequences)
        used, free_page = 0, 1 + _READ_ONLY_PAGES
        for number, share in enumerate((0.4, 0.3, 0, 0.25)[:pieces]):
            count = max(1, min(int(share * sizes.prefill_tokens), longest))
            start = (
                (0, longest - count)[number] if number < 2 else random.between(0, longest - count)
            )
            written = np.arange(start // size, (start + count - 1) // size + 1)
            pages[number, written] = free_page + np.arange(len(written))
            sequence[used : used + count] = number
            lengths[used : used + count] = start + 1 + np.arange(count)
            used, free_page = used + count, free_page + len(written)
        contexts = Contexts(pages, sequence, lengths, size, sizes.heads(spec).group, window or None)
        read = sum(min(lengths[sequence == n].max(), window or longest) for n in range(pieces))
        return self._paged("paged_prefill", spec, contexts, free_page, read)

    def paged_decoding(self, spec: AttentionSpec, width: int, window: int) -> Case:
        """The batch has groups that share a prompt, replies of all lengths, and idle slots."""
        sizes, random = self.sizes, Random(np.dtype(np.float32))
        size, longest = sizes.page_tokens, sizes.sequence_tokens
        pages = self._read_only_pages(random, width)
        shared, lengths = _zeros(width), _zeros(width)
        max_shared = sizes.prompt_tokens // size
        free_page, read = 1 + _READ_ONLY_PAGES, 0
        for first in range(0, width, _GROUP):
            prompt = min(max_shared, _MOST_PROMPT_PAGES - first % 4, (longest - 1) // size)
            pages[first : first + _GROUP, :prompt] = free_page + np.arange(prompt)
            shared[first : first + _GROUP] = prompt
            free_page, read = free_page + prompt, read + prompt * size
        for slot in range(width):
            least = shared[slot] * size + 1
            edges = {0: longest, 1: least, 2: min(least + size - 1, longest), 4: 0}
            lengths[slot] = edges.get(slot % 32, random.between(least, longest))
            if lengths[slot]:
                pages[slot, (lengths[slot] - 1) // size] = free_page
                free_page, read = free_page + 1, read + lengths[slot] - least
        slots: Input = np.arange(width, dtype=np.int32)
        contexts = Contexts(
            pages,
            slots,
            lengths,
            size,
            sizes.heads(spec).group,
            window or None,
            shared,
            max_shared,
        )
        read = np.minimum(lengths, window).sum() if window else read
        return self._paged("paged_decoding", spec, contexts, free_page, read)

    def _read_only_pages(self, random: Random, sequences: int) -> Input:
        count = math.ceil(self.sizes.sequence_tokens / self.sizes.page_tokens)
        return 1 + random.integers(_READ_ONLY_PAGES, sequences, count)

    def _paged(
        self, kernel: str, spec: AttentionSpec, contexts: Contexts, pages: int, keys_read: int
    ) -> Case:
        sizes, tokens = self.sizes, len(contexts.lengths)
        all_heads, group, head_size, is_latent = sizes.heads(spec)
        kv_heads = self._on_a_chip(all_heads)
        key_dim, value_dim = spec.cached_dims
        if is_latent:
            key_dim, value_dim = map(self.kernels.shapes.head_size, spec.cached_dims)
        dim, row = key_dim + is_latent * value_dim, key_dim + value_dim
        quantize = self.job.config.sampling.quantize_cache
        shape = pages, kv_heads, sizes.page_tokens, head_size

        def draw(random: Random) -> tuple[PyTree, KVCache]:
            q = inputs.queries(random, tokens, kv_heads, group, dim)
            k, v = (random.normal(tokens, kv_heads, size) for size in (key_dim, value_dim))
            sinks = inputs.sinks(random, kv_heads, group) if spec.sinks else None
            dtype = DTYPES[quantize] if quantize else random.dtype
            empty = functools.partial(
                KVCache.empty, shape, dtype, self.kernels.shapes.min_head_size, is_latent
            )
            like = jax.eval_shape(empty)
            entries = random.normal(*like.entries.shape, scale=40 if quantize else 1, dtype=dtype)
            entries.reshape(-1, head_size)[:, dim:] = 0
            scales = random.uniform(0.02, 0.03, *like.scales.shape) if quantize else None
            return (NewTokens(q, k, v), contexts, sinks), KVCache(entries, scales)

        def run(kernels: Kernels, given: PyTree, cache: KVCache) -> Results:
            new, contexts, sinks = given
            metadata = kernels.attention_metadata(contexts)
            output, cache = kernels.paged_attention(new, cache, metadata, sinks)
            return {"output": _only(contexts.lengths > 0, output)}, cache

        keys = np.minimum(np.asarray(contexts.lengths), contexts.window or sizes.sequence_tokens)
        return Case(
            kernel=kernel,
            sizes=f"{tokens} tokens, {kv_heads}x{group} heads of {dim}, "
            f"{contexts.pages.shape[1]} pages of {sizes.page_tokens}"
            + f", window {contexts.window}" * bool(contexts.window)
            + ", latent" * is_latent
            + ", sinks" * spec.sinks
            + f", {quantize} cache" * bool(quantize),
            draw=draw,
            run=run,
            stored=lambda cache: {"cache": _without_first(cache)},
            # An entry that lies halfway between two 8-bit values may be rounded to either.
            least_tolerance=BFLOAT16_TOLERANCE if quantize else 0,
            flops=2 * int(keys.sum()) * kv_heads * group * (dim + value_dim),
            bytes=int(keys_read) * kv_heads * row * (1 if quantize else self.job.item_bytes),
            plain_bytes=8 * max(GATHERED_NUMBERS, sizes.sequence_tokens * kv_heads * row),
        )

    def delta_prefill(self, delta: DeltaSpec) -> Case:
        """Each sequence has three chunks, of which the last is short. The last chunk is padding."""
        size = self.sizes.delta_tokens
        chunks = np.arange(self.sizes.prefill_tokens // size, dtype=np.int32)
        counts = np.where(chunks % 3 == 2, 1 + chunks * 5 % size, size).astype(np.int32)
        counts[1:][-1:] = 0
        target: Input = np.where(counts > 0, 1 + chunks // 3, 0)
        source: Input = np.where((chunks % 6 == 3) | (counts == 0), ZERO_STATE, target)
        is_real = (np.arange(size) < counts[:, None]).ravel()
        return self._delta("delta_prefill", delta, is_real, StateIndices(source, target), counts)

    def delta_decoding(self, delta: DeltaSpec) -> Case:
        """Most slots update their own state. Some read a prompt's, begin anew, or are idle."""
        slots = np.arange(min(self.sizes.widths[-1], _MOST_DELTA_SLOTS), dtype=np.int32)
        target: Input = np.where(slots % 7 == 3, 0, 2 + slots)
        source: Input = np.where(
            (target == 0) | (slots == 2), ZERO_STATE, np.where(slots < 2, 1, target)
        )
        return self._delta("delta_decoding", delta, target > 0, StateIndices(source, target))

    def _delta(
        self,
        kernel: str,
        delta: DeltaSpec,
        is_real: np.ndarray,
        indices: StateIndices,
        *counts: np.ndarray,
    ) -> Case:
        heads, tokens = self._on_a_chip(delta.key_heads), len(is_real)
        states = 2 + int(indices.target.max())
        memory = heads, delta.group, delta.key_dim, delta.value_dim

        def draw(random: Random) -> tuple[PyTree, PyTree]:
            new = inputs.delta_inputs(random, delta, heads, tokens)
            pool = DeltaState(
                random.normal(states, heads, delta.taps - 1, delta.channels),
                random.normal(states, *memory, scale=0.1, dtype=np.float32),
            )
            return (new, inputs.delta_filters(random, delta, heads), indices, counts), pool

        def run(kernels: Kernels, given: PyTree, pool: DeltaState) -> Results:
            new, filters, indices, counts = given
            if counts:
                output, pool = kernels.prefill_delta(new, filters, pool, indices, *counts)
            else:
                output, pool = kernels.decoding_delta(new, filters, pool, indices)
            return {"output": _only(is_real, output)}, pool

        return Case(
            kernel=kernel,
            sizes=f"{tokens} tokens, {heads}x{delta.group} heads of "
            f"{delta.key_dim}x{delta.value_dim}, {delta.taps} taps",
            draw=draw,
            run=run,
            stored=lambda pool: {"states": _without_first(pool)},
            slack=inputs.DELTA_SLACK,
            flops=3 * 2 * tokens * math.prod(memory),
            bytes=2 * 4 * (states - 2) * math.prod(memory),
            # The sampler's sizes leave room for the plain step's copies of the states.
            plain_bytes=6 * 4 * tokens * heads * delta.channels,
        )

    def experts(self, experts: ExpertsSpec, batch: int) -> Case:
        hidden = experts.inputs(self.job.architecture.hidden)
        count = min(experts.count, inputs.MOST_EXPERTS)
        tokens = inputs.expert_tokens(experts, batch)
        quantize = self.job.config.sampling.quantize_weights

        def draw(random: Random) -> tuple[PyTree, None]:
            weights = inputs.expert_weights(random, experts, hidden, DTYPES.get(quantize or ""))
            x = random.normal(1, tokens, hidden)
            return (x, *inputs.routing(random, experts, tokens), weights), None

        def run(kernels: Kernels, given: PyTree, _: None) -> Results:
            x, ids, shares, weights = given
            output = kernels.decoding_experts(x, ids, shares, weights, inputs.activate)
            return {"output": output}, None

        matrices = experts.matrices * hidden * experts.width
        return Case(
            kernel="sampler_experts",
            sizes=f"{tokens} tokens, {count} experts of {hidden}x{experts.width}"
            + ", biases" * experts.bias
            + f", {quantize}" * bool(quantize),
            draw=draw,
            run=run,
            flops=2 * tokens * inputs.CHOICES * matrices,
            bytes=min(count - 1, tokens) * matrices * (1 if quantize else self.job.item_bytes),
            plain_bytes=inputs.ragged_dot_bytes(self.job, self.kernels, batch),
        )

    def matmuls_in_8_bits(self, tokens: int) -> Case:
        """Has the widest linear layer, its transpose, and the head, which is always in int8."""
        model = self.job.architecture
        quantize, hidden = str(self.job.config.sampling.quantize_weights), model.hidden
        widths = [layer.mlp.width for layer in model.layers if isinstance(layer.mlp, MlpSpec)]
        width = self._on_a_chip(max([model.attention.heads * model.attention.head_dim, *widths]))
        ids = inputs.vocabulary(self._on_a_chip(model.vocab_size), hidden)
        slots = min(tokens, self.sizes.widths[-1])

        def draw(random: Random) -> tuple[PyTree, None]:
            def operands(rows: int, out: int, inner: int, dtype: str) -> PyTree:
                weight = random.in_8_bits(out, inner, scale=inner**-0.5, dtype=DTYPES[dtype])
                return random.normal(rows, inner), weight

            up = operands(tokens, width, hidden, quantize)
            down = operands(tokens, hidden, width, quantize)
            return (up, down, operands(slots, ids, hidden, "int8")), None

        def run(kernels: Kernels, given: PyTree, _: None) -> Results:
            up, down, (hidden, head) = given
            logits = kernels.decoding_logits(hidden, Quantized(*head), lambda raw, _: raw)
            outputs = [_dense(kernels, x, *weight) for x, weight in (up, down)]
            return {"output": outputs, "logits": logits}, None

        rounds_tokens = quantize == "float8" and self.kernels.name == "gpu"
        return Case(
            kernel="matmul_8_bit",
            sizes=f"{tokens} tokens, {width}x{hidden} in {quantize}, {ids} ids",
            draw=draw,
            run=run,
            least_tolerance=FLOAT8_TOLERANCE if rounds_tokens else 0,
            flops=2 * hidden * (2 * tokens * width + slots * ids),
            bytes=hidden * (2 * width + ids),
            plain_bytes=hidden * self._on_a_chip(model.vocab_size) * self.job.item_bytes,
        )

    def _on_a_chip(self, count: int) -> int:
        return math.ceil(count / self.kernels.mesh.shape[MODEL])


def _zeros(count: int) -> Input:
    return np.zeros(count, np.int32)


def _dense(kernels: Kernels, x: Array, values: Array, scale: Array) -> Array:
    out, inner = hax.Axis("out", values.shape[0]), hax.Axis("inner", values.shape[1])
    weight, weight_scale = hax.named(values, (out, inner)), hax.named(scale, (out,))
    linear = QuantizedLinear(weight, None, inner, out, weight_scale=weight_scale)
    return kernels.decoding_dense(linear, hax.named(x, ("token", "inner"))).array


def _only(is_real: Array | np.ndarray, output: Array) -> Array:
    return jnp.where(jnp.expand_dims(is_real, range(1, output.ndim)), output, 0)


def _without_first(pool: PyTree) -> PyTree:
    """Drops the page or the state to which padding writes."""
    return jax.tree.map(lambda array: array[1:], pool)
