"""The work around a run: the best checkpoint, and runs that begin with another's."""

import asyncio
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, load_file

import slicerl
from slicerl.config import settings
from slicerl.driver import debug
from slicerl.driver.experiment import Experiment
from slicerl.driver.stored_experiment import of_run
from slicerl.envs.tasks import make_env
from tests import letters, runs
from tests.rundir import stored
from tests.runs import command


def trained(run_dir):
    state = runs.final_state(run_dir)
    return {name: data for name, data in state.items() if not name.startswith("optimizer/")}


def exported(run, folder, step=None):
    return load(Path(run.export(folder, step), "model.safetensors").read_bytes())


def as_bytes(tensors):
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def with_sets(given):
    folder = Path(given["run_dir"]).parent
    rows = (folder / "eval.jsonl").read_text().splitlines(keepends=True)
    (folder / "easy.jsonl").write_text("".join(rows[:2]))
    sets = {"easy": str(folder / "easy.jsonl"), "hard": str(folder / "eval.jsonl")}
    return given | {"env.eval": sets}


@pytest.fixture(scope="module")
def first(model, tmp_path_factory):
    """A run with two evaluation sets, which has kept every second checkpoint."""
    folder = tmp_path_factory.mktemp("first")
    changes = {"steps": 5, "keep_every": 2, "keep_checkpoints": 1, "eval.samples": 2}
    start_devices = debug.start_devices
    with pytest.MonkeyPatch.context() as patch:  # One device, as for the runs that it is held to.
        patch.setattr(debug, "start_devices", lambda platform: start_devices(platform)[:1])
        return slicerl.train(with_sets(runs.values(model, folder)) | changes)


@pytest.fixture
def source(first, tmp_path):
    """A copy of it, to do harm to."""
    return str(shutil.copytree(first.run_dir, tmp_path / "source"))


def test_a_run_gives_what_the_commands_print(first, capsys):
    def printed(*words):
        return list(map(json.loads, command(capsys, *words).splitlines()))

    assert first == slicerl.open_run(Path(first.run_dir))
    assert first.checkpoints() == [2, 4, 5]
    assert first.metrics() == printed("metrics", first.run_dir)
    assert first.rollouts(1) == printed("rollouts", first.run_dir, "--step", 1, "--json")
    for row in first.rollouts(1):
        number = int(row["messages"][0]["content"].split()[2])
        assert int(row["answer"]) == number
        assert row["row"].endswith(f"train.jsonl, line {number + 1}")


def test_each_set_has_its_own_scores_and_every_reply_is_kept(first):
    last = first.metrics()[-1]
    replies = first.rollouts(5, eval=True)
    assert len(replies) == (2 + 4) * 2
    for name in ("easy", "hard"):
        rewards = [row["reward"] for row in replies if row["set"] == name]
        assert last[f"eval/{name}/reward"] == pytest.approx(statistics.fmean(rewards))
    assert last["eval_reward"] == (last["eval/easy/reward"] + last["eval/hard/reward"]) / 2


