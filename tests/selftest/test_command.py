"""`slicerl selftest`, and whole engines and runs whose kernels are broken."""

import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from slicerl import cli
from slicerl.cluster.bench import Bench
from slicerl.kernels.choice import SETS
from slicerl.rundir.history import History
from slicerl.selftest import records
from slicerl.selftest.report import as_text
from tests import engines, runs, tiny
from tests.cluster.pretend import pretend_cluster
from tests.selftest import suites as broken


class TwiceBroken(broken.SeesOneTooMany, broken.DoesNotCompile):
    pass


@pytest.mark.slow
def test_the_command_names_what_is_broken(model, capsys, monkeypatch):
    monkeypatch.setitem(SETS, "xla", TwiceBroken)
    given = broken.SMALL | {"model.name": model, "model.kernels": "xla"}
    given |= {"sampling.max_prompt_tokens": 64, "sampling.max_new_tokens": 64}
    with pytest.raises(SystemExit, match="1"):
        cli.run(["selftest", "--json", *runs.flags(given)])
    result = json.loads(capsys.readouterr().out)
    kernels = {kernel["name"]: kernel for kernel in result["kernels"]}
    assert not result["ok"]
    assert [name for name in kernels if not kernels[name]["ok"]] == ["attention", "paged_decoding"]
    assert kernels["head"]["error"] < 1e-5 < 1e-2 < kernels["attention"]["error"]
    assert kernels["head"]["seconds"] > 0
    assert kernels["paged_decoding"]["seconds"] is None
    text = as_text(result)
    assert "the kernel attention disagrees with the plain one" in text
    assert "the kernel paged_decoding does not compile" in text


@pytest.mark.slow
def test_a_run_with_broken_kernels_trains_as_a_sound_one(model, tmp_path, cache, monkeypatch):
    steps = {}
    for name, kernels in ("broken", TwiceBroken), ("sound", SETS["xla"]):
        monkeypatch.setitem(SETS, "xla", kernels)
        changes = {"model.kernels": "xla", "steps": 2, "replay.max_lag": 0}
        given = runs.values(model, tmp_path / name, **changes)
        runs.train(given)
        steps[name] = History.open(str(given["run_dir"])).steps()
    for found, wanted in zip(*steps.values(), strict=True):
        assert found["mismatch_kl"] < 1e-8
        assert found["grad_norm"] > 0
        np.testing.assert_allclose(found["grad_norm"], wanted["grad_norm"], rtol=1e-4)


@pytest.mark.slow
def test_the_command_on_slices(model, tmp_path):
    given = broken.SMALL | {
        "model.name": model,
        "run_dir": tmp_path / "run",
        "sampling.max_prompt_tokens": 64,
        "sampling.max_new_tokens": 64,
        "cluster.mode": "attach",
        "cluster.platform": "cpu",
        "cluster.learner_slices": 2,
        "cluster.learner_slice": "v6e-1",
        "cluster.rollout_slice": "v6e-1",
    }
    command = [sys.executable, "-m", "slicerl", "selftest", "--json", *runs.flags(given)]
    with pretend_cluster() as pod:
        for name in "abc":
            pod.add_slice(name, "v6e-1")
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    learner, sampler = result["workers"]
    assert result["ok"]
    assert (learner["hosts_with_storage"], sampler["hosts_with_storage"]) == (2, 1)
    assert learner["all_gather_bytes_per_second"] > 0
    assert result["transfer_bytes_per_second"] > 0
    assert "2 of 2 hosts can read and write" in as_text(result)
    # What it leaves in run_dir does not keep a run from starting there.
    runs.train(runs.values(model, tmp_path, run_dir=str(tmp_path / "run"), steps=1))


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "variant"), [("tpu", "gpt_oss"), ("gpu", "qwen3_5_moe")])
def test_the_plain_kernels_work_inside_another_set(tmp_path, cache, monkeypatch, kernels, variant):
    """They get that set's pages, padded or joined heads, and blocks."""
    monkeypatch.setattr(records, "fastest", lambda suite: dict.fromkeys(suite.names, "plain"))
    model = tiny.make_model(tmp_path / "model", variant)
    changes = {"model.kernels": kernels, "steps": 1, "cluster.self_test": False}
    (step,) = runs.train(runs.values(model, tmp_path, **changes)).steps()
    assert step["mismatch_kl"] < 1e-8
    assert step["grad_norm"] > 0


@pytest.mark.slow
def test_the_command_tries_other_blocks(model, cache, capsys):
    given = {"model.name": model, "model.kernels": "gpu", "sampling.slots": 8}
    given |= {"sampling.max_prompt_tokens": 64, "sampling.max_new_tokens": 64}
    given |= {"learner.microbatch_tokens": 512}
    text = runs.command(capsys, "selftest", *runs.flags(given))
    assert re.search(
        r"paged_decoding: usual \S+ ms; part_keys=256 \S+ ms; part_keys=1024 \S+ ms", text
    )
    assert len(list(cache.rglob("*-passed-*"))) == len(list(cache.rglob("*-blocks-*"))) == 4


def test_a_host_that_lacks_the_drivers_files_says_so(model, tmp_path):
    bench = Bench(engines.make_job(model), "sampler", jax.devices()[:1], broken.CPU)
    (tmp_path / "probe").touch()
    assert bench.storage_problem(f"{tmp_path}/probe") is None
    assert "does not see" in bench.storage_problem(f"{tmp_path}/elsewhere/probe")
    assert "File exists" in bench.storage_problem(f"{tmp_path}/probe/under-a-file")
