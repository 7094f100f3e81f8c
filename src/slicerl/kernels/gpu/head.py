"""Log-probs of a few tokens at a time, so that logits never exist for all of them.

The backward pass is written out, since it must skip the empty chunks and sum over the others in
float32. Only the softmax's derivative is by hand: `to_logits` is differentiated by JAX.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from slicerl.devices.mesh import AnyMesh, weight_sharding
from slicerl.kernels.interface import Targets, TokenScores, ToLogits
from slicerl.kernels.xla import product


class _Settings(NamedTuple):
    to_logits: ToLogits
    with_entropy: bool
    chunk: int

    def take(self, number: Array, array: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, number * self.chunk, self.chunk, 1)

    def put(self, number: Array, array: Array, part: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(array, part, number * self.chunk, 1)


class _Saved(NamedTuple):
    hidden: Float[Array, "row token embed"]
    weight: Float[Array, "vocab embed"]
    ids: Int[Array, "row token"]
    chunks: Int[Array, ""]
    entropy: Float32[Array, "row token"]
    normaliser: Float32[Array, "row token"]


def chunked_logprobs(
    targets: Targets,
    weight: Float[Array, "vocab embed"],
    to_logits: ToLogits,
    with_entropy: bool,
    chunk: int,
    mesh: AnyMesh,
) -> TokenScores:
    # Gathered once here, or FSDP would gather it again for every chunk.
    axes = tuple(zip(("vocab", "embed"), weight.shape, strict=True))
    weight = jax.lax.with_sharding_constraint(weight, weight_sharding(axes, mesh, fsdp=False))

    length = targets.ids.shape[1]
    chunk = min(chunk, math.ceil(length / 2))  # Much of a short row is its prompt.
    padding = [(0, 0), (0, -length % chunk)]
    hidden = jnp.pad(targets.hidden, [*padding, (0, 0)])
    ids = jnp.pad(targets.ids, padding)
    chunks = (targets.real.sum(1).max() + chunk - 1) // chunk
    scores = _scores(_Settings(to_logits, with_entropy, chunk), hidden, weight, ids, chunks)
    return jax.tree.map(lambda array: array[:, :length], scores)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(
    settings: _Settings, hidden: Array, weight: Array, ids: Array, chunks: Array
) -> TokenScores:
    return _forward(settings, hidden, weight, ids, chunks)[0]


def _forward(
    settings: _Settings, hidden: Array, weight: Array, ids: Array, chunks: Array
) -> tuple[TokenScores, _Saved]:
    def visit(number: Array, results: Array) -> Array:
        products = product(settings.take(number, hidden), weight)
        logits = settings.to_logits(products, jnp.arange(len(weight)))
        normaliser = jax.nn.logsumexp(logits, -1, keepdims=True)
        wanted = settings.take(number, ids)[..., None]
        logprob = jnp.take_along_axis(logits, wanted, -1) - normaliser
        entropy = jnp.zeros_like(logprob)
        if settings.with_entropy:
            entropy = (jnp.exp(logits - normaliser) * (normaliser - logits)).sum(-1, keepdims=True)
        return settings.put(number, results, jnp.concatenate([logprob, entropy, normaliser], -1))

    results = jax.lax.fori_loop(0, chunks, visit, jnp.zeros((*ids.shape, 3), jnp.float32))
    logprobs, entropy, normaliser = jnp.unstack(results, axis=-1)
    return TokenScores(logprobs, entropy), _Saved(hidden, weight, ids, chunks, entropy, normaliser)


def _backward(
    settings: _Settings, saved: _Saved, incoming: TokenScores
) -> tuple[Array, Array, None, None]:
    weight = saved.weight
    vocabulary = jnp.arange(len(weight))

    def visit(number: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        def column(array: Array) -> Array:
            return settings.take(number, array)[..., None]

        hidden = settings.take(number, saved.hidden)
        logits, through_logits = jax.vjp(
            lambda products: settings.to_logits(products, vocabulary), product(hidden, weight)
        )
        logprobs = logits - column(saved.normaliser)
        chances = jnp.exp(logprobs)
        of_logits = column(incoming.logprobs) * ((vocabulary == column(saved.ids)) - chances)
        if settings.with_entropy:
            of_logits -= column(incoming.entropy) * chances * (logprobs + column(saved.entropy))
        of_products = through_logits(of_logits)[0].astype(weight.dtype)

        of_hidden, of_weight = sums
        of_hidden = settings.put(number, of_hidden, of_products @ weight)
        of_weight += jnp.einsum(
            "rte,rtv->ev", hidden, of_products, preferred_element_type=jnp.float32
        )
        return of_hidden, of_weight

    start = jnp.zeros_like(saved.hidden), jnp.zeros(weight.shape[::-1], jnp.float32)
    of_hidden, of_weight = jax.lax.fori_loop(0, saved.chunks, visit, start)
    return of_hidden, of_weight.T.astype(weight.dtype), None, None


_scores.defvjp(_forward, _backward)
