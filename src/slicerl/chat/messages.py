"""The one form of a chat message, and the functions that make it from any wire format or file.

`make_messages` is the only way in: rows, the endpoint, `policy.reply` and reward functions all use
it. It knows no chat template.

Grader processes import this module, so it must stay quick to import.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Final, Literal, cast

from slicerl.errors import InputError
from slicerl.types import Message

PART_SEPARATOR = "\n"
"""The text that joins two parts of a message, unless the chat template has its own."""
TEMPLATE_ARGS: Final = "chat_template_kwargs"
"""The field of a conversation's first message that holds variables for the chat template."""

THINK = "<think>"
END_THINK = "</think>"
type ThinkingField = Literal["reasoning_content", "thinking", "reasoning"]
THINKING_FIELDS: tuple[ThinkingField, ...] = ("reasoning_content", "thinking", "reasoning")
"""The fields in which a message may hold its thinking apart from its content."""
THINKING_TAGS = {
    THINK: END_THINK,
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
}
"""Each tag that opens a block of thinking, with the only one that closes it."""
OPENING = re.compile("|".join(map(re.escape, THINKING_TAGS)))
"""Matches a tag that opens a block of thinking."""
CLOSING = re.compile("|".join(map(re.escape, THINKING_TAGS.values())))
"""Matches a tag that closes a block of thinking."""
_BEFORE_MENTION = re.compile(r"""(?:[^\s.!?>\]] |[`'"(])\Z""")

