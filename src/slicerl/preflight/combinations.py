"""Settings that are each in range, and cannot work together."""

import dataclasses
import inspect
from collections.abc import Iterator

import cloudpickle

from slicerl.config import Config
from slicerl.devices.backend import cpu_devices, local_platform
from slicerl.devices.hardware import Hardware, SliceType
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.learner.sizes import learner_sizes
from slicerl.sampler.sizes import sampler_sizes
from slicerl.worker.job import Job

_ADAMW = ("learning_rate", "warmup_steps", "decay", "beta1", "beta2", "weight_decay")


def check_settings(config: Config) -> Iterator[InputError]:
    learner, sampling = config.learner, config.sampling
    if learner.optimizer is not None:
        if not hasattr(learner.optimizer, "init") or not hasattr(learner.optimizer, "update"):
            yield InputError(
                "learner.optimizer is not an optax optimiser.", "Give one such as optax.sgd(1e-3)."
            )
        yield from _unused(
            learner, "learner", _ADAMW, "learner.optimizer replaces AdamW and its schedule"
        )
    if learner.advantages is not None:
        yield from _unused(
            learner, "learner", ("baseline", "scaling"), "learner.advantages replaces it"
        )
    if learner.loss is not None:
        yield from _unused(
            learner,
            "learner",
            ("ratio", "clip", "clip_low", "clip_high"),
            "learner.loss replaces it",
        )
    if not config.replay.reuse_age:
        yield from _unused(config.replay, "replay", ("reuse_times",), "replay.reuse_age is 0")
    if not learner.lora_rank:
        yield from _unused(learner, "learner", ("lora_alpha",), "learner.lora_rank is 0")
    if sampling.ignore_eos and (
        learner.mask_truncated or (learner.mask_truncated is None and learner.algorithm == "dapo")
    ):
        cause = "sampling.ignore_eos cuts off every reply, and learner.mask_truncated leaves all such out of the loss."
        yield InputError(cause, "Set one of them to false.")
    if config.eval.temperature == 0:
        yield from _unused(
            config.eval, "eval", ("top_p", "top_k"), "eval.temperature is 0, which is greedy"
        )
    if (
        sampling.max_episode_tokens is not None
        and sampling.max_episode_tokens <= sampling.max_prompt_tokens
    ):
        cause = f"sampling.max_episode_tokens ({sampling.max_episode_tokens}) leaves no room after the longest prompt."
        yield InputError(
            cause, f"Make it more than sampling.max_prompt_tokens ({sampling.max_prompt_tokens})."
        )


def check_job(job: Job) -> Iterator[InputError]:
    yield from job.architecture.check_length(job.episode_tokens)
    cluster = job.config.cluster
    # A worker's share of this host's accelerators is settled later, so for them only the model is checked here.
    devices = (
        cpu_devices() if local_platform(cluster.platform) == "cpu" else job.architecture.kv_heads
    )
    for sizes, name in (
        (learner_sizes, cluster.learner_slice),
        (sampler_sizes, cluster.rollout_slice),
    ):
        try:
            sizes(job, SliceType.parse(name).hardware() if name else Hardware("cpu", devices))
        except InputError as error:
            yield error


def check_own_env(config: Config, env: Environment) -> Iterator[InputError]:
    if (
        isinstance(env, type)
        or not hasattr(env, "problems")
        or not inspect.iscoroutinefunction(getattr(env, "play", 0))
    ):
        raise InputError(
            f"The env is {env!r:.60}, which is not an environment.",
            "Give an object with `problems(split)` and `async play(problem, policy)`, such as a slicerl.Dataset.",
        )
    names = [
        field.name
        for field in dataclasses.fields(config.env)
        if not field.name.startswith(("grader_", "bad_rows", "limit_reward", "episode_timeout"))
    ]
    yield from _unused(config.env, "env", tuple(names), "the script brings its own env")


def check_travels(env: Environment, config: Config) -> None:
    try:
        cloudpickle.dumps((env, config))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The environment or a function in the config cannot be pickled for the workers: {error}.",
            "Open files, locks and clients when they are first used, rather than keeping them from the start.",
        ) from error


def _unused(
    section: object, prefix: str, names: tuple[str, ...], reason: str
) -> Iterator[InputError]:
    for name in names:
        if getattr(section, name) != getattr(type(section)(), name):
            yield InputError(
                f"{prefix}.{name} would have no effect, because {reason}.",
                f"Remove {prefix}.{name}.",
            )
