"""The learner's engine, which holds one host's shards of the weights and runs the programs.

Every host of a slice gets the same calls in the same order, and so runs the same programs.
"""

import functools
import logging
import math
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import cloudpickle
import jax
import numpy as np

from slicerl.checkpoints.store import Checkpoint
from slicerl.checkpoints.tensors import FilesReport, check_files, from_folder, to_folder
from slicerl.devices.hardware import Hardware
from slicerl.devices.mesh import (
    build_mesh,
    collect,
    describe,
    distribute,
    distribute_own_rows,
    everywhere,
    own_data_shards,
)
from slicerl.devices.profiling import Profiled
from slicerl.errors import InputError
from slicerl.kernels.choice import choose
from slicerl.kernels.interface import TokenScores
from slicerl.learner.budget import for_teacher
from slicerl.learner.client import LearnerFacts, LearnerHost, LossChoice, PassMetrics, UpdateChoices
from slicerl.learner.memory import recorded_choices
from slicerl.learner.objective import MicrobatchSums, Objective, microbatch_loss
from slicerl.learner.optimizer import AdamW, OptaxOptimizer
from slicerl.learner.packing import Microbatch, empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.learner.publisher import Publisher, Upload
from slicerl.learner.sizes import learner_sizes
from slicerl.model.skeleton import Weights
from slicerl.sampler.weights import HostShards, swap_in
from slicerl.selftest.startup import trusted
from slicerl.selftest.suite import Suite
from slicerl.types import Piece, Version, WeightChunk
from slicerl.weights import loading, pieces, published, shards
from slicerl.weights.device_store import DeviceStore
from slicerl.worker import progress
from slicerl.worker.job import Job

_TRACED_TOKENS = 16
_OWN_LOSSES_KEPT = 4
"""How many of the user's functions keep their compiled programs."""

log = logging.getLogger(__name__)


