"""The last good checkpoint is never removed before a newer one is known to be good."""

import math
import random
import shutil
from pathlib import Path

import pytest

from slicerl import InputError
from slicerl.checkpoints import store, tensors
from slicerl.errors import LostError
from tests import runs
from tests.rundir.stored import (
    FLAT,
    NAN_GRADIENT,
    NAN_IN_LEARNER,
    NAN_IN_SAMPLER,
    advance,
    commit,
    write,
)

SHARD = "host-0000.safetensors"
MARKER = "checkpoint.json"


def zero_a_block(path):
    data = path.read_bytes()
    path.write_bytes(data[:-8192] + bytes(4096) + data[-4096:])


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def empty(path):
    path.write_bytes(b"")


def lose_its_keys(path):
    path.write_text('{"format": 1}')


DAMAGE = [
    (SHARD, zero_a_block),
    (SHARD, cut_short),
    (SHARD, empty),
    (SHARD, Path.unlink),
    (MARKER, empty),
    (MARKER, lose_its_keys),
    (MARKER, Path.unlink),
]


def stored_files(run):
    """All but the claim of the start that was refused."""
    return {
        path: data for path, data in runs.contents(run.folder).items() if "000002" not in path.parts
    }


@pytest.mark.parametrize(("name", "damage"), DAMAGE)
def test_damage_is_named_and_the_run_goes_on_from_the_checkpoint_before(run, caplog, name, damage):
    run.train(range(4), saves=[2, 4])
    path = run.file(4, name)
    damage(path)
    assert run.resumes_from() == 2
    assert str(path) in caplog.text
    assert run.on_disk() == [2, 4]

    run.train(range(2, 5), saves=[5])
    assert run.on_disk() == [2, 5]
    assert [row["step"] for row in run.history().steps()] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("name", "damage"), DAMAGE)
def test_with_no_sound_checkpoint_the_run_is_refused_and_nothing_is_deleted(run, name, damage):
    run.train(range(4), saves=[2, 4])
    paths = [run.file(step, name) for step in (2, 4)]
    for path in paths:
        damage(path)
    before = stored_files(run)
    with pytest.raises(InputError, match="no sound checkpoint") as refused:
        run.resumes_from()
    assert all(str(path) in refused.value.cause for path in paths)
    assert stored_files(run) == before


@pytest.mark.parametrize("starts", [1, 2])
def test_a_copy_without_its_checkpoints_is_refused(run, starts):
    run.train(range(3), saves=[2])
    if starts == 2:
        assert run.resumes_from() == 2
    shutil.rmtree(run.folder / "checkpoints")
    with pytest.raises(InputError, match="saved step 2, but no checkpoint is there"):
        run.resumes_from()


def test_a_marker_that_the_release_wrote_is_missed_too(run):
    run.train(range(3), saves=[2])
    (run.folder / "incarnations/000001/saved.json").unlink()
    run.file(2, MARKER).unlink()
    with pytest.raises(InputError, match=r"checkpoint\.json is missing"):
        run.resumes_from()


def test_a_first_save_that_was_cut_off_is_no_damage(run, caplog):
    with run.opened() as journal:
        journal.begin()
        advance(journal, range(2))
        write(journal, 2)
    assert run.resumes_from() == 0
    assert (run.on_disk(), caplog.text) == ([], "")


def test_a_damaged_older_marker_blocks_nothing(run, caplog):
    run.train(range(4), saves=[2, 4])
    empty(run.file(2, MARKER))
    assert run.resumes_from() == 4
    assert f"{run.file(2, MARKER)} is damaged" in caplog.text


def test_with_one_kept_the_older_goes_only_after_a_finite_loss_on_the_newer(run):
    with run.opened({"keep_checkpoints": 1}) as journal:
        journal.begin()
        advance(journal, range(2), saves=[1, 2])
        assert run.on_disk() == [1, 2]
        advance(journal, [2], saves=[3], **FLAT)
        assert run.on_disk() == [1, 3]
        advance(journal, [3])
        assert run.on_disk() == [3]


@pytest.mark.parametrize(("is_good", "resumed"), [(True, 3), (False, 1)])
def test_a_trial_of_the_weights_settles_what_the_steps_leave_open(run, is_good, resumed):
    with run.opened({"keep_checkpoints": 1}) as journal:
        journal.begin()
        advance(journal, range(2), saves=[1, 2])
        advance(journal, [2], saves=[3], **NAN_GRADIENT)
        assert (journal.saved.step, run.on_disk()) == (3, [1, 3])
        journal.record_trial(3, is_good=is_good)
        advance(journal, [3], **NAN_GRADIENT)
        assert journal.saved.step == resumed
    assert run.resumes_from() == resumed


def test_one_gradient_that_is_not_finite_is_no_divergence(run):
    with run.opened() as journal:
        journal.begin()
        advance(journal, range(2), saves=[1])
        advance(journal, [2], saves=[3], **NAN_GRADIENT)
    assert run.resumes_from() == 3


