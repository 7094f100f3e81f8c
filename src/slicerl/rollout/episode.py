"""Plays groups of episodes. It decides where an environment's code runs, and records what it asks.

`play` is called exactly once for an episode. Users' code never runs on the worker's event loop,
which drives the sampler, unless `env.grader_processes` is 0.
"""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from slicerl.algorithms.limits import rewarded_within_group
from slicerl.chat.conversation import Chat
from slicerl.envs.dataset import Dataset
from slicerl.envs.graders.builtin import WeightedSum
from slicerl.envs.graders.calls import check_list_lengths, has_lists, is_async
from slicerl.envs.mixture import Mixture, lessons_of, unmixed
from slicerl.envs.protocol import Environment, EpisodeReply, Outcome, TrainerState
from slicerl.envs.tasks import top_rewards
from slicerl.errors import GradingError, LimitError
from slicerl.rollout.completions import Completion, Prompt, Turn
from slicerl.rollout.grading import GraderClient, GradingPool
from slicerl.rollout.policy import EnvCaller, Grade
from slicerl.rollout.processes import (
    Clock,
    Connection,
    ProcessPool,
    ThreadConnection,
)
from slicerl.rollout.recorder import EpisodeSampling, Recorder
from slicerl.rollout.runner import LoopThread, TaskRunner
from slicerl.rollout.server import EpisodeServer, GraderServer
from slicerl.rollout.tracebacks import awaiting_at
from slicerl.rollout.transcripts import Transcript, parsed_transcript, transcripts
from slicerl.sampler.client import SamplerClient
from slicerl.sampler.requests import SamplingParams
from slicerl.sandbox.spec import SandboxSpec
from slicerl.types import Episode, Problem, ReplyCredit, Score, Ticket
from slicerl.worker.job import Job

