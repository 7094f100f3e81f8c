"""Products too long to do in one's head, and a calculator to do them with."""

import ast
import itertools
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

from slicerl.envs.data.prompts import conversation
from slicerl.envs.graders import math_answer
from slicerl.envs.protocol import Policy
from slicerl.envs.tools import Tool, reply_with_tools
from slicerl.types import Problem, Split

_PROBLEMS = 2100
_HELD_OUT = 100
_LONGEST_EXPRESSION = 200
_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str:
    """Works out an arithmetic expression exactly.

    Args:
        expression: Numbers, brackets and + - * /, such as 12 * (3 + 4).
    """
    if len(expression) > _LONGEST_EXPRESSION:
        raise ValueError("the expression is too long")
    try:
        value = _value(ast.parse(expression.strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError("that is not an expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return str(value if value.is_integer() else float(value))


def _value(node: ast.expr) -> Fraction:
    """Walks the parsed tree. Nothing that the model wrote is ever run."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left), _value(right))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand))
    raise ValueError("only numbers, brackets and + - * / are allowed")


@dataclass(frozen=True)
class Calculator:
    """Asks "What is a * b + c?". A right final reply earns 1. The template must support tools."""

    system_prompt: str | None = None
    max_turns: ClassVar[int] = 3
    tools: ClassVar[tuple[Tool, ...]] = (calculate,)

    def problems(self, split: Split) -> list[Problem]:
        terms = _distinct_terms()
        chosen = terms[:_HELD_OUT] if split == "eval" else terms[_HELD_OUT:]
        return [self._problem(a, b, c) for a, b, c in chosen]

    async def play(self, problem: Problem, policy: Policy) -> float | None:
        reply = await reply_with_tools(policy, problem.messages, self.tools)
        return await policy.run(math_answer, reply, problem.answer)

    def _problem(self, a: int, b: int, c: int) -> Problem:
        messages = conversation(f"What is {a} * {b} + {c}?", self.system_prompt)
        return Problem(f"{a}*{b}+{c}", messages, a * b + c)


def _distinct_terms() -> list[tuple[int, ...]]:
    generator = random.Random(0)
    numbers = [100 + int(900 * generator.random()) for _ in range(3 * _PROBLEMS)]
    return list(dict.fromkeys(itertools.batched(numbers, 3)))
