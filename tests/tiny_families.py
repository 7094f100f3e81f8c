"""A tiny model of each family, in the files' published layout. tests/tiny.py writes the folders.

Names and shapes are spelt out, as a check on the product's. transformers loads them all.
"""

import ml_dtypes
import numpy as np

WINDOW = 24
SLIDING, FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GEMMA = {
    "head_dim": 16,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 12,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_theta": 50_000.0,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "intermediate_size": 32,
    "head_dim": 8,
    "attention_bias": True,
    "sliding_window": WINDOW,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "rope_scaling": _YARN | {"truncate": False},
}
_HYBRID = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_HYBRID_MOE = _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 24}
_SIGMOID = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
_LATENT = _SIGMOID | {
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 6,
}
_GEMMA4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": WINDOW,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 64,
    "tie_word_embeddings": True,
}
_NEMOTRON = _SIGMOID | {
    "model_type": "nemotron_h",
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 6,
    "ssm_state_size": 8,
    "n_groups": 4,
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
    "moe_shared_expert_intermediate_size": 24,
}
FP8_BLOCK = 8, 4

FAMILIES = {
    "mistral_window": {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2_window": {"model_type": "qwen2", "max_window_layers": 1, **_WINDOWED},
    "qwen3_window": {
        "model_type": "qwen3",
        "head_dim": 16,
        "layer_types": [SLIDING, FULL],
        **_WINDOWED,
    },
    "qwen3_moe": {"model_type": "qwen3_moe", "head_dim": 16, "norm_topk_prob": True, **_EXPERTS},
    "qwen3_moe_mixed": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        **_EXPERTS,
        **_WINDOWED,
    },
    "granitemoe": {
        "model_type": "granitemoe",
        "intermediate_size": 16,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.25,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
        "tie_word_embeddings": True,
    },
    "olmo2": {"model_type": "olmo2"},
    "olmo3": {
        "model_type": "olmo3",
        "sliding_window": WINDOW,
        "layer_types": [SLIDING, FULL],
        "rope_theta": 500_000.0,
        "rope_scaling": _YARN,
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, **_WINDOWED},
    "gemma3_text": {"model_type": "gemma3_text", "num_hidden_layers": 5, **_GEMMA},
    "gemma3": {"model_type": "gemma3", **_GEMMA},
    "gpt_oss": _GPT_OSS,
    "gpt_oss_mxfp4": _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
    "qwen3_5_text": {"model_type": "qwen3_5_text", **_HYBRID},
    "qwen3_5": {"model_type": "qwen3_5", "tie_word_embeddings": True, **_HYBRID},
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe_text", **_HYBRID_MOE},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "num_hidden_layers": 4, **_HYBRID_MOE},
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        **_LATENT,
        "num_hidden_layers": 3,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "num_nextn_predict_layers": 1,
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek_v3_fp8": {
        "model_type": "deepseek_v3",
        **_LATENT,
        "q_lora_rank": None,
        "norm_topk_prob": False,
        "num_nextn_predict_layers": 1,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": list(FP8_BLOCK)},
    },
    "glm4_moe_lite": {"model_type": "glm4_moe_lite", **_LATENT, "v_head_dim": 20},
    "glm4_moe": {
        "model_type": "glm4_moe",
        **_SIGMOID,
        "first_k_dense_replace": 1,
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "minimax_m2": {
        "model_type": "minimax_m2",
        "head_dim": 16,
        "rotary_dim": 8,
        "intermediate_size": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "mixtral": {
        "model_type": "mixtral",
        "intermediate_size": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "gemma4_text": {
        "model_type": "gemma4_text",
        **_GEMMA4,
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, FULL] * 3,
        "num_kv_shared_layers": 4,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
    },
    "gemma4": {
        "model_type": "gemma4",
        **_GEMMA4,
        "layer_types": [SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "nemotron_h": _NEMOTRON | {"num_hidden_layers": 6, "hybrid_override_pattern": "MEME*-"},
    "nemotron_h_latent": _NEMOTRON
    | {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E", "moe_latent_size": 16},
}
CLASSES = {
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gpt_oss": "GptOssForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "minimax_m2": "MiniMaxM2ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "gemma4": "Gemma4ForConditionalGeneration",
    "nemotron_h": "NemotronHForCausalLM",
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_QWEN_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
_GEMMA_TOWER = {
    "model_type": "siglip_vision_model",
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 4,
    "vision_use_head": False,
}
_WRAPPERS = {
    "gemma3": {"vision_config": _TOWER | _GEMMA_TOWER, "mm_tokens_per_image": 1},
    "gemma4": {},
    "qwen3_5": {"vision_config": _TOWER | _QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": _TOWER | _QWEN_TOWER},
}


def wrapped(config):
    """The config as it is published: for a wrapper, with the text model's fields one level down."""
    family = config["model_type"]
    if family not in _WRAPPERS:
        return config
    outer = {name: config[name] for name in ("architectures", "model_type", "tie_word_embeddings")}
    text = config | {"model_type": f"{family}_text"}
    del text["architectures"]
    return outer | _WRAPPERS[family] | {"text_config": text}


class _Tensors(dict):
    def __init__(self, seed):
        self.random = np.random.RandomState(seed)

    def normal(self, name, size, *shape):
        self[name] = self.random.normal(0, size, shape).astype(np.float32)

    def linear(self, name, outputs, inputs, bias=False):
        self.normal(f"{name}.weight", inputs**-0.5, outputs, inputs)
        if bias:
            self.normal(f"{name}.bias", 0.2, outputs)

    def norm(self, name, size, centre=1):
        values = self.random.uniform(0.7, 1.3, size) + (centre - 1)
        self[f"{name}.weight"] = values.astype(np.float32)

    def mlp(self, name, width, hidden, bias=False, gated=True):
        if gated:
            self.linear(f"{name}.gate_proj", width, hidden, bias)
        self.linear(f"{name}.up_proj", width, hidden, bias)
        self.linear(f"{name}.down_proj", hidden, width, bias)


def make_weights(published, seed=0):
    """For a config of any family. Float32, but for MXFP4's bytes and FP8's matrices."""
    wrapper = published["model_type"] if "text_config" in published else None
    config = published.get("text_config", published)
    family = config["model_type"]
    hidden = config["hidden_size"]
    model, head = {
        None: ("model", "lm_head"),
        "gemma3": ("language_model.model", "language_model.lm_head"),
    }.get(wrapper, ("model.language_model", "lm_head"))
    centre = 0 if family.startswith(("gemma", "qwen3_5")) else 1
    tensors = _Tensors(seed)
    if family in _OWN_LAYERS:
        _OWN_LAYERS[family](tensors, model, config)
        if not config["tie_word_embeddings"]:
            tensors.linear(head, config["vocab_size"], hidden)
        if wrapper:
            tensors.linear("model.vision_tower.encoder.layers.0.self_attn.q_proj.linear", 8, 8)
        return dict(tensors)
    tensors.linear(f"{model}.embed_tokens", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"{model}.layers.{index}"
        if (index + 1) % config.get("full_attention_interval", 1):
            _delta(tensors, f"{layer}.linear_attn", config)
        elif "kv_lora_rank" in config:
            _latent_attention(tensors, f"{layer}.self_attn", config)
        else:
            _attention(tensors, f"{layer}.self_attn", config, centre)
        _feed_forward(tensors, layer, config, index, fused=bool(wrapper))
        norms = ["input", "post_attention"]
        if family.startswith("olmo"):
            norms = ["post_attention", "post_feedforward"]
        elif family.startswith("gemma"):
            norms += ["pre_feedforward", "post_feedforward"]
        for name in norms:
            tensors.norm(f"{layer}.{name}_layernorm", hidden, centre)
        if family.startswith("qwen3") and f"{layer}.self_attn.q_proj.weight" in tensors:
            for name in "qk":
                tensors.norm(f"{layer}.self_attn.{name}_norm", _head_dim(config), centre)
    tensors.norm(f"{model}.norm", hidden, centre)
    if not config["tie_word_embeddings"]:
        tensors.linear(head, config["vocab_size"], hidden)
    if wrapper:
        (_gemma_tower if wrapper == "gemma3" else _qwen_tower)(tensors, hidden)
    if config.get("num_nextn_predict_layers"):
        draft = f"model.layers.{config['num_hidden_layers']}"
        tensors.linear(f"{draft}.eh_proj", hidden, 2 * hidden)
    if config.get("quantization_config", {}).get("quant_method") == "fp8":
        _to_fp8(tensors, config["quantization_config"]["weight_block_size"])
    return dict(tensors)


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _attention(tensors, name, config, centre):
    family = config["model_type"]
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * _head_dim(config)
    keys = config["num_key_value_heads"] * _head_dim(config)
    gates = queries if family.startswith("qwen3_5") else 0
    bias = config.get("attention_bias")
    for part, outputs in ("q", queries + gates), ("k", keys), ("v", keys):
        tensors.linear(f"{name}.{part}_proj", outputs, hidden, bias or family == "qwen2")
    tensors.linear(f"{name}.o_proj", hidden, queries, bias and family != "glm4_moe")
    if family.startswith(("olmo", "gemma", "minimax", "glm4")):
        for part, size in ("q", queries), ("k", keys):
            normed = size if family.startswith(("olmo", "minimax")) else _head_dim(config)
            tensors.norm(f"{name}.{part}_norm", normed, centre)
    if family == "gpt_oss":
        tensors.normal(f"{name}.sinks", 1.5, config["num_attention_heads"])


def _latent_attention(tensors, name, config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotated, rank = (
        config[key] for key in ("qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank")
    )
    if narrow := config["q_lora_rank"]:
        tensors.linear(f"{name}.q_a_proj", narrow, hidden)
        tensors.norm(f"{name}.q_a_layernorm", narrow)
    tensors.linear(
        f"{name}.q{'_b' * bool(narrow)}_proj", heads * (plain + rotated), narrow or hidden
    )
    tensors.linear(f"{name}.kv_a_proj_with_mqa", rank + rotated, hidden)
    tensors.norm(f"{name}.kv_a_layernorm", rank)
    tensors.linear(f"{name}.kv_b_proj", heads * (plain + config["v_head_dim"]), rank)
    tensors.linear(f"{name}.o_proj", hidden, heads * config["v_head_dim"])


def _delta(tensors, name, config):
    hidden = config["hidden_size"]
    heads = config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    for part, outputs in ("qkv", channels), ("z", values), ("b", heads), ("a", heads):
        tensors.linear(f"{name}.in_proj_{part}", outputs, hidden)
    tensors.linear(f"{name}.out_proj", hidden, values)
    tensors.normal(f"{name}.conv1d.weight", 0.5, channels, 1, config["linear_conv_kernel_dim"])
    # From heads that remember for hundreds of tokens to heads that forget at once.
    tensors[f"{name}.A_log"] = np.linspace(-6, 1, heads, dtype=np.float32)
    tensors.normal(f"{name}.dt_bias", 0.5, heads)
    tensors.norm(f"{name}.norm", config["linear_value_head_dim"])


def _feed_forward(tensors, layer, config, index, fused):
    family = config["model_type"]
    hidden = config["hidden_size"]
    count = config.get("num_experts") or config.get("num_local_experts")
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    if index >= config.get("first_k_dense_replace", index + 1):
        shared = width * config["n_shared_experts"]
        _sigmoid_experts(tensors, f"{layer}.mlp", config, hidden, shared)
    elif not count or index in config.get("mlp_only_layers", ()):
        tensors.mlp(f"{layer}.mlp", config["intermediate_size"], hidden, config.get("mlp_bias"))
    elif family == "granitemoe":
        block = f"{layer}.block_sparse_moe"
        tensors.linear(f"{block}.router.layer", count, hidden)
        tensors.normal(f"{block}.input_linear.weight", hidden**-0.5, count, 2 * width, hidden)
        tensors.normal(f"{block}.output_linear.weight", width**-0.5, count, hidden, width)
    elif family in ("mixtral", "minimax_m2"):
        block = f"{layer}.block_sparse_moe"
        tensors.linear(f"{block}.gate", count, hidden)
        for expert in range(count):
            for part, shape in (1, (width, hidden)), (2, (hidden, width)), (3, (width, hidden)):
                tensors.linear(f"{block}.experts.{expert}.w{part}", *shape)
        if family == "minimax_m2":
            tensors.normal(f"{block}.e_score_correction_bias", 0.1, count)
    elif family == "gpt_oss":
        tensors.linear(f"{layer}.mlp.router", count, hidden, bias=True)
        for part, outputs, inputs in ("gate_up", 2 * width, hidden), ("down", hidden, width):
            name = f"{layer}.mlp.experts.{part}_proj"
            tensors.normal(f"{name}_bias", 0.2, count, outputs)
            if "quantization_config" not in config:
                tensors.normal(name, inputs**-0.5, count, inputs, outputs)
                continue
            blocks = (count, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = tensors.random.randint(0, 256, (*blocks, 16), np.uint8)
            tensors[f"{name}_scales"] = tensors.random.randint(121, 125, blocks, np.uint8)
    else:
        tensors.linear(f"{layer}.mlp.gate", count, hidden)
        experts = f"{layer}.mlp.experts"
        if fused or "mlp_only_layers" in config:
            tensors.normal(f"{experts}.gate_up_proj", hidden**-0.5, count, 2 * width, hidden)
            tensors.normal(f"{experts}.down_proj", width**-0.5, count, hidden, width)
        else:
            for expert in range(count):
                tensors.mlp(f"{experts}.{expert}", width, hidden)
        if shared := config.get("shared_expert_intermediate_size"):
            tensors.mlp(f"{layer}.mlp.shared_expert", shared, hidden)
            tensors.linear(f"{layer}.mlp.shared_expert_gate", 1, hidden)


def _sigmoid_experts(tensors, name, config, inputs, shared, gated=True):
    hidden, count = config["hidden_size"], config["n_routed_experts"]
    tensors.linear(f"{name}.gate", count, hidden)
    # As in published models, the biases are far larger than their differences.
    tensors.normal(f"{name}.gate.e_score_correction_bias", 0.1, count)
    tensors[f"{name}.gate.e_score_correction_bias"] += 5
    for expert in range(count):
        tensors.mlp(
            f"{name}.experts.{expert}", config["moe_intermediate_size"], inputs, gated=gated
        )
    tensors.mlp(f"{name}.shared_experts", shared, hidden, gated=gated)


def _to_fp8(tensors, block):
    for name in [name for name in tensors if "_proj" in name]:
        blocks = -(-np.array(tensors[name].shape) // block)
        scales = tensors.random.uniform(0.002, 0.02, blocks).astype(np.float32)
        rows, columns = tensors[name].shape
        spread = np.kron(scales, np.ones(block, np.float32))[:rows, :columns]
        tensors[name] = (tensors[name] / spread).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales


def _gemma4(tensors, model, config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    layers, narrow = config["num_hidden_layers"], config["hidden_size_per_layer_input"]
    tensors.linear(f"{model}.embed_tokens", config["vocab_size"], hidden)
    tensors.norm(f"{model}.norm", hidden)
    if narrow:
        tensors.linear(f"{model}.embed_tokens_per_layer", config["vocab_size"], layers * narrow)
        tensors.linear(f"{model}.per_layer_model_projection", layers * narrow, hidden)
        tensors.norm(f"{model}.per_layer_projection_norm", narrow)
    for index, kind in enumerate(config["layer_types"]):
        layer = f"{model}.layers.{index}"
        size = config["global_head_dim" if kind == FULL else "head_dim"]
        has_one_projection = kind == FULL and config.get("attention_k_eq_v")
        kv_heads = config[f"num_{'global_' * bool(has_one_projection)}key_value_heads"]
        tensors.linear(f"{layer}.self_attn.q_proj", heads * size, hidden)
        tensors.linear(f"{layer}.self_attn.o_proj", hidden, heads * size)
        # As published: the layers that borrow keys and values still have these.
        for part in "k" if has_one_projection else "kv":
            tensors.linear(f"{layer}.self_attn.{part}_proj", kv_heads * size, hidden)
        for part in "qk":
            tensors.norm(f"{layer}.self_attn.{part}_norm", size, 0.6)
        borrows = index >= layers - config.get("num_kv_shared_layers", 0)
        tensors.mlp(f"{layer}.mlp", config["intermediate_size"] * (1 + borrows), hidden)
        tensors[f"{layer}.layer_scalar"] = np.float32([0.9 - index / 30])
        parts = "input", "post_attention", "pre_feedforward", "post_feedforward"
        norms = [f"{part}_layernorm" for part in parts]
        if narrow:
            tensors.linear(f"{layer}.per_layer_input_gate", narrow, hidden)
            tensors.linear(f"{layer}.per_layer_projection", hidden, narrow)
            norms.append("post_per_layer_input_norm")
        if count := config.get("num_experts"):
            width = config["moe_intermediate_size"]
            tensors.linear(f"{layer}.router.proj", count, hidden)
            tensors.normal(f"{layer}.router.scale", 5, hidden)
            tensors.normal(f"{layer}.router.per_expert_scale", 1, count)
            tensors.normal(f"{layer}.experts.gate_up_proj", hidden**-0.5, count, 2 * width, hidden)
            tensors.normal(f"{layer}.experts.down_proj", width**-0.5, count, hidden, width)
            norms += [f"{norms[2]}_2", f"{norms[3]}_1", f"{norms[3]}_2"]
        for name in norms:
            tensors.norm(f"{layer}.{name}", hidden)


def _nemotron(tensors, _, config):
    hidden = config["hidden_size"]
    tensors.linear("backbone.embeddings", config["vocab_size"], hidden)
    tensors.norm("backbone.norm_f", hidden)
    for index, letter in enumerate(config["hybrid_override_pattern"]):
        name = f"backbone.layers.{index}.mixer"
        tensors.norm(f"backbone.layers.{index}.norm", hidden)
        if letter == "*":
            _attention(tensors, name, config, 1)
        elif letter == "-":
            tensors.mlp(name, config["intermediate_size"], hidden, gated=False)
        elif letter == "E":
            latent = config.get("moe_latent_size")
            shared = config["moe_shared_expert_intermediate_size"]
            _sigmoid_experts(tensors, name, config, latent or hidden, shared, gated=False)
            if latent:
                tensors.linear(f"{name}.fc1_latent_proj", latent, hidden)
                tensors.linear(f"{name}.fc2_latent_proj", hidden, latent)
        else:
            heads = config["mamba_num_heads"]
            values = heads * config["mamba_head_dim"]
            channels = values + 2 * config["n_groups"] * config["ssm_state_size"]
            tensors.linear(f"{name}.in_proj", values + channels + heads, hidden)
            tensors.linear(f"{name}.out_proj", hidden, values)
            tensors.normal(f"{name}.conv1d.weight", 0.5, channels, 1, config["conv_kernel"])
            tensors.normal(f"{name}.conv1d.bias", 0.3, channels)
            tensors[f"{name}.A_log"] = np.linspace(-6, 1, heads, dtype=np.float32)
            tensors.normal(f"{name}.dt_bias", 0.5, heads)
            tensors.normal(f"{name}.D", 1, heads)
            tensors.norm(f"{name}.norm", values)


_OWN_LAYERS = {"gemma4_text": _gemma4, "nemotron_h": _nemotron}


def _with_biases(tensors, prefix, shapes):
    for name, shape in shapes.items():
        tensors.normal(f"{prefix}.{name}.weight", 1, *shape)
        tensors.normal(f"{prefix}.{name}.bias", 1, shape[0])


def _qwen_tower(tensors, hidden):
    shapes = {
        "patch_embed.proj": (8, 3, 2, 2, 2),
        "blocks.0.attn.qkv": (24, 8),
        "merger.linear_fc1": (32, 32),
        "merger.linear_fc2": (hidden, 32),
        **dict.fromkeys(["blocks.0.norm1", "blocks.0.norm2", "merger.norm"], (8,)),
        **{
            f"blocks.0.{name}": (8, 8) for name in ("attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
        },
    }
    _with_biases(tensors, "model.visual", shapes)
    tensors.linear("model.visual.pos_embed", 4, 8)
    tensors.linear("mtp.fc", hidden, 2 * hidden)
    tensors.linear("mtp.layers.0.mlp.experts.0.up_proj", 16, hidden)


def _gemma_tower(tensors, hidden):
    squares = [*(f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")), "mlp.fc1", "mlp.fc2"]
    shapes = {
        "embeddings.patch_embedding": (8, 3, 2, 2),
        "post_layernorm": (8,),
        **{f"encoder.layers.0.layer_norm{number}": (8,) for number in (1, 2)},
        **{f"encoder.layers.0.{name}": (8, 8) for name in squares},
    }
    _with_biases(tensors, "vision_tower.vision_model", shapes)
    tensors.linear("vision_tower.vision_model.embeddings.position_embedding", 4, 8)
    tensors.normal("multi_modal_projector.mm_input_projection_weight", 1, 8, hidden)
    tensors.norm("multi_modal_projector.mm_soft_emb_norm", 8)
