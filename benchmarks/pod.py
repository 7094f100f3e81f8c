"""What one step on a pod costs the driver, and how many bytes each of the learner's hosts receives.

python -m benchmarks.pod [--hosts 64] [--groups 64] [--tokens 32768]

The model is Qwen3-30B-A3B, and each group has 16 episodes of full length with routing records. The
learner's controller, the buffer, the gang, the hosts' own code and the writing of transcripts are
real. The engines are simulated and take no time. One process stands for all of the learner's hosts,
and another for a worker for each group. The hosts count the records that they keep, and hold zeros.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import pickle
import resource
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import ray

from benchmarks.simulated import prepare, trained
from slicerl.checkpoints.journal import Journal
from slicerl.cluster.buffer import DriverBufferClient, WorkerBufferClient
from slicerl.cluster.connection import private_ray
from slicerl.cluster.gang import Member, RayGang
from slicerl.cluster.host import Host, HostSpec
from slicerl.cluster.kept_routing import Records, RoutingStore
from slicerl.concurrency import until_done
from slicerl.devices.hardware import SliceType
from slicerl.learner.client import LearnerFacts, PassMetrics
from slicerl.learner.controller import Learner
from slicerl.learner.packing import Microbatch, RoutingSpan, empty_microbatch
from slicerl.learner.sizes import LearnerSizes, learner_sizes
from slicerl.learner.training import Training
from slicerl.plan.bounds import learner_bound, sampler_bound
from slicerl.preflight.check import job_from_config_json
from slicerl.replay.buffer import WorkerStatus
from slicerl.replay.schedule import Schedule
from slicerl.rundir.claim import Claim
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Episode, Group, Ticket, Trace, Version
from slicerl.worker.job import Job
from tests import tiny

CONFIG = Path(__file__).parent / "configs/qwen3-30b-a3b-cut/config.json"
LAYERS, CHOICES, VOCABULARY = 48, 8, 151_936
GROUP_SIZE = 16
HOST_CHIPS = 4
ROLLOUT_SLICE = SliceType.parse("v6e-8")
MIB = 2**20


def pickled_bytes(value: object) -> int:
    arrays: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    return len(rest) + sum(memoryview(array).nbytes for array in arrays)


@dataclass(frozen=True)
class HostHandle:
    """Stands for one host's actor, and sends its calls to the process of all hosts."""

    hosts: Any
    rank: int

    def __getattr__(self, method: str) -> SimpleNamespace:
        if method.startswith("_") or method in ("hosts", "rank"):
            raise AttributeError(method)
        return SimpleNamespace(remote=functools.partial(self.hosts.on.remote, self.rank, method))


class InstantEngine:
    def __init__(self, facts: LearnerFacts) -> None:
        self.facts = lambda: facts

    def forward_backward(self, microbatches: list[Microbatch[np.ndarray]], *_: Any) -> PassMetrics:
        return trained(microbatches)

    def optim_step(self, *_: Any) -> bool:
        return True

    def __getattr__(self, _method: str) -> Any:
        return lambda *_: None if _method == "repeat_good_batch" else []


class CountingStore(RoutingStore):
    fetched_bytes = 0

    def keep(self, step: Version, records: Records) -> None:
        super().keep(step, dict.fromkeys(records, ()))
        for key, record in records.items():
            self._records[key] = tuple(np.broadcast_to(np.uint8(0), one.shape) for one in record)

    def read(self, spans: list[RoutingSpan]) -> list[np.ndarray]:
        found = super().read(spans)
        for span, array in zip(spans, found, strict=True):
            self.fetched_bytes += array.nbytes * (span.record.host != self._rank)
        return found


