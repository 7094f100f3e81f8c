import json
import threading

import pytest

from slicerl import InputError, RunError
from slicerl.rundir import checkpoints, claim
from slicerl.rundir.checkpoints import Checkpoint
from slicerl.rundir.claim import Claim
from slicerl.rundir.history import History
from slicerl.rundir.journal import Journal
from slicerl.rundir.records import write_record
from tests import engines


@pytest.fixture
def journal(model, tmp_path):
    with Claim(str(tmp_path)) as held:
        yield Journal(engines.make_job(model, {"run_dir": str(tmp_path)}), held, {})


def advance(journal, steps, saves=()):
    for step in steps:
        journal.write_step(
            {"step": step, "incarnation": journal.incarnation, "loss": float("nan")}, []
        )
        journal.write_evaluation({"version": step + 1, "scores": {"reward": journal.incarnation}})
        if step + 1 in saves:
            journal.commit(Checkpoint(journal.checkpoint_folder(step + 1), step + 1, (), {}))


def test_readers_leave_out_what_was_rolled_back(journal):
    assert journal.begin() is None
    advance(journal, range(7), saves=[5])
    zombie = Checkpoint(journal.checkpoint_folder(7), 7, (), {})
    assert journal.begin("a host died").step == 5
    assert [row["step"] for row in journal.history().steps()] == [0, 1, 2, 3, 4]

    checkpoints.commit(zombie)
    advance(journal, [5])
    history = journal.history()
    assert [(row["incarnation"], row["eval_reward"]) for row in history.metrics()] == [
        (1, 1)
    ] * 5 + [(2, 2)]
    assert list(history.rollout_files()) == list(range(6))
    assert checkpoints.newest(history).step == 5
    assert history.steps()[0]["loss"] is None


def test_pruning_keeps_the_newest_and_touches_nothing_else(journal, tmp_path):
    journal.begin()
    (tmp_path / "checkpoints" / "mine").mkdir(parents=True)
    advance(journal, range(4), saves=[1, 2, 3, 4])
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "mine",
        "step-00000003-000001",
        "step-00000004-000001",
    ]


def test_every_record_has_a_format_and_a_newer_or_damaged_one_is_refused(journal, tmp_path):
    journal.begin()
    advance(journal, [0], saves=[1])
    records = [path for path in tmp_path.rglob("*.json") if path.parent.name != "base"]
    assert len(records) >= 6
    assert {json.loads(path.read_text())["format"] for path in records} == {1}
    for text, named in (('{"format": 2}', "Upgrade slicerl"), ('{"form', "damaged")):
        (tmp_path / "run.json").write_text(text)
        with pytest.raises(InputError, match=named):
            History.open(str(tmp_path))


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
