"""The TPU's head, which takes all tokens against one slice of the vocabulary at a time.

Chunks of tokens would need the whole head on every chip, and a whole float32 gradient to add each
chunk's to: 3 GiB for Llama-3.1-8B. A slice is gathered like a layer, and its gradient is one
matmul, which is reduced once and added where the slice lies in the step's sum.

Each tensor-parallel shard goes through slices of its own ids. So the shards exchange nothing until
the last slice is done, unless they cannot divide the vocabulary evenly.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh
from slicerl.kernels.accumulation import TrainingWeight, Weight, read
from slicerl.kernels.head import (
    Inputs,
    Logits,
    Slices,
    SliceSummary,
    Softmax,
    Weights,
    close_sum,
    open_sum,
    sum_of,
    terms,
)
from slicerl.kernels.interface import Targets, TokenScores, ToLogits
from slicerl.kernels.shapes import LANES

type _Slice = Float[Array, "shard id inner"]


def sliced_logprobs(
    targets: Targets,
    weight: Weight,
    to_logits: ToLogits,
    with_entropy: bool,
    keep_logits: bool,
    slices: int,
    mesh: AnyMesh,
) -> TokenScores:
    """Scans over at most so many `slices` of the vocabulary."""
    shards = mesh.shape[MODEL] if weight.shape[0] % mesh.shape[MODEL] == 0 else 1
    size = weight.shape[0] // shards
    width = min(size, math.ceil(size / (slices * LANES)) * LANES)
    head = _SlicedHead(to_logits, with_entropy, keep_logits, Slices(size, width), shards, mesh)
    return _sliced(head, *terms(targets, weight), targets.ids)


class _SlicedHead(NamedTuple):
    """The static arguments of `_sliced`."""

    to_logits: ToLogits
    with_entropy: bool
    keep_logits: bool
    slices: Slices
    shards: int
    mesh: AnyMesh

    @property
    def within_slice(self) -> str | None:
        """The mesh axis of a slice's ids. Chips that cannot divide the vocabulary divide those."""
        return None if self.shards > 1 else MODEL

    def ids(self, number: Array) -> Int[Array, "shard id"]:
        return self.slices.size * jnp.arange(self.shards)[:, None] + self.slices.ids(number)

    def logits(self, number: Array, raw: Logits) -> Logits:
        return self.slices.masked(number, jax.vmap(self.to_logits)(raw, self.ids(number)))

    def by_shard(self, matrix: Float[Array, "vocab inner"]) -> Float[Array, "shard size inner"]:
        return matrix.reshape(self.shards, self.slices.size, -1)

    def take(self, by_shard: Array, number: Array) -> _Slice:
        # XLA adds in place only at the very same index, which a check for negatives would undo.
        return jax.lax.dynamic_slice_in_dim(
            by_shard,
            self.slices.first_id(number),
            self.slices.width,
            1,
            allow_negative_indices=False,
        )

    def add(self, by_shard: Array, number: Array, part: _Slice) -> Array:
        total = self.take(by_shard, number) + part.astype(by_shard.dtype)
        return jax.lax.dynamic_update_slice_in_dim(
            by_shard, total, self.slices.first_id(number), 1, allow_negative_indices=False
        )

    def placed(self, array: Array, *axes: str | tuple[str, ...] | None) -> Array:
        """Shards an array's first axis as the vocabulary is, and the next ones over `axes`."""
        if self.mesh.size == 1:
            return array
        spec = P(MODEL if self.shards > 1 else None, *axes)
        return jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, spec))

    def as_stored(self, weight: Weight, part: _Slice, by_id: str | None = None) -> _Slice:
        """Shards a slice, or its gradient, as the whole weight is, and its ids over `by_id`."""
        stored = weight.sharding if isinstance(weight, TrainingWeight) else None
        return self.placed(part, by_id, *(stored.spec[1:] if stored else ()))

    def gathered(self, weights: Weights, number: Array) -> list[_Slice]:
        """Returns a slice of each weight, without FSDP."""
        parts = (self.take(self.by_shard(matrix), number) for matrix in read(weights))
        return [self.placed(part) for part in map(self.as_stored, weights, parts)]

    def raw(self, inputs: Inputs, parts: list[_Slice]) -> Logits:
        matmul = functools.partial(jnp.einsum, "rte,sve->srtv", preferred_element_type=jnp.float32)
        return self.placed(sum_of(map(matmul, inputs, parts)), ROWS, None, self.within_slice)


