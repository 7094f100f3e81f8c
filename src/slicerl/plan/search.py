"""Ranks the slices and numbers of workers of one TPU generation by what a run would cost.

A formula sifts all combinations, and the scheduler then plays the most promising. Memory is judged
by estimate, so nothing is lowered or compiled.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from slicerl.devices.hardware import CHIPS, Chip, SliceType
from slicerl.errors import InputError
from slicerl.learner.sizes import learner_memory
from slicerl.plan.bounds import full_lengths
from slicerl.plan.forecast import (
    Assumptions,
    Forecast,
    checkpoint_bytes,
    checkpoint_line,
    episodes_under_way,
    make_forecast,
    rented_chips,
    rounded,
)
from slicerl.plan.simulation import episodes_played
from slicerl.plan.timing import SamplerTime, training_time, transfer_seconds
from slicerl.sampler.sizes import sampler_memory
from slicerl.worker.job import Job

_MEMORY_SHARE = 0.9
"""The part of a chip's memory that an estimate may take, since it is not compiled."""
_SLICE_SIZES = 4
"""How many sizes of slice are tried for each worker, from the smallest that fits."""
_WORKERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_OF_EACH_KIND = 6
"""The most options that are played for being cheap, and the most for being fast."""
_FASTER = 0.8
"""A dearer option is worth playing if its step takes at most this part of a cheaper one's."""
_MOST_EPISODES = 100_000
"""No further option is played after this many episodes, so that a search takes under a minute."""


class _Candidate(NamedTuple):
    job: Job
    rough_seconds: float


@dataclass(frozen=True)
class RankedSlices:
    """The options that a search found, cheapest first."""

    options: list[Forecast]

    def as_json(self) -> dict[str, object]:
        return {
            "modelled": True,
            "checkpoint_bytes": checkpoint_bytes(self.options[0].job),
            "options": [_choices(option.job) | option.as_json() for option in self.options],
        }

    def as_text(self) -> str:
        cheapest = self.options[0]
        job = cheapest.job
        total = "cost" if "cost" in cheapest.ranges else "chip_hours"
        rows = [["learner", "workers", "learner busy", "seconds a step", "hours", "chip-hours"]]
        rows[0] += ["cost"] * (total == "cost")
        for option in self.options:
            cluster = option.job.config.cluster
            workers = f"{cluster.rollout_workers} x {cluster.rollout_slice}"
            learners = f"{cluster.learner_slices} x " * (cluster.learner_slices > 1)
            figures = [
                option.with_range(name) if name in ("hours", total) else rounded(figure)
                for name, figure in option.figures.items()
                if figure is not None
            ]
            slices = f"{learners}{cluster.learner_slice}", workers if cluster.rollout_slice else "-"
            rows.append([*slices, f"{option.learner_busy:.0%}", *figures])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        flags = [f"--cluster.{name} {value}" for name, value in _choices(job).items() if value]
        lines = [
            f"{job.source.name}: {job.config.steps:,} steps, cheapest first (modelled)",
            checkpoint_line(job),
            "",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
            "",
            *cheapest.assumed.describe(job),
            "",
            "Memory was only estimated. To check the cheapest, plan again with these for --search:",
            f"  {' '.join(flags)}",
        ]
        return "\n".join(lines)


def rank_options(job: Job, generation: str, assumed: Assumptions) -> RankedSlices:
    """Returns the cheapest ways to run a job, and faster ones. Slices that it names are ignored."""
    candidates = _candidates(job, _chip_named(generation), assumed.lengths(job))
    options, played = [], 0
    for candidate in _most_promising(list(candidates)):
        options.append(make_forecast(candidate, assumed))
        played += episodes_played(candidate)
        if played > _MOST_EPISODES:
            break
    return RankedSlices(sorted(options, key=lambda it: it.step_seconds * rented_chips(it.job)))


def _chip_named(generation: str) -> Chip:
    try:
        return SliceType.parse(f"{generation}-8").chip
    except InputError:
        names = ", ".join(chip.generation for chip in CHIPS)
        cause = f"--search is {generation!r}, which is not a TPU generation."
        raise InputError(cause, f"Use one of {names}.") from None


def _candidates(job: Job, chip: Chip, lengths: list[int]) -> Iterator[_Candidate]:
    """Yields the combinations that fit, and that the batch can fill."""
    slices = job.config.cluster.learner_slices
    learners = _that_fit("the learner", chip, lambda it: learner_memory(job, it.hardware(slices)))
    rollouts = [] if job.is_supervised else list(_rollouts(job, chip))
    for learner in learners:
        training = training_time(job, learner, lengths)
        if training.microbatches < 1 and learner != learners[0]:
            return
        if job.is_supervised:
            alone = _with_cluster(job, learner_slice=learner.name, rollout_slice=None)
            yield _Candidate(alone, training.seconds)
        for sampling, rollout, time in rollouts:
            transfer = transfer_seconds(job, learner, rollout, time.sizes.mesh.model)
            seconds = _rough_seconds(sampling, time, lengths, training.seconds, transfer)
            yield _Candidate(_with_cluster(sampling, learner_slice=learner.name), seconds)