type Placement = Literal["worker", "shared process", "own process"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EpisodeSpec:
    """Says which episode of which ticket to play."""

    ticket: Ticket
    sample: int
    episode: int
    """The number that the sampler knows it by."""

    def sampling(self, job: Job) -> EpisodeSampling:
        """Returns how it samples. No worker, slot or time goes into its seeds."""
        config = job.config
        ticket = self.ticket
        params = SamplingParams(
            max_new_tokens=config.sampling.max_new_tokens,
            seed=(0, 0),
            temperature=config.sampling.temperature,
            stop=tuple(config.sampling.stop),
        )
        if ticket.split == "eval":
            temperature = config.eval.temperature
            params = dataclasses.replace(
                params,
                max_new_tokens=config.eval.max_new_tokens or params.max_new_tokens,
                temperature=params.temperature if temperature is None else temperature,
                top_p=config.eval.top_p,
                top_k=config.eval.top_k,
            )
        ticket_entropy = [config.seed, int(ticket.split == "eval"), ticket.step, ticket.index]
        return EpisodeSampling(
            episode=self.episode,
            params=params,
            context=job.eval_tokens if ticket.split == "eval" else job.episode_tokens,
            entropy=[*ticket_entropy, self.sample],
            # A resumed run may have evaluated already, and its step must prefill no more for that.
            scope=ticket.split if job.is_repeatable else "",
            prompt_name=f"The prompt that the environment made for {ticket.problem.id}",
        )


@dataclass
class _Played:
    """An episode that has ended, with what is needed to credit it once its group has."""

    episode: Episode
    places: Iterable[ReplyCredit]
    """Where its replies are. Most groups never ask, so this may be an iterator."""
    outcome: Outcome | None = None
    """It has one if `score_group` is to score it."""

    @property
    def replies(self) -> list[ReplyCredit]:
        self.places = list(self.places)
        return self.places

    def credit(self, score: Score, who: str) -> None:
        """Gives the replies the rewards and roles of the score that `who` returned, if any."""
        if has_lists(score):
            check_list_lengths(score, len(self.replies), who)
            self.episode = dataclasses.replace(self.episode, replies=_credited(self.replies, score))

    def regrade(self, grade: Grade) -> None:
        """Gives the episode what `score_group` returned, in place of its reward and its lists."""
        score = grade.score
        self.episode = dataclasses.replace(
            self.episode,
            reward=score.reward,
            metrics={**self.episode.metrics, **score.metrics},
            error=grade.error,
            extra={**self.episode.extra, **score.extra},
            replies=(),
        )
        self.credit(score, "The environment's score_group")

    def share_reward(self) -> None:
        """Gives each reply the episode's one reward, to be compared with other replies' own."""
        episode = self.episode
        if episode.replies or (episode.reward is None and not episode.takes_worst_reward):
            return
        role = None if episode.is_ended_by_limit else ""
        shared = {"reward": episode.reward, "role": role, "truncated": episode.truncated}
        replies = tuple(reply._replace(**shared) for reply in self.replies)  # type: ignore[arg-type]
        self.episode = dataclasses.replace(episode, replies=replies)


class Player(contextlib.AsyncExitStack):
    """Plays groups of episodes. While it is entered, it holds their processes and endpoint.

    With a `thread`, as in debug mode, users' code runs there and not in child processes.
    `on_end` is called with the number of each episode whose `play` has ended.
    """

    def __init__(
        self,
        job: Job,
        chat: Chat,
        env: Environment,
        sampler: SamplerClient,
        thread: LoopThread | None = None,
        on_end: Callable[[int], None] = lambda _: None,
    ) -> None:
        super().__init__()
        self._job = job
        self._settings = job.config.env
        self._chat = chat
        self._env = env
        self._sampler = sampler
        self._thread = thread
        self._on_end = on_end
        self._graders = GradingPool(self._settings.grader_processes, self._settings.grader_timeout)
        self._placements = placements(env)
        self._top_rewards = top_rewards(job.config, env)
        self._servers: dict[str, EpisodeServer] = {}
        """The open episodes, by the keys in their URLs."""
        self._places = asyncio.Semaphore(self._settings.max_open_episodes or 2**62)
        self._shared: Connection | None = None
        self._sharing = asyncio.Lock()
        self._has_warned = False
        self._has_warned_of_order = False

    async def __aenter__(self) -> Self:
        self.push_async_callback(self._graders.close)
        address = ""
        has_users_code = any(where != "worker" for where in self._placements.values())
        if has_users_code:
            from slicerl.rollout.endpoint import serve_episodes  # Most runs need no server.

            address = await self.enter_async_context(serve_episodes(self._job, self._servers))
        graders = GraderClient(self._settings.grader_processes, self._settings.grader_timeout)
        syntax = self._chat.call_format.syntax.with_bare_json()
        sandbox = SandboxSpec.of(self._job.config)
        self._caller = EnvCaller(self._env, graders, syntax, address, sandbox)
        if has_users_code and self._thread:
            self._shared = ThreadConnection(self._caller, self._thread)
            self.callback(self._shared.close)
        elif has_users_code:
            runner = TaskRunner(dataclasses.replace(self._caller, is_in_child=True))
            self._processes = await self.enter_async_context(ProcessPool(runner))
        return self

    async def play(self, specs: Sequence[EpisodeSpec]) -> tuple[Episode, ...]:
        """Plays the episodes of one ticket. Raises the first error that ends the run."""
        prompts: dict[str, Prompt] = {}
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._play_in_turn(spec, prompts)) for spec in specs]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        played = [task.result() for task in tasks]

        problem = specs[0].ticket.problem
        # An episode that a limit or a failure ended has no outcome, and keeps what that gave it.
        if outcomes := [one.outcome for one in played if one.outcome]:
            grades = await self._score_group(problem, outcomes)
            for one, grade in zip((one for one in played if one.outcome), grades, strict=True):
                one.regrade(grade)
        if any(one.episode.replies and one.episode.reward is not None for one in played):
            for one in played:
                one.share_reward()
        return rewarded_within_group([one.episode for one in played])

    def count_started(self) -> int:
        """Returns how many of the open episodes have asked for something."""
        return sum(server.clock.has_paused for server in self._servers.values())

    async def _play_in_turn(self, spec: EpisodeSpec, prompts: dict[str, Prompt]) -> _Played:
        """Waits for room under `env.max_open_episodes`, and then plays."""
        try:
            async with self._places:
                return await self._play_episode(spec, prompts)
        finally:
            self._sampler.close(spec.episode)
            self._on_end(spec.episode)

    async def _play_episode(self, spec: EpisodeSpec, prompts: dict[str, Prompt]) -> _Played:
        problem = spec.ticket.problem
        top = self._top_rewards[self._lesson_of(problem)]
        recorder = Recorder(self._job, self._chat, self._sampler, spec.sampling(self._job), prompts)
        server = EpisodeServer(self._graders, Clock(self._settings.episode_timeout), recorder)
        key = secrets.token_urlsafe(24)
        self._servers[key] = server
        try:
            grade, sessions, unreceived = await self._call("play", (problem, key), problem, server)
        except Exception as error:
            cause = server.cause_of(error)
            if isinstance(cause, LimitError):
                return self._ended_by_limit(spec, recorder, top)
            if isinstance(cause, GradingError):
                return _played(spec, recorder, Grade(Score(None), str(cause)), top)
            if cause is error:
                raise
            raise cause from error
        finally:
            del self._servers[key]
            server.close()

        server.lose(unreceived)
        if sessions is not None:
            recorder.keep_only(sessions)
        score = grade.score
        if not recorder.completions:
            ungraded = Grade(Score(None, score.metrics), server.why_no_reply())
            return _played(spec, recorder, ungraded, top)
        if has_lists(score):
            recorder.keep_repeated(len(score.reply_rewards or score.roles or ()))
            self._warn_of_unknown_order(server)
        played = _played(spec, recorder, grade, top)
        if self._scores_groups(problem):
            state = TrainerState(spec.ticket.step, self._job.config.steps, spec.ticket.epoch)
            played.outcome = _outcome(self._chat, recorder, played.episode, score, state)
        return played

    def _warn_of_unknown_order(self, server: EpisodeServer) -> None:
        if server.is_order_unknown and not self._has_warned_of_order:
            self._has_warned_of_order = True
            log.warning(
                "play sends requests to policy.base_url at once, and returns reply_rewards or "
                "roles. Those follow the order in which the requests arrived, which may not be "
                "that of your code. Make the lists from `await policy.replies()`."
            )

    def _ended_by_limit(self, spec: EpisodeSpec, recorder: Recorder, top: float | None) -> _Played:
        reward = self._settings.limit_reward
        score = Score(None if isinstance(reward, str) else reward)
        played = _played(spec, recorder, Grade(score, None), top)
        played.episode = dataclasses.replace(
            played.episode, is_ended_by_limit=True, takes_worst_reward=isinstance(reward, str)
        )
        return played

    def _lesson_of(self, problem: Problem) -> str:
        return problem.lesson if isinstance(self._env, Mixture) else ""

    def _scores_groups(self, problem: Problem) -> bool:
        return bool(getattr(unmixed(self._env, problem)[0], "score_group", None))

    async def _score_group(self, problem: Problem, outcomes: list[Outcome]) -> list[Grade]:
        server = GraderServer(self._graders, Clock(self._settings.episode_timeout))
        try:
            return await self._call("score_group", (problem, outcomes), problem, server)
        except GradingError as failure:
            return [Grade(Score(None), str(failure))] * len(outcomes)
        finally:
            server.close()

    async def _call(
        self, method: str, args: tuple[object, ...], problem: Problem, server: GraderServer
    ) -> Any:
        """Calls a method of the `EnvCaller`, wherever the code of the problem's lesson runs."""
        lesson = self._lesson_of(problem)
        where = self._placements[lesson]
        if where == "worker":
            return await self._call_here(method, args, server)
        is_apart = self._thread is None and lesson not in self._job.shared_lessons
        if where == "own process" and is_apart:
            return await self._processes.call(method, args, server, server.clock)
        connection = await self._shared_connection()
        # Episodes that block on the sampler would otherwise sample one by one.
        has_own_thread = where == "own process" and connection.has_blocking_client
        if has_own_thread and not self._has_warned:
            self._has_warned = True
            log.warning(
                "play waits for policy.base_url with a blocking call. From now on each episode has "
                "a thread and an event loop of its own, so episodes can share no async client."
            )
        return await connection.call(
            method, args, server, server.clock, is_shared=True, has_own_thread=has_own_thread
        )

    async def _call_here(self, method: str, args: tuple[object, ...], server: GraderServer) -> Any:
        def ask(name: str, *arguments: object) -> Any:
            return getattr(server, name)(*arguments)

        task = asyncio.create_task(getattr(self._caller, method)(ask, *args))
        try:
            if await server.clock.runs_out_before(task):
                raise server.clock.timeout_error(method, awaiting_at(task), is_blocking=False)
            return task.result()
        finally:
            task.cancel()

    async def _shared_connection(self) -> Connection:
        async with self._sharing:
            if self._shared is None or not self._shared.is_open:
                self._shared = await self._processes.take_for_episodes()
            return self._shared


