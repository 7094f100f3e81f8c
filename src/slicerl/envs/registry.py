"""Builds the environment that the `env` settings describe."""

from dataclasses import fields

from slicerl.config import EnvConfig
from slicerl.envs.builtin.arithmetic import Arithmetic
from slicerl.envs.builtin.calculator import Calculator
from slicerl.envs.builtin.guessing import Guessing
from slicerl.envs.builtin.gym import ReasoningGym
from slicerl.envs.dataset import Dataset
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError, raise_all

_REASON = r" Think step by step, and put the final answer in \boxed{{}}."
_GSM8K = {
    "train": "hub:openai/gsm8k:main:train",
    "eval": "hub:openai/gsm8k:main:test",
    "prompt_template": "{question}" + _REASON,
}
_MATH = {
    "train": "hub:DigitalLearningGmbH/MATH-lighteval:default:train",
    "eval": "hub:DigitalLearningGmbH/MATH-lighteval:default:test",
    "prompt_template": "{problem}" + _REASON,
    "answer_field": "solution",
}
# Each type's class, and the arguments that it gets unless a setting says otherwise.
_TYPES: dict[str, tuple[type, dict[str, str]]] = {
    "dataset": (Dataset, {}),
    "gsm8k": (Dataset, _GSM8K),
    "math": (Dataset, _MATH),
    "arithmetic": (Arithmetic, {}),
    "guessing": (Guessing, {}),
    "calculator": (Calculator, {}),
    "reasoning_gym": (ReasoningGym, {}),
}
_FOR_EVERY_TYPE = ("type", "grader_timeout", "grader_processes")


def make_env(config: EnvConfig) -> Environment:
    """The environment of `config.type`, also for use as a lesson of a mixture. No file is read yet."""
    if config.type not in _TYPES:
        raise InputError(
            f"env.type {config.type!r} is not a task.", f"Use one of {', '.join(_TYPES)}."
        )
    kind, preset = _TYPES[config.type]
    names = [field.name for field in fields(config) if field.name not in _FOR_EVERY_TYPE]
    given = {
        name: getattr(config, name)
        for name in names
        if getattr(config, name) != getattr(EnvConfig(), name)
    }
    raise_all(
        InputError(
            f"env.{name} is set, but env.type {config.type} has no use for it.",
            f"Remove env.{name}, or choose another env.type.",
        )
        for name in given
        if name not in {field.name for field in fields(kind)}
    )
    return kind(**preset | given)
