"""The learner's compiled programs: log-probs, the loss and its gradient, and the update.

They are pure functions of flat dicts of arrays, and `LearnerEngine` holds those arrays. The loss of
a step is a plain sum over its microbatches.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from jaxtyping import Array, Bool, Float32, Int, PRNGKeyArray, PyTree

from slicerl.algorithms.losses import LossInputs, PerToken, is_clipped, kl_estimate, policy_loss
from slicerl.algorithms.presets import Clipping
from slicerl.devices.mesh import everywhere
from slicerl.errors import InputError
from slicerl.kernels.accumulation import TrainingWeight
from slicerl.kernels.interface import Kernels, Mixers, Targets, TokenScores
from slicerl.learner.optimizer import AdamW, OptaxOptimizer, Optimizer, OptimizerSpec
from slicerl.learner.packing import Microbatch
from slicerl.learner.sequence_parallel import RowParts, part_mixers
from slicerl.learner.sizes import PLAIN, RowLayout
from slicerl.model.architecture import Architecture
from slicerl.model.decoder import Decoder, PolicyLogits
from slicerl.model.skeleton import Skeleton, Weights
from slicerl.types import Lora
from slicerl.weights import shards
from slicerl.worker.job import Job, Trainable, is_levanter_config

type OwnLoss = Callable[[LossInputs], PerToken | tuple[PerToken, dict[str, PerToken]]]
type LayerChoices = Int[Array, "row token layer choice"]

_MASTER_DTYPE = jnp.dtype("float32")
"""The dtype of the trained weights and of the gradient sum."""
# Metrics have room for this many lags, so that runs which differ only in lag share a program.
_LEAST_LAGS = 8


@dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    """All of a job that the learner's programs depend on. Equal specs give the same programs."""

    architecture: Architecture
    lora: Lora | None
    trainable: Trainable
    is_teacher: bool
    is_supervised: bool
    is_repeatable: bool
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
            is_repeatable=job.is_repeatable,
            has_reference=job.has_reference,
            dtype=config.model.dtype,
            to_logits=_to_logits(job),
            longest_sequence=job.episode_tokens,
            lags=max(_LEAST_LAGS, config.replay.max_lag + config.replay.reuse_age + 1),
            clipping=Clipping.of(config),
            own_loss=learner.loss,
            kl_coef=learner.kl_coef,
            entropy_coef=learner.entropy_coef,
            replay_routing=learner.replay_routing,
            optimizer=_optimizer_spec(job),
        )


class RoutingSums(NamedTuple):
    """Counts of a model's expert routing, which add up over microbatches.

    They count only inputs that predict trained tokens, so neither padding nor a shared prompt
    changes them.
    """

    load: Int[Array, "layer expert"]
    differed: Int[Array, ""] | None
    """How many tokens the learner would route differently from the sampler, in some layer."""

    @staticmethod
    def of(
        own: LayerChoices,
        recorded: LayerChoices | None,
        used: LayerChoices,
        counted: Bool[Array, "row token"],
        experts: int,
    ) -> "RoutingSums":
        """Counts the router's `own` choices, the sampler's `recorded` ones and those `used`."""
        is_used = (used[..., None] == jnp.arange(experts)) & counted[..., None, None, None]
        load = is_used.sum((0, 1, 3))
        if recorded is None:
            return RoutingSums(load, None)
        was_recorded = (own[..., None] == recorded[..., None, :]).any(-1)
        return RoutingSums(load, (counted & ~was_recorded.all((2, 3))).sum())

    def metrics(self, tokens: int) -> dict[str, float]:
        busiest = self.load.max(1) / self.load.mean(1)
        metrics = {"expert_imbalance": float(busiest.mean())}
        if self.differed is not None:
            metrics["routing_differed"] = int(self.differed) / tokens
        return metrics


class MicrobatchSums(NamedTuple):
    """The loss and its metrics as totals over trained tokens, which add up over microbatches."""

    loss: Float32[Array, ""]
    clipped: Int[Array, ""]
    kl: Float32[Array, ""]
    tokens: Int[Array, " lag"]
    mismatch: Float32[Array, " lag"]
    own: dict[str, Float32[Array, ""]]
    """The metrics of the user's loss."""
    routing: RoutingSums | None = None

    def per_copy(self, copies: int) -> "MicrobatchSums":
        """Corrects the sums of rows that each of `copies` chips has counted."""
        return MicrobatchSums(
            loss=self.loss / copies,
            clipped=self.clipped // copies,
            kl=self.kl / copies,
            tokens=self.tokens // copies,
            mismatch=self.mismatch / copies,
            own={name: total / copies for name, total in self.own.items()},
        )


