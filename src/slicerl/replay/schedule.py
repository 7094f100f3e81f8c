"""The schedule, which decides the problem that each ticket holds.

Within a lesson, the order follows from the seed alone. Which lesson comes next can depend on
rewards, but only on those of steps that were trained when the ticket was opened, and so never on
timing.
"""

import base64
import copy
import functools
import logging
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from slicerl.algorithms.credit import has_signal
from slicerl.algorithms.limits import worst_rewards
from slicerl.envs.mixture import Mixture, lessons_of
from slicerl.envs.protocol import Environment
from slicerl.rundir.records import Record
from slicerl.types import Group, Problem, Ticket

_RECENT_GROUPS = 12
# A lesson that seems solved or hopeless keeps this much of its weight, so that a change is noticed.
_LEAST_SHARE = 0.1

log = logging.getLogger(__name__)


@dataclass
class LessonProgress:
    """How far training has come in one lesson. Checkpoints store these fields by name."""

    dealt: int = 0
    """How many of its problems were put on tickets or skipped as solved."""
    credit: float = 0.0
    """How many tickets it is owed, by its weight."""
    recent: list[tuple[float, bool]] = field(default_factory=list)
    """For each of its last groups, the mean reward and whether the rewards differed."""
    open: bool = False
    ahead: set[int] = field(default_factory=set)
    """The places from `dealt` on to pass over. Their problems were trained before a change."""

    @staticmethod
    def of(record: Record) -> "LessonProgress":
        bits = np.unpackbits(np.frombuffer(base64.b64decode(record.get("ahead", "")), np.uint8))
        ahead = record["dealt"] + np.flatnonzero(bits)
        return replace(LessonProgress(**record), ahead=set(ahead.tolist()))

    def as_record(self) -> Record:
        record = vars(self) | {"recent": list(self.recent)}
        if ahead := record.pop("ahead"):  # As bits, since there may be millions.
            bits = np.bincount(np.fromiter(ahead, np.int64) - self.dealt)
            record["ahead"] = base64.b64encode(np.packbits(bits).tobytes()).decode()
        return record

    @property
    def position(self) -> int:
        """How many places of its order are used up."""
        return self.dealt + len(self.ahead)

    def has_reached(self, reward: float) -> bool:
        means = [mean for mean, _ in self.recent]
        return len(means) == _RECENT_GROUPS and statistics.fmean(means) >= reward


