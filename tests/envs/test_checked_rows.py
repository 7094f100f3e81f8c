"""Rows as they come out of `check`, which is how a run gets them."""

import json

import pytest

import slicerl
from slicerl.chat.conversation import Chat
from slicerl.checkpoints.released import problems_hash
from slicerl.config import ModelConfig
from slicerl.preflight.check import check
from tests import runs, tiny

GOOD = {"question": "a", "answer": "1"}


@pytest.fixture
def given(model, tmp_path):
    values = runs.values(model, tmp_path)
    without_task = {name: values[name] for name in values if not name.startswith("env.")}
    return without_task | {"env.grader_processes": 0}


def test_the_setting_drops_bad_rows_of_a_scripts_dataset_and_says_which(given):
    env = slicerl.Mixture({"sums": slicerl.Lesson(slicerl.Dataset(train=[GOOD, {"answer": 2}]))})
    assert "train[1]" in check(given, env).errors[0].cause
    found = check(given | {"env.bad_rows": "drop"}, env)
    assert found.errors == []
    assert len(found.problems["train"]) == 1
    (notice,) = [warning for warning in found.warnings if "Dropped 1 of 2" in warning]
    assert "train[1]" in notice


def test_flags_equal_to_the_default_win_over_a_preset(given, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"problem": "a", "answer": "1"}))
    given |= {
        "env.type": "math",
        "env.train": str(tmp_path / "rows.jsonl"),
        "env.prompt_template": "{problem}",
        "env.answer_field": "answer",
        "env.eval": None,
    }
    found = check(given)
    assert found.errors == []
    assert [problem.answer for problem in found.problems["train"]] == ["1"]
    assert found.problems["eval"] == []


@pytest.mark.parametrize(
    ("content", "prompt"),
    [
        ("message.content", "a\nb"),
        ("message.content + ''", "a\nb"),
        ("text(message.content, '')", "ab"),
        ("text(message.content, '  ')", "a  b"),
    ],
)
def test_text_parts_are_joined_as_the_template_would(given, tmp_path, content, prompt):
    (tmp_path / "chat.jinja").write_text(
        "{% macro text(content, separator) %}"
        "{{ content if content is string else content | map(attribute='text') | join(separator) }}"
        "{% endmacro %}"
        f"{{% for message in messages %}}:{{{{ {content} }}}}:{{% endfor %}}"
    )
    given["model.chat_template"] = str(tmp_path / "chat.jinja")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    env = slicerl.Dataset(train=[GOOD | {"question": [{"role": "user", "content": parts}]}])
    found = check(given, env)
    assert found.first_prompt_tokens[-len(prompt) - 2 :] == tiny.ids(f":{prompt}:")
    chat = Chat(tiny.make_files(), ModelConfig(chat_template=given["model.chat_template"]))
    assert chat.render([{"role": "user", "content": parts}]).endswith(f":{prompt}:")

    # A stored run knows the row as the parts with nothing between them.
    (stored,) = slicerl.Dataset(train=[GOOD | {"question": "ab"}]).problems("train")
    assert found.problems["train"][0].id == stored.id
    assert problems_hash(found.problems["train"]) == problems_hash([stored])


def test_a_rows_last_assistant_message_is_left_open(given):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "it is"}]
    env = slicerl.Dataset(train=[GOOD | {"question": messages}])
    (error,) = check(given, env).errors
    assert "train[0]" in error.cause and "env.prefill" in error.remedy
    found = check(given | {"env.prefill": True}, env)
    assert found.errors == []
    assert found.first_prompt_tokens[-6:] == [tiny.ASSISTANT, *tiny.ids("it is")]


def test_gold_answers_that_cannot_be_graded_are_named_at_once_or_dropped(given):
    given["env.grader_processes"] = 0
    env = slicerl.Dataset(train=[GOOD, GOOD | {"answer": "?"}, GOOD | {"answer": [1, 2]}])
    (error,) = check(given, env).errors
    assert all(text in str(error) for text in ("2 of 3", "'?'", "[1, 2]", "env.bad_rows"))
    found = check(given | {"env.bad_rows": "drop"}, env)
    assert (found.errors, len(found.problems["train"])) == ([], 1)
