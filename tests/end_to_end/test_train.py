"""Whole runs in debug mode, inside the test's own process."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import slicerl
from slicerl.rundir.history import History
from slicerl.weights import pieces
from tests import engines, oracle, runs, tiny
from tests.runs import command


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    model = tiny.make_model(folder / "model", "yarn", tie_word_embeddings=True)
    given = runs.values(
        model,
        folder,
        steps=5,
        replay__max_lag=2,
        cluster__rollout_workers=2,
        sampling__temperature=0.9,
        env__grader_processes=2,
    )
    runs.train(given)
    return given


def test_metrics_and_rollouts_tell_the_same_true_story(finished, capsys):
    rows = [
        json.loads(line) for line in command(capsys, "metrics", finished["run_dir"]).splitlines()
    ]
    sequences = [
        json.loads(line)
        for line in command(capsys, "rollouts", finished["run_dir"], "--json").splitlines()
    ]
    promised = "step reward loss grad_norm entropy mismatch_kl lag truncated step_seconds"
    promised += " learner_wait_seconds"
    assert all(isinstance(row[name], int | float) for row in rows for name in promised.split())
    assert [(row["step"], row.get("eval_version")) for row in rows] == [
        (0, 0),
        (1, None),
        (2, None),
        (3, None),
        (4, 5),
    ]
    assert [(s["step"], s["index"], s["sample"]) for s in sequences] == list(np.ndindex(5, 4, 8))
    assert len({s["problem"] for s in sequences[: 10 * 8]}) == 10
    for row in rows:
        assert row["reward"] == pytest.approx(
            np.mean([s["reward"] for s in sequences if s["step"] == row["step"]])
        )
    assert max(row["max_lag"] for row in rows) == 2

    job = engines.make_job(finished["model.name"])
    weights = engines.read_all(pieces.from_model_files(job.source.tensors()))
    for sequence in sequences:
        start = sequence["sampled"].index(True)
        asked, said = sequence["tokens"][:start], sequence["tokens"][start:]
        question = tiny.ids(sequence["messages"][0]["content"])
        assert asked == [tiny.BOS, tiny.USER, *question, tiny.END, *tiny.ids("\n"), tiny.ASSISTANT]
        assert (sequence["finish"] == "stop") == (said[-1] in tiny.STOP_IDS)
        assert all(0 <= sequence["step"] - version <= 2 for version in sequence["versions"][start:])
        if sequence["step"] == 0:
            wanted = [0.0] * start + list(oracle.logprobs(job, weights, asked, said, 0.9))
            np.testing.assert_allclose(sequence["logprobs"], wanted, atol=2e-5)
    assert len({tuple(s["tokens"]) for s in sequences if s["step"] == 0}) > 28

    assert (
        command(capsys, "rollouts", finished["run_dir"], "--step", 3).count("step 3, group") == 32
    )
    assert "from 0 to 4" in command(capsys, "rollouts", finished["run_dir"], "--step", 5, status=2)


def test_an_export_is_the_trained_model_with_its_own_config_and_template(
    finished, tmp_path, capsys
):
    command(capsys, "export", finished["run_dir"], tmp_path / "out")
    base, exported = (
        engines.make_job(finished["model.name"]),
        engines.make_job(str(tmp_path / "out")),
    )
    assert exported.architecture == base.architecture
    assert exported.architecture.vocab_size == tiny.VOCAB_SIZE
    assert exported.chat().stop_ids == tiny.STOP_IDS
    assert exported.chat().template.text == tiny.TEMPLATE

    tensors = engines.read_all(pieces.from_model_files(exported.source.tensors()))
    trained = {
        name: data
        for name, data in runs.final_state(finished["run_dir"]).items()
        if "optimizer" not in name
    }
    assert {name: tensor.tobytes() for name, tensor in tensors.items()} == trained
    assert "lm_head.weight" not in trained
    assert exported.source.fingerprint != base.source.fingerprint

    assert "not an empty folder" in command(
        capsys, "export", finished["run_dir"], tmp_path / "out", status=2
    )
    assert "no adapter" in command(
        capsys, "export", finished["run_dir"], tmp_path / "a", "--adapter", status=2
    )
    command(capsys, "export", finished["run_dir"], tmp_path / "half", "--dtype", "bfloat16")
    assert {
        t.dtype.name for t in engines.make_job(str(tmp_path / "half")).source.tensors().values()
    } == {"bfloat16"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"seed": 1}, "started with seed 0"),
        (
            {"env.system_prompt": "be brief", "sampling.max_prompt_tokens": 64},
            "other training data",
        ),
        ({"sampling.prompts_per_step": 2}, "prompts_per_step 4"),
        ({"learner.lora_rank": 2}, "LoRA"),
        ({"steps": 3}, "already made 5"),
        ({"model.name": "OTHER"}, "another model"),
        ({"model.name": "/no/such/model"}, "does not exist"),
        ({"env.train": "/no/such/rows.jsonl"}, "rows.jsonl"),
        ({"learner.learning_rat": 1}, "Did you mean learner.learning_rate"),
        ({"sampling.group_size": 1}, "at least 2"),
        ({"sampling.top_p": 0.9}, "not a setting"),
        ({"sampling.max_prompt_tokens": 17}, "has 18 tokens"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_run_untouched(
    finished, tmp_path, capsys, changes, named
):
    if changes.get("model.name") == "OTHER":
        changes = {
            "model.name": tiny.make_model(tmp_path, "yarn", tie_word_embeddings=True, seed=1)
        }
    before = runs.contents(finished["run_dir"])
    err = command(capsys, "train", *runs.flags(finished | changes), status=2)
    assert named in err
    assert "Fix:" in err
    assert runs.contents(finished["run_dir"]) == before


def test_the_same_steps_do_nothing_and_more_steps_continue(model, tmp_path):
    given = runs.values(model, tmp_path, steps=2)
    first = runs.train(given).steps()
    assert len(runs.train(given).starts) == 1
    history = runs.train(given | {"steps": 3})
    assert history.steps()[:2] == first
    assert [record["version"] for record in history.evaluations()] == [0, 2, 3]


@pytest.mark.parametrize("lag", [pytest.param(0, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "dr_grpo", "dapo", "gspo", "cispo"])
def test_each_algorithm_learns(model, tmp_path, algorithm, lag):
    changes = {
        "learner.algorithm": algorithm,
        "replay.max_lag": lag,
        "env.eval": None,
    }
    # Nearly every reply of this task is cut off, so DAPO would be left with nothing.
    rows = runs.train(
        runs.values(model, tmp_path, steps=30, learner__mask_truncated=False) | changes
    ).steps()
    assert rows[0]["reward"] < 0.1 < 0.6 < rows[-1]["reward"]


@pytest.mark.slow
def test_gspo_learns_in_bfloat16(model, tmp_path):
    changes = {"learner.algorithm": "gspo", "model.dtype": "bfloat16", "env.eval": None}
    rows = runs.train(runs.values(model, tmp_path, steps=30) | changes).steps()
    assert rows[0]["reward"] < 0.1 < 0.6 < rows[-1]["reward"]
    assert not any(row["clipped"] for row in rows)


def test_a_hanging_grader_is_killed_and_counted_and_never_scored(model, tmp_path):
    changes = {"env.grader": "tests.letters:hanging", "env.grader_timeout": 0.5, "env.eval": None}
    changes["env.grader_processes"] = 4
    history = runs.train(
        runs.values(model, tmp_path, steps=1, sampling__prompts_per_step=10) | changes
    )
    ungraded = [row for row in history.rollouts() if row["reward"] is None]
    assert [row["messages"][0]["content"] for row in ungraded] == ["say a 3 times"] * 8
    assert "timed out" in ungraded[0]["error"]
    assert history.steps()[0]["ungraded"] == 8
    assert history.steps()[0]["updated"]


def test_a_step_with_no_signal_advances_and_changes_nothing(model, tmp_path):
    env = slicerl.Dataset(train=runs.QUESTIONS, grader=lambda response, answer: 0.35)
    history = runs.train(runs.values(model, tmp_path, steps=2), env)
    assert [(row["updated"], row["loss"], row["flat_groups"]) for row in history.steps()] == [
        (False, 0, 4)
    ] * 2
    state, base = runs.final_state(history.run_dir), engines.make_job(model).source.tensors()
    assert all(state[name] == tensor[(slice(None),)].tobytes() for name, tensor in base.items())
    assert not any(any(data) for name, data in state.items() if name.startswith("optimizer"))


@dataclass
class Broken:
    def problems(self, split):
        return (
            [slicerl.Problem("only", [{"role": "user", "content": "hi"}])]
            if split == "train"
            else []
        )

    async def play(self, problem, policy):
        return 1 / (await policy.reply(problem.messages) is None)


def test_an_error_in_the_environment_ends_the_run_with_its_own_traceback(model, tmp_path):
    with pytest.raises(ZeroDivisionError) as raised:
        runs.train(runs.values(model, tmp_path), Broken())
    assert raised.traceback[-1].name == "play"


def test_lora_exports_merged_or_as_an_adapter_and_resumes(model, tmp_path, capsys):
    given = runs.values(model, tmp_path, steps=3, learner__lora_rank=2, learner__learning_rate=0.05)
    runs.train(given)
    command(capsys, "export", given["run_dir"], tmp_path / "merged")
    command(capsys, "export", given["run_dir"], tmp_path / "adapter", "--adapter")
    config = json.loads(Path(tmp_path, "adapter", "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (2, 4, 7)

    # The next step is sampled from the exported version, by base and adapters unmerged.
    runs.train(given | {"steps": 4})
    merged = engines.make_job(str(tmp_path / "merged"))
    weights = engines.read_all(pieces.from_model_files(merged.source.tensors()))
    for row in list(History.open(given["run_dir"]).rollouts(3))[:8]:
        start = row["sampled"].index(True)
        wanted = oracle.logprobs(merged, weights, row["tokens"][:start], row["tokens"][start:])
        np.testing.assert_allclose(row["logprobs"][start:], wanted, atol=1e-4)


def test_chosen_steps_are_profiled(model, tmp_path):
    runs.train(runs.values(model, tmp_path, steps=3, profile_steps="[1]", env__eval=None))
    (profile,) = tmp_path.glob("run/profiles/*/*/*/plugins/profile/*/*.xplane.pb")
    assert "step-1/learner" in str(profile)
    assert b"_decode" in profile.read_bytes()
