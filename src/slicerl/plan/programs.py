"""Lowers the engines' programs on abstract values, and adds up a device's memory."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding
from jax.stages import Compiled, Lowered, Wrapped
from jaxtyping import PyTree

from slicerl.devices.mesh import AnyMesh, by_rows
from slicerl.kernels.choice import choose
from slicerl.learner.memory import recorded_choices
from slicerl.learner.packing import empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.learner.sizes import LearnerSizes
from slicerl.plan.target import compiler_options, device_of, lowering_platform
from slicerl.sampler.model_runner import ModelRunner, SamplerSpec
from slicerl.sampler.sizes import SamplerSizes
from slicerl.worker.job import Job

_KERNEL = re.compile(r'@tpu_custom_call.*?kernel_name = "(\w+)"')
_OUT_OF_MEMORY = re.compile(
    r"\(([\d.]+)([KMGT])\) exceeds available HBM|Used ([\d.]+)([KMGT]) of [\d.]+\w hbm"
)


@dataclass(frozen=True)
class Program:
    """A jitted function with abstract arguments. It is lowered and compiled when first asked."""

    function: Wrapped
    arguments: tuple[PyTree, ...]
    mesh: AnyMesh

    @functools.cached_property
    def lowered(self) -> Lowered:
        # Outside a `shard_map`, Pallas would take this host's own device for the target.
        only_device = AbstractMesh((), (), abstract_device=device_of(self.mesh))
        with jax.sharding.use_abstract_mesh(only_device):
            traced = self.function.trace(*self.arguments)
            return traced.lower(lowering_platforms=(lowering_platform(self.mesh),))

    @functools.cached_property
    def compiled(self) -> Compiled:
        return self.lowered.compile(compiler_options(self.mesh))

    def working_bytes(self) -> int:
        """Returns what a call needs on each device, beside its arguments and its code."""
        memory: Any = self.compiled.memory_analysis()
        padding = max(0, memory.argument_size_in_bytes - device_bytes(self.arguments))
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return memory.temp_size_in_bytes + results + padding


@dataclass(frozen=True)
class Workload:
    """A worker's programs, and the abstract arrays that outlast a call."""

    programs: dict[str, Program]
    arrays: dict[str, PyTree]

    @property
    def resident(self) -> dict[str, int]:
        """The bytes of `arrays` on each device."""
        return {name: device_bytes(tree) for name, tree in self.arrays.items()}

    def kernels(self) -> list[str]:
        """Returns the names of the Pallas kernels in the lowered programs."""
        texts = (program.lowered.as_text() for program in self.programs.values())
        return sorted({name for text in texts for name in _KERNEL.findall(text)})

    def working_bytes(self) -> int:
        """Compiles the programs, and returns the bytes that they need beside the resident arrays.

        The code of all of them stays loaded, but only one has temporaries at a time.
        """
        code = most = 0
        for program in self.programs.values():
            try:
                memory: Any = program.compiled.memory_analysis()
            except jax.errors.JaxRuntimeError as error:
                if (match := _OUT_OF_MEMORY.search(str(error))) is None:
                    raise
                number, unit = filter(None, match.groups())
                needed = int(float(number) * 1024 ** ("KMGT".index(unit) + 1))
                return needed - device_bytes(program.arguments)
            most = max(most, program.working_bytes())
            code += memory.generated_code_size_in_bytes
        return most + code


def learner_workload(job: Job, sizes: LearnerSizes, mesh: AnyMesh) -> Workload:
    """Lowers the learner's programs, and sizes the arrays that it keeps."""
    kernels = choose(job.config.model.kernels, mesh, device_of(mesh).platform)
    programs = LearnerPrograms(LearnerSpec.of(job), kernels, sizes.layout)
    choices = 0 if job.is_supervised else recorded_choices(job.architecture)
    empty = empty_microbatch(sizes.rows, max(sizes.lengths), choices)
    batch = _placed(programs.cut(empty), by_rows(mesh))
    calls = programs.calls(batch)
    calls.pop("cast", None)  # Its result is one of the resident arrays, and it needs no others.
    return _workload(calls, programs.resident(), mesh)


def sampler_workload(job: Job, sizes: SamplerSizes, mesh: AnyMesh) -> Workload:
    """Lowers the sampler's programs, and sizes the arrays that it keeps."""
    kernels = choose(job.config.model.kernels, mesh, device_of(mesh).platform)
    programs = ModelRunner(SamplerSpec.of(job, sizes), kernels)
    return _workload(programs.calls(), programs.resident(), mesh)


def _workload(
    calls: Mapping[str, tuple[Wrapped, tuple]], resident: dict[str, PyTree], mesh: AnyMesh
) -> Workload:
    return Workload({name: Program(*call, mesh) for name, call in calls.items()}, resident)


def _placed(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Returns abstract arrays of the same shapes, with this sharding."""
    return jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), tree
    )


def device_bytes(tree: PyTree) -> int:
    """Returns the bytes of one device's shards of these arrays."""
    total = 0
    for array in jax.tree.leaves(tree):
        total += math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
    return total
