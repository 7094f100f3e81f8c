"""Settings that are each in range, and cannot work together."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Iterator, Sequence

from slicerl import storage
from slicerl.algorithms.presets import Algorithm
from slicerl.checkpoints.origins import is_run
from slicerl.config import ClusterConfig, Config, settings
from slicerl.devices.backend import check_platform, cpu_devices, local_platform
from slicerl.devices.hardware import Hardware, SliceType, local_shares
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError
from slicerl.learner.sizes import learner_sizes
from slicerl.model.architecture import EMBEDDING, HEAD
from slicerl.sampler.sizes import sampler_sizes
from slicerl.worker.job import Job, matches

_OF_ADAMW = (
    "learning_rate",
    "min_learning_rate",
    "warmup_steps",
    "decay",
    "beta1",
    "beta2",
    "adam_epsilon",
    "weight_decay",
)
_OF_ADVANTAGES = ("baseline", "scaling")
_OF_THE_LOSS = ("ratio", "clip", "clip_against", "clip_low", "clip_high")
_OF_ANY_ENV = ("grader_", "bad_rows", "limit_reward", "episode_timeout")


def check_settings(config: Config) -> Iterator[InputError]:
    yield from _check_own_functions(config)
    if not config.replay.reuse_age:
        yield from _unused(config, "replay", ["reuse_times"], "replay.reuse_age is 0")
    yield from _check_learner(config)
    if not config.trackers.wandb_project:
        of_wandb = ["wandb_name", "wandb_group", "wandb_tags"]
        yield from _unused(config, "trackers", of_wandb, "trackers.wandb_project is not set")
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
    if longest and longest <= sampling.max_prompt_tokens and config.learner.algorithm != "sft":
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
    if learner.optimizer is not None:
        return
    if learner.decay == "none":
        yield from _unused(config, "learner", ["min_learning_rate"], "learner.decay is none")
    elif learner.min_learning_rate > learner.learning_rate:
        yield InputError(
            f"learner.min_learning_rate ({learner.min_learning_rate:g}) is above "
            f"learner.learning_rate ({learner.learning_rate:g}).",
            "Lower it. It is a rate, and no share of the peak.",
        )


def _check_own_functions(config: Config) -> Iterator[InputError]:
    learner = config.learner
    if learner.optimizer is not None:
        if not hasattr(learner.optimizer, "init") or not hasattr(learner.optimizer, "update"):
            cause = "learner.optimizer is not an optax optimiser."
            yield InputError(cause, "Give one such as optax.sgd(1e-3).")
        reason = "learner.optimizer replaces AdamW and its schedule"
        yield from _unused(config, "learner", _OF_ADAMW, reason)
    if learner.advantages is not None:
        yield from _unused(config, "learner", _OF_ADVANTAGES, "learner.advantages replaces it")
    if learner.loss is not None:
        yield from _unused(config, "learner", _OF_THE_LOSS, "learner.loss replaces it")


def check_job(job: Job) -> Iterator[InputError]:
    yield from job.architecture.check_length(job.eval_tokens)
    cluster = job.config.cluster
    # A worker's share of this host's accelerators is settled later, so only the model limits them.
    has_accelerators = local_platform(cluster.platform) != "cpu"
    learner = job.config.learner
    any_share = job.architecture.attention.heads
    any_share *= (learner.sequence_parallel or 1) * (learner.expert_parallel or 1)
    this_host = Hardware("cpu", any_share if has_accelerators else cpu_devices())
    workers = (learner_sizes, cluster.learner_slice), (sampler_sizes, cluster.rollout_slice)
    for sizes, name in workers if job.has_sampler else workers[:1]:
        try:
            sizes(job, SliceType.parse(name).hardware() if name else this_host)
        except InputError as error:
            yield error


def check_own_env(config: Config, env: Environment) -> Iterator[InputError]:
    can_play = inspect.iscoroutinefunction(getattr(env, "play", None))
    if isinstance(env, type) or not hasattr(env, "problems") or not can_play:
        raise InputError(
            f"The env is {env!r:.60}, which is not an environment.",
            "Give an object with `problems(split)` and `async play(problem, policy)`, "
            "such as a slicerl.Dataset.",
        )
    names = [field.name for field in dataclasses.fields(config.env)]
    of_built_in_envs = [name for name in names if not name.startswith(_OF_ANY_ENV)]
    yield from _unused(config, "env", of_built_in_envs, "the script brings its own env")


def _unused(
    config: Config, section: str, names: Iterable[str], reason: str
) -> Iterator[InputError]:
    given = getattr(config, section)
    defaults = type(given)()
    for name in names:
        if getattr(given, name) != getattr(defaults, name):
            cause = f"{section}.{name} would have no effect, because {reason}."
            yield InputError(cause, f"Remove {section}.{name}.")


# Part: Settings that the chosen recipe cannot honour, and patterns that choose no tensor.

_OF_REWARDS = (
    "learner.baseline",
    "learner.scaling",
    "learner.advantages",
    "learner.mask_flat",
    "learner.overlong_tokens",
    "replay.reuse_age",
    "replay.resample_flat",
    "replay.drop_solved",
)
_OF_SAMPLED_REPLIES = (
    "learner.ratio",
    "learner.clip",
    "learner.clip_against",
    "learner.clip_low",
    "learner.clip_high",
    "learner.mask_truncated",
)
_OF_A_TEACHER = ("teacher.name", "teacher.revision", "teacher.slice")


def check_recipe(job: Job, has_held_out: bool) -> Iterator[InputError]:
    yield from _check_unused(job.config)
    yield from _check_sizes(job.config)
    yield from _check_tensors(job)
    if job.is_supervised:
        yield from _check_fine_tuning(job, has_held_out)
    if job.config.learner.algorithm == "distill":
        yield from _check_distillation(job, has_held_out)


def _check_unused(config: Config) -> Iterator[InputError]:
    algorithm = config.learner.algorithm
    of_algorithm = {
        "sft": _OF_REWARDS + _OF_SAMPLED_REPLIES + _OF_A_TEACHER,
        "distill": _OF_REWARDS,
    }
    values = settings.flatten(config)
    for name in of_algorithm.get(algorithm, _OF_A_TEACHER):
        if values[name] != settings.SETTINGS[name].default:
            cause = f"{name} would have no effect, because learner.algorithm is {algorithm}."
            other = ", or set learner.algorithm to distill" if name in _OF_A_TEACHER else ""
            yield InputError(cause, f"Remove {name}{other}.")
    if algorithm != "sft" and config.eval.by_sampling is not None:
        cause = "eval.by_sampling would have no effect, because only sft can evaluate otherwise."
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
    learner = job.config.learner
    if not learner.freeze and learner.lora_targets is None:
        return
    names = list(job.architecture.tensor_shapes())
    adaptable = job.architecture.adaptable()
    errors = list(_unmatched("learner.freeze", learner.freeze, names, "tensor"))
    targets = learner.lora_targets or ()
    errors += _unmatched("learner.lora_targets", targets, adaptable, "matrix that LoRA adapts")
    yield from errors
    trainable = job.trainable
    is_any_left = any(map(trainable.adapts, adaptable)) or trainable.any_of(names)
    if not errors and not is_any_left:
        cause = "learner.freeze and learner.lora_targets leave no tensor to train."
        yield InputError(cause, "Freeze less, or target more.")


def _unmatched(
    setting: str, patterns: Sequence[str], names: list[str], kind: str
) -> Iterator[InputError]:
    of_first_layer = [name for name in names if ".layers." not in name or ".layers.0." in name]
    for pattern in patterns:
        if any(matches(name, [pattern]) for name in names):
            continue
        remedy = f"Use a shell pattern of names such as {', '.join(of_first_layer)}."
        if any(matches(name, [f"*{pattern}*"]) for name in names):
            remedy = f"A pattern must match a whole name: write *{pattern}*."
        elif EMBEDDING in names and HEAD not in names and matches(HEAD, [pattern]):
            remedy = f"This model's head is its embedding, {EMBEDDING}."
        yield InputError(f"{setting} has the pattern {pattern!r}, which matches no {kind}.", remedy)


def _check_fine_tuning(job: Job, has_held_out: bool) -> Iterator[InputError]:
    cluster = job.config.cluster
    if job.has_sampler and not job.is_graded:
        cause = "eval.by_sampling is true, but there is no grader for the replies."
        yield InputError(cause, "Name one in env.grader, or remove eval.by_sampling.")
    if job.has_sampler and cluster.learner_slice and not cluster.rollout_slice:
        cause = "eval.by_sampling is true, but there is no slice to sample on."
        yield InputError(cause, "Set cluster.rollout_slice, or remove eval.by_sampling.")
    if job.config.eval.by_sampling and not has_held_out:
        cause = "eval.by_sampling is true, but there is nothing to evaluate on."
        yield InputError(cause, "Set env.eval, or remove eval.by_sampling.")


def _check_distillation(job: Job, has_held_out: bool) -> Iterator[InputError]:
    config = job.config
    if config.teacher.name is None:
        cause = "learner.algorithm is distill, but there is no teacher."
        yield InputError(cause, "Set teacher.name to a model or a run directory.")
    if config.teacher.slice and not config.cluster.learner_slice:
        cause = "teacher.slice is set, but the learner runs on this host."
        yield InputError(cause, "Name the other slices too, or remove teacher.slice.")
    elif config.teacher.slice:
        try:
            SliceType.existing(config.teacher.slice, "teacher.slice")
        except InputError as error:
            yield error
    if has_held_out and not job.is_graded and not job.evaluates_as_it_trains:
        yield InputError(
            "With no grader an evaluation's only score is teacher_kl, "
            "which needs replies that are sampled as in training.",
            "Remove eval.temperature, eval.top_p and eval.top_k, or name an env.grader.",
        )


# Part: Cluster settings that cannot work. It asks no cluster, so a laptop can check a pod's run.

# Where Ray unpacks the files of `ray job submit --working-dir`.
_JOB_FILES = "/runtime_resources/working_dir_files/"


def check_cluster(config: Config) -> Iterator[InputError]:
    cluster = config.cluster
    slices = {
        "cluster.learner_slice": cluster.learner_slice,
        "cluster.rollout_slice": cluster.rollout_slice,
    }
    named = {setting: name for setting, name in slices.items() if name is not None}
    needs_sampler = config.learner.algorithm != "sft"
    if cluster.learner_slices > 1 and cluster.learner_slice is None:
        cause = (
            f"cluster.learner_slices is {cluster.learner_slices}, but no type of slice is named."
        )
        yield InputError(cause, "Set cluster.learner_slice, or remove cluster.learner_slices.")
    if not named:
        yield from _check_this_host(cluster, needs_sampler)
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


def _check_this_host(cluster: ClusterConfig, needs_sampler: bool) -> Iterator[InputError]:
    try:
        check_platform(cluster.platform)
        if needs_sampler and cluster.mode != "debug":
            local_shares(cluster.platform, cluster.rollout_workers)
    except InputError as error:
        yield error


def _check_storage(config: Config) -> Iterator[InputError]:
    if config.cluster.platform == "cpu":
        if _JOB_FILES in config.run_dir:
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
    model = config.model.name
    is_folder = storage.is_local(model) and os.path.isdir(storage.absolute(model))
    if is_folder and not is_run(model):
        yield InputError(
            f"model.name is the local folder {model}, which the hosts of a slice cannot read.",
            f"Use a Hub id, or copy the model to a bucket. {rehearse}",
        )
