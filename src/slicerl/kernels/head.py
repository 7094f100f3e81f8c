"""What the sets share of the language-model head in training, which gives the targets' log-probs.

A row's logits are a [token, vocab] array, often the largest of the whole model. Each set's own
`head` module cuts it in the way that suits its device, with plain JAX, and writes out its backward
pass. Only the softmax's derivative is by hand: `to_logits` is differentiated by JAX.

With `keep_logits`, the backward pass does not repeat the head's matmul. An accelerator then keeps
each logit's exponential, in the type of the computation. Rounding that is as harmless as rounding
the logit's gradient, which the backward matmuls need anyway. Rounding the logit itself is not.

`raw` is the head's output before `to_logits`, and `lse` the log-sum-exp of a token's logits.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int, PyTree

from slicerl.kernels.accumulation import TrainingWeight, Weight
from slicerl.kernels.interface import MASK_VALUE, Hidden, Targets, TokenScores

type Logits = Float32[Array, "*shard row token id"]
type PerToken = Float32[Array, "row token"]
type Inputs = list[Hidden]
type Weights = list[Weight]


def terms(targets: Targets, weight: Weight) -> tuple[Inputs, Weights]:
    """Returns the operands of the matmuls whose sum is `raw`: the head's, and any adapter's."""
    if targets.adapter is None:
        return [targets.hidden], [weight]
    return [targets.hidden, targets.adapter.narrow], [weight, targets.adapter.up]


def sum_of(products: Iterable[Logits]) -> Logits:
    """Returns `raw`, given each term's product."""
    return functools.reduce(operator.add, products)


def is_frozen(weight: Weight) -> bool:
    return isinstance(weight, TrainingWeight) and weight.gradient_sum is None


def open_sum(weight: Weight) -> Float32[Array, "vocab inner"] | None:
    """Returns the array for a backward pass to add a weight's gradient to, unless it is frozen."""
    if not isinstance(weight, TrainingWeight):
        return jnp.zeros(weight.shape, jnp.float32)
    return None if weight.gradient_sum is None else weight.gradient_sum[...]


def close_sum(weight: Weight, total: Array | None) -> Array | None:
    """Takes back the array from `open_sum`, and returns what the backward pass is to give JAX."""
    if total is None:
        return None
    if not isinstance(weight, TrainingWeight):
        return total.astype(weight.dtype).reshape(weight.shape)
    assert weight.gradient_sum is not None
    weight.gradient_sum[...] = total.reshape(weight.shape)
    return None


class Softmax(NamedTuple):
    """What a backward pass needs of each token's softmax."""

    ids: Int[Array, "row token"]
    scores: TokenScores
    lse: PerToken

    def grad_raw(
        self,
        to_logits: Callable[[Logits], Logits],
        raw: Logits,
        kept_probs: Array | None,
        vocabulary: Int[Array, "*shard id"],
        grad: TokenScores,
        with_entropy: bool,
    ) -> Logits:
        """Returns the gradient of `raw`, which has the outputs for the ids `vocabulary`.

        With `kept_probs`, the matmul that gives `raw` runs only if `to_logits` is not linear.
        """
        logits, to_logits_vjp = jax.vjp(to_logits, raw)
        is_target = vocabulary[..., None, None, :] == self.ids[..., None]
        if kept_probs is None:
            logprobs = logits - self.lse[..., None]
            probs = jnp.exp(logprobs)
        else:
            # The target's gradient has the factor 1 - p, for which a rounded p would not do.
            probs = jnp.where(is_target, jnp.exp(self.scores.logprobs)[..., None], kept_probs)
            logprobs = jnp.log(jnp.maximum(probs, jnp.finfo(jnp.float32).tiny))
        grad_logits = grad.logprobs[..., None] * (is_target - probs)
        if with_entropy:
            surprise = logprobs + self.scores.entropy[..., None]
            grad_logits -= grad.entropy[..., None] * probs * surprise
        return to_logits_vjp(grad_logits)[0]


# Slices of the vocabulary.


class Slices(NamedTuple):
    """`size` ids in slices of `width`. The last overlaps the one before, so nothing is padded."""

    size: int
    width: int

    @property
    def length(self) -> int:
        """The number of slices."""
        return -(-self.size // self.width)

    def first_id(self, number: Int[Array, ""]) -> Int[Array, ""]:
        return jnp.minimum(number * self.width, self.size - self.width)

    def ids(self, number: Int[Array, ""]) -> Int[Array, " id"]:
        return self.first_id(number) + jnp.arange(self.width)

    def masked(self, number: Int[Array, ""], logits: Logits, value: float = MASK_VALUE) -> Logits:
        """Returns a slice's logits with `value` for the ids that the slice before has too."""
        if self.size % self.width == 0:
            return logits
        return jnp.where(self.ids(number) >= number * self.width, logits, value)


class SliceSummary(NamedTuple):
    """What one slice of the vocabulary adds to each token's softmax."""

    peak: Float32[Array, "*slice row token"]
    """The slice's highest logit."""
    total: Float32[Array, "*slice row token"]
    """The sum of `exp(logit - peak)`."""
    moment: Float32[Array, "*slice row token"]
    """The sum of `exp(logit - peak) * (logit - peak)`, for the entropy."""
    target_logit: Float32[Array, "*slice row token"]
    """The target's logit if it is in the slice, and otherwise 0."""

    @staticmethod
    def of(logits: Logits, target_logit: Array, with_entropy: bool) -> "SliceSummary":
        peak = logits.max(-1)
        shifted = logits - peak[..., None]
        masses = jnp.exp(shifted)
        moment = (masses * shifted).sum(-1) if with_entropy else jnp.zeros_like(peak)
        return SliceSummary(peak, masses.sum(-1), moment, target_logit)

    def softmax(self, ids: Int[Array, "row token"]) -> Softmax:
        """Combines the summaries of all slices."""
        slices = tuple(range(self.peak.ndim - 2))
        peak = self.peak.max(slices)
        shift = self.peak - peak
        scale = jnp.exp(shift)
        total = (scale * self.total).sum(slices)
        mean = (scale * self.moment + scale * shift * self.total).sum(slices) / total
        logprobs = self.target_logit.sum(slices) - peak - jnp.log(total)
        return Softmax(ids, TokenScores(logprobs, jnp.log(total) - mean), peak + jnp.log(total))


# Chunks of tokens.


class Chunk(NamedTuple):
    """A range of the tokens of every row. It slices trees of arrays of [row, token, ...]."""

    start: Int[Array, ""]
    size: int

    def take(self, tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda array: jax.lax.dynamic_slice_in_dim(array, self.start, self.size, 1), tree
        )

    def put(self, tree: PyTree, parts: PyTree) -> PyTree:
        def put_array(array: Array, part: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(array, part, self.start, 1)

        return jax.tree.map(put_array, tree, parts)


def on_padded_rows(
    score: Callable[..., TokenScores], targets: Targets, weight: Weight, multiple: int
) -> TokenScores:
    """Calls `score(inputs, weights, ids, real_tokens)` on rows that are padded to whole chunks.

    `real_tokens` is the number of real targets in the fullest row. The rest can be skipped.
    """
    length = targets.ids.shape[1]
    padding = [(0, 0), (0, -length % multiple)]
    inputs, weights = terms(targets, weight)
    ids = jnp.pad(targets.ids, padding)
    real_tokens = targets.real.sum(1).max()
    scores = score([jnp.pad(x, [*padding, (0, 0)]) for x in inputs], weights, ids, real_tokens)
    return jax.tree.map(lambda array: array[:, :length], scores)
