"""Samples the replies of one episode within its limits, and keeps those that are to be trained.

`policy.reply` and the endpoint both go through one `Recorder`. Each sampled token ends up trained
in one trace at most.
"""

import asyncio
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal

import numpy as np

from slicerl.chat.arguments import is_too_deep
from slicerl.chat.conversation import Chat
from slicerl.chat.messages import (
    TEMPLATE_ARGS,
    ConversationError,
    make_messages,
    make_tools,
    thinking_of,
)
from slicerl.chat.tool_calls import ParsedReply
from slicerl.errors import InputError, LimitError
from slicerl.rollout.completions import (
    Completion,
    CompletionRequest,
    HistoryError,
    Prompt,
    Turn,
    make_completion,
    make_prompt,
    said_so_far,
    with_settings_shown,
)
from slicerl.rollout.policy import ContextError, LongPromptError
from slicerl.sampler.client import SamplerClient
from slicerl.sampler.requests import Reply, SamplingParams, join_routing, reply_seed
from slicerl.types import Finish, Message, Trace
from slicerl.worker.job import Job

type Listener = Callable[[int, ParsedReply], None]
"""Gets the number of a choice and what it has said so far, while a reply streams."""

_STREAMED_GROWTH = 1.01
"""A reply is read again only when it has grown by this factor, so streaming takes linear time."""
_KEPT_FIELDS: Final = ("role", "content", "name", "tool_call_id", TEMPLATE_ARGS)
_TIME_IS_UP = "\nOkay, time is up. Let me stop thinking and formulate a final answer now.\n"


@dataclass(frozen=True, kw_only=True)
class EpisodeSampling:
    """How one episode samples. Its seeds follow from `entropy` and the number of the reply."""

    episode: int
    """The number that the sampler knows it by."""
    params: SamplingParams
    context: int
    """The most tokens that a prompt and its reply may have together."""
    entropy: Sequence[int]
    scope: str = ""
    prompt_name: str = "The prompt"


@dataclass(eq=False)
class Exchange:
    """One request with its completions. Only those in the state `answered` are trained.

    `lost` means that the client did not get them. `repeated` means that it used a retry's.
    """

    request: CompletionRequest
    state: Literal["open", "answered", "lost", "repeated"] = "open"
    completions: list[Completion] = field(default_factory=list)
    is_continued: bool = False
    prompt_tokens: int = 0
    """The length of the prompt, which is known before anything is sampled."""
    was_sent: bool = False
    """Whether it is `repeated` though it was answered, so that the agent may have read it."""

    def lose(self) -> None:
        """Notes that the client has gone without the completions."""
        if self.state != "repeated" and not self.is_continued:
            self.state = "lost"


