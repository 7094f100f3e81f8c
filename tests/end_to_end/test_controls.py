"""Epochs, frozen tensors, an early stop, and the parts of DAPO and ScaleRL, in whole runs."""

import collections

import pytest

import slicerl
from slicerl.rundir.history import History
from tests import engines, runs

FROZEN = ["model.layers.0.*", "*.mlp.up_proj", "model.embed_tokens.weight"]


def flat_on_odd(response, answer):
    return 0.0 if answer % 2 else sum(map(ord, response)) % 97 / 100


def solved_below_five(response, answer):
    return 1.0 if answer < 5 else flat_on_odd(response, 0)


def without_steps(given):
    return {name: value for name, value in given.items() if name != "steps"}


def test_frozen_tensors_keep_their_bits_through_decay_and_a_resume(model, tmp_path):
    freezing = {"learner__freeze": FROZEN, "learner__weight_decay": 0.5, "learner__minibatches": 2}
    whole = runs.values(model, tmp_path / "whole", steps=3, env__eval=None, **freezing)
    history = runs.train(whole)
    assert all(row["updated"] and row["mismatch_kl"] < 1e-8 for row in history.steps())
    state = runs.final_state(whole["run_dir"])
    for name, weight in engines.file_weights(engines.make_job(model)).items():
        is_frozen = ".0." in name or "up_proj" in name or "embed" in name
        assert (state[name] == weight.tobytes()) == is_frozen, name
    moments = " ".join(name for name in state if name.startswith("optimizer/"))
    assert "q_proj" in moments and "up_proj" not in moments and "embed" not in moments

    parts = runs.values(model, tmp_path / "parts", steps=1, env__eval=None, **freezing)
    runs.train(parts)
    runs.train(parts | {"steps": 3})
    assert runs.final_state(parts["run_dir"]) == state
    with pytest.raises(slicerl.InputError, match="freeze"):
        runs.train(parts | {"steps": 4, "learner.freeze": []})


@pytest.mark.slow
def test_only_the_targets_get_adapters(model, tmp_path):
    targets = ["*.q_proj", "model.layers.1.mlp.*"]
    given = runs.values(model, tmp_path, learner__lora_rank=2, learner__lora_targets=targets)
    runs.train(given | {"steps": 2})
    assert all(row["mismatch_kl"] < 1e-8 for row in runs.train(given).steps())
    assert not any("k_proj" in name for name in runs.final_state(given["run_dir"]))
    slicerl.open_run(given["run_dir"]).export(tmp_path / "merged")
    merged = engines.file_weights(engines.make_job(str(tmp_path / "merged")))
    for name, weight in engines.file_weights(engines.make_job(model)).items():
        is_target = "q_proj" in name or "layers.1.mlp" in name
        assert (merged[name] != weight).any() == is_target, name


def test_epochs_take_every_problem_so_many_times(model, tmp_path):
    given = without_steps(runs.values(model, tmp_path, epochs=1, env__eval=None))
    assert [row["epoch"] for row in runs.train(given).steps()] == [0.4, 0.8, 1.2]
    history = runs.train(given | {"epochs": 2})
    assert [row["epoch"] for row in history.steps()] == [0.4, 0.8, 1.2, 1.6, 2.0]
    problems = collections.Counter(row["problem"] for row in history.rollouts())
    assert list(problems.values()) == [2 * 8] * 10


@pytest.mark.parametrize("lag", [0, 2])
def test_on_step_ends_the_run_with_that_steps_weights_saved_and_evaluated(model, tmp_path, lag):
    given = runs.values(model, tmp_path, steps=9, eval__every=2, replay__max_lag=lag)
    told = []

    def on_step(metrics):
        told.append(metrics)
        return metrics["step"] == 2

    run = slicerl.train(given, on_step=on_step)
    rows = run.metrics()
    assert run.checkpoints() == [3]
    assert [row.get("eval_version") for row in rows] == [0, 2, 3]
    assert [(m["step"], m["reward"]) for m in told] == [(r["step"], r["reward"]) for r in rows]
    if lag == 0:
        assert told[1]["eval_reward"] == rows[1]["eval_reward"]
    assert len(runs.train(given | {"steps": 4}).steps()) == 4


