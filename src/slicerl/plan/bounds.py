"""Upper bounds on sampled tokens per second, from the chips' peak rates.

They leave out all traffic between chips. Every prompt and reply is taken to be as long as it may
be, so on average a running sequence is halfway through its reply.
"""

import math

from slicerl.devices.hardware import SliceType
from slicerl.kernels.keep import Keep
from slicerl.kernels.paged_blocks import TPU_DECODING
from slicerl.learner.sizes import learner_sizes
from slicerl.model.architecture import Architecture
from slicerl.model.spec import MlpSpec
from slicerl.plan.target import GENERATIONS
from slicerl.sampler.sizes import CacheBytes, SamplerSizes, bytes_per_weight
from slicerl.worker.job import Job

_ATTENTION_MATMULS = 7
"""The least matmuls of attention in training: two forward, and five in one backward kernel."""
_GRID_STEP_SECONDS = 0.35e-6
"""What a step of a kernel's grid is taken to cost, beside its bytes. It has not been measured."""


def learner_bound(job: Job, kind: SliceType) -> float:
    """Returns how many sampled tokens a second the learner could train on at peak FLOP/s."""
    config = job.config
    prompt, reply = full_lengths(job)
    keep = learner_sizes(job, kind.hardware(config.cluster.learner_slices)).layout.keep
    group = job.episodes_per_step / config.sampling.prompts_per_step
    tokens_per_sampled_token = 1 + prompt / (group * reply)
    flops = training_flops(job, keep) * tokens_per_sampled_token
    flops += training_attention_flops(job, keep, prompt + reply / 2)
    peak = kind.chips * config.cluster.learner_slices * GENERATIONS[kind.chip.generation].flops
    return peak / (flops * config.learner.updates_per_step)


def training_flops(job: Job, keep: Keep) -> float:
    """Returns the FLOPs of training on one token, with recomputation and without attention."""
    model = job.architecture
    # The passes are forward, the gradient of the inputs, and that of the weights.
    passes = (2 if job.lora else 3) + job.extra_passes
    layers = 2 * (passes * model.layer_weights() + _recomputed_weights(model, keep))
    # The delta rule reads its state twice, and writes to it once.
    delta_passes = passes + (keep < Keep.ATTENTION)
    deltas = delta_passes * 3 * 2 * sum(delta.state_values for delta in model.deltas)
    head = 2 * (passes + (keep < Keep.LOGITS)) * model.vocab_size * model.hidden
    return layers + deltas + head


def training_attention_flops(job: Job, keep: Keep, context: float) -> float:
    """Returns the FLOPs of attention in training on one token that has this context."""
    matmuls = _ATTENTION_MATMULS + 2 * (keep < Keep.ATTENTION) + 2 * job.extra_passes
    return matmuls * job.architecture.attention_matmul_flops(context)


def sampler_bound(job: Job, sizes: SamplerSizes, kind: SliceType) -> float:
    """Returns how many tokens a second a rollout worker could sample, with its slots or cache full.

    A decode step takes as long as reading the weights and the cache, or as its arithmetic. The
    steps of attention's grid are added to that.
    """
    model = job.architecture
    chip = GENERATIONS[kind.chip.generation]
    prompt, reply = full_lengths(job)
    group = min(job.config.sampling.group_size, sizes.slots)
    cached = prompt / group + reply / 2
    running = min(sizes.slots, sizes.pool_tokens / cached)
    in_window = min(cached, sizes.window or 0)
    if in_window:
        running = min(running, sizes.window_pages * sizes.page_tokens / in_window)

    costs = CacheBytes.of(job, sizes, as_read=True)
    cache_bytes = cached * costs.token + in_window * costs.window_token + 2 * costs.state
    weights = model.layer_weights(running) + model.vocab_size * model.hidden
    read_seconds = (bytes_per_weight(job) * weights + running * cache_bytes) / chip.bandwidth
    decode_seconds = running * model.forward_flops(prompt + reply / 2) / chip.flops
    prefill_seconds = running * 2 * model.layer_weights() * prompt / (group * reply) / chip.flops
    # These are all seconds of one chip. Each chip of a rank takes all steps, which its cores share.
    cores = 2 if chip.chip_config == "megacore" else kind.chip.devices
    steps = attention_steps(job, sizes, math.ceil(running), cached)
    grid_seconds = sizes.mesh.model / cores * steps * _GRID_STEP_SECONDS
    seconds = max(read_seconds, decode_seconds) + grid_seconds + prefill_seconds
    return kind.chips * running / seconds


def attention_steps(job: Job, sizes: SamplerSizes, running: int, cached: float) -> int:
    """Returns a device's grid steps for a token of each sequence, if each reads `cached` tokens."""
    item_bytes = 1 if sizes.quantize_cache else job.item_bytes
    steps = 0
    for attention in job.architecture.attentions:
        kv_heads, group, head_size, _ = sizes.heads(attention)
        heads = kv_heads // sizes.mesh.model, group
        head_bytes = 2 * sizes.page_tokens * head_size * item_bytes
        pages = math.ceil(min(cached, attention.window or cached) / sizes.page_tokens)
        steps += TPU_DECODING.steps(running, pages, heads, sizes.page_tokens, head_bytes)
    return steps


def _recomputed_weights(model: Architecture, keep: Keep) -> float:
    """Returns how many of the layers' weights multiply a token again for the backward pass."""
    gate = up = 0
    for mlp in filter(None, (layer.mlp for layer in model.layers)):
        inputs = model.hidden if isinstance(mlp, MlpSpec) else mlp.chosen * mlp.inputs(model.hidden)
        matrix = mlp.width * inputs
        gate, up = gate + mlp.gated * matrix, up + matrix
    mixers = model.layer_weights() - gate - 2 * up
    return (
        (keep < Keep.PROJECTIONS) * mixers + (keep < Keep.GATE) * gate + (keep < Keep.MATMULS) * up
    )


def full_lengths(job: Job) -> tuple[int, int]:
    """Returns the most tokens of a prompt, and of all the replies of its episode together."""
    sampling = job.config.sampling
    room = job.episode_tokens - sampling.max_prompt_tokens
    return sampling.max_prompt_tokens, min(room, job.max_turns * sampling.max_new_tokens)
