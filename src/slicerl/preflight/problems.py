"""Checks on an environment's problems."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import batched

from slicerl.chat import Chat
from slicerl.chat.template import Tools
from slicerl.config import Config, SamplingConfig
from slicerl.envs.dataset import Dataset
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.types import Problem, Split


def read_problems(
    env: Environment, split: Split, config: Config, *, is_needed: bool
) -> Sequence[Problem]:
    if split == "eval" and config.eval.problems == 0:
        if is_needed:
            raise InputError(
                "eval.problems is 0, so there is nothing to evaluate.",
                "Raise it, or set it to null.",
            )
        return []
    problems = list(env.problems(split))
    if not all(isinstance(problem, Problem) for problem in problems):
        raise InputError(
            f"problems({split!r}) gave something other than problems.",
            "Return a list of slicerl.Problem.",
        )
    is_named = isinstance(env, Dataset) and getattr(env, split) is not None
    if not problems and (is_needed or is_named or config.eval.every):
        raise InputError(
            f"There are no {split} problems.",
            f"Set env.{split} to a file with rows, or choose an env.type.",
        )
    for name, count in Counter(problem.id for problem in problems).most_common(1):
        if count > 1:
            raise InputError(
                f"{count} {split} problems have the id {name!r}.",
                "Give each problem an id of its own.",
            )
    return problems[: config.eval.problems] if split == "eval" else problems


def check_overlap(problems: Mapping[Split, Sequence[Problem]]) -> list[InputError]:
    def content(problem: Problem) -> str:
        return json.dumps(problem.messages, default=str)

    held_out: dict[str, list[Problem]] = {}
    for problem in problems.get("eval", ()):
        held_out.setdefault(content(problem), []).append(problem)
    # A game may open every episode with the same words, and differ only in its hidden answer.
    leaked = {
        twin.id: twin
        for problem in (problems.get("train", ()) if held_out else ())
        for twin in held_out.get(content(problem), ())
        if repr(twin.answer) == repr(problem.answer)
    }
    if not leaked:
        return []
    example = next(iter(leaked.values())).messages[-1].get("content")
    cause = f"{len(leaked)} evaluation problems are also in training, such as {example!r:.80}."
    return [
        InputError(
            cause, "Take them out of one split, or the score will overstate what was learned."
        )
    ]


def within_limit(
    problems: Sequence[Problem],
    split: Split,
    chat: Chat,
    tools: Mapping[str, Tools],
    sampling: SamplingConfig,
) -> Sequence[Problem]:
    """The problems whose prompts fit. Any other is refused, unless the user asked to drop it."""
    limit = sampling.max_prompt_tokens
    lengths: dict[str, int] = {}
    for batch in batched(problems, 1024):
        # No token is shorter than a byte, so most prompts need not be tokenised. A tokenizer may add a space.
        texts = {
            problem.id: chat.render(problem.messages, tools.get(problem.lesson))
            for problem in batch
        }
        doubtful = {
            name: text
            for name, text in texts.items()
            if len(text.encode(errors="replace")) + 8 > limit
        }
        encoded = chat.tokenize(list(doubtful.values())) if doubtful else []
        lengths |= {
            name: len(ids) for name, ids in zip(doubtful, encoded, strict=True) if len(ids) > limit
        }
    if lengths and (sampling.long_prompts == "refuse" or len(lengths) == len(problems)):
        longest = max(lengths, key=lengths.__getitem__)
        drop = ", or set sampling.long_prompts to drop" if len(lengths) < len(problems) else ""
        raise InputError(
            f"{len(lengths)} of {len(problems)} {split} prompts are over sampling.max_prompt_tokens ({limit}). "
            f"The longest, problem {longest}, has {lengths[longest]} tokens.",
            f"Raise sampling.max_prompt_tokens to {lengths[longest]}{drop}.",
        )
    return [problem for problem in problems if problem.id not in lengths]
