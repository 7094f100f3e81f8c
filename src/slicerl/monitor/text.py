"""Formats transcripts, scores and tables of metrics as text.

Whatever a model or a data file has written is escaped before it can reach a terminal.
"""

import csv
import difflib
import fnmatch
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import TextIO

from slicerl.errors import InputError
from slicerl.rundir.records import Record
from slicerl.types import Message

# Control characters, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_ANSWER_CHARACTERS = 1000
_MAX_ROLE_CHARACTERS = 60
NO_PASS_RATE = (
    "There is no pass rate, since the top reward is not known. Name it with alarms.top_reward, "
    "or name the part that says whether a reply is right with eval.pass_metric."
)
_DEFAULT_KEYS = (
    "reward",
    "env/*",
    "eval_reward",
    "eval_loss",
    "eval_teacher_kl",
    "eval_margin",
    "eval_accuracy",
    "loss",
    "margin",
    "accuracy",
    "kl",
    "teacher_kl",
    "entropy",
    "truncated",
    "reply_tokens",
    "step_seconds",
)


def escape_controls(text: object) -> str:
    """Returns `text` with control characters written as escapes, so that it is safe to print."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def speaker(message: Message) -> str:
    """Returns a message's role, and for a tool's result also the tool's name."""
    role = str(message.get("role"))
    return f"{role} {message['name']}" if message.get("name") else role


def message_text(message: Message) -> str:
    """Returns everything in a message: its reasoning, its content and its tool calls."""
    lines = []
    if thinking := message.get("reasoning_content"):
        lines.append(f"[thinks] {thinking}")
    if content := message.get("content"):
        lines.append(as_text(content))
    calls = message.get("tool_calls") or []
    for call in calls if isinstance(calls, list) else [calls]:
        lines.append(f"[calls] {_format_call(call)}")
    return "\n".join(lines)


def _format_call(call: object) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        return as_text(call)
    return f"{function.get('name')}({as_text(function.get('arguments', ''))})"


def as_text(value: object) -> str:
    """Returns text as it is, and anything else, such as a whole row, as JSON."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):
        return str(value)


def credited_transcripts(row: Record) -> list[list[Message]]:
    """Returns a stored episode's conversation, and then its others.

    Where replies have rewards of their own, the speaker of each is followed by what it earned.
    """
    notes = defaultdict(list)
    for reply in row.get("replies", ()):
        notes[reply["transcript"], reply["message"]].append(_format_credit(reply))
    found = [list(messages) for messages in (row["messages"], *row.get("other_transcripts", ()))]
    for number, messages in enumerate(found if notes else ()):
        for index, message in enumerate(messages):
            if earned := notes.get((number, index)):
                role = f"{speaker(message)} ({'; then '.join(earned)})"
                messages[index] = {**message, "role": role, "name": ""}
    return found


def _format_credit(reply: Record) -> str:
    facts = [truncate_middle(reply["role"], _MAX_ROLE_CHARACTERS)] if reply["role"] else []
    facts.append(
        "not trained" if reply["reward"] is None else f"reward {format_number(reply['reward'])}"
    )
    if reply["advantage"] is not None:
        facts.append(f"advantage {reply['advantage']:+.3f}")
    return ", ".join(facts)


def format_transcript(messages: list[Message]) -> str:
    return "\n".join(_labelled(speaker(message), message_text(message)) for message in messages)


def _labelled(label: str, text: str) -> str:
    return escape_controls(f"  {label}: {text}").replace("\n", "\n    ")


def format_episode(row: Record, when: str) -> str:
    """Returns a stored episode as a heading, its transcript, and the details of its reward.

    `when` names its step or evaluation.
    """
    where = f"{when}, group {row['index']}, sample {row['sample']}, problem {row['problem']}"
    main, *others = credited_transcripts(row)
    lines = [escape_controls(f"{where}: {format_outcome(row)}"), format_transcript(main)]
    if row.get("answer") is not None:
        lines.append(_labelled("gold answer", format_answer(row["answer"])))
    if row.get("metrics"):
        lines.append(_labelled("parts", format_values(row["metrics"])))
    lines += [_labelled(name, text) for name, text in (row.get("extra") or {}).items()]
    if row.get("advantage") is not None:
        label = "mean advantage" if row.get("replies") else "advantage"
        lines.append(_labelled(label, f"{row['advantage']:+.3f}"))
    for name in ("set", "lesson", "row"):
        if row.get(name):
            lines.append(_labelled(name, row[name]))
    for count, messages in enumerate(others, 1):
        verb = "sampled" if row.get("replies") else "trained"
        lines.append(f"-- also {verb} in this episode ({count} of {len(others)})")
        lines.append(format_transcript(messages))
    return "\n".join(lines)


def format_answer(answer: object) -> str:
    return truncate_middle(as_text(answer), _MAX_ANSWER_CHARACTERS)


def format_outcome(row: Record) -> str:
    error = f" ({row['error']})" if row.get("error") else ""
    return f"reward {format_number(row['reward'])}{error}, finish: {row['finish']}"


def format_values(values: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {format_number(value)}" for name, value in values.items())


def main_score(scores: Record) -> str:
    """Returns the name of the score to report: the reward, or with no grader, the KL or loss."""
    is_rl_step = scores.get("sampled_tokens") and "teacher_kl" not in scores
    if scores.get("reward") is None and not is_rl_step:
        for name in ("teacher_kl", "loss"):
            if scores.get(name) is not None:
                return name
    return "reward"


def format_scores(scores: Record) -> str:
    """Returns one line: the main score and its error, the reward's parts, each lesson's reward."""
    main = main_score(scores)
    error = "" if scores.get("stderr") is None else f" ± {format_number(scores['stderr'])}"
    parts = []
    lessons = []
    for name, value in scores.items():
        if name.startswith("env/"):
            parts.append(f"{name.removeprefix('env/')} {format_number(value)}")
        elif name in ("loss", "teacher_kl", "margin", "accuracy") and name != main:
            parts.append(f"{name} {format_number(value)}")
        elif (lesson := lesson_name(name)) is not None:
            note = ungraded_suffix(scores, f"lesson/{lesson}/")
            lessons.append(f"{lesson} {format_number(value)}{note}")
    head = f"{main} {format_number(scores.get(main))}{error}{ungraded_suffix(scores)}"
    return ", ".join([head, *parts, *lessons])


def ungraded_note(scores: Record, scope: str = "") -> str:
    """Says how many replies a reward leaves out, as in "5 of 6 replies not graded", if any.

    The names of the counts start with `scope`, such as "eval_".
    """
    if main_score(scores) != "reward":  # The run has no grader.
        return ""
    notes = []
    if ungraded := scores.get(f"{scope}ungraded"):
        notes.append(f"{ungraded:,} of {scores[f'{scope}episodes']:,} replies not graded")
    problems = scores.get(f"{scope}problems", 0)
    left_out = problems - scores.get(f"{scope}graded_problems", problems)
    if left_out and left_out != ungraded:
        notes.append(f"{plural(left_out, 'problem')} left out")
    return ", ".join(notes)


def ungraded_suffix(scores: Record, scope: str = "") -> str:
    """Returns `ungraded_note` in brackets, to follow a score."""
    note = ungraded_note(scores, scope)
    return f" ({note})" if note else ""


def lesson_name(metric: str) -> str | None:
    """Returns the name of the lesson whose reward this metric is, or None."""
    match = re.fullmatch("lesson/([^/]*)/reward", metric)
    return match[1] if match else None


def truncate_middle(text: object, limit: int) -> str:
    """Returns `text` cut to about `limit` characters. It keeps the end, where answers are."""
    whole = str(text)
    if len(whole) <= limit:
        return whole
    half = limit // 2
    gap = plural(len(whole) - 2 * half, "character")
    return f"{whole[:half]} [... {gap} left out ...] {whole[len(whole) - half :]}"


def format_number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.3g}" if 0 < abs(value) < 0.01 else f"{value:.3f}"


def plural(count: int, noun: str) -> str:
    """Returns the count with its noun, as in "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def all_keys(rows: Sequence[Record]) -> list[str]:
    """Returns `step`, and then every other key of these steps' metrics."""
    return list(dict.fromkeys(chain(["step"], *rows)))


