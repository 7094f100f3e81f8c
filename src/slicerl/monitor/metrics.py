"""What a step's or an evaluation's episodes say, in numbers."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from slicerl.rundir.records import Record
from slicerl.types import Episode, Group


def step_metrics(step: int, groups: Sequence[Group]) -> Record:
    episodes = [episode for group in groups for episode in group.episodes]
    traces = [trace for episode in episodes for trace in episode.traces]
    logprobs = np.concatenate([trace.logprobs[trace.sampled] for trace in traces] or [[]])
    lags = step - np.concatenate([trace.versions[trace.sampled] for trace in traces] or [[]])
    return {
        **_outcomes(episodes),
        **_by_lesson(groups),
        # The mean surprise of the drawn tokens estimates the entropy without bias, and covers flat groups too.
        "entropy": -float(logprobs.mean()) if len(logprobs) else None,
        "lag": float(lags.mean()) if len(lags) else None,
        "max_lag": int(lags.max(initial=0)),
        "sampled_tokens": len(logprobs),
        "groups": len(groups),
        "flat_groups": sum(
            len(set(_rewards(group.episodes))) < 2 for group in groups if group.episodes
        ),
        "failed_groups": sum(not group.episodes for group in groups),
    }


def evaluation_record(version: int, groups: Sequence[Group], examples: int = 8) -> Record:
    """A reply passes if its reward is at least 1. The standard error is over problems, since samples of one agree."""
    episodes = [episode for group in groups for episode in group.episodes]
    graded = [rewards for group in groups if (rewards := _rewards(group.episodes))]
    means = [statistics.fmean(rewards) for rewards in graded]
    samples = max(map(len, graded), default=0)
    passes = {
        f"pass@{k}": _mean(
            pass_at(k, len(r), sum(reward >= 1 for reward in r)) for r in graded if len(r) >= k
        )
        for k in range(1, samples + 1)
        if k.bit_count() == 1 or k == samples
    }
    scores = {
        **_outcomes(episodes),
        **_by_lesson(groups),
        "reward": _mean(means),
        "stderr": statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        **passes,
        "problems": len(groups),
    }
    shown = [
        {
            "problem": group.ticket.problem.id,
            "messages": first.messages,
            "reward": first.reward,
            "finish": first.finish,
        }
        for group in groups[:examples]
        for first in group.episodes[:1]
    ]
    return {
        "version": version,
        "scores": scores,
        "examples": shown,
        "top_parts": _top_parts(episodes),
    }


def _top_parts(episodes: Iterable[Episode]) -> list[str]:
    """The parts of the reward that reached 1 in some episode."""
    names = set()
    for episode in episodes:
        names |= {name for name, value in episode.metrics.items() if value >= 1}
    return sorted(names)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed. It has no bias."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _by_lesson(groups: Sequence[Group]) -> Record:
    figures: Record = {}
    for name in sorted({group.ticket.problem.lesson for group in groups} - {""}):
        own = [group for group in groups if group.ticket.problem.lesson == name]
        outcomes = _outcomes([episode for group in own for episode in group.episodes])
        figures |= {
            f"lesson/{name}/{key}": value
            for key, value in (outcomes | {"groups": len(own)}).items()
        }
    return figures


def _outcomes(episodes: Sequence[Episode]) -> Record:
    parts = defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            parts[f"env/{name}"].append(value)
    return {
        "reward": _mean(_rewards(episodes)),
        **{name: _mean(values) for name, values in sorted(parts.items())},
        "truncated": _mean(episode.truncated for episode in episodes),
        "reply_tokens": _mean(episode.sampled_tokens for episode in episodes),
        "episodes": len(episodes),
        "ungraded": sum(episode.reward is None for episode in episodes),
    }


def _rewards(episodes: Iterable[Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return statistics.fmean(listed) if listed else None
