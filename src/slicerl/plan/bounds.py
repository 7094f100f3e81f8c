"""Upper bounds on sampled tokens per second, from a chip's peak rates. They leave out all traffic between chips.

Every prompt and reply is taken to be as long as it may be, so a slot's cache is half full on average.
"""

import math

from slicerl.devices.hardware import SliceType
from slicerl.model.architecture import Architecture
from slicerl.plan.target import GENERATIONS
from slicerl.sampler.sizes import SamplerSizes, cache_bytes_per_token, item_bytes
from slicerl.worker.job import Job

# Products in splash attention: two forward, two recomputed, four for keys and values, and three for queries.
SPLASH_PRODUCTS = 11


def layer_weights(model: Architecture) -> int:
    """The entries of all layers' matrices."""
    return sum(
        math.prod(shape)
        for name, shape in model.tensor_shapes().items()
        if name.endswith("_proj.weight")
    )


def attention_product(model: Architecture) -> int:
    """The FLOPs of one product in attention, over all layers, for one token that sees one other."""
    return 2 * model.layers * model.heads * model.head_dim


def learner_bound(job: Job, kind: SliceType) -> float:
    model, config = job.architecture, job.config.learner
    prompt, reply = _lengths(job)
    reference = bool(config.kl_coef)
    # Forward, recomputed, and the gradients of inputs and of weights. A layer's last product is not recomputed.
    passes = (3 if job.lora else 4) + reference
    layers = 2 * (passes * layer_weights(model) - model.layers * model.hidden * model.intermediate)
    head = 2 * passes * model.vocab_size * model.hidden
    attention = (SPLASH_PRODUCTS + 2 * reference) * attention_product(model) * (prompt + reply / 2)
    flops = (layers + head) * (1 + prompt / (job.config.sampling.group_size * reply)) + attention
    chips = kind.chips * job.config.cluster.learner_slices
    return chips * GENERATIONS[kind.chip.generation].flops / (flops * config.updates_per_step)


def sampler_bound(job: Job, sizes: SamplerSizes, kind: SliceType) -> float:
    """For one worker with every slot busy. A step is bound by reading weights and live cache, or by arithmetic."""
    model, chip = job.architecture, GENERATIONS[kind.chip.generation]
    prompt, reply = _lengths(job)
    weights = layer_weights(model) + model.vocab_size * model.hidden
    live = sizes.slots * (prompt / sizes.fanout + reply / 2)
    read = item_bytes(job) * weights + live * cache_bytes_per_token(job)
    decode = sizes.slots * 2 * (weights + attention_product(model) * (prompt + reply / 2))
    prefill = sizes.slots * 2 * layer_weights(model) * prompt / (sizes.fanout * reply)
    chip_seconds = max(read / chip.bandwidth, decode / chip.flops) + prefill / chip.flops
    return kind.chips * sizes.slots / chip_seconds


def _lengths(job: Job) -> tuple[int, int]:
    sampling = job.config.sampling
    room = job.episode_tokens - sampling.max_prompt_tokens
    return sampling.max_prompt_tokens, min(room, job.max_turns * sampling.max_new_tokens)