class _Kept(NamedTuple):
    """Each slice's `exp(logit - peak)`, and that peak."""

    masses: Float[Array, "*slice shard row token id"]
    peak: Float32[Array, "*slice shard row token"]


type _Saved = tuple[Inputs, Weights, Softmax, _Kept | None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sliced(head: _SlicedHead, inputs: Inputs, weights: Weights, ids: Array) -> TokenScores:
    return _forward(head._replace(keep_logits=False), inputs, weights, ids)[0]


def _forward(
    head: _SlicedHead, inputs: Inputs, weights: Weights, ids: Int[Array, "row token"]
) -> tuple[TokenScores, _Saved]:
    def summarise(number: Array) -> tuple[SliceSummary, _Kept | None]:
        logits = head.logits(number, head.raw(inputs, head.gathered(weights, number)))
        is_target = head.ids(number)[:, None, None] == ids[..., None]
        target_only = head.slices.masked(number, jnp.where(is_target, logits, 0), 0)
        summary = SliceSummary.of(logits, target_only.sum(-1), head.with_entropy)
        if not head.keep_logits:
            return summary, None
        masses = jnp.exp(logits - summary.peak[..., None])
        return summary, _Kept(masses.astype(weights[0].dtype), summary.peak)

    summaries, kept = jax.lax.map(summarise, jnp.arange(head.slices.length))
    softmax = summaries.softmax(ids)
    return softmax.scores, (inputs, weights, softmax, kept)


def _backward(
    head: _SlicedHead, saved: _Saved, grad: TokenScores
) -> tuple[Inputs, list[Array | None], None]:
    type Sums = tuple[Float32[Array, "shard row token inner"], Array | None]
    inputs, weights, softmax, all_kept = saved
    dtype = weights[0].dtype
    # One chip adds the gradient unrounded. Several exchange it first, in the compute dtype.
    exchanged = jnp.float32 if head.mesh.size == 1 else dtype

    def add_slice(sums: list[Sums], entry: tuple[Array, _Kept | None]) -> tuple[list[Sums], None]:
        number, kept = entry
        parts = head.gathered(weights, number)
        probs = kept.masses * jnp.exp(kept.peak - softmax.lse)[..., None] if kept else None
        to_logits = functools.partial(head.logits, number)
        grad_raw = softmax.grad_raw(
            to_logits, head.raw(inputs, parts), probs, head.ids(number), grad, head.with_entropy
        ).astype(dtype)

        def add_term(sums: Sums, x: Array, weight: Weight, part: _Slice) -> Sums:
            grad_x, total = sums
            if total is not None:
                more = jnp.einsum("srtv,rte->sve", grad_raw, x, preferred_element_type=exchanged)
                more = head.as_stored(weight, more, head.within_slice)
                total = head.add(total, number, head.as_stored(weight, more))
            more = jnp.einsum("srtv,sve->srte", grad_raw, part, preferred_element_type=jnp.float32)
            return head.placed(grad_x + more, ROWS), total

        return list(map(add_term, sums, inputs, weights, parts)), None

    start = [
        (jnp.zeros((head.shards, *x.shape)), jax.tree.map(head.by_shard, open_sum(weight)))
        for x, weight in zip(inputs, weights, strict=True)
    ]
    sums, _ = jax.lax.scan(add_slice, start, (jnp.arange(head.slices.length), all_kept))
    grad_inputs = [jax.lax.reduce_sum(by_shard.astype(dtype), [0]) for by_shard, _ in sums]
    return grad_inputs, list(map(close_sum, weights, (total for _, total in sums))), None


_sliced.defvjp(_forward, _backward)
