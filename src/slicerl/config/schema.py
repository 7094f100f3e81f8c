"""The table of all settings: the type, default, help text and range of each.

`slicerl train --help` and docs/settings.md are made from it, and `settings.py` checks values by it.
"""

# ruff: noqa: RUF009 (`setting` makes a field)

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field, fields
from typing import Any, Self

_RL_PRESETS = ("grpo", "rloo", "dr_grpo", "dapo", "gspo", "cispo", "scalerl")
SUPERVISED = ("sft", "dpo")
"""The algorithms that train on given replies, and sample none."""


def setting[T](default: T, help: str, **rules: float | tuple[str, ...]) -> T:
    """Declares one setting. `rules` are further fields of `settings.Setting`, such as `ge`."""
    metadata = {"help": help, **rules}
    if isinstance(default, dict | list):
        return field(default_factory=type(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Section:
    """A group of settings. It records which of them were given, for `settings.written`."""

    # An InitVar is not a field, but `dataclasses.replace` still passes it on to the copy.
    _named: InitVar[frozenset[str]] = frozenset()

    def __new__(cls, *_: object, _named: frozenset[str] = frozenset(), **values: object) -> Self:
        if unknown := sorted(values.keys() - {known.name for known in fields(cls)}):
            raise TypeError(f"{cls.__name__} has no setting {unknown[0]}. {_hint(cls, unknown[0])}")
        section = super().__new__(cls)
        # A copy is given every field, whichever of them the user gave to the original.
        is_copy = len(values) == len(fields(cls))
        object.__setattr__(section, "_named", _named if is_copy else frozenset(values))
        return section


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """The model to train."""

    name: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Hub id, folder or bucket URL, of a Hugging Face model, a PEFT adapter or a Levanter "
        "checkpoint. A run directory stands for its newest checkpoint, "
        "RUN_DIR@40 for the one after 40 steps, and RUN_DIR@best for the best.",
    )
    revision: str | None = setting(
        None, "Hub branch, tag or commit: of model.name, or else of its base. null: main."
    )
    base: str | None = setting(
        None,
        "The Hugging Face model of a Levanter checkpoint, or of an adapter in place of its own.",
    )
    chat_template: str | None = setting(
        None, 'A file of Jinja, or "none" for raw text. null: the tokenizer\'s own.'
    )
    template_args: dict[str, Any] = setting(
        {}, "Variables for the chat template, such as {enable_thinking: false}."
    )
    stop_tokens: list[str] = setting(
        [], 'Tokens, by their text, that also end a reply, as in ["<|im_end|>"].'
    )
    trust_remote_code: bool = setting(False, "Run tokenizer code that comes with the model.")
    dtype: str = setting(
        "auto",
        "Precision of compute. auto: bfloat16 on accelerators, float32 on CPU. "
        "In float32 no matmul is rounded, on any device. Master weights are always float32.",
        choices=("auto", "float32", "bfloat16"),
    )
    kernels: str = setting(
        "auto",
        "Which implementations of attention, the output head and matmuls run. auto: chosen by the "
        "devices. On other hardware, tpu and gpu run in Pallas's interpreter, for tests.",
        choices=("auto", "xla", "cpu", "tpu", "gpu"),
    )


@dataclass(frozen=True, kw_only=True)
class EnvConfig(Section):
    """The task. With a script's own `env`, only the settings from `bad_rows` on apply."""

    type: str = setting(
        "dataset",
        "dataset: your own rows and grader. code: your own rows of `prompt` and `tests`. "
        "The others are built-in tasks.",
        choices=(
            "dataset",
            "code",
            "arithmetic",
            "gsm8k",
            "math",
            "guessing",
            "calculator",
            "reasoning_gym",
            "verifiers",
        ),
    )
    task: str | None = setting(
        None,
        "For reasoning_gym: the task's name, such as chain_sum. "
        "For verifiers: an installed environment.",
    )
    task_args: dict[str, Any] = setting(
        {}, "For reasoning_gym and verifiers: the task's own options, such as {max_terms: 3}."
    )
    train: str | list[str] | None = setting(
        None,
        "Training rows: a file at any fsspec path, hub:OWNER/NAME[:CONFIG][:SPLIT], "
        "or a list of those.",
        sources=True,
    )
    eval: str | list[str] | dict[str, str | list[str]] | None = setting(
        None,
        "Evaluation rows, in the same forms, or several sets by name, as in "
        "{easy: a.jsonl, hard: b.jsonl}. null: no evaluation.",
        sources=True,
        by_name=True,
    )
    prompt_field: str = setting(
        "question", "The field that holds the prompt, as text or a list of chat messages."
    )
    prompt_template: str | None = setting(
        None, 'Builds the prompt from fields instead, as in "Solve: {question}".'
    )
    answer_field: str | None = setting(
        "answer", "The field that the grader gets. null: the whole row."
    )
    system_prompt: str | None = setting(None, "A system message to put before every prompt.")
    grader: str = setting(
        "math_answer", "A built-in grader, package.module:function or path/file.py:function."
    )
    bad_rows: str = setting(
        "refuse",
        "What to do with rows that cannot be used. drop: leave them out, and list them.",
        choices=("refuse", "drop"),
    )
    prefill: bool = setting(
        False,
        "Whether a prompt may end with a message of the assistant, which the model then continues.",
    )
    limit_reward: float | str | None = setting(
        "auto",
        "The reward of an episode that runs out of turns or tokens. auto: 0, or the worst reward "
        "of the episodes that finished, if that is lower. null: it gets no grade.",
        words=("auto",),
    )
    episode_timeout: float = setting(
        1800.0,
        "Seconds that your code may take in one episode, not counting waits for the sampler. After "
        "that the episode is killed with all that it started, and gets no grade.",
        gt=0,
    )
    reward_model: str | None = setting(
        None,
        "A ...ForSequenceClassification model, whose score is added to the reward. For a dataset "
        "with no grader named, it is the reward. teacher.slice and teacher.revision apply to it.",
    )
    reward_model_weight: float = setting(1.0, "What the reward model's score is multiplied by.")
    grader_timeout: float = setting(30.0, "Seconds after which a grader or tool is killed.", gt=0)
    max_open_episodes: int | None = setting(
        None,
        "The most episodes that one rollout worker plays at once. "
        "null: enough to keep its sampler full.",
        ge=1,
    )
    grader_processes: int | None = setting(
        None,
        "Grader processes per rollout worker. 0: grade where the episode runs, so that breakpoints "
        "work in debug mode, but a grader that hangs cannot be killed by itself. null: as many as "
        "are needed, up to the number of cores and at least 4.",
        ge=0,
    )
    sandbox: str = setting(
        "auto",
        "Where the model's code runs. local: under bubblewrap. container: in env.sandbox_image. "
        "auto: local, unless the task names an image. none: on the worker, unprotected.",
        choices=("auto", "local", "container", "none"),
    )
    sandbox_image: str = setting("python:3.12-slim", "The image, if env.sandbox is container.")
    sandbox_paths: list[str] = setting(
        [], "More folders of the worker that a sandbox may read, such as an agent's installation."
    )
    sandbox_memory_mb: int = setting(2048, "MiB of memory for a sandbox's processes.", ge=32)
    sandbox_disk_mb: int = setting(512, "MiB for a sandbox's working folder, and for /tmp.", ge=1)
    sandbox_processes: int = setting(256, "The most processes and threads in a sandbox.", ge=8)


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Section):
    """How rollouts are made."""

    prompts_per_step: int = setting(4, "Problems in each step.", ge=1)
    group_size: int = setting(
        8, "Replies to each problem. Advantages come from comparing their rewards.", ge=2
    )
    max_prompt_tokens: int = setting(512, "Longest prompt, chat template included.", ge=1)
    long_prompts: str = setting(
        "refuse",
        "What to do with a longer prompt. Prompts are never truncated.",
        choices=("refuse", "drop"),
    )
    max_new_tokens: int = setting(64, "Longest reply, in tokens.", ge=1)
    thinking_tokens: int | None = setting(
        None,
        "A reply that is still thinking after this many tokens is told to stop and answer. "
        "null: never.",
        ge=1,
    )
    max_turns: int | None = setting(
        None,
        "Most replies, or requests to the endpoint, in an episode. "
        "null: the environment's own limit.",
        ge=1,
    )
    max_episode_tokens: int | None = setting(
        None, "Longest conversation. null: max_prompt_tokens + max_turns * max_new_tokens.", ge=2
    )
    temperature: float = setting(1.0, "Sampling temperature. The learner applies it too.", gt=0)
    stop: list[str] = setting(
        [],
        'Strings that end a reply, as in ["</answer>"]. '
        "The reply includes them, and counts as finished.",
    )
    ignore_eos: bool = setting(False, "Always sample max_new_tokens. Only for benchmarks.")
    slots: int | None = setting(
        None, "Sequences that a worker decodes at once. null: chosen to fit.", ge=1
    )
    cache_tokens: int | None = setting(
        None, "Tokens in a worker's KV cache. null: as many as fit.", ge=1
    )
    tensor_parallel: int | None = setting(
        None, "Chips that each layer of the sampler is split over. null: chosen to fit.", ge=1
    )
    quantize_weights: str | None = setting(
        None,
        "The sampler holds its matrices in this 8-bit type. The learner's stay as they are.",
        choices=("int8", "float8"),
    )
    quantize_cache: str | None = setting(
        None, "The KV cache holds keys and values in this 8-bit type.", choices=("int8", "float8")
    )

    @property
    def is_quantized(self) -> bool:
        """Whether the sampler holds anything in 8 bits."""
        return bool(self.quantize_weights or self.quantize_cache)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Section):
    """Evaluation on the `eval` split: before the first step, after the last, and in between."""

    every: int | None = setting(None, "Steps between evaluations. null: only first and last.", ge=1)
    problems: int | None = setting(
        None,
        "How many problems of each set to use, from its start. 0: no evaluation. null: all.",
        ge=0,
    )
    samples: int = setting(1, "Replies to each problem. pass@k is given up to this k.", ge=1)
    pass_metric: str | None = setting(
        None, "A reply passes if this part of its reward is 1. null: if it gets the top reward."
    )
    max_new_tokens: int | None = setting(None, "Longest reply. null: as in training.", ge=1)
    temperature: float | None = setting(None, "0: greedy. null: as in training.", ge=0)
    top_p: float = setting(
        1.0, "Sample from the likeliest tokens that add up to this much.", gt=0, le=1
    )
    top_k: int | None = setting(
        None, "Sample from this many of the likeliest tokens. null: all.", ge=1
    )
    by_sampling: bool | None = setting(
        None,
        "For sft and dpo: whether an evaluation also samples and grades replies. "
        "null: it does if there is a grader and room for a sampler.",
    )


