"""Levanter's checkpoints in both directions, held against Levanter's own classes."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import httpx
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import slicerl
from slicerl import storage
from slicerl.checkpoints.export import export
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.model.architecture import EMBEDDING
from slicerl.model.skeleton import Skeleton
from slicerl.types import Manifest, Version
from slicerl.weights import levanter, loading, pieces, shards
from slicerl.weights.source import read_architecture, resolve
from tests import engines, mock_hub, oracle, runs, s3, tiny
from tests.checkpoints.handmade import run_with
from tests.cluster.pretend import pretend_cluster
from tests.runs import command
from tests.tiny_families import FAMILIES
from tests.weights import levanter_models as reference

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
PLAIN_OLMO3 = {"rope_scaling": None}
SLOW = pytest.mark.slow
SAME_MATHS = [
    pytest.param("llama", {}, id="llama"),
    pytest.param("qwen3", {"tie_word_embeddings": True}, id="qwen3-tied"),
    pytest.param("tied", {}, id="llama-tied", marks=SLOW),
    pytest.param("qwen3", {}, id="qwen3", marks=SLOW),
    pytest.param("llama3_rope", {}, id="llama3-rope", marks=SLOW),
    pytest.param("linear_rope", {}, id="linear-rope", marks=SLOW),
    pytest.param("llama", {"rope_scaling": YARN}, id="yarn", marks=SLOW),
    pytest.param("qwen2", {}, id="qwen2", marks=SLOW),
    pytest.param("qwen2_window", {"sliding_window": 512}, id="qwen2-idle-window", marks=SLOW),
    pytest.param("qwen3_moe", {}, id="qwen3-moe", marks=SLOW),
    pytest.param("mistral", {"sliding_window": None}, id="mistral", marks=SLOW),
    pytest.param("olmo2", {}, id="olmo2", marks=SLOW),
    pytest.param("olmo2", {"attention_bias": True}, id="olmo2-biased", marks=SLOW),
    pytest.param("olmo3", PLAIN_OLMO3, id="olmo3", marks=SLOW),
    pytest.param(
        "olmo3",
        PLAIN_OLMO3 | {"layer_types": ["sliding_attention"] * 2},
        id="olmo3-stacked",
        marks=SLOW,
    ),
]
DECODERS = [
    pytest.param(variant, marks=() if variant in ("gpt_oss", "qwen3_5_moe") else SLOW)
    for variant in ("llama", "tied", "qwen2", "qwen3", "mistral", *FAMILIES)
]


def make_base(folder, variant="llama", **overrides):
    """A base has no weights here, so none can be used by mistake."""
    tiny.make_model(folder, variant, **overrides)
    Path(folder, "model.safetensors").unlink()
    return str(folder)


def open_model(name, base, **settings):
    return resolve(ModelConfig(name=str(name), base=base and str(base), **settings))


def refusal(name, base):
    with pytest.raises(InputError) as caught:
        open_model(name, base)
    return str(caught.value)


def weights_of(name, base):
    return engines.file_weights(engines.make_job(str(name), {"model.base": base}))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4 * np.abs(expected).max(), rtol=0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def checkpoint(base, tmp_path_factory):
    """A trainer's state, saved from four devices. Tests must not change it."""
    folder = tmp_path_factory.mktemp("levanter") / "step-7"
    return reference.save(reference.random_model(base), folder, reference.mesh_of(2, 2))


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "steps/step-7")


@pytest.mark.parametrize(("variant", "overrides"), SAME_MATHS)
def test_a_checkpoint_gives_levanters_logits_on_another_mesh(variant, overrides, tmp_path):
    base = make_base(tmp_path / "base", variant, **overrides)
    theirs = reference.random_model(base)
    folder = reference.save(theirs, tmp_path / "step-7", reference.mesh_of(4, 1))
    mesh = reference.mesh_of(1, 2)
    ours = slicerl.load_model(folder, mesh, base=base)
    assert_close(reference.logits(ours, mesh), reference.logits(theirs))


