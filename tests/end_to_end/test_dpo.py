"""Whole runs of dpo."""

import json

import numpy as np
import optax
import pytest

from slicerl.driver import debug
from slicerl.learner import client
from tests import engines, reference, runs, tiny
from tests.reference import preferences
from tests.runs import command

STORED = reference.load("preferences")
METRICS = reference.under(STORED, "dpo/")
SGD = optax.sgd(preferences.LEARNING_RATE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its template writes nothing after a turn's end, so TRL trains on the same tokens."""
    template = tiny.TEMPLATE.replace("<|end|>\\n", "<|end|>")
    return tiny.make_model(tmp_path_factory.mktemp("policy"), template=template)


def on_pairs(model, folder, train=None, held_out=None, **changes):
    folder.mkdir(exist_ok=True)
    given = {
        "run_dir": str(folder / "run"),
        "steps": preferences.UPDATES,
        "model.name": model,
        "sampling.max_episode_tokens": 64,
        "sampling.temperature": 0.5,
        "learner.algorithm": "dpo",
        "learner.dpo_beta": preferences.BETA,
        "learner.microbatch_tokens": 128,
        "cluster.mode": "debug",
    }
    for split, rows in ("train", train or preferences.rows()), ("eval", held_out):
        if rows:
            (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            given[f"env.{split}"] = str(folder / f"{split}.jsonl")
    return given | {name.replace("__", "."): value for name, value in changes.items()}


def with_sgd(model, folder, **changes):
    return on_pairs(model, folder, learner__optimizer=SGD, learner__max_grad_norm=None, **changes)


def weights_of(run_dir):
    return {name: np.frombuffer(data, "f") for name, data in runs.final_state(run_dir).items()}


def assert_gradients(before, after, updates):
    for name in reference.under(STORED, "gradient/0/"):
        found = reference.sketch(before[name].ravel() - after[name]) / preferences.LEARNING_RATE
        expected = sum(STORED[f"gradient/{update}/{name}"] for update in updates)
        np.testing.assert_allclose(found, expected, atol=1e-3 * abs(expected).max(), err_msg=name)


def test_the_loss_metrics_and_gradients_are_trls_also_after_a_resume(model, tmp_path, monkeypatch):
    monkeypatch.delattr(debug.Process, "sampler")
    packings = []
    lay_out = client.lay_out
    monkeypatch.setattr(
        client, "lay_out", lambda *given: packings.append(lay_out(*given)) or packings[-1]
    )
    given = with_sgd(model, tmp_path)
    runs.train(given | {"steps": 2})
    earlier = weights_of(given["run_dir"])
    history = runs.train(given)
    rows = history.steps()
    for name, expected in METRICS.items():
        assert [row[name] for row in rows] == pytest.approx(expected, abs=2e-4), name
    assert_gradients(engines.file_weights(engines.make_job(model)), earlier, [0, 1])
    assert_gradients(earlier, weights_of(given["run_dir"]), [2])

    # Every pass holds each prompt once. Its template adds 4 tokens, and a reply has its end.
    tokens = sum(4 + len("".join(pair)) + 2 for pair in preferences.PAIRS)
    assert rows[0]["tokens"] == tokens
    for packing in packings:
        trees = [tree for batch in packing.microbatches for row in batch for tree in row]
        assert sum(tree.size for tree in trees) == tokens - len(preferences.PAIRS)
    chosen, rejected = list(history.rollouts(0))[:2]
    assert (chosen["extra"], rejected["extra"]) == ({"side": "chosen"}, {"side": "rejected"})
    assert chosen["advantage"] == -rejected["advantage"] == pytest.approx(preferences.BETA / 2)


@pytest.mark.slow
def test_each_update_of_a_step_has_its_own_slopes_and_packing_does_not_matter(model, tmp_path):
    # No row holds both sides of the second pair.
    short = {"sampling__max_episode_tokens": 27, "learner__microbatch_tokens": 27}
    given = with_sgd(model, tmp_path, steps=1, learner__updates_per_step=3, **short)
    runs.train(given)
    start = engines.file_weights(engines.make_job(model))
    assert_gradients(start, weights_of(given["run_dir"]), [0, 1, 2])


def letters(numbers):
    """Pairs that prefer letters to digits. No two have the same reply."""
    random = np.random.RandomState(numbers.start)
    return [
        {
            "prompt": f"say {number}",
            "chosen": "".join(random.choice(list("abcdefgh"), 5)),
            "rejected": "".join(random.choice(list("01234567"), 5)),
        }
        for number in numbers
    ]


@pytest.mark.slow
def test_lora_learns_held_out_pairs_and_resumes_to_the_same_bits(model, tmp_path, capsys):
    changes = {"learner__lora_rank": 4, "learner__learning_rate": 0.01, "steps": 8}
    changes |= {"eval__every": 4, "keep_best": "eval_margin", "learner__minibatches": 2}
    whole, parts = (
        on_pairs(model, tmp_path / name, letters(range(32)), letters(range(32, 72)), **changes)
        for name in ("whole", "parts")
    )
    first, middle, last = (one["scores"] for one in runs.train(whole).evaluations())
    assert (first["loss"], first["margin"]) == (pytest.approx(np.log(2)), 0)
    assert last["accuracy"] >= 0.9 and last["margin"] > middle["margin"] > 0
    # The reference has stayed the first model.
    gained = last["chosen_logprob"] - first["chosen_logprob"]
    assert last["chosen_reward"] == pytest.approx(preferences.BETA * gained, abs=1e-4)
    assert "Best: eval_margin" in capsys.readouterr().out
    runs.train(parts | {"steps": 4})
    runs.train(parts)
    assert runs.final_state(parts["run_dir"]) == runs.final_state(whole["run_dir"])

    assert "eval_accuracy" in command(capsys, "metrics", whole["run_dir"], "--table")
    assert "side: rejected" in command(capsys, "rollouts", whole["run_dir"])
    report = (tmp_path / "whole/run/report.html").read_text()
    assert all(title in report for title in ("Accuracy", "Margin", "Implicit rewards"))


@pytest.mark.slow
def test_all_weights_learn_in_local_mode_and_a_reward_model_evaluates(model, tmp_path, capsys):
    changes = {"steps": 8, "learner__learning_rate": 0.003, "cluster__mode": "local"}
    changes |= {"env__reward_model": preferences.make_reward_model(tmp_path / "scorer")}
    changes |= {"sampling__max_prompt_tokens": 32, "sampling__max_new_tokens": 8}
    given = on_pairs(model, tmp_path, letters(range(32)), letters(range(32, 72)), **changes)
    last = runs.train(given).evaluations()[-1]["scores"]
    assert last["accuracy"] >= 0.9
    assert last["reward"] == pytest.approx(last["env/reward_model"]) and not last["ungraded"]
    result = json.loads(command(capsys, "eval", given["run_dir"], "--json"))
    assert result["reward"] == pytest.approx(result["env/reward_model"]) and not result["ungraded"]
    assert result["examples"][0]["messages"][0]["content"] == "say 32"