class Recorder:
    """Samples the requests of one episode, and records what the model saw and said.

    The recorders of a group share `first_prompts`, so that its prompt is tokenised only once.
    """

    def __init__(
        self,
        job: Job,
        chat: Chat,
        sampler: SamplerClient,
        sampling: EpisodeSampling,
        first_prompts: dict[str, Prompt] | None = None,
    ) -> None:
        self._job = job
        self.chat = chat
        self._sampler = sampler
        self.sampling = sampling
        self._first_prompts = {} if first_prompts is None else first_prompts
        self._exchanges: list[Exchange] = []
        self._numbers = itertools.count()
        self._first_prompt_tokens = 0
        self.finish: Finish = "stop"

    @property
    def completions(self) -> list[Completion]:
        """The completions to train on. Each comes after the one that it continues."""
        answered = [exchange for exchange in self._exchanges if exchange.state == "answered"]
        return [completion for exchange in answered for completion in exchange.completions]

    def traces(self) -> tuple[tuple[Trace, ...], list[list[Turn]]]:
        """Returns the token sequences that the learner trains on, and the turns that each trains.

        A turn joins the trace whose ids its prompt continues, or else begins one. Where two turns
        continue the same reply, only the first one's trace trains that reply.
        """
        runs: list[list[Turn]] = []
        for turn in (completion.turn for completion in self.completions):
            continued = [run for run in reversed(runs) if run[-1].is_continued_by(turn.prompt)]
            if continued:
                max(continued, key=lambda run: len(run[-1].prompt)).append(turn)
            else:
                runs.append([turn])
        return tuple(map(_trace, runs)), runs

    def keep_repeated(self, replies: int) -> None:
        """Trains the replies that were asked for again too, if `replies` counts them."""
        repeated = [exchange for exchange in self._exchanges if exchange.was_sent]
        if len(self.completions) + sum(len(one.completions) for one in repeated) == replies:
            for exchange in repeated:
                exchange.state = "answered"

    def keep_only(self, sessions: Collection[str]) -> None:
        """Forgets the requests whose X-Session-ID is not one of `sessions`."""
        self._exchanges = [kept for kept in self._exchanges if kept.request.session in sessions]

    async def complete(
        self, exchange: Exchange, listener: Listener | None = None
    ) -> list[Completion]:
        """Samples a request's completions, or raises LimitError or InputError.

        If this is cancelled, nothing is trained and no turn is used.
        """
        request, prompt = self._prepare(exchange.request)
        exchange.request = request
        if request.is_retry:
            self._drop_first_try(request)
        if prompt.parent:
            self._go_on_from(prompt.parent)
        turns = self._check_turn()
        room = self._room(prompt, is_first=not turns)
        exchange.prompt_tokens = len(prompt.ids)
        self._first_prompt_tokens = self._first_prompt_tokens or len(prompt.ids)
        wanted = self.sampling.params.max_new_tokens
        wanted = min(wanted, request.max_tokens or wanted)

        sample = functools.partial(
            self._sample, request, prompt, min(wanted, room), turns + 1 < self._job.max_turns
        )
        self._exchanges.append(exchange)
        try:
            if request.count == 1:
                exchange.completions = [await sample(0, listener)]
            else:
                choices = [sample(choice, listener) for choice in range(request.count)]
                exchange.completions = await asyncio.gather(*choices)
        except BaseException:
            exchange.lose()
            raise
        if exchange.state == "open":
            exchange.state = "answered"
            finish = exchange.completions[0].turn.reply.finish
            self.finish = "token_limit" if finish == "length" and room < wanted else finish
        return exchange.completions

    def count_tokens(self, request: CompletionRequest) -> int:
        """Returns the length of the prompt that `complete` would make. It uses no turn."""
        _, prompt = self._prepare(request)
        return len(prompt.ids)

    def _prepare(self, request: CompletionRequest) -> tuple[CompletionRequest, Prompt]:
        """Returns a request in the one form, and its prompt."""
        self._check_size(request)
        try:
            request = _in_one_form(request)
            return request, self._prompt(request)
        except ConversationError as error:
            if not any(other.completions for other in self._exchanges):
                raise  # The model has had no part in it.
            raise HistoryError(error.cause, error.remedy) from error

    def _prompt(self, request: CompletionRequest) -> Prompt:
        earlier = [completion for other in self._exchanges for completion in other.completions]
        if earlier:
            return make_prompt(self.chat, request, earlier)
        key = repr(request)  # Equality would ignore the order of keys, which templates print.
        if key not in self._first_prompts:
            self._first_prompts[key] = make_prompt(self.chat, request, [])
        return self._first_prompts[key]

    async def _sample(
        self,
        request: CompletionRequest,
        prompt: Prompt,
        max_new_tokens: int,
        may_continue: bool,
        choice: int,
        listener: Listener | None,
    ) -> Completion:
        params = self.sampling.params
        params = dataclasses.replace(
            params,
            max_new_tokens=max_new_tokens,
            seed=reply_seed(self.sampling.entropy, next(self._numbers)),
            stop=params.stop + request.stop,
        )
        tokens: list[int] = []
        read = 0

        def on_tokens(new: list[int]) -> None:
            nonlocal read
            tokens.extend(new)
            if listener and len(tokens) > read * _STREAMED_GROWTH:
                read = len(tokens)
                listener(choice, said_so_far(self.chat, request, prompt, tokens))

        budgets = (self._job.config.sampling.thinking_tokens, request.thinking_tokens)
        budget = min((budget for budget in budgets if budget is not None), default=None)
        reply = await self._generate(
            prompt, params, budget, may_continue, on_tokens if listener else None
        )
        return make_completion(self.chat, request, prompt, reply, params.seed)

    async def _generate(
        self,
        prompt: Prompt,
        params: SamplingParams,
        budget: int | None,
        may_continue: bool,
        on_tokens: Callable[[list[int]], None] | None,
    ) -> Reply:
        """Samples one reply. As in ScaleRL, one that thinks past its budget is told to conclude."""
        earlier = prompt.earlier_turn
        generate = functools.partial(
            self._sampler.generate,
            episode=self.sampling.episode,
            shared=self._first_prompt_tokens - 1,
            scope=self.sampling.scope,
            may_continue=may_continue,
            routed_before=len(earlier.tokens) - 1 if earlier else 0,
            on_tokens=on_tokens,
        )
        opening, closing = self.chat.template.thinking_tags
        phrase = [] if budget is None else self.chat.tokenize_continuation(_TIME_IS_UP + closing)
        # A budget applies only if it leaves room for some text after the phrase.
        if budget is None or params.max_new_tokens <= budget + len(phrase):
            return await generate(prompt.ids, params)

        within_budget = dataclasses.replace(params, max_new_tokens=budget)
        first = await generate(prompt.ids, within_budget, may_continue=True)
        if first.finish == "stop":
            return first
        text = prompt.opening + self.chat.decode(first.tokens)
        imposed = phrase if text.rfind(opening) > text.rfind(closing) else []
        if on_tokens:
            on_tokens(imposed)
        high, low = params.seed
        room = params.max_new_tokens - budget - len(imposed)
        second = await generate(
            prompt.ids + first.tokens + imposed,
            dataclasses.replace(params, max_new_tokens=room, seed=(high, low ^ 1)),
            routed_before=len(prompt.ids) + budget - 1,
        )
        return _joined(first, imposed, second)

    def _unused_copies(self, request: CompletionRequest) -> list[Exchange]:
        return [
            other
            for other in self._exchanges
            if other.request == request and other.state != "repeated" and not other.is_continued
        ]

    def _drop_first_try(self, request: CompletionRequest) -> None:
        """Marks the request that a retry repeats, so that it is not trained too."""
        copies = self._unused_copies(request)
        lost = [copy for copy in copies if copy.state == "lost"]
        for first_try in (lost or copies)[-1:]:
            first_try.state = "repeated"

    def _go_on_from(self, parent: Completion) -> None:
        """Marks `parent` as used, and earlier copies of its request as never seen by the agent."""
        (used,) = (other for other in self._exchanges if parent in other.completions)
        used.state = "answered"
        used.is_continued, used.was_sent = True, False
        if used.request.is_parsed:
            before = self._exchanges[: self._exchanges.index(used)]
            for copy in self._unused_copies(used.request):
                if copy in before:
                    copy.was_sent = copy.state == "answered"
                    copy.state = "repeated"

    def _check_turn(self) -> int:
        """Returns how many turns are used, or raises if none is left."""
        turns = sum(other.state in ("open", "answered") for other in self._exchanges)
        if turns < self._job.max_turns:
            return turns
        if turns == 1 and self._job.config.sampling.max_turns is None:
            raise InputError(
                "The environment asked for a second reply, but room is kept for only one.",
                "Give the environment an attribute max_turns, or set sampling.max_turns.",
            )
        self.finish = "turn_limit"
        raise LimitError(f"The episode has used its {turns} turns.")

    def _check_size(self, request: CompletionRequest) -> None:
        """Refuses a request that cannot fit, since tokenising megabytes would hold up decoding."""
        if not request.is_parsed:
            return
        most = self.sampling.context
        shown = (request.messages, request.tools, request.json_schema, request.variables)
        if len(request.messages) > most or len(str(shown)) > most * self.chat.longest_token + 2**16:
            raise self.no_room("more")

    def _room(self, prompt: Prompt, is_first: bool) -> int:
        """Returns how many tokens a reply to this prompt may have, or raises if none."""
        tokens = len(prompt.ids)
        if is_first and tokens > (most := self._job.config.sampling.max_prompt_tokens):
            raise LongPromptError(
                f"{self.sampling.prompt_name} has {tokens} tokens, and the maximum context length "
                f"of a first prompt is {most} tokens.",
                f"Raise sampling.max_prompt_tokens from {most}.",
            )
        if tokens >= self.sampling.context:
            raise self.no_room(str(tokens))
        return self.sampling.context - tokens

    def no_room(self, tokens: str) -> ContextError:
        """Notes that the episode has run out of tokens, and returns the error that says so."""
        self.finish = "token_limit"
        return ContextError(
            f"The episode has used its {self.sampling.context} tokens. That is the maximum "
            f"context length, and the prompt has {tokens}."
        )


