"""Finds settings that are each valid alone, but cannot work together or would have no effect.

Each public function yields its errors, so that `slicerl check` can report them all at once. None
of them asks a cluster for anything, so a laptop can check a run that is meant for a pod.
"""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Iterator, Sequence

from slicerl import storage
from slicerl.algorithms.advantages import asked_context
from slicerl.algorithms.presets import Algorithm
from slicerl.checkpoints.origins import is_run
from slicerl.config import Config, settings
from slicerl.devices.backend import (
    check_platform,
    cpu_devices,
    gpu_capability,
    local_accelerators,
    local_platform,
    local_tpu_generation,
)
from slicerl.devices.hardware import Hardware, SliceType
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.learner.sizes import learner_sizes
from slicerl.model.architecture import EMBEDDING, HEAD
from slicerl.sampler.sizes import sampler_sizes
from slicerl.weights.source import AdaptedSource
from slicerl.worker.job import Job, Trainable, is_levanter_config, matches

_ADAMW_SETTINGS = (
    "learning_rate",
    "min_learning_rate",
    "warmup_steps",
    "decay",
    "beta1",
    "beta2",
    "adam_epsilon",
    "weight_decay",
)
_ADVANTAGE_SETTINGS = ("baseline", "scaling")
_LOSS_SETTINGS = ("ratio", "clip", "clip_against", "clip_low", "clip_high")
_REWARD_SETTINGS = (
    "learner.baseline",
    "learner.scaling",
    "learner.advantages",
    "learner.mask_flat",
    "learner.overlong_tokens",
    "replay.reuse_age",
    "replay.resample_flat",
    "replay.drop_solved",
)
_SAMPLED_REPLY_SETTINGS = (
    *(f"learner.{name}" for name in _LOSS_SETTINGS),
    "learner.mask_truncated",
)
_TOKEN_LOSS_SETTINGS = tuple(
    f"learner.{name}" for name in ("aggregation", "kl_coef", "entropy_coef", "loss")
)
_REWARD_MODEL_SETTINGS = ("teacher.slice", "teacher.revision")
_TEACHER_SETTINGS = tuple(name for name in settings.SETTINGS if name.startswith("teacher."))
_ANY_ENV_PREFIXES = (
    "grader_",
    "bad_rows",
    "prefill",
    "limit_reward",
    "episode_timeout",
    "reward_model",
    "max_open_episodes",
    "sandbox",
)
"""Of the `env.` settings that also apply to an environment that a script brings."""
_TPUS_WITHOUT_FLOAT8 = ("v4", "v5litepod", "v5p")
_LEAST_CAPABILITY_FOR_FLOAT8 = 8.9
_RAY_JOB_FILES = "/runtime_resources/working_dir_files/"
"""Where Ray unpacks the files of `ray job submit --working-dir`."""


def check_settings(config: Config) -> Iterator[InputError]:
    """Yields the errors that can be found without the model or the task."""
    yield from _check_optimizer(config)
    if not config.replay.reuse_age:
        yield from _unused(config, "replay", ["reuse_times"], "replay.reuse_age is 0")
    yield from _check_learner(config)
    if config.env.reward_model is None:
        yield from _unused(config, "env", ["reward_model_weight"], "env.reward_model is not set")
    yield from _check_teacher_slice(config)
    if not config.trackers.wandb_project:
        wandb_settings = ["wandb_name", "wandb_group", "wandb_tags"]
        yield from _unused(config, "trackers", wandb_settings, "trackers.wandb_project is not set")
    sampling = config.sampling
    if sampling.ignore_eos and Algorithm.of(config.learner).mask_truncated:
        yield InputError(
            "sampling.ignore_eos cuts off every reply, "
            "and learner.mask_truncated leaves all such out of the loss.",
            "Set one of them to false.",
        )
    if config.eval.temperature == 0:
        reason = "eval.temperature is 0, which is greedy"
        yield from _unused(config, "eval", ["top_p", "top_k"], reason)
    longest = sampling.max_episode_tokens
    if longest and longest <= sampling.max_prompt_tokens and not config.learner.is_supervised:
        yield InputError(
            f"sampling.max_episode_tokens ({sampling.max_episode_tokens}) "
            "leaves no room after the longest prompt.",
            f"Make it more than sampling.max_prompt_tokens ({sampling.max_prompt_tokens}).",
        )


