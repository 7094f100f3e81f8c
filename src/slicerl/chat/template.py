"""Renders messages with a Jinja chat template, and probes how that template behaves.

Many templates drop things in silence. Here thinking and calls are given to a template in the form
that it reads, and a system message that would be dropped is folded into a user turn. Any other loss
is an error, except that in an episode a template may shorten what the model itself wrote.
"""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from slicerl.chat import harmony
from slicerl.chat.coverage import USE_ANOTHER_TEMPLATE, GivenText, MarkedConversation
from slicerl.chat.messages import (
    CLOSING,
    END_THINK,
    PART_SEPARATOR,
    TEMPLATE_ARGS,
    THINK,
    THINKING_FIELDS,
    ConversationError,
    ThinkingField,
    is_continued,
    thinking_of,
    with_text_content,
)
from slicerl.chat.tool_calls import ANY_SYNTAX, SYNTAXES, CallSyntax, ToolCall, find_calls
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.types import Message, MessageCall, well_formed

type Tools = Sequence[dict[str, Any]] | None
"""The JSON schemas of the tools on offer, or None."""

# The date is fixed, since a template that prints today's would change a resumed run's prompts.
_DEFAULT_DATE = "2025-01-01"
_MOST_FITS = 4096
_RESERVED_VARIABLES = (
    "messages",
    "conversations",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
)

# A probe is a made-up conversation that is rendered to learn what the template does.
# These strings are put into it, and then searched for in the text.
_MARK = "probe0mark"
_PROBE_NAME = "probe0name"
_PROBE_KEY = "probe0key"
_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {_PROBE_KEY: {"type": "string", "description": "A key."}},
}
_PROBE_DESCRIPTION = "A probe."
_PROBE_FUNCTION = {
    "name": _PROBE_NAME,
    "description": _PROBE_DESCRIPTION,
    "parameters": _PROBE_PARAMETERS,
}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]
_PROBE_QUESTION: Message = {"role": "user", "content": "a"}
_PROBE_CALL = ToolCall(_PROBE_NAME, {_PROBE_KEY: "b"})

# Granite's template renders no calls. It only tells the model to start a list of them with this.
_GRANITE_MARKER = "<|tool_call|>"


@dataclass(frozen=True)
class _Fit:
    """How a template takes conversations of one shape."""

    fold_start: int
    """The index from which system messages must be folded into user turns."""
    lost: list[GivenText]


