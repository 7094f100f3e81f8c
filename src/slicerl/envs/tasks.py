"""The tasks that `env.type` names, and `make_env`, which builds one from the settings."""

import ast
import functools
import itertools
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, fields
from fractions import Fraction
from types import ModuleType
from typing import Any, ClassVar

from slicerl.chat.messages import after_thinking
from slicerl.config import Config, EnvConfig, settings
from slicerl.envs.code.task import Code
from slicerl.envs.data.prompts import conversation
from slicerl.envs.dataset import Dataset
from slicerl.envs.graders.builtin import reward_range
from slicerl.envs.graders.maths import math_answer
from slicerl.envs.graders.notation import Number, find_numbers
from slicerl.envs.gym_sandbox import SandboxedScorers, evaluates_replies, scorers_of_this_loop
from slicerl.envs.mixture import lessons_of
from slicerl.envs.protocol import Environment, Policy
from slicerl.envs.tools import Tool, reply_with_tools
from slicerl.envs.verifiers.env import Verifiers
from slicerl.errors import InputError, raise_all
from slicerl.types import Problem, Score, Split

_THINK_AND_BOX = r" Think step by step, and put the final answer in \boxed{{}}."
_PRESETS = {
    "gsm8k": {
        "train": "hub:openai/gsm8k:main:train",
        "eval": "hub:openai/gsm8k:main:test",
        "prompt_template": "{question}" + _THINK_AND_BOX,
        "grader": "math_answer",
    },
    "math": {
        "train": "hub:DigitalLearningGmbH/MATH-lighteval:default:train",
        "eval": "hub:DigitalLearningGmbH/MATH-lighteval:default:test",
        "prompt_template": "{problem}" + _THINK_AND_BOX,
        "answer_field": "solution",
        "grader": "math_answer",
    },
}
"""The arguments that these types give `Dataset`, unless the user writes another value."""
_SETTINGS_OF_EVERY_TYPE = (
    "type",
    "grader_timeout",
    "grader_processes",
    "bad_rows",
    "prefill",
    "limit_reward",
    "episode_timeout",
    "reward_model",
    "reward_model_weight",
    "max_open_episodes",
)

_SUM_TERMS = range(1, 21)
# Every term is in two held-out pairs, and no two pairs have the same sum.
_HELD_OUT_SUMS = frozenset(
    zip(
        (1, 1, 2, 2, 3, 4, 4, 5, 6, 6, 7, 8, 9, 9, 10, 11, 13, 14, 16, 17),
        (3, 12, 5, 17, 7, 8, 19, 10, 11, 14, 15, 18, 12, 16, 20, 13, 15, 18, 19, 20),
        strict=True,
    )
)

_GUESSING_RANGE = 5

_CALCULATOR_PROBLEMS = 2100
_CALCULATOR_HELD_OUT = 100
_LONGEST_EXPRESSION = 200
_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}

_GYM_PROBLEMS = {"eval": 100, "train": 2000}
_GYM_INSTRUCTION = "Give your final answer between <answer> and </answer>."


def make_env(config: EnvConfig) -> Environment:
    """Returns the environment that the `env` settings describe. It reads no file yet.

    A script can also use it for a lesson of a mixture.
    """
    if config.type not in _TASKS:
        cause = f"env.type {config.type!r} is not a task."
        raise InputError(cause, f"Use one of {', '.join(_TASKS)}.")
    task = _TASKS[config.type]
    preset = _PRESETS.get(config.type, {})
    written = settings.written(config)
    accepted = {argument.name for argument in fields(task) if argument.init}
    unused = [name for name in written if name not in accepted and _would_be_ignored(config, name)]
    raise_all(_unused_setting(name, config.type) for name in unused)

    arguments = dict(preset)
    if "prompt_template" in preset and "prompt_field" in written:
        arguments["prompt_template"] = f"{{{config.prompt_field}}}{_THINK_AND_BOX}"
    arguments |= {name: written[name] for name in written if name in accepted}
    return task(**arguments)


