"""Turns given conversations into sequences for supervised fine-tuning.

Each reply is trained in exactly the context that sampling would give it. Replies share one sequence
for as long as the template keeps earlier ones as they were written. A template that drops the
thinking of earlier turns therefore gives several sequences.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slicerl.chat.conversation import Chat
from slicerl.chat.coverage import USE_ANOTHER_TEMPLATE, GivenText, MarkedConversation
from slicerl.chat.messages import (
    CLOSING,
    END_THINK,
    OPENING,
    TEMPLATE_ARGS,
    ConversationError,
    is_continued,
    thinking_of,
    with_text_content,
)
from slicerl.chat.template import Tools
from slicerl.chat.tool_calls import ToolCall
from slicerl.errors import InputError
from slicerl.types import Example, Message

_THINKING_TAG = re.compile(f"{OPENING.pattern}|{CLOSING.pattern}")
_EMPTY_THINKING = re.compile(rf"(?:{OPENING.pattern})\s*+(?:{CLOSING.pattern})\s*+\Z")
_PROBE = "probe0reply"
_QUESTION: Message = {"role": "user", "content": "a"}
_RESULT: Message = {"role": "tool", "content": "b"}
# The names of fields with which other trainers choose what to learn, such as `train_detail`.
_TRAINING_MARK = re.compile(r"(^|_)(train(ing)?|loss|masks?|learn|weights)(_|$)|_weight$")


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
    """Turns conversations into fine-tuning examples: token ids, and which of them to train on.

    Unless it `is_strict`, it takes an empty reply, and one of which the template loses a piece.
    """

    def __init__(self, chat: Chat, *, is_strict: bool = True) -> None:
        self._chat = chat
        self._is_strict = is_strict
        longest_first = sorted(chat.stop_tokens, key=len, reverse=True)
        self._stop_pattern = re.compile("|".join(map(re.escape, longest_first)))
        answer: Message = {"role": "assistant", "content": _PROBE}
        written = self._stop_pattern.search(self._after_probe(answer))
        # GLM ends a reply only by opening the next turn.
        written = written or self._stop_pattern.match(self._after_probe(answer, _QUESTION).lstrip())
        self.written_end: str | None = written[0] if written else None
        """The stop token with which the template ends a reply, if it writes one."""
        eos = chat.tokenizer.eos_token
        usual = eos if eos in chat.stop_tokens else longest_first[0]
        self._end_of_turn = self.written_end or usual

    def encode_conversation(
        self, messages: Sequence[Message], tools: Tools, start: int = 1
    ) -> tuple[Example, ...]:
        """Returns the examples that train on the assistant's replies from index `start` on."""
        messages = with_text_content(messages, self._chat.template.part_separator)
        turns = []
        for index in reply_positions(messages, start):
            if is_continued(messages[:index]):
                cause = "The assistant has two messages in a row, which no model would write."
                raise ConversationError(cause, "Join them into one.")
            turns.append(self._whole_turn(messages[:index], messages[index], tools))
        if not turns:
            raise ConversationError(
                "There is no reply of the assistant to learn.",
                "End the conversation with one, or name its field in env.answer_field.",
            )
        return tuple(map(self._tokenize, self._sequences(turns)))

    def encode_reply(self, prompt: Sequence[Message], reply: Message, tools: Tools) -> Example:
        """Returns the example that trains on `reply` alone.

        If the prompt ends with a message of the assistant, the reply continues that message.
        """
        if not is_continued(prompt):
            (example,) = self.encode_conversation([*prompt, reply], tools, start=len(prompt))
            return example
        (reply,) = with_text_content([reply], self._chat.template.part_separator)
        if "tool_calls" in reply or thinking_of(reply) or not _is_learned(reply):
            cause = "The reply continues a prefill, and has tool calls, thinking or a weight of 0."
            raise ConversationError(cause, "Give it as plain text.")
        self._check_reply(reply)
        if self._is_strict:
            self._chat.template.check_whole(prompt, tools)
        context = self._chat.render(prompt, tools)
        return self._tokenize([_RenderedTurn(context, reply["content"] + self._end_of_turn)])

    def _whole_turn(self, before: list[Message], message: Message, tools: Tools) -> _RenderedTurn:
        """Returns a reply's turn, and refuses it if a piece of the reply or its prompt is lost."""
        self._check_reply(message)
        if not self._is_strict:
            return self._render_turn(before, message, tools)
        self._chat.template.check_whole(before, tools)
        turn = self._render_turn(before, message, tools)

        lost = []
        if "tool_calls" in message:
            marked = MarkedConversation([message])
            lost = marked.missing_from(self._render_turn(before, marked.messages[0], tools).reply)
        if thinking := thinking_of(message).strip():
            is_shown = self._chat.template.shows_thinking and _holds(turn.reply, thinking)
            lost += [] if is_shown else [GivenText("thinking", 0, "assistant")]
        if not _holds(turn.reply, message["content"]):
            lost.append(GivenText("text", 0, "assistant"))
        if lost:
            raise ConversationError(
                f"The chat template drops the {lost[0].kind} of message {len(before) + 1}, "
                "which is a reply to learn.",
                f"Take that out of the row, check model.template_args, or {USE_ANOTHER_TEMPLATE}",
            )
        return turn

    def _render_turn(
        self, before: Sequence[Message], message: Message, tools: Tools
    ) -> _RenderedTurn:
        template = self._chat.template
        opening, closing = template.thinking_tags
        message = template.with_own_thinking(message)
        content = message["content"]
        context = self._chat.render(before, tools)
        opened = self._chat.opened_thinking(before, tools)
        may_think = not _EMPTY_THINKING.search(context)
        if may_think and (dropped := template.dropped_thinking(message)):
            reply = dropped.removeprefix(opened) + content
            return _RenderedTurn(context, self._through_stop(reply), has_thinking=True)

        results = [_RESULT] if "tool_calls" in message and self._ends_call_at_result else []
        closed = self._chat.render([*before, message, *results], tools, open_reply=False)
        thinking, closing_tag, _ = content.partition(closing if closing in content else END_THINK)
        has_thinking = bool(closing_tag) or bool(thinking_of(message))
        reply = closed.removeprefix(context)
        # Nemotron Nano 2 opens a block before the last reply, whatever that holds.
        fits_opened = not opened or (closing in reply and not reply.lstrip().startswith(opening))
        if closed.startswith(context) and closing_tag in reply and fits_opened:
            return _RenderedTurn(context, self._through_stop(reply), has_thinking)

        # The template renders a finished turn differently from how the model would sample it
        # after `context`, for example without its thinking. So the reply is reconstructed.
        stem = context.removesuffix(opened)
        if not has_thinking and not closed.startswith(stem):
            stem = _EMPTY_THINKING.sub("", stem)  # Gemma 4 writes that block only in a prompt.
        alone: list[Message] = [_QUESTION | {TEMPLATE_ARGS: before[0].get(TEMPLATE_ARGS, {})}]
        if closed.startswith(stem):
            reply = closed.removeprefix(context if closed.startswith(context) else stem)
            reply = reply if closing_tag in reply else thinking + closing_tag + reply
        elif len(before) > 1 and self._chat.opened_thinking(alone, tools) == opened:
            # The reply makes the template rewrite earlier turns, so it is rendered without them.
            return replace(self._render_turn(alone, message, tools), context=context)
        elif not message.get("tool_calls"):
            reply = content
        else:
            raise ConversationError(
                "The chat template writes a call of a tool where no reply could have begun.",
                "Set model.chat_template to a file with another template.",
            )
        if opened and closing in reply:
            reply = reply.lstrip().removeprefix(opening).removeprefix(opened.removeprefix(opening))
        elif opened:
            reply = closing + "\n\n" * (closing == END_THINK) + reply
        return _RenderedTurn(context, self._through_stop(reply), has_thinking)

    @functools.cached_property
    def _ends_call_at_result(self) -> bool:
        """Whether the template writes a call, or its stop token, only once a result follows."""
        calls = [ToolCall(_PROBE, {}).in_message("probe0000")]
        call: Message = {"role": "assistant", "content": "", "tool_calls": calls}
        ends = self._stop_pattern.search
        return not ends(self._after_probe(call)) and bool(ends(self._after_probe(call, _RESULT)))

    def _after_probe(self, *messages: Message) -> str:
        """Returns the text after a made-up reply, which is the first of `messages`."""
        try:
            return self._chat.render([_QUESTION, *messages], open_reply=False).partition(_PROBE)[2]
        except InputError:  # A template may refuse a made-up conversation, and serve real ones.
            return ""

    def _check_reply(self, message: Message) -> None:
        """Refuses a reply that is empty, or that holds a stop token."""
        calls = message.get("tool_calls")
        if self._is_strict and not calls and not CLOSING.split(message["content"])[-1].strip():
            cause = "A reply of the assistant is empty, so the model would learn to say nothing."
            raise ConversationError(cause, 'Fill it in, or give it "weight": 0.')
        written = f"{message['content']} {thinking_of(message)} {calls}"
        if stop := self._stop_pattern.search(written):
            cause = f"A reply holds {stop[0]}, at which sampling would stop."
            raise ConversationError(cause, "Remove it: the end of each turn is added.")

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