def test_flat_groups_are_replaced_and_every_ticket_is_accounted_for(model, tmp_path):
    dapo = {"env__grader": f"{__file__}:flat_on_odd", "replay__resample_flat": 3, "env__eval": None}
    whole = runs.values(model, tmp_path / "whole", steps=3, **dapo)
    history = runs.train(whole)
    dealt = []
    for row in history.steps():
        assert row["groups"] == 4 + row["resampled"] > 4
        assert row["groups"] - row["flat_groups"] >= 4
        firsts = [one for one in history.rollouts(row["step"]) if one["sample"] == 0]
        assert [one["index"] for one in firsts] == list(range(row["groups"]))
        dealt += [one["problem"] for one in firsts]
    assert len(set(dealt[:10])) == len(set(dealt[10:20])) == 10
    assert history.steps()[-1]["epoch"] == len(dealt) / 10

    parts = runs.values(model, tmp_path / "parts", steps=1, **dapo)
    runs.train(parts)
    runs.train(parts | {"steps": 3})
    assert runs.final_state(parts["run_dir"]) == runs.final_state(whole["run_dir"])


def test_resampling_gives_up_at_its_limit(model, tmp_path):
    rows = [{"question": f"say {number}", "answer": 2 * number + 1} for number in range(20)]
    given = runs.values(model, tmp_path, steps=2, replay__resample_flat=2, replay__max_lag=1)
    history = runs.train(given, slicerl.Dataset(train=rows, grader=flat_on_odd))
    assert [(row["groups"], row["updated"]) for row in history.steps()] == [(12, False)] * 2


def test_solved_problems_are_dealt_no_more_also_after_a_resume(model, tmp_path):
    grader = f"{__file__}:solved_below_five"
    given = runs.values(
        model,
        tmp_path,
        env__grader=grader,
        env__eval=None,
        replay__drop_solved=0.9,
        alarms__top_reward=1,
    )
    runs.train(given | {"steps": 3})
    history = runs.train(given | {"steps": 5})
    assert history.steps()[-1]["solved_problems"] == 5
    later = {row["answer"] for step in (3, 4) for row in history.rollouts(step)}
    assert later == {5, 6, 7, 8, 9}


@pytest.mark.slow
def test_scalerl_learns_in_local_mode(model, tmp_path):
    given = runs.values(model, tmp_path, steps=30, learner__algorithm="scalerl")
    del given["replay.max_lag"]
    runs.finish(runs.start("train", *runs.flags(given | {"cluster.mode": "local"})))
    history = History.open(given["run_dir"])
    rows = history.metrics()
    assert history.settings_of_start(1)["replay.max_lag"] == 8
    assert max(row["max_lag"] for row in rows) <= 8
    assert rows[-1]["eval_reward"] > rows[0]["eval_reward"] + 0.2


MUON = {"learner__optimizer": {"type": "muon"}, "env__eval": None}


def test_muon_resumes_to_the_same_bits_and_not_as_another_optimiser(model, tmp_path):
    whole = runs.values(model, tmp_path / "whole", steps=3, learner__warmup_steps=2, **MUON)
    rates = [row["learning_rate"] for row in runs.train(whole).steps()]
    assert rates == [0.005, 0.01, 0.01]

    parts = runs.values(model, tmp_path / "parts", steps=1, learner__warmup_steps=2, **MUON)
    runs.train(parts)
    with pytest.raises(slicerl.InputError, match="another optimiser"):
        runs.train(parts | {"steps": 3, "learner.optimizer": {"type": "lion"}})
    runs.train(parts | {"steps": 3})
    assert runs.final_state(parts["run_dir"]) == runs.final_state(whole["run_dir"])


@pytest.mark.slow
def test_muon_learns(model, tmp_path):
    rewards = [
        row["reward"] for row in runs.train(runs.values(model, tmp_path, steps=25, **MUON)).steps()
    ]
    assert rewards[0] < 0.1 and min(rewards[-3:]) > 0.8
