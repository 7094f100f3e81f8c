"""Each set's language-model head in training, against the plain set and autodiff."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slicerl.devices.mesh import weight_sharding
from slicerl.kernels.accumulation import TrainingWeight
from slicerl.kernels.cpu.head import tiled_logprobs
from slicerl.kernels.interface import HeadAdapter, Targets
from slicerl.kernels.keep import Keep
from slicerl.kernels.tpu.head import sliced_logprobs
from slicerl.learner.programs import LearnerSpec
from slicerl.model.decoder import PolicyLogits
from slicerl.model.families import FAMILIES
from tests import engines, oracle, tiny
from tests.kernels.helpers import (
    assert_same,
    value_and_gradients,
)


def head_results(head_logprobs, to_logits):
    random = np.random.RandomState(0)
    hidden = random.normal(size=(2, 9, 16)).astype(np.float32)
    weight = random.normal(size=(to_logits.vocab_size, 16)).astype(np.float32)
    ids = random.randint(to_logits.real_tokens, size=(2, 9))

    def scores(hidden, weight):
        return head_logprobs(Targets(hidden, ids, jnp.ones((2, 9), bool)), weight, to_logits)

    return value_and_gradients(scores, hidden, weight)


@functools.cache
def head_of(name, to_logits, keep=Keep.LOGITS):
    kernels = dataclasses.replace(engines.make_kernels(name), keep=keep)
    return head_results(functools.partial(kernels.head_logprobs, with_entropy=True), to_logits)


@pytest.mark.parametrize(("rows", "real"), [(701, 701), (1000, 300)])
def test_slices_of_the_vocabulary_give_the_whole_softmax_and_its_gradients(rows, real):
    mesh = engines.make_kernels("tpu", 2, 2).mesh
    to_logits = PolicyLogits(0.7, real, rows)
    options = {"with_entropy": True, "keep_logits": real < rows, "slices": 4, "mesh": mesh}
    found = head_results(functools.partial(sliced_logprobs, **options), to_logits)
    assert_same(found, head_of("xla", to_logits))


@pytest.mark.parametrize(("chips", "keep_logits"), [(1, False), (2, True)])
def test_slices_add_to_a_sum_that_was_begun_and_give_an_adapter_its_gradient(chips, keep_logits):
    """The last of each shard's slices overlaps the one before."""
    random = np.random.RandomState(0)
    shapes = (2, 9, 16), (600, 16), (2, 9, 4), (600, 4), (600, 16)
    hidden, weight, narrow, up, begun = (random.normal(0, 0.5, shape) for shape in shapes)
    ids = np.linspace(0, 599, 18, dtype=int).reshape(2, 9)
    mesh = engines.make_kernels("tpu", chips, chips).mesh
    sharding = weight_sharding([("vocab", 600), ("embed", 16)], mesh, fsdp=True)

    @jax.jit
    def gradients(total):
        total = jax.new_ref(total)

        def loss(hidden, adapter, values):
            targets = Targets(hidden, ids, ids >= 0, adapter)
            head = TrainingWeight(values, total, sharding=sharding if chips > 1 else None)
            to_logits = PolicyLogits(1, 600, 600)
            scores = sliced_logprobs(targets, head, to_logits, False, keep_logits, 3, mesh)
            return scores.logprobs.sum()

        given = jax.tree.map(jnp.asarray, (hidden, HeadAdapter(narrow, up), weight))
        grad_hidden, grad_adapter, _ = jax.grad(loss, (0, 1, 2))(*given)
        return grad_hidden, *grad_adapter, jax.freeze(total)

    grad_raw = np.eye(600)[ids] - oracle.softmax(hidden @ weight.T + narrow @ up.T)
    over_tokens = functools.partial(np.einsum, "rtv,rte->ve", grad_raw)
    wanted = grad_raw @ weight, grad_raw @ up, over_tokens(narrow), begun + over_tokens(hidden)
    for found, expected in zip(gradients(begun), wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("kernels", ["cpu", "tpu", "gpu"])
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))
def test_each_familys_head_has_the_derivative_that_autodiff_gives(family, kernels, tmp_path):
    job = engines.make_job(tiny.make_model(tmp_path, family), {"sampling.temperature": 0.7})
    to_logits = LearnerSpec.of(job).to_logits
    assert_same(head_of(kernels, to_logits), head_of("xla", to_logits))