class ChatTemplate:
    """A Jinja chat template, with the variables that it is rendered with.

    `text` is the Jinja source, or None for raw text with no turn markers. `tool_text` replaces it
    in a conversation with tools.
    """

    def __init__(
        self,
        text: str | None,
        tool_text: str | None,
        special_tokens: Mapping[str, object],
        config: ModelConfig,
    ) -> None:
        if reserved := [name for name in _RESERVED_VARIABLES if name in config.template_args]:
            raise InputError(
                f"model.template_args sets {reserved[0]}, which the run itself sets.", "Remove it."
            )
        date = str(config.template_args.get("strftime_now", _DEFAULT_DATE))
        try:
            now = datetime.fromisoformat(date)
        except ValueError:
            raise InputError(
                f"model.template_args has strftime_now = {date}.",
                f"Give a date, as {_DEFAULT_DATE}.",
            ) from None
        self.text = text
        self.is_harmony = harmony.is_harmony(text)
        self._tool_text = tool_text or text
        self._variables = {**special_tokens, **config.template_args, "strftime_now": now.strftime}
        self._fits: dict[str, _Fit] = {}

    def render(
        self, messages: Sequence[Message], tools: Tools = None, *, open_reply: bool = True
    ) -> str:
        """Returns the text of a conversation.

        With `open_reply`, the text ends where the model starts writing: in a new turn, or at the
        end of the last message if that is the assistant's.
        """
        plain = with_text_content(messages, self.part_separator)
        if tools and not self.supports_tools:
            raise InputError(
                "The task offers tools, but the chat template does not show them.",
                f"Drop the tools, or {USE_ANOTHER_TEMPLATE}",
            )
        if open_reply and is_continued(plain):
            plain[-1] = self.with_own_thinking(plain[-1])
            return well_formed(self._render_up_to_last(plain, tools) + plain[-1]["content"])
        return well_formed(self._render_folded(plain, tools, open_reply))

    def check_whole(self, messages: Sequence[Message], tools: Tools = None) -> None:
        """Raises ConversationError unless all that a prompt holds is in its text.

        Only the thinking of finished turns may be missing, since templates drop that by design.
        """
        plain = with_text_content(messages, self.part_separator)
        if not self.shows_thinking:
            for index, message in enumerate(plain):
                if thinking_of(message).strip():
                    raise GivenText("thinking", index, "assistant").refusal(len(plain))
        is_open = is_continued(plain)
        for piece in self._fit(plain, tools, open_reply=not is_open).lost:
            # Harmony shows the text beside a call as thinking.
            is_aside = self.is_harmony and "tool_calls" in plain[piece.index]
            is_thinking = piece.kind == "thinking" or (is_aside and piece.kind == "text")
            if not is_thinking or (is_open and piece.index == len(plain) - 1):
                raise piece.refusal(len(plain))
        if tools:
            _check_tools_are_shown(tools, self.render(plain, tools))

    def with_own_thinking(self, message: Message) -> Message:
        """Returns a message with its thinking in the field that the template reads, or in tags."""
        thinking = thinking_of(message)
        if not thinking:
            return message
        shown = message.copy()
        for name in THINKING_FIELDS:
            shown.pop(name, None)
        if self._thinking_field:
            shown[self._thinking_field] = thinking
            return shown
        tagged = f"{THINK}\n{thinking.strip()}\n{END_THINK}\n\n"
        return shown | {"content": tagged + message["content"]}

    def reads(self, variable: str) -> bool:
        """Returns whether the template's source mentions a variable."""
        return variable in self._words

    def takes(self, variable: str, value: object) -> bool:
        """Returns whether the template can honour a value that the run does not overrule."""
        if not self.reads(variable) or self._variables.get(variable, value) != value:
            return False
        if self.is_harmony and variable == "reasoning_effort":
            return value in harmony.EFFORTS  # Its template would print any word.
        with suppress(InputError):
            return bool(self._run_jinja([_PROBE_QUESTION], None, True, **{variable: value}))
        return False

    @functools.cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", f"{self.text or ''} {self._tool_text or ''}"))

    def opened_thinking(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Returns the prompt from its last <think> on if that block is still open, or else "".

        The content of a continued message is not included.
        """
        plain = with_text_content(messages, self.part_separator)
        continues = is_continued(plain)
        # Only what follows the question counts, since a question may well mention the tag.
        question = len(plain) - (2 if continues else 1)
        if question >= 0 and self.text is not None:
            plain[question]["content"] += _MARK
        if continues:
            text = self._render_up_to_last(plain, tools)
        else:
            text = self._render_folded(plain, tools, open_reply=True)
        if self.text is None:
            # Raw text may have been through a template already.
            return text[text.rindex(THINK) :] if text.rstrip().endswith(THINK) else ""
        _, tag, rest = text.rpartition(_MARK)[2].rpartition(THINK)
        return tag + rest if tag and END_THINK not in rest else ""

    def folds_system_message(self, messages: Sequence[Message]) -> bool:
        """Returns whether rendering moves a system message into a user turn."""
        plain = with_text_content(messages, self.part_separator)
        foldable = plain[self._fit(plain, None, open_reply=not is_continued(plain)).fold_start :]
        return any(message["role"] == "system" for message in foldable)

    @functools.cached_property
    def supports_tools(self) -> bool:
        """Whether the tools on offer affect the text."""
        texts = set()
        for name in ("a", "b"):
            parameters = {"type": "object", "properties": {}}
            function = {"name": name, "description": "A probe.", "parameters": parameters}
            tools = [{"type": "function", "function": function}]
            texts.add(self._run_jinja([_PROBE_QUESTION], tools, open_reply=True))
        return len(texts) == 2

    @functools.cached_property
    def shows_thinking(self) -> bool:
        """Whether the template has a form of its own for thinking. Raw text takes any."""
        return self.text is None or "think>" in self.text or self._thinking_field is not None

    @functools.cached_property
    def _thinking_field(self) -> ThinkingField | None:
        """The field of a message from which the template takes its thinking, if any."""
        # Some templates show thinking only beside a call.
        for reply in ({"content": "b"}, _probe_call({})):
            for name in THINKING_FIELDS:
                if _MARK in self._try_reply({**reply, name: _MARK}):
                    return name
        return None

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Whether the template wants a call's arguments as JSON text, as DeepSeek's do."""
        as_object = self._try_reply(_probe_call({_MARK: "b"}))
        is_written = _MARK in as_object and f"{{'{_MARK}'" not in as_object
        return not is_written and _MARK in self._try_reply(_probe_call(json.dumps({_MARK: "b"})))

    def _try_reply(self, fields: Mapping[str, object]) -> str:
        """Returns the text of a made-up question and reply, or "" if the template refuses them."""
        messages: list[Any] = [{"role": "user", "content": "a"}, {"role": "assistant", **fields}]
        with suppress(InputError):
            return self._run_jinja(messages, None, open_reply=False)
        return ""

    @functools.cached_property
    def part_separator(self) -> str:
        """The text that the template writes between two parts of a message, if it takes parts."""
        if self.text is None:
            return PART_SEPARATOR
        parts: Any = [{"type": "text", "text": _MARK}] * 2
        with suppress(InputError):
            text = self._run_jinja([{"role": "user", "content": parts}], None, open_reply=False)
            # Braces between the parts mean that the template printed the Python list.
            if between := re.search(rf"{_MARK}([^{{}}]*?){_MARK}", text):
                return between[1]
        return PART_SEPARATOR

    def writes_bos(self) -> bool:
        """Returns whether the text starts with the variable `bos_token`.

        A marker that only has the same spelling does not count.
        """
        text = self._run_jinja([_PROBE_QUESTION], None, open_reply=True, bos_token="\0")
        return text.lstrip().startswith("\0")

    def _render_folded(self, messages: list[Message], tools: Tools, open_reply: bool) -> str:
        """Returns the text, and refuses to lose a message that the model did not write."""
        fit = self._fit(messages, tools, open_reply)
        for piece in fit.lost:
            is_last = piece.index == len(messages) - 1 and is_continued(messages)
            if piece.role != "assistant" or (is_last and piece.kind == "text"):
                raise piece.refusal(len(messages))
        return self._run_jinja(self._adapt(messages, fit.fold_start), tools, open_reply)

    def _render_up_to_last(self, messages: list[Message], tools: Tools) -> str:
        """Returns the text up to the content of the last message, which is the assistant's."""
        *earlier, last = messages
        opens_thinking = last["content"].lstrip().startswith(THINK)
        if earlier and (opens_thinking or END_THINK in last["content"]):
            # Templates move or drop a message's thinking, so it is written as if just sampled.
            text = self._render_folded(earlier, tools, open_reply=True)
            if opens_thinking and text.rstrip().endswith(THINK):
                return text.rstrip().removesuffix(THINK)
            return text
        marked = self._render_folded(
            [*earlier, {**last, "content": _MARK}], tools, open_reply=False
        )
        if _MARK not in marked:
            raise ConversationError(
                "The chat template changes the last assistant message, so it cannot be continued.",
                f"End with a user's message, or {USE_ANOTHER_TEMPLATE}",
            )
        return marked.rpartition(_MARK)[0]

    def _fit(self, messages: list[Message], tools: Tools, open_reply: bool) -> _Fit:
        """Returns how the template takes a conversation. The result is cached for its shape."""
        marked = MarkedConversation(messages)
        shape = repr((marked.messages, bool(tools), open_reply))
        if (fit := self._fits.get(shape)) is None:
            if len(self._fits) >= _MOST_FITS:
                self._fits.clear()
            fit = self._fits[shape] = self._find_fit(marked, tools, open_reply)
        return fit

    def _find_fit(self, marked: MarkedConversation, tools: Tools, open_reply: bool) -> _Fit:
        """Returns the fit that folds the fewest system messages and loses none.

        Some templates take a system message anywhere, many only as the first, and some never.
        """

        def fit_from(fold_start: int) -> _Fit:
            text = self._run_jinja(self._adapt(marked.messages, fold_start), tools, open_reply)
            return _Fit(fold_start, marked.missing_from(text))

        for fold_start in (len(marked.messages), 1):
            with suppress(InputError):
                fit = fit_from(fold_start)
                if all(piece.role != "system" for piece in fit.lost):
                    return fit
        return fit_from(0)

    def _adapt(self, messages: list[Message], fold_start: int) -> list[Message]:
        """Returns the messages in the form that this template reads."""
        adapted = _with_call_ids(list(map(self.with_own_thinking, messages)))
        if any("tool_calls" in message for message in adapted) and self._takes_arguments_as_text:
            adapted = list(map(_with_arguments_as_text, adapted))
        return _fold_system_messages(adapted, fold_start)

    def _run_jinja(
        self, messages: list[Message], tools: Tools, open_reply: bool, **variables: object
    ) -> str:
        if self.text is None:
            return _raw_text(messages)
        from transformers.utils.chat_template_utils import render_jinja_template

        if self.is_harmony:
            messages = list(map(harmony.with_thinking_field, messages))
            tools = list(map(harmony.with_description, tools or ()))
        own_variables = messages[0].get(TEMPLATE_ARGS, {})
        if reserved := [name for name in _RESERVED_VARIABLES if name in own_variables]:
            cause = f"{TEMPLATE_ARGS} sets {reserved[0]}, which the run itself sets."
            raise ConversationError(cause, "Remove it.")
        try:
            texts, _ = render_jinja_template(
                [messages],
                tools=list(tools) if tools else None,
                chat_template=self._tool_text if tools else self.text,
                add_generation_prompt=open_reply,
                **self._variables | own_variables | variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            line = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
            roles = ", ".join(message["role"] for message in messages[:8])
            raise ConversationError(
                f"The chat template fails{line} on a conversation with the roles {roles}: {error}",
                f"Give it messages that it accepts, or {USE_ANOTHER_TEMPLATE}",
            ) from error
        return texts[0]


def _probe_call(arguments: object) -> Mapping[str, object]:
    function = {"name": "a", "arguments": arguments}
    call = {"id": "probe0000", "type": "function", "function": function}
    return {"content": "", "tool_calls": [call]}


def _check_tools_are_shown(tools: Sequence[dict[str, Any]], text: str) -> None:
    """Refuses a text that lacks the name of a tool, or of one of its parameters."""
    for tool in tools:
        function = tool.get("function", tool)
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
        for name in (function["name"], *(properties or ())):
            if name not in text and json.dumps(name) not in text:
                raise ConversationError(
                    f"The chat template drops {name!r:.60} from the tools on offer.",
                    f"Remove the tools, or {USE_ANOTHER_TEMPLATE}",
                )


def _with_call_ids(messages: list[Message]) -> list[Message]:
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


def _with_arguments_as_text(message: Message) -> Message:
    calls: list[MessageCall] = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _raw_text(messages: list[Message]) -> str:
    """Joins the messages without a template."""
    parts: list[str] = []
    for message in messages:
        # A reply continues its prompt directly, as it did when it was sampled.
        if parts and message["role"] != "assistant":
            parts.append("\n\n")
        parts.append(message["content"])
    return "".join(parts)


def _fold_system_messages(messages: list[Message], fold_start: int) -> list[Message]:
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


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How a chat template writes tool calls.

    The defaults describe a template that writes no calls.
    """

    syntax: CallSyntax = ANY_SYNTAX
    before_name: str = '<tool_call>\n{"name": "'
    """The text of a calling reply before the tool's name."""
    after_name: str = '", "arguments":'
    """The text between the tool's name and its arguments."""
    is_written: bool = False
    """Whether the template writes a message's `tool_calls`."""

    def for_template(self, message: Message) -> Message:
        """Returns a message with its calls in its content, if the template would ignore them."""
        if self.is_written or not message.get("tool_calls"):
            return message
        shown = message.copy()
        shown["content"] += self._calls_as_text(shown.pop("tool_calls"))
        return shown

    def _calls_as_text(self, calls: list[MessageCall]) -> str:
        written = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
        if self.syntax.marker == _GRANITE_MARKER:
            return f"{_GRANITE_MARKER}[{', '.join(written)}]"
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)


def probe_call_format(template: ChatTemplate) -> CallFormat:
    """Finds a template's format for tool calls by rendering a made-up call."""
    try:
        prompt = template.render([_PROBE_QUESTION], _PROBE_TOOLS)
    except InputError:
        return CallFormat()
    reply = _render_probe_call(template, prompt)
    if _PROBE_NAME not in reply:
        if _GRANITE_MARKER in prompt:
            syntax = CallSyntax(ANY_SYNTAX.kinds, _GRANITE_MARKER)
            return CallFormat(syntax=syntax, before_name=_GRANITE_MARKER + '[{"name": "')
        return CallFormat()

    before_name, _, rest = reply.partition(_PROBE_NAME)
    between = rest.partition(_PROBE_KEY)[0] if _PROBE_KEY in rest else ""
    return CallFormat(
        syntax=_syntax_of(harmony.as_tagged(reply) if template.is_harmony else reply),
        before_name=before_name,
        after_name=between.partition("{")[0].partition("<parameter=")[0].rstrip(" "),
        is_written=True,
    )


def _render_probe_call(template: ChatTemplate, prompt: str) -> str:
    """Returns what the template writes after `prompt` for the made-up call, or ""."""
    message: Message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [_PROBE_CALL.in_message("probe0000")],
    }
    with suppress(InputError):
        text = template.render([_PROBE_QUESTION, message], _PROBE_TOOLS, open_reply=False)
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (these are not paths)
        # Some templates show the tools only in a prompt, or move them.
        return text[max(start, text.find(_PROBE_DESCRIPTION)) :]
    return ""


def _syntax_of(reply: str) -> CallSyntax:
    """Returns the syntax that parses the made-up call out of `reply`."""
    content = CLOSING.split(reply)[-1].strip()
    for kind in SYNTAXES:
        if kind == "json":
            marker = content.partition("{")[0].strip().removesuffix("[").strip()
        else:
            marker = content.partition("<function=")[0].partition(_PROBE_NAME)[0].strip()
        syntax = CallSyntax(frozenset({kind}), marker)
        if find_calls(content, _PROBE_TOOLS, syntax) == [_PROBE_CALL]:
            return syntax
    if _PROBE_CALL in find_calls(content, _PROBE_TOOLS):
        return ANY_SYNTAX
    return CallSyntax(ANY_SYNTAX.kinds, unknown_form=content[:200])
