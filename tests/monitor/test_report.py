import json
import os
import re
import shutil
import subprocess
import time

import pytest

from slicerl.monitor.report.page import write_report
from slicerl.rundir.history import entry_name
from slicerl.rundir.records import read_record, write_record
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
        write_record(str(path), record)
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
    write_record(str(rollouts), record)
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
