"""The learner's compiled programs: log-probs, the loss and its gradient, and the update.

They are pure functions of flat dicts of arrays, and `LearnerEngine` holds those arrays. The loss of
a step is a plain sum over its microbatches.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from jaxtyping import Array, Float32, PRNGKeyArray, PyTree

from slicerl.devices.mesh import everywhere, weight_sharding
from slicerl.kernels.accumulation import TrainingWeight
from slicerl.kernels.interface import Kernels
from slicerl.learner.head_order import HeadOrder
from slicerl.learner.objective import MicrobatchSums, Objective, microbatch_loss
from slicerl.learner.optimizer import AdamW, OptaxOptimizer, Optimizer, OptimizerSpec
from slicerl.learner.packing import Microbatch
from slicerl.learner.replicas import Replicas
from slicerl.learner.scoring import Scorer
from slicerl.learner.sequence_parallel import RowParts
from slicerl.learner.sizes import PLAIN, RowLayout
from slicerl.model.architecture import Architecture
from slicerl.model.decoder import Decoder, PolicyLogits
from slicerl.model.skeleton import Skeleton, Weights
from slicerl.types import Lora
from slicerl.weights import shards
from slicerl.worker.job import Job, Trainable, is_levanter_config

_MASTER_DTYPE = jnp.dtype("float32")
"""The dtype of the trained weights and of the gradient sum."""


@dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    """All of a job that the learner's programs depend on. Equal specs give the same programs."""

    architecture: Architecture
    lora: Lora | None
    trainable: Trainable
    is_teacher: bool
    is_repeatable: bool
    has_reference: bool
    keeps_reference: bool
    dtype: str
    to_logits: PolicyLogits
    longest_sequence: int
    replay_routing: bool
    objective: Objective
    optimizer: OptimizerSpec

    @staticmethod
    def of(job: Job) -> "LearnerSpec":
        config = job.config
        return LearnerSpec(
            architecture=job.architecture,
            lora=job.lora,
            trainable=job.trainable,
            is_teacher=job.is_teacher,
            is_repeatable=job.is_repeatable,
            has_reference=job.has_reference,
            keeps_reference=job.keeps_reference,
            dtype=config.model.dtype,
            to_logits=_to_logits(job),
            longest_sequence=job.episode_tokens,
            replay_routing=config.learner.replay_routing,
            objective=Objective.of(job),
            optimizer=_optimizer_spec(job),
        )


