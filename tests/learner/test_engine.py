import dataclasses
import math
import re

import jax
import numpy as np
import optax
import pytest

from slicerl.algorithms.advantages import step_advantages
from slicerl.algorithms.datums import rl_datums
from slicerl.checkpoints.store import Checkpoint
from slicerl.errors import InputError
from slicerl.learner.controller import learn
from slicerl.learner.packing import empty_microbatch
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.types import Group, Problem, Ticket
from tests import engines
from tests.learner import batches
from tests.learner.batches import saved_state
from tests.reference import cases
from tests.reference.cases import prompt

VALUES = batches.AT_TEMPERATURE | {"learner.microbatch_tokens": 168}


def test_the_update_is_adamw_on_the_clipped_gradient(model):
    values = {"learner.max_grad_norm": 0.01, "learner.weight_decay": 0.1}
    job = engines.make_job(model, VALUES | values)
    learner = engines.Learner(job)
    learner.train(batches.datums(), 1e-3)

    weights = engines.file_weights(job)
    adamw = optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(1e-3, weight_decay=0.1))

    @jax.jit
    def step(weights, gradient):
        updates, _ = adamw.update(gradient, adamw.init(weights), weights)
        return optax.apply_updates(weights, updates)

    wanted = step(weights, batches.stored_gradient("grpo"))
    for name, after in learner.weights().items():
        np.testing.assert_allclose(after, wanted[name], atol=2e-5, err_msg=name)


def test_a_step_that_is_empty_or_not_finite_changes_nothing_and_leaves_nothing_behind(
    model, tmp_path, caplog
):
    job = engines.make_job(model, VALUES)
    datums = batches.datums()
    learner = engines.Learner(job)
    learner.train(datums, 1e-3)
    before = saved_state(learner, tmp_path / "before")
    poisoned = dataclasses.replace(datums[0], advantages=datums[0].advantages * np.nan)
    with jax.log_compiles():
        assert not learner.optim_step(1e-3)
        assert math.isnan(learner.forward_backward([poisoned, *datums[1:]]).grad_norm)
        assert not learner.optim_step(1e-3)
        np.testing.assert_equal(saved_state(learner, tmp_path / "after"), before)
        learner.train(datums, 2e-3)
    assert "Compiling" not in caplog.text

    undisturbed = engines.Learner(job)
    for rate in (1e-3, 2e-3):
        undisturbed.train(datums, rate)
    wanted = saved_state(undisturbed, tmp_path / "undisturbed")
    np.testing.assert_equal(saved_state(learner, tmp_path / "last"), wanted)


def test_a_checkpoint_restores_exactly_on_another_mesh_and_refuses_another_optimiser(
    model, tmp_path
):
    learner = engines.Learner(engines.make_job(model, VALUES))
    learner.train(batches.datums(), 1e-3)
    folder = str(tmp_path / "one")
    learner.set_aside()
    checkpoint = Checkpoint(folder, 1, learner.save(folder), {})
    wide = engines.Learner(engines.make_job(model, {"learner.tensor_parallel": 2}), 4, checkpoint)
    state = saved_state(wide, tmp_path / "four")
    np.testing.assert_equal(state, saved_state(learner, tmp_path / "again"))
    assert state["optimizer/0/count"] == 1
    with pytest.raises(InputError, match="another optimiser"):
        engines.Learner(engines.make_job(model, batches.SGD), 1, checkpoint)


@pytest.mark.parametrize(("kernels", "held"), [("gpu", "1024x5000x"), ("tpu", "2048x1280x")])
def test_no_tensor_holds_logits_for_all_tokens(model, kernels, held):
    spec = LearnerSpec.of(engines.make_job(model))
    architecture = dataclasses.replace(spec.architecture, vocab_size=5000)
    programs = LearnerPrograms(
        dataclasses.replace(spec, architecture=architecture), engines.make_kernels(kernels)
    )
    weights = programs.trained
    text = programs.accumulate.lower(weights, weights, {}, empty_microbatch(1, 2048)).as_text()
    assert held in text
    assert "2048x5000x" not in text
    assert not re.search(rf"<([2-9]|\d\d+)x(1x)+{held}", text)  # Nor are the parts stacked up.


