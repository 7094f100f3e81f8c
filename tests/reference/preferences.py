"""The pairs and reward models whose results are in preferences.npz. It needs no JAX or torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests import tiny

BETA = 0.5
LEARNING_RATE = 0.02
UPDATES = 3
"""The first starts at the reference, where every pair has the same slope. The others do not."""
PAIRS = [
    ("what is 2 + 2?", "it is 4.", "5"),
    ("hi", "hello", "go away, please"),
    ("count", "1, 2, 3", "1, 2, 4"),
    ("name a colour", "red", "seven"),
]
# It ends in the padding token, which transformers does not score, and writes no BOS.
TEMPLATE = (
    "{% for message in messages %}{{ message.role + ': ' + message.content + '\\n' }}{% endfor %}"
    "{{ '<|eos|>' }}"
)
CLASSIFIERS = {
    "llama": "Llama",
    "tied": "Llama",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "gemma3": "Gemma3",
    "qwen3_5": "Qwen3_5",
}


def rows():
    return [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]


def conversations():
    """Each pair's chosen conversation, and then its rejected one."""
    return [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        for prompt, *replies in PAIRS
        for reply in replies
    ]


def make_reward_model(folder, variant="llama", *, seed=3, template=TEMPLATE, **config):
    """Writes a tiny classifier, whose tokenizer has merges that the tiny policy's lacks."""
    merges = [("e", "r"), ("a", "s"), ("i", "t")]
    tiny.make_model(
        folder, variant, seed=seed, template=template, merges=merges, pad_token_id=tiny.EOS
    )
    path = Path(folder, "config.json")
    given = json.loads(path.read_text())
    name = f"{CLASSIFIERS[variant]}ForSequenceClassification"
    path.write_text(json.dumps(given | {"architectures": [name], "id2label": {0: "a"}} | config))
    file = Path(folder, "model.safetensors")
    weights = {name: value for name, value in load_file(file).items() if "lm_head" not in name}
    hidden = given.get("text_config", given)["hidden_size"]
    weights["score.weight"] = np.random.RandomState(seed).normal(0, 0.3, (1, hidden)).astype("f")
    save_file(weights, file, metadata={"format": "pt"})
    return str(folder)
