"""The reward of an episode that ran into a limit of turns or tokens, if `env.limit_reward` is auto.

No fixed number can serve: 0 is the worst reward of one task and the best of another. So such an
episode gets 0, or the worst reward of the episodes that finished if that is lower.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from slicerl.algorithms.credit import worst_by_role
from slicerl.types import Episode, Group

type WorstRewards = Mapping[str, float]
"""For each lesson in which an episode has finished, its worst reward, or 0 if that is lower."""


def rewarded_within_group(episodes: Sequence[Episode]) -> tuple[Episode, ...]:
    """Returns a group's episodes, in which none that ran into a limit beats one that finished."""
    rewarded = list(_rewarded(episodes, min([0.0, *_finished_rewards(episodes)])))
    for index, episode in enumerate(rewarded):
        if episode.takes_worst_reward and episode.replies:
            worst = min(worst_by_role(episodes).values(), default=None)
            replies = tuple(reply._replace(reward=worst) for reply in episode.replies)
            rewarded[index] = replace(episode, replies=replies)
    return tuple(rewarded)


def rewarded_within_run(groups: Sequence[Group], earlier: WorstRewards) -> list[Group]:
    """Returns the groups of a step or evaluation, with the rewards that no group can tell alone.

    The run's worst reward goes to a group in which no episode finished, and to all of an
    evaluation's, whose score would otherwise rise as the model stops finishing hard problems.
    """
    worst = worst_rewards(groups, earlier)
    rewarded = []
    for group in groups:
        episodes = group.episodes
        if episodes and (group.ticket.split == "eval" or not _finished_rewards(episodes)):
            # If nothing has finished yet, 0 may be the top reward, and so is no held-out score.
            is_zero_safe = group.ticket.split == "train" or (episodes[0].top_reward or 0) > 0
            default = 0.0 if is_zero_safe else None
            episodes = _rewarded(episodes, worst.get(group.ticket.problem.lesson, default))
        rewarded.append(replace(group, episodes=episodes))
    return rewarded


def worst_rewards(groups: Iterable[Group], earlier: WorstRewards) -> dict[str, float]:
    """Returns the `earlier` worst rewards, lowered by those of these groups."""
    worst = dict(earlier)
    for group in groups:
        lesson = group.ticket.problem.lesson
        if rewards := _finished_rewards(group.episodes):
            worst[lesson] = min(worst.get(lesson, 0.0), *rewards)
    return worst


def _finished_rewards(episodes: Iterable[Episode]) -> list[float]:
    return [
        episode.reward
        for episode in episodes
        if episode.reward is not None and not episode.takes_worst_reward
    ]


def _rewarded(episodes: Iterable[Episode], reward: float | None) -> tuple[Episode, ...]:
    return tuple(
        replace(episode, reward=reward) if episode.takes_worst_reward else episode
        for episode in episodes
    )