def _check_learner(config: Config) -> Iterator[InputError]:
    learner = config.learner
    if not learner.lora_rank:
        reason = "learner.lora_rank is 0"
        yield from _unused(config, "learner", ["lora_alpha", "lora_targets"], reason)
    if not learner.overlong_tokens:
        yield from _unused(config, "learner", ["overlong_penalty"], "learner.overlong_tokens is 0")
    if learner.loss is None:
        yield from _unused(config, "learner", ["reference_logprobs"], "learner.loss is not set")
    if learner.advantages is not None:
        reason = "learner.advantages replaces it"
        yield from _unused(config, "learner", _ADVANTAGE_SETTINGS, reason)
        try:
            asked_context(learner.advantages)
        except InputError as error:
            yield error
    if learner.loss is not None:
        yield from _unused(config, "learner", _LOSS_SETTINGS, "learner.loss replaces it")


def _check_optimizer(config: Config) -> Iterator[InputError]:
    learner = config.learner
    optimizer = learner.optimizer
    if optimizer is None:
        yield from _check_decay(config, learner.learning_rate)
    elif is_levanter_config(optimizer):
        # Importing Levanter takes seconds, so only a run that needs it does.
        from slicerl.learner.levanter_optimizers import LevanterOptimizer

        try:
            chosen = LevanterOptimizer(config)
        except InputError as error:
            yield from error.parts()
        else:
            yield from _check_decay(config, chosen.config.learning_rate)
    else:
        if not hasattr(optimizer, "init") or not hasattr(optimizer, "update"):
            cause = "learner.optimizer is not an optax optimiser, nor a config of Levanter's."
            yield InputError(cause, "Give one such as optax.sgd(1e-3), or {type: muon}.")
        reason = "learner.optimizer replaces AdamW and its schedule"
        yield from _unused(config, "learner", _ADAMW_SETTINGS, reason)


def _check_decay(config: Config, peak: float) -> Iterator[InputError]:
    learner = config.learner
    if learner.decay == "none":
        yield from _unused(config, "learner", ["min_learning_rate"], "learner.decay is none")
    elif learner.min_learning_rate > peak:
        yield InputError(
            f"learner.min_learning_rate ({learner.min_learning_rate:g}) is above "
            f"learner.learning_rate ({peak:g}).",
            "Lower it. It is a rate, and no share of the peak.",
        )


def check_job(job: Job) -> Iterator[InputError]:
    """Yields an error if sequences are too long for the model, or it cannot be sharded as asked."""
    yield from job.architecture.check_length(job.eval_tokens)
    cluster = job.config.cluster
    # A worker's share of this host's accelerators is settled later, so only the model limits them.
    has_accelerators = local_platform(cluster.platform) != "cpu"
    learner = job.config.learner
    any_device_count = job.architecture.attention.heads
    any_device_count *= (learner.sequence_parallel or 1) * (learner.expert_parallel or 1)
    this_host = Hardware("cpu", any_device_count if has_accelerators else cpu_devices())
    workers = (learner_sizes, cluster.learner_slice), (sampler_sizes, cluster.rollout_slice)
    for sizes, name in workers if job.has_sampler else workers[:1]:
        try:
            sizes(job, SliceType.parse(name).hardware() if name else this_host)
        except InputError as error:
            yield error
    if job.has_sampler:
        yield from check_8_bit_types(job.config)
    if (
        isinstance(job.source, AdaptedSource)
        and cluster.learner_slice
        and cluster.platform != "cpu"
    ):
        base = job.source.base
        if not base.commit and storage.is_local(base.name):
            yield InputError(
                f"The adapter's base is the local folder {base.name}, which the hosts of a slice "
                "cannot read.",
                "Set model.base to a Hub id, or to a copy in a bucket.",
            )


def check_8_bit_types(config: Config) -> Iterator[InputError]:
    """Yields an error for each 8-bit type that the sampler's chips lack."""
    for name in "quantize_weights", "quantize_cache":
        if getattr(config.sampling, name) == "float8" and (chip := _chip_without_float8(config)):
            yield InputError(
                f"sampling.{name} is float8, which {chip} does not have.",
                f"Set sampling.{name} to int8, which every chip has and is no less exact.",
            )


