"""One step of learning: from datums to updated weights, and the metrics of that."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from slicerl.algorithms.datums import episode_datums
from slicerl.algorithms.presets import Algorithm, scheduled_rate
from slicerl.config import LearnerConfig
from slicerl.learner.client import LearnerClient, PassMetrics
from slicerl.learner.packing import require_routing
from slicerl.rundir.records import Record
from slicerl.types import Datum, Group
from slicerl.worker.job import Job

_NOTHING_TRAINED = {
    "loss": 0.0,
    "grad_norm": 0.0,
    "updated": False,
    "trained_tokens": 0,
    "clipped": 0.0,
    "mismatch_kl": 0.0,
    "mismatch_by_lag": {},
}


async def learn(
    learner: LearnerClient,
    job: Job,
    step: int,
    minibatches: Sequence[list[Datum]],
    mismatch_limit: float,
) -> Record:
    """Makes an update of each minibatch that has datums, `updates_per_step` times over.

    If sampler and learner differ by more than `mismatch_limit`, the weights stay as they are.
    """
    config = job.config.learner
    minibatches = [datums for datums in minibatches if datums]
    rate: float | None = scheduled_rate(config, step, job.config.steps)
    if config.optimizer is not None:
        rate = await learner.learning_rate(step)
    every_datum = itertools.chain.from_iterable(minibatches)
    metrics: Record = {"signal": any(datum.advantages.any() for datum in every_datum)}
    if rate is not None:
        metrics["learning_rate"] = rate
    if not minibatches:
        return _NOTHING_TRAINED | metrics

    if job.architecture.experts and config.replay_routing and not job.is_supervised:
        require_routing(itertools.chain.from_iterable(minibatches))
    passes = [await learner.forward_backward(minibatches[0])]
    if passes[0].mismatch_kl > mismatch_limit:
        await learner.zero_grad()
        return _summary(passes, job) | metrics | {"updated": False}

    later = await _later_updates(learner, minibatches, config)
    metrics["updated"] = can_go_on = await learner.optim_step(rate or 0.0)
    for datums in later:
        if not can_go_on:
            break
        passes.append(await learner.forward_backward(datums))
        can_go_on = await learner.optim_step(rate or 0.0)
    clipped = statistics.fmean(one.clipped for one in passes)
    return _summary(passes[: len(minibatches)], job) | metrics | {"clipped": clipped}


async def _later_updates(
    learner: LearnerClient, minibatches: list[list[Datum]], config: LearnerConfig
) -> list[list[Datum]]:
    """The datums of each update after the first. Call it while the weights are still the step's."""
    order = (list(range(len(minibatches))) * config.updates_per_step)[1:]
    ready = dict(enumerate(minibatches))
    if Algorithm.of(config).clip_against == "learner":
        for number in sorted(set(order)):
            datums = minibatches[number]
            ready[number] = [
                dataclasses.replace(datum, old_logprobs=logprobs)
                for datum, logprobs in zip(datums, await learner.forward(datums), strict=True)
            ]
    return [ready[number] for number in order]


def _summary(passes: Sequence[PassMetrics], job: Job) -> Record:
    """Of the first pass over each minibatch. Only the very first can tell the mismatch."""
    first = passes[0]
    counts = [one.trained_tokens for one in passes]
    summary = {
        "loss": _mean([one.loss for one in passes]),
        "grad_norm": _mean([one.grad_norm for one in passes]),
        "trained_tokens": sum(counts),
        "clipped": first.clipped,
        "mismatch_kl": first.mismatch_kl,
        "mismatch_by_lag": first.mismatch_by_lag,
    }
    if job.has_reference:
        summary["kl"] = _mean([one.kl for one in passes], counts)
    for name in first.own:
        summary[f"loss/{name}"] = _mean([one.own[name] for one in passes], counts)
    for name in first.routing:
        summary[name] = _mean([one.routing[name] for one in passes], counts)
    return summary


def _mean(values: list[float], weights: list[int] | None = None) -> float:
    """Unlike `statistics.fmean`, it takes infinities of both signs."""
    return float(np.average(values, weights=weights))


async def measure_mismatch(learner: LearnerClient, step: int, groups: Sequence[Group]) -> Record:
    """Compares sampler and learner on one group that the current weights sampled."""
    datums: list[Datum] = []
    for group in groups:
        for episode in group.episodes:
            datums += episode_datums(episode, step, 0, advantage=0.0, weight=0.0)
        if datums:
            break
    if not datums:
        return {}
    gaps = []
    for datum, logprobs in zip(datums, await learner.forward(datums), strict=True):
        gaps.append((logprobs - datum.sampler_logprobs)[datum.trained])
    gap = np.concatenate(gaps, dtype=np.float64)
    mismatch = float(np.mean(np.expm1(gap) - gap))
    return {"mismatch_kl": mismatch, "mismatch_by_lag": {"0": mismatch}}
