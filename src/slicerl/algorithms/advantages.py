"""Advantages: how much better each episode, or each reply, did than the others of its group."""

import inspect
import math
from collections.abc import Callable, Sequence

import numpy as np

from slicerl.algorithms.credit import Entry, count_places, entries_of, indices_by_role
from slicerl.algorithms.presets import Algorithm
from slicerl.config import LearnerConfig
from slicerl.errors import InputError
from slicerl.types import Group

_STD_FLOOR = 1e-6


def step_advantages(
    groups: Sequence[Group], config: LearnerConfig, max_new_tokens: int
) -> list[np.ndarray]:
    """Returns each group's advantages, after length penalty and batch scaling.

    There is one for each episode, or for each of its `replies` if it has those. One that has no
    reward gets 0, and does not affect the others.
    """
    entries = [_penalized(entries_of(one.episodes), config, max_new_tokens) for one in groups]
    found = [_advantages(in_group, config) for in_group in entries]
    algorithm = Algorithm.of(config)
    has_signal = any(in_group.any() for in_group in found)
    if has_signal and not config.advantages and algorithm.scaling.startswith("batch"):
        divisor = _batch_std(entries, found, algorithm) + _STD_FLOOR
        found = [in_group / divisor for in_group in found]
    return list(map(_by_place, groups, entries, found))


def has_advantage(group: Group, config: LearnerConfig) -> bool:
    """Returns whether any advantage of a group is other than 0, before any length penalty."""
    return bool(_advantages(entries_of(group.episodes), config).any())


def length_penalty(entry: Entry, config: LearnerConfig, max_new_tokens: int) -> float:
    """Returns what DAPO's soft length penalty takes off a reward.

    It rises evenly over the last `overlong_tokens` tokens that a reply may have.
    """
    excess = _longest_reply(entry) - (max_new_tokens - config.overlong_tokens)
    return config.overlong_penalty * min(max(excess / config.overlong_tokens, 0.0), 1.0)


def asked_context(own: Callable[..., object]) -> list[str]:
    """Returns what the user's `learner.advantages` asks for after the rewards, by name.

    A parameter whose default is other than None keeps that. Raises InputError for one that nothing
    would fill.
    """
    try:
        _, *parameters = inspect.signature(own).parameters.values()
    except (TypeError, ValueError):  # Some of NumPy's functions have no signature.
        return []
    asked = []
    for parameter in parameters:
        is_required = parameter.default is parameter.empty
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            continue
        if parameter.name in _CONTEXT and (is_required or parameter.default is None):
            asked.append(parameter.name)
        elif is_required:
            raise InputError(
                f"learner.advantages needs {parameter.name}, which it is never given.",
                f"After the rewards, it can take {', '.join(_CONTEXT)}.",
            )
    return asked


def _parts(entries: Sequence[Entry]) -> dict[str, np.ndarray]:
    metrics = [entry.episode.metrics for entry in entries]
    names = sorted(set().union(*metrics))
    return {name: np.array([own.get(name, math.nan) for own in metrics], float) for name in names}


_CONTEXT: dict[str, Callable[[Sequence[Entry]], object]] = {
    "parts": _parts,
    "lengths": lambda entries: np.array([entry.sampled_tokens for entry in entries]),
    "roles": lambda entries: np.array([entry.role for entry in entries]),
    "samples": lambda entries: np.array([entry.episode.sample for entry in entries]),
}


def _penalized(entries: list[Entry], config: LearnerConfig, max_new_tokens: int) -> list[Entry]:
    """Takes off the length penalty, which must not make a limit the better end."""
    if not config.overlong_tokens:
        return entries
    rewards = [entry.reward - length_penalty(entry, config, max_new_tokens) for entry in entries]
    for indices in indices_by_role(entries):
        limited = {index for index in indices if entries[index].episode.takes_worst_reward}
        worst = min((rewards[i] for i in indices if i not in limited), default=math.inf)
        for index in limited:
            rewards[index] = min(rewards[index], worst)
    return [entry._replace(reward=reward) for entry, reward in zip(entries, rewards, strict=True)]


def _advantages(entries: Sequence[Entry], config: LearnerConfig) -> np.ndarray:
    """Returns the advantage of each entry of one group, before any scaling by the batch."""
    own = config.advantages
    asked = asked_context(own) if own else []
    if own and entries and "roles" in asked:  # It then tells the roles apart itself.
        return _own_advantages(own, entries, asked)
    found = np.zeros(len(entries))
    for indices in indices_by_role(entries):
        of_role = [entries[index] for index in indices]
        if own:
            found[indices] = _own_advantages(own, of_role, asked)
        else:
            found[indices] = _relative(_rewards(of_role), Algorithm.of(config))
    return found


def _by_place(group: Group, entries: Sequence[Entry], found: np.ndarray) -> np.ndarray:
    """Puts the entries' advantages in their places. A reply with several gets the lowest."""
    result = np.full(sum(map(count_places, group.episodes)), math.inf)
    np.minimum.at(result, np.array([entry.place for entry in entries], int), found)
    return np.where(result == math.inf, 0.0, result)


def _rewards(entries: Sequence[Entry]) -> np.ndarray:
    return np.array([entry.reward for entry in entries], np.float64)


def _relative(rewards: np.ndarray, algorithm: Algorithm) -> np.ndarray:
    # The mean of equal numbers can round to another number, so compare the rewards themselves.
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)
    centred = rewards - rewards.mean()
    if algorithm.baseline == "leave_one_out":
        centred *= len(rewards) / (len(rewards) - 1)
    if algorithm.scaling == "std":
        centred /= rewards.std(ddof=1) + _STD_FLOOR
    return centred


def _own_advantages(
    own: Callable[..., object], entries: Sequence[Entry], asked: Sequence[str]
) -> np.ndarray:
    """Calls the user's `learner.advantages`, and checks what it returns."""
    rewards = _rewards(entries)
    context = {name: _CONTEXT[name](entries) for name in asked}
    found = np.asarray(own(rewards, **context), np.float64)
    if found.shape != rewards.shape or not np.isfinite(found).all():
        raise InputError(
            f"learner.advantages returned {found.tolist()} for the rewards {rewards.tolist()}.",
            "Return one finite number for each reward, also when they are all equal.",
        )
    return found


def _batch_std(
    entries: Sequence[Sequence[Entry]], centred: Sequence[np.ndarray], algorithm: Algorithm
) -> float:
    """Returns the standard deviation of a step's rewards, or of the advantages in its loss."""
    values: list[float] = []
    for in_group, found in zip(entries, centred, strict=True):
        for indices in indices_by_role(in_group):
            if algorithm.scaling == "batch":
                values += [in_group[index].reward for index in indices]
            elif found[indices].any() or not algorithm.mask_flat:
                values += list(found[indices])
    return float(np.std(values, ddof=1))


def _longest_reply(entry: Entry) -> int:
    if entry.reply:
        return entry.reply.stop - entry.reply.start
    longest = 0
    for trace in entry.episode.traces:
        edges = np.flatnonzero(np.diff(trace.sampled, prepend=False, append=False))
        longest = max(longest, int((edges[1::2] - edges[::2]).max(initial=0)))
    return longest
