"""All of a job that the learner's programs depend on. Equal specs give the same programs."""

from collections.abc import Callable
from dataclasses import dataclass

from slicerl.algorithms.losses import LossInputs, PerToken
from slicerl.algorithms.presets import Algorithm, Clipping
from slicerl.learner.optimizer import AdamW, OptaxOptimizer, OptimizerSpec
from slicerl.model.architecture import Architecture
from slicerl.model.forward import PolicyLogits
from slicerl.types import Lora
from slicerl.worker.job import Job, Trainable, is_levanter_config

type OwnLoss = Callable[[LossInputs], PerToken | tuple[PerToken, dict[str, PerToken]]]

# So that runs which differ only in their lag share a compiled program.
_LEAST_LAGS = 8


@dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    architecture: Architecture
    lora: Lora | None
    trainable: Trainable
    is_teacher: bool
    is_supervised: bool
    has_reference: bool
    dtype: str
    to_logits: PolicyLogits
    longest_sequence: int
    lags: int
    """How many lags the metrics have room for."""
    clipping: Clipping
    own_loss: OwnLoss | None
    kl_coef: float
    entropy_coef: float
    replay_routing: bool
    optimizer: OptimizerSpec

    @staticmethod
    def of(job: Job) -> "LearnerSpec":
        config = job.config
        learner = config.learner
        return LearnerSpec(
            architecture=job.architecture,
            lora=job.lora,
            trainable=job.trainable,
            is_teacher=job.is_teacher,
            is_supervised=job.is_supervised,
            has_reference=job.has_reference,
            dtype=config.model.dtype,
            to_logits=_to_logits(job),
            longest_sequence=job.episode_tokens,
            lags=max(_LEAST_LAGS, config.replay.max_lag + config.replay.reuse_age + 1),
            clipping=Algorithm.of(learner).clipping,
            own_loss=learner.loss,
            kl_coef=learner.kl_coef,
            entropy_coef=learner.entropy_coef,
            replay_routing=learner.replay_routing,
            optimizer=_optimizer_spec(job),
        )


def _to_logits(job: Job) -> PolicyLogits:
    vocab_size = job.architecture.vocab_size
    if job.is_supervised:
        # The model as any library runs it: no temperature, and padding rows learn to be unlikely.
        return PolicyLogits(1.0, vocab_size, vocab_size)
    return PolicyLogits(job.config.sampling.temperature, job.real_tokens, vocab_size)


def _optimizer_spec(job: Job) -> OptimizerSpec:
    learner = job.config.learner
    if learner.optimizer is None or job.is_teacher:
        return AdamW(learner.beta1, learner.beta2, learner.adam_epsilon, learner.weight_decay)
    if not is_levanter_config(learner.optimizer):
        return OptaxOptimizer(learner.optimizer)
    # Importing Levanter's optimisers takes seconds, which other runs should not pay.
    from slicerl.learner.levanter_optimizers import LevanterOptimizer

    return LevanterOptimizer(job.config)
