import json
import math
import threading

import pytest

from slicerl import InputError, RunError
from slicerl.checkpoints import store
from slicerl.checkpoints.store import Checkpoint
from slicerl.rundir import claim
from slicerl.rundir.claim import Claim
from slicerl.rundir.records import write_record
from tests import runs
from tests.rundir.stored import advance


@pytest.fixture
def journal(run):
    with run.opened() as journal:
        yield journal


def test_readers_leave_out_what_was_rolled_back(journal):
    assert journal.begin() is None
    advance(journal, range(7), saves=[5], loss=math.nan)
    zombie = Checkpoint(journal.prepare_save(7), 7, (), {})
    assert journal.begin("a host died").step == 5
    assert [row["step"] for row in journal.history().steps()] == [0, 1, 2, 3, 4]

    store.commit(zombie)
    advance(journal, [5])
    history = journal.history()
    assert [(row["incarnation"], row["eval_reward"]) for row in history.metrics()] == [
        (1, 1)
    ] * 5 + [(2, 2)]
    assert list(history.rollout_files()) == list(range(6))
    assert store.newest(history).step == 5
    assert history.steps()[0]["loss"] is None


def test_pruning_keeps_the_newest_and_touches_nothing_else(journal, run):
    journal.begin()
    (run.folder / "checkpoints" / "mine").mkdir(parents=True)
    advance(journal, range(4), saves=[1, 2, 3, 4])
    assert sorted(path.name for path in (run.folder / "checkpoints").iterdir()) == [
        "mine",
        "step-00000003-000001",
        "step-00000004-000001",
    ]


def test_every_record_has_a_format_and_a_newer_or_damaged_one_is_refused(journal, run):
    journal.begin()
    advance(journal, [0], saves=[1])
    records = [path for path in run.folder.rglob("*.json") if path.parent.name != "base"]
    assert len(records) >= 6
    assert {json.loads(path.read_text())["format"] for path in records} == {1}
    for text, named in (('{"format": 2}', "Upgrade slicerl"), ('{"form', "damaged")):
        (run.folder / "run.json").write_text(text)
        with pytest.raises(InputError, match=named):
            run.history()


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(claim, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 2.0)


def test_a_live_claim_is_refused_and_a_released_one_is_taken(quick, tmp_path):
    with (
        Claim(str(tmp_path)),
        pytest.raises(InputError, match="Another run is live"),
        Claim(str(tmp_path)),
    ):
        pass
    with Claim(str(tmp_path)) as second:
        assert second.incarnation == 2


def test_a_silent_owner_on_another_host_is_waited_out_and_then_fenced_off(quick, tmp_path):
    write_record(
        f"{tmp_path}/incarnations/000001/claim.json", {"host": "far", "pids": "far", "pid": 1}
    )
    sleeper = Claim(str(tmp_path))
    sleeper.incarnation = 1
    sleeper.check()
    with Claim(str(tmp_path)) as taken:
        assert taken.incarnation == 2
        for move in (sleeper.check, sleeper.advance):
            with pytest.raises(RunError, match="taken over"):
                move()


@pytest.mark.parametrize("name", ["heartbeat.json", "claim.json"])
def test_a_damaged_file_of_a_dead_owner_blocks_nothing(quick, tmp_path, caplog, name):
    folder = tmp_path / "incarnations/000001"
    write_record(f"{folder}/claim.json", {"host": "far", "pids": "far", "pid": 1})
    write_record(f"{folder}/heartbeat.json", {"time": 0})
    (folder / name).write_bytes(b"")
    with Claim(str(tmp_path)) as taken:
        assert taken.incarnation == 2
    assert caplog.text.count(f"{name} is damaged") == 1


def test_a_live_owner_whose_claim_is_damaged_is_still_respected(quick, tmp_path):
    with Claim(str(tmp_path)):
        (tmp_path / "incarnations/000001/claim.json").write_bytes(b"")
        runs.wait_for((tmp_path / "incarnations/000001/heartbeat.json").exists)
        with pytest.raises(InputError, match="Another run is live"), Claim(str(tmp_path)):
            pass


def test_of_several_that_start_together_one_wins(quick, tmp_path):
    together, results = threading.Barrier(6), []

    def contend():
        together.wait()
        try:
            with Claim(str(tmp_path)):
                results.append("won")
                together.wait()
        except InputError:
            results.append("refused")
            together.wait()

    threads = [threading.Thread(target=contend) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(results) == ["refused"] * 5 + ["won"]
