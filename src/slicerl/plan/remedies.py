"""What would fit when a worker does not, judged by the estimates that choose the default sizes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from slicerl.devices.hardware import CHIPS, SliceType
from slicerl.errors import InputError
from slicerl.learner.sizes import LearnerSizes, learner_memory
from slicerl.sampler.sizes import SamplerSizes, sampler_memory
from slicerl.worker.job import Job


class _Option(NamedTuple):
    words: str
    setting: str
    values: Iterable[int | str]
    """From the least drastic."""


_LORA = _Option("LoRA", "learner.lora_rank", (16,))
# An estimate is not a compilation, so a remedy must leave some room.
_FULL = 0.95


def learner_remedies(job: Job, sizes: LearnerSizes, kind: SliceType, share: float) -> list[str]:
    microbatches = _halves(max(sizes.lengths), job.episode_tokens)
    options = [
        _Option("a smaller microbatch", "learner.microbatch_tokens", microbatches),
        _LORA,
        _more_chips("learner.tensor_parallel", sizes.mesh.model),
        _Option("a larger slice", "cluster.learner_slice", _roomier(kind)),
        _shorter_replies(job),
    ]
    return list(_that_fit(job, options, _learner_share, share))


def sampler_remedies(job: Job, sizes: SamplerSizes, kind: SliceType, share: float) -> list[str]:
    slots = _halves(sizes.slots * sizes.dp_ranks, sizes.dp_ranks)
    options = [
        _Option("fewer slots", "sampling.slots", slots),
        _LORA,
        _more_chips("sampling.tensor_parallel", sizes.mesh.model),
        _Option("a larger slice", "cluster.rollout_slice", _roomier(kind)),
        _shorter_replies(job),
    ]
    return list(_that_fit(job, options, _sampler_share, share))


def _learner_share(job: Job) -> float:
    cluster = job.config.cluster
    kind = SliceType.parse(str(cluster.learner_slice))
    return learner_memory(job, kind.hardware(cluster.learner_slices)) / kind.chip.memory


def _sampler_share(job: Job) -> float:
    kind = SliceType.parse(str(job.config.cluster.rollout_slice))
    return sampler_memory(job, kind.hardware()) / kind.chip.memory


def _more_chips(setting: str, now: int) -> _Option:
    return _Option("more chips to a layer", setting, [chips for chips in (2, 4, 8) if chips > now])


def _shorter_replies(job: Job) -> _Option:
    lengths = _halves(job.config.sampling.max_new_tokens, 16)
    return _Option("shorter replies", "sampling.max_new_tokens", lengths)


def _that_fit(
    job: Job, options: list[_Option], estimate: Callable[[Job], float], share: float
) -> Iterator[str]:
    """`share` of a device is what the job needs. An estimate that fell short is raised to match."""
    correction = max(1, share / estimate(job))
    for option in options:
        for value in option.values:
            try:
                fits = correction * estimate(_changed(job, option.setting, value)) <= _FULL
            except InputError:  # The model's shapes do not allow this value.
                continue
            if fits:
                yield f"{option.words}: --{option.setting} {value}"
                break


def _changed(job: Job, setting: str, value: int | str) -> Job:
    section, name = setting.split(".")
    changed = dataclasses.replace(getattr(job.config, section), **{name: value})
    return dataclasses.replace(job, config=dataclasses.replace(job.config, **{section: changed}))


def _halves(value: int, least: int) -> Iterator[int]:
    while value > least:
        value = max(value // 2, least)
        yield value


def _roomier(kind: SliceType) -> Iterator[str]:
    """More of the same chips, and then chips with more memory, the old v4 last."""
    slices = kind.larger()
    for chip in sorted(CHIPS, key=lambda c: (c.generation == "v4", c.memory * c.devices)):
        if chip.memory > kind.chip.memory:
            slices += SliceType(chip, 0).larger()
    return (roomier.name for roomier in slices)
