"""What routed experts cost the learner, and what replaying the sampler's routing gains.

    uv run benchmarks/experts.py cost GSM8K_TRAIN_JSONL [--layers N]
    uv run benchmarks/experts.py replay GSM8K_TRAIN_JSONL

`cost` times the gradient of all weights in float32, beside that of a dense model whose MLP is as
wide as a token's experts together. `replay` samples once in bfloat16, and has the learner score
those replies with and without the record. Run nothing else meanwhile.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path

import numpy as np
from harness import checked_job
from mismatch import datum, sampled_replies
from workloads import WORKLOADS

from slicerl.devices.backend import configure_jax, keep_freed_memory
from slicerl.learner.packing import pack
from slicerl.learner.sizes import learner_sizes
from slicerl.model.architecture import Architecture
from slicerl.model.spec import MlpSpec
from slicerl.types import Datum
from slicerl.worker.job import Job

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORKLOAD = WORKLOADS["reference"]


def cost(gsm8k: Path, layers: int | None, passes: int) -> dict[str, float]:
    job = _job({})
    sparse = dataclasses.replace(job.architecture, layers=job.architecture.layers[:layers])
    datums = _written_replies(job, gsm8k)
    experts = _pass_seconds(job, sparse, datums, passes)
    dense = _pass_seconds(job, _dense(sparse), datums, passes)
    return {"experts_seconds": experts, "dense_seconds": dense, "ratio": experts / dense}


def replay(gsm8k: Path) -> dict[str, dict[str, float]]:
    datums = sampled_replies(_job({"model.dtype": "bfloat16"}), WORKLOAD, gsm8k)
    # New adapters change nothing, and spare the memory of the optimiser.
    settings = {"model.dtype": "bfloat16", "learner.lora_rank": 8}
    return {
        name: _mismatch(_job(settings | {"learner.replay_routing": replays}), datums)
        for name, replays in [("replayed", True), ("not_replayed", False)]
    }


def _job(settings: dict[str, object]) -> Job:
    shapes = {
        "model.name": MODEL,
        "sampling.max_prompt_tokens": 2 * WORKLOAD.longest_prompt,
        "sampling.max_new_tokens": WORKLOAD.new_tokens,
    }
    return checked_job(shapes | settings)


def _dense(sparse: Architecture) -> Architecture:
    experts = sparse.experts
    mlp = MlpSpec(width=experts.chosen * experts.width, activation=experts.activation)
    layers = tuple(dataclasses.replace(layer, mlp=mlp) for layer in sparse.layers)
    return dataclasses.replace(sparse, layers=layers)


def _pass_seconds(job: Job, model: Architecture, datums: list[Datum], passes: int) -> float:
    """Returns the seconds of the fastest pass, on the rows that the learner would pack."""
    import jax

    from slicerl.devices.mesh import build_mesh, by_rows, describe, distribute
    from slicerl.kernels.choice import choose
    from slicerl.learner.programs import LearnerPrograms, LearnerSpec
    from slicerl.weights import loading, pieces

    stored = pieces.from_model_files(job.source.tensors())
    job = dataclasses.replace(job, source=dataclasses.replace(job.source, architecture=model))
    sizes = learner_sizes(job, describe(jax.devices()))
    mesh = build_mesh(jax.devices(), sizes.mesh)
    programs = LearnerPrograms(LearnerSpec.of(job), choose("auto", mesh, "cpu"))
    mlp = f".{model.layers[0].names.mlp}."
    made_up = {} if model.experts else {n: a for n, a in programs.trained.items() if mlp in n}
    real = {name: array for name, array in programs.trained.items() if name not in made_up}
    weights = loading.load(stored, programs.leaves, real)
    for name, array in made_up.items():
        values = np.random.default_rng(0).random(array.shape, np.float32)
        weights[name] = jax.device_put((values - 0.5) / 20, array.sharding)

    packed = pack(datums, sizes.rows, sizes.lengths, sizes.sparsity)
    batches = distribute(packed.microbatches, by_rows(mesh))
    gradient, _ = programs.accumulate(programs.new_gradient(), weights, {}, batches[0])
    seconds = []
    for _ in range(passes):
        jax.block_until_ready(gradient)
        began = time.perf_counter()
        for batch in batches:
            gradient, _ = jax.block_until_ready(programs.accumulate(gradient, weights, {}, batch))
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _written_replies(job: Job, gsm8k: Path) -> list[Datum]:
    """Returns replies cut from the data set's solutions, so that routing is that of real text."""
    chat = job.chat()
    rows = map(json.loads, gsm8k.read_text(encoding="utf-8").splitlines()[:200])
    (text,) = chat.encode_many([[{"role": "user", "content": " ".join(r["answer"] for r in rows)}]])
    replies = np.reshape(text[-WORKLOAD.sampled_tokens :], (WORKLOAD.prompts, WORKLOAD.samples, -1))
    datums = []
    for group, prompt in enumerate(chat.encode_many(WORKLOAD.conversations(gsm8k))):
        datums += [datum(prompt, reply, np.zeros(len(reply)), group) for reply in replies[group]]
    return datums


def _mismatch(job: Job, datums: list[Datum]) -> dict[str, float]:
    import jax

    from slicerl.learner.engine import LearnerEngine

    learner = LearnerEngine(job, jax.devices(), None)
    learner.restore(None)
    sizes = learner.facts().sizes
    packed = pack(datums, sizes.rows, sizes.lengths, sizes.sparsity)
    metrics = learner.forward_backward(packed.microbatches)
    return {"mismatch_kl": metrics.mismatch_kl, "tokens": metrics.trained_tokens, **metrics.routing}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["cost", "replay"])
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--layers", type=int, help="the first so many; all 24 need 15 GiB")
    parser.add_argument("--passes", type=int, default=2)
    given = parser.parse_args()
    keep_freed_memory()
    configure_jax("cpu")
    is_cost = given.what == "cost"
    print(
        json.dumps(
            cost(given.gsm8k, given.layers, given.passes) if is_cost else replay(given.gsm8k)
        )
    )
