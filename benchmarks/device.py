"""Times the sampler, the learner and a whole step on this host's accelerator, beside torch.

    uv run benchmarks/device.py [CASE ...] [--torch PYTHON_WITH_TORCH] [--kernels]

The models have real shapes and random weights, so it needs no Hub. A CASE is the start of a name
in `CASES`, or PART:CONFIG_FOLDER:GROUPS,SAMPLES,PROMPT,NEW for one of your own. Each runs in a
process of its own, and prints lines of JSON. Run nothing else meanwhile.
"""

import argparse
import collections
import itertools
import json
import multiprocessing
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness import checked_job, request
from random_model import write_random_model

import slicerl
from slicerl.devices.backend import start_devices
from slicerl.sampler.requests import Command, DispatchResult
from slicerl.types import Datum, Manifest, Version
from slicerl.worker.job import Job

type Figures = dict[str, Any]

HERE = Path(__file__).parent
STEPS = 4
EIGHT_BITS = {"sampling.quantize_weights": "float8", "sampling.quantize_cache": "float8"}


class Workload(NamedTuple):
    groups: int
    samples: int
    prompt: int
    new: int

    @property
    def new_tokens(self) -> int:
        return self.groups * self.samples * self.new

    def __str__(self) -> str:
        return ",".join(map(str, self))


@dataclass(frozen=True)
class Case:
    part: str
    """A key of `PARTS`."""
    model: str
    """A folder with a config.json, or the name of one in configs/."""
    workload: Workload
    settings: dict[str, Any] = field(default_factory=dict)

    def all_settings(self, folder: Path) -> dict[str, Any]:
        groups, samples, prompt, new = self.workload
        return {
            "model.name": str(folder),
            "cluster.mode": "debug",
            "sampling.prompts_per_step": groups,
            "sampling.group_size": max(samples, 2),
            "sampling.max_prompt_tokens": prompt,
            "sampling.max_new_tokens": new,
            "sampling.ignore_eos": True,
            **({"sampling.slots": groups * samples} if self.part == "sampler" else {}),
            **self.settings,
        }


CASES = {
    "learner-1.7b": Case("learner", "qwen3-1.7b", Workload(8, 8, 256, 768)),
    "learner-long": Case("learner", "qwen3-1.7b", Workload(2, 1, 512, 32256)),
    "learner-experts": Case("learner", "qwen3-30b-a3b-cut", Workload(8, 8, 256, 768)),
    "learner-delta": Case("learner", "qwen3.5-0.8b", Workload(8, 8, 256, 768)),
    "sampler-8b": Case("sampler", "qwen3-8b", Workload(32, 8, 256, 768)),
    "sampler-8bit": Case("sampler", "qwen3-8b", Workload(32, 8, 256, 768), EIGHT_BITS),
    "sampler-1.7b": Case("sampler", "qwen3-1.7b", Workload(32, 8, 256, 512)),
    "sampler-long": Case("sampler", "qwen3-1.7b", Workload(16, 1, 16384, 256)),
    "sampler-experts": Case("sampler", "qwen3-30b-a3b-cut", Workload(32, 8, 256, 512)),
    "sampler-delta": Case("sampler", "qwen3.5-0.8b", Workload(32, 8, 256, 512)),
    "step-1.7b": Case("step", "qwen3-1.7b", Workload(32, 8, 256, 512), {"replay.max_lag": 0}),
    "step-long": Case("step", "qwen3-1.7b", Workload(16, 8, 256, 4096)),
}


