import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slicerl.model import head
from slicerl.sampler.sample import draw, keep_likeliest


def draws(logits, count=1000):
    seeds = np.stack([np.zeros(count), np.arange(count)], 1).astype(np.uint32)
    rows = jnp.broadcast_to(logits, (count, len(logits)))
    return map(
        np.asarray, jax.jit(draw)(rows, seeds, np.zeros(count, np.int32), np.zeros(count, bool))
    )


def through_head(values, temperature=1.0, real=None):
    return head.logits(
        jnp.ones((1, 1)), jnp.array(values)[:, None], temperature, real or len(values)
    )[0]


def test_temperature_is_in_the_logprob():
    tokens, logprobs = draws(through_head([1.0, 0.0], 0.5))
    np.testing.assert_allclose(np.exp(logprobs[tokens == 0]), 0.8808, atol=1e-4)
    assert (tokens == 0).mean() == pytest.approx(0.881, abs=0.03)


def test_equal_logits_are_drawn_equally():
    tokens, _ = draws(jnp.zeros(4))
    np.testing.assert_allclose(np.bincount(tokens), 250, atol=45)


def test_frequencies_are_right_across_blocks_of_the_vocabulary():
    chances = {0: 0.1, 127: 0.2, 128: 0.3, 299: 0.4}
    logits = np.full(300, -200.0, np.float32)
    logits[list(chances)] = np.log(list(chances.values()))
    tokens, logprobs = draws(logits, 4000)
    assert {token: (tokens == token).mean() for token in set(tokens.tolist())} == pytest.approx(
        chances, abs=0.025
    )
    np.testing.assert_allclose(logprobs, logits[tokens], atol=1e-5)


def test_a_padding_row_is_never_drawn_however_large_its_logit():
    tokens, logprobs = draws(through_head([0.0] * 15 + [50.0], real=10))
    assert set(tokens.tolist()) == set(range(10))
    np.testing.assert_allclose(np.exp(logprobs), 0.1, rtol=1e-5)


def test_top_k_then_top_p():
    logits = jnp.log(jnp.array([[0.1, 0.4, 0.2, 0.3]] * 4))
    kept = (
        keep_likeliest(logits, jnp.array([4, 2, 4, 2]), jnp.array([1.0, 1.0, 0.75, 0.5]))
        > head.EXCLUDED
    )
    assert kept.astype(int).tolist() == [[1, 1, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1], [0, 1, 0, 0]]