_CALL_ROLES = ("function_call", "tool_call")
"""The roles of ShareGPT under which a message's text is the JSON of its calls."""
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
# Other trainers' names for `weight`. torchtune's `masked` is its opposite.
_WEIGHT_FIELDS = ("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_MEDIA_FIELDS = ("image", "images", "audio", "video", "videos")
_MESSAGE_REMEDY = 'Give a list such as [{"role": "user", "content": "..."}].'


class ConversationError(InputError):
    """One conversation is malformed, or the chat template cannot show all that it holds.

    In a dataset it makes a bad row. In an episode the model may have written the history, so it
    must cost no more than that episode.
    """


class JoinedParts(str):
    """A message's text that was given as a list of parts.

    It remembers the parts, so that they can be joined again once the chat template's separator is
    known.
    """

    parts: tuple[str, ...]

    @classmethod
    def of(cls, parts: Sequence[str], separator: str = PART_SEPARATOR) -> "JoinedParts":
        joined = cls(separator.join(parts))
        joined.parts = tuple(parts)
        return joined


def make_messages(given: object) -> list[Message]:
    """Returns a conversation of OpenAI's, ShareGPT's, TRL's or verl's shape in the one form.

    There is one new message for each that was given, and making them again changes nothing. A
    call's arguments stay text only if they are no JSON object, which a model may well write.
    Raises ConversationError.
    """
    if not isinstance(given, list | tuple) or not given:
        raise ConversationError(f"{given!r:.80} is not a conversation.", _MESSAGE_REMEDY)
    return list(map(_make_message, given))


def make_tools(given: object) -> list[dict[str, Any]] | None:
    """Returns tools' schemas in OpenAI's shape, or None if there are none.

    They may be JSON text, or bare functions. Fields keep their order, since templates print them.
    Raises ConversationError.
    """
    tools = from_json(given)
    if tools is None or tools == "":
        return None
    if not isinstance(tools, list | tuple):
        raise ConversationError(f"The tools are {given!r:.60}.", "Give a list of JSON schemas.")
    return [_with_function(tool, "tool", "parameters") for tool in tools] or None


def _make_message(given: object) -> Message:
    message = _without_nulls(given) if isinstance(given, Mapping) else {}
    if "from" in message and "role" not in message:  # ShareGPT's names.
        message = {"role": message.pop("from"), "content": message.pop("value", None), **message}
    role = message.get("role")
    if not isinstance(role, str):
        cause = f"{given!r:.80} is not a message with a role and text as its content."
        raise ConversationError(cause, _MESSAGE_REMEDY)
    role = role.strip().lower()
    if role not in _ROLES:
        cause = f"A message has the unknown role {role!r:.40}."
        raise ConversationError(cause, "Use system, user, assistant or tool.")
    message["role"] = _ROLES[role]

    if role in _CALL_ROLES:
        thinking, calls = split_thinking(
            text_of({"role": role, "content": message.get("content", "")})
        )
        message |= {"content": "", "tool_calls": calls}
        message |= {"reasoning_content": thinking} if thinking else {}
    _read_calls(message)
    _read_content(message, given)
    _read_weight(message)
    if not isinstance(message.get(TEMPLATE_ARGS, {}), dict):
        raise ConversationError(f"{TEMPLATE_ARGS} is not an object.", "Give names and values.")
    made = cast(Message, message)
    if made["role"] != "assistant" and (made.get("tool_calls") or thinking_of(made)):
        cause = f"A message of the role {role} has tool calls or thinking."
        raise ConversationError(cause, "Move them to a message of the assistant.")
    return made


def _read_calls(message: dict[str, Any]) -> None:
    """Puts a message's calls into `tool_calls`, with their arguments as objects."""
    calls = from_json(message.pop("tool_calls", None) or message.pop("function_call", None))
    if not calls:
        return
    message["tool_calls"] = []
    for given in calls if isinstance(calls, list | tuple) else [calls]:
        call = _with_function(given, "tool call", "arguments")
        function = call["function"]
        arguments = function.get("arguments", from_json(function.get("parameters", "")))
        if isinstance(arguments, Mapping):
            arguments = dict(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, default=str)
        elif not arguments.strip():
            arguments = {}
        # Templates may print the whole function, so it holds nothing else.
        call["function"] = {"name": function["name"], "arguments": arguments}
        message["tool_calls"].append(call)


def _with_function(given: object, what: str, json_field: str) -> dict[str, Any]:
    """Returns a tool or a call as {"type": "function", "function": {...}}, without nulls.

    The function's `json_field` is parsed if it is the text of a JSON object.
    """
    outer = from_json(given)
    outer = _without_nulls(outer) if isinstance(outer, Mapping) else {}
    if "function" not in outer:
        ids = {"id": outer.pop("id")} if "id" in outer else {}
        outer = {**ids, "type": outer.pop("type", "function"), "function": outer}
    function = outer["function"]
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or not name or outer.setdefault("type", "function") != "function":
        raise ConversationError(
            f"The {what} {given!r:.80} is not a function with a name.",
            f'Give {{"type": "function", "function": {{"name": "...", "{json_field}": {{}}}}}}.',
        )
    function = _without_nulls(function)
    if isinstance(parsed := from_json(function.get(json_field)), dict):
        function[json_field] = parsed
    return {**outer, "function": function}


def _read_content(message: dict[str, Any], given: object) -> None:
    """Makes a message's content one string, and refuses what is not text."""
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = message.pop("refusal", "")
    is_parts = isinstance(content, list | tuple) and all(map(_is_part, content))
    if is_parts:
        content = _join_parts(message, content)
    elif message["role"] == "tool" and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False, default=str)
    has_text_thinking = all(isinstance(message.get(name, ""), str) for name in THINKING_FIELDS)
    has_media = any(message.get(name) for name in _MEDIA_FIELDS)
    if not isinstance(content, str) or not has_text_thinking or has_media:
        cause = f"{given!r:.80} is not a message that can be used: what it holds is not text."
        raise ConversationError(cause, 'Give each message a "content" of text.')
    message["content"] = content
    if len({message[name].strip() for name in THINKING_FIELDS if message.get(name)}) > 1:
        cause = f"{given!r:.80} has two different fields of thinking."
        raise ConversationError(cause, "Keep one of them.")


def _is_part(value: object) -> bool:
    return isinstance(value, Mapping) and ("type" in value or "text" in value)


