"""A PEFT adapter as `model.name`: adapters that PEFT saved, against the logits that it computed."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

import slicerl
from slicerl.checkpoints.export import export
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.preflight.check import job_from_config_json
from slicerl.preflight.settings import check_job
from slicerl.weights.source import read_architecture
from tests import engines, mock_hub, oracle, runs, tiny
from tests.lora import stored
from tests.reference import adapters
from tests.runs import command

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


def refusal(name, **settings):
    with pytest.raises(InputError) as refused:
        stored.source(name, **settings)
    return str(refused.value)


@pytest.mark.parametrize("case", [*adapters.SAVED, *adapters.TRAINED])
def test_it_has_pefts_logits(tmp_path, case):
    adapter = stored.write(tmp_path, case)
    model = pickle.loads(pickle.dumps(stored.source(adapter)))
    stored.assert_has_pefts_logits(model, case)
    assert read_architecture(ModelConfig(name=adapter)) == model.architecture
    assert model.architecture.tied == (case in ("kept_tied", "kept_tied_whole", "more_tokens"))


@pytest.mark.parametrize("case", ["dora", "gpt_oss", "tied_ends"])
def test_any_part_of_a_tensor_is_that_of_the_whole(tmp_path, case):
    for tensor in stored.source(stored.write(tmp_path, case)).tensors().values():
        part = (slice(1, 3),) * len(tensor.shape)
        np.testing.assert_allclose(tensor[part], tensor[(slice(None),)][part], atol=1e-6)


def test_an_adapter_of_transformers_4_has_a_module_for_each_expert(tmp_path):
    held = {}
    for name, flat in stored.tensors("qwen3_moe_mixed").items():
        layer, is_routed, inner = name.partition(".experts.")
        if not is_routed:
            held[name] = flat
            continue
        factor = inner.removeprefix("base_layer.")
        projections = ["down_proj"] if factor == inner else ["gate_proj", "up_proj"]
        for expert, part in np.ndindex(4, len(projections)):
            if factor.startswith("lora_A"):
                own = np.split(np.split(flat, 4)[expert], len(projections))[part]
            else:
                own = np.split(
                    np.split(flat[:, expert::4], len(projections))[part], len(projections), 1
                )[part]
            held[f"{layer}.experts.{expert}.{projections[part]}.{factor}"] = own.copy()
    old = {"target_modules": r".*(_proj|head)", "target_parameters": None, "rank_pattern": {}}
    adapter = stored.write(tmp_path, "qwen3_moe_mixed", held, alpha_pattern={}, **old)
    stored.assert_has_pefts_logits(stored.source(adapter), "qwen3_moe_mixed")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("peft_type", "IA3"),
        ("peft_type", None),
        ("task_type", "SEQ_CLS"),
        ("init_lora_weights", "pissa_niter_4"),
        ("lora_bias", True),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [5]),
        ("trainable_token_indices", [0]),
        ("use_qalora", True),
        ("of_a_later_peft", {"on": 1}),
        ("r", 4),
        ("r", 0),
        ("r", "2"),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"q_proj": 1}),
        ("rank_pattern", {"q_proj": 1.5}),
        ("use_dora", True),
        ("use_rslora", "no"),
        ("target_modules", ["q_proj"]),
        ("target_modules", "q_proj"),
        ("exclude_modules", r".*\.1\..*"),
        ("layers_to_transform", 0),
        ("modules_to_save", ["q_proj"]),
        ("revision", "../other"),
        ("base_model_name_or_path", "http://127.0.0.1:1/model"),
        ("base_model_name_or_path", "/no/such/folder"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(tmp_path, name, value):
    assert name in refusal(stored.write(tmp_path, "default", **{name: value}))


@pytest.mark.parametrize("pattern", ["(", "((a{999}){999}){999}", "a" * 20_000])
def test_a_pattern_that_cannot_be_compiled_is_refused(tmp_path, pattern):
    adapter = stored.write(tmp_path, "default", alpha_pattern={pattern: 1})
    assert "has a pattern that cannot be used" in refusal(adapter)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({f"{QUERIES}.lora_B.weight": None}, "for model.layers.0.self_attn.q_proj"),
        ({f"{QUERIES}.lora_B.weight": np.zeros((32, 2), np.uint8)}, "as uint8"),
        ({f"{QUERIES}.lora_B.bias": np.zeros(32, np.float32)}, "has no place"),
        ({f"{QUERIES.replace('0', '2')}.lora_A.weight": np.zeros(1)}, "has no place"),
        ({"base_model.model.model.norm.weight": np.zeros(3)}, "does not fit its base"),
        ({"base_model.model.model.embed_tokens.weight": np.zeros((70, 32))}, "lm_head.weight is"),
        (dict.fromkeys(stored.tensors("default")), "has no tensor"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(tmp_path, change, said):
    held = {
        name: one for name, one in (stored.tensors("default") | change).items() if one is not None
    }
    assert said in refusal(stored.write(tmp_path, "default", held))


def test_missing_files_and_bases_are_explained(tmp_path):
    adapter = Path(stored.write(tmp_path, "default", base_model_name_or_path=None))
    assert "does not name its base model.\n  Fix: Set model.base" in refusal(adapter)
    stored.assert_has_pefts_logits(stored.source(adapter, base=f"{tmp_path}/model"), "default")
    assert "holds an adapter, not a whole model" in refusal(adapter, base=str(adapter))
    wider = tiny.make_model(tmp_path / "wider", hidden_size=64)
    assert "Set model.base to the model that the adapter was trained on" in refusal(
        adapter, base=wider
    )
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "only as a pickle" in refusal(adapter)
    (adapter / "adapter_model.bin").unlink()
    assert "lacks adapter_model.safetensors" in refusal(adapter)


def test_a_base_that_the_hosts_of_a_slice_cannot_read_is_refused(tmp_path):
    adapter = stored.write(tmp_path, "default")

    def errors(platform):
        slices = {"cluster.learner_slice": "v6e-1", "cluster.rollout_slice": "v6e-1"}
        job = engines.make_job(adapter, slices | {"cluster.platform": platform})
        return [error.cause for error in check_job(job)]

    (cause,) = errors("auto")
    assert f"base is the local folder {tmp_path}/model" in cause and not errors("cpu")


def test_a_whole_model_beside_an_adapters_files_is_read_alone(tmp_path, caplog):
    adapter = stored.write(tmp_path, "default")
    alone = stored.source(tmp_path / "model").fingerprint
    shutil.copytree(adapter, tmp_path / "model", dirs_exist_ok=True)
    assert stored.source(tmp_path / "model").fingerprint == alone
    assert "the adapter beside it is not read" in caplog.text


def test_its_own_tokenizer_replaces_the_bases(tmp_path):
    adapter = Path(stored.write(tmp_path, "default"))
    (tmp_path / "model/chat_template.jinja").write_text("the base's")
    own = tiny.make_files(template="its own", special=["<|new|>"])
    for name in "tokenizer.json", "tokenizer_config.json":
        (adapter / name).write_bytes(own[name])
    files = stored.source(adapter).files
    assert files == tiny.make_files() | {name: own[name] for name in own if "tokenizer" in name}


def test_it_is_known_by_its_content(tmp_path):
    def fingerprint(folder, *held, **fields):
        return stored.source(
            stored.write(tmp_path / folder, "default", *held, **fields)
        ).fingerprint

    first = fingerprint("first")
    assert fingerprint("moved", lora_dropout=0.5, peft_version="9") == first
    held = stored.tensors("default")
    held[f"{QUERIES}.lora_B.weight"] = 2 * held[f"{QUERIES}.lora_B.weight"]
    other_base = tiny.make_model(tmp_path / "other", seed=1)
    others = [
        fingerprint("values", held),
        fingerprint("alpha", lora_alpha=4),
        fingerprint("pattern", alpha_pattern={"q_proj": 4}),
        fingerprint("rslora", use_rslora=True),
        fingerprint("base", base_model_name_or_path=other_base),
        stored.source(tmp_path / "first/model").fingerprint,
    ]
    assert len({first, *others}) == 1 + len(others)


def test_it_and_its_base_come_from_the_hub_and_then_from_the_cache(tmp_path, monkeypatch):
    adapter = stored.write(tmp_path, "experts", base_model_name_or_path="org/base")
    repos = {"org/adapter": mock_hub.Repo(adapter), "org/base": mock_hub.Repo(tmp_path / "model")}
    with mock_hub.serve(repos, tmp_path / "home"), monkeypatch.context() as patch:
        model = stored.source("org/adapter")
        assert (model.commit, model.base.commit) == tuple(one.commit for one in repos.values())
        stored.assert_has_pefts_logits(model, "experts")
        assert "org/base has no revision 'other'" in refusal(adapter, revision="other")
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert stored.source("org/adapter").fingerprint == model.fingerprint


def test_load_model_merges_it(tmp_path):
    model = slicerl.load_model(stored.write(tmp_path, "tied_head"))
    wanted = stored.weights(stored.source(tmp_path / "adapter"))["lm_head.weight"]
    np.testing.assert_allclose(jax.device_get(model.get_lm_head().array), wanted, atol=1e-6)


@pytest.mark.slow
def test_a_run_starts_from_it_and_is_exported_with_it(tmp_path):
    adapter = stored.write(tmp_path, "tied_head")
    given = runs.values(adapter, tmp_path, steps=1, learner__lora_rank=2, learner__kl_coef=0.1)
    assert not job_from_config_json(given).architecture.tied
    history = runs.train(given)
    start = stored.source(adapter)
    for row in history.rollouts(0):
        first = row["sampled"].index(True)
        asked, said = row["tokens"][:first], row["tokens"][first:]
        wanted = oracle.logprobs(start, stored.weights(start), asked, said)
        np.testing.assert_allclose(row["logprobs"][first:], wanted, atol=1e-4)
    assert next(iter(history.steps()))["kl"] < 1e-8

    export(given["run_dir"], f"{tmp_path}/merged")
    export(given["run_dir"], f"{tmp_path}/second", adapter=True)
    merged, second = (stored.weights(stored.source(tmp_path / one)) for one in ("merged", "second"))
    np.testing.assert_equal(merged["lm_head.weight"], stored.weights(start)["lm_head.weight"])
    for name, tensor in merged.items():
        np.testing.assert_allclose(second[name], tensor, atol=1e-6, err_msg=name)

    config = json.loads(Path(adapter, "adapter_config.json").read_text())
    Path(adapter, "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1}))
    with pytest.raises(InputError, match="another model"):
        runs.train(given | {"steps": 2})
    with pytest.raises(InputError, match="has changed since the run"):
        export(given["run_dir"], f"{tmp_path}/later")


@pytest.mark.slow
def test_it_teaches_and_is_evaluated(tmp_path, capsys):
    adapter = stored.write(tmp_path, "scaled", base_model_name_or_path=None)
    base = f"{tmp_path}/model"
    teacher = {"learner__algorithm": "distill", "teacher__name": adapter, "teacher__base": base}
    (step,) = runs.train(runs.values(base, tmp_path, steps=1, env__eval=None, **teacher)).steps()
    assert step["teacher_kl"] > 0.01
    flags = runs.flags(runs.values(adapter, tmp_path / "eval", model__base=base))
    result = json.loads(command(capsys, "eval", *flags, "--against", adapter, "--json"))
    assert result["reward"] == result["against"]["reward"]


def test_an_adapter_on_one_of_mixtrals_experts_has_the_files_name_for_it(tmp_path):
    base = tiny.make_model(tmp_path / "model", "mixtral")
    down, up = np.ones((1, 32), np.float32), np.ones((16, 1), np.float32)
    module = "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3"
    factors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 3, "target_modules": ["w3"]}
    config["base_model_name_or_path"] = base
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    expected = stored.weights(stored.source(base))
    expected["model.layers.1.mlp.experts.up_proj.weight"][2] += 3
    np.testing.assert_equal(stored.weights(stored.source(tmp_path)), expected)
