"""Refuses a run that clearly cannot fit its slices. A close call is left to `slicerl plan`."""

from collections.abc import Iterator

from slicerl.devices.hardware import GIB, SliceType
from slicerl.errors import InputError
from slicerl.learner.sizes import learner_memory, learner_sizes
from slicerl.plan.learner import learner_remedies
from slicerl.plan.rollout import sampler_remedies
from slicerl.sampler.sizes import sampler_memory, sampler_sizes
from slicerl.worker.job import Job

# The estimates have been up to 7% above the TPU compiler's figures.
_MARGIN = 1.3
# The estimate counts AdamW's 22 bytes for each weight. An optimiser with no state needs 10.
_MARGIN_FOR_OWN_OPTIMIZER = 2.3


def check_fit(job: Job) -> Iterator[InputError]:
    cluster = job.config.cluster
    if not cluster.check_fit or cluster.platform == "cpu":
        return
    if cluster.learner_slice:
        yield from _check_learner(job, SliceType.parse(cluster.learner_slice))
    if cluster.rollout_slice:
        yield from _check_rollout(job, SliceType.parse(cluster.rollout_slice))


def _check_learner(job: Job, kind: SliceType) -> Iterator[InputError]:
    hardware = kind.hardware(job.config.cluster.learner_slices)
    share = learner_memory(job, hardware) / kind.chip.memory
    margin = _MARGIN if job.config.learner.optimizer is None else _MARGIN_FOR_OWN_OPTIMIZER
    if share > margin:
        remedies = learner_remedies(job, learner_sizes(job, hardware), kind, share)
        yield _refusal("The learner", kind, share, remedies)


def _check_rollout(job: Job, kind: SliceType) -> Iterator[InputError]:
    share = sampler_memory(job, kind.hardware()) / kind.chip.memory
    sizes = sampler_sizes(job, kind.hardware())
    weights = job.item_bytes * job.architecture.parameters / sizes.mesh.model
    if share > _MARGIN or weights > kind.chip.memory:
        remedies = sampler_remedies(job, sizes, kind, share)
        yield _refusal("A rollout worker", kind, share, remedies)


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
