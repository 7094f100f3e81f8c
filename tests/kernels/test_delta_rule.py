"""The delta rule's three forms, against its definition for one sequence at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from slicerl.kernels import delta_rule
from slicerl.kernels.interface import DeltaFilters, DeltaInputs, DeltaState
from tests import engines
from tests.kernels.helpers import assert_same, full_mask, random_rows, value_and_gradients

HEADS, GROUP, KEY, VALUE, TAPS = 2, 2, 4, 3, 4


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


def test_a_packed_row_gives_each_sequence_what_it_would_get_alone(monkeypatch):
    monkeypatch.setattr(delta_rule, "DELTA_REMAT_CHUNKS", 3)
    inputs, filters = case(75)
    in_chunks = functools.partial(delta_rule.packed_row, chunk=8)
    found, wanted = jax.jit(in_chunks), jax.jit(each_by_itself)
    rows = random_rows(75, longest=(3, 9, 30))
    for row in rows:
        assert_same(
            [found(row.positions, inputs, filters)], [wanted(full_mask(row), inputs, filters)]
        )

    forked = max(rows, key=lambda row: (np.diff(row.positions) < 0).sum())
    gradients = value_and_gradients(functools.partial(in_chunks, forked.positions), inputs, filters)
    alone = functools.partial(each_by_itself, full_mask(forked))
    assert_same(gradients, value_and_gradients(alone, inputs, filters))


def test_a_long_run_of_one_token_stays_accurate():
    inputs, filters = case(1)
    inputs = jax.tree.map(lambda x: np.repeat(x, 128, 0), inputs._replace(beta=inputs.beta * 0 + 1))
    found = jax.jit(delta_rule.packed_row)(np.arange(128), inputs, filters)
    assert_same([found], [jax.jit(defined)(inputs, filters)])


def test_chunks_and_steps_go_on_from_each_others_states():
    kernels = engines.make_kernels("xla")
    chunk, step = jax.jit(kernels.delta_chunk), jax.jit(delta_rule.decode_step)
    inputs, filters = case(48)
    recent = np.zeros((HEADS, TAPS - 1, 2 * KEY + GROUP * VALUE), np.float32)
    state = DeltaState(recent, np.zeros((HEADS, GROUP, KEY, VALUE), np.float32))
    outputs = []
    for count in 2, 16, 0, 1, 9:
        start = len(outputs)
        found, state = chunk(DeltaInputs(*(x[start:][:16] for x in inputs)), filters, state, count)
        outputs += list(np.asarray(found)[:count])
        token = DeltaInputs(*(x[start + count, None] for x in inputs))
        found, states = step(token, filters, DeltaState(*(x[None] for x in state)))
        state = DeltaState(*(x[0] for x in states))
        outputs.append(found[0])
    assert_same([np.stack(outputs)], [jax.jit(defined)(inputs, filters)[: len(outputs)]])
