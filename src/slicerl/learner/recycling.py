"""Lets each call of a CPU program work in the memory of the call before it.

XLA asks for a call's working memory as one aligned block. glibc often cannot fit that where the last one was, so the
heap grows by whole blocks. Arrays that a program returns, and is given back as a donation, stay where they are.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding


class Recycling:
    """A jit of `function`, which returns its results and a list of its large intermediate arrays.

    Calls give the results alone. All arrays are on the one device of `sharding`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        sharding: Sharding,
        donated: int,
        options: dict[str, Any],
    ) -> None:
        self._traced, self._sharding = jax.jit(function), sharding
        self._compiled = jax.jit(
            lambda _, *args: self._traced(*args),
            donate_argnums=(0, donated + 1),
            keep_unused=True,
            out_shardings=sharding,
            compiler_options=options,
        )
        self._spent: list[jax.Array] = []

    def __call__(self, *args: Any) -> Any:
        spent, self._spent = self._spent, []
        wanted = [(array.shape, array.dtype) for array in self._traced.eval_shape(*args)[1]]
        if [(array.shape, array.dtype) for array in spent] != wanted:
            spent.clear()
            spent += [jax.device_put(np.empty(*kind), self._sharding) for kind in wanted]
        results, self._spent = self._compiled(spent, *args)
        return results