@pytest.mark.parametrize(("variant", "overrides"), SAME_MATHS)
def test_levanter_computes_the_same_from_an_export(variant, overrides, tmp_path, capsys):
    model = tiny.make_model(tmp_path / "model", variant, **overrides)
    job = engines.make_job(tiny.make_model(tmp_path / "later", variant, seed=1, **overrides))
    trained = engines.file_weights(job)
    out = tmp_path / "out"
    command(capsys, "export", run_with(model, trained, tmp_path), out, "--format", "levanter")

    mesh = reference.mesh_of(2, 2)
    theirs = reference.load(out, out / "base", mesh)
    assert_close(reference.logits(theirs, mesh), oracle.logits(job, trained, reference.TOKENS))
    assert json.loads((out / "metadata.json").read_text())["step"] == 3
    np.testing.assert_equal(weights_of(out, model), trained)
    assert f"Set model.base to {out}/base" in refusal(out, None)


@pytest.mark.parametrize("variant", DECODERS)
def test_a_loaded_model_that_levanter_saved_is_read_back(variant, tmp_path):
    base = make_base(tmp_path / "base", variant)
    model = tiny.make_model(tmp_path / "model", variant, seed=1)
    mesh = reference.mesh_of(2, 2)
    trained = jax.tree.map(lambda array: -array, slicerl.load_model(model, mesh))
    folder = reference.save(trained, tmp_path / "step-7", mesh)
    expected = {name: -tensor for name, tensor in weights_of(model, None).items()}
    np.testing.assert_equal(weights_of(folder, base), expected)
    loaded = slicerl.load_model(folder, reference.mesh_of(1, 2), base=base)
    jax.tree.map(np.testing.assert_array_equal, loaded, trained)


