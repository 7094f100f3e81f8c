"""The learner's compiled programs, and the shapes and placement of the state that they work on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from slicerl.algorithms.advantages import Algorithm
from slicerl.algorithms.losses import LossInputs, importance_ratio, kl_estimate, policy_loss
from slicerl.devices.mesh import compiler_options, compute_dtype, everywhere, platform_of
from slicerl.errors import InputError
from slicerl.learner.logprobs import score
from slicerl.learner.packing import Microbatch
from slicerl.learner.recycling import Recycling
from slicerl.learner.sizes import LearnerSizes
from slicerl.model.skeleton import Leaf, Skeleton, Weights
from slicerl.weights import shards
from slicerl.worker.job import Job

# By default XLA keeps buffers alive so that more can run side by side, and leaves wide vectors unused.
_ON_CPU = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
}


class Sums(NamedTuple):
    """Totals over sampled tokens, which add up over microbatches. The last two have an entry for each lag."""

    loss: Any
    clipped: Any
    kl: Any
    tokens: Any
    mismatch: Any


class Programs:
    def __init__(self, job: Job, sizes: LearnerSizes, mesh: Mesh) -> None:
        self._job, self._sizes, self._mesh = job, sizes, mesh
        self._config = config = job.config.learner
        self.dtype = compute_dtype(job.config.model.dtype, mesh)
        self.skeleton = Skeleton(job.architecture, stacked=True, lora=job.lora)
        self._base = Skeleton(job.architecture, stacked=True) if job.lora else self.skeleton

        # The frozen weights are LoRA's base and the KL reference, which are one and the same.
        trained = [
            leaf for leaf in self.skeleton.leaves.values() if leaf.is_adapter or not job.lora
        ]
        frozen = self._base.leaves.values() if job.lora or config.kl_coef else []
        self.trained = shards.abstract(trained, mesh, jnp.dtype("float32"), fsdp=True)
        self.frozen = shards.abstract(frozen, mesh, self.dtype, fsdp=True)

        # The learning rate is applied outside, so that it is no part of the saved state.
        adamw = optax.adamw(1.0, config.beta1, config.beta2, weight_decay=config.weight_decay)
        self._optimizer = config.optimizer or adamw
        paths, self._moments_structure = jax.tree.flatten_with_path(
            jax.eval_shape(self._optimizer.init, self.trained)
        )
        moments = {self._moment_leaf(path, value.shape): value.dtype for path, value in paths}
        self.moments = {
            leaf.name: shards.abstract([leaf], mesh, dtype, fsdp=True)[leaf.name]
            for leaf, dtype in moments.items()
        }
        self.leaves = self.skeleton.leaves | {leaf.name: leaf for leaf in moments}

        like_trained, like_moments = jax.tree.map(
            lambda value: value.sharding, (self.trained, self.moments)
        )
        self.new_adapters = jax.jit(
            lambda: self.skeleton.new_adapters(jax.random.key(job.config.seed)),
            out_shardings=like_trained,
        )
        self.new_moments = jax.jit(
            lambda weights: self._named(self._optimizer.init(weights)), out_shardings=like_moments
        )
        self.new_gradient = jax.jit(
            lambda: jax.tree.map(jnp.zeros_like, self.trained), out_shardings=like_trained
        )
        self.accumulate = jax.jit(
            lambda trained, frozen, gradient, batch: self._accumulate(
                trained, frozen, gradient, batch
            )[0],
            donate_argnums=2,
            out_shardings=(like_trained, everywhere(mesh)),
            compiler_options=_ON_CPU if platform_of(mesh) == "cpu" else compiler_options(mesh),
        )
        self.norm = jax.jit(optax.tree.norm, out_shardings=everywhere(mesh))
        self.update = jax.jit(
            self._update,
            donate_argnums=(0, 1, 2),
            out_shardings=(like_trained, like_moments, like_trained),
        )
        self.cast = jax.jit(self._cast, out_shardings=like_trained)

    def accumulator(self) -> Callable[..., tuple[Weights, Sums]]:
        """What to run as `accumulate`. On one CPU device it holds on to the memory of the activations."""
        if platform_of(self._mesh) == "cpu" and self._mesh.size == 1:
            return Recycling(self._accumulate, everywhere(self._mesh), donated=2, options=_ON_CPU)
        return self.accumulate

    def _moment_leaf(self, path: tuple[Any, ...], shape: tuple[int, ...]) -> Leaf:
        """Optimiser state that mirrors a weight is sharded and stored like it."""
        name = "optimizer/" + jax.tree_util.keystr(path, simple=True, separator="/")
        weight = self.skeleton.leaves.get(name.rpartition("/")[2])
        if weight is not None and weight.shape == shape:
            return Leaf(name, weight.axes)
        return Leaf(name, tuple((f"axis{number}", size) for number, size in enumerate(shape)))

    def _named(self, state: Any) -> Weights:
        return dict(zip(self.moments, jax.tree.leaves(state), strict=True))

    def _cast(self, trained: Weights) -> Weights:
        return {name: weight.astype(self.dtype) for name, weight in trained.items()}

    def _accumulate(
        self, trained: Weights, frozen: Weights, gradient: Weights, batch: Microbatch
    ) -> tuple[tuple[Weights, Sums], list[jax.Array]]:
        """Also returns the activations that the backward pass was left."""
        # On CPU this halves the temporary memory. Through a cast, the sum would lose its precision.
        in_place = (
            platform_of(self._mesh) == "cpu" and self.dtype == jnp.float32 and not self._job.lora
        )
        so_far = self.skeleton.fill(gradient) if in_place else None
        loss, backward, sums = jax.vjp(
            lambda w: self._loss(w, frozen, batch, so_far), trained, has_aux=True
        )
        (more,) = backward(jnp.ones_like(loss))
        is_summed = {name: in_place and self.leaves[name].stacked for name in more}
        total = {
            name: more[name] if is_summed[name] else gradient[name] + more[name] for name in more
        }
        weights = {leaf.shape for leaf in self.skeleton.leaves.values()}
        return (total, sums), [
            kept
            for kept in jax.tree.leaves(backward)
            if kept.ndim > 2 and kept.shape not in weights
        ]

    def _loss(
        self, trained: Weights, frozen: Weights, batch: Microbatch, so_far: Any
    ) -> tuple[jax.Array, Sums]:
        config, algorithm = self._config, Algorithm.of(self._config)
        scored = functools.partial(
            score, batch=batch, job=self._job, mesh=self._mesh, head_tokens=self._sizes.head_tokens
        )
        real = batch.sequence > 0
        logprobs, entropy = scored(self.skeleton.fill(frozen | self._cast(trained)), so_far=so_far)
        logprobs = jnp.where(real, logprobs, 0)
        tokens = LossInputs(
            logprobs, batch.sampler_logprobs, batch.advantages, entropy, batch.lag, batch.sequence
        )

        losses = jax.vmap(config.loss or functools.partial(policy_loss, algorithm=algorithm))(
            tokens
        )
        if jnp.shape(losses) != real.shape:
            raise InputError(
                "learner.loss did not return one value for each token.",
                "Do not sum or average them.",
            )
        kl = jnp.zeros_like(logprobs)
        if config.kl_coef:
            kl = jnp.where(real, kl_estimate(logprobs, scored(self._base.fill(frozen))[0]), 0)
            losses += config.kl_coef * kl
        if config.entropy_coef:
            losses -= config.entropy_coef * entropy
        loss = jnp.where(real, losses * batch.weights, 0).sum()

        ratio = jax.vmap(functools.partial(importance_ratio, algorithm=algorithm))(tokens)
        clipped = real & ((ratio < 1 - algorithm.clip_low) | (ratio > 1 + algorithm.clip_high))
        replay = self._job.config.replay
        of_lag = real[..., None] & (
            batch.lag[..., None] == jnp.arange(replay.max_lag + replay.reuse_age + 1)
        )
        mismatch = jnp.where(of_lag, kl_estimate(batch.sampler_logprobs, logprobs)[..., None], 0)
        return loss, Sums(loss, clipped.sum(), kl.sum(), of_lag.sum((0, 1)), mismatch.sum((0, 1)))

    def _update(
        self,
        trained: Weights,
        moments: Weights,
        gradient: Weights,
        clipping: jax.Array,
        rate: jax.Array,
    ) -> tuple[Weights, Weights, Weights]:
        """Also returns the gradient's memory, zeroed for the next step."""
        state = jax.tree.unflatten(
            self._moments_structure, [moments[name] for name in self.moments]
        )
        updates, state = self._optimizer.update(
            optax.tree.scale(clipping, gradient), state, trained
        )
        if self._config.optimizer is None:
            updates = optax.tree.scale(rate, updates)
        return (
            optax.apply_updates(trained, updates),
            self._named(state),
            jax.tree.map(jnp.zeros_like, gradient),
        )
