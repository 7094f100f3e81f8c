"""What an environment is handed and how it is called, in whichever process its code runs.

The policy holds no tokens. It asks the episode's `EpisodeServer`, in the worker, for each reply.
"""

import asyncio
import contextlib
import copy
import functools
import http.client
import itertools
import json
import urllib.parse
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from slicerl.chat.tool_calls import CallSyntax
from slicerl.envs.graders.calls import ContractError, as_score
from slicerl.envs.mixture import unmixed
from slicerl.envs.protocol import Environment, EpisodeReply, Outcome
from slicerl.envs.reward_funcs import one_for_each
from slicerl.errors import GradingError, InputError, LimitError
from slicerl.rollout.fork_server import ending_forks
from slicerl.rollout.grading import GraderClient
from slicerl.rollout.programs import with_programs_of_call
from slicerl.rollout.runner import Ask
from slicerl.sandbox.box import Sandbox
from slicerl.sandbox.opening import Sandboxes
from slicerl.sandbox.spec import SandboxSpec
from slicerl.types import Problem, Score

BY_MODEL = "by-model"
"""In a URL, this stands in place of an episode's key if the request's `model` holds the key."""


class LongPromptError(InputError):
    """An episode's first prompt is over `sampling.max_prompt_tokens`."""


class ContextError(LimitError):
    """A prompt leaves no room for a reply."""


class EpisodeStatus(NamedTuple):
    """What the worker knows of an episode, and the policy passes on."""

    truncated: bool = False
    sampled_tokens: int = 0
    was_refused: bool = False
    """Whether the endpoint refused the last request."""


class Grade(NamedTuple):
    """A score in plain floats, and why it has no reward if it has none."""

    score: Score
    error: str | None


@dataclass(frozen=True)
class EnvCaller:
    """Calls an environment's `play` and `score_group`, and checks what they return."""

    env: Environment
    graders: GraderClient
    call_syntax: CallSyntax
    endpoint_address: str
    """The server that has an endpoint for each episode. Empty if no lesson can use one."""
    sandbox: SandboxSpec
    is_in_child: bool = False
    """Whether it runs in a child process, so that all it gets and sends is pickled."""

    def copied[Value](self, value: Value) -> Value:
        """Returns a copy, so that what users' code does to a value stays within its episode."""
        return value if self.is_in_child else copy.deepcopy(value)

    async def play(
        self, ask: Ask, problem: Problem, key: str
    ) -> tuple[Grade, frozenset[str] | None, list[int]]:
        """Returns the grade, the sessions to train if not all, and the replies that never came."""
        policy = EpisodePolicy(self, ask, key)
        try:
            with ending_forks():
                result = await self.env.play(self.copied(problem), policy)
        finally:
            policy.is_over = True
            if "sandboxes" in vars(policy):
                policy.sandboxes.kill()
        return _checked(result, self.env.play), policy.trained_sessions, policy.unreceived()

    async def score_group(self, ask: Ask, problem: Problem, outcomes: list[Outcome]) -> list[Grade]:
        env, problem = unmixed(self.env, problem)
        score_group = env.score_group  # type: ignore[attr-defined]
        run = functools.partial(self.graders.run, functools.partial(ask, "submit"))
        with ending_forks():
            results = await score_group(self.copied(problem), self.copied(outcomes), run)
        results = one_for_each(results, len(outcomes), "The environment's score_group")
        return [_checked(result, score_group) for result in results]


class EpisodePolicy:
    """The `Policy` of one episode."""

    def __init__(self, caller: EnvCaller, ask: Ask, key: str) -> None:
        self._caller = caller
        self._ask = ask
        self._key = key
        self._last_status = EpisodeStatus()
        self._uses_endpoint = False
        self._numbers = itertools.count()
        self._awaited: set[int] = set()
        self._cancelled: list[int] = []
        self.call_syntax = caller.call_syntax
        self.lead_in = ""
        self.is_over = False
        self.trained_sessions: frozenset[str] | None = None
        """If set, only the replies to requests with one of these X-Session-IDs are trained."""

    @property
    def truncated(self) -> bool:
        return self._status().truncated

    @property
    def sampled_tokens(self) -> int:
        return self._status().sampled_tokens

    @property
    def was_refused(self) -> bool:
        return self._status().was_refused

    @property
    def base_url(self) -> str:
        self._uses_endpoint = True
        return f"{self._caller.endpoint_address}/{self._key}/v1"

    @functools.cached_property
    def sandboxes(self) -> Sandboxes:
        """Opens sandboxes that end with this episode, and that cannot reach its endpoint."""
        sandboxes = Sandboxes(self._caller.sandbox)
        with_programs_of_call(sandboxes.kill)
        if self.is_over:
            sandboxes.kill()
        return sandboxes

    @contextlib.asynccontextmanager
    async def sandbox(self, image: str | None = None) -> AsyncIterator[Sandbox]:
        async with self.sandboxes.open(image) as box:
            await box.allow(self.base_url)
            box.variables |= {
                "OPENAI_BASE_URL": self.base_url,
                "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
                "OPENAI_API_KEY": "any",
                "ANTHROPIC_API_KEY": "any",
            }
            yield box

    def shared_endpoint(self) -> tuple[str, str]:
        """Returns a base URL that all episodes share, and the model name that selects this one."""
        self._uses_endpoint = True
        return f"{self._caller.endpoint_address}/{BY_MODEL}/v1", self._key

    def train_only(self, sessions: Collection[str]) -> None:
        self.trained_sessions = frozenset(map(str, sessions))

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        submit = functools.partial(self._ask, "submit")
        return await self._caller.graders.run(submit, function, *args)

    async def reply(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[dict[str, Any]] | None = None
    ) -> str:
        if self.is_over:
            raise LimitError("The episode is over.")
        messages = self._caller.copied([dict(message) for message in messages])
        tools = self._caller.copied(list(tools)) if tools else None
        number = next(self._numbers)
        self._awaited.add(number)
        try:
            text, self.lead_in, status = await self._ask("reply", messages, tools, number)
        except asyncio.CancelledError:
            self._cancelled.append(number)
            raise
        finally:
            self._awaited.discard(number)
        self._last_status = EpisodeStatus(*status)
        return text

    async def replies(self) -> list[EpisodeReply]:
        return self._caller.copied(await self._ask("replies", self._cancelled))

    def unreceived(self) -> list[int]:
        """Returns the numbers of the calls of `reply` that were cancelled, or are still open."""
        return [*self._cancelled, *self._awaited]

    def _status(self) -> EpisodeStatus:
        """Replies through the endpoint do not pass through here, so the endpoint is asked."""
        if self._uses_endpoint and not self.is_over:
            host = urllib.parse.urlsplit(self._caller.endpoint_address).netloc
            with contextlib.closing(http.client.HTTPConnection(host)) as connection:
                connection.request("GET", f"/{self._key}/status")
                self._last_status = EpisodeStatus(*json.load(connection.getresponse()))
        return self._last_status


def _checked(result: object, source: Callable[..., object]) -> Grade:
    try:
        score = as_score(result, source)
    except GradingError as error:
        raise ContractError(
            f"The environment's {error}.",
            "Return a number, None for no grade, or a slicerl.Score whose parts are numbers.",
        ) from None
    return Grade(score, score.error)
