"""Turns an episode's completions into the conversations that people and reward functions read.

An agent may drop a reply from its history, play several roles or ask for several choices. Each of
those replies is trained, so each appears in exactly one of the episode's transcripts.
"""

from collections.abc import Sequence

from slicerl.chat.messages import is_continued, prefill, with_reply
from slicerl.rollout.completions import Completion
from slicerl.types import Message


def transcripts(completions: Sequence[Completion]) -> list["Transcript"]:
    """Returns conversations that together show every completion.

    The newest reply's conversation comes first, and then the others from the oldest on.
    """
    found: list[Transcript] = []
    for completion in reversed(completions):
        if not any(transcript.take(completion) for transcript in found):
            found.append(Transcript(completion))
    return found[:1] + found[:0:-1]


def parsed_transcript(completions: Sequence[Completion]) -> list[Message]:
    """Returns the newest reply's conversation, in which replies with calls have `tool_calls`."""
    return transcripts(completions)[0].messages(with_calls=True)


class Transcript:
    """The conversation of one reply, and the earlier replies that it shows."""

    def __init__(self, last: Completion) -> None:
        self._last = last
        self._earlier: dict[tuple[int, int], Completion] = {}
        """By the index of their message, and by where in its text they begin."""

    def take(self, earlier: Completion) -> bool:
        """Notes that this conversation shows an earlier reply, and returns whether it does."""
        index = _index(earlier)
        place = index, len(prefill(earlier.request.messages))
        if place in self._earlier or not self._holds(earlier, index):
            return False
        self._earlier[place] = earlier
        return True

    def indices(self) -> dict[Completion, int]:
        """Returns the index of the message of each reply that it shows."""
        return {one: _index(one) for one in (*self._earlier.values(), self._last)}

    def messages(self, with_calls: bool) -> list[Message]:
        last = self._last
        messages = with_reply(last.request.messages, last.text)
        if _has_fields(last, with_calls):
            messages[-1] = last.message
        for (index, _), earlier in self._earlier.items():
            if index >= len(last.request.messages) or earlier.request.raw is not None:
                continue
            # The client may have dropped a part of what was sampled, such as the thinking.
            sent_back = messages[index]
            if sent_back.get("tool_calls") and earlier.has_calls_of(sent_back):
                messages[index] = {**earlier.message, "tool_calls": sent_back["tool_calls"]}
            elif _has_fields(earlier, with_calls) and earlier.is_sent_back_in(
                last.request.messages
            ):
                messages[index] = earlier.message
        return messages

    def _holds(self, earlier: Completion, index: int) -> bool:
        given = self._last.request.messages
        *before, reply = with_reply(earlier.request.messages, earlier.text)
        if earlier.request.raw is not None:
            written = before[0]["content"] + earlier.text
            return self._last.request.raw is not None and given[0]["content"].startswith(written)
        if earlier.is_sent_back_in(given):
            return True
        # The reply may have been continued, or the client may have added to it.
        is_in_place = index < len(given) and given[:index] == before
        return is_in_place and given[index]["content"].startswith(reply["content"])


def _index(completion: Completion) -> int:
    """Returns the index of a reply's message in its conversation."""
    messages = completion.request.messages
    return len(messages) - is_continued(messages)


def _has_fields(completion: Completion, with_calls: bool) -> bool:
    """Returns whether a reply is shown with its calls and thinking apart from its content."""
    said = completion.said
    if completion.request.is_parsed:
        return bool(said.calls or said.thinking)
    return with_calls and bool(said.calls)
