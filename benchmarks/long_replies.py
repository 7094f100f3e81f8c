"""Simulates Qwen3-8B on a v5litepod-8, with long-tailed replies of up to 32,000 tokens.

    uv run benchmarks/long_replies.py

The scheduler and the sizes are real. Time is modelled as `slicerl plan` models it, but token for
token.
"""

import argparse
import json
import tempfile
from pathlib import Path

from harness import pool_use

from slicerl.devices.hardware import SliceType
from slicerl.plan.simulation import SimulatedWorker, long_tailed
from slicerl.plan.timing import SamplerTime
from slicerl.preflight.check import job_from_config_json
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
PROMPTS, GROUP, PROMPT, LONGEST = 64, 16, 512, 32_000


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
    time = SamplerTime(job, SliceType.parse("v5litepod-8"))
    worker = SimulatedWorker(job, time)
    lengths = long_tailed(steps * PROMPTS * GROUP, median, LONGEST)
    requests = [worker.submit(episode, length) for episode, length in enumerate(lengths)]
    dispatches = []
    while worker.unfinished:
        dispatches.append(worker.dispatch(Version(1, 0)))
    return {
        "slots": time.sizes.slots,
        "tokens_per_second": sum(lengths) / worker.seconds,
        "cache_tokens": time.sizes.pool_tokens,
        **pool_use(dispatches, requests, time.sizes.pool_tokens),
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
