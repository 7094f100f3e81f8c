import base64
import gzip
import html
import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest

from slicerl import cli
from slicerl.monitor.progress import print_summary
from slicerl.monitor.report.page import report_on, write_report
from slicerl.rundir.history import History, entry_name
from slicerl.rundir.records import read_record, write_record
from tests.monitor import played
from tests.monitor.extreme_runs import STORED, make_hostile, make_long
from tests.monitor.played import group, held_out, problem
from tests.runs import command


def unpacked(text):
    value = json.loads(text)
    return json.loads(gzip.decompress(base64.b64decode(value))) if isinstance(value, str) else value


def sheets(page, split="train"):
    found = re.findall(rf'data-split="{split}"\s+data-step="(\d+)">(.*?)</script>', page)
    return {int(step): unpacked(text) for step, text in found}


def charts(page):
    data = unpacked(re.search(r'id="data">(.*?)</script>', page)[1])
    titles = re.findall(r"<figure>\s*<h3>(.*?)</h3>", page)
    found = {}
    for title, chart in zip(titles, data["charts"], strict=True):
        found[title] = {line["name"]: line["values"] for line in chart["lines"]}
    return found


def words(page):
    """What the page says before any script has run."""
    body = page[page.index("<body>") : page.index("<script")]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def winners(page):
    return re.findall(r">([^<>]*)</span>\s*<mark>best", page)


def test_the_best_and_the_kept_checkpoints_are_named_with_what_they_rest_on(model, tmp_path):
    said = words(Path(write_report(str(played.ranked(model, tmp_path)))).read_text())
    assert "step 20 best checkpoint: eval_reward 7.500 1 of 4 replies not graded" in said
    assert "Checkpoints are kept at steps 10, 20 and 30." in said
    assert "First: 1 of 4 replies not graded. Last: 1 of 4 replies not graded." in said


def test_with_no_evaluation_the_training_reward_stands_in(model, tmp_path):
    def write(name, slope, **settings):
        steps = {step: [group(problem(1), [slope * step, None])] for step in range(20)}
        for groups in steps.values():
            groups.append(group(problem(2), [groups[0].episodes[0].reward] * 2))
        return str(played.write(model, tmp_path / name, steps, settings=settings))

    def compared(*runs):
        return Path(report_on(runs, str(tmp_path / "page.html"))).read_text()

    up, down = write("up", 10.0), write("down", -10.0)
    assert (
        "-5.000 → -185.000 training reward, first and last 2 steps "
        "First: 2 of 8 replies not graded. Last: 2 of 8 replies not graded."
    ) in words(compared(down))
    assert winners(compared(down, up)) == ["up"]
    page = compared(down, write("other", 1.0, **{"env.limit_reward": -7.0}))
    assert "training scores of down and other are not comparable" in words(page)
    assert winners(page) == []


def test_a_mostly_ungraded_run_does_not_win_a_comparison(model, tmp_path):
    runs = []
    for name, rewards in (("low", [-3.0] * 3), ("high", [-2.0] * 3), ("lucky", [9.0, None, None])):
        evaluations = {1: held_out({n: [reward] for n, reward in enumerate(rewards)})}
        steps = {0: [group(problem(1), [0.0, 1.0])]}
        runs.append(str(played.write(model, tmp_path / name, steps, evaluations)))
    assert winners(Path(report_on(runs, str(tmp_path / "page.html"))).read_text()) == ["high"]


def test_text_stays_text_in_the_page_and_in_the_terminal(tmp_path, capsys):
    hostile = make_hostile(tmp_path)
    page = Path(command(capsys, "report", hostile).strip()).read_text()
    before_the_library = page[: page.index("<script>")]
    assert not re.search(r"<img|<!--|https?://| src=\"", before_the_library)
    assert page.count("</script") == before_the_library.count('<script type="application/json"') + 3
    assert "default-src 'none'" in page
    for flags in (["rollouts"], ["metrics", "--table"], ["metrics", "--csv"]):
        shown = command(capsys, *flags, hostile)
        assert r"\x1b[2J\u202e" in shown
        assert not {"\x1b", "\u202e"} & set(shown)


