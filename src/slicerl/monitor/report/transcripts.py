"""Chooses the transcripts of a report, so that the page stays small and quick to make.

Only text is ever cut, and what is left out is marked and counted. Every reply of a chosen step
keeps its numbers, so that means and orders cover all of them.
"""

import base64
import gzip
import json
import statistics
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, zip_longest
from operator import itemgetter

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from slicerl.monitor.comparison import incomparable
from slicerl.monitor.replies import ProblemKey, Replies, Reply, by_problem
from slicerl.monitor.report.run import ShownRun
from slicerl.monitor.text import (
    as_text,
    credited_transcripts,
    escape_controls,
    message_text,
    plural,
    speaker,
    truncate_middle,
    ungraded_note,
)
from slicerl.rundir.records import Record
from slicerl.types import Message, Split

_MAX_SHEETS = 200
_MAX_TOKENS_READ = 16_000_000
_MAX_SECONDS = 30.0
_SHEET_CHARACTERS = 2_000_000
_MAX_UNCOMPRESSED = 20_000
_MIN_MESSAGES = 6
# So that the last step, the first, and the last and first evaluation all fit.
_MIN_SHEETS = 4
# The budget of one conversation, and the limits of the texts in it, in characters.
_MIN_BUDGET = 600
_MAX_BUDGET = 40_000
_MAX_NOTE = 1000
_MIN_TEXT = 100


@dataclass(frozen=True)
class Sheet:
    """The replies of one step or evaluation, as JSON for a script element of the page."""

    split: Split
    step: int
    data: Markup