@dataclass(frozen=True, kw_only=True)
class LearnerConfig(Section):
    """How the weights are updated. `algorithm` fills in the choices that are null."""

    algorithm: str = setting(
        "grpo",
        "A preset that fills in the choices below that are null. sft trains on given replies, dpo "
        "on pairs of a chosen and a rejected one, and distill on a teacher's log-probs.",
        choices=(*_RL_PRESETS, *SUPERVISED, "distill"),
    )
    dpo_beta: float = setting(0.1, "For dpo: a higher value stays closer to the base model.", gt=0)
    baseline: str | None = setting(
        None,
        "What is subtracted from a reward: its group's mean, or the mean of the others in it.",
        choices=("mean", "leave_one_out"),
    )
    scaling: str | None = setting(
        None,
        "What an advantage is divided by. std: the standard deviation of its group's rewards. "
        "batch: that of the whole step's. batch_advantages: that of the step's advantages.",
        choices=("std", "batch", "batch_advantages", "none"),
    )
    ratio: str | None = setting(
        None,
        "Whether there is an importance ratio for each token or for each sequence.",
        choices=("token", "sequence"),
    )
    clip: str | None = setting(
        None,
        "What happens when a ratio is out of bounds. ppo: no gradient if the update would push it "
        "further out. truncate: its weight is held at the bound. mask: no gradient. none: there is "
        "no ratio, and the loss is the advantage times the negative log-prob.",
        choices=("ppo", "truncate", "mask", "none"),
    )
    clip_against: str | None = setting(
        None,
        "Whose log-probs are the denominator of the clipped ratio. learner: its own from before "
        "the step, with a truncated importance weight for their gap to the sampler's. null: "
        "the preset's, but learner if clip is ppo and the sampler uses 8 bits with no lag.",
        choices=("sampler", "learner"),
    )
    clip_low: float | None = setting(None, "The ratio's lower bound is 1 - clip_low.", ge=0, le=1)
    clip_high: float | None = setting(None, "The ratio's upper bound is 1 + clip_high.", ge=0)
    aggregation: str | None = setting(
        None,
        "How the tokens' losses are averaged. token: mean over the step's tokens. sequence: mean "
        "over each episode, then over episodes. prompt: mean over each group's tokens, then over "
        "groups. sum: sum over each episode, then mean over episodes. constant: as sum, divided by "
        "the length of the longest possible episode.",
        choices=("token", "sequence", "prompt", "sum", "constant"),
    )
    mask_truncated: bool | None = setting(None, "Leave truncated replies out of the loss.")
    mask_flat: bool | None = setting(
        None, "Leave zero-variance groups out of the loss and of its denominator."
    )
    overlong_tokens: int = setting(
        0,
        "DAPO's soft length penalty begins this many tokens before sampling.max_new_tokens. "
        "0: none.",
        ge=0,
    )
    overlong_penalty: float = setting(
        1.0, "How much reward a reply of the full length loses to that penalty.", gt=0
    )
    kl_coef: float = setting(0.0, "Weight of the KL term against the base model.", ge=0)
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", ge=0)
    learning_rate: float = setting(1e-6, "The peak learning rate.", ge=0)
    warmup_steps: int = setting(0, "Steps over which the learning rate rises to its peak.", ge=0)
    decay: str = setting(
        "none", "How the rate falls after its peak.", choices=("none", "linear", "cosine")
    )
    min_learning_rate: float = setting(0.0, "The rate that the decay ends at.", ge=0)
    beta1: float = setting(0.9, "AdamW's decay of the mean gradient.", ge=0, lt=1)
    beta2: float = setting(0.999, "AdamW's decay of the mean squared gradient.", ge=0, lt=1)
    adam_epsilon: float = setting(1e-8, "What AdamW adds to the divisor of its update.", gt=0)
    weight_decay: float = setting(0.0, "The decoupled weight decay.", ge=0)
    max_grad_norm: float | None = setting(1.0, "Clip the gradient to this norm. null: never.", gt=0)
    updates_per_step: int = setting(
        1, "Passes over each step's batch, with one update for each minibatch.", ge=1
    )
    minibatches: int = setting(1, "Split each step's groups into this many minibatches.", ge=1)
    freeze: list[str] = setting(
        [],
        "Tensors that do not train, as shell patterns of their Hugging Face names, "
        'such as ["model.layers.[0-3].*"].',
    )
    lora_rank: int = setting(0, "Rank of the LoRA adapters. 0: train all weights.", ge=0)
    lora_alpha: float | None = setting(
        None, "Adapters are scaled by alpha / rank. null: twice the rank.", gt=0
    )
    lora_targets: list[str] | None = setting(
        None,
        'Matrices that get adapters, as patterns like those of freeze, such as ["*.q_proj.*"]. '
        'null or "*": attention and dense MLPs. Add "lm_head" or "*.experts.*" for those.',
    )
    replay_routing: bool = setting(
        True, "In a mixture of experts, train each token on the experts that the sampler chose."
    )
    microbatch_tokens: int | None = setting(
        None,
        "Tokens in one row of a microbatch. It changes memory, not the result. "
        "null: chosen to fit.",
        ge=2,
    )
    tensor_parallel: int | None = setting(
        None, "Chips that each layer is split over. FSDP uses the rest. null: 1.", ge=1
    )
    sequence_parallel: int | None = setting(
        None, "Chips that each row is split over. null: the fewest with which it fits.", ge=1
    )
    expert_parallel: int | None = setting(
        None, "Chips that each layer's experts are split over. null: chosen to fit.", ge=1
    )
    offload_activations: bool | None = setting(
        None, "Keep each layer's input in host memory. null: only if needed to fit."
    )
    keep_activations: str | None = setting(
        None,
        "How much of the forward pass is kept, and not recomputed. null: as much as fits.",
        choices=("inputs", "attention", "projections", "gate", "matmuls", "logits"),
    )
    loss: Callable[..., Any] | None = setting(
        None, "Your own loss for each token.", python_only=True
    )
    reference_logprobs: bool = setting(
        False, "Give your own loss the base model's log-probs, also when kl_coef is 0."
    )
    advantages: Callable[..., Any] | None = setting(
        None, "Your own function from rewards to advantages.", python_only=True
    )
    optimizer: Any = setting(
        None,
        "An optimiser in place of AdamW: one of Levanter's optimiser configs, by its own names and "
        "fields, as in {type: muon, learning_rate: 1e-4}. The rate, schedule, weight decay and "
        "clipping above apply to it, unless it names its own. A flag such as "
        "--learner.optimizer.momentum sets one field. A script can also give an optax optimiser.",
    )

    @property
    def is_supervised(self) -> bool:
        return self.algorithm in SUPERVISED

    @property
    def learns_from_rewards(self) -> bool:
        return self.algorithm in _RL_PRESETS


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(Section):
    """The model that `learner.algorithm: distill` learns from."""

    name: str | None = setting(
        None, "For distill: the teacher, as in model.name. It needs the student's vocabulary."
    )
    revision: str | None = setting(None, "As model.revision, for a teacher or a reward model.")
    base: str | None = setting(None, "As model.base, for a Levanter checkpoint or an adapter.")
    slice: str | None = setting(
        None, "A TPU type for a teacher or a reward model. null: it shares the learner's devices."
    )


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(Section):
    """How rollouts reach the learner."""

    max_lag: int = setting(
        2, "How many versions old the weights that sampled a token may be. 0: synchronous.", ge=0
    )
    reuse_age: int = setting(
        0,
        "Replace a zero-variance group by a useful one at most this many steps old. 0: never.",
        ge=0,
    )
    reuse_times: int = setting(1, "How many times one group can be reused.", ge=1)
    resample_flat: int = setting(
        0,
        "DAPO's dynamic sampling: replace zero-variance groups by playing further problems, up to "
        "this many times prompts_per_step in a step. 0: never.",
        ge=0,
    )
    drop_solved: float | None = setting(
        None,
        "Stop sampling a problem once this share of a group has passed it. null: never.",
        gt=0,
        le=1,
    )


