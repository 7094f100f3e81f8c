"""What the kernels' tests share: packed rows, their masks written out, and comparing gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slicerl.learner.packing import pack
from tests import engines
from tests.reference.cases import prompt

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def packed(shapes, rows, length):
    """Returns the microbatches of some groups. A shape is a prompt's length, then its replies'."""
    datums = []
    for group, (asked, *replies) in enumerate(shapes):
        datums += [engines.datum(prompt(asked), prompt(n), [0] * n, group=group) for n in replies]
    return pack(datums, rows, [length]).microbatches


@functools.cache
def random_rows(length, longest, steps=12):
    random = np.random.RandomState(0)
    rows = []
    for _ in range(steps):
        shapes = []
        for of_prompt, of_reply in random.choice(longest, (5, 2)):
            replies = random.randint(1, of_reply, random.randint(1, 9))
            shapes.append([random.randint(1, of_prompt), *replies])
        rows += [jax.tree.map(lambda array: array[0], batch) for batch in packed(shapes, 1, length)]
    return rows


def full_mask(row, window=None):
    """Returns the row's mask as [query, key]."""
    query, key = np.indices((len(row.tokens),) * 2)
    sees = (key <= query) & (query < row.visible_until)
    return sees & (row.positions[:, None] - row.positions < window) if window else sees


def value_and_gradients(function, *inputs, options=None):
    def uneven(array):
        return jnp.cos(jnp.arange(array.size)).reshape(array.shape)

    def run(*inputs):
        value, backward = jax.vjp(function, *inputs)
        return value, backward(jax.tree.map(uneven, value))

    return jax.tree.leaves(jax.jit(run, compiler_options=options)(*inputs))


def assert_same(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=5e-5)
