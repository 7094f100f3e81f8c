"""OpenAI's Responses API, in which a conversation is a list of items that the server may keep."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from slicerl.chat.conversation import Chat
from slicerl.chat.tool_calls import ParsedReply, ToolCall
from slicerl.rollout.apis.body import (
    BodyPart,
    Count,
    Function,
    Items,
    Json,
    Named,
    OpenAIBody,
    OutputFormat,
    Word,
    conversation_request,
)
from slicerl.rollout.apis.front import Front, TextKind, Usage, calls_as_text, openai_error
from slicerl.rollout.apis.transport import ApiError
from slicerl.rollout.completions import Completion, CompletionRequest

MOST_STORED_CHARACTERS = 2**26
_TEXT_TYPES = {"thinking": "reasoning_text", "text": "output_text"}


class _MessageItem(BodyPart):
    role: str
    content: list[Any] | str
    """The recorder checks the parts, as it does those of any message."""


class _ReasoningText(BodyPart):
    text: str


class _ReasoningItem(BodyPart):
    content: Items[_ReasoningText] | None = None
    summary: Items[_ReasoningText] | None = None


class _CallItem(BodyPart):
    call_id: str
    name: str
    arguments: str


class _OutputItem(BodyPart):
    call_id: str
    output: list[Any] | str


def _type_of(item: object) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


type _Item = Annotated[
    Annotated[_MessageItem, Tag("message")]
    | Annotated[_ReasoningItem, Tag("reasoning")]
    | Annotated[_CallItem, Tag("function_call")]
    | Annotated[_OutputItem, Tag("function_call_output")],
    Discriminator(_type_of),
]


class _FunctionTool(Function):
    type: Literal["function"]


class _ReasoningOptions(BodyPart):
    effort: Word | None = None


class _TextOptions(BodyPart):
    format: OutputFormat | None = None
    verbosity: Word | None = None


class ResponsesBody(OpenAIBody):
    """The body of POST responses, and of POST responses/input_tokens."""

    input: Items[_Item] | str = Field(default=[])
    instructions: str | None = None
    previous_response_id: Word | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: Items[Annotated[_FunctionTool, Field(discriminator="type")]] = Field(default=[])
    tool_choice: Literal["none", "auto", "required"] | Named = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    include: Items[str] = Field(default=[])
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Any = None
    background: Literal[False] = False
    # These change no reply. `max_tool_calls` counts only the tools that a server runs itself.
    stream_options: Any = None
    max_tool_calls: Any = None

    def hints(self) -> Json:
        return {
            "reasoning_effort": self.reasoning.effort,
            "verbosity": self.text.verbosity,
            "truncation": None if self.truncation == "disabled" else self.truncation,
            "context_management": self.context_management or None,
        }


class StoredResponse(NamedTuple):
    """A response, and its conversation without the instructions, which are not handed on."""

    response: Json
    messages: list[Any]


class ResponseStore:
    """The responses that `previous_response_id` can name. The least recently used go first."""

    def __init__(self, most_characters: int = MOST_STORED_CHARACTERS) -> None:
        self._room = most_characters
        self._stored: OrderedDict[str, tuple[StoredResponse, int]] = OrderedDict()

    def add(self, stored: StoredResponse) -> None:
        size = len(str(stored))
        self._stored[stored.response["id"]] = stored, size
        self._room -= size
        while self._room < 0:
            _, (_, freed) = self._stored.popitem(last=False)
            self._room += freed

    def get(self, response_id: str) -> StoredResponse | None:
        if response_id not in self._stored:
            return None
        self._stored.move_to_end(response_id)
        return self._stored[response_id][0]


class ResponsesFront(Front[ResponsesBody]):
    """The front of POST responses. A whole response is what the events of a stream add up to."""

    def __init__(self, body: ResponsesBody, chat: Chat, model: str, store: ResponseStore) -> None:
        super().__init__(body, chat, model)
        self._store = store
        self._messages: list[Any] = []
        self._output: list[Json] = []
        """The items that are complete."""
        self._open: TextKind | None = None
        """The kind of the item that is being written, whose text so far is in `_pieces`."""
        self._pieces: list[str] = []
        self._numbers = itertools.count()

    def request(self) -> CompletionRequest:
        body = self.body
        self._messages = [*self._history(), *_messages_of(body.input)]
        instructions = [{"role": "system", "content": body.instructions}] * bool(body.instructions)
        if not instructions and not self._messages:
            raise ApiError("The input is empty.", param="input", code="missing_required_parameter")
        return conversation_request(
            [*instructions, *self._messages],
            list(body.tools),
            body.tool_choice,
            body.text.format,
            one_call=not body.parallel_tool_calls,
            max_tokens=body.max_output_tokens,
        )

    def whole(self, completions: Sequence[Completion]) -> Json:
        return self.last_events(completions)[-1]["response"]

    def next_events(self, choice: int, said: ParsedReply) -> list[Json]:
        events = []
        if not self._sent:
            begun = self._response("in_progress")
            events += [self._event(step, response=begun) for step in ("created", "in_progress")]
        for kind, new in self._news(choice, said):
            events += self._begin_text(kind)
            self._pieces.append(new)
            events.append(self._part_event(f"{_TEXT_TYPES[kind]}.delta", delta=new, logprobs=[]))
        return events

    def last_events(self, completions: Sequence[Completion]) -> list[Json]:
        (completion,) = completions
        status = "incomplete" if completion.turn.reply.finish == "length" else "completed"
        events = self.next_events(0, completion.said)
        if not completion.said.content and not completion.said.calls:
            events += self._begin_text("text")
        has_logprobs = "message.output_text.logprobs" in self.body.include
        events += self._end_text(status, self._logprobs(completion) if has_logprobs else [])
        for call in calls_as_text(completion):
            events += self._call_events(call["id"], dict(call["function"]))
        response = self._response(status) | {"usage": self._usage(completion)}
        if self.body.store:
            self._store.add(StoredResponse(response, [*self._messages, completion.message]))
        return [*events, self._event(status, response=response)]

    def error_event(self, error: ApiError) -> Json:
        # The schema has the fields at the top, and the client raises only for a nested error.
        nested = openai_error(error)
        return nested["error"] | nested | {"type": "error", "sequence_number": next(self._numbers)}

    def _history(self) -> list[Any]:
        previous = self.body.previous_response_id
        if previous is None:
            return []
        if stored := self._store.get(previous):
            return stored.messages
        raise ApiError(
            f"Previous response with id {previous!r} not found. Send the whole conversation.",
            param="previous_response_id",
            code="previous_response_not_found",
        )

    def _begin_text(self, kind: TextKind) -> list[Json]:
        """Begins an item of this kind, unless one is being written."""
        if self._open == kind:
            return []
        events = self._end_text("completed", [])
        self._open = kind
        return [
            *events,
            self._item_event("output_item.added", item=self._text_item("in_progress", [])),
            self._part_event("content_part.added", part=_text_part(kind, "", [])),
        ]

    def _end_text(self, status: str, logprobs: list[Json]) -> list[Json]:
        if self._open is None:
            return []
        text = "".join(self._pieces)
        part = _text_part(self._open, text, logprobs)
        events = [
            self._part_event(f"{part['type']}.done", text=text, logprobs=logprobs),
            self._part_event("content_part.done", part=part),
            self._end_item(self._text_item(status, [part])),
        ]
        self._open, self._pieces = None, []
        return events

    def _call_events(self, call_id: str, function: Json) -> list[Json]:
        item = {"type": "function_call", "id": self._item_id(), "call_id": call_id, **function}
        begun = item | {"arguments": "", "status": "in_progress"}
        place = {"item_id": item["id"]}
        return [
            self._item_event("output_item.added", item=begun),
            self._item_event("function_call_arguments.delta", **place, delta=item["arguments"]),
            self._item_event("function_call_arguments.done", **place, **function),
            self._end_item(item | {"status": "completed"}),
        ]

    def _end_item(self, item: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._output.append(item)
        return event

    def _text_item(self, status: str, content: list[Json]) -> Json:
        item = {"id": self._item_id(), "status": status, "content": content}
        if self._open == "thinking":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_id(self) -> str:
        prefix = {"thinking": "rs", "text": "msg", None: "fc"}[self._open]
        return f"{prefix}_{self._id}{len(self._output)}"

    def _part_event(self, step: str, **fields: object) -> Json:
        return self._item_event(step, item_id=self._item_id(), content_index=0, **fields)

    def _item_event(self, step: str, **fields: object) -> Json:
        return self._event(step, output_index=len(self._output), **fields)

    def _event(self, step: str, **fields: object) -> Json:
        return {"type": f"response.{step}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        body = self.body
        choice = body.tool_choice
        is_cut = status == "incomplete"
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(self._output),
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "store": body.store,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tools": [dict(tool) for tool in body.tools],
            "tool_choice": choice if isinstance(choice, str) else dict(choice, type="function"),
        }

    def _usage(self, completion: Completion) -> Json:
        usage = Usage.of([completion])
        thinking = completion.said.thinking
        thought = len(self._chat.tokenize([thinking])[0]) if thinking else 0
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.sampled,
            "output_tokens_details": {"reasoning_tokens": min(thought, usage.sampled)},
            "total_tokens": usage.prompt + usage.sampled,
        }


def _text_part(kind: TextKind, text: str, logprobs: list[Json]) -> Json:
    part: Json = {"type": _TEXT_TYPES[kind], "text": text}
    return part | {"annotations": [], "logprobs": logprobs} if kind == "text" else part


def _messages_of(items: Sequence[_Item] | str) -> list[Json]:
    """Returns items as messages. The thinking, text and calls of one reply make one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []

    def reply(without: str | None = None) -> Json:
        """Returns the last message if it is a reply that lacks a field, and else a new one."""
        if not messages or messages[-1]["role"] != "assistant" or without in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case _MessageItem(role="assistant"):
                reply(without="content")["content"] = item.content
            case _MessageItem():
                messages.append({"role": item.role, "content": item.content})
            case _ReasoningItem():
                if thinking := "\n".join(part.text for part in item.content or item.summary or ()):
                    reply(without="reasoning_content")["reasoning_content"] = thinking
            case _CallItem():
                call = ToolCall(item.name, item.arguments).in_message(item.call_id)
                reply().setdefault("tool_calls", []).append(call)
            case _OutputItem():
                result = {"tool_call_id": item.call_id, "content": item.output}
                messages.append({"role": "tool", **result})
    return messages
