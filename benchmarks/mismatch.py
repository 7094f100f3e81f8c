"""How far a sampler in 8 bits is from the learner: `mismatch_kl` on a real model, for each type.

    uv run benchmarks/mismatch.py MODEL GSM8K_TRAIN_JSONL [--replies N] [--new-tokens N]

Each line of output has the types of the weights and of the cache, the mean over the sampled tokens,
and its standard error.
"""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np
from harness import checked_job
from workloads import Workload

from slicerl.devices.backend import configure_jax, keep_freed_memory
from slicerl.learner.packing import pack
from slicerl.sampler.requests import Command, Request, SamplingParams, join_routing
from slicerl.types import Datum, Manifest, Version
from slicerl.worker.job import Job

SAMPLES = 8
TYPES = [("int8", None), ("int8", "int8"), ("float8", None), ("float8", "float8")]


def main(model: str, workload: Workload, gsm8k: Path) -> None:
    import jax

    from slicerl.algorithms.losses import kl_estimate
    from slicerl.learner.engine import LearnerEngine

    settings = {
        "model.name": model,
        "sampling.max_prompt_tokens": workload.longest_prompt,
        "sampling.max_new_tokens": workload.new_tokens,
        "sampling.slots": workload.prompts * workload.samples,
        # New adapters change nothing, and spare the memory of the optimiser.
        "learner.lora_rank": 1,
    }
    learner = LearnerEngine(checked_job(settings), jax.devices(), None)
    learner.restore(None)
    sizes = learner.facts().sizes
    del settings["learner.lora_rank"]
    for weights, cache in TYPES:
        types = {"sampling.quantize_weights": weights, "sampling.quantize_cache": cache}
        datums = sampled_replies(checked_job(settings | types), workload, gsm8k)
        batches = pack(datums, sizes.rows, sizes.lengths, sizes.sparsity).microbatches
        gaps = []
        for batch, logprobs in zip(batches, learner.forward(batches), strict=True):
            gaps += kl_estimate(batch.sampler_logprobs, logprobs)[batch.sequence > 0].tolist()
        error = np.std(gaps) / np.sqrt(len(gaps))
        found = {"mismatch_kl": np.mean(gaps), "error": error, "tokens": len(gaps)}
        print(json.dumps({"weights": weights, "cache": cache} | found), flush=True)


def sampled_replies(job: Job, workload: Workload, gsm8k: Path) -> list[Datum]:
    """Samples a workload's replies from the model's own files."""
    import jax

    from slicerl.sampler.engine import SamplerEngine

    sampler = SamplerEngine(job, jax.devices(), None)
    sampler.stage(Manifest(Version(1, 0), ()))
    sampler.swap(Version(1, 0))
    prompts = job.chat().encode_many(workload.conversations(gsm8k))
    requests = []
    for number in range(workload.prompts * workload.samples):
        prompt = tuple(prompts[number // workload.samples])
        params = SamplingParams(max_new_tokens=workload.new_tokens, seed=(0, number))
        requests.append(
            Request(episode=number, tokens=prompt, params=params, shared=len(prompt) - 1)
        )

    datums = []
    command = Command(admit=tuple(requests))
    while len(datums) < len(requests):
        for reply in sampler.run(command).replies:
            group = reply.episode // workload.samples
            one = datum(prompts[group], reply.tokens, reply.logprobs, group)
            routing = join_routing([reply]) if job.architecture.experts else None
            datums.append(dataclasses.replace(one, routing=routing))
        command = Command()
    return datums


def datum(prompt: list[int], reply: np.ndarray, logprobs: np.ndarray, group: int) -> Datum:
    tokens = np.array([*prompt, *reply], np.int32)
    return Datum(
        tokens=tokens,
        trained=np.arange(len(tokens)) >= len(prompt),
        weights=np.full(len(tokens), 1 / len(reply)),
        advantages=np.ones(len(tokens)),
        sampler_logprobs=np.concatenate([np.zeros(len(prompt)), logprobs]),
        lag=np.zeros_like(tokens),
        group=group,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--replies", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=32)
    given = parser.parse_args()
    keep_freed_memory()
    configure_jax("auto")
    main(
        given.model, Workload(given.replies // SAMPLES, SAMPLES, given.new_tokens, 256), given.gsm8k
    )
