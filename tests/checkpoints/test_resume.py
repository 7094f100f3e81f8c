"""What a resume refuses, what it names, and what it does without."""

import dataclasses
import json
import shutil
from collections import Counter

import pytest

import slicerl
from slicerl import storage
from slicerl.checkpoints import resume
from slicerl.checkpoints.basis import EARLIER_DEFAULTS, score_differences, score_settings
from slicerl.checkpoints.journal import Journal
from slicerl.checkpoints.ranking import Ranking
from slicerl.checkpoints.resume import identity
from slicerl.preflight.check import check
from slicerl.rundir.claim import Claim
from tests import runs
from tests.rundir.stored import BASIS, advance


@pytest.fixture
def finished(run):
    run.settings["steps"] = 4
    run.train(range(4), saves=[2, 4])
    return run


def test_each_changed_setting_is_named_with_both_values(finished):
    changes = {"steps": 9, "learner.algorithm": "dapo", "learner.weight_decay": 0.5}
    found = resume.changes(finished.history(), finished.job(changes).config, BASIS)
    assert list(map(str, found)) == [
        "steps was 4, and is now 9",
        'learner.algorithm was "grpo", and is now "dapo"',
        "learner.weight_decay was 0.0, and is now 0.5",
    ]
    assert finished.errors(changes) == []


def test_a_setting_that_is_newer_than_the_run_had_its_default(finished):
    path = finished.folder / "incarnations/000001/start.json"
    start = json.loads(path.read_text())
    del start["config"]["sampling"]["stop"], start["basis"]
    path.write_text(json.dumps(start))
    assert finished.errors() == []
    assert 'sampling.stop was [], and is now ["x"]' in finished.errors({"sampling.stop": ["x"]})[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"env.grader": "exact_match"},
        {"learner.algorithm": "rloo"},
        {"learner.kl_coef": 0.1},
        {"sampling.temperature": 0.5},
        {"eval.samples": 3},
    ],
)
def test_a_finished_run_refuses_settings_that_it_was_not_trained_with(finished, changes):
    (error,) = finished.errors(changes)
    assert "nothing was trained with these settings" in error
    assert f"{next(iter(changes))} was " in error


@pytest.mark.parametrize(("key", "named"), [("grader", "grader"), ("problems", "evaluation set")])
def test_a_finished_run_refuses_another_grader_or_evaluation_of_a_script(finished, key, named):
    assert f"the {named} has changed" in finished.errors(basis=BASIS | {key: "other"})[0]


def test_a_finished_run_takes_settings_that_change_no_result(finished):
    harmless = {"cluster.rollout_workers": 3, "keep_checkpoints": 5, "trackers.tensorboard": True}
    assert finished.errors(harmless) == []


def test_a_finished_run_can_still_get_its_evaluation(finished):
    shutil.rmtree(finished.folder / "incarnations/000001/evals")
    assert finished.errors({"eval.samples": 3}, basis=BASIS | {"problems": "new"}) == []
    assert len(finished.errors({"learner.algorithm": "rloo"})) == 1


def test_without_incarnations_other_data_is_still_refused_and_the_same_resumes(run):
    run.train(range(2), saves=[2])
    run.train(range(2, 4), saves=[4])
    shutil.rmtree(run.folder / "incarnations")
    assert "other training data" in run.errors(data="other")[0]
    assert run.resumes_from() == 4
    assert list(run.history().starts) == [3]


def test_without_run_json_nothing_is_taken_over(finished):
    (finished.folder / "run.json").unlink()
    assert "there is no run.json" in finished.errors()[0]


@pytest.mark.parametrize("content", [b"", b"\0" * 64, b'{"format": 1}', b"[]"])
@pytest.mark.parametrize(
    "name", ["steps/00000001.json", "evals/00000001.json", "start.json", "saved.json"]
)
def test_a_damaged_old_file_is_named_and_blocks_nothing(run, caplog, name, content):
    run.train(range(3), saves=[2])
    run.train(range(2, 4), saves=[4])
    path = run.folder / "incarnations/000001" / name
    path.write_bytes(content)
    assert run.resumes_from() == 4
    steps = [row["step"] for row in run.history().metrics()]
    assert steps == ([0, 2, 3] if name.startswith("steps") else [0, 1, 2, 3])
    assert name == "saved.json" or f"{path} is damaged" in caplog.text


def test_a_lost_start_still_voids_what_it_rolled_back(run):
    run.train(range(4), saves=[2])
    run.train([2], saves=[3])
    (run.folder / "incarnations/000002/start.json").unlink()
    assert [row["incarnation"] for row in run.history().steps()] == [1, 1, 2]


def test_no_secret_of_a_url_is_stored(run):
    url = "https://user:hunter2@example.org/x?signature=hunter2"
    job = run.job({"env.train": url})
    job = dataclasses.replace(job, source=dataclasses.replace(job.source, name=url))
    with Claim(str(run.folder)) as claim:
        journal = Journal(job, claim, identity(job, []))
        journal.begin(f"Cannot read {url}")
        journal.write_failure(f"Cannot read {url}")
    stored = b"".join(runs.contents(run.folder).values())
    assert stored.count(b"https://example.org/x") == 4
    assert b"hunter2" not in stored


