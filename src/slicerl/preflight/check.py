"""`slicerl check`, which finds in seconds what would make a run fail.

It loads no weights, and starts neither JAX nor Ray. It reports all the mistakes that it can find
together, so a check that fails skips only those that depend on it.
"""

import contextlib
import dataclasses
import glob
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from slicerl import storage
from slicerl.chat.conversation import Chat, read_template
from slicerl.chat.template import Tools
from slicerl.checkpoints import released
from slicerl.checkpoints.fingerprint import fingerprint
from slicerl.checkpoints.origins import RunModel, find_architecture, find_model
from slicerl.checkpoints.ranking import check_keep_best
from slicerl.checkpoints.resume import check_resume, identity, keeps_released_rows, kept_settings
from slicerl.concurrency import run_blocking
from slicerl.config import Config, settings
from slicerl.config.settings import Flat
from slicerl.envs.mixture import lessons_of
from slicerl.envs.protocol import Environment
from slicerl.envs.tasks import make_env
from slicerl.envs.tools import tool_schema
from slicerl.errors import InputError, raise_all
from slicerl.plan.fit import check_fit
from slicerl.preflight import recipes
from slicerl.preflight.episode import check_episodes
from slicerl.preflight.grader import check_grader, check_passes
from slicerl.preflight.optimizer import check_optimizer_resumes
from slicerl.preflight.pickling import check_travels
from slicerl.preflight.problems import (
    check_overlap,
    first_prompt,
    join_text_parts,
    read_problems,
    whole_prompts,
    within_limit,
)
from slicerl.preflight.reward_model import with_reward_model
from slicerl.preflight.sandbox import check_sandbox
from slicerl.preflight.settings import (
    check_cluster,
    check_job,
    check_own_env,
    check_recipe,
    check_settings,
)
from slicerl.preflight.template import check_template, unread_arguments
from slicerl.replay.changes import Course
from slicerl.rollout.grading import GradingPool
from slicerl.rundir.records import Record
from slicerl.types import Problem, Split
from slicerl.weights.source import ModelSource
from slicerl.worker.job import Job

_PATH_SETTINGS = (
    *("env.train", "env.eval", "model.chat_template"),
    *("model.name", "teacher.name", "env.reward_model"),
)
_GRADER_FILE = re.compile(r"([^\s*]+\.py):")


