"""How release 0.1.0 knew a run and read its rows, so that its runs still resume.

Its two hashes see less than a fingerprint does. They must never change, and the grader's counts
only where one side of a comparison has nothing else.

The order of a run's data depends on which rows it has. So a run that the release began keeps
exactly the problems that the release made, and is told where a new run would differ.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any, cast

from slicerl.chat.conversation import Chat
from slicerl.chat.demonstration import DemonstrationEncoder
from slicerl.chat.messages import THINKING_FIELDS, make_tools
from slicerl.chat.template import Tools
from slicerl.envs.data.fields import Cleaned, Fields, as_written
from slicerl.envs.data.problems import ROW_FORMAT, RowFormat, hashed_content
from slicerl.envs.data.prompts import entries_of, holds_messages, to_message, written_message
from slicerl.envs.graders.maths import is_maths
from slicerl.envs.mixture import lessons_of
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.types import Demonstration, Message, Problem, Split

_WARNINGS: ContextVar[list[str]] = ContextVar("_WARNINGS")
_ROLES = ("system", "user", "assistant", "tool")
_SHOWN_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", *THINKING_FIELDS)


def problems_hash(problems: Iterable[Problem]) -> str:
    """Hashes the problems' prompts, answers and lessons."""
    data = hashlib.sha256()
    for problem in problems:
        data.update(json.dumps(hashed_content(problem), default=reproducible_form).encode())
    return data.hexdigest()


def grader_hash(env: Environment) -> str:
    """Hashes each lesson's grader or `play`, with the functions and constants of its own file."""
    graders = {}
    for name, lesson in lessons_of(env).items():
        graders[name] = getattr(lesson.env, "grade", None) or lesson.env.play
    code = "\n".join(_strings(graders, {}))
    return hashlib.sha256(code.encode(errors="replace")).hexdigest()


@contextlib.contextmanager
def rules_for_rows(apply: bool, warnings: list[str]) -> Iterator[None]:
    """Puts the release's rules for rows in force if `apply` is set. It adds to `warnings`."""
    with contextlib.ExitStack() as undo:
        if apply:
            undo.callback(ROW_FORMAT.reset, ROW_FORMAT.set(_ReleasedFormat))
            undo.callback(_WARNINGS.reset, _WARNINGS.set(warnings))
        yield


def is_in_force() -> bool:
    return ROW_FORMAT.get() is _ReleasedFormat


def excuses(consequence: str) -> bool:
    """Returns whether the release's rules are in force, and if so warns once of `consequence`."""
    warning = f"This run keeps the rows that an earlier release gave it: {consequence}"
    if is_in_force() and warning not in _WARNINGS.get():
        _WARNINGS.get().append(warning)
    return is_in_force()


@dataclasses.dataclass(frozen=True)
class Demonstrations:
    """Makes the demonstrations of a fine-tuning run that the release began."""

    make: Callable[[Problem, DemonstrationEncoder, Tools], Demonstration]
    chat: Chat
    tools: Mapping[str, Tools]
    max_tokens: int

    def as_released(self, problem: Problem) -> Demonstration:
        """Returns what the release learned from a row. Raises InputError if it refused the row."""
        answer = None if isinstance(problem.answer, Fields) else problem.answer
        if holds_messages(answer):
            entries = entries_of([answer] if isinstance(answer, Mapping) else answer, "the answer")
            answer = [_as_shown(_message(entry, "the answer")) for entry in entries]
            if len(answer) > 1:
                raise InputError("The answer has several messages.", "Use a new run_dir for that.")
        messages = list(map(_as_shown, problem.messages))
        plain = dataclasses.replace(problem, messages=messages, answer=answer, row=None)
        made = self.make(plain, self._lenient_encoder, self._tools_of(problem))
        prompt = problem.messages[: len(made.messages)]
        return dataclasses.replace(made, messages=prompt, answer=problem.answer, row=problem.row)

    def corrected(
        self, kept: list[Demonstration], problems: Sequence[Problem], split: Split
    ) -> list[Demonstration]:
        """Gives each training row the text that a new run would learn, or else another row's.

        Held-out rows stay as they were, so that their loss can be compared with earlier ones.
        """
        if split == "eval":
            return kept
        given = {problem.id: problem for problem in problems}
        right = {}
        causes = []
        for one in kept:
            try:
                right[one.id] = self._rightly(given[one.id])
            except InputError as error:
                causes.append(f"{one.origin or one.id}: {error.cause}")
        if causes:
            fate = "Others are learned in their place" if right else "They are learned as before"
            excuses(
                f"{len(causes):,} of {len(kept):,} cannot be learned rightly. {fate}. To use "
                f"corrected rows, start a new run with this one as model.name.\n    {causes[0]}"
            )
        stand_ins = itertools.cycle(right.values() or kept)
        texts = [right.get(one.id) or next(stand_ins) for one in kept]
        return [
            dataclasses.replace(one, conversation=text.conversation, examples=text.examples)
            for one, text in zip(kept, texts, strict=True)
        ]

    def _rightly(self, problem: Problem) -> Demonstration:
        for message in problem.messages:
            if isinstance(message, _TextOnly):
                to_message(message.written, "A message")  # This raises what was excused.
        made = self.make(problem, self._encoder, self._tools_of(problem))
        if any(len(example.tokens) > self.max_tokens for example in made.examples):
            raise InputError("It is too long.", "Raise sampling.max_episode_tokens.")
        return made

    def _tools_of(self, problem: Problem) -> Tools:
        """The release read the column `tools` only in rows that are whole conversations."""
        own = problem.answer.get("tools") if isinstance(problem.answer, Fields) else None
        return make_tools(own or None) or self.tools.get(problem.lesson)

    @functools.cached_property
    def _encoder(self) -> DemonstrationEncoder:
        return DemonstrationEncoder(self.chat)

    @functools.cached_property
    def _lenient_encoder(self) -> DemonstrationEncoder:
        return DemonstrationEncoder(self.chat, is_strict=False)


