"""`env.reward_model`: a sequence classifier that scores each episode's conversation.

It runs as a teacher does, in an engine that trains nothing. The driver asks it as groups leave the
replay buffer, so a rollout worker knows nothing of it.
"""

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slicerl.algorithms.limits import rewarded_within_group
from slicerl.chat.messages import ConversationError, with_text_content
from slicerl.chat.tokenizer import read_json
from slicerl.errors import InputError
from slicerl.learner.client import TeacherClient
from slicerl.types import Datum, Episode, Group, Message
from slicerl.worker.job import Job


class ScoredText:
    """Turns conversations into the ids that a reward model scores. `job` is that model's."""

    def __init__(self, job: Job) -> None:
        self._chat = job.chat()
        self._job = job
        config = read_json(job.source.files, "config.json", job.config.model)
        self._padding = (config.get("text_config") or config).get("pad_token_id")

    def check(self, messages: Sequence[Message]) -> None:
        """Raises unless the model can read all of it. No token is shorter than a byte."""
        if len(self._text(messages).encode()) > self._job.episode_tokens:
            self.ids(messages)

    def ids(self, messages: Sequence[Message]) -> list[int]:
        """Returns the ids up to the one whose output is the score. It refuses to cut any off."""
        (ids,) = self._chat.tokenize([self._text(messages)])
        # transformers takes the last token that is not padding, even if the template wrote it.
        while ids and ids[-1] == self._padding:
            ids.pop()
        if not ids or max(ids) >= self._job.architecture.vocab_size:
            cause = "The conversation has no tokens, or one that has no embedding."
            raise ConversationError(cause, "Check the model's tokenizer.")
        if len(ids) > self._job.episode_tokens:
            is_context = self._job.episode_tokens == self._job.architecture.context
            raise ConversationError(
                f"The conversation has {len(ids):,} tokens, "
                f"and the reward model takes {self._job.episode_tokens:,}.",
                "Use one with a longer context."
                if is_context
                else "Raise sampling.max_prompt_tokens or sampling.max_episode_tokens.",
            )
        return ids

    def _text(self, messages: Sequence[Message]) -> str:
        template = self._chat.template
        if len(messages) > 1:
            # A template that knows no thinking gets it in tags, as the policy wrote it.
            earlier = with_text_content(messages[:-1], template.part_separator)
            template.check_whole(list(map(template.with_own_thinking, earlier)))
        return template.render(messages, open_reply=False)


class RewardModel:
    """Adds a reward model's weighted score to the rewards of episodes."""

    def __init__(self, job: Job, client: TeacherClient) -> None:
        assert job.teacher
        self._job = job
        self._client = client
        self._text = ScoredText(job.teacher)
        self._at_a_time = job.teacher.config.sampling.prompts_per_step
        self._turn = asyncio.Lock()

    async def rewarded(self, groups: Sequence[Group]) -> list[Group]:
        """Returns the groups with their final rewards. An episode that it cannot score has none."""
        rewarded = []
        # A step's worth at a time, so that training is not held up for all of an evaluation.
        for part in itertools.batched(groups, self._at_a_time):
            async with self._turn:
                asked = await asyncio.to_thread(self._datums, part)
                datums = [one for one in asked.values() if isinstance(one, Datum)]
                outputs = iter(await self._client.forward(datums) if datums else ())
            episodes = [list(group.episodes) for group in part]
            for (number, place), one in asked.items():
                score = float(next(outputs)[-1]) if isinstance(one, Datum) else one
                episodes[number][place] = self._with_score(episodes[number][place], score)
            for group, own in zip(part, episodes, strict=True):
                rewarded.append(replace(group, episodes=rewarded_within_group(own)))
        return rewarded

    def _datums(self, groups: Sequence[Group]) -> dict[tuple[int, int], Datum | InputError]:
        """Returns, by group and place, the datum of each episode to score, or why it has none."""
        found: dict[tuple[int, int], Datum | InputError] = {}
        for number, group in enumerate(groups):
            for place, episode in enumerate(group.episodes):
                if episode.reward is not None and not episode.is_ended_by_limit:
                    try:
                        found[number, place] = _datum(self._text.ids(episode.messages), number)
                    except InputError as error:
                        found[number, place] = error
        return found

    def _with_score(self, episode: Episode, score: float | InputError) -> Episode:
        assert episode.reward is not None
        if isinstance(score, InputError) or not math.isfinite(score):
            why = f"{score.cause} {score.remedy}" if isinstance(score, InputError) else score
            return replace(episode, reward=None, error=f"the reward model gave no score: {why}")
        parts = {"task": episode.reward} if self._job.has_own_reward else {}
        added = self._job.config.env.reward_model_weight * score
        metrics = {**parts, **episode.metrics, "reward_model": score}
        replies = tuple(
            reply if reply.reward is None else reply._replace(reward=reply.reward + added)
            for reply in episode.replies
        )
        return replace(episode, reward=episode.reward + added, metrics=metrics, replies=replies)


def _datum(ids: list[int], group: int) -> Datum:
    """Returns a datum with one more token, whose "log-prob" is the output at the last of `ids`."""
    tokens = np.array([*ids, 0], np.int32)
    zeros = np.zeros(len(tokens), np.float32)
    return Datum(
        tokens=tokens,
        trained=np.arange(len(tokens)) == len(ids),
        weights=zeros,
        advantages=zeros,
        sampler_logprobs=zeros,
        lag=np.zeros_like(tokens),
        group=group,
    )
