"""Several updates from one batch, frozen tensors, and a loss of one's own."""

import asyncio
import math
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from slicerl import InputError
from slicerl.learner.controller import learn
from slicerl.learner.recipes import RlRecipe
from slicerl.replay.schedule import Schedule
from slicerl.types import Group, Problem, Ticket
from tests import engines, reference, tiny
from tests.learner import batches
from tests.reference import updates

AS_TORCH = {
    "learner.minibatches": updates.MINIBATCHES,
    "learner.scaling": "batch",
    "learner.learning_rate": updates.LEARNING_RATE,
    "learner.adam_epsilon": updates.EPSILON,
    "learner.weight_decay": updates.WEIGHT_DECAY,
    "learner.microbatch_tokens": 168,
}


def stored_groups():
    recorded = iter(reference.load("updates")["recorded"])
    groups = []
    for index, replies in enumerate(updates.groups()):
        episodes = [
            engines.episode(one.asked, one.said, [next(recorded) for _ in one.said], one.reward)
            for one in replies
        ]
        groups.append(Group(Ticket("train", 0, index, Problem(str(index), [])), tuple(episodes)))
    return groups


def one_step(model, values, devices=1):
    job = engines.make_job(model, AS_TORCH | values)
    learner = engines.Learner(job, devices)
    recipe = RlRecipe(job, SimpleNamespace(schedule=Schedule(None, [], 0, 1)))
    prepared = asyncio.run(recipe.prepare(0, stored_groups()))
    return learner, learner.run(learn, job, 0, prepared.minibatches, math.inf)


# On-policy, the learner's own log-probs before the step are the sampler's.
@pytest.mark.parametrize("against", ["sampler", pytest.param("learner", marks=pytest.mark.slow)])
def test_four_minibatches_with_the_batchs_scaling_give_torchs_weights(model, against):
    learner, metrics = one_step(model, {"learner.clip_against": against})
    wanted = reference.under(reference.load("updates"), "weights/")
    found = learner.weights()
    assert found.keys() == wanted.keys()
    for name, weight in found.items():
        np.testing.assert_allclose(weight, wanted[name], atol=2e-5, err_msg=name)
    assert metrics["clipped"] > 0.05 and metrics["mismatch_kl"] < 1e-8
    with_signal = [one for group in updates.groups() for one in group if one.reward != 3]
    assert metrics["trained_tokens"] <= sum(len(one.said) for one in with_signal)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "freeze"), [(1, ["model.layers.0.*"]), (4, ["model.layers.0.*", "*.mlp.*"])]
)
def test_what_is_frozen_has_no_share_in_the_gradient(tmp_path, devices, freeze):
    values = {"learner.freeze": freeze, "learner.tensor_parallel": min(devices, 2)}
    job = engines.make_job(tiny.make_model(tmp_path), batches.SGD | batches.AT_TEMPERATURE | values)
    learner = engines.Learner(job, devices)
    metrics = learner.train(batches.datums(), 1.0)
    before = engines.file_weights(job)
    wanted = {
        name: g for name, g in batches.stored_gradient("grpo").items() if name in job.trainable
    }
    sent = learner.weights()
    assert sent.keys() == wanted.keys() < before.keys()
    for name, gradient in wanted.items():
        np.testing.assert_allclose(before[name] - sent[name], gradient, atol=3e-6, err_msg=name)
    norm = math.hypot(*map(np.linalg.norm, wanted.values()))
    assert metrics.grad_norm == pytest.approx(norm, rel=1e-4)


def squared_drift(tokens):
    drift = tokens.logprobs - tokens.reference_logprobs
    return drift**2 - tokens.logprobs, {"reference": tokens.reference_logprobs, "drift": abs(drift)}


def test_an_own_loss_sees_the_reference_and_returns_metrics(model):
    _, metrics = one_step(
        model, {"learner.loss": squared_drift, "learner.reference_logprobs": True}
    )
    recorded = reference.load("updates")["recorded"]
    assert metrics["loss/reference"] == pytest.approx(recorded.mean(), abs=1e-5)
    assert metrics["loss/drift"] > 0.01


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (squared_drift, "Set learner.reference_logprobs to true"),
        (lambda tokens: (tokens.logprobs, {"mean": jnp.mean(tokens.logprobs)}), "metric 'mean'"),
    ],
)
def test_an_own_loss_that_cannot_work_says_why(model, loss, words):
    with pytest.raises(InputError, match=words):
        one_step(model, {"learner.loss": loss})


@pytest.mark.slow
@pytest.mark.accelerator
def test_a_repeatable_runs_gradient_has_the_same_bits_each_time(model):
    job = engines.make_job(model, batches.SGD | {"replay.max_lag": 0})
    found = []
    for _ in range(4):
        learner = engines.Learner(job)
        learner.train(batches.datums() * 8, 1.0)
        found.append({name: array.tobytes() for name, array in learner.weights().items()})
    assert all(weights == found[0] for weights in found)