@dataclass(frozen=True, kw_only=True)
class AlarmConfig(Section):
    """The alarms that stop a run which is not learning. 0 turns an alarm off."""

    no_signal_steps: int = setting(
        5,
        "Stop after this many steps in a row in which no reply beats another of its group, or "
        "twice as many if one ever has. 0: off.",
        ge=0,
    )
    top_reward: float | None = setting(
        None,
        "The best reward that a reply can get. A reply that gets it passes, and steps with no "
        "signal at it only warn. null: that of a built-in grader or task, or else unknown.",
    )
    ungraded_share: float = setting(
        0.5,
        "Stop if more than this share of the episodes of three steps, or of an evaluation, has no "
        "grade. 0: off.",
        ge=0,
        lt=1,
    )
    not_finite_steps: int = setting(
        2, "Stop after this many non-finite gradients in a row. 0: off.", ge=0
    )
    mismatch_kl: float | None = setting(
        None,
        "Stop if the KL between sampler and learner on the same weights is above this. null: 1e-4 "
        "in float32, 0.02 in bfloat16, and 0.1 if the sampler uses 8 bits. 0: off.",
        ge=0,
    )


@dataclass(frozen=True, kw_only=True)
class TrackerConfig(Section):
    """The experiment trackers that get the metrics. One that fails is dropped with a warning."""

    samples_every: int = setting(
        10, "Steps between the sample replies shown in the log and in trackers. 0: none.", ge=0
    )
    wandb_project: str | None = setting(
        None, "Log to this Weights & Biases project, as NAME or ENTITY/NAME."
    )
    wandb_name: str | None = setting(None, "The W&B run's name. null: that of the run directory.")
    wandb_group: str | None = setting(None, "The W&B group that the run belongs to.")
    wandb_tags: list[str] = setting([], 'The W&B run\'s tags, as in ["baseline", "lora"].')
    tensorboard: bool = setting(False, "Write TensorBoard events to RUN_DIR/tensorboard.")


