"""Lets each call of a CPU program work in the memory of the call before it.

XLA asks for a call's working memory as one aligned block. glibc often cannot fit that where the
last one was, so the heap grows by whole blocks. Arrays that a program returns, and is given back
as a donation, stay where they are.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, PyTree


class Recycling:
    """A jit of `function`, which returns its results and a list of its large intermediate arrays.

    A call gives the results alone, and uses up its first argument. All arrays are on the one
    device of `sharding`.
    """

    def __init__(
        self,
        function: Callable[..., tuple[PyTree, list[Array]]],
        sharding: Sharding,
        options: dict[str, str | int],
    ) -> None:
        self._traced = jax.jit(function)
        self._sharding = sharding
        self._compiled = jax.jit(
            lambda _spent, *arguments: self._traced(*arguments),
            donate_argnums=(0, 1),
            keep_unused=True,
            out_shardings=sharding,
            compiler_options=options,
        )
        self._spent: list[Array] = []

    def __call__(self, *arguments: PyTree) -> PyTree:
        spent, self._spent = self._spent, []
        _, wanted = self._traced.eval_shape(*arguments)
        if _kinds(spent) != _kinds(wanted):
            spent.clear()  # The old memory is freed before the new is taken.
            for shape, dtype in _kinds(wanted):
                spent.append(jax.device_put(np.empty(shape, dtype), self._sharding))
        results, self._spent = self._compiled(spent, *arguments)
        return results


def _kinds(arrays: Sequence[Array]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(array.shape, array.dtype) for array in arrays]