class LearnerPrograms:
    """The jitted programs, and the shapes and shardings of the arrays that they work on.

    Those arrays are the `trained` and the `frozen` weights, the sums of the `gradient`, and the
    optimiser's state, `moments`. `held` is the part of `frozen` that checkpoints store.
    What the passes take and give is in `head_order`: `frozen`, the `rounded` weights and the sums.

    A step calls `accumulate` for each microbatch, then `exchange`, and then `update`.
    """

    def __init__(self, spec: LearnerSpec, kernels: Kernels, layout: RowLayout = PLAIN) -> None:
        mesh = self._mesh = kernels.mesh
        self._replicas = Replicas(mesh, layout.sequence_parallel)
        kernels = dataclasses.replace(
            kernels,
            mesh=self._replicas.mesh,
            expert_parallel=layout.expert_parallel,
            keep=layout.keep,
            is_repeatable=spec.is_repeatable,
        )
        self._spec = spec
        self._kernels = kernels
        self._parts = RowParts(layout.sequence_parallel, kernels.shapes.row_unit, kernels.mesh)
        self._offloads = layout.offload_activations
        self._score = Scorer(
            architecture=spec.architecture,
            to_logits=spec.to_logits,
            longest_sequence=spec.longest_sequence,
            replay_routing=spec.replay_routing,
            with_entropy=spec.objective.needs_entropy,
            kernels=kernels,
            parts=self._parts,
            offload=self._offloads,
        )
        self.dtype = kernels.compute_dtype(spec.dtype)
        self._policy = Skeleton(spec.architecture, stacked=True, lora=spec.lora)
        self._base = Skeleton(spec.architecture, stacked=True) if spec.lora else self._policy

        leaves = self._policy.leaves
        self.head_order = HeadOrder(spec.architecture, leaves.values(), mesh)
        trained = [leaf for leaf in leaves.values() if spec.trainable.any_of(leaf.tensor_names)]
        self.trained = shards.abstract(trained, mesh, _MASTER_DTYPE, fsdp=True)
        self.gradient = self._replicas.gradient_sums(self.trained)
        # Stacks that learner.freeze leaves out stay in float32, since checkpoints hold them too.
        has_base = spec.lora is not None or spec.is_teacher
        untrained = [leaf for name, leaf in leaves.items() if name not in self.trained]
        self.held = shards.abstract([] if has_base else untrained, mesh, _MASTER_DTYPE, fsdp=True)
        # One copy of the starting weights serves as LoRA's base and as the KL reference.
        base = self._base.leaves.values() if has_base or spec.keeps_reference else []
        self.frozen = shards.abstract(base, mesh, self.dtype, fsdp=True) | self.held
        in_float32 = [leaves[name] for name in self.trained | self.held]
        self._rounded = shards.abstract(in_float32, mesh, self.dtype, fsdp=True)
        optimizer = Optimizer(spec.optimizer, self._policy, trained, spec.trainable, mesh)
        self.optimizer = optimizer
        self.moments = optimizer.state
        self.leaves = leaves | optimizer.leaves

        weight_shardings = jax.tree.map(lambda value: value.sharding, self.trained)
        state_shardings = jax.tree.map(lambda value: value.sharding, self.moments)
        sum_shardings = jax.tree.map(lambda value: value.sharding, self.gradient)
        self.new_adapters = jax.jit(self._new_adapters, out_shardings=weight_shardings)
        self.new_moments = jax.jit(optimizer.init, out_shardings=state_shardings)
        self.new_gradient = jax.jit(self._zeros, out_shardings=sum_shardings)
        self.cast = jax.jit(self._cast)
        self.exchange = jax.jit(
            self._exchange, donate_argnums=0, out_shardings=(sum_shardings, everywhere(mesh))
        )
        self.logprobs = jax.jit(
            kernels.in_precision(self.dtype, self._logprobs),
            out_shardings=everywhere(mesh),
            compiler_options=kernels.training_options,
        )
        self.accumulate = kernels.jit_accumulate(
            kernels.in_precision(self.dtype, self._accumulate), (sum_shardings, everywhere(mesh))
        )
        self.update = jax.jit(
            kernels.in_precision(self.dtype, self._update),
            donate_argnums=(0, 1, 2),
            out_shardings=(weight_shardings, state_shardings, sum_shardings),
            compiler_options=kernels.training_options,
        )

    def rounded(self, trained: Weights, frozen: Weights) -> Weights:
        """Returns the `trained` and the `held` weights in the compute dtype, once for each step.

        `logprobs` and `accumulate` take these. In float32 nothing is cast.
        """
        weights = trained | {name: frozen[name] for name in self.held}
        if self.dtype != _MASTER_DTYPE:
            weights = self.cast(weights)
        return weights | self.head_order.by_head({name: weights[name] for name in trained})

    def calls(self, batch: Microbatch[Any]) -> dict[str, tuple[Wrapped, tuple[PyTree, ...]]]:
        """Returns each program of a step with its abstract arguments, for a `batch` that is cut."""
        number = jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere(self._mesh))
        gradient = self.gradient
        calls = {
            "accumulate": (self.accumulate, (gradient, self._rounded, self.frozen, batch)),
            "exchange": (self.exchange, (gradient,)),
            "update": (self.update, (self.trained, self.moments, gradient, number, number)),
        }
        if self.dtype != _MASTER_DTYPE:
            calls["cast"] = self.cast, (self.trained | self.held,)
        return calls

    def resident(self) -> dict[str, shards.Abstract]:
        """Returns the arrays that outlast a call, by what they are."""
        return {
            "weights": self.trained,
            "optimizer state": self.moments,
            "gradient sum": self.gradient,
            "published snapshot": {} if self.dtype == _MASTER_DTYPE else self._rounded,
            "base model" if self._spec.lora else "KL reference": self.frozen,
        }

    def cut(self, batch: Microbatch[np.ndarray]) -> Microbatch[np.ndarray]:
        """Cuts each row into one stretch for each data shard, as the programs take it."""
        return jax.tree.map(lambda rows: rows.reshape(len(rows) * self._parts.count, -1), batch)

    def _whole_rows(self, batch: Microbatch[Array]) -> Microbatch[Array]:
        """Undoes `cut`, so that each of the chips that share a row has a copy of it."""
        return batch if self._parts.count == 1 else jax.tree.map(self._parts.all_gather, batch)

    def _new_adapters(self, key: PRNGKeyArray) -> Weights:
        adapters = self._policy.new_adapters(key)
        return {name: adapters[name] for name in self.trained}

    def _zeros(self) -> Weights:
        return {name: jnp.zeros(sums.shape, sums.dtype) for name, sums in self.gradient.items()}

    def _exchange(self, gradient: Weights) -> tuple[Weights, Float32[Array, ""]]:
        """Gives every replica the gradient of all, and returns that with its norm."""
        gradient = self._replicas.averaged(gradient)
        return gradient, self.optimizer.norm(self._replicas.gradient(gradient))

    def _update(
        self, weights: Weights, moments: Weights, gradient: Weights, *settings: PyTree
    ) -> tuple[Weights, Weights, Weights]:
        """Returns the new weights and state, and a zero gradient in the old one's memory."""
        gradient = self.head_order.as_stored(self._replicas.gradient(gradient))
        weights, moments, _ = self.optimizer.update(weights, moments, gradient, *settings)
        return weights, moments, self._zeros()

    def _cast(self, weights: Weights) -> Weights:
        return {
            name: one.astype(self.leaves[name].dtype or self.dtype) for name, one in weights.items()
        }

    def _model(
        self, skeleton: Skeleton, weights: Weights, gradient_sums: dict[str, jax.Ref]
    ) -> Decoder:
        """Returns a model of `TrainingWeight`s. Those with no gradient sum are frozen."""
        mesh = self._kernels.mesh
        names = (name for name in skeleton.leaves if name in weights)

        def training_weight(values: Array) -> TrainingWeight:
            name = next(names)
            axes = skeleton.leaves[name].axes
            sharding = weight_sharding(axes, mesh, fsdp=True) if mesh.size > 1 else None
            return TrainingWeight(values, gradient_sums.get(name), sharding=sharding)

        model = self.head_order.marked(skeleton.fill(self._cast(weights)))
        return jax.tree.map(training_weight, model)

    def _logprobs(
        self, rounded: Weights, frozen: Weights, batch: Microbatch[Array]
    ) -> Float32[Array, "row token"]:
        def on_replica(weights: Weights, batch: Microbatch[Array]) -> Array:
            scored = self._score(self._model(self._policy, weights, {}), self._whole_rows(batch))
            return scored.scores.logprobs[:: self._parts.count]

        return self._replicas.map(on_replica, frozen | rounded, batch)

    def _accumulate(
        self, gradient: Weights, rounded: Weights, frozen: Weights, batch: Microbatch[Array]
    ) -> tuple[tuple[Weights, MicrobatchSums], list[Array]]:
        """Adds a microbatch's gradient to `gradient`, and returns that with the metrics' sums.

        It also returns the activations that were kept for the backward pass, which
        `Kernels.jit_accumulate` asks for.
        """
        trained = {name: rounded[name] for name in gradient}
        frozen = frozen | {name: rounded[name] for name in self.held}
        on_replicas = self._replicas.map(self._add_gradient, (trained, frozen), gradient, batch)
        gradient, sums, logprobs, kept = on_replicas
        return (gradient, self._replicas.total(sums)._replace(logprobs=logprobs)), kept

    def _add_gradient(
        self, weights: tuple[Weights, Weights], gradient: Weights, batch: Microbatch[Array]
    ) -> tuple[Weights, MicrobatchSums, Array | None, list[Array]]:
        """Does one replica's part of `_accumulate`. Log-probs come apart, since they are no sum."""
        trained, frozen = weights
        replicas = self._replicas
        batch = self._whole_rows(batch)
        gradient_sums = jax.tree.map(jax.new_ref, replicas.own(gradient))
        loss, backward, sums = jax.vjp(
            lambda trained: self._loss(trained, frozen, batch, gradient_sums), trained, has_aux=True
        )
        # It adds to the sums, and returns zeros. The replicas' sums are later averaged.
        backward(jnp.full_like(loss, replicas.count))
        total = jax.tree.map(jax.freeze, gradient_sums)
        kept = [] if self._offloads or replicas.count > 1 else jax.tree.leaves(backward)
        total, own_sums = replicas.as_copy((total, sums._replace(logprobs=None)))
        return total, own_sums, sums.logprobs, list(filter(self._is_activation, kept))

    def _is_activation(self, kept: Array) -> bool:
        return kept.ndim > 2 and all(kept.shape != leaf.shape for leaf in self.leaves.values())

    def _loss(
        self,
        trained: Weights,
        frozen: Weights,
        batch: Microbatch[Array],
        gradient_sums: dict[str, jax.Ref],
    ) -> tuple[Array, MicrobatchSums]:
        policy = self._model(self._policy, frozen | trained, gradient_sums)
        scores, routing = self._score(policy, batch)
        reference = None
        if self._spec.has_reference:
            # The recorded routing is the policy's, so the reference chooses its own experts.
            base = self._model(self._base, frozen, {})
            reference = self._score(base, batch._replace(routing=None)).scores.logprobs
        sums = microbatch_loss(scores, reference, batch, self._spec.objective)
        if self._parts.count > 1:
            sums = sums.per_copy(self._parts.count)
        if batch.parameters is not None:
            sums = sums._replace(logprobs=scores.logprobs[:: self._parts.count])
        return sums.loss, sums._replace(routing=routing)


