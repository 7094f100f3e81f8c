import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slicerl.kernels.interface import MASK_VALUE
from slicerl.model.decoder import PolicyLogits
from slicerl.sampler.sampling import apply_top_k_top_p, sample


def samples(logits, count=1000, shards=1):
    seeds = np.stack([np.zeros(count), np.arange(count)], 1).astype(np.uint32)
    rows = jnp.broadcast_to(logits, (count, len(logits)))
    positions, greedy = np.zeros(count, np.int32), np.zeros(count, bool)
    found = jax.jit(sample, static_argnums=4)(rows, seeds, positions, greedy, shards)
    return map(np.asarray, found)


def through_head(values, temperature=1.0, real=None):
    to_logits = PolicyLogits(temperature, real or len(values), len(values))
    return to_logits(jnp.array(values), jnp.arange(len(values)))


def test_temperature_is_in_the_logprob():
    tokens, logprobs = samples(through_head([1.0, 0.0], 0.5))
    np.testing.assert_allclose(np.exp(logprobs[tokens == 0]), 0.8808, atol=1e-4)
    assert (tokens == 0).mean() == pytest.approx(0.881, abs=0.03)


def test_equal_logits_are_sampled_equally():
    tokens, _ = samples(jnp.zeros(4))
    np.testing.assert_allclose(np.bincount(tokens), 250, atol=45)


@pytest.mark.parametrize("shards", [1, 2])
def test_frequencies_are_right_across_blocks_of_the_vocabulary(shards):
    chances = {0: 0.1, 127: 0.2, 128: 0.3, 299: 0.4}
    logits = np.full(300, -200.0, np.float32)
    logits[list(chances)] = np.log(list(chances.values()))
    tokens, logprobs = samples(logits, 4000, shards)
    assert {token: (tokens == token).mean() for token in set(tokens.tolist())} == pytest.approx(
        chances, abs=0.025
    )
    np.testing.assert_allclose(logprobs, logits[tokens], atol=1e-5)


def test_a_padding_row_is_never_sampled_however_large_its_logit():
    tokens, logprobs = samples(through_head([0.0] * 15 + [50.0], real=10))
    assert set(tokens.tolist()) == set(range(10))
    np.testing.assert_allclose(np.exp(logprobs), 0.1, rtol=1e-5)


def test_top_k_then_top_p():
    logits = jnp.log(jnp.array([[0.1, 0.4, 0.2, 0.3]] * 4))
    kept = (
        apply_top_k_top_p(logits, jnp.array([4, 2, 4, 2]), jnp.array([1.0, 1.0, 0.75, 0.5]))
        > MASK_VALUE
    )
    assert kept.astype(int).tolist() == [[1, 1, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1], [0, 1, 0, 0]]


def test_the_limits_keep_what_a_sort_would():
    random = np.random.RandomState(0)
    scales = random.choice([1e-3, 1, 30], (300, 1))
    logits = scales * random.normal(size=(300, 50)) + random.choice([-9, 0, 9], (300, 1))
    logits = logits.astype(np.float32)
    logits[:, 45:] = MASK_VALUE
    top_k = random.choice([0, 1, 2, 7, 44, 48, 10**6], 300)
    top_p = random.choice([1e-9, 0.31, 0.93, 1], 300).astype(np.float32)
    found = np.asarray(jax.jit(apply_top_k_top_p)(logits, top_k, top_p))
    for row, k, p, limited in zip(logits, top_k, top_p, found, strict=True):
        likeliest = np.argsort(-row[:45])[: k or None]
        masses = np.exp(row[likeliest].astype(np.float64) - row.max())
        before = (masses.cumsum() - masses) / masses.sum()
        kept = likeliest[(before < p) | (p == 1)]
        assert set(np.flatnonzero(limited > MASK_VALUE)) == set(kept)
        np.testing.assert_array_equal(limited[kept], row[kept])
