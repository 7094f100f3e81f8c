"""The learner's bound and remedies."""

from slicerl.devices.hardware import GIB, SliceType
from slicerl.learner.sizes import (
    LearnerSizes,
    expert_parallel_sizes,
    learner_memory,
    sequence_parallel_sizes,
)
from slicerl.model.spec import MlpSpec
from slicerl.plan.bounds import (
    GENERATIONS,
    attention_product,
    delta_flops,
    full_lengths,
    layer_weights,
    tokens_seen,
)
from slicerl.plan.remedies import (
    LORA,
    Option,
    halves,
    more_chips,
    roomier,
    shorter_replies,
    that_fit,
)
from slicerl.worker.job import Job

SPLASH_PRODUCTS = 11
"""Two forward, two recomputed, four for keys and values, and three for queries."""


def learner_facts(sizes: dict[str, int]) -> dict[str, str]:
    """The worker's sizes, for people to read."""
    sharing = sizes["sequence_parallel"]
    on_a_chip = sizes["microbatch_tokens"] // sharing
    offloaded = f"true: {sizes['offloaded_bytes_per_chip'] / GIB:.2f} GiB of host memory per chip"
    facts = {
        "microbatch": "{microbatch_rows:,} x {microbatch_tokens:,} tokens".format(**sizes),
        "sequence_parallel": f"{sharing}: {on_a_chip:,} tokens to a chip",
        "offload_activations": offloaded if sizes["offload_activations"] else "false",
    }
    if sizes["expert_parallel"] > 1:
        facts["expert_parallel"] = str(sizes["expert_parallel"])
    return facts


def learner_bound(job: Job, kind: SliceType) -> float:
    model = job.architecture
    config = job.config
    prompt, reply = full_lengths(job)
    reference = job.has_reference
    # Forward, recomputed, and the gradients of inputs and of weights.
    passes = (3 if job.lora else 4) + reference
    dense = [layer.mlp for layer in model.layers if isinstance(layer.mlp, MlpSpec)]
    not_recomputed = sum(model.hidden * mlp.width for mlp in dense)
    layers = 2 * (passes * layer_weights(model) - not_recomputed) + passes * delta_flops(model)
    head = 2 * passes * model.vocab_size * model.hidden
    seen = tokens_seen(model, prompt + reply / 2)
    attention = (SPLASH_PRODUCTS + 2 * reference) * attention_product(model) * seen
    group = job.episodes_per_step / config.sampling.prompts_per_step
    tokens_per_sampled_one = 1 + prompt / (group * reply)
    flops = (layers + head) * tokens_per_sampled_one + attention
    peak = kind.chips * config.cluster.learner_slices * GENERATIONS[kind.chip.generation].flops
    return peak / (flops * config.learner.updates_per_step)


def learner_remedies(job: Job, sizes: LearnerSizes, kind: SliceType, share: float) -> list[str]:
    microbatches = halves(max(sizes.lengths), job.episode_tokens)
    sharing = sequence_parallel_sizes(kind.hardware(job.config.cluster.learner_slices), sizes.mesh)
    more_sharing = [chips for chips in sharing if chips > sizes.layout.sequence_parallel]
    pools = [
        size
        for size in expert_parallel_sizes(job, sizes.mesh)
        if size > sizes.layout.expert_parallel
    ]
    options = [
        Option("a smaller microbatch", "learner.microbatch_tokens", microbatches),
        Option("more chips to a layer's experts", "learner.expert_parallel", pools),
        Option("more chips to a row", "learner.sequence_parallel", more_sharing),
        Option("activations in host memory", "learner.offload_activations", [True]),
        LORA,
        more_chips("learner.tensor_parallel", sizes.mesh.model),
        Option("a larger slice", "cluster.learner_slice", roomier(kind)),
        shorter_replies(job),
    ]
    return list(that_fit(job, options, _learner_share, share))


def _learner_share(job: Job) -> float:
    cluster = job.config.cluster
    kind = SliceType.parse(str(cluster.learner_slice))
    return learner_memory(job, kind.hardware(cluster.learner_slices)) / kind.chip.memory
