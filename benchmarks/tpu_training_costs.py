"""The learner's part of `tpu_costs.py`."""

import math
from typing import Any

import numpy as np
from tpu_llama import ARRAY, HEAD, LAYERS, LLAMA, PROMPT, REPLY, job_with

from slicerl.devices.hardware import SliceType
from slicerl.kernels.shapes import SHAPES
from slicerl.learner.sizes import learner_sizes
from slicerl.plan.bounds import SPLASH_MATMULS
from slicerl.plan.target import target_mesh


def training(kind: SliceType) -> dict[str, str]:
    """Returns the costs of one row: a prompt and as many full-length replies as fit."""
    from slicerl.kernels.tpu.splash import BLOCK, describe_mask
    from slicerl.plan.programs import learner_workload

    job = job_with(LAYERS)
    sizes = learner_sizes(job, kind.hardware())
    workload = learner_workload(job, sizes, target_mesh(kind, sizes.mesh))
    program: Any = workload.programs["accumulate"].lowered.compile()
    length = sizes.lengths[0]
    slices = SHAPES["tpu"].vocabulary_slices(length)
    one_slice = 4 * 2 * length * LLAMA.hidden * math.ceil(LLAMA.vocab_size / (slices * 128)) * 128
    dense = LAYERS * (program.cost_analysis()["flops"] - one_slice) + slices * one_slice

    sampled = (length - PROMPT) // REPLY * REPLY
    until = np.arange(1, length + 1)
    until[:PROMPT] = PROMPT + sampled
    until[PROMPT : PROMPT + sampled] = PROMPT + (np.arange(sampled) // REPLY + 1) * REPLY
    blocks = np.count_nonzero(describe_mask(until, BLOCK).by_query.block_mask)
    splash = SPLASH_MATMULS * LLAMA.attention_matmul_flops() * blocks * BLOCK**2
    pairs = int((until - np.arange(length))[: PROMPT + sampled].sum())
    least = 6 * (
        LLAMA.layer_weights() * (PROMPT + sampled)
        + HEAD * sampled
        + LLAMA.attention_matmul_flops() * pairs
    )

    shapes = {
        tuple(map(int, dims.split(",")))
        for _, _, dims, _ in ARRAY.findall(program.as_text())
        if dims
    }
    return {
        "tokens in a row": f"{length:,}",
        "TFLOP outside the kernels (compiled)": f"{dense / 1e12:.1f}",
        "TFLOP in splash attention (calculated)": f"{splash / 1e12:.1f}",
        "least TFLOP (calculated)": f"{least / 1e12:.1f}",
        "ratio": f"{(dense + splash) / least:.2f}",
        "largest array": str(max(shapes, key=math.prod)),
        "arrays with an axis of tokens and one of the vocabulary": str(
            sum(length in shape and LLAMA.vocab_size in shape for shape in shapes)
        ),
    }