@dataclass
class Findings:
    """What the checks have found out so far. If a check for training has no errors, all is set."""

    errors: list[InputError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: dict[Split, Sequence[Problem]] = field(default_factory=dict)
    env: Environment | None = None
    job: Job | None = None
    chat: Chat | None = None
    identity: Record | None = None
    basis: Record | None = None
    course: Course | None = None
    first_prompt: str | None = None
    first_prompt_tokens: list[int] | None = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Adds an `InputError` of the block to `errors`, and lets the checks go on."""
        try:
            yield
        except InputError as error:
            known = set(map(str, self.errors))
            self.errors += [part for part in error.parts() if str(part) not in known]


def check(
    given: Flat, env: Environment | None = None, *, trains: bool = True, folder: str | None = None
) -> Findings:
    """Checks an experiment's settings, task, model, prompts, cluster and run directory.

    `trains` is false for an evaluation, which needs neither a run directory nor training problems.
    `folder` is where the experiment's file lies.
    """
    values, errors = settings.validate(given)
    found = Findings(errors)
    config = settings.build(recipes.with_defaults(values))
    run_dir = None  # A run_dir that is refused is not read, or its fault would be reported again.
    is_released = False
    if trains:
        with found.collecting():
            run_dir = check_run_dir(config.run_dir)
            config = dataclasses.replace(config, run_dir=run_dir)
            kept = kept_settings(run_dir)
            is_released = keeps_released_rows(config)
            config = settings.build(recipes.with_defaults(kept | values | {"run_dir": run_dir}))
    # If the setting of the rows was refused, the task would only be reported to have none.
    if all(name in values for name in ("env", "env.train") if name in given):
        with found.collecting(), released.rules_for_rows(is_released, found.warnings):
            _check_task(found, config, env, ("train", "eval") if trains else ("eval",))
    with found.collecting():
        check_model(found, config, run_dir)
    if folder:
        _explain_misplaced_files(found.errors, values, folder)
    if trains and "eval" in found.problems:
        found.errors += check_keep_best(config, found.problems["eval"])
    if trains and found.env is not None:
        found.errors += check_passes(config, found.env, found.warnings)

    if found.job and found.chat:
        if trains:
            held_out = found.problems.get("eval", ())
            found.job = recipes.job_for_recipe(found.job, found.env, held_out)
            found.errors += check_recipe(found.job, bool(held_out))
        found.errors += check_job(found.job)
        with found.collecting(), released.rules_for_rows(is_released, found.warnings):
            _check_prompts(found, found.job, found.chat)
        with found.collecting():
            problems = chain(*found.problems.values())
            found.job = with_reward_model(found.job, found.env, problems, found.warnings)
        if run_dir:
            training = found.problems.get("train", ())
            if found.env is not None and not found.errors:
                found.course = Course(config, found.env, training)
                with found.collecting():
                    found.course.look_ahead()
            offset = found.course.offset if found.course else 0
            with found.collecting():
                found.job = recipes.final_job(
                    found.job, found.chat, training, offset, found.warnings
                )
                config = found.job.config
            if config.epochs is not None and values.get("steps", config.steps) != config.steps:
                found.warnings.append(
                    f"epochs is set, so the run makes {config.steps} steps, and not the "
                    f"{values['steps']} of `steps`. To go by steps, set epochs to null."
                )

    found.errors += check_settings(config)
    with found.collecting():
        errors = list(check_cluster(config))
        raise_all(error for error in errors if trains or not error.cause.startswith("run_dir"))
    if found.job:
        with found.collecting():
            raise_all(check_fit(found.job, trains=trains))

    if found.env is not None and (found.job is None or found.job.has_sampler):
        with found.collecting():
            raise_all(check_sandbox(config, found.env, found.warnings))

    # The last checks need everything else to be sound.
    if found.job and found.job.has_sampler and found.env is not None and not found.errors:
        split: Split = "train" if trains and not found.job.is_supervised else "eval"
        trial = check_episodes(found.job, found.env, split, found.problems[split], found.warnings)
        errors, shared_lessons = run_blocking(trial)
        found.errors += errors
        found.job = dataclasses.replace(found.job, shared_lessons=shared_lessons)
    if trains and found.job and found.env is not None and not found.errors:
        found.identity = identity(found.job, found.problems["train"])
        found.basis = fingerprint(
            found.job, found.env, found.problems["eval"], found.problems["train"]
        )
        with found.collecting():
            raise_all(check_resume(config, found.identity, found.basis))
            check_optimizer_resumes(found.job, found.basis)
    return found


def job_from_config_json(given: Flat, env: Environment | None = None) -> Job:
    """Checks the settings against the model's config.json alone, and returns a job for planning.

    The job has the real one's shapes. What only the tokenizer knows is made up.
    """
    config = settings.build(given)
    architecture = find_architecture(config.model)
    if env is None and config.env.type != "dataset":
        env = make_env(config.env)
    job = Job(
        config,
        ModelSource(config.model.name, None, {}, architecture, fingerprint="", weights=()),
        template=None,
        stop_ids=(0,),
        real_tokens=architecture.vocab_size,
        max_turns=_max_turns(config, env),
    )
    raise_all([*check_settings(config), *check_job(job)])
    return job


def check_model(found: Findings, config: Config, run_dir: str | None = None) -> None:
    """Reads the model's small files, and sets `found.chat` and `found.job`.

    `run_dir` names a run that may hold a copy of its model.
    """
    template = None
    with found.collecting():
        template = read_template(config.model)
    cluster = config.cluster
    streams = bool(cluster.learner_slice or cluster.rollout_slice)
    source = find_model(config.model, run_dir=run_dir, streams=streams)
    if isinstance(source, RunModel):
        config = dataclasses.replace(config, model=source.prompted_as_trained(config.model))
    if ignored := " and ".join(source.architecture.ignored):
        found.warnings.append(
            f"config.json has {ignored} in its rope. As in transformers, it is ignored."
        )
    found.chat = chat = Chat(source.files, config.model, template)
    found.warnings += unread_arguments(chat, config.model)
    turns = _max_turns(config, found.env)
    found.job = Job(config, source, template, chat.stop_ids, chat.vocab_size, turns)


def _max_turns(config: Config, env: Environment | None) -> int:
    return config.sampling.max_turns or getattr(env, "max_turns", 1)


def check_run_dir(run_dir: str) -> str:
    """Checks that `run_dir` can be written to, leaving nothing there, and returns it absolute."""
    remedy = "Set run_dir to a folder or bucket that you may write to."
    if not run_dir.strip():
        raise InputError("run_dir is empty.", remedy)
    run_dir = folder = storage.absolute(run_dir)
    try:
        while storage.is_local(folder) and not storage.exists(folder):
            folder = folder.rpartition("/")[0] or "/"
        storage.probe(f"{folder}/.probe-{uuid.uuid4().hex}")
    except InputError:
        raise
    except Exception as error:  # Each cloud client has errors of its own.
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise InputError(f"Cannot write to the run_dir {run_dir}: {cause}.", remedy) from error
    return run_dir


def _check_task(
    found: Findings, config: Config, own: Environment | None, splits: tuple[Split, ...]
) -> None:
    """Builds the environment, reads the problems of `splits`, and tries the grader on some."""
    if own is not None:
        found.errors += check_own_env(config, own)
    env = make_env(config.env) if own is None else own
    found.env = env = recipes.env_for_recipe(env, config, trains="train" in splits)
    for split in splits:
        with found.collecting():
            found.problems[split] = read_problems(
                env, split, config, found.warnings, is_needed=split == splits[0]
            )
    found.errors += check_overlap(found.problems)

    async def try_grader() -> list[InputError]:
        graders = GradingPool(config.env.grader_processes, config.env.grader_timeout)
        try:
            errors = []
            # Fine-tuning grades only replies to its held-out problems.
            graded: Split = "eval" if config.learner.is_supervised else splits[0]
            problems = found.problems.get(graded, ())
            for name, lesson in lessons_of(env).items():
                own_problems = [problem for problem in problems if problem.lesson == name]
                if recipes.is_graded(lesson.env):
                    errors += await check_grader(lesson.env, own_problems, graders.run)
            return errors
        finally:
            await graders.close()

    with found.collecting():
        check_travels(env, config)
        raise_all(run_blocking(try_grader()))
        check_travels(env, config)  # An async grader ran here, and may have opened a client.


def _check_prompts(found: Findings, job: Job, chat: Chat) -> None:
    """Checks the template on the problems, and leaves in `found` those that the run will use."""
    for split, problems in found.problems.items():
        found.problems[split] = join_text_parts(problems, chat)
    conversations = [problem.messages for problem in chain(*found.problems.values())]
    errors, warnings = check_template(chat, conversations)
    found.errors += errors
    found.warnings += warnings
    lessons = lessons_of(found.env) if found.env is not None else {}
    tools: dict[str, Tools] = {}
    for name, lesson in lessons.items():
        tools[name] = [tool_schema(tool) for tool in getattr(lesson.env, "tools", ())] or None
    usable: dict[Split, Sequence[Problem]] = {}
    for split, problems in found.problems.items():
        with found.collecting():
            if job.is_supervised:
                usable[split] = recipes.demonstrations(
                    problems, split, job, chat, tools, found.warnings
                )
            else:
                usable[split] = whole_prompts(
                    problems, split, job.config, chat, tools, found.warnings
                )
    found.problems |= usable

    if training := usable.get("train"):
        with found.collecting():
            found.first_prompt, found.first_prompt_tokens = first_prompt(training[0], chat, tools)
    for split, problems in usable.items():
        if job.is_supervised and (split == "train" or not job.has_sampler):
            continue
        with found.collecting():
            kept = within_limit(problems, split, chat, tools, job.config.sampling)
            found.problems[split] = kept
            if dropped := len(problems) - len(kept):
                found.warnings.append(
                    f"Dropped {dropped} of {len(problems)} {split} problems with too long a prompt."
                )
    if with_problems := {problem.lesson for problem in found.problems.get("train", ())}:
        for name in sorted(lessons.keys() - with_problems - {""}):
            cause = f"Lesson {name} has no training problems."
            found.errors.append(InputError(cause, "Give it some, or remove it."))


def _explain_misplaced_files(errors: list[InputError], values: Flat, folder: str) -> None:
    """Rewrites each error about a missing file that does exist beside the experiment's file."""
    unexplained = dict(enumerate(errors))
    for setting, path in _paths(values):
        beside = os.path.normpath(os.path.join(folder, path))
        if _exists(path) or not _exists(beside):
            continue
        whole_path = rf"(?<![\w.-]){re.escape(os.path.normpath(path))}(?![\w-])"
        for index, error in unexplained.items():
            if re.search(whole_path, error.cause):
                del unexplained[index]
                errors[index] = InputError(
                    f"{setting}: there is no file {path} here. It is beside the experiment's "
                    "file, but paths start from the folder where the command runs.",
                    f"Write {beside} in its place, or run the command in {folder}.",
                )
                break


def _paths(values: Flat) -> Iterator[tuple[str, str]]:
    """Yields each path in the settings, with the name of its setting."""
    for setting in _PATH_SETTINGS:
        value = values.get(setting) or []
        several = value.values() if isinstance(value, dict) else value
        for path in [value] if isinstance(value, str) else several:
            yield setting, path
    for path in _GRADER_FILE.findall(values.get("env.grader", "")):
        yield "env.grader", path


def _exists(path: str) -> bool:
    return os.path.exists(path) or any(glob.iglob(path))