def _in_one_form(request: CompletionRequest) -> CompletionRequest:
    """Returns a request with its messages and tools in the one form, however they were spelt."""
    messages = make_messages(request.messages)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if any(is_too_deep(call["function"]["arguments"]) for call in calls):
        raise ConversationError("A call's arguments are nested too deeply.", "Leave it out.")
    if request.is_parsed:
        messages = with_settings_shown(request, list(map(_without_client_fields, messages)))
    return dataclasses.replace(request, messages=messages, tools=make_tools(request.tools))


def _without_client_fields(message: Message) -> Message:
    """Drops the fields that clients add and change between requests, such as `cache_control`."""
    kept: Any = {name: message[name] for name in _KEPT_FIELDS if name in message}
    if thinking := thinking_of(message):
        kept["reasoning_content"] = thinking
    for call in message.get("tool_calls", ()):
        function = {name: call["function"][name] for name in ("name", "arguments")}
        own = {"id": call.get("id") or "call00000", "type": "function", "function": function}
        kept.setdefault("tool_calls", []).append(own)
    return kept


@dataclass
class _InterruptedReply(Reply):
    """A reply that was sampled in two parts, with the end of its thinking put in between."""

    imposed: slice = field(default_factory=lambda: slice(0))
    """The tokens that the model was given, and did not choose."""