def sampled_datums(job, learner):
    sampler = engines.make_sampler(job, learner.publish())
    temperature = job.config.sampling.temperature
    requests = [engines.request(n, prompt(35), 30, temperature=temperature) for n in range(4)]
    replies, _ = engines.generate(sampler, requests)
    return [engines.datum(prompt(35), reply.tokens, reply.logprobs) for reply in replies.values()]


def test_lora_trains_and_sends_only_adapters_and_the_sampler_agrees(model, tmp_path):
    job = engines.make_job(model, VALUES | {"learner.lora_rank": 2, "learner.kl_coef": 0.1})
    learner = engines.Learner(job, 2)
    assert learner.train(batches.datums(), 0.05).kl == pytest.approx(0, abs=1e-9)
    assert all(".lora_" in name for name in learner.weights())
    assert all(".lora_" in name or "count" in name for name in saved_state(learner, tmp_path))
    metrics = learner.forward_backward(sampled_datums(job, learner))
    assert metrics.mismatch_kl < 1e-9
    assert metrics.kl > 1e-3


def test_in_bfloat16_sampler_and_learner_stay_close_and_small_updates_survive(model, tmp_path):
    job = engines.make_job(model, {"model.dtype": "bfloat16"})
    learner = engines.Learner(job)
    before = saved_state(learner, tmp_path / "before")["model.norm.weight"]
    assert 0 < learner.train(sampled_datums(job, learner), 1e-6).mismatch_kl < 2e-3
    after = saved_state(learner, tmp_path / "after")["model.norm.weight"]
    np.testing.assert_allclose(np.abs(after - before), 1e-6, rtol=0.15)


def graded_groups():
    episodes = [[], [], []]
    for s in cases.batch():
        episodes[s.group].append(engines.episode(s.asked, s.said, [-4] * len(s.said), s.advantage))
    return [Group(Ticket("train", 0, 0, Problem("p", [])), tuple(group)) for group in episodes]


async def learn_from(learner, job, groups):
    config = job.config.learner
    longest = job.config.sampling.max_new_tokens
    datums = rl_datums(groups, step_advantages(groups, config, longest), 0, config, longest)
    return await learn(learner, job, 0, [datums], math.inf)


def own_loss(tokens):
    return -tokens.advantages * tokens.sequence_mean(tokens.logprobs) - 0.1 * tokens.entropy


def test_several_updates_on_a_batch_are_that_many_steps_and_a_loss_of_ones_own_is_used(model):
    values = VALUES | batches.SGD | {"learner.loss": own_loss}
    job = engines.make_job(model, values)
    once = engines.Learner(job)
    first, second = (once.run(learn_from, job, graded_groups()) for _ in range(2))
    job = engines.make_job(model, values | {"learner.updates_per_step": 2})
    twice = engines.Learner(job)
    assert twice.run(learn_from, job, graded_groups())["loss"] == first["loss"]
    assert first["loss"] != second["loss"]
    np.testing.assert_equal(twice.weights(), once.weights())


def test_gspo_in_bfloat16_clips_nothing_until_the_weights_have_moved(model):
    values = {"model.dtype": "bfloat16", "learner.algorithm": "gspo"}
    job = engines.make_job(model, values)
    learner = engines.Learner(job)
    episodes = [
        engines.episode(prompt(35), d.tokens[d.trained], d.sampler_logprobs[d.trained], reward)
        for reward, d in enumerate(sampled_datums(job, learner))
    ]
    groups = [Group(Ticket("train", 0, 0, Problem("p", [])), tuple(episodes))]
    once = learner.run(learn_from, job, groups)
    assert once["mismatch_kl"] > 0 == once["clipped"]
    assert once["grad_norm"] > 0.1

    # The second update is held against the weights from before the first.
    job = engines.make_job(
        model, values | {"learner.updates_per_step": 2, "learner.learning_rate": 0.01}
    )
    assert engines.Learner(job).run(learn_from, job, groups)["clipped"] == 0.5
