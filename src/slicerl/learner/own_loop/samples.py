"""Remembers what a `Trainer` has sampled, so that datums get their routing and lag by themselves.

A datum is known by its tokens alone. It matches a sample if either begins with the other, so it
may leave out a stop token, or go on with a tool's answer.
"""

import bisect
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import psutil

from slicerl.sampler.requests import Reply, SamplingParams
from slicerl.types import Datum
from slicerl.worker.job import Job

_LEAST_STEPS_KEPT = 7
"""The learner's metrics have room for this much lag in any run."""
_SHARE_OF_MEMORY = 0.25
_OVERHEAD_BYTES = 1000
_OWN_CHOICE = np.int16(-1)
"""In place of an expert, it lets the learner's router choose."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Sample:
    """What is known of one reply, beside its tokens."""

    step: int
    """The trainer's step when it ended."""
    prompt_tokens: int
    versions: np.ndarray
    is_of_snapshot: bool
    is_reshaped: bool
    """Whether its log-probs are of another distribution than the learner computes."""
    routing: tuple[np.ndarray, ...] | None

    def size(self, inputs: bytes) -> int:
        routing = sum(part.nbytes for part in self.routing or ())
        return len(inputs) + self.versions.nbytes + routing + _OVERHEAD_BYTES


class SampleMemory:
    """The samples of the last few steps, by their inputs: all their tokens but the last."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._most_lag = max(_LEAST_STEPS_KEPT, job.config.replay.max_lag)
        self._room = _SHARE_OF_MEMORY * psutil.virtual_memory().total
        self._samples: OrderedDict[bytes, _Sample] = OrderedDict()
        """The oldest comes first."""
        self._sorted: list[bytes] = []
        self._warned: set[str] = set()

    def add(
        self,
        prompt: np.ndarray,
        reply: Reply,
        step: int,
        params: SamplingParams,
        is_of_snapshot: bool,
    ) -> None:
        inputs = prompt.tobytes() + np.array(reply.tokens[:-1], np.int32).tobytes()
        if inputs in self._samples:
            self._forget(inputs)
        versions = np.array(reply.versions, np.int32)
        temperature = params.temperature or 1  # Greedy replies have the plain log-probs.
        is_cut = params.top_p < 1 or params.top_k is not None
        is_reshaped = is_cut or temperature != self._job.config.sampling.temperature
        sample = _Sample(step, len(prompt), versions, is_of_snapshot, is_reshaped, reply.routing)
        self._samples[inputs] = sample
        bisect.insort(self._sorted, inputs)
        self._room -= sample.size(inputs)
        while self._samples:
            inputs, oldest = next(iter(self._samples.items()))
            if self._room >= 0 and step - oldest.step <= self._most_lag:
                break
            self._forget(inputs)

    def completed(self, datums: Sequence[Datum], step: int) -> list[Datum]:
        """Returns the datums with the lag and the routing of the samples that they match.

        Routing that other weights chose is replayed only beside the log-probs that go with it.
        """
        completed = []
        for datum in datums:
            sample = self._find(datum.tokens)
            has_logprobs = not np.isnan(datum.sampler_logprobs[0])
            if has_logprobs:
                self._warn_of_mismatch(sample)
            if sample:
                is_current = not sample.is_of_snapshot and sample.versions[0] == step
                routing = sample.routing if has_logprobs or is_current else None
                datum = replace(datum, lag=self._lag(datum, sample, step), routing=routing)
            completed.append(datum)
        if any(datum.routing for datum in completed):
            return list(map(self._with_whole_routing, completed))
        return completed

    def by_prompt(self, sequences: Sequence[np.ndarray]) -> list[tuple[int, list[int]]]:
        """Returns the length of each sampled prompt, with the sequences that reply to it."""
        found = defaultdict(list)
        for number, tokens in enumerate(sequences):
            sample = self._find(tokens)
            if sample and sample.prompt_tokens < len(tokens):
                found[sample.prompt_tokens, tokens[: sample.prompt_tokens].tobytes()].append(number)
        return [(length, numbers) for (length, _), numbers in found.items()]

    def _find(self, tokens: np.ndarray) -> _Sample | None:
        inputs = tokens[:-1].tobytes()
        at = bisect.bisect_left(self._sorted, inputs)
        if at < len(self._sorted) and self._sorted[at].startswith(inputs):
            return self._samples[self._sorted[at]]
        if at and inputs.startswith(self._sorted[at - 1]):
            return self._samples[self._sorted[at - 1]]
        return None

    def _forget(self, inputs: bytes) -> None:
        self._room += self._samples.pop(inputs).size(inputs)
        del self._sorted[bisect.bisect_left(self._sorted, inputs)]

    def _lag(self, datum: Datum, sample: _Sample, step: int) -> np.ndarray:
        """Tokens before and after the reply get the lag of its nearer end."""
        places = np.arange(len(datum.tokens)) - sample.prompt_tokens
        return np.clip(step - sample.versions.take(places, mode="clip"), 0, self._most_lag)

    def _with_whole_routing(self, datum: Datum) -> Datum:
        """Fills up what was not recorded, since one pass takes routing for all inputs or none."""
        model = self._job.architecture
        assert model.experts and isinstance(datum.routing, tuple | None)
        recorded = datum.routing or ()
        missing = len(datum.tokens) - 1 - sum(map(len, recorded))
        if missing <= 0:
            return datum
        rest = np.broadcast_to(_OWN_CHOICE, (missing, model.routed_layers, model.experts.chosen))
        return replace(datum, routing=(*recorded, rest))

    def _warn_of_mismatch(self, sample: _Sample | None) -> None:
        """Says once why a datum's log-probs will differ from the learner's under equal weights."""
        config = self._job.config
        if sample is None and self._job.architecture.experts and config.learner.replay_routing:
            warning = (
                "A datum has log-probs, but its tokens are no sample of this trainer's last "
                f"{self._most_lag} steps. So the learner chooses its own experts for it."
            )
        elif sample and sample.is_reshaped:
            warning = (
                "A datum was sampled with top_k or top_p, or at another temperature than the "
                "learner's, which is sampling.temperature. Its importance ratios include that "
                "difference."
            )
        else:
            return
        if warning not in self._warned:
            self._warned.add(warning)
            log.warning(warning)
