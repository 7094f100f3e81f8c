"""Sums up what a `Trainer`'s verbs did between two updates, as the metrics of a step."""

import numbers
import time
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from slicerl.errors import InputError
from slicerl.learner.client import PassMetrics
from slicerl.rundir.records import Record
from slicerl.sampler.requests import Reply

# The report reads the last two together with counts that only the built-in loop has.
_RESERVED = (
    *("step", "time", "incarnation", "mismatch_by_lag", "step_seconds", "train_seconds"),
    *("learner_wait_seconds", "checkpoint_wait_seconds", "groups", "episodes"),
)


class StepTally:
    """The step under way."""

    def __init__(self) -> None:
        self.passes: list[PassMetrics] = []
        self.logged: Record = {}
        self.has_begun = False
        """Whether it has sampled or computed a gradient."""
        self.seconds: dict[str, float] = defaultdict(float)
        """How long the learner has worked, by the kind of work."""
        self.tokens = 0
        self._began = time.monotonic()
        self._reply_lengths: list[int] = []
        self._truncated = 0
        self._logprob_sum = 0.0

    def add_reply(self, reply: Reply) -> None:
        self._reply_lengths.append(len(reply.tokens))
        self._truncated += reply.finish == "length"
        self._logprob_sum += sum(reply.logprobs)

    def record(self) -> Record:
        """Returns the metrics of its samples and its time, with what was logged on top."""
        seconds = time.monotonic() - self._began
        sampled = sum(self._reply_lengths)
        record: Record = {"sampled_tokens": sampled, "tokens": self.tokens}
        if sampled:
            record |= {
                "entropy": -self._logprob_sum / sampled,
                "reply_tokens": sampled / len(self._reply_lengths),
                "truncated": self._truncated / len(self._reply_lengths),
            }
        times = {
            "step_seconds": seconds,
            "train_seconds": self.seconds["train"],
            "checkpoint_wait_seconds": self.seconds["save"],
            "learner_wait_seconds": max(0.0, seconds - sum(self.seconds.values())),
            "tokens_per_second": (sampled or self.tokens) / seconds,
            "time": time.time(),
        }
        return record | times | self.logged


def checked_metrics(given: object) -> Record:
    """Returns what a user logs as plain numbers, or raises InputError."""
    if not isinstance(given, Mapping):
        raise InputError(f"The metrics are {given!r:.60}.", 'Give a dict, as in {"reward": 0.5}.')
    metrics = {}
    for name, value in given.items():
        if not isinstance(name, str) or name in _RESERVED:
            raise InputError(f"A metric cannot have the name {name!r:.60}.", "Give it another.")
        if getattr(value, "shape", None) == ():
            value = np.asarray(value).item()
        if not isinstance(value, numbers.Real | None):
            raise InputError(f"The metric {name} is {value!r:.60}.", "Give one number, or None.")
        metrics[name] = value if isinstance(value, int | None) else float(value)
    return metrics
