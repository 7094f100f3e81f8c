"""The base class of a protocol's front, and what its responses have in common with the others'."""

import abc
import json
import time
import uuid
from collections.abc import Sequence
from typing import Literal, NamedTuple

from slicerl.chat.conversation import Chat
from slicerl.chat.tool_calls import ParsedReply
from slicerl.rollout.apis.body import Body, Json
from slicerl.rollout.apis.transport import ApiError
from slicerl.rollout.completions import Completion, CompletionRequest
from slicerl.types import MessageCall

type TextKind = Literal["thinking", "text"]


class Usage(NamedTuple):
    """The token counts of one request."""

    prompt: int
    sampled: int
    cached: int

    @classmethod
    def of(cls, completions: Sequence[Completion]) -> "Usage":
        prompt = len(completions[0].turn.prompt)
        sampled = sum(len(completion.turn.reply.tokens) for completion in completions)
        computed = sum(completion.turn.reply.prefilled_tokens for completion in completions)
        # The last token of a prompt is computed by the first step of decoding.
        return cls(prompt, sampled, max(0, prompt - 1 - computed))


class Front[Given: Body](abc.ABC):
    """Translates one request from its protocol, and the completions back, whole or as events."""

    def __init__(self, body: Given, chat: Chat, model: str) -> None:
        self.body = body
        self.prompt_tokens = 0
        """The length of the prompt, which is set before the first event is asked for."""
        self._chat = chat
        self._model = model
        self._id = uuid.uuid4().hex
        self._created = int(time.time())
        self._sent: dict[int, ParsedReply] = {}

    @abc.abstractmethod
    def request(self) -> CompletionRequest:
        """Returns what the body asks of the model, or raises ApiError."""

    @abc.abstractmethod
    def whole(self, completions: Sequence[Completion]) -> Json:
        """Returns the response that is not streamed."""

    @abc.abstractmethod
    def next_events(self, choice: int, said: ParsedReply) -> list[Json]:
        """Returns the events for what a choice has said since the last call."""

    @abc.abstractmethod
    def last_events(self, completions: Sequence[Completion]) -> list[Json]:
        """Returns the events that end a stream: the rest of the text, the calls and the usage."""

    @abc.abstractmethod
    def error_event(self, error: ApiError) -> Json:
        """Returns the event that ends a stream that has failed."""

    def encode(self, events: list[Json], *, is_last: bool = False) -> bytes:
        """Returns events as they go over the wire."""
        lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return "".join(lines).encode()

    def _news(self, choice: int, said: ParsedReply) -> list[tuple[TextKind, str]]:
        """Returns the thinking and the text that a choice has added since the last call."""
        sent = self._sent.get(choice, ParsedReply(""))
        text = said.content[len(sent.content) :]
        thinking = (said.thinking or "")[len(sent.thinking or "") :]
        self._sent[choice] = ParsedReply(sent.content + text, (sent.thinking or "") + thinking)
        news: list[tuple[TextKind, str]] = [("thinking", thinking), ("text", text)]
        return [(kind, new) for kind, new in news if new]

    def _logprobs(self, completion: Completion) -> list[Json]:
        """Returns an entry of OpenAI's shape for each token of a reply."""
        reply = completion.turn.reply
        spelt = {token: self._chat.token_bytes(token) for token in set(reply.tokens)}
        return [
            {
                "token": spelt[token].decode(errors="replace"),
                "logprob": float(logprob),
                "bytes": list(spelt[token]),
                "top_logprobs": [],
            }
            for token, logprob in zip(reply.tokens, reply.logprobs, strict=True)
        ]


def calls_as_text(completion: Completion) -> list[MessageCall]:
    """Returns a reply's calls with their arguments as JSON text, as OpenAI's protocols have it."""
    calls = completion.message.get("tool_calls", [])
    for call in calls:
        function = call["function"]
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return calls


def openai_error(error: ApiError) -> Json:
    """Returns an error in the shape that OpenAI's clients read."""
    fields = {"message": error.message, "param": error.param, "code": error.code}
    return {"error": fields | {"type": "invalid_request_error"}}
