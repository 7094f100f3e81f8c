"""Plays a group as a worker does, but the replies are given and no model is loaded."""

import asyncio
import dataclasses
from collections.abc import Iterable, Sequence

from slicerl.chat.conversation import Chat
from slicerl.concurrency import until_done
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.rollout.episode import EpisodeSpec, Player
from slicerl.rollout.runner import LoopThread
from slicerl.sampler.client import SamplerClient
from slicerl.sampler.requests import Reply, SamplingParams
from slicerl.sampler.scheduler import stop_length
from slicerl.types import Episode, Ticket
from slicerl.worker.job import Job


class ScriptedSampler(SamplerClient):
    """Stands in for the sampler: episode n gets the replies of script n.

    It has no gang, and only those methods of its base class that episodes call.
    """

    def __init__(self, chat: Chat, scripts: Sequence[Iterable[str]]) -> None:
        self._chat = chat
        self._scripts = [iter(script) for script in scripts]
        self.replies = [0] * len(scripts)
        """How many replies each episode has had."""
        self._run_out: asyncio.Queue[int] = asyncio.Queue()

    async def play(self, job: Job, env: Environment, ticket: Ticket) -> tuple[Episode, ...]:
        """Plays an episode for each script, in this process."""
        # A thinking budget would ask twice for one reply.
        sampling = dataclasses.replace(job.config.sampling, thinking_tokens=None)
        job = dataclasses.replace(job, config=dataclasses.replace(job.config, sampling=sampling))
        specs = [EpisodeSpec(ticket, number, number) for number in range(len(self._scripts))]
        with LoopThread() as thread:
            async with Player(job, self._chat, env, self, thread) as player:
                return await until_done(player.play(specs), self._refuse_short_script())

    async def generate(
        self, tokens: Sequence[int], params: SamplingParams, *, episode: int, **_: object
    ) -> Reply:
        await asyncio.sleep(0)  # Other episodes run while one waits for its reply.
        text = next(self._scripts[episode], None)
        if text is None:
            self._run_out.put_nowait(episode)
            return await asyncio.Future()
        self.replies[episode] += 1
        return self._reply(episode, text, params)

    def close(self, episode: int) -> None:
        pass

    def _reply(self, episode: int, text: str, params: SamplingParams) -> Reply:
        body, stop = self._chat.split_stop(self._chat.tokenize_continuation(text))
        tokens = body + (stop or list(self._chat.stop_ids[:1]))
        if params.stop:
            tokens = tokens[: stop_length(tokens, 0, params.stop, self._chat.decode)]
        kept = tokens[: params.max_new_tokens]
        return Reply(
            episode=episode,
            tokens=kept,
            logprobs=[0.0] * len(kept),
            versions=[0] * len(kept),
            finish="stop" if kept == tokens else "length",
        )

    async def _refuse_short_script(self) -> None:
        """Raises once a script has run out. It does so out here, since `play` could catch it."""
        episode = await self._run_out.get()
        raise InputError(
            f"The episode of script {episode} asks for reply {self.replies[episode] + 1}, "
            f"but the script has only {self.replies[episode]}.",
            "Give a list with a reply for each turn.",
        )