def _chip_without_float8(config: Config) -> str | None:
    """Names the sampler's chip if it lacks float8. A CPU emulates the type."""
    cluster = config.cluster
    platform = local_platform(cluster.platform)
    if cluster.rollout_slice:
        try:
            generation: str | None = SliceType.parse(cluster.rollout_slice).chip.generation
        except InputError:  # It is reported elsewhere.
            return None
    else:
        generation = local_tpu_generation() if "tpu" in platform else None
    if generation in _TPUS_WITHOUT_FLOAT8:
        return f"a TPU {generation}"
    if "cuda" in platform and not cluster.rollout_slice:
        capability = gpu_capability(local_accelerators(cluster.platform))
        if capability and capability < _LEAST_CAPABILITY_FOR_FLOAT8:
            return f"a GPU of compute capability {capability}"
    return None


def check_own_env(config: Config, env: Environment) -> Iterator[InputError]:
    """Checks the environment that a script brings. Raises InputError if it is none at all."""
    can_play = inspect.iscoroutinefunction(getattr(env, "play", None))
    if isinstance(env, type) or not hasattr(env, "problems") or not can_play:
        raise InputError(
            f"The env is {env!r:.60}, which is not an environment.",
            "Give an object with `problems(split)` and `async play(problem, policy)`, "
            "such as a slicerl.Dataset.",
        )
    names = [field.name for field in dataclasses.fields(config.env)]
    built_in_only = [name for name in names if not name.startswith(_ANY_ENV_PREFIXES)]
    yield from _unused(config, "env", built_in_only, "the script brings its own env")


def check_recipe(job: Job, has_held_out: bool) -> Iterator[InputError]:
    """Yields an error for each setting that the chosen algorithm or the model cannot honour."""
    yield from _check_unused_by_algorithm(job.config)
    yield from _check_sizes(job.config)
    yield from _check_tensors(job)
    yield from _check_optimizer_on_model(job)
    if job.is_supervised:
        yield from _check_fine_tuning(job, has_held_out)
    if job.config.learner.algorithm == "distill":
        yield from _check_distillation(job, has_held_out)


def _check_unused_by_algorithm(config: Config) -> Iterator[InputError]:
    algorithm = config.learner.algorithm
    supervised = _REWARD_SETTINGS + _SAMPLED_REPLY_SETTINGS + _TEACHER_SETTINGS
    unused_by = {
        "sft": (*supervised, "learner.dpo_beta"),
        "dpo": supervised + _TOKEN_LOSS_SETTINGS,
        "distill": (*_REWARD_SETTINGS, "learner.dpo_beta", "env.reward_model"),
    }
    used = _REWARD_MODEL_SETTINGS if config.env.reward_model else ()
    values = settings.flatten(config)
    for name in unused_by.get(algorithm, (*_TEACHER_SETTINGS, "learner.dpo_beta")):
        if values[name] != settings.SETTINGS[name].default and name not in used:
            cause = f"{name} would have no effect, because learner.algorithm is {algorithm}."
            other = ", or set learner.algorithm to distill" if name in _TEACHER_SETTINGS else ""
            if name == "learner.kl_coef":
                other = ". DPO's beta is learner.dpo_beta"
            yield InputError(cause, f"Remove {name}{other}.")
    if not config.learner.is_supervised and config.eval.by_sampling is not None:
        cause = "eval.by_sampling would have no effect: only sft and dpo can evaluate otherwise."
        yield InputError(cause, "Remove it.")