def test_a_run_is_read_and_exported_without_jax(first, tmp_path):
    program = (
        f"import sys, slicerl; run = slicerl.open_run({first.run_dir!r});"
        f"run.metrics(); run.rollouts(0); run.checkpoints(); run.export({str(tmp_path)!r}, 2);"
        "assert not {'jax', 'ray'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def peaking(*scores):
    """Its held-out score follows a script, an entry for each evaluation."""

    class Peaking(slicerl.Dataset):  # In here, so that the check's process need not import JAX.
        async def play(self, problem, policy):
            reply = await policy.reply(problem.messages)
            return next(self.script) if problem.answer == 10 else letters.share_of_a(reply, None)

    env = Peaking(train=runs.QUESTIONS[:10], eval=runs.QUESTIONS[10:11], grader=letters.share_of_a)
    object.__setattr__(env, "script", iter(scores))
    return env


def test_the_weights_that_scored_highest_are_kept_through_a_resume(model, first, tmp_path, capsys):
    given = runs.values(model, tmp_path, keep_best="eval_reward", keep_checkpoints=1, eval__every=1)
    runs.train(given | {"steps": 3}, peaking(0.1, 0.2, 0.9, 0.3))
    runs.train(given | {"steps": 5}, peaking(0.8, 0.4))
    run = slicerl.open_run(given["run_dir"])
    assert (run.checkpoints(), run.best().step, run.best().score) == ([2, 5], 2, 0.9)
    assert "after 2 steps" in command(capsys, "export", run.run_dir, tmp_path / "a", "--step=best")
    best = load_file(tmp_path / "a/model.safetensors")
    np.testing.assert_equal(best, exported(first, tmp_path / "b", 2))


def test_if_training_only_does_harm_the_best_weights_are_the_first(model, tmp_path):
    given = runs.values(model, tmp_path, keep_best="eval_reward", steps=2, replay__max_lag=2)
    runs.train(given, peaking(0.9, 0.1))
    best = exported(slicerl.open_run(given["run_dir"]), tmp_path / "best", "best")
    np.testing.assert_equal(best, load_file(f"{model}/model.safetensors"))


def test_a_metric_of_the_steps_can_choose_the_best(model, tmp_path):
    run = slicerl.train(runs.values(model, tmp_path, keep_best="entropy", keep_checkpoints=1))
    top = max(run.metrics(), key=lambda row: row["entropy"])["step"] + 1
    assert top < 4
    assert run.checkpoints() == [top, 4]


def test_a_run_begins_with_a_checkpoint_and_outlives_it(first, source, tmp_path):
    folder = first.export(tmp_path / "exported", 2)
    plain = runs.values(folder, tmp_path / "plain", steps=2, learner__kl_coef=0.1)
    slicerl.train(plain)

    given = runs.values(f"{source}@2", tmp_path / "second", steps=1, learner__kl_coef=0.1)
    slicerl.train(given)
    with pytest.raises(slicerl.InputError, match=rf"another model \({source}@2\)"):
        slicerl.train(given | {"model.name": f"{source}@4", "steps": 2})
    shutil.rmtree(source)
    slicerl.train(given | {"steps": 2})
    assert runs.final_state(given["run_dir"]) == runs.final_state(plain["run_dir"])


def test_the_newest_checkpoint_is_the_one_of_the_first_start(first, source, tmp_path):
    given = runs.values(source, tmp_path, steps=1, learner__learning_rate=0)
    slicerl.train(given)
    shutil.rmtree(tmp_path / "run/origins/model")  # While the source has it, it is copied again.
    slicerl.train(given | {"steps": 2})
    shutil.rmtree(next(Path(source).glob("checkpoints/step-00000005-*")))
    slicerl.train(given | {"steps": 3})
    assert trained(given["run_dir"]) == trained(first.run_dir)


@pytest.mark.slow
def test_lora_runs_begin_with_each_other_and_export_wherever_they_are_moved(source, tmp_path):
    second = slicerl.train(runs.values(source, tmp_path / "second", steps=2, learner__lora_rank=2))
    merged = exported(second, tmp_path / "merged")
    assert as_bytes(merged) != trained(source)
    shutil.rmtree(source)
    moved = shutil.move(second.run_dir, tmp_path / "moved")
    changes = {"steps": 1, "learner.lora_rank": 2, "learner.learning_rate": 0}
    third = slicerl.train(runs.values(str(moved), tmp_path / "third") | changes)
    shutil.rmtree(moved)
    np.testing.assert_equal(exported(third, tmp_path / "again"), merged)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("{}@3", "no checkpoint after 3 steps.\n  Fix: Choose one that is kept: {0}@5, {0}@4"),
        ("{}@best", "trained without keep_best"),
        ("{}@latest", "Give a number of steps, or best"),
        ("{}-not@3", "{}-not holds no run"),
    ],
)
def test_a_checkpoint_that_is_not_there_is_refused(first, tmp_path, capsys, name, said):
    given = runs.values(name.format(first.run_dir), tmp_path)
    assert said.format(first.run_dir) in command(capsys, "check", *runs.flags(given), status=2)


def test_check_and_a_refusal_write_nothing(first, source, tmp_path, capsys):
    before = runs.contents(source)
    given = runs.values(f"{source}@4", tmp_path)
    command(capsys, "check", *runs.flags(given))
    assert not Path(given["run_dir"]).exists()
    with pytest.raises(slicerl.InputError, match="checkpoint of this very run"):
        slicerl.train(given | {"run_dir": source})
    assert runs.contents(source) == before