def _rollouts(job: Job, chip: Chip) -> Iterator[tuple[Job, SliceType, SamplerTime]]:
    """Yields the job with each slice and number of workers whose slots the batch can fill.

    One worker on the smallest slice is always among them, since a run cannot do with less.
    """
    single = _with_cluster(job, rollout_workers=1)
    kinds = _that_fit("a rollout worker", chip, lambda it: sampler_memory(single, it.hardware()))
    for kind, workers in itertools.product(kinds, _WORKERS):
        if workers > job.config.sampling.prompts_per_step:
            continue
        changed = _with_cluster(job, rollout_slice=kind.name, rollout_workers=workers)
        time = SamplerTime(changed, kind)
        slots = workers * time.sizes.dp_ranks * time.sizes.slots
        if slots <= episodes_under_way(job) or (kind, workers) == (kinds[0], 1):
            yield changed, kind, time


def _that_fit(who: str, chip: Chip, memory: Callable[[SliceType], float]) -> list[SliceType]:
    """Returns the smallest slices on which a worker's estimated `memory` fits."""
    kinds = [SliceType(chip, chips) for chips in chip.topologies() if chips.bit_count() == 1]
    fitting: list[SliceType] = []
    errors = []
    for kind in kinds:
        try:
            if memory(kind) <= _MEMORY_SHARE * chip.memory:
                fitting.append(kind)
        except InputError as error:  # A setting does not allow this number of chips.
            errors.append(error)
        if len(fitting) == _SLICE_SIZES:
            break
    if len(errors) == len(kinds):
        raise errors[-1]
    if not fitting:
        raise InputError(
            f"By estimate, {who} fits no {chip.generation} slice with a tenth of its memory free.",
            "Search a generation with more memory, such as v5p, or use LoRA or shorter sequences.",
        )
    return fitting


def _rough_seconds(
    job: Job, time: SamplerTime, lengths: list[int], training: float, transfer: float
) -> float:
    """Returns about how long a step takes, if every rank ran a steady number of sequences.

    More sequences sample a step's tokens sooner, but slow down its longest reply.
    """
    sizes, sampling = time.sizes, job.config.sampling
    prompt, _ = full_lengths(job)
    ranks = job.rollout_workers * sizes.dp_ranks
    # Long replies run for longer, so they count for more among the running ones.
    cached = prompt / sampling.group_size + fmean(lengths, weights=lengths) / 2
    most = max(1, min(sizes.slots, int(sizes.pool_tokens / cached)))
    prefill = sampling.prompts_per_step * time.prefill(0, prompt)
    tokens, longest = sum(lengths), max(lengths)

    def seconds(running: int) -> float:
        token = time.decode(running, running * cached)
        all_replies = (tokens * token / running + prefill) / ranks
        round_trip = longest * token + training + transfer
        return max(all_replies, training, round_trip / (job.config.replay.max_lag + 1))

    return min(seconds(math.ceil(most * 0.8**fewer)) for fewer in range(24))


def _most_promising(candidates: list[_Candidate]) -> list[Job]:
    """Returns the cheapest candidates in turn with ever faster ones, each the cheapest so fast."""
    ranked = sorted(candidates, key=lambda it: it.rough_seconds * rented_chips(it.job))
    faster = [0]
    for index, candidate in enumerate(ranked):
        if candidate.rough_seconds <= _FASTER * ranked[faster[-1]].rough_seconds:
            faster.append(index)
    in_turn = itertools.zip_longest(range(len(ranked))[:_OF_EACH_KIND], faster[:_OF_EACH_KIND])
    chosen = dict.fromkeys(itertools.chain.from_iterable(in_turn))
    return [ranked[index].job for index in chosen if index is not None]


def _choices(job: Job) -> dict[str, object]:
    cluster = job.config.cluster
    return {
        "learner_slice": cluster.learner_slice,
        "rollout_slice": cluster.rollout_slice,
        "rollout_workers": cluster.rollout_workers if cluster.rollout_slice else 0,
    }


def _with_cluster(job: Job, **settings: Any) -> Job:
    cluster = dataclasses.replace(job.config.cluster, **settings)
    return dataclasses.replace(job, config=dataclasses.replace(job.config, cluster=cluster))
