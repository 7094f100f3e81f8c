"""Judges by estimate whether the workers fit their devices, and finds changes that would help.

The estimates are those that also choose the default sizes. Nothing here imports JAX.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from slicerl.devices.backend import gpu_memory, local_accelerators, local_platform
from slicerl.devices.hardware import CHIPS, GIB, Hardware, SliceType
from slicerl.devices.shares import hardware_of, is_colocated, local_shares
from slicerl.errors import InputError
from slicerl.learner.budget import divide
from slicerl.learner.sizes import (
    expert_parallel_sizes,
    learner_memory,
    learner_sizes,
    sequence_parallel_sizes,
)
from slicerl.sampler.sizes import bytes_per_weight, sampler_memory, sampler_sizes
from slicerl.worker.job import Job

# A run is refused if its estimate is above this multiple of a chip's memory. Estimates have been up
# to 7% above the TPU compiler's figures.
_MARGIN = 1.3
# The estimate counts at least AdamW's 22 bytes for each weight. A stateless optimiser needs 10.
_MARGIN_FOR_OWN_OPTIMIZER = 2.3
# A remedy must bring the estimate within this share of memory, since it is not compiled.
_REMEDY_SHARE = 0.95


def check_fit(job: Job, *, trains: bool = True) -> Iterator[InputError]:
    """Yields an error for each worker that cannot fit this host, or clearly cannot fit its slice.

    Close calls on slices are left to `plan`.
    """
    cluster = job.config.cluster
    if not cluster.check_fit or cluster.platform == "cpu":
        return
    if not (cluster.learner_slice or cluster.rollout_slice):
        yield from _check_this_host(job, trains)
    elif trains:
        yield from _check_slices(job)


def check_shared_fit(job: Job, hardware: Hardware, *, trains: bool = True) -> Iterator[InputError]:
    """Yields an error if the job's engines cannot all fit these devices of this host together."""
    if hardware.memory is None or not job.config.cluster.check_fit:
        return

    def estimate(changed: Job) -> float:
        return divide(changed, hardware, trains=trains).total / hardware.room()

    share = estimate(job)
    has_adamw = job.config.learner.optimizer is None
    if share <= (1 if has_adamw or not trains else _MARGIN_FOR_OWN_OPTIMIZER / _MARGIN):
        return
    budget = divide(job, hardware, trains=trains)
    engines, remedies = [], []
    if trains:
        engines += ["the learner", f"its {job.teacher_role}"] if job.teacher else ["the learner"]
        remedies += _for_learner(job, budget.learner)
    if workers := job.rollout_workers:
        engines.append("the sampler" if workers == 1 else f"{workers} samplers")
        remedies += _for_sampler(job, budget.sampler)
        remedies.append(_Remedy("fewer workers", "cluster.rollout_workers", _halvings(workers, 1)))
    fitting = _those_that_fit(job, [*remedies, _shorter_replies(job)], estimate, share)
    where = f"{hardware.devices} {hardware.platform.upper()}{'s' * (hardware.devices > 1)}"
    yield InputError(
        f"{' and '.join(engines).capitalize()} cannot fit {where} of this host: by estimate that "
        f"takes {share * hardware.room() / GIB:.1f} GiB a device, and JAX gets "
        f"{hardware.room() / GIB:.1f}.",
        _advice(list(fitting), "a smaller model"),
    )


def _check_this_host(job: Job, trains: bool) -> Iterator[InputError]:
    cluster = job.config.cluster
    on_gpus = "cuda" in local_platform(cluster.platform)
    if on_gpus and cluster.mode == "debug" and "jax" in sys.modules:
        return  # What is held may be this process's own. The engines check as they start.

    def check(engines: Job, share: Sequence[str], trains: bool) -> Iterator[InputError]:
        hardware = hardware_of(cluster.platform, share)
        for error in check_shared_fit(engines, hardware, trains=trains) if hardware else ():
            memory = gpu_memory(share) if on_gpus else None
            held = (memory.total - memory.free) / GIB if memory else 0
            others = f" Other programs hold {held:.1f} GiB." if held >= 1 else ""
            yield InputError(error.cause + others, error.remedy)

    if is_colocated(job.config, job.rollout_workers, trains=trains):
        yield from check(job, local_accelerators(cluster.platform), trains)
        return
    learner, *samplers = local_shares(cluster.platform, job.rollout_workers)
    if trains:
        yield from check(dataclasses.replace(job, has_sampler=False), learner, True)
    if samplers:
        alone = dataclasses.replace(job, teacher=None)
        yield from check(_with_setting(alone, "cluster.rollout_workers", 1), samplers[0], False)


