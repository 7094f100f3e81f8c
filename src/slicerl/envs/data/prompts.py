"""Makes chat messages from a row's prompt, or from a template over its fields."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from slicerl.errors import InputError
from slicerl.types import Message

_TOKEN = re.compile(r"\{\{|\{(?P<field>[^\W\d][\w .-]*)\}|[{}]|[^{}]+")
_SAVED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORM = 'Give text, or a list such as [{"role": "user", "content": "..."}].'


@dataclass(frozen=True)
class Template:
    """`texts` are what stands before, between and after the fields."""

    texts: tuple[str, ...]
    fields: tuple[str, ...]

    def fill(self, values: list[str]) -> str:
        pairs = zip(self.texts, [*values, ""], strict=True)
        return "".join(text + value for text, value in pairs)


def parse_template(template: str) -> Template:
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
    return Template(tuple(texts), tuple(fields))


def conversation(question: str, system_prompt: str | None = None) -> list[Message]:
    user = {"role": "user", "content": question}
    if system_prompt:
        return [{"role": "system", "content": system_prompt}, user]
    return [user]


def to_messages(prompt: object, where: str) -> list[Message]:
    if isinstance(prompt, str) and _SAVED_MESSAGES.match(prompt):
        prompt = _saved_list(prompt)
    if isinstance(prompt, str | int | float):
        return conversation(str(prompt))
    if not isinstance(prompt, list | tuple) or not prompt:
        raise InputError(f"{where}: the prompt is {prompt!r:.80}.", _FORM)
    messages = [_message(entry, where) for entry in prompt]
    if messages[-1]["role"] == "assistant":
        raise InputError(
            f"{where}: the prompt ends with an assistant message, "
            "which is what the model should write.",
            "Remove that message, or move it to the answer field.",
        )
    return messages


def _saved_list(text: str) -> object:
    """A CSV cell holds messages as JSON, or as pandas prints them. Anything else stays text."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    return text


def _message(entry: object, where: str) -> Message:
    message = _with_role_and_content(entry) if isinstance(entry, Mapping) else {}
    role = message.get("role")
    content = _joined(message.get("content"))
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
    if all(isinstance(part, Mapping) and part.get("text") for part in content):
        return "".join(str(part["text"]) for part in content)
    return content
