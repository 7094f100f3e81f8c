import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from slicerl import cli
from slicerl.monitor.report.page import write_report
from slicerl.monitor.summary import print_summary
from slicerl.rundir.history import History, entry_name
from slicerl.rundir.records import read_record, write_listing, write_record
from tests import runs
from tests.end_to_end.test_train import command

STORED = runs.ROOT / "tests/stored/format-1/run"
ATTACK = (
    '</script><script>document.title="owned"</script>'
    "<img src=x onerror=\"document.title='owned'\">\x1b[2J\u202e<!--"
)


@pytest.fixture
def hostile(tmp_path):
    """A stored run in which all that a model or a data file could have written is an attack."""
    run = shutil.copytree(STORED, tmp_path / "run")
    for path in run.glob("incarnations/*/rollouts/*"):
        record = read_record(str(path))
        for row in record["sequences"]:
            row |= {
                "problem": ATTACK,
                "error": ATTACK,
                "messages": [{"role": ATTACK, "content": ATTACK}] * 2,
            }
        write_listing(str(path), "sequences", record["sequences"])
    for path in run.glob("incarnations/*/steps/*"):
        write_record(str(path), read_record(str(path)) | {f"env/{ATTACK}": 1.0})
    return run


def test_text_stays_text_in_the_page_and_in_the_terminal(hostile, capsys):
    command(capsys, "report", hostile)
    page = (hostile / "report.html").read_text()
    assert [page.count(tag) for tag in ("<script", "</script", "<img", "<!--")] == [2, 2, 0, 0]
    assert not re.search(r"https?://|<link", page)
    shown = command(capsys, "rollouts", hostile)
    assert r"\x1b[2J\u202e" in shown
    assert not {"\x1b", "\u202e"} & set(shown)


@pytest.mark.slow
def test_text_stays_text_in_a_browser(hostile, tmp_path):
    """Needs chromium on the PATH."""
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    url = f"file://{write_report(str(hostile))}"
    dom = subprocess.run(
        ["chromium", *flags, url], capture_output=True, text=True, check=True, timeout=120
    ).stdout
    assert "<title>run: slicerl</title>" in dom
    assert '<div class="text">&lt;/script&gt;&lt;script&gt;' in dom
    assert "<img" not in dom


def test_a_run_of_ten_thousand_steps_makes_a_small_page_quickly(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    folder = max(run.glob("incarnations/*"))
    row, rollouts = (max(folder.glob(f"{kind}/*")) for kind in ("steps", "rollouts"))
    record, row = read_record(str(rollouts)), json.loads(row.read_text())
    for sequence in record["sequences"]:
        sequence["messages"][-1]["content"] = "<long> " * 2000
    write_listing(str(rollouts), "sequences", record["sequences"])
    for step in range(row["step"] + 1, 10_000):
        (folder / "steps" / entry_name("steps", step)).write_text(
            json.dumps(row | {"step": step, "time": row["time"] + step})
        )
        (folder / "rollouts" / entry_name("rollouts", step)).hardlink_to(rollouts)

    began = time.process_time()
    write_report(str(run))
    assert time.process_time() - began < 10
    page = (run / "report.html").read_text()
    assert 1e6 < len(page.encode()) < 1e7
    assert all(
        words in page for words in ("10,000 of", '"9999":[', '"4999":[', "Restarted from step 2")
    )


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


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
    for words in (["report", run], ["rollouts", run, "--json"]):
        with pytest.raises(SystemExit, match="0"):
            cli.run(list(map(str, words)))
        out, err = capsys.readouterr()
        assert err.startswith(f"Warning: {file} is ")
    assert {json.loads(line)["step"] for line in out.splitlines()} == {0, 2}
    assert re.findall(r'"(\d)":\[', (run / "report.html").read_text()) == ["0", "2"]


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
