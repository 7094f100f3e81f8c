"""The samplers of a `Trainer`, behind one queue of prompts that outlives any of them.

Each sampler takes the oldest prompts that its weights may answer. If it is lost, they go back to
the front of the queue, and another samples them again from the same seeds.
"""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from slicerl.errors import StaleWeightsError
from slicerl.sampler.client import SamplerClient, SamplerHost
from slicerl.sampler.requests import Reply, SamplingParams
from slicerl.types import Manifest, Version
from slicerl.worker.gang import Gang

_REFETCH_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class _Order:
    """The replies that one prompt is to get. One sampler makes all, so they share pages."""

    prompt: Sequence[int]
    params: Sequence[SamplingParams]
    version: Version
    is_exact: bool
    """Whether only that version will do. If not, any later one does too."""
    replies: asyncio.Future[list[Reply]]

    def accepts(self, version: Version | None) -> bool:
        if version is None or self.is_exact:
            return version == self.version
        return version >= self.version


class SamplerPool:
    """Has prompts sampled by whichever samplers are up.

    `manifest_of` returns a version's manifest, or raises StaleWeightsError if it has none for now.
    """

    def __init__(self, manifest_of: Callable[[Version], Awaitable[Manifest]]) -> None:
        self.manifest_of = manifest_of
        self.newest: Version | None = None
        self.waiting: deque[_Order] = deque()
        self._members: set[_PoolMember] = set()

    def announce(self, version: Version | None) -> None:
        """Names the version that samplers load when nothing else is asked for."""
        self.newest = version
        self._wake()

    def sample(
        self, prompt: Sequence[int], params: Sequence[SamplingParams], exactly: Version | None
    ) -> asyncio.Future[list[Reply]]:
        """Queues a reply for each of the `params`. Cancelling the result ends their sampling.

        They begin under the newest version, and go on under any later one. Or they come from
        `exactly` one that is never announced, and has a negative incarnation to show that.
        """
        version = exactly or self.newest
        assert version, "No weights were announced."
        replies = asyncio.get_running_loop().create_future()
        self.waiting.append(_Order(prompt, params, version, exactly is not None, replies))
        self._wake()
        return replies

    async def serve(self, gang: Gang[SamplerHost]) -> None:
        """Samples on these hosts until it is cancelled, or raises the first error of their gang."""
        woken = asyncio.Event()
        member = _PoolMember(self, await SamplerClient.start(gang, woken.set), woken)
        self._members.add(member)
        try:
            await member.run()
        finally:
            self._members.remove(member)
            self.waiting.extendleft(reversed(member.give_up()))
            self._wake()

    def fair_share(self) -> float:
        """Returns how many orders a sampler has if all the open ones are spread evenly."""
        running = sum(len(member.running) for member in self._members)
        return (running + len(self.waiting)) / len(self._members)

    def _wake(self) -> None:
        for member in self._members:
            member.woken.set()


class _PoolMember:
    """Drives one sampler: it loads the weights that are asked for, takes orders, and dispatches."""

    def __init__(self, pool: SamplerPool, client: SamplerClient, woken: asyncio.Event) -> None:
        self._pool = pool
        self._client = client
        self.woken = woken
        self.running: dict[_Order, asyncio.Future[list[Reply]]] = {}
        self._loaded: Version | None = None
        self._coming: Version | None = None
        """The version that is being staged, or else the one that is loaded."""
        self._staging: asyncio.Task[bool] | None = None

    async def run(self) -> None:
        while True:
            self.woken.clear()
            await self._swap_if_staged()
            self._stage_if_due()
            self._take_orders()
            if not await self._client.dispatch():
                await self.woken.wait()

    def give_up(self) -> list[_Order]:
        """Ends its work, and returns the orders that it has not answered."""
        if self._staging:
            self._staging.cancel()
        unanswered, self.running = self.running, {}
        for sampling in unanswered.values():
            sampling.cancel()
        return list(unanswered)

    def _oldest(self) -> _Order | None:
        waiting = self._pool.waiting
        while waiting and waiting[0].replies.done():
            waiting.popleft()
        return waiting[0] if waiting else None

    def _wanted(self) -> Version | None:
        oldest = self._oldest()
        newest = self._pool.newest
        if oldest:
            return oldest.version if oldest.is_exact else newest
        # A version that was asked for exactly is likely to be asked for again.
        was_exact = self._loaded is not None and self._loaded.incarnation < 0
        return None if was_exact else newest

    def _stage_if_due(self) -> None:
        wanted = self._wanted()
        if self._staging or wanted is None or wanted == self._loaded:
            return
        if all(order.accepts(wanted) for order in self.running):
            self._coming = wanted
            self._staging = asyncio.create_task(self._stage(wanted))
            self._staging.add_done_callback(lambda _: self.woken.set())

    async def _stage(self, version: Version) -> bool:
        """Fetches a version's weights. Returns false if they are gone, and must be asked for."""
        try:
            await self._client.stage(await self._pool.manifest_of(version))
        except StaleWeightsError:
            if version == self._wanted():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.woken.wait(), _REFETCH_SECONDS)
            return False
        return True

    async def _swap_if_staged(self) -> None:
        if self._staging is None or not self._staging.done():
            return
        staging, self._staging = self._staging, None
        if staging.result() and self._coming:
            await self._client.swap(self._coming)
            self._loaded = self._coming
        self._coming = self._loaded

    def _take_orders(self) -> None:
        """Takes its share of the orders into free slots, unless the oldest needs other weights."""

        def can_answer(order: _Order) -> bool:
            return order.accepts(self._loaded) and order.accepts(self._coming)

        oldest = self._oldest()
        if oldest is None or not can_answer(oldest):
            return
        waiting = self._pool.waiting
        share = self._pool.fair_share()
        passed_over = []
        while waiting and self._client.free_slots > 0 and len(self.running) < share:
            order = waiting.popleft()
            if not can_answer(order):
                passed_over.append(order)
            elif not order.replies.done():
                self._begin(order)
        waiting.extendleft(reversed(passed_over))

    def _begin(self, order: _Order) -> None:
        client = self._client
        episodes = [client.open() for _ in order.params]
        generate = functools.partial(client.generate, order.prompt, shared=len(order.prompt))
        requests = zip(order.params, episodes, strict=True)
        sampling = asyncio.gather(*(generate(params, episode=one) for params, one in requests))
        self.running[order] = sampling

        def end(_: object) -> None:
            for episode in episodes:
                client.close(episode)
            # A `gather` that was cancelled holds that as its exception.
            if not sampling.exception() and not order.replies.done():
                order.replies.set_result(sampling.result())
            self.running.pop(order, None)
            self.woken.set()

        sampling.add_done_callback(end)
        order.replies.add_done_callback(lambda _: sampling.cancel())
