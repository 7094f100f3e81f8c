"""A game of several turns: find a hidden number from hints."""

from dataclasses import dataclass
from typing import ClassVar

from slicerl.envs.graders.numbers import find_numbers
from slicerl.envs.protocol import Policy
from slicerl.types import Problem, Score, Split

_CHOICES = 5


@dataclass(frozen=True)
class Guessing:
    """The reward is 1 for finding one of five numbers within three guesses. Evaluation uses ranges of its own."""

    system_prompt: str | None = None
    max_turns: ClassVar[int] = 3

    def problems(self, split: Split) -> list[Problem]:
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        question = "I am thinking of a number from {} to {}. What is your guess?"
        return [
            Problem(
                f"{low}:{secret}",
                [*system, {"role": "user", "content": question.format(low, low + _CHOICES - 1)}],
                secret,
            )
            for low in range(1, 61)
            if (low % 8 == 3) == (split == "eval")
            for secret in range(low, low + _CHOICES)
        ]

    async def play(self, problem: Problem, policy: Policy) -> Score:
        messages = list(problem.messages)
        for turn in range(1, self.max_turns + 1):
            reply = await policy.reply(messages)
            numbers = find_numbers(reply)
            if numbers and numbers[-1].value == problem.answer:
                return Score(1.0, {"turns": turn})
            if not numbers:
                hint = "That is not a number. Guess again."
            else:
                hint = f"It is {'higher' if numbers[-1].value < problem.answer else 'lower'}. Guess again."
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": hint}]
        return Score(0.0, {"turns": self.max_turns})
