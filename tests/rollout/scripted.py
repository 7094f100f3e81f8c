"""A sampler with the real scheduler and no model, whose replies a test dictates."""

import asyncio
from dataclasses import dataclass

from slicerl.devices.hardware import Hardware
from slicerl.rollout.episode import Attempt, RecordingPolicy
from slicerl.rollout.grading import GradingPool
from slicerl.rollout.timekeeper import Timekeeper
from slicerl.sampler.client import SamplerClient
from slicerl.sampler.scheduler import Scheduler
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Problem, Ticket, Version
from slicerl.worker.tasks import until_done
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
        return progress


def played_together(
    model, plays, values=None, *, turns=1, says=OK, split="train", step=3, sample=0
):
    """An episode of each `play`, and the requests that they made."""
    job = engines.make_job(model, {"env.grader_processes": 0, **(values or {})}, turns)
    chat = job.chat()
    gang = ScriptedSampler(job, says if callable(says) else lambda request: says)
    gang.version = Version(1, 2)
    timekeeper = Timekeeper(job.config.env.episode_timeout)

    async def dispatch(sampler):
        while True:
            await sampler.dispatch()
            await asyncio.sleep(0.001)

    async def play_all(sampler, graders):
        episodes = []
        for play in plays:
            attempt = Attempt(Ticket(split, step, 0, PROBLEM), sample, sampler.open())
            policy = RecordingPolicy(job, chat, graders, sampler, attempt)
            episodes.append(policy.play(Playing(play), timekeeper))
        return await asyncio.gather(*episodes)

    async def main():
        sampler = await SamplerClient.start(gang, lambda: None)
        graders = GradingPool(job.config.env.grader_processes, 10)
        try:
            with timekeeper.watching():
                return await until_done(play_all(sampler, graders), dispatch(sampler))
        finally:
            await graders.close()

    return asyncio.run(main()), gang.requests
