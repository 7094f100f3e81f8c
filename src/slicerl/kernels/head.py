"""The language-model head in training: the targets' log-probs, computed a part at a time.

A row's logits are a [token, vocab] array, often the largest of the whole model. Each set cuts it in
the way that suits its device, with plain JAX:

- `sliced_logprobs` (TPU) takes all tokens against one slice of the vocabulary at a time.
- `chunked_logprobs` (GPU) takes one chunk of tokens against the whole vocabulary at a time.
- `tiled_logprobs` (CPU) cuts both ways, into tiles that fit the processor's cache.

The last two skip the padding after the last real target. Their loops then have a length that is
known only at run time, which JAX cannot differentiate, so their backward passes are written out.
Only the softmax's derivative is by hand: `to_logits` is differentiated by JAX.

With `keep_logits`, the backward pass does not repeat the head's matmul. An accelerator then keeps
each logit's exponential, in the type of the computation. Rounding that is as harmless as rounding
the logit's gradient, which the backward matmuls need anyway. Rounding the logit itself is not.

`raw` is the head's matmul before `to_logits`, and `lse` the log-sum-exp of a token's logits.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh, weight_sharding
from slicerl.kernels.accumulation import TrainingWeight, Weight, read
from slicerl.kernels.interface import MASK_VALUE, Hidden, Targets, TokenScores, ToLogits
from slicerl.kernels.keep import Keep
from slicerl.kernels.matmul import matmul, transposed
from slicerl.kernels.shapes import LANES

type _Weight = Float[Array, "vocab embed"]
type _Logits = Float32[Array, "row token id"]
type _PerToken = Float32[Array, "row token"]


class _SliceSummary(NamedTuple):
    """What one slice of the vocabulary adds to each token's softmax."""

    peak: Float32[Array, "*slice row token"]
    """The slice's highest logit."""
    total: Float32[Array, "*slice row token"]
    """The sum of `exp(logit - peak)`."""
    moment: Float32[Array, "*slice row token"]
    """The sum of `exp(logit - peak) * (logit - peak)`, for the entropy."""
    target_logit: Float32[Array, "*slice row token"]
    """The target's logit if it is in the slice, and otherwise 0."""