@pytest.mark.parametrize("fault", ["damaged", "not finite"])
def test_a_new_checkpoint_that_does_not_read_back_replaces_none(run, caplog, fault):
    with run.opened({"keep_checkpoints": 1}) as journal:
        journal.begin()
        advance(journal, range(2), saves=[1])
        checkpoint = write(journal, 2, math.inf if fault == "not finite" else 1.0)
        if fault == "damaged":
            zero_a_block(run.file(2, SHARD))
        journal.commit(checkpoint)
        advance(journal, [2], **({} if fault == "damaged" else NAN_IN_LEARNER))
        journal.settle()
        assert journal.saved.step == 1
    assert fault in caplog.text
    assert run.on_disk() == [1]


@pytest.mark.parametrize("divergence", [NAN_IN_LEARNER, NAN_IN_SAMPLER, NAN_GRADIENT])
@pytest.mark.parametrize("keep", [1, 2])
def test_diverged_weights_are_neither_exported_nor_resumed(run, divergence, keep):
    with run.opened({"keep_checkpoints": keep}) as journal:
        journal.begin()
        advance(journal, range(3), saves=[1, 2, 3])
        advance(journal, [3, 4], saves=[4, 5], **divergence)
        assert (journal.is_diverged, journal.saved.step) == (True, 2)
    assert store.newest(run.history()).step == 2
    assert run.resumes_from() == 2
    assert run.on_disk() == [2]


def test_a_checkpoint_stays_good_when_the_step_that_showed_it_is_rolled_back(run):
    run.train(range(3), saves=[2])
    with run.opened() as journal:
        journal.begin()
        advance(journal, [2], **NAN_IN_SAMPLER)
    assert run.resumes_from() == 2


def test_a_loss_that_alone_is_not_finite_is_no_divergence(run):
    with run.opened() as journal:
        journal.begin()
        advance(journal, range(3), saves=[3], loss=math.nan, grad_norm=math.nan)
    assert run.resumes_from() == 3


def test_weights_that_are_not_finite_are_passed_over_before_any_step_has_shown_it(run, caplog):
    with run.opened() as journal:
        journal.begin()
        advance(journal, range(2), saves=[1])
        store.commit(write(journal, 2, math.nan))
    assert run.resumes_from() == 1
    assert "step-00000002-000001 is not used" in caplog.text


def test_weights_diverged_by_the_first_step_start_again_from_the_model(run):
    with run.opened() as journal:
        journal.begin()
        advance(journal, [0], saves=[1])
        advance(journal, [1], **NAN_IN_SAMPLER)
    assert run.resumes_from() == 0


def test_a_run_whose_good_checkpoints_are_gone_does_not_start_again(run):
    with run.opened() as journal:
        journal.begin()
        advance(journal, range(3), saves=[3])
        advance(journal, [3], **NAN_IN_SAMPLER)
    with pytest.raises(InputError, match="diverged weights"):
        run.resumes_from()
    assert run.on_disk() == [3]


@pytest.mark.parametrize("seed", range(10))
def test_the_newest_good_checkpoint_survives_any_course_of_events(run, seed):
    chance = random.Random(seed)
    with run.opened({"keep_checkpoints": chance.randint(1, 3)}) as journal:
        journal.begin()
        advance(journal, range(2), saves=[1])
        version = 2
        saved = good = 1
        is_diverged = False
        for _ in range(25):
            event = chance.choices(["good", "flat", "divergence", "roll back"], [5, 2, 1, 1])[0]
            if event == "roll back":
                version = saved = journal.begin().step
                assert version == good if is_diverged else version >= good
                is_diverged = False
                continue
            is_diverged = is_diverged or event == "divergence"
            metrics = NAN_IN_LEARNER if is_diverged else FLAT if event == "flat" else {}
            advance(journal, [version], **metrics)
            good = good if metrics else saved
            version += 1
            if chance.random() < 0.5:
                commit(journal, write(journal, version))
                saved = version
            assert good in run.on_disk()


ON_SLICES = {"cluster.learner_slice": "v6e-8", "cluster.rollout_slice": "v6e-4"}


def lost_hosts(_folder, _files):
    raise LostError("a host died")


def test_no_older_checkpoint_goes_if_the_hosts_are_lost_before_they_have_read_the_newer(run):
    checkers = [lambda folder, files: [tensors.check_files(folder, files)]]
    with run.opened({"keep_checkpoints": 1} | ON_SLICES) as journal:
        journal.begin(None, lambda *arguments: checkers[-1](*arguments))
        advance(journal, range(2), saves=[1])
        checkers.append(lost_hosts)
        advance(journal, [2, 3], saves=[3])
        journal.settle()
        assert run.on_disk() == [1, 3]
        with pytest.raises(LostError):
            journal.begin("a host died", lost_hosts)
        assert run.on_disk() == [1, 3]
        zero_a_block(run.file(3, SHARD))
        assert journal.begin("a host died", checkers[0]).step == 1


def test_a_resume_on_slices_reads_no_tensor_until_the_hosts_do(run, monkeypatch):
    run.train(range(4), saves=[2, 4])
    zero_a_block(run.file(4, SHARD))
    on_a_host = tensors.check_files
    monkeypatch.setattr(tensors, "check_files", None)
    with run.opened({"keep_checkpoints": 1} | ON_SLICES) as journal:
        assert journal.choose_checkpoint().step == 4
        journal.settle()  # As when no slice comes.
        assert run.on_disk() == [2, 4]
        assert journal.begin(None, lambda *files: [on_a_host(*files)]).step == 2
