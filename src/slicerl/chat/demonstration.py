"""Turns given conversations into sequences for supervised fine-tuning.

Each reply is trained in exactly the context that sampling would give it. Replies share one sequence
for as long as the template keeps earlier ones as they were written. A template that drops the
thinking of earlier turns therefore gives several sequences.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slicerl.chat.conversation import Chat
from slicerl.chat.messages import END_THINK, THINK, THINKING_FIELDS, is_continued, text_of
from slicerl.chat.template import Tools
from slicerl.errors import InputError
from slicerl.types import Example, Message


@dataclass(frozen=True)
class _RenderedTurn:
    """The text of one reply, and of the prompt from which the model would sample it."""

    context: str
    reply: str
    """The reply, including the stop token that ends its turn."""
    has_thinking: bool = False

    @property
    def text(self) -> str:
        return self.context + self.reply


class DemonstrationEncoder:
    """Turns conversations into fine-tuning examples: token ids, and which of them to train on."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        longest_first = sorted(chat.stop_tokens, key=len, reverse=True)
        self._stop_pattern = re.compile("|".join(map(re.escape, longest_first)))
        probe = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "probe0reply"}]
        try:
            closing = chat.render(probe, open_reply=False).partition("probe0reply")[2]
        except InputError:  # A template may refuse a made-up conversation, and serve real ones.
            closing = ""
        written = self._stop_pattern.search(closing)
        self.written_end: str | None = written[0] if written else None
        """The stop token with which the template ends a reply, if it writes one."""
        eos = chat.tokenizer.eos_token
        usual = eos if eos in chat.stop_tokens else longest_first[0]
        self._end_of_turn = self.written_end or usual

    def encode_conversation(self, messages: Sequence[Message], tools: Tools) -> tuple[Example, ...]:
        """Returns the examples that train on every reply of the assistant."""
        turns = []
        for index in reply_positions(messages):
            if is_continued(messages[:index]):
                cause = "The assistant has two messages in a row, which no model would write."
                raise InputError(cause, "Join them into one.")
            turns.append(self._render_turn(messages[:index], messages[index], tools))
        if not turns:
            raise InputError(
                "There is no reply of the assistant to learn.",
                "End the conversation with one, or name its field in env.answer_field.",
            )
        return tuple(map(self._tokenize, self._sequences(turns)))

    def encode_reply(self, prompt: Sequence[Message], reply: Message, tools: Tools) -> Example:
        """Returns the example that trains on `reply` alone.

        If the prompt ends with a message of the assistant, the reply continues that message.
        """
        if not is_continued(prompt):
            return self._tokenize([self._render_turn(prompt, reply, tools)])
        written = self._reply_text(reply)
        context = self._chat.render(prompt, tools)
        return self._tokenize([_RenderedTurn(context, written + self._end_of_turn)])

    def _render_turn(
        self, before: Sequence[Message], message: Message, tools: Tools
    ) -> _RenderedTurn:
        content = self._reply_text(message)
        context = self._chat.render(before, tools)
        closed = self._chat.render([*before, message], tools, open_reply=False)
        thinking, closing_tag, _ = content.partition(END_THINK)
        has_thinking = bool(closing_tag) or any(message.get(field) for field in THINKING_FIELDS)
        reply = closed.removeprefix(context)
        if closed.startswith(context) and closing_tag in reply:
            return _RenderedTurn(context, self._through_stop(reply), has_thinking)

        # The template renders a finished turn differently from how the model would sample it
        # after `context`, for example without its thinking. So the reply is reconstructed.
        opened = self._chat.opened_thinking(before, tools)
        stem = context.removesuffix(opened)
        if closed.startswith(stem):
            reply = closed.removeprefix(stem)
            reply = reply if closing_tag in reply else thinking + closing_tag + reply
        elif not message.get("tool_calls"):
            reply = content
        else:
            raise InputError(
                "The chat template writes a call of a tool where no reply could have begun.",
                "Set model.chat_template to a file with another template.",
            )
        if opened and END_THINK in reply:
            reply = reply.lstrip().removeprefix(THINK).removeprefix(opened.removeprefix(THINK))
        elif opened:
            reply = f"{END_THINK}\n\n{reply}"
        return _RenderedTurn(context, self._through_stop(reply), has_thinking)

    def _reply_text(self, message: Message) -> str:
        """Returns a reply's content, and refuses one that holds a stop token."""
        content = text_of(message, self._chat.template.part_separator)
        if stop := self._stop_pattern.search(content):
            cause = f"A reply holds {stop[0]}, at which sampling would stop."
            raise InputError(cause, "Remove it: the end of each turn is added.")
        return content

    def _through_stop(self, text: str) -> str:
        """Returns `text` up to and including its first stop token, which is added if missing."""
        stop = self._stop_pattern.search(text)
        return text[: stop.end()] if stop else text + self._end_of_turn

    def _sequences(self, turns: list[_RenderedTurn]) -> list[list[_RenderedTurn]]:
        """Groups the turns, so that each group's last text holds all its turns unchanged."""
        sequences = [[turns[0]]]
        for turn in turns[1:]:
            sequence = sequences[-1]
            sequence[-1] = self._as_in_later_context(sequence[-1], turn.context)
            if turn.context.startswith(sequence[-1].text):
                sequence.append(turn)
            else:
                sequences.append([turn])
        return sequences

    def _as_in_later_context(self, turn: _RenderedTurn, later: str) -> _RenderedTurn:
        """Returns the turn as the `later` prompt shows it, if that loses no thinking.

        Some templates give only the last turn an empty block of thinking. That difference alone
        should not start a new sequence.
        """
        if turn.has_thinking or not later.startswith(turn.context):
            return turn
        kept = self._through_stop(later.removeprefix(turn.context))
        return replace(turn, reply=kept) if turn.reply.endswith(kept) else turn

    def _tokenize(self, sequence: list[_RenderedTurn]) -> Example:
        """Tokenizes one sequence. As in sampling, no token spans a context and its reply."""
        tokens: list[int] = []
        trained: list[bool] = []
        position = 0
        for turn in sequence:
            if tokens:
                context = self._chat.tokenize_continuation(
                    turn.context[position:], after_ids=tokens[-1:]
                )
            else:
                context = self._chat.encode_raw(turn.context)
            stop = self._stop_pattern.search(turn.reply)
            assert stop
            reply = self._chat.tokenize_continuation(turn.reply[: stop.start()])
            reply.append(self._chat.stop_tokens[stop[0]])
            tokens += context + reply
            trained += [False] * len(context) + [True] * len(reply)
            position = len(turn.text)
        return Example(np.array(tokens, np.int32), np.array(trained))


def reply_positions(messages: Sequence[Message]) -> list[int]:
    """Returns the indices of the messages to train on: those of the assistant.

    A greeting that opens the conversation answers nothing, so it is only context.
    """
    return [index for index in range(1, len(messages)) if messages[index]["role"] == "assistant"]
