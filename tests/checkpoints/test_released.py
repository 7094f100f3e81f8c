"""A run that release 0.1.0 began keeps its problems, though a new run would read other ones."""

import json
import shutil
from pathlib import Path

import pytest

from slicerl.preflight.check import check
from tests.stored.experiments import COMMON, STORED


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def questions(numbers, **more):
    return [{"question": f"q {number}", "answer": str(number), **more} for number in numbers]


def chats(*conversations, **more):
    return [{"messages": list(messages), **more} for messages in conversations]


TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
CRITIC = {"role": "critic", "content": "c"}
BROKEN_CALL = assistant("", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])
GRADED = {"env.grader": "regex:[a-e]$"}
WHOLE = {"learner.algorithm": "sft", "env.prompt_field": "messages", "env.answer_field": None}
GOOD = chats([user("a"), assistant("good")], tools=TOOLS, system="be")
NOW_REFUSED = chats(
    [user("b"), assistant("")],
    [user("c"), CRITIC, assistant("x")],
    [user("d"), assistant("x", reasoning_content="hm")],
    [user("e"), assistant("x", weight=0)],
)
ALWAYS_DROPPED = chats(
    [user("f"), {"role": "gpt", "content": "x"}],
    [user("g"), assistant("x"), assistant("y")],
    [user("long" * 30), assistant("")],
    [user("h"), assistant(None, refusal="no")],
)
HELD_OUT = chats([user("a"), assistant("other")], [user("i"), assistant("")])
# The settings, the training rows and the held-out rows.
CASES = {
    "columns": (
        GRADED,
        questions([0], system="be", tools=TOOLS) + questions([1], tools="hammer"),
        questions([7], enable_thinking=False),
    ),
    "prompts": (
        GRADED,
        questions([0])
        + questions([1], question=[CRITIC, user("a")])
        + questions([2], question=[user("a"), BROKEN_CALL, user("b")]),
        questions([0], answer="9"),
    ),
    "words": (
        {"env.bad_rows": "drop", "eval.problems": 2},
        questions([0, 1]) + questions([2], answer="the blue whale"),
        questions([6], answer="the red fox") + questions([7, 8, 9]),
    ),
    "total": (GRADED, "question,answer\na,1\nTotal,1\n", questions([7])),
    "replies": (WHOLE, GOOD + NOW_REFUSED, HELD_OUT),
    "dropped": (WHOLE | {"env.bad_rows": "drop"}, ALWAYS_DROPPED + GOOD + NOW_REFUSED, HELD_OUT),
    "no good reply": (WHOLE, NOW_REFUSED, HELD_OUT),
}
# The hashes of the training and held-out problems, as 02f04ff stored them for runs of these cases.
RELEASED = {
    "columns": ("94282bbe4df3", "2a436c02f18a"),
    "prompts": ("57bf158e292b", "b92898620530"),
    "words": ("94282bbe4df3", "20ef6460538d"),
    "total": ("76676cd282e3", "2a436c02f18a"),
    "replies": ("bbde08e9fa49", "86899fb3014e"),
    "dropped": ("bbde08e9fa49", "86899fb3014e"),
    "no good reply": ("de6cb117653f", "86899fb3014e"),
}


def settings_of(case):
    changes, train, held_out = CASES[case]
    for name, rows in ("rows", train), ("held-out", held_out):
        Path(name).write_text(rows if isinstance(rows, str) else json.dumps(rows))
    return COMMON | changes | {"env.train": "rows", "env.eval": "held-out", "run_dir": "run"}


@pytest.fixture(autouse=True)
def beside_a_released_run(tmp_path, monkeypatch):
    for name in ("model", "run"):
        shutil.copytree(STORED / "release-0.1.0" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_the_problems_are_those_that_the_release_made(case):
    found = check(settings_of(case))
    assert (found.identity["data"][:12], found.basis["problems"][:12]) == RELEASED[case]
    assert found.warnings

    new = check(settings_of(case) | {"run_dir": "new"})
    assert new.errors or new.identity["data"] != found.identity["data"]


def test_a_run_that_changes_course_reads_its_rows_as_a_new_one_from_then_on():
    given = settings_of("columns") | {"steps": 9}
    Path("rows").write_text(json.dumps(questions([0, 1], system="be")))
    new = check(given | {"run_dir": "new"}).identity["data"]
    assert check(given).identity["data"] != new
    found = check(given | {"resume_with_changes": True})
    assert (found.errors, found.identity["data"]) == ([], new)

    path = Path("run/incarnations/000002/start.json")
    start = json.loads(path.read_text())
    start["config"]["resume_with_changes"] = True
    path.write_text(json.dumps(start))
    assert check(given).identity["data"] == new


def test_another_row_is_learned_in_the_place_of_one_that_is_now_refused():
    found = check(settings_of("replies"))
    examples = [example for one in found.problems["train"] for example in one.examples]
    learned = [found.chat.tokenizer.decode(ids[trained].tolist()) for ids, trained in examples]
    assert learned == ["good<|end|>"] * 5
    assert sum("4 of 5 cannot be learned rightly" in warning for warning in found.warnings) == 1
