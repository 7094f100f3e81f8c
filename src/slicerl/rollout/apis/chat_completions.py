"""OpenAI's chat completions, and its plain completions of text."""

import abc
import itertools
import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from slicerl.chat.tool_calls import ParsedReply
from slicerl.rollout.apis.body import (
    BodyPart,
    Count,
    Function,
    Items,
    Json,
    Named,
    OpenAIBody,
    OutputFormat,
    Stop,
    Stops,
    Word,
    conversation_request,
)
from slicerl.rollout.apis.front import Front, Usage, calls_as_text, openai_error
from slicerl.rollout.apis.transport import ApiError
from slicerl.rollout.completions import Completion, CompletionRequest
from slicerl.types import well_formed

MOST_CHOICES = 128


class _ChatTool(BodyPart):
    type: Literal["function"]
    function: Function


class _NamedTool(BodyPart):
    function: Named


class _StreamOptions(BodyPart):
    include_usage: bool | None = None


class _ResponseFormat(OutputFormat):
    json_schema: OutputFormat | None = None


class _ChoicesBody(OpenAIBody):
    """The fields that chat completions and plain completions have in common."""

    max_tokens: Count | None = None
    stop: Stop | Stops = Field(default=[])
    n: int = Field(default=1, ge=1, le=MOST_CHOICES)
    stream_options: _StreamOptions = _StreamOptions()
    logprobs: Any = False
    store: Any = None

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


class ChatBody(_ChoicesBody):
    """The body of POST chat/completions."""

    messages: list[Any] = Field(min_length=1)
    """The recorder checks them, as it does those of `policy.reply`."""
    max_completion_tokens: Count | None = None
    tools: Items[_ChatTool] = Field(default=[])
    tool_choice: Literal["none", "auto", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    logprobs: bool = False
    reasoning_effort: Word | None = None
    verbosity: Word | None = None
    # These change no reply.
    modalities: Items[Literal["text"]] = Field(default=[])
    prediction: Any = None

    def hints(self) -> Json:
        return {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity}


class CompletionBody(_ChoicesBody):
    """The body of POST completions."""

    prompt: Items[str] | Items[Items[int]] | Items[int] | str
    logprobs: Annotated[int, Field(ge=0, le=1)] | bool = False
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    chat_template_kwargs: Json = Field(default={}, max_length=0)


class _ChoicesFront[Given: _ChoicesBody](Front[Given]):
    """A protocol whose response is a list of choices."""

    _PREFIX: ClassVar[str]
    _WHOLE: ClassVar[str]
    _CHUNK: ClassVar[str]

    @abc.abstractmethod
    def _said(self, completion: Completion) -> Json:
        """Returns the fields of a whole choice that hold its reply."""

    @abc.abstractmethod
    def _last_deltas(self, completion: Completion) -> list[Json]:
        """Returns the fields of each chunk that follows a choice's text. There is at least one."""

    @abc.abstractmethod
    def _shaped(self, logprobs: list[Json]) -> Json:
        """Returns the `logprobs` field of a choice."""

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [
            _choice(index) | self._said(completion) | self._ending(completion)
            for index, completion in enumerate(completions)
        ]
        return self._envelope(self._WHOLE, choices) | {"usage": _usage(completions)}

    def last_events(self, completions: Sequence[Completion]) -> list[Json]:
        chunks = []
        for index, completion in enumerate(completions):
            chunks += self.next_events(index, completion.said)
            *deltas, last = self._last_deltas(completion)
            chunks += self._chunks(index, [*deltas, last | self._ending(completion)])
        if self.body.stream_options.include_usage:
            chunks.append(self._envelope(self._CHUNK, []) | {"usage": _usage(completions)})
        return chunks

    def error_event(self, error: ApiError) -> Json:
        return openai_error(error)

    def encode(self, events: list[Json], *, is_last: bool = False) -> bytes:
        lines = [*map(json.dumps, events), *["[DONE]"] * is_last]
        return "".join(f"data: {line}\n\n" for line in lines).encode()

    def _ending(self, completion: Completion) -> Json:
        ending: Json = {"finish_reason": "tool_calls" if completion.said.calls else "stop"}
        if completion.turn.reply.finish == "length":
            ending["finish_reason"] = "length"
        if self.body.logprobs is not False:  # For plain completions, 0 asks for them too.
            ending["logprobs"] = self._shaped(self._logprobs(completion))
        return ending

    def _chunks(self, index: int, deltas: list[Json]) -> list[Json]:
        return [self._envelope(self._CHUNK, [_choice(index) | delta]) for delta in deltas]

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": f"{self._PREFIX}-{self._id}", "created": self._created, "model": self._model}
        return head | {"object": kind, "choices": choices}


class ChatFront(_ChoicesFront[ChatBody]):
    """The front of POST chat/completions."""

    _PREFIX = "chatcmpl"
    _WHOLE = "chat.completion"
    _CHUNK = "chat.completion.chunk"

    def request(self) -> CompletionRequest:
        body = self.body
        choice = body.tool_choice
        return conversation_request(
            body.messages,
            [tool.function for tool in body.tools],
            choice.function if isinstance(choice, _NamedTool) else choice,
            body.response_format.json_schema or body.response_format,
            one_call=not body.parallel_tool_calls,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=body.stops,
            count=body.n,
        )

    def next_events(self, choice: int, said: ParsedReply) -> list[Json]:
        deltas = [{"role": "assistant", "content": ""}] * (choice not in self._sent)
        for kind, new in self._news(choice, said):
            deltas.append({"content" if kind == "text" else "reasoning_content": new})
        return self._chunks(choice, [{"delta": delta} for delta in deltas])

    def _said(self, completion: Completion) -> Json:
        message: Json = dict(completion.message)
        if calls := calls_as_text(completion):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}

    def _last_deltas(self, completion: Completion) -> list[Json]:
        calls = [{"index": index, **call} for index, call in enumerate(calls_as_text(completion))]
        return [*({"delta": {"tool_calls": [call]}} for call in calls), {"delta": {}}]

    def _shaped(self, logprobs: list[Json]) -> Json:
        return {"content": logprobs}


