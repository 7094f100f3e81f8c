import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from slicerl.algorithms.advantages import Example
from slicerl.devices.mesh import build_mesh, describe
from slicerl.errors import InputError
from slicerl.learner.packing import Microbatch, pack
from slicerl.learner.programs import Programs
from slicerl.learner.sizes import learner_sizes
from slicerl.rundir.checkpoints import Checkpoint
from slicerl.weights import pieces
from tests import engines, tiny
from tests.engines import prompt

TEMPERATURE = 0.8
# With plain SGD at rate 1 and no clipping, the change in the weights is the gradient.
SGD = {
    "learner.optimizer": optax.sgd(1.0),
    "learner.max_grad_norm": None,
    "sampling.temperature": TEMPERATURE,
}


@pytest.fixture(scope="module")
def batch(model):
    """Groups of unequal shape, drawn by slightly different weights, so that some ratios are clipped."""
    job, random = engines.make_job(model), np.random.RandomState(0)
    weights = engines.read_all(pieces.from_model_files(job.source.tensors()))
    groups = []
    for length in (1, 35, 90):
        groups.append([])
        for number, new in enumerate((1, 7, 23, 40)):
            asked, sampled = prompt(length, length), prompt(new, length + number + 1)
            recorded = engines.expected_logprobs(
                job, weights, asked, sampled, TEMPERATURE
            ) + random.normal(0, 0.2, new)
            groups[-1].append(
                Example(engines.episode(asked, sampled, recorded), random.normal(), 1 / (12 * new))
            )
    return job, weights, groups


def plain_gradient(job, weights, groups, entropy_coef=0.0):
    """GRPO as its paper writes it, one sequence at a time, through Levanter's own forward pass."""

    @jax.jit
    @jax.value_and_grad
    def one(weights, tokens, sampled, recorded, advantage):
        logits = engines._levanter_forward(job.architecture)(weights, tokens)[:-1, : tiny.TOKENS]
        all_logprobs = jax.nn.log_softmax(logits / TEMPERATURE)
        ratio = jnp.exp(jnp.take_along_axis(all_logprobs, tokens[1:, None], 1)[:, 0] - recorded[1:])
        objective = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        objective -= entropy_coef * (jnp.exp(all_logprobs) * all_logprobs).sum(-1)
        return -(objective * sampled[1:]).sum() / sampled.sum() / 12

    parts = []
    for example in (example for group in groups for example in group):
        trace = example.episode.traces[0]
        padded = [
            np.pad(array, (0, 256 - len(array)))
            for array in (trace.tokens, trace.sampled, trace.logprobs)
        ]
        parts.append(one(weights, *padded, example.advantage))
    return jax.tree.map(lambda *values: sum(values), *parts)


@pytest.fixture(scope="module")
def expected(batch):
    return plain_gradient(*batch)


def assert_gradient(learner, before, groups, expected):
    figures = engines.train(learner, groups, 1.0)
    loss, gradient = expected
    assert figures["loss"] == pytest.approx(float(loss), abs=1e-5)
    assert figures["grad_norm"] == pytest.approx(float(optax.tree.norm(gradient)), rel=1e-4)
    for name, after in engines.published_weights(learner).items():
        np.testing.assert_allclose(before[name] - after, gradient[name], atol=3e-6, err_msg=name)
    return figures


@pytest.mark.parametrize(
    ("devices", "values", "shared"),
    [
        (1, {}, True),
        (1, {"learner.microbatch_tokens": 168}, True),
        (1, {"learner.microbatch_tokens": 168}, False),
        (4, {}, True),
        (4, {"learner.tensor_parallel": 2, "learner.microbatch_tokens": 168}, True),
    ],
)
def test_the_gradient_depends_on_neither_packing_nor_microbatches_nor_mesh(
    model, batch, expected, devices, values, shared
):
    _, weights, groups = batch
    groups = groups if shared else [[example] for group in groups for example in group]
    learner = engines.make_learner(engines.make_job(model, SGD | values), devices)
    figures = assert_gradient(learner, weights, groups, expected)
    assert figures["trained_tokens"] == 3 * 71
    assert 0.1 < figures["clipped"] < 0.6


