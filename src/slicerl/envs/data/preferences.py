"""Reads preference pairs in TRL's shapes, of which some leave the prompt implicit."""

import os
import re
from collections.abc import Mapping
from typing import Any

from slicerl.envs.data.fields import PAIRS, Fields, missing_field, normalize_name
from slicerl.envs.data.prompts import holds_messages, to_messages
from slicerl.errors import InputError
from slicerl.types import Message

SIDES = ("chosen", "rejected")
PROMPT = "prompt"
_MEDIA_COLUMNS = ("image", "images")
_LAST_WORD = re.compile(r"\s\S*\Z")
_NAME_THE_PROMPT = f"Give the row a field {PROMPT!r}, or name its field in env.prompt_field."


class SharedStart(str):
    """A prompt that was found as the start of two texts."""


def with_explicit_prompt(fields: Mapping[str, object], name: str, where: str) -> Fields:
    """Returns a pair's row with its prompt in the field `name`, and only replies in the two sides.

    A side may be a whole text or conversation. The prompt is then what both sides start with.
    """
    row = Fields(fields)
    chosen, rejected = sides_of(row, where)
    # Many datasets of pairs have the name that other tasks have by default.
    prompt = row.get(name, row.get("question") if name == PROMPT else None)
    if isinstance(prompt, str) and not prompt.strip():
        prompt = None
    if holds_messages(chosen) and holds_messages(rejected):
        prompt, chosen, rejected = _split_conversations(prompt, chosen, rejected, where)
    elif prompt is None:
        prompt, chosen, rejected = _split_texts(chosen, rejected, where)
    own = dict(zip((name, *SIDES), (prompt, chosen, rejected), strict=True))
    replaced = set(map(normalize_name, own))
    return Fields({key: row[key] for key in row if normalize_name(key) not in replaced} | own)


def sides_of(row: Fields, where: str) -> list[Any]:
    """Returns a row's chosen and rejected side as they were given."""
    if media := [name for name in _MEDIA_COLUMNS if row.get(name) not in (None, "", [])]:
        cause = f"{where}: the column {media[0]!r} holds images, which the model cannot be shown."
        raise InputError(cause, "Remove the row, or the column.")
    sides = [row.get(side) for side in SIDES]
    for side, value in zip(SIDES, sides, strict=True):
        if side not in row:
            raise missing_field(where, side, PAIRS, row)
        is_text = isinstance(value, str | int | float) and value == value  # NaN is a table's blank.
        if not is_text and not holds_messages(value):
            cause = f"{where}: the field {side!r} is {value!r:.60}."
            raise InputError(cause, "Give it as text, or as messages.")
    return sides


def _split_conversations(
    prompt: object, chosen: object, rejected: object, where: str
) -> tuple[object, object, object]:
    first, second = (
        to_messages([side] if isinstance(side, Mapping) else side, where)
        for side in (chosen, rejected)
    )
    if prompt is not None:
        asked = to_messages(prompt, where)
        if not (_repeats(first, asked) and _repeats(second, asked)):
            if first[0]["role"] == second[0]["role"] == "assistant":
                return prompt, first, second
            if asked[-1]["role"] == "user":  # The sides would ask once more.
                raise InputError(
                    f"{where}: the sides are whole conversations, and the prompt is not in them.",
                    "Remove the prompt, or give only the replies as chosen and rejected.",
                )
            first, second = asked + first, asked + second

    shared = 0
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one["role"] == other["role"] == "assistant":
            shared = index
        if one != other:
            break
    if not shared:
        raise InputError(
            f"{where}: chosen and rejected do not start with the same prompt.",
            f"Let them differ only from a reply of the assistant on. {_NAME_THE_PROMPT}",
        )
    return first[:shared], first[shared:], second[shared:]


def _repeats(side: list[Message], prompt: list[Message]) -> bool:
    """Returns whether a side holds each message of the prompt, as UltraFeedback's sides do."""
    held = [{**message, "content": message["content"].strip()} for message in side]
    return all({**message, "content": message["content"].strip()} in held for message in prompt)


def _split_texts(chosen: object, rejected: object, where: str) -> tuple[str, str, str]:
    if holds_messages(chosen) or holds_messages(rejected):
        cause = f"{where}: there is no prompt, and only one of chosen and rejected is messages."
        raise InputError(cause, f"Give both in the same form. {_NAME_THE_PROMPT}")
    first, second = str(chosen), str(rejected)
    prompt = os.path.commonprefix([first, second])  # noqa: RUF071 (these are no paths)
    # A cut inside a word would give the model tokens that it never meets.
    if word := _LAST_WORD.search(prompt):
        prompt = prompt[: word.start()]
    if not prompt.strip():
        cause = f"{where}: there is no prompt, and chosen and rejected do not start alike."
        raise InputError(cause, _NAME_THE_PROMPT)
    return SharedStart(prompt), first.removeprefix(prompt), second.removeprefix(prompt)
