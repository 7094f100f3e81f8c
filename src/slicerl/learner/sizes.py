"""Chooses the learner's mesh, row lengths and layout, by an estimate of its memory.

All of it follows from the job and the hardware alone, so every host and `slicerl plan` agree. The
estimate errs on the high side.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from slicerl.devices.hardware import GIB, Hardware, MeshShape, host_memory
from slicerl.errors import InputError
from slicerl.kernels.keep import Keep
from slicerl.kernels.shapes import (
    DELTA_CHUNK,
    DELTA_REMAT_CHUNKS,
    LANES,
    SHAPES,
    Shapes,
    max_window_masks,
    pairs_per_round,
)
from slicerl.model.architecture import Architecture
from slicerl.model.spec import DeltaSpec, ExpertsSpec, LayerSpec, MlpSpec
from slicerl.worker.job import Job

_USABLE_MEMORY = 0.8
"""The share of a device's memory that a layout and its rows should stay within."""
_OFFLOADING_SHARE = 0.4
"""Of a host's memory. The rest is for Ray's object store, microbatches and checkpoints."""
_INPUTS_IN_TRANSIT = 3
"""How many layers' inputs are on a chip while they are offloaded."""

# Splash keeps blocks of the mask: five for each key of a row, or six for each query of a part.
_MASK_BYTES_PER_TOKEN = 25_000
_MASK_BYTES_PER_PART_TOKEN = 31_000
_MASK_BYTES_PER_BLOCK_AND_TOKEN = 5_000

_STATE_BYTES = {"kron": 12, "mars": 12, "soap": 25}
"""Of optimiser state for each weight, for Levanter's optimisers that have more than AdamW's 8."""
_ORTHOGONALIZING = ("muon", "muonh", "namo", "namod", "scion")


@dataclass(frozen=True)
class RowLayout:
    """Where a row's activations are computed and kept. The gradient does not depend on it."""

    sequence_parallel: int = 1
    offload_activations: bool = False
    expert_parallel: int = 1
    keep: Keep = Keep.INPUTS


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


