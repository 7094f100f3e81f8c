"""What each family makes of a config.json."""

import contextlib
import copy
import itertools
import re

import jax
import numpy as np
import pytest
from transformers import AutoConfig

from slicerl.errors import InputError
from slicerl.model.architecture import Architecture
from slicerl.model.exported_config import exported_config
from slicerl.model.families import FAMILIES
from slicerl.model.skeleton import Skeleton
from slicerl.model.spec import periodic_runs
from slicerl.types import Lora
from slicerl.weights.loading import tensor_shape
from tests import engines, tiny
from tests.compiled.models import WHOLE

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def read(variant, **overrides):
    return Architecture.from_config(tiny.make_config(variant, **overrides))


def as_transformers_reads(config):
    given = {name: value for name, value in config.items() if name != "model_type"}
    return AutoConfig.for_model(config["model_type"], **copy.deepcopy(given)).to_dict()


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))
def test_missing_keys_take_the_defaults_of_transformers(family):
    bare = {"model_type": family}
    if family == "olmo3":  # The installed transformers lacks this default of later ones.
        bare["rope_theta"] = FAMILIES[family].defaults["rope_theta"]
    if family == "glm4_moe":  # Half of its default head is an odd number of entries.
        bare["head_dim"] = 128
    assert Architecture.from_config(bare) == Architecture.from_config(as_transformers_reads(bare))


@pytest.mark.parametrize("variant", tiny.FAMILIES)
def test_a_config_means_the_same_once_saved_by_transformers_or_exported(variant):
    config = tiny.make_config(variant)
    saved = as_transformers_reads(config)
    exported = [exported_config(each, "float32") for each in (config, saved)]
    for other in saved, *exported, *map(as_transformers_reads, exported):
        assert Architecture.from_config(other) == read(variant)


def test_an_export_gives_transformers_4_a_partial_rope():
    saved = as_transformers_reads(tiny.make_config("glm4_moe", partial_rotary_factor=0.25))
    exported = exported_config(saved | {"partial_rotary_factor": None}, "bfloat16")
    del exported["rope_parameters"]
    assert Architecture.from_config(exported) == read("glm4_moe", partial_rotary_factor=0.25)


