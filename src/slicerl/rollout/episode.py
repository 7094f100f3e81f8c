"""Plays one episode: the environment sees text, and the exact ids that the model saw and sampled are recorded."""

import math
import numbers
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from slicerl.chat import Chat
from slicerl.envs.protocol import Environment
from slicerl.errors import GradingError, InputError, LimitError
from slicerl.rollout.grading import GradingPool
from slicerl.sampler.requests import Reply, Request
from slicerl.types import Episode, Finish, Message, Score, Ticket, Trace
from slicerl.worker.job import Job


class RecordingPolicy:
    """The `Policy` of one episode. `number` names the episode to the sampler."""

    def __init__(
        self,
        job: Job,
        chat: Chat,
        graders: GradingPool,
        generate: Callable[[Request], Awaitable[Reply]],
        ticket: Ticket,
        sample: int,
        number: int,
    ) -> None:
        self._job, self._chat, self._graders, self._generate = job, chat, graders, generate
        self._ticket, self._sample, self._number = ticket, sample, number
        self._turns: list[tuple[Request, Reply]] = []
        self._asked: list[Message] = []
        self._transcript: list[Message] = list(ticket.problem.messages)
        self._finish: Finish = "stop"
        self._replying = False

    @property
    def truncated(self) -> bool:
        return bool(self._turns) and self._turns[-1][1].finish == "length"

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._graders.run(function, *args)

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] | None = None
    ) -> str:
        if self._replying:
            raise InputError(
                "An episode asked for two replies at once.",
                "Await each policy.reply before the next.",
            )
        asked = [dict(message) for message in messages]
        request = self._request(asked, tools)
        self._replying = True
        reply = await self._generate(request)
        self._replying = False
        text = self._chat.decode(reply.tokens)
        self._turns.append((request, reply))
        self._asked, self._transcript = asked, [*asked, {"role": "assistant", "content": text}]
        cut_early = (
            reply.finish == "length"
            and request.max_new_tokens < self._job.config.sampling.max_new_tokens
        )
        self._finish = "token_limit" if cut_early else reply.finish
        return text

    async def play(self, env: Environment) -> Episode:
        try:
            score, error = _checked(await env.play(self._ticket.problem, self))
        except LimitError:
            score, error = Score(0.0), None
        except GradingError as failure:
            score, error = Score(None), str(failure)
        return Episode(
            self._sample,
            self._traces(),
            self._transcript,
            self._finish,
            score.reward,
            score.metrics,
            error,
        )

    def _request(self, messages: list[Message], tools: Sequence[dict[str, Any]] | None) -> Request:
        job, sampling, turn = self._job, self._job.config.sampling, len(self._turns)
        if turn == job.max_turns:
            if turn == 1 and sampling.max_turns is None:
                raise InputError(
                    "The environment asked for a second reply, but room is kept for only one.",
                    "Give the environment an attribute max_turns, or set sampling.max_turns.",
                )
            self._finish = "turn_limit"
            raise LimitError(f"The episode has used its {turn} turns.")

        if turn == 0:
            tokens = self._chat.encode(messages, tools)
            shared = len(tokens) - 1
            if len(tokens) > sampling.max_prompt_tokens:
                raise InputError(
                    f"The prompt that the environment made for {self._ticket.problem.id} has {len(tokens)} tokens.",
                    f"Raise sampling.max_prompt_tokens from {sampling.max_prompt_tokens}.",
                )
        else:
            last, reply = self._turns[-1]
            tokens = self._chat.extend(
                list(last.tokens), self._asked, reply.tokens, messages, tools
            )
            shared = last.shared
        room = min(sampling.max_new_tokens, job.episode_tokens - len(tokens))
        if room < 1:
            self._finish = "token_limit"
            raise LimitError(f"The episode has used its {job.episode_tokens} tokens.")

        # No worker, slot or time goes into the seed, so the same ticket draws the same numbers wherever it runs.
        ticket, evaluation = self._ticket, job.config.eval
        is_eval = ticket.split == "eval"
        temperature = evaluation.temperature if is_eval else None
        entropy = [job.config.seed, int(is_eval), ticket.step, ticket.index, self._sample, turn]
        high, low = np.random.SeedSequence(entropy).generate_state(2).tolist()
        return Request(
            episode=self._number,
            tokens=tuple(tokens),
            shared=shared,
            max_new_tokens=room,
            seed=(high, low),
            temperature=sampling.temperature if temperature is None else temperature,
            top_p=evaluation.top_p if is_eval else 1.0,
            top_k=evaluation.top_k if is_eval else None,
            may_continue=turn + 1 < job.max_turns,
        )

    def _traces(self) -> tuple[Trace, ...]:
        """Turns share a trace for as long as each one's prompt continues the ids before it."""
        traces: list[Trace] = []
        for request, reply in self._turns:
            tokens = np.array([*request.tokens, *reply.tokens], np.int32)
            marks = (
                np.zeros(len(tokens), bool),
                np.zeros(len(tokens), np.float32),
                np.zeros(len(tokens), np.int32),
            )
            if traces and request.tokens[: len(traces[-1].tokens)] == tuple(
                traces[-1].tokens.tolist()
            ):
                earlier = traces.pop()
                for mark, values in zip(
                    marks, (earlier.sampled, earlier.logprobs, earlier.versions), strict=True
                ):
                    mark[: len(values)] = values
            for mark, new in zip(marks, (True, reply.logprobs, reply.versions), strict=True):
                mark[len(request.tokens) :] = new
            traces.append(Trace(tokens, *marks))
        return tuple(traces)


def _checked(result: object) -> tuple[Score, str | None]:
    """The score in plain floats, and why it has no reward if it has none."""
    score = result if isinstance(result, Score) else Score(result)  # type: ignore[arg-type]
    metrics = {name: float(value) for name, value in score.metrics.items() if value is not None}
    reward = score.reward
    if reward is not None and not isinstance(reward, numbers.Real | np.bool_):
        raise InputError(
            f"The reward of an episode is {reward!r}.",
            "Return a number, or None if there is no grade.",
        )
    if reward is None or not math.isfinite(reward):
        return Score(None, metrics), f"The grader returned {reward}."
    return Score(float(reward), metrics), None