def _check_sizes(config: Config) -> Iterator[InputError]:
    learner = config.learner
    sampling = config.sampling
    if learner.minibatches > sampling.prompts_per_step:
        yield InputError(
            f"learner.minibatches is {learner.minibatches}, but a step has only "
            f"{sampling.prompts_per_step} groups to split.",
            "Lower it, or raise sampling.prompts_per_step.",
        )
    limits = {
        "learner.overlong_tokens": learner.overlong_tokens,
        "sampling.thinking_tokens": sampling.thinking_tokens or 0,
    }
    for name, tokens in limits.items():
        if tokens > sampling.max_new_tokens:
            cause = f"{name} is {tokens}, and a reply has at most {sampling.max_new_tokens} tokens."
            yield InputError(cause, "Lower it, or raise sampling.max_new_tokens.")
    if all(limits.values()):
        cause = "learner.overlong_tokens and sampling.thinking_tokens would both control length."
        yield InputError(cause, "Choose one. To turn off the second, set it to null.")
    if config.replay.resample_flat and config.replay.reuse_age:
        cause = "replay.resample_flat and replay.reuse_age would both replace flat groups."
        yield InputError(cause, "Choose one.")
    if config.replay.resample_flat and config.epochs is not None:
        yield InputError(
            "With replay.resample_flat, nobody knows beforehand how many steps an epoch takes.",
            "Set steps in place of epochs. The metric `epoch` says how far the run has come.",
        )


def _check_tensors(job: Job) -> Iterator[InputError]:
    """Checks that the patterns in `freeze` and `lora_targets` match, and leave some to train."""
    learner = job.config.learner
    if not learner.freeze and learner.lora_targets is None:
        return
    names = list(job.architecture.tensor_shapes())
    adaptable = list(job.architecture.adaptable())
    errors = list(_unmatched("learner.freeze", learner.freeze, names, "tensor"))
    targets = learner.lora_targets or ()
    errors += _unmatched("learner.lora_targets", targets, adaptable, "matrix that LoRA adapts")
    for pattern in targets:
        matched = [name for name in adaptable if matches(name, [pattern])]
        if matched and not any(map(Trainable(True, (), (pattern,)).adapts, matched)):
            cause = f"learner.lora_targets has the pattern {pattern!r}, which adapts nothing."
            remedy = f"What it matches is adapted only if it is spelt out, as in {matched[0]}."
            errors.append(InputError(cause, remedy))
    yield from errors
    trainable = job.trainable
    is_any_left = any(map(trainable.adapts, adaptable)) or trainable.any_of(names)
    if not errors and not is_any_left:
        cause = "learner.freeze and learner.lora_targets leave no tensor to train."
        yield InputError(cause, "Freeze less, or target more.")


def _unmatched(
    setting: str, patterns: Sequence[str], names: list[str], kind: str
) -> Iterator[InputError]:
    examples = [name for name in names if ".layers." not in name or ".layers.0." in name]
    for pattern in patterns:
        if any(matches(name, [pattern]) for name in names):
            continue
        remedy = f"Use a shell pattern of names such as {', '.join(examples)}."
        if any(matches(name, [f"*{pattern}*"]) for name in names):
            remedy = f"A pattern must match a whole name: write *{pattern}*."
        elif EMBEDDING in names and HEAD not in names and matches(HEAD, [pattern]):
            remedy = f"This model's head is its embedding, {EMBEDDING}."
        yield InputError(f"{setting} has the pattern {pattern!r}, which matches no {kind}.", remedy)


def _check_optimizer_on_model(job: Job) -> Iterator[InputError]:
    # A config that is wrong in itself is reported by `check_settings`.
    if not is_levanter_config(job.config.learner.optimizer) or any(_check_optimizer(job.config)):
        return
    from slicerl.learner.levanter_optimizers import LevanterOptimizer

    try:
        LevanterOptimizer(job.config).check_on_model(job)
    except InputError as error:
        yield error


def _check_fine_tuning(job: Job, has_held_out: bool) -> Iterator[InputError]:
    cluster = job.config.cluster
    if job.has_sampler and not job.is_graded:
        cause = "eval.by_sampling is true, but there is no grader for the replies."
        yield InputError(cause, "Name one in env.grader, or remove eval.by_sampling.")
    if job.has_sampler and cluster.learner_slice and not cluster.rollout_slice:
        cause = "eval.by_sampling is true, but there is no slice to sample on."
        yield InputError(cause, "Set cluster.rollout_slice, or remove eval.by_sampling.")
    if job.config.env.reward_model and not job.has_sampler:
        cause = "env.reward_model would have no effect, because no evaluation samples replies."
        yield InputError(cause, "Set env.eval, with room for a sampler, or remove it.")
    if job.config.eval.by_sampling and not has_held_out:
        cause = "eval.by_sampling is true, but there is nothing to evaluate on."
        yield InputError(cause, "Set env.eval, or remove eval.by_sampling.")


