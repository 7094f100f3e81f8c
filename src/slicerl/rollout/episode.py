"""Plays one episode. The environment sees text, and the ids that the model saw are recorded."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slicerl.chat import Chat
from slicerl.envs.protocol import Environment
from slicerl.errors import GradingError, InputError, LimitError
from slicerl.rollout.grading import GradingPool
from slicerl.rollout.traces import Turn, traces
from slicerl.sampler.client import SamplerClient
from slicerl.sampler.requests import SamplingParams
from slicerl.types import Episode, Finish, Message, Score, Ticket
from slicerl.worker.job import Job

type Tools = Sequence[dict[str, Any]] | None


@dataclass(frozen=True)
class Attempt:
    ticket: Ticket
    sample: int
    episode: int
    """What the sampler knows it by."""


class RecordingPolicy:
    """The `Policy` of one episode."""

    def __init__(
        self, job: Job, chat: Chat, graders: GradingPool, sampler: SamplerClient, attempt: Attempt
    ) -> None:
        self._job = job
        self._chat = chat
        self._graders = graders
        self._sampler = sampler
        self._attempt = attempt
        self._turns: list[Turn] = []
        self._asked: list[Message] = []
        self._transcript: list[Message] = list(attempt.ticket.problem.messages)
        self._finish: Finish = "stop"
        self._replying = False

    @property
    def truncated(self) -> bool:
        return bool(self._turns) and self._turns[-1].reply.finish == "length"

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._graders.run(function, *args)

    async def reply(self, messages: Sequence[Message], tools: Tools = None) -> str:
        self._check_turn()
        asked = [dict(message) for message in messages]
        prompt = self._prompt(asked, tools)
        params = self._params(len(prompt))
        first_prompt = self._turns[0].prompt if self._turns else prompt
        self._replying = True
        reply = await self._sampler.generate(
            prompt,
            params,
            episode=self._attempt.episode,
            shared=len(first_prompt) - 1,
            may_continue=len(self._turns) + 1 < self._job.max_turns,
        )
        self._replying = False

        text = self._chat.decode(reply.tokens)
        self._turns.append(Turn(prompt, reply))
        self._asked = asked
        self._transcript = [*asked, {"role": "assistant", "content": text}]
        lacked_room = params.max_new_tokens < self._job.config.sampling.max_new_tokens
        self._finish = "token_limit" if reply.finish == "length" and lacked_room else reply.finish
        return text

    async def play(self, env: Environment) -> Episode:
        try:
            score, error = _checked(await env.play(self._attempt.ticket.problem, self))
        except LimitError:
            score, error = Score(0.0), None
        except GradingError as failure:
            score, error = Score(None), str(failure)
        return Episode(
            sample=self._attempt.sample,
            traces=traces(self._turns),
            messages=self._transcript,
            finish=self._finish,
            reward=score.reward,
            metrics=score.metrics,
            error=error,
        )

    def _check_turn(self) -> None:
        if self._replying:
            cause = "An episode asked for two replies at once."
            raise InputError(cause, "Await each policy.reply before the next.")
        turns = len(self._turns)
        if turns < self._job.max_turns:
            return
        if turns == 1 and self._job.config.sampling.max_turns is None:
            raise InputError(
                "The environment asked for a second reply, but room is kept for only one.",
                "Give the environment an attribute max_turns, or set sampling.max_turns.",
            )
        self._finish = "turn_limit"
        raise LimitError(f"The episode has used its {turns} turns.")

    def _prompt(self, messages: list[Message], tools: Tools) -> list[int]:
        if self._turns:
            last = self._turns[-1]
            return self._chat.extend(last.prompt, self._asked, last.reply.tokens, messages, tools)
        prompt = self._chat.encode(messages, tools)
        if len(prompt) > (most := self._job.config.sampling.max_prompt_tokens):
            problem = self._attempt.ticket.problem.id
            raise InputError(
                f"The prompt that the environment made for {problem} has {len(prompt)} tokens.",
                f"Raise sampling.max_prompt_tokens from {most}.",
            )
        return prompt

    def _params(self, prompt_tokens: int) -> SamplingParams:
        config = self._job.config
        room = min(config.sampling.max_new_tokens, self._job.episode_tokens - prompt_tokens)
        if room < 1:
            self._finish = "token_limit"
            raise LimitError(f"The episode has used its {self._job.episode_tokens} tokens.")
        temperature = config.sampling.temperature
        if self._attempt.ticket.split == "train":
            return SamplingParams(max_new_tokens=room, seed=self._seed(), temperature=temperature)
        return SamplingParams(
            max_new_tokens=room,
            seed=self._seed(),
            temperature=temperature if config.eval.temperature is None else config.eval.temperature,
            top_p=config.eval.top_p,
            top_k=config.eval.top_k,
        )

    def _seed(self) -> tuple[int, int]:
        """No worker, slot or time goes in, so a ticket samples alike wherever it runs."""
        ticket = self._attempt.ticket
        of_ticket = [self._job.config.seed, int(ticket.split == "eval"), ticket.step, ticket.index]
        entropy = [*of_ticket, self._attempt.sample, len(self._turns)]
        high, low = np.random.SeedSequence(entropy).generate_state(2).tolist()
        return high, low


def _checked(result: object) -> tuple[Score, str | None]:
    """The score in plain floats, and why it has no reward if it has none."""
    score = result if isinstance(result, Score) else Score(result)  # type: ignore[arg-type]
    metrics = {name: float(value) for name, value in score.metrics.items() if value is not None}
    reward = score.reward
    if reward is not None and not isinstance(reward, numbers.Real | np.bool_):
        cause = f"The reward of an episode is {reward!r}."
        raise InputError(cause, "Return a number, or None if there is no grade.")
    if reward is None or not math.isfinite(reward):
        return Score(None, metrics), f"The grader returned {reward}."
    return Score(float(reward), metrics), None
