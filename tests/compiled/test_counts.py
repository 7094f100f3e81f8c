"""What the programs may cost on an H100, by the count of XLA's compiler."""

import pytest

from tests.compiled.models import WHOLE, stored

pytestmark = pytest.mark.slow

SHORT = "8,8,256,768"
SAMPLING = "32,8,256,512"


def test_the_delta_rule_launches_few_kernels_for_a_row(costs):
    found = costs(stored("qwen3.5-0.8b"), SHORT, "accumulate")
    assert found["row_tokens"] == 8192
    assert found["accumulate"]["launches"] <= 15_000


@pytest.mark.parametrize(
    ("name", "chips"),
    [
        ("MiniMax-M2", 128),
        ("GLM-4.7-Flash", 16),
        ("GLM-4.5-Air", 64),
        ("Mixtral-8x7B", 16),
        ("Gemma-4-E2B", 8),
        ("Gemma-4-26B-A4B", 16),
        ("Nemotron-3-Nano", 16),
    ],
)
def test_a_whole_model_launches_few_kernels_for_a_row(costs, name, chips):
    found = costs(WHOLE[name], "512,8,256,768", "accumulate", chips=chips)
    assert found["accumulate"]["launches"] <= 15_000


def test_all_layers_of_deepseek_would_launch_few_kernels_on_one_chip(costs):
    """No chip holds them. They are a scan's steps, so each further one launches as many."""
    cut = WHOLE["DeepSeek-V3"] | {"first_k_dense_replace": 0, "n_routed_experts": 16}
    cut["vocab_size"] = 32000
    settings = {"learner.keep_activations": "inputs", "learner.microbatch_tokens": 8192}
    two, three = (
        costs(cut | {"num_hidden_layers": n}, SHORT, "accumulate", settings)["accumulate"]
        for n in (2, 3)
    )
    assert three["launches"] + 58 * (three["launches"] - two["launches"]) <= 15_000


@pytest.mark.parametrize(
    ("name", "chips", "cut"),
    [
        ("DeepSeek-V3", 8, {"num_hidden_layers": 4, "first_k_dense_replace": 1}),
        ("MiniMax-M2", 1, {"num_hidden_layers": 2}),
        ("GLM-4.7-Flash", 1, {"num_hidden_layers": 8}),
        ("GLM-4.5-Air", 1, {"num_hidden_layers": 3}),
        ("Mixtral-8x7B", 1, {"num_hidden_layers": 2}),
        ("Gemma-4-26B-A4B", 1, {"num_hidden_layers": 6}),
        ("Gemma-4-31B", 1, {"num_hidden_layers": 6}),
        ("Nemotron-3-Nano", 1, {"hybrid_override_pattern": "MEMEM*E"}),
    ],
)
def test_a_step_of_decoding_is_near_its_floor(costs, name, chips, cut):
    """With fewer layers the logits weigh more, so a whole model is nearer still."""
    settings = {"sampling.tensor_parallel": chips}
    found = costs(WHOLE[name] | cut, SAMPLING, "decode", settings, chips)["sampler"]["decode"]
    assert 1 <= found["bytes_over_floor"] <= 1.25


def test_experts_get_long_rows_and_move_little_outside_their_matmuls(costs):
    found = costs(stored("qwen3-30b-a3b-cut"), SHORT, "accumulate")
    assert found["row_tokens"] == 8192
    # With rows of 1,024, and a cast and a second gradient in each microbatch, it was 90 MB.
    assert found["accumulate"]["mb_outside_matmuls_per_token"] <= 90 / 3


@pytest.mark.parametrize("workload", [SHORT, "2,1,512,32256"])
def test_a_dense_model_recomputes_little(costs, workload):
    found = costs(stored("qwen3-1.7b"), workload, "accumulate")
    assert 0.999 <= found["accumulate"]["flops_over_least"] <= 1.08
    assert 0.97 <= found["estimated_gib"] / found["compiled_gib"] <= 1.1


@pytest.mark.parametrize(
    ("name", "workload", "settings"),
    [
        ("qwen3-1.7b", "16,8,256,4096", {}),
        ("qwen3-8b", "16,8,512,7680", {"learner.lora_rank": 16}),
    ],
)
def test_both_engines_fit_one_chip_with_no_size_set(costs, name, workload, settings):
    found = costs(stored(name), workload, "accumulate update decode prefill", settings, shared=True)
    assert found["compiled_gib"] + found["sampler"]["compiled_gib"] <= found["available_gib"]


@pytest.mark.parametrize(("name", "launches"), [("qwen3-1.7b", 350), ("qwen3.5-0.8b", 500)])
def test_a_step_of_decoding_costs_what_its_live_replies_cost(costs, name, launches):
    wide = costs(stored(name), SAMPLING, "decode", live=8)["sampler"]
    narrow = costs(stored(name), "1,8,256,512", "decode", {"sampling.slots": 8})["sampler"]
    assert (wide["slots"], narrow["slots"]) == (256, 8)
    assert wide["decode"]["launches"] <= launches
    assert 1 <= wide["decode"]["bytes_over_floor"] <= 1.25
    assert wide["decode_live"]["gb"] <= 1.3 * narrow["decode"]["gb"]


@pytest.mark.parametrize("dtype", ["int8", "float8"])
def test_eight_bits_move_little_over_half_the_bytes_and_are_never_widened(costs, dtype):
    quantized = {"sampling.quantize_weights": dtype, "sampling.quantize_cache": dtype}
    plain, small = (
        costs(stored("qwen3-8b"), "32,8,256,768", "decode", settings)["sampler"]["decode"]
        for settings in ({}, quantized)
    )
    assert small["gb"] <= 0.6 * plain["gb"]
    assert small["working_gib"] <= plain["working_gib"] + 0.1
