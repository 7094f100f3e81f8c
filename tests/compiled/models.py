"""A published model of each family, as its config.json, cut to a few layers."""

import json
from pathlib import Path

CONFIGS = Path(__file__).parents[2] / "benchmarks" / "configs"


def stored(name, **changes):
    return json.loads((CONFIGS / name / "config.json").read_text()) | changes


def _model(family, vocab, hidden, mlp, heads, kv_heads, head_dim, layers=4, **more):
    return {
        "model_type": family,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_hidden_layers": layers,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": False,
        **more,
    }


_TIED = {"tie_word_embeddings": True}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 2,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_GEMMA4 = {"final_logit_softcapping": 30.0, **_TIED}
_LARGE_GEMMA4 = _GEMMA4 | {
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
_NANO_LAYERS = "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME"

# These are not cut. What they leave out is as transformers assumes it.
WHOLE = {
    "DeepSeek-V3": {"model_type": "deepseek_v3", "max_position_embeddings": 163840},
    "Kimi-K2": _model("kimi_k2", 163840, 7168, 18432, 64, 64, None, 61, first_k_dense_replace=1)
    | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1},
    "GLM-4.7-Flash": {"model_type": "glm4_moe_lite"},
    "GLM-4.5-Air": {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True},
    "MiniMax-M2": {"model_type": "minimax_m2", "rotary_dim": 64},
    "Mixtral-8x7B": {"model_type": "mixtral"},
    "Gemma-4-E2B": _model("gemma4_text", 262144, 1536, 6144, 8, 1, 256, 35, **_GEMMA4)
    | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    "Gemma-4-26B-A4B": _model("gemma4_text", 262144, 2816, 2112, 16, 8, 256, 30, **_LARGE_GEMMA4)
    | {"num_global_key_value_heads": 2, "enable_moe_block": True, "moe_intermediate_size": 704}
    | {"num_experts": 128, "top_k_experts": 8},
    "Gemma-4-31B": _model("gemma4_text", 262144, 5376, 21504, 32, 16, 256, 60, **_LARGE_GEMMA4)
    | {"num_global_key_value_heads": 4},
    "Nemotron-3-Nano": _model("nemotron_h", 131072, 2688, 1856, 32, 2, 128, 52, mamba_num_heads=64)
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712, "hybrid_override_pattern": _NANO_LAYERS},
}
_FOUR, _TWO = {"num_hidden_layers": 4}, {"num_hidden_layers": 2}

MODELS = {
    "Llama-3.1-8B": _model("llama", 128256, 4096, 14336, 32, 8, 128),
    "SmolLM2-135M": _model("llama", 49152, 576, 1536, 9, 3, 64, **_TIED),
    "Mistral-7B": _model("mistral", 32000, 4096, 14336, 32, 8, 128, sliding_window=4096),
    "Qwen2.5-0.5B": _model("qwen2", 151936, 896, 4864, 14, 2, 64, **_TIED),
    "Qwen3-0.6B": _model("qwen3", 151936, 1024, 3072, 16, 8, 128, **_TIED),
    "OLMo-2-1B": _model("olmo2", 100352, 2048, 8192, 16, 16, 128),
    "Olmo-3-7B": _model("olmo3", 100278, 4096, 11008, 32, 32, 128, sliding_window=4096)
    | _ALTERNATING,
    "SmolLM3-3B": _model("smollm3", 128256, 2048, 11008, 16, 4, 128, **_TIED)
    | {"no_rope_layer_interval": 2},
    "Gemma-3-1B": _model("gemma3_text", 262144, 1152, 6912, 4, 1, 256, **_TIED)
    | {"sliding_window": 512, "query_pre_attn_scalar": 256, **_ALTERNATING},
    "Qwen3-30B-A3B": stored("qwen3-30b-a3b-cut", num_hidden_layers=2),
    "Granite-3.1-1B-A400M": _model("granitemoe", 49155, 1024, 512, 16, 8, 64, **_TIED)
    | {"num_local_experts": 32, "num_experts_per_tok": 8},
    "gpt-oss-20b": _model("gpt_oss", 201088, 2880, 2880, 64, 8, 64, layers=2, sliding_window=128)
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "attention_bias": True},
    "Qwen3.5-0.8B": _model("qwen3_5_text", 248320, 1024, 3584, 8, 2, 256, **_TIED, **_HYBRID)
    | {"linear_num_value_heads": 16},
    "Qwen3.5-35B-A3B": _model("qwen3_5_moe_text", 248320, 2048, 512, 16, 2, 256, 2, **_HYBRID)
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512, "linear_num_value_heads": 32},
    # Where the experts would not fit one chip, there are fewer.
    "DeepSeek-V3": WHOLE["DeepSeek-V3"]
    | _TWO
    | {"first_k_dense_replace": 1, "n_routed_experts": 16},
    "MiniMax-M2": WHOLE["MiniMax-M2"] | _TWO | {"num_local_experts": 64},
    "GLM-4.7-Flash": WHOLE["GLM-4.7-Flash"] | _FOUR,
    "GLM-4.5-Air": WHOLE["GLM-4.5-Air"] | _TWO | {"n_routed_experts": 64},
    "Mixtral-8x7B": WHOLE["Mixtral-8x7B"] | _TWO,
    "Gemma-4-E2B": WHOLE["Gemma-4-E2B"] | _FOUR | _ALTERNATING | {"num_kv_shared_layers": 2},
    "Gemma-4-26B-A4B": WHOLE["Gemma-4-26B-A4B"] | _TWO | _ALTERNATING,
    "Nemotron-3-Nano": WHOLE["Nemotron-3-Nano"] | {"hybrid_override_pattern": "MEM*"},
}
