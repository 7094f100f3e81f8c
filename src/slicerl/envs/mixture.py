"""Mixtures and curricula: several environments in one run.

The replay buffer's schedule decides how many of a step's problems come from each.
"""

import dataclasses
import graphlib
import itertools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field

from slicerl.envs.protocol import Environment, Policy
from slicerl.errors import InputError
from slicerl.types import Problem, Score, Split


@dataclass(frozen=True)
class Lesson:
    """One environment of a mixture, with its weight and the conditions under which it starts.

    `after` maps the names of other lessons to rewards. This lesson opens once the recent mean
    reward of each of them has reached its value. `top_reward` takes the place of
    `alarms.top_reward` for this lesson.
    """

    env: Environment
    weight: float = 1.0
    after: Mapping[str, float] = field(default_factory=dict)
    top_reward: float | None = None


@dataclass(frozen=True)
class Mixture:
    """An environment that trains on several others, which are its named lessons.

    With `adaptive`, a lesson's weight is scaled by the share of its recent groups whose rewards
    varied.
    """

    lessons: Mapping[str, Lesson]
    adaptive: bool = False

    def __post_init__(self) -> None:
        lessons = self.lessons.values()
        if not lessons or not all(isinstance(lesson, Lesson) for lesson in lessons):
            remedy = 'Write it as in Mixture({"sums": Lesson(env), ...}).'
            raise InputError("A mixture needs lessons.", remedy)
        for name, lesson in self.lessons.items():
            self._check_lesson(name, lesson)
        self._check_no_cycle()

    def _check_lesson(self, name: str, lesson: Lesson) -> None:
        if not 0 < lesson.weight < math.inf:
            cause = f"The weight of lesson {name} is {lesson.weight}."
            raise InputError(cause, "Make it a number above 0.")
        for reward in [*lesson.after.values(), lesson.top_reward or 0]:
            if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
                cause = f"Lesson {name} names the reward {reward!r:.60}."
                raise InputError(cause, "Give finite numbers in `after` and `top_reward`.")
        if isinstance(lesson.env, Mixture):
            cause = f"Lesson {name} is a mixture itself."
            raise InputError(cause, "List its lessons in the outer mixture.")
        for earlier in lesson.after:
            if earlier not in self.lessons:
                cause = f"Lesson {name} comes after {earlier}, which is not a lesson."
                raise InputError(cause, "Correct the name.")

    def _check_no_cycle(self) -> None:
        waits_for = {name: lesson.after for name, lesson in self.lessons.items()}
        try:
            graphlib.TopologicalSorter(waits_for).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][1:]
            cause = f"These lessons wait for each other: {', '.join(cycle)}."
            raise InputError(cause, "Let one of them start with no `after`.") from None

    @property
    def max_turns(self) -> int:
        return max(getattr(lesson.env, "max_turns", 1) for lesson in self.lessons.values())

    def problems(self, split: Split) -> list[Problem]:
        """Returns all lessons' problems, interleaved so that the first few cover every lesson."""
        by_lesson = [self._problems_of(name, split) for name in self.lessons]
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*by_lesson))
        return [problem for problem in interleaved if problem is not None]

    def _problems_of(self, name: str, split: Split) -> list[Problem]:
        problems = self.lessons[name].env.problems(split)
        return [dataclasses.replace(own, id=f"{name}/{own.id}", lesson=name) for own in problems]

    async def play(self, problem: Problem, policy: Policy) -> float | Score | None:
        env, own = unmixed(self, problem)
        return await env.play(own, policy)


def unmixed(env: Environment, problem: Problem) -> tuple[Environment, Problem]:
    """Returns the environment that a problem comes from, and the problem as it gave it."""
    if not isinstance(env, Mixture):
        return env, problem
    own_id = problem.id.removeprefix(f"{problem.lesson}/")
    return env.lessons[problem.lesson].env, dataclasses.replace(problem, id=own_id, lesson="")


def lessons_of(env: Environment) -> Mapping[str, Lesson]:
    """Returns a mixture's lessons. Any other environment counts as one lesson named ""."""
    return env.lessons if isinstance(env, Mixture) else {"": Lesson(env)}
