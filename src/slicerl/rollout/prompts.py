"""The ids for a question. Where it sends back an earlier reply, they continue the sampled ones."""

import contextlib
import dataclasses
from collections.abc import Sequence

from slicerl.chat import Chat, is_continued
from slicerl.chat.conversation import ids_after_calls
from slicerl.chat.messages import text_of
from slicerl.chat.thinking import CLOSING
from slicerl.errors import InputError
from slicerl.rollout.questions import Answer, Prompt, Question
from slicerl.types import Message


def make_prompt(chat: Chat, question: Question, earlier: Sequence[Answer]) -> Prompt:
    if question.raw is not None:
        return _raw_prompt(chat, question, earlier)
    comparable = [
        answer
        for answer in earlier
        if answer.question.raw is None and answer.question.tools == question.tools
    ]
    parent = _parent(question, comparable)
    prompt = _continued(chat, question, parent) if parent else None
    if prompt is None:
        messages = _for_template(chat, question, question.messages)
        if comparable and not parent:  # Its text may still go on from the last reply.
            ids = _extend(chat, comparable[-1], messages)
        else:
            ids = chat.encode(messages, question.tools)
        prompt = Prompt(ids=ids, messages=messages, parent=parent)
    opening = chat.opened_thinking(prompt.messages, question.tools)
    prompt = dataclasses.replace(prompt, opening=opening)
    return _forcing_a_call(chat, question, prompt) if question.must_call else prompt


def _parent(question: Question, earlier: Sequence[Answer]) -> Answer | None:
    """The last reply in the conversation. Of equal ones, that with the same ids, or the newest."""

    def closeness(answer: Answer) -> tuple[int, bool]:
        position = len(answer.question.messages)
        calls = question.messages[position].get("tool_calls") or ()
        return position, tuple(call.get("id") for call in calls) == answer.call_ids

    sent_back = [answer for answer in reversed(earlier) if _is_sent_back(answer, question.messages)]
    return max(sent_back, key=closeness, default=None)


def _is_sent_back(answer: Answer, messages: list[Message]) -> bool:
    before = answer.question.messages
    if len(messages) <= len(before) or messages[: len(before)] != before or is_continued(before):
        return False
    message = messages[len(before)]
    if message.get("role") != "assistant":
        return False
    text = text_of(message)
    if calls := message.get("tool_calls"):
        functions = [call.get("function") for call in calls]
        is_same = functions == [vars(call) for call in answer.said.calls]
        return is_same and text.strip() in ("", answer.said.content.strip())
    if answer.question.is_parsed and not answer.said.calls:
        return text.strip() in (answer.said.content.strip(), answer.text.strip())
    return text == answer.text


def _continued(chat: Chat, question: Question, parent: Answer) -> Prompt | None:
    """With the reply as it was sampled, and the thinking that a client may have dropped.

    None if the template rewrites what the model saw.
    """
    position = len(parent.question.messages)
    sent_back, *new = question.messages[position:]
    new = _for_template(chat, question, new)
    before = parent.prompt.messages
    as_text = {"role": "assistant", "content": parent.text}
    if not sent_back.get("tool_calls"):
        messages = [*before, as_text if question.is_parsed else sent_back, *new]
        ids = _extend(chat, parent, messages)
        is_whole = parent.turn.is_continued_by(ids) or not question.is_parsed
        return Prompt(ids=ids, messages=messages, parent=parent) if is_whole else None

    as_calls = {**parent.message, "tool_calls": sent_back["tool_calls"]}
    _, stop = chat.split_stop(parent.turn.reply.tokens)
    form = chat.call_form
    for reply in [form.for_template(as_calls), as_text] if form.is_written else [as_text]:
        messages = [*before, reply, *new]
        # Llama 3's template, for one, refuses two calls in a message.
        with contextlib.suppress(InputError):
            rest = ids_after_calls(
                chat, before, messages, question.tools, parent.said, has_stopped=bool(stop)
            )
            if rest is None:
                return None
            return Prompt(ids=parent.turn.tokens + rest, messages=messages, parent=parent)
    return None


def _extend(chat: Chat, answer: Answer, messages: list[Message]) -> list[int]:
    tools = answer.question.tools
    if answer.prompt.forced:
        return chat.encode(messages, tools)
    turn = answer.turn
    return chat.extend(turn.prompt, answer.prompt.messages, turn.reply.tokens, messages, tools)


def _for_template(chat: Chat, question: Question, messages: list[Message]) -> list[Message]:
    return list(map(chat.call_form.for_template, messages)) if question.is_parsed else messages


def _forcing_a_call(chat: Chat, question: Question, prompt: Prompt) -> Prompt:
    """The start of the call is given, not sampled, so what is sampled has its true log-probs."""
    if is_continued(question.messages):
        raise InputError(
            "tool_choice asks for a call, and the last message asks to be continued.",
            "Leave out one of the two.",
        )
    form = chat.call_form
    forced = form.before_name
    if prompt.opening and not CLOSING.search(forced):
        forced = f"</think>{forced}"
    if question.forced_name:
        forced += question.forced_name + form.after_name
    return dataclasses.replace(prompt, ids=prompt.ids + chat.tokenize_within(forced), forced=forced)


def _raw_prompt(chat: Chat, question: Question, earlier: Sequence[Answer]) -> Prompt:
    text = question.raw
    if not isinstance(text, str):
        assert text is not None
        if not all(0 <= token < chat.vocab_size for token in text):
            cause = "The prompt holds an id that is no token of the model."
            raise InputError(cause, f"Give ids from 0 to {chat.vocab_size - 1}.")
        return Prompt(ids=text, messages=question.messages)
    for answer in reversed(earlier):
        if not isinstance(answer.question.raw, str):
            continue
        body, _ = chat.split_stop(answer.turn.reply.tokens)
        written = answer.question.raw + chat.spell_within(body)
        if body and text.startswith(written):
            ids = answer.turn.prompt + body + chat.tokenize_within(text.removeprefix(written))
            return Prompt(ids=ids, messages=question.messages, parent=answer)
    return Prompt(ids=chat.encode_raw(text), messages=question.messages)
