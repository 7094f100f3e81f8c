"""What a step's or an evaluation's episodes say, in numbers."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from slicerl.rundir.records import Record
from slicerl.types import Episode, Group


def step_metrics(step: int, groups: Sequence[Group]) -> Record:
    episodes = _episodes(groups)
    traces = [trace for episode in episodes for trace in episode.traces]
    logprobs = np.concatenate([trace.logprobs[trace.sampled] for trace in traces] or [[]])
    lags = step - np.concatenate([trace.versions[trace.sampled] for trace in traces] or [[]])
    played = [group for group in groups if group.episodes]
    return {
        **_outcomes(episodes),
        **_by_lesson(groups),
        # The sampled tokens' mean surprise estimates it without bias, and covers flat groups too.
        "entropy": -float(logprobs.mean()) if len(logprobs) else None,
        "lag": float(lags.mean()) if len(lags) else None,
        "max_lag": int(lags.max(initial=0)),
        "sampled_tokens": len(logprobs),
        "groups": len(groups),
        "flat_groups": sum(len(set(_rewards(group.episodes))) < 2 for group in played),
        "failed_groups": len(groups) - len(played),
    }


def evaluation_record(version: int, groups: Sequence[Group], examples: int = 8) -> Record:
    """The standard error is over problems, since the samples of one agree."""
    graded = [rewards for group in groups if (rewards := _rewards(group.episodes))]
    means = [statistics.fmean(rewards) for rewards in graded]
    scores = {
        **_outcomes(_episodes(groups)),
        **_by_lesson(groups),
        "reward": _mean(means),
        "stderr": statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        **_pass_rates(graded),
        "problems": len(groups),
    }
    shown = [_example(group) for group in groups[:examples] if group.episodes]
    top_parts = _top_parts(_episodes(groups))
    return {"version": version, "scores": scores, "examples": shown, "top_parts": top_parts}


def _top_parts(episodes: Iterable[Episode]) -> list[str]:
    """The parts of the reward that reached 1 in some episode."""
    names = set()
    for episode in episodes:
        names |= {name for name, value in episode.metrics.items() if value >= 1}
    return sorted(names)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, taken without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _pass_rates(graded: list[list[float]]) -> Record:
    """A reply passes if its reward is at least 1."""
    most = max(map(len, graded), default=0)
    rates = {}
    for k in range(1, most + 1):
        if k.bit_count() == 1 or k == most:
            chances = []
            for rewards in graded:
                if len(rewards) >= k:
                    passed = sum(reward >= 1 for reward in rewards)
                    chances.append(pass_at(k, len(rewards), passed))
            rates[f"pass@{k}"] = _mean(chances)
    return rates


def _example(group: Group) -> Record:
    first = group.episodes[0]
    return {
        "problem": group.ticket.problem.id,
        "messages": first.messages,
        "reward": first.reward,
        "finish": first.finish,
    }


def _by_lesson(groups: Sequence[Group]) -> Record:
    lessons = defaultdict(list)
    for group in groups:
        if lesson := group.ticket.problem.lesson:
            lessons[lesson].append(group)
    metrics = {}
    for lesson, own in sorted(lessons.items()):
        for name, value in (_outcomes(_episodes(own)) | {"groups": len(own)}).items():
            metrics[f"lesson/{lesson}/{name}"] = value
    return metrics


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


def _episodes(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _rewards(episodes: Iterable[Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return statistics.fmean(listed) if listed else None
