"""Times TRL's GRPO step and transformers' `generate`. `speed.py` runs it, where torch is."""

import argparse
import json
import resource
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from workloads import MODEL, WORKLOADS, Workload

SEQUENCES_PER_PASS = 8


def generate(name: str, workload: Workload, conversations: list, repeats: int) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), workload.new_tokens)
    marks = [time.perf_counter()]
    for _ in range(repeats):
        model.generate(
            **inputs, **lengths, do_sample=True, top_k=0, num_return_sequences=workload.samples
        )
        marks.append(time.perf_counter())
    return {
        "tokens_per_second": workload.sampled_tokens / _typical(marks),
        "version": transformers.__version__,
    }


def grpo(name: str, workload: Workload, conversations: list, repeats: int) -> dict[str, Any]:
    marks: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    def length(completions: list, **_: object) -> list[int]:
        return [len(messages[-1]["content"]) for messages in completions]

    with tempfile.TemporaryDirectory() as scratch:
        arguments = trl.GRPOConfig(
            scratch,
            max_steps=repeats,
            num_generations=workload.samples,
            max_completion_length=workload.new_tokens,
            generation_kwargs={"min_new_tokens": workload.new_tokens},
            per_device_train_batch_size=SEQUENCES_PER_PASS,
            gradient_accumulation_steps=workload.prompts * workload.samples // SEQUENCES_PER_PASS,
            # Recomputation would only slow it down, unless the activations do not fit in memory.
            gradient_checkpointing=workload.fills_prompts,
            model_init_kwargs={"dtype": torch.float32},
            bf16=False,
            use_cpu=True,
            beta=0.0,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
        )
        rows = datasets.Dataset.from_list(
            [{"prompt": messages} for messages in conversations * repeats]
        )
        trl.GRPOTrainer(
            name, length, args=arguments, train_dataset=rows, callbacks=[Clock()]
        ).train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"step_seconds": _typical(marks), "peak_gib": peak, "version": trl.__version__}


def _typical(marks: list[float]) -> float:
    """Returns the lower median interval, so a slow first repeat does not count against a peer."""
    return statistics.median_low(later - earlier for earlier, later in pairwise(marks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=("generate", "grpo"))
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("repeats", type=int)
    parser.add_argument("--model", default=MODEL)
    given = parser.parse_args()
    if torch.version.cuda:
        parser.error(
            "This torch is a CUDA build. Install the CPU build, whose products are faster."
        )
    chosen = WORKLOADS[given.workload]
    peer = generate if given.peer == "generate" else grpo
    figures = peer(given.model, chosen, chosen.conversations(given.gsm8k), given.repeats)
    print("\n" + json.dumps(figures | {"torch": torch.__version__}))
