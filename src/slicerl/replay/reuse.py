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


class ReusePool:
    """It is not saved, so it starts empty after a restart."""

    def __init__(self, config: Config) -> None:
        self._replay, self._learner = config.replay, config.learner
        self._kept: list[_Kept] = []

    def refill(self, step: int, groups: Sequence[Group]) -> tuple[list[Group], Record]:
        """The groups to train on, and a record of which were replaced by which."""
        age, times = self._replay.reuse_age, self._replay.reuse_times
        if not age:
            return list(groups), {}
        self._kept = [
            kept
            for kept in self._kept
            if step - kept.group.ticket.step <= age and kept.uses < times
        ]
        # The least used first, and of those the newest. None comes twice in a step.
        offers = iter(sorted(self._kept, key=lambda kept: (kept.uses, -kept.group.ticket.step)))
        chosen, reused = [], []
        for index, group in enumerate(groups):
            if advantages([episode.reward for episode in group.episodes], self._learner).any():
                self._kept.append(_Kept(group))
            elif offer := next(offers, None):
                offer.uses += 1
                group = offer.group
                reused.append(
                    {
                        "index": index,
                        "from_step": group.ticket.step,
                        "from_index": group.ticket.index,
                    }
                )
            chosen.append(group)
        return chosen, {"replayed": len(reused) / len(groups), "reused": reused}
