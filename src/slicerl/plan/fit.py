"""Judges by estimate whether each worker fits its slice, and finds changes that would make it fit.

The estimates are those that also choose the default sizes. Nothing here imports JAX.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from slicerl.devices.hardware import CHIPS, GIB, SliceType
from slicerl.errors import InputError
from slicerl.learner.sizes import (
    expert_parallel_sizes,
    learner_memory,
    learner_sizes,
    sequence_parallel_sizes,
)
from slicerl.sampler.sizes import sampler_memory, sampler_sizes
from slicerl.worker.job import Job

# A run is refused if its estimate is above this multiple of a chip's memory. Estimates have been up
# to 7% above the TPU compiler's figures.
_MARGIN = 1.3
# The estimate counts at least AdamW's 22 bytes for each weight. A stateless optimiser needs 10.
_MARGIN_FOR_OWN_OPTIMIZER = 2.3
# A remedy must bring the estimate within this share of memory, since it is not compiled.
_REMEDY_SHARE = 0.95


def check_fit(job: Job) -> Iterator[InputError]:
    """Yields an error for each worker that clearly cannot fit. Close calls are left to `plan`."""
    cluster = job.config.cluster
    if not cluster.check_fit or cluster.platform == "cpu":
        return
    if cluster.learner_slice:
        share = _learner_share(job)
        has_adamw = job.config.learner.optimizer is None
        if share > (_MARGIN if has_adamw else _MARGIN_FOR_OWN_OPTIMIZER):
            yield _refusal("The learner", _learner_slice(job), share, learner_remedies(job, share))
    if cluster.rollout_slice:
        kind = _rollout_slice(job)
        share = _sampler_share(job)
        tensor_parallel = sampler_sizes(job, kind.hardware()).mesh.model
        weight_bytes = job.item_bytes * job.architecture.parameters / tensor_parallel
        if share > _MARGIN or weight_bytes > kind.chip.memory:
            yield _refusal("A rollout worker", kind, share, sampler_remedies(job, share))


def _refusal(who: str, kind: SliceType, share: float, remedies: list[str]) -> InputError:
    available = kind.chip.memory * kind.chip.devices / GIB
    change = f"Any one of these would fit: {'; '.join(remedies)}."
    if not remedies:
        change = "No single change would fit. Combine a larger slice, LoRA and shorter sequences."
    return InputError(
        f"{who} cannot fit {kind.name}: by estimate it needs {share * available:.1f} GiB on each "
        f"chip, which has {available:.1f}.",
        f"{change} To try it as it is, set cluster.check_fit to false.",
    )


class _Remedy(NamedTuple):
    """A setting that can save memory, with the values to try, from the least drastic."""

    description: str
    setting: str
    values: Iterable[int | str]


def learner_remedies(job: Job, share: float) -> list[str]:
    """Returns single changes that would fit a learner that needs `share` of a device's memory."""
    kind = _learner_slice(job)
    hardware = kind.hardware(job.config.cluster.learner_slices)
    sizes = learner_sizes(job, hardware)
    microbatches = _halvings(max(sizes.lengths), job.episode_tokens)
    for_experts = _above(sizes.layout.expert_parallel, expert_parallel_sizes(job, sizes.mesh))
    for_rows = _above(sizes.layout.sequence_parallel, sequence_parallel_sizes(hardware, sizes.mesh))
    remedies = [
        _Remedy("a smaller microbatch", "learner.microbatch_tokens", microbatches),
        _Remedy("more chips to a layer's experts", "learner.expert_parallel", for_experts),
        _Remedy("more chips to a row", "learner.sequence_parallel", for_rows),
        _Remedy("activations in host memory", "learner.offload_activations", [True]),
        _Remedy("LoRA", "learner.lora_rank", [16]),
        _more_tensor_parallel("learner.tensor_parallel", sizes.mesh.model),
        _Remedy("a larger slice", "cluster.learner_slice", _larger_slices(kind)),
        _shorter_replies(job),
    ]
    return list(_those_that_fit(job, remedies, _learner_share, share))


def sampler_remedies(job: Job, share: float) -> list[str]:
    """Returns single changes that would fit a sampler that needs `share` of a device's memory."""
    kind = _rollout_slice(job)
    sizes = sampler_sizes(job, kind.hardware())
    ranks = sizes.dp_ranks
    caches = _halvings(sizes.pool_tokens * ranks, sizes.sequence_tokens * ranks)
    remedies = [
        _Remedy("a smaller cache", "sampling.cache_tokens", caches),
        _Remedy("fewer slots", "sampling.slots", _halvings(sizes.slots * ranks, ranks)),
        _more_tensor_parallel("sampling.tensor_parallel", sizes.mesh.model),
        _Remedy("a larger slice", "cluster.rollout_slice", _larger_slices(kind)),
        _shorter_replies(job),
    ]
    return list(_those_that_fit(job, remedies, _sampler_share, share))


def _those_that_fit(
    job: Job, remedies: list[_Remedy], estimate: Callable[[Job], float], share: float
) -> Iterator[str]:
    """Yields each remedy that fits, with its least drastic value that does."""
    # If the compiler found a larger share than the estimate, all estimates are raised to match.
    correction = max(1, share / estimate(job))
    for description, setting, values in remedies:
        for value in values:
            try:
                fits = correction * estimate(_with_setting(job, setting, value)) <= _REMEDY_SHARE
            except InputError:  # The model's shapes do not allow this value.
                continue
            if fits:
                yield f"{description}: --{setting} {str(value).lower()}"
                break


def _with_setting(job: Job, setting: str, value: int | str) -> Job:
    section, name = setting.split(".")
    changed = dataclasses.replace(getattr(job.config, section), **{name: value})
    return dataclasses.replace(job, config=dataclasses.replace(job.config, **{section: changed}))


def _more_tensor_parallel(setting: str, current: int) -> _Remedy:
    return _Remedy("more chips to a layer", setting, _above(current, [2, 4, 8]))


def _shorter_replies(job: Job) -> _Remedy:
    lengths = _halvings(job.config.sampling.max_new_tokens, 16)
    return _Remedy("shorter replies", "sampling.max_new_tokens", lengths)


def _above(current: int, values: list[int]) -> list[int]:
    return [value for value in values if value > current]


def _halvings(value: int, least: int) -> Iterator[int]:
    while value > least:
        value = max(value // 2, least)
        yield value


def _larger_slices(kind: SliceType) -> list[str]:
    """Returns slices with more of the same chips, and then with larger chips, the old v4 last."""
    slices = kind.larger()
    for chip in sorted(CHIPS, key=lambda c: (c.generation == "v4", c.memory * c.devices)):
        if chip.memory > kind.chip.memory:
            slices += SliceType(chip, 0).larger()
    return [larger.name for larger in slices]


def _learner_slice(job: Job) -> SliceType:
    return SliceType.parse(str(job.config.cluster.learner_slice))


def _rollout_slice(job: Job) -> SliceType:
    return SliceType.parse(str(job.config.cluster.rollout_slice))


def _learner_share(job: Job) -> float:
    """Returns the share of a device's memory that the learner needs, by estimate."""
    kind = _learner_slice(job)
    return learner_memory(job, kind.hardware(job.config.cluster.learner_slices)) / kind.chip.memory


def _sampler_share(job: Job) -> float:
    """Returns the share of a device's memory that a sampler needs, by estimate."""
    kind = _rollout_slice(job)
    return sampler_memory(job, kind.hardware()) / kind.chip.memory
