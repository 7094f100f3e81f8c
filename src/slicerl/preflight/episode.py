"""Plays a user's environment once with canned replies, so that a slip in `play` costs seconds.

It plays in a process of its own, on a copy such as a worker gets. What `play` opens, counts or
hangs on thus never reaches the run.
"""

import asyncio
import dataclasses
import difflib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

from slicerl.config import LearnerConfig
from slicerl.envs.graders.calls import NOT_FINITE, ContractError
from slicerl.envs.graders.notation import as_text
from slicerl.envs.mixture import lessons_of, unmixed
from slicerl.envs.protocol import Environment
from slicerl.errors import GradingError, InputError
from slicerl.preflight.grader import PATIENCE_SECONDS
from slicerl.preflight.shared_state import SharedState
from slicerl.redaction import without_secrets
from slicerl.rollout.episode import placements
from slicerl.rollout.fork_server import has_threads
from slicerl.rollout.grading import GradingPool
from slicerl.rollout.policy import EpisodePolicy
from slicerl.rollout.scripted import ScriptedSampler
from slicerl.rollout.tracebacks import describe_error
from slicerl.sandbox.spec import NoSandboxError
from slicerl.types import Problem, Split, Ticket
from slicerl.worker.job import Job

_PROCESS_SECONDS = 60.0
"""The time-out of the trial's process, for native code that holds up the episode's own."""
_WITHOUT_ANSWER = "I do not know."
_SHARING = (
    "The environment{of} plays all episodes of a worker in one process, since {why}. Give it "
    "`shared_process = True` to confirm that, or `shared_process = False` to give each open "
    "episode a process of its own, with its own copy."
)


@dataclass(frozen=True)
class Fault:
    """Something that went wrong in the trial episode."""

    cause: str
    remedy: str = ""
    is_certain: bool = False
    """Whether it would end the run whatever the model says."""


async def check_episodes(
    job: Job, env: Environment, split: Split, problems: Sequence[Problem], warnings: list[str]
) -> tuple[list[InputError], frozenset[str]]:
    """Plays the first problem of each lesson whose `play` or `score_group` is the user's.

    Returns the faults that are certain, and the lessons whose episodes must share a process. It
    appends the other faults to `warnings`.
    """
    errors = []
    shared = set()
    job = _for_trial(job)
    pool = GradingPool(1, _PROCESS_SECONDS)
    try:
        for name, lesson in lessons_of(env).items():
            problem = next((one for one in problems if not name or one.lesson == name), None)
            if problem is None or not _is_users(lesson.env):
                continue
            try:
                ticket = Ticket(split, 0, 0, problem)
                fault, evidence = await pool.run(trial_episode, job, env, ticket)
            except GradingError as error:
                fault, evidence = Fault(f"The environment is not checked, since {error}."), None
            if evidence:
                shared.add(name)
                warnings.append(_SHARING.format(of=f" of {name}" if name else "", why=evidence))
            if fault and fault.is_certain:
                errors.append(InputError(fault.cause, fault.remedy))
            elif fault:
                warnings.append(without_secrets(f"{fault.cause} {fault.remedy}".rstrip()))
    finally:
        await pool.close()
    return errors, frozenset(shared)


def _is_users(env: Environment) -> bool:
    is_built_in = getattr(env.play, "__module__", "").startswith("slicerl.")
    return not is_built_in or bool(getattr(env, "score_group", None))


def _for_trial(job: Job) -> Job:
    """Returns the job with a short time-out, and no loss or optimiser, which would import JAX."""
    limits = job.config.env
    seconds = min(limits.episode_timeout, PATIENCE_SECONDS)
    limits = dataclasses.replace(limits, episode_timeout=seconds)
    config = dataclasses.replace(job.config, env=limits, learner=LearnerConfig())
    return dataclasses.replace(job, config=config, teacher=None)


