"""The worker's side of one call of users' code: it serves what that call asks for."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any

from slicerl.envs.protocol import EpisodeReply
from slicerl.errors import GradingError, InputError, LimitError
from slicerl.redaction import without_secrets
from slicerl.rollout.completions import Completion, CompletionRequest, HistoryError
from slicerl.rollout.grading import GradingPool, PickledCall
from slicerl.rollout.policy import EpisodeStatus, LongPromptError
from slicerl.rollout.processes import Clock, UnfinishedError
from slicerl.rollout.recorder import Exchange, Listener, Recorder
from slicerl.types import Message


class GraderServer:
    """Serves the asks of one call of users' code. Each async method is one that it may ask for."""

    def __init__(self, graders: GradingPool, clock: Clock) -> None:
        self.clock = clock
        self._graders = graders
        self._tasks: set[asyncio.Task[Any]] = set()

    async def submit(self, call: PickledCall) -> bytes:
        return await self._until_closed(self._graders.submit(call, self.clock))

    def close(self) -> None:
        """Cancels what the call has asked for and not yet got."""
        for task in self._tasks:
            task.cancel()

    async def _until_closed[Result](self, work: Awaitable[Result]) -> Result:
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            return await work
        finally:
            self._tasks.discard(task)


class EpisodeServer(GraderServer):
    """Serves one episode's requests for replies, both from its policy and from its endpoint."""

    def __init__(self, graders: GradingPool, clock: Clock, recorder: Recorder) -> None:
        super().__init__(graders, clock)
        self.recorder = recorder
        self.is_order_unknown = False
        """Whether requests to the endpoint overlapped, and `play` has not asked how they came."""
        self._open_requests = 0
        self._asked: dict[int, Exchange] = {}
        """The requests of `policy.reply`, by the policy's numbers for them."""
        self._has_used_endpoint = False
        self._refusal: InputError | LimitError | None = None
        """Why the endpoint's last request was not sampled, if it was not."""

    async def reply(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, number: int
    ) -> tuple[str, str, tuple[Any, ...]]:
        """Returns the reply's text, its lead-in, and the fields of the `EpisodeStatus`."""
        exchange = self._asked[number] = Exchange(CompletionRequest(messages=messages, tools=tools))
        (completion,) = await self._record(exchange)
        return completion.text, completion.lead_in, tuple(self.status())

    async def replies(self, unreceived: Iterable[int] = ()) -> list[EpisodeReply]:
        """Returns the replies so far, less those that `play` has stopped waiting for."""
        self.is_order_unknown = False
        self.lose(unreceived)
        return [EpisodeReply(one.request.messages, one.text) for one in self.recorder.completions]

    def lose(self, unreceived: Iterable[int]) -> None:
        """Forgets replies that `play` never got. One may have been on its way when cancelled."""
        for number in unreceived:
            if number in self._asked:
                self._asked[number].lose()

    async def complete(self, exchange: Exchange, listener: Listener | None) -> list[Completion]:
        """Samples a request to the endpoint. It is cancelled if the episode ends first."""
        self._has_used_endpoint = True
        self.is_order_unknown |= self._open_requests > 0
        self._open_requests += 1
        try:
            completions = await self._record(exchange, listener)
        except (InputError, LimitError) as error:
            self._refusal = error
            raise
        finally:
            self._open_requests -= 1
        self._refusal = None
        return completions

    def count_tokens(self, request: CompletionRequest) -> int:
        """Returns the length of a request's prompt. A refusal counts as one of `complete`."""
        try:
            return self.recorder.count_tokens(request)
        except (InputError, LimitError) as error:
            self._refusal = error
            raise

    def refuse_as_too_long(self) -> None:
        """Notes a request that was too large to read, as after a tool's endless output."""
        self._has_used_endpoint = True
        self._refusal = self.recorder.no_room("more")

    def status(self) -> EpisodeStatus:
        replies = [completion.turn.reply for completion in self.recorder.completions]
        return EpisodeStatus(
            truncated=bool(replies) and replies[-1].finish == "length",
            sampled_tokens=sum(len(reply.tokens) for reply in replies),
            was_refused=self._refusal is not None,
        )

    def cause_of(self, error: Exception) -> Exception:
        """Returns the refusal that made `play` raise `error`, or else `error` itself.

        A refused request reaches `play` as an error of its client, or of a child process. An
        error that follows a malformed tool call is put down to the model, and costs the grade.
        """
        match self._refusal:
            case _ if isinstance(error, UnfinishedError):
                return error
            case LongPromptError(cause=cause, remedy=remedy):
                return GradingError(f"{cause} {remedy}")
            case LimitError() | HistoryError() as refusal:
                return refusal
            case InputError() as refusal if refusal.cause in str(error):
                return refusal
        is_own = isinstance(error, InputError | LimitError | GradingError)
        if not is_own and any(last.has_bad_call for last in self.recorder.completions[-1:]):
            what = without_secrets(f"{type(error).__name__}: {error}")
            return GradingError(f"play raised after a malformed tool call. {what:.500}")
        return error

    def why_no_reply(self) -> str:
        if self._has_used_endpoint:
            return f"play returned without a reply from policy.base_url. {self._refusal or ''}"
        return "play returned without a reply from `await policy.reply(...)` or policy.base_url"

    async def _record(
        self, exchange: Exchange, listener: Listener | None = None
    ) -> list[Completion]:
        with self.clock.paused():
            return await self._until_closed(self.recorder.complete(exchange, listener))
