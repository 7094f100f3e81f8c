"""A sampler with the real scheduler and no model, whose replies a test dictates."""

import asyncio
from dataclasses import dataclass

from slicerl.devices.hardware import Hardware
from slicerl.sampler.requests import Progress
from slicerl.sampler.scheduler import Scheduler
from slicerl.sampler.sizes import sampler_sizes
from tests import tiny


@dataclass
class Playing:
    """An environment that is only its `play`."""

    play: object


class ScriptedSampler:
    """A gang of one. Each dispatch adds one token of `script(request)` to each running request."""

    def __init__(self, job, script=lambda request: [*tiny.ids("ok"), tiny.END]):
        self._sizes = sampler_sizes(job, Hardware("cpu", 1))
        self._script = script
        self.scheduler = Scheduler(self._sizes, job.stop_ids)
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
        self.scheduler.schedule(self.version)
        running = list(self.scheduler.running.values())
        replies = []
        for slot in running:
            token = self._script(slot.request)[len(slot.reply.tokens)]
            replies.append(self.scheduler.record(slot, [token], [-token / 100], self.version))
        return Progress(list(filter(None, replies)), len(running), self.slots(), 0)
