"""Renders messages with a Jinja chat template, and probes how that template behaves.

Many templates drop things in silence. Here thinking and calls are given to a template in the form
that it reads, and a system message that would be dropped is folded into a user turn. Any other loss
is an error, except that in an episode a template may shorten what the model itself wrote.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from slicerl.chat import adapting, harmony
from slicerl.chat.coverage import USE_ANOTHER_TEMPLATE, GivenText, MarkedConversation
from slicerl.chat.messages import (
    END_THINK,
    PART_SEPARATOR,
    TEMPLATE_ARGS,
    THINK,
    THINKING_FIELDS,
    THINKING_TAGS,
    ConversationError,
    ThinkingField,
    is_continued,
    thinking_of,
    with_text_content,
)
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.types import Message, well_formed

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
_PROBE_ID = "probe0000"
_PROBE_QUESTION: Message = {"role": "user", "content": "a"}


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
        own_tags = (pair for pair in THINKING_TAGS.items() if pair[1] in (text or ""))
        self.thinking_tags = next(own_tags, (THINK, END_THINK))
        """The tags with which the model opens and closes its thinking."""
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
        if any(map(adapting.has_text_beside_calls, plain)) and self._misplaces_text:
            raise ConversationError(
                "The chat template writes the text beside a call after that call's result.",
                f"Take that text out of the conversation, or {USE_ANOTHER_TEMPLATE}",
            )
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

    def dropped_thinking(self, message: Message) -> str:
        """Returns a last reply's thinking in its tags, if the template writes it only beside calls.

        The model thinks before its answer all the same. For any other reply this returns "".
        """
        thinking = thinking_of(message).strip()
        if not thinking or "tool_calls" in message or self._frame_beside_calls is None:
            return ""
        return thinking.join(self._frame_beside_calls)

    @functools.cached_property
    def _frame_beside_calls(self) -> tuple[str, str] | None:
        """The text on both sides of a call's thinking, if the template shows no other thinking."""
        field = self._thinking_field
        if field is None or _MARK in self._try_reply({"content": "b", field: _MARK}):
            return None
        opening, closing = map(re.escape, self.thinking_tags)
        text = self._try_reply({**_probe_call({}), field: _MARK})
        frame = re.search(rf"({opening}\s*){_MARK}(\s*{closing})", text)
        return (frame[1], frame[2]) if frame else None

    @functools.cached_property
    def thinking_switch(self) -> str:
        """The variable that turns thinking on and off, which DeepSeek-V3.1 calls `thinking`."""
        if self.reads("thinking") and not self.reads("enable_thinking"):
            with suppress(InputError):
                on = self._run_jinja([_PROBE_QUESTION], None, True, thinking=True)
                if on != self._run_jinja([_PROBE_QUESTION], None, True, thinking=False):
                    return "thinking"
        return "enable_thinking"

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
        """Returns the prompt from its last block of thinking on if that is open, or else "".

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
        opening, closing = self.thinking_tags
        _, tag, rest = text.rpartition(_MARK)[2].rpartition(opening)
        return tag + rest if tag and closing not in rest else ""

    def folds_system_message(self, messages: Sequence[Message]) -> bool:
        """Returns whether rendering moves a system message into a user turn."""
        plain = with_text_content(messages, self.part_separator)
        foldable = plain[self._fit(plain, None, open_reply=not is_continued(plain)).fold_start :]
        return any(message["role"] == "system" for message in foldable)

    @functools.cached_property
    def supports_tools(self) -> bool:
        """Whether the tools on offer affect the text."""
        return self._shows_tools(self._run_jinja)

    @functools.cached_property
    def _example_call(self) -> str:
        """A call as the template writes it, if it writes calls and yet shows no tools, or else "".

        DeepSeek's templates leave it to the system message to describe the tools.
        """
        if self.text is None or self._shows_tools(self._run_as_given):
            return ""
        arguments: object = {"parameter": "value"}
        arguments = json.dumps(arguments) if self._takes_arguments_as_text else arguments
        call = self._try_reply(_probe_call(arguments, "tool_name"))
        before, _, after = self._try_reply({"content": _MARK}).partition(_MARK)
        is_written = "tool_name" in call and call.startswith(before)
        return call.removeprefix(before).removesuffix(after).strip() if is_written else ""

    def _shows_tools(self, run: Callable[[list[Message], Tools, bool], str]) -> bool:
        texts = set()
        for name in ("a", "b"):
            parameters = {"type": "object", "properties": {}}
            function = {"name": name, "description": "A probe.", "parameters": parameters}
            tools = [{"type": "function", "function": function}]
            texts.add(run([_PROBE_QUESTION], tools, True))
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

    @functools.cached_property
    def _names_calls_by_id(self) -> bool:
        """Whether the template writes a call's id in place of its tool's name, as Kimi's do."""
        text = self._try_reply(_probe_call({}, _MARK))
        return _PROBE_ID in text and _MARK not in text

    @functools.cached_property
    def writes_text_after_calls(self) -> bool:
        """Whether the template writes a message's text after its calls, as Gemma 4's does."""
        text = self._try_reply({**_probe_call({}, "probe0name"), "content": _MARK})
        return 0 <= text.find("probe0name") < text.find(_MARK)

    @functools.cached_property
    def _joins_replies(self) -> bool:
        """Whether a message of text and a message of calls are written as one turn."""
        both = self._try_reply({"content": _MARK}, _probe_call({}))
        return _MARK in both and both.replace(_MARK, "") == self._try_reply(_probe_call({}))

    @functools.cached_property
    def _misplaces_text(self) -> bool:
        """Whether the text beside a call ends up after its result, as in Gemma 4's first ones."""
        result = {"role": "tool", "tool_call_id": _PROBE_ID, "content": "probe0result"}
        text = self._try_reply({**_probe_call({}), "content": _MARK}, result)
        return 0 <= text.find("probe0result") < text.find(_MARK) and not self._joins_replies

    def _try_reply(self, *replies: Mapping[str, object]) -> str:
        """Returns the text of a made-up question and reply, or "" if the template refuses them."""
        messages: list[Any] = [_PROBE_QUESTION, *({"role": "assistant", **one} for one in replies)]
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
        opening, closing = self.thinking_tags
        opens_thinking = last["content"].lstrip().startswith(opening)
        if earlier and (opens_thinking or closing in last["content"]):
            # Templates move or drop a message's thinking, so it is written as if just sampled.
            text = self._render_folded(earlier, tools, open_reply=True)
            if opens_thinking and text.rstrip().endswith(opening):
                return text.rstrip().removesuffix(opening)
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
        adapted = adapting.with_call_ids(list(map(self.with_own_thinking, messages)))
        adapted = adapting.fold_system_messages(adapted, fold_start)
        if not any("tool_calls" in message or message["role"] == "tool" for message in adapted):
            return adapted
        if self._takes_arguments_as_text:
            adapted = list(map(adapting.with_arguments_as_text, adapted))
        if self._names_calls_by_id:
            adapted = adapting.with_names_in_ids(adapted)
        if self.writes_text_after_calls and self._joins_replies:
            adapted = adapting.with_text_before_calls(adapted)
        return adapted

    def _run_jinja(
        self, messages: list[Message], tools: Tools, open_reply: bool, **variables: object
    ) -> str:
        """Returns the template's text, with the tools in the system message if they go there."""
        if tools and self._example_call:
            own_variables = messages[0].get(TEMPLATE_ARGS, {})
            messages = adapting.with_tools_listed(messages, tools, self._example_call)
            messages[0][TEMPLATE_ARGS] = own_variables
        return self._run_as_given(messages, tools, open_reply, **variables)

    def _run_as_given(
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


def _probe_call(arguments: object, name: str = "a") -> Mapping[str, object]:
    function = {"name": name, "arguments": arguments}
    call = {"id": _PROBE_ID, "type": "function", "function": function}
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


def _raw_text(messages: list[Message]) -> str:
    """Joins the messages without a template."""
    parts: list[str] = []
    for message in messages:
        # A reply continues its prompt directly, as it did when it was sampled.
        if parts and message["role"] != "assistant":
            parts.append("\n\n")
        parts.append(message["content"])
    return "".join(parts)
