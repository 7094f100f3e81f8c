"""Lowers the engines' programs for a TPU on abstract values, and adds up a device's memory."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.stages import Lowered, Wrapped
from jaxtyping import PyTree

from slicerl.devices.mesh import AnyMesh, by_rows, everywhere
from slicerl.kernels.choice import choose
from slicerl.learner import programs as learner
from slicerl.learner.packing import empty_microbatch
from slicerl.learner.sizes import LearnerSizes
from slicerl.learner.spec import LearnerSpec
from slicerl.sampler import programs as sampler
from slicerl.sampler.inputs import decode_state, prefill_batch
from slicerl.sampler.sizes import SamplerSizes
from slicerl.worker.job import Job

_KERNEL = re.compile(r'@tpu_custom_call.*?kernel_name = "(\w+)"')
_OUT_OF_MEMORY = re.compile(
    r"\(([\d.]+)([KMGT])\) exceeds available HBM|Used ([\d.]+)([KMGT]) of [\d.]+\w hbm"
)


class Program(NamedTuple):
    lowered: Lowered
    argument_bytes: int


@dataclass(frozen=True)
class Workload:
    """A worker's programs, and the bytes on each device that outlast a call."""

    programs: dict[str, Program]
    resident: dict[str, int]

    def kernels(self) -> list[str]:
        names = set()
        for program in self.programs.values():
            names.update(_KERNEL.findall(program.lowered.as_text()))
        return sorted(names)

    def working_bytes(self) -> int:
        """Compiles the programs. All their code stays loaded, and one runs at a time."""
        code = most = 0
        for lowered, argument_bytes in self.programs.values():
            try:
                memory: Any = lowered.compile().memory_analysis()
            except jax.errors.JaxRuntimeError as error:
                if (match := _OUT_OF_MEMORY.search(str(error))) is None:
                    raise
                number, unit = filter(None, match.groups())
                return int(float(number) * 1024 ** ("KMGT".index(unit) + 1)) - argument_bytes
            padding = max(0, memory.argument_size_in_bytes - argument_bytes)
            results = memory.output_size_in_bytes - memory.alias_size_in_bytes
            most = max(most, memory.temp_size_in_bytes + results + padding)
            code += memory.generated_code_size_in_bytes
        return most + code


def learner_workload(job: Job, sizes: LearnerSizes, mesh: AnyMesh) -> Workload:
    programs = learner.Programs(LearnerSpec.of(job), choose(job.config.model.kernels, mesh, "tpu"))
    weights = gradient = programs.trained
    batch = _placed(empty_microbatch(sizes.mesh.rows, max(sizes.lengths)), by_rows(mesh))
    number = jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere(mesh))
    lowered = {
        "accumulate": _lower(programs.accumulate, gradient, weights, programs.frozen, batch),
        "update": _lower(programs.update, weights, programs.moments, gradient, number, number),
    }
    # In float32 the weights themselves are published.
    snapshot_share = 0 if programs.dtype == jnp.float32 else programs.dtype.itemsize / 4
    resident = {
        "weights": _bytes(weights),
        "optimizer state": _bytes(programs.moments),
        "gradient sum": _bytes(gradient),
        "published snapshot": int(snapshot_share * _bytes(weights)),
        "base model" if job.lora else "KL reference": _bytes(programs.frozen),
    }
    return Workload(lowered, resident)


def sampler_workload(job: Job, sizes: SamplerSizes, mesh: AnyMesh) -> Workload:
    kernels = choose(job.config.model.kernels, mesh, "tpu")
    programs = sampler.Programs(sampler.SamplerSpec.of(job, sizes), kernels)
    weights = programs.base | programs.published
    caches = _placed(programs.new_caches.eval_shape(), programs.cache_sharding)
    batch = _placed(prefill_batch([], sizes), by_rows(mesh))
    state = _placed(decode_state([], sizes), by_rows(mesh))
    lowered = {
        "decode": _lower(programs.decode, weights, caches, state),
        "prefill": _lower(programs.prefill, weights, caches, batch, into_slot=False),
    }
    if job.max_turns > 1:
        later = _lower(programs.prefill, weights, caches, batch, into_slot=True)
        lowered["prefill of later turns"] = later
    resident = {
        "weights": _bytes(weights),
        "staged weights": _bytes(programs.published),
        "cache": _bytes(caches),
    }
    return Workload(lowered, resident)


def _lower(function: Wrapped, *arguments: PyTree, **static: bool) -> Program:
    traced = function.trace(*arguments, **static)
    return Program(traced.lower(lowering_platforms=("tpu",)), _bytes(arguments))


def _placed(tree: PyTree, sharding: NamedSharding) -> PyTree:
    return jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), tree
    )


def _bytes(tree: PyTree) -> int:
    total = 0
    for array in jax.tree.leaves(tree):
        total += math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
    return total
