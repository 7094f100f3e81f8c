"""Suggests the right name for an unknown setting, be it misspelt or one of TRL's or verl's.

A wrong guess does harm, so only close matches are offered. The tables of docs/from-trl-or-verl.md
are generated from `COUNTERPARTS`.
"""

import difflib
from collections.abc import Collection
from dataclasses import dataclass

_MIN_SIMILARITY = 0.8
_MIN_SIMILARITY_TO_FOREIGN = 0.9
"""Higher, since TRL and verl have many settings that look alike: `betas` is not `beta` misspelt."""
_MAX_NAME_LENGTH = 200
_SEE_HELP = "`slicerl train --help` lists them all."
# So many names end in these words that they identify no setting by themselves.
_VAGUE = ("name", "path")


@dataclass(frozen=True)
class Counterpart:
    """What TRL and verl call one of our settings, or a feature that we lack if `ours` is None.

    `trl` and `verl` are names separated by spaces. verl's omit the prefix `actor_rollout_ref.`.
    """

    ours: str | None
    trl: str
    verl: str
    note: str = ""
    """How ours differs, or why there is none."""

    @property
    def names(self) -> list[str]:
        return [*self.trl.split(), *self.verl.split()]


COUNTERPARTS = (
    Counterpart("model.name", "model_name_or_path", "model.path"),
    Counterpart("model.chat_template", "", "model.custom_chat_template", "The name of a file."),
    Counterpart("model.template_args", "chat_template_kwargs", "data.apply_chat_template_kwargs"),
    Counterpart("env.train", "train_dataset dataset_name", "data.train_files"),
    Counterpart("env.eval", "eval_dataset", "data.val_files"),
    Counterpart("env.prompt_field", "", "data.prompt_key"),
    Counterpart(
        "env.grader",
        "reward_funcs reward_weights",
        "custom_reward_function.path custom_reward_function.name",
        "TRL's functions go unchanged into `slicerl.Dataset(reward_funcs=, reward_weights=)`.",
    ),
    Counterpart("run_dir", "output_dir", "trainer.default_local_dir"),
    Counterpart(
        "steps",
        "max_steps",
        "trainer.total_training_steps",
        "It counts sampled batches, where TRL counts updates.",
    ),
    Counterpart("epochs", "num_train_epochs", "trainer.total_epochs"),
    Counterpart("sampling.group_size", "num_generations", "rollout.n"),
    Counterpart(
        "sampling.prompts_per_step",
        "generation_batch_size per_device_train_batch_size gradient_accumulation_steps",
        "data.train_batch_size",
        "It counts prompts. From TRL: batch size x devices x accumulation / `num_generations`.",
    ),
    Counterpart("sampling.max_new_tokens", "max_completion_length", "data.max_response_length"),
    Counterpart("sampling.max_prompt_tokens", "", "data.max_prompt_length"),
    Counterpart("sampling.long_prompts", "", "data.filter_overlong_prompts"),
    Counterpart(
        "sampling.max_turns",
        "max_tool_calling_iterations",
        "rollout.multi_turn.max_assistant_turns",
    ),
    Counterpart("learner.learning_rate", "learning_rate", "actor.optim.lr"),
    Counterpart("learner.decay", "lr_scheduler_type", "actor.optim.warmup_style"),
    Counterpart(
        "learner.warmup_steps",
        "warmup_steps warmup_ratio",
        "actor.optim.lr_warmup_steps actor.optim.lr_warmup_steps_ratio",
        "A count, not a ratio.",
    ),
    Counterpart(
        "learner.min_learning_rate", "", "actor.optim.min_lr_ratio", "A rate, not a ratio."
    ),
    Counterpart("learner.beta1", "adam_beta1", ""),
    Counterpart("learner.beta2", "adam_beta2", ""),
    Counterpart("learner.max_grad_norm", "max_grad_norm", "actor.grad_clip"),
    Counterpart("env.reward_model", "", "reward_model reward_model.model.path"),
    Counterpart("learner.kl_coef", "beta", "actor.kl_loss_coef actor.use_kl_loss"),
    Counterpart("learner.entropy_coef", "entropy_coef", "actor.entropy_coeff"),
    Counterpart(
        "learner.clip_low",
        "epsilon",
        "actor.clip_ratio actor.clip_ratio_low",
        "Set `learner.clip_high` too. Adam's is `learner.adam_epsilon`.",
    ),
    Counterpart("learner.clip_high", "epsilon_high", "actor.clip_ratio_high"),
    Counterpart("learner.algorithm", "", "algorithm.adv_estimator actor.policy_loss.loss_mode"),
    Counterpart(
        "learner.aggregation",
        "loss_type",
        "actor.loss_agg_mode",
        "TRL's dapo and verl's token-mean are token, grpo is sequence, and dr_grpo is constant.",
    ),
    Counterpart(
        "learner.scaling",
        "scale_rewards",
        "algorithm.norm_adv_by_std_in_grpo",
        "TRL's group is std.",
    ),
    Counterpart("learner.ratio", "importance_sampling_level", ""),
    Counterpart("learner.mask_truncated", "mask_truncated_completions", ""),
    Counterpart("learner.updates_per_step", "num_iterations", "actor.ppo_epochs"),
    Counterpart(
        "learner.minibatches",
        "steps_per_generation",
        "actor.ppo_mini_batch_size",
        "A count: `steps_per_generation` / accumulation, or verl's batch size / this size.",
    ),
    Counterpart(
        "learner.microbatch_tokens",
        "",
        "actor.ppo_micro_batch_size_per_gpu actor.ppo_max_token_len_per_gpu",
        "It is chosen to fit, and never changes the result.",
    ),
    Counterpart("learner.lora_rank", "lora_r use_peft peft_config", "model.lora_rank"),
    Counterpart(
        "learner.lora_targets",
        "lora_target_modules",
        "model.target_modules",
        "Patterns, such as `*.q_proj.*`.",
    ),
    Counterpart("learner.sequence_parallel", "", "actor.ulysses_sequence_parallel_size"),
    Counterpart(
        "sampling.tensor_parallel",
        "vllm_tensor_parallel_size",
        "rollout.tensor_model_parallel_size",
    ),
    Counterpart(
        "replay.resample_flat",
        "",
        "algorithm.filter_groups.max_num_gen_batches",
        "Subtract 1 from verl's value.",
    ),
    Counterpart(
        "eval.every",
        "eval_steps eval_strategy",
        "trainer.test_freq",
        "The first and the last weights are evaluated in any case.",
    ),
    Counterpart("eval.samples", "num_generations_eval", "rollout.val_kwargs.n"),
    Counterpart("eval.temperature", "", "rollout.val_kwargs.temperature"),
    Counterpart("eval.top_p", "", "rollout.val_kwargs.top_p"),
    Counterpart("eval.top_k", "", "rollout.val_kwargs.top_k"),
    Counterpart("checkpoint_every", "save_steps save_strategy", "trainer.save_freq"),
    Counterpart("keep_checkpoints", "save_total_limit", "trainer.max_actor_ckpt_to_keep"),
    Counterpart("keep_best", "metric_for_best_model load_best_model_at_end", ""),
    Counterpart(
        "trackers.wandb_project",
        "report_to",
        "trainer.project_name trainer.logger",
        "There is also `trackers.tensorboard`.",
    ),
    Counterpart("trackers.wandb_name", "run_name", "trainer.experiment_name"),
    Counterpart("trackers.samples_every", "log_completions", "trainer.log_val_generations"),
    Counterpart("model.dtype", "bf16", "rollout.dtype"),
    Counterpart(
        "cluster.learner_slice",
        "",
        "trainer.nnodes trainer.n_gpus_per_node",
        "Sampling has its own, `cluster.rollout_slice`.",
    ),
    Counterpart(
        None,
        "top_p top_k min_p repetition_penalty",
        "rollout.top_p rollout.top_k",
        "Training samples from the whole distribution, so that its ratio is exact. "
        "Evaluations have `eval.top_p` and `eval.top_k`.",
    ),
    Counterpart(
        None,
        "",
        "critic algorithm.gamma algorithm.lam",
        "There is no value model. Advantages come from comparing a group's replies.",
    ),
    Counterpart(
        None,
        "sync_ref_model",
        "algorithm.use_kl_in_reward algorithm.kl_ctrl",
        "The KL term, `learner.kl_coef`, is in the loss, and against the starting weights.",
    ),
    Counterpart(None, "", "actor.kl_loss_type", "The KL term is always verl's low_var_kl."),
    Counterpart(None, "lora_dropout", "", "There is no dropout."),
    Counterpart(None, "", "data.truncation", "No prompt is cut. See `sampling.long_prompts`."),
    Counterpart(None, "shuffle_dataset", "data.shuffle", "Problems are always shuffled."),
    Counterpart(None, "push_to_hub", "", "Upload the folder that `slicerl export` writes."),
    Counterpart(None, "delta", "actor.clip_ratio_c", "There is no dual clip."),
    Counterpart(
        None,
        "load_in_4bit load_in_8bit fp16",
        "",
        "Nothing is quantised. Weights are float32, and compute is bfloat16 or float32.",
    ),
    Counterpart(
        None,
        "use_vllm vllm_gpu_memory_utilization gradient_checkpointing deepspeed",
        "rollout.name rollout.gpu_memory_utilization actor.fsdp_config",
        "The sampler is built in, and memory is laid out to fit: see `slicerl plan`.",
    ),
    Counterpart(
        None,
        "resume_from_checkpoint",
        "trainer.resume_mode",
        "The same `run_dir` always resumes.",
    ),
    Counterpart(None, "logging_steps", "", "Every step is logged."),
)


