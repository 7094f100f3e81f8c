import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

from slicerl.checkpoints import export, store, tensors
from slicerl.checkpoints.journal import Journal
from slicerl.model.architecture import Architecture
from slicerl.preflight.check import check
from slicerl.rundir.claim import Claim
from slicerl.rundir.history import History, checkpoint_folder
from slicerl.types import Piece, Version
from slicerl.weights import pieces
from tests import runs, tiny
from tests.runs import command

STORED = runs.ROOT / "tests/stored/format-1"


def test_a_large_model_is_exported_in_several_files(tmp_path, monkeypatch):
    export.export(f"{STORED}/run", f"{tmp_path}/whole")
    whole = load_file(tmp_path / "whole/model.safetensors")
    monkeypatch.setattr(export, "_FILE_BYTES", 30_000)
    export.export(f"{STORED}/run", f"{tmp_path}/parts")
    index = json.loads(Path(tmp_path, "parts/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == sum(value.nbytes for value in whole.values())
    for name, value in whole.items():
        part = load_file(tmp_path / "parts" / index["weight_map"][name])
        np.testing.assert_array_equal(part[name], value)


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


@pytest.mark.parametrize("form", ["file", "text", "list"])
def test_an_export_is_prompted_with_the_runs_template_args(run, tmp_path, form):
    template = "\n{{ 'think' if enable_thinking is not false else 'tell' }} {{ who.name }}{{ day }}"
    config = json.loads((run / "base/tokenizer_config.json").read_text())
    named = [{"name": "default", "template": template}]
    config["chat_template"] = named if form == "list" else template
    (run / "base/tokenizer_config.json").write_text(json.dumps(config))
    if form == "file":
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps(record | {"template": template}))
    for path in run.glob("incarnations/*/start.json"):
        start = json.loads(path.read_text())
        variables = {"enable_thinking": False, "who": {"name": "'%}\n"}, "day": None}
        start["config"]["model"]["template_args"] = variables
        path.write_text(json.dumps(start))
    export.export(str(run), f"{tmp_path}/out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = functools.partial(tokenizer.apply_chat_template, [{"role": "user"}], tokenize=False)
    assert prompt() == "\ntell '%}\nNone"
    assert prompt(enable_thinking=True, day=1) == "\nthink '%}\n1"


def test_any_kept_checkpoint_is_exported_unless_it_is_damaged(run, tmp_path, capsys):
    weights = tiny.make_weights(json.loads((run / "base/config.json").read_text()), seed=1)
    folder = checkpoint_folder(str(run), Version(incarnation=1, step=2))
    files = tensors.to_folder(
        [(Piece(n, pieces.whole(w.shape)), w) for n, w in weights.items()], folder, "host"
    )
    (newest,) = store.kept(History.open(str(run)))
    marker = json.loads(Path(newest.folder, "checkpoint.json").read_text())
    Path(folder, "checkpoint.json").write_text(json.dumps(marker | {"step": 2, "files": files}))

    assert "after 3 steps" in command(capsys, "export", run, tmp_path / "3")
    assert "after 2 steps" in command(capsys, "export", run, tmp_path / "2", "--step", 2)
    np.testing.assert_equal(load_file(tmp_path / "2/model.safetensors"), weights)
    refusal = command(capsys, "export", run, tmp_path / "out", "--step", 0, status=2)
    assert "no checkpoint after 0 steps" in refusal and "--step 3, --step 2" in refusal

    shard = Path(folder, files[0])
    shard.write_bytes(shard.read_bytes()[:-4096] + bytes(4096))
    refusal = command(capsys, "export", run, tmp_path / "out", "--step", 2, status=2)
    assert f"{shard} is damaged" in refusal and "--step 3" in refusal
    assert not (tmp_path / "out").exists()


def test_stop_tokens_reach_the_export(run, model, tmp_path):
    given = runs.values(model, tmp_path, model__stop_tokens=["<|tool|>"], env__grader_processes=0)
    found = check(given | {"run_dir": f"{tmp_path}/new"})
    with Claim(f"{tmp_path}/new") as claim:
        Journal(found.job, claim, found.identity)
    shutil.copytree(run / "checkpoints", tmp_path / "new/checkpoints")
    export.export(f"{tmp_path}/new", f"{tmp_path}/out")
    stop_ids = json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    tool = found.chat.tokenizer.convert_tokens_to_ids("<|tool|>")
    assert sorted(stop_ids) == sorted([*tiny.STOP_IDS, tool])


@pytest.mark.slow
def test_an_adapter_over_another_run_comes_with_its_base(run, tmp_path):
    given = runs.values(str(run), tmp_path / "second", steps=1, learner__lora_rank=2)
    runs.train(given)
    export.export(str(run), f"{tmp_path}/first")
    export.export(given["run_dir"], f"{tmp_path}/merged")
    export.export(given["run_dir"], f"{tmp_path}/adapter", adapter=True)
    shutil.rmtree(given["run_dir"])

    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    base = Path(config["base_model_name_or_path"])
    assert base == tmp_path / "adapter/base"
    assert (base / "config.json").read_text() == (tmp_path / "first/config.json").read_text()
    first = load_file(tmp_path / "first/model.safetensors")
    np.testing.assert_equal(load_file(base / "model.safetensors"), first)


def test_an_adapter_says_so_if_peft_will_not_find_its_base(tmp_path, caplog):
    lora_run = shutil.copytree(STORED / "lora-run", tmp_path / "run")
    record = json.loads((lora_run / "run.json").read_text())
    (lora_run / "run.json").write_text(json.dumps(record | {"model_name": "gs://bucket/model"}))
    export.export(str(lora_run), f"{tmp_path}/out", adapter=True)
    assert "needs the model gs://bucket/model" in caplog.text


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("rope", "theta", "scaling"),
    [
        ({}, 1e4, None),
        ({"rope_theta": 5e5, "rope_scaling": None}, 5e5, None),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, 1e6, None),
        ({"rope_parameters": YARN | {"rope_theta": 1e6}, "rope_theta": 5.0}, 1e6, YARN),
        ({"rope_theta": 1e6, "rope_scaling": YARN}, 1e6, YARN),
    ],
)
def test_an_export_spells_its_rope_for_both_transformers(run, tmp_path, rope, theta, scaling):
    base = tiny.make_config()
    del base["rope_theta"]
    base |= rope
    (run / "base/config.json").write_text(json.dumps(base))
    export.export(str(run), f"{tmp_path}/out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    parameters = (scaling or {"rope_type": "default"}) | {"rope_theta": theta}
    assert (config["rope_theta"], config["rope_scaling"]) == (theta, scaling)
    assert config["rope_parameters"] == parameters
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == parameters
    assert Architecture.from_config(config) == Architecture.from_config(base)