class LearnerEngine(Profiled, LearnerHost):
    """One host's part of the learner. A distillation's teacher is one that trains nothing.

    `hardware` is its budget, if other engines share the devices.
    """

    def __init__(
        self,
        job: Job,
        devices: Sequence[jax.Device],
        store: published.Store | DeviceStore,
        slices: int = 1,
        hardware: Hardware | None = None,
    ) -> None:
        self._job = job
        hardware = hardware or describe(devices, slices)
        self._sizes = learner_sizes(job, hardware)
        mesh = self._mesh = build_mesh(devices, self._sizes.mesh)
        self._data_shards = own_data_shards(mesh)
        kernels = choose(job.config.model.kernels, mesh, hardware.platform)
        self._kernels = trusted(Suite.of_learner(job, kernels, self._sizes))
        self._spec = LearnerSpec.of(job)
        self._programs = LearnerPrograms(self._spec, self._kernels, self._sizes.layout)
        self._publisher = Publisher(job, self._programs, mesh, store)
        self._set_aside: list[tuple[Piece, np.ndarray]] = []
        self._held: dict[int, dict[str, HostShards]] = {}
        self._with_own_loss = functools.lru_cache(_OWN_LOSSES_KEPT)(self._programs_with)
        self._drop_state()
        compiles_ahead = self._kernels.compiles_ahead and not job.is_teacher
        self._compiling = self._compile_ahead() if compiles_ahead else []
        self._teacher = self
        if job.teacher and job.config.teacher.slice is None:
            beside = for_teacher(job, hardware)
            self._teacher = LearnerEngine(job.teacher, devices, store, slices, beside)

    def _drop_state(self) -> None:
        self._frozen: Weights = {}
        self._trained: Weights = {}
        self._rounded: Weights = {}
        """The weights that the forward pass uses, which are also those that are published."""
        self._optimizer_state: Weights = {}
        self._gradient: Weights = {}
        self._upload: Upload | None = None
        self._good_batch: tuple[list[Microbatch[np.ndarray]], LossChoice | None] | None = None
        self._grad_norm: float | None = None
        """None while no gradient has been accumulated."""

    def facts(self) -> LearnerFacts:
        return LearnerFacts(self._sizes, self._programs.dtype == np.float32, self._data_shards)

    def restore(self, checkpoint: Checkpoint | None, with_optimizer: bool = True) -> None:
        # After a rollback on the same hosts, the chips have no room for two states.
        self._drop_state()
        programs = self._programs
        self._frozen = programs.head_order.by_head(self._load_from_model(programs.frozen))
        if checkpoint is None or not with_optimizer:
            self._trained = self._weights_of(checkpoint)
            self._optimizer_state = programs.new_moments(self._trained)
        else:
            saved = from_folder(checkpoint.folder, checkpoint.files)
            programs = self._programs = self._programs_for(saved.shapes(), checkpoint)
            self._trained = loading.load(saved, programs.leaves, programs.trained)
            self._optimizer_state = loading.load(saved, programs.leaves, programs.moments)
        self._rounded = programs.rounded(self._trained, self._frozen)
        self.zero_grad()
        if self._teacher is not self:
            self._teacher.restore(None)

    def hold(self, key: int) -> None:
        self._held[key] = _on_host(self._rounded)

    def hold_saved(self, key: int, checkpoint: Checkpoint | None) -> None:
        rounded = self._programs.rounded(self._weights_of(checkpoint), self._frozen)
        self._held[key] = _on_host(rounded)

    def release(self, key: int) -> None:
        self._held.pop(key, None)

    def check_loss(self, loss: LossChoice) -> InputError | None:
        try:
            objective = self._objective_with(loss.function or b"")
            batch = _with_parameters(empty_microbatch(1, _TRACED_TOKENS), loss)

            def total(scores: TokenScores, batch: Microbatch[jax.Array]) -> jax.Array:
                reference = batch.weights if self._spec.has_reference else None
                return microbatch_loss(scores, reference, batch, objective).loss

            jax.eval_shape(jax.grad(total), TokenScores._make([batch.weights] * 2), batch)
        except InputError as error:
            return InputError(error.cause.replace("learner.loss", "the loss"), error.remedy)
        except Exception as error:  # The user's code can raise anything.
            cause = (
                f"The loss raised an error.\n{''.join(traceback.format_exception(error, limit=-3))}"
            )
            return InputError(cause.rstrip(), "Write it with jax.numpy, for one row of tokens.")
        return None

    def teacher_facts(self) -> LearnerFacts:
        return self._teacher.facts()

    def teacher_forward(self, microbatches: list[Microbatch[np.ndarray]]) -> list[np.ndarray]:
        return self._teacher.forward(microbatches)

    def forward(
        self,
        microbatches: list[Microbatch[np.ndarray]],
        held: int | None = None,
        reference: bool = False,
    ) -> list[np.ndarray]:
        trained = {} if reference else self._on_devices(held)
        logprobs = functools.partial(self._programs.logprobs, trained, self._frozen)
        return self._own_share(collect(self._for_each(logprobs, microbatches)), microbatches)

    def _own_share(
        self, found: list[np.ndarray], microbatches: list[Microbatch[np.ndarray]]
    ) -> list[np.ndarray]:
        """Returns this host's stretches of whole rows, in the shape that the microbatches have."""
        own = list(self._data_shards)
        return [
            rows.reshape(self._sizes.mesh.rows, -1)[own].reshape(batch.tokens.shape)
            for rows, batch in zip(found, microbatches, strict=True)
        ]

    def forward_backward(
        self, microbatches: list[Microbatch[np.ndarray]], loss: LossChoice | None = None
    ) -> PassMetrics:
        programs = self._with_own_loss(loss.function) if loss and loss.function else self._programs

        def accumulate(batch: Microbatch[jax.Array]) -> MicrobatchSums:
            self._gradient, sums = programs.accumulate(
                self._gradient, self._rounded, self._frozen, batch
            )
            return sums

        wait(self._compiling)
        batches = [_with_parameters(batch, loss) for batch in microbatches]
        parts = collect(self._for_each(accumulate, batches))
        logprobs = self._own_share([one.logprobs for one in parts], batches) if loss else []
        self._gradient, norm = self._programs.exchange(self._gradient)
        self._grad_norm = float(collect(norm))
        metrics = _pass_metrics(jax.tree.map(lambda *values: sum(values), *parts), self._grad_norm)
        if metrics.is_finite:
            self._good_batch = microbatches, loss
        return replace(metrics, logprobs=logprobs)

    def repeat_good_batch(self) -> PassMetrics | None:
        if not self._good_batch:
            return None
        metrics = self.forward_backward(*self._good_batch)
        self.zero_grad()
        return metrics

    def learning_rate(self, step: int) -> float | None:
        return self._spec.optimizer.learning_rate(step)

    def optim_step(self, learning_rate: float, choices: UpdateChoices | None = None) -> bool:
        choices = choices or UpdateChoices()
        norm, self._grad_norm = self._grad_norm, None
        if norm is None or not math.isfinite(norm):
            self.zero_grad()
            return False
        self._rounded = {}
        settings: list[object] = [self._clipping_scale(norm, choices.max_grad_norm), learning_rate]
        if choices.adamw and isinstance(self._spec.optimizer, AdamW):
            settings.append(replace(self._spec.optimizer, **choices.adamw))
        numbers = jax.tree.map(lambda value: np.asarray(value, np.float32), settings)
        updated = self._programs.update(
            self._trained,
            self._optimizer_state,
            self._gradient,
            *distribute(numbers, everywhere(self._kernels.mesh)),
        )
        self._trained, self._optimizer_state, self._gradient = jax.block_until_ready(updated)
        self._rounded = self._programs.rounded(self._trained, self._frozen)
        return True

    def zero_grad(self) -> None:
        self._gradient = {}  # Frees the old one before the new one is made.
        self._gradient = self._programs.new_gradient()
        self._grad_norm = None

    def snapshot(self, held: int | None = None) -> None:
        self._upload = self._publisher.prepare(self._on_devices(held))

    def upload(self, version: Version, evaluated: Version | None = None) -> list[WeightChunk]:
        upload, self._upload = self._upload, None
        assert upload, "No snapshot was taken."
        return upload(version, evaluated)

    def set_aside(self) -> None:
        held = {name: self._frozen[name] for name in self._programs.held}
        state = self._trained | self._programs.head_order.as_stored(held) | self._optimizer_state
        # On a CPU these are views. JAX then does not donate their memory, but updates a copy.
        self._set_aside = list(shards.local_shards(state, self._programs.leaves))

    def save(self, folder: str) -> list[str]:
        held, self._set_aside = self._set_aside, []
        return to_folder(held, folder, f"host-{jax.process_index():04d}")

    def check_files(self, folder: str, files: Sequence[str]) -> FilesReport:
        return check_files(folder, files[jax.process_index() :: jax.process_count()])

    def _compile_ahead(self) -> list[Future[object]]:
        """Starts to compile a step's programs, while weights load and the first batch is sampled.

        JAX keeps the results for the first calls. Those also raise any error again.
        """
        job, sizes = self._job, self._sizes
        choices = 0 if job.is_supervised else recorded_choices(job.architecture)
        stretch = max(sizes.lengths) // sizes.layout.sequence_parallel
        batch = empty_microbatch(len(self._data_shards), stretch, choices)
        if job.has_own_loop:
            batch = _with_parameters(batch, LossChoice.named("none", 0, 0))
        calls = self._programs.calls(distribute_own_rows(batch, self._mesh))

        def compile_one(name: str) -> object:
            program, arguments = calls[name]
            return program.lower(*arguments).compile()

        pool = ThreadPoolExecutor(len(calls), "slicerl-compile")
        compiling = [pool.submit(compile_one, name) for name in calls if name != "cast"]
        pool.shutdown(wait=False)
        return compiling

    def _clipping_scale(self, norm: float, limit: float | None) -> float:
        """Returns the factor that brings a gradient of this norm within a limit, or the run's."""
        if limit is None and not self._spec.optimizer.clips_gradient:
            limit = self._job.config.learner.max_grad_norm
        return 1.0 if limit is None or norm <= limit else limit / norm

    def _objective_with(self, function: bytes) -> Objective:
        return replace(self._spec.objective, own_loss=cloudpickle.loads(function))

    def _programs_with(self, function: bytes) -> LearnerPrograms:
        spec = replace(self._spec, objective=self._objective_with(function))
        return LearnerPrograms(spec, self._kernels, self._sizes.layout)

    def _on_devices(self, held: int | None) -> Weights:
        """Returns the weights for a forward pass: the current ones, or a copy of those `held`."""
        if held is None:
            return self._rounded
        weights: Weights = {}
        swap_in(weights, dict(self._held[held]), self._programs.trained | self._programs.held)
        return weights

    def _weights_of(self, checkpoint: Checkpoint | None) -> Weights:
        """Returns the trained weights of a checkpoint, or with None the run's first."""
        if checkpoint:
            saved = from_folder(checkpoint.folder, checkpoint.files)
            return loading.load(saved, self._programs.leaves, self._programs.trained)
        if self._job.lora:
            return self._programs.new_adapters(jax.random.key(self._job.config.seed))
        return self._load_from_model(self._programs.trained)

    def _load_from_model(self, targets: shards.Abstract) -> Weights:
        if not targets:
            return {}
        tensors = pieces.from_model_files(self._job.source.tensors())
        return loading.load(tensors, self._programs.leaves, targets)

    def _programs_for(
        self, saved: dict[str, tuple[int, ...]], checkpoint: Checkpoint
    ) -> LearnerPrograms:
        """Returns programs whose optimiser can go on from the state with these names and shapes."""
        if self._programs.optimizer.can_resume(saved):
            return self._programs
        if isinstance(self._spec.optimizer, OptaxOptimizer):
            on_stacks = replace(self._spec.optimizer, sees_stacks=True)
            spec = replace(self._spec, optimizer=on_stacks)
            programs = LearnerPrograms(spec, self._kernels, self._sizes.layout)
            if programs.optimizer.can_resume(saved):
                log.warning(
                    "This run's optimiser state was made for tensors that are stacked over the "
                    "layers, so learner.optimizer goes on seeing them so. For it to see each "
                    "tensor, start a new run with this one's run_dir as model.name."
                )
                return programs
        raise checkpoint.other_optimizer_error()

    def _for_each[Result](
        self,
        run: Callable[[Microbatch[jax.Array]], Result],
        microbatches: list[Microbatch[np.ndarray]],
    ) -> list[Result]:
        """Puts this host's share of the microbatches on the mesh, and returns `run` of each."""
        results = []
        for batch in distribute_own_rows(microbatches, self._mesh):
            results.append(run(batch))
            progress.note_queued(jax.tree.leaves(results[-1])[0])
            if not self._kernels.can_queue_calls:
                jax.block_until_ready(results[-1])
        return results


