"""Chooses a report's transcripts. However long the run, the page is small and quick to make."""

import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, zip_longest
from operator import itemgetter

from markupsafe import Markup

from slicerl.monitor.comparison import incomparable
from slicerl.monitor.replies import ProblemKey, Replies, Reply, by_problem
from slicerl.monitor.report.run import ShownRun, packed
from slicerl.monitor.text import as_text, counted, harmless, said, shortened, speaker
from slicerl.rundir.records import Record
from slicerl.types import Message, Split

# Part: Conversations, cut down to so many characters. Whatever is left out is marked and counted.

_FEWEST_MESSAGES = 6
_SHORTEST_TEXT = 100


def shared_start(talks: Sequence[Sequence[Message]]) -> int:
    """How many messages they all begin with. The last of each is its own, even if all are alike."""
    shared = 0
    while all(shared < len(talk) - 1 and talk[shared] == talks[0][shared] for talk in talks):
        shared += 1
    return shared


def prompt_length(talks: Sequence[Sequence[Message]]) -> int:
    """The shared start, up to the first turn in it that the model or a tool took."""
    start = talks[0][: shared_start(talks)]
    roles = [message.get("role") for message in start]
    return roles.index("assistant") if "assistant" in roles else len(start)


def fitted(messages: Sequence[Message], room: int) -> list[list[str]]:
    """Who speaks and what is said, for each. Nobody speaks where messages are left out."""
    each_end = max(_FEWEST_MESSAGES, room // _SHORTEST_TEXT) // 2
    left_out = len(messages) - 2 * each_end
    if left_out > 0:
        messages = [*messages[:each_end], *messages[-each_end:]]
    texts = [said(message) for message in messages]
    longest = max(_SHORTEST_TEXT, _fair_share([len(text) for text in texts], room))
    shown = []
    for message, text in zip(messages, texts, strict=True):
        shown.append([label(speaker(message)), harmless(shortened(text, longest))])
    if left_out > 0:
        shown.insert(each_end, ["", f"[... {counted(left_out, 'message')} left out ...]"])
    return shown


def label(text: object, limit: int = 200) -> str:
    return harmless(shortened(text, limit))


def _fair_share(lengths: Sequence[int], room: int) -> int:
    """The longest that a text may be, if the short ones stay whole and all are to fit."""
    for place, length in enumerate(sorted(lengths)):
        share = room // (len(lengths) - place)
        if length > share:
            return share
        room -= length
    return max(lengths, default=0)


# Part: One step's or evaluation's replies, as the page holds them.
#
# Every reply keeps its figures, so that means and orders cover all of them. Only text is cut.

_LEAST_ROOM = 600
_MOST_ROOM = 40_000
_LONGEST_NOTE = 1000


def sheet(
    replies: Sequence[Reply], characters: int, before: Mapping[ProblemKey, float]
) -> list[Record]:
    """Its groups, in about so many `characters`. `before` has each problem's earlier mean."""
    rows = [reply[0] | {"length": _length(reply)} for reply in replies]
    groups = [list(own) for _, own in groupby(rows, itemgetter("index"))]
    room = min(max(characters // (len(rows) + len(groups)), _LEAST_ROOM), _MOST_ROOM)
    # Each reply that is told may bring a prompt of its own.
    count = len(rows) if room > _LEAST_ROOM else characters // (2 * room)
    for row in _extremes(rows, count):
        row["is_told"] = True
    return [_group(own, room, before.get(ProblemKey.of(own[0]))) for own in groups]


def _length(reply: Reply) -> int | None:
    return sum(sum(row["sampled"]) for row in reply) if "sampled" in reply[0] else None


def _extremes(rows: Sequence[Record], count: int) -> Sequence[Record]:
    """Those with no grade or the lowest, and those with the highest."""
    if count >= len(rows):
        return rows
    ranked = sorted(rows, key=lambda row: (row["reward"] is not None, row["reward"] or 0))
    return ranked[: count // 2] + ranked[len(rows) - count // 2 :]


def _group(rows: Sequence[Record], room: int, before: float | None) -> Record:
    """The messages that all episodes share are shown once, as the prompt."""
    first = rows[0]
    shared = prompt_length([row["messages"] for row in rows])
    rewards = [row["reward"] for row in rows if row["reward"] is not None]
    group = {
        "index": first["index"],
        "problem": label(first["problem"]),
        "mean": statistics.fmean(rewards) if rewards else None,
        "before": before,
        "replies": [_reply(row, shared, room) for row in rows],
    }
    group |= {name: label(first[name]) for name in ("set", "lesson", "row") if first.get(name)}
    if any(row.get("is_told") for row in rows):
        group["prompt"] = fitted(first["messages"][:shared], room)
        if first.get("answer") is not None:
            group["answer"] = label(as_text(first["answer"]), min(room, _LONGEST_NOTE))
    return group


def _reply(row: Record, shared: int, room: int) -> Record:
    reply = {name: row.get(name) for name in ("sample", "reward", "advantage", "finish", "length")}
    if row.get("is_told"):
        reply["parts"] = {label(name): value for name, value in row.get("metrics", {}).items()}
        reply["messages"] = fitted(row["messages"][shared:], room)
        if row.get("error"):
            reply["error"] = label(row["error"], _LONGEST_NOTE)
    return reply


_MOST_SHEETS = 200
_MOST_TOKENS = 16_000_000
_MOST_SECONDS = 30.0
_SHEET_CHARACTERS = 2_000_000
# So that the last step, the first, and the last and first evaluation all have room.
_FEWEST_SHEETS = 4


@dataclass(frozen=True)
class Sheet:
    split: Split
    step: int
    data: Markup


def choose(run: ShownRun, room: int, share: float) -> list[Sheet]:
    """As many as fit in `room` bytes, spread over the run, with this `share` of the work."""
    maker = _Maker(run, room // _FEWEST_SHEETS)
    deadline = time.monotonic() + share * _MOST_SECONDS
    sheets = []
    for tried, (split, step) in enumerate(maker.by_worth(), 1):
        if data := maker.data(split, step):
            room -= len(data)
            if room < 0:
                break
            sheets.append(Sheet(split, step, data))
        has_read_enough = maker.tokens > share * _MOST_TOKENS or tried >= share * _MOST_SHEETS
        if tried >= _FEWEST_SHEETS and (has_read_enough or time.monotonic() > deadline):
            break
    return sorted(sheets, key=lambda sheet: sheet.step)


class _Maker:
    def __init__(self, run: ShownRun, largest: int) -> None:
        self._run = run
        self._largest = largest
        self._replies = {"train": Replies(run.history, "train")}
        self._replies["eval"] = Replies(run.history, "eval")
        self._steps = {row["step"]: row for row in run.steps}
        self.tokens = 0
        """How many have been read. They are most of the work, although none is shown."""

    def by_worth(self) -> Iterator[tuple[Split, int]]:
        training = _spread(self._replies["train"].steps)
        for step, version in zip_longest(training, _spread(self._replies["eval"].steps)):
            if step is not None:
                yield "train", step
            if version is not None:
                yield "eval", version

    def data(self, split: Split, step: int) -> Markup | None:
        replies = self._read(split, step)
        if not replies:
            return None
        before = self._before(step) if split == "eval" else {}
        facts = self._facts(split, step)
        characters = _SHEET_CHARACTERS
        while True:
            data = packed(facts | {"groups": sheet(replies, characters, before)})
            if len(data) <= self._largest:
                return data
            if not characters:
                return None
            characters = characters // 3 if characters > 10_000 else 0

    def _read(self, split: Split, step: int) -> list[Reply]:
        replies = self._replies[split].of(step)
        self.tokens += sum(len(row.get("tokens", ())) for reply in replies for row in reply)
        return replies

    def _facts(self, split: Split, step: int) -> Record:
        """As they were logged, so they also cover episodes that left no transcript."""
        if split == "train":
            logged = self._steps.get(step, {})
            return {name: logged.get(name) for name in ("reward", "episodes", "failed_groups")}
        evaluations = self._replies["eval"].evaluations
        first = min(evaluations)
        facts = {name: evaluations[step]["scores"].get(name) for name in ("reward", "episodes")}
        why = incomparable(self._run.history, evaluations[first], evaluations[step])
        return facts | {"against": first, "incomparable": why}

    def _before(self, version: int) -> dict[ProblemKey, float]:
        return self._first_means if version > self._replies["eval"].steps[0] else {}

    @cached_property
    def _first_means(self) -> dict[ProblemKey, float]:
        first = self._read("eval", self._replies["eval"].steps[0])
        return {key: attempts.mean for key, attempts in by_problem(first).items()}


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
