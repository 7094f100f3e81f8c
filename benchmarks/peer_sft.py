"""transformers' loss and TRL's steps on given batches. `fine_tuning.py` runs it, where torch is."""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import datasets
import torch
import transformers
import trl

Batch = list[list[dict[str, str]]]


@torch.no_grad()
def first_loss(name: str, batch: Batch) -> float:
    """Returns the untrained model's loss on each reply and its end-of-turn token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    total = 0.0
    count = 0
    for messages in batch:
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
        tokens = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"][:-1]])
        labels = tokens.clone()
        labels[:, : len(prompt["input_ids"])] = -100
        learned = int((labels != -100).sum())
        total += learned * float(model(tokens, labels=labels).loss)
        count += learned
    return total / count


def step_seconds(name: str, batches: list[Batch], rows_per_pass: int) -> list[float]:
    """Returns the seconds of each step but the first."""
    marks: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            marks.append(time.perf_counter())

    rows = [{"prompt": one[:-1], "completion": one[-1:]} for batch in batches for one in batch]
    with tempfile.TemporaryDirectory() as scratch:
        arguments = trl.SFTConfig(
            scratch,
            max_steps=len(batches),
            per_device_train_batch_size=rows_per_pass,
            gradient_accumulation_steps=len(batches[0]) // rows_per_pass,
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,  # Recomputation would only slow it down.
            model_init_kwargs={"dtype": torch.float32},
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        data = datasets.Dataset.from_list(rows)
        trl.SFTTrainer(name, arguments, train_dataset=data, callbacks=[Clock()]).train()
    return [later - earlier for earlier, later in pairwise(marks)]


def main(name: str, batches_file: str, rows_per_pass: str) -> None:
    if torch.version.cuda:
        sys.exit("This torch is a CUDA build. Install the CPU build, whose products are faster.")
    batches = json.loads(Path(batches_file).read_text())
    sizes = [int(size) for size in rows_per_pass.split(",") if size]
    figures = {
        "loss": first_loss(name, batches[0]),
        "seconds": {size: step_seconds(name, batches, size) for size in sizes},
        "version": trl.__version__,
    }
    print("\n" + json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
