"""What the pass through the layers leaves for the backward pass."""

import jax
import pytest

from slicerl.learner.packing import empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from tests import engines, tiny


@pytest.mark.parametrize(
    ("kernels", "values"),
    [
        ("tpu", {"model.dtype": "bfloat16"}),
        ("tpu", {"learner.lora_rank": 2}),
        ("cpu", {"learner.lora_rank": 2}),
        ("cpu", {}),
    ],
)
def test_no_second_copy_of_the_layers_weights_is_kept(tmp_path, kernels, values):
    job = engines.make_job(tiny.make_model(tmp_path, "qwen3_moe"), values)
    programs = LearnerPrograms(LearnerSpec.of(job), engines.make_kernels(kernels))
    weights = programs.trained, programs.trained, programs.frozen
    program = jax.make_jaxpr(programs._accumulate)(*weights, empty_microbatch(1, 512))
    matrices = {leaf.shape for leaf in programs.leaves.values() if leaf.stacked}
    matrices = {shape for shape in matrices if len(shape) > 2}
    layers = next(iter(matrices))[0]
    scans = [step for step in program.eqns if step.primitive.name == "scan"]
    forward = next(scan for scan in scans if scan.params["length"] == layers)
    # What has an axis more than in one layer's step is stacked up. The rest is only carried along.
    pairs = zip(forward.outvars, forward.params["jaxpr"].outvars, strict=True)
    kept = {whole.aval.shape for whole, step in pairs if whole.aval.ndim > step.aval.ndim}
    assert kept
    assert not kept & matrices