def _check_distillation(job: Job, has_held_out: bool) -> Iterator[InputError]:
    config = job.config
    if config.teacher.name is None:
        cause = "learner.algorithm is distill, but there is no teacher."
        yield InputError(cause, "Set teacher.name to a model or a run directory.")
    if has_held_out and not job.is_graded and not job.evaluates_as_it_trains:
        yield InputError(
            "With no grader an evaluation's only score is teacher_kl, "
            "which needs replies that are sampled as in training.",
            "Remove eval.temperature, eval.top_p and eval.top_k, or name an env.grader.",
        )


def _check_teacher_slice(config: Config) -> Iterator[InputError]:
    if config.teacher.slice and not config.cluster.learner_slice:
        cause = "teacher.slice is set, but the learner runs on this host."
        yield InputError(cause, "Name the other slices too, or remove teacher.slice.")
    elif config.teacher.slice:
        try:
            SliceType.existing(config.teacher.slice, "teacher.slice")
        except InputError as error:
            yield error


def check_cluster(config: Config) -> Iterator[InputError]:
    """Yields the errors in the slices, the mode and the storage that the slices must reach."""
    cluster = config.cluster
    slices = {
        "cluster.learner_slice": cluster.learner_slice,
        "cluster.rollout_slice": cluster.rollout_slice,
    }
    named = {setting: name for setting, name in slices.items() if name is not None}
    needs_sampler = not config.learner.is_supervised
    if cluster.learner_slices > 1 and cluster.learner_slice is None:
        cause = (
            f"cluster.learner_slices is {cluster.learner_slices}, but no type of slice is named."
        )
        yield InputError(cause, "Set cluster.learner_slice, or remove cluster.learner_slices.")
    if not named:
        try:
            check_platform(cluster.platform)
        except InputError as error:
            yield error
        return
    for setting, name in named.items():
        try:
            SliceType.existing(name, setting)
        except InputError as error:
            yield error
    if cluster.mode in ("debug", "local"):
        yield InputError(
            f"cluster.mode is {cluster.mode}, which runs on this host, but {min(named)} names a "
            "TPU slice.",
            "Set both slices to null, or set cluster.mode to auto and submit a Ray job.",
        )
        return
    needed = slices.keys() if needs_sampler else {"cluster.learner_slice"}
    for setting in needed - named.keys():
        yield InputError(
            f"{min(named)} is set, but {setting} is not.", "Name both slices, or neither."
        )
    yield from _check_storage(config)


def _check_storage(config: Config) -> Iterator[InputError]:
    if config.cluster.platform == "cpu":
        if _RAY_JOB_FILES in config.run_dir:
            yield InputError(
                "run_dir lies in Ray's copy of the job's files, which each pretend host deletes "
                "and unpacks anew.",
                "Give run_dir as an absolute path.",
            )
        return
    rehearse = "To rehearse on pretend slices, set cluster.platform to cpu."
    if storage.is_local(config.run_dir):
        yield InputError(
            f"run_dir is the local folder {config.run_dir}, but every host of the learner writes "
            "checkpoints to it.",
            f"Use a gs:// or s3:// URL. {rehearse}",
        )
    models = {"model.name": config.model.name, "env.reward_model": config.env.reward_model}
    for name, model in models.items():
        is_folder = model and storage.is_local(model) and os.path.isdir(storage.absolute(model))
        if model and is_folder and not is_run(model):
            yield InputError(
                f"{name} is the local folder {model}, which the hosts of a slice cannot read.",
                f"Use a Hub id, or copy the model to a bucket. {rehearse}",
            )


def _unused(
    config: Config, section: str, names: Iterable[str], reason: str
) -> Iterator[InputError]:
    """Yields an error for each of a section's settings that differs from its default."""
    given = getattr(config, section)
    defaults = type(given)()
    for name in names:
        if getattr(given, name) != getattr(defaults, name):
            cause = f"{section}.{name} would have no effect, because {reason}."
            yield InputError(cause, f"Remove {section}.{name}.")
