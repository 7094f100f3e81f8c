"""Upper bounds on sampled tokens per second, from a chip's peak rates. Traffic is left out.

Every prompt and reply is taken to be as long as it may be, so a slot's cache is half full.
"""

import math

from slicerl.devices.hardware import SliceType
from slicerl.model.architecture import Architecture
from slicerl.plan.target import GENERATIONS
from slicerl.sampler.sizes import SamplerSizes, cache_bytes_per_token
from slicerl.worker.job import Job

SPLASH_PRODUCTS = 11
"""Two forward, two recomputed, four for keys and values, and three for queries."""


def layer_weights(model: Architecture) -> int:
    """The entries of all layers' matrices."""
    return sum(map(math.prod, model.layer_matrices()))


def attention_product(model: Architecture) -> int:
    """The FLOPs of one product in attention, over all layers, for one token that sees one other."""
    return 2 * sum(layer.attention.heads * layer.attention.head_dim for layer in model.layers)


def learner_bound(job: Job, kind: SliceType) -> float:
    model = job.architecture
    config = job.config
    prompt, reply = _lengths(job)
    reference = bool(config.learner.kl_coef)
    # Forward, recomputed, and the gradients of inputs and of weights.
    passes = (3 if job.lora else 4) + reference
    not_recomputed = sum(model.hidden * layer.mlp.width for layer in model.layers)
    layers = 2 * (passes * layer_weights(model) - not_recomputed)
    head = 2 * passes * model.vocab_size * model.hidden
    attention = (SPLASH_PRODUCTS + 2 * reference) * attention_product(model) * (prompt + reply / 2)
    tokens_per_sampled_one = 1 + prompt / (config.sampling.group_size * reply)
    flops = (layers + head) * tokens_per_sampled_one + attention
    peak = kind.chips * config.cluster.learner_slices * GENERATIONS[kind.chip.generation].flops
    return peak / (flops * config.learner.updates_per_step)


def sampler_bound(job: Job, sizes: SamplerSizes, kind: SliceType) -> float:
    """For a worker with every slot busy. A step waits for weights and cache, or for arithmetic."""
    model = job.architecture
    chip = GENERATIONS[kind.chip.generation]
    prompt, reply = _lengths(job)
    weights = layer_weights(model) + model.vocab_size * model.hidden
    live = sizes.slots * (prompt / sizes.fanout + reply / 2)
    read = job.item_bytes * weights + live * cache_bytes_per_token(job, sizes)
    decode = sizes.slots * 2 * (weights + attention_product(model) * (prompt + reply / 2))
    prefill = sizes.slots * 2 * layer_weights(model) * prompt / (sizes.fanout * reply)
    chip_seconds = max(read / chip.bandwidth, decode / chip.flops) + prefill / chip.flops
    return kind.chips * sizes.slots / chip_seconds


def _lengths(job: Job) -> tuple[int, int]:
    """Of a prompt, and of all its replies."""
    sampling = job.config.sampling
    room = job.episode_tokens - sampling.max_prompt_tokens
    return sampling.max_prompt_tokens, min(room, job.max_turns * sampling.max_new_tokens)
