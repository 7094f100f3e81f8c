"""Transcripts and scores as text that is safe for a terminal, whatever a model has written."""

import re

from slicerl.rundir.records import Record
from slicerl.types import Message

# Control characters, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: object) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def transcript(messages: list[Message]) -> str:
    lines = []
    for message in messages:
        content = message.get("content") or message.get("tool_calls") or ""
        line = harmless(f"  {message.get('role')}: {content}")
        lines.append(line.replace("\n", "\n    "))
    return "\n".join(lines)


def rollout(row: Record) -> str:
    """A stored episode, under a line that says where it belongs and how it ended."""
    where = f"step {row['step']}, group {row['index']}, sample {row['sample']}"
    error = f" ({row['error']})" if row["error"] else ""
    outcome = f"reward {number(row['reward'])}{error}, finish: {row['finish']}"
    heading = harmless(f"{where}, problem {row['problem']}: {outcome}")
    return f"{heading}\n{transcript(row['messages'])}"


def scores_line(scores: Record) -> str:
    """The reward with its standard error, then its parts, then each lesson's reward."""
    error = "" if scores["stderr"] is None else f" ± {number(scores['stderr'])}"
    parts = []
    lessons = []
    for name, value in scores.items():
        if name.startswith("env/"):
            parts.append(f"{name.removeprefix('env/')} {number(value)}")
        elif (lesson := lesson_name(name)) is not None:
            lessons.append(f"{lesson} {number(value)}")
    return ", ".join([f"reward {number(scores['reward'])}{error}", *parts, *lessons])


def lesson_name(metric: str) -> str | None:
    """The lesson whose reward this metric is, if any."""
    match = re.fullmatch("lesson/([^/]*)/reward", metric)
    return match[1] if match else None


def shortened(text: object, limit: int) -> str:
    """Keeps both ends, since a reply's answer is at its end."""
    whole = str(text)
    return whole if len(whole) <= limit else f"{whole[: limit // 2]} [...] {whole[-limit // 2 :]}"


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