def reply_positions(messages: Sequence[Message], start: int = 1) -> list[int]:
    """Returns the indices of the messages to train on, from `start` on.

    A greeting that opens the conversation answers nothing, so it is only context.
    """
    return [index for index in range(start, len(messages)) if _is_learned(messages[index])]


def _is_learned(message: Message) -> bool:
    """Returns whether a message is trained on, and refuses a mark that cannot be honoured."""
    if marks := [name for name in message if _TRAINING_MARK.search(str(name))]:
        raise ConversationError(
            f"A message has the field {marks[0]!r:.40}, which seems to say what to learn.",
            'Remove it. To keep a reply from being learned, give its message "weight": 0.',
        )
    is_reply = message["role"] == "assistant"
    weight = message.get("weight", is_reply)
    if weight not in (0, is_reply):
        raise ConversationError(
            f"A message of the role {message['role']} has the weight {weight!r:.40}.",
            "Give 0 or 1 to the assistant's messages, and 0 or none to the others.",
        )
    return bool(weight)


def _holds(rendered: str, text: str) -> bool:
    """Returns whether `text` is in `rendered`. Templates change spaces and tags of thinking."""
    squeezed = "".join(rendered.split())
    return all("".join(part.split()) in squeezed for part in _THINKING_TAG.split(text))
