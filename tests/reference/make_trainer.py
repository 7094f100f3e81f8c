"""Stores what torch makes of the calls in trainer.py. Run it as make.py says of itself.

trainer.npz holds "logprobs/N" and "recorded/N" for each sequence. Under each loss's name it holds
"loss" and the `sketch` of each "gradient/TENSOR". "weights/TENSOR" is a sketch after both updates.
"""

import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.reference import FOLDER, sketch, trainer


def scored(model, tokens):
    """Returns the log-prob of each token and the entropy before it, with 0 for the first."""
    table = torch.log_softmax(model(torch.tensor([tokens])).logits[0, :-1, : tiny.TOKENS], -1)
    found = table[range(len(tokens) - 1), tokens[1:]], -(table.exp() * table).sum(-1)
    return [torch.nn.functional.pad(values, (1, 0)) for values in found]


def total_loss(model, recorded, name, parameters):
    total = 0
    for sequence, old in zip(trainer.sequences(), recorded, strict=True):
        logprobs, entropy = scored(model, sequence["tokens"])
        advantages = torch.tensor(sequence["advantages"])
        ratio = torch.exp(logprobs - old)
        usual = (0.2, 0.2) if name == "ppo" else (1.0, 4.0)
        low, high = map(parameters.get, ("clip_low", "clip_high"), usual)
        bounded = ratio.clamp(1 - low, 1 + high)
        losses = {
            "cross_entropy": -logprobs,
            "importance_sampling": -ratio * advantages,
            "ppo": -torch.minimum(ratio * advantages, bounded * advantages),
            "cispo": -bounded.detach() * advantages * logprobs,
            None: parameters.get("beta", 0) * (logprobs - old) ** 2 - advantages * entropy,
        }
        total = total + (losses[name] * torch.tensor(sequence["weights"])).sum()
    return total


def results(model):
    arrays = {}
    recorded = []
    for number, sequence in enumerate(trainer.sequences()):
        logprobs = scored(model, sequence["tokens"])[0].detach()
        recorded.append((logprobs + torch.tensor(sequence["gaps"]).float()).clamp(max=0))
        arrays |= {f"logprobs/{number}": logprobs, f"recorded/{number}": recorded[-1]}
    for case, call in trainer.LOSSES.items():
        model.zero_grad()
        loss = total_loss(model, recorded, *call)
        loss.backward()
        arrays[f"{case}/loss"] = loss.detach()
        for name, weight in model.named_parameters():
            arrays[f"{case}/gradient/{name}"] = sketch(weight.grad)
    optimizer = torch.optim.AdamW(model.parameters())
    for update, limit in zip(trainer.UPDATES, trainer.MAX_GRAD_NORMS, strict=True):
        optimizer.param_groups[0].update(
            lr=update["learning_rate"],
            betas=(update["beta1"], update["beta2"]),
            eps=update["epsilon"],
            weight_decay=update["weight_decay"],
        )
        optimizer.zero_grad()
        total_loss(model, recorded, "cross_entropy", {}).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
    return arrays | {f"weights/{name}": sketch(w.detach()) for name, w in model.named_parameters()}


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder), dtype=torch.float32)
        arrays = {name: np.asarray(value) for name, value in results(model).items()}
        np.savez_compressed(FOLDER / "trainer.npz", **arrays)


if __name__ == "__main__":
    main()
