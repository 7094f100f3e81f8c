"""What a step's or an evaluation's episodes say, in numbers."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from slicerl.config import Config
from slicerl.monitor.samples import sample
from slicerl.rundir.records import Record
from slicerl.types import Episode, Group, Problem


def step_metrics(step: int, groups: Sequence[Group]) -> Record:
    episodes = _episodes(groups)
    traces = [trace for episode in episodes for trace in episode.traces]
    logprobs = np.concatenate([trace.logprobs[trace.sampled] for trace in traces] or [[]])
    lags = step - np.concatenate([trace.versions[trace.sampled] for trace in traces] or [[]])
    played = [group for group in groups if group.episodes]
    return {
        **_outcomes(episodes),
        **_spreads(groups),
        **_by_lesson(groups),
        # The sampled tokens' mean surprise estimates it without bias, and covers flat groups too.
        "entropy": -float(logprobs.mean()) if len(logprobs) else None,
        "lag": float(lags.mean()) if len(lags) else None,
        "max_lag": int(lags.max(initial=0)),
        "sampled_tokens": len(logprobs),
        "prefilled_tokens": sum(episode.prefilled_tokens for episode in episodes),
        "preempted": sum(episode.preempted for episode in episodes),
        "groups": len(groups),
        "flat_groups": sum(len(set(_rewards(group.episodes))) < 2 for group in played),
        "failed_groups": len(groups) - len(played),
    }


def evaluation_record(
    version: int, groups: Sequence[Group], config: Config, examples: int = 8
) -> Record:
    """The standard error is over problems, since the samples of one agree."""
    problems = _by_problem(groups)
    means = [statistics.fmean(rewards) for rewards in map(_rewards, problems) if rewards]
    scores = {
        **_outcomes(_episodes(groups)),
        **_by_lesson(groups),
        "reward": _mean(means),
        "stderr": statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        **_pass_rates(problems, config),
        "problems": len(problems),
    }
    played = [group for group in groups[:examples] if group.episodes]
    shown = [sample(group.ticket.problem, group.episodes[0]) for group in played]
    top_parts = _top_parts(_episodes(groups))
    return {"version": version, "scores": scores, "examples": shown, "top_parts": top_parts}


def _by_problem(groups: Sequence[Group]) -> list[list[Episode]]:
    """Copies are one problem. Where there is no answer, only the id tells problems apart."""
    episodes: dict[str, list[Episode]] = defaultdict(list)
    for group in groups:
        problem = group.ticket.problem
        if problem.answer is None:
            episodes[problem.id] += group.episodes
        else:
            episodes[repr((problem.lesson, problem.messages, problem.answer))] += group.episodes
    return list(episodes.values())


def _reaches(value: float, top: float) -> bool:
    """Up to rounding, float32's too: weights of 0.7, 0.2 and 0.1 do not add up to 1."""
    return value >= top or math.isclose(value, top, rel_tol=1e-6, abs_tol=1e-9)


def _top_parts(episodes: Iterable[Episode]) -> list[str]:
    """The parts of the reward that reached 1 in some episode."""
    names = set()
    for episode in episodes:
        names |= {name for name, value in episode.metrics.items() if _reaches(value, 1)}
    return sorted(names)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, taken without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _pass_rates(problems: list[list[Episode]], config: Config) -> Record:
    verdicts = []
    for episodes in problems:
        graded = [episode for episode in episodes if episode.reward is not None]
        verdicts.append([is_pass(episode, config) for episode in graded])
    most = max(map(len, verdicts), default=0)
    rates = {}
    for k in range(1, most + 1):
        if k.bit_count() == 1 or k == most:
            enough = [passes for passes in verdicts if len(passes) >= k]
            rates[f"pass@{k}"] = _mean(pass_at(k, len(passes), sum(passes)) for passes in enough)
    return rates


def is_pass(episode: Episode, config: Config) -> bool:
    if part := config.eval.pass_metric:
        return _reaches(episode.metrics.get(part.removeprefix("env/"), 0), 1)
    return episode.reward is not None and _reaches(episode.reward, config.alarms.top_reward)


def _spreads(groups: Sequence[Group]) -> Record:
    """Only rewards that differ within a group give a gradient, so that spread has its own key."""
    episodes = _episodes(groups)
    lengths = [episode.sampled_tokens for episode in episodes]
    within = [_deviation(_rewards(group.episodes)) for group in groups]
    return {
        "reward_std": _deviation(_rewards(episodes)),
        "group_reward_std": _mean(value for value in within if value is not None),
        "reply_tokens_std": _deviation(lengths),
        "reply_tokens_min": min(lengths, default=None),
        "reply_tokens_max": max(lengths, default=None),
    }


def _deviation(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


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
            parts[name].append(value)
    return {
        "reward": _mean(_rewards(episodes)),
        **{f"env/{name}": _mean(values) for name, values in sorted(parts.items())},
        **{f"env_episodes/{name}": len(values) for name, values in sorted(parts.items())},
        "turn_limit": _mean(episode.finish == "turn_limit" for episode in episodes),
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


# Part: An evaluation's scores. With named sets each has its own, and counts the same in the whole.


def evaluation(version: int, groups: Sequence[Group], config: Config, examples: int = 8) -> Record:
    record = evaluation_record(version, groups, config, examples)
    if not any(group.ticket.problem.eval_set for group in groups):
        return record
    named = defaultdict(list)
    for group in groups:
        named[set_name(group.ticket.problem)].append(group)
    sets = {}
    for name, own in named.items():
        sets[name] = evaluation_record(version, own, config, examples=0)["scores"]
    return record | {"scores": record["scores"] | _over_sets(list(sets.values())), "sets": sets}


def set_name(problem: Problem) -> str:
    """Beside named sets, a mixture's other held-out problems count by their lesson."""
    return problem.eval_set or problem.lesson or "other"


def _over_sets(sets: Sequence[Record]) -> Record:
    scores: Record = {"problems": sum(own["problems"] for own in sets)}
    names = {name for own in sets for name in own if name.startswith("pass@")}
    for name in ["reward", *names]:
        scores[name] = mean_of_sets([own.get(name) for own in sets])
    scores["stderr"] = stderr_of_sets([own["stderr"] for own in sets])
    return scores


def mean_of_sets(means: Sequence[float | None]) -> float | None:
    """None if a set has no score: a mean of the others would measure something else."""
    known = [mean for mean in means if mean is not None]
    return statistics.fmean(known) if known and len(known) == len(means) else None


def stderr_of_sets(errors: Sequence[float | None]) -> float | None:
    known = [error for error in errors if error is not None]
    return math.hypot(*known) / len(known) if known and len(known) == len(errors) else None


def rewards_by_problem(groups: Sequence[Group]) -> dict[str, float | None]:
    """Each problem's mean reward, by its id. Copies in a set are one problem, as in its scores."""
    first_ids: dict[str, str] = {}
    rewards: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        problem = group.ticket.problem
        content = repr((problem.eval_set, problem.lesson, problem.messages, problem.answer))
        # Where there is no answer, only the id tells problems apart.
        key = problem.id if problem.answer is None else content
        graded = [episode.reward for episode in group.episodes if episode.reward is not None]
        rewards[first_ids.setdefault(key, problem.id)] += graded
    return {name: statistics.fmean(graded) if graded else None for name, graded in rewards.items()}