def _join_parts(message: dict[str, Any], parts: Any) -> str | None:
    """Returns the text of a list of parts, or None if one is not text. Thinking gets its field."""
    thoughts = [part for part in parts if part.get("type") in ("thinking", "reasoning")]
    thinking = [part.get("thinking") or part.get("text") for part in thoughts]
    texts = [part.get("text") for part in parts if part not in thoughts]
    if not all(isinstance(text, str) for text in thinking + texts):
        return None
    if thinking:
        message["thinking"] = PART_SEPARATOR.join(thinking)
    return JoinedParts.of(texts) if len(texts) > 1 else "".join(texts)


def _read_weight(message: dict[str, Any]) -> None:
    """Puts another trainer's mark of whether to learn a message into `weight`."""
    names = [name for name in ("weight", *_WEIGHT_FIELDS) if name in message]
    weights = [from_json(message.pop(name)) for name in names]
    if "masked" in message:
        masked = from_json(message.pop("masked"))
        weights.append(not masked if masked in (0, 1) else masked)
    if any(weight != weights[0] for weight in weights[1:]):
        cause = f"A message has marks that disagree on whether to learn it: {weights!r:.60}."
        raise ConversationError(cause, 'Keep only "weight", as 0 or 1.')
    if weights:
        message["weight"] = weights[0]


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def from_json(value: object) -> object:
    """Returns the value that a text of JSON spells, and anything else unchanged."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def text_of(message: Message, separator: str = PART_SEPARATOR) -> str:
    """Returns a message's content as one string, with `separator` between any parts."""
    content = message.get("content")
    if not isinstance(content, str):
        content = _make_message({"role": "assistant", "content": content})["content"]
    return separator.join(content.parts) if isinstance(content, JoinedParts) else content


def thinking_of(message: Message) -> str:
    """Returns the thinking that a message holds apart from its content, or ""."""
    return next((message[name] for name in THINKING_FIELDS if message.get(name)), "")


def with_text_content(messages: Sequence[Message], separator: str) -> list[Message]:
    """Returns the messages in the one form, with their parts joined by `separator`."""
    made = make_messages(messages)
    for message in made:
        message["content"] = text_of(message, separator)
    return made


def is_continued(messages: Sequence[Message]) -> bool:
    """Returns whether the model continues the last message instead of starting a new one.

    It continues a message of the assistant, unless that message calls tools.
    """
    last = messages[-1]
    return last["role"] == "assistant" and not last.get("tool_calls")


def prefill(messages: Sequence[Message]) -> str:
    """Returns the given start of the reply, or "" if the last message is not continued."""
    return text_of(messages[-1]) if is_continued(messages) else ""


def with_reply(messages: Sequence[Message], text: str) -> list[Message]:
    """Returns the conversation after the model has written `text`."""
    if is_continued(messages):
        return [*messages[:-1], {**messages[-1], "content": prefill(messages) + text}]
    return [*messages, {"role": "assistant", "content": text}]


def split_thinking(text: str) -> tuple[str | None, str]:
    """Returns the block of thinking that starts the text, or None, and the rest of the text."""
    opening = OPENING.match(text.lstrip())
    if opening is None:
        return None, text
    thinking, _, rest = text.lstrip()[opening.end() :].partition(THINKING_TAGS[opening[0]])
    return thinking.strip(), rest.lstrip()


def is_still_thinking(reply: str) -> bool:
    """Returns whether the reply ends inside a block of thinking."""
    return _end_of_thinking(reply) is None


def after_thinking(reply: str) -> str:
    """Returns the text after the last block of thinking, or "" if that block is still open."""
    end = _end_of_thinking(reply)
    return "" if end is None else reply[end:]


def is_mention(tag: re.Match[str]) -> bool:
    """Returns whether a tag is quoted or stands inside a sentence, which makes it plain text."""
    return bool(_BEFORE_MENTION.search(tag.string[max(0, tag.start() - 2) : tag.start()]))


def _end_of_thinking(reply: str) -> int | None:
    """Returns where the last block of thinking ends: 0 if there is none, and None if it is open."""
    end = 0
    closing = None
    for tag in re.finditer(f"{OPENING.pattern}|{CLOSING.pattern}", reply):
        if tag[0] == closing or not (closing or is_mention(tag)):
            closing = THINKING_TAGS.get(tag[0])
            end = tag.end()
    return None if closing else end
