"""The CPU's kernels in C++, against NumPy in float64."""

import os
import platform
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slicerl.kernels.cpu import native
from slicerl.kernels.cpu.native import library
from slicerl.kernels.interface import Contexts
from tests import engines, tiny
from tests.sampler.test_engine import assert_true_logprobs, generate, prompt, request

DTYPES = ["float32", "bfloat16"]


@pytest.fixture(autouse=True)
def loaded():
    assert native.is_loaded()


def noise(random, dtype, *shape):
    """On the device, and the same values in float64."""
    array = jnp.asarray(random.normal(size=shape), dtype)
    return array, np.asarray(array).astype(np.float64)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("inner", "width"), [(1, 1), (7, 5), (16, 6), (83, 29), (576, 1001)])
def test_products_of_any_shape_are_right_and_each_token_has_its_own_bits(inner, width, dtype):
    random = np.random.RandomState(inner)
    sizes = np.int32([0, 1, 2, 3, 4, 5, 0, 13])
    x, exact_x = noise(random, dtype, sizes.sum() + 2, inner)
    weight, exact_weight = noise(random, dtype, len(sizes), width, inner)
    found = np.asarray(jax.jit(native.grouped_product)(x, weight, sizes))
    for token, group in enumerate(np.repeat(np.arange(len(sizes)), sizes)):
        wanted = exact_weight[group] @ exact_x[token]
        # With four lanes, each rounds 144 times, by up to 6e-8 of its sum.
        np.testing.assert_allclose(found[token], wanted, rtol=1e-6, atol=1e-6 * inner**0.5)
        alone = jax.jit(native.product)(x[token : token + 1], weight[group])
        np.testing.assert_array_equal(alone[0], found[token])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("group", "size", "page", "window"), [(1, 6, 16, None), (3, 64, 16, None), (9, 92, 5, 21)]
)
def test_attention_is_right_at_every_length_and_reads_no_other_key(
    group, size, page, window, dtype
):
    random = np.random.RandomState(size)
    lengths = np.arange(4 * page + 2, dtype=np.int32)
    pages = 1 + random.permutation(5 * len(lengths)).reshape(-1, 5).astype(np.int32)
    _, history = noise(random, dtype, len(lengths), 2, 2, 5 * page, size)
    is_seen = np.arange(5 * page) < lengths[:, None]
    is_seen &= np.arange(5 * page) >= lengths[:, None] - (window or np.inf)
    stored = np.where(is_seen[:, None, None, :, None], history, np.nan)
    cache = np.full((1 + pages.size, 2, 2, page, size), np.nan)
    cache[pages] = np.moveaxis(stored.reshape(-1, 2, 2, 5, page, size), 3, 1)
    q, exact_q = noise(random, dtype, len(lengths), 2, group, size)
    sinks = random.normal(5, 5, (2, group)).astype(np.float32) if window else None

    contexts = Contexts(pages, np.arange(len(lengths), dtype=np.int32), lengths)
    attend = jax.jit(native.paged_attention, static_argnums=3)
    found = attend(q, jnp.asarray(cache, dtype), contexts, window, sinks)
    weights = np.exp(exact_q @ history[:, :, 0].mT) * is_seen[:, None, None]
    sunk = 1e-300 if sinks is None else np.exp(sinks.astype(np.float64))[..., None]
    wanted = weights / (weights.sum(-1, keepdims=True) + sunk) @ history[:, :, 1]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_scores_far_apart_give_exact_zeros_and_a_nan_is_passed_on():
    cache = np.zeros((2, 1, 2, 16, 1), np.float32)
    cache[1, 0, :, :3, 0] = [[1, 0.5, -1], [2, 3, 4]]
    q = np.float32([1e4, -1e30, np.nan]).reshape(1, 1, 3, 1)
    contexts = Contexts(np.int32([[1]]), np.int32([0]), np.int32([3]))
    found = native.paged_attention(q, cache, contexts, None, None)
    np.testing.assert_array_equal(found.ravel(), [2, 4, np.nan])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="These are x86's instructions.")
@pytest.mark.parametrize("without", ["-mno-avx512f", "-mno-avx"])
def test_processors_with_narrower_vectors_get_the_same(without):
    command = [sys.executable, "-m", "pytest", "-n0", __file__, "-k", "not compiler"]
    subprocess.run(command, env=os.environ | {"CXX": f"c++ {without}"}, check=True)


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "no-such-compiler"), ("c++ -nostdinc", "atomic")]
)
def test_with_no_working_compiler_a_warning_says_so(compiler, cause, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert not library.is_loaded.__wrapped__()
    assert cause in caplog.text and "Install g++" in caplog.text
    assert not list(tmp_path.rglob("*.so"))


def test_with_no_compiler_sampling_is_still_right(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "is_loaded", lambda: False)
    monkeypatch.setattr(native, "_call", None)
    # Programs of these sizes were traced for no other test.
    job = engines.make_job(tiny.make_model(tmp_path, "qwen3_moe"), {"sampling.slots": 3})
    learner = engines.Learner(job)
    requests = [request(number, prompt(20, number), 5) for number in range(3)]
    replies, _ = generate(engines.make_sampler(job, learner.publish()), requests)
    assert_true_logprobs(job, learner.weights(), requests, replies)
