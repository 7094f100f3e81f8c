"""Runs a case on one chip, and measures the kernel's error and its time."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, PyTree

from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import AXES, everywhere
from slicerl.kernels.interface import Kernels
from slicerl.selftest.case import Case, Random
from slicerl.selftest.plain import reference, with_plain

PIECE_FACTOR = 8
"""How many times the tolerance the worst piece of a result may be off by."""
_PIECE = 128
"""The numbers in a piece. One wrong token would vanish in the error of a whole array."""
_MOST_ALLOWANCE = 4
_THREADS = 8
_TIMED_SECONDS = 0.03
_MOST_QUEUED_CALLS = 50
_MESSAGE_CHARACTERS = 600


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What one kernel did with a case. Errors are relative, and those of the worst result."""

    error: float | None = None
    piece_error: float | None = None
    worst: str = ""
    """The name of that result."""
    seconds: float | None = None
    fault: str = ""
    """Why the kernel has no results."""
    unchecked: str = ""
    """Why its results could not be compared."""

    @property
    def deviation(self) -> float:
        """The least tolerance that it meets."""
        if self.error is None or self.piece_error is None:
            return math.inf if self.fault else 0
        return max(self.error, self.piece_error / PIECE_FACTOR)


@dataclass(frozen=True)
class Finding:
    """Whether a kernel can be trusted with a case."""

    case: Case
    tolerance: float
    own: Measurement
    plain: Measurement | None = None
    """The plain kernel's, in the model's type. It is measured only if the set's own is in doubt."""

    @property
    def ok(self) -> bool:
        return self.own.deviation <= self.tolerance

    @property
    def problem(self) -> str:
        """What is wrong, as the end of a sentence about the kernel."""
        own = self.own
        if own.unchecked:
            return f"could not be checked, since the plain one {own.unchecked}"
        if own.fault or self.ok:
            return own.fault
        return (
            f"disagrees with the plain one: its {own.worst} is off by {own.error:.2g}, and by "
            f"{own.piece_error:.2g} in one place, where {self.tolerance:.2g} and "
            f"{PIECE_FACTOR * self.tolerance:.2g} are allowed"
        )


class Trial:
    """A case with its inputs, on this host's first chip of the kernels' mesh."""

    def __init__(
        self, case: Case, kernels: Kernels, dtype: np.dtype, options: dict[str, Any]
    ) -> None:
        chip = np.array(kernels.mesh.local_devices[:1]).reshape(MeshShape(1, 1, 1))
        mesh = jax.sharding.Mesh(chip, AXES)
        self.case = case
        self.kernels = dataclasses.replace(kernels, mesh=mesh, expert_parallel=1)
        self._dtype = dtype
        self._options = options
        self._sharding = everywhere(mesh)
        self._inputs, self._state = case.draw(Random(dtype))
        self._programs: dict[Kernels, Any] = {}
        """Each set's compiled program, or why it has none."""
        self._judge: Any = None

    def compile(self, kernels: Kernels) -> Any:
        """Returns the case's program for some kernels, or a text that says why there is none."""
        if kernels not in self._programs:
            run = kernels.in_precision(self._dtype, functools.partial(self.case.run, kernels))
            self._programs[kernels] = self._compiled(run, self._inputs, self._state, donated=(1,))
        program = self._programs[kernels]
        if self._judge is None and not isinstance(program, str):
            judge = kernels.in_precision(np.dtype(np.float32), self._errors)
            self._judge = self._compiled(judge, self._inputs, self._state, program.out_info)
        return program

    def finding(self) -> Finding:
        tolerance = self.case.tolerance(self._dtype)
        own = self.measure(self.kernels)
        if own.deviation <= tolerance:
            return Finding(self.case, tolerance, own)
        plain = self.measure(with_plain(self.kernels, [self.case.kernel]))
        # If the type itself takes the plain kernel near the tolerance, no kernel is at fault.
        if plain.deviation <= _MOST_ALLOWANCE * tolerance:
            tolerance = min(max(tolerance, 2 * plain.deviation), _MOST_ALLOWANCE * tolerance)
        return Finding(self.case, tolerance, own, plain)

    def measure(self, kernels: Kernels) -> Measurement:
        program = self.compile(kernels)
        if isinstance(program, str):
            return Measurement(fault=program)
        try:
            inputs, state = jax.device_put((self._inputs, self._state), self._sharding)
            found = jax.block_until_ready(program(inputs, jax.tree.map(jnp.copy, state)))
        except Exception as error:
            return Measurement(fault=f"does not run ({_brief(error)})")
        compared = self._compared(inputs, state, found)
        return dataclasses.replace(compared, seconds=seconds_of(program, inputs, found[1]))

    def _compared(self, inputs: PyTree, state: PyTree, found: PyTree) -> Measurement:
        if isinstance(self._judge, str):
            return Measurement(unchecked=self._judge)
        try:
            errors = jax.device_get(self._judge(inputs, state, found))
        except Exception as error:
            return Measurement(unchecked=f"does not run ({_brief(error)})")
        each = [
            Measurement(error=float(whole), piece_error=float(piece), worst=name)
            for name, (whole, piece) in errors.items()
        ]
        return max(each, key=lambda one: one.deviation)

    def _errors(self, inputs: PyTree, state: PyTree, found: PyTree) -> dict[str, Array]:
        """Computes the case with the plain kernels in float32, and returns each result's errors."""

        def widened(array: Array) -> Array:
            return array.astype(jnp.float32) if array.dtype == self._dtype else array

        true = self.case.run(reference(self.kernels), *jax.tree.map(widened, (inputs, state)))
        found, wanted = (results | self.case.stored(state) for results, state in (found, true))
        errors = {}
        for name in wanted:
            if each := jax.tree.leaves(jax.tree.map(_relative_errors, found[name], wanted[name])):
                errors[name] = jnp.stack(each).max(0)
        return errors

    def _compiled(self, function: Any, *arguments: PyTree, donated: tuple[int, ...] = ()) -> Any:
        def abstract(array: np.ndarray) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
            return jax.ShapeDtypeStruct(array.shape, dtype, sharding=self._sharding)

        jitted = jax.jit(
            function,
            donate_argnums=donated,
            out_shardings=self._sharding,
            compiler_options=self._options,
        )
        try:
            return jitted.lower(*jax.tree.map(abstract, arguments)).compile()
        except Exception as error:
            return f"does not compile ({_brief(error)})"


