"""Times the same episodes through `policy.reply` and through the endpoint, on one warm sampler.

    uv run benchmarks/endpoint.py GSM8K_TRAIN_JSONL

Episodes run in child processes, as on Ray. Each process keeps one `openai` client, or else each
episode makes its own, which loads the system's certificates anew. Run nothing else meanwhile.
"""

import argparse
import asyncio
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import openai
from workloads import MODEL, WORKLOADS

from slicerl import Policy, Problem
from slicerl.chat.conversation import Chat
from slicerl.concurrency import until_done
from slicerl.config import settings
from slicerl.devices.backend import keep_freed_memory
from slicerl.driver.debug import Process
from slicerl.rollout.episode import EpisodeSpec, Player
from slicerl.sampler.client import SamplerClient
from slicerl.types import Manifest, Ticket, Version
from slicerl.weights.source import resolve
from slicerl.worker.job import Job

WORKLOAD = WORKLOADS["reference"]
ROUTES = ("policy.reply", "shared client", "own client")


class Routes:
    """An environment whose problems say how to reach the sampler."""

    @functools.cached_property
    def shared(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(api_key="any")

    async def play(self, problem: Problem, policy: Policy) -> float:
        if problem.answer == "policy.reply":
            await policy.reply(problem.messages)
        elif problem.answer == "shared client":
            client = self.shared.with_options(base_url=policy.base_url)
            await client.chat.completions.create(model="any", messages=problem.messages)
        else:
            async with openai.AsyncOpenAI(base_url=policy.base_url, api_key="any") as client:
                await client.chat.completions.create(model="any", messages=problem.messages)
        return 0


def make_job() -> Job:
    config = settings.build(
        {
            "model.name": MODEL,
            "sampling.prompts_per_step": WORKLOAD.prompts,
            "sampling.group_size": WORKLOAD.samples,
            "sampling.max_prompt_tokens": WORKLOAD.longest_prompt,
            "sampling.max_new_tokens": WORKLOAD.new_tokens,
            "sampling.ignore_eos": True,
        }
    )
    source = resolve(config.model)
    chat = Chat(source.files, config.model)
    return Job(config, source, None, chat.stop_ids, chat.vocab_size, 1)


async def measure(job: Job, process: Process, problems: Sequence[Problem], rounds: int) -> None:
    wake = asyncio.Event()
    sampler = await SamplerClient.start(process.sampler(), wake.set)
    versions = itertools.count()

    async def dispatch() -> None:
        while True:
            wake.clear()
            if not await sampler.dispatch():
                await wake.wait()

    async def tokens_per_second(player: Player, route: str) -> float:
        version = Version(0, next(versions))  # A new version finds no prompt in the cache.
        await sampler.stage(Manifest(version, ()))
        await sampler.swap(version)
        began = time.perf_counter()
        groups = []
        for index, problem in enumerate(problems):
            ticket = Ticket("train", 0, index, dataclasses.replace(problem, answer=route))
            specs = [EpisodeSpec(ticket, n, sampler.open()) for n in range(WORKLOAD.samples)]
            groups.append(player.play(specs))
        episodes = itertools.chain(*await asyncio.gather(*groups))
        tokens = sum(episode.sampled_tokens for episode in episodes)
        assert tokens == WORKLOAD.sampled_tokens
        return tokens / (time.perf_counter() - began)

    async def compare() -> None:
        speeds: dict[str, list[float]] = {route: [] for route in ROUTES}
        async with Player(job, job.chat(), Routes(), sampler) as player:
            await tokens_per_second(player, "own client")  # Compiles and imports.
            for _, route in itertools.product(range(rounds), ROUTES):
                speeds[route].append(await tokens_per_second(player, route))
        for route, found in speeds.items():
            share = statistics.median(found) / statistics.median(speeds["policy.reply"])
            print(f"{route}: {[round(speed) for speed in found]} tokens/s, {share:.1%}")

    await until_done(compare(), dispatch())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()
    job = make_job()
    problems = [Problem("", messages) for messages in WORKLOAD.conversations(arguments.gsm8k)]
    with Process(job) as process:
        asyncio.run(measure(job, process, problems, arguments.rounds))


if __name__ == "__main__":
    main()