def choose_sheets(run: ShownRun, budget: int, share: float) -> list[Sheet]:
    """Returns as many sheets as fit in `budget` bytes, spread over the run.

    `share` is this run's part of the page's limits on time and on tokens read.
    """
    builder = _SheetBuilder(run, budget // _MIN_SHEETS)
    deadline = time.monotonic() + share * _MAX_SECONDS
    sheets = []
    for tried, (split, step) in enumerate(builder.by_priority(), 1):
        if data := builder.data(split, step):
            budget -= len(data)
            if budget < 0:
                break
            sheets.append(Sheet(split, step, data))
        work = max(builder.tokens_read / _MAX_TOKENS_READ, tried / _MAX_SHEETS)
        if tried >= _MIN_SHEETS and (work >= share or time.monotonic() > deadline):
            break
    return sorted(sheets, key=lambda sheet: sheet.step)


def pack_json(value: object) -> Markup:
    """Returns JSON that is safe inside a script element. base.js unpacks it.

    Long JSON is gzipped, and becomes one base64 string.
    """
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    if len(text) > _MAX_UNCOMPRESSED:
        value = base64.b64encode(gzip.compress(text.encode(), compresslevel=5, mtime=0)).decode()
    return htmlsafe_json_dumps(value, separators=(",", ":"))


class _SheetBuilder:
    """Reads a run's replies, and builds sheets of at most `max_bytes` each."""

    def __init__(self, run: ShownRun, max_bytes: int) -> None:
        self._run = run
        self._max_bytes = max_bytes
        self._replies = {"train": Replies(run.history, "train")}
        self._replies["eval"] = Replies(run.history, "eval")
        self._steps = {row["step"]: row for row in run.steps}
        self.tokens_read = 0
        """Reading tokens is most of the work, although the page shows none."""

    def by_priority(self) -> Iterator[tuple[Split, int]]:
        """Yields the steps and evaluations in the order in which they should get a sheet."""
        training = _coarse_to_fine(self._replies["train"].steps)
        for step, version in zip_longest(training, _coarse_to_fine(self._replies["eval"].steps)):
            if step is not None:
                yield "train", step
            if version is not None:
                yield "eval", version

    def data(self, split: Split, step: int) -> Markup | None:
        """Returns a sheet's JSON with as much text as fits, or None if it is empty or too big."""
        replies = self._read(split, step)
        if not replies:
            return None
        before = self._earlier_scores(step) if split == "eval" else {}
        logged = self._logged_metrics(split, step)
        characters = _SHEET_CHARACTERS
        while True:
            data = pack_json(logged | {"groups": _sheet_groups(replies, characters, before)})
            if len(data) <= self._max_bytes:
                return data
            if not characters:
                return None
            characters = characters // 3 if characters > 10_000 else 0

    def _read(self, split: Split, step: int) -> list[Reply]:
        replies = self._replies[split].read(step)
        self.tokens_read += sum(len(row.get("tokens", ())) for reply in replies for row in reply)
        return replies

    def _logged_metrics(self, split: Split, step: int) -> Record:
        """Returns the metrics as they were logged, which cover episodes with no transcript too."""
        if split == "train":
            logged = self._steps.get(step, {})
            return _counts(logged) | {"failed_groups": logged.get("failed_groups")}
        evaluations = self._replies["eval"].evaluations
        first = min(evaluations)
        logged = _counts(evaluations[step]["scores"])
        why = incomparable(self._run.history, evaluations[first], evaluations[step])
        return logged | {"against": first, "incomparable": why}

    def _earlier_scores(self, version: int) -> dict[ProblemKey, Record]:
        return self._first_scores if version > self._replies["eval"].steps[0] else {}

    @cached_property
    def _first_scores(self) -> dict[ProblemKey, Record]:
        first = self._read("eval", self._replies["eval"].steps[0])
        sizes = Counter(ProblemKey.of(reply[0]) for reply in first)
        return {
            key: {"before": graded.mean, "ungraded_before": sizes[key] - len(graded.replies)}
            for key, graded in by_problem(first).items()
        }


def _counts(metrics: Record) -> Record:
    """Returns the mean reward with what it rests on."""
    counts = {name: metrics.get(name) for name in ("reward", "episodes")}
    return counts | {"ungraded": ungraded_note(metrics)}


def _coarse_to_fine(steps: Sequence[int]) -> Iterator[int]:
    """Yields the last step, the first, and then those between them by repeated bisection."""
    yield from dict.fromkeys([*steps[-1:], *steps[:1]])
    gaps = deque([(0, len(steps) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield steps[middle]
            gaps += [(low, middle), (middle, high)]


def _sheet_groups(
    replies: Sequence[Reply], characters: int, before: Mapping[ProblemKey, Record]
) -> list[Record]:
    """Returns the groups of a sheet, with about `characters` of text in all.

    `before` has each problem's mean reward and number of ungraded replies in the first evaluation.
    """
    rows = [reply[0] | {"length": _length(reply)} for reply in replies]
    groups = [list(own) for _, own in groupby(rows, itemgetter("index"))]
    budget = min(max(characters // (len(rows) + len(groups)), _MIN_BUDGET), _MAX_BUDGET)
    # Each reply whose text is shown may bring a prompt of its own.
    count = len(rows) if budget > _MIN_BUDGET else characters // (2 * budget)
    for row in _extremes(rows, count):
        row["has_text"] = True
    return [_group(own, budget) | before.get(ProblemKey.of(own[0]), {}) for own in groups]


def _length(reply: Reply) -> int | None:
    return sum(sum(row["sampled"]) for row in reply) if "sampled" in reply[0] else None


def _extremes(rows: Sequence[Record], count: int) -> Sequence[Record]:
    """Returns `count` rows: half with no grade or the lowest, and half with the highest."""
    if count >= len(rows):
        return rows
    ranked = sorted(rows, key=lambda row: (row["reward"] is not None, row["reward"] or 0))
    return ranked[: count // 2] + ranked[len(rows) - count // 2 :]


def _group(rows: Sequence[Record], budget: int) -> Record:
    """Returns one group. The messages that all its episodes share are held once, as the prompt."""
    first = rows[0]
    shared = _prompt_length([row["messages"] for row in rows])
    rewards = [row["reward"] for row in rows if row["reward"] is not None]
    group = {
        "index": first["index"],
        "problem": _label(first["problem"]),
        "mean": statistics.fmean(rewards) if rewards else None,
        "before": None,
        "replies": [_reply(row, shared, budget) for row in rows],
    }
    group |= {name: _label(first[name]) for name in ("set", "lesson", "row") if first.get(name)}
    if credited := [row for row in rows if "signal" in row]:
        group["signal"] = bool(credited[0]["signal"])
    if any(row.get("has_text") for row in rows):
        group["prompt"] = _fit_messages(first["messages"][:shared], budget)
        if first.get("answer") is not None:
            group["answer"] = _label(as_text(first["answer"]), min(budget, _MAX_NOTE))
    return group


def _reply(row: Record, shared: int, budget: int) -> Record:
    reply = {name: row.get(name) for name in ("sample", "reward", "advantage", "finish", "length")}
    if row.get("has_text"):
        reply["parts"] = {_label(name): value for name, value in row.get("metrics", {}).items()}
        main, *others = credited_transcripts(row)
        reply["messages"] = _fit_messages(main[shared:], budget // (2 if others else 1))
        if others:
            reply["others"] = _other_transcripts(others, main, budget // 2)
        if extra := row.get("extra"):
            reply["extra"] = [
                [_label(name), _label(text, _MAX_NOTE)] for name, text in extra.items()
            ]
        if row.get("error"):
            reply["error"] = _label(row["error"], _MAX_NOTE)
    return reply


def _other_transcripts(
    others: Sequence[Sequence[Message]], main: Sequence[Message], budget: int
) -> list[list[list[str]]]:
    """Returns an episode's other conversations, each from where it parts from the main one."""
    shown = []
    for other in others:
        same = _shared_prefix([other, main])
        note = [["", f"[... {plural(same, 'message')} as above ...]"]] if same else []
        shown.append(note + _fit_messages(other[same:], budget // len(others)))
    return shown


def _shared_prefix(conversations: Sequence[Sequence[Message]]) -> int:
    """Returns how many leading messages all conversations share, never counting their last."""
    first = conversations[0]
    shared = 0
    while all(shared < len(one) - 1 and one[shared] == first[shared] for one in conversations):
        shared += 1
    return shared


def _prompt_length(conversations: Sequence[Sequence[Message]]) -> int:
    """Returns the length of the shared prefix, up to the first assistant message in it."""
    start = conversations[0][: _shared_prefix(conversations)]
    roles = [message.get("role") for message in start]
    return roles.index("assistant") if "assistant" in roles else len(start)


def _fit_messages(messages: Sequence[Message], budget: int) -> list[list[str]]:
    """Returns [speaker, text] for each message, cut to `budget` characters in all.

    An entry with no speaker marks where messages were left out.
    """
    each_end = max(_MIN_MESSAGES, budget // _MIN_TEXT) // 2
    left_out = len(messages) - 2 * each_end
    if left_out > 0:
        messages = [*messages[:each_end], *messages[-each_end:]]
    texts = [message_text(message) for message in messages]
    longest = max(_MIN_TEXT, _fair_share([len(text) for text in texts], budget))
    shown = []
    for message, text in zip(messages, texts, strict=True):
        shown.append(
            [_label(speaker(message), _MAX_NOTE), escape_controls(truncate_middle(text, longest))]
        )
    if left_out > 0:
        shown.insert(each_end, ["", f"[... {plural(left_out, 'message')} left out ...]"])
    return shown


def _label(text: object, limit: int = 200) -> str:
    return escape_controls(truncate_middle(text, limit))


def _fair_share(lengths: Sequence[int], budget: int) -> int:
    """Returns the longest that a text may be for all to fit, with the short ones kept whole."""
    for place, length in enumerate(sorted(lengths)):
        share = budget // (len(lengths) - place)
        if length > share:
            return share
        budget -= length
    return max(lengths, default=0)
