"""Reads an environment's problems for a run, and checks their ids, overlap and lengths."""

import contextlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched

from slicerl.chat.conversation import Chat
from slicerl.chat.template import Tools
from slicerl.config import Config, SamplingConfig
from slicerl.envs.data.problems import RowFormat
from slicerl.envs.data.prompts import with_parts_joined
from slicerl.envs.data.sources import check_not_splits
from slicerl.envs.dataset import Dataset, first_of_each
from slicerl.envs.mixture import Mixture
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.types import Problem, Split

_TOKENS_A_TOKENIZER_MAY_ADD = 8


def read_problems(
    env: Environment, split: Split, config: Config, warnings: list[str], *, is_needed: bool
) -> Sequence[Problem]:
    """Returns a split's validated problems, and adds the reader's warnings to `warnings`.

    With `is_needed`, a split with no problems is an error.
    """
    if split == "eval" and config.eval.problems == 0:
        if is_needed:
            raise InputError(
                "eval.problems is 0, so there is nothing to evaluate.",
                "Raise it, or set it to null.",
            )
        return []
    if split == "eval" and isinstance(env, Dataset):
        check_not_splits(env.eval)
    if config.env.bad_rows == "drop":
        env = _dropping_bad_rows(env)
    with _collecting_warnings(warnings):
        problems = list(env.problems(split))
    if not all(isinstance(problem, Problem) for problem in problems):
        raise InputError(
            f"problems({split!r}) gave something other than problems.",
            "Return a list of slicerl.Problem.",
        )
    is_set = isinstance(env, Dataset) and getattr(env, split) is not None
    if not problems and (is_needed or is_set or config.eval.every):
        raise InputError(
            f"There are no {split} problems.",
            f"Set env.{split} to a file with rows, or choose an env.type.",
        )
    _check_unique_ids(problems, split)
    return first_of_each(problems, config.eval.problems) if split == "eval" else problems


def check_overlap(problems: Mapping[Split, Sequence[Problem]]) -> list[InputError]:
    """Returns an error if any evaluation problem is also a training problem."""
    leaked = _leaked(problems.get("train", ()), problems.get("eval", ()))
    if not leaked:
        return []
    example = leaked[0].messages[-1].get("content")
    cause = f"{len(leaked)} evaluation problems are also in training, such as {example!r:.80}."
    remedy = "Take them out of one split, or the score will overstate what was learned."
    return [InputError(cause, remedy)]


def join_text_parts(problems: Sequence[Problem], chat: Chat) -> Sequence[Problem]:
    """Returns the problems with their text parts joined as the chat template joins them."""
    separator = chat.template.part_separator
    joined = []
    for problem in problems:
        messages = with_parts_joined(problem.messages, separator)
        is_same = messages is problem.messages
        joined.append(problem if is_same else replace(problem, messages=messages))
    return joined


def within_limit(
    problems: Sequence[Problem],
    split: Split,
    chat: Chat,
    tools: Mapping[str, Tools],
    sampling: SamplingConfig,
) -> Sequence[Problem]:
    """Returns the problems whose prompts fit in `sampling.max_prompt_tokens`.

    A longer prompt is an error, unless `sampling.long_prompts` says to drop it. `tools` holds each
    lesson's tools.
    """
    limit = sampling.max_prompt_tokens
    too_long: dict[str, int] = {}
    for batch in batched(problems, 1024):
        too_long |= _lengths_over_limit(limit, batch, chat, tools)

    some_fit = len(too_long) < len(problems)
    if too_long and (sampling.long_prompts == "refuse" or not some_fit):
        longest = max(too_long, key=too_long.__getitem__)
        drop = ", or set sampling.long_prompts to drop" if some_fit else ""
        raise InputError(
            f"{len(too_long)} of {len(problems)} {split} prompts are over "
            f"sampling.max_prompt_tokens ({limit}). "
            f"The longest, problem {longest}, has {too_long[longest]} tokens.",
            f"Raise sampling.max_prompt_tokens to {too_long[longest]}{drop}.",
        )
    return [problem for problem in problems if problem.id not in too_long]


def _dropping_bad_rows(env: Environment) -> Environment:
    """Applies `env.bad_rows: drop` to a script's datasets too, also inside a mixture."""
    if isinstance(env, Dataset):
        return replace(env, bad_rows="drop")
    if not isinstance(env, Mixture):
        return env
    lessons = {}
    for name, lesson in env.lessons.items():
        lessons[name] = replace(lesson, env=_dropping_bad_rows(lesson.env))
    return replace(env, lessons=lessons)


@contextlib.contextmanager
def _collecting_warnings(warnings: list[str]) -> Iterator[None]:
    """Diverts what the dataset's reader logs into `warnings`, without repeats."""

    def divert(record: logging.LogRecord) -> bool:
        if record.getMessage() not in warnings:
            warnings.append(record.getMessage())
        return False

    with contextlib.ExitStack() as undo:
        for module in (Dataset.__module__, RowFormat.__module__):
            log = logging.getLogger(module)
            log.addFilter(divert)
            undo.callback(log.removeFilter, divert)
        yield


def _check_unique_ids(problems: Sequence[Problem], split: Split) -> None:
    uses = Counter(problem.id for problem in problems)
    for name, count in uses.most_common(1):
        if count > 1:
            cause = f"{count} {split} problems have the id {name!r}."
            raise InputError(cause, "Give each problem an id of its own.")


def _leaked(train: Sequence[Problem], held_out: Sequence[Problem]) -> list[Problem]:
    """Returns the held-out problems that have the prompt and the answer of a training problem."""
    if not held_out:
        return []
    by_prompt = defaultdict(list)
    for problem in held_out:
        by_prompt[_prompt_key(problem)].append(problem)
    leaked = {}
    for problem in train:
        for held in by_prompt.get(_prompt_key(problem), ()):
            # A game may open every episode with the same words, and differ only in its answer.
            if repr(held.answer) == repr(problem.answer):
                leaked[held.id] = held
    return list(leaked.values())


def _prompt_key(problem: Problem) -> str:
    return json.dumps(problem.messages, default=str)


def _lengths_over_limit(
    limit: int, problems: Sequence[Problem], chat: Chat, tools: Mapping[str, Tools]
) -> dict[str, int]:
    """Maps the id of each problem with more than `limit` prompt tokens to that number."""
    # No token is shorter than a byte, so most prompts need not be tokenised.
    maybe_too_long = {}
    for problem in problems:
        text = chat.render(problem.messages, tools.get(problem.lesson))
        if len(text.encode(errors="replace")) + _TOKENS_A_TOKENIZER_MAY_ADD > limit:
            maybe_too_long[problem.id] = text
    if not maybe_too_long:
        return {}
    lengths = map(len, chat.tokenize(list(maybe_too_long.values())))
    return {
        name: length for name, length in zip(maybe_too_long, lengths, strict=True) if length > limit
    }
