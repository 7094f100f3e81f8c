"""Several environments in one run. `replay/curriculum.py` decides how much of each a step gets."""

import dataclasses
import graphlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from slicerl.envs.protocol import Environment, Policy
from slicerl.errors import InputError
from slicerl.types import Problem, Score, Split


@dataclass(frozen=True)
class Lesson:
    """`after` names other lessons, and the recent mean reward that each must reach before this one opens."""

    env: Environment
    weight: float = 1.0
    after: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Mixture:
    """With `adaptive`, a lesson counts for more the more of its recent groups had signal."""

    lessons: Mapping[str, Lesson]
    adaptive: bool = False

    def __post_init__(self) -> None:
        if not self.lessons or not all(
            isinstance(lesson, Lesson) for lesson in self.lessons.values()
        ):
            raise InputError(
                "A mixture needs lessons.", 'Write it as in Mixture({"sums": Lesson(env), ...}).'
            )
        for name, lesson in self.lessons.items():
            if not 0 < lesson.weight < math.inf:
                raise InputError(
                    f"The weight of lesson {name} is {lesson.weight}.", "Make it a number above 0."
                )
            if isinstance(lesson.env, Mixture):
                raise InputError(
                    f"Lesson {name} is a mixture itself.", "List its lessons in the outer mixture."
                )
            for missing in lesson.after.keys() - self.lessons.keys():
                raise InputError(
                    f"Lesson {name} comes after {missing}, which is not a lesson.",
                    "Correct the name.",
                )
        try:
            graphlib.TopologicalSorter(
                {name: lesson.after for name, lesson in self.lessons.items()}
            ).prepare()
        except graphlib.CycleError as error:
            cause = f"These lessons wait for each other: {', '.join(error.args[1][1:])}."
            raise InputError(cause, "Let one of them start with no `after`.") from None

    @property
    def max_turns(self) -> int:
        return max(getattr(lesson.env, "max_turns", 1) for lesson in self.lessons.values())

    def problems(self, split: Split) -> list[Problem]:
        """The lessons take turns, so that the first few problems cover them all."""
        numbered: list[tuple[int, Problem]] = []
        for name, lesson in self.lessons.items():
            problems = lesson.env.problems(split)
            numbered += enumerate(
                dataclasses.replace(p, id=f"{name}/{p.id}", lesson=name) for p in problems
            )
        return [problem for _, problem in sorted(numbered, key=lambda pair: pair[0])]

    async def play(self, problem: Problem, policy: Policy) -> float | Score | None:
        own = dataclasses.replace(
            problem, id=problem.id.removeprefix(f"{problem.lesson}/"), lesson=""
        )
        return await self.lessons[problem.lesson].env.play(own, policy)


def lessons_of(env: Environment) -> Mapping[str, Lesson]:
    """Any other environment is a mixture of one lesson with no name."""
    return env.lessons if isinstance(env, Mixture) else {"": Lesson(env)}
