"""Experience replay: an earlier group with signal takes the place of a zero-variance group."""

from collections.abc import Sequence
from dataclasses import dataclass

from slicerl.algorithms.advantages import has_advantage
from slicerl.config import Config
from slicerl.rundir.records import Record
from slicerl.types import Group


@dataclass
class _PooledGroup:
    group: Group
    uses: int = 0

    @property
    def step(self) -> int:
        return self.group.ticket.step


class ReusePool:
    """The recent groups that had signal. It is not saved, so it starts empty after a restart."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._kept: list[_PooledGroup] = []

    def refill(self, step: int, groups: Sequence[Group]) -> tuple[list[Group], Record]:
        """Returns the groups to train on, and metrics that say which were replaced by which."""
        if not self._config.replay.reuse_age:
            return list(groups), {}
        self._kept = [kept for kept in self._kept if self._is_usable(kept, step)]
        # The least used first, and of those the newest. None comes twice in a step.
        candidates = iter(sorted(self._kept, key=lambda kept: (kept.uses, -kept.step)))
        chosen = list(groups)
        reused = []
        for index, group in enumerate(groups):
            if has_advantage(group, self._config.learner):
                self._kept.append(_PooledGroup(group))
            elif candidate := next(candidates, None):
                candidate.uses += 1
                chosen[index] = candidate.group
                source = {"from_step": candidate.step, "from_index": candidate.group.ticket.index}
                reused.append({"index": index, **source})
        return chosen, {"replayed": len(reused) / len(groups), "reused": reused}

    def _is_usable(self, kept: _PooledGroup, step: int) -> bool:
        replay = self._config.replay
        return step - kept.step <= replay.reuse_age and kept.uses < replay.reuse_times
