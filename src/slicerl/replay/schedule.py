"""Which problem each ticket holds.

Within a lesson that follows from the seed alone. Which lesson comes next can depend on rewards, but only on those
of steps that were trained when the ticket was opened, so it does not depend on timing.
"""

import copy
import functools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from slicerl.envs.mixture import Mixture, lessons_of
from slicerl.envs.protocol import Environment
from slicerl.types import Group, Problem, Ticket

_RECENT_GROUPS = 12
# A lesson that seems solved or hopeless keeps this much of its weight, so that a change is noticed.
_LEAST_SHARE = 0.1


class Schedule:
    """Goes through each lesson's problems in a new order in each epoch. `state` is from an earlier one's `state()`."""

    def __init__(
        self,
        env: Environment,
        problems: Sequence[Problem],
        seed: int,
        width: int,
        state: dict[str, Any] | None = None,
    ) -> None:
        self._lessons, self._width = lessons_of(env), width
        self._is_adaptive = isinstance(env, Mixture) and env.adaptive
        self._problems = {
            name: [p for p in problems if p.lesson == name or not name] for name in self._lessons
        }

        @functools.lru_cache(2 * len(self._lessons))
        def order(name: str, epoch: int) -> np.ndarray:
            # RandomState, because NumPy promises that its streams never change.
            return np.random.RandomState([seed, epoch, *name.encode()]).permutation(
                len(self._problems[name])
            )

        self._order = order
        fresh = {
            name: {"dealt": 0, "credit": 0.0, "recent": [], "open": False} for name in self._lessons
        }
        state = copy.deepcopy(state) or {"lessons": fresh, "steps": {}}
        self._progress: dict[str, dict[str, Any]] = state["lessons"]
        self._untrained: dict[str, list[tuple[str, int]]] = state["steps"]
        self._unlock()

    def tickets(self, step: int) -> list[Ticket]:
        """Ask for the steps in order. One that was opened before a checkpoint gets the same tickets after it."""
        if str(step) not in self._untrained:
            self._untrained[str(step)] = [self._deal() for _ in range(self._width)]
        return [
            Ticket("train", step, index, self._problem(*dealt))
            for index, dealt in enumerate(self._untrained[str(step)])
        ]

    def observe(self, step: int, groups: Sequence[Group]) -> list[str]:
        """Takes note of a trained step, and returns the lessons that it opened."""
        del self._untrained[str(step)]
        for group in groups:
            rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
            if rewards and (
                progress := self._progress.get("") or self._progress[group.ticket.problem.lesson]
            ):
                seen = [statistics.fmean(rewards), len(set(rewards)) > 1]
                progress["recent"] = [*progress["recent"], seen][-_RECENT_GROUPS:]
        return self._unlock()

    def state(self) -> dict[str, Any]:
        return copy.deepcopy({"lessons": self._progress, "steps": self._untrained})

    def _unlock(self) -> list[str]:
        def has_reached(name: str, reward: float) -> bool:
            recent = self._progress[name]["recent"]
            return (
                len(recent) == _RECENT_GROUPS
                and statistics.fmean(mean for mean, _ in recent) >= reward
            )

        opened = []
        for name, lesson in self._lessons.items():
            if not self._progress[name]["open"] and all(
                has_reached(*needed) for needed in lesson.after.items()
            ):
                self._progress[name]["open"] = True
                opened.append(name)
        return opened

    def _deal(self) -> tuple[str, int]:
        """Each lesson earns its share of a ticket and the richest gets it, so shares are exact rather than drawn."""
        weights = {
            name: self._weight(name)
            for name, progress in self._progress.items()
            if progress["open"]
        }
        for name, weight in weights.items():
            self._progress[name]["credit"] += weight / sum(weights.values())
        name = max(weights, key=lambda name: self._progress[name]["credit"])
        progress = self._progress[name]
        progress["credit"] -= 1
        progress["dealt"] += 1
        return name, progress["dealt"] - 1

    def _weight(self, name: str) -> float:
        if not self._is_adaptive:
            return self._lessons[name].weight
        # Groups not yet seen count as having signal, so that a new lesson gets its chance.
        flat = sum(not had_signal for _, had_signal in self._progress[name]["recent"])
        return self._lessons[name].weight * max(1 - flat / _RECENT_GROUPS, _LEAST_SHARE)

    def _problem(self, name: str, number: int) -> Problem:
        epoch, place = divmod(number, len(self._problems[name]))
        return self._problems[name][int(self._order(name, epoch)[place])]
