"""Makes chat messages from a row's prompt, or from a template over the row's fields."""

import ast
import contextlib
import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from slicerl.chat.messages import ConversationError, JoinedParts, make_messages, text_of
from slicerl.envs.data.fields import Cleaned, as_written
from slicerl.errors import InputError
from slicerl.types import Message

_TEMPLATE_TOKEN = re.compile(r"\{\{|\{(?P<field>[^\W\d][\w .-]*)\}|[{}]|[^{}]+")

# These recognize messages that were saved as text, such as in a CSV cell.
_STARTS_AS_LIST = re.compile(r"""\s*(?:(?:array\()?\[|\()\s*\{\s*["']""")
_ONE_MESSAGE = re.compile(r"""\s*\{\s*["'](?:role|content)["']\s*:.*\}\s*""", re.DOTALL)
_END_OF_LIST = re.compile(r"\}[\])]")
_MESSAGE_KEY = re.compile(r"""["'](role|content|tool_calls|from|value)["']\s*:""")
# NumPy prints "array(...)", a dtype and no commas. `text` matches strings, which stay as they are.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<text>"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)"""
    r"|(?P<gap>(?<=\})\s+(?=\{))|\barray(?=\()|,\s*dtype=object"
)
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_PROMPT_REMEDY = 'Give text, or a list such as [{"role": "user", "content": "..."}].'


def conversation(question: str, system_prompt: str | None = None) -> list[Message]:
    """Returns the messages for one question, after the system prompt if there is one."""
    user: Message = {"role": "user", "content": question}
    if system_prompt:
        return [{"role": "system", "content": system_prompt}, user]
    return [user]


def to_messages(prompt: object, where: str) -> list[Message]:
    """Returns the messages of a row's prompt, which may be text, messages or saved messages."""
    return [to_message(entry, where) for entry in entries_of(prompt, where)]


def entries_of(prompt: object, where: str) -> Sequence[object]:
    """Returns the messages of a row's prompt as they were given, not yet validated."""
    if isinstance(prompt, str) and holds_messages(prompt):
        prompt = _parse_saved_messages(prompt, where)
    if isinstance(prompt, str | int | float):
        return conversation(str(prompt))
    prompt = _as_list(prompt)
    if not isinstance(prompt, list | tuple) or not prompt:
        raise InputError(f"{where}: the prompt is {prompt!r:.80}.", _PROMPT_REMEDY)
    return [_with_lists(entry) for entry in prompt]


def to_message(entry: object, where: str) -> Message:
    """Returns one message of a row, which remembers how it was written."""
    try:
        (message,) = make_messages([entry])
        _check_arguments(message)
    except ConversationError as error:
        raise InputError(f"{where}: {error.cause}", error.remedy) from None
    written = written_message(entry)
    if not isinstance(written.get("content"), str):
        written["content"] = text_of(message, "")
    is_same = list(written.items()) == list(message.items()) and "tool_calls" not in message
    return message if is_same else cast(Message, Cleaned.of(message, written))


def written_message(entry: object) -> dict[str, Any]:
    """Returns a given message with the fields and the role by which stored runs have hashed it."""
    written = {key: value for key, value in as_written(entry).items() if value is not None}
    if "from" in written and "role" not in written:
        role = _SHAREGPT_ROLES.get(written["from"], written["from"])
        written = {"role": role, "content": written.get("value")}
    return written | {"role": written["role"].strip().lower()}


def holds_messages(value: object) -> bool:
    """Returns whether a value is a message, a list of messages, or either saved as text."""
    if isinstance(value, str):
        if not (_STARTS_AS_LIST.match(value) or _ONE_MESSAGE.fullmatch(value)):
            return False
        # Text that goes on after the list is a question about it.
        if _END_OF_LIST.search(value) and not value.rstrip().endswith(("]", "})", "object)")):
            return False
        keys = set(_MESSAGE_KEY.findall(value))
    else:
        value = _as_list(value)
        first = value[0] if isinstance(value, list | tuple) and value else value
        keys = set(first) if isinstance(first, Mapping) else set()
    return any(keys >= pair for pair in _MESSAGE_KEYS)


@dataclass(frozen=True)
class PromptTemplate:
    """A parsed `env.prompt_template`. `texts` stand before, between and after the `fields`."""

    texts: tuple[str, ...]
    fields: tuple[str, ...]

    def fill(self, values: list[str]) -> str:
        """Returns the prompt, given one value for each field."""
        pairs = zip(self.texts, [*values, ""], strict=True)
        return "".join(text + value for text, value in pairs)


def parse_template(template: str) -> PromptTemplate:
    r"""Parses `env.prompt_template`.

    The syntax is that of `str.format`, except that braces around anything but a name are literal.
    So `\boxed{}` needs no escape.
    """
    texts = [""]
    fields = []
    open_braces = []
    position = 0
    while token := _TEMPLATE_TOKEN.match(template, position):
        position = token.end()
        if token["field"]:
            fields.append(token["field"])
            texts.append("")
        elif token[0] in ("{", "{{"):
            open_braces.append(token[0])
            texts[-1] += "{"
        elif token[0] == "}" and open_braces:
            was_doubled = open_braces.pop() == "{{"
            if was_doubled and template.startswith("}", position):
                position += 1
            texts[-1] += "}"
        else:
            texts[-1] += token[0]
    if not fields:
        raise InputError(
            "env.prompt_template names no field, so every prompt would be the same.",
            'Put a field in single braces, as in "Solve: {question}".',
        )
    return PromptTemplate(tuple(texts), tuple(fields))


def named_fields(text: str) -> list[str]:
    """Returns the fields that `text` would name if it were a template."""
    return [token["field"] for token in _TEMPLATE_TOKEN.finditer(text) if token["field"]]


def with_parts_joined(messages: list[Message], separator: str) -> list[Message]:
    """Returns the messages with their text parts joined by `separator`.

    If no message has parts, the result is the very list that was given.
    """
    if not any(isinstance(message.get("content"), JoinedParts) for message in messages):
        return messages
    joined = []
    for message in messages:
        if isinstance(content := message.get("content"), JoinedParts):
            message = copy.copy(message)
            message["content"] = JoinedParts.of(content.parts, separator)
        joined.append(message)
    return joined


def _as_list(value: object) -> object:
    """Returns an array as a list, and any other value unchanged. pandas gives lists as arrays."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def _parse_saved_messages(text: str, where: str) -> object:
    """Parses messages that were saved as JSON, or as Python or NumPy prints them."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    literal = _NUMPY_SYNTAX.sub(lambda part: "," if part["gap"] else part["text"] or "", text)
    try:
        return ast.literal_eval(literal.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"{where}: the prompt looks like a list of messages, but is none: {text!r:.80}.",
            "Save the messages as JSON, or the whole file as JSON Lines or Parquet.",
        ) from None


def _with_lists(entry: object) -> object:
    if not isinstance(entry, Mapping) or not isinstance(entry.get("content"), np.ndarray):
        return entry
    return {**entry, "content": entry["content"].tolist()}


def _check_arguments(message: Message) -> None:
    """Refuses a call whose arguments are no object, which a model must not be taught."""
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if isinstance(arguments, str):
            cause = f"The arguments of a call of {name} are no JSON object: {arguments!r:.60}."
            raise ConversationError(cause, 'Give them as in {"city": "Brest"}.')
