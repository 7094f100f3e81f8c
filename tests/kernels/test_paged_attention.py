"""Each set's attention to the paged cache, against NumPy's. Pallas kernels are interpreted."""

import functools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from slicerl.devices.hardware import SliceType
from slicerl.errors import InputError
from slicerl.kernels.attention_metadata import Contexts
from slicerl.kernels.choice import SETS
from slicerl.kernels.gpu import paged_attention as gpu
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.quantization import DTYPES
from slicerl.kernels.tpu import TpuKernels
from slicerl.kernels.tpu import paged_attention as tpu
from slicerl.plan.bounds import attention_steps
from slicerl.preflight.check import job_from_config_json
from slicerl.sampler.sizes import sampler_sizes
from tests import engines
from tests.kernels.helpers import slow
from tests.plan.cases import QWEN3_8B

# Simulates the TPU's cores, memories and copies, and fills what is not written with NaN.
LIKE_A_TPU = pltpu.InterpretParams(
    uninitialized_memory="nan", num_cores_or_threads=2, detect_races=True
)
HEADS, GROUP, PAGES, SHARED = 2, 3, 11, 9


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Gives these short sequences several rounds on a TPU, and several parts on a GPU."""
    for name in "TPU_DECODING", "TPU_PREFILL":
        blocks = getattr(tpu, name)._replace(fetch_bytes=2**20, unrolled_heads=4)
        monkeypatch.setattr(tpu, name, blocks)
    monkeypatch.setattr(gpu, "DECODING", gpu.DECODING._replace(part_keys=128, programs=4))


class Case:
    """Sequences 0 to 2 share a prompt, of which 3 has the first page. Unused pages hold NaN."""

    def __init__(self, name, dtype="float32", window_pages=None, bits=None, head_dim=8):
        self.kernels = engines.make_kernels(name)
        self.page = self.kernels.shapes.min_page_tokens
        self.dtype, self.bits, self.head_dim = dtype, bits, head_dim
        self.random = np.random.RandomState(0)
        self.pages = 1 + self.random.permutation(5 * PAGES).reshape(5, PAGES).astype(np.int32)
        self.pages[1:3, :SHARED] = self.pages[0, :SHARED]
        self.pages[3, 0] = self.pages[0, 0]
        self.window = window_pages and int(window_pages * self.page)
        self.sinks = np.float32(self.random.normal(3, 2, (HEADS, GROUP))) if window_pages else None

    def contexts(self, sequence, lengths, shared=None, pages=None):
        pages = self.pages if pages is None else pages
        rows = pages, np.int32(sequence), np.int32(lengths)
        shared = None if shared is None else np.int32(shared)
        return Contexts(*rows, self.page, GROUP, self.window, shared, SHARED)

    def decoding(self):
        lengths = [SHARED * self.page + 1, 0, PAGES * self.page, self.page + 7, 10 * self.page - 3]
        return self.contexts(range(5), lengths, [SHARED, SHARED, SHARED, 1, 0])

    def decoding_together(self):
        lengths = [SHARED * self.page + 1, 10.6 * self.page, PAGES * self.page, 0, 1]
        return self.contexts(range(5), lengths, [SHARED, SHARED, SHARED, 1, 0])

    def prefilling(self):
        """Chunks cross pages and tiles. After padding, the last goes on in the first's page."""
        chunks = [
            (4, range(8 * self.page - 30, 8 * self.page + 40)),
            (2, range(1)),
            (3, range(5, 70)),
            (0, [-1, -1]),
            (4, range(8 * self.page + 40, 8 * self.page + 43)),
        ]
        sequence = [number for number, positions in chunks for _ in positions]
        return self.contexts(sequence, [at + 1 for _, positions in chunks for at in positions])

    def new_tokens(self, count):
        def noise(scale, *group):
            shape = (count, HEADS, *group, self.head_dim)
            return jnp.asarray(self.random.normal(0, scale, shape), self.dtype)

        return NewTokens(noise(2 / self.head_dim**0.5, GROUP), noise(1), noise(1))

    def cache(self, contexts):
        """Returns a cache with NaN in each page that no token of the batch sees."""
        shape = (1 + 5 * PAGES, HEADS, 2, self.page)
        entries = np.zeros((*shape, self.kernels.shapes.cache_head_size(self.head_dim)), np.float32)
        entries[..., : self.head_dim] = self.random.normal(size=(*shape, self.head_dim))
        unseen = set(range(1, len(entries)))
        for sequence, length in zip(contexts.sequence, contexts.lengths, strict=True):
            first = max(0, length - (self.window or length)) // self.page
            unseen -= set(contexts.pages[sequence, first : None if length else 0])
        if not self.bits:
            entries[list(unseen)] = np.nan
            return KVCache(self.laid_out(entries, self.dtype), None)
        scales = np.float32(self.random.uniform(0.03, 0.06, shape))
        scales[list(unseen)] = np.nan
        return KVCache(self.laid_out(20 * entries, DTYPES[self.bits]), jnp.asarray(scales))

    def laid_out(self, entries, dtype):
        if entries.shape[-1] < (self.kernels.shapes.min_head_size or 0):
            entries = np.concatenate(np.split(entries, 2, 2), -1)
        return jnp.asarray(entries, dtype)

    def attend(self, new, cache, contexts):
        metadata = self.kernels.attention_metadata(contexts)
        return self.kernels.paged_attention(new, cache, metadata, self.sinks)

    def check(self, contexts):
        new, cache = self.new_tokens(len(contexts.lengths)), self.cache(contexts)
        found, after = jax.jit(self.attend)(new, cache, contexts)
        assert found.dtype == self.dtype
        found, held = np.float32(found), self.widened(after)
        assert np.isfinite(found).all()
        self.check_stored(held, self.widened(cache), new, contexts)
        whole = [np.concatenate(held[pages], 2) for pages in contexts.pages]
        for token in np.flatnonzero(contexts.lengths):
            seen = whole[contexts.sequence[token]][:, :, : contexts.lengths[token]]
            seen = seen[:, :, -self.window :] if self.window else seen
            weights = np.exp(np.float32(new.q)[token] @ seen[:, 0].mT)
            sunk = 0 if self.sinks is None else np.exp(self.sinks)[..., None]
            expected = weights / (weights.sum(-1, keepdims=True) + sunk) @ seen[:, 1]
            tolerance = 1e-5 if self.dtype == "float32" else 2e-2
            np.testing.assert_allclose(found[token], expected, atol=tolerance)

    def widened(self, cache):
        sides = np.split(np.array(cache.entries, np.float32), 2 // cache.sides, -1)
        entries = np.concatenate(sides, 2)[..., : self.head_dim]
        return entries if cache.scales is None else entries * np.array(cache.scales)[..., None]

    def check_stored(self, held, expected, new, contexts):
        """Each token is stored, within half a step of 8 bits, and nothing else has changed."""
        vectors = np.stack([np.float32(new.k), np.float32(new.v)], 2)
        step = {None: 0, "int8": 1 / 127, "float8": 1 / 14}[self.bits]
        for token in np.flatnonzero(contexts.lengths):
            number, offset = divmod(contexts.lengths[token] - 1, self.page)
            at = contexts.pages[contexts.sequence[token], number], ..., offset, slice(None)
            allowed = 0.501 * step * abs(vectors[token]).max(-1, keepdims=True)
            assert (abs(held[at] - vectors[token]) <= allowed).all()
            expected[at] = held[at]
        np.testing.assert_array_equal(held[1:], expected[1:])


PHASES = [Case.decoding, Case.prefilling]


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", SETS)
def test_attention_matches_numpys_and_touches_no_other_page(name, phase):
    case = Case(name)
    case.check(phase(case))


@pytest.mark.parametrize("phase", [Case.decoding_together, slow(Case.prefilling)])
@pytest.mark.parametrize(
    ("name", "bits"), [*((name, "int8") for name in SETS), *(slow(name, "float8") for name in SETS)]
)
def test_a_cache_in_8_bits_holds_each_token_rounded_once(name, bits, phase):
    case = Case(name, bits=bits)
    case.check(phase(case))


@pytest.mark.parametrize("phase", PHASES)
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
    case.check(phase(case))


@pytest.mark.slow
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", SETS)
def test_attention_in_bfloat16(name, phase):
    case = Case(name, "bfloat16", window_pages=5)
    case.check(phase(case))


@pytest.mark.slow
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", ["tpu", "gpu"])
def test_large_heads_and_pages(name, phase):
    case = Case(name, head_dim=192)
    case.page = 256
    case.check(phase(case))


@pytest.mark.parametrize("phase", [Case.decoding_together, slow(Case.prefilling)])
@pytest.mark.parametrize("bits", [None, slow("int8")])
def test_the_tpus_kernel_waits_for_its_copies(phase, bits, monkeypatch, capfd):
    monkeypatch.setattr(TpuKernels, "interpret", LIKE_A_TPU)
    case = Case("tpu", "bfloat16", bits=bits, head_dim=128)
    case.check(phase(case))
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize("name", ["cpu", slow("tpu"), slow("gpu")])
def test_a_tokens_bits_depend_neither_on_its_slot_nor_on_its_neighbours(name):
    """The neighbours decide which pages share a turn of a loop, and who reads a prompt."""
    case = Case(name)
    slots = np.arange(11)
    rows = np.sort(case.random.randint(0, 5, 11))
    pages = case.pages[rows]
    lengths = case.random.randint(10 * case.page + 1, PAGES * case.page, 11)
    shared = np.int32([SHARED, SHARED, SHARED, 1, 0])[rows]
    # Each slot writes to a page of its own.
    pages[:, -1] = [*case.pages[:, -1], *case.pages[1:, -2], *case.pages[4, :2]]
    pages[:, :-1] = np.where(np.isin(pages[:, :-1], pages[:, -1]), pages[0, 0], pages[:, :-1])
    contexts = case.contexts(slots, lengths, shared, pages)
    new, cache = case.new_tokens(11), case.cache(contexts)
    attend = jax.jit(case.attend)
    together, _ = attend(new, cache, contexts)
    for slot in slots:
        order = np.roll(slots, -slot)
        alone = case.contexts(slots, (slots == 0) * lengths[order], shared[order], pages[order])
        found, _ = attend(NewTokens(*(array[order] for array in new)), cache, alone)
        np.testing.assert_array_equal(found[0], together[slot])


@pytest.mark.parametrize("name", ["cpu", slow("tpu"), slow("gpu")])
def test_a_prefilled_tokens_bits_do_not_depend_on_where_its_chunk_begins(name):
    case = Case(name, window_pages=5)
    lengths = np.arange(8 * case.page - 20, 8 * case.page + 20)
    contexts = case.contexts([4] * 40, lengths)
    new, attend = case.new_tokens(40), jax.jit(case.attend)
    whole, cache = attend(new, case.cache(contexts), contexts)
    later = case.contexts([4] * 40, np.append(lengths[25:], [0] * 25))
    found, _ = attend(NewTokens(*(jnp.roll(array, -25, 0) for array in new)), cache, later)
    np.testing.assert_array_equal(found[:15], whole[25:])


def test_the_cpus_attention_is_right_at_every_length():
    case = Case("cpu")
    case.attend = jax.jit(case.attend)
    for length in range(1, PAGES * case.page, 5):
        case.check(case.contexts(range(5), [0, 0, 0, 0, length], [0, 0, 0, 0, 2]))
    case.check(case.contexts([4] * PAGES * case.page, 1 + np.arange(PAGES * case.page)))


def test_on_a_cpu_scores_far_apart_give_exact_zeros_and_a_nan_is_passed_on():
    cache = KVCache.empty((2, 1, 16, 1), np.float32)
    q = np.broadcast_to(np.float32([1e4, -1e7, np.nan])[:, None], (3, 1, 3, 1))
    k, v = np.float32([[1, 0.5, -1], [2, 3, 4]]).reshape(2, 3, 1, 1)
    contexts = Contexts(np.int32([[1]]), np.int32([0, 0, 0]), np.int32([1, 2, 3]), 16, 3)
    found, _ = jax.jit(Case("cpu").attend)(NewTokens(q, k, v), cache, contexts)
    np.testing.assert_array_equal(found[2].ravel(), [2, 4, np.nan])


def traced(kind, tokens, heads, head_dim, page, pages, bits=None, window=None, decoding=True):
    """Traces attention to a cache for a kind of device. `heads` is (KV heads, group)."""
    name = "gpu" if "NVIDIA" in kind else "tpu"
    cores = None if name == "gpu" else 2 if kind in ("TPU v4", "TPU v5p") else 1
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, cores, name))
    kernels = SETS[name](mesh, name)

    def attend(new, cache, contexts, sinks):
        return kernels.paged_attention(new, cache, kernels.attention_metadata(contexts), sinks)

    def arguments():
        ints = functools.partial(jnp.zeros, dtype=jnp.int32)
        k = jnp.zeros((tokens, heads[0], head_dim), jnp.bfloat16)
        new = NewTokens(jnp.zeros((tokens, *heads, head_dim), k.dtype), k, k)
        size = kernels.shapes.cache_head_size(head_dim)
        cache = KVCache.empty(
            (1000, heads[0], page, size), DTYPES.get(bits, k.dtype), kernels.shapes.min_head_size
        )
        table, shared = (
            ints((tokens if decoding else 16, pages)),
            ints(tokens) if decoding else None,
        )
        contexts = Contexts(table, ints(tokens), ints(tokens), page, heads[1], window, shared, 2)
        return new, cache, contexts, jnp.zeros(heads) if window else None

    with jax.sharding.use_abstract_mesh(mesh):
        program = jax.jit(attend).trace(*jax.eval_shape(arguments))
        return program, program.lower(lowering_platforms=("cuda" if name == "gpu" else "tpu",))


