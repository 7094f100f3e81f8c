"""What the chips of a sharded learner send each other, read from the compiled program."""

import dataclasses
import math
import re

import jax
import pytest

from slicerl.devices.mesh import by_rows
from slicerl.learner.memory import RowLayout
from slicerl.learner.packing import empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from tests import engines, tiny

LAYERS = 7
"""No other size in the program is a multiple of it."""


@pytest.mark.slow
def test_a_pool_exchanges_one_layers_experts_and_never_their_stack(tmp_path):
    spec = LearnerSpec.of(engines.make_job(tiny.make_model(tmp_path, "qwen3_moe")))
    model = dataclasses.replace(spec.architecture, layers=spec.architecture.layers[:1] * LAYERS)
    kernels = engines.make_kernels("xla", data=2, model=2)
    layout = RowLayout(expert_parallel=2)
    programs = LearnerPrograms(dataclasses.replace(spec, architecture=model), kernels, layout)
    batch = jax.device_put(empty_microbatch(2, 384), by_rows(kernels.mesh))
    accumulate, arguments = programs.calls(batch)["accumulate"]
    text = accumulate.lower(*arguments).compile().as_text()

    exchanged = " ".join(re.findall(r" = (.*?) all-to-all\(", text))
    shapes = [map(int, sizes.split(",")) for sizes in re.findall(r"\[([\d,]+)\]", exchanged)]
    assert shapes
    assert all(math.prod(shape) % LAYERS for shape in shapes)
