"""Requests to the model, the prompt ids made for them, and their completions.

If a request sends back an earlier reply, its prompt continues the very ids that were sampled.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from slicerl.chat import harmony
from slicerl.chat.arguments import Schema, ValueType
from slicerl.chat.conversation import Chat, ids_after_calls
from slicerl.chat.messages import (
    CLOSING,
    OPENING,
    TEMPLATE_ARGS,
    ConversationError,
    is_continued,
    prefill,
    text_of,
)
from slicerl.chat.tool_calls import CallSyntax, ParsedReply, ToolCall, read_reply, read_unfinished
from slicerl.errors import GradingError, InputError
from slicerl.sampler.requests import Reply
from slicerl.types import Message, MessageCall

_TAIL_TOKENS = 16
"""How many of a prompt's last tokens are sure to hold a tag that ends it."""


class HistoryError(ConversationError, GradingError):
    """A conversation cannot be shown to the model, which may have written a part of it.

    Left uncaught, it costs the episode its grade, and the run goes on.
    """


@dataclass(frozen=True, eq=False)
class Turn:
    """The ids of one prompt, and the reply that was sampled for them."""

    prompt: list[int]
    reply: Reply
    earlier: "Turn | None" = None
    """The turn that this one continues. Its experts' routing is not repeated in `reply`."""

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.reply.tokens

    def is_continued_by(self, prompt: list[int]) -> bool:
        seen = self.tokens
        return prompt[: len(seen)] == seen


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    """One request to the model, from `policy.reply` or the endpoint. A repeat compares equal."""

    messages: list[Message]
    raw: str | list[int] | None = None
    """A prompt that goes through no template. `messages` then only show it in a transcript."""
    tools: list[Schema] | None = None
    may_call: bool = True
    must_call: bool = False
    forced_name: str | None = None
    one_call: bool = False
    json_schema: Schema | None = None
    """The schema of the JSON that the reply should be. An empty one asks for any object."""
    variables: dict[str, Any] = field(default_factory=dict)
    """The request's own variables for the chat template."""
    max_tokens: int | None = None
    thinking_tokens: int | None = None
    """A budget for thinking, which can lower `sampling.thinking_tokens`."""
    stop: tuple[str, ...] = ()
    """The client's own stop strings, which are cut from the text that it gets."""
    count: int = 1
    """How many choices to sample."""
    is_parsed: bool = False
    """Whether the client sends messages of OpenAI's shape, and gets calls and thinking apart."""
    session: str = ""
    """Tells apart the agents of one episode."""
    is_retry: bool = field(default=False, compare=False)

    @property
    def callable_tools(self) -> list[Schema] | None:
        return self.tools if self.may_call else None

    @property
    def must_be_object(self) -> bool:
        """Whether the reply can be nothing but a new JSON object."""
        if self.json_schema is None or self.callable_tools or is_continued(self.messages):
            return False
        return self.json_schema.get("type", "object") == "object"


@dataclass(frozen=True, kw_only=True, eq=False)
class Prompt:
    """The ids that the model is given for a request."""

    ids: list[int]
    messages: list[Message]
    """The messages, as the chat template got them."""
    parent: "Completion | None" = None
    """The earlier completion that the request sends back."""
    opening: str = ""
    """Thinking that the template opened."""
    forced: str = ""
    """The start of a tool call or of JSON, which the request forces. The ids end with it."""

    @property
    def earlier_turn(self) -> Turn | None:
        """The turn whose ids this prompt continues, if there is one."""
        if self.parent and self.parent.turn.is_continued_by(self.ids):
            return self.parent.turn
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class Completion:
    """One sampled reply to a request, as ids, as text and parsed."""

    request: CompletionRequest
    prompt: Prompt
    turn: Turn
    text: str
    """The new text, after any thinking that the template opened for it."""
    lead_in: str
    """What the prompt had of the same message, and `text` does not."""
    said: ParsedReply
    call_ids: tuple[str, ...]
    stopped_at: str | None = None
    """The client's stop string that ended it, if one did."""

    @property
    def message(self) -> Message:
        """The reply as a message of OpenAI's shape, but with calls' arguments as objects."""
        message: Message = {"role": "assistant", "content": self.said.content}
        if self.said.thinking:
            message["reasoning_content"] = self.said.thinking
        if self.said.calls:
            message["tool_calls"] = [
                call.in_message(call_id)
                for call_id, call in zip(self.call_ids, self.said.calls, strict=True)
            ]
        return message

    @property
    def has_bad_call(self) -> bool:
        """Whether a call is broken, names no tool on offer, or does not fit its tool's schema."""
        functions = [tool["function"] for tool in self.request.tools or ()]
        schemas = {function["name"]: function.get("parameters") for function in functions}
        return bool(self.said.broken_calls) or not all(
            call.name in schemas
            and ValueType([schemas[call.name]], schemas[call.name]).fits(call.arguments)
            for call in self.said.calls
        )

    def is_sent_back_in(self, messages: list[Message]) -> bool:
        """Returns whether `messages` go on from this reply, as a client may have respelt it."""
        before = self.request.messages
        count = len(before)
        if len(messages) <= count or messages[:count] != before or is_continued(before):
            return False
        message = messages[count]
        if message["role"] != "assistant":
            return False
        text = text_of(message)
        if message.get("tool_calls"):
            return self.has_calls_of(message) and text.strip() in ("", self.said.content.strip())
        if self.request.is_parsed and not self.said.calls:
            return text.strip() in (self.said.content.strip(), self.text.strip())
        return text == self.text

    def has_calls_of(self, message: Message) -> bool:
        """Returns whether a message has tool calls, and they are the ones of this reply."""
        functions = [call["function"] for call in message.get("tool_calls", ())]
        return bool(functions) and functions == [vars(call) for call in self.said.calls]


