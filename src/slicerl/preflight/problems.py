"""Reads an environment's problems for a run, and checks their ids, overlap and lengths."""

import contextlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

from slicerl.algorithms.dpo import Pair
from slicerl.chat.conversation import Chat
from slicerl.chat.template import Tools
from slicerl.checkpoints import released
from slicerl.config import Config, SamplingConfig
from slicerl.envs.data.fields import Fields
from slicerl.envs.data.problems import BadRows, RowFormat
from slicerl.envs.data.prompts import with_parts_joined
from slicerl.envs.data.sources import check_not_splits
from slicerl.envs.dataset import Dataset, first_of_each
from slicerl.envs.graders.notation import as_text
from slicerl.envs.mixture import Mixture
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.types import Demonstration, Problem, Split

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
    if released.excuses(f"{cause} They stay, so the score may overstate what was learned."):
        return []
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


def usable[Made](
    problems: Sequence[Problem],
    make: Callable[[Problem], Made],
    split: Split,
    config: Config,
    warnings: list[str],
) -> list[Made]:
    """Applies `make` to each problem. One for which it raises InputError is a bad row."""
    bad = BadRows()
    made = []
    for problem in problems:
        try:
            made.append(make(problem))
        except InputError as error:
            where = problem.origin or f"Problem {problem.id}"
            bad.add(where, InputError(f"{where}: {error.cause}", error.remedy))
    if bad.count and (config.env.bad_rows == "refuse" or not made):
        raise bad.refusal(split, good=len(made))
    if bad.count:
        warnings.append(bad.notice(split, good=len(made)))
    return made


def whole_prompts(
    problems: Sequence[Problem],
    split: Split,
    config: Config,
    chat: Chat,
    tools: Mapping[str, Tools],
    warnings: list[str],
) -> list[Problem]:
    """Returns the problems whose prompts reach the model whole, and do not give the reply away."""

    def checked(problem: Problem) -> Problem:
        runnable = tools.get(problem.lesson)
        if runnable and problem.tools and _names(runnable) != _names(problem.tools):
            raise InputError(
                f"The row offers the tools {_names(problem.tools)}, and the dataset runs "
                f"{_names(runnable)}.",
                "Remove the column 'tools', or give the dataset the same tools.",
            )
        try:
            chat.template.check_whole(problem.messages, runnable or problem.tools)
        except InputError:
            if not released.excuses("the chat template leaves a part of some prompts out."):
                raise
        if problem.messages[-1]["role"] == "assistant" and not is_meant_as_prefill(problem, config):
            raise InputError(
                "The prompt ends with a reply of the assistant, which the model would be shown.",
                "Remove it. If the model is meant to continue it, set env.prefill to true.",
            )
        return problem

    return usable(problems, checked, split, config, warnings)


def is_meant_as_prefill(problem: Problem, config: Config) -> bool:
    """Returns whether the user means a prompt's last reply to be continued.

    Only a row is in doubt, since datasets often hold their worked solutions there.
    """
    return config.env.prefill or not problem.origin


def first_prompt(problem: Problem, chat: Chat, tools: Mapping[str, Tools]) -> tuple[str, list[int]]:
    """Returns the text and the ids that the model sees first. To fine-tune, that is a whole row."""
    if isinstance(problem, Demonstration):
        ids = problem.examples[0].tokens.tolist()
        return chat.tokenizer.decode(ids), ids
    offered = tools.get(problem.lesson) or problem.tools
    return chat.render(problem.messages, offered), chat.encode(problem.messages, offered)


def rejected_row(problem: Problem, chat: Chat) -> tuple[str, list[int]] | None:
    """Returns the same as `first_prompt` for the rejected side, if the problem is a pair."""
    if not isinstance(problem, Pair):
        return None
    ids = problem.examples[problem.chosen_examples].tokens.tolist()
    return chat.tokenizer.decode(ids), ids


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


def _names(tools: Sequence[Mapping[str, Any]]) -> list[str]:
    return sorted(tool["function"]["name"] for tool in tools)


def _leaked(train: Sequence[Problem], held_out: Sequence[Problem]) -> list[Problem]:
    """Returns the held-out problems that have the prompt of a training problem."""
    if not held_out:
        return []
    same_prompt: dict[str, list[Problem]] = {_prompt_key(problem): [] for problem in held_out}
    for problem in train:
        same_prompt.get(_prompt_key(problem), []).append(problem)
    sizes = Counter(problem.lesson for problem in train)
    leaked = []
    for held in held_out:
        twins = same_prompt[_prompt_key(held)]
        # A game may open every episode with the same words, and differ only in its answer.
        opens_all = len(twins) > 1 and len(twins) >= sizes[twins[0].lesson]
        if opens_all or not held.origin:
            twins = [twin for twin in twins if _answer_key(twin) == _answer_key(held)]
        if twins:
            leaked.append(held)
    return leaked


def _prompt_key(problem: Problem) -> str:
    """Returns what a problem asks, without its spacing, its ids and any reply that it ends with."""
    messages = problem.messages
    if problem.origin and len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1] if isinstance(problem.answer, Fields) else messages
    said = [
        [message.get("role"), str(message.get("content")).split(), _functions(message)]
        for message in messages
    ]
    return json.dumps([said, problem.tools], default=str)


def _functions(message: Mapping[str, Any]) -> list[object]:
    return [call.get("function") for call in message.get("tool_calls") or ()]


def _answer_key(problem: Problem) -> str:
    answer = problem.answer
    return as_text(answer) if isinstance(answer, str | int | float) else repr(answer)


def _lengths_over_limit(
    limit: int, problems: Sequence[Problem], chat: Chat, tools: Mapping[str, Tools]
) -> dict[str, int]:
    """Maps the id of each problem with more than `limit` prompt tokens to that number."""
    # No token is shorter than a byte, so most prompts need not be tokenised.
    maybe_too_long = {}
    for problem in problems:
        text = chat.render(problem.messages, tools.get(problem.lesson) or problem.tools)
        if len(text.encode(errors="replace")) + _TOKENS_A_TOKENIZER_MAY_ADD > limit:
            maybe_too_long[problem.id] = text
    if not maybe_too_long:
        return {}
    lengths = map(len, chat.tokenize(list(maybe_too_long.values())))
    return {
        name: length for name, length in zip(maybe_too_long, lengths, strict=True) if length > limit
    }
