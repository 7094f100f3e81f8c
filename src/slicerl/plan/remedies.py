"""What would fit when a worker does not, judged by the estimates that choose the default sizes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from slicerl.devices.hardware import CHIPS, SliceType
from slicerl.errors import InputError
from slicerl.learner.sizes import LearnerSizes, learner_memory, learner_sizes
from slicerl.sampler.sizes import SamplerSizes, sampler_memory, sampler_sizes
from slicerl.worker.job import Job

type _Estimate = Callable[[Job], float]
"""The share of a device's memory that a job needs."""
type _Option = tuple[str, str, Iterable[Any]]
"""A remedy in words, its setting, and the values to try, from the least drastic."""

_LORA: _Option = ("LoRA", "learner.lora_rank", (16,))
# An estimate is not a compilation, so a remedy must leave some room.
_FULL = 0.95


def learner_remedies(job: Job, sizes: LearnerSizes, kind: SliceType, share: float) -> list[str]:
    def estimate(job: Job) -> float:
        cluster = job.config.cluster
        kind = SliceType.parse(str(cluster.learner_slice))
        return (
            learner_memory(job, learner_sizes(job, kind.hardware(cluster.learner_slices)))
            / kind.chip.memory
        )

    options: list[_Option] = [
        (
            "a smaller microbatch",
            "learner.microbatch_tokens",
            _halves(max(sizes.lengths), job.episode_tokens),
        ),
        _LORA,
        (
            "more chips to a layer",
            "learner.tensor_parallel",
            (n for n in (2, 4, 8) if n > sizes.mesh.model),
        ),
        ("a larger slice", "cluster.learner_slice", _roomier(kind)),
        (
            "shorter replies",
            "sampling.max_new_tokens",
            _halves(job.config.sampling.max_new_tokens, 16),
        ),
    ]
    return list(_that_fit(job, options, estimate, share))


def sampler_remedies(job: Job, sizes: SamplerSizes, kind: SliceType, share: float) -> list[str]:
    def estimate(job: Job) -> float:
        kind = SliceType.parse(str(job.config.cluster.rollout_slice))
        return sampler_memory(job, sampler_sizes(job, kind.hardware())) / kind.chip.memory

    options: list[_Option] = [
        ("fewer slots", "sampling.slots", _halves(sizes.slots * sizes.banks, sizes.banks)),
        _LORA,
        (
            "more chips to a layer",
            "sampling.tensor_parallel",
            (n for n in (2, 4, 8) if n > sizes.mesh.model),
        ),
        ("a larger slice", "cluster.rollout_slice", _roomier(kind)),
        (
            "shorter replies",
            "sampling.max_new_tokens",
            _halves(job.config.sampling.max_new_tokens, 16),
        ),
    ]
    return list(_that_fit(job, options, estimate, share))


def _that_fit(job: Job, options: list[_Option], estimate: _Estimate, share: float) -> Iterator[str]:
    """`share` is what the job was found to need. If the estimate fell short of that, it is raised to match."""
    correction = max(1, share / estimate(job))
    for words, setting, values in options:
        for value in values:
            try:
                fits = correction * estimate(_changed(job, setting, value)) <= _FULL
            except InputError:  # The model's shapes do not allow this value.
                continue
            if fits:
                yield f"{words}: --{setting} {value}"
                break


def _changed(job: Job, setting: str, value: Any) -> Job:
    section, name = setting.split(".")
    changed = dataclasses.replace(getattr(job.config, section), **{name: value})
    return dataclasses.replace(job, config=dataclasses.replace(job.config, **{section: changed}))


def _halves(value: int, least: int) -> Iterator[int]:
    while value > least:
        value = max(value // 2, least)
        yield value


def _roomier(kind: SliceType) -> Iterator[str]:
    """More of the same chips, and then chips with more memory."""
    yield from (larger.name for larger in kind.larger())
    for chip in sorted(
        CHIPS, key=lambda chip: (chip.generation == "v4", chip.memory * chip.devices)
    ):
        if chip.memory > kind.chip.memory:
            yield from (other.name for other in SliceType(chip, 0).larger())