class CompletionFront(_ChoicesFront[CompletionBody]):
    """The front of POST completions, whose prompt goes through no chat template."""

    _PREFIX = "cmpl"
    _WHOLE = _CHUNK = "text_completion"

    def request(self) -> CompletionRequest:
        body = self.body
        prompt: Any = body.prompt
        if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise ApiError("Send each prompt in a request of its own.", param="prompt")
            (prompt,) = prompt
        if not prompt:
            raise ApiError("The prompt is empty.", param="prompt")
        shown = well_formed(prompt) if isinstance(prompt, str) else json.dumps(prompt)
        return CompletionRequest(
            messages=[{"role": "user", "content": shown}],
            raw=prompt,
            max_tokens=body.max_tokens,
            stop=body.stops,
            count=body.n,
        )

    def next_events(self, choice: int, said: ParsedReply) -> list[Json]:
        return self._chunks(choice, [{"text": new} for _, new in self._news(choice, said)])

    def _said(self, completion: Completion) -> Json:
        return {"text": completion.said.content}

    def _last_deltas(self, completion: Completion) -> list[Json]:
        return [{"text": ""}]

    def _shaped(self, logprobs: list[Json]) -> Json:
        tokens = [entry["token"] for entry in logprobs]
        return {
            "tokens": tokens,
            "token_logprobs": [entry["logprob"] for entry in logprobs],
            "text_offset": [0, *itertools.accumulate(map(len, tokens))][:-1],
            "top_logprobs": None,
        }


def _choice(index: int) -> Json:
    return {"index": index, "finish_reason": None, "logprobs": None}


def _usage(completions: Sequence[Completion]) -> Json:
    usage = Usage.of(completions)
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.sampled,
        "total_tokens": usage.prompt + usage.sampled,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
