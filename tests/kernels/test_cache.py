"""The TPU's kernels for the cache, interpreted and compared with the plain ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.tpu.cache import append_tokens, attend_live
from tests import engines

BLOCK = 128
# Simulates the TPU's memories and the copies between them, and fills what is not written with NaN.
LIKE_A_TPU = pltpu.InterpretParams(uninitialized_memory="nan")


@pytest.mark.parametrize(
    ("heads", "queries", "lengths", "dtype", "tolerance"),
    [
        (3, 3, [0, 1, 128, 0, 129, 384, 300, 0], "float32", 1e-5),
        (1, 4, [200, 0, 17], "bfloat16", 2e-2),
        (2, 600, [130], "float32", 1e-5),
        (1, 1, [0, 0], "float32", 0),
    ],
)
def test_the_kernel_matches_plain_attention_and_reads_no_dead_block(
    heads, queries, lengths, dtype, tolerance
):
    random = np.random.RandomState(0)
    lengths = np.array(lengths, np.int32)
    q = jnp.asarray(random.normal(0, 0.1, (len(lengths), heads, queries, 128)), dtype)
    cache = random.normal(size=(2, len(lengths), heads, 3 * BLOCK, 128))
    plain = functools.partial(engines.make_kernels("xla").cached_attention, block=1, tile_rows=1)
    expected = jax.jit(plain)(q, KVCache(*jnp.asarray(cache, dtype)), lengths)

    dead = (np.arange(3 * BLOCK) // BLOCK * BLOCK >= lengths[:, None])[:, None, :, None]
    poisoned = KVCache(*jnp.asarray(np.where(dead, np.nan, cache), dtype))
    kernel = functools.partial(attend_live, block=BLOCK, interpret=LIKE_A_TPU)
    for part, wanted in zip(jax.jit(kernel)(q, poisoned, lengths), expected, strict=True):
        np.testing.assert_allclose(
            part, wanted, atol=5 * tolerance, rtol=tolerance, equal_nan=False
        )


def test_appending_changes_one_token_of_each_live_row():
    random = np.random.RandomState(0)
    cache = KVCache(*jnp.asarray(random.normal(size=(2, 5, 3, 48, 128)), "bfloat16"))
    new = NewTokens(
        *jnp.asarray(random.normal(size=(2, 5, 3, 128)), "bfloat16"),
        offsets=np.array([0, 15, 16, 47, 48], np.int32),
        live=np.array([True, True, True, True, False]),
    )
    found = jax.jit(functools.partial(append_tokens, interpret=LIKE_A_TPU))(cache, new)
    np.testing.assert_array_equal(found, jax.jit(engines.make_kernels("xla").append)(cache, new))
