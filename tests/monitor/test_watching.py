"""What a live run shows: the progress display, the trackers, and which part is slow."""

import io
import json
import logging
import struct
import sys

import pytest
from rich.console import Console

from slicerl.config import settings
from slicerl.errors import AlarmError
from slicerl.monitor import progress
from slicerl.monitor.alarms import Alarms
from slicerl.monitor.metrics import evaluation
from slicerl.monitor.progress import Progress, show_sample
from slicerl.monitor.report.run import bottleneck
from slicerl.monitor.trackers import Trackers
from tests.monitor import played
from tests.monitor.played import CONFIG, group, held_out, metrics, problem

GROUPS = [group(problem(3), [0.0, 1.0, 0.5], text="<b>It is\n21</b>"), group(problem(4), [1.0] * 3)]
SFT = {"reward": None, "entropy": None, "sampled_tokens": 0, "tokens": 500, "loss": 2.5}


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "slicerl")
    return lambda: caplog.messages


def test_a_steps_line_has_parts_kl_entropy_and_truncation(lines):
    Progress(5, live=False).step(metrics(0, GROUPS, kl=0.005, truncated=0.25, epoch=0.5))
    assert lines() == [
        "step 1/5  reward 0.750  2 tokens/s  0:00:40 left  "
        "right 0.667  kl 0.005  mismatch_kl 0.001  entropy 0.5  truncated 25%  epoch 0.50"
    ]


def test_a_run_with_no_reward_shows_what_it_lowers(lines):
    ungraded = [group(problem(3), [None])]
    Progress(5, live=False).step(metrics(0, ungraded, **SFT))
    Progress(5, live=False).step(metrics(0, ungraded, teacher_kl=0.7))
    assert lines()[0] == "step 1/5  loss 2.500  50 tokens/s  0:00:40 left  grad_norm 1"
    assert lines()[1].startswith("step 1/5  teacher_kl 0.700  ")


def test_a_narrow_terminal_still_shows_every_figure(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "_console", Console(file=screen, force_terminal=True, width=60))
    with Progress(5) as display:
        display.step(metrics(0, GROUPS, kl=1.9, **{"env/[red]\x1b": 1.0}))
    for words in ("kl 1.9", "entropy 0.5", "truncated 0%", r"[red]\x1b 1.000"):
        assert words in " ".join(screen.getvalue().split())


def test_a_leap_of_the_kl_gets_one_warning(lines):
    display = Progress(9, live=False)
    for step, kl in enumerate([0, 0.0001, 0.004, 0, 0.005, 1.9, 2.5]):
        display.step(metrics(step, GROUPS, kl=kl))
    (warning,) = (line for line in lines() if "leapt" in line)
    assert warning.startswith("Step 5: kl leapt from 0.005 to 1.9.")


def test_a_sample_reply_now_and_then(lines):
    for every, steps in ((0, 20), (10, 20)):
        for step in range(steps):
            show_sample(settings.build({"trackers.samples_every": every}), step, GROUPS)
    assert len(lines()) == 3
    assert lines()[0].splitlines() == [
        "  | A reply, with reward 0.000, finish: stop (right 0.000)",
        "  | user: What is 3 * 7?",
        '  | assistant: [calls] multiply({"a": 0, "b": 7})',
        "  | tool multiply: 0",
        r"  | assistant: <b>It is\n21</b>",
        "  | gold answer: 21",
    ]


@pytest.mark.parametrize("algorithm", ["grpo", "distill"])
def test_equal_rewards_stop_only_a_run_that_learns_from_them(algorithm):
    flat = [group(problem(1), [0.0, 0.0])]
    teacher = {"teacher.name": "teacher"} if algorithm == "distill" else {}
    alarms = Alarms(settings.build({"learner.algorithm": algorithm} | teacher), False, [])
    stopped = False
    try:
        for step in range(20):
            alarms.watch(metrics(step, flat, signal=False), flat, 1.0)
    except AlarmError:
        stopped = True
    assert stopped == (algorithm == "grpo")


@pytest.mark.parametrize(
    ("max_lag", "times", "words"),
    [
        (2, {}, "is rollouts: the learner stood still for that 65% of its time, so add"),
        (2, {"train_seconds": 7, "learner_wait_seconds": 3}, "is rollouts"),
        (0, {"train_seconds": 7, "learner_wait_seconds": 3}, "is training: updates took 70%"),
        (0, {}, "raise replay.max_lag to overlap"),
        (2, {"rollout_wait_seconds": 5}, "is the slowest episodes"),
        (2, {"train_seconds": 9.5, "learner_wait_seconds": 0}, "is training: updates took 95%"),
        (2, {"learner_wait_seconds": 0, "checkpoint_wait_seconds": 6}, "is saving checkpoints"),
        (2, {"learner_wait_seconds": 0}, "is handing out new weights"),
        (2, {"learner_wait_seconds": 0, "step_seconds": 3}, "is evaluation"),
    ],
)
def test_the_bottleneck_is_named(max_lag, times, words):
    compiling = metrics(0, GROUPS, step_seconds=900, train_seconds=900)
    steps = [compiling, *(metrics(step, GROUPS, **times) for step in (1, 2, 3))]
    assert words in bottleneck(steps, max_lag)


def track(model, folder, values):
    played.write(model, folder, {})
    groups = held_out({7: [1.0, 0.0]}, "easy")
    with Trackers(settings.build({"run_dir": str(folder)} | values)) as trackers:
        trackers.step(metrics(0, GROUPS))
        trackers.samples(0, GROUPS)
        trackers.evaluation(evaluation(1, groups, CONFIG) | {"incarnation": 1})


def test_tensorboard_gets_a_table_whose_text_stays_text(model, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    track(model, tmp_path, {"trackers.tensorboard": True})
    (path,) = tmp_path.glob("tensorboard/*")
    data = path.read_bytes()
    values = {}
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        values |= {value.tag: value for value in Event.FromString(data[12:][:size]).summary.value}
        data = data[16 + size :]
    assert values["eval/easy/reward"].simple_value == 0.5
    for tag, rows in (("train/samples", 3), ("eval/samples", 1)):
        assert values[tag].metadata.plugin_data.plugin_name == "text"
        assert [dim.size for dim in values[tag].tensor.tensor_shape.dim] == [1 + rows, 9]
    assert b"&lt;b&gt;It is\n21" in values["train/samples"].tensor.string_val[9 + 2]


def test_wandb_gets_the_runs_name_group_and_tags_and_a_table(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "exit", sys.exit)  # wandb replaces it for good.
    import wandb

    started = []
    init = wandb.init

    def noting(**options):
        run = init(**options)
        started.append((run.name, run.group, run.tags))
        return run

    monkeypatch.setattr(wandb, "init", noting)
    named = {"project": "sums", "name": "first", "group": "sweep", "tags": ["a", "b"]}
    track(model, tmp_path / "run", {f"trackers.wandb_{key}": named[key] for key in named})
    assert "failed" not in caplog.text
    assert started == [("first", "sweep", ("a", "b"))]
    (path,) = tmp_path.glob("run/wandb/offline-run-*/files/media/table/train/samples*")
    table = json.loads(path.read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["problem"], row["reward"]) for row in rows] == [("p3", 1), ("p3", 0), ("p4", 1)]
    assert (rows[1]["answer"], rows[1]["row"]) == ("21", "sums.jsonl, line 4")
    assert rows[1]["advantage"] == pytest.approx(-1, abs=1e-4)
