"""Turns running out of device memory into an error with a cause and a remedy."""

import contextlib
import re
from collections.abc import Iterator
from typing import Literal

from slicerl.errors import InputError, RunError

type Role = Literal["learner", "sampler"]

# XLA gives the same status to a kernel that overflows a core's own memory, and a bucket to a quota.
_OUT_OF_MEMORY = re.compile(
    r"(?!.*\b(?:vmem|smem|shared memory))"
    r".*(?:RESOURCE_EXHAUSTED.*(?:memory|allocat)|CUDA_ERROR_OUT_OF_MEMORY|_ALLOC_FAILED)",
    re.IGNORECASE,
)
_REMEDIES = {
    "learner": "Set learner.keep_activations to inputs, and lower learner.microbatch_tokens. If "
    "that is not enough, use learner.lora_rank or shorter sequences.",
    "sampler": "Lower sampling.cache_tokens or sampling.slots.",
}


@contextlib.contextmanager
def explaining_memory(role: Role, doing: str, *, shares_devices: bool = False) -> Iterator[None]:
    """Raises a RunError if the block runs out of device memory. Trying again would not help."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        said = str(error).strip().partition("\n")[0]
        if not _OUT_OF_MEMORY.match(said):
            raise
        remedy = _REMEDIES[role]
        if shares_devices and role == "learner":
            remedy += " A lower sampling.cache_tokens also leaves it more room."
        raise RunError(
            f"The {role} ran out of device memory in `{doing}`: {said[:300]}\n"
            f"  Fix: {remedy} Check that no other program uses the devices."
        ) from None
