"""Chooses a report's transcripts. However long the run, the page is small and quick to make."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from jinja2.utils import htmlsafe_json_dumps

from slicerl.monitor.text import shortened
from slicerl.rundir.history import History, readable_sequences
from slicerl.rundir.records import Record

_MOST_BYTES = 6_000_000
_MOST_SECONDS = 4.0
_MOST_STEPS = 200
_MOST_GROUPS = 8
_MOST_SAMPLES = 16
_MOST_MESSAGES = 12
_LONGEST_TEXT = 3000


def choose(history: History) -> dict[int, list[Record]]:
    """The groups of as many steps as fit, spread over the run."""
    files = history.rollout_files()
    chosen = {}
    room = _MOST_BYTES
    deadline = time.monotonic() + _MOST_SECONDS
    for step in islice(_spread(list(files)), _MOST_STEPS):
        groups = []
        for group in islice(_groups(readable_sequences(files[step])), _MOST_GROUPS):
            room -= len(embedded(group))
            if room > 0:
                groups.append(group)
        if groups:
            chosen[step] = groups
        if room <= 0 or time.monotonic() > deadline:
            break
    return dict(sorted(chosen.items()))


def embedded(value: object) -> str:
    """JSON that cannot end the script element that it stands in."""
    return htmlsafe_json_dumps(value, separators=(",", ":"))


def _spread(steps: Sequence[int]) -> Iterator[int]:
    """The last, the first, and then ever finer between them."""
    yield from dict.fromkeys([*steps[-1:], *steps[:1]])
    gaps = deque([(0, len(steps) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield steps[middle]
            gaps += [(low, middle), (middle, high)]


def _groups(sequences: list[Record]) -> Iterator[Record]:
    episodes = [row for row in sequences if row["part"] == 0]
    for _, group in groupby(episodes, lambda row: row["index"]):
        yield _group(list(islice(group, _MOST_SAMPLES)))


def _group(episodes: list[Record]) -> Record:
    """The messages that all episodes share are shown once, as the prompt."""
    talks = [_talk(episode) for episode in episodes]
    shared = 0
    while all(shared < len(talk) - 1 and talk[shared] == talks[0][shared] for talk in talks):
        shared += 1
    samples = []
    for episode, talk in zip(episodes, talks, strict=True):
        outcome = {name: episode[name] for name in ("reward", "finish", "error")}
        samples.append(outcome | {"messages": talk[shared:][-_MOST_MESSAGES:]})
    return {
        "index": episodes[0]["index"],
        "problem": episodes[0]["problem"],
        "prompt": talks[0][:shared][-_MOST_MESSAGES:],
        "samples": samples,
    }


def _talk(episode: Record) -> list[Record]:
    talk = []
    for message in episode["messages"]:
        text = shortened(message.get("content") or "", _LONGEST_TEXT)
        talk.append({"role": message.get("role"), "text": text})
    return talk
