"""Each set's attention to the paged cache, against NumPy's. Pallas kernels are interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from slicerl.kernels.choice import SETS
from slicerl.kernels.interface import (
    ZERO_STATE,
    Contexts,
    DeltaFilters,
    DeltaInputs,
    DeltaState,
    NewTokens,
    StateIndices,
)
from slicerl.kernels.tpu import TpuKernels
from slicerl.kernels.tpu.paged_attention import append_tokens
from tests import engines
from tests.kernels.helpers import slow

# Simulates the TPU's memories and the copies between them, and fills what is not written with NaN.
LIKE_A_TPU = pltpu.InterpretParams(uninitialized_memory="nan")
HEADS, GROUP, PAGES, SHARED = 2, 3, 11, 9


class Case:
    """Sequences 0 to 2 share a prompt, of which 3 has the first page. Unused pages hold NaN."""

    def __init__(self, name, dtype="float32", window_pages=None):
        self.kernels = engines.make_kernels(name)
        self.page = self.kernels.shapes.min_page_tokens
        self.size = self.kernels.shapes.head_size(8)
        self.dtype = dtype
        self.random = np.random.RandomState(0)
        self.pages = 1 + self.random.permutation(5 * PAGES).reshape(5, PAGES).astype(np.int32)
        self.pages[1:3, :SHARED] = self.pages[0, :SHARED]
        self.pages[3, 0] = self.pages[0, 0]
        cache = self.random.normal(size=(1 + 5 * PAGES, HEADS, 2, self.page, self.size))
        cache[np.setdiff1d(np.arange(1, len(cache)), self.pages)] = np.nan
        self.cache = jnp.asarray(cache, dtype)
        self.window = window_pages and int(window_pages * self.page)
        self.sinks = self.random.normal(3, 2, (HEADS, GROUP)) if window_pages else None

    def queries(self, count):
        shape = (count, HEADS, GROUP, self.size)
        return jnp.asarray(self.random.normal(0, 2 / self.size**0.5, shape), self.dtype)

    def attending(self, make_metadata, *more):
        def attend(q, cache, contexts):
            metadata = make_metadata(contexts, self.page, *more, self.window)
            return self.kernels.paged_attention(q, cache, metadata, self.sinks)

        return attend

    def decoding(self):
        lengths = np.int32([SHARED * self.page + 1, 0, PAGES * self.page, self.page + 7, 0])
        lengths[4] = PAGES * self.page - 3
        contexts = Contexts(self.pages, np.arange(5, dtype=np.int32), lengths)
        shared = np.int32([SHARED, SHARED, SHARED, 1, 0])
        return (
            self.attending(self.kernels.decode_metadata, shared, SHARED),
            self.queries(5),
            contexts,
        )

    def prefilling(self):
        """One chunk crosses from a block into the next, and each from a tile into the next."""
        chunks = {4: range(8 * self.page - 30, 8 * self.page + 40), 2: range(1), 3: range(5, 70)}
        sequence = [number for number, positions in chunks.items() for _ in positions]
        lengths = [position + 1 for positions in chunks.values() for position in positions]
        contexts = Contexts(self.pages, np.int32([*sequence, 0, 0]), np.int32([*lengths, 0, 0]))
        return (
            self.attending(self.kernels.prefill_metadata),
            self.queries(len(lengths) + 2),
            contexts,
        )

    def check(self, attend, q, contexts):
        cache = np.array(self.cache, np.float32)
        if self.window:
            self.spoil_what_no_window_reaches(cache, contexts)
        found = np.asarray(jax.jit(attend)(q, jnp.asarray(cache, self.dtype), contexts))
        assert np.isfinite(found).all()
        whole = [np.concatenate(cache[pages], 2) for pages in contexts.pages]
        for token in np.flatnonzero(contexts.lengths):
            seen = whole[contexts.sequence[token]][:, :, : contexts.lengths[token]]
            seen = seen[:, :, -self.window :] if self.window else seen
            weights = np.exp(np.asarray(q, np.float32)[token] @ seen[:, 0].mT)
            sunk = 0 if self.sinks is None else np.exp(self.sinks)[..., None]
            expected = weights / (weights.sum(-1, keepdims=True) + sunk) @ seen[:, 1]
            tolerance = 1e-5 if self.dtype == "float32" else 2e-2
            np.testing.assert_allclose(found[token], expected, atol=tolerance)

    def spoil_what_no_window_reaches(self, cache, contexts):
        passed = set(range(1, len(cache)))
        for sequence, length in zip(contexts.sequence, contexts.lengths, strict=True):
            passed -= set(contexts.pages[sequence, max(0, length - self.window) // self.page :])
        assert passed & set(contexts.pages[4])
        cache[list(passed)] = np.nan


@pytest.mark.parametrize("phase", [Case.decoding, Case.prefilling])
@pytest.mark.parametrize("name", SETS)
def test_attention_matches_numpys_and_reads_no_other_page(name, phase):
    case = Case(name)
    case.check(*phase(case))


@pytest.mark.parametrize("phase", [Case.decoding, Case.prefilling])
@pytest.mark.parametrize(
    ("name", "window_pages"),
    [
        ("cpu", 1.3),
        *(slow(name, 1.3) for name in ("xla", "tpu", "gpu")),
        *(slow(name, size) for name in SETS for size in (0.2, 5)),
    ],
)
def test_a_window_with_sinks_reads_no_page_before_it(name, window_pages, phase):
    case = Case(name, window_pages=window_pages)
    case.check(*phase(case))


@pytest.mark.parametrize("phase", [Case.decoding, slow(Case.prefilling)])
def test_the_tpus_kernel_uses_no_memory_that_it_has_not_written(phase, monkeypatch):
    monkeypatch.setattr(TpuKernels, "interpret", LIKE_A_TPU)
    case = Case("tpu", "bfloat16")
    case.check(*phase(case))


@pytest.mark.parametrize("phase", [Case.decoding, Case.prefilling])
@pytest.mark.parametrize("window_pages", [None, slow(2)])
def test_the_gpus_kernel_lowers_for_cuda(phase, window_pages):
    case = Case("gpu", "bfloat16", window_pages)
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice("NVIDIA H100", None, "gpu"))
    case.kernels = SETS["gpu"](mesh, "gpu")
    attend, q, *rest = phase(case)
    arguments = jax.eval_shape(lambda: (q, case.cache, *rest))
    with jax.sharding.use_abstract_mesh(mesh):
        lowered = jax.jit(attend).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert "triton" in lowered.as_text()


def test_sequences_of_any_lengths_can_share_pages_on_a_cpu():
    case = Case("cpu")
    rows = case.random.randint(0, 5, 16)
    lengths = case.random.randint(0, PAGES * case.page, 16).astype(np.int32)
    contexts = Contexts(case.pages[rows], np.arange(16, dtype=np.int32), lengths)
    attend = case.attending(case.kernels.decode_metadata, np.zeros(16, np.int32), 0)
    case.check(attend, case.queries(16), contexts)


def test_the_cpus_attention_is_right_at_every_length():
    case = Case("cpu")
    lengths = np.arange(PAGES * case.page + 1, dtype=np.int32)
    contexts = Contexts(case.pages[[4] * len(lengths)], np.arange(len(lengths)), lengths)
    shared = np.clip((lengths - 1) // case.page, 0, 2)
    attend = case.attending(case.kernels.decode_metadata, shared, SHARED)
    case.check(attend, case.queries(len(lengths)), contexts)


def test_on_a_cpu_a_tokens_bits_depend_neither_on_its_slot_nor_on_its_neighbours():
    """The neighbours decide which of a token's work items share a turn of the loop."""
    case = Case("cpu")
    slots = np.arange(24, dtype=np.int32)
    rows = np.sort(case.random.randint(0, 5, 24))
    lengths = case.random.randint(SHARED * case.page + 1, PAGES * case.page, 24).astype(np.int32)
    shared = np.int32([SHARED, SHARED, SHARED, 1, 0])[rows]
    q = case.queries(24)

    @jax.jit
    def attend(q, pages, lengths, shared):
        contexts = Contexts(pages, slots, lengths)
        return case.attending(case.kernels.decode_metadata, shared, SHARED)(q, case.cache, contexts)

    together = np.asarray(attend(q, case.pages[rows], lengths, shared))
    for slot in slots:
        order = np.roll(slots, -slot)
        is_live = slots == 0
        alone = attend(
            q[order], case.pages[rows[order]], is_live * lengths[order], is_live * shared[order]
        )
        np.testing.assert_array_equal(alone[0], together[slot])


