"""Simulates Qwen3-8B on a v5litepod-8, with long-tailed replies of up to 32,000 tokens.

    uv run benchmarks/long_replies.py

The scheduler and the sizes are real. Time is modelled: the chips run at their peak rates, attention
reads only live tokens and a group's prompt once, and traffic between chips is free.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from harness import pool_use, request
from workloads import long_tailed

from slicerl.devices.hardware import SliceType
from slicerl.preflight.check import job_from_config_json
from slicerl.sampler.scheduler import Scheduler
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Version

QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
WEIGHTS = 7_568_405_504
"""All but the embedding, which is only looked up."""
CACHE_BYTES = 36 * 8 * 128 * 2 * 2
ATTENTION_FLOPS = 36 * 32 * 128 * 4
"""For one token that sees one other."""
FLOPS = 8 * 197e12
BANDWIDTH = 8 * 819e9
PROMPTS, GROUP, PROMPT, LONGEST = 64, 16, 512, 32_000
VERSION = Version(1, 0)


def step_seconds(slots: int, cached_tokens: float) -> float:
    matmuls = max(2 * WEIGHTS / BANDWIDTH, slots * 2 * WEIGHTS / FLOPS)
    return matmuls + cached_tokens * CACHE_BYTES / BANDWIDTH


def prefill_seconds(start: int, count: int) -> float:
    return count * (2 * WEIGHTS + (start + count / 2) * ATTENTION_FLOPS) / FLOPS


class Simulation:
    def __init__(self, sizes: Any, requests: list[Any], lengths: list[int]) -> None:
        self._sizes = sizes
        self._lengths = lengths
        # A reply ends with token 0, so the scheduler does not know its length in advance.
        self._scheduler = Scheduler(sizes, [0], detokenize=str)
        for waiting in requests:
            self._scheduler.submit(waiting)
        self.dispatches: list[Any] = []
        self.seconds = 0.0
        self.sampled = 0

    def dispatch(self) -> bool:
        (scheduled,) = self._scheduler.schedule(VERSION)
        prefills, running = scheduled.prefills, scheduled.decodes
        self.dispatches.append(self._scheduler.progress())
        self.seconds += sum(prefill_seconds(it.start, len(it.tokens)) for it in prefills)

        own_tokens = 0.0
        steps = 0
        for sequence in running:
            episode = sequence.request.episode
            known = len(sequence.reply.tokens)
            count = min(self._sizes.decode_steps, self._lengths[episode] - known)
            tokens = [1 + episode] * count
            if known + count == self._lengths[episode]:
                tokens[-1] = 0
            reply = self._scheduler.record(sequence, tokens, [0.0] * count, VERSION)
            if reply:
                self.dispatches[-1].replies.append(reply)
            own_tokens += count * (known + count / 2)
            steps = max(steps, count)
            self.sampled += count
        if steps:
            groups = len({sequence.request.episode // GROUP for sequence in running})
            cached = own_tokens / steps + groups * PROMPT
            self.seconds += steps * step_seconds(self._sizes.slots, cached)
        return bool(steps or prefills)


def simulate(median: int, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(QWEN3_8B))
        job = job_from_config_json(
            {
                "model.name": model,
                "sampling.prompts_per_step": PROMPTS,
                "sampling.group_size": GROUP,
                "sampling.max_prompt_tokens": PROMPT,
                "sampling.max_new_tokens": LONGEST,
            }
        )
    sizes = sampler_sizes(job, SliceType.parse("v5litepod-8").hardware())
    count = steps * PROMPTS * GROUP
    prompts = [[1 + number // GROUP] * PROMPT for number in range(count)]
    requests = [request(n, prompt, LONGEST) for n, prompt in enumerate(prompts)]
    simulation = Simulation(sizes, requests, long_tailed(count, median, LONGEST))
    while simulation.dispatch():
        pass
    return {
        "slots": sizes.slots,
        "tokens_per_second": simulation.sampled / simulation.seconds,
        "cache_tokens": sizes.pool_tokens,
        **pool_use(simulation.dispatches, requests, sizes.pool_tokens),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--medians", type=int, nargs="+", default=[2000, 4000, 8000])
    parser.add_argument("--steps", type=int, default=1, help="of 64 groups of 16, all at once")
    given = parser.parse_args()
    for median in given.medians:
        print(json.dumps({"median": median, **simulate(median, given.steps)}), flush=True)
