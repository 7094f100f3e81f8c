"""Computes the metrics of a step and the scores of an evaluation from their episodes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from slicerl.algorithms.credit import compared_rewards, has_signal
from slicerl.config import Config
from slicerl.monitor.text import format_answer
from slicerl.redaction import redacted
from slicerl.rundir.records import Record
from slicerl.types import Episode, Group, Problem


def step_metrics(step: int, groups: Sequence[Group]) -> Record:
    """Returns the metrics that come from a step's episodes. The learner adds its own."""
    episodes = _episodes(groups)
    traces = [trace for episode in episodes for trace in episode.traces]
    logprobs = np.concatenate([trace.logprobs[trace.sampled] for trace in traces] or [[]])
    lags = step - np.concatenate([trace.versions[trace.sampled] for trace in traces] or [[]])
    played = [group for group in groups if group.episodes]
    return {
        **_outcomes(episodes),
        **_spreads(groups),
        **_by_lesson(groups),
        # The mean negative log-prob is an unbiased estimate, and covers untrained groups too.
        "entropy": -float(logprobs.mean()) if len(logprobs) else None,
        "lag": float(lags.mean()) if len(lags) else None,
        "max_lag": int(lags.max(initial=0)),
        "sampled_tokens": len(logprobs),
        "prefilled_tokens": sum(episode.prefilled_tokens for episode in episodes),
        "preempted": sum(episode.preempted for episode in episodes),
        "groups": len(groups),
        "flat_groups": sum(not has_signal(group.episodes) for group in played),
        "failed_groups": len(groups) - len(played),
    }


def evaluation(version: int, groups: Sequence[Group], config: Config, examples: int = 8) -> Record:
    """Returns the record of an evaluation, with `examples` of its replies.

    Named sets each get scores of their own, and have equal weight in the overall scores.
    """
    record = evaluation_record(version, groups, config, examples)
    if not any(group.ticket.problem.eval_set for group in groups):
        return record
    named = defaultdict(list)
    for group in groups:
        named[set_name(group.ticket.problem)].append(group)
    sets = {}
    for name, own in named.items():
        sets[name] = evaluation_record(version, own, config, examples=0)["scores"]
    scores = {name: value for name, value in record["scores"].items() if not _is_pass_rate(name)}
    return record | {"scores": scores | _average_sets(list(sets.values())), "sets": sets}


def evaluation_record(
    version: int, groups: Sequence[Group], config: Config, examples: int = 8
) -> Record:
    """Returns the record of an evaluation, with all its problems taken as one set.

    The standard error is over problems, since the replies to one problem are correlated.
    """
    problems = _by_problem(groups)
    means = [statistics.fmean(rewards) for rewards in map(_rewards, problems) if rewards]
    scores = {
        **_outcomes(_episodes(groups)),
        **_by_lesson(groups),
        "reward": _mean(means),
        "stderr": statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        **_pass_rates(problems, config),
        "problems": len(problems),
        "graded_problems": len(means),
    }
    played = [group for group in groups[:examples] if group.episodes]
    shown = [episode_record(group.ticket.problem, group.episodes[0]) for group in played]
    top_parts = _top_parts(_episodes(groups))
    return {"version": version, "scores": scores, "examples": shown, "top_parts": top_parts}


def set_name(problem: Problem) -> str:
    """Returns a problem's evaluation set. One in no named set counts under its lesson."""
    return problem.eval_set or problem.lesson or "other"


def mean_of_sets(means: Sequence[float | None]) -> float | None:
    """Returns the mean over sets, or None if one has no score, since the rest would mislead."""
    known = [mean for mean in means if mean is not None]
    return statistics.fmean(known) if known and len(known) == len(means) else None


def stderr_of_sets(errors: Sequence[float | None]) -> float | None:
    """Returns the standard error of that mean, or None if a set has none."""
    known = [error for error in errors if error is not None]
    return math.hypot(*known) / len(known) if known and len(known) == len(errors) else None


def rewards_by_problem(groups: Sequence[Group]) -> dict[str, float | None]:
    """Returns each problem's mean reward, by its id. Copies count under the first one's id."""
    first_ids: dict[str, str] = {}
    rewards: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        problem = group.ticket.problem
        first_id = first_ids.setdefault(_problem_key(problem), problem.id)
        rewards[first_id] += _rewards(group.episodes)
    return {name: _mean(graded) for name, graded in rewards.items()}


def is_pass(episode: Episode, config: Config) -> bool | None:
    """Whether the episode has the top reward, or 1 in the part that eval.pass_metric names.

    Returns None if that cannot be told: it has no grade, or the top reward is not known.
    """
    if episode.reward is None:
        return None
    if part := config.eval.pass_metric:
        return reaches(episode.metrics.get(part.removeprefix("env/"), 0), 1)
    top = top_reward(episode, config)
    if top is None:
        return None
    return reaches(episode.reward, top) and not episode.takes_worst_reward


