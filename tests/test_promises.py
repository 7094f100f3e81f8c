"""Programs written against a release keep working, and so do its stored runs. See tests/stored/README.md."""

import contextlib
import inspect
import json
import shutil
import tempfile
from pathlib import Path

import pytest

import slicerl
from slicerl.cli import commands
from slicerl.config import settings
from slicerl.driver.export import export
from slicerl.envs import graders
from slicerl.monitor.report.page import write_report
from slicerl.rundir.history import History
from slicerl.rundir.records import FORMAT
from tests import engines, runs, tiny

STORED = Path(__file__).parent / "stored"
GIVEN = {
    "run_dir": "run",
    "model.name": "model",
    "env.train": "train.jsonl",
    "env.eval": "eval.jsonl",
    "env.grader": "regex:[a-e]$",
    "sampling.max_prompt_tokens": 32,
    "sampling.max_new_tokens": 8,
    "learner.learning_rate": 0.01,
    "learner.microbatch_tokens": 128,
    "keep_checkpoints": 1,
    "cluster.mode": "debug",
}


def public_surface():
    named = {f"slicerl.{name}": getattr(slicerl, name) for name in slicerl.__all__}
    named |= {
        f"graders.{n}": getattr(graders, n)
        for n in ("math_answer", "exact_match", "regex", "weighted_sum")
    }
    named |= {f"Policy.{name}": getattr(slicerl.Policy, name) for name in ("reply", "run")}
    for name, value in named.items():
        yield name
        if not name.endswith(("Config", "Error", "Policy", "Environment")):
            for place, argument in enumerate(inspect.signature(value).parameters.values()):
                yield f"{name}({argument.name}{'' if argument.kind is argument.KEYWORD_ONLY else f' at {place}'})"
    for name, setting in settings.SETTINGS.items():
        yield f"--{name} defaults to {json.dumps(setting.default)}"
        yield from (f"--{name} {choice}" for choice in setting.metadata.get("choices", ()))
    for name, parser in commands._parser()._subparsers._group_actions[0].choices.items():
        yield from (
            f"slicerl {name} {(action.option_strings or [action.dest])[-1]}"
            for action in parser._actions
        )


def test_the_public_surface_is_what_was_promised():
    assert sorted(public_surface()) == sorted((STORED / "public.txt").read_text().splitlines())


@pytest.mark.parametrize("format_version", range(1, FORMAT + 1))
def test_a_stored_run_opens_exports_and_resumes(format_version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / f"format-{format_version}", tmp_path / "stored"))
    history = History.open("run")
    assert [row["step"] for row in history.metrics()] == [0, 1, 2]
    assert len(list(history.rollouts())) == 3 * 32
    assert "3 of 3" in Path(write_report("run")).read_text()

    export("run", "exported")
    tensors = engines.make_job("exported").source.tensors()
    assert {name: runs.final_state("run")[name] for name in tensors} == {
        name: tensor[(slice(None),)].tobytes() for name, tensor in tensors.items()
    }
    resumed = runs.train(GIVEN | {"steps": 5})
    assert resumed.steps()[:3] == history.steps()
    assert [start["step"] for start in resumed.starts.values()] == [0, 2, 3]
    assert len(resumed.steps()) == 5


def store_this_format():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        runs.values(tiny.make_model("model"), Path(scratch))
        for steps in (2, 3):
            runs.train(GIVEN | {"steps": steps})
        Path("run/report.html").unlink()
        for path in Path("run").rglob("*.json"):  # Nothing of the machine that made it.
            record = json.loads(text := path.read_text().replace(f"{Path.cwd()}/", ""))
            path.write_text(
                json.dumps(record | {"host": "host", "pids": "host"}) if "pids" in record else text
            )
        shutil.copytree(scratch, STORED / f"format-{FORMAT}")


if __name__ == "__main__":
    store_this_format()
