"""The log-probs of a microbatch's sampled tokens, a few at a time, so that logits never exist for all of them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from levanter.models.llama import LlamaLMHeadModel

from slicerl.devices.mesh import platform_of, weight_sharding
from slicerl.learner.attention import WORTH_KEEPING, packed_attention
from slicerl.learner.packing import Microbatch
from slicerl.learner.splash import splash_attention
from slicerl.learner.vocab_slices import score_in_slices
from slicerl.model import cpu_dots, forward, head
from slicerl.worker.job import Job


class _Head(NamedTuple):
    temperature: float
    real_tokens: int
    chunk: int
    with_entropy: bool


def score(
    model: LlamaLMHeadModel,
    batch: Microbatch,
    job: Job,
    mesh: Mesh,
    head_tokens: int,
    so_far: LlamaLMHeadModel | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Each sampled token's log-prob, and if the loss can use it the entropy of the distribution that it came from."""
    # A CPU is short of arithmetic and an accelerator of memory.
    on_cpu, policies = platform_of(mesh) == "cpu", jax.checkpoint_policies
    costly = (
        policies.dots_with_no_batch_dims_saveable,
        policies.save_only_these_names(WORTH_KEEPING),
    )
    keep = policies.save_from_both_policies(*costly) if on_cpu else policies.nothing_saveable
    on_tpu = platform_of(mesh) == "tpu"
    until = batch.visible_until
    attend = (
        splash_attention(until, mesh) if on_tpu else packed_attention(until, job.episode_tokens)
    )
    product = cpu_dots.for_training if on_cpu else None
    hidden = forward.scanned(
        model, batch.tokens, batch.positions, attend, mesh, product, keep, so_far
    )
    weight = model.get_lm_head()
    if on_tpu:
        return score_in_slices(
            jnp.take_along_axis(hidden, batch.source[..., None], 1),
            weight.array,
            batch.target,
            temperature=job.config.sampling.temperature,
            real_tokens=job.real_tokens,
            slices=-(-batch.tokens.shape[1] // head_tokens),
            mesh=mesh,
        )

    # Gathered once here, or FSDP would gather it again for every chunk.
    whole = weight_sharding([(axis.name, axis.size) for axis in weight.axes], mesh, fsdp=False)
    weight = jax.lax.with_sharding_constraint(weight.array, whole)

    length, learner = batch.tokens.shape[1], job.config.learner
    head_tokens = min(head_tokens, -(-length // 2))  # Much of a short row is its prompt.
    source, target = (
        jnp.pad(array, [(0, 0), (0, -length % head_tokens)])
        for array in (batch.source, batch.target)
    )
    chunks = -(-(batch.sequence > 0).sum(1).max() // head_tokens)
    with_entropy = bool(learner.entropy_coef) or learner.loss is not None
    settings = _Head(job.config.sampling.temperature, job.real_tokens, head_tokens, with_entropy)
    logprobs, entropy = _scores(
        settings, jnp.take_along_axis(hidden, source[..., None], 1), weight, target, chunks
    )
    return logprobs[:, :length], entropy[:, :length]


# The backward pass is written out, since it must skip the empty chunks and sum over the others in float32.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(
    settings: _Head, hidden: jax.Array, weight: jax.Array, target: jax.Array, chunks: jax.Array
) -> tuple:
    return _forward(settings, hidden, weight, target, chunks)[0]


def _forward(
    settings: _Head, hidden: jax.Array, weight: jax.Array, target: jax.Array, chunks: jax.Array
) -> tuple:
    def visit(number: jax.Array, results: jax.Array) -> jax.Array:
        logits, wanted = _chunk_logits(settings, number, hidden, weight, target)
        normaliser = jax.nn.logsumexp(logits, -1, keepdims=True)
        logprob = jnp.take_along_axis(logits, wanted, -1) - normaliser
        entropy = jnp.zeros_like(logprob)
        if settings.with_entropy:
            entropy = (jnp.exp(logits - normaliser) * (normaliser - logits)).sum(-1, keepdims=True)
        found = jnp.concatenate([logprob, entropy, normaliser], -1)
        return jax.lax.dynamic_update_slice_in_dim(results, found, number * settings.chunk, 1)

    results = jax.lax.fori_loop(0, chunks, visit, jnp.zeros((*target.shape, 3), jnp.float32))
    return (results[..., 0], results[..., 1]), (hidden, weight, target, chunks, results)


def _backward(settings: _Head, saved: tuple, incoming: tuple[jax.Array, jax.Array]) -> tuple:
    hidden, weight, target, chunks, results = saved

    def visit(number: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits, wanted = _chunk_logits(settings, number, hidden, weight, target)
        per_token = (*incoming, results[..., 1], results[..., 2])
        of_logprob, of_entropy, entropy, normaliser = (
            _chunk(settings, number, a)[..., None] for a in per_token
        )
        chances = jnp.exp(logits - normaliser)
        of_logits = of_logprob * ((jnp.arange(len(weight)) == wanted) - chances)
        if settings.with_entropy:
            of_logits -= of_entropy * chances * (logits - normaliser + entropy)
        of_logits = (of_logits / settings.temperature).astype(weight.dtype)
        of_hidden = jax.lax.dynamic_update_slice_in_dim(
            sums[0], of_logits @ weight, number * settings.chunk, 1
        )
        inputs = _chunk(settings, number, hidden)
        return of_hidden, sums[1] + jnp.einsum(
            "rte,rtv->ev", inputs, of_logits, preferred_element_type=jnp.float32
        )

    start = jnp.zeros_like(hidden), jnp.zeros(weight.shape[::-1], jnp.float32)
    of_hidden, of_weight = jax.lax.fori_loop(0, chunks, visit, start)
    return of_hidden, of_weight.T.astype(weight.dtype), None, None


_scores.defvjp(_forward, _backward)


def _chunk(settings: _Head, number: jax.Array, array: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, number * settings.chunk, settings.chunk, 1)


def _chunk_logits(
    settings: _Head, number: jax.Array, hidden: jax.Array, weight: jax.Array, target: jax.Array
) -> tuple[jax.Array, jax.Array]:
    logits = head.logits(
        _chunk(settings, number, hidden), weight, settings.temperature, settings.real_tokens
    )
    return logits, _chunk(settings, number, target)[..., None]