def with_settings_shown(request: CompletionRequest, messages: list[Message]) -> list[Message]:
    """Returns the messages with the request's template variables and JSON schema in the first."""
    if request.json_schema is None and not request.variables:
        return messages
    first, *rest = messages
    variables = first.get(TEMPLATE_ARGS, {}) | request.variables
    if request.json_schema is not None:
        schema = json.dumps(request.json_schema, ensure_ascii=False)
        wish = f"JSON that fits this schema:\n{schema}" if request.json_schema else "a JSON object."
        instruction = f"Give your answer as nothing but {wish}"
        if first["role"] == "system":
            first = first | {"content": f"{first['content']}\n\n{instruction}"}
        else:
            first, rest = {"role": "system", "content": instruction}, messages
    return [first | {TEMPLATE_ARGS: variables} if variables else first, *rest]


def make_prompt(chat: Chat, request: CompletionRequest, earlier: Sequence[Completion]) -> Prompt:
    """Returns the prompt for a request, given the episode's `earlier` completions."""
    if request.raw is not None:
        return _raw_prompt(chat, request, earlier)
    if request.is_parsed and request.callable_tools:
        chat.call_format.syntax.require_known()
    comparable = [
        completion
        for completion in earlier
        if completion.request.raw is None and completion.request.tools == request.tools
    ]
    parent = _parent(request, comparable)
    prompt = _continued(chat, request, parent) if parent else None
    if prompt is None:
        # With no parent, the text may still go on from the last reply.
        last = comparable[-1] if comparable and not parent else None
        try:
            messages = _for_template(chat, request, request.messages)
            ids = _extend(chat, last, messages) if last else chat.encode(messages, request.tools)
        except ConversationError:
            messages = [_as_sampled(message, earlier) for message in request.messages]
            messages = _for_template(chat, request, messages)
            ids = chat.encode(messages, request.tools)
        prompt = Prompt(ids=ids, messages=messages, parent=parent)
    opening = chat.opened_thinking(prompt.messages, request.tools)
    prompt = dataclasses.replace(prompt, opening=opening)
    if request.must_call:
        return _forcing(chat, prompt, _start_of_call(chat, request))
    if request.must_be_object:
        return _forcing(chat, prompt, harmony.FINAL_HEADER * chat.template.is_harmony + "{")
    return prompt


def make_completion(
    chat: Chat, request: CompletionRequest, prompt: Prompt, reply: Reply, seed: tuple[int, int]
) -> Completion:
    """Decodes and parses a sampled reply. The ids of its tool calls follow from `seed`."""
    text, stopped_at = _text(chat, request, prompt, reply.tokens)
    begun = prefill(request.messages)
    lead_in = prompt.opening + begun if begun else ""
    if request.raw is not None or (begun and request.is_parsed):
        said = ParsedReply(text)
    else:
        said = read_reply(lead_in + text, request.callable_tools, _call_syntax(chat, request))
    if request.forced_name and not said.calls:
        said = _with_broken_call(said, request.forced_name, chat.decode(reply.tokens))
    if request.one_call:
        said = dataclasses.replace(said, calls=said.calls[:1])
    return Completion(
        request=request,
        prompt=prompt,
        turn=Turn(prompt.ids, reply, prompt.earlier_turn),
        text=text,
        lead_in=lead_in,
        said=said,
        call_ids=tuple(_call_id(seed, number) for number in range(len(said.calls))),
        stopped_at=stopped_at,
    )


