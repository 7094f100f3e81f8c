"""The tags that thinking stands between."""

import re

OPENING = re.compile(r"<think(?:ing)?>|\[THINK\]")
CLOSING = re.compile(r"</think(?:ing)?>|\[/THINK\]")


def split_thinking(text: str) -> tuple[str | None, str]:
    """The block of thinking that the text begins with, if it does, and the rest."""
    opening = OPENING.match(text.lstrip())
    if opening is None:
        return None, text
    thinking, *rest = CLOSING.split(text.lstrip()[opening.end() :], maxsplit=1)
    return thinking.strip(), "".join(rest).lstrip()


# Part: Tells a reply's thinking from what it says.


def is_still_thinking(reply: str) -> bool:
    """Whether the reply ends inside a block of thinking."""
    return bool(OPENING.search(CLOSING.split(reply)[-1]))


def after_thinking(reply: str) -> str:
    """What follows the last block of thinking. A reply that is still thinking has said nothing."""
    return "" if is_still_thinking(reply) else CLOSING.split(reply)[-1]
