"""The learner's TPU path, interpreted on the CPU and compared with the plain one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slicerl.algorithms.advantages import Example
from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import build_mesh
from slicerl.learner import logprobs
from slicerl.learner.attention import packed_attention
from slicerl.learner.packing import pack
from slicerl.learner.splash import describe_mask, splash_attention
from slicerl.learner.vocab_slices import score_in_slices
from tests import engines
from tests.engines import prompt


def groups_of(*shapes):
    """A shape is the length of a prompt, and those of its replies."""
    return [
        [
            Example(
                engines.episode(prompt(asked, asked), prompt(n, n), [-4.0] * n), (-1) ** n, 0.01
            )
            for n in replies
        ]
        for asked, *replies in shapes
    ]


def mesh_of(data, model):
    return build_mesh(jax.devices()[: data * model], MeshShape(1, data, model))


def value_and_gradients(function, *inputs):
    def run(*inputs):
        value, backward = jax.vjp(function, *inputs)
        return value, backward(
            jax.tree.map(lambda a: jnp.cos(jnp.arange(a.size)).reshape(a.shape), value)
        )

    return jax.tree.leaves(jax.jit(run)(*inputs))


def test_the_few_listed_blocks_give_the_whole_mask_of_any_packing():
    random, block, length = np.random.RandomState(0), 8, 256
    describe = jax.jit(functools.partial(describe_mask, block=block))
    asking, asked = np.indices((length, length))
    most_used = 0
    for _ in range(30):
        shapes = [
            random.randint(1, random.choice([4, 30, 100]), random.randint(2, 8)) for _ in range(5)
        ]
        for batch in pack(groups_of(*shapes), 0, 1, [length]):
            until = batch.visible_until[0]
            by_query, by_key = jax.device_get(describe(until))
            for info, masks in (
                (by_query, by_query.partial_mask_blocks),
                (by_key, by_key.partial_mask_blocks.mT),
            ):
                kind = info.block_mask[0, :, :, None, None]
                whole = (
                    np.where(kind == 1, masks[info.mask_next[0]], kind == 2)
                    .swapaxes(1, 2)
                    .reshape(length, -1)
                )
                np.testing.assert_array_equal(whole, (asked <= asking) & (asking < until))
            blocks = whole.reshape(32, block, 32, block)
            np.testing.assert_array_equal(by_query.block_mask[0] > 0, blocks.any((1, 3)))
            most_used = max(most_used, 1 + (by_query.mask_next % 5).max())
    assert most_used == 5 and len(by_query.partial_mask_blocks) == 5 * 32


@pytest.mark.parametrize("longest", [120, 640])
def test_attention_in_blocks_is_the_whole_masked_softmax_with_its_gradients(longest):
    random = np.random.RandomState(0)
    groups = groups_of(*(random.randint(1, 61, 8) for _ in range(6)), (60, *[60] * 8))
    until = jnp.asarray(pack(groups, 0, 4, [640])[0].visible_until)
    q, (k, v) = (
        random.normal(size=(4, 640, 1, 2, 4)).astype("f"),
        random.normal(size=(2, 4, 640, 1, 4)).astype("f"),
    )
    asking, asked = np.indices((640, 640))

    def whole(q, k, v):
        mask = (asked <= asking) & (asking < until[:, None, None, None])
        return jnp.einsum(
            "rhgqt,rthd->rqhgd",
            jax.nn.softmax(jnp.einsum("rqhgd,rthd->rhgqt", q, k), where=mask),
            v,
        )

    found, wanted = (
        value_and_gradients(f, q, k, v) for f in (packed_attention(until, longest), whole)
    )
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=5e-5)


@pytest.mark.parametrize(
    ("kv_heads", "group", "size", "data", "model"), [(3, 3, 64, 1, 1), (2, 2, 128, 2, 2)]
)
def test_splash_matches_plain_attention_and_its_gradients(kv_heads, group, size, data, model):
    mesh, random = mesh_of(data, model), np.random.RandomState(0)
    groups = groups_of((270, 150, 5, 140, 130), (20, 30, 9), (140, 200, 260))
    until = jnp.asarray(pack(groups, 0, data, [768])[0].visible_until)
    q = random.normal(0, size**-0.5, (data, 768, kv_heads, group, size)).astype(np.float32)
    k, v = random.normal(size=(2, data, 768, kv_heads, size)).astype(np.float32)

    def splash(q, k, v):
        return splash_attention(until, mesh, block=128, interpret=True)(q, k, v)

    expected = value_and_gradients(packed_attention(until, 768), q, k, v)
    for found, wanted in zip(value_and_gradients(splash, q, k, v), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=5e-5)


@pytest.mark.parametrize(("rows", "real", "model"), [(701, 701, 2), (1000, 300, 2)])
def test_slices_of_the_vocabulary_give_the_whole_softmax_and_its_gradients(rows, real, model):
    random = np.random.RandomState(0)
    hidden, weight = (
        random.normal(size=(2, 9, 16)).astype(np.float32),
        random.normal(size=(rows, 16)).astype("f"),
    )
    target = random.randint(real, size=(2, 9))

    def whole(hidden, weight):
        scores = jax.nn.log_softmax(hidden @ weight[:real].T / 0.7)
        return jnp.take_along_axis(scores, target[..., None], -1)[..., 0], -(
            jnp.exp(scores) * scores
        ).sum(-1)

    sliced = functools.partial(
        score_in_slices,
        target=target,
        temperature=0.7,
        real_tokens=real,
        slices=4,
        mesh=mesh_of(2, model),
    )
    for found, wanted in zip(
        *(value_and_gradients(f, hidden, weight) for f in (sliced, whole)), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=5e-5)


@pytest.mark.slow
def test_a_learner_on_the_tpu_path_finds_the_same_loss_and_gradient(model, monkeypatch):
    job = engines.make_job(model, {"learner.microbatch_tokens": 256, "learner.entropy_coef": 0.1})
    batches = pack(groups_of((100, 40, 7, 23), (35, 1, 40)), 0, 1, [256])
    plain = engines.make_learner(job).train(batches, None)

    monkeypatch.setattr(logprobs, "platform_of", lambda _: "tpu")
    monkeypatch.setattr(
        logprobs, "splash_attention", functools.partial(splash_attention, block=128, interpret=True)
    )
    found = engines.make_learner(job).train(batches, None)
    for figure in ("loss", "grad_norm", "mismatch_kl"):
        assert found[figure] == pytest.approx(plain[figure], rel=1e-4)
