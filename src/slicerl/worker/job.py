"""The job that every worker gets: a run's settings, with the facts of its model and task."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from slicerl.chat.conversation import Chat
from slicerl.config import Config, LearnerConfig
from slicerl.devices.hardware import Hardware
from slicerl.errors import InputError
from slicerl.kernels.shapes import SHAPES, Shapes, set_name
from slicerl.model.architecture import Architecture
from slicerl.model.spec import is_buffer
from slicerl.types import Lora, unscaled
from slicerl.weights.source import ModelSource

_ADAPTED_IF_NAMED = {"lm_head.": "lm_head", ".experts.": "experts", ".mixer.out_proj.": "out_proj"}


@dataclass(frozen=True)
class Trainable:
    """The tensors that a run trains. `name in trainable` takes a model's or an adapter's tensor."""

    has_lora: bool = False
    freeze: tuple[str, ...] = ()
    lora_targets: tuple[str, ...] | None = None

    @staticmethod
    def of(config: LearnerConfig) -> "Trainable":
        targets = None if config.lora_targets is None else tuple(config.lora_targets)
        return Trainable(bool(config.lora_rank), tuple(config.freeze), targets)

    def __contains__(self, name: str) -> bool:
        module, is_adapter, _ = name.partition(".lora_")
        if is_adapter:
            return self.adapts(f"{module}.weight")
        if self.has_lora or is_buffer(name):
            return False
        return not matches(unscaled(name), self.freeze)

    def adapts(self, name: str) -> bool:
        """Returns whether a matrix that can have an adapter gets one.

        The head and routed experts get one only from a pattern that spells out their name. So does
        Mamba-2's output projection, since PEFT refuses to load an adapter that has it.
        """
        patterns = ("*",) if self.lora_targets is None else self.lora_targets
        for part, word in _ADAPTED_IF_NAMED.items():
            if part in name:
                patterns = tuple(pattern for pattern in patterns if word in pattern)
        return self.has_lora and matches(name, patterns) and not matches(name, self.freeze)

    def any_of(self, names: Iterable[str]) -> bool:
        return any(name in self for name in names)


@dataclass(frozen=True)
class Job:
    """A run's settings, with what the driver found out about its model and its task."""

    config: Config
    source: ModelSource
    template: str | None
    """The text of the user's chat template, if there is one."""
    stop_ids: tuple[int, ...]
    real_tokens: int
    """How many ids the tokenizer has. The model may have more rows."""
    max_turns: int
    is_graded: bool = True
    """Whether replies get rewards. Fine-tuning and distillation can do without."""
    has_sampler: bool = True
    teacher: "Job | None" = None
    """The job of the frozen model that scores replies: a teacher, or a reward model."""
    is_teacher: bool = False
    has_own_reward: bool = True
    """Whether the task gives a reward, to which a reward model's score is added."""
    shared_lessons: frozenset[str] = frozenset()
    """The lessons whose episodes were seen to share state, and so must share a process."""
    has_own_loop: bool = False
    """Whether the user calls the verbs, through `open_trainer`. Each call then names its loss."""

    @property
    def architecture(self) -> Architecture:
        return self.source.architecture

    @property
    def episode_tokens(self) -> int:
        """The longest sequence that the model can see in this run."""
        sampling = self.config.sampling
        longest = sampling.max_prompt_tokens + self.max_turns * sampling.max_new_tokens
        return sampling.max_episode_tokens or longest

    @property
    def eval_tokens(self) -> int:
        """The longest sequence of an evaluation, whose replies may be longer."""
        usual = self.config.sampling.max_new_tokens
        more = max(0, (self.config.eval.max_new_tokens or usual) - usual)
        return self.episode_tokens + self.max_turns * more

    @property
    def is_repeatable(self) -> bool:
        """Whether the run ends with the same bits, whatever its timing and interruptions."""
        config = self.config
        return config.replay.max_lag == 0 and config.cluster.rollout_workers == self.max_turns == 1

    @property
    def lora(self) -> Lora | None:
        rank = self.config.learner.lora_rank
        return Lora(rank, self.config.learner.lora_alpha or 2.0 * rank) if rank else None

    @property
    def trainable(self) -> Trainable:
        return Trainable(freeze=("*",)) if self.is_teacher else Trainable.of(self.config.learner)

    @functools.cached_property
    def trained_parameters(self) -> int:
        """How many weights have a gradient and optimiser state. With LoRA, those of adapters.

        The learner holds each kind of tensor for all layers, even if it trains only some.
        """
        model = self.architecture
        shapes = model.adapter_shapes(self.lora.rank) if self.lora else model.tensor_shapes()
        trainable = self.trainable
        stacks = {_stack_of(name) for name in shapes if name in trainable}
        return sum(math.prod(shapes[name]) for name in shapes if _stack_of(name) in stacks)

    @property
    def has_reference(self) -> bool:
        """Whether the learner also computes the log-probs of the model that it started from."""
        return bool(self.config.learner.kl_coef) or self.config.learner.reference_logprobs

    @property
    def keeps_reference(self) -> bool:
        """Whether the learner holds the model that it started from, for its loss or for DPO."""
        return self.has_reference or self.config.learner.algorithm == "dpo"

    @property
    def extra_passes(self) -> int:
        """The forward passes beside the gradient's. DPO makes the reference's and the policy's."""
        return 2 if self.config.learner.algorithm == "dpo" else int(self.has_reference)

    @property
    def teacher_role(self) -> str:
        """What messages call the model in `teacher`."""
        return "reward model" if self.config.env.reward_model else "teacher"

    @property
    def is_supervised(self) -> bool:
        """Whether it learns replies that are given, and samples none to train on."""
        return self.config.learner.is_supervised

    @property
    def evaluates_as_it_trains(self) -> bool:
        """Whether an evaluation samples from the same distribution as a step."""
        held_out = self.config.eval
        is_cut = held_out.top_p < 1 or held_out.top_k is not None
        return not is_cut and held_out.temperature in (None, self.config.sampling.temperature)

    @property
    def episodes_per_step(self) -> int:
        sampling = self.config.sampling
        group = {"sft": 1, "dpo": 2}.get(self.config.learner.algorithm, sampling.group_size)
        return sampling.prompts_per_step * group

    @property
    def rollout_workers(self) -> int:
        return self.config.cluster.rollout_workers if self.has_sampler else 0

    @property
    def item_bytes(self) -> int:
        """The size in bytes of the dtype that an accelerator computes in."""
        return 4 if self.config.model.dtype == "float32" else 2

    def kernel_shapes(self, hardware: Hardware) -> Shapes:
        return SHAPES[set_name(self.config.model.kernels, hardware.platform)]

    def profile_folder(self, step: int | None, who: str) -> str | None:
        """Returns where a step's profile goes, or None if that step is not profiled."""
        if step not in self.config.profile_steps:
            return None
        return f"{self.config.run_dir}/profiles/step-{step}/{who}"

    def chat(self) -> Chat:
        return Chat(self.source.files, self.config.model, self.template)

    def tensor_parallel_sizes(
        self, hardware: Hardware, asked: int | None, setting: str
    ) -> list[int]:
        """Returns the possible TP sizes, or only the `asked` one. Raises if that cannot work."""
        divided = {
            "the model's key-value heads": self.architecture.kv_heads,
            **self.architecture.split_sizes,
            "the devices": hardware.devices // hardware.slices,
        }
        common = math.gcd(*divided.values())
        possible = [size for size in range(1, common + 1) if common % size == 0]
        for what, size in divided.items():
            if asked and size % asked:
                cause = f"{setting} is {asked}, which does not divide {what} ({size})."
                raise InputError(cause, f"Use one of {possible}, or null.")
        return [asked] if asked else possible


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether a shell pattern matches a tensor's Hugging Face name, or its module's.

    So `*.q_proj` covers both a weight and a bias.
    """
    module = name.rpartition(".")[0]
    return any(fnmatchcase(name, pattern) or fnmatchcase(module, pattern) for pattern in patterns)


def is_levanter_config(optimizer: object) -> bool:
    """Returns whether `learner.optimizer` is a Levanter config, as a mapping or as an object."""
    return isinstance(optimizer, Mapping) or hasattr(optimizer, "lr_scheduler")


def _stack_of(name: str) -> tuple[str, ...]:
    """Returns a tensor's name without its layer number."""
    return tuple(part for part in name.split(".") if not part.isdigit())
