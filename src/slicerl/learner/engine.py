"""The learner's engine, which holds one host's shards of the weights and runs the programs.

Every host of a slice gets the same calls in the same order, and so runs the same programs.
"""

import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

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
from slicerl.kernels.choice import choose
from slicerl.learner.budget import for_teacher
from slicerl.learner.client import LearnerFacts, LearnerHost, PassMetrics
from slicerl.learner.memory import recorded_choices
from slicerl.learner.optimizer import OptaxOptimizer
from slicerl.learner.packing import Microbatch, empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec, MicrobatchSums
from slicerl.learner.publisher import Publisher, Upload
from slicerl.learner.sizes import learner_sizes
from slicerl.model.skeleton import Weights
from slicerl.selftest.startup import trusted
from slicerl.selftest.suite import Suite
from slicerl.types import Piece, Version, WeightChunk
from slicerl.weights import loading, pieces, published, shards
from slicerl.weights.device_store import DeviceStore
from slicerl.worker import progress
from slicerl.worker.job import Job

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
        self._good_batch: list[Microbatch[np.ndarray]] = []
        self._grad_norm: float | None = None
        """None while no gradient has been accumulated."""

    def facts(self) -> LearnerFacts:
        return LearnerFacts(self._sizes, self._programs.dtype == np.float32, self._data_shards)

    def restore(self, checkpoint: Checkpoint | None) -> None:
        # After a rollback on the same hosts, the chips have no room for two states.
        self._drop_state()
        programs = self._programs
        self._frozen = self._load_from_model(programs.frozen)
        if checkpoint is None:
            self._trained = self._initial_weights()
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

    def teacher_facts(self) -> LearnerFacts:
        return self._teacher.facts()

    def teacher_forward(self, microbatches: list[Microbatch[np.ndarray]]) -> list[np.ndarray]:
        return self._teacher.forward(microbatches)

    def forward(self, microbatches: list[Microbatch[np.ndarray]]) -> list[np.ndarray]:
        def logprobs(batch: Microbatch[jax.Array]) -> jax.Array:
            return self._programs.logprobs(self._rounded, self._frozen, batch)

        found = collect(self._for_each(logprobs, microbatches))
        own = list(self._data_shards)
        return [
            rows.reshape(self._sizes.mesh.rows, -1)[own].reshape(batch.tokens.shape)
            for rows, batch in zip(found, microbatches, strict=True)
        ]

    def forward_backward(self, microbatches: list[Microbatch[np.ndarray]]) -> PassMetrics:
        def accumulate(batch: Microbatch[jax.Array]) -> MicrobatchSums:
            self._gradient, sums = self._programs.accumulate(
                self._gradient, self._rounded, self._frozen, batch
            )
            return sums

        wait(self._compiling)
        parts = collect(self._for_each(accumulate, microbatches))
        self._grad_norm = float(collect(self._programs.norm(self._gradient)))
        metrics = _pass_metrics(jax.tree.map(lambda *values: sum(values), *parts), self._grad_norm)
        if metrics.is_finite:
            self._good_batch = microbatches
        return metrics

    def repeat_good_batch(self) -> PassMetrics | None:
        if not self._good_batch:
            return None
        metrics = self.forward_backward(self._good_batch)
        self.zero_grad()
        return metrics

    def learning_rate(self, step: int) -> float | None:
        return self._spec.optimizer.learning_rate(step)

    def optim_step(self, learning_rate: float) -> bool:
        norm, self._grad_norm = self._grad_norm, None
        if norm is None or not math.isfinite(norm):
            self.zero_grad()
            return False
        self._rounded = {}
        numbers = np.asarray(self._clipping_scale(norm)), np.asarray(learning_rate, np.float32)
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

    def snapshot(self) -> None:
        self._upload = self._publisher.prepare(self._rounded)

    def upload(self, version: Version, evaluated: Version | None = None) -> list[WeightChunk]:
        upload, self._upload = self._upload, None
        assert upload, "No snapshot was taken."
        return upload(version, evaluated)

    def set_aside(self) -> None:
        held = {name: self._frozen[name] for name in self._programs.held}
        state = self._trained | held | self._optimizer_state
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
        calls = self._programs.calls(distribute_own_rows(batch, self._mesh))
        calls["norm"] = self._programs.norm, (self._programs.trained,)

        def compile_one(name: str) -> object:
            program, arguments = calls[name]
            return program.lower(*arguments).compile()

        pool = ThreadPoolExecutor(len(calls), "slicerl-compile")
        compiling = [pool.submit(compile_one, name) for name in ("accumulate", "norm", "update")]
        pool.shutdown(wait=False)
        return compiling

    def _clipping_scale(self, norm: float) -> np.float32:
        """Returns the factor that brings a gradient of this norm within `max_grad_norm`."""
        limit = self._job.config.learner.max_grad_norm
        if limit is None or norm <= limit or self._spec.optimizer.clips_gradient:
            return np.float32(1)
        return np.float32(limit / norm)

    def _initial_weights(self) -> Weights:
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


def _pass_metrics(sums: MicrobatchSums, grad_norm: float) -> PassMetrics:
    tokens = int(sums.tokens.sum())
    by_lag = {}
    for lag in np.flatnonzero(sums.tokens):
        by_lag[str(lag)] = float(sums.mismatch[lag] / sums.tokens[lag])
    return PassMetrics(
        loss=float(sums.loss),
        grad_norm=grad_norm,
        trained_tokens=tokens,
        clipped=float(sums.clipped) / tokens,
        kl=float(sums.kl) / tokens,
        mismatch_kl=float(sums.mismatch.sum()) / tokens,
        mismatch_by_lag=by_lag,
        own={name: float(total) / tokens for name, total in sums.own.items()},
        routing=sums.routing.metrics(tokens) if sums.routing else {},
    )
