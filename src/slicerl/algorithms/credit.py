"""Credit: which rewards of a group are compared with which.

Usually each episode has one reward, and all of a group's are compared. If a `Score` has
`reply_rewards` or `roles`, each reply has one, and is compared with the replies of its role.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from slicerl.types import Episode, ReplyCredit


class Entry(NamedTuple):
    """One reward that is compared with others: that of an episode, or of one of its replies."""

    place: int
    """The index of its advantage among the group's."""
    episode: Episode
    reply: ReplyCredit | None
    reward: float
    role: str

    @property
    def sampled_tokens(self) -> int:
        if self.reply is None:
            return self.episode.sampled_tokens
        sampled = self.episode.traces[self.reply.part].sampled
        return int(sampled[self.reply.start : self.reply.stop].sum())


def count_places(episode: Episode) -> int:
    """Returns how many of its group's advantages are the episode's: one, or one for each reply."""
    return len(episode.replies) or 1


def entries_of(episodes: Sequence[Episode]) -> list[Entry]:
    """Returns the rewards of a group that are compared, by episode and then by reply.

    A reply whose role is not known, since a limit ended its episode, has an entry in every role.
    """
    worst = worst_by_role(episodes)
    entries = []
    first = 0
    for episode in episodes:
        if episode.reward is not None and episode.replies:
            entries += _reply_entries(episode, first, worst)
        elif episode.reward is not None:
            entries.append(Entry(first, episode, None, episode.reward, ""))
        first += count_places(episode)
    return entries


def indices_by_role(entries: Sequence[Entry]) -> list[list[int]]:
    """Returns the indices of the entries of each role."""
    indices = defaultdict(list)
    for index, entry in enumerate(entries):
        indices[entry.role].append(index)
    return list(indices.values())


def compared_rewards(episodes: Sequence[Episode]) -> list[list[float]]:
    """Returns a group's rewards, in a list for each role."""
    entries = entries_of(episodes)
    return [[entries[index].reward for index in own] for own in indices_by_role(entries)]


def has_signal(episodes: Sequence[Episode]) -> bool:
    """Returns whether a group's rewards differ within some role, before any length penalty."""
    return any(min(rewards) < max(rewards) for rewards in compared_rewards(episodes))


def worst_by_role(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns the worst reply's reward for each role of a group, or 0 if that is lower."""
    worst: dict[str, float] = {}
    for episode in episodes:
        for reply in episode.replies:
            if episode.reward is not None and reply.reward is not None and reply.role is not None:
                worst[reply.role] = min(worst.get(reply.role, 0.0), reply.reward)
    return worst


def _reply_entries(episode: Episode, first: int, worst: dict[str, float]) -> list[Entry]:
    entries = []
    for place, reply in enumerate(episode.replies, first):
        if reply.reward is None:
            continue
        for role in worst if reply.role is None else [reply.role]:
            reward = worst[role] if episode.takes_worst_reward else reply.reward
            entries.append(Entry(place, episode, reply, reward, role))
    return entries