class _Chunk(NamedTuple):
    """A range of the tokens of every row. It slices arrays of [row, token, ...]."""

    start: Int[Array, ""]
    size: int

    def take(self, array: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, self.start, self.size, 1)

    def put(self, array: Array, part: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(array, part, self.start, 1)


class _Residuals(NamedTuple):
    """What a forward pass saves for a backward pass that is written out."""

    hidden: Hidden
    weight: _Weight
    ids: Int[Array, "row token"]
    real_tokens: Int[Array, ""]
    """The number of real targets in the fullest row."""
    entropy: _PerToken
    lse: _PerToken

    def grad_logits(
        self,
        chunk: _Chunk,
        probs: _Logits,
        logprobs: _Logits,
        vocabulary: Int[Array, " id"],
        grad: TokenScores,
        with_entropy: bool,
    ) -> _Logits:
        """Returns the gradient of a chunk's logits, which are those of the ids `vocabulary`."""

        def column(array: Array) -> Array:
            return chunk.take(array)[..., None]

        is_target = vocabulary == column(self.ids)
        grad_logits = column(grad.logprobs) * (is_target - probs)
        if with_entropy:
            grad_logits -= column(grad.entropy) * probs * (logprobs + column(self.entropy))
        return grad_logits


# The TPU's head.


def sliced_logprobs(
    targets: Targets,
    weight: _Weight,
    to_logits: ToLogits,
    with_entropy: bool,
    keep_logits: bool,
    slices: int,
    mesh: AnyMesh,
) -> TokenScores:
    """Scans over slices of the vocabulary.

    Chunks of tokens would need the whole head on every chip, and a whole float32 gradient to add
    each chunk's to: 3 GiB for Llama-3.1-8B. A slice is gathered like a layer, and its gradient is
    one matmul that is reduced once.
    """
    vocab_size = len(weight)
    shards = mesh.shape[MODEL] if vocab_size % mesh.shape[MODEL] == 0 else 1
    by_vocabulary = NamedSharding(mesh, P(ROWS, None, MODEL))
    # The scan sees it in float32, so that its gradient is summed over the slices in float32.
    hidden = targets.hidden.astype(jnp.float32)
    kept = [Keep.LOGITS.name] if keep_logits else []

    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*kept))
    def summarise(one_slice: tuple[Array, Array]) -> _SliceSummary:
        weight_slice, ids = one_slice
        logits = to_logits(matmul(hidden.astype(targets.hidden.dtype), weight_slice), ids)
        logits = jnp.where(ids < vocab_size, logits, MASK_VALUE)
        logits = jax.lax.with_sharding_constraint(logits, by_vocabulary)
        peak = jax.lax.stop_gradient(logits.max(-1))
        total, moment = _sums(weight.dtype, with_entropy, logits - peak[..., None])
        target_only = jnp.where(ids == targets.ids[..., None], logits, 0)
        return _SliceSummary(peak, total, moment, target_only.sum(-1))

    weight_slices = _in_slices(weight, slices, shards, filler=0)
    ids = _in_slices(jnp.arange(vocab_size), slices, shards, filler=vocab_size)
    summaries = jax.lax.map(summarise, (weight_slices, ids))

    peak = summaries.peak.max(0)
    shift = summaries.peak - peak
    scale = jnp.exp(shift)
    total = (scale * summaries.total).sum(0)
    mean = (scale * summaries.moment + scale * shift * summaries.total).sum(0) / total
    return TokenScores(
        logprobs=summaries.target_logit.sum(0) - peak - jnp.log(total),
        entropy=jnp.log(total) - mean,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sums(dtype: np.dtype, with_entropy: bool, shifted: _Logits) -> tuple[_PerToken, _PerToken]:
    """Returns a slice's total and moment. The backward pass needs just one array, of `dtype`."""
    masses = jnp.exp(shifted)
    total = masses.sum(-1)
    return total, (masses * shifted).sum(-1) if with_entropy else jnp.zeros_like(total)


def _sums_forward(
    dtype: np.dtype, with_entropy: bool, shifted: _Logits
) -> tuple[tuple[_PerToken, _PerToken], Array]:
    # The peak's is exactly 1, so nothing is lost where a likely target's two terms nearly cancel.
    masses = checkpoint_name(jnp.exp(shifted).astype(dtype), Keep.LOGITS.name)
    return _sums(dtype, with_entropy, shifted), masses


def _sums_backward(
    dtype: np.dtype, with_entropy: bool, masses: Array, grad: tuple[_PerToken, _PerToken]
) -> tuple[_Logits]:
    grad_total, grad_moment = (part[..., None] for part in grad)
    masses = masses.astype(jnp.float32)
    factor = grad_total + grad_moment * (1 + _log(masses)) if with_entropy else grad_total
    return (masses * factor,)


_sums.defvjp(_sums_forward, _sums_backward)


def _log(masses: _Logits) -> _Logits:
    """Returns the logarithm, which is finite for a mass of 0."""
    return jnp.log(jnp.maximum(masses, jnp.finfo(jnp.float32).tiny))


def _in_slices(array: Array, slices: int, shards: int, filler: int) -> Array:
    """Pads and reshapes an array from [vocab, ...] to [slice, id, ...].

    Each slice takes some ids from every shard of the vocabulary, so that no data moves.
    """
    per_shard = len(array) // shards
    width = math.ceil(per_shard / (slices * LANES)) * LANES
    rest = array.shape[1:]
    padding = [(0, 0), (0, -per_shard % width)] + [(0, 0)] * len(rest)
    padded = jnp.pad(array.reshape(shards, per_shard, *rest), padding, constant_values=filler)
    by_slice = padded.reshape(shards, -1, width, *rest).swapaxes(0, 1)
    return by_slice.reshape(-1, shards * width, *rest)


# The GPU's head.


def chunked_logprobs(
    targets: Targets,
    weight: Weight,
    to_logits: ToLogits,
    with_entropy: bool,
    keep_logits: bool,
    chunk_tokens: int,
    mesh: AnyMesh,
) -> TokenScores:
    """Loops over chunks of tokens. On one chip, each adds straight to the weight's gradient sum."""
    # Much of a short row is its prompt, so half of it can often be skipped.
    chunk_tokens = min(chunk_tokens, math.ceil(targets.ids.shape[1] / 2))
    head = _ChunkedHead(to_logits, with_entropy, keep_logits, chunk_tokens, mesh)
    return _on_padded_rows(functools.partial(_chunked, head), targets, weight, chunk_tokens)


def _on_padded_rows(
    score: Callable[..., TokenScores], targets: Targets, weight: Weight, multiple: int
) -> TokenScores:
    """Calls `score(hidden, weight, ids, real_tokens)` on rows that are padded to whole chunks."""
    length = targets.ids.shape[1]
    padding = [(0, 0), (0, -length % multiple)]
    ids = jnp.pad(targets.ids, padding)
    real_tokens = targets.real.sum(1).max()
    scores = score(jnp.pad(targets.hidden, [*padding, (0, 0)]), weight, ids, real_tokens)
    return jax.tree.map(lambda array: array[:, :length], scores)


class _ChunkedHead(NamedTuple):
    """The static arguments of `_chunked`."""

    to_logits: ToLogits
    with_entropy: bool
    keep_logits: bool
    chunk_tokens: int
    mesh: AnyMesh

    def placed(self, matrix: _Weight, *, fsdp: bool) -> _Weight:
        """Shards an array as the head's weight is, with or without FSDP."""
        if self.mesh.size == 1:
            return matrix
        axes = tuple(zip(("vocab", "embed"), matrix.shape, strict=True))
        return jax.lax.with_sharding_constraint(matrix, weight_sharding(axes, self.mesh, fsdp=fsdp))

    def over_chunks[State](
        self, body: Callable[[_Chunk, State], State], state: State, real_tokens: Int[Array, ""]
    ) -> State:
        """Folds `body` over the chunks that hold the first `real_tokens` of each row."""
        size = self.chunk_tokens

        def step(number: Array, state: State) -> State:
            return body(_Chunk(number * size, size), state)

        return jax.lax.fori_loop(0, (real_tokens + size - 1) // size, step, state)


type _AllProbs = Float[Array, "row token vocab"] | None


class _ChunkedResiduals(NamedTuple):
    """What `_chunked` saves. `weight` is as it was given, and the `common` one is gathered."""

    common: _Residuals
    weight: Weight
    logprobs: _PerToken
    all_probs: _AllProbs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(
    head: _ChunkedHead, hidden: Hidden, weight: Weight, ids: Array, real_tokens: Array
) -> TokenScores:
    return _chunked_forward(head._replace(keep_logits=False), hidden, weight, ids, real_tokens)[0]


def _chunked_forward(
    head: _ChunkedHead, hidden: Hidden, weight: Weight, ids: Array, real_tokens: Array
) -> tuple[TokenScores, _ChunkedResiduals]:
    type State = tuple[Float32[Array, "row token 3"], _AllProbs]
    # The weight is gathered once here, or FSDP would gather it again for every chunk.
    matrix = head.placed(read(weight), fsdp=False)

    def score_chunk(chunk: _Chunk, state: State) -> State:
        results, all_probs = state
        logits = head.to_logits(matmul(chunk.take(hidden), matrix), jnp.arange(len(matrix)))
        lse = _logsumexp(logits)[..., None]
        probs = jnp.exp(logits - lse)
        logprob = jnp.take_along_axis(logits, chunk.take(ids)[..., None], -1) - lse
        entropy = jnp.zeros_like(logprob)
        if head.with_entropy:
            entropy = (probs * (lse - logits)).sum(-1, keepdims=True)
        if all_probs is not None:
            all_probs = chunk.put(all_probs, probs.astype(all_probs.dtype))
        return chunk.put(results, jnp.concatenate([logprob, entropy, lse], -1)), all_probs

    # XLA cannot shard an array that it leaves unfilled.
    allocate = jax.lax.empty if head.mesh.size == 1 else jnp.zeros
    all_probs = allocate((*ids.shape, len(matrix)), matrix.dtype) if head.keep_logits else None
    start = jnp.zeros((*ids.shape, 3), jnp.float32), all_probs
    results, all_probs = head.over_chunks(score_chunk, start, real_tokens)
    logprobs, entropy, lse = jnp.unstack(results, axis=-1)
    common = _Residuals(hidden, matrix, ids, real_tokens, entropy, lse)
    return TokenScores(logprobs, entropy), _ChunkedResiduals(common, weight, logprobs, all_probs)


def _logsumexp(logits: _Logits) -> _PerToken:
    """Returns the log-sum-exp in one pass over the logits, where JAX's takes two."""

    def merge(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        (peak, total), (other_peak, other_total) = one, other
        shrink = jnp.exp(-jnp.abs(peak - other_peak))
        merged = jnp.where(
            peak > other_peak, total + shrink * other_total, shrink * total + other_total
        )
        return jnp.maximum(peak, other_peak), merged

    nothing = np.float32(MASK_VALUE), np.float32(0)
    peak, total = jax.lax.reduce((logits, jnp.ones_like(logits)), nothing, merge, [logits.ndim - 1])
    return peak + jnp.log(total)


def _chunked_backward(
    head: _ChunkedHead, saved: _ChunkedResiduals, grad: TokenScores
) -> tuple[Hidden, _Weight | None, None, None]:
    type Sums = tuple[Hidden, Float32[Array, "*row vocab embed"] | None]
    residuals, weight, target_logprobs, all_probs = saved
    matrix = residuals.weight
    vocabulary = jnp.arange(len(matrix))

    def add_chunk(chunk: _Chunk, sums: Sums) -> Sums:
        hidden = chunk.take(residuals.hidden)
        # If the logits were kept, this matmul runs only if `to_logits` is not linear.
        raw = matmul(hidden, matrix)
        logits, to_logits_vjp = jax.vjp(lambda raw: head.to_logits(raw, vocabulary), raw)
        if all_probs is None:
            logprobs = logits - chunk.take(residuals.lse)[..., None]
            probs = jnp.exp(logprobs)
        else:
            # The target's gradient has the factor 1 - p, for which a rounded p would not do.
            is_target = vocabulary == chunk.take(residuals.ids)[..., None]
            exact = jnp.exp(chunk.take(target_logprobs))[..., None]
            probs = jnp.where(is_target, exact, chunk.take(all_probs))
            logprobs = _log(probs)
        grad_logits = residuals.grad_logits(
            chunk, probs, logprobs, vocabulary, grad, head.with_entropy
        )
        grad_raw = to_logits_vjp(grad_logits)[0].astype(matrix.dtype)

        grad_hidden, grad_weight = sums
        if grad_weight is not None:
            terms = "rtv,rte->rve" if grad_weight.ndim == 3 else "rtv,rte->ve"
            grad_weight += jnp.einsum(terms, grad_raw, hidden, preferred_element_type=jnp.float32)
        return chunk.put(grad_hidden, grad_raw @ matrix), grad_weight

    def gradients(grad_weight: Array | None) -> Sums:
        start = jnp.zeros_like(residuals.hidden), grad_weight
        return head.over_chunks(add_chunk, start, residuals.real_tokens)

    if isinstance(weight, TrainingWeight):
        if weight.gradient_sum is None:
            return gradients(None)[0], None, None, None
        if head.mesh.size == 1:
            grad_hidden, weight.gradient_sum[...] = gradients(weight.gradient_sum[...])
            return grad_hidden, None, None, None
    # Each chip sums its own row's chunks, so the chips exchange the gradient only once.
    grad_hidden, by_row = gradients(jnp.zeros((len(residuals.hidden), *matrix.shape), jnp.float32))
    total = jax.lax.reduce_sum(jnp.asarray(by_row, matrix.dtype), [0])
    grad_weight = head.placed(total, fsdp=True)
    if isinstance(weight, TrainingWeight):
        weight.add_gradient(grad_weight)
        return grad_hidden, None, None, None
    return grad_hidden, grad_weight, None, None


_chunked.defvjp(_chunked_forward, _chunked_backward)


# The CPU's head.

type _AllRaw = Float32[Array, "slice row token id"]


def tiled_logprobs(
    targets: Targets,
    weight: _Weight,
    to_logits: ToLogits,
    with_entropy: bool,
    slice_ids: int = 2048,
    chunk_sizes: tuple[int, ...] = (512, 128),
) -> TokenScores:
    """Scans over slices of the vocabulary, and within each loops over chunks of tokens.

    A CPU is short of arithmetic rather than of memory, so the matmuls' results are saved for the
    backward pass. Long chunks are faster, and short ones waste less at the end of a row. Each of
    the `chunk_sizes` must divide the one before it.
    """
    length = targets.ids.shape[1]
    chunk_sizes = tuple(size for size in chunk_sizes if size <= length) or (length,)
    vocab_size = len(weight)
    head = _TiledHead(to_logits, with_entropy, vocab_size, min(slice_ids, vocab_size), chunk_sizes)
    return _on_padded_rows(functools.partial(_tiled, head), targets, weight, chunk_sizes[-1])


@dataclass(frozen=True)
class _TiledHead:
    """The static arguments of `_tiled`. The last slice overlaps the one before it, to fit."""

    to_logits: ToLogits
    with_entropy: bool
    vocab_size: int
    slice_ids: int
    chunk_sizes: tuple[int, ...]

    @property
    def slices(self) -> int:
        return -(-self.vocab_size // self.slice_ids)

    def first_id(self, number: Array) -> Int[Array, ""]:
        return jnp.minimum(number * self.slice_ids, self.vocab_size - self.slice_ids)

    def ids(self, number: Array) -> Int[Array, " id"]:
        return self.first_id(number) + jnp.arange(self.slice_ids)

    def logits(self, number: Array, raw: _Logits) -> _Logits:
        """Returns the logits of slice `number`, masked where it overlaps the slice before."""
        logits = self.to_logits(raw, self.ids(number))
        if self.vocab_size % self.slice_ids == 0:
            return logits
        return jnp.where(self.ids(number) >= number * self.slice_ids, logits, MASK_VALUE)

    def summary(self, number: Array, raw: _Logits, ids: Int[Array, "row token"]) -> _SliceSummary:
        logits = self.logits(number, raw)
        peak = logits.max(-1)
        shifted = logits - peak[..., None]
        masses = jnp.exp(shifted)
        moment = (masses * shifted).sum(-1) if self.with_entropy else jnp.zeros_like(peak)
        in_slice = (ids - self.first_id(number))[..., None]
        target_logit = jnp.take_along_axis(logits, in_slice, -1, mode="clip")[..., 0]
        total = masses.sum(-1)
        target_logit = jnp.where(ids // self.slice_ids == number, target_logit, 0)
        return _SliceSummary(peak, total, moment, target_logit)

    def over_chunks[State](
        self, body: Callable[[_Chunk, State], State], state: State, real_tokens: Int[Array, ""]
    ) -> State:
        """Folds `body` over the first `real_tokens` of each row, in the longest chunks that fit."""
        wanted = real_tokens + -real_tokens % self.chunk_sizes[-1]
        done = jnp.zeros_like(real_tokens)
        for size in self.chunk_sizes:
            state = jax.lax.fori_loop(
                done // size,
                wanted // size,
                lambda number, state, size=size: body(_Chunk(number * size, size), state),
                state,
            )
            done = wanted - wanted % size
        return state


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tiled(
    head: _TiledHead, hidden: Hidden, weight: _Weight, ids: Array, real_tokens: Array
) -> TokenScores:
    return _tiled_forward(head, hidden, weight, ids, real_tokens, saves_raw=False)[0]


def _tiled_forward(
    head: _TiledHead,
    hidden: Hidden,
    weight: _Weight,
    ids: Int[Array, "row token"],
    real_tokens: Int[Array, ""],
    saves_raw: bool = True,
) -> tuple[TokenScores, tuple[_Residuals, _AllRaw]]:
    type State = tuple[_AllRaw, _SliceSummary]

    def score_slice(all_raw: _AllRaw, number: Array) -> State:
        weight_slice = jax.lax.dynamic_slice_in_dim(weight, head.first_id(number), head.slice_ids)

        def score_tile(chunk: _Chunk, state: State) -> State:
            all_raw, summary = state
            raw = matmul(chunk.take(hidden), weight_slice)
            if saves_raw:
                corner = number, 0, chunk.start, 0
                all_raw = jax.lax.dynamic_update_slice(all_raw, raw[None], corner)
            found = head.summary(number, raw, chunk.take(ids))
            return all_raw, jax.tree.map(chunk.put, summary, found)

        zeros = jnp.zeros(ids.shape)
        empty = _SliceSummary(peak=zeros, total=zeros + 1, moment=zeros, target_logit=zeros)
        return head.over_chunks(score_tile, (all_raw, empty), real_tokens)

    all_raw = jnp.zeros((head.slices if saves_raw else 0, *ids.shape, head.slice_ids))
    all_raw, summaries = jax.lax.scan(score_slice, all_raw, jnp.arange(head.slices))
    lse = jax.nn.logsumexp(summaries.peak + jnp.log(summaries.total), 0)
    gap = lse - summaries.peak
    entropy = (jnp.exp(-gap) * (summaries.total * gap - summaries.moment)).sum(0)
    scores = TokenScores(summaries.target_logit.sum(0) - lse, entropy)
    return scores, (_Residuals(hidden, weight, ids, real_tokens, entropy, lse), all_raw)


def _tiled_backward(
    head: _TiledHead, saved: tuple[_Residuals, _AllRaw], grad: TokenScores
) -> tuple[Hidden, _Weight, None, None]:
    residuals, all_raw = saved
    weight = residuals.weight
    rows, _, embed = residuals.hidden.shape
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)

    def tile_gradient(number: Array, chunk: _Chunk) -> Float[Array, "row*token id"]:
        corner = number, 0, chunk.start, 0
        raw = jax.lax.dynamic_slice(all_raw, corner, (1, rows, chunk.size, head.slice_ids))[0]
        logits, to_logits_vjp = jax.vjp(functools.partial(head.logits, number), raw)
        ids = head.ids(number)
        logprobs = logits - chunk.take(residuals.lse)[..., None]
        probs = jnp.exp(logprobs)
        grad_logits = residuals.grad_logits(chunk, probs, logprobs, ids, grad, head.with_entropy)
        return to_logits_vjp(grad_logits)[0].astype(weight.dtype).reshape(-1, head.slice_ids)

    def add_slice(sums: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
        first_id = head.first_id(number)
        weight_slice = jax.lax.dynamic_slice_in_dim(weight, first_id, head.slice_ids)

        def add_tile(chunk: _Chunk, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            grad_hidden, grad_slice = sums
            grad_raw = tile_gradient(number, chunk)
            more = dot(grad_raw, weight_slice).reshape(rows, -1, embed)
            grad_hidden = chunk.put(grad_hidden, chunk.take(grad_hidden) + more)
            hidden = chunk.take(residuals.hidden).reshape(-1, embed)
            return grad_hidden, grad_slice + dot(transposed(grad_raw), hidden)

        grad_hidden, grad_weight = sums
        start = grad_hidden, jnp.zeros(weight_slice.shape)
        grad_hidden, grad_slice = head.over_chunks(add_tile, start, residuals.real_tokens)
        grad_slice = grad_slice.astype(weight.dtype)
        grad_weight = jax.lax.dynamic_update_slice_in_dim(grad_weight, grad_slice, first_id, 0)
        return (grad_hidden, grad_weight), None

    # The scan runs in reverse, so that the last slice's zeros in the overlap are overwritten.
    zeros = jnp.zeros(residuals.hidden.shape), jnp.zeros_like(weight)
    sums, _ = jax.lax.scan(add_slice, zeros, jnp.arange(head.slices), reverse=True)
    grad_hidden, grad_weight = sums
    return grad_hidden.astype(residuals.hidden.dtype), grad_weight, None, None


_tiled.defvjp(_tiled_forward, _tiled_backward)