def top_rewards(config: Config, env: Environment) -> dict[str, float | None]:
    """Returns the best reward of each lesson, or None where nothing says what that is."""
    tops = {}
    for name, lesson in lessons_of(env).items():
        named = config.alarms.top_reward if lesson.top_reward is None else lesson.top_reward
        is_built_in = named is None and config.env.reward_model is None
        tops[name] = _built_in_top_reward(lesson.env) if is_built_in else named
    return tops


def _built_in_top_reward(env: Environment) -> float | None:
    """A subclass may reward in its own way, so only the built-in classes themselves count."""
    if type(env) is Dataset and not env.reward_funcs:
        known = reward_range(env.grade)
        return known[1] if known else None
    return 1.0 if type(env) in (Arithmetic, Guessing, Calculator, ReasoningGym, Code) else None


def _would_be_ignored(config: EnvConfig, name: str) -> bool:
    """Returns whether a setting that the task does not take was changed from its default."""
    is_default = getattr(config, name) == getattr(EnvConfig(), name)
    return not (is_default or name in _SETTINGS_OF_EVERY_TYPE or name.startswith("sandbox"))


def _unused_setting(setting: str, env_type: str) -> InputError:
    return InputError(
        f"env.{setting} is set, but env.type {env_type} has no use for it.",
        f"Remove env.{setting}, or choose another env.type.",
    )


@dataclass(frozen=True)
class Arithmetic:
    """Asks "What is a + b?" up to 20. A 135M model learns it in minutes on a CPU.

    A reply whose last number is right earns 0.5, or 1 if it also stopped. If a + b is held out for
    evaluation, so is b + a.
    """

    system_prompt: str | None = None

    def problems(self, split: Split) -> list[Problem]:
        problems = []
        for a, b in itertools.product(_SUM_TERMS, _SUM_TERMS):
            held_out = (a, b) in _HELD_OUT_SUMS or (b, a) in _HELD_OUT_SUMS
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


@dataclass(frozen=True)
class Guessing:
    """A game in which the model has three guesses, with hints, to find one of five numbers.

    Finding it earns 1. Evaluation uses other ranges of numbers than training.
    """

    system_prompt: str | None = None
    max_turns: ClassVar[int] = 3

    def problems(self, split: Split) -> list[Problem]:
        problems = []
        for low in range(1, 61):
            held_out = low % 8 == 3
            if held_out != (split == "eval"):
                continue
            high = low + _GUESSING_RANGE - 1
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


