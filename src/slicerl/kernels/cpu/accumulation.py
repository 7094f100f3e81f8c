"""`BufferReusingJit`, which puts each microbatch's activations where the last one's were."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, PyTree


class BufferReusingJit:
    """A jit of `function` whose large intermediate arrays reuse the memory of the call before.

    XLA asks for a call's working memory as one aligned block. glibc often cannot fit that where the
    last one was, so the heap grows by whole blocks. But arrays that a program returns, and is given
    back as a donation, stay where they are.

    So `function` returns its results and a list of its large intermediate arrays. A call returns
    the results alone, and donates its first argument. All arrays are on the device of `sharding`.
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
            lambda _buffers, *arguments: self._traced(*arguments),
            donate_argnums=(0, 1),
            keep_unused=True,
            out_shardings=sharding,
            compiler_options=options,
        )
        self._buffers: list[Array] = []

    def __call__(self, *arguments: PyTree) -> PyTree:
        buffers, self._buffers = self._buffers, []
        _, wanted = self._traced.eval_shape(*arguments)
        if _shapes_and_types(buffers) != _shapes_and_types(wanted):
            buffers.clear()  # The old memory is freed before the new is taken.
            for shape, dtype in _shapes_and_types(wanted):
                buffers.append(jax.device_put(np.empty(shape, dtype), self._sharding))
        results, self._buffers = self._compiled(buffers, *arguments)
        return results


def _shapes_and_types(arrays: Sequence[Array]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(array.shape, array.dtype) for array in arrays]
