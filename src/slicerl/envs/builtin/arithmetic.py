"""Sums of two small numbers: a task that a 135M model learns in minutes on a CPU."""

from dataclasses import dataclass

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
    """Asks "What is a + b?". The reward is 0.5 if the last number is right, and 1 if the reply also stopped."""

    system_prompt: str | None = None

    def problems(self, split: Split) -> list[Problem]:
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return [
            Problem(
                f"{a}+{b}", [*system, {"role": "user", "content": f"What is {a} + {b}?"}], a + b
            )
            for a in _TERMS
            for b in _TERMS
            if ((min(a, b), max(a, b)) in _HELD_OUT) == (split == "eval")
        ]

    async def play(self, problem: Problem, policy: Policy) -> Score:
        numbers = find_numbers(await policy.reply(problem.messages))
        right = bool(numbers) and numbers[-1].value == problem.answer
        solved = right and not policy.truncated
        return Score(0.5 * right + 0.5 * solved, {"solved": float(solved)})
