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
}
