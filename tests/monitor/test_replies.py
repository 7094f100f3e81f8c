"""`slicerl rollouts` and `slicerl metrics`."""

import csv
import dataclasses
import io
import json
import statistics

import pytest

from tests import runs
from tests.monitor import played
from tests.monitor.played import group, held_out, problem
from tests.runs import command

STORED = runs.ROOT / "tests/stored/format-1/run"


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    steps = {
        0: [group(problem(1), [0.5, -2.0, None]), group(problem(2), [1.0, 1.0, 1.0])],
        1: [group(problem(2), [0.0, 3.0, 0.25]), group(problem(3), [-1.0, 1.0, 1.0])],
    }
    # Both sets have a problem p8.
    evaluations = {
        0: held_out({7: [1.0, 1.0], 8: [1.0, 0.0]}, "easy") + held_out({8: [1.0, 1.0]}, "hard"),
        1: held_out({7: [1.0, 1.0], 8: [0.0, 0.0]}, "easy") + held_out({8: [1.0, 1.0]}, "hard"),
        2: held_out({7: [1.0, 0.0], 8: [1.0, 1.0]}, "easy") + held_out({8: [0.0, 0.0]}, "hard"),
    }
    return played.write(model, tmp_path_factory.mktemp("read") / "run", steps, evaluations)


def found(capsys, run, flags, *keys):
    lines = command(capsys, "rollouts", run, "--json", *flags.split()).splitlines()
    return [tuple(json.loads(line)[key] for key in keys) for line in lines]


def test_a_transcript_says_why_it_got_its_reward(run, capsys):
    assert command(capsys, "rollouts", run, "--last", "--worst", 1) == (
        "step 1, group 1, sample 0, problem p3: reward -1.000, finish: stop\n"
        "  system: Use the calculator.\n"
        "  user: What is 3 * 7?\n"
        '  assistant: [calls] multiply({"a": 0, "b": 7})\n'
        "  tool multiply: 0\n"
        "  assistant: It is 21.\n"
        "  gold answer: 21\n"
        "  parts: right 0.000\n"
        "  advantage: -1.155\n"
        "  row: sums.jsonl, line 4\n\n"
    )


def test_replies_outside_the_last_conversation_are_shown(model, tmp_path, capsys):
    dropped = [{"role": "user", "content": "3 * 7?"}, {"role": "assistant", "content": "Mumble."}]
    whole = group(problem(1), [1.0, 0.0])
    first = dataclasses.replace(whole.episodes[0], other_transcripts=(dropped,))
    steps = {0: [dataclasses.replace(whole, episodes=(first, whole.episodes[1]))]}
    run = played.write(model, tmp_path / "run", steps, {})
    assert command(capsys, "rollouts", run).count("assistant: Mumble.") == 1
    assert found(capsys, run, "", "other_transcripts") == [([dropped],), ([],)]


def test_filters_combine(run, capsys):
    assert found(capsys, run, "--worst 3", "step", "reward") == [(0, -2), (1, -1), (1, 0)]
    assert found(capsys, run, "--best 1", "step", "sample") == [(1, 1)]
    assert found(capsys, run, "--last", "step") == [(1,)] * 6
    assert found(capsys, run, "--problem p2", "step", "answer") == [(0, 14)] * 3 + [(1, 14)] * 3
    assert found(capsys, run, "--problem p2 --step 0 --worst 9", "reward") == [(1,)] * 3
    assert len(found(capsys, run, "--eval", "step")) == 18
    assert found(capsys, run, "--eval-set hard --last", "step", "reward") == [(2, 0), (2, 0)]


def test_the_problems_that_got_worse(run, capsys):
    def worse(flags):
        keys = ("set", "problem", "mean_before", "mean_after")
        return list(dict.fromkeys(found(capsys, run, f"--regressed {flags}", *keys)))

    assert worse("") == [("hard", "p8", 1, 0), ("easy", "p7", 1, 0.5)]
    assert worse("--worst 1") == worse("--eval-set hard") == [("hard", "p8", 1, 0)]
    assert worse("--step 1") == [("easy", "p8", 0.5, 0)]
    text = command(capsys, "rollouts", run, "--regressed", "--against", 1)
    assert "evaluation at step 1, group 0, sample 1, problem p7: reward 1.000" in text
    assert "evaluation at step 2, group 0, sample 1, problem p7: reward 0.000" in text
    assert text.endswith("of 3 held-out problems, 2 got worse and 1 got better.\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rollouts --problem p7", "add --eval"),
        ("rollouts --eval-set esay", "Choose from easy, hard"),
        ("rollouts --eval --step 5", "one of the steps 0, 1, 2"),
        ("rollouts --last --step 0", "do not go together"),
        ("rollouts --worst 0", "--worst"),
        ("rollouts --against 1", "Add --regressed"),
        ("rollouts --regressed --step 0", "needs an evaluation before"),
        ("metrics --keys rewrad", "Did you mean reward?"),
        ("metrics --csv --table", "do not go together"),
    ],
)
def test_a_wrong_choice_is_explained(run, capsys, words, message):
    assert message in command(capsys, *words.split(), run, status=2)


def test_the_releases_evaluations_show_the_replies_that_they_kept(capsys):
    assert found(capsys, STORED, "--eval", "step") == [(0,)] * 4 + [(2,)] * 4 + [(3,)] * 4
    assert "of 4 held-out problems" in command(capsys, "rollouts", STORED, "--regressed")
    assert set(found(capsys, STORED, "--s 1", "step", "answer", "advantage")) == {(1, None, None)}


def test_metrics_as_a_table_and_as_csv(run, capsys):
    rows = [json.loads(line) for line in command(capsys, "metrics", run).splitlines()]
    keys = ("--keys", "reward, env/*", "--keys", "eval_reward_before")
    assert command(capsys, "metrics", run, "--table", *keys).splitlines() == [
        "step  reward  env/right  eval_reward_before",
        "   0     0.3        0.6               0.875",
        "   1  0.7083        0.5                   -",
    ]
    cells = list(csv.DictReader(io.StringIO(command(capsys, "metrics", run, "--csv"))))
    for row, own in zip(rows, cells, strict=True):
        assert {key: json.loads(cell or "null") for key, cell in own.items() if key in row} == row
    assert cells[1]["eval_reward_before"] == ""
    chosen = command(capsys, "metrics", run, "--keys", "loss").splitlines()
    assert json.loads(chosen[1]) == {"step": 1, "loss": 0.05}
    assert "kl" not in command(capsys, "metrics", run, "--table").split()


def test_spreads(run, capsys):
    row = json.loads(command(capsys, "metrics", run).splitlines()[0])
    assert row["reward_std"] == pytest.approx(statistics.stdev([0.5, -2, 1, 1, 1]))
    assert row["group_reward_std"] == pytest.approx(statistics.stdev([0.5, -2]) / 2)
    assert row["reply_tokens_std"] == pytest.approx(statistics.stdev([2, 3, 4] * 2))
    assert (row["reply_tokens_min"], row["reply_tokens_max"]) == (2, 4)