def attention_call(program):
    calls = [each for each in program.jaxpr.eqns if each.primitive.name == "pallas_call"]
    return calls[-1].params


@pytest.mark.parametrize("decoding", [True, False])
@pytest.mark.parametrize(
    ("kind", "heads", "head_dim", "bits", "window"),
    [
        ("NVIDIA H100", (2, 3), 128, "int8", None),
        ("TPU v5 lite", (1, 4), 128, "int8", None),
        slow("NVIDIA H100", (8, 8), 64, "float8", 128),
        slow("NVIDIA H100", (2, 1), 256, None, None),
        slow("TPU v4", (8, 2), 128, "int8", None),
        slow("TPU v5p", (3, 3), 64, None, 128),
        slow("TPU v5 lite", (1, 8), 64, "int8", 128),
        slow("TPU v6 lite", (2, 7), 256, "float8", None),
    ],
)
def test_the_kernels_lower(kind, heads, head_dim, bits, window, decoding):
    _, lowered = traced(kind, 256, heads, head_dim, 128, 9, bits, window, decoding)
    assert "paged_attention" in lowered.as_text()


@pytest.mark.parametrize("kind", ["TPU v4", slow("TPU v5p")])
def test_both_cores_of_a_tpu_get_tiles_and_scalar_memory_holds_two(kind):
    program, _ = traced(kind, 1200, (1, 4), 128, 128, 160)
    call = attention_call(program)
    assert call["grid_mapping"].grid == (2, 1, 75)
    assert call["compiler_params"].dimension_semantics[0] == "parallel"
    refs = [each.aval for each in call["jaxpr"].invars]
    scalars = sum(ref.size for ref in refs if ref.memory_space == pltpu.SMEM)
    assert 2 * 4 * scalars < 2**15


