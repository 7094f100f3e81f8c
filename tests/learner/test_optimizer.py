"""What each kind of optimiser sees, against the same update made by hand on each tensor."""

import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from levanter.optim.config import AdamConfig, OptimizerConfig
from levanter.optim.muon import MuonConfig

from slicerl.checkpoints.store import Checkpoint
from slicerl.devices.hardware import SliceType
from slicerl.learner.engine import LearnerEngine
from slicerl.learner.programs import LearnerPrograms, LearnerSpec
from slicerl.learner.sizes import learner_sizes, memory_estimate
from slicerl.model.architecture import Architecture
from slicerl.preflight.settings import check_recipe, check_settings
from slicerl.weights.loading import tensor_shape
from tests import engines, tiny
from tests.learner import batches

RATE = 0.01
USABLE = sorted(OptimizerConfig.get_known_choices().keys() - {"grug_muon"})


class Updates:
    """The learner's update program on random weights and gradients, as dicts of tensors."""

    def __init__(self, model, values, data=1, tensor_parallel=1):
        job = engines.make_job(model, values)
        kernels = engines.make_kernels("xla", data, tensor_parallel)
        self.programs = LearnerPrograms(LearnerSpec.of(job), kernels)
        self._leaves = [self.programs.leaves[name] for name in self.programs.trained]
        self._random = np.random.default_rng(0)
        self.weights = self.random()
        self._state = self.programs.new_moments(self._stacked(self.weights))

    def random(self):
        return {
            name: self._random.standard_normal(tensor_shape(leaf), np.float32)
            for leaf in self._leaves
            for name in leaf.tensor_names
        }

    def step(self, gradient):
        """Makes an update, and returns how each tensor changed."""
        stacks, self._state, _ = self.programs.update(
            self._stacked(self.weights), self._state, self._stacked(gradient), 1.0, RATE
        )
        before, self.weights = self.weights, {}
        for leaf in self._leaves:
            layers = np.asarray(stacks[leaf.name]).reshape(-1, *tensor_shape(leaf))
            self.weights |= zip(leaf.tensor_names, layers, strict=True)
        return {name: self.weights[name] - before[name] for name in before}

    def _stacked(self, tensors):
        stacks = {}
        for leaf in self._leaves:
            stack = np.stack([tensors[name] for name in leaf.tensor_names]).reshape(leaf.shape)
            stacks[leaf.name] = jax.device_put(stack, self.programs.trained[leaf.name].sharding)
        return stacks


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")


def errors(model, optimizer, values=None):
    job = engines.make_job(model, {"learner.optimizer": optimizer} | (values or {}))
    return [str(error) for error in (*check_settings(job.config), *check_recipe(job, False))]


def test_an_optax_optimiser_sees_the_trained_tensors_under_their_own_names_and_shapes(model):
    def decays(params):
        return {name: name.startswith("model.layers.1.mlp") for name in params}

    muon = optax.contrib.muon(RATE, weight_decay=0.5, weight_decay_mask=decays)
    optimizer = optax.chain(optax.clip_by_global_norm(50.0), muon)
    values = {"learner.optimizer": optimizer, "learner.freeze": ["model.layers.0.mlp.*"]}
    updates = Updates(model, values, data=2, tensor_parallel=2)

    def trained(tensors):
        return {name: value for name, value in tensors.items() if "layers.0.mlp" not in name}

    state = optimizer.init(trained(updates.weights))
    by_hand = jax.jit(optimizer.update)
    # Only the first gradient is clipped, so the second update shows by how much.
    for size in 1.0, 0.1:
        gradient = optax.tree.scale(size, updates.random())
        wanted, state = by_hand(trained(gradient), state, trained(updates.weights))
        for name, change in updates.step(gradient).items():
            np.testing.assert_allclose(change, wanted.get(name, 0), atol=1e-6, err_msg=name)


def test_an_optax_optimiser_sees_each_experts_matrix_or_says_why_not(moe, caplog):
    muon = optax.contrib.muon(RATE)
    only_experts = {"learner.freeze": ["*.self_attn.*", "*.up_proj", "*.gate_proj"]}
    updates = Updates(moe, only_experts | {"learner.optimizer": muon})
    gradient = updates.random()
    changes = updates.step(gradient)
    name = "model.layers.1.mlp.experts.down_proj.weight"
    each = list(gradient[name])
    wanted, _ = jax.jit(muon.update)(each, muon.init(each), each)
    np.testing.assert_allclose(changes[name], np.stack(wanted), atol=1e-6)
    assert not caplog.text

    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    updates = Updates(moe, only_experts | {"learner.optimizer": clipped})
    assert optax.tree.norm(updates.step(gradient)) == pytest.approx(1, rel=1e-4)
    assert "sees a layer's experts as one" in caplog.text


