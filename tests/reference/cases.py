"""The batch and the losses whose gradients are stored. It needs neither JAX nor torch."""

from dataclasses import dataclass, field

import numpy as np

from tests import tiny

TEMPERATURE = 0.8


@dataclass(frozen=True)
class Case:
    variant: str
    overrides: dict = field(default_factory=dict)
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    lora_rank: int = 0

    def policy(self):
        """The trained tensors. With a KL term they differ from the model's, so that it is not 0."""
        random = np.random.RandomState(1)
        weights = tiny.make_weights(tiny.make_config(self.variant, **self.overrides))

        def noise(size, shape):
            return random.normal(0, size, shape).astype(np.float32)

        if not self.lora_rank:
            size = 0.02 if self.kl_coef else 0
            return {name: weight + noise(size, weight.shape) for name, weight in weights.items()}
        adapters = {}
        for name, weight in weights.items():
            if name.endswith("_proj.weight"):
                outputs, inputs = weight.shape
                stem = name.removesuffix(".weight")
                adapters[f"{stem}.lora_A.weight"] = noise(0.2, (self.lora_rank, inputs))
                adapters[f"{stem}.lora_B.weight"] = noise(0.05, (outputs, self.lora_rank))
        return adapters


CASES = {
    "grpo": Case("llama"),
    "qwen2": Case("qwen2"),
    "regularised": Case("qwen3", {"tie_word_embeddings": True}, kl_coef=0.2, entropy_coef=0.3),
    "lora": Case("biased", kl_coef=0.2, lora_rank=2),
}


@dataclass(frozen=True)
class Sequence:
    group: int
    asked: list[int]
    said: list[int]
    advantage: float


def prompt(length, seed=0):
    return np.random.RandomState(seed).randint(8, tiny.TOKENS, length).tolist()


def batch():
    """Three groups of unequal shape."""
    random = np.random.RandomState(0)
    sequences = []
    for group, length in enumerate((1, 35, 90)):
        for number, new in enumerate((1, 7, 23, 40)):
            said = prompt(new, length + number + 1)
            sequences.append(Sequence(group, prompt(length, length), said, random.normal()))
    return sequences
