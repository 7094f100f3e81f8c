"""The sampler as its controller sees it.

Episodes await `generate`. The controller calls `dispatch` in a loop, and each dispatch sends the
new requests to the engines and advances all running ones by a few tokens.

The client also counts the engine's slots. An episode claims one when it is opened, and keeps the
claim between its turns, so the controller starts only as many episodes as can run.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from slicerl.sampler.requests import (
    Command,
    DispatchResult,
    PromptRoutingInterner,
    Reply,
    Request,
    SamplingParams,
)
from slicerl.types import Manifest, Version
from slicerl.worker.gang import Gang, large_arguments

PATIENCE_SECONDS = 3.0
"""How long an episode may keep its slot between two requests, if others could use it."""
_GRACE_SECONDS = 0.005
"""How long a dispatch waits for the next request of an episode that just began or got a reply."""


class SamplerHost(Protocol):
    """The calls that a client makes to the engine on each host."""

    def slots(self) -> int:
        """Returns how many sequences can run at once, over all data-parallel ranks."""

    @large_arguments
    def stage(self, manifest: Manifest) -> None:
        """Fetches a version's weights into host memory. It may overlap with `run`."""

    def swap(self, version: Version) -> None:
        """Replaces the weights on the chips with the staged version."""

    def run(self, command: Command) -> DispatchResult:
        """Carries out a command, prefills, and decodes for a few steps.

        On an accelerator it leaves that work running, and returns the previous command's result.
        """

    def profile(self, folder: str | None) -> None:
        """Ends and stores any profile under way. With a `folder`, starts the next."""


@dataclass(frozen=True)
class _PendingRequest:
    episode: int
    reply: asyncio.Future[Reply]
    may_continue: bool
    on_tokens: Callable[[list[int]], None] | None