def suggest(name: str, known: Collection[str]) -> str:
    """Returns the remedy for the unknown `name`. `known` are the dotted names of all settings."""
    parts = name[-_MAX_NAME_LENGTH:].lstrip("+").replace("-", "_").lower().split(".")
    for start in range(1, len(parts) - 1):
        if (own := ".".join(parts[start:])) in known:
            return f"Did you mean {own}? {parts[start]} belongs at the top level."

    same_end = [own for own in known if _last_part(own) == parts[-1]]
    counterpart = _closest_counterpart(parts)
    if counterpart and (counterpart.ours is None or _is_foreign(parts) or not same_end):
        return _describe_counterpart(counterpart)
    if close := same_end or _closest_spellings(parts, known):
        return f"Did you mean {' or '.join(close)}? {_SEE_HELP}"
    return f"{_SEE_HELP} docs/from-trl-or-verl.md has the names that TRL and verl use."


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _is_foreign(parts: list[str]) -> bool:
    """Whether the name ends in at least two parts of a name of TRL's or verl's."""
    return any(_common_suffix(parts, name) > 1 for row in COUNTERPARTS for name in row.names)


def _closest_counterpart(parts: list[str]) -> Counterpart | None:
    """Returns the counterpart whose names end most like `parts`, if there is one.

    Ties go to one in the same section, and then to one with exactly that name.
    """

    def rank(row: Counterpart) -> tuple[int, bool, bool]:
        in_section = (row.ours or "").startswith(f"{parts[0]}.")
        return (
            max(_common_suffix(parts, name) for name in row.names),
            in_section,
            parts[-1] in row.names,
        )

    best = max(COUNTERPARTS, key=rank)
    shared, *_ = rank(best)
    return best if shared > (parts[-1] in _VAGUE) else None


