"""Stores what TRL and transformers make of preferences.py. Run it as make.py says, with `trl` too.

In preferences.npz, "dpo/METRIC" has a value for each update of TRL's own `DPOTrainer` under plain
SGD, and "gradient/N/TENSOR" is a `sketch` of the gradient of update N. "scores/VARIANT" has a
classifier's output for each conversation.
"""

import tempfile

import numpy as np
import torch
import transformers
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from tests import tiny
from tests.reference import FOLDER, preferences, sketch

LOGGED = {
    "margin": "rewards/margins",
    "accuracy": "rewards/accuracies",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "chosen_logprob": "logps/chosen",
    "rejected_logprob": "logps/rejected",
}


def dpo(folder):
    # TRL would also train on the line break that the template writes after a turn's end.
    tiny.make_model(folder, template=tiny.TEMPLATE.replace("<|end|>\\n", "<|end|>"))
    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for _ in range(2)
    )
    sides = preferences.conversations()
    trainer = DPOTrainer(
        model,
        reference,
        DPOConfig(folder, beta=preferences.BETA, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=Dataset.from_dict({"chosen": sides[::2], "rejected": sides[1::2]}),
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    optimizer = torch.optim.SGD(model.parameters(), preferences.LEARNING_RATE)
    arrays, losses = {}, []
    for update in range(preferences.UPDATES):
        optimizer.zero_grad()
        loss = trainer.compute_loss(model.train(), batch)
        loss.backward()
        losses.append(loss.item())
        for name, parameter in model.named_parameters():
            arrays[f"gradient/{update}/{name}"] = sketch(parameter.grad.numpy())
        optimizer.step()
    arrays |= {f"dpo/{ours}": trainer._metrics["train"][its] for ours, its in LOGGED.items()}
    return arrays | {"dpo/loss": losses}


@torch.no_grad()
def scores(folder, variant):
    preferences.make_reward_model(folder, variant)
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any("vision" not in name for name in loading["missing_keys"]), loading
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, padding_side="right")
    batch = tokenizer.apply_chat_template(
        preferences.conversations(), padding=True, return_tensors="pt", return_dict=True
    )
    return model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, 0].numpy()


def main():
    with tempfile.TemporaryDirectory() as folder:
        arrays = dpo(f"{folder}/policy")
        for variant in preferences.CLASSIFIERS:
            arrays[f"scores/{variant}"] = scores(f"{folder}/{variant}", variant)
    np.savez_compressed(FOLDER / "preferences.npz", **arrays)


if __name__ == "__main__":
    main()