def trial_episode(job: Job, env: Environment, ticket: Ticket) -> tuple[Fault | None, str | None]:
    """Plays the ticket with canned replies. It is called in a process of its own.

    Returns any fault, and why the episodes must share a process if they must.
    """
    lesson, _ = unmixed(env, ticket.problem)
    where = placements(env)[ticket.problem.lesson if lesson is not env else ""]
    is_apart = where == "own process" and job.config.cluster.mode != "debug"
    if not is_apart or getattr(lesson, "shared_process", None) is not None:
        return asyncio.run(_play(job, env, ticket)), None
    threads = "loading it starts JAX or a thread" if has_threads() else None
    state = SharedState(lesson)
    return asyncio.run(_play(job, env, ticket)), state.evidence() or threads


async def _play(job: Job, env: Environment, ticket: Ticket) -> Fault | None:
    answer = ticket.problem.answer
    reply = as_text(answer) if isinstance(answer, str | int | float) else _WITHOUT_ANSWER
    size = 1
    if getattr(unmixed(env, ticket.problem)[0], "score_group", None):
        config = job.config
        size = config.sampling.group_size if ticket.split == "train" else config.eval.samples
    sampler = ScriptedSampler(job.chat(), [itertools.repeat(reply) for _ in range(size)])
    try:
        episodes = await sampler.play(job, env, ticket)
    except Exception as error:
        return _raised(error, job, ticket.problem, reply if any(sampler.replies) else None)
    errors = [episode.error for episode in episodes if episode.reward is None and episode.error]
    if not errors:
        return None
    if not_finite := next((error for error in errors if error.startswith(NOT_FINITE)), None):
        remedy = "Give a number for each reply, or None for one that is not to be trained."
        return Fault(f"On problem {ticket.problem.id}, {not_finite}", remedy, is_certain=True)
    canned = f"With the canned reply {reply!r:.80}, problem" if any(sampler.replies) else "Problem"
    if errors[0].startswith("play ran out of env.episode_timeout"):
        _, _, where = errors[0].partition(") ")
        seconds = job.config.env.episode_timeout
        return Fault(f"The check gave up on play after {seconds:g} s, {where}")
    return Fault(f"{canned} {ticket.problem.id} got no grade: {errors[0]}")


def _raised(error: Exception, job: Job, problem: Problem, reply: str | None) -> Fault:
    """Returns the fault for an exception. `reply` is None if `play` had not yet been given one."""
    what = f"the environment raised {describe_error(error)}."
    remedy = f"Correct it.{_suggestion(error)}"
    if isinstance(error, InputError):
        what, remedy = f"the episode failed. {error.cause}", error.remedy
    cause = f"On problem {problem.id}, {what}"
    if isinstance(error, ContractError) or _is_typo(error):
        return Fault(cause, remedy, is_certain=True)
    if reply is not None and not isinstance(error, NoSandboxError):
        caveat = f"The canned reply {reply!r:.80} may be the cause."
        if not isinstance(error, InputError):
            remedy = "If the model can cause it too, catch it: an exception in play ends the run."
        return Fault(f"{cause} {caveat}", remedy)
    cluster = job.config.cluster
    if cluster.rollout_slice or cluster.mode == "attach":
        return Fault(cause, "That would end the run, unless workers have what this host lacks.")
    return Fault(cause, remedy, is_certain=True)


def _is_typo(error: Exception) -> bool:
    """Returns whether the error is a misspelt name. A reply may explain `None.group`, not that."""
    if isinstance(error, AttributeError):
        is_fixed = isinstance(error.obj, Problem | EpisodePolicy | ModuleType)
        return is_fixed or bool(_suggestion(error))
    return type(error) is NameError and "is not defined" in str(error)


def _suggestion(error: Exception) -> str:
    """Returns a suggestion for a misspelt attribute, or nothing."""
    if not isinstance(error, AttributeError) or not error.name or error.obj is None:
        return ""
    names = [name for name in dir(error.obj) if name != error.name and not name.startswith("__")]
    close = difflib.get_close_matches(error.name, names, n=1, cutoff=0.8)
    return f" Did you mean {close[0]}?" if close else ""
