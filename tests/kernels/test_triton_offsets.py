"""Offsets into large arrays in the GPU's kernels, which the interpreter does not compute."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.sharding import AbstractDevice, AbstractMesh

from slicerl.kernels.gpu.gmm import load_tile


@pytest.mark.parametrize(("gibibytes", "offsets"), [(2, "i32"), (3, "i64"), (5, "i64")])
def test_they_reach_the_end_of_an_array_in_8_bits(gibibytes, offsets, capsys):
    def kernel(page, pool, result):
        result[...] = load_tile(pool, page[0], pl.ds(0, 64), pl.ds(0, 128))

    page = jax.ShapeDtypeStruct((64, 128), jnp.int8)
    pool = jax.ShapeDtypeStruct((gibibytes * 2**30 // page.size, *page.shape), page.dtype)
    read = pl.pallas_call(kernel, page, compiler_params=triton.CompilerParams(), debug=True)
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice("NVIDIA H100", None, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(read).trace(jax.ShapeDtypeStruct((1,), jnp.int32), pool)
        traced.lower(lowering_platforms=("cuda",))
    additions = [line for line in capsys.readouterr().out.splitlines() if "tt.addptr" in line]
    assert f"tensor<64x128x{offsets}>" in additions[1]
