"""Stores the values and gradients of Tinker's losses, by torch and the formulas in its manual.

With the environment that tests/reference/make.py describes: `python -m tests.tinker.torch_losses`.
"""

from pathlib import Path

import numpy as np

STORED = Path(__file__).with_suffix(".npz")
PROMPT, REPLY = 3, 24
WIDE = {"clip_low_threshold": 0.5, "clip_high_threshold": 2.0}
CASES = {
    "cross_entropy": ("cross_entropy", {}),
    "importance_sampling": ("importance_sampling", {}),
    "ppo": ("ppo", {}),
    "wide_ppo": ("ppo", WIDE),
    "cispo": ("cispo", {}),
    "wide_cispo": ("cispo", WIDE),
    "dro": ("dro", {"beta": 0.3}),
    "gspo": ("gspo", {}),
    "wide_gspo": ("gspo", WIDE),
}


def inputs(name, logprobs, seed=0):
    """Inputs whose ratios to `logprobs` lie on both sides of every bound, with a padded prompt."""
    random = np.random.RandomState(seed)
    is_reply = np.arange(len(logprobs)) >= PROMPT
    signed, noise = random.normal(size=(2, len(logprobs)))
    made = {"advantages": signed, "logprobs": logprobs + noise}
    if name == "cross_entropy":
        made = {"weights": signed}
    return {key: (values * is_reply).astype(np.float32) for key, values in made.items()}


def example():
    return -np.random.RandomState(1).uniform(1, 5, PROMPT + REPLY).astype(np.float32)


def _loss(name, options, logprobs, given):
    if name == "cross_entropy":
        return -(logprobs * given["weights"]).sum()
    advantages, log_ratio = given["advantages"], logprobs - given["logprobs"]
    if name == "dro":
        return -(logprobs * advantages - 0.5 * options["beta"] * log_ratio**2).sum()
    if name == "gspo":
        log_ratio = log_ratio.detach().mean() + logprobs - logprobs.detach()
    ratio = log_ratio.exp()
    if name == "importance_sampling":
        return -(ratio * advantages).sum()
    defaults = {"ppo": (0.8, 1.2), "cispo": (0, 4), "gspo": (0.9997, 1.0004)}
    clipped = ratio.clamp(*(options.values() or defaults[name]))
    if name == "cispo":
        return -(clipped.detach() * logprobs * advantages).sum()
    return -(ratio * advantages).minimum(clipped * advantages).sum()


if __name__ == "__main__":
    import torch

    arrays = {}
    for case, (name, options) in CASES.items():
        logprobs = torch.tensor(example(), requires_grad=True)
        given = {key: torch.tensor(row[PROMPT:]) for key, row in inputs(name, example()).items()}
        loss = _loss(name, options, logprobs[PROMPT:], given)
        loss.backward()
        arrays |= {f"{case}/loss": loss.item(), f"{case}/gradient": logprobs.grad.numpy()}
    np.savez_compressed(STORED, **arrays)
