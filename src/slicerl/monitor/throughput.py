"""How fast a run goes, and what holds it back."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from slicerl.rundir.records import Record

# Work beside the learner's hides behind it, so a wait of this share shows which side is slower.
_TELLING_SHARE = 0.2


def tokens_per_second(steps: Collection[Record]) -> float:
    """Sampled tokens, or for a run that samples nothing, those that it read."""
    tokens = sum(row.get("sampled_tokens") or row.get("tokens", 0) for row in steps)
    seconds = sum(row["step_seconds"] for row in steps)
    return tokens / seconds if seconds else 0.0


@dataclass
class _Spent:
    """The learner's seconds, by what it did or waited for."""

    total: float = 0.0
    training: float = 0.0
    rollouts: float = 0.0
    checkpoints: float = 0.0
    evaluation: float = 0.0
    idle_worker: float = 0.0
    """Not the learner's: how long a rollout worker had no ticket."""

    def add(self, row: Record, earlier: Record | None) -> None:
        self.total += row["step_seconds"]
        self.training += row["train_seconds"]
        self.rollouts += row["learner_wait_seconds"]
        self.idle_worker += row.get("rollout_wait_seconds") or 0
        if earlier:
            self.checkpoints += earlier.get("checkpoint_wait_seconds", 0)
            # A step's own seconds leave out the waits for an evaluation, and the clock does not.
            evaluation = max(0, row["time"] - earlier["time"] - row["step_seconds"])
            self.evaluation += evaluation
            self.total += evaluation

    @property
    def publishing(self) -> float:
        return self.total - self.training - self.rollouts - self.checkpoints - self.evaluation

    def percent(self, seconds: float) -> str:
        return f"{min(1, seconds / self.total):.0%}"


def bottleneck(steps: Sequence[Record], max_lag: int) -> str | None:
    """One sentence. It leaves out each start's first step, which compiles, if there are others."""
    spent = _Spent()
    for earlier, row in pairwise(steps):
        if earlier["incarnation"] == row["incarnation"]:
            spent.add(row, earlier)
    if not spent.total:
        for row in steps:
            spent.add(row, None)
    if not spent.total:
        return None

    stalls = [
        (spent.rollouts, _slow_rollouts(spent, max_lag)),
        (spent.checkpoints, _stall("saving checkpoints", "raise checkpoint_every")),
        (spent.evaluation, _stall("evaluation", "raise eval.every or lower eval.problems")),
        (spent.publishing, _stall("handing out new weights", "take larger steps or use LoRA")),
    ]
    seconds, sentence = max(stalls)
    # With no lag nothing overlaps, and the longer part is the slower one.
    if seconds > (_TELLING_SHARE * spent.total if max_lag else spent.training):
        return sentence.format(share=spent.percent(seconds))
    return (
        f"The bottleneck is training: updates took {spent.percent(spent.training)} of the "
        "learner's time, so a larger learner slice would help most."
    )


def _slow_rollouts(spent: _Spent, max_lag: int) -> str:
    if not max_lag:
        return _stall("rollouts", "add rollout workers, or raise replay.max_lag to overlap them")
    if spent.idle_worker > _TELLING_SHARE * spent.total:
        idle = f"workers were idle {spent.percent(spent.idle_worker)} of it too"
        return _stall("the slowest episodes", "raise replay.max_lag", f", and {idle}")
    return _stall("rollouts", "add rollout workers, or speed up graders and tools")


def _stall(cause: str, remedy: str, detail: str = "") -> str:
    return (
        f"The bottleneck is {cause}: the learner stood still for that {{share}} of its time"
        f"{detail}, so {remedy}."
    )
