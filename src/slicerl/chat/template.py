"""Turns messages into text with a Jinja chat template, and lets no message vanish on the way."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.types import Message

type Tools = Sequence[dict[str, Any]] | None

# Templates that print today's date would give a resumed run other prompts.
_DATE = "2025-01-01"
_RESERVED = (
    "messages",
    "conversations",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
)
_OTHER_TEMPLATE = "set model.chat_template to a file with another template."


class Template:
    """`text` is the Jinja, or None for raw text. `tool_text` is used in its place when there are tools."""

    def __init__(
        self,
        text: str | None,
        tool_text: str | None,
        special_tokens: Mapping[str, Any],
        config: ModelConfig,
    ) -> None:
        if reserved := [name for name in _RESERVED if name in config.template_args]:
            raise InputError(
                f"model.template_args sets {reserved[0]}, which the run itself sets.", "Remove it."
            )
        date = str(config.template_args.get("strftime_now", _DATE))
        try:
            now = datetime.fromisoformat(date)
        except ValueError:
            raise InputError(
                f"model.template_args has strftime_now = {date}.", f"Give a date, as {_DATE}."
            ) from None
        self.text = text
        self._tool_text = tool_text or text
        self._variables = {**special_tokens, **config.template_args, "strftime_now": now.strftime}
        self._kept_systems: dict[tuple[bool, tuple[str, ...]], int] = {}
        self._supports_tools: bool | None = None

    def render(
        self, messages: Sequence[Message], tools: Tools = None, *, open_reply: bool = True
    ) -> str:
        """With `open_reply`, the text ends where the model's next reply begins."""
        plain = _as_text(messages)
        if tools and not self.supports_tools:
            raise InputError(
                "The task offers tools, but the chat template does not show them.",
                f"Drop the tools, or {_OTHER_TEMPLATE}",
            )
        return self._run(_fold(plain, self._kept(plain, tools)), tools, open_reply)

    def folds(self, messages: Sequence[Message]) -> bool:
        """Whether a system message of this conversation is moved into a user turn."""
        plain = _as_text(messages)
        return any(message["role"] == "system" for message in plain[self._kept(plain, None) :])

    @property
    def supports_tools(self) -> bool:
        if self._supports_tools is None:
            probe = [{"role": "user", "content": "a"}]
            function = {
                "description": "A probe.",
                "parameters": {"type": "object", "properties": {}},
            }
            tools = [
                {"type": "function", "function": {"name": name, **function}} for name in ("a", "b")
            ]
            self._supports_tools = len({self._run(probe, [tool], True) for tool in tools}) == 2
        return self._supports_tools

    def writes_bos(self) -> bool:
        """Whether the text starts with the variable `bos_token`, rather than with a marker that happens to equal it."""
        return (
            self._run([{"role": "user", "content": "a"}], None, True, bos_token="\0")
            .lstrip()
            .startswith("\0")
        )

    def _kept(self, messages: list[Message], tools: Tools) -> int:
        """The position from which system messages are folded. It is found once for each order of roles."""
        roles = tuple(message["role"] for message in messages)
        key = bool(tools), roles
        if key not in self._kept_systems:
            # Many templates take a system message only at the start, and some take none.
            *tries, kept = (len(roles), 1, 0) if "system" in roles else (len(roles),)
            for attempt in tries:
                try:
                    if all(
                        self._shows(messages, tools, attempt, i)
                        for i, r in enumerate(roles)
                        if r == "system"
                    ):
                        kept = attempt
                        break
                except InputError:
                    continue
            if not self._shows(messages, tools, kept, len(roles) - 1):
                raise InputError(
                    f"The chat template drops the last message, whose role is {roles[-1]!r}.",
                    f"Use a role that the template knows, or {_OTHER_TEMPLATE}",
                )
            self._kept_systems[key] = kept
        return self._kept_systems[key]

    def _shows(self, messages: list[Message], tools: Tools, kept: int, index: int) -> bool:
        """Whether a message affects the text. Searching for it would be fooled by escaping, or by equal words."""
        texts = set()
        for content in ("a", "b"):
            probe = [
                *messages[:index],
                {**messages[index], "content": content},
                *messages[index + 1 :],
            ]
            texts.add(self._run(_fold(probe, kept), tools, True))
        return len(texts) == 2

    def _run(
        self, messages: list[Message], tools: Tools, open_reply: bool, **variables: Any
    ) -> str:
        if self.text is None:
            # A reply continues its prompt directly, as it did when it was sampled.
            gaps = [
                "\n\n" if i and message["role"] != "assistant" else ""
                for i, message in enumerate(messages)
            ]
            return "".join(
                gap + message["content"] for gap, message in zip(gaps, messages, strict=True)
            )
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = render_jinja_template(
                [messages],
                tools=list(tools) if tools else None,
                chat_template=self._tool_text if tools else self.text,
                add_generation_prompt=open_reply,
                **self._variables | variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            line = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
            roles = ", ".join(message["role"] for message in messages[:8])
            raise InputError(
                f"The chat template fails{line} on a conversation with the roles {roles}: {error}",
                f"Give it messages that it accepts, or {_OTHER_TEMPLATE}",
            ) from error
        return texts[0]


def text_of(message: Message) -> str:
    """A message's text. Most templates would print a list of parts as Python prints a list."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message.get("tool_calls"):
        return ""
    if isinstance(content, list) and all(
        isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
    ):
        return "".join(part["text"] for part in content)
    raise InputError(
        f"A message's content is not text: {message!r:.200}",
        'Give each message a "content" of text.',
    )


def _as_text(messages: Sequence[Message]) -> list[Message]:
    if not messages or not all(
        isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages
    ):
        raise InputError(
            f"This is not a conversation: {messages!r:.200}",
            'Give a list such as [{"role": "user", "content": "Hi"}].',
        )
    return [{**message, "content": text_of(message)} for message in messages]


def _fold(messages: list[Message], kept: int) -> list[Message]:
    """Moves each system message from position `kept` on into the user turn next to it, or makes it one."""
    folded: list[Message] = messages[:kept]
    moved = False
    for message in messages[kept:]:
        system = message["role"] == "system"
        if (
            folded
            and folded[-1]["role"] == "user"
            and (system or (moved and message["role"] == "user"))
        ):
            folded[-1] = {
                **folded[-1],
                "content": f"{folded[-1]['content']}\n\n{message['content']}",
            }
        else:
            folded.append({**message, "role": "user"} if system else message)
        moved = system
    return folded