def _joined(first: Reply, imposed: list[int], second: Reply) -> Reply:
    return _InterruptedReply(
        episode=first.episode,
        tokens=first.tokens + imposed + second.tokens,
        logprobs=first.logprobs + [0.0] * len(imposed) + second.logprobs,
        versions=first.versions + [0] * len(imposed) + second.versions,
        finish=second.finish,
        prefilled_tokens=first.prefilled_tokens + second.prefilled_tokens,
        preempted=first.preempted + second.preempted,
        routing=None if first.routing is None else (*first.routing, *(second.routing or ())),
        routed_before=first.routed_before,
        imposed=slice(len(first.tokens), len(first.tokens) + len(imposed)),
    )


def _trace(turns: list[Turn]) -> Trace:
    tokens = np.array(turns[-1].tokens, np.int32)
    trace = Trace(
        tokens=tokens,
        sampled=np.zeros(len(tokens), bool),
        logprobs=np.zeros(len(tokens), np.float32),
        versions=np.zeros(len(tokens), np.int32),
        routing=join_routing([turn.reply for turn in _with_earlier(turns)]),
    )
    for turn in turns:
        span = slice(len(turn.prompt), len(turn.prompt) + len(turn.reply.tokens))
        trace.sampled[span] = True
        if isinstance(turn.reply, _InterruptedReply):
            trace.sampled[span][turn.reply.imposed] = False
        trace.logprobs[span] = turn.reply.logprobs
        trace.versions[span] = turn.reply.versions
    return trace


def _with_earlier(turns: list[Turn]) -> list[Turn]:
    """Returns the turns and those that they continue, whose routing a branching trace needs."""
    found: dict[Turn, None] = {}
    for turn in turns:
        lineage = []
        ancestor: Turn | None = turn
        while ancestor and ancestor not in found:
            lineage.append(ancestor)
            ancestor = ancestor.earlier
        found |= dict.fromkeys(reversed(lineage))
    return list(found)
