"""No file of a run holds a secret, and what the model saw stays as it was."""

import base64
import gzip
import re
import sys

import pytest

import slicerl
from slicerl import redaction
from slicerl.driver.stored_experiment import of_run
from tests import runs
from tests.rundir import stored

MARK = "M4deUp"
URL = f"https://user:{MARK}1@judge.invalid/?key={MARK}2"
PROMPT = "http://a.b/search?q=term"


def grade(reply, answer):
    if answer["number"] % 4 == 0:
        raise ConnectionError(f"{URL} refused {{'Authorization': 'Bearer {MARK}-grader'}}")
    return reply.count("a") / 8


class Leaky:
    def problems(self, split):
        messages = [{"role": "user", "content": PROMPT}]
        for number in range(4) if split == "train" else range(4, 8):
            asked = [*messages, {"role": "user", "content": str(number)}]
            yield slicerl.Problem(f"p{number}", asked, {"number": number}, origin=URL)

    async def play(self, problem, policy):
        reply = await policy.reply(problem.messages)
        return await policy.run(grade, reply, problem.answer)


def unpacked(path, data):
    """Yields a file's bytes, and those that are packed within it."""
    yield gzip.decompress(data) if path.suffix == ".gz" else data
    if path.suffix == ".html":
        for packed in re.findall(rb"H4sI[\w+/]+=*", data):
            yield gzip.decompress(base64.b64decode(packed))


def test_no_file_of_a_run_holds_a_secret(model, tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "exit", sys.exit)  # wandb replaces it for good.
    monkeypatch.setattr(sys, "argv", ["slicerl", "--model.template_args", f"{{api_key: {MARK}}}"])
    monkeypatch.setattr("slicerl.monitor.report.transcripts._MAX_UNCOMPRESSED", 0)
    trackers = {"trackers__wandb_project": "sums", "trackers__tensorboard": True}
    given = runs.values(model, tmp_path, steps=1, sampling__max_prompt_tokens=64, **trackers)
    history = runs.train(given | {"model.template_args": {"api_key": MARK}}, Leaky())

    files = runs.contents(tmp_path / "run")
    assert {".wandb", ".slicerl", ".html", ".gz"} <= {path.suffix for path in files}
    texts = {path: b"".join(unpacked(path, data)) for path, data in files.items()}
    assert [path for path, text in texts.items() if MARK.encode() in text] == []
    report = texts[tmp_path / "run/report.html"]
    assert b"https://judge.invalid/ refused" in report and PROMPT.encode() in report
    for split in ("train", "eval"):
        rows = list(history.rollouts(split=split))
        assert {row["messages"][0]["content"] for row in rows} == {PROMPT}
        assert any("https://judge.invalid/ refused" in (row["error"] or "") for row in rows)


def test_eval_keeps_the_prompt_and_asks_for_what_was_removed(model, tmp_path, monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())
    run = stored.Run(model, tmp_path / "run")
    options = {"judge": {"headers": {"Authorization": f"Bearer {MARK}-judge"}}, "max_tokens": 5}
    task = {"env.type": "verifiers", "env.task_args": options, "env.system_prompt": PROMPT}
    run.train(range(1), [1], task | {"env.eval": f"s3://bucket/a.csv?sig={MARK}"})
    with run.opened(task) as journal:
        journal.write_failure(f"The judge does not know {MARK}-judge.")
    assert not any(MARK.encode() in data for data in runs.contents(run.folder).values())

    with pytest.raises(slicerl.InputError, match=r'--env.task_args .*"max_tokens": 5.* --env.eval'):
        of_run(str(run.folder), {})
    values = of_run(str(run.folder), {"env.task_args": options, "env.eval": "a.csv"}).values
    assert values["env.system_prompt"] == PROMPT


def test_check_shows_the_prompt_whole(model, tmp_path, capsys):
    given = runs.values(model, tmp_path, env__system_prompt=PROMPT, sampling__max_prompt_tokens=64)
    assert PROMPT in runs.command(capsys, "check", *runs.flags(given))
