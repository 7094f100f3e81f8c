"""Lowers the engines' programs for a TPU on abstract values, and adds up a device's memory."""

import itertools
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
from slicerl.learner.packing import empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.learner.sizes import LearnerSizes, recorded_choices
from slicerl.sampler.inputs import decode_state, page_copies, prefill_batch
from slicerl.sampler.model_runner import ModelRunner, SamplerSpec
from slicerl.sampler.sizes import SamplerSizes
from slicerl.worker.job import Job

_KERNEL = re.compile(r'@tpu_custom_call.*?kernel_name = "(\w+)"')
_FUNCTION = re.compile(r"func\.func \w+ @(\w+?)(?:_\d+)?\(")
_OUT_OF_MEMORY = re.compile(
    r"\(([\d.]+)([KMGT])\) exceeds available HBM|Used ([\d.]+)([KMGT]) of [\d.]+\w hbm"
)


class Program(NamedTuple):
    """A lowered program, and the bytes of its arguments on each device."""

    lowered: Lowered
    argument_bytes: int


@dataclass(frozen=True)
class Workload:
    """A worker's programs, and the bytes on each device of the arrays that outlast a call."""

    programs: dict[str, Program]
    resident: dict[str, int]

    def kernels(self) -> list[str]:
        """Returns the names of the Pallas kernels in the lowered programs."""
        names: set[str] = set()
        for program in self.programs.values():
            _, *parts = _FUNCTION.split(program.lowered.as_text())
            for function, body in itertools.batched(parts, 2):
                # JAX calls both gmm and tgmm "kernel", so their functions' names are used.
                names.update(
                    function if name == "kernel" else name for name in _KERNEL.findall(body)
                )
        return sorted(names)

    def working_bytes(self) -> int:
        """Compiles the programs, and returns the bytes that they need beside the resident arrays.

        The code of all of them stays loaded, but only one has temporaries at a time.
        """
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
    """Lowers the learner's programs, and sizes the arrays that it keeps."""
    kernels = choose(job.config.model.kernels, mesh, "tpu")
    programs = LearnerPrograms(LearnerSpec.of(job), kernels, sizes.layout)
    weights = gradient = programs.trained
    choices = 0 if job.is_supervised else recorded_choices(job.architecture)
    empty = empty_microbatch(sizes.rows, max(sizes.lengths), choices)
    batch = _placed(programs.cut(empty), by_rows(mesh))
    number = jax.ShapeDtypeStruct((), jnp.float32, sharding=everywhere(mesh))
    lowered = {
        "accumulate": _lower(programs.accumulate, gradient, weights, programs.frozen, batch),
        "update": _lower(programs.update, weights, programs.moments, gradient, number, number),
    }
    # In float32 the weights themselves are published.
    snapshot_share = 0 if programs.dtype == jnp.float32 else programs.dtype.itemsize / 4
    resident = {
        "weights": _device_bytes(weights),
        "optimizer state": _device_bytes(programs.moments),
        "gradient sum": _device_bytes(gradient),
        "published snapshot": int(snapshot_share * _device_bytes(weights)),
        "base model" if job.lora else "KL reference": _device_bytes(programs.frozen),
    }
    return Workload(lowered, resident)


def sampler_workload(job: Job, sizes: SamplerSizes, mesh: AnyMesh) -> Workload:
    """Lowers the sampler's programs, and sizes the arrays that it keeps."""
    kernels = choose(job.config.model.kernels, mesh, "tpu")
    programs = ModelRunner(SamplerSpec.of(job, sizes), kernels)
    weights = programs.base | programs.published
    caches = _placed(programs.new_caches.eval_shape(), programs.cache_sharding)
    batch = _placed(prefill_batch([], sizes), by_rows(mesh))
    state = _placed(decode_state([], sizes.widths[-1], sizes), by_rows(mesh))
    copies = _placed(page_copies([], sizes), by_rows(mesh))
    lowered = {
        "decode": _lower(programs.decode, weights, caches, state),
        "prefill": _lower(programs.prefill, weights, caches, batch),
        "copy": _lower(programs.copy_pages, caches, copies),
    }
    resident = {"weights": _device_bytes(weights), "cache": _device_bytes(caches)}
    return Workload(lowered, resident)


def _lower(function: Wrapped, *arguments: PyTree) -> Program:
    traced = function.trace(*arguments)
    return Program(traced.lower(lowering_platforms=("tpu",)), _device_bytes(arguments))


def _placed(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Returns abstract arrays of the same shapes, with this sharding."""
    return jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), tree
    )


def _device_bytes(tree: PyTree) -> int:
    """Returns the bytes of one device's shards of these arrays."""
    total = 0
    for array in jax.tree.leaves(tree):
        total += math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
    return total
