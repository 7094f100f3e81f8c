"""Times the sampler's engine alone, from the first request to the last reply, once it is compiled.

    uv run benchmarks/sampling.py GSM8K_TRAIN_JSONL long_tail

Run nothing else meanwhile.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import checked_job, pool_use, request
from workloads import MODEL, WORKLOADS, Workload

from slicerl.devices.backend import configure_jax, keep_freed_memory
from slicerl.plan.simulation import long_tailed
from slicerl.sampler.requests import Command
from slicerl.types import Manifest, Version

SYSTEM_TOKENS = 1000
FULL_SEQUENCES = 8
"""How many of the longest sequences the cache holds under long-tailed lengths."""


@dataclass(frozen=True)
class Case:
    workload: Workload
    median_reply: int | None = None
    has_system_prompt: bool = False


CASES = {
    "reference": Case(WORKLOADS["reference"]),
    "long_prompts": Case(WORKLOADS["long_prompts"]),
    "long_tail": Case(Workload(28, 8, new_tokens=2048, longest_prompt=192), median_reply=128),
    "system_prompt": Case(Workload(32, 2, 64, longest_prompt=1200), has_system_prompt=True),
}


def settings(case: Case) -> dict[str, Any]:
    workload = case.workload
    given = {
        "model.name": MODEL,
        "sampling.prompts_per_step": workload.prompts,
        "sampling.group_size": workload.samples,
        "sampling.max_prompt_tokens": workload.longest_prompt,
        "sampling.max_new_tokens": workload.new_tokens,
        "sampling.ignore_eos": True,
    }
    if case.median_reply is None:
        return given
    longest = workload.longest_prompt + workload.new_tokens
    return given | {"sampling.cache_tokens": FULL_SEQUENCES * longest}


def make_requests(case: Case, job: Any, gsm8k: Path) -> list[Any]:
    workload = case.workload
    chat = job.chat()
    conversations = workload.conversations(gsm8k)
    if case.has_system_prompt:
        rows = gsm8k.read_text(encoding="utf-8").splitlines()[-20:]
        examples = [{"role": "system", "content": "\n".join(rows)}, *conversations[0]]
        text = chat.decode(chat.encode(examples)[3 : 3 + SYSTEM_TOKENS])
        conversations = [[{"role": "system", "content": text}, *asked] for asked in conversations]
    prompts = chat.encode_many(conversations)
    count = workload.prompts * workload.samples
    lengths = [workload.new_tokens] * count
    if case.median_reply:
        lengths = long_tailed(count, case.median_reply, workload.new_tokens)
    return [
        request(number, prompts[number // workload.samples], length)
        for number, length in enumerate(lengths)
    ]


def play(engine: Any, requests: list[Any], step: int) -> tuple[list[Any], float]:
    """Samples the requests from a cold cache, and returns the dispatches and their seconds."""
    engine.stage(Manifest(Version(1, step), ()))
    engine.swap(Version(1, step))
    began = time.perf_counter()
    dispatches = [engine.run(Command(admit=tuple(requests)))]
    while dispatches[-1].has_worked:
        dispatches.append(engine.run(Command()))
    return dispatches, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--settings", type=json.loads, default={}, help="more of them, as JSON")
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()

    keep_freed_memory()
    devices = configure_jax("cpu").devices()
    from slicerl.sampler.engine import SamplerEngine

    case = CASES[given.case]
    job = checked_job(settings(case) | given.settings)
    requests = make_requests(case, job, given.gsm8k)
    engine = SamplerEngine(job, devices, None)
    play(engine, [request(0, requests[0].tokens[:20], 2)], step=0)
    for step in range(1, given.repeats + 1):
        dispatches, seconds = play(engine, requests, step)
        sampled = sum(len(reply.tokens) for done in dispatches for reply in done.replies)
        figures = {
            "slots": engine.slots(),
            "seconds": seconds,
            "tokens_per_second": sampled / seconds,
            "prefilled_tokens": sum(progress.prefilled_tokens for progress in dispatches),
        }
        if pool := job.config.sampling.cache_tokens:
            figures |= pool_use(dispatches, requests, pool)
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
