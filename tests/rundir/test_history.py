import json
import math

import pytest

from slicerl import InputError
from slicerl.checkpoints import store
from slicerl.checkpoints.store import Checkpoint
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
