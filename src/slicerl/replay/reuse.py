"""Replay: a flat group teaches nothing, so an earlier group that had signal may take its place."""

from collections.abc import Sequence
from dataclasses import dataclass

from slicerl.algorithms.advantages import advantages
from slicerl.config import Config
from slicerl.rundir.records import Record
from slicerl.types import Group


@dataclass
class _Kept:
    group: Group
    uses: int = 0

    @property
    def step(self) -> int:
        return self.group.ticket.step


class ReusePool:
    """It is not saved, so it starts empty after a restart."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._kept: list[_Kept] = []

    def refill(self, step: int, groups: Sequence[Group]) -> tuple[list[Group], Record]:
        """The groups to train on, and a record of which were replaced by which."""
        if not self._config.replay.reuse_age:
            return list(groups), {}
        self._kept = [kept for kept in self._kept if self._is_usable(kept, step)]
        # The least used first, and of those the newest. None comes twice in a step.
        offers = iter(sorted(self._kept, key=lambda kept: (kept.uses, -kept.step)))
        chosen = list(groups)
        reused = []
        for index, group in enumerate(groups):
            rewards = [episode.reward for episode in group.episodes]
            if advantages(rewards, self._config.learner).any():
                self._kept.append(_Kept(group))
            elif offer := next(offers, None):
                offer.uses += 1
                chosen[index] = offer.group
                source = {"from_step": offer.step, "from_index": offer.group.ticket.index}
                reused.append({"index": index, **source})
        return chosen, {"replayed": len(reused) / len(groups), "reused": reused}

    def _is_usable(self, kept: _Kept, step: int) -> bool:
        replay = self._config.replay
        return step - kept.step <= replay.reuse_age and kept.uses < replay.reuse_times
