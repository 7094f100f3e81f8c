import threading

import pytest

from slicerl import InputError, RunError
from slicerl.rundir import claim
from slicerl.rundir.claim import Claim
from slicerl.rundir.records import write_record
from tests import runs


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
