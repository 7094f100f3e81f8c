"""The delta rule's three forms, against its definition for one sequence at a time."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from slicerl.kernels.choice import SETS
from slicerl.kernels.delta_chunks import packed_row
from slicerl.kernels.gpu.delta_launcher import DeltaProgram, TritonLauncher
from slicerl.kernels.interface import (
    ZERO_STATE,
    DeltaFilters,
    DeltaInputs,
    DeltaState,
    StateIndices,
)
from slicerl.kernels.tpu import TpuKernels
from tests import engines
from tests.kernels.helpers import assert_same, full_mask, random_rows, slow, value_and_gradients

HEADS, GROUP, KEY, VALUE, TAPS = 2, 2, 4, 3, 4
LIKE_A_TPU = pltpu.InterpretParams(uninitialized_memory="nan", num_cores_or_threads=2)


@pytest.fixture(params=["xla", "gpu", "tpu", pytest.param("two cores", marks=pytest.mark.slow)])
def kernels(request, monkeypatch):
    if request.param != "two cores":
        return engines.make_kernels(request.param)
    monkeypatch.setattr(TpuKernels, "interpret", LIKE_A_TPU)
    return engines.make_kernels("tpu")


def case(tokens):
    random = np.random.RandomState(0)

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    # One head hardly forgets, so that a state which crossed between sequences would show.
    rates = np.array([0.01, 3], np.float32)
    inputs = DeltaInputs(
        *normal(2, tokens, HEADS, KEY),
        normal(tokens, HEADS, GROUP, VALUE),
        log_decay=-rates * abs(normal(tokens, HEADS, GROUP)),
        beta=random.uniform(size=(tokens, HEADS, GROUP)).astype(np.float32),
    )
    return inputs, DeltaFilters(*normal(2, HEADS, KEY, TAPS), normal(HEADS, GROUP, VALUE, TAPS))


def defined(inputs, filters):
    def convolved(x, taps):
        padded = jnp.concatenate([jnp.zeros((TAPS - 1, *x.shape[1:])), x])
        return jax.nn.silu(sum(padded[tap : tap + len(x)] * taps[..., tap] for tap in range(TAPS)))

    def step(memory, token):
        q, k, v, log_decay, beta = token
        q, k = (x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        memory *= jnp.exp(log_decay)[..., None, None]
        error = v - jnp.einsum("hk,hgkv->hgv", k, memory)
        memory += jnp.einsum("hk,hg,hgv->hgkv", k, beta, error)
        return memory, jnp.einsum("hk,hgkv->hgv", q, memory) / KEY**0.5

    tokens = *map(convolved, inputs[:3], filters), inputs.log_decay, inputs.beta
    return jax.lax.scan(step, jnp.zeros((HEADS, GROUP, KEY, VALUE)), tokens)[1]


def each_by_itself(mask, inputs, filters):
    """Computes each token's own sequence from its start. `mask` says which tokens are in it."""
    order = jnp.argsort(~mask, stable=True)
    outputs = jax.vmap(defined, (0, None))(jax.tree.map(lambda x: x[order], inputs), filters)
    return outputs[jnp.arange(len(mask)), mask.sum(1) - 1]


@functools.cache
def rows_and_their_outputs():
    rows = random_rows(75, longest=(3, 9, 30), steps=6)
    return rows, [jax.jit(each_by_itself)(full_mask(row), *case(75)) for row in rows]


@functools.cache
def a_forked_row_and_its_gradients():
    rows, _ = rows_and_their_outputs()
    row = max(rows, key=lambda row: (np.diff(row.positions) < 0).sum())
    return row, value_and_gradients(functools.partial(each_by_itself, full_mask(row)), *case(75))


def test_a_packed_row_gives_each_sequence_what_it_would_get_alone(kernels, monkeypatch):
    # The GPU's kernels then divide their sums among launches, as they do for real heads.
    monkeypatch.setattr(TritonLauncher, "program", lambda *_: DeltaProgram(8, large_sum=256))
    launcher = dataclasses.replace(kernels.delta_launcher(np.dtype("float32"), KEY), chunk=16)

    @jax.jit
    def found(positions):
        return value_and_gradients(functools.partial(packed_row, launcher, positions), *case(75))

    forked, gradients = a_forked_row_and_its_gradients()
    assert_same(found(forked.positions), gradients)
    if kernels.interpret is not LIKE_A_TPU:  # That interpreter takes seconds for a row.
        for row, outputs in zip(*rows_and_their_outputs(), strict=True):
            assert_same(found(row.positions)[:1], [outputs])


