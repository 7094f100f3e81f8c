"""A sampler with the real scheduler and no model, whose replies a test dictates."""

import asyncio
import dataclasses
import time
from dataclasses import dataclass

import psutil

from slicerl.concurrency import until_done
from slicerl.devices.hardware import Hardware
from slicerl.rollout.episode import EpisodeSpec, Player
from slicerl.rollout.runner import LoopThread
from slicerl.sampler.client import SamplerClient
from slicerl.sampler.scheduler import Scheduler
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Problem, Ticket, Version
from tests import engines, tiny

PROBLEM = Problem("p", [{"role": "user", "content": "hi"}], answer=[])
OK = [*tiny.ids("ok"), tiny.END]


@dataclass
class Playing:
    """An environment that is only its `play`."""

    play: object


class ScriptedSampler:
    """A gang of one. Each dispatch adds one token of `script(request)` to each running request."""

    def __init__(self, job, script=lambda request: OK):
        self._sizes = sampler_sizes(job, Hardware("cpu", 1))
        self._script = script
        self.scheduler = Scheduler(self._sizes, job.stop_ids, job.chat().decode)
        self.commands = []
        self.staged = []
        self.version = None

    @property
    def requests(self):
        return [request for command in self.commands for request in command.admit]

    async def call(self, method, *args):
        result = getattr(self, method.__name__)(*args)
        await asyncio.sleep(0.001)  # As with a real gang, others run before the answer arrives.
        return [result]

    def slots(self):
        return self._sizes.slots

    def stage(self, manifest):
        self.staged.append(manifest.version)

    def swap(self, version):
        assert version == self.staged[-1]
        self.version = version

    def run(self, command):
        self.commands.append(command)
        self.scheduler.cancel(command.cancel)
        for request in command.admit:
            self.scheduler.submit(request)
        (work,) = self.scheduler.schedule(self.version)
        progress = self.scheduler.progress()
        for running in work.decodes:
            token = self._script(running.request)[running.cached + 1 - len(running.request.tokens)]
            progress.sampled_tokens += 1
            if reply := self.scheduler.record(running, [token], [-token / 100], self.version):
                progress.replies.append(reply)
            elif running.request.streams:
                progress.streamed[running.request.episode] = [token]
        return progress


def played_together(model, plays, values=None, *, split="train", step=3, sample=0, **options):
    """An episode of each `play`, and the requests that they made."""
    waiting = list(plays)

    async def play(problem, policy):
        return await waiting.pop(0)(problem, policy)

    samples = [sample] * len(waiting)
    ticket = Ticket(split, step, 0, PROBLEM)
    return played_group(model, Playing(play), samples, values, ticket, **options)


def played_group(model, env, samples, values=None, ticket=None, **options):
    """An episode for each of `samples`, and the requests that they made."""
    return play_groups(model, env, [samples], values, ticket, **options)


def play_groups(
    model,
    env,
    groups,
    values=None,
    ticket=None,
    *,
    turns=1,
    says=OK,
    in_processes=False,
    after=None,
):
    """Plays groups one after another, as in debug mode or `in_processes`.

    `after` is called on a thread after each group, while the player is still open.
    """
    job = engines.make_job(model, {"env.grader_processes": 0, **(values or {})}, turns)
    chat = job.chat()
    job = dataclasses.replace(job, stop_ids=chat.stop_ids, real_tokens=chat.vocab_size)
    ticket = ticket or Ticket("train", 3, 0, env.problems("train")[0])
    gang = ScriptedSampler(job, says if callable(says) else lambda request: says)
    gang.version = Version(1, 2)

    async def dispatch(sampler):
        while True:
            await sampler.dispatch()
            await asyncio.sleep(0.001)

    async def play(player, sampler):
        episodes = []
        for samples in groups:
            episodes += await player.play([EpisodeSpec(ticket, n, sampler.open()) for n in samples])
            if after:
                await asyncio.to_thread(after)
        return episodes

    async def main(thread):
        sampler = await SamplerClient.start(gang, lambda: None)
        async with Player(job, chat, env, sampler, None if in_processes else thread) as player:
            return await until_done(play(player, sampler), dispatch(sampler))

    with LoopThread() as thread:
        return asyncio.run(main(thread)), gang.requests


def gone(pid, seconds=10):
    """Whether a process has ended, or soon does."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False
