"""Rewrites messages into the forms that some chat templates need.

`ChatTemplate` finds out which of these its template needs.
"""

import itertools
import json
from collections.abc import Sequence

from slicerl.chat.arguments import Schema
from slicerl.chat.messages import THINKING_FIELDS
from slicerl.types import Message, MessageCall


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Gives each call an id and each result its call's id, where they have none.

    Some templates need them, and ShareGPT's and TRL's rows have none. Results are taken to be in
    the order of their calls.
    """
    linked = []
    unanswered: list[str] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            calls: list[MessageCall] = [
                call if "id" in call else {**call, "id": f"call{number:05}"}
                for number, call in enumerate(message["tool_calls"], count)
            ]
            count += len(calls)
            unanswered = [call["id"] for call in calls]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0), **message}
        linked.append(message)
    return linked


def with_arguments_as_text(message: Message) -> Message:
    calls: list[MessageCall] = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def fold_system_messages(messages: list[Message], fold_start: int) -> list[Message]:
    """Moves each system message from index `fold_start` on into an adjacent or new user turn."""
    folded = messages[:fold_start]
    follows_system = False
    for message in messages[fold_start:]:
        is_system = message["role"] == "system"
        joins = is_system or (follows_system and message["role"] == "user")
        if joins and folded and folded[-1]["role"] == "user":
            content = f"{folded[-1]['content']}\n\n{message['content']}"
            folded[-1] = {**folded[-1], "content": content}
        elif is_system:
            folded.append({**message, "role": "user"})
        else:
            folded.append(message)
        follows_system = is_system
    return folded


def with_names_in_ids(messages: list[Message]) -> list[Message]:
    """Gives calls and results ids such as `functions.add:0`, which Kimi's templates print.

    They print no other name of the tool. The number counts the calls of the whole conversation.
    """
    numbers = itertools.count()
    renamed: list[Message] = []
    unanswered: list[tuple[str, str]] = []
    for message in messages:
        if "tool_calls" in message:
            calls: list[MessageCall] = []
            unanswered = []
            for call in message["tool_calls"]:
                calls.append({**call, "id": _named_id(call["function"]["name"], next(numbers))})
                unanswered.append((call["id"], calls[-1]["id"]))
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            if ids := next((p for p in unanswered if p[0] == message.get("tool_call_id")), None):
                unanswered.remove(ids)
                message = {**message, "tool_call_id": ids[1]}
            elif name := message.get("name"):  # Its call is in the text of a reply.
                message = {**message, "tool_call_id": _named_id(name, next(numbers))}
        renamed.append(message)
    return renamed


def _named_id(name: str, number: int) -> str:
    return f"functions.{name}:{number}"


def has_text_beside_calls(message: Message) -> bool:
    return "tool_calls" in message and bool(message["content"].strip())


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    """Moves the text beside a message's calls, with its thinking, into a message before them.

    Gemma 4's template would write that text after the calls' results, and end the turn there.
    """
    split: list[Message] = []
    for message in messages:
        if has_text_beside_calls(message):
            text, message = message.copy(), message | {"content": ""}
            del text["tool_calls"]
            for name in THINKING_FIELDS:
                message.pop(name, None)
            split.append(text)
        split.append(message)
    return split


def with_tools_listed(
    messages: list[Message], tools: Sequence[Schema], example: str
) -> list[Message]:
    """Describes the tools in the system message, with an `example` of the form of a call."""
    parts = ["## Tools\nThese tools are on offer."]
    for tool in tools:
        function = tool.get("function", tool)
        parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
        description = function.get("description", "")
        parts.append(f"### {function['name']}\nDescription: {description}")
        parts.append(f"Parameters: {parameters}")
    listing = "\n\n".join([*parts, f"Write a call in exactly this form:\n{example}"])
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{listing}"}, *rest]
    return [{"role": "system", "content": listing}, *messages]
