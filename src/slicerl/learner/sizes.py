"""The learner's mesh and shapes, from the model and hardware alone, so hosts and `plan` agree."""

import math
from dataclasses import dataclass

from slicerl.devices.hardware import Hardware, MeshShape
from slicerl.errors import InputError
from slicerl.kernels.shapes import Shapes
from slicerl.worker.job import Job

_USABLE_MEMORY = 0.8
_MASK_BYTES_PER_TOKEN = 25_000


@dataclass(frozen=True)
class LearnerSizes:
    mesh: MeshShape
    lengths: tuple[int, ...]
    """The row lengths that may be compiled. A microbatch is one row for each data shard."""


def learner_sizes(job: Job, hardware: Hardware) -> LearnerSizes:
    asked = job.config.learner.microbatch_tokens
    if asked is not None and asked < job.episode_tokens:
        raise InputError(
            f"learner.microbatch_tokens is {asked}, "
            f"but one sequence can be {job.episode_tokens} tokens long.",
            "Raise it, or lower sampling.max_prompt_tokens or sampling.max_new_tokens.",
        )
    mesh = _mesh(job, hardware)
    shapes = job.kernel_shapes(hardware)
    longest = asked or max(job.episode_tokens, _best_length(job, hardware, mesh))
    longest = math.ceil(longest / shapes.row_unit) * shapes.row_unit
    shorter = [length for length in shapes.shorter_rows if length < longest]
    return LearnerSizes(mesh, (*shorter, longest))


def learner_memory(job: Job, hardware: Hardware) -> float:
    """An estimate of the bytes on each accelerator."""
    sizes = learner_sizes(job, hardware)
    return _estimate(job, job.kernel_shapes(hardware), sizes.mesh, max(sizes.lengths))


def _mesh(job: Job, hardware: Hardware) -> MeshShape:
    asked = job.config.learner.tensor_parallel
    model = min(job.tensor_parallel_sizes(hardware, asked, "learner.tensor_parallel"))
    data = math.gcd(hardware.devices // hardware.slices // model, job.architecture.hidden)
    return MeshShape(hardware.devices // (data * model), data, model)


def _best_length(job: Job, hardware: Hardware, mesh: MeshShape) -> int:
    shapes = job.kernel_shapes(hardware)
    length = shapes.longest_row
    if hardware.memory is not None:
        usable = _USABLE_MEMORY * hardware.memory
        while length > 0 and _estimate(job, shapes, mesh, length) > usable:
            length -= shapes.row_unit
    if shapes.shorter_rows:
        return length
    # Longer rows would leave data shards empty, if episodes are half as long as they may be.
    sampling = job.config.sampling
    tokens = sampling.prompts_per_step * sampling.group_size * job.episode_tokens // 2
    return min(length, tokens // mesh.rows)


def _estimate(job: Job, shapes: Shapes, mesh: MeshShape, length: int) -> float:
    model = job.architecture
    item = job.item_bytes
    embedding = model.vocab_size * model.hidden
    one_layer = (model.parameters - embedding * (1 if model.tied else 2)) / len(model.layers)
    gathered = 2 * item * one_layer
    logits = 2 * 4 * shapes.tokens_with_logits(length) * model.vocab_size
    scores = 3 * 4 * model.layer.attention.heads * length**2 if shapes.holds_all_scores else 0
    layer_inputs = len(model.layers) * model.hidden
    within_a_layer = 8 * model.layer.mlp.width / mesh.model + 16 * model.hidden
    per_token = item * (layer_inputs + within_a_layer) + _MASK_BYTES_PER_TOKEN
    return (
        _state_bytes(job) / (mesh.data * mesh.model)
        + (gathered + logits + scores) / mesh.model
        + length * per_token
    )


def _state_bytes(job: Job) -> int:
    model = job.architecture
    trained = model.parameters
    if job.lora:
        trained = job.lora.rank * sum(map(sum, model.layer_matrices()))
    frozen = model.parameters if job.lora or job.config.learner.kl_coef else 0
    # In float32 the weights, two moments and the gradient sum. Then the cast, its gradient and the
    # snapshot. The embedding is looked up in float32.
    per_trained = 16 + 3 * job.item_bytes
    return per_trained * trained + job.item_bytes * frozen + 4 * model.vocab_size * model.hidden
