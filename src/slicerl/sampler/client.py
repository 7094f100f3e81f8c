"""The sampler as its controller sees it: episodes await replies, and each dispatch advances all."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from slicerl.sampler.requests import Command, DispatchResult, Reply, Request, SamplingParams
from slicerl.sampler.routing import SharedPrompts
from slicerl.types import Manifest, Version
from slicerl.worker.gang import Gang, bulky

PATIENCE_SECONDS = 3.0
"""How long an episode that waits for its environment may keep a slot that others could use."""
_GRACE_SECONDS = 0.005
"""How long a dispatch waits for a new or answered episode to ask, or to end."""


class SamplerHost(Protocol):
    """One host's part of the sampler."""

    def slots(self) -> int: ...

    @bulky
    def stage(self, manifest: Manifest) -> None: ...

    def swap(self, version: Version) -> None: ...

    def run(self, command: Command) -> DispatchResult: ...

    def profile(self, folder: str | None) -> None: ...


@dataclass(frozen=True)
class _Pending:
    episode: int
    reply: asyncio.Future[Reply]
    may_continue: bool
    on_tokens: Callable[[list[int]], None] | None


class SamplerClient:
    """`on_work` is called whenever there is something new to dispatch."""

    def __init__(self, gang: Gang[SamplerHost], slots: int, on_work: Callable[[], None]) -> None:
        self._gang = gang
        self._slots = slots
        self._on_work = on_work
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        """By the request's number, which is its episode's unless that is taken."""
        self._asking: dict[int, set[int]] = {}
        """The numbers of each episode's pending requests."""
        self._away_since: dict[int, float] = {}
        """Episodes that have a claim on a slot but no request: not begun, or between two turns."""
        self._unfinished: set[int] = set()
        """Episodes that are open, and have not had their last reply."""
        self._admit: dict[int, Request] = {}
        self._cancel: set[int] = set()
        self._expected: set[int] = set()
        """New and answered episodes, which have not yet been heard from."""
        self._all_heard = asyncio.Event()
        self._prompts = SharedPrompts()

    @staticmethod
    async def start(gang: Gang[SamplerHost], on_work: Callable[[], None]) -> "SamplerClient":
        slots, *_ = await gang.call(SamplerHost.slots)
        return SamplerClient(gang, slots, on_work)

    @property
    def free_slots(self) -> int:
        return self._slots - len(self._pending) - len(self._away_since)

    def open(self) -> int:
        """Claims a slot for a new episode, and returns its number."""
        episode = next(self._numbers)
        self._unfinished.add(episode)
        self._expect(episode)
        return episode

    def may_ask(self, episode: int) -> bool:
        """Whether the episode awaits a reply, or can still ask for one."""
        return episode in self._unfinished or episode in self._asking

    async def generate(
        self,
        tokens: Sequence[int],
        params: SamplingParams,
        *,
        episode: int,
        shared: int = 0,
        scope: str = "",
        may_continue: bool = False,
        routed_before: int = 0,
        on_tokens: Callable[[list[int]], None] | None = None,
    ) -> Reply:
        """Samples one reply. If the caller is cancelled, so is the request.

        An episode that `may_continue` keeps its claim on a slot afterwards. It may have several
        requests at once. `on_tokens` gets the new tokens of each dispatch but the last.
        """
        number = next(self._numbers) if episode in self._pending else episode
        request = Request(
            episode=number,
            tokens=tuple(tokens),
            params=params,
            shared=shared,
            scope=scope,
            routed_before=routed_before,
            streams=on_tokens is not None,
        )
        future = asyncio.get_running_loop().create_future()
        pending = _Pending(episode, future, may_continue, on_tokens)
        self._away_since.pop(episode, None)
        self._pending[number] = pending
        self._asking.setdefault(episode, set()).add(number)
        self._admit[number] = request
        self._heard_from(episode)
        self._on_work()
        try:
            return await pending.reply
        finally:
            if self._pending.get(number) is pending:
                self._cancel_request(number)

    def close(self, episode: int) -> None:
        if episode in self._unfinished:
            self._unfinished.remove(episode)
            self._on_work()
        self._withdraw(episode)

    def reclaim(self) -> None:
        """A slow tool must stall no other episode, so its own loses its claim on a slot."""
        now = time.monotonic()
        for episode, since in list(self._away_since.items()):
            if self.free_slots <= 0 and now - since > PATIENCE_SECONDS:
                self._withdraw(episode)

    async def dispatch(self) -> bool:
        """Advances every request by a few tokens. False if there was nothing to do."""
        await self._await_expected()
        if not (self._pending or self._cancel):
            return False
        command = Command(tuple(self._cancel), tuple(self._admit.values()))
        self._cancel.clear()
        self._admit.clear()
        progress, *_ = await self._gang.call(SamplerHost.run, command)
        for number, tokens in progress.streamed.items():
            if number not in self._cancel and (on_tokens := self._pending[number].on_tokens):
                on_tokens(tokens)
        for reply in progress.replies:
            self._deliver(reply)
        await self._await_expected()
        return progress.has_worked

    async def stage(self, manifest: Manifest) -> None:
        """Fetches a version into the hosts' memory, for a swap. It may overlap a dispatch."""
        await self._gang.call(SamplerHost.stage, manifest)

    async def swap(self, version: Version) -> None:
        """Running sequences go on with the staged weights."""
        await self._gang.call(SamplerHost.swap, version)

    async def profile(self, folder: str | None) -> None:
        """Ends and stores the profile under way, if any. With a `folder`, starts the next."""
        await self._gang.call(SamplerHost.profile, folder)

    def _withdraw(self, episode: int) -> None:
        """Gives up whatever the episode holds or has asked for."""
        self._heard_from(episode)
        for number in list(self._asking.get(episode, ())):
            self._cancel_request(number)
        if self._away_since.pop(episode, None) is not None:
            self._on_work()

    def _cancel_request(self, number: int) -> None:
        self._admit.pop(number, None)
        self._take(number).reply.cancel()
        self._cancel.add(number)
        self._on_work()

    def _take(self, number: int) -> _Pending:
        pending = self._pending.pop(number)
        self._asking[pending.episode].remove(number)
        if not self._asking[pending.episode]:
            del self._asking[pending.episode]
        return pending

    def _deliver(self, reply: Reply) -> None:
        # A request that was cancelled during the dispatch may have a successor by now.
        if reply.episode in self._cancel:
            return
        self._prompts.unite(reply)
        pending = self._take(reply.episode)
        if not pending.may_continue:
            self._unfinished.discard(pending.episode)
        elif pending.episode in self._unfinished and pending.episode not in self._asking:
            self._expect(pending.episode)
        if not pending.reply.cancelled():
            pending.reply.set_result(reply)

    def _expect(self, episode: int) -> None:
        self._away_since[episode] = time.monotonic()
        self._expected.add(episode)
        self._all_heard.clear()

    def _heard_from(self, episode: int) -> None:
        self._expected.discard(episode)
        if not self._expected:
            self._all_heard.set()

    async def _await_expected(self) -> None:
        if self._expected:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._all_heard.wait(), _GRACE_SECONDS)
            self._expected.clear()