@dataclass(frozen=True, kw_only=True)
class ClusterConfig(Section):
    """Where the run executes."""

    mode: str = setting(
        "auto",
        "debug: one process, no Ray. local: a private Ray on this host. "
        "attach: an existing cluster. auto: attach inside a Ray job, else local.",
        choices=("auto", "debug", "local", "attach"),
    )
    learner_slice: str | None = setting(
        None, "A TPU type such as v5litepod-32. null: this host's devices."
    )
    rollout_slice: str | None = setting(
        None, "The TPU type of each rollout worker. null: this host's devices."
    )
    rollout_workers: int = setting(1, "Rollout workers, each with a slice of its own.", ge=1)
    learner_slices: int = setting(
        1, "Slices that the learner spans, data-parallel between them.", ge=1
    )
    check_fit: bool = setting(
        True, "Refuse a run that cannot fit this host, or clearly cannot fit its slices."
    )
    self_test: bool = setting(
        True, "Before the first step on a kind of chip, hold each kernel against the plain one."
    )
    slice_timeout_minutes: float = setting(
        60.0, "How long to wait for a slice before giving up.", gt=0
    )
    watchdog_seconds: float = setting(
        30.0,
        "A process that is silent for this long counts as frozen. "
        "A call gets at least ten times this before it counts as hung.",
        gt=0,
    )
    call_timeout_minutes: float = setting(
        60.0,
        "The longest that any call to a worker may take. A step that takes far longer than usual "
        "counts as hung before this.",
        gt=0,
    )
    max_restarts: int = setting(
        10, "How many times one worker may be lost with no step saved in between.", ge=0
    )
    platform: str = setting(
        "auto",
        "cpu: hosts of a slice use virtual CPU devices, to rehearse a pod.",
        choices=("auto", "cpu"),
    )


