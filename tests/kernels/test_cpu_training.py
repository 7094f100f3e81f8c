"""The seams between the CPU's tiles and bands, which tiny models are too small to have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slicerl.kernels.cpu import attention
from slicerl.kernels.cpu.head import Tiling, tiled_logprobs
from slicerl.kernels.interface import Targets
from slicerl.model.forward import PolicyLogits
from tests import engines
from tests.kernels.test_training import (
    assert_plain_attention,
    assert_same,
    masks_of,
    value_and_gradients,
)


def test_attention_in_several_bands_is_the_plain_one_with_its_gradients(monkeypatch):
    monkeypatch.setattr(attention, "_LEAST_BLOCK", 8)
    monkeypatch.setattr(attention, "_LEAST_CAUSAL_BAND", 16)
    monkeypatch.setattr(attention, "_PAIRS_IN_A_BAND", 2000)
    shapes = [*np.random.RandomState(0).randint(1, 17, (6, 5)), (30, 2, 2), (1, 31, 31)]
    until = jnp.asarray(masks_of(shapes, 3, 107)[0])
    assert [band.blocks for band in attention._bands(until, 31)] == [1, 1, 4, 5]
    attend = attention.blocked_attention(until, 31)
    assert_plain_attention(attend, until, kv_heads=2, group=3, size=4)


# The last slice overlaps the one before. With 30 real ids, it is also wholly excluded.
@pytest.mark.parametrize(("real_ids", "real_tokens"), [(70, 21), (30, 11)])
def test_tiles_give_the_whole_softmax_and_its_gradients(real_ids, real_tokens):
    random = np.random.RandomState(0)
    hidden = random.normal(size=(2, 21, 16)).astype(np.float32)
    weight = random.normal(0, 0.5, size=(70, 16)).astype(np.float32)
    ids = random.randint(real_ids, size=(2, 21))
    real = np.arange(21) < np.array([[3], [real_tokens]])
    to_logits = PolicyLogits(0.7, real_ids, 70)

    def results(head):
        def scores(hidden, weight):
            found = head(Targets(hidden, ids, real), weight, to_logits, with_entropy=True)
            return jax.tree.map(lambda array: jnp.where(real, array, 0), found)

        return value_and_gradients(scores, hidden, weight)

    tiled = functools.partial(tiled_logprobs, tiling=Tiling(ids=24, tokens=(8, 2)))
    assert_same(results(tiled), results(engines.make_kernels("xla").head_logprobs))


def test_the_heads_products_are_kept_only_for_a_backward_pass():
    hidden = jnp.zeros((1, 1024, 8))
    targets = Targets(hidden, jnp.zeros((1, 1024), int), jnp.ones((1, 1024), bool))
    weight = jnp.zeros((32768, 8))

    def logprobs(targets, weight):
        return tiled_logprobs(targets, weight, PolicyLogits(1, 32768, 32768), False, Tiling())

    memory = jax.jit(logprobs).lower(targets, weight).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1024 * 32768 * 4 / 4
