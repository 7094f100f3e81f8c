"""The model as Levanter sees it: its loss, its masks, its meshes and its checkpoints."""

import dataclasses
import functools

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from levanter.layers.attention_mask import AttentionMask
from levanter.models.lm_model import LmConfig, LmExample, LmHeadModel
from levanter.utils.mesh import MeshConfig, create_mesh_from_axis_specs

import slicerl
from slicerl.errors import InputError
from slicerl.model.skeleton import Skeleton
from slicerl.types import Lora
from tests import engines, oracle, reference, tiny
from tests.model.loaded import MODELS, REFERENCE, load, torchs_logits

TOKENS = REFERENCE["tokens"]
CAUSAL = AttentionMask.causal()
slow = pytest.mark.slow
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0)


def cases(everything, *quick):
    return [pytest.param(case, marks=() if case in quick else slow) for case in everything]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """Returns a variant's model, and a function that gives the oracle's logits for some tokens."""

    @functools.cache
    def build(variant, shape=(1, 1, 1), stacked=True):
        job = engines.make_job(tiny.make_model(tmp_path_factory.mktemp(variant), variant))
        _, skeleton, weights = load(job, shape, stacked=stacked)
        expected = functools.partial(oracle.logits, job, engines.file_weights(job))
        return skeleton.fill(weights), expected

    return build


def row(values):
    return hax.named(jnp.asarray(values), "position")


def example(rows):
    tokens = hax.named(jnp.tile(TOKENS, (rows, 1)), ("batch", "position"))
    return hax.vmap(LmExample.causal, "batch")(tokens)


def token_losses(model, batch):
    return model.compute_next_token_loss(batch, reduction=None, reduction_axis=()).array


def assert_losses_are_torchs(losses, variant):
    """At the positions whose logits are stored, but for the last, which has no next token."""
    places = REFERENCE["positions"][:-1]
    logits = np.float64(torchs_logits(variant)[:-1])
    expected = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(places)), TOKENS[places + 1]]
    for found in np.atleast_2d(losses):
        assert_close(found[places], expected)


@pytest.mark.parametrize("variant", cases(MODELS, "granitemoe", "gpt_oss", "qwen3_5"))
def test_levanters_loss_is_torchs(variant, tmp_path):
    model = slicerl.load_model(tiny.make_model(tmp_path, variant))
    assert isinstance(model, LmHeadModel)
    is_levanters = type(model).compute_next_token_loss is LmHeadModel.compute_next_token_loss
    assert is_levanters == (model.architecture.logit_cap is None)

    @eqx.filter_jit
    def losses(model, batch):
        unpadded = model.resize_vocab(tiny.TOKENS)
        return token_losses(model, batch), token_losses(unpadded, batch)

    padded, unpadded = losses(model, LmExample.causal(row(TOKENS)))
    assert_losses_are_torchs(padded, variant)
    if variant in tiny.FAMILIES:
        assert_close(-unpadded[:-1], reference.load("families")[f"{variant}/next"])


@slow
@pytest.mark.parametrize("variant", ["tied", "gemma3_text", "gpt_oss", "qwen3_5_moe_text"])
def test_a_samplers_model_gives_torchs_logits(variant, tiny_model):
    model, _ = tiny_model(variant, stacked=False)
    logits = model(row(TOKENS), CAUSAL, key=jax.random.key(0))
    assert logits.axes == (model.Pos.resize(len(TOKENS)), model.Vocab)
    assert_close(logits.array[REFERENCE["positions"]], torchs_logits(variant))