def test_on_a_cpu_scores_far_apart_give_exact_zeros_and_a_nan_is_passed_on():
    cache = np.zeros((2, 1, 2, 16, 1), np.float32)
    cache[1, 0, :, :3, 0] = [[1, 0.5, -1], [2, 3, 4]]
    q = np.float32([1e4, -1e7, np.nan]).reshape(1, 1, 3, 1)
    kernels = engines.make_kernels("cpu")

    @jax.jit
    def attend(q, cache, contexts):
        return kernels.paged_attention(q, cache, kernels.prefill_metadata(contexts, 16))

    found = attend(q, cache, Contexts(np.int32([[1]]), np.int32([0]), np.int32([3])))
    np.testing.assert_array_equal(found.ravel(), [2, 4, np.nan])


def test_appending_changes_one_token_of_each_page_that_is_named():
    random = np.random.RandomState(0)
    cache = jnp.asarray(random.normal(size=(6, 3, 2, 48, 128)), "bfloat16")
    entries = jnp.asarray(random.normal(size=(6, 3, 2, 128)), "bfloat16")
    new = NewTokens(entries, np.int32([4, 0, 1, 5, 2, 0]), np.int32([0, 0, 15, 16, 47, 0]))
    expected = np.array(cache)
    expected[new.pages, :, :, new.offsets] = entries
    on_a_tpu = functools.partial(append_tokens, interpret=LIKE_A_TPU)
    for append in on_a_tpu, engines.make_kernels("xla").append:
        np.testing.assert_array_equal(jax.jit(append)(cache, new)[1:], expected[1:])