def timed[Result](work: Callable[[], Result]) -> tuple[Result, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def random_ids(job: Job, *shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(3, job.real_tokens, shape, np.int32)


def time_learner(case: Case, folder: Path, lists_kernels: bool) -> Iterator[Figures]:
    """Times the forward and backward pass over a step's batch, and then the update."""
    job = checked_job(case.all_settings(folder))
    devices = start_devices(job.config.cluster.platform)
    from slicerl.learner.engine import LearnerEngine
    from slicerl.learner.packing import pack

    engine = LearnerEngine(job, devices, None)
    engine.restore(None)
    sizes = engine.facts().sizes
    batches = pack(random_datums(job, case), sizes.rows, sizes.lengths, sizes.sparsity).microbatches
    engine.forward_backward(batches[:1])
    engine.optim_step(1e-6)
    seconds = min(timed(lambda: engine.forward_backward(batches))[1] for _ in range(2))
    yield {
        "tokens_per_second": case.workload.new_tokens / seconds,
        "useful_tflops": useful_flops(job, case.workload) / seconds / 1e12,
        "microbatches": [len(batches), *batches[0].tokens.shape],
        "update_seconds": timed(lambda: engine.optim_step(1e-6))[1],
        "peak_gib": peak_gib(devices),
    }
    if lists_kernels:
        yield busiest_kernels(lambda: engine.forward_backward(batches[:1]))


def random_datums(job: Job, case: Case) -> list[Datum]:
    groups, samples, prompt, new = case.workload
    tokens = random_ids(job, groups, samples, prompt + new)
    tokens[:, :, :prompt] = tokens[:, :1, :prompt]
    ones = np.ones(prompt + new)
    return [
        Datum(
            tokens=tokens[group, sample],
            trained=np.arange(prompt + new) >= prompt,
            weights=ones / case.workload.new_tokens,
            advantages=ones,
            sampler_logprobs=-np.log(job.real_tokens) * ones,
            lag=np.zeros(prompt + new, np.int32),
            group=group,
        )
        for group, sample in np.ndindex(groups, samples)
    ]


def useful_flops(job: Job, workload: Workload) -> float:
    """Counts each prompt once, no padding and nothing twice. The delta rule's own are left out."""
    model = job.architecture
    groups, samples, prompt, new = workload
    of_prompt = 2 * model.layer_weights() + 2 * model.attention_matmul_flops(prompt / 2)
    of_reply = model.forward_flops(prompt + new / 2)
    return 3 * groups * (prompt * of_prompt + samples * new * of_reply)


def time_sampler(case: Case, folder: Path, lists_kernels: bool) -> Iterator[Figures]:
    """Times a batch that fills the slots, and then one group alone, as at the end of a step."""
    job = checked_job(case.all_settings(folder))
    devices = start_devices(job.config.cluster.platform)
    from slicerl.sampler.engine import SamplerEngine

    engine = SamplerEngine(job, devices, None)
    engine.stage(Manifest(Version(1, 0), ()))
    engine.swap(Version(1, 0))
    episodes = itertools.count()

    def play(workload: Workload) -> Iterator[tuple[DispatchResult, float]]:
        prompts = random_ids(job, workload.groups, workload.prompt, seed=next(episodes))
        asked = np.repeat(prompts, workload.samples, 0).tolist()
        command = Command(admit=tuple(request(next(episodes), ids, workload.new) for ids in asked))
        began = time.perf_counter()
        while (result := engine.run(command)).has_worked:
            yield result, time.perf_counter() - began
            command = Command()

    list(play(Workload(1, 2, 40, 2)))
    full = case.workload
    for workload in full, full._replace(groups=1):
        dispatches = list(play(workload))
        seconds = dispatches[-1][1]
        last = max(n for n, (result, _) in enumerate(dispatches) if result.prefilled_tokens)
        steps = sum(result.steps for result, _ in dispatches[last + 1 :])
        yield {
            "live": workload.groups * workload.samples,
            "tokens_per_second": workload.new_tokens / seconds,
            "step_ms": 1e3 * (seconds - dispatches[last][1]) / steps if steps else None,
            "peak_gib": peak_gib(devices),
        }
    _, seconds = timed(lambda: list(play(full._replace(samples=1, new=1))))
    yield {"prefill_tokens_per_second": full.groups * full.prompt / seconds}
    if lists_kernels:
        dispatches = play(full)
        while next(dispatches)[0].prefilled_tokens:
            pass
        yield busiest_kernels(lambda: list(itertools.islice(dispatches, 3)))


def time_step(case: Case, folder: Path, lists_kernels: bool) -> Iterator[Figures]:
    """Times whole steps of `slicerl.train`. The reward differs between any two replies."""
    text = np.random.default_rng(0).integers(ord("a"), ord("z"), (999, case.workload.prompt - 3))
    rows = [{"question": bytes(letters).decode(), "answer": 0} for letters in text.tolist()]
    steps: list[Figures] = []
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as work:
        Path(work, "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = {
            "run_dir": f"{work}/run",
            "steps": STEPS,
            "env.train": f"{work}/rows.jsonl",
            "env.grader": f"{HERE}/workloads.py:length",
            "eval.problems": 0,
        }

        def note(metrics: Figures) -> None:
            steps.append({**metrics, "ended": time.perf_counter() - began})

        slicerl.train(settings | case.all_settings(folder), on_step=note)
    names = "step_seconds", "learner_wait_seconds", "train_seconds", "mismatch_kl"
    medians = {name: statistics.median(step[name] for step in steps[1:]) for name in names}
    yield medians | {"first_step_ended": steps[0]["ended"]}


PARTS = {"learner": time_learner, "sampler": time_sampler, "step": time_step}
PEERS = {"learner": ["learner", "compiled-learner"], "sampler": ["sampler"]}


def peak_gib(devices: list[Any]) -> float:
    return (devices[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30


def busiest_kernels(work: Callable[[], object]) -> Figures:
    """Profiles `work`, and returns the milliseconds and launches of the first device's kernels."""
    import jax

    spent: collections.Counter[str] = collections.Counter()
    launches: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            _, seconds = timed(work)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = [plane for plane in profile.planes if re.match("/device:.*:0$", plane.name)]
    for line in (line for plane in planes for line in plane.lines):
        for event in line.events if re.match("Stream|XLA Ops", line.name) else ():
            name = re.sub(r"[_.]+\d+$", "", event.name)[:48]
            spent[name] += event.duration_ns / 1e6
            launches[name] += 1
    busiest = {name: [round(ms, 2), launches[name]] for name, ms in spent.most_common(24)}
    return {"ms": 1e3 * seconds, "busy_ms": spent.total(), "launches": launches.total(), **busiest}


def say(name: str, figures: Figures) -> None:
    rounded = {key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in figures.items()}
    print(json.dumps({"case": name, **rounded}), flush=True)


def run(name: str, case: Case, folder: Path, lists_kernels: bool) -> None:
    for figures in PARTS[case.part](case, folder, lists_kernels):
        say(name, figures)


def chosen_cases(given: list[str]) -> dict[str, Case]:
    cases = {}
    for text in given or [""]:
        if ":" in text:
            part, model, workload = text.split(":")
            sizes = Workload(*map(int, workload.split(",")))
            cases[text] = Case(part, str(Path(model).absolute()), sizes)
        elif named := {name: case for name, case in CASES.items() if name.startswith(text)}:
            cases |= named
        else:
            raise SystemExit(f"No case starts with {text!r}. They are {', '.join(CASES)}.")
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--torch", help="a Python that has torch and transformers")
    parser.add_argument("--kernels", action="store_true", help="also list the busiest kernels")
    parser.add_argument("--settings", type=json.loads, default={}, help="more of them, as JSON")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as models:
        for name, case in chosen_cases(given.cases).items():
            case = replace(case, settings=case.settings | given.settings)
            folder = Path(models, Path(case.model).name)
            if not folder.exists():
                write_random_model(HERE / "configs" / case.model, folder)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(run, name, case, folder, given.kernels).result()
            for peer in PEERS.get(case.part, []) if given.torch else []:
                command = [given.torch, HERE / "peer_device.py", peer, folder, str(case.workload)]
                printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
                say(name, {"torch": peer, **json.loads(printed.splitlines()[-1])})


if __name__ == "__main__":
    main()
