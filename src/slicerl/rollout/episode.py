"""Plays one episode. The environment sees text, and the ids that the model saw are recorded."""

import asyncio
import copy
import dataclasses
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slicerl.chat import Chat, prefill, with_reply
from slicerl.envs.graders.calls import as_score
from slicerl.envs.protocol import Environment
from slicerl.envs.tool_calls import BrokenCall, find_calls
from slicerl.errors import GradingError, InputError, LimitError, RunError
from slicerl.rollout.grader_process import ending_forks
from slicerl.rollout.grading import GradingPool
from slicerl.rollout.timekeeper import Timekeeper, off_the_clock
from slicerl.rollout.traces import Turn, traces
from slicerl.sampler.client import SamplerClient
from slicerl.sampler.requests import Reply, SamplingParams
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
        self._is_over = False
        self._counts: dict[str, float] = {}
        self.lead_in = ""
        """What the prompt had of the last reply's message, and `reply` did not return."""

    @property
    def truncated(self) -> bool:
        return bool(self._turns) and self._turns[-1].reply.finish == "length"

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        # This raises in a process that `play` forked, which shares our channels to the graders.
        asyncio.get_running_loop()
        return await self._graders.run(function, *args)

    async def reply(self, messages: Sequence[Message], tools: Tools = None) -> str:
        self._check_turn()
        asked = copy.deepcopy([dict(message) for message in messages])
        prompt = self._prompt(asked, tools)
        params = self._params(len(prompt))
        reply = await self._generate(prompt, params)
        self._turns.append(Turn(prompt, reply))
        self._asked = asked
        lacked_room = params.max_new_tokens < self._job.config.sampling.max_new_tokens
        self._finish = "token_limit" if reply.finish == "length" and lacked_room else reply.finish

        begun = prefill(asked)
        opening = self._chat.opened_thinking(asked, tools)
        text = self._chat.decode(reply.tokens, continues=bool(begun))
        if begun:
            self.lead_in = opening + begun
        else:
            self.lead_in = ""
            text = opening + text
        self._transcript = with_reply(asked, text)
        if tools:
            calls = find_calls(self.lead_in + text, tools)
            broken = sum(isinstance(call, BrokenCall) for call in calls)
            self._counts["broken_calls"] = self._counts.get("broken_calls", 0) + broken
        return text

    async def play(self, env: Environment, timekeeper: Timekeeper) -> Episode:
        try:
            score, error = self._graded(await timekeeper.run(self._call(env)), env)
        except LimitError:
            score, error = Score(self._job.config.env.limit_reward), None
        except GradingError as failure:
            score, error = Score(None), str(failure)
        except asyncio.CancelledError as cancelled:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise _ended_by(cancelled) from cancelled
        finally:
            self._is_over = True
        return Episode(
            sample=self._attempt.sample,
            traces=traces(self._turns),
            messages=self._transcript,
            finish=self._finish,
            reward=score.reward,
            metrics={**self._counts, **score.metrics},
            error=error,
            prefilled_tokens=sum(turn.reply.prefilled_tokens for turn in self._turns),
            preempted=sum(turn.reply.preempted for turn in self._turns),
        )

    async def _call(self, env: Environment) -> object:
        # What one episode does to its problem must not reach the others of its group.
        problem = copy.deepcopy(self._attempt.ticket.problem)
        try:
            with ending_forks():
                return await env.play(problem, self)
        except SystemExit as error:
            # It would end the event loop at once, before anything is saved.
            raise _ended_by(error) from error

    def _graded(self, result: object, env: Environment) -> tuple[Score, str | None]:
        """The score in plain floats, and why it has no reward if it has none."""
        try:
            score = as_score(result, env.play)
        except GradingError as error:
            raise InputError(
                f"The environment's {error}.",
                "Return a number, None for no grade, or a slicerl.Score whose parts are numbers.",
            ) from None
        if not self._turns:
            cause = "play returned without a reply from `await policy.reply(...)`"
            return dataclasses.replace(score, reward=None), cause
        if score.reward is None:
            given = result.reward if isinstance(result, Score) else result
            return score, f"The grader returned {given}."
        return score, None

    async def _generate(self, prompt: list[int], params: SamplingParams) -> Reply:
        first_prompt = self._turns[0].prompt if self._turns else prompt
        # A resumed run may have evaluated already, and its step must prefill no more for that.
        scope = self._attempt.ticket.split if self._job.is_repeatable else ""
        self._replying = True
        try:
            with off_the_clock():
                return await self._sampler.generate(
                    prompt,
                    params,
                    episode=self._attempt.episode,
                    shared=len(first_prompt) - 1,
                    scope=scope,
                    may_continue=len(self._turns) + 1 < self._job.max_turns,
                )
        finally:
            self._replying = False

    def _check_turn(self) -> None:
        if self._is_over:
            raise LimitError("The episode is over.")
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
        params = SamplingParams(
            max_new_tokens=room,
            seed=self._seed(),
            temperature=config.sampling.temperature,
            stop=tuple(config.sampling.stop),
        )
        if self._attempt.ticket.split == "train":
            return params
        if config.eval.temperature is not None:
            params = dataclasses.replace(params, temperature=config.eval.temperature)
        return dataclasses.replace(params, top_p=config.eval.top_p, top_k=config.eval.top_k)

    def _seed(self) -> tuple[int, int]:
        """No worker, slot or time goes in, so a ticket samples alike wherever it runs."""
        ticket = self._attempt.ticket
        of_ticket = [self._job.config.seed, int(ticket.split == "eval"), ticket.step, ticket.index]
        entropy = [*of_ticket, self._attempt.sample, len(self._turns)]
        high, low = np.random.SeedSequence(entropy).generate_state(2).tolist()
        return high, low


def _ended_by(error: BaseException) -> RunError:
    where = "".join(traceback.format_exception(error)).rstrip()
    return RunError(f"The environment's play raised {type(error).__name__}.\n{where}")
