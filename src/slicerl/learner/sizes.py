"""Chooses the learner's mesh, row lengths and layout, by an estimate of its memory.

Free memory goes to longer rows first, and then to keeping activations. All of it follows from the
job and the hardware alone, so every host and `slicerl plan` agree.
"""

import itertools
import math
from dataclasses import dataclass, replace

from slicerl.devices.hardware import GIB, Hardware, MeshShape, host_memory
from slicerl.errors import InputError
from slicerl.kernels.keep import Keep
from slicerl.learner.memory import MemoryEstimate, RowLayout
from slicerl.worker.job import Job

_USABLE_MEMORY = {"gpu": 0.9, "tpu": 0.8, "cpu": 1}
"""The share of a device's memory to stay within. The estimate is fitted to a GPU's compiler."""
_OFFLOADING_SHARE = 0.4
"""Of a host's memory. The rest is for Ray's object store, microbatches and checkpoints."""
_FEW_EPISODES = 4
"""If a row holds no more full-length episodes than this, its length is a multiple of theirs."""

PLAIN = RowLayout()


@dataclass(frozen=True)
class LearnerSizes:
    """The mesh and the shapes that the learner's programs are compiled for."""

    mesh: MeshShape
    lengths: tuple[int, ...]
    """The row lengths that may be compiled."""
    layout: RowLayout = PLAIN
    sparsity: float = 1
    """How many weights the model has for each one that a token uses."""

    @property
    def rows(self) -> int:
        """The number of rows in a microbatch. Each data shard has one row, or one part of a row."""
        return self.mesh.rows // self.layout.sequence_parallel


def learner_sizes(job: Job, hardware: Hardware) -> LearnerSizes:
    """Returns the sizes for a job on some hardware. Raises InputError for impossible settings."""
    asked = job.config.learner.microbatch_tokens
    if asked is not None and asked < job.episode_tokens:
        raise InputError(
            f"learner.microbatch_tokens is {asked}, "
            f"but one sequence can be {job.episode_tokens} tokens long.",
            "Raise it, or lower sampling.max_prompt_tokens or sampling.max_new_tokens.",
        )
    estimate = _choose_layout(job, hardware, _mesh(job, hardware))
    longest = _round_up(
        estimate, asked or max(job.episode_tokens, _best_length(estimate, hardware))
    )
    shorter = {_round_up(estimate, length) for length in estimate.shapes.shorter_rows}
    lengths = (*sorted(length for length in shorter if length < longest), longest)
    sparsity = job.architecture.parameters / job.architecture.active_parameters
    layout = _with_most_kept(estimate, hardware, longest)
    return LearnerSizes(estimate.mesh, lengths, layout, sparsity)


def learner_memory(job: Job, hardware: Hardware) -> float:
    """Returns an estimate of the bytes that the learner needs on each device."""
    sizes = learner_sizes(job, hardware)
    return memory_estimate(job, hardware, sizes).on_device(max(sizes.lengths))


def memory_estimate(job: Job, hardware: Hardware, sizes: LearnerSizes) -> MemoryEstimate:
    """Returns the memory estimate for sizes that were already chosen."""
    return MemoryEstimate(job, job.kernel_shapes(hardware), sizes.mesh, sizes.layout)


def sequence_parallel_sizes(hardware: Hardware, mesh: MeshShape) -> list[int]:
    """Returns the numbers of chips that can share a row. Such chips are all in one slice."""
    shards = mesh.rows // hardware.slices
    return [size for size in range(1, shards + 1) if shards % size == 0]


