"""What would fit when a worker does not, judged by the estimates that choose the default sizes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from slicerl.devices.hardware import CHIPS, SliceType
from slicerl.errors import InputError
from slicerl.worker.job import Job


class Option(NamedTuple):
    words: str
    setting: str
    values: Iterable[int | str]
    """From the least drastic."""


LORA = Option("LoRA", "learner.lora_rank", (16,))
# An estimate is not a compilation, so a remedy must leave some room.
_FULL = 0.95


def more_chips(setting: str, now: int) -> Option:
    return Option("more chips to a layer", setting, [chips for chips in (2, 4, 8) if chips > now])


def shorter_replies(job: Job) -> Option:
    lengths = halves(job.config.sampling.max_new_tokens, 16)
    return Option("shorter replies", "sampling.max_new_tokens", lengths)


def that_fit(
    job: Job, options: list[Option], estimate: Callable[[Job], float], share: float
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
                yield f"{option.words}: --{option.setting} {str(value).lower()}"
                break


def _changed(job: Job, setting: str, value: int | str) -> Job:
    section, name = setting.split(".")
    changed = dataclasses.replace(getattr(job.config, section), **{name: value})
    return dataclasses.replace(job, config=dataclasses.replace(job.config, **{section: changed}))


def halves(value: int, least: int) -> Iterator[int]:
    while value > least:
        value = max(value // 2, least)
        yield value


def roomier(kind: SliceType) -> Iterator[str]:
    """More of the same chips, and then chips with more memory, the old v4 last."""
    slices = kind.larger()
    for chip in sorted(CHIPS, key=lambda c: (c.generation == "v4", c.memory * c.devices)):
        if chip.memory > kind.chip.memory:
            slices += SliceType(chip, 0).larger()
    return (larger.name for larger in slices)
