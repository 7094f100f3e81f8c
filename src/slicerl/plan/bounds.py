"""What the upper bounds on tokens per second count. They leave out traffic between chips.

Every prompt and reply is taken to be as long as it may be, so a slot's cache is half full.
"""

import math
import statistics
from typing import NamedTuple

from slicerl.model.architecture import Architecture
from slicerl.worker.job import Job


def layer_weights(model: Architecture) -> int:
    """The entries of all layers' matrices that one token is multiplied with."""
    idle = model.parameters - model.active_parameters
    return sum(map(math.prod, model.layer_matrices())) + model.expert_parameters - idle


def attention_product(model: Architecture) -> int:
    """The FLOPs of one product in attention, over all layers, for one token that sees one other."""
    return 2 * sum(attention.heads * attention.head_dim for attention in model.attentions)


def tokens_seen(model: Architecture, earlier: float) -> float:
    """How many of so many tokens attention sees, as a mean over its layers."""
    return statistics.fmean(min(earlier, layer.window or earlier) for layer in model.attentions)


def delta_flops(model: Architecture) -> int:
    """Of all layers, for one token. It reads the memory twice, and writes to it once."""
    return 3 * 2 * sum(delta.state_values for delta in model.deltas)


def full_lengths(job: Job) -> tuple[int, int]:
    """Of a prompt, and of all its replies."""
    sampling = job.config.sampling
    room = job.episode_tokens - sampling.max_prompt_tokens
    return sampling.max_prompt_tokens, min(room, job.max_turns * sampling.max_new_tokens)


# Part: What is published of each TPU generation.


class ChipSpec(NamedTuple):
    """`flops` and `bandwidth` are Google's peaks for one chip, in bfloat16 FLOP/s and bytes/s."""

    topology_name: str
    flops: float
    bandwidth: float
    chip_config: str = "default"


GENERATIONS = {
    "v4": ChipSpec("v4", 275e12, 1200e9, "megacore"),
    "v5litepod": ChipSpec("v5e", 197e12, 819e9),
    "v5p": ChipSpec("v5p", 459e12, 2765e9, "megacore"),
    "v6e": ChipSpec("v6e", 918e12, 1638e9),
    "v7x": ChipSpec("tpu7x", 2307e12, 7380e9),
}