def _to_logits(job: Job) -> PolicyLogits:
    """Returns how the head's output becomes the logits of the policy that is trained."""
    vocab_size, cap = job.architecture.vocab_size, job.architecture.logit_cap
    if job.is_supervised:
        # As in any other library, there is no temperature, and padding ids learn to be unlikely.
        return PolicyLogits(1.0, vocab_size, vocab_size, cap)
    return PolicyLogits(job.config.sampling.temperature, job.real_tokens, vocab_size, cap)


def optimizer_can_resume(job: Job, saved: dict[str, tuple[int, ...]]) -> bool:
    """Returns whether the job's optimiser has this state. It starts no JAX back end."""
    specs = [spec := _optimizer_spec(job)]
    if isinstance(spec, OptaxOptimizer):
        specs.append(OptaxOptimizer(spec.transformation, sees_stacks=True))
    return any(Optimizer.abstract(one, job).can_resume(saved) for one in specs)


def _optimizer_spec(job: Job) -> OptimizerSpec:
    learner = job.config.learner
    if learner.optimizer is None or job.is_teacher:
        return AdamW(learner.beta1, learner.beta2, learner.adam_epsilon, learner.weight_decay)
    if not is_levanter_config(learner.optimizer):
        return OptaxOptimizer(learner.optimizer)
    # Importing Levanter's optimisers takes seconds, which other runs should not pay.
    from slicerl.learner.levanter_optimizers import LevanterOptimizer

    return LevanterOptimizer(job.config)
