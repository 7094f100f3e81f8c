"""Writes a model with a real one's shapes and random weights, for a host that has no Hub."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from slicerl.model.architecture import Architecture
from slicerl.weights.arrangement import Arrangement
from slicerl.weights.tensor_file import write_tensors

_SPECIAL = ["<unk>", "<start>", "<end>"]
_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>{% endif %}"
)
_SCALE = 0.02


def write_random_model(config_folder: Path, folder: Path) -> None:
    """Writes the config, a tokenizer with a token for each byte, and bfloat16 weights."""
    config = json.loads((config_folder / "config.json").read_text())
    config |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    architecture = Architecture.from_config(config)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder, architecture.vocab_size)
    write_tensors(str(folder / "model.safetensors"), _weights(architecture))


def _write_tokenizer(folder: Path, size: int) -> None:
    tokens = _SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"w{number}" for number in range(len(tokens), size)]  # So that any id is sampled.
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "pad_token": "<end>",
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _weights(architecture: Architecture) -> dict[str, np.ndarray]:
    """Tensors are overlapping windows on one random array, which is quick to draw and to hold."""
    shapes = Arrangement.of(architecture, ()).shapes
    random = np.random.default_rng(0)
    # A prime period, so that no two rows of a matrix are alike.
    period = (_SCALE * random.standard_normal(4_194_301, np.float32)).astype(ml_dtypes.bfloat16)
    values = np.resize(period, max(map(math.prod, shapes.values())) + len(period))
    weights = {}
    for name, shape in shapes.items():
        start = random.integers(len(period))
        weights[name] = values[start : start + math.prod(shape)].reshape(shape)
        if name.endswith("norm.weight"):
            is_offset = architecture.norm.plus_one and "linear_attn" not in name
            weights[name] = np.full(shape, 0 if is_offset else 1, ml_dtypes.bfloat16)
    return weights
