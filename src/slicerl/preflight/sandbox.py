"""Starts a sandbox once, if the task needs one, so that a host which has none is refused early."""

import inspect

from slicerl.concurrency import run_blocking
from slicerl.config import Config
from slicerl.envs.mixture import lessons_of
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.sandbox.opening import Sandboxes
from slicerl.sandbox.spec import NoSandboxError, SandboxError, SandboxSpec

_TRIAL_SECONDS = 60.0


def check_sandbox(config: Config, env: Environment, warnings: list[str]) -> list[InputError]:
    """Returns an error if this host plays episodes that need a sandbox, and cannot start one.

    A `play` that only seems to ask for one gets a warning here. Its trial episode tells for sure.
    """
    lessons = [lesson.env for lesson in lessons_of(env).values()]
    is_needed = any(getattr(lesson, "needs_sandbox", False) for lesson in lessons)
    is_needed |= config.env.sandbox in ("local", "container")
    if not is_needed and not any(map(_mentions_sandbox, lessons)):
        return []
    if config.env.sandbox == "none":
        warnings.append(
            "env.sandbox is none, so the model's code runs on the worker, with its files, its "
            "credentials and its network."
        )
        return []
    try:
        run_blocking(_try_sandbox(SandboxSpec.of(config)))
    except NoSandboxError as error:
        if is_needed and not (config.cluster.rollout_slice or config.cluster.mode == "attach"):
            return [error]
        warnings.append(f"{error.cause} That ends the run if a worker needs one. {error.remedy}")
    return []


def _mentions_sandbox(env: Environment) -> bool:
    code = getattr(inspect.unwrap(env.play), "__code__", None)
    return bool(code and {"sandbox", "run_tests"} & set(code.co_names))


async def _try_sandbox(spec: SandboxSpec) -> None:
    try:
        async with Sandboxes(spec).open() as box:
            result = await box.run(["python3", "-c", "pass"], _TRIAL_SECONDS)
        fault = result.exit_code and f"exit code {result.exit_code}. {result.output.strip():.300}"
    except SandboxError as error:
        fault = str(error)
    if fault:
        raise NoSandboxError(
            f"Python does not run in the sandbox: {fault}",
            "Check the env.sandbox_* settings, and that every user may read this Python's files.",
        )