@dataclass(frozen=True)
class MemoryEstimate:
    """An estimate of the learner's memory, in bytes for each device."""

    job: Job
    shapes: Shapes
    mesh: MeshShape
    layout: RowLayout

    def on_device(self, length: int) -> float:
        """Returns the peak on the device, with rows of `length` tokens."""
        model = self.job.architecture
        tokens = length / self.layout.sequence_parallel
        kept = _INPUTS_IN_TRANSIT if self.layout.offload_activations else len(model.layers)
        kept = 1 if self.job.is_teacher else kept
        layer_inputs = self.job.item_bytes * min(kept, len(model.layers)) * model.hidden * tokens
        logits = 2 * 4 * self.shapes.tokens_with_logits(math.ceil(tokens)) * model.vocab_size
        backward_pass = (
            layer_inputs
            + logits / self.mesh.model
            + self._attention(length)
            + self._routing(length)
            # These never run at the same time.
            + max(self._lookup(tokens), self._largest_layer(tokens), self._head(tokens))
        )
        return self.state + max(backward_pass, self._update())

    def on_host(self, length: int) -> float:
        """Returns the activations that are offloaded to the host, with rows of `length` tokens."""
        if not self.layout.offload_activations:
            return 0
        model = self.job.architecture
        tokens = length / self.layout.sequence_parallel
        return self.job.item_bytes * len(model.layers) * model.hidden * tokens

    @property
    def state(self) -> float:
        """The bytes that do not depend on the rows: weights, gradient and optimiser state."""
        job = self.job
        trained, frozen = self._trained_and_frozen()
        optimizer_state = _STATE_BYTES.get(self._levanter_optimizer, 8)
        # The weights and the gradient sum in float32, then the cast, its gradient and the snapshot.
        per_weight = optimizer_state + 2 * 4 + 3 * job.item_bytes
        # The embedding is looked up in float32.
        total = per_weight * trained + frozen + 4 * self._embedding
        if job.teacher and job.config.teacher.slice is None:
            total += job.item_bytes * job.teacher.architecture.parameters
        return total / (self.mesh.data * self.mesh.model)

    @property
    def _levanter_optimizer(self) -> str:
        """The lower-case name of `learner.optimizer`, if that is one of Levanter's configs."""
        optimizer = self.job.config.learner.optimizer
        if isinstance(optimizer, Mapping):
            return optimizer["type"].lower()
        return type(optimizer).__name__.removesuffix("Config").lower()

    def _update(self) -> float:
        """Returns the temporaries of an update that orthogonalises a whole stack at once.

        Levanter keeps two Gram matrices for each layer, whole on every chip.
        """
        job = self.job
        if self._levanter_optimizer not in _ORTHOGONALIZING or job.lora or job.is_teacher:
            return 0
        model = job.architecture
        grams = model.hidden**2
        if experts := model.experts:
            side = min(experts.width, model.hidden)
            grams = max(grams, experts.count * side**2 // self.mesh.model)
        return 2 * 4 * len(model.layers) * grams

    def _trained_and_frozen(self) -> tuple[int, int]:
        """Returns the number of trained weights, and the bytes of the others."""
        job = self.job
        model = job.architecture
        whole = job.item_bytes * model.parameters
        if job.is_teacher:
            return 0, whole
        if job.lora:
            return job.lora.rank * sum(map(sum, model.layer_matrices())), whole
        held = job.trainable.frozen_parameters(model)
        return model.parameters - held, (4 + job.item_bytes) * held + whole * job.has_reference

    @property
    def _embedding(self) -> int:
        return self.job.architecture.vocab_size * self.job.architecture.hidden

    def _lookup(self, tokens: float) -> float:
        """Returns the embedding lookup, in which a chip looks up its columns for all rows."""
        columns = math.ceil(self.job.architecture.hidden / self.mesh.data / LANES) * LANES
        return 2 * 4 * self.mesh.data * tokens * columns

    def _largest_layer(self, tokens: float) -> float:
        return max(self._layer(layer, tokens) for layer in set(self.job.architecture.layers))

    def _layer(self, layer: LayerSpec, tokens: float) -> float:
        """Returns a layer's gathered weights and its activations, each with their gradient."""
        hidden = self.job.architecture.hidden
        weights = sum(map(math.prod, layer.tensor_shapes(hidden).values()))
        total = self.job.item_bytes * tokens * 16 * hidden
        if isinstance(layer.mixer, DeltaSpec):
            total += self._delta(layer.mixer, tokens)
        if isinstance(layer.mlp, ExpertsSpec):
            weights -= sum(map(math.prod, layer.mlp.routed(hidden).values()))
            total += self._experts(layer.mlp, tokens) + self._mlp(layer.mlp.shared, tokens)
        else:
            total += self._mlp(layer.mlp, tokens)
        return total + self.job.item_bytes * 2 * weights / self.mesh.model

    def _mlp(self, mlp: MlpSpec | None, tokens: float) -> float:
        return self.job.item_bytes * tokens * 8 * mlp.width / self.mesh.model if mlp else 0

    def _experts(self, experts: ExpertsSpec, tokens: float) -> float:
        hidden = self.job.architecture.hidden
        chips = self.layout.expert_parallel * self.mesh.model
        pooled = math.ceil(tokens * self.layout.expert_parallel)
        pairs = pairs_per_round(pooled * experts.chosen, chips)
        # The gradient is transposed after the gmm, and with several rounds each adds to a sum.
        copies = (1 if self.job.lora else 3) + (pairs < pooled * experts.chosen)
        weights = copies * sum(map(math.prod, experts.routed(hidden).values())) / chips
        activations = pairs * (8 * experts.width + 4 * hidden)
        return self.job.item_bytes * (weights + activations) + 3 * 4 * pooled * hidden

    def _delta(self, delta: DeltaSpec, tokens: float) -> float:
        """Returns the delta rule's arrays. A chip runs the whole row, for some of the heads."""
        sharing = self.layout.sequence_parallel
        chips = self.mesh.model * math.gcd(sharing, delta.key_heads // self.mesh.model)
        length = tokens * sharing
        channels = delta.key_heads * delta.channels
        # Each tap's shifted inputs, then in float32 the rule's inputs, outputs and gradients.
        per_row = length * channels * ((delta.taps + 2) * self.job.item_bytes + 3 * 4)
        # Two states and their read-outs, and about ten arrays over every pair of tokens.
        per_chunk = 4 * delta.state_values + 10 * delta.value_heads * DELTA_CHUNK * LANES
        stretches = length / (DELTA_CHUNK * DELTA_REMAT_CHUNKS)
        states = 4 * (DELTA_REMAT_CHUNKS * per_chunk + stretches * 2 * delta.state_values)
        return (per_row + states) / chips

    def _head(self, tokens: float) -> float:
        """Returns the gathered slice of the head and the hidden states, each with a gradient."""
        slices = self.shapes.vocabulary_slices(math.ceil(tokens))
        gathered = self._embedding / (slices * self.mesh.model)
        return (self.job.item_bytes + 4) * (gathered + 2 * tokens * self.job.architecture.hidden)

    def _attention(self, length: int) -> float:
        attention = self.job.architecture.attention
        tokens = length / self.layout.sequence_parallel
        scores = 3 * 4 * attention.heads * tokens * length if self.shapes.holds_all_scores else 0
        masks = tokens * sum(map(self._mask_bytes, self.job.architecture.windows))
        if self.layout.sequence_parallel == 1:
            return scores / self.mesh.model + masks
        # One layer's keys and values are whole on every chip, with gradients summed in float32.
        whole = 2 * attention.kv_heads * attention.head_dim * (2 * self.job.item_bytes + 4) * length
        return (scores + whole) / self.mesh.model + masks

    def _mask_bytes(self, window: int | None) -> int:
        if window and window < self.job.episode_tokens:
            return _MASK_BYTES_PER_BLOCK_AND_TOKEN * max_window_masks(
                window, SHAPES["tpu"].row_unit
            )
        is_whole = self.layout.sequence_parallel == 1
        return _MASK_BYTES_PER_TOKEN if is_whole else _MASK_BYTES_PER_PART_TOKEN

    def _routing(self, length: int) -> float:
        """Returns the row's recorded routing, and the router's choices for this chip's tokens."""
        tokens = length / self.layout.sequence_parallel
        return recorded_choices(self.job.architecture) * (2 * length + 2 * 4 * tokens)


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
    return LearnerSizes(estimate.mesh, lengths, estimate.layout, sparsity)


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


def recorded_choices(model: Architecture) -> int:
    """Returns how many experts a token is routed to, in all layers together."""
    return model.routed_layers * model.experts.chosen if model.experts else 0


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
    memory = hardware.memory
    if memory is None or needs(simplest) <= memory or simplest.state > memory:
        return simplest
    for offloads in False, True:
        for limit in _USABLE_MEMORY * memory, memory:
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
    choices = itertools.product(offloading, sizes, _allowed_expert_parallel(job, mesh))
    return [RowLayout(size, offloads, experts) for offloads, size, experts in choices]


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
        return hardware.memory is None or (
            estimate.on_device(length) <= _USABLE_MEMORY * hardware.memory
            and estimate.on_host(length) <= _room_on_host(hardware)
        )

    length = _round_up(estimate, estimate.shapes.longest_row)
    while length > 0 and not fits(length):
        length -= _length_unit(estimate)
    if estimate.shapes.shorter_rows:
        return length
    # Longer rows would leave data shards empty, if episodes are half as long as they may be.
    job = estimate.job
    tokens = job.episodes_per_step * job.episode_tokens // 2
    return min(length, tokens * estimate.layout.sequence_parallel // estimate.mesh.rows)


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