def test_the_entropy_bonus_has_the_right_gradient(model, batch):
    learner = engines.make_learner(engines.make_job(model, SGD | {"learner.entropy_coef": 0.3}))
    assert_gradient(learner, *batch[1:], plain_gradient(*batch, entropy_coef=0.3))


def test_the_update_is_adamw_on_the_clipped_gradient(model, batch, expected):
    _, weights, groups = batch
    values = {
        "sampling.temperature": TEMPERATURE,
        "learner.max_grad_norm": 0.01,
        "learner.weight_decay": 0.1,
    }
    learner = engines.make_learner(engines.make_job(model, values))
    engines.train(learner, groups, 1e-3)
    adamw = optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(1e-3, weight_decay=0.1))
    wanted = optax.apply_updates(
        weights, adamw.update(expected[1], adamw.init(weights), weights)[0]
    )
    for name, after in engines.published_weights(learner).items():
        np.testing.assert_allclose(after, wanted[name], atol=2e-5, err_msg=name)


def saved_state(learner, folder):
    return engines.read_all(pieces.from_folder(str(folder), learner.save(str(folder))))


def test_a_step_that_is_not_finite_changes_nothing_and_leaves_nothing_behind(
    model, batch, tmp_path, caplog
):
    job, groups = engines.make_job(model, {"sampling.temperature": TEMPERATURE}), batch[2]
    learner, undisturbed = engines.make_learner(job), engines.make_learner(job)
    engines.train(learner, groups, 1e-3)
    before = saved_state(learner, tmp_path / "before")
    with jax.log_compiles():
        figures = engines.train(
            learner, [[groups[0][0]._replace(advantage=np.nan), *groups[0][1:]], *groups[1:]], 1e-3
        )
        assert not figures["updated"]
        np.testing.assert_equal(saved_state(learner, tmp_path / "after"), before)
        engines.train(learner, groups, 2e-3)
    assert "Compiling" not in caplog.text

    for rate in (1e-3, 2e-3):
        engines.train(undisturbed, groups, rate)
    np.testing.assert_equal(
        saved_state(learner, tmp_path / "a"), saved_state(undisturbed, tmp_path / "b")
    )


def test_a_checkpoint_restores_exactly_on_another_mesh_and_refuses_another_optimiser(
    model, batch, tmp_path
):
    learner = engines.make_learner(engines.make_job(model, {"sampling.temperature": TEMPERATURE}))
    engines.train(learner, batch[2], 1e-3)
    checkpoint = Checkpoint(
        str(tmp_path / "one"), 1, tuple(learner.save(str(tmp_path / "one"))), {}
    )
    wide = engines.make_learner(engines.make_job(model, {"learner.tensor_parallel": 2}), 4)
    wide.restore(checkpoint)
    state = saved_state(wide, tmp_path / "four")
    np.testing.assert_equal(state, saved_state(learner, tmp_path / "again"))
    assert state["optimizer/0/count"] == 1
    with pytest.raises(InputError, match="another optimiser"):
        engines.make_learner(engines.make_job(model, SGD)).restore(checkpoint)


def test_a_groups_prompt_is_packed_once_and_only_sampled_tokens_are_targets():
    # The padding id, 2, is also the stop id and a token of the prompt.
    replies = [[8, 2], [9, 9, 2]]
    group = [
        Example(engines.episode([5, 2, 7], reply, [-1.0] * len(reply)), 1.0, 0.5)
        for reply in replies
    ]
    (packed,) = pack([group], step=0, rows=1, lengths=[8, 64])
    assert packed.tokens.tolist() == [[5, 2, 7, 8, 7, 9, 9, 0]]
    assert packed.positions.tolist() == [[0, 1, 2, 3, 2, 3, 4, 0]]
    assert packed.visible_until.tolist() == [[7, 7, 4, 4, 7, 7, 7, 8]]
    assert packed.source[0, :5].tolist() == [2, 3, 4, 5, 6]
    assert packed.target[0, :5].tolist() == [8, 2, 9, 9, 2]
    assert packed.weights.tolist() == [[0.5] * 5 + [0] * 3]


