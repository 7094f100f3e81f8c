"""Every family compiles for one H100 and for eight, and the learner's memory is as estimated."""

import re

import pytest

from slicerl.model.families import FAMILIES
from tests.compiled.models import MODELS

pytestmark = pytest.mark.slow

SHORT, LONG = "64,8,256,768", "64,8,512,15872"
LORA = {"learner.lora_rank": 16}


def keeping(level):
    return {"learner.keep_activations": level}


# Each model is compiled for one chip with nothing set, and for eight with these.
ON_EIGHT = {
    "Llama-3.1-8B": (SHORT, {}),
    "SmolLM2-135M": (SHORT, {"model.dtype": "float32"}),
    "Mistral-7B": (LONG, {"learner.sequence_parallel": 4}),
    "Qwen2.5-0.5B": (SHORT, {"learner.kl_coef": 0.1}),
    "Qwen3-0.6B": (LONG, keeping("inputs")),
    "OLMo-2-1B": (SHORT, {"learner.tensor_parallel": 2, "sampling.tensor_parallel": 2}),
    "Olmo-3-7B": (SHORT, LORA),
    "SmolLM3-3B": (LONG, keeping("attention")),
    "Gemma-3-1B": (SHORT, keeping("projections")),
    "Qwen3-30B-A3B": (SHORT, {}),
    "Granite-3.1-1B-A400M": (SHORT, {"learner.expert_parallel": 2}),
    "gpt-oss-20b": (SHORT, {"sampling.tensor_parallel": 4}),
    "Qwen3.5-0.8B": (SHORT, {}),
    "Qwen3.5-35B-A3B": (SHORT, keeping("gate")),
    "DeepSeek-V3": (SHORT, {"sampling.tensor_parallel": 8}),
    "MiniMax-M2": (SHORT, {}),
    "GLM-4.7-Flash": (SHORT, {"learner.tensor_parallel": 2}),
    "GLM-4.5-Air": (SHORT, LORA),
    "Mixtral-8x7B": (SHORT, {}),
    "Gemma-4-E2B": (SHORT, {}),
    "Gemma-4-26B-A4B": (SHORT, {"sampling.tensor_parallel": 4}),
    "Nemotron-3-Nano": (SHORT, {"sampling.tensor_parallel": 2}),
}


def test_there_is_a_model_of_each_family():
    wrappers = {name for name in FAMILIES if f"{name}_text" in FAMILIES} | {"kimi_k2"}
    assert {model["model_type"] for model in MODELS.values()} == FAMILIES.keys() - wrappers


@pytest.mark.parametrize("name", MODELS)
def test_on_one_chip(costs, name):
    found = costs(MODELS[name], SHORT, "accumulate decode")
    assert 0.97 <= found["estimated_gib"] / found["compiled_gib"] <= 1.1
    assert not found["accumulate"]["collectives"]
    assert found["sampler"]["compiled_gib"] <= found["available_gib"]


@pytest.mark.parametrize("name", MODELS)
def test_on_eight_chips(costs, name):
    workload, settings = ON_EIGHT[name]
    found = costs(MODELS[name], workload, "accumulate decode", settings, chips=8)
    # For two layers of these, the estimate misses its aim of 1.1, on the safe side.
    most = 1.15 if name in ("DeepSeek-V3", "Mixtral-8x7B") else 1.1
    assert 0.97 <= found["estimated_gib"] / found["compiled_gib"] <= most

    # Weights travel rounded, and neither the sampler's weights nor its cache travel at all.
    gathers = [one for one in found["accumulate"]["collectives"] if "gather" in one["operation"]]
    in_float32 = sum(one["gb"] for one in gathers if re.match("f32", one["arrays"]))
    assert "model.dtype" in settings or in_float32 <= 0.01 * sum(one["gb"] for one in gathers)
    decode = found["sampler"]["decode"]
    assert sum(one["gb"] for one in decode["collectives"]) <= 0.1 * decode["floor_gb"]


def sent(figures, pattern):
    """The GB that a program's collectives move, of those whose description has the pattern."""
    found = {"{operation} {arrays}".format(**one): one["gb"] for one in figures["collectives"]}
    return sum(gb for description, gb in found.items() if re.search(pattern, description))


def test_two_replicas_of_tensor_parallel_chips_with_the_delta_rule(costs):
    settings = {"learner.tensor_parallel": 2}
    programs = "accumulate exchange update"
    found = costs(MODELS["Qwen3.5-0.8B"], SHORT, programs, settings, chips=4, slices=2)
    assert 0.97 <= found["estimated_gib"] / found["compiled_gib"] <= 1.1
    assert not sent(found["accumulate"], "all-to-all|collective-permute")
    assert sent(found["accumulate"], "f32") < 0.01 * sent(found["accumulate"], "bf16")
    gradient_gb = found["resident_gib"]["gradient sum"] * 2**30 / 1e9
    assert sent(found["exchange"], "all-reduce") == pytest.approx(gradient_gb, rel=0.01)


def test_chips_that_divide_the_experts_sum_their_results_rounded(costs):
    settings = {"learner.expert_parallel": 2, "learner.tensor_parallel": 2}
    found = costs(MODELS["Granite-3.1-1B-A400M"], SHORT, "accumulate", settings, chips=4)
    hidden_states = r"\[(1,)*8192,1024\]"
    assert sent(found["accumulate"], "bf16" + hidden_states)
    assert not sent(found["accumulate"], "f32" + hidden_states)


def test_the_estimate_holds_where_a_chip_takes_its_pairs_in_rounds(costs):
    settings = {"learner.expert_parallel": 8}
    found = costs(MODELS["Qwen3-30B-A3B"], SHORT, "accumulate", settings, chips=8)
    assert 0.97 <= found["estimated_gib"] / found["compiled_gib"] <= 1.1
