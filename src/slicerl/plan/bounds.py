"""Upper bounds on sampled tokens per second, from the chips' peak rates.

They leave out all traffic between chips. Every prompt and reply is taken to be as long as it may
be, so on average a running sequence is halfway through its reply.
"""

from slicerl.devices.hardware import SliceType
from slicerl.model.spec import MlpSpec
from slicerl.plan.target import GENERATIONS
from slicerl.sampler.sizes import CacheBytes, SamplerSizes
from slicerl.worker.job import Job

SPLASH_MATMULS = 11
"""The matmuls of splash attention in a training step: two forward, two recomputed, four for the
gradients of keys and values, and three for that of the queries."""


def learner_bound(job: Job, kind: SliceType) -> float:
    """Returns how many sampled tokens a second the learner could train on at peak FLOP/s."""
    model = job.architecture
    config = job.config
    prompt, reply = _full_lengths(job)
    # The passes are forward, recomputed, the gradient of the inputs, and that of the weights.
    passes = (3 if job.lora else 4) + job.has_reference
    dense_mlps = [layer.mlp for layer in model.layers if isinstance(layer.mlp, MlpSpec)]
    not_recomputed = sum(model.hidden * mlp.width for mlp in dense_mlps)
    layers = 2 * (passes * model.layer_weights() - not_recomputed)
    # The delta rule reads its state twice, and writes to it once.
    deltas = passes * 3 * 2 * sum(delta.state_values for delta in model.deltas)
    head = 2 * passes * model.vocab_size * model.hidden
    attention_matmuls = SPLASH_MATMULS + 2 * job.has_reference
    attention = attention_matmuls * model.attention_matmul_flops(prompt + reply / 2)

    group = job.episodes_per_step / config.sampling.prompts_per_step
    tokens_per_sampled_token = 1 + prompt / (group * reply)
    flops = (layers + deltas + head) * tokens_per_sampled_token + attention
    peak = kind.chips * config.cluster.learner_slices * GENERATIONS[kind.chip.generation].flops
    return peak / (flops * config.learner.updates_per_step)


def sampler_bound(job: Job, sizes: SamplerSizes, kind: SliceType) -> float:
    """Returns how many tokens a second a rollout worker could sample, with its slots or cache full.

    A decode step takes as long as reading the weights and the cache, or as its arithmetic.
    """
    model = job.architecture
    chip = GENERATIONS[kind.chip.generation]
    prompt, reply = _full_lengths(job)
    group = min(job.config.sampling.group_size, sizes.slots)
    cached = prompt / group + reply / 2
    running = min(sizes.slots, sizes.pool_tokens / cached)
    in_window = min(cached, sizes.window or 0)
    if in_window:
        running = min(running, sizes.window_pages * sizes.page_tokens / in_window)

    costs = CacheBytes.of(job, sizes)
    cache_bytes = cached * costs.token + in_window * costs.window_token + 2 * costs.state
    weight_bytes = job.item_bytes * (model.layer_weights(running) + model.vocab_size * model.hidden)
    read_seconds = (weight_bytes + running * cache_bytes) / chip.bandwidth
    decode_seconds = running * model.forward_flops(prompt + reply / 2) / chip.flops
    prefill_seconds = running * 2 * model.layer_weights() * prompt / (group * reply) / chip.flops
    return kind.chips * running / (max(read_seconds, decode_seconds) + prefill_seconds)


def _full_lengths(job: Job) -> tuple[int, int]:
    """Returns the most tokens of a prompt, and of all the replies of its episode together."""
    sampling = job.config.sampling
    room = job.episode_tokens - sampling.max_prompt_tokens
    return sampling.max_prompt_tokens, min(room, job.max_turns * sampling.max_new_tokens)
