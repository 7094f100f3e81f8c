"""The controller of a rollout slice: it leases tickets, plays them, and keeps the sampler busy and up to date."""

import asyncio
import itertools
import logging
import time

from slicerl.envs.protocol import Environment
from slicerl.errors import StaleWeightsError
from slicerl.replay.service import BufferService, Lease
from slicerl.rollout.episode import RecordingPolicy
from slicerl.rollout.grading import GradingPool
from slicerl.sampler.requests import Command, Progress, Reply, Request
from slicerl.types import Episode, Group, Manifest, Ticket, Version
from slicerl.worker.gang import Gang
from slicerl.worker.job import Job

# How long an episode that waits for its environment may keep a slot that others could use.
PATIENCE_SECONDS = 3.0

log = logging.getLogger(__name__)


class RolloutWorker:
    """`name` must differ from that of every worker that has been before, since leases are held by name."""

    def __init__(
        self, name: str, job: Job, env: Environment, gang: Gang, buffer: BufferService
    ) -> None:
        self._name, self._job, self._env, self._gang, self._buffer = name, job, env, gang, buffer
        self._chat = job.chat()
        self._graders = GradingPool(job.config.env.grader_processes, job.config.env.grader_timeout)
        self._numbers = itertools.count()
        self._wake = asyncio.Event()
        self._incarnation: int | None = None
        self._loaded: Version | None = None
        self._known: Version | None = None
        self._staging: asyncio.Task[Version | None] | None = None
        self._tickets: set[asyncio.Task[None]] = set()
        self._idle_seconds = 0.0
        self._admit: list[Request] = []
        self._cancel: list[int] = []
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._away_since: dict[int, float] = {}
        """Episodes that have a claim on a slot but no request: not begun, or between two turns."""

    async def run(self) -> None:
        """Works until it is cancelled, or raises the first error of its gang or environment."""
        try:
            slots, *_ = await self._gang.call("slots")
            while True:
                await self._turn(slots)
        finally:
            if self._staging:
                self._staging.cancel()
            await self._drop_tickets()
            await self._graders.close()

    async def _turn(self, slots: int) -> None:
        self._wake.clear()
        for task in [task for task in self._tickets if task.done()]:
            self._tickets.remove(task)
            task.result()
        await self._swap_if_staged()
        self._reclaim(slots)
        lease = await self._buffer.lease(self._name, self._loaded, self._known, slots - self._load)
        await self._accept(lease)
        for _ in range(4):
            await asyncio.sleep(
                0
            )  # Lets new and answered episodes get as far as their next request.

        busy = bool(self._replies or self._cancel) and await self._dispatch()
        if not busy:
            # Time before the first weights is start-up, not waiting.
            began, is_idle = time.monotonic(), self._loaded is not None and not self._tickets
            news = asyncio.ensure_future(self._buffer.wait_for_news(lease.revision))
            woken = asyncio.ensure_future(self._wake.wait())
            try:
                for finished in (
                    await asyncio.wait([news, woken], return_when=asyncio.FIRST_COMPLETED)
                )[0]:
                    finished.result()
            finally:
                news.cancel()
                woken.cancel()
            self._idle_seconds += is_idle * (time.monotonic() - began)

    @property
    def _load(self) -> int:
        return len(self._replies) + len(self._away_since)

    def _reclaim(self, slots: int) -> None:
        """A slow tool must stall no other episode. Its own is prefilled again when it comes back."""
        now = time.monotonic()
        for number, since in list(self._away_since.items()):
            if self._load >= slots and now - since > PATIENCE_SECONDS:
                del self._away_since[number]
                self._cancel.append(number)

    async def _accept(self, lease: Lease) -> None:
        if lease.incarnation != self._incarnation:
            await self._drop_tickets()
            self._incarnation = lease.incarnation
        if lease.manifest is not None and self._staging is None:
            self._known = lease.manifest.version
            self._staging = asyncio.create_task(self._stage(lease.manifest))
            self._staging.add_done_callback(lambda _: self._wake.set())
        for ticket in lease.tickets:
            assert lease.incarnation is not None
            task = asyncio.create_task(self._play_ticket(ticket, lease.incarnation))
            task.add_done_callback(lambda _: self._wake.set())
            self._tickets.add(task)

    async def _stage(self, manifest: Manifest) -> Version | None:
        try:
            await self._gang.call("stage", manifest)
        except StaleWeightsError as error:
            log.info(
                "%s could not fetch version %s and will ask again: %s",
                self._name,
                manifest.version.step,
                error,
            )
            await asyncio.sleep(1)
            self._known = None
            return None
        return manifest.version

    async def _swap_if_staged(self) -> None:
        if self._staging is None or not self._staging.done():
            return
        version, self._staging = self._staging.result(), None
        if version is not None:
            await self._gang.call("swap", version)
            self._loaded = version
            # In debug mode there is one process, and the learner's profile covers it.
            if self._job.config.profile_steps and self._job.config.cluster.mode != "debug":
                await self._gang.call("profile", self._job.profile_folder(version.step, self._name))

    async def _dispatch(self) -> bool:
        command = Command(tuple(self._cancel), tuple(self._admit))
        self._cancel, self._admit = [], []
        progress: Progress = (await self._gang.call("run", command))[0]
        for reply in progress.replies:
            if (waiting := self._replies.pop(reply.episode, None)) and not waiting.done():
                waiting.set_result(reply)
        await asyncio.sleep(0)  # Lets the answered episodes say whether they keep their slots.
        return progress.sampled_tokens > 0

    async def _generate(self, request: Request) -> Reply:
        self._away_since.pop(request.episode, None)
        self._admit.append(request)
        waiting = self._replies[request.episode] = asyncio.get_running_loop().create_future()
        self._wake.set()
        reply = await waiting
        if request.may_continue:
            self._away_since[request.episode] = time.monotonic()
        return reply

    async def _play_ticket(self, ticket: Ticket, incarnation: int) -> None:
        config = self._job.config
        samples = config.sampling.group_size if ticket.split == "train" else config.eval.samples
        try:
            async with asyncio.TaskGroup() as group:
                episodes = [
                    group.create_task(self._play_episode(ticket, sample))
                    for sample in range(samples)
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        idle, self._idle_seconds = self._idle_seconds, 0.0
        await self._buffer.submit(
            self._name, incarnation, Group(ticket, tuple(e.result() for e in episodes), idle)
        )

    async def _play_episode(self, ticket: Ticket, sample: int) -> Episode:
        number = next(self._numbers)
        self._away_since[number] = time.monotonic()
        policy = RecordingPolicy(
            self._job, self._chat, self._graders, self._generate, ticket, sample, number
        )
        try:
            return await policy.play(self._env)
        finally:
            if (
                self._replies.pop(number, None) is not None
                or self._away_since.pop(number, None) is not None
            ):
                self._admit = [request for request in self._admit if request.episode != number]
                self._cancel.append(number)
                self._wake.set()

    async def _drop_tickets(self) -> None:
        for task in self._tickets:
            task.cancel()
        await asyncio.gather(*self._tickets, return_exceptions=True)
        self._tickets.clear()
