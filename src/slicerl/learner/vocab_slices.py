"""Log-probs on a TPU: all tokens against one slice of the vocabulary at a time.

Chunks of tokens would need the whole head on every chip, and a whole float32 gradient to add each chunk's to: 3 GiB
for Llama-3.1-8B. A slice is gathered like a layer, and its gradient is one product that is reduced once.
"""

import math

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.model import head

_LANES = 128


def score_in_slices(
    hidden: jax.Array,
    weight: jax.Array,
    target: jax.Array,
    *,
    temperature: float,
    real_tokens: int,
    slices: int,
    mesh: Mesh,
) -> tuple[jax.Array, jax.Array]:
    """The log-prob of each `target` [row, token], and the entropy of the distribution that it came from."""
    shards = mesh.shape[MODEL] if len(weight) % mesh.shape[MODEL] == 0 else 1
    held = len(weight) // shards
    width = math.ceil(held / (slices * _LANES)) * _LANES
    by_vocabulary = NamedSharding(mesh, P(ROWS, None, MODEL))

    def sliced(array: jax.Array, filler: int) -> jax.Array:
        """A slice takes rows from every shard of the vocabulary, so that none of them moves."""
        rest = array.shape[1:]
        padding = [(0, 0), (0, -held % width), *((0, 0) for _ in rest)]
        array = jnp.pad(array.reshape(shards, held, *rest), padding, constant_values=filler)
        return (
            array.reshape(shards, -1, width, *rest)
            .swapaxes(0, 1)
            .reshape(-1, shards * width, *rest)
        )

    # In float32, because its gradient is summed over the slices.
    precise = hidden.astype(jnp.float32)

    @jax.checkpoint
    def summarise(part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        rows, ids = part
        logits = head.logits(precise.astype(hidden.dtype), rows, temperature, len(rows))
        logits = jax.lax.with_sharding_constraint(
            jnp.where(ids < real_tokens, logits, head.EXCLUDED), by_vocabulary
        )
        peak = jax.lax.stop_gradient(logits.max(-1))
        below = logits - peak[..., None]
        masses = jnp.exp(below)
        return (
            peak,
            masses.sum(-1),
            (masses * below).sum(-1),
            jnp.where(ids == target[..., None], logits, 0).sum(-1),
        )

    ids = jnp.arange(len(weight))
    peaks, masses, moments, chosen = jax.lax.map(
        summarise, (sliced(weight, 0), sliced(ids, real_tokens))
    )
    peak = peaks.max(0)
    scale = jnp.exp(peaks - peak)
    mass = (scale * masses).sum(0)
    mean = (scale * moments + scale * (peaks - peak) * masses).sum(0) / mass
    return chosen.sum(0) - peak - jnp.log(mass), jnp.log(mass) - mean