def default_keys(rows: Sequence[Record]) -> list[str]:
    """Returns the few keys that a table shows by default, less those that never have a value."""
    known = all_keys(rows)
    keys = chain.from_iterable(_matches(pattern, known) for pattern in _DEFAULT_KEYS)
    shown = [key for key in keys if any(row.get(key) is not None for row in rows)]
    for scope in ("", "eval_"):
        if f"{scope}reward" in shown and any(row.get(f"{scope}ungraded") for row in rows):
            after = shown.index(f"{scope}reward") + 1
            shown[after:after] = [f"{scope}ungraded", f"{scope}episodes"]
    return ["step", *shown]


def matching_keys(rows: Sequence[Record], patterns: Sequence[str]) -> list[str]:
    """Returns `step`, and then the keys that match the shell patterns, in the patterns' order."""
    known = all_keys(rows)
    keys = ["step"]
    for pattern in patterns:
        matches = _matches(pattern, known)
        if rows and not matches:
            close = difflib.get_close_matches(pattern, known, n=1)
            guess = f"Did you mean {close[0]}? " if close else ""
            cause = f"No step of this run has the metric {pattern!r}."
            raise InputError(cause, f"{guess}It has: {', '.join(known)}.")
        keys += matches
    return list(dict.fromkeys(keys))


def _matches(pattern: str, known: list[str]) -> list[str]:
    return [pattern] if pattern in known else fnmatch.filter(known, pattern)


def format_table(rows: Sequence[Record], keys: Sequence[str]) -> Iterator[str]:
    """Yields the lines of a table with right-aligned columns and rounded numbers."""
    lines = [[escape_controls(key) for key in keys]]
    for row in rows:
        lines.append([_format_cell(row.get(key)) for key in keys])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True))


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else json.dumps(value)


def write_csv(rows: Sequence[Record], keys: Sequence[str], file: TextIO) -> None:
    """Writes the metrics as CSV, with every digit. A missing value is an empty cell."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(escape_controls, keys))
    for row in rows:
        writer.writerow("" if row.get(key) is None else json.dumps(row[key]) for key in keys)
