"""Chooses the transcripts that a report carries. However long the run, the page stays small and quick to make."""

import json
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from slicerl.monitor.text import shortened
from slicerl.rundir.history import History
from slicerl.rundir.records import Record, read_record

_MOST_BYTES = 6_000_000
_MOST_SECONDS = 4.0
_MOST_STEPS, _MOST_GROUPS, _MOST_SAMPLES, _MOST_MESSAGES = 200, 8, 16, 12
_LONGEST_TEXT = 3000


def choose(history: History) -> dict[int, list[Record]]:
    """The groups of as many steps as fit, spread over the run."""
    files = history.rollout_files()
    chosen, room, deadline = {}, _MOST_BYTES, time.monotonic() + _MOST_SECONDS
    for step in islice(_spread(list(files)), _MOST_STEPS):
        groups = []
        for group in islice(_groups(read_record(files[step])["sequences"]), _MOST_GROUPS):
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
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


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
    for index, rows in groupby(
        (row for row in sequences if row["part"] == 0), lambda row: row["index"]
    ):
        episodes = list(islice(rows, _MOST_SAMPLES))
        talks = [
            [
                [m.get("role"), shortened(m.get("content") or "", _LONGEST_TEXT)]
                for m in e["messages"]
            ]
            for e in episodes
        ]
        shared = 0
        while all(shared < len(talk) - 1 and talk[shared] == talks[0][shared] for talk in talks):
            shared += 1
        yield {
            "index": index,
            "problem": episodes[0]["problem"],
            "prompt": talks[0][:shared][-_MOST_MESSAGES:],
            "samples": [
                {name: episode[name] for name in ("reward", "finish", "error")}
                | {"messages": talk[shared:][-_MOST_MESSAGES:]}
                for episode, talk in zip(episodes, talks, strict=True)
            ],
        }