class AllHosts:
    def __init__(self, sizes: LearnerSizes, count: int) -> None:
        self._hosts = [Host() for _ in range(count)]
        self._received: Counter[int] = Counter()
        self._one_at_a_time = threading.Lock()
        for rank, host in enumerate(self._hosts):
            chips = range(rank * HOST_CHIPS, (rank + 1) * HOST_CHIPS)
            shards = tuple(sorted({chip // sizes.mesh.model for chip in chips}))
            host._who = f"host {rank}"
            host._engine = InstantEngine(LearnerFacts(sizes, False, shards))

    def on(self, rank: int, method: str, *args: Any) -> object:
        host = self._hosts[rank]
        if method == "start_routing_store":
            host._routing = CountingStore(*args)
            return None
        if method == "busy_seconds":
            return time.monotonic()
        self._received[rank] += pickled_bytes(args)
        # All hosts' rows together would not fit this machine.
        with self._one_at_a_time if method == "call" else contextlib.nullcontext():
            return getattr(host, method)(*args)

    def most_received(self) -> int:
        fetched = [host._routing.fetched_bytes for host in self._hosts]
        return max(self._received[rank] + more for rank, more in enumerate(fetched))


def played(ticket: Ticket, version: Version, tokens: int) -> Group:
    random = np.random.default_rng((ticket.step, ticket.index))
    prompt = random.integers(0, VOCABULARY, tokens // 32, np.int32)
    sampled = np.arange(tokens) >= len(prompt)
    of_prompt = np.zeros((len(prompt) - 1, LAYERS, CHOICES), np.uint8)
    episodes = []
    for sample in range(GROUP_SIZE):
        reply = random.integers(0, VOCABULARY, tokens - len(prompt), np.int32)
        logprobs = -random.standard_exponential(tokens, np.float32) * sampled
        routing = of_prompt, np.zeros((len(reply), LAYERS, CHOICES), np.uint8)
        versions = sampled * np.int32(version.step)
        trace = Trace(np.append(prompt, reply), sampled, logprobs, versions, routing)
        text = random.integers(ord("a"), ord("q"), 4 * len(reply), np.uint8).tobytes().decode()
        messages = [*ticket.problem.messages, {"role": "assistant", "content": text}]
        episodes.append(Episode(sample, (trace,), messages, "stop", float(sample % 2)))
    return Group(ticket, tuple(episodes))


class AllWorkers:
    async def run(self, buffer: Any, count: int, tokens: int) -> None:
        """The workers take turns, so that only one group's records are in memory."""
        clients = [WorkerBufferClient(buffer, learner_has_slices=True) for _ in range(count)]
        loaded = None
        while True:
            for number, client in enumerate(clients):
                name = f"rollout-{number}"
                lease = await client.lease(name, WorkerStatus(loaded, loaded, GROUP_SIZE))
                for ticket in lease.tickets:
                    await client.submit(name, lease.incarnation, played(ticket, loaded, tokens))
                if lease.manifest:
                    loaded = lease.manifest.version
                elif not lease.tickets:
                    await client.wait_for_news(lease.revision)


def modelled_seconds(job: Job, learner_slice: SliceType, workers: int) -> dict[str, float]:
    """Returns each side's time for a step at the chips' peak rates, which no run can beat."""
    tokens = job.episodes_per_step * job.config.sampling.max_new_tokens
    sizes = sampler_sizes(job, ROLLOUT_SLICE.hardware())
    return {
        "modelled_training_seconds": tokens / learner_bound(job, learner_slice),
        "modelled_sampling_seconds": tokens / workers / sampler_bound(job, sizes, ROLLOUT_SLICE),
    }


async def measure(folder: Path, arguments: argparse.Namespace) -> dict[str, float]:
    groups, tokens, steps = arguments.groups, arguments.tokens, arguments.steps
    settings = {
        "sampling.prompts_per_step": groups,
        "sampling.group_size": GROUP_SIZE,
        "sampling.max_prompt_tokens": tokens // 32,
        "sampling.max_new_tokens": tokens - tokens // 32,
        "cluster.rollout_workers": groups,
    }
    config = json.loads(CONFIG.read_text()) | {"num_hidden_layers": LAYERS}
    (folder / "config.json").write_text(json.dumps(config))
    layout = {
        "learner.sequence_parallel": arguments.sequence_parallel,
        "learner.microbatch_tokens": tokens,
    }
    large = job_from_config_json(settings | layout | {"model.name": str(folder)})
    learner_slice = SliceType.parse(f"v6e-{HOST_CHIPS * arguments.hosts}")
    sizes = learner_sizes(large, learner_slice.hardware())

    # The controllers need a model's files, but compute nothing with them.
    small = tiny.make_model(folder / "model", "granitemoe", max_position_embeddings=tokens)
    run = {"model.name": small, "run_dir": str(folder / "run"), "steps": steps, "replay.max_lag": 0}
    found = prepare(settings | run | {"cluster.rollout_workers": 1, "cluster.mode": "debug"})
    job = found.job
    remote = functools.partial(ray.remote, num_cpus=0)
    hosts = remote(max_concurrency=4 * arguments.hosts)(AllHosts).remote(sizes, arguments.hosts)
    members = [
        Member(f"host {rank}", HostHandle(hosts, rank), HostSpec(rank, arguments.hosts))
        for rank in range(arguments.hosts)
    ]
    await hosts.on.remote(0, "ping")
    gang = RayGang(members, job.config.cluster)
    buffer = DriverBufferClient(job.config)
    buffer.learner_hosts = await gang.start_routing_stores(lifetime=0)
    workers = remote()(AllWorkers).remote()

    async def play() -> None:
        await workers.run.remote(buffer.actor, groups, tokens)

    with Claim(job.config.run_dir) as claim, contextlib.closing(gang):
        schedule = functools.partial(Schedule, found.env, found.problems["train"], 0, groups)
        journal = TimedJournal(job, claim, found.identity)
        training = Training(job, schedule, [], journal, lambda _: None, print)
        began = time.process_time()
        await until_done(Learner(training, gang, buffer).run(), play())
        seconds = (time.process_time() - began) / steps

    token_bytes = sum(array.nbytes for array in empty_microbatch(1, 1)[:-1]) + LAYERS * CHOICES
    share = groups * GROUP_SIZE * tokens * token_bytes / arguments.hosts
    received = await hosts.most_received.remote() / steps
    (actor,) = [one for one in psutil.Process().children(True) if "ray::Buffer" in one.name()]
    modelled = modelled_seconds(large, learner_slice, groups)
    return {
        "sequence_parallel": sizes.layout.sequence_parallel,
        "share_mib": share / MIB,
        "most_received_per_share": received / share,
        "driver_peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "buffer_mib": actor.memory_info().rss / MIB,
        "driver_cpu_seconds": seconds,
        "of_which_transcripts": journal.seconds / steps,
        **modelled,
        "driver_per_modelled_step": seconds / max(modelled.values()),
    }


class TimedJournal(Journal):
    seconds = 0.0

    def write_step(self, *args: Any) -> None:
        began = time.thread_time()
        super().write_step(*args)
        self.seconds += time.thread_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=64, help="of the learner, with 4 chips each")
    parser.add_argument("--groups", type=int, default=64, help="in a step, and as many workers")
    parser.add_argument("--tokens", type=int, default=32768, help="in an episode")
    parser.add_argument("--sequence-parallel", type=int, help="by default, what a run would choose")
    parser.add_argument("--steps", type=int, default=1)
    arguments = parser.parse_args()
    with private_ray(), tempfile.TemporaryDirectory() as folder:
        figures = asyncio.run(measure(Path(folder), arguments))
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
