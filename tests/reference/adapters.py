"""The adapters whose results with PEFT are stored. It needs neither JAX nor torch."""

import numpy as np

from tests.reference.cases import Case

RANK, ALPHA = 2, 3
TRAINED = {
    "tied": Case("tied", kl_coef=0.2, entropy_coef=0.3),
    "granitemoe": Case("granitemoe", kl_coef=0.2),
    "gpt_oss": Case("gpt_oss", entropy_coef=0.3),
    "qwen3_moe_mixed": Case("qwen3_moe_mixed"),
}
"""Each has an adapter on every matrix that can have one. Granite's head is tied too."""

_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
_ENDS = ["embed_tokens", "lm_head"]
SAVED = {
    "default": ("llama", {}),
    "scaled": (
        "llama",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "lora_dropout": 0.1,
            "rank_pattern": {"1.self_attn.q_proj": 3, "[ud].*_proj": 1},
            "alpha_pattern": {"^model.layers.0.mlp.gate_proj": 7},
            "exclude_modules": ["o_proj"],
        },
    ),
    "one_layer": ("qwen3", {"layers_to_transform": [1], "layers_pattern": "layers"}),
    "dora": ("biased", {"use_dora": True, "target_modules": r".*\.(k|down)_proj", "bias": "all"}),
    "whole_modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied_head": ("tied", {"target_modules": ["lm_head"]}),
    "tied_ends": ("tied", {"target_modules": _ENDS}),
    "tied_own_embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "kept_tied": ("tied", {"target_modules": _ENDS, "ensure_weight_tying": True}),
    "kept_tied_whole": ("tied", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    "more_tokens": ("tied", {"vocab_size": 72}),
    "vision": ("gemma3", {"target_modules": ["q_proj", "embed_tokens"]}),
    "experts": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
    "interleaved": ("gpt_oss_mxfp4", {"target_modules": [], "target_parameters": _EXPERTS[:1]}),
    "down_only": (
        "qwen3_5_moe",
        {"target_modules": ["in_proj_z"], "target_parameters": _EXPERTS[1:]},
    ),
}
"""The base and the `LoraConfig` of adapters that PEFT saved. `vocab_size` resizes the base."""


def factor(name, shape):
    """The value of one of slicerl's adapter tensors in the `TRAINED` cases."""
    random = np.random.RandomState(list(name.encode()))
    return random.normal(0, 0.2 if "lora_A" in name else 0.05, shape).astype(np.float32)