@pytest.mark.parametrize("variant", cases(["gpt_oss", "gemma3_text", "qwen3_5"], "qwen3_5"))
def test_segments_see_only_themselves_under_any_batch_axes(variant, tiny_model):
    model, expected = tiny_model(variant)
    tokens = TOKENS[:160].reshape(2, 2, 40)
    segments = np.arange(40) >= np.array([[1, 7], [30, 40]])[..., None]
    axes = ("prompt", "sample", "position")
    named = hax.named(tokens, axes).rearrange(("sample", "position", "prompt"))
    mask = CAUSAL.with_segment_ids(hax.named(-np.int32(segments), axes))

    logits = model(named, mask)
    assert logits.axes == (*named.axes, model.Vocab)
    logits = logits.rearrange((*axes, "vocab")).array
    for index in np.ndindex(2, 2):
        for own in filter(np.any, [segments[index], ~segments[index]]):
            assert_close(logits[index][own], expected(tokens[index][own]))


@pytest.mark.parametrize("variant", cases(["llama", "qwen3_5"], "llama"))
def test_interleaved_segments_are_placed_by_their_pos_ids(variant, tiny_model):
    model, expected = tiny_model(variant)
    places = np.arange(20)
    mask = CAUSAL.with_segment_ids(row(places % 2))
    logits = model(row(TOKENS[:20]), mask, pos_ids=row(places // 2)).array
    for first in 0, 1:
        assert_close(logits[first::2], expected(TOKENS[first:20:2]))


def test_the_window_of_a_mask_narrows_a_layers_own(tiny_model, tmp_path):
    model, _ = tiny_model("mistral_window")
    job = engines.make_job(tiny.make_model(tmp_path, "mistral_window", sliding_window=5))
    expected = oracle.logits(job, engines.file_weights(job), TOKENS[:40])
    assert_close(model(row(TOKENS[:40]), AttentionMask.causal(sliding_window=5)).array, expected)


@slow
def test_other_masks_mean_what_they_do_in_levanters_llama(tiny_model):
    from levanter.models.llama import LlamaConfig

    ours, _ = tiny_model("llama")
    architecture = ours.architecture
    config = tiny.make_config("llama")
    theirs = LlamaConfig(
        hidden_dim=architecture.hidden,
        intermediate_dim=config["intermediate_size"],
        num_layers=len(architecture.layers),
        num_heads=architecture.attention.heads,
        num_kv_heads=architecture.kv_heads,
        layer_norm_epsilon=architecture.norm.eps,
    )
    rope = dataclasses.replace(theirs.rope, theta=config.get("rope_theta", 10_000))
    theirs = dataclasses.replace(theirs, rope=rope).build(ours.Vocab, key=jax.random.key(0))
    weights = jax.tree.map(jnp.asarray, tiny.make_weights(config))
    theirs = hax.state_dict.from_torch_compatible_state_dict(theirs, weights)
    tokens = row(TOKENS[:16])
    seen = np.random.RandomState(0).rand(16, 16) < 0.5
    explicit = hax.named(jnp.asarray(seen | np.eye(16, dtype=bool)), ("position", "key_position"))
    for mask in [
        None,
        explicit,
        CAUSAL & AttentionMask.explicit(explicit),
        AttentionMask.causal(offset=2),
        AttentionMask.bidirectional_sliding_window(3),
    ]:
        assert_close(ours(tokens, mask).array, theirs(tokens, mask).array)


@slow
@pytest.mark.parametrize("variant", ["olmo3", "gpt_oss"])
@pytest.mark.parametrize("length", [1024, 1100])
def test_long_rows_are_right_with_or_without_flash_attention(variant, length, tiny_model):
    model, expected = tiny_model(variant)
    tokens = np.resize(TOKENS, length)
    mask = CAUSAL.with_segment_ids(row(np.int32(np.arange(length) >= 700)))
    logits = model(row(tokens), mask, pos_ids=row(np.arange(length) % 700)).array
    assert_close(logits, np.concatenate([expected(tokens[:700]), expected(tokens[700:])]))


def test_what_cannot_be_honoured_is_refused_by_name(tiny_model):
    hybrid, _ = tiny_model("qwen3_5")
    windowed, _ = tiny_model("gpt_oss")
    tokens = row(TOKENS)
    explicit = CAUSAL.materialize(tokens.axes[0], tokens.axes[0].alias("key_position"))
    for model, mask, named in [
        (hybrid, None, "not causal, but qwen3_5 has delta-rule layers"),
        (hybrid, explicit, "explicit_mask"),
        (hybrid, AttentionMask.causal(offset=1), "causal_offset"),
        (hybrid, AttentionMask.causal(sliding_window=4), "sliding_window"),
        (hybrid, AttentionMask.bidirectional_sliding_window(4), "bidirectional_window"),
        (windowed, None, "not causal, but gpt_oss has layers with a sliding window"),
        (windowed, np.tri(len(TOKENS)), "attn_mask is a ndarray"),
    ]:
        with pytest.raises(InputError, match=named):
            model(tokens, mask)
    with pytest.raises(InputError, match="input_ids has no axis"):
        hybrid(hax.named(TOKENS, "time"), CAUSAL)
    # Levanter's `__call__` would answer a TypeError by trying again without pos_ids.
    for pos_ids in np.arange(len(TOKENS)), row(np.arange(3)):
        with pytest.raises(InputError, match="pos_ids"):
            hybrid(tokens, CAUSAL, pos_ids=pos_ids)


def levanters_mesh(devices):
    config = MeshConfig(axes={"data": -1, "model": 2})
    ici_axes, dcn_axes = config.axis_shapes(len(devices), 1)
    mesh = create_mesh_from_axis_specs(ici_axes=ici_axes, dcn_axes=dcn_axes, devices=devices)
    return mesh, config


@pytest.mark.parametrize("variant", cases(["llama", "gpt_oss", "qwen3_5_moe_text"], "llama"))
def test_the_gradient_under_levanters_mesh_is_the_slope_of_the_loss(variant, tiny_model):
    model, _ = tiny_model(variant, (1, 2, 2))
    mesh, config = levanters_mesh(jax.devices())
    with hax.partitioning.set_mesh(mesh), hax.axis_mapping(config.resolved_compute_mapping):
        model = hax.shard(model, config.resolved_param_mapping)

        @hax.named_jit
        @functools.partial(eqx.filter_value_and_grad, has_aux=True)
        def loss_and_gradient(model, batch):
            losses = token_losses(model, batch)
            return losses.mean(), losses

        batch = example(4)
        (before, losses), gradient = loss_and_gradient(model, batch)
        stepped = jax.tree.map(lambda weight, slope: weight - 1e-4 * slope, model, gradient)
        (after, _), _ = loss_and_gradient(stepped, batch)
    assert_losses_are_torchs(losses, variant)
    squares = sum(np.square(slope).sum() for slope in jax.tree.leaves(gradient))
    assert (before - after) / 1e-4 == pytest.approx(squares, rel=0.02)


@pytest.mark.parametrize("variant", cases(["llama", "qwen3_5_moe_text"], "llama"))
@pytest.mark.parametrize(
    ("shape", "devices", "jit"),
    [
        ((1, 1, 1), 2, False),
        ((1, 2, 2), 4, True),
        pytest.param((1, 2, 2), 2, False, marks=slow),
        pytest.param((1, 2, 2), 4, False, marks=slow),
    ],
)
def test_the_weights_may_lie_on_another_mesh_than_the_active_one(
    variant, shape, devices, jit, tiny_model
):
    """JAX lets a jit take arrays of another mesh only if it has the same devices."""
    model, _ = tiny_model(variant, shape)
    mesh, config = levanters_mesh(jax.devices()[-devices:])
    with jax.set_mesh(mesh), hax.axis_mapping(config.resolved_compute_mapping):
        losses = (eqx.filter_jit(token_losses) if jit else token_losses)(model, example(2))
    assert_losses_are_torchs(losses, variant)


@slow
@pytest.mark.parametrize("variant", ["llama", "qwen3_5_moe_text"])
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("is_active", [False, True])
def test_a_mesh_may_have_explicit_axes(variant, jit, is_active, tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
    model = slicerl.load_model(tiny.make_model(tmp_path, variant), mesh)
    with jax.set_mesh(mesh if is_active else None):
        losses = (eqx.filter_jit(token_losses) if jit else token_losses)(model, example(2))
    assert_losses_are_torchs(np.asarray(losses), variant)


@slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_model_is_loaded_and_used_while_another_mesh_is_active(kind, tmp_path):
    own, other = (
        jax.make_mesh((2,), ("data",), (kind,), devices=devices)
        for devices in (jax.devices()[:2], jax.devices()[2:])
    )
    with jax.set_mesh(other):
        model = slicerl.load_model(tiny.make_model(tmp_path, "granitemoe"), own)
        losses = token_losses(model, example(2))
        logits = model(row(TOKENS), CAUSAL)
    assert_losses_are_torchs(np.asarray(losses), "granitemoe")
    assert_close(np.asarray(logits.array)[REFERENCE["positions"]], torchs_logits("granitemoe"))


@slow
def test_adapters_count_as_if_merged(tmp_path):
    job = engines.make_job(tiny.make_model(tmp_path, "llama"))
    _, _, weights = load(job, (1, 1, 1), stacked=False)
    skeleton = Skeleton(job.architecture, stacked=False, lora=Lora(2, 6))
    random = np.random.RandomState(0)
    name = "model.layers.1.mlp.up_proj"
    down, up = (
        np.float32(random.normal(0, 0.2, skeleton.leaves[f"{name}.lora_{part}.weight"].shape))
        for part in "AB"
    )
    model = skeleton.fill(weights | {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up})
    merged = engines.file_weights(job)
    merged[f"{name}.weight"] = merged[f"{name}.weight"] + 3 * up @ down
    assert_close(model(row(TOKENS), CAUSAL).array, oracle.logits(job, merged, TOKENS))


@pytest.mark.parametrize("variant", cases(["tied", "qwen3_5_moe"], "tied"))
def test_a_config_builds_a_random_model_of_any_vocabulary(variant, tiny_model):
    model, _ = tiny_model(variant)
    config = dataclasses.replace(model.config, max_seq_len=32)
    assert isinstance(config, LmConfig)
    vocab = hax.Axis("vocab", 70)
    new = eqx.filter_jit(config.build)(vocab, key=jax.random.key(0))
    assert (new.Vocab, new.Pos, new.Embed) == (vocab, hax.Axis("position", 32), model.Embed)
    assert config.total_trainable_params(70) == sum(a.size for a in jax.tree.leaves(new))
    assert config.flops_per_token(71, 9) - config.flops_per_token(70, 9) == 2 * model.Embed.size

    matrices = [np.ravel(a) for a in jax.tree.leaves(new) if a.size > 256]
    assert all(matrix.std() > 0 for matrix in matrices)
    assert len({np.sign(matrix[:64]).tobytes() for matrix in matrices}) == len(matrices)
    grown = model.resize_vocab(70, jax.random.key(0))
    assert jax.tree.map(np.shape, jax.tree.leaves(grown)) == [a.shape for a in jax.tree.leaves(new)]
    assert grown.config.architecture.vocab_size == grown.vocab_size == 70


@slow
@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("variant", ["tied", "gpt_oss", "qwen3_5_moe"])
def test_levanters_checkpoints_hold_it(variant, stacked, tiny_model, tmp_path):
    from levanter.checkpoint import load_checkpoint, save_checkpoint

    model, _ = tiny_model(variant, (1, 2, 2), stacked)
    save_checkpoint(model, step=0, checkpoint_path=str(tmp_path))
    template = eqx.filter_eval_shape(model.config.build, model.Vocab, key=jax.random.key(0))
    mesh, config = levanters_mesh(jax.devices()[:2])
    with hax.partitioning.set_mesh(mesh):
        loaded = load_checkpoint(
            template, str(tmp_path), mesh=mesh, axis_mapping=config.resolved_param_mapping
        )
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert all(map(np.array_equal, jax.tree.leaves(loaded), jax.tree.leaves(model)))
