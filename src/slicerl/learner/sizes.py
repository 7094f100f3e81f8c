"""The learner's mesh and shapes, chosen from the model and the hardware alone, so every host and `plan` agree."""

import math
from dataclasses import dataclass

from slicerl.devices.hardware import Hardware, MeshShape
from slicerl.errors import InputError
from slicerl.worker.job import Job

_USABLE_MEMORY = 0.8
_CPU_LENGTHS = (128, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
_ACCELERATOR_UNIT = 512
_ACCELERATOR_LONGEST = 8192
_MASK_BYTES_PER_TOKEN = 25_000


@dataclass(frozen=True)
class LearnerSizes:
    mesh: MeshShape
    lengths: tuple[int, ...]
    """The row lengths that may be compiled. A microbatch is one row for each data shard."""
    head_tokens: int
    """How many tokens of a row have logits at one time. A TPU holds as many logits, of all tokens."""


def learner_sizes(job: Job, hardware: Hardware) -> LearnerSizes:
    config = job.config.learner
    model = min(
        job.tensor_parallel_sizes(hardware, config.tensor_parallel, "learner.tensor_parallel")
    )
    data = math.gcd(hardware.devices // hardware.slices // model, job.architecture.hidden)
    mesh = MeshShape(hardware.devices // (data * model), data, model)

    asked = config.microbatch_tokens
    if asked is not None and asked < job.episode_tokens:
        raise InputError(
            f"learner.microbatch_tokens is {asked}, but one sequence can be {job.episode_tokens} tokens long.",
            "Raise it, or lower sampling.max_prompt_tokens or sampling.max_new_tokens.",
        )
    if hardware.platform == "cpu":
        # Compiling is quick here, and padding is slow.
        longest = asked or max(_CPU_LENGTHS[-1], job.episode_tokens)
        return LearnerSizes(
            mesh, (*(length for length in _CPU_LENGTHS if length < longest), longest), 256
        )
    length = asked or max(
        job.episode_tokens, min(_worth_a_row(job, mesh), _fitting(job, hardware, mesh))
    )
    return LearnerSizes(
        mesh, (math.ceil(length / _ACCELERATOR_UNIT) * _ACCELERATOR_UNIT,), _ACCELERATOR_UNIT
    )


def _worth_a_row(job: Job, mesh: MeshShape) -> int:
    """Rows longer than this would leave some data shards empty, if episodes are half as long as they may be."""
    sampling = job.config.sampling
    tokens = sampling.prompts_per_step * sampling.group_size * job.episode_tokens // 2
    return min(tokens // mesh.rows, _ACCELERATOR_LONGEST)


def _fitting(job: Job, hardware: Hardware, mesh: MeshShape) -> int:
    fixed = _estimate(job, mesh, 0)
    tokens = (_USABLE_MEMORY * (hardware.memory or 0) - fixed) / (_estimate(job, mesh, 1) - fixed)
    return int(tokens // _ACCELERATOR_UNIT) * _ACCELERATOR_UNIT


def learner_memory(job: Job, sizes: LearnerSizes) -> float:
    """An estimate of the bytes on each accelerator. `plan` asks the compiler."""
    return _estimate(job, sizes.mesh, max(sizes.lengths))


def _estimate(job: Job, mesh: MeshShape, length: int) -> float:
    model, config = job.architecture, job.config.learner
    item = 4 if job.config.model.dtype == "float32" else 2
    # In float32 the weights, two moments and the gradient sum; then the cast, its gradient and the snapshot.
    per_trained = 16 + 3 * item
    frozen = model.parameters if job.lora or config.kl_coef else 0
    trained = _adapter_parameters(job) or model.parameters
    embedding = 4 * model.vocab_size * model.hidden  # It is looked up in float32.
    state = (per_trained * trained + item * frozen + embedding) / (mesh.data * mesh.model)
    layer = (model.parameters - model.vocab_size * model.hidden * (2 - model.tied)) / model.layers
    logits = 2 * 4 * _ACCELERATOR_UNIT * model.vocab_size
    # Every layer's input, and all that one layer computes.
    per_token = item * (
        model.layers * model.hidden + 8 * model.intermediate / mesh.model + 16 * model.hidden
    )
    return (
        state
        + (2 * item * layer + logits) / mesh.model
        + length * (per_token + _MASK_BYTES_PER_TOKEN)
    )


def _adapter_parameters(job: Job) -> int:
    matrices = (
        shape
        for name, shape in job.architecture.tensor_shapes().items()
        if name.endswith("_proj.weight")
    )
    return job.config.learner.lora_rank * sum(map(sum, matrices))