def _common_suffix(parts: list[str], theirs: str) -> int:
    """Returns how many trailing parts two names share, or all if `theirs` is an enclosing group."""
    if f".{theirs}." in f".{'.'.join(parts[:-1])}.":
        return len(parts)
    count = 0
    for given, other in zip(reversed(parts), reversed(theirs.split(".")), strict=False):
        if given != other:
            break
        count += 1
    return count


def _describe_counterpart(counterpart: Counterpart) -> str:
    note = counterpart.note.replace("`", "")
    if counterpart.ours is None:
        return f"Remove it. {note}"
    return f"Did you mean {counterpart.ours}? That is slicerl's name for it. {note}".rstrip()


def _closest_spellings(parts: list[str], known: Collection[str]) -> list[str]:
    """Returns the settings spelt most like `parts`, by our names or by TRL's and verl's.

    Ties go to those in the same section.
    """
    spellings = [(_last_part(own), own, _MIN_SIMILARITY) for own in known]
    spellings += [(own.replace(".", "_"), own, _MIN_SIMILARITY) for own in known]
    for row in COUNTERPARTS:
        theirs = map(_last_part, row.names)
        spellings += [(name, row.ours, _MIN_SIMILARITY_TO_FOREIGN) for name in theirs if row.ours]

    ranks: dict[str, tuple[float, bool]] = {}
    for spelling, own, minimum in spellings:
        similarity = _similarity(parts[-1], spelling)
        if similarity >= minimum and spelling not in _VAGUE:
            rank = (similarity, own.startswith(f"{parts[0]}."))
            ranks[own] = max(rank, ranks.get(own, rank))
    return [own for own, rank in ranks.items() if rank == max(ranks.values())]


def _similarity(given: str, spelling: str) -> float:
    is_prefix = spelling.startswith(given if len(given) >= 4 else f"{given}_")
    ratio = difflib.SequenceMatcher(None, given, spelling).ratio()
    return max(ratio, _MIN_SIMILARITY) if is_prefix else ratio