def test_an_export_gives_transformers_4_both_of_gemmas_ropes():
    saved = as_transformers_reads(tiny.make_config("gemma3"))
    exported = exported_config(saved, "bfloat16")["text_config"]
    del exported["rope_parameters"]
    assert Architecture.from_config(saved | {"text_config": exported}) == read("gemma3")
    assert exported["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("config", "parameters", "active_billions"),
    [
        (
            {
                "model_type": "qwen3_moe",
                "vocab_size": 151936,
                "num_hidden_layers": 48,
                "head_dim": 128,
            },
            30_532_122_624,
            3.4,
        ),
        (
            {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
            20_914_757_184,
            4.2,
        ),
        ({"model_type": "qwen3_5_moe"}, 34_660_610_688, 3.5),
        (WHOLE["DeepSeek-V3"], 671_026_419_200, 37.6),
        (WHOLE["Kimi-K2"], 1_026_408_232_448, 32.9),
        (WHOLE["GLM-4.7-Flash"], 29_943_393_920, 3.9),
        (WHOLE["GLM-4.5-Air"], 106_852_251_264, 13.4),
        (WHOLE["MiniMax-M2"], 228_689_764_864, 11.0),
        (WHOLE["Mixtral-8x7B"], 46_702_792_704, 12.9),
        # Its files also hold projections for keys and values that nothing reads.
        (WHOLE["Gemma-4-E2B"], 4_647_449_891 - 18_880_512, 4.6),
        (WHOLE["Gemma-4-26B-A4B"], 25_233_141_790, 3.8),
        (WHOLE["Gemma-4-31B"], 30_697_345_340, 30.7),
        (WHOLE["Nemotron-3-Nano"], 31_577_940_288, 3.6),
    ],
)
def test_parameter_counts_of_published_models(config, parameters, active_billions):
    architecture = Architecture.from_config(config)
    assert architecture.parameters == parameters
    assert round(architecture.active_parameters / 1e9, 1) == active_billions


@pytest.mark.parametrize(
    ("variant", "overrides", "named"),
    [
        ("llama", {"num_local_experts": 8}, "num_local_experts"),
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("qwen3_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen3_moe", {"num_experts": 10**9}, "at most 4,096"),
        ("qwen3_moe", {"num_local_experts": 8}, "num_local_experts"),
        ("qwen3_moe", {"mlp_only_layers": "1"}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_moe", {"norm_topk_prob": "no"}, "norm_topk_prob"),
        ("qwen3_moe", {"quantization_config": FP8 | {"weight_block_size": None}}, "weight_block"),
        ("qwen3_moe", {"quantization_config": FP8 | {"activation_scheme": "static"}}, "activation"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling"),
        ("granitemoe", {"residual_multiplier": None}, "residual_multiplier"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma3_text", {"rope_parameters": {"rope_type": "default"}}, "rope_parameters"),
        ("olmo3", {"rope_scaling": "yarn"}, "rope_scaling"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "mish"}, "hidden_activation"),
        ("gemma3", {"architectures": ["Gemma3ForSequenceClassification"]}, "architectures"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act"),
        ("gpt_oss", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"linear_num_value_heads": 6}, "linear_num_value_heads"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("qwen3_5", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor"),
        ("qwen3_5", {"rope_parameters": {"partial_rotary_factor": 2}}, "partial_rotary_factor"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 3}, "n_group"),
        ("deepseek_v3", {"topk_group": 1}, "topk_group"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("glm4_moe_lite", {"first_k_dense_replace": 2}, "first_k_dense_replace"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"shared_intermediate_size": 8}, "shared_intermediate_size"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_global_key_value_heads": 3}, "num_global_key_value_heads"),
        ("gemma4_text", {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ("gemma4_text", {"vocab_size_per_layer_input": 32}, "vocab_size_per_layer_input"),
        ("nemotron_h", {"hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        ("nemotron_h", {"time_step_limit": [0, 1]}, "time_step_limit"),
        ("nemotron_h", {"mamba_proj_bias": True}, "mamba_proj_bias"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(variant, overrides, named):
    with pytest.raises(InputError, match=named):
        read(variant, **overrides)


@pytest.mark.parametrize("variant", tiny.FAMILIES)
def test_a_field_of_any_type_is_read_or_refused_and_never_crashes(variant):
    config = tiny.make_config(variant)
    family = FAMILIES[config["model_type"]]
    names = {*family.read(config), "layer_types", "rope_parameters", "rope_scaling", "text_config"}
    for name, value in itertools.product(names, [None, -1, 0, 0.5, True, "x", [[]], {"x": []}]):
        changed = [config | {name: value}]
        if family.wraps:
            changed.append(config | {"text_config": config["text_config"] | {name: value}})
        for each in changed:
            with contextlib.suppress(InputError):
                Architecture.from_config(each)


@pytest.mark.parametrize(
    ("layers", "bodies"),
    [
        ("a", 1),
        ("a" * 99, 1),
        ("ab" * 12, 2),
        ("aaab" * 10, 4),
        ("aaaaab" * 10 + "aa", 7),
        ("a" * 28 + "bbbb", 2),
        ("abcab", 5),
    ],
)
def test_periods_cover_each_layer_once_and_in_order_with_few_bodies(layers, bodies):
    runs = periodic_runs(layers)
    visited = [number for run in runs for period in zip(*run, strict=True) for number in period]
    assert visited == list(range(len(layers)))
    stacks = [numbers for run in runs for numbers in run]
    assert all(len({layers[number] for number in numbers}) == 1 for numbers in stacks)
    assert len(stacks) == bodies


def test_the_program_of_unlike_layers_does_not_grow_with_their_number():
    kernels = engines.make_kernels("xla")
    tokens = np.zeros((1, 16), np.int32)

    def operations(layers):
        architecture = read("qwen3_5_moe", num_hidden_layers=layers)
        skeleton = Skeleton(architecture, stacked=True)

        def hidden(weights):
            mixers = kernels.packed_mixers(tokens, tokens, 16, architecture.windows)
            return skeleton.fill(weights).forward(tokens, tokens, mixers, kernels)

        leaves = skeleton.leaves.values()
        weights = {leaf.name: jax.ShapeDtypeStruct(leaf.shape, "float32") for leaf in leaves}
        return str(jax.make_jaxpr(hidden)(weights)).count("dot_general")

    assert operations(4) == operations(40) > 10


@pytest.mark.parametrize("variant", tiny.FAMILIES)
def test_the_modules_have_the_specs_tensors_and_adapters(variant):
    architecture = read(variant)
    leaves = Skeleton(architecture, stacked=True, lora=Lora(2, 4)).leaves.values()
    shapes = {name: tensor_shape(leaf) for leaf in leaves for name in leaf.tensor_names}
    adapted = {name.replace(".lora_A", "") for name in shapes if ".lora_A" in name}
    assert adapted == set(architecture.adaptable())
    assert not any(
        "router" in name or re.search(r"(\.|expert_)gate\.weight", name) for name in adapted
    )
    assert shapes == architecture.tensor_shapes() | architecture.adapter_shapes(2)


@pytest.mark.parametrize("wrapper", ["gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"])
def test_a_wrapper_and_its_text_model_accept_each_others_class(wrapper):
    for variant, other in itertools.permutations([wrapper, f"{wrapper}_text"]):
        classes = tiny.make_config(other)["architectures"]
        assert classes != tiny.make_config(variant)["architectures"]
        assert read(variant, architectures=classes) == read(variant)