def trials(
    cases: Sequence[Case], kernels: Kernels, dtype: np.dtype, options: dict[str, Any]
) -> Iterator[Trial]:
    """Compiles the cases side by side, and yields their trials in order."""

    def compiled(case: Case) -> Trial:
        trial = Trial(case, kernels, dtype, options)
        trial.compile(trial.kernels)
        return trial

    with ThreadPoolExecutor(_THREADS, "slicerl-selftest") as pool:
        # The timing waits for all of them, since tracing would hold up the calls.
        ready = list(pool.map(compiled, cases))
    while ready:
        yield ready.pop(0)


def seconds_of(program: Any, inputs: PyTree, state: PyTree) -> float:
    """Returns the time of one call of a program that returns results and its next state."""

    def timed(calls: int) -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(calls):
            results, state = program(inputs, state)
        jax.block_until_ready((results, state))
        return (time.perf_counter() - began) / calls

    once = timed(1)
    if once > 10 * _TIMED_SECONDS:
        return once
    calls = min(math.ceil(_TIMED_SECONDS / once), _MOST_QUEUED_CALLS)
    return statistics.median(timed(calls) for _ in range(3))


def _relative_errors(found: Array, wanted: Array) -> Float32[Array, "2"]:
    """Returns the error of a whole array, and of its worst piece. NaN is an infinite error.

    A piece is measured against its own size, or a usual piece's if it is smaller than that.
    """

    def squares(array: Array) -> Array:
        padded = jnp.pad(array.ravel(), (0, -array.size % _PIECE))
        return jnp.square(padded).reshape(-1, _PIECE).sum(1)

    wanted = wanted.astype(jnp.float32)
    errors, sizes = squares(found.astype(jnp.float32) - wanted), squares(wanted)
    usual = jnp.maximum(sizes.sum() / jnp.maximum((sizes > 0).sum(), 1), 1e-30)
    whole = errors.sum() / jnp.maximum(sizes.sum(), usual)
    both = jnp.sqrt(jnp.stack([whole, (errors / jnp.maximum(sizes, usual)).max()]))
    return jnp.where(jnp.isfinite(whole), both, jnp.inf)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MESSAGE_CHARACTERS]