def test_a_run_of_ten_thousand_steps_makes_a_small_page_quickly(tmp_path):
    run = make_long(tmp_path)
    began = time.process_time()
    write_report(str(run))
    assert time.process_time() - began < 10
    page = (run / "report.html").read_text()
    assert len(page.encode()) < 1e7
    assert "10,000 of" in page and "Restarted from step 2" in page
    assert {0, 4999, 9999} < set(sheets(page))
    assert len(charts(page)["Reward"]["training"]) == 10_000


def test_charts_that_would_not_fit_are_averaged_or_counted(run, monkeypatch):
    monkeypatch.setattr("slicerl.monitor.report.charts._MAX_VALUES", 40)
    page = Path(write_report(str(run))).read_text()
    first, second, third = (row["reward"] for row in History.open(str(run)).steps())
    assert charts(page)["Reward"]["training"] == pytest.approx([(first + second) / 2, third])
    assert "Each point is the mean of 2 steps" in page and "others do not fit" in page


def test_a_huge_step_keeps_every_figure_and_the_text_of_its_extremes(model, tmp_path):
    groups = [group(problem(n), [n + k / 20 for k in range(20)], turns=0) for n in range(200)]
    page = Path(write_report(str(played.write(model, tmp_path, {0: groups})))).read_text()
    shown = sheets(page)[0]["groups"]
    assert [one["mean"] for one in shown] == pytest.approx([n + 0.475 for n in range(200)])
    has_text = ["messages" in reply for one in shown for reply in one["replies"]]
    assert len(has_text) == 4000
    assert has_text[0] and has_text[-1] and not has_text[2000]


def test_a_run_with_no_reward_and_one_with_no_step(model, tmp_path, capsys):
    rows = [group(problem(1), [None])]
    figures = {"entropy": None, "sampled_tokens": 0, "tokens": 500, "learner_wait_seconds": 0.0}
    played.write(model, tmp_path, {}, settings={"learner.algorithm": "sft"})
    assert "No step has finished yet" in Path(write_report(str(tmp_path))).read_text()
    played.write(model, tmp_path, {0: rows}, settings={"learner.algorithm": "sft"}, **figures)
    for version, loss in enumerate([2.0, 1.5]):
        scores = {"reward": None, "loss": loss, "problems": 3}
        path = tmp_path / "incarnations/000002/evals" / entry_name("evals", version)
        write_record(str(path), {"version": version, "scores": scores})
    page = Path(write_report(str(tmp_path))).read_text()
    assert next(iter(charts(page).items())) == ("Loss", {"training": [0.1], "held out": [2, 1.5]})
    assert "2.000 → 1.500 held-out loss 50 tokens a second" in words(page)
    print_summary(History.open(str(tmp_path)), "")
    assert "After:  loss 1.500 on 3 held-out problems" in capsys.readouterr().out


