"""The learner on one host. Every host of a slice gets the same calls, and so runs the same programs."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from slicerl.devices.mesh import build_mesh, by_rows, collect, describe, distribute, platform_of
from slicerl.errors import InputError
from slicerl.learner.packing import Microbatch
from slicerl.learner.programs import Programs, Sums
from slicerl.learner.sizes import LearnerSizes, learner_sizes
from slicerl.model.skeleton import Weights
from slicerl.rundir.checkpoints import Checkpoint
from slicerl.types import Chunk
from slicerl.weights import pieces, shards
from slicerl.worker.job import Job
from slicerl.worker.profiling import Profiled


class LearnerEngine(Profiled):
    def __init__(
        self, job: Job, devices: Sequence[Any], store: pieces.Store, slices: int = 1
    ) -> None:
        self._job, self._store = job, store
        self._sizes = learner_sizes(job, describe(devices, slices))
        self._mesh = build_mesh(devices, self._sizes.mesh)
        self._programs = Programs(job, self._sizes, self._mesh)
        self._accumulate = self._programs.accumulator()
        self._snapshot: Weights = {}
        self._uploaded = threading.Event()
        self._uploaded.set()

    def sizes(self) -> LearnerSizes:
        return self._sizes

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Loads a checkpoint, or with None the model that the run starts from."""
        programs = self._programs
        # After a rollback on the same hosts, the chips have no room for the old state beside the new.
        for name in ("_frozen", "_trained", "_moments", "_gradient"):
            vars(self).pop(name, None)
        self._snapshot = {}
        self._frozen = self._from_model(programs.frozen)
        if checkpoint is None:
            self._trained = (
                programs.new_adapters() if self._job.lora else self._from_model(programs.trained)
            )
            self._moments = programs.new_moments(self._trained)
        else:
            saved = pieces.from_folder(checkpoint.folder, checkpoint.files)
            wanted = {
                name for key in programs.moments for name in programs.leaves[key].tensor_names
            }
            if wanted != {name for name in saved.shapes() if name.startswith("optimizer/")}:
                raise InputError(
                    f"The checkpoint {checkpoint.folder} holds the state of another optimiser.",
                    "Set learner.optimizer back, or use a new run_dir.",
                )
            self._trained = shards.place(saved, programs.leaves, programs.trained)
            self._moments = shards.place(saved, programs.leaves, programs.moments)
        self._gradient = programs.new_gradient()

    def is_exact(self) -> bool:
        """Whether products are computed in full float32. Accelerators round their inputs whatever the type."""
        return self._programs.dtype == np.float32 and platform_of(self._mesh) == "cpu"

    def train(
        self, batches: list[Microbatch], rate: float | None, mismatch_limit: float = math.inf
    ) -> dict[str, Any]:
        """Updates the weights, and returns figures. With no `rate`, or too much mismatch, it only measures."""
        placed = distribute(batches, by_rows(self._mesh))
        passes = [self._pass(placed, rate, mismatch_limit)]
        while passes[-1][2] and len(passes) < self._job.config.learner.updates_per_step:
            passes.append(self._pass(placed, rate, math.inf))
        first, norm, _ = passes[0]
        tokens = int(first.tokens.sum())
        figures = {
            "loss": float(first.loss),
            "grad_norm": norm,
            "updated": any(updated for _, _, updated in passes),
            "trained_tokens": tokens,
            "clipped": float(np.mean([sums.clipped for sums, _, _ in passes])) / tokens,
            "mismatch_kl": float(first.mismatch.sum()) / tokens,
            "mismatch_by_lag": {
                str(lag): float(first.mismatch[lag] / n) for lag, n in enumerate(first.tokens) if n
            },
        }
        return figures | (
            {"kl": float(first.kl) / tokens} if self._job.config.learner.kl_coef else {}
        )

    def snapshot(self) -> None:
        """Sets the current weights aside for `upload`, in the cast that the forward pass uses."""
        self._uploaded.clear()
        self._snapshot = (
            self._trained
            if self._programs.dtype == np.float32
            else self._programs.cast(self._trained)
        )

    def upload(self) -> list[Chunk]:
        """Puts this host's shards of the snapshot into the store. It may overlap with `train`."""
        try:
            return pieces.to_store(
                shards.local_shards(self._snapshot, self._programs.leaves), self._store
            )
        finally:
            self._snapshot = {}
            self._uploaded.set()

    def save(self, folder: str) -> list[str]:
        """Writes this host's shards, and returns the names of its files."""
        held = shards.local_shards(self._trained | self._moments, self._programs.leaves)
        return pieces.to_folder(held, folder, f"host-{jax.process_index():04d}")

    def _from_model(self, targets: dict[str, jax.ShapeDtypeStruct]) -> Weights:
        if not targets:
            return {}
        return shards.place(
            pieces.from_model_files(self._job.source.tensors()), self._programs.leaves, targets
        )

    def _pass(
        self, batches: list[Microbatch], rate: float | None, mismatch_limit: float
    ) -> tuple[Sums, float, bool]:
        programs = self._programs
        parts = []
        for batch in batches:
            self._gradient, sums = self._accumulate(
                self._trained, self._frozen, self._gradient, batch
            )
            # On CPU a call takes its working memory as it is queued, so they are queued one at a time.
            parts.append(jax.block_until_ready(sums) if platform_of(self._mesh) == "cpu" else sums)
        total = jax.tree.map(lambda *values: sum(values), *collect(parts))
        norm = float(collect(programs.norm(self._gradient)))
        if (
            rate is None
            or not math.isfinite(norm)
            or total.mismatch.sum() / total.tokens.sum() > mismatch_limit
        ):
            del self._gradient
            self._gradient = programs.new_gradient()
            return total, norm, False

        limit = self._job.config.learner.max_grad_norm
        clipping = limit / norm if limit is not None and norm > limit else 1.0
        self._uploaded.wait()  # The update overwrites the arrays that an upload may still be reading.
        updated = programs.update(
            self._trained, self._moments, self._gradient, np.float32(clipping), np.float32(rate)
        )
        self._trained, self._moments, self._gradient = jax.block_until_ready(updated)
        return total, norm, True
