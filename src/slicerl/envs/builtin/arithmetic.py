"""Sums of two small numbers: a task that a 135M model learns in minutes on a CPU."""

import itertools
from dataclasses import dataclass

from slicerl.chat.thinking import after_thinking
from slicerl.envs.data.prompts import conversation
from slicerl.envs.graders.numbers import find_numbers
from slicerl.envs.protocol import Policy
from slicerl.types import Problem, Score, Split

_TERMS = range(1, 21)
# Every term is in two pairs, and no two pairs have the same total. b + a is held out with a + b.
_HELD_OUT = frozenset(
    zip(
        (1, 1, 2, 2, 3, 4, 4, 5, 6, 6, 7, 8, 9, 9, 10, 11, 13, 14, 16, 17),
        (3, 12, 5, 17, 7, 8, 19, 10, 11, 14, 15, 18, 12, 16, 20, 13, 15, 18, 19, 20),
        strict=True,
    )
)


@dataclass(frozen=True)
class Arithmetic:
    """Asks "What is a + b?". A right last number earns 0.5, or 1 if the reply also stopped."""

    system_prompt: str | None = None

    def problems(self, split: Split) -> list[Problem]:
        problems = []
        for a, b in itertools.product(_TERMS, _TERMS):
            held_out = (a, b) in _HELD_OUT or (b, a) in _HELD_OUT
            if held_out == (split == "eval"):
                messages = conversation(f"What is {a} + {b}?", self.system_prompt)
                problems.append(Problem(f"{a}+{b}", messages, a + b))
        return problems

    async def play(self, problem: Problem, policy: Policy) -> Score:
        reply = await policy.reply(problem.messages)
        numbers = find_numbers(after_thinking(reply))
        right = bool(numbers) and numbers[-1].value == problem.answer
        solved = right and not policy.truncated
        return Score(0.5 * right + 0.5 * solved, {"solved": float(solved)})
