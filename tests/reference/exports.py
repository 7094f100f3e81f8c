"""Loads the exports of tests/end_to_end/test_families.py and tests/lora in transformers and PEFT.

With the environment that make.py describes, from the repository's root:

    uv run pytest -m '' tests/end_to_end/test_families.py tests/lora --basetemp /tmp/exports
    /tmp/reference/bin/python -m tests.reference.exports /tmp/exports
"""

import sys
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel

from tests import reference
from tests.reference.make import load_folder


@torch.no_grad()
def main(root):
    tokens = torch.tensor(reference.load("logits")["tokens"][None]).long()
    found = sorted({path.resolve() for path in Path(root).rglob("logits.npy")})
    assert found, f"{root} holds no exports."
    for path in found:
        models = {"export": load_folder(path.with_name("export"))}
        if path.with_name("adapter").exists():
            base = load_folder(path.with_name("model"))
            models["adapter"] = PeftModel.from_pretrained(base, path.with_name("adapter"))
        for name, model in models.items():
            model.double()  # As in the NumPy pass. In float32, torch's rounding can pass 1e-4.
            gap = np.abs(model(tokens, use_cache=False).logits[0].numpy() - np.load(path)).max()
            print(f"{type(models['export']).__name__} {name}: {gap:.1e}")
            assert gap < 1e-4


if __name__ == "__main__":
    main(sys.argv[1])