class LearnerPrograms:
    """The jitted programs, and the shapes and shardings of the arrays that they work on.

    Those arrays are the `trained` and the `frozen` weights, and the optimiser's state, `moments`.
    `held` is the part of `frozen` that checkpoints store.
    """

    def __init__(self, spec: LearnerSpec, kernels: Kernels, layout: RowLayout = PLAIN) -> None:
        kernels = dataclasses.replace(
            kernels,
            expert_parallel=layout.expert_parallel,
            keep=layout.keep,
            is_repeatable=spec.is_repeatable,
        )
        self._spec = spec
        self._kernels = kernels
        self._parts = RowParts(layout.sequence_parallel, kernels.shapes.row_unit, kernels.mesh)
        self._offloads = layout.offload_activations
        self._score = _Scorer(spec, kernels, self._parts, self._offloads)
        self.dtype = kernels.compute_dtype(spec.dtype)
        self._policy = Skeleton(spec.architecture, stacked=True, lora=spec.lora)
        self._base = Skeleton(spec.architecture, stacked=True) if spec.lora else self._policy

        mesh = kernels.mesh
        leaves = self._policy.leaves
        trained = [leaf for leaf in leaves.values() if spec.trainable.any_of(leaf.tensor_names)]
        self.trained = shards.abstract(trained, mesh, _MASTER_DTYPE, fsdp=True)
        # Stacks that learner.freeze leaves out stay in float32, since checkpoints hold them too.
        has_base = spec.lora is not None or spec.is_teacher
        untrained = [leaf for name, leaf in leaves.items() if name not in self.trained]
        self.held = shards.abstract([] if has_base else untrained, mesh, _MASTER_DTYPE, fsdp=True)
        # One copy of the starting weights serves as LoRA's base and as the KL reference.
        base = self._base.leaves.values() if has_base or spec.has_reference else []
        self.frozen = shards.abstract(base, mesh, self.dtype, fsdp=True) | self.held
        in_float32 = [leaves[name] for name in self.trained | self.held]
        self._rounded = shards.abstract(in_float32, mesh, self.dtype, fsdp=True)
        optimizer = Optimizer(spec.optimizer, self._policy, trained, spec.trainable, mesh)
        self.optimizer = optimizer
        self.moments = optimizer.state
        self.leaves = leaves | optimizer.leaves

        weight_shardings = jax.tree.map(lambda value: value.sharding, self.trained)
        state_shardings = jax.tree.map(lambda value: value.sharding, self.moments)
        self.new_adapters = jax.jit(self._new_adapters, out_shardings=weight_shardings)
        self.new_moments = jax.jit(optimizer.init, out_shardings=state_shardings)
        self.new_gradient = jax.jit(self._zeros, out_shardings=weight_shardings)
        self.cast = jax.jit(self._cast)
        self.norm = jax.jit(optimizer.norm, out_shardings=everywhere(mesh))
        self.logprobs = jax.jit(
            kernels.in_precision(self.dtype, self._logprobs),
            out_shardings=everywhere(mesh),
            compiler_options=kernels.training_options,
        )
        self.accumulate = kernels.jit_accumulate(
            kernels.in_precision(self.dtype, self._accumulate), (weight_shardings, everywhere(mesh))
        )
        self.update = jax.jit(
            kernels.in_precision(self.dtype, optimizer.update),
            donate_argnums=(0, 1, 2),
            out_shardings=(weight_shardings, state_shardings, weight_shardings),
            compiler_options=kernels.training_options,
        )

    def rounded(self, trained: Weights, frozen: Weights) -> Weights:
        """Returns the `trained` and the `held` weights in the compute dtype, once for each step.

        `logprobs` and `accumulate` take these. In float32 they are the weights themselves.
        """
        weights = trained | {name: frozen[name] for name in self.held}
        return weights if self.dtype == _MASTER_DTYPE else self.cast(weights)

    def calls(self, batch: Microbatch[Any]) -> dict[str, tuple[Wrapped, tuple[PyTree, ...]]]:
        """Returns each program of a step with its abstract arguments, for a `batch` that is cut."""
        number = jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere(self._kernels.mesh))
        gradient = self.trained
        calls = {
            "accumulate": (self.accumulate, (gradient, self._rounded, self.frozen, batch)),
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
            "gradient sum": self.trained,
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
        return jax.tree.map(jnp.zeros_like, self.trained)

    def _cast(self, weights: Weights) -> Weights:
        return {name: weight.astype(self.dtype) for name, weight in weights.items()}

    def _model(
        self, skeleton: Skeleton, weights: Weights, gradient_sums: dict[str, jax.Ref]
    ) -> Decoder:
        """Returns a model of `TrainingWeight`s. Those with no gradient sum are frozen."""
        stored = self.frozen | self.trained
        is_sharded = self._kernels.mesh.size > 1
        names = (name for name in skeleton.leaves if name in weights)

        def training_weight(values: Array) -> TrainingWeight:
            name = next(names)
            sharding = stored[name].sharding if is_sharded else None
            return TrainingWeight(values, gradient_sums.get(name), sharding=sharding)

        return jax.tree.map(training_weight, skeleton.fill(self._cast(weights)))

    def _logprobs(
        self, rounded: Weights, frozen: Weights, batch: Microbatch[Array]
    ) -> Float32[Array, "row token"]:
        policy = self._model(self._policy, frozen | rounded, {})
        return self._score(policy, self._whole_rows(batch)).scores.logprobs[:: self._parts.count]

    def _accumulate(
        self, gradient: Weights, rounded: Weights, frozen: Weights, batch: Microbatch[Array]
    ) -> tuple[tuple[Weights, MicrobatchSums], list[Array]]:
        """Adds a microbatch's gradient to `gradient`, and returns that with the metrics' sums.

        It also returns the activations that were kept for the backward pass, which
        `Kernels.jit_accumulate` asks for.
        """
        batch = self._whole_rows(batch)
        trained = {name: rounded[name] for name in gradient}
        frozen = frozen | {name: rounded[name] for name in self.held}
        gradient_sums = jax.tree.map(jax.new_ref, gradient)
        loss, backward, sums = jax.vjp(
            lambda trained: self._loss(trained, frozen, batch, gradient_sums), trained, has_aux=True
        )
        backward(jnp.ones_like(loss))  # It adds to the sums, and returns zeros.
        total = jax.tree.map(jax.freeze, gradient_sums)
        kept = [] if self._offloads else jax.tree.leaves(backward)
        return (total, sums), list(filter(self._is_activation, kept))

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
        sums = _microbatch_loss(scores, reference, batch, self._spec)
        if self._parts.count > 1:
            sums = sums.per_copy(self._parts.count)
        return sums.loss, sums._replace(routing=routing)


class _Scored(NamedTuple):
    """The result of the model's pass over a microbatch."""

    scores: TokenScores
    """Each of the chips that share a row gets all of that row's."""
    routing: RoutingSums | None
    """These count each token once, however many chips share it. None for a dense model."""


class _ChipInputs(NamedTuple):
    """The input tokens that each chip computes with."""

    tokens: Array
    positions: Array
    is_input: Array
    recorded: LayerChoices | None


class _ChipTargets(NamedTuple):
    """The trained tokens that a chip's inputs predict."""

    source: Array
    ids: Array
    real: Array


@dataclass(frozen=True)
class _Scorer:
    """Computes each trained token's log-prob, and the entropy there if the loss may need it."""

    spec: LearnerSpec
    kernels: Kernels
    parts: RowParts
    offload: bool

    def __call__(self, model: Decoder, batch: Microbatch[Array]) -> _Scored:
        """Scores a microbatch. The chips that share a row must each have a copy of it."""
        score_rows = self._score_whole_rows if self.parts.count == 1 else self._score_shared_rows
        scores, routing = score_rows(model, batch)
        logprobs = jnp.where(batch.sequence > 0, scores.logprobs, 0)
        return _Scored(scores._replace(logprobs=logprobs), routing)

    def _score_whole_rows(self, model: Decoder, batch: Microbatch[Array]) -> _Scored:
        mixers = self.kernels.packed_mixers(
            batch.visible_until,
            batch.positions,
            self.spec.longest_sequence,
            self.spec.architecture.windows,
        )
        targets = _ChipTargets(batch.source, batch.target, batch.sequence > 0)
        return self._score(model, self._inputs(batch), mixers, targets)

    def _score_shared_rows(self, model: Decoder, batch: Microbatch[Array]) -> _Scored:
        parts = self.parts
        indices = parts.token_indices(*batch.tokens.shape)
        mixers = part_mixers(
            self.kernels, parts, batch, self.spec.architecture.windows, self.spec.longest_sequence
        )
        inputs = jax.tree.map(lambda array: _take_tokens(array, indices), self._inputs(batch))
        local = parts.local_targets(batch.source, batch.sequence > 0)
        targets = _ChipTargets(local.source, _take_tokens(batch.target, local.token), local.real)
        scores, routing = self._score(model, inputs, mixers, targets)
        scores = jax.tree.map(
            lambda part: _take_tokens(parts.all_gather(part), local.found_at), scores
        )
        return _Scored(scores, routing)

    def _inputs(self, batch: Microbatch[Array]) -> _ChipInputs:
        recorded = batch.routing
        if recorded is not None:
            layers = self.spec.architecture.routed_layers
            recorded = recorded.reshape(*batch.tokens.shape, layers, -1)
        return _ChipInputs(batch.tokens, batch.positions, batch.is_input, recorded)

    def _score(
        self,
        model: Decoder,
        inputs: _ChipInputs,
        mixers: Mixers,
        targets: _ChipTargets,
    ) -> _Scored:
        spec = self.spec
        replayed = inputs.recorded if spec.replay_routing else None
        hidden, own = model.forward(
            inputs.tokens,
            inputs.positions,
            mixers,
            self.kernels,
            offload=self.offload,
            routing=replayed,
            real=inputs.is_input,
        )
        scores = self.kernels.head_logprobs(
            Targets(_take_tokens(hidden, targets.source), targets.ids, targets.real),
            model.head_weight,
            spec.to_logits,
            with_entropy=bool(spec.entropy_coef) or spec.own_loss is not None,
        )
        experts = spec.architecture.experts
        if own is None or experts is None:
            return _Scored(scores, None)
        counted = jax.vmap(lambda none, source, real: none.at[source].max(real))(
            jnp.zeros_like(inputs.is_input), targets.source, targets.real
        )
        used = own if replayed is None else replayed
        return _Scored(scores, RoutingSums.of(own, inputs.recorded, used, counted, experts.count))


def _take_tokens(rows: Array, indices: Array) -> Array:
    """Returns the tokens at `indices` of each row."""
    return jnp.take_along_axis(rows, indices.reshape(indices.shape + (1,) * (rows.ndim - 2)), 1)


def _microbatch_loss(
    scores: TokenScores,
    reference_logprobs: Float32[Array, "row token"] | None,
    batch: Microbatch[Array],
    spec: LearnerSpec,
) -> MicrobatchSums:
    """Returns the weighted sum of the tokens' losses, with the sums that are logged beside it."""
    real = batch.sequence > 0
    current = jax.lax.stop_gradient(scores.logprobs)
    if spec.is_supervised:  # Nothing was sampled, so there is no mismatch.
        batch = batch._replace(sampler_logprobs=current)
    tokens = LossInputs(
        logprobs=scores.logprobs,
        sampler_logprobs=batch.sampler_logprobs,
        advantages=batch.advantages,
        entropy=scores.entropy,
        lag=batch.lag,
        sequence=batch.sequence,
        reference=reference_logprobs,
    )
    old = jnp.where(jnp.isnan(batch.old_logprobs), current, batch.old_logprobs)
    own: dict[str, Array] = {}
    if spec.own_loss is None:
        losses = jax.vmap(policy_loss, (0, 0, None))(tokens, old, spec.clipping)
    else:
        losses, own = _own_losses(spec.own_loss, tokens)

    kl = jnp.zeros_like(scores.logprobs)
    if reference_logprobs is not None:
        kl = kl_estimate(scores.logprobs, reference_logprobs)
    if spec.kl_coef:
        losses += spec.kl_coef * kl
    if spec.entropy_coef:
        losses -= spec.entropy_coef * scores.entropy
    loss = jnp.where(real, losses * batch.weights, 0).sum()

    clipped = real & jax.vmap(is_clipped, (0, 0, None))(tokens, old, spec.clipping)
    has_lag = real[..., None] & (batch.lag[..., None] == jnp.arange(spec.lags))
    mismatch = kl_estimate(batch.sampler_logprobs, scores.logprobs)
    return MicrobatchSums(
        loss=loss,
        clipped=clipped.sum(),
        kl=kl.sum(),
        tokens=has_lag.sum((0, 1)),
        mismatch=jnp.where(has_lag, mismatch[..., None], 0).sum((0, 1)),
        own={name: jnp.where(real, value, 0).sum(dtype=jnp.float32) for name, value in own.items()},
    )


def _own_losses(loss: OwnLoss, tokens: LossInputs) -> tuple[Array, dict[str, Array]]:
    """Calls the user's loss on each row, and checks the shapes of its losses and metrics."""
    found: Any = jax.vmap(loss)(tokens)
    has_metrics = isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], dict)
    losses, metrics = found if has_metrics else (found, {})
    if getattr(losses, "shape", None) != tokens.logprobs.shape:
        raise InputError(
            "learner.loss did not return one value for each token.",
            'Do not sum or average them. With metrics, return `losses, {"name": values}`.',
        )
    for name, values in metrics.items():
        if getattr(values, "shape", None) != tokens.logprobs.shape:
            raise InputError(
                f"The metric {name!r} of learner.loss does not have one value for each token.",
                "Do not sum or average it: rows hold padding. Its mean over the step is logged.",
            )
    return losses, metrics


def _to_logits(job: Job) -> PolicyLogits:
    """Returns how the head's output becomes the logits of the policy that is trained."""
    vocab_size = job.architecture.vocab_size
    if job.is_supervised:
        # As in any other library, there is no temperature, and padding ids learn to be unlikely.
        return PolicyLogits(1.0, vocab_size, vocab_size)
    return PolicyLogits(job.config.sampling.temperature, job.real_tokens, vocab_size)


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