@dataclass(frozen=True, kw_only=True)
class Config(Section):
    """One experiment."""

    run_dir: str = setting(
        "runs/default",
        "The run's folder: local, gs:// or s3://. Using the same one again resumes the run.",
    )
    resume_with_changes: bool = setting(
        False,
        "Lets a resume take other training data, other lessons and another prompts_per_step. "
        "It keeps the optimiser, the step and the KL reference.",
    )
    steps: int = setting(
        200,
        "How many steps to train. Step s, counted from 0, turns weights version s into s + 1.",
        ge=1,
    )
    epochs: float | None = setting(
        None, "In place of steps: train for this many passes over the training problems.", gt=0
    )
    seed: int = setting(0, "Decides the order of problems and every sample.", ge=0, lt=2**32)
    checkpoint_every: int = setting(
        20, "Steps between checkpoints. The last step is always saved.", ge=1
    )
    checkpoint_minutes: float | None = setting(
        None, "Also save when the last checkpoint is this old.", gt=0
    )
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints to keep.", ge=1)
    keep_best: str | None = setting(
        None,
        "A metric, such as eval_reward. The weights that score best on it are saved and kept: "
        "highest, or for a loss or a KL, lowest.",
    )
    keep_every: int | None = setting(
        None, "Also keep a checkpoint permanently every this many steps.", ge=1
    )
    profile_steps: list[int] = setting(
        [], "Steps to capture a JAX profile of, as in [2, 3]. See RUN_DIR/profiles."
    )
    model: ModelConfig = field(default_factory=ModelConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    alarms: AlarmConfig = field(default_factory=AlarmConfig)
    trackers: TrackerConfig = field(default_factory=TrackerConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)


SECTIONS: dict[str, Any] = {own.name: own.type for own in fields(Config) if not own.metadata}


def _hint(section: type[Section], argument: str) -> str:
    from slicerl.config.suggestions import suggest  # Every process imports this file.

    known = [own.name for own in fields(Config) if own.metadata]
    known += [f"{name}.{own.name}" for name, kind in SECTIONS.items() for own in fields(kind)]
    prefixes = [f"{name}." for name, kind in SECTIONS.items() if issubclass(section, kind)]
    return suggest("".join(prefixes) + argument, known)