@pytest.mark.parametrize("variant", ["gemma3", pytest.param("gemma4_text", marks=pytest.mark.slow)])
def test_a_decoder_may_be_bare_unscanned_or_resized(variant, tmp_path):
    base = make_base(tmp_path / "base", variant)
    model = tiny.make_model(tmp_path / "model", variant, seed=1)
    expected = weights_of(model, None)
    skeleton = Skeleton(open_model(model, None).architecture, stacked=False)
    decoder = skeleton.fill(
        {name: expected[name].reshape(leaf.shape) for name, leaf in skeleton.leaves.items()}
    )
    for rows in 72, 60:
        resized = decoder.resize_vocab(rows, jax.random.key(0))
        folder = reference.save(resized, tmp_path / f"rows-{rows}", in_state=False)
        fitted = expected | {name: expected[name][:rows] for name in expected if "embed_" in name}
        np.testing.assert_equal(weights_of(folder, base), fitted)
    assert "lacks arrays" in refusal(folder, make_base(tmp_path / "other", "qwen2"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gpt_oss_mxfp4", "qwen3_5_moe"])
def test_a_run_from_a_saved_decoder_is_exported(variant, tmp_path, caplog):
    model = tiny.make_model(tmp_path / "model", variant)
    folder = reference.save(slicerl.load_model(model), tmp_path / "step-7")
    given = runs.values(folder, tmp_path, steps=1, model__base=model, learner__lora_rank=2)
    runs.train(given)
    export(given["run_dir"], str(tmp_path / "out"))
    assert ("such as a vision tower" in caplog.text) == (variant == "qwen3_5_moe")
    exported = slicerl.load_model(tmp_path / "out")
    jax.tree.map(np.testing.assert_array_equal, exported, slicerl.load_model(given["run_dir"]))


@pytest.mark.slow
def test_checkpoints_are_written_and_read_in_a_bucket(base, model, tmp_path, capsys):
    trained = weights_of(tiny.make_model(tmp_path / "later", seed=1), None)
    words = ["export", run_with(model, trained, tmp_path), "--format", "levanter"]
    theirs = reference.random_model(base)
    with s3.serving() as bucket, pytest.MonkeyPatch.context() as patch:
        by_address = os.environ["AWS_ENDPOINT_URL"]
        # TensorStore's curl takes BUCKET.localhost for loopback, and asks no name server.
        patch.setenv("AWS_ENDPOINT_URL", by_address.replace("127.0.0.1", "localhost"))
        patch.setenv("no_proxy", "*")
        out = f"{bucket.url}/out"
        command(capsys, *words, out)
        np.testing.assert_equal(weights_of(out, f"{out}/base"), trained)
        np.testing.assert_equal(
            np.asarray(reference.load(out, base).lm_head.weight.array), trained["lm_head.weight"]
        )

        folder = reference.save(theirs, f"{bucket.url}/step-7", reference.mesh_of(2, 2))
        ours = slicerl.load_model(folder, reference.mesh_of(), base=base)
        assert_close(reference.logits(ours), reference.logits(theirs))

        patch.setenv("AWS_ENDPOINT_URL", by_address)
        assert "the IP address 127.0.0.1" in refusal(folder, base)
        assert "the IP address 127.0.0.1" in command(capsys, *words, out, status=2)


@pytest.mark.parametrize("refusal", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_a_passing_refusal_does_not_end_a_read(base, tmp_path, monkeypatch, refusal):
    folder = reference.save(reference.random_model(base), tmp_path / "step-7")
    expected = weights_of(folder, base)
    with s3.serving() as bucket, monkeypatch.context() as patch:
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            storage.write(f"{bucket.url}/step-7/{file.relative_to(folder)}", file.read_bytes())
        by_name = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
        patch.setenv("AWS_ENDPOINT_URL", by_name)
        patch.setenv("no_proxy", "*")
        source = open_model(f"{bucket.url}/step-7", base)
        left = bucket.fail(refusal, 1)
        tensors = source.tensors()
        assert not left
        left = bucket.fail(refusal, 1)
        np.testing.assert_array_equal(tensors[EMBEDDING][(slice(None),)], expected[EMBEDDING])
        assert not left


def test_an_export_holds_one_stack_in_memory_at_a_time(model, tmp_path, monkeypatch):
    source = open_model(model, None)
    made = []
    alive = []
    make = levanter._DeferredArray.__array__

    def counting(self, dtype=None, copy=None):
        alive.append(sum(array() is not None for array in made))
        array = make(self)
        made.append(weakref.ref(array))
        return array

    monkeypatch.setattr(levanter._DeferredArray, "__array__", counting)
    bfloat16 = np.dtype(ml_dtypes.bfloat16)
    levanter.write(str(tmp_path), source.architecture, source.tensors(), bfloat16, 1)
    # TensorStore may let go of an array a moment after it reports the write as done.
    assert len(made) == 12 and max(alive) <= 2
    expected = load_file(f"{model}/model.safetensors")
    np.testing.assert_equal(
        weights_of(tmp_path, model), {name: a.astype(bfloat16) for name, a in expected.items()}
    )


def test_bare_unscanned_and_unlisted_checkpoints_hold_the_same(base, checkpoint, copy, tmp_path):
    expected = weights_of(checkpoint, base)
    scanned = reference.random_model(base)
    bare = reference.save(scanned, tmp_path / "bare", in_state=False)
    np.testing.assert_equal(weights_of(bare, base), expected)

    (copy / "manifest.json").unlink()  # As older releases of Levanter left it.
    np.testing.assert_equal(weights_of(copy, base), expected)

    blocks = reference.random_model(base, scan_layers=False)
    found = weights_of(reference.save(blocks, tmp_path / "blocks"), base)
    for layer, block in enumerate(blocks.transformer.layers.blocks):
        query = block.self_attn.q_proj.weight.array.reshape(32, 32)
        np.testing.assert_array_equal(found[f"model.layers.{layer}.self_attn.q_proj.weight"], query)


def test_any_box_of_a_tensor_can_be_read(base, checkpoint):
    tensors = pickle.loads(pickle.dumps(open_model(checkpoint, base))).tensors()
    for module in "q_proj", "k_proj", "o_proj":
        tensor = tensors[f"model.layers.1.self_attn.{module}.weight"]
        whole = tensor[:, :]
        np.testing.assert_array_equal(tensor[3:13, 5:27], whole[3:13, 5:27])
        np.testing.assert_array_equal(tensor.whole_rows((slice(8, 16),))[1:, :], whole[9:16])


@pytest.mark.parametrize("is_learner", [True, False])
def test_no_host_fetches_the_chunks_of_another(base, tmp_path, monkeypatch, is_learner):
    """Each device stands for a host. Levanter cut each matrix in four along `embed`."""
    folder = reference.save(reference.random_model(base), tmp_path, reference.mesh_of(4, 1))
    monkeypatch.setattr(loading, "_host", lambda device: device.id)
    source = open_model(folder, base)
    leaves = Skeleton(source.architecture, stacked=is_learner).leaves
    mesh = reference.mesh_of(2, 2)
    targets = shards.abstract(leaves.values(), mesh, np.dtype("float32"), fsdp=is_learner)
    tensors = pieces.from_model_files(source.tensors())

    name = next(name for name in leaves if "gate_proj" in name)
    first = leaves[name].tensor_names[0]
    stored = tensors.boxes(first), tensors.chunk_columns(first)
    boxes = loading.choose(leaves[name], targets[name].sharding, *stored).boxes
    assert sorted(boxes.values()) == [((0, 64), (start, start + 8)) for start in (0, 8, 16, 24)]

    expected = weights_of(folder, base)
    for name, array in loading.load(tensors, leaves, targets).items():
        stack = np.stack([expected[one] for one in leaves[name].tensor_names])
        np.testing.assert_array_equal(array, stack.reshape(array.shape))


def test_a_chunk_is_fetched_once_for_all_its_layers(tmp_path, monkeypatch):
    base = make_base(tmp_path / "base", num_hidden_layers=12)
    folder = reference.save(reference.random_model(base), tmp_path / "step-7", in_state=False)
    # With two stacks of 98 kB, the cache holds about half of this model.
    monkeypatch.setattr(levanter, "_SPARE_CACHE_BYTES", 50_000)
    monkeypatch.setattr(loading, "_AHEAD_BYTES", 10_000)
    source = open_model(folder, base)
    leaves = Skeleton(source.architecture, stacked=False).leaves
    targets = shards.abstract(leaves.values(), reference.mesh_of(), np.dtype("float32"), fsdp=False)
    tensors = pieces.from_model_files(source.tensors())

    before = reference.tensorstore_count("ocdbt/read")
    loading.load(tensors, leaves, targets)
    assert reference.tensorstore_count("ocdbt/read") - before == len(source.levanter.shapes)


@pytest.mark.parametrize(("rows", "kept"), [(72, 64), (60, 60)])
def test_a_vocabulary_of_levanters_size_is_fitted(base, tmp_path, rows, kept):
    theirs = reference.random_model(base, rows=rows)
    folder = reference.save(theirs, tmp_path / "step-7")
    source = open_model(folder, base)
    assert source.architecture.vocab_size == kept
    assert json.loads(source.files["config.json"])["vocab_size"] == kept
    assert read_architecture(ModelConfig(name=folder, base=base)) == source.architecture
    found = weights_of(folder, base)
    embedding = theirs.embeddings.token_embeddings.weight.array
    np.testing.assert_array_equal(found[EMBEDDING], embedding[:kept])
    np.testing.assert_array_equal(found["lm_head.weight"], theirs.lm_head.weight.array[:kept])


@pytest.mark.parametrize("rows", [56, 1024])
def test_another_tokenizers_vocabulary_is_refused(base, tmp_path, rows):
    folder = reference.save(reference.random_model(base, rows=rows), tmp_path)
    assert f"token_embeddings/weight is ({rows}, 32) and not (64, 32)" in refusal(folder, base)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"intermediate_size": 48}, "gate_proj/weight is (2, 64, 32) and not (2, 48, 32)"),
        ({"num_hidden_layers": 3}, "other shapes"),
        # These matrices have the checkpoint's sizes, and only their heads differ.
        ({"num_attention_heads": 2, "num_key_value_heads": 1}, "q_proj/weight is (2, 2, 2, 8, 32)"),
        ({"tie_word_embeddings": True}, "no place for: lm_head/weight"),
        ({"model_type": "qwen2"}, "lacks arrays"),
    ],
)
def test_a_base_of_other_shapes_is_refused(checkpoint, tmp_path, overrides, named):
    message = refusal(checkpoint, make_base(tmp_path, **overrides))
    assert named in message and "Set model.base to the model whose config" in message


