"""The controller of a rollout slice: it plays tickets, and keeps the sampler busy and current."""

import asyncio
import contextlib
import logging
import math
import time

from slicerl.envs.protocol import Environment
from slicerl.errors import RunError, StaleWeightsError
from slicerl.replay.buffer import WorkerStatus
from slicerl.replay.service import BufferService, Lease
from slicerl.rollout.episode import EpisodeSpec, Player
from slicerl.rollout.fork_server import RemoteError
from slicerl.rollout.runner import LoopThread
from slicerl.sampler.client import SamplerClient, SamplerHost
from slicerl.types import Group, Manifest, Ticket, Version
from slicerl.worker.gang import Gang
from slicerl.worker.job import Job

REFETCH_SECONDS = 1.0
_GATHER_SECONDS = 0.1

log = logging.getLogger(__name__)


class RolloutWorker:
    """Leases tickets from the buffer, plays them, submits their groups and swaps in new weights.

    `name` must differ from that of every worker before it, since leases are held by name. With a
    `thread`, users' code runs there and not in child processes.
    """

    def __init__(
        self,
        name: str,
        job: Job,
        env: Environment,
        gang: Gang[SamplerHost],
        buffer: BufferService,
        thread: LoopThread | None = None,
    ) -> None:
        self._name = name
        self._job = job
        self._env = env
        self._gang = gang
        self._buffer = buffer
        self._thread = thread
        self._wake = asyncio.Event()
        self._request_made = asyncio.Event()
        self._is_decoding = False
        self._incarnation: int | None = None
        self._loaded: Version | None = None
        self._known: Version | None = None
        self._staging: asyncio.Task[Version | None] | None = None
        self._tickets: set[asyncio.Task[None]] = set()
        self._unfinished: set[int] = set()
        """Episodes that are being played, or that wait for room under the cap."""
        self._evaluating: set[int] = set()
        """Episodes of an evaluation that may still ask for a reply."""
        self._idle_seconds = 0.0

    async def run(self) -> None:
        """Works until it is cancelled, or raises the first error of its gang or environment."""
        chat = self._job.chat()
        self._sampler = await SamplerClient.start(self._gang, on_work=self._on_work)
        self._player = Player(
            self._job, chat, self._env, self._sampler, self._thread, self._end_episode
        )
        async with self._player:
            try:
                while True:
                    await self._iterate()
            except RemoteError as error:
                raise RunError(f"An error in {self._name} ended the run.\n{error}") from None
            finally:
                if self._staging:
                    self._staging.cancel()
                await self._drop_tickets()

    async def _iterate(self) -> None:
        """Asks the buffer for work, and makes one dispatch. With nothing to sample, it waits."""
        self._wake.clear()
        self._forget_finished_tickets()
        await self._swap_if_staged()
        self._sampler.reclaim()
        free_slots = self._sampler.free_slots
        if cap := self._job.config.env.max_open_episodes:
            free_slots = min(free_slots, cap - len(self._unfinished))
        self._evaluating = set(filter(self._sampler.may_ask, self._evaluating))
        status = WorkerStatus(self._loaded, self._known, free_slots, bool(self._evaluating))
        lease = await self._buffer.lease(self._name, status)
        await self._accept(lease)
        if not self._is_decoding:
            await self._gather_requests()
        self._is_decoding = await self._sampler.dispatch()
        if not self._is_decoding:
            await self._wait_for_work(lease.revision)

    async def _gather_requests(self) -> None:
        """Lets an idle sampler wait for new episodes' requests, as long as they keep arriving.

        They come from many processes. Waiting fills the first batch, and makes it repeatable.
        """
        cap = self._job.config.env.max_open_episodes or math.inf
        with contextlib.suppress(TimeoutError):
            while self._player.count_started() < min(len(self._unfinished), cap):
                self._request_made.clear()
                await asyncio.wait_for(self._request_made.wait(), _GATHER_SECONDS)

    def _on_work(self) -> None:
        self._wake.set()
        self._request_made.set()

    def _forget_finished_tickets(self) -> None:
        for task in [task for task in self._tickets if task.done()]:
            self._tickets.remove(task)
            task.result()

    async def _wait_for_work(self, revision: int) -> None:
        began = time.monotonic()
        # Time before the first weights is start-up, not waiting.
        is_idle = self._loaded is not None and not self._tickets
        news = asyncio.create_task(self._buffer.wait_for_news(revision))
        woken = asyncio.create_task(self._wake.wait())
        try:
            await asyncio.wait([news, woken], return_when=asyncio.FIRST_COMPLETED)
            if news.done():
                news.result()
        finally:
            news.cancel()
            woken.cancel()
        if is_idle:
            self._idle_seconds += time.monotonic() - began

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
            self._begin_ticket(ticket, lease.incarnation)

    async def _stage(self, manifest: Manifest) -> Version | None:
        """Fetches a version's weights. Returns None if they are gone, and must be asked for."""
        try:
            await self._sampler.stage(manifest)
        except StaleWeightsError as error:
            message = "%s could not fetch version %s and will ask again: %s"
            log.info(message, self._name, manifest.version.step, error)
            await asyncio.sleep(REFETCH_SECONDS)
            self._known = None
            return None
        return manifest.version

    async def _swap_if_staged(self) -> None:
        if self._staging is None or not self._staging.done():
            return
        version = self._staging.result()
        self._staging = None
        if version is None:
            return
        await self._sampler.swap(version)
        self._loaded = version
        if self._job.config.profile_steps:
            await self._sampler.profile(self._job.profile_folder(version.step, self._name))

    def _begin_ticket(self, ticket: Ticket, incarnation: int) -> None:
        """Starts a ticket. Its episodes claim slots at once, so that the next lease counts them."""
        config = self._job.config
        samples = config.sampling.group_size if ticket.split == "train" else config.eval.samples
        specs = [EpisodeSpec(ticket, sample, self._sampler.open()) for sample in range(samples)]
        self._unfinished.update(spec.episode for spec in specs)
        if ticket.split == "eval":
            self._evaluating.update(spec.episode for spec in specs)

        def ended(_: object) -> None:
            for spec in specs:  # Those that were cancelled before they began.
                self._sampler.close(spec.episode)
                self._unfinished.discard(spec.episode)
            self._wake.set()

        task = asyncio.create_task(self._play_ticket(ticket, specs, incarnation))
        task.add_done_callback(ended)
        self._tickets.add(task)

    def _end_episode(self, episode: int) -> None:
        self._unfinished.discard(episode)
        if self._job.config.env.max_open_episodes:
            self._wake.set()

    async def _play_ticket(
        self, ticket: Ticket, specs: list[EpisodeSpec], incarnation: int
    ) -> None:
        episodes = await self._player.play(specs)
        group = Group(ticket, episodes, self._idle_seconds)
        self._idle_seconds = 0.0
        await self._buffer.submit(self._name, incarnation, group)

    async def _drop_tickets(self) -> None:
        for task in self._tickets:
            task.cancel()
        await asyncio.gather(*self._tickets, return_exceptions=True)
        self._tickets.clear()