class _ReleasedFormat(RowFormat):
    """Reads a row as the release did."""

    def chat_columns(self, fields: Mapping[str, object]) -> dict[str, Any]:
        for name in super().chat_columns(fields):
            if name != "tools" or self.answer_field is not None:
                excuses(f"their column {name!r} is still ignored. A new run would use it.")
        return {}

    def to_messages(self, prompt: object, where: str) -> list[Message]:
        return [_message(entry, where) for entry in entries_of(prompt, where)]

    def refuse_total(self, where: str) -> None:
        excuses(f"{where} looks like a spreadsheet's total, and still counts as a problem.")

    def answer(self, fields: Mapping[str, object], where: str) -> object:
        answer = super().answer(fields, where)
        if self.needs_maths and not is_maths(answer):
            cause = f"{where}: this run has always dropped the answer {answer!r:.80}."
            raise InputError(cause, "Use a new run_dir to train on answers in words.")
        return answer


class _TextOnly(Cleaned):
    """The role and the text of a message that the release took, and that is refused since."""


def _message(entry: object, where: str) -> Message:
    """Takes the messages that the release took: those with a role and text."""
    written = written_message(entry) if _has_role(entry) else {}
    content = written.get("content", "" if "tool_calls" in written else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        cause = f"{where}: {entry!r:.80} is not a message with a role and text as its content."
        raise InputError(cause, "Correct it, or use a new run_dir.")
    try:
        return to_message(entry, where)
    except InputError:
        excuses(
            "a message that is now refused is reduced to its text, "
            "and counts as the user's if its role is unknown."
        )
        role = written["role"] if written["role"] in _ROLES else "user"
        text_only = {"role": role, "content": content}
        return cast(Message, _TextOnly.of(text_only, written | {"content": content}))


def _has_role(entry: object) -> bool:
    return isinstance(entry, Mapping) and isinstance(entry.get("role") or entry.get("from"), str)


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _as_shown(message: Message) -> Message:
    """The release knew no mark of what to learn, and no other name for the assistant."""
    written = as_written(message)
    if message["role"] == "assistant" != written["role"]:
        return {"role": "user", "content": written["content"]}
    return cast(Message, {name: message.get(name) for name in message if name in _SHOWN_FIELDS})


def reproducible_form(value: object) -> object:
    """Stands in for what JSON cannot hold, with nothing that differs between processes."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text


def _strings(value: object, seen: dict[int, object]) -> Iterator[str]:
    """Yields strings that identify what a grader computes, and are the same in every process.

    Comments, line numbers and state such as a client or a cache do not affect them.
    """
    if isinstance(value, str | int | float | None):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # Kept, so that its id is not used again.
    if isinstance(value, re.Pattern):
        yield repr(value.pattern)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _strings(item, seen)
    elif isinstance(value, Mapping):
        yield from _strings(list(value.items()), seen)
    elif isinstance(value, CodeType):
        yield value.co_code.hex()
        yield from _strings((value.co_names, value.co_consts), seen)
    elif callable(value):
        yield from _strings(_defining_parts(value), seen)


def _defining_parts(grader: object) -> object:
    """Returns the objects that decide what a callable computes."""
    if hasattr(grader, "load_before_call") and hasattr(grader, "load"):
        return grader.load()
    if isinstance(grader, functools.partial):
        return grader.func, grader.args, grader.keywords
    if inspect.ismethod(grader):
        return grader.__func__
    if dataclasses.is_dataclass(grader) and not isinstance(grader, type):
        values = [getattr(grader, field.name) for field in dataclasses.fields(grader)]
        return type(grader).__call__, values
    if not isinstance(grader, FunctionType):
        return getattr(grader, "__wrapped__", type(grader).__call__)
    if _module(grader).startswith("slicerl."):
        return grader.__name__
    return grader.__code__, grader.__defaults__, _used_by(grader)


def _module(function: object) -> str:
    return str(getattr(function, "__module__", ""))


def _used_by(function: FunctionType) -> list[object]:
    """Returns the constants that a function reads, and the functions of its file that it calls."""
    found = inspect.getclosurevars(function)
    used = []
    for _, value in sorted({**found.globals, **found.nonlocals}.items()):
        is_neighbour = callable(value) and _module(value) == _module(function)
        if is_neighbour or isinstance(value, str | int | float | re.Pattern):
            used.append(value)
    return used
