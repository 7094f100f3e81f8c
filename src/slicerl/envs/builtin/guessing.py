"""A game of several turns: find a hidden number from hints."""

from dataclasses import dataclass
from typing import ClassVar

from slicerl.chat.thinking import after_thinking
from slicerl.envs.data.prompts import conversation
from slicerl.envs.graders.numbers import Number, find_numbers
from slicerl.envs.protocol import Policy
from slicerl.types import Problem, Score, Split

_CHOICES = 5


@dataclass(frozen=True)
class Guessing:
    """Finding one of five numbers within three guesses earns 1. Evaluation has its own ranges."""

    system_prompt: str | None = None
    max_turns: ClassVar[int] = 3

    def problems(self, split: Split) -> list[Problem]:
        problems = []
        for low in range(1, 61):
            held_out = low % 8 == 3
            if held_out != (split == "eval"):
                continue
            high = low + _CHOICES - 1
            question = f"I am thinking of a number from {low} to {high}. What is your guess?"
            for secret in range(low, high + 1):
                messages = conversation(question, self.system_prompt)
                problems.append(Problem(f"{low}:{secret}", messages, secret))
        return problems

    async def play(self, problem: Problem, policy: Policy) -> Score:
        messages = list(problem.messages)
        for turn in range(1, self.max_turns + 1):
            reply = await policy.reply(messages)
            numbers = find_numbers(after_thinking(reply))
            if numbers and numbers[-1].value == problem.answer:
                return Score(1.0, {"turns": turn})
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": _hint(numbers, problem.answer)})
        return Score(0.0, {"turns": self.max_turns})


def _hint(numbers: list[Number], secret: int) -> str:
    guess = numbers[-1].value if numbers else None
    if guess is None:
        return "That is not a number. Guess again."
    direction = "higher" if guess < secret else "lower"
    return f"It is {direction}. Guess again."
