"""Each family's log-probs and gradient against torch's, through the learner and its packing."""

import ml_dtypes
import numpy as np
import pytest

from slicerl.checkpoints.export import export
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.model.spec import is_buffer
from tests import engines, reference, runs, tiny
from tests.learner import batches
from tests.reference import cases

# The default suite has those that between them use every part of a spec.
QUICK = {("granitemoe", 1), ("olmo3", 4), ("gpt_oss", 1), ("qwen3_5_moe_text", 1)}
QUICK |= {("deepseek_v3", 1), ("gemma4_text", 1), ("nemotron_h_latent", 1)}


def datums(stored):
    sequences = cases.batch()
    ends = np.cumsum([len(sequence.said) for sequence in sequences])
    recorded = np.split(stored["recorded"], ends[:-1])
    return [
        engines.datum(s.asked, s.said, logprobs, s.advantage, 1 / (12 * len(s.said)), s.group)
        for s, logprobs in zip(sequences, recorded, strict=True)
    ]


def case(variant, devices, kernels="auto"):
    is_quick = (variant, devices) in QUICK and kernels == "auto"
    marks = [] if is_quick else [pytest.mark.slow]
    if devices == 1 and kernels == "auto":
        marks.append(pytest.mark.accelerator)
    return pytest.param(variant, devices, kernels, marks=marks)


CASES = [case(name, devices) for name in tiny.FAMILIES for devices in (1, 4)]
CASES += [case("qwen3_5_text", 1, "xla"), case("qwen3_5_text", 1, "gpu"), case("qwen3_5", 4, "tpu")]
CASES += [
    case(name, 1, kernels)
    for name in ("deepseek_v3", "gemma4_text", "nemotron_h")
    for kernels in ("xla", "gpu", "tpu")
]


@pytest.mark.parametrize(("variant", "devices", "kernels"), CASES)
def test_every_tensor_has_torchs_gradient(variant, devices, kernels, tmp_path):
    stored = reference.under(reference.load("families"), f"{variant}/")
    values = {"learner.tensor_parallel": min(devices, 2), "learner.replay_routing": False}
    values["model.kernels"] = kernels
    model = tiny.make_model(tmp_path, variant)
    job = engines.make_job(model, batches.SGD | batches.AT_TEMPERATURE | values)
    learner = engines.Learner(job, devices)
    metrics = learner.train(datums(stored), 1.0)
    assert metrics.loss == pytest.approx(float(stored["loss"]), abs=1e-5)

    before = engines.file_weights(job)
    after = learner.weights()
    wanted = reference.under(stored, "gradient/")
    assert wanted.keys() == after.keys()
    assert all(map(is_buffer, before.keys() - after.keys()))
    for name, expected in wanted.items():
        found = reference.sketch(before[name].astype(np.float32) - after[name])
        size = np.abs(expected).max()
        assert size > 1e-4, name
        np.testing.assert_allclose(found, expected, atol=3e-6 + 1e-4 * size, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_selection_bias_stays_as_it_is_in_bfloat16_and_under_weight_decay(lora_rank, tmp_path):
    model = tiny.make_model(tmp_path / "model", "glm4_moe")
    values = {"model__dtype": "bfloat16", "learner__lora_rank": lora_rank}
    given = runs.values(model, tmp_path, steps=1, env__eval=None, learner__weight_decay=1, **values)
    runs.train(given)
    export(given["run_dir"], f"{tmp_path}/export", "bfloat16")
    job = engines.make_job(f"{tmp_path}/export", {"model.dtype": "bfloat16"})
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    bias = engines.file_weights(engines.make_job(model))[name]
    assert (bias.astype(ml_dtypes.bfloat16) != bias).all()
    exported = engines.file_weights(job)
    assert {one for one in exported if exported[one].dtype == np.float32} == {name}
    np.testing.assert_array_equal(exported[name], bias)

    sampler = engines.make_sampler(job, engines.Learner(job).publish())
    np.testing.assert_array_equal(sampler.model.layers[1].mlp.selection_bias.array, bias)
    programs = LearnerPrograms(LearnerSpec.of(job), engines.make_kernels("cpu"))
    (held,) = programs.cast.eval_shape(programs.held).values()
    assert held.dtype == np.float32
