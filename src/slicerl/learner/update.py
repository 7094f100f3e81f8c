"""One step of learning: from graded groups to updated weights, and the metrics of that."""

import dataclasses
import statistics
from collections.abc import Sequence

import numpy as np

from slicerl.algorithms.datums import episode_datums, rl_datums
from slicerl.algorithms.learning_rate import learning_rate
from slicerl.algorithms.presets import Algorithm
from slicerl.learner.client import LearnerClient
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
    learner: LearnerClient, job: Job, step: int, groups: Sequence[Group], mismatch_limit: float
) -> Record:
    """If sampler and learner differ by more than `mismatch_limit`, the weights stay as they are."""
    config = job.config.learner
    datums = rl_datums(groups, step, config, job.max_turns * job.config.sampling.max_new_tokens)
    rate = learning_rate(config, step, job.config.steps)
    metrics: Record = {"signal": any(datum.advantages.any() for datum in datums)}
    if config.optimizer is None:
        metrics["learning_rate"] = rate
    if not datums:
        return _NOTHING_TRAINED | metrics

    first = await learner.forward_backward(datums)
    metrics = dataclasses.asdict(first) | metrics
    if not config.kl_coef:
        del metrics["kl"]
    if first.mismatch_kl > mismatch_limit:
        await learner.zero_grad()
        return metrics | {"updated": False}

    if config.updates_per_step > 1 and Algorithm.of(config).clip_against == "learner":
        datums = [
            dataclasses.replace(datum, old_logprobs=logprobs)
            for datum, logprobs in zip(datums, await learner.forward(datums), strict=True)
        ]
    clipped = [first.clipped]
    metrics["updated"] = can_go_on = await learner.optim_step(rate)
    while can_go_on and len(clipped) < config.updates_per_step:
        clipped.append((await learner.forward_backward(datums)).clipped)
        can_go_on = await learner.optim_step(rate)
    return metrics | {"clipped": statistics.fmean(clipped)}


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
