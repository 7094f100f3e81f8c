"""What the upper bounds on tokens per second count. They leave out traffic between chips.

Every prompt and reply is taken to be as long as it may be, so a slot's cache is half full.
"""

import math

from slicerl.model.architecture import Architecture
from slicerl.worker.job import Job


def layer_weights(model: Architecture) -> int:
    """The entries of all layers' matrices."""
    return sum(map(math.prod, model.layer_matrices()))


def attention_product(model: Architecture) -> int:
    """The FLOPs of one product in attention, over all layers, for one token that sees one other."""
    return 2 * sum(layer.attention.heads * layer.attention.head_dim for layer in model.layers)


def full_lengths(job: Job) -> tuple[int, int]:
    """Of a prompt, and of all its replies."""
    sampling = job.config.sampling
    room = job.episode_tokens - sampling.max_prompt_tokens
    return sampling.max_prompt_tokens, min(room, job.max_turns * sampling.max_new_tokens)
