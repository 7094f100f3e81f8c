"""Models a run's time and cost on the slices that it names, and presents them as text or JSON."""

import dataclasses
import math
from dataclasses import dataclass

from slicerl.devices.hardware import SliceType
from slicerl.errors import InputError, raise_all
from slicerl.plan import simulation
from slicerl.plan.bounds import full_lengths
from slicerl.plan.timing import (
    EFFICIENCIES,
    SamplerTime,
    TrainingTime,
    training_time,
    transfer_seconds,
)
from slicerl.worker.job import Job

_SPEEDS = (1.5, 0.5)
"""The ends of the range: every rate is this many times what the model takes it to be."""
_USUAL_REPLY = 0.25
"""The median reply if none is given, as a part of the longest."""
_CHECKPOINT_BYTES_PER_PARAMETER = 12
"""A weight and AdamW's two moments, in float32."""


@dataclass(frozen=True)
class Assumptions:
    """What a forecast needs to know, and no setting says."""

    reply_tokens: int
    """The median reply. With several turns, it is all of an episode's replies together."""
    price_per_chip_hour: float | None = None

    @staticmethod
    def of(job: Job, reply_tokens: int | None, price: float | None) -> "Assumptions":
        """Checks the values of the flags, and raises `InputError` for each that is wrong."""
        _, longest = full_lengths(job)
        errors = []
        if reply_tokens is not None and not 1 <= reply_tokens <= longest:
            cause = f"--reply-tokens is {reply_tokens:,}, but a reply has 1 to {longest:,} tokens."
            remedy = "Give the median reply's length. For more, raise sampling.max_new_tokens."
            errors.append(InputError(cause, remedy))
        if price is not None and not 0 <= price < math.inf:
            cause = f"--price-per-chip-hour is {price:g}, which is no price."
            errors.append(InputError(cause, "Give what one chip costs for an hour, such as 2.7."))
        if job.config.epochs is not None:
            cause = (
                "With epochs, the number of steps depends on the data, which plan does not read."
            )
            remedy = "Add --epochs null --steps N. `slicerl check` says how many steps there are."
            errors.append(InputError(cause, remedy))
        raise_all(errors)
        if job.config.sampling.ignore_eos:
            return Assumptions(longest, price)
        return Assumptions(reply_tokens or math.ceil(_USUAL_REPLY * longest), price)

    def lengths(self, job: Job) -> list[int]:
        """Returns the lengths of one step's replies."""
        _, longest = full_lengths(job)
        if job.config.sampling.ignore_eos:
            return [longest] * job.episodes_per_step
        return simulation.long_tailed(job.episodes_per_step, self.reply_tokens, longest)

    def as_json(self) -> dict[str, object]:
        return {**dataclasses.asdict(self), "efficiencies": EFFICIENCIES}

    def describe(self, job: Job) -> list[str]:
        prompt, longest = full_lengths(job)
        shares = ", ".join(f"{part} {share:.0%}" for part, share in EFFICIENCIES.items())
        return [
            "All of this is modelled, and none of it was measured on a TPU. It assumes:",
            f"  prompts of {prompt:,} tokens, and long-tailed replies with a median of "
            f"{self.reply_tokens:,} (--reply-tokens) and at most {longest:,};",
            f"  these shares of the peak rates: {shares}. The range is for {_SPEEDS[0]:g} to "
            f"{_SPEEDS[1]:g} times as much;",
            "  no time for start-up, evaluations, graders, tools, a teacher, a reward model or "
            "resampled groups.",
        ]


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The modelled time and cost of a job on its slices."""

    job: Job
    assumed: Assumptions
    step_seconds: float
    training: TrainingTime
    transfer_seconds: float

    @property
    def figures(self) -> dict[str, float | None]:
        hours = self.job.config.steps * self.step_seconds / 3600
        chip_hours = hours * rented_chips(self.job)
        price = self.assumed.price_per_chip_hour
        return {
            "step_seconds": self.step_seconds,
            "hours": hours,
            "chip_hours": chip_hours,
            "cost": None if price is None else price * chip_hours,
        }

    @property
    def ranges(self) -> dict[str, list[float]]:
        """The low and the high end of each figure that there is."""
        known = {name: figure for name, figure in self.figures.items() if figure is not None}
        return {name: [figure / speed for speed in _SPEEDS] for name, figure in known.items()}

    @property
    def learner_busy(self) -> float:
        """The share of a step for which the learner trains."""
        return self.training.seconds / self.step_seconds

    def as_json(self) -> dict[str, object]:
        return {
            **self.figures,
            "range": self.ranges,
            "modelled": True,
            "chips": rented_chips(self.job),
            "learner_seconds": self.training.seconds,
            "transfer_seconds": self.transfer_seconds,
            "assumed": self.assumed.as_json(),
        }

    def as_text(self) -> str:
        names = {"step_seconds": "seconds a step", "chip_hours": "chip-hours"}
        facts = {names.get(name, name): self.with_range(name) for name in self.ranges}
        training = self.training
        traffic = training.between_chips + training.between_slices
        facts["learner"] = (
            f"busy for {rounded(training.seconds)} s ({self.learner_busy:.0%} of a step), "
            f"of which {rounded(traffic)} s is traffic"
        )
        if self.transfer_seconds:
            facts["new weights"] = f"reach the workers in {rounded(self.transfer_seconds)} s"
        title = f"{self.job.config.steps:,} steps on {rented_chips(self.job):,} chips (modelled)"
        lines = [f"  {name:<22}{fact}" for name, fact in facts.items()]
        return "\n".join([title, *lines, "", *self.assumed.describe(self.job)])

    def with_range(self, name: str) -> str:
        """Returns one of the figures as text, with its range."""
        low, high = self.ranges[name]
        return f"{rounded(self.figures[name] or 0)} ({rounded(low)} to {rounded(high)})"


def require_slices(job: Job) -> None:
    """Raises `InputError` unless the job names all the slices that a forecast needs."""
    cluster = job.config.cluster
    if cluster.learner_slice and (cluster.rollout_slice or job.is_supervised):
        return
    missing = "rollout_slice" if cluster.learner_slice else "learner_slice"
    raise InputError(
        f"A run's time depends on all its slices, but cluster.{missing} is null.",
        f"Add --cluster.{missing}, or let --search v6e choose the slices.",
    )


def make_forecast(job: Job, assumed: Assumptions) -> Forecast:
    """Models a job whose workers fit their slices."""
    require_slices(job)
    cluster = job.config.cluster
    learner = SliceType.existing(str(cluster.learner_slice))
    lengths = assumed.lengths(job)
    training = training_time(job, learner, lengths)
    seconds, transfer = training.seconds, 0.0
    if not job.is_supervised:
        rollout = SliceType.existing(str(cluster.rollout_slice))
        time = SamplerTime(job, rollout)
        transfer = transfer_seconds(job, learner, rollout, time.sizes.mesh.model)
        seconds = simulation.step_seconds(job, time, lengths, training.seconds, transfer)
    return Forecast(
        job=job, assumed=assumed, step_seconds=seconds, training=training, transfer_seconds=transfer
    )


def rented_chips(job: Job) -> int:
    cluster = job.config.cluster
    slices = (
        (cluster.learner_slice, cluster.learner_slices),
        (cluster.rollout_slice, cluster.rollout_workers),
        (job.config.teacher.slice, 1),
    )
    return sum(count * SliceType.parse(name).chips for name, count in slices if name)


def episodes_under_way(job: Job) -> int:
    """Returns the most episodes that all workers together can have to play."""
    return (job.config.replay.max_lag + 1) * job.episodes_per_step


def checkpoint_bytes(job: Job) -> int:
    return _CHECKPOINT_BYTES_PER_PARAMETER * job.trained_parameters


def checkpoint_line(job: Job) -> str:
    size = rounded(checkpoint_bytes(job) / 1e9)
    kept = job.config.keep_checkpoints
    return f"A checkpoint takes {size} GB with AdamW (modelled), and keep_checkpoints is {kept}."


def rounded(figure: float) -> str:
    """Returns a figure with three significant digits, and no exponent."""
    digits = 2 - math.floor(math.log10(figure)) if figure else 0
    return f"{round(figure, digits):,.{max(0, digits)}f}"
