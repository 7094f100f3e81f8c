"""The likely reasons why no reply did better than another, read off the replies themselves."""

from collections.abc import Iterator, Sequence

from slicerl.config import SamplingConfig
from slicerl.types import Episode, Group

_MOST = 0.8


def causes_of_no_signal(
    sampling: SamplingConfig, groups: Sequence[Group], is_masked: bool
) -> Iterator[str]:
    """`is_masked` says that the rewards differed, but only for replies that the loss left out."""
    episodes: list[Episode] = []
    identical = []
    unanswered = []
    for group in groups:
        episodes += group.episodes
        replies = [_reply(episode) for episode in group.episodes]
        if replies:
            identical.append(len(set(replies)) == 1)
        unanswered += [_lacks_answer(reply, group.ticket.problem.answer) for reply in replies]

    is_cut_off = _mostly([episode.truncated for episode in episodes]) and not sampling.ignore_eos
    if is_masked or is_cut_off:
        masked = ", and learner.mask_truncated leaves them out of the loss" if is_masked else ""
        yield (
            "All or nearly all replies were truncated at sampling.max_new_tokens "
            f"({sampling.max_new_tokens}){masked}. "
            "Raise it, or check that the chat template is the model's own."
        )
    if _mostly([_repeats(episode) for episode in episodes]):
        yield (
            "Repetition: the replies say one thing over and over. "
            "Check the template, or lower the learning rate."
        )
    if _mostly(identical):
        yield "Identical samples: a group's replies are all the same. Raise sampling.temperature."
    if _mostly(unanswered):
        yield (
            "No answer found: the replies are empty, or lack the number that is wanted. "
            "Say how to answer."
        )


def _mostly(flags: Sequence[bool]) -> bool:
    return sum(flags) >= _MOST * len(flags) > 0


def _reply(episode: Episode) -> str:
    return str(episode.messages[-1].get("content") or "") if episode.messages else ""


def _repeats(episode: Episode) -> bool:
    tokens = []
    for trace in episode.traces:
        tokens += trace.tokens[trace.sampled].tolist()
    triples = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return len(triples) >= 4 and len(set(triples)) <= len(triples) / 2


def _lacks_answer(reply: str, answer: object) -> bool:
    is_numeric = isinstance(answer, str | int | float) and str(answer).rstrip()[-1:].isdigit()
    has_digit = any(character.isdigit() for character in reply)
    return not reply.strip() or (is_numeric and not has_digit)