class SamplerClient:
    """Collects episodes' requests, and sends them to a gang of engines in dispatches.

    It calls `on_work` whenever there is something new to dispatch, or a slot has come free.
    """

    def __init__(self, gang: Gang[SamplerHost], slots: int, on_work: Callable[[], None]) -> None:
        self._gang = gang
        self._slots = slots
        self._on_work = on_work
        self._ids = itertools.count()
        self._pending: dict[int, _PendingRequest] = {}
        """The requests that await a reply, by id."""
        self._requests_of: dict[int, set[int]] = {}
        """The ids of each episode's pending requests."""
        self._idle_since: dict[int, float] = {}
        """The episodes that hold a slot but have no request, and since when."""
        self._unfinished: set[int] = set()
        """The open episodes that have not had their last reply."""
        self._admit: dict[int, Request] = {}
        """The new requests for the next dispatch."""
        self._cancel: set[int] = set()
        """The ids that the next dispatch cancels."""
        self._expected: set[int] = set()
        """The episodes whose next request is likely to come within the grace period."""
        self._none_expected = asyncio.Event()
        self._interner = PromptRoutingInterner()

    @staticmethod
    async def start(gang: Gang[SamplerHost], on_work: Callable[[], None]) -> "SamplerClient":
        slots, *_ = await gang.call(SamplerHost.slots)
        return SamplerClient(gang, slots, on_work)

    @property
    def free_slots(self) -> int:
        return self._slots - len(self._pending) - len(self._idle_since)

    def open(self) -> int:
        """Claims a slot for a new episode, and returns its number."""
        episode = next(self._ids)
        self._unfinished.add(episode)
        self._expect(episode)
        return episode

    def may_ask(self, episode: int) -> bool:
        """Returns whether the episode awaits a reply, or can still request one."""
        return episode in self._unfinished or episode in self._requests_of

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

        An episode may have several requests at once. With `may_continue` it keeps its slot after
        the reply. `on_tokens` gets the new tokens of each dispatch but the last. `Request`
        documents the other arguments.
        """
        request_id = next(self._ids) if episode in self._pending else episode
        request = Request(
            episode=request_id,
            tokens=tuple(tokens),
            params=params,
            shared=shared,
            scope=scope,
            routed_before=routed_before,
            streams=on_tokens is not None,
        )
        future = asyncio.get_running_loop().create_future()
        pending = _PendingRequest(episode, future, may_continue, on_tokens)
        self._idle_since.pop(episode, None)
        self._pending[request_id] = pending
        self._requests_of.setdefault(episode, set()).add(request_id)
        self._admit[request_id] = request
        self._stop_expecting(episode)
        self._on_work()
        try:
            return await pending.reply
        finally:
            if self._pending.get(request_id) is pending:
                self._cancel_request(request_id)

    def close(self, episode: int) -> None:
        """Ends an episode: cancels its requests, and frees its slot."""
        if episode in self._unfinished:
            self._unfinished.remove(episode)
            self._on_work()
        self._release(episode)

    def reclaim(self) -> None:
        """Frees the slot of an episode that has made no request for long, if none is free.

        Otherwise one episode's slow tool would keep other episodes from starting.
        """
        now = time.monotonic()
        for episode, since in list(self._idle_since.items()):
            if self.free_slots <= 0 and now - since > PATIENCE_SECONDS:
                self._release(episode)

    async def dispatch(self) -> bool:
        """Advances every request by a few tokens. Returns whether there was anything to do."""
        await self._wait_for_expected()
        if not (self._pending or self._cancel):
            return False
        command = Command(tuple(self._cancel), tuple(self._admit.values()))
        self._cancel.clear()
        self._admit.clear()
        result, *_ = await self._gang.call(SamplerHost.run, command)
        for request_id, tokens in result.streamed.items():
            if request_id in self._cancel:
                continue
            if on_tokens := self._pending[request_id].on_tokens:
                on_tokens(tokens)
        for reply in result.replies:
            self._deliver(reply)
        await self._wait_for_expected()
        return result.has_worked

    async def stage(self, manifest: Manifest) -> None:
        """Fetches a version into the hosts' memory, for a swap. It may overlap a dispatch."""
        await self._gang.call(SamplerHost.stage, manifest)

    async def swap(self, version: Version) -> None:
        """Switches to the staged weights. Running sequences keep their cache, and go on."""
        await self._gang.call(SamplerHost.swap, version)

    async def profile(self, folder: str | None) -> None:
        """Ends and stores the profile under way, if any. With a `folder`, starts the next."""
        await self._gang.call(SamplerHost.profile, folder)

    def _release(self, episode: int) -> None:
        """Cancels an episode's requests, and gives up its slot."""
        self._stop_expecting(episode)
        for request_id in list(self._requests_of.get(episode, ())):
            self._cancel_request(request_id)
        if self._idle_since.pop(episode, None) is not None:
            self._on_work()

    def _cancel_request(self, request_id: int) -> None:
        self._admit.pop(request_id, None)
        self._pop_pending(request_id).reply.cancel()
        self._cancel.add(request_id)
        self._on_work()

    def _pop_pending(self, request_id: int) -> _PendingRequest:
        pending = self._pending.pop(request_id)
        self._requests_of[pending.episode].remove(request_id)
        if not self._requests_of[pending.episode]:
            del self._requests_of[pending.episode]
        return pending

    def _deliver(self, reply: Reply) -> None:
        # The id of a request that was cancelled during the dispatch may be in use again by now.
        if reply.episode in self._cancel:
            return
        self._interner.intern(reply)
        pending = self._pop_pending(reply.episode)
        if not pending.may_continue:
            self._unfinished.discard(pending.episode)
        elif pending.episode in self._unfinished and pending.episode not in self._requests_of:
            self._expect(pending.episode)
        if not pending.reply.cancelled():
            pending.reply.set_result(reply)

    def _expect(self, episode: int) -> None:
        self._idle_since[episode] = time.monotonic()
        self._expected.add(episode)
        self._none_expected.clear()

    def _stop_expecting(self, episode: int) -> None:
        self._expected.discard(episode)
        if not self._expected:
            self._none_expected.set()

    async def _wait_for_expected(self) -> None:
        """Gives expected episodes a moment to send a request, so that it joins the next batch."""
        if self._expected:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._none_expected.wait(), _GRACE_SECONDS)
            self._expected.clear()
