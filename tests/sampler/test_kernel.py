"""The sampler's TPU path, interpreted on the CPU and compared with the plain one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from slicerl.devices.hardware import GIB, Hardware
from slicerl.sampler import engine, programs
from slicerl.sampler.attention import Rows, attend_masked
from slicerl.sampler.kernel import append, attend_live
from tests import engines
from tests.engines import generate, prompt, request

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
    random, lengths = np.random.RandomState(0), np.array(lengths, np.int32)
    q = jnp.asarray(random.normal(0, 0.1, (len(lengths), heads, queries, 128)), dtype)
    cache = random.normal(size=(2, len(lengths), heads, 3 * BLOCK, 128))
    token = np.arange(3 * BLOCK)
    expected = jax.jit(attend_masked)(
        q, Rows(*jnp.asarray(cache, dtype)), token < lengths[:, None, None, None]
    )

    dead = (token // BLOCK * BLOCK >= lengths[:, None])[:, None, :, None]
    poisoned = Rows(*jnp.asarray(np.where(dead, np.nan, cache), dtype))
    found = jax.jit(functools.partial(attend_live, block=BLOCK, interpret=LIKE_A_TPU))(
        q, poisoned, lengths
    )
    for part, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            part, wanted, atol=5 * tolerance, rtol=tolerance, equal_nan=False
        )


def test_appending_changes_one_token_of_each_live_row():
    random = np.random.RandomState(0)
    rows = Rows(*jnp.asarray(random.normal(size=(2, 5, 3, 48, 128)), "bfloat16"))
    k, v = jnp.asarray(random.normal(size=(2, 5, 3, 128)), "bfloat16")
    offsets, live = (
        np.array([0, 15, 16, 47, 48], np.int32),
        np.array([True, True, True, True, False]),
    )
    found = jax.jit(functools.partial(append, interpret=LIKE_A_TPU))(rows, offsets, live, k, v)
    np.testing.assert_array_equal(
        found, jax.jit(Rows.write)(rows, np.arange(5), offsets, live, k, v)
    )


@pytest.mark.slow
def test_a_sampler_on_the_tpu_path_gives_true_logprobs_over_two_turns(model, monkeypatch):
    job = engines.make_job(model, {"sampling.slots": 6, "sampling.tensor_parallel": 2}, turns=2)
    learner = engines.make_learner(job)
    monkeypatch.setattr(engine, "describe", lambda devices: Hardware("tpu", len(devices), 16 * GIB))
    monkeypatch.setattr(programs, "platform_of", lambda _: "tpu")
    monkeypatch.setattr(programs, "attend_live", functools.partial(attend_live, interpret=True))
    monkeypatch.setattr(programs, "append", functools.partial(append, interpret=True))
    sampler = engines.make_sampler(job, engines.publish(learner), devices=4)

    first = [request(n, prompt(1 + 50 * (n // 2), n // 2), may_continue=True) for n in range(5)]
    said, _ = generate(sampler, first)
    second = [
        request(r.episode, [*r.tokens, *said[r.episode].tokens, *prompt(30)], shared=r.shared)
        for r in first
    ]
    weights = engines.published_weights(learner)
    for requests, replies in (first, said), (second, generate(sampler, second)[0]):
        for asked in requests:
            reply = replies[asked.episode]
            expected = engines.expected_logprobs(job, weights, asked.tokens, reply.tokens)
            np.testing.assert_allclose(reply.logprobs, expected, atol=2e-5)
