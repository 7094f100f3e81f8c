"""Times transformers' own model on the work of `device.py`, which runs it where torch is.

    python benchmarks/peer_device.py learner|compiled-learner|sampler FOLDER WORKLOAD

The model has bfloat16 weights and gradients and no optimiser, which is torch's fastest setting.
"""

import json
import sys
import time
from collections.abc import Callable

import torch
import transformers
from torch.utils.checkpoint import checkpoint

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
MICROBATCH_TOKENS = 8192
HEAD_TOKENS = 4096


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - began


def time_learner(model: torch.nn.Module, ids: torch.Tensor, prompt: int, compiles: bool) -> float:
    """Times forward and backward. Layers and logits are recomputed only where a row is too long."""

    def head_loss(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    is_long = ids.shape[1] > MICROBATCH_TOKENS
    model.train()
    if is_long:
        model.gradient_checkpointing_enable()
    if compiles:
        head_loss = torch.compile(head_loss)
        for layer in model.model.layers:
            layer.compile()

    def accumulate(*microbatches: torch.Tensor) -> None:
        for rows in microbatches:
            states = model.model(rows, use_cache=False).last_hidden_state
            hidden = states[:, prompt - 1 : -1].flatten(0, 1)
            targets = rows[:, prompt:].flatten()
            if is_long:
                parts = zip(hidden.split(HEAD_TOKENS), targets.split(HEAD_TOKENS), strict=True)
                loss = sum(checkpoint(head_loss, *part, use_reentrant=False) for part in parts)
            else:
                loss = head_loss(hidden, targets)
            loss.backward()

    microbatches = ids.split(max(1, MICROBATCH_TOKENS // ids.shape[1]))
    seconds_of(lambda: accumulate(microbatches[0]))
    return min(seconds_of(lambda: accumulate(*microbatches)) for _ in range(2))


def time_sampler(model: torch.nn.Module, prompts: torch.Tensor, new: int) -> float:
    # cuDNN's attention makes a new plan for each length, which costs more than the step itself.
    torch.backends.cuda.enable_cudnn_sdp(False)

    def generate(tokens: int) -> None:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        mask = torch.ones_like(prompts)
        model.generate(prompts, attention_mask=mask, do_sample=True, top_k=0, **lengths)

    seconds_of(lambda: generate(2))
    return seconds_of(lambda: generate(new))


def main() -> None:
    part, folder, workload = sys.argv[1:]
    groups, samples, prompt, new = map(int, workload.split(","))
    config = transformers.AutoConfig.from_pretrained(folder)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(3, config.vocab_size, (groups * samples, prompt + new))
    if part == "sampler":
        seconds = time_sampler(model, ids[:groups, :prompt].repeat_interleave(samples, 0), new)
    else:
        seconds = time_learner(model, ids, prompt, compiles=part == "compiled-learner")
    print(json.dumps({"seconds": seconds, "tokens_per_second": groups * samples * new / seconds}))


if __name__ == "__main__":
    main()
