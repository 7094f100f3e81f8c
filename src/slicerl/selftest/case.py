"""`Case`: one kernel's work at a run's sizes, and how far its results may be from the true ones."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from slicerl.kernels.interface import Kernels

type Input = Any
"""A NumPy array in the place of a JAX array. It goes to the chip only when its case runs."""
type Results = tuple[dict[str, PyTree], PyTree]

BFLOAT16_TOLERANCE = 2.0**-6
"""Rounding to bfloat16 moves a number by up to 2**-8 of itself, and by 0.4 of that on average. This
is ten such errors in one direction. A kernel rounds a few times, and in either direction."""
FLOAT32_TOLERANCE = 2.0**-12
"""A chip's exponentials and logarithms are less exact than float32 itself, so this is generous.
A matmul that rounds its inputs to bfloat16 is ten times as far off."""
FLOAT8_TOLERANCE = 2.0**-4
"""For a matmul that rounds its tokens to float8, once. That moves them by 0.4 of this."""

# The count is a prime, so the rows of no array repeat with a short period.
_RANDOM_NUMBERS = 1_000_003


@dataclass(frozen=True, kw_only=True)
class Case:
    """A call of one kernel on one chip."""

    kernel: str
    sizes: str
    """All that sets this case apart from others of its kernel, in words."""
    draw: Callable[["Random"], tuple[PyTree, PyTree]]
    """Returns the inputs, and the state that the kernel updates in place, as NumPy arrays."""
    run: Callable[[Kernels, PyTree, PyTree], Results]
    """Returns the results by name, with zeros where they are undefined, and the new state."""
    stored: Callable[[PyTree], dict[str, PyTree]] = lambda _: {}
    """Returns those parts of a state that are defined, by name."""
    least_tolerance: float = 0
    slack: float = 1
    """A factor on the tolerance, for a kernel that rounds many times in a row."""
    flops: float
    bytes: float
    """The least arithmetic and the least memory traffic that the call takes."""
    plain_bytes: float
    """An estimate of the working memory that the plain kernel would take in the run itself."""

    def tolerance(self, dtype: np.dtype) -> float:
        """Returns the largest relative error of a result, if the model computes in `dtype`."""
        usual = FLOAT32_TOLERANCE if dtype == np.float32 else BFLOAT16_TOLERANCE
        return max(self.slack * usual, self.least_tolerance)


class Random:
    """Draws a case's inputs, which are the same on every host and in every run."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._generator = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1, dtype: DTypeLike | None = None) -> Input:
        """Returns an array in the model's type, unless another is given."""
        size = math.prod(shape)
        numbers = np.roll(_normal_numbers(), self.between(0, _RANDOM_NUMBERS))[:size] * scale
        if dtype is not None and jnp.issubdtype(dtype, jnp.integer):
            numbers = numbers.clip(-127, 127)
        return np.resize(numbers.astype(self.dtype if dtype is None else dtype), shape)

    def uniform(self, low: float, high: float, *shape: int) -> Input:
        return self._generator.uniform(low, high, shape).astype(np.float32)

    def integers(self, stop: int, *shape: int) -> Input:
        return self._generator.integers(stop, size=shape, dtype=np.int32)

    def between(self, least: int, most: int) -> int:
        return int(self._generator.integers(least, max(least, most), endpoint=True))

    def in_8_bits(self, *shape: int, scale: float, dtype: DTypeLike) -> tuple[Input, Input]:
        """Returns 8-bit values, and a scale for each row that brings them to about `scale`."""
        scales = self.uniform(0.7, 1.3, *shape[:-1]) * np.float32(scale / 40)
        return self.normal(*shape, scale=40, dtype=dtype), scales


@functools.cache
def _normal_numbers() -> np.ndarray:
    """Returns the numbers that large arrays repeat, since drawing all of theirs would take long."""
    return np.random.default_rng(0).standard_normal(_RANDOM_NUMBERS, np.float32)
