import json

import pytest

from slicerl.devices.hardware import GIB, SliceType
from slicerl.errors import InputError
from slicerl.preflight.check import job_from_config_json
from slicerl.sampler.sizes import sampler_memory, sampler_sizes
from tests.plan.cases import (
    COMPILER,
    FOR_CACHE,
    LLAMA_8B,
    LLAMA_70B,
    ODD_HEADS_OF_64,
    QWEN3_8B,
    QWEN3_32B,
    plan,
)


def test_a_model_that_is_too_large_gets_remedies_that_fit_and_no_compilation(experiment, compiled):
    planned = plan(experiment(LLAMA_8B, rollout="v5litepod-1"))
    assert not compiled and not planned.rollout.fits
    gib = 8_030_261_248 / GIB
    assert planned.rollout.gib_parts["weights"] == pytest.approx(2 * gib, abs=0.01)
    assert planned.rollout.would_fit == [
        "weights in 8 bits: --sampling.quantize_weights int8",
        "a larger slice: --cluster.rollout_slice v5litepod-4",
    ]
    assert "DOES NOT FIT" in planned.as_text()
    with pytest.raises(InputError, match=r"rollout worker does not fit v5litepod-1"):
        planned.require_fit()


@pytest.mark.parametrize("prompts", [1, 64, 4096])
def test_llama_8b_leaves_room_on_v5e_by_default_whatever_the_batch(experiment, prompts):
    values = {
        "sampling.max_new_tokens": 1536,
        "sampling.prompts_per_step": prompts,
    }
    job = job_from_config_json(experiment(LLAMA_8B, values=values))
    rollout = SliceType.parse("v5litepod-8").hardware()
    assert sampler_memory(job, rollout) < 0.85 * rollout.memory


@pytest.mark.usefixtures("without_libtpu")
@pytest.mark.parametrize("generation", ["v5litepod", "v6e"])
def test_without_libtpu_llama_8b_is_lowered_with_its_kernels_and_estimated(
    experiment, compiled, generation
):
    planned = plan(experiment(LLAMA_8B, rollout=f"{generation}-8", values=COMPILER["settings"]))
    planned.require_fit()
    found = json.loads(json.dumps(planned.as_json()))
    worker = found["rollout"]
    assert not compiled and not found["compiled"] and not worker["compiled"]
    assert worker["kernels"] == FOR_CACHE
    assert "not compiled" in planned.as_text()

    assert worker["cache_tokens"] == worker["sizes"]["cache_tokens"] >= 256 * 2048
    assert {"slots", "slot_tokens", "prompts", "prompt_tokens"} < worker["sizes"].keys()
    # Keys and values of 32 layers, with 8 heads of 128 in bfloat16, over 8 chips.
    cache_gib = worker["cache_tokens"] * 2 * 32 * 8 * 128 * 2 / 8 / GIB
    assert worker["gib_parts"]["cache"] == pytest.approx(cache_gib, abs=0.01)
    if stored := COMPILER["rollout"].get(worker["slice"]):
        assert stored["sizes"].items() <= (worker["mesh"] | worker["sizes"]).items()
        assert 0 <= worker["gib_parts"]["working memory"] - stored["gib_working"] < 0.5


@pytest.mark.usefixtures("without_libtpu")
def test_odd_heads_lora_and_later_turns_are_lowered_too(experiment):
    values = {"learner.lora_rank": 4, "sampling.max_turns": 2, "sampling.slots": 3}
    planned = plan(experiment(ODD_HEADS_OF_64, rollout="v6e-1", values=values))
    assert planned.rollout.fits and planned.rollout.kernels == FOR_CACHE


@pytest.mark.usefixtures("without_libtpu")
@pytest.mark.parametrize(
    ("model", "tokens", "rollout"),
    [
        (QWEN3_8B, 32768, "v5litepod-8"),
        (QWEN3_32B, 16384, "v5litepod-16"),
        (LLAMA_70B, 8192, "v6e-16"),
    ],
    ids=["Qwen3-8B", "Qwen3-32B", "Llama-3.1-70B"],
)
def test_long_sequences_fit_and_are_lowered_with_nothing_tuned(experiment, model, tokens, rollout):
    values = {
        "sampling.prompts_per_step": 64,
        "sampling.group_size": 16,
        "sampling.max_new_tokens": tokens - 512,
    }
    worker = plan(experiment(model, rollout=rollout, values=values)).rollout
    assert worker.fits and worker.basis == "estimate" and worker.kernels == FOR_CACHE
    assert worker.sizes["slot_tokens"] == tokens
    assert worker.sizes["cache_tokens"] > 16 * tokens


def test_heads_are_copied_where_the_weights_need_more_chips_than_there_are_heads(experiment):
    def heads_and_chips(model, rollout):
        job = job_from_config_json(experiment(model))
        hardware = SliceType.parse(rollout).hardware()
        assert sampler_memory(job, hardware) < hardware.memory
        sizes = sampler_sizes(job, hardware)
        return sizes.heads(job.architecture.attention).kv_heads, sizes.mesh.model

    assert heads_and_chips(LLAMA_70B, "v5litepod-16") == (16, 16)
    assert heads_and_chips(LLAMA_8B, "v5litepod-16") == (8, 8)


def test_a_pool_that_cannot_hold_one_sequence_is_refused(experiment):
    values = {"sampling.max_new_tokens": 1536, "sampling.cache_tokens": 2047}
    with pytest.raises(
        InputError, match=r"cache_tokens is 2,047, but one sequence can reach 2,048"
    ):
        plan(experiment(LLAMA_8B, rollout="v5litepod-8", values=values))
    values["sampling.cache_tokens"] = 2048
    job = job_from_config_json(experiment(LLAMA_8B, rollout="v6e-8", values=values))
    sizes = sampler_sizes(job, SliceType.parse("v6e-8").hardware())
    assert (sizes.dp_ranks, sizes.pool_tokens) == (1, 2048)