def test_a_start_and_its_rollbacks_read_each_step_once(run, monkeypatch):
    with run.opened() as journal:
        journal.begin()
        advance(journal, range(100), saves=[100])
    reads = Counter()
    read_many = storage.read_many

    def counting(folder, names):
        reads.update(names if folder.endswith("steps") else ())
        return read_many(folder, names)

    monkeypatch.setattr(storage, "read_many", counting)
    assert run.errors({"steps": 200}) == []
    assert reads.total() < 50
    reads.clear()
    with run.opened() as journal:
        for _ in range(3):
            journal.begin()
            assert len(journal.history().steps()) == 100
    assert reads.total() == 100


def rewrite_start(run, edit):
    path = run.folder / "incarnations/000001/start.json"
    start = json.loads(path.read_text())
    edit(start)
    path.write_text(json.dumps(start))


def test_a_finished_run_takes_a_moved_grader_and_refuses_other_code(finished):
    basis = BASIS | {"hashes": {"grader": "g", "optimizer": "o"}}
    rewrite_start(finished, lambda start: start.update(basis=basis))
    assert finished.errors({"env.grader": "moved.py:grade"}, basis=basis) == []
    other = BASIS | {"hashes": {"grader": "g", "optimizer": "other"}}
    assert "learner.optimizer has changed" in finished.errors(basis=other)[0]


def test_a_releases_run_is_not_changed_by_what_it_did_not_store(finished):
    stored = {"system_prompt": "See http://a.b/search now"}
    rewrite_start(finished, lambda start: start["config"]["env"].update(stored))
    basis = BASIS | {"hashes": {"grader": "new"}}
    whole = {"env.system_prompt": "See http://a.b/search?q=term now"}
    assert finished.errors(whole, basis=basis) == []
    assert finished.errors(whole, basis=basis | {"grader": "other"}) != []


def test_a_resume_keeps_the_number_of_checkpoints_and_a_releases_defaults(run):
    run.train(range(2), saves=[2], changes={"keep_checkpoints": 10, "alarms.top_reward": 5})
    rewrite_start(run, lambda start: start["config"]["env"].pop("limit_reward"))
    kept = resume.kept_settings(str(run.folder))
    assert kept == {"keep_checkpoints": 10, "env.limit_reward": 0.0}
    rewrite_start(run, lambda start: start["basis"].update(hashes={}))
    assert resume.kept_settings(str(run.folder)) == {"keep_checkpoints": 10}


def test_a_start_that_made_no_step_does_not_lend_its_settings_to_the_old_results(finished):
    changes = {"learner.algorithm": "rloo", "eval.samples": 3}
    finished.train([], saves=[], changes=changes | {"steps": 9})
    (error,) = finished.errors(changes)
    assert "learner.algorithm was" in error and "eval.samples was" in error
    assert finished.errors() == []


def test_an_evaluation_that_tripped_an_alarm_may_be_made_again_with_another_grader(finished):
    for changes, alarm in (({}, {"alarm": True}), ({"env.grader": "exact_match"}, {})):
        assert finished.errors(changes) == []
        with finished.opened(changes) as journal:
            journal.begin()
            journal.write_evaluation({"version": 4, "scores": {"reward": 1}} | alarm)
    assert finished.errors({"env.grader": "exact_match"}) == []
    assert "env.grader was" in finished.errors()[0]


def test_a_releases_run_still_drops_the_answers_in_words_that_it_dropped(finished, model):
    rows = [{"question": "a", "answer": 4}, {"question": "b", "answer": "diverges"}]
    given = finished.settings | {"model.name": model, "env.bad_rows": "drop"}
    found = check(given | {"env.grader_processes": 0}, slicerl.Dataset(train=rows))
    assert [problem.answer for problem in found.problems["train"]] == [4]


@pytest.mark.parametrize("name", ["sampling.quantize_weights", "sampling.quantize_cache"])
def test_a_resume_may_quantize_and_its_scores_then_begin_a_new_series(finished, name):
    changes = {"steps": 9, name: "int8"}
    assert finished.errors(changes) == []
    config = finished.job(changes).config
    named = resume.changes(finished.history(), config, BASIS)
    assert str(named[1]) == f'{name} was null, and is now "int8"'
    assert name in finished.errors({name: "int8"})[0]
    # A start from before these settings has neither.
    before = {"settings": {"sampling.temperature": 1.0} | EARLIER_DEFAULTS}
    for metric in ("eval_reward", "reward"):
        for value, expected in ((None, []), ("int8", [name])):
            after = {"settings": score_settings({name: value})}
            assert score_differences(before, after, metric) == expected


def test_resume_with_changes_covers_only_the_data_and_the_size_of_a_step(finished):
    flag = {"resume_with_changes": True}
    assert finished.errors(flag) == []
    wider = {"steps": 9, "sampling.prompts_per_step": 5}
    assert finished.errors(wider | flag, data="other") == []
    for changes in ({"seed": 1}, {"learner.lora_rank": 2}, {"learner.freeze": ["*.0.*"]}):
        (error,) = finished.errors(wider | flag | changes)
        assert "set resume_with_changes" not in error


@pytest.mark.parametrize("scope", ["", "lesson/a/"])
def test_a_step_of_only_limits_is_not_the_best_of_a_lesson_or_of_its_mixture(scope):
    limits = {"lesson/a/reward": 0, "lesson/a/turn_limit": 0.5, "lesson/a/truncated": 0.5}
    ranking = Ranking(f"{scope}reward")
    assert ranking.score_in(limits | {"reward": -1}) is None
    assert ranking.score_in(limits | {"reward": -1, "lesson/a/truncated": 0}) is not None
    # Where rewards are above 0, that lesson can only lower the mixture's.
    assert ranking.score_in(limits | {"reward": 0.5}) == (None if scope else 0.5)
