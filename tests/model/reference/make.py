"""Stores what transformers computes for each tiny model in logits.npz. Run it again after changing tests/tiny.py.

It needs torch, which the project does not install. From the repository's root:

    python -m venv /tmp/reference && /tmp/reference/bin/pip install torch transformers
    /tmp/reference/bin/python -m tests.model.reference.make

The file holds "tokens", "positions", and for each variant the float32 logits at those positions. "VARIANT/rope" is
the variant's inverse frequencies followed by the factor on cos and sin.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests import tiny


def main():
    tokens = np.random.RandomState(0).randint(0, tiny.TOKENS, 200).astype(np.int32)
    positions = np.array(
        [0, 1, 2, 3, 7, 15, 31, 50, 64, 99, 127, 128, 160, 190, 198, 199], np.int32
    )
    arrays = {"tokens": tokens, "positions": positions}
    for variant in tiny.VARIANTS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model, loading = AutoModelForCausalLM.from_pretrained(
                tiny.make_model(folder, variant),
                dtype=torch.float32,
                attn_implementation="eager",
                output_loading_info=True,
            )
            assert not any(loading.values()), loading
            arrays[variant] = model(torch.tensor(tokens[None]).long()).logits[0].numpy()[positions]
            rope = model.model.rotary_emb
            arrays[f"{variant}/rope"] = np.append(rope.inv_freq.numpy(), rope.attention_scaling)
    np.savez_compressed(Path(__file__).with_name("logits.npz"), **arrays)


if __name__ == "__main__":
    main()
