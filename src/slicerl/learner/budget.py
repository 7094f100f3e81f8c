"""Divides the memory of devices between the engines that share them.

Each engine sizes itself for its budget. The division follows from the job and the hardware alone,
so `slicerl check` and the run agree.
"""

from dataclasses import dataclass, replace

from slicerl.devices.hardware import Hardware
from slicerl.learner.sizes import learner_memory, learner_sizes, memory_estimate
from slicerl.sampler.sizes import bytes_per_weight, sampler_memory, sampler_sizes
from slicerl.worker.job import Job

_USABLE_MEMORY = {"gpu": 0.9, "tpu": 0.85, "cpu": 1}
"""The rest is for gaps between arrays, and for errors of the estimates."""
_LEARNERS_SHARE_OF_SPARE = 1 / 3
"""Longer rows and kept activations soon stop paying, and a larger cache does not."""


@dataclass(frozen=True)
class Budget:
    """The devices as the learner and as each sampler may use them."""

    learner: Hardware
    sampler: Hardware
    total: float
    """An estimate of the peak on each device, in bytes."""


def divide(job: Job, hardware: Hardware, *, trains: bool = True) -> Budget:
    """Returns the budget of the job's samplers and, if it `trains`, its learner and teacher.

    Each first gets the least that it can run with. The learner may take a part of what is spare,
    and also what the samplers have no use for. The samplers' caches get the rest.
    """
    if hardware.memory is None:
        return Budget(hardware, hardware, 0)
    workers = job.rollout_workers
    usable = _usable(hardware)
    no_room = replace(hardware, budget=0)

    def for_sampler(held: float) -> Hardware:
        return replace(hardware, budget=(usable - held) / max(1, workers))

    def samplers_take(each: Hardware) -> float:
        return workers * sampler_memory(job, each) if workers else 0

    if not trains:
        held = learner_memory(job.teacher, no_room) if job.teacher else 0
        return Budget(no_room, for_sampler(held), held + samplers_take(for_sampler(held)))
    next_version = _published_bytes(job, hardware) if workers else 0
    least = _learner_peak(job, no_room, next_version)
    spare = max(0, usable - least - samplers_take(no_room))
    promised = samplers_take(for_sampler(least + _LEARNERS_SHARE_OF_SPARE * spare))
    waiting = 0 if _takes_turns(job) else next_version
    learner = replace(hardware, budget=usable - promised - waiting)
    peak = _learner_peak(job, learner, next_version)
    return Budget(learner, for_sampler(peak), peak + samplers_take(for_sampler(peak)))


def for_teacher(job: Job, hardware: Hardware) -> Hardware:
    """Returns the learner's devices as a teacher beside it may use them.

    The two run one program at a time, so the teacher may use the room of the learner's activations.
    """
    return replace(hardware, budget=_usable(hardware) - _state_without_teacher(job, hardware))


def _usable(hardware: Hardware) -> float:
    return hardware.room(_USABLE_MEMORY[hardware.platform])


def _learner_peak(job: Job, hardware: Hardware, next_version: float) -> float:
    """Returns the peak of all but the samplers, with a version that waits for them to swap."""
    peak = learner_memory(job, hardware)
    if job.teacher:
        teaching = learner_memory(job.teacher, for_teacher(job, hardware))
        peak = max(peak, _state_without_teacher(job, hardware) + teaching)
    if _takes_turns(job):
        return max(peak, _state(job, hardware) + next_version)
    return peak + next_version


def _takes_turns(job: Job) -> bool:
    """Returns whether the samplers have each version before the learner computes again."""
    return job.config.replay.max_lag == 0 and job.rollout_workers == 1 and not job.has_own_loop


def _state(job: Job, hardware: Hardware) -> float:
    return memory_estimate(job, hardware, learner_sizes(job, hardware)).state


def _state_without_teacher(job: Job, hardware: Hardware) -> float:
    return _state(replace(job, teacher=None), hardware)


def _published_bytes(job: Job, hardware: Hardware) -> float:
    """Returns the bytes of one version on each of a sampler's chips."""
    if job.lora:
        return job.item_bytes * job.trained_parameters
    return bytes_per_weight(job) * job.trained_parameters / sampler_sizes(job, hardware).mesh.model
