"""The routing of experts, and the precision of the router and the rotary embedding."""

import json

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np

from slicerl.model.architecture import Architecture
from slicerl.model.layers.attention import RotaryTable
from slicerl.model.layers.experts import MoE
from slicerl.model.layers.projections import Parameters
from slicerl.model.spec import ExpertsSpec
from tests import engines, oracle, reference, tiny
from tests.model.loaded import load

TOKENS = reference.load("logits")["tokens"][:40]


def test_unlike_layers_follow_their_own_part_of_a_routing(tmp_path):
    """With a window in every other layer, the scan holds layers 0 and 2 apart from 1 and 3."""
    job = engines.make_job(tiny.make_model(tmp_path, "gpt_oss", num_hidden_layers=4))
    _, skeleton, weights = load(job, (1, 1, 1))
    kernels = engines.make_kernels("xla")
    random = np.random.RandomState(0)
    routing = random.rand(len(TOKENS), 4, 4).argsort(-1)[..., :2].astype(np.int8)
    routing[::3] = -1
    positions = np.arange(len(TOKENS))[None]

    @jax.jit
    def run(weights):
        model = skeleton.fill(weights)
        visible = np.full_like(positions, len(TOKENS))
        mixers = kernels.packed_mixers(visible, positions, len(TOKENS), job.architecture.windows)
        hidden, own = model.forward(TOKENS[None], positions, mixers, kernels, routing=routing[None])
        return hidden[0] @ model.head_weight.T, own[0]

    logits, own = run(weights)
    files = engines.file_weights(job)
    np.testing.assert_allclose(logits, oracle.logits(job, files, TOKENS, routing), atol=1e-4)
    np.testing.assert_array_equal(own, oracle.choices(job, files, TOKENS, routing))
    assert np.abs(logits - oracle.logits(job, files, TOKENS)).max() > 0.1


def chosen(router, x, dtype):
    spec = ExpertsSpec(count=2, chosen=1, width=2, activation="silu")
    embed = hax.Axis("embed", 2)

    @jax.jit
    def route(router, x):
        mixture = MoE.init(spec, embed, jax.random.key(0))
        cast = Parameters(hax.named(router.astype(dtype), ("route", "embed")), None)
        x = hax.named(x.astype(dtype)[None, None], ("batch", "position", "embed"))
        mixture = eqx.tree_at(lambda part: part.router, mixture, cast)
        return mixture(x, None, None, lambda x, *_: x, engines.make_kernels("xla").mesh)[1]

    return route(np.float32(router), np.float32(x)).item()


def test_scores_that_bfloat16_would_round_to_a_tie_are_told_apart():
    assert chosen([[1, 0], [1, 1]], [1, 2**-10], jnp.bfloat16) == 1


def test_digits_of_the_learners_weights_that_the_sampler_lacks_do_not_route():
    router = [[1, 0], [1 + 2**-10, 0]]
    assert chosen(router, [1, 0], jnp.float32) == 1
    assert chosen(router, [1, 0], jnp.bfloat16) == 0


def test_a_bfloat16_head_is_turned_by_the_true_angles_at_far_positions():
    """Sampler and learner both rotate through `RotaryTable`."""
    config = json.loads(tiny.make_files("llama")["config.json"])
    config |= {"head_dim": 128, "rope_theta": 1e6, "max_position_embeddings": 32768}
    rope = Architecture.from_config(config).attention.rope
    positions = np.int32([4095, 32767])
    first_half = jnp.tile(jnp.arange(128) < 64, (2, 1)).astype(jnp.bfloat16)

    @jax.jit
    def rotated(positions, x):
        table = RotaryTable.at(rope, hax.named(positions, ["position"]))
        return table.rotate(hax.named(x, ["position", "head_size"])).array

    angles = positions[:, None] * 1e6 ** (-np.arange(64) / 64)
    found = rotated(positions, first_half)
    assert found.dtype == jnp.bfloat16
    expected = np.concatenate([np.cos(angles), np.sin(angles)], 1)
    np.testing.assert_allclose(np.float32(found), expected, atol=0.01, rtol=0)