def _check_slices(job: Job) -> Iterator[InputError]:
    cluster = job.config.cluster
    if cluster.learner_slice:
        share = _learner_share(job)
        has_adamw = job.config.learner.optimizer is None
        if share > (_MARGIN if has_adamw else _MARGIN_FOR_OWN_OPTIMIZER):
            yield _refusal("The learner", _learner_slice(job), share, learner_remedies(job, share))
    if cluster.rollout_slice:
        kind = _rollout_slice(job)
        share = _sampler_share(job)
        tensor_parallel = sampler_sizes(job, kind.hardware()).mesh.model
        weight_bytes = bytes_per_weight(job) * job.architecture.parameters / tensor_parallel
        if share > _MARGIN or weight_bytes > kind.chip.memory:
            yield _refusal("A rollout worker", kind, share, sampler_remedies(job, share))


def _refusal(who: str, kind: SliceType, share: float, remedies: list[str]) -> InputError:
    available = kind.chip.memory * kind.chip.devices / GIB
    return InputError(
        f"{who} cannot fit {kind.name}: by estimate it needs {share * available:.1f} GiB on each "
        f"chip, which has {available:.1f}.",
        _advice(remedies, "a larger slice"),
    )


def _advice(remedies: list[str], last_resort: str) -> str:
    change = f"Any one of these would fit: {'; '.join(remedies)}."
    if not remedies:
        change = f"No single change would fit. Combine {last_resort}, LoRA and shorter sequences."
    return f"{change} To try it as it is, set cluster.check_fit to false."


class _Remedy(NamedTuple):
    """A setting that can save memory, with the values to try, from the least drastic."""

    description: str
    setting: str
    values: Iterable[int | str]


def learner_remedies(job: Job, share: float) -> list[str]:
    """Returns single changes that would fit a learner that needs `share` of a device's memory."""
    kind = _learner_slice(job)
    remedies = [
        *_for_learner(job, kind.hardware(job.config.cluster.learner_slices)),
        _Remedy("a larger slice", "cluster.learner_slice", _larger_slices(kind)),
        _shorter_replies(job),
    ]
    return list(_those_that_fit(job, remedies, _learner_share, share))


def sampler_remedies(job: Job, share: float) -> list[str]:
    """Returns single changes that would fit a sampler that needs `share` of a device's memory."""
    kind = _rollout_slice(job)
    remedies = [
        *_for_sampler(job, kind.hardware()),
        _Remedy("a larger slice", "cluster.rollout_slice", _larger_slices(kind)),
        _shorter_replies(job),
    ]
    return list(_those_that_fit(job, remedies, _sampler_share, share))


def _for_learner(job: Job, hardware: Hardware) -> list[_Remedy]:
    sizes = learner_sizes(job, hardware)
    microbatches = _halvings(max(sizes.lengths), job.episode_tokens)
    for_experts = _above(sizes.layout.expert_parallel, expert_parallel_sizes(job, sizes.mesh))
    for_rows = _above(sizes.layout.sequence_parallel, sequence_parallel_sizes(hardware, sizes.mesh))
    return [
        _Remedy("more recomputation", "learner.keep_activations", ["inputs"]),
        _Remedy("a smaller microbatch", "learner.microbatch_tokens", microbatches),
        _Remedy("more chips to a layer's experts", "learner.expert_parallel", for_experts),
        _Remedy("more chips to a row", "learner.sequence_parallel", for_rows),
        _Remedy("activations in host memory", "learner.offload_activations", [True]),
        _Remedy("LoRA", "learner.lora_rank", [16]),
        _more_tensor_parallel("learner.tensor_parallel", sizes.mesh.model),
    ]


def _for_sampler(job: Job, hardware: Hardware) -> list[_Remedy]:
    sizes = sampler_sizes(job, hardware)
    ranks = sizes.dp_ranks
    caches = _halvings(sizes.pool_tokens * ranks, sizes.sequence_tokens * ranks)
    return [
        _Remedy("a smaller cache", "sampling.cache_tokens", caches),
        _Remedy("fewer slots", "sampling.slots", _halvings(sizes.slots * ranks, ranks)),
        _Remedy("weights in 8 bits", "sampling.quantize_weights", ["int8"]),
        _more_tensor_parallel("sampling.tensor_parallel", sizes.mesh.model),
    ]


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