def assert_is_muon(change, gradient, name):
    """Muon's first update has the gradient's singular vectors, and singular values near 1."""
    left, values, right = np.linalg.svd(gradient, full_matrices=False)
    outputs, inputs = gradient.shape
    found = left.T @ change @ right.T / (-RATE * np.sqrt(max(1, outputs / inputs)))
    np.testing.assert_allclose(found, np.diag(found.diagonal()), atol=1e-3, err_msg=name)
    # Five iterations do not lift the very smallest.
    lifted = found.diagonal()[values > 0.01 * np.linalg.norm(values)]
    np.testing.assert_allclose(lifted, 1, atol=0.05, err_msg=name)


@pytest.mark.parametrize(
    ("variant", "values"),
    [
        ("biased", {"learner.freeze": ["*.k_proj.weight"]}),
        ("qwen3_moe", {"learner.freeze": ["*.self_attn.*"]}),
        ("llama", {"learner.lora_rank": 4, "learner.lora_targets": ["*.q_proj", "*.o_proj"]}),
        pytest.param("qwen3_5", {}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", {}, marks=pytest.mark.slow),
    ],
)
def test_levanters_muon_orthogonalises_each_matrix_and_gives_adam_to_the_rest(
    tmp_path, variant, values
):
    muon = {"type": "muon", "learning_rate": RATE, "adam_lr": RATE / 4}
    updates = Updates(tiny.make_model(tmp_path, variant), values | {"learner.optimizer": muon})
    gradient = updates.random()
    for name, change in updates.step(gradient).items():
        if "proj" in name and name.endswith(".weight"):
            shape = (-1, *change.shape[-2:])
            for pair in zip(change.reshape(shape), gradient[name].reshape(shape), strict=True):
                assert_is_muon(*pair, name)
        else:
            wanted = -RATE / 4 * np.sign(gradient[name])
            np.testing.assert_allclose(change, wanted, rtol=0.01, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("is_built", [False, True])
def test_a_levanter_config_may_be_an_object_or_built_already(model, is_built):
    config = MuonConfig(learning_rate=RATE, lr_schedule="constant", warmup=0)
    updates = Updates(model, {"learner.optimizer": config.build(10) if is_built else config})
    gradient = updates.random()
    name = "model.layers.1.self_attn.q_proj.weight"
    assert_is_muon(updates.step(gradient)[name], gradient[name], name)


def test_levanters_weight_decay_spares_norms_and_embeddings(tmp_path):
    values = {"learner.optimizer": {"type": "lion"}, "learner.weight_decay": 0.5}
    updates = Updates(tiny.make_model(tmp_path, "gemma3_text"), values)
    before = updates.weights
    for name, change in updates.step(optax.tree.zeros_like(before)).items():
        decay = 0.5 if "proj" in name else 0
        np.testing.assert_allclose(change, -RATE * decay * before[name], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("kind", ["mars", pytest.param("soap", marks=pytest.mark.slow)])
def test_the_estimate_counts_larger_state_and_all_of_that_is_sharded(model, kind):
    wide = tiny.make_config(hidden_size=1024, intermediate_size=3584, num_attention_heads=8)
    hardware = SliceType.parse("v6e-4").hardware()

    def state_bytes(optimizer):
        job = engines.make_job(model, {"learner.optimizer": optimizer})
        source = SimpleNamespace(architecture=Architecture.from_config(wide))
        job = dataclasses.replace(job, source=source)
        programs = LearnerPrograms(LearnerSpec.of(job), engines.make_kernels("xla", 4))
        real = sum(
            np.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
            for array in programs.moments.values()
        )
        return np.array([memory_estimate(job, hardware, learner_sizes(job, hardware)).state, real])

    estimated, real = state_bytes({"type": kind}) - state_bytes(None)
    assert estimated == pytest.approx(real, rel=0.1)


def test_a_mapping_gets_the_learners_settings_and_no_defaults_for_pre_training(model):
    values = {"learner.learning_rate": 0.5, "learner.warmup_steps": 2, "steps": 4}
    job = engines.make_job(model, values | {"learner.optimizer": {"type": "namo"}})
    chosen = LearnerSpec.of(job).optimizer
    assert [chosen.learning_rate(step) for step in range(4)] == [0.25, 0.5, 0.5, 0.5]
    config = chosen.config
    assert (config.adam_lr, config.weight_decay, config.max_grad_norm) == (0.5, 0, None)

    own = {"type": "adam", "learning_rate": 1, "warmup": 2, "lr_schedule": "linear"}
    job = engines.make_job(model, {"steps": 6, "learner.optimizer": own | {"min_lr_ratio": 0.2}})
    rates = [LearnerSpec.of(job).optimizer.learning_rate(step) for step in range(6)]
    assert rates == pytest.approx([0, 0.5, 1, 0.8, 0.6, 0.4])


@pytest.mark.parametrize(
    ("fields", "values", "norm"),
    [({}, {"learner.max_grad_norm": 3.0}, 3.0), ({"max_grad_norm": 2.0}, {}, 2.0)],
)
def test_the_gradient_is_clipped_once(model, tmp_path, fields, values, norm):
    adam = {"learner.optimizer": {"type": "adam", "beta1": 0.0} | fields}
    engine = LearnerEngine(engines.make_job(model, adam | values), jax.devices()[:1], engines.STORE)
    engine.restore(None)
    engine._gradient = optax.tree.ones_like(engine._gradient)
    engine._grad_norm = float(optax.tree.norm(engine._gradient))
    engine.optim_step(RATE)
    state = batches.saved_state(engine, tmp_path)
    last_gradient = [value for name, value in state.items() if "/mu/" in name]
    assert optax.tree.norm(last_gradient) == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "values", "message"),
    [
        ({"type": "moun"}, {}, "Did you mean muon?"),
        ({"type": "muon", "momentm": 0.9}, {}, "Did you mean momentum?"),
        ({"type": "adam", "lr": 0.1}, {}, "Did you mean learning_rate?"),
        ({"type": "muon", "lr": 0.1}, {}, "muon never reads it"),
        ({"type": "muon", "momentum": "high"}, {}, "learner.optimizer.momentum is 'high'"),
        ({"type": "muon", "nesterov": 3}, {}, "Couldn't parse '3' into a bool"),
        ({"type": "adam", "lr_schedule": "cosin"}, {}, "Unknown lr_schedule 'cosin'"),
        ({"type": "adam", "skip_bad_steps": True}, {}, "skip_bad_steps judges"),
        ({"type": "grug_muon"}, {}, "grug_muon is for models of plain arrays"),
        ({"type": "muonH"}, {"learner.lora_rank": 2}, "muonH keeps each matrix's norm"),
        ({"type": "muonH"}, {"learner.weight_decay": 0.1}, "muonH has no weight decay"),
        ({"type": "muon"}, {"learner.adam_epsilon": 1e-8}, "learner.optimizer.epsilon instead"),
        ({"type": "adam", "warmup": 2}, {"learner.decay": "linear"}, "schedule of its own"),
        ({"type": "adam", "learning_rate": 1}, {"learner.learning_rate": 1e-6}, "its own learning"),
        (AdamConfig(), {"learner.max_grad_norm": 0.5}, "its own max_grad_norm, 1.0"),
        ({"type": "adam"}, {"learner.min_learning_rate": 1e-7}, "learner.decay is none"),
    ],
)
def test_check_names_what_is_wrong_with_a_config(model, optimizer, values, message):
    (error,) = errors(model, optimizer, values)
    assert message in error


def test_check_refuses_an_optimiser_that_cannot_tell_experts_apart(moe):
    (error,) = errors(moe, {"type": "adamH"})
    assert "adamH would treat all the experts of a layer as one tensor" in error
    assert errors(moe, {"type": "adamH"}, {"learner.freeze": ["*.experts.*"]}) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", USABLE)
def test_each_levanter_optimiser_descends_and_resumes_on_another_mesh(model, tmp_path, kind):
    assert errors(model, {"type": kind}) == []
    values = batches.AT_TEMPERATURE | {"learner.microbatch_tokens": 168}
    job = engines.make_job(model, values | {"learner.optimizer": {"type": kind}})
    learner = engines.Learner(job, 2)
    # The first update of some only fills their state.
    losses = [learner.train(batches.datums(), 1e-4).loss for _ in range(4)]
    assert losses[-1] < losses[0]

    learner.set_aside()
    checkpoint = Checkpoint(str(tmp_path), 4, learner.save(str(tmp_path)), {})
    resumed = engines.Learner(job, 1, checkpoint)
    state = batches.saved_state(resumed, tmp_path / "resumed")
    np.testing.assert_equal(state, batches.saved_state(learner, tmp_path / "first"))
    assert all(np.isfinite(value).all() for value in state.values())


@pytest.mark.slow
def test_levanter_s_optimizers_load_on_a_host_without_git():
    variables = {name: value for name, value in os.environ.items() if "GIT_PYTHON" not in name}
    program = [sys.executable, "-c", "import slicerl.learner.levanter_optimizers"]
    ended = subprocess.run(program, env=variables | {"PATH": ""}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
