"""`Bench`, which stands in a worker's place on one host and runs its self-test. It needs no Ray."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from slicerl import storage
from slicerl.devices.hardware import Hardware, chip_of_kind
from slicerl.devices.mesh import AXES, build_mesh, everywhere
from slicerl.errors import InputError, RunError
from slicerl.kernels.choice import choose
from slicerl.learner.sizes import learner_sizes
from slicerl.plan.target import GENERATIONS
from slicerl.rundir.records import Record
from slicerl.sampler.sizes import sampler_sizes
from slicerl.selftest.suite import Suite
from slicerl.selftest.tuning import Rates, examine, measured_rates
from slicerl.worker.job import Job
from slicerl.worker.memory import Role

_MOVED_BYTES = 2**26
_GATHERS = 3


class Bench:
    """One host's part of a worker's self-test. All hosts of the worker must get the same calls."""

    def __init__(
        self, job: Job, role: Role, devices: Sequence[jax.Device], hardware: Hardware
    ) -> None:
        sizes = learner_sizes(job, hardware) if role == "learner" else sampler_sizes(job, hardware)
        self._mesh = build_mesh(devices, sizes.mesh)
        kernels = choose(job.config.model.kernels, self._mesh, hardware.platform)
        build: Any = Suite.of_learner if role == "learner" else Suite.of_sampler
        self._suite: Suite = build(job, kernels, sizes)

    def examine(self) -> Record:
        """Returns the worker's facts, and under `kernels` what this host found."""
        suite = self._suite
        is_published = suite.chip.platform == "tpu"
        if is_published:
            chip = chip_of_kind(suite.chip.device_kind)
            peak = GENERATIONS[chip.generation]
            rates = Rates(peak.flops / chip.devices, peak.bandwidth / chip.devices)
        else:
            rates = measured_rates(suite.chip, suite.dtype)
        return {
            "role": suite.role,
            "chip": suite.chip.device_kind,
            "runtime": " ".join(suite.chip.client.platform_version.split()),
            "devices": self._mesh.size,
            "set": suite.kernels.name,
            "interpreted": suite.kernels.interpret and suite.kernels.name in ("gpu", "tpu"),
            "dtype": str(suite.dtype),
            "limit": "published" if is_published else "measured",
            **rates._asdict(),
            "kernels": examine(suite, rates),
            "all_gather_bytes_per_second": self._all_gather_rate() if self._mesh.size > 1 else None,
        }

    def storage_problem(self, url: str) -> str | None:
        """Returns why this host cannot read the driver's file at `url`, or write beside it."""
        try:
            storage.probe(f"{url}-{uuid.uuid4().hex}")
            return None if storage.exists(url) else "it does not see the driver's files there"
        except (OSError, InputError, RunError) as error:
            return str(error)

    def publish(self, store: Any) -> object:
        """Puts an array into the store that carries weights, and returns its handle."""
        return store.put([np.ones(_MOVED_BYTES, np.uint8)]) if jax.process_index() == 0 else None

    def receive(self, store: Any, handle: object) -> float:
        """Returns the bytes a second at which that array reaches this host's first device."""
        began = time.perf_counter()
        jax.block_until_ready(jax.device_put(store.get([handle]), self._suite.chip))
        return _MOVED_BYTES / (time.perf_counter() - began)

    def _all_gather_rate(self) -> float:
        """Returns the bytes a second that each device receives, as it does a layer's weights."""
        mesh, count = self._mesh, self._mesh.size
        shape = count, _MOVED_BYTES // count // 1024, 256
        by_device = NamedSharding(mesh, P(AXES))
        shards = jax.jit(lambda: jnp.ones(shape, jnp.float32), out_shardings=by_device)()
        gather = jax.jit(lambda array: array, out_shardings=everywhere(mesh))
        whole = jax.block_until_ready(gather(shards))
        began = time.perf_counter()
        for _ in range(_GATHERS):
            whole = jax.block_until_ready(gather(shards))
        return _GATHERS * whole.nbytes * (1 - 1 / count) / (time.perf_counter() - began)