def test_qwen3_8b_on_a_v5litepod_8_takes_few_steps_and_plan_counts_them(tmp_path, monkeypatch):
    """With a step to attend and one to write for each slot, a token took 36 x 513 steps."""
    monkeypatch.undo()
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    lengths = {"sampling.max_prompt_tokens": 256, "sampling.max_new_tokens": 768}
    job = job_from_config_json({"model.name": str(tmp_path), "sampling.slots": 256} | lengths)
    sizes = sampler_sizes(job, SliceType.parse("v5litepod-8").hardware())
    kv_heads, group, *_ = sizes.heads(job.architecture.attention)
    heads = kv_heads // sizes.mesh.model, group
    page, pages = sizes.page_tokens, sizes.pages_for(1000)
    call = attention_call(traced("TPU v5 lite", sizes.slots, heads, 128, page, pages)[0])
    steps = 36 * math.prod(call["grid_mapping"].grid)
    assert steps == attention_steps(job, sizes, 256, 1000) <= 36 * 513 / 10
    # No step loops over smaller fetches: each of two buffers holds all pages of its eight slots.
    assert (2, 8 * pages, 1, 2, page, 128) in [each.aval.shape for each in call["jaxpr"].invars]


@pytest.mark.slow
@pytest.mark.parametrize("decoding", [True, False])
def test_vector_memory_is_counted_against_the_chip(decoding):
    program, _ = traced("TPU v4", 256, (2, 8), 256, 1024, 128, decoding=decoding)
    assert attention_call(program)["compiler_params"].vmem_limit_bytes == 16 * 2**20
    program, _ = traced("TPU v6 lite", 256, (2, 8), 256, 8192, 128, decoding=decoding)
    assert 16 * 2**20 < attention_call(program)["compiler_params"].vmem_limit_bytes <= 2**27
    with pytest.raises(InputError, match="MiB of vector memory, and this TPU has 16"):
        traced("TPU v4", 256, (2, 8), 256, 8192, 128, decoding=decoding)