def expert_parallel_sizes(job: Job, mesh: MeshShape) -> list[int]:
    """Returns the numbers of data shards that can divide a TP shard's experts between them."""
    experts = job.architecture.experts
    common = math.gcd(mesh.data, experts.count // mesh.model) if experts else 1
    return [size for size in range(1, common + 1) if common % size == 0]


def _mesh(job: Job, hardware: Hardware) -> MeshShape:
    asked = job.config.learner.tensor_parallel
    model = min(job.tensor_parallel_sizes(hardware, asked, "learner.tensor_parallel"))
    data = math.gcd(hardware.devices // hardware.slices // model, job.architecture.hidden)
    return MeshShape(hardware.devices // (data * model), data, model)


def _choose_layout(job: Job, hardware: Hardware, mesh: MeshShape) -> MemoryEstimate:
    """Returns the estimate for the simplest layout that fits.

    It tries expert parallelism first, then sequence parallelism, and offloading last.
    """

    def needs(estimate: MemoryEstimate) -> float:
        return estimate.on_device(_least_length(estimate))

    shapes = job.kernel_shapes(hardware)
    allowed = [
        MemoryEstimate(job, shapes, mesh, layout)
        for layout in _allowed_layouts(job, hardware, mesh)
    ]
    estimates = _fitting_host_memory(allowed, hardware)
    simplest = estimates[0]
    room = hardware.room()
    if needs(simplest) <= room or simplest.state > room:
        return simplest
    for offloads in False, True:
        for limit in _usable(hardware), room:
            for estimate in estimates:
                if estimate.layout.offload_activations == offloads and needs(estimate) <= limit:
                    return estimate
    return min(estimates, key=needs)


def _allowed_layouts(job: Job, hardware: Hardware, mesh: MeshShape) -> list[RowLayout]:
    """Returns the layouts that the settings allow, the simplest first."""
    learner = job.config.learner
    asked = learner.sequence_parallel
    sizes = sequence_parallel_sizes(hardware, mesh)
    if asked and asked not in sizes:
        shared = f" over learner.tensor_parallel ({mesh.model})" if mesh.model > 1 else ""
        raise InputError(
            f"learner.sequence_parallel is {asked}, which does not divide "
            f"the devices ({hardware.devices // hardware.slices}){shared}.",
            f"Use one of {sizes}, or null.",
        )
    # With more chips than a row has units, some would hold only padding.
    length = learner.microbatch_tokens or job.episode_tokens
    units = math.ceil(length / job.kernel_shapes(hardware).row_unit)
    sizes = [asked] if asked else [size for size in sizes if size <= units]
    offloading = (
        [False, True] if learner.offload_activations is None else [learner.offload_activations]
    )
    keep = Keep[(learner.keep_activations or "inputs").upper()]
    choices = itertools.product(offloading, sizes, _allowed_expert_parallel(job, mesh))
    return [RowLayout(size, offloads, experts, keep) for offloads, size, experts in choices]


def _allowed_expert_parallel(job: Job, mesh: MeshShape) -> list[int]:
    asked = None if job.is_teacher else job.config.learner.expert_parallel
    sizes = expert_parallel_sizes(job, mesh)
    if asked is None or asked in sizes:
        return [asked] if asked else sizes
    experts = job.architecture.experts
    if experts is None:
        cause = f"learner.expert_parallel is {asked}, but the model has no experts."
        raise InputError(cause, "Leave it null.")
    shared = f", each over learner.tensor_parallel ({mesh.model})" if mesh.model > 1 else ""
    raise InputError(
        f"learner.expert_parallel is {asked}, which does not divide both the model's experts "
        f"({experts.count}) and the devices that share the weights "
        f"({mesh.data * mesh.model}){shared}.",
        f"Use one of {sizes}, or null.",
    )


def _fitting_host_memory(
    estimates: list[MemoryEstimate], hardware: Hardware
) -> list[MemoryEstimate]:
    """Returns the estimates whose offloaded activations fit a host. Raises if none does."""

    def needs(estimate: MemoryEstimate) -> float:
        return estimate.on_host(_least_length(estimate))

    room = _room_on_host(hardware)
    least = min(map(needs, estimates))
    if least > room:
        raise InputError(
            f"learner.offload_activations needs {least / GIB:.1f} GiB of host memory for each "
            f"device, and a host can spare {room / GIB:.1f}.",
            "Raise learner.sequence_parallel or leave it null, or use shorter rows.",
        )
    return [estimate for estimate in estimates if needs(estimate) <= room]


def _best_length(estimate: MemoryEstimate, hardware: Hardware) -> int:
    """Returns the longest row that fits in memory and that a step's episodes can fill."""

    def fits(length: int) -> bool:
        fits_host = estimate.on_host(length) <= _room_on_host(hardware)
        return fits_host and estimate.on_device(length) <= _usable(hardware)

    job = estimate.job
    length = estimate.shapes.longest_row
    episodes = round(length / job.episode_tokens)
    if episodes <= _FEW_EPISODES and not estimate.shapes.shorter_rows:
        # Many replies end at their limit, and one that just misses a row leaves a large gap.
        length = max(length, episodes * job.episode_tokens)
    length = _round_up(estimate, length)
    while length > 0 and not fits(length):
        length -= _length_unit(estimate)
    if estimate.shapes.shorter_rows:
        return length
    # Longer rows would leave data shards empty, if episodes are half as long as they may be.
    tokens = job.episodes_per_step * job.episode_tokens // 2
    return min(length, tokens * estimate.layout.sequence_parallel // estimate.mesh.rows)


def _with_most_kept(estimate: MemoryEstimate, hardware: Hardware, length: int) -> RowLayout:
    """Returns the layout that recomputes least, of those that fit with rows of this length."""
    layout = estimate.layout
    job = estimate.job
    if job.config.learner.keep_activations or layout.offload_activations or job.is_teacher:
        return layout
    for keep in reversed(Keep):
        keeping = replace(estimate, layout=replace(layout, keep=keep))
        if keeping.on_device(length) <= _usable(hardware):
            return keeping.layout
    return layout


def _usable(hardware: Hardware) -> float:
    return hardware.room(_USABLE_MEMORY[hardware.platform])


def _least_length(estimate: MemoryEstimate) -> int:
    job = estimate.job
    return _round_up(estimate, job.config.learner.microbatch_tokens or job.episode_tokens)


def _round_up(estimate: MemoryEstimate, length: int) -> int:
    return math.ceil(length / _length_unit(estimate)) * _length_unit(estimate)


def _length_unit(estimate: MemoryEstimate) -> int:
    return estimate.shapes.row_unit * estimate.layout.sequence_parallel


def _room_on_host(hardware: Hardware) -> float:
    """Returns the bytes of host memory that each device may offload to."""
    return _OFFLOADING_SHARE * (host_memory(hardware) or math.inf)