def _on_host(weights: Weights) -> dict[str, HostShards]:
    """Returns a copy of this host's shards. On a CPU, a view would change with the next update."""
    return {
        name: {shard.device: np.array(shard.data) for shard in array.addressable_shards}
        for name, array in weights.items()
    }


def _with_parameters(
    batch: Microbatch[np.ndarray], loss: LossChoice | None
) -> Microbatch[np.ndarray]:
    if loss is None:
        return batch
    fill = functools.partial(np.full_like, batch.weights)
    return batch._replace(parameters={name: fill(one) for name, one in loss.parameters.items()})


def _pass_metrics(sums: MicrobatchSums, grad_norm: float) -> PassMetrics:
    trained = int(sums.tokens.sum())
    tokens = max(1, trained)  # A trainer may ask only for log-probs.
    by_lag = {}
    for lag in np.flatnonzero(sums.tokens):
        by_lag[str(lag)] = float(sums.mismatch[lag] / sums.tokens[lag])
    return PassMetrics(
        loss=float(sums.loss),
        grad_norm=grad_norm,
        trained_tokens=trained,
        clipped=float(sums.clipped) / tokens,
        kl=float(sums.kl) / tokens,
        mismatch_kl=float(sums.mismatch.sum()) / tokens,
        mismatch_by_lag=by_lag,
        own={name: float(total) / tokens for name, total in sums.own.items()},
        routing=sums.routing.metrics(tokens) if sums.routing else {},
    )