def calculate(expression: str) -> str:
    """Works out an arithmetic expression exactly.

    Args:
        expression: Numbers, brackets and + - * /, such as 12 * (3 + 4).
    """
    if len(expression) > _LONGEST_EXPRESSION:
        raise ValueError("the expression is too long")
    try:
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError("that is not an expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return str(value if value.is_integer() else float(value))


def _evaluate(node: ast.expr) -> Fraction:
    """Evaluates a parsed expression by walking its tree, so the model's text is never run."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(operand))
    raise ValueError("only numbers, brackets and + - * / are allowed")


@dataclass(frozen=True)
class Calculator:
    """Asks "What is a * b + c?" for three-digit numbers, and offers a calculator as a tool.

    A right final reply earns 1. The chat template must support tools.
    """

    system_prompt: str | None = None
    max_turns: ClassVar[int] = 3
    tools: ClassVar[tuple[Tool, ...]] = (calculate,)

    def problems(self, split: Split) -> list[Problem]:
        terms = _distinct_terms()
        chosen = terms[:_CALCULATOR_HELD_OUT] if split == "eval" else terms[_CALCULATOR_HELD_OUT:]
        return [self._problem(a, b, c) for a, b, c in chosen]

    async def play(self, problem: Problem, policy: Policy) -> float | None:
        reply = await reply_with_tools(policy, problem.messages, self.tools)
        return await policy.run(math_answer, reply, problem.answer)

    def _problem(self, a: int, b: int, c: int) -> Problem:
        messages = conversation(f"What is {a} * {b} + {c}?", self.system_prompt)
        return Problem(f"{a}*{b}+{c}", messages, a * b + c)


def _distinct_terms() -> list[tuple[int, ...]]:
    generator = random.Random(0)
    numbers = [100 + int(900 * generator.random()) for _ in range(3 * _CALCULATOR_PROBLEMS)]
    return list(dict.fromkeys(itertools.batched(numbers, 3)))


@dataclass(frozen=True)
class ReasoningGym:
    """A task of the reasoning-gym package, scored by that task's own scorer.

    The model's answer is the content of the reply's last <answer> tag, or else the whole reply.
    """

    task: str | None = None
    task_args: dict[str, object] | None = None
    system_prompt: str | None = _GYM_INSTRUCTION

    def problems(self, split: Split) -> list[Problem]:
        """Returns the split's problems. Repeated questions are dropped, so none is in both."""
        generated = self._tasks(sum(_GYM_PROBLEMS.values()))
        by_question = {entry["question"]: entry for entry in generated}
        problems = []
        for number, (question, entry) in enumerate(by_question.items()):
            messages = conversation(question, self.system_prompt)
            problems.append(Problem(f"{self.task}-{number}", messages, entry))
        held_out = min(_GYM_PROBLEMS["eval"], len(problems) // 5)
        return problems[:held_out] if split == "eval" else problems[held_out:]

    @property
    def needs_sandbox(self) -> bool:
        """Whether the task's scorer evaluates the reply as code."""
        return _gym_evaluates(self.task)

    @property
    def shared_process(self) -> bool:
        return self.needs_sandbox  # Its episodes then share the sandboxes that score.

    async def play(self, problem: Problem, policy: Any) -> float:
        reply = after_thinking(await policy.reply(problem.messages))
        if not self.needs_sandbox or policy.sandboxes.spec.kind == "none":
            return await policy.run(self._score, reply, problem.answer)
        scorers = scorers_of_this_loop()
        if repr(self) not in scorers:
            scorers[repr(self)] = SandboxedScorers(policy.sandboxes.spec, self._maker(1))
        return await scorers[repr(self)].score(_gym_answer(reply), problem.answer)

    def _score(self, reply: str, entry: dict[str, object]) -> float:
        return self._tasks(1).score_answer(_gym_answer(reply), entry)

    def _maker(self, size: int) -> Callable[[], Any]:
        arguments = {"seed": 0, "size": size} | (self.task_args or {})
        return functools.partial(_import_gym().create_dataset, self.task, **arguments)

    def _tasks(self, size: int) -> Any:
        gym = _import_gym()
        if self.task not in gym.factory.DATASETS:
            known = ", ".join(sorted(gym.factory.DATASETS))
            raise InputError(f"env.task is {self.task!r}.", f"Use one of {known}.")
        try:
            return self._maker(size)()
        except (TypeError, ValueError, AssertionError) as error:
            cause = f"env.task_args do not suit {self.task}: {error}."
            raise InputError(cause, "See the task's config class in reasoning-gym.") from error


def _gym_answer(reply: str) -> str:
    tagged = _import_gym().utils.extract_answer(reply)
    return reply.strip() if tagged is None else tagged


@functools.cache
def _gym_evaluates(task: str | None) -> bool:
    known = _import_gym().factory.DATASETS
    return task in known and evaluates_replies(known[task][0])


def _import_gym() -> ModuleType:
    try:
        import reasoning_gym
    except ImportError as error:
        raise InputError(
            "env.type reasoning_gym needs the reasoning-gym package.",
            "Install the gym extra: `uv run --extra gym slicerl ...`, or `pip install '.[gym]'`.",
        ) from error
    return reasoning_gym


_TASKS: dict[str, type] = {
    "dataset": Dataset,
    "code": Code,
    "gsm8k": Dataset,
    "math": Dataset,
    "arithmetic": Arithmetic,
    "guessing": Guessing,
    "calculator": Calculator,
    "reasoning_gym": ReasoningGym,
    "verifiers": Verifiers,
}