def said_so_far(
    chat: Chat, request: CompletionRequest, prompt: Prompt, tokens: Sequence[int]
) -> ParsedReply:
    """Parses an unfinished reply for streaming. The result is a prefix of the final one."""
    text, _ = _text(chat, request, prompt, tokens)
    if request.raw is not None or prefill(request.messages):
        return read_unfinished(text, None, chat.call_format.syntax, request.stop, is_plain=True)
    if chat.template.is_harmony and harmony.BODY not in prompt.forced + chat.decode(tokens):
        return ParsedReply("")
    return read_unfinished(text, request.callable_tools, chat.call_format.syntax, request.stop)


def _call_syntax(chat: Chat, request: CompletionRequest) -> CallSyntax:
    """Returns which calls are read: for an agent, those that a server would find.

    For `reply_with_tools`, JSON that has lost its tags counts too.
    """
    syntax = chat.call_format.syntax
    return syntax if request.is_parsed else syntax.with_bare_json()


def _parent(request: CompletionRequest, earlier: Sequence[Completion]) -> Completion | None:
    """Returns the last earlier completion that the request's messages hold.

    Among equal ones it prefers that with the same call ids, and then the newest.
    """

    def closeness(completion: Completion) -> tuple[int, bool]:
        position = len(completion.request.messages)
        calls = request.messages[position].get("tool_calls") or ()
        return position, tuple(call.get("id") for call in calls) == completion.call_ids

    sent_back = [
        completion
        for completion in reversed(earlier)
        if completion.is_sent_back_in(request.messages)
    ]
    return max(sent_back, key=closeness, default=None)


def _continued(chat: Chat, request: CompletionRequest, parent: Completion) -> Prompt | None:
    """Returns a prompt that holds `parent` as it was sampled, with thinking that was dropped.

    Returns None if the template rewrites what the model saw.
    """
    position = len(parent.request.messages)
    sent_back, *new = request.messages[position:]
    new = _for_template(chat, request, new)
    if calls := sent_back.get("tool_calls"):
        return _after_calls(chat, request, parent, calls, new)

    as_text: Message = {"role": "assistant", "content": parent.text}
    messages = [*parent.prompt.messages, as_text if request.is_parsed else sent_back, *new]
    ids = _extend(chat, parent, messages)
    prompt = Prompt(ids=ids, messages=messages, parent=parent)
    if parent.turn.is_continued_by(ids):
        return prompt
    if request.is_parsed:
        return None
    # A template may respell a reply's text, or keep its thinking only if its calls are marked.
    calls = _answered_calls(parent, new)
    return (_after_calls(chat, request, parent, calls, new) if calls else None) or prompt


def _answered_calls(parent: Completion, new: list[Message]) -> list[MessageCall]:
    """Returns a reply's calls under their results' ids, if `new` starts with a result for each."""
    results = list(itertools.takewhile(lambda message: message["role"] == "tool", new))
    if parent.said.broken_calls or len(results) != len(parent.said.calls):
        return []
    return [
        call.in_message(result.get("tool_call_id", own_id))
        for call, own_id, result in zip(parent.said.calls, parent.call_ids, results, strict=True)
    ]


def _after_calls(
    chat: Chat,
    request: CompletionRequest,
    parent: Completion,
    calls: list[MessageCall],
    new: list[Message],
) -> Prompt | None:
    """Returns a prompt of `parent`'s ids and the `new` messages that follow its `calls`.

    Returns None if the template rewrites what the model saw.
    """
    before = parent.prompt.messages
    as_text: Message = {"role": "assistant", "content": parent.text}
    as_calls: Message = {**parent.message, "tool_calls": calls}
    if chat.template.writes_text_after_calls:
        as_calls["content"] = ""  # The sampled ids hold it, so it must not follow them again.
    _, stop = chat.split_stop(parent.turn.reply.tokens)
    for reply in [as_calls, as_text] if chat.call_format.is_written else [as_text]:
        messages = [*before, reply, *new]
        # Llama 3's template, for one, refuses two calls in a message.
        with contextlib.suppress(InputError):
            rest = ids_after_calls(
                chat, before, messages, request.tools, parent.said, sampled_stop=stop
            )
            if rest is None:
                return None
            return Prompt(ids=parent.turn.tokens + rest, messages=messages, parent=parent)
    return None


def _as_sampled(message: Message, earlier: Sequence[Completion]) -> Message:
    """Returns a message whose calls the template may refuse as the text that the model wrote."""
    for completion in reversed(earlier):
        if completion.has_calls_of(message):
            return {"role": "assistant", "content": completion.text}
    return message


