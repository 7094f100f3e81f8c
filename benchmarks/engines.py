"""Times a weight transfer through Ray, and counts busy slots under long-tailed reply lengths."""

import argparse
import json
import statistics
import time
import timeit
from pathlib import Path

import numpy as np
from workloads import MODEL, Workload

from slicerl.cluster.connection import private_ray
from slicerl.devices.backend import configure_jax, keep_freed_memory
from slicerl.preflight.check import check
from slicerl.sampler.requests import Command, Request, SamplingParams
from slicerl.types import Manifest, Version

WORKLOAD = Workload(prompts=20, samples=8, new_tokens=256, longest_prompt=256)
MEDIAN_LENGTH, LENGTH_SPREAD = 32, 0.8


def main(gsm8k: Path) -> None:
    devices = configure_jax("cpu").devices()
    from slicerl.cluster.object_store import ObjectStore
    from slicerl.learner.engine import LearnerEngine
    from slicerl.sampler.engine import SamplerEngine

    given = {
        "sampling.max_new_tokens": WORKLOAD.new_tokens,
        "sampling.ignore_eos": True,
        "model.name": MODEL,
    }
    given |= {"env.type": "arithmetic", "sampling.max_prompt_tokens": WORKLOAD.longest_prompt}
    job = check(given, None).job
    learner, sampler = (
        LearnerEngine(job, devices, ObjectStore()),
        SamplerEngine(job, devices, ObjectStore()),
    )
    learner.restore(None)

    seconds = []
    for step in range(10):
        began = time.perf_counter()
        learner.snapshot()
        sampler.stage(Manifest(Version(1, step), tuple(learner.upload())))
        sampler.swap(Version(1, step))
        seconds.append(time.perf_counter() - began)
    source, target = (np.ones(job.architecture.parameters, np.float32) for _ in range(2))
    copy = min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=5))
    transfer = statistics.median(seconds)
    print(
        json.dumps(
            {"transfer_seconds": transfer, "copy_seconds": copy, "times_a_copy": transfer / copy}
        ),
        flush=True,
    )

    prompts = job.chat().encode_many(WORKLOAD.conversations(gsm8k))
    lengths = MEDIAN_LENGTH * np.random.RandomState(0).lognormal(
        0, LENGTH_SPREAD, WORKLOAD.prompts * WORKLOAD.samples
    )
    requests = []
    for number, length in enumerate(lengths):
        prompt = tuple(prompts[number // WORKLOAD.samples])
        most = min(int(length) + 1, WORKLOAD.new_tokens)
        params = SamplingParams(max_new_tokens=most, seed=(0, number))
        requests.append(
            Request(episode=number, tokens=prompt, params=params, shared=len(prompt) - 1)
        )
    # Counted while requests outnumber slots, as they do all through a run that has lag.
    left, sampled, possible = len(requests), 0, 0
    command = Command(admit=tuple(requests))
    while left >= sampler.slots():
        progress, command = sampler.run(command), Command()
        left -= len(progress.replies)
        sampled, possible = sampled + progress.sampled_tokens, possible + progress.slot_steps
    print(json.dumps({"slots": sampler.slots(), "busy": sampled / possible}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    path = parser.parse_args().gsm8k
    keep_freed_memory()
    with private_ray():
        main(path)
