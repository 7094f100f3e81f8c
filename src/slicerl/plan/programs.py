"""Lowers and compiles the programs that the engines run, on abstract values, and adds up a device's memory."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.stages import Lowered

from slicerl.devices.mesh import by_rows, everywhere
from slicerl.learner import programs as learner
from slicerl.learner.packing import Microbatch
from slicerl.learner.sizes import LearnerSizes
from slicerl.sampler import programs as sampler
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
        texts = (program.lowered.as_text() for program in self.programs.values())
        return sorted({name for text in texts for name in _KERNEL.findall(text)})

    def working_bytes(self) -> int:
        """What the programs need beyond the resident arrays. All their code stays loaded, and one runs at a time."""
        code = most = 0
        for lowered, arguments in self.programs.values():
            try:
                memory: Any = lowered.compile().memory_analysis()
            except jax.errors.JaxRuntimeError as error:
                if (match := _OUT_OF_MEMORY.search(str(error))) is None:
                    raise
                number, unit = filter(None, match.groups())
                return int(float(number) * 1024 ** ("KMGT".index(unit) + 1)) - arguments
            padding = max(0, memory.argument_size_in_bytes - arguments)
            results = memory.output_size_in_bytes - memory.alias_size_in_bytes
            most = max(most, memory.temp_size_in_bytes + results + padding)
            code += memory.generated_code_size_in_bytes
        return most + code


def learner_workload(job: Job, sizes: LearnerSizes, mesh: Mesh) -> Workload:
    programs = learner.Programs(job, sizes, mesh)
    trained, frozen, moments = programs.trained, programs.frozen, programs.moments
    batch = _placed(Microbatch.empty(sizes.mesh.rows, max(sizes.lengths)), by_rows(mesh))
    number = jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere(mesh))
    lowered = {
        "accumulate": _lower(programs.accumulate, trained, frozen, trained, batch),
        "update": _lower(programs.update, trained, moments, trained, number, number),
    }
    resident = {
        "weights": _bytes(trained),
        "optimizer state": _bytes(moments),
        "gradient sum": _bytes(trained),
        # In float32 the weights themselves are published.
        "published snapshot": 0
        if programs.dtype == jnp.float32
        else _bytes(trained) * programs.dtype.itemsize // 4,
        "base model" if job.lora else "KL reference": _bytes(frozen),
    }
    return Workload(lowered, resident)


def sampler_workload(job: Job, sizes: SamplerSizes, mesh: Mesh) -> Workload:
    programs = sampler.Programs(job, sizes, mesh)
    weights, caches = programs.weights, programs.new_caches.eval_shape()
    stretch, slots = _placed(
        (sampler.Stretch.idle(sizes), sampler.Slots.idle(sizes)), by_rows(mesh)
    )
    lowered = {
        "decode": _lower(programs.decode, weights, caches, slots),
        "prefill": _lower(programs.prefill, weights, caches, stretch, into_slot=False),
    }
    if job.max_turns > 1:
        lowered["prefill of later turns"] = _lower(
            programs.prefill, weights, caches, stretch, into_slot=True
        )
    published = [
        weights[name]
        for name, leaf in programs.skeleton.leaves.items()
        if leaf.is_adapter or not job.lora
    ]
    return Workload(
        lowered,
        {"weights": _bytes(weights), "staged weights": _bytes(published), "cache": _bytes(caches)},
    )


def _lower(function: Any, *arguments: Any, **static: Any) -> Program:
    return Program(function.lower(*arguments, **static), _bytes(arguments))


def _placed[T](tree: T, sharding: NamedSharding) -> T:
    return jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), tree
    )


def _bytes(tree: Any) -> int:
    return sum(
        math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in jax.tree.leaves(tree)
    )
