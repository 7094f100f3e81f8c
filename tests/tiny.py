"""Tiny Hugging Face model folders with fixed weights. tests/reference has torch's results."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.tiny_families import CLASSES, FAMILIES, make_weights, wrapped

SPECIAL = [
    "<unk>",
    "<|eos|>",
    "<|bos|>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|end|>",
    "<|tool|>",
]
UNK, EOS, BOS, SYSTEM, USER, ASSISTANT, END, TOOL = range(len(SPECIAL))
CHARACTERS = string.digits + string.ascii_lowercase + " \n.,?!:'+-*/=()#"
TOKENS = len(SPECIAL) + len(CHARACTERS)  # 60
VOCAB_SIZE = 64
STOP_IDS = (EOS, END)

TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}<|tool|>{{ tools | map(attribute='function.name') | join(',') }}"
    "{{ '<|end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|' + message.role + '|>' + message.content + '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_ORIGINAL = "original_max_position_embeddings"
VARIANTS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "llama3_rope": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            _ORIGINAL: 128,
        }
    },
    "yarn": {"rope_scaling": {"type": "yarn", "factor": 40, "rope_theta": 5000, _ORIGINAL: 128}},
    "yarn_options": {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
            "beta_fast": 8,
            "beta_slow": 0.5,
            "truncate": False,
            _ORIGINAL: 128,
        }
    },
    "yarn_attention_factor": {
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "attention_factor": 0.8,
            _ORIGINAL: 128,
        }
    },
    "linear_rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "head_dim": {"head_dim": 16},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "mistral": {"model_type": "mistral", "sliding_window": 256},
}


def ids(text):
    """The ids of plain text, one for each character."""
    return [len(SPECIAL) + CHARACTERS.index(character) for character in text]


def make_config(variant="llama", **overrides):
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        **(VARIANTS | FAMILIES)[variant],
        **overrides,
    }
    family = config["model_type"]
    if family == "smollm3":
        config["pad_token_id"] = None  # Its default is no id of this vocabulary.
    causal_class = CLASSES.get(family, f"{family.capitalize()}ForCausalLM")
    return wrapped({"architectures": [causal_class], **config})


def make_files(
    variant="llama", *, template=TEMPLATE, adds_bos=True, merges=(), special=(), **overrides
):
    """Every file but the weights. `merges`, such as ("a", "b"), and `special` add tokens."""
    # Byte-level, because transformers reads every Qwen2 vocabulary as that.
    spelt = [character.replace(" ", "Ġ").replace("\n", "Ċ") for character in CHARACTERS]
    tokens = [*SPECIAL, *spelt, *("".join(pair) for pair in merges), *special]
    tokenizer = Tokenizer(
        models.BPE({token: i for i, token in enumerate(tokens)}, list(merges), unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, *special])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
        )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|bos|>",
        "eos_token": "<|eos|>",
        "pad_token": "<|eos|>",
        "unk_token": "<unk>",
        **({"chat_template": template} if template else {}),
    }
    return {
        "config.json": json.dumps(make_config(variant, **overrides), indent=2).encode(),
        "generation_config.json": json.dumps(
            {"bos_token_id": BOS, "eos_token_id": STOP_IDS}
        ).encode(),
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
    }


def make_model(folder, variant="llama", *, seed=0, dtype=np.float32, **overrides):
    """Writes a model and returns its path. `overrides` are config.json's, or `make_files`'s."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    files = make_files(variant, **overrides)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    weights = make_weights(json.loads(files["config.json"]), seed)
    for name, value in weights.items():
        weights[name] = value if value.itemsize == 1 else value.astype(dtype)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
