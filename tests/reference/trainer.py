"""A trainer's calls, whose results torch has stored in trainer.npz. It needs no JAX or torch."""

import numpy as np

from tests.reference import cases

LOSSES = {
    "cross_entropy": ("cross_entropy", {}),
    "importance_sampling": ("importance_sampling", {}),
    "ppo": ("ppo", {}),
    "narrow_ppo": ("ppo", {"clip_low": 0.05, "clip_high": 0.4}),
    "cispo": ("cispo", {}),
    "narrow_cispo": ("cispo", {"clip_low": 0.3, "clip_high": 0.1}),
    "own": (None, {"beta": 0.3}),
}
UPDATES = [
    {"learning_rate": 0.01, "beta1": 0.5, "beta2": 0.9, "epsilon": 1e-3, "weight_decay": 0.3},
    {"learning_rate": 0.02, "beta1": 0.8, "beta2": 0.99, "epsilon": 1e-4, "weight_decay": 0.0},
]
MAX_GRAD_NORMS = [0.5, 1e6]


def sequences():
    """Replies to three prompts, in no order. `gaps` are how far the sampler's log-probs lie off."""
    random = np.random.RandomState(0)
    prompts = [cases.prompt(length, length) for length in (1, 9, 20)]
    found = []
    for number in range(9):
        prompt = prompts[number % 3]
        tokens = prompt + cases.prompt(2 + number, 50 + number)
        weights = random.uniform(-0.5, 2, len(tokens)) * (np.arange(len(tokens)) >= len(prompt))
        weights[-2] *= number % 2  # A token within the reply that is not trained.
        weights[0] = 0
        advantages, gaps = random.normal(size=(2, len(tokens)))
        found.append({"tokens": tokens, "weights": weights, "advantages": advantages, "gaps": gaps})
    return found
