"""Random inputs that the learner's and the sampler's cases both need."""

import math

import jax
import numpy as np
from jaxtyping import Array

from slicerl.devices.mesh import MODEL
from slicerl.kernels.interface import (
    DeltaFilters,
    DeltaInputs,
    ExpertLinear,
    ExpertWeights,
    Kernels,
)
from slicerl.model.spec import DeltaSpec, ExpertsSpec, MambaSpec
from slicerl.selftest.case import Input, Random
from slicerl.worker.job import Job

MOST_EXPERTS = 8
"""A kernel's blocks follow each expert's load, and not the number of experts."""
CHOICES = 2
DELTA_SLACK = 2
"""The delta rule rounds its convolution, its norms, its solved chunks and its states."""

# A few keys then outweigh the rest, so a key that is lost changes some result by much.
_SCORE_DEVIATION = 3
_MOST_HEAD_WEIGHTS = 2**26


def queries(random: Random, *shape: int) -> Input:
    return random.normal(*shape, scale=_SCORE_DEVIATION / math.sqrt(shape[-1]))


def sinks(random: Random, kv_heads: int, group: int) -> Input:
    """Returns sinks that weigh about as much as the heaviest keys."""
    return random.uniform(0, 3 * _SCORE_DEVIATION, kv_heads, group)


def delta_inputs(random: Random, delta: DeltaSpec, heads: int, *batch: int) -> DeltaInputs:
    """Some heads forget within a few tokens, and others remember over many chunks."""
    rates = np.geomspace(1e-3, 1, heads * delta.group, dtype=np.float32).reshape(heads, -1)
    return DeltaInputs(
        q=random.normal(*batch, heads, delta.key_dim),
        k=random.normal(*batch, heads, delta.key_dim),
        v=random.normal(*batch, heads, delta.group, delta.value_dim),
        log_decay=-rates * random.uniform(0, 1, *batch, heads, delta.group),
        beta=random.uniform(0, 1, *batch, heads, delta.group),
    )


def delta_filters(random: Random, delta: DeltaSpec, heads: int) -> DeltaFilters:
    shapes = (delta.key_dim,), (delta.key_dim,), (delta.group, delta.value_dim)
    scale = delta.taps**-0.5
    is_mamba = isinstance(delta, MambaSpec)
    q, k, v = (random.normal(heads, *one, delta.taps + is_mamba, scale=scale) for one in shapes)
    return DeltaFilters(q, k, v, random.uniform(0, 2, heads, delta.group) if is_mamba else None)


def expert_weights(
    random: Random, experts: ExpertsSpec, hidden: int, eight_bits: np.dtype | None = None
) -> ExpertWeights:
    def linear(out: int, inner: int) -> ExpertLinear:
        shape, scale = (min(experts.count, MOST_EXPERTS), out, inner), inner**-0.5
        bias = random.normal(*shape[:2], scale=0.3) if experts.bias else None
        if eight_bits is None:
            return ExpertLinear(random.normal(*shape, scale=scale), bias)
        values, scales = random.in_8_bits(*shape, scale=scale, dtype=eight_bits)
        return ExpertLinear(values, bias, scales)

    width = experts.width
    gate = linear(width, hidden) if experts.gated else None
    return ExpertWeights(gate, linear(width, hidden), linear(hidden, width))


def expert_tokens(experts: ExpertsSpec, tokens: int) -> int:
    """Returns how many tokens load a case's experts as so many tokens load the model's."""
    load = tokens * experts.chosen / experts.count
    return math.ceil(load * min(experts.count, MOST_EXPERTS) / CHOICES)


def routing(random: Random, experts: ExpertsSpec, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns ids and weights. The load is uneven, expert 1 has none, and some pairs go nowhere."""
    count = min(experts.count, MOST_EXPERTS)
    liking = random.uniform(0, 1, 1, tokens, count) + np.linspace(0, 0.5, count)
    ids = np.argsort(liking)[..., -CHOICES:].astype(np.int32)
    ids[ids == 1] = -1
    return ids, random.uniform(0.2, 1, *ids.shape)


def activate(gate: Array | None, up: Array) -> Array:
    return jax.nn.silu(up) if gate is None else jax.nn.silu(gate) * up


def vocabulary(size: int, hidden: int) -> int:
    """Returns a head's size, cut to save memory. It keeps its remainder after whole blocks."""
    return min(size, _MOST_HEAD_WEIGHTS // hidden // 1024 * 1024 + size % 1024)


def ragged_dot_bytes(job: Job, kernels: Kernels, tokens: int) -> float:
    """Returns the plain grouped matmul's memory. Off a TPU, it copies each row for each expert."""
    model = job.architecture
    if kernels.platform == "tpu" or model.experts is None:
        return 0
    rows = tokens * model.experts.chosen * model.experts.count / kernels.mesh.shape[MODEL]
    return rows * (model.hidden + model.experts.width) * job.item_bytes