def test_chunks_of_tokens_give_the_same_on_several_chips():
    kernels = dataclasses.replace(engines.make_kernels("gpu", 2, 2), keep=Keep.LOGITS)
    to_logits = PolicyLogits(0.7, 60, 64)
    found = head_results(functools.partial(kernels.head_logprobs, with_entropy=True), to_logits)
    assert_same(found, head_of("xla", to_logits))


@dataclasses.dataclass(frozen=True)
class ScaledAndCapped(PolicyLogits):
    def __call__(self, raw, ids):
        return super().__call__(3 * jnp.tanh(raw / 6), ids)


@pytest.mark.parametrize("keep", [Keep.INPUTS, Keep.LOGITS])
@pytest.mark.parametrize("kernels", ["cpu", "tpu", "gpu"])
def test_the_derivative_holds_under_a_scale_and_a_soft_cap(kernels, keep):
    to_logits = ScaledAndCapped(0.7, 60, 64)
    assert_same(head_of(kernels, to_logits, keep), head_of("xla", to_logits))


@pytest.mark.parametrize("name", ["tpu", "gpu"])
def test_what_is_kept_in_bfloat16_gives_a_nearly_certain_tokens_gradient(name):
    """The targets' probabilities reach 0.9999, which bfloat16 cannot tell from 1."""
    random = np.random.RandomState(0)
    weight = jnp.asarray(random.normal(0, 0.125, (300, 64)), jnp.bfloat16)
    ids = np.arange(12)[None]
    hidden = (weight[ids] * np.linspace(2, 20, 12)[:, None]).astype(jnp.bfloat16)
    kernels = dataclasses.replace(engines.make_kernels(name), keep=Keep.LOGITS)

    def gradients(hidden):
        total = jax.new_ref(jnp.ones(weight.shape))

        def loss(hidden, values):
            targets = Targets(hidden, ids, ids >= 0)
            head = TrainingWeight(values, total)
            to_logits = PolicyLogits(1, 300, 300)
            return kernels.head_logprobs(
                targets, head, to_logits, with_entropy=False
            ).logprobs.sum()

        return jax.grad(loss, (0, 1))(hidden, weight)[0], jax.freeze(total) - 1

    compiled = jax.jit(gradients).lower(hidden).compile()
    assert compiled.as_text().count(" dot(") == 3
    grad_hidden, grad_weight = (np.asarray(found, float) for found in compiled(hidden))
    wide_hidden, wide_weight = np.asarray(hidden[0], float), np.asarray(weight, float)
    probs = oracle.softmax(wide_hidden @ wide_weight.T)
    assert probs.max() > 0.9999
    grad_logits = np.eye(300)[ids[0]] - probs
    wanted = grad_logits @ wide_weight
    errors = np.linalg.norm(grad_hidden[0] - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    # Beyond this, float32's own rounding of the log-sum-exp outweighs 1 - p.
    assert errors[probs.max(1) < 0.99995].max() < 0.05
    np.testing.assert_allclose(grad_weight, grad_logits.T @ wide_hidden, atol=0.01)


# The last slice overlaps the one before. With 30 real ids, it is also wholly excluded.
@pytest.mark.parametrize(("real_ids", "real_tokens"), [(70, 21), (30, 11)])
def test_tiles_give_the_whole_softmax_and_its_gradients(real_ids, real_tokens):
    random = np.random.RandomState(0)
    hidden = random.normal(size=(2, 21, 16)).astype(np.float32)
    weight = random.normal(0, 0.5, size=(70, 16)).astype(np.float32)
    ids = random.randint(real_ids, size=(2, 21))
    real = np.arange(21) < np.array([[3], [real_tokens]])
    to_logits = PolicyLogits(0.7, real_ids, 70)

    def results(head):
        def scores(hidden, weight):
            found = head(Targets(hidden, ids, real), weight, to_logits, with_entropy=True)
            return jax.tree.map(lambda array: jnp.where(real, array, 0), found)

        return value_and_gradients(scores, hidden, weight)

    tiled = functools.partial(tiled_logprobs, slice_ids=24, chunk_sizes=(8, 2))
    assert_same(results(tiled), results(engines.make_kernels("xla").head_logprobs))


def test_the_cpu_saves_the_heads_outputs_only_for_a_backward_pass():
    hidden = jnp.zeros((1, 1024, 8))
    targets = Targets(hidden, jnp.zeros((1, 1024), int), jnp.ones((1, 1024), bool))
    weight = jnp.zeros((32768, 8))

    def logprobs(targets, weight):
        return tiled_logprobs(targets, weight, PolicyLogits(1, 32768, 32768), False)

    memory = jax.jit(logprobs).lower(targets, weight).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1024 * 32768 * 4 / 4