def placements(env: Environment) -> dict[str, Placement]:
    """Returns where the code of each lesson runs, by the lesson's name."""
    is_plain = type(env) is Mixture or not isinstance(env, Mixture)
    lessons = lessons_of(env).items()
    return {name: _placement(lesson.env if is_plain else env) for name, lesson in lessons}


def _placement(env: Environment) -> Placement:
    is_shared = getattr(env, "shared_process", None)
    if is_shared is None and isinstance(env, Dataset):
        # Async graders and tools may share clients and semaphores, so they need one event loop.
        graders = env.grade.graders if isinstance(env.grade, WeightedSum) else [env.grade]
        is_shared = any(map(is_async, [*graders, *env.tools, *env.reward_funcs]))
    if is_shared:
        return "shared process"
    return "worker" if type(env).__module__.startswith("slicerl.") else "own process"


def _played(
    spec: EpisodeSpec, recorder: Recorder, grade: Grade, top_reward: float | None
) -> _Played:
    completions = recorder.completions
    replies = [completion.turn.reply for completion in completions]
    counts: dict[str, float] = {}
    if any(completion.request.tools for completion in completions):
        counts["broken_calls"] = sum(completion.said.broken_calls for completion in completions)
    traces, runs = recorder.traces()
    shown = transcripts(completions)
    conversations = [transcript.messages(with_calls=False) for transcript in shown]
    last, *others = conversations or [spec.ticket.problem.messages]
    episode = Episode(
        sample=spec.sample,
        traces=traces,
        messages=last,
        other_transcripts=tuple(others),
        finish=recorder.finish,
        reward=grade.score.reward,
        metrics={**counts, **grade.score.metrics},
        error=grade.error,
        extra=grade.score.extra,
        prefilled_tokens=sum(reply.prefilled_tokens for reply in replies),
        preempted=sum(reply.preempted for reply in replies),
        top_reward=top_reward,
    )
    places = _places(completions, runs, shown)
    # Until they are listed, the places hold on to every turn's prompt while the group goes on.
    played = _Played(episode, list(places) if len(completions) > 1 else places)
    played.credit(grade.score, "The environment's play")
    return played