def test_no_tensor_holds_logits_for_all_tokens(model):
    job = engines.make_job(model)
    job = dataclasses.replace(
        job,
        source=dataclasses.replace(
            job.source, architecture=dataclasses.replace(job.architecture, vocab_size=5000)
        ),
    )
    devices = jax.devices()[:1]
    sizes = learner_sizes(job, describe(devices))
    programs = Programs(job, sizes, build_mesh(devices, sizes.mesh))
    text = programs.accumulate.lower(
        programs.trained, {}, programs.trained, Microbatch.empty(1, 1024)
    ).as_text()
    assert f"{sizes.head_tokens}x5000x" in text
    assert "1024x5000x" not in text
    assert f"{1024 // sizes.head_tokens}x1x{sizes.head_tokens}x5000x" not in text


def test_lora_trains_and_sends_only_adapters_and_the_sampler_agrees(model, batch, tmp_path):
    job = engines.make_job(
        model, {"learner.lora_rank": 2, "learner.kl_coef": 0.1, "sampling.temperature": TEMPERATURE}
    )
    learner = engines.make_learner(job, 2)
    assert engines.train(learner, batch[2], 0.05)["kl"] == pytest.approx(0, abs=1e-9)
    assert all(".lora_" in name for name in engines.published_weights(learner))
    assert all(
        ".lora_" in name or name.endswith("count") for name in saved_state(learner, tmp_path)
    )

    sampler = engines.make_sampler(job, engines.publish(learner))
    requests = [engines.request(n, prompt(35), 30, temperature=TEMPERATURE) for n in range(4)]
    replies, _ = engines.generate(sampler, requests)
    group = [
        Example(engines.episode(prompt(35), r.tokens, r.logprobs), 1.0, 1.0)
        for r in replies.values()
    ]
    figures = engines.train(learner, [group])
    assert figures["mismatch_kl"] < 1e-9
    assert figures["kl"] > 1e-3


def test_in_bfloat16_sampler_and_learner_stay_close_and_small_updates_survive(model, tmp_path):
    job = engines.make_job(model, {"model.dtype": "bfloat16"})
    learner = engines.make_learner(job)
    before = saved_state(learner, tmp_path / "before")
    sampler = engines.make_sampler(job, engines.publish(learner))
    replies, _ = engines.generate(sampler, [engines.request(n, prompt(35), 30) for n in range(4)])
    group = [
        Example(engines.episode(prompt(35), r.tokens, r.logprobs), 1.0, 1.0)
        for r in replies.values()
    ]
    assert 0 < engines.train(learner, [group], 1e-6)["mismatch_kl"] < 2e-3
    moved = (
        saved_state(learner, tmp_path / "after")["model.norm.weight"] - before["model.norm.weight"]
    )
    np.testing.assert_allclose(np.abs(moved), 1e-6, rtol=0.15)


def test_several_updates_on_a_batch_are_that_many_steps_and_a_loss_of_ones_own_is_used(
    model, batch
):
    def loss(tokens):
        return -tokens.advantages * tokens.sequence_mean(tokens.logprobs) - 0.1 * tokens.entropy

    values = SGD | {"learner.loss": loss, "learner.microbatch_tokens": 168}
    once, twice = (
        engines.make_learner(engines.make_job(model, values | {"learner.updates_per_step": n}))
        for n in (1, 2)
    )
    first, second = (engines.train(once, batch[2], 1.0)["loss"] for _ in range(2))
    assert engines.train(twice, batch[2], 1.0)["loss"] == first != second
    np.testing.assert_equal(engines.published_weights(twice), engines.published_weights(once))
