"""Log-probs on a TPU: all tokens against one slice of the vocabulary at a time.

Chunks of tokens would need the whole head on every chip, and a whole float32 gradient to add each
chunk's to: 3 GiB for Llama-3.1-8B. A slice is gathered like a layer, and its gradient is one
product that is reduced once.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh
from slicerl.kernels.interface import Targets, TokenScores, ToLogits
from slicerl.kernels.shapes import LANES
from slicerl.kernels.softmax import EXCLUDED
from slicerl.kernels.xla import product


class _Summary(NamedTuple):
    """What a slice's logits add to the softmax. Masses are relative to the slice's peak."""

    peak: Float32[Array, "*slice row token"]
    mass: Float32[Array, "*slice row token"]
    moment: Float32[Array, "*slice row token"]
    """The sum of each mass times its logarithm."""
    chosen: Float32[Array, "*slice row token"]
    """The target's logit if it is in the slice, and otherwise 0."""


def sliced_logprobs(
    targets: Targets,
    weight: Float[Array, "vocab embed"],
    to_logits: ToLogits,
    slices: int,
    mesh: AnyMesh,
) -> TokenScores:
    vocabulary = len(weight)
    shards = mesh.shape[MODEL] if vocabulary % mesh.shape[MODEL] == 0 else 1
    by_vocabulary = NamedSharding(mesh, P(ROWS, None, MODEL))
    # In float32, because its gradient is summed over the slices.
    precise = targets.hidden.astype(jnp.float32)

    @jax.checkpoint
    def summarise(part: tuple[Array, Array]) -> _Summary:
        rows, ids = part
        logits = to_logits(product(precise.astype(targets.hidden.dtype), rows), ids)
        logits = jnp.where(ids < vocabulary, logits, EXCLUDED)
        logits = jax.lax.with_sharding_constraint(logits, by_vocabulary)
        peak = jax.lax.stop_gradient(logits.max(-1))
        below = logits - peak[..., None]
        masses = jnp.exp(below)
        chosen = jnp.where(ids == targets.ids[..., None], logits, 0)
        return _Summary(peak, masses.sum(-1), (masses * below).sum(-1), chosen.sum(-1))

    rows = _sliced(weight, slices, shards, filler=0)
    ids = _sliced(jnp.arange(vocabulary), slices, shards, filler=vocabulary)
    return _combine(jax.lax.map(summarise, (rows, ids)))


def _sliced(array: Array, slices: int, shards: int, filler: int) -> Array:
    """A slice takes rows from every shard of the vocabulary, so that none of them moves."""
    held = len(array) // shards
    width = math.ceil(held / (slices * LANES)) * LANES
    rest = array.shape[1:]
    padding = [(0, 0), (0, -held % width)] + [(0, 0)] * len(rest)
    padded = jnp.pad(array.reshape(shards, held, *rest), padding, constant_values=filler)
    by_slice = padded.reshape(shards, -1, width, *rest).swapaxes(0, 1)
    return by_slice.reshape(-1, shards * width, *rest)


def _combine(slices: _Summary) -> TokenScores:
    peak = slices.peak.max(0)
    shift = slices.peak - peak
    scale = jnp.exp(shift)
    mass = (scale * slices.mass).sum(0)
    mean = (scale * slices.moment + scale * shift * slices.mass).sum(0) / mass
    return TokenScores(
        logprobs=slices.chosen.sum(0) - peak - jnp.log(mass), entropy=jnp.log(mass) - mean
    )