def _places(
    completions: Sequence[Completion], runs: list[list[Turn]], shown: list[Transcript]
) -> Iterator[ReplyCredit]:
    """Yields where each reply is in the traces and the transcripts, with no reward yet."""
    parts = {turn: part for part, run in enumerate(runs) for turn in run}
    messages = {
        completion: (number, index)
        for number, transcript in enumerate(shown)
        for completion, index in transcript.indices().items()
    }
    for completion in completions:
        turn = completion.turn
        span = parts[turn], len(turn.prompt), len(turn.prompt) + len(turn.reply.tokens)
        yield ReplyCredit(*span, *messages[completion], turn.reply.finish == "length")


def _credited(replies: Sequence[ReplyCredit], score: Score) -> tuple[ReplyCredit, ...]:
    """Returns the replies with the rewards and roles of a score that has either list."""
    if score.reply_rewards is None and score.reward is None:
        return ()
    rewards = score.reply_rewards or [score.reward] * len(replies)
    roles = score.roles or [""] * len(replies)
    return tuple(
        reply if role is None else reply._replace(reward=reward, role=str(role))
        for reply, reward, role in zip(replies, rewards, roles, strict=True)
    )


def _outcome(
    chat: Chat, recorder: Recorder, episode: Episode, score: Score, state: TrainerState
) -> Outcome:
    last = recorder.completions[-1]
    bodies = [chat.split_stop(one.turn.reply.tokens)[0] for one in recorder.completions]
    return Outcome(
        messages=episode.messages,
        parsed_messages=parsed_transcript(recorder.completions),
        reply=last.lead_in + last.text,
        tokens=[token for body in bodies for token in body],
        truncated=last.turn.reply.finish == "length",
        score=score,
        trainer_state=state,
        replies=[EpisodeReply(one.request.messages, one.text) for one in recorder.completions],
    )
