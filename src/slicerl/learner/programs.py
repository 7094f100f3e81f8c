"""The learner's compiled programs, and the shapes and placement of the state that they work on."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, PRNGKeyArray

from slicerl.devices.mesh import everywhere
from slicerl.kernels.interface import Kernels
from slicerl.learner.memory import PLAIN, RowLayout
from slicerl.learner.objective import Sums, microbatch_loss
from slicerl.learner.optimizer import Optimizer
from slicerl.learner.packing import Microbatch
from slicerl.learner.scorer import Scorer
from slicerl.learner.sequence_parallel import RowParts
from slicerl.learner.spec import LearnerSpec
from slicerl.model.modules import Decoder
from slicerl.model.skeleton import Skeleton, Weights
from slicerl.weights import shards

_MASTER = jnp.dtype("float32")


class LearnerPrograms:
    """They take a microbatch that was `cut` into one stretch of a row for each data shard."""

    def __init__(self, spec: LearnerSpec, kernels: Kernels, layout: RowLayout = PLAIN) -> None:
        kernels = dataclasses.replace(kernels, expert_parallel=layout.expert_parallel)
        self._spec = spec
        self._kernels = kernels
        self._parts = RowParts(layout.sequence_parallel, kernels.shapes.row_unit, kernels.mesh)
        self._offloads = layout.offload_activations
        self._score = Scorer(spec, kernels, self._parts, self._offloads)
        self.dtype = kernels.compute_dtype(spec.dtype)
        self._policy = Skeleton(spec.architecture, stacked=True, lora=spec.lora)
        self._base = Skeleton(spec.architecture, stacked=True) if spec.lora else self._policy

        mesh = kernels.mesh
        leaves = self._policy.leaves
        trained = [leaf for leaf in leaves.values() if spec.trainable.any_of(leaf.tensor_names)]
        self.trained = shards.abstract(trained, mesh, _MASTER, fsdp=True)
        # What learner.freeze leaves out keeps its precision, since checkpoints hold it too.
        has_base = spec.lora is not None or spec.is_teacher
        idle = [] if has_base else [leaves[name] for name in leaves if name not in self.trained]
        self.held = shards.abstract(idle, mesh, _MASTER, fsdp=True)
        # Those weights, LoRA's base and the KL reference are one and the same.
        base = self._base.leaves.values() if has_base or spec.has_reference else []
        self.frozen = shards.abstract(base, mesh, self.dtype, fsdp=True) | self.held
        optimizer = Optimizer(spec.optimizer, self._policy, trained, spec.trainable, mesh)
        self.optimizer = optimizer
        self.moments = optimizer.state
        self.leaves = leaves | optimizer.leaves

        like_trained = jax.tree.map(lambda value: value.sharding, self.trained)
        like_moments = jax.tree.map(lambda value: value.sharding, self.moments)
        self.new_adapters = jax.jit(self._new_adapters, out_shardings=like_trained)
        self.new_moments = jax.jit(optimizer.init, out_shardings=like_moments)
        self.new_gradient = jax.jit(self._zeros, out_shardings=like_trained)
        self.cast = jax.jit(self._cast, out_shardings=like_trained)
        self.norm = jax.jit(optimizer.norm, out_shardings=everywhere(mesh))
        self.logprobs = jax.jit(
            self._logprobs,
            out_shardings=everywhere(mesh),
            compiler_options=kernels.training_options,
        )
        self.accumulate = kernels.jit_accumulate(self._accumulate, (like_trained, everywhere(mesh)))
        self.update = jax.jit(
            optimizer.update,
            donate_argnums=(0, 1, 2),
            out_shardings=(like_trained, like_moments, like_trained),
            compiler_options=kernels.training_options,
        )

    def cut(self, batch: Microbatch[np.ndarray]) -> Microbatch[np.ndarray]:
        return jax.tree.map(lambda rows: rows.reshape(len(rows) * self._parts.count, -1), batch)

    def _whole_rows(self, batch: Microbatch[Array]) -> Microbatch[Array]:
        return batch if self._parts.count == 1 else jax.tree.map(self._parts.joined, batch)

    def _new_adapters(self, key: PRNGKeyArray) -> Weights:
        adapters = self._policy.new_adapters(key)
        return {name: adapters[name] for name in self.trained}

    def _zeros(self) -> Weights:
        return jax.tree.map(jnp.zeros_like, self.trained)

    def _cast(self, weights: Weights) -> Weights:
        return {name: weight.astype(self.dtype) for name, weight in weights.items()}

    def _logprobs(
        self, trained: Weights, frozen: Weights, batch: Microbatch[Array]
    ) -> Float32[Array, "row token"]:
        policy = self._policy.fill(self._cast(frozen | trained))
        return self._score(policy, self._whole_rows(batch)).scores.logprobs[:: self._parts.count]

    def _accumulate(
        self, gradient: Weights, trained: Weights, frozen: Weights, batch: Microbatch[Array]
    ) -> tuple[tuple[Weights, Sums], list[Array]]:
        """Also returns the activations that the backward pass was left."""
        # Through a cast, a sum in place would lose its precision.
        in_place = self._kernels.sums_in_place and self.dtype == jnp.float32 and not self._spec.lora
        has_frozen_stack = any(self.leaves[name].stacked for name in self.held)
        in_place = in_place and not self._offloads and not has_frozen_stack
        batch = self._whole_rows(batch)
        gradient_sum = self._policy.fill(frozen | gradient) if in_place else None
        loss, backward, sums = jax.vjp(
            lambda weights: self._loss(weights, frozen, batch, gradient_sum), trained, has_aux=True
        )
        (total,) = backward(jnp.ones_like(loss))
        for name in total:
            if not (in_place and self.leaves[name].stacked):
                total[name] = gradient[name] + total[name]
        kept = [] if self._offloads else jax.tree.leaves(backward)
        return (total, sums), list(filter(self._is_activation, kept))

    def _is_activation(self, kept: Array) -> bool:
        return kept.ndim > 2 and all(kept.shape != leaf.shape for leaf in self.leaves.values())

    def _loss(
        self,
        trained: Weights,
        frozen: Weights,
        batch: Microbatch[Array],
        gradient_sum: Decoder | None,
    ) -> tuple[Array, Sums]:
        policy = self._policy.fill(self._cast(frozen | trained))
        scores, routing = self._score(policy, batch, gradient_sum)
        reference = None
        if self._spec.has_reference:
            # The sampler's experts are the policy's, and the reference chooses its own.
            base = self._base.fill(self._cast(frozen))
            reference = self._score(base, batch._replace(routing=None)).scores.logprobs
        sums = microbatch_loss(scores, reference, batch, self._spec)
        if self._parts.count > 1:
            sums = sums.of_one_copy(self._parts.count)
        return sums.loss, sums._replace(routing=routing)