@pytest.mark.parametrize("key_heads", [2, slow(16)])
def test_the_tpus_delta_step_forks_and_advances_states_in_their_pool(key_heads, monkeypatch):
    random = np.random.RandomState(0)

    def noise(*shape):
        return jnp.asarray(random.normal(size=shape), "float32")

    slots = (5, key_heads)
    gates = -abs(noise(*slots, 2)), jax.nn.sigmoid(noise(*slots, 2))
    inputs = DeltaInputs(noise(*slots, 128), noise(*slots, 128), noise(*slots, 2, 128), *gates)
    filters = DeltaFilters(*(noise(key_heads, *group, 128, 4) for group in ((), (), (2,))))
    pool = DeltaState(noise(7, key_heads, 3, 512), noise(7, key_heads, 2, 128, 128))
    pool = jax.tree.map(lambda array: array.at[0].set(np.nan), pool)
    # Two fork one state, one is idle, one goes on in its place and one begins.
    indices = StateIndices(np.int32([2, 2, ZERO_STATE, 4, ZERO_STATE]), np.int32([1, 6, 0, 4, 3]))
    monkeypatch.setattr(TpuKernels, "interpret", LIKE_A_TPU)
    found, expected = (
        jax.jit(engines.make_kernels(name).decoding_delta)(inputs, filters, pool, indices)
        for name in ("tpu", "xla")
    )
    for mine, plain in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(mine, plain, atol=1e-5, equal_nan=False)
