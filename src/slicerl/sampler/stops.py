"""Finds the token at which a reply's text first holds a stop string."""

from collections.abc import Callable, Sequence

type Spell = Callable[[Sequence[int]], str]

_LONGEST_CHARACTER = 4


def stop_length(tokens: list[int], known: int, stops: Sequence[str], spell: Spell) -> int | None:
    """How many tokens it takes to complete one. The first `known` tokens hold none."""
    # A token has at least one byte, so no more than this can be part of a new match.
    reach = max(len(stop.encode()) for stop in stops) + _LONGEST_CHARACTER
    start = max(0, known - reach)

    def is_stopped(length: int) -> bool:
        text = spell(tokens[start:length])
        return any(stop in text for stop in stops)

    if not is_stopped(len(tokens)):
        return None
    return next(filter(is_stopped, range(known + 1, len(tokens) + 1)))