@pytest.mark.parametrize(
    ("name", "dtype", "error"),
    [slow("xla", "float32", 1e-5), slow("gpu", "float32", 1e-5), ("tpu", "bfloat16", 0.01)],
)
def test_a_long_run_of_one_token_stays_accurate(name, dtype, error):
    inputs, filters = case(1)
    inputs = jax.tree.map(lambda x: np.repeat(x, 128, 0), inputs._replace(beta=inputs.beta * 0 + 1))
    inputs = DeltaInputs(*(jnp.asarray(x, dtype) for x in inputs[:3]), *inputs[3:])
    launcher = engines.make_kernels(name).delta_launcher(jnp.dtype(dtype), KEY)
    found = packed_row(launcher, np.arange(128), inputs, filters)
    wanted = jax.jit(defined)(inputs, filters)
    assert np.linalg.norm(np.float32(found) - wanted) < error * np.linalg.norm(wanted)


def test_chunks_and_steps_go_on_from_each_others_states(kernels):
    inputs, filters = case(128)
    pool = DeltaState(
        np.full((6, HEADS, TAPS - 1, 2 * KEY + GROUP * VALUE), np.nan, np.float32),
        np.full((6, HEADS, GROUP, KEY, VALUE), np.nan, np.float32),
    )
    prefill, decode = jax.jit(kernels.prefill_delta), jax.jit(kernels.decoding_delta)
    idle = ZERO_STATE, 0, 0
    # Each entry is a source, a target and a number of tokens.
    batches = [
        (prefill, [(ZERO_STATE, 1, 64), (1, 1, 1), (1, 2, 2), (1, 3, 33), idle]),
        (decode, [(1, 4, 1), idle, (2, 2, 1), (ZERO_STATE, 5, 1), idle]),
        (prefill, [(5, 5, 1), (4, 4, 32), (5, 5, 1), (2, 1, 3), (ZERO_STATE, 2, 1)]),
        (decode, [(5, 5, 1), (4, 4, 1), (3, 3, 1), (2, 2, 1), (1, 1, 1)]),
        (decode, [idle] * 5),
        (decode, [idle, (3, 1, 1), (3, 2, 1), idle, (5, 5, 1)]),
    ]
    tokens_in_state = {ZERO_STATE: []}
    random = np.random.RandomState(0)
    alone = jax.jit(defined)
    for advance, entries in batches:
        sources, targets, counts = np.int32(entries).T
        tokens = random.randint(128, size=(5, 64 if advance is prefill else 1))
        batch = jax.tree.map(lambda x, tokens=tokens: x[tokens.reshape(-1)], inputs)
        arguments = batch, filters, pool, StateIndices(sources, targets)
        outputs, pool = prefill(*arguments, counts) if advance is prefill else decode(*arguments)
        by_entry = np.split(np.asarray(outputs), 5)
        assert np.isfinite(outputs).all()
        for (source, target, count), new, found in zip(entries, tokens, by_entry, strict=True):
            before = tokens_in_state[source]
            tokens_in_state[target] = sequence = [*before, *new[:count]]
            padded = np.int32([*sequence, *[0] * (128 - len(sequence))])
            wanted = np.asarray(alone(DeltaInputs(*(x[padded] for x in inputs)), filters))
            assert_same([found[:count]], [wanted[len(before) : len(sequence)]])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("name", "device", "heads"),
    [
        ("tpu", AbstractDevice("TPU v5 lite", 1, "tpu"), (16, 2, 128, 128)),
        ("tpu", AbstractDevice("TPU v5p", 2, "tpu"), (2, 3, 96, 192)),
        ("gpu", AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda"), (2, 3, 96, 192)),
    ],
)
@pytest.mark.parametrize("is_mamba", [False, True])
def test_the_kernels_lower_for_their_chips(name, device, heads, dtype, is_mamba):
    key_heads, group, key_dim, value_dim = heads
    mesh = AbstractMesh((1,), ("x",), abstract_device=device)
    kernels = SETS[name](mesh, name)

    def all_forms():
        keys, values = (key_heads, key_dim), (key_heads, group, value_dim)
        k, gate = jnp.zeros((256, *keys), dtype), jnp.zeros((256, key_heads, group))
        inputs = DeltaInputs(k, k, jnp.zeros((256, *values), dtype), gate, gate)
        taps = (jnp.zeros((*x, TAPS + is_mamba), dtype) for x in (keys, keys, values))
        filters = DeltaFilters(*taps, gate[0] if is_mamba else None)
        pool = DeltaState(
            jnp.zeros((9, key_heads, TAPS - 1, 2 * key_dim + group * value_dim), dtype),
            jnp.zeros((9, key_heads, group, key_dim, value_dim)),
        )
        slots, chunks = jnp.arange(256), jnp.arange(4)
        row = functools.partial(packed_row, kernels.delta_launcher(k.dtype, key_dim), slots)
        return (
            jax.grad(lambda inputs: row(inputs, filters).sum())(inputs),
            kernels.prefill_delta(inputs, filters, pool, StateIndices(chunks, chunks), chunks),
            kernels.decoding_delta(inputs, filters, pool, StateIndices(slots, slots)),
        )

    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(all_forms).trace().lower(lowering_platforms=(device.platform,)).as_text()
    for kernel in "convolve_backward", "solve_backward", "terms_backward", "prefill", "step":
        assert f"delta_{kernel}" in text
