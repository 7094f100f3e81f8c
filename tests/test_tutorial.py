"""The tutorial's files and commands work as its page gives them, from rows to an export."""

import re
import runpy
import shlex
from pathlib import Path

from safetensors.numpy import load_file

import slicerl
from tests import runs, tiny

PAGE = (runs.ROOT / "docs/tutorial.md").read_text()
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_tutorial_runs_with_a_tiny_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tiny.make_model(tmp_path / "tiny", max_position_embeddings=1024)
    page = PAGE.replace(REAL_MODEL, model)
    for name, text in re.findall(r"ave this as `(.*?)`.*?```\w+\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(text)
    runpy.run_path("make_rows.py")
    grade = runpy.run_path("grader.py")["grade"]
    assert [grade(reply, "7311") for reply in ("It is 7311.", "26 or 7311", "")] == [1, 0, 0]

    # The tiny model's tokens are letters, so its prompts are longer.
    sizes = {"steps": 1, "sampling.max_prompt_tokens": 160, "sampling.max_new_tokens": 4}
    brief = sizes | {"cluster.mode": "debug", "eval.problems": 2, "env.grader_processes": 0}
    commands = [shlex.split(line) for line in re.findall(r"^slicerl (.*)", page, re.MULTILINE)]
    for words in commands:
        assert runs.command(capsys, *words, *(runs.flags(brief) if "orders.yaml" in words else []))

    names = [words[0] for words in commands]
    assert names == ["check", "train", "rollouts", "report", "eval", "export"]
    (step,) = slicerl.open_run("runs/orders").metrics()
    assert (step["episodes"], step["ungraded"]) == (32, 0)
    exported = load_file("orders-model/model.safetensors")
    assert exported.keys() == load_file(f"{model}/model.safetensors").keys()
