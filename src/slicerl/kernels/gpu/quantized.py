"""Matmuls with 8-bit weights on a GPU.

Few tokens wait for the weights, so a Triton kernel reads those in 8 bits and widens each tile. Many
tokens wait for arithmetic, which is twice as fast if they are in float8 too. That adds to the
sampler's gap and takes launches of its own, so only large layers do it, through cuBLAS. Tokens are
never rounded to int8, whose even steps lose too much beside a token's few large entries.
"""

import functools
from dataclasses import dataclass

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Shaped

from slicerl.devices.mesh import ROWS, AnyMesh, weight_sharding
from slicerl.kernels.gpu.gmm import Tile, load_tile, store_tile
from slicerl.kernels.quantization import DTYPES, Quantized, QuantizedLinear, quantize

# cuBLAS takes float8 only in multiples of this, and XLA would copy the weight to pad it.
_ALIGNMENT = 16
_FEW_TOKENS = Tile(32, 32, 256, warps=4, stages=4)
_MANY_TOKENS = Tile(128, 128, 64, warps=4, stages=3)


@dataclass(frozen=True)
class QuantizedMatmuls:
    """The sampler's linear layers and head, for one mesh."""

    mesh: AnyMesh
    interpret: bool
    few_tokens: Tile = _FEW_TOKENS
    """For batches no taller than it."""
    many_tokens: Tile = _MANY_TOKENS
    least_float8_tokens: int = 64
    least_float8_weights: int = 2**23
    """A chip rounds its tokens to float8 if it has so many of them, and so many weights."""

    def dense(self, linear: QuantizedLinear, x: hax.NamedArray) -> hax.NamedArray:
        """Applies a linear layer."""
        spec = weight_sharding(tuple(linear.weight.shape.items()), self.mesh, fsdp=False).spec
        # Only the first axis of the outputs, or of the inputs, is ever sharded.
        flat = P(spec[0], spec[linear.weight_scale.ndim])
        return linear.applied(functools.partial(self._sharded, spec=flat, dtype=x.dtype), x)

    def head(
        self, hidden: Float[Array, "slot embed"], weight: Quantized
    ) -> Float32[Array, "slot vocab"]:
        """Applies the language-model head."""
        axes = tuple(zip(("vocab", "embed"), weight.shape, strict=True))
        spec = weight_sharding(axes, self.mesh, fsdp=False).spec
        return self._sharded(hidden, weight, spec, np.dtype("float32"))

    def _sharded(
        self, x: Float[Array, "token inner"], weight: Quantized, spec: P, dtype: np.dtype
    ) -> Float[Array, "token out"]:
        """Multiplies by a weight whose sharding is `spec`. XLA sums the chips' parts."""
        out, inner = spec
        parts = jax.shard_map(
            lambda x, values, scale: self._on_chip(x, Quantized(values, scale), dtype)[None],
            mesh=self.mesh,
            in_specs=(P(ROWS, inner), spec, P(out)),
            out_specs=P(inner, ROWS, out),
            check_vma=False,
        )(x, weight.values, weight.scale)
        return jax.lax.reduce_sum(parts, [0])

    def _on_chip(
        self, x: Float[Array, "token inner"], weight: Quantized, dtype: np.dtype
    ) -> Float[Array, "token out"]:
        out, inner = weight.shape
        is_large = len(x) >= self.least_float8_tokens and out * inner >= self.least_float8_weights
        is_aligned = out % _ALIGNMENT == inner % _ALIGNMENT == 0
        if weight.values.dtype == DTYPES["float8"] and is_large and is_aligned:
            tokens = quantize(x, weight.values.dtype)
            product = jnp.einsum(
                "ti,oi->to", tokens.values, weight.values, preferred_element_type=dtype
            )
            return (product * tokens.scale[:, None] * weight.scale).astype(dtype)

        tile = self.few_tokens if len(x) <= self.few_tokens.height else self.many_tokens
        tile = tile.fitted(len(x), out, inner, x.itemsize)
        return pl.pallas_call(
            functools.partial(_widening_kernel, tile),
            name="widening_matmul",
            grid=(pl.cdiv(len(x), tile.height), pl.cdiv(out, tile.width)),
            out_shape=jax.ShapeDtypeStruct((len(x), out), dtype),
            compiler_params=tile.params,
            interpret=self.interpret,
        )(x, weight.values, weight.scale[None])


def _widening_kernel(
    tile: Tile,
    x: Float[Array, "token inner"],
    weight: Shaped[Array, "out inner"],
    scale: Float32[Array, "1 out"],
    result: Float[Array, "token out"],
) -> None:
    """Computes one tile of the result. The arguments are references to whole arrays."""
    rows = pl.ds(pl.program_id(0) * tile.height, tile.height)
    columns = pl.ds(pl.program_id(1) * tile.width, tile.width)

    def add(step: Array, total: Array) -> Array:
        terms = pl.ds(step * tile.depth, tile.depth)
        widened = load_tile(weight, columns, terms).astype(x.dtype)
        return total + triton.dot(load_tile(x, rows, terms), widened, trans_b=True)

    zeros = jnp.zeros((tile.height, tile.width), jnp.float32)
    total = jax.lax.fori_loop(0, pl.cdiv(x.shape[1], tile.depth), add, zeros)
    store_tile(result, total * load_tile(scale, pl.ds(0, 1), columns), rows, columns)
