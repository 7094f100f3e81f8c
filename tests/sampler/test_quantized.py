"""The real sampler with 8-bit weights, against the NumPy pass on weights that NumPy rounded."""

import jax
import ml_dtypes
import numpy as np
import pytest

from slicerl.types import Manifest, Version
from tests import engines, oracle, tiny
from tests.kernels.helpers import slow
from tests.reference.cases import prompt

NOT_ROUNDED = ("router", ".gate.", "shared_expert_gate", "conv1d", "kv_b_proj", ".lora_")


def rounded(weights, name):
    """Returns what the weights stand for once their matrices are in 8 bits."""
    found = dict(weights)
    for tensor, weight in weights.items():
        if weight.ndim < 2 or "bias" in tensor or any(part in tensor for part in NOT_ROUNDED):
            continue
        is_integer = name == "int8" or "embed_tokens" in tensor or "lm_head" in tensor
        scale = np.abs(weight).max(-1, keepdims=True) * np.float32(1 / (127 if is_integer else 448))
        values = weight / scale
        values = np.floor(values + 0.5) if is_integer else values.astype(ml_dtypes.float8_e4m3fn)
        found[tensor] = values.astype(np.float32) * scale
    return found


def assert_samples_from(sampler, job, weights):
    requests = [engines.request(number, prompt(9 + number), 6) for number in range(3)]
    replies, _ = engines.generate(sampler, requests)
    for asked in requests:
        reply = replies[asked.episode]
        expected = oracle.logprobs(job, weights, asked.tokens, reply.tokens)
        np.testing.assert_allclose(reply.logprobs, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "name", "kernels", "chips"),
    [
        ("qwen3_moe", "float8", "cpu", 1),
        slow("gpt_oss", "int8", "tpu", 2),
        slow("qwen3_5_moe_text", "float8", "gpu", 2),
        slow("qwen2", "int8", "xla", 4),
        slow("deepseek_v3", "int8", "gpu", 2),
        slow("gemma4_text", "int8", "gpu", 2),
        slow("nemotron_h_latent", "int8", "gpu", 2),
        # Many values of FP8 lie exactly halfway between two of int8, and may round either way.
        *(slow(one, "float8" if "fp8" in one else "int8", "cpu", 1) for one in tiny.FAMILIES),
    ],
)
def test_it_samples_from_the_rounded_weights(family, name, kernels, chips, tmp_path):
    values = {"model.kernels": kernels, "sampling.tensor_parallel": chips, "sampling.slots": 4}
    values["sampling.quantize_weights"] = name
    job = engines.make_job(tiny.make_model(tmp_path, family), values)
    sampler = engines.make_sampler(job, Manifest(Version(1, 0), ()), chips)
    assert_samples_from(sampler, job, rounded(engines.file_weights(job), name))
    assert np.dtype("int8") in {array.dtype for array in jax.tree.leaves(sampler.model)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kernels", "chips", "learner"),
    [
        ("qwen2", "cpu", 1, {"lora_rank": 4}),
        ("qwen2", "cpu", 1, {"freeze": ["*.0.*", "*.k_proj.weight"]}),
        ("gpt_oss", "gpu", 4, {"lora_rank": 4, "lora_targets": ["*", "lm_head", "*.experts.*"]}),
        ("qwen3_moe", "cpu", 1, {"lora_rank": 4, "lora_targets": ["lm_head", "*.experts.*"]}),
        ("qwen3_5", "xla", 4, {"lora_rank": 4, "lora_targets": ["*.k_proj", "*.in_proj_[ab]"]}),
        ("qwen3_5", "xla", 2, {"lora_rank": 4}),
        ("deepseek_v3", "xla", 2, {"lora_rank": 4}),
        ("gemma4", "xla", 4, {"lora_rank": 4}),
        ("nemotron_h", "cpu", 2, {"lora_rank": 4, "lora_targets": ["*", "*.experts.*"]}),
        ("olmo2", "xla", 4, {"freeze": ["*.0.*", "*.q_proj"]}),
    ],
)
def test_trained_weights_meet_a_rounded_base(family, kernels, chips, learner, tmp_path):
    """On 4 chips, each key-value head is copied."""
    values = {f"learner.{name}": value for name, value in learner.items()}
    model = tiny.make_model(tmp_path, family)
    job = engines.make_job(model, values | {"sampling.quantize_weights": "float8"})
    datums = [engines.datum(prompt(5), prompt(7), [-1.0] * 7)]
    learners = engines.Learner(job, 2), engines.Learner(engines.make_job(model, values), 2)
    for one in learners:
        one.train(datums, 0.01)
    weights = rounded(engines.file_weights(job) | learners[1].weights(), "float8")
    for name in [name for name in weights if ".lora_A." in name]:
        update = weights[name.replace("lora_A", "lora_B")] @ weights[name]
        adapted = name.replace(".lora_A", "")
        weights[adapted] = weights[adapted] + update * job.lora.alpha / job.lora.rank
    sampling = {"model.kernels": kernels, "sampling.tensor_parallel": chips, "sampling.slots": 4}
    job = engines.make_job(model, values | sampling | {"sampling.quantize_weights": "float8"})
    assert_samples_from(engines.make_sampler(job, learners[0].publish(1), chips), job, weights)
