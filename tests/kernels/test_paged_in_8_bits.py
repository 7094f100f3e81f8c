"""The real sampler with its cache in 8 bits, against the NumPy pass, which rounds nothing."""

import jax
import numpy as np
import pytest

from slicerl.kernels.quantization import DTYPES
from slicerl.types import Manifest, Version
from tests import engines, oracle, tiny
from tests.kernels.helpers import slow
from tests.reference.cases import prompt

MEAN_ERRORS = {"int8": 0.02, "float8": 0.08}


@pytest.mark.parametrize(
    ("family", "bits", "kernels", "chips"),
    [
        ("llama", "int8", "cpu", 1),
        slow("gpt_oss", "int8", "tpu", 2),
        slow("qwen3_5_text", "float8", "gpu", 2),
        slow("gemma3_text", "float8", "xla", 4),
        slow("deepseek_v3", "int8", "tpu", 2),
        slow("deepseek_v3", "int8", "gpu", 1),
        slow("glm4_moe_lite", "float8", "xla", 2),
        *(slow(family, "int8", "cpu", 1) for family in tiny.FAMILIES if family != "llama"),
    ],
)
def test_a_group_samples_close_to_the_model_and_repeats(family, bits, kernels, chips, tmp_path):
    values = {"model.kernels": kernels, "sampling.tensor_parallel": chips, "sampling.slots": 4}
    values |= {"sampling.quantize_cache": bits, "sampling.ignore_eos": True, "replay.max_lag": 0}
    values |= {"sampling.max_prompt_tokens": 200, "sampling.max_new_tokens": 20}
    job = engines.make_job(tiny.make_model(tmp_path, family), values)
    sampler = engines.make_sampler(job, Manifest(Version(1, 0), ()), chips)
    assert DTYPES[bits] in {array.dtype for array in jax.live_arrays()}

    # They share whole pages of the prompt, and get copies of its last one, scales included.
    prompt_ids = prompt(140)
    requests = [engines.request(number, prompt_ids, 8) for number in range(3)]
    replies, _ = engines.generate(sampler, requests)
    weights = engines.file_weights(job)
    errors = []
    for reply in replies.values():
        error = np.abs(reply.logprobs - oracle.logprobs(job, weights, prompt_ids, reply.tokens))
        if job.architecture.experts:
            # Rounding can tip a router's choice, and the token then has other experts.
            chosen = oracle.choices(job, weights, [*prompt_ids, *reply.tokens[:-1]])[-8:]
            recorded = np.concatenate(reply.routing)[-8:]
            error = error[(np.sort(chosen) == np.sort(recorded)).all((1, 2))]
        errors += list(error)
    assert len(errors) >= 20 and 1e-6 < np.mean(errors) < MEAN_ERRORS[bits]

    engines.load(sampler, Manifest(Version(1, 1), ()))
    alone, _ = engines.generate(sampler, requests[2:])
    np.testing.assert_array_equal(alone[2].logprobs, replies[2].logprobs)
