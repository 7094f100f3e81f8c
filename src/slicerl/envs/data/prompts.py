"""Makes chat messages from a row's prompt, or from a template over its fields."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from slicerl.errors import InputError
from slicerl.types import Message

_TOKEN = re.compile(r"\{\{|\{(?P<field>[^\W\d][\w .-]*)\}|[{}]|[^{}]+")
_STARTS_AS_LIST = re.compile(r"""\s*(?:(?:array\()?\[|\()\s*\{\s*["']""")
_ONE_MESSAGE = re.compile(r"""\s*\{\s*["'](?:role|content)["']\s*:.*\}\s*""", re.DOTALL)
_END_OF_LIST = re.compile(r"\}[\])]")
_KEY = re.compile(r"""["'](role|content|from|value)["']\s*:""")
_NUMPY_SYNTAX = re.compile(
    r"""(?P<text>"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)"""
    r"|(?P<gap>(?<=\})\s+(?=\{))|\barray(?=\()|,\s*dtype=object"
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORM = 'Give text, or a list such as [{"role": "user", "content": "..."}].'


@dataclass(frozen=True)
class PromptTemplate:
    """`texts` are what stands before, between and after the fields."""

    texts: tuple[str, ...]
    fields: tuple[str, ...]

    def fill(self, values: list[str]) -> str:
        pairs = zip(self.texts, [*values, ""], strict=True)
        return "".join(text + value for text, value in pairs)


class JoinedParts(str):
    """A message's list of text parts, as one text. Chat templates differ in how they join them."""

    parts: tuple[str, ...]

    @classmethod
    def of(cls, parts: Sequence[str], separator: str = "\n") -> "JoinedParts":
        joined = cls(separator.join(parts))
        joined.parts = tuple(parts)
        return joined


def with_parts_joined(messages: list[Message], separator: str) -> list[Message]:
    """The same list if no message has parts."""
    if not any(isinstance(message.get("content"), JoinedParts) for message in messages):
        return messages
    joined = []
    for message in messages:
        if isinstance(content := message.get("content"), JoinedParts):
            message = {**message, "content": JoinedParts.of(content.parts, separator)}
        joined.append(message)
    return joined


def parse_template(template: str) -> PromptTemplate:
    r"""Like str.format, but braces around anything but a name stay: `\boxed{}` needs no escape."""
    texts = [""]
    fields = []
    open_braces = []
    position = 0
    while token := _TOKEN.match(template, position):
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
    """Those that `text` would name if it were a template."""
    return [token["field"] for token in _TOKEN.finditer(text) if token["field"]]


def conversation(question: str, system_prompt: str | None = None) -> list[Message]:
    user = {"role": "user", "content": question}
    if system_prompt:
        return [{"role": "system", "content": system_prompt}, user]
    return [user]


def to_messages(prompt: object, where: str) -> list[Message]:
    if isinstance(prompt, str) and holds_messages(prompt):
        prompt = _saved_list(prompt, where)
    if isinstance(prompt, str | int | float):
        return conversation(str(prompt))
    prompt = _listed(prompt)
    if not isinstance(prompt, list | tuple) or not prompt:
        raise InputError(f"{where}: the prompt is {prompt!r:.80}.", _FORM)
    return [_message(entry, where) for entry in prompt]


def holds_messages(value: object) -> bool:
    """Whether a field is a message, a list of them, or such a list saved as text."""
    if isinstance(value, str):
        if not (_STARTS_AS_LIST.match(value) or _ONE_MESSAGE.fullmatch(value)):
            return False
        # Text that goes on after the list is a question about it.
        if _END_OF_LIST.search(value) and not value.rstrip().endswith(("]", "})", "object)")):
            return False
        keys = set(_KEY.findall(value))
    else:
        value = _listed(value)
        first = value[0] if isinstance(value, list | tuple) and value else value
        keys = set(first) if isinstance(first, Mapping) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _listed(value: object) -> object:
    """pandas gives a list as an array."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def _saved_list(text: str, where: str) -> object:
    """A CSV cell holds messages as JSON, or as Python or NumPy prints them."""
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


def _message(entry: object, where: str) -> Message:
    message = _with_role_and_content(entry) if isinstance(entry, Mapping) else {}
    role = message.get("role")
    content = _joined(_listed(message.get("content")))
    if not isinstance(role, str) or not isinstance(content, str):
        cause = f"{where}: {entry!r:.80} is not a message with a role and text as its content."
        raise InputError(cause, _FORM)
    return {**message, "role": role.strip().lower(), "content": content}


def _with_role_and_content(entry: Mapping[str, object]) -> Message:
    # Parquet gives every message every key that any has, as null.
    message = {key: value for key, value in entry.items() if value is not None}
    if "from" in message and "value" in message:
        role = _SHAREGPT_ROLES.get(str(message["from"]), message["from"])
        return {"role": role, "content": message["value"]}
    if "tool_calls" in message:
        message.setdefault("content", "")
    return message


def _joined(content: object) -> object:
    """A list of parts that are all text, as one text."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            return content
        texts.append(part["text"])
    return JoinedParts.of(texts) if len(texts) > 1 else "".join(texts)