def top_reward(episode: Episode, config: Config) -> float | None:
    """Returns the best reward that the episode could have had, if that is known."""
    return config.alarms.top_reward if episode.top_reward is None else episode.top_reward


def reaches(value: float, top: float) -> bool:
    """Whether `value` reaches `top`, allowing for rounding: 0.7 + 0.2 + 0.1 is less than 1."""
    return value >= top or math.isclose(value, top, rel_tol=1e-6, abs_tol=1e-9)


def pass_at(k: int, samples: int, passed: int) -> float:
    """Returns the chance that k of the samples, drawn without replacement, include a pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def episode_record(problem: Problem, episode: Episode) -> Record:
    """Returns an episode in the shape of a stored one, without its tokens."""
    answer = redacted(problem.answer, "answer")  # Once it is text, its columns have no names.
    return {
        "problem": problem.id,
        "messages": episode.messages,
        "reward": episode.reward,
        "finish": episode.finish,
        "metrics": dict(episode.metrics),
        "error": episode.error,
        "advantage": episode.advantage,
        "answer": None if answer is None else format_answer(answer),
        "row": problem.origin or None,
        **({"replies": [one._asdict() for one in episode.replies]} if episode.replies else {}),
    }


def tokens_per_second(steps: Collection[Record]) -> float:
    """Returns the rate of sampled tokens, or of trained ones if the run samples nothing."""
    tokens = sum(row.get("sampled_tokens") or row.get("tokens", 0) for row in steps)
    seconds = sum(row["step_seconds"] for row in steps)
    return tokens / seconds if seconds else 0.0


def _average_sets(sets: Sequence[Record]) -> Record:
    scores: Record = {"problems": sum(own["problems"] for own in sets)}
    names = [name for name in sets[0] if _is_pass_rate(name) and all(name in own for own in sets)]
    for name in ["reward", *names]:
        scores[name] = mean_of_sets([own.get(name) for own in sets])
    scores["stderr"] = stderr_of_sets([own["stderr"] for own in sets])
    return scores


def _is_pass_rate(name: str) -> bool:
    return name.startswith("pass@")


def _by_problem(groups: Sequence[Group]) -> list[list[Episode]]:
    episodes: dict[str, list[Episode]] = defaultdict(list)
    for group in groups:
        episodes[_problem_key(group.ticket.problem)] += group.episodes
    return list(episodes.values())


def _problem_key(problem: Problem) -> str:
    """Returns a key that copies of a problem share. With no answer, only the id can tell."""
    if problem.answer is None:
        return problem.id
    return repr((problem.eval_set, problem.lesson, problem.messages, problem.answer))


def _top_parts(episodes: Iterable[Episode]) -> list[str]:
    """Returns the parts of the reward that reached 1 in some episode."""
    names = set()
    for episode in episodes:
        names |= {name for name, value in episode.metrics.items() if reaches(value, 1)}
    return sorted(names)


def _pass_rates(problems: list[list[Episode]], config: Config) -> Record:
    """Returns pass@k for each power of two and the number of samples, if passes can be told.

    Every k is over the problems that have a graded reply. One with fewer than k counts with those.
    """
    graded = [episodes for episodes in problems if _rewards(episodes)]
    verdicts = []
    for episodes in graded:
        verdicts.append([is_pass(one, config) for one in episodes if one.reward is not None])
    part = (config.eval.pass_metric or "").removeprefix("env/")
    lacks_part = part and not any(part in one.metrics for own in graded for one in own)
    if lacks_part or any(None in passes for passes in verdicts):
        return {}
    samples = min(map(len, graded), default=0)
    rates = {}
    for k in range(1, samples + 1):
        if k.bit_count() == 1 or k == samples:
            rates[f"pass@{k}"] = _mean(
                pass_at(min(k, len(passes)), len(passes), passes.count(True)) for passes in verdicts
            )
    return rates


def _spreads(groups: Sequence[Group]) -> Record:
    """Returns the spreads of rewards and lengths. Only that within a group gives a gradient."""
    episodes = _episodes(groups)
    lengths = [episode.sampled_tokens for episode in episodes]
    within = [_std(own) for group in groups for own in compared_rewards(group.episodes)]
    return {
        "reward_std": _std(_rewards(episodes)),
        "group_reward_std": _mean(value for value in within if value is not None),
        "reply_tokens_std": _std(lengths),
        "reply_tokens_min": min(lengths, default=None),
        "reply_tokens_max": max(lengths, default=None),
    }


def _std(values: Sequence[float]) -> float | None:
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
    by_role = defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            parts[name].append(value)
        for reply in episode.replies:
            if reply.role and reply.reward is not None and episode.reward is not None:
                by_role[reply.role].append(reply.reward)
    return {
        "reward": _mean(_rewards(episodes)),
        **{f"env/{name}": _mean(values) for name, values in sorted(parts.items())},
        **{f"env_episodes/{name}": len(values) for name, values in sorted(parts.items())},
        **{f"role/{role}/reward": _mean(rewards) for role, rewards in sorted(by_role.items())},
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