def _extend(chat: Chat, completion: Completion, messages: list[Message]) -> list[int]:
    prompt = completion.prompt
    # To the template, a forced start is a part of the reply.
    forced = chat.tokenize_continuation(prompt.forced) if prompt.forced else []
    start = len(prompt.ids) - len(forced)
    tokens = completion.turn.tokens
    tools = completion.request.tools
    return chat.extend(tokens[:start], prompt.messages, tokens[start:], messages, tools)


def _for_template(chat: Chat, request: CompletionRequest, messages: list[Message]) -> list[Message]:
    return list(map(chat.call_format.for_template, messages)) if request.is_parsed else messages


def _start_of_call(chat: Chat, request: CompletionRequest) -> str:
    if is_continued(request.messages):
        raise InputError(
            "tool_choice asks for a call, and the last message asks to be continued.",
            "Leave out one of the two.",
        )
    if not request.forced_name:
        return chat.call_format.before_name
    has_parameters = any(
        function["name"] == request.forced_name and _has_parameters(function)
        for function in (tool["function"] for tool in request.tools or ())
    )
    return chat.call_format.start_of_call(request.forced_name, has_parameters)


def _has_parameters(function: Schema) -> bool:
    parameters = function.get("parameters")
    return isinstance(parameters, dict) and bool(parameters.get("properties"))


def _forcing(chat: Chat, prompt: Prompt, forced: str) -> Prompt:
    """Appends the reply's start to the prompt, so that sampled tokens keep true log-probs."""
    _, closing = chat.template.thinking_tags
    if prompt.opening and not CLOSING.search(forced):
        forced = closing + forced
    elif not prompt.opening and closing in forced:
        # The request may have turned off the thinking that the template has by default.
        is_closed = chat.decode(prompt.ids[-_TAIL_TOKENS:]).rstrip().endswith(closing)
        if is_closed or not OPENING.search(forced):
            forced = forced.partition(closing)[2].lstrip()
    return dataclasses.replace(
        prompt, ids=prompt.ids + chat.tokenize_continuation(forced), forced=forced
    )


def _raw_prompt(chat: Chat, request: CompletionRequest, earlier: Sequence[Completion]) -> Prompt:
    """Returns the prompt for text or ids that go through no chat template."""
    text = request.raw
    if not isinstance(text, str):
        assert text is not None
        if not all(0 <= token < chat.vocab_size for token in text):
            cause = "The prompt holds an id that is no token of the model."
            raise InputError(cause, f"Give ids from 0 to {chat.vocab_size - 1}.")
        return Prompt(ids=text, messages=request.messages)
    for completion in reversed(earlier):
        if not isinstance(completion.request.raw, str):
            continue
        body, _ = chat.split_stop(completion.turn.reply.tokens)
        written = completion.request.raw + chat.decode_continuation(body)
        if body and text.startswith(written):
            ids = (
                completion.turn.prompt
                + body
                + chat.tokenize_continuation(text.removeprefix(written))
            )
            return Prompt(ids=ids, messages=request.messages, parent=completion)
    return Prompt(ids=chat.encode_raw(text), messages=request.messages)


def _text(
    chat: Chat, request: CompletionRequest, prompt: Prompt, tokens: Sequence[int]
) -> tuple[str, str | None]:
    """Returns a reply's text, and the client's stop string that was cut from it, if any."""
    is_chat = request.raw is None
    continues = not is_chat or bool(prefill(request.messages))
    text = chat.decode(tokens, continues=continues or bool(prompt.forced))
    stop = min((stop for stop in request.stop if stop in text), key=text.index, default=None)
    if stop:
        text = text[: text.index(stop)]
    if request.must_be_object:
        text = text.removeprefix("{")  # No JSON starts with two, so the reply has begun anew.
    text = prompt.forced + text
    if is_chat and chat.template.is_harmony:
        return harmony.as_tagged(harmony.FINAL_HEADER * continues + text), stop
    return text if continues else prompt.opening + text, stop


def _with_broken_call(said: ParsedReply, name: str, sampled: str) -> ParsedReply:
    """Returns a call of the forced tool anyway. As with OpenAI, its arguments may be no JSON."""
    return ParsedReply("", said.thinking, (ToolCall(name, sampled.strip() or {}),), broken_calls=1)


def _call_id(seed: tuple[int, int], number: int) -> str:
    """Returns nine letters and digits, as some templates want. Prompts show it, so it is seeded."""
    return hashlib.sha256(repr((seed, number)).encode()).hexdigest()[:9]
