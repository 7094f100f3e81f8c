"""`Suite`: all the cases of one engine, and the trials of any of its kernels."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from slicerl.kernels.interface import Kernels
from slicerl.selftest.case import Case
from slicerl.selftest.sampling import CacheSizes, sampling_cases
from slicerl.selftest.training import RowSizes, training_cases
from slicerl.selftest.trial import Trial, trials
from slicerl.worker.job import Job


@dataclass(frozen=True)
class Suite:
    """The kernels of a learner, a teacher or a sampler, with their cases."""

    role: str
    job: Job
    kernels: Kernels
    make_cases: Callable[[], list[Case]]
    options: dict[str, Any]
    """XLA's options for that engine's programs."""

    @staticmethod
    def of_learner(job: Job, kernels: Kernels, sizes: RowSizes) -> "Suite":
        layout = sizes.layout
        kernels = dataclasses.replace(
            kernels, expert_parallel=layout.expert_parallel, keep=layout.keep
        )
        row = max(sizes.lengths), layout.sequence_parallel
        cases = functools.partial(training_cases, job, kernels, *row)
        role = "teacher" if job.is_teacher else "learner"
        return Suite(role, job, kernels, cases, kernels.training_options)

    @staticmethod
    def of_sampler(job: Job, kernels: Kernels, sizes: CacheSizes) -> "Suite":
        is_quantized = bool(job.config.sampling.quantize_weights)
        options = kernels.sampling_options(has_8_bit_weights=is_quantized)
        cases = functools.partial(sampling_cases, job, kernels, sizes)
        return Suite("sampler", job, kernels, cases, options)

    @functools.cached_property
    def cases(self) -> list[Case]:
        return self.make_cases()

    @property
    def names(self) -> list[str]:
        """The names of the kernels."""
        return list(dict.fromkeys(case.kernel for case in self.cases))

    @property
    def dtype(self) -> np.dtype:
        return self.kernels.compute_dtype(self.job.config.model.dtype)

    @property
    def chip(self) -> jax.Device:
        """The device on which this host runs the cases."""
        return self.kernels.mesh.local_devices[0]

    def cases_of(self, *names: str) -> list[Case]:
        return [case for case in self.cases if case.kernel in names]

    def trials(self, kernels: Kernels, names: Iterable[str]) -> Iterator[Trial]:
        return trials(self.cases_of(*names), kernels, self.dtype, self.options)

    def from_all_hosts(self, numbers: list[int]) -> np.ndarray:
        """Returns each host's numbers as a row. Every host of the mesh must call it."""
        own = np.array(numbers, np.int32)
        if not self.kernels.mesh.is_multi_process:
            return own[None]
        return np.asarray(multihost_utils.process_allgather(own))