def test_runs_are_compared_with_the_settings_that_differ(model, run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rate in (("a", 0.25), ("b", 0.5)):
        steps = {0: [group(problem(1), [rate, 0.0])]}
        evaluations = {1: held_out({1: [rate]}, "easy") + held_out({1: [0.0]}, "hard")}
        values = {"learner.learning_rate": rate, "eval.temperature": rate}
        played.write(model, tmp_path / name, steps, evaluations, values)
    Path("comparison.html").write_text("mine")
    assert command(capsys, "report", "a", "b", "./a") == f"{os.getcwd()}/comparison-2.html\n"
    page = Path("comparison-2.html").read_text()
    assert charts(page)["Reward: training"] == {"a": [0.125], "b": [0.25]}
    assert charts(page)["Evaluation: easy"] == {"a": [0.25], "b": [0.5]}
    differences = "a b learner.learning_rate 0.25 0.5 eval.temperature 0.25 0.5 All settings"
    assert f"Settings that differ {differences}" in words(page)
    assert "a and b are not comparable: they differ in eval.temperature" in words(page)
    assert winners(page) == []

    command(capsys, "report", run, "a", "--out", "new/page.html")
    assert len(charts(Path("new/page.html").read_text())["Reward: training"]["run"]) == 3
    for out in ("comparison.html", "b"):
        assert "is no report" in command(capsys, "report", "a", "--out", out, status=2)
    assert Path("comparison.html").read_text() == "mine"
    assert "holds no run" in command(capsys, "report", "a", "c", status=2)


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


@pytest.mark.parametrize("folder", sorted(STORED.parents[1].glob("*/*run")))
def test_the_report_of_a_released_run_names_its_newest_checkpoint(folder, tmp_path):
    page = Path(report_on([str(folder)], str(tmp_path / "page.html"))).read_text()
    newest = int(max(folder.glob("checkpoints/step-*")).name[5:13])
    assert re.search(
        rf"(at step {newest} is kept|kept at steps [\d, ]+ and {newest})\.", words(page)
    )
    assert "not comparable" not in words(page)


def test_a_report_replaces_its_own_kind_and_nothing_else(run):
    assert write_report(str(run)) == write_report(str(run)) == f"{run}/report.html"
    (run / "report.html").write_text("<h1>My notes</h1>")
    (run / "report-2.html").mkdir()
    assert write_report(str(run)) == write_report(str(run)) == f"{run}/report-3.html"
    assert (run / "report.html").read_text() == "<h1>My notes</h1>"


@pytest.mark.parametrize(
    "harm",
    [
        Path.unlink,
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:100]),
        lambda file: file.write_bytes(file.read_bytes()[:10] + b"\xff" * 500),
    ],
)
def test_a_lost_rollouts_file_is_named_and_blocks_nothing(run, harm, capsys):
    (file,) = run.glob("incarnations/*/rollouts/00000001.json.gz")
    harm(file)
    for line in (["report", run], ["rollouts", run, "--json"]):
        with pytest.raises(SystemExit, match="0"):
            cli.run(list(map(str, line)))
        out, err = capsys.readouterr()
        assert err.startswith(f"Warning: {file} is ")
    assert {json.loads(line)["step"] for line in out.splitlines()} == {0, 2}
    assert list(sheets((run / "report.html").read_text())) == [0, 2]


def test_a_run_that_stored_no_basis_is_compared_by_its_settings_and_shows_no_secret(run, capsys):
    def shown():
        print_summary(History.open(str(run)), "")
        return [capsys.readouterr().out, Path(write_report(str(run))).read_text()]

    assert not any("not comparable" in text for text in shown())
    path = str(run / "incarnations/000002/start.json")
    start = read_record(path) | {"cause": "Cannot read https://host/a?sig=s3cret"}
    start["config"]["env"]["eval"] = "https://me:s3cret@host/eval.jsonl"
    write_record(path, start)
    for text in shown():
        assert "not comparable: env.eval changed" in text and "s3cret" not in text


def test_a_change_of_the_optimizers_fields_is_listed_at_a_restart(model, tmp_path):
    steps = {0: [group(problem(1), [0.0, 1.0])]}
    starts = [
        {"type": "muon", "momentum": 0.9},
        {"momentum": 0.9, "type": "muon"},
        {"type": "muon", "momentum": 0.5},
    ]
    for optimizer in starts:
        played.write(model, tmp_path, steps, settings={"learner.optimizer": optimizer})
        steps = {}
    page = words(Path(write_report(str(tmp_path))).read_text())
    (change,) = re.findall(r"learner.optimizer was ({.*?}), and is now ({.*?})", page)
    assert list(map(json.loads, change)) == starts[1:]