class Schedule:
    """Goes through each lesson's problems in a new order in each epoch.

    `width` is the number of tickets in a step. `state` is from an earlier schedule's `state()`.
    """

    def __init__(
        self,
        env: Environment,
        problems: Sequence[Problem],
        seed: int,
        width: int,
        state: Record | None = None,
    ) -> None:
        self._lessons = lessons_of(env)
        self._seed = seed
        self._width = width
        self._is_adaptive = isinstance(env, Mixture) and env.adaptive
        self._order = functools.lru_cache(2 * len(self._lessons))(self._shuffle)

        self._problems: dict[str, list[Problem]] = {}
        for name in self._lessons:
            self._problems[name] = [one for one in problems if one.lesson == name or not name]

        self._progress = {name: LessonProgress() for name in self._lessons}
        # For each open step, the lesson of each ticket and how many that lesson had dealt before.
        self._untrained: dict[str, list[tuple[str, int]]] = {}
        self._solved: dict[str, set[str]] = {name: set() for name in self._lessons}
        self.worst_rewards: dict[str, float] = {}
        """What an episode that runs into a limit may get in each lesson, by the steps so far."""
        self.offset = 0
        """The tickets before step s count as `s * width + offset`. Only a change makes it not 0."""
        self.course: Record = {}
        """What the order is of. It is stored with the state, for `replay/changes.py`."""
        if state:
            state = copy.deepcopy(state)
            self._progress = {
                name: LessonProgress.of(kept) for name, kept in state["lessons"].items()
            }
            self.offset = state.get("offset", 0)
            self.course = state.get("course", {})
            self._untrained = state["steps"]
            self.worst_rewards = state.get("worst_rewards", {})
            self._solved |= {name: set(ids) for name, ids in state.get("solved", {}).items()}
        self._unlock()

    def tickets(self, step: int) -> list[Ticket]:
        """Returns a step's tickets. Ask for the steps in order.

        A step that was open at a checkpoint has the same tickets after a resume with no change.
        """
        return self.tickets_at(step, range(self._width))

    def tickets_at(self, step: int, indices: range) -> list[Ticket]:
        """Returns some of a step's tickets. Indices past `width` add problems to an open step."""
        dealt = self._untrained.setdefault(str(step), [])
        while len(dealt) < indices.stop:
            dealt.append(self._next_problem())
        epoch = self.epoch_at(step)
        return [Ticket("train", step, n, self._problem(*dealt[n]), epoch) for n in indices]

    def epoch_at(self, step: int) -> float:
        """Returns the passes that so many steps make, if no problem is added or left out."""
        return (step * self._width + self.offset) / sum(map(len, self._problems.values()))

    @property
    def epoch(self) -> float:
        """The number of passes over the problems that the trained steps have made."""
        dealt = sum(progress.position for progress in self._progress.values())
        untrained = sum(map(len, self._untrained.values()))
        return (dealt - untrained) / sum(map(len, self._problems.values()))

    @property
    def solved(self) -> int:
        """The number of problems that are left out because they were solved."""
        return sum(map(len, self._solved.values()))

    def drop(self, solved: Iterable[Problem]) -> None:
        """Leaves solved problems out from now on, unless their lesson would then have none."""
        for problem in solved:
            name = "" if "" in self._lessons else problem.lesson
            self._solved[name].add(problem.id)
            if len(self._solved[name]) == len(self._problems[name]):
                what = f"the lesson {name}" if name else "the task"
                log.warning("Every problem of %s was solved, so all are dealt again.", what)
                self._solved[name].clear()

    def restore_solved(self) -> None:
        """Puts all the dropped problems back."""
        for ids in self._solved.values():
            ids.clear()

    def observe(self, step: int, groups: Sequence[Group]) -> list[str]:
        """Records a trained step's rewards, and returns the lessons that they unlocked."""
        del self._untrained[str(step)]
        self.worst_rewards = worst_rewards(groups, self.worst_rewards)
        for group in groups:
            rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
            if rewards:
                progress = self._progress.get("") or self._progress[group.ticket.problem.lesson]
                progress.recent.append((statistics.fmean(rewards), has_signal(group.episodes)))
                del progress.recent[:-_RECENT_GROUPS]
        return self._unlock()

    def state(self) -> Record:
        """Returns what a checkpoint must store for the schedule to go on from here."""
        lessons = {name: progress.as_record() for name, progress in self._progress.items()}
        state: Record = {"lessons": lessons, "steps": copy.deepcopy(self._untrained)}
        state["worst_rewards"] = dict(self.worst_rewards)
        state |= {"offset": self.offset, "course": self.course}
        solved = {name: sorted(ids) for name, ids in self._solved.items() if ids}
        return state | {"solved": solved} if solved else state

    def _unlock(self) -> list[str]:
        opened = []
        for name, lesson in self._lessons.items():
            progress = self._progress[name]
            is_earned = all(
                self._progress[other].has_reached(reward) for other, reward in lesson.after.items()
            )
            if is_earned and not progress.open:
                progress.open = True
                opened.append(name)
        return opened

    def _next_problem(self) -> tuple[str, int]:
        """Returns the next ticket's lesson, and the problem's number in that lesson's order.

        Each lesson is credited its share of the ticket, and the one with the most credit gets it.
        So the shares are exact, where random draws would only be right on average.
        """
        weights = {name: self._weight(name) for name, one in self._progress.items() if one.open}
        total = sum(weights.values())
        for name, weight in weights.items():
            self._progress[name].credit += weight / total
        chosen = max(weights, key=lambda name: self._progress[name].credit)
        progress = self._progress[chosen]
        progress.credit -= 1
        while progress.dealt in progress.ahead or self._is_solved(chosen, progress.dealt):
            progress.ahead.discard(progress.dealt)
            progress.dealt += 1
        progress.dealt += 1
        return chosen, progress.dealt - 1

    def _is_solved(self, name: str, number: int) -> bool:
        solved = self._solved[name]
        return bool(solved) and self._problem(name, number).id in solved

    def _weight(self, name: str) -> float:
        if not self._is_adaptive:
            return self._lessons[name].weight
        # Groups not yet seen count as having signal, so that a new lesson gets its chance.
        zero_variance = sum(not had_signal for _, had_signal in self._progress[name].recent)
        return self._lessons[name].weight * max(1 - zero_variance / _RECENT_GROUPS, _LEAST_SHARE)

    def _problem(self, name: str, number: int) -> Problem:
        epoch, place = divmod(number, len(self._problems[name]))
        return self._problems[name][int(self._order(name, epoch)[place])]

    def _shuffle(self, name: str, epoch: int) -> np.ndarray:
        return shuffled(self._seed, name, epoch, len(self._problems[name]))


def shuffled(seed: int, lesson: str, epoch: int, problems: int) -> np.ndarray:
    """Returns the order of a lesson's problems in one epoch."""
    # RandomState, because NumPy promises that its streams never change.
    return np.random.RandomState([seed, epoch, *lesson.encode()]).permutation(problems)