@pytest.mark.parametrize(
    ("variant", "overrides", "named"),
    [
        ("gemma3_text", {}, "family gemma3_text"),
        ("granitemoe", {}, "family granitemoe"),
        ("smollm3", {}, "family smollm3"),
        ("head_dim", {}, "head_dim"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_window", {}, "sliding_window"),
        ("qwen3_moe_mixed", {}, "mlp_only_layers"),
        ("mistral", {}, "sliding_window"),
        ("mistral", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("mistral", {"rope_scaling": YARN}, "rope_scaling"),
        ("olmo3", {}, "separate rope"),
        ("yarn_attention_factor", {}, "attention_factor"),
        ("yarn_options", {}, "mscale_all_dim"),
        ("yarn_options", {}, "truncate"),
        ("llama", {"rope_scaling": YARN | {"mscale": 2.0}}, "mscale"),
        ("llama", {"rope_scaling": YARN | {"beta_slow": 0.01}}, "beta_slow"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "original_max_position"),
    ],
)
def test_what_levanter_computes_differently_is_refused_both_ways(
    variant, overrides, named, checkpoint, tmp_path, capsys
):
    model = tiny.make_model(tmp_path / "model", variant, **overrides)
    assert named in refusal(checkpoint, model)
    run_dir = run_with(model, {"model.norm.weight": np.ones(32, np.float32)}, tmp_path)
    out = tmp_path / "out"
    assert named in command(capsys, "export", run_dir, out, "--format", "levanter", status=2)
    assert not out.exists()


def test_wrong_names_say_what_to_set(base, model, copy, tmp_path):
    assert "Set model.base to the Hugging Face model" in refusal(copy, None)
    assert f"model.base is set, but there is no Levanter checkpoint at {model}" in refusal(
        model, base
    )
    assert "Set model.base to a Hub id" in refusal(copy, tmp_path / "nowhere")

    unfinished = shutil.copytree(copy, copy.with_name("step-10"))
    (unfinished / "metadata.json").unlink()
    shutil.copytree(copy, copy.with_name("step-2"))
    assert "is unfinished" in refusal(unfinished, base)
    assert refusal(copy.parent, base).endswith(f"The newest that is finished is {copy}")


def test_a_damaged_checkpoint_is_named(base, copy):
    for file in (copy / "d").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=f"Cannot read the Levanter checkpoint {copy}"):
        weights_of(copy, base)
    (copy / "manifest.json").write_text("{")
    assert "manifest.json is damaged" in refusal(copy, base)
    (copy / "manifest.ocdbt").unlink()
    assert "has no manifest.ocdbt" in refusal(copy, base)


def test_of_a_base_on_the_hub_no_weights_are_asked_for(checkpoint, model, base, tmp_path):
    repo = mock_hub.Repo(Path(model))
    with mock_hub.serve({"acme/tiny": repo}, tmp_path / "home"):
        source = open_model(checkpoint, "acme/tiny", revision=repo.commit)
    assert "model.safetensors" not in repo.sent
    assert source.fingerprint == open_model(checkpoint, base).fingerprint


@pytest.mark.parametrize("is_decoder", [False, pytest.param(True, marks=SLOW)])
def test_a_check_imports_no_jax(base, checkpoint, tmp_path, is_decoder):
    if is_decoder:
        checkpoint = reference.save(slicerl.load_model(checkpoint, base=base), tmp_path / "ours")
    given = runs.values(checkpoint, tmp_path, model__base=base)
    program = (
        "import sys; from slicerl.preflight.check import check; "
        f"found = check({given!r}); assert found.job.source.levanter and not found.errors; "
        "assert not {'jax', 'levanter'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_run_trains_resumes_and_exports_with_lora_and_kl(base, model, copy, tmp_path, capsys):
    """This base does have weights, and they are not the checkpoint's."""
    changes = {"model__base": model, "learner__lora_rank": 2, "learner__kl_coef": 0.1}
    given = runs.values(str(copy), tmp_path, steps=1, **changes)
    history = runs.train(given)
    job = engines.make_job(str(copy), {"model.base": base})
    initial = engines.file_weights(job)
    first = next(history.rollouts(0))
    sampled = np.flatnonzero(first["sampled"])
    tokens = first["tokens"]
    expected = oracle.logprobs(job, initial, tokens[: sampled[0]], tokens[sampled[0] :])
    np.testing.assert_allclose(np.array(first["logprobs"])[sampled], expected, atol=1e-4)
    assert history.steps()[0]["kl"] < 1e-8 and history.steps()[0]["mismatch_kl"] < 1e-8

    moved = shutil.move(copy, tmp_path / "moved")
    assert len(runs.train(given | {"steps": 2, "model.name": str(moved)}).steps()) == 2
    other = reference.save(reference.random_model(base, seed=1), copy)
    with pytest.raises(InputError, match="was started with another model"):
        runs.train(given | {"steps": 3, "model.name": other})

    command(capsys, "export", given["run_dir"], tmp_path / "merged")
    command(capsys, "export", given["run_dir"], tmp_path / "adapter", "--adapter")
    command(capsys, "export", given["run_dir"], tmp_path / "back", "--format", "levanter")
    merged = load_file(tmp_path / "merged/model.safetensors")
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")
    name = "model.layers.1.mlp.up_proj"
    down, up = (adapter[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
    assert np.abs(up).max() > 0
    np.testing.assert_allclose(merged[f"{name}.weight"], initial[f"{name}.weight"] + 2 * up @ down)
    np.testing.assert_equal(merged[EMBEDDING], initial[EMBEDDING])
    np.testing.assert_equal(weights_of(tmp_path / "back", base), merged)

    shutil.rmtree(moved)
    assert "which is gone" in command(capsys, "export", given["run_dir"], tmp_path / "x", status=2)


@pytest.mark.slow
def test_a_sampler_with_copied_heads_reads_it(base, checkpoint):
    values = {"model.base": base, "sampling.tensor_parallel": 4}
    job = engines.make_job(checkpoint, values)
    sampler = engines.make_sampler(job, Manifest(Version(1, 0), chunks=()), devices=4)
    prompt = tiny.ids("say a")
    reply = engines.generate(sampler, [engines.request(0, prompt)])[0][0]
    expected = oracle.logprobs(job, engines.file_weights(job), prompt, reply.tokens)
    np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)


@pytest.mark.slow
def test_it_trains_on_ray_and_is_evaluated(base, checkpoint, model, tmp_path, capsys):
    given = runs.values(checkpoint, tmp_path, model__base=base, steps=2)
    runs.finish(runs.start("train", *runs.flags(given | {"cluster.mode": "local"}), devices=2))
    steps = slicerl.open_run(given["run_dir"]).metrics()
    assert len(steps) == 2 and max(step["mismatch_kl"] for step in steps) < 1e-8

    words = ["eval", *runs.flags(given), "--json"]
    result = json.loads(command(capsys, *words, "--against", checkpoint))
    assert result["model"] == checkpoint and result["difference"]["mean"] == 0
    assert json.loads(command(capsys, *words, "--against", model))["against"]["model"] == model


@pytest.mark.slow
def test_it_trains_on_slices_and_is_its_own_teacher(base, checkpoint, tmp_path):
    given = runs.values(checkpoint, tmp_path, model__base=base, steps=2) | {
        "learner.algorithm": "distill",
        "teacher.name": checkpoint,
        "teacher.base": base,
        "cluster.mode": "attach",
        "cluster.platform": "cpu",
        "cluster.learner_slice": "v5litepod-4",
        "cluster.rollout_slice": "v6e-1",
    }
    with pretend_cluster() as pod:
        pod.add_slice("learner", "v5litepod-4", hosts=2)
        pod.add_slice("rollout", "v6e-1")
        runs.finish(runs.start("train", *runs.flags(given)))
    first, _ = slicerl.open_run(given["run_dir"]).metrics()
    assert abs(first["teacher_kl"]) < 1e-4 and first["mismatch_kl"] < 1e-8


@pytest.mark.slow
def test_it_is_served(base, checkpoint):
    server = runs.start("serve", "--model.name", checkpoint, "--model.base", base, "--port", 0)
    try:
        url = server.stdout.readline().split()[-1]
        messages = [{"role": "user", "content": "hi"}]
        body = {"model": "", "messages": messages, "max_tokens": 1}
        reply = httpx.post(f"{url}/chat/completions", json=body | {"temperature": 0}, timeout=60)
    finally:
        server.kill()
        server.communicate()
    job = engines.make_job(checkpoint, {"model.base": base})
    prompt = [tiny.BOS, tiny.USER, *tiny.ids("hi"), tiny.END, *tiny.ids("\n"), tiny.ASSISTANT]
    likeliest = oracle.logits(job, engines.file_weights(job), prompt)[-1, : tiny.TOKENS].argmax()
    assert reply.json()["choices"][0]["message"]["content"] == job.chat().tokenizer.decode(
        likeliest
    )