def test_a_resume_with_one_more_row_is_shown_the_way_on(model, source, tmp_path):
    given = runs.values(model, tmp_path, run_dir=source, steps=9)
    with open(given["env.train"], "a") as file:
        print(json.dumps({"question": "one more", "answer": 1}), file=file)
    with pytest.raises(slicerl.InputError, match=rf"(?s)other training data.*model.name: {source}"):
        slicerl.train(given)


def test_eval_scores_a_run_and_compares_it_problem_by_problem(model, first, tmp_path, capsys):
    words = ["eval", first.run_dir, "--json", "--env.grader", runs.GRADER]
    result = json.loads(command(capsys, *words, "--against", model))
    assert result["model"] == f"{first.run_dir}@5"
    assert result["reward"] > result["against"]["reward"]
    difference = result["difference"]
    assert difference["mean"] == pytest.approx(result["reward"] - result["against"]["reward"])
    gains = []
    for problem, reward in result["by_problem"].items():
        if problem.startswith("hard/"):
            gains.append(reward - result["against"]["by_problem"][problem])
    assert difference["sets"]["hard"]["stderr"] == pytest.approx(statistics.stdev(gains) / 2)

    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(result))
    text = command(capsys, "eval", f"{first.run_dir}@5", *words[3:], "--against", saved)
    assert "difference +0.000 ± 0.000 on 6 problems: 0 better, 0 worse" in text
    assert "not comparable" not in text
    refusal = command(capsys, *words, "--against", saved, "--eval.temperature", 0.3, status=2)
    assert "not comparable" in refusal and "eval.temperature" in refusal
    released = {name: result["basis"][name] for name in ("problems", "grader")}
    saved.write_text(json.dumps(result | {"basis": released}))
    assert "not comparable" in command(capsys, *words[:2], *words[3:], "--against", saved)
    for content, said in [("[]", "not a result"), (result | {"by_problem": {}}, "has none of")]:
        saved.write_text(json.dumps(content))
        assert said in command(capsys, *words, "--against", saved, status=2)


def test_eval_of_a_run_with_a_task_of_its_own_shows_the_command(tmp_path, capsys):
    run = Path(__file__).parents[1] / "stored/format-1/lora-run"
    assert f"eval SCRIPT --model.name {run}" in command(capsys, "eval", run, status=2)


def test_eval_of_a_run_keeps_a_written_default_over_its_tasks_own(model, tmp_path):
    run = stored.Run(model, tmp_path / "run")
    run.train(range(1), [1], {"env.type": "math", "env.answer_field": "answer"})
    values = of_run(str(run.folder), {}).values
    assert make_env(settings.build(values).env).answer_field == "answer"


def test_on_step_sees_each_step_and_can_end_the_run_inside_an_event_loop(model, first, tmp_path):
    given = runs.values(model, tmp_path, steps=50)
    seen = []

    def on_step(metrics):
        seen.append(metrics)
        return metrics["step"] == 1

    async def cell():
        return slicerl.train(given, on_step=on_step)

    run = asyncio.run(cell())
    assert [row["reward"] for row in seen] == [row["reward"] for row in run.metrics()]
    assert run.checkpoints() == [2]
    assert trained(run.run_dir) == as_bytes(exported(first, tmp_path / "two", 2))


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ({}, 1e-5),
        ({"learner.optimizer": "muon"}, 1e-5),
        ({"learner.optimizer": "{type: muon, learning_rate: 0.01}"}, None),
        ({"learner.optimizer": {"type": "muon", "learning_rate": 0.01}}, None),
        ({"learner.optimizer": "muon", "learner.optimizer.learning_rate": "0.01"}, None),
        ({"learner.optimizer": object()}, None),
    ],
)
def test_a_built_in_tasks_learning_rate_yields_to_the_optimisers_own(overrides, rate):
    experiment = Experiment.of({"env": {"type": "arithmetic"}}, None, overrides)
    assert experiment.values.get("learner.learning_rate") == rate
