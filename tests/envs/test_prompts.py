import json

import numpy as np
import pytest

from slicerl.envs.dataset import Dataset
from slicerl.errors import InputError

USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    "prompt",
    [
        "Hi",
        [USER],
        json.dumps([USER]),
        repr([USER]),
        np.array([USER]),
        [{"from": "human", "value": "Hi"}],
        [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}],
    ],
)
def test_forms_of_a_prompt(prompt):
    (problem,) = Dataset(train=[{"question": prompt, "answer": 1}], system_prompt="Add.").problems(
        "train"
    )
    assert problem.messages == [{"role": "system", "content": "Add."}, USER]


def messages_of(prompt):
    return Dataset(train=[{"question": prompt, "answer": 1}]).problems("train")[0].messages


@pytest.mark.parametrize("write", [str, repr])
def test_messages_as_numpy_prints_them(write):
    question = """Is it {1} {2}, or "array(3, dtype=object)"? I can't tell."""
    parts = np.array([{"type": "text", "text": "Add."}])
    saved = np.array([{"role": "system", "content": parts}, {"role": "user", "content": question}])
    assert [message["content"] for message in messages_of(write(saved))] == ["Add.", question]


def test_messages_saved_in_another_shape_are_not_taken_for_text():
    assert messages_of(str((USER, USER))) == [USER, USER]
    with pytest.raises(InputError, match="Give text, or a list"):
        messages_of(str(USER))


def test_a_question_about_a_list_stays_text():
    for question in (f"{[USER]} Who speaks here?", '[{"value": 3}]'):
        assert messages_of(question) == [{"role": "user", "content": question}]


def test_a_row_may_start_the_reply():
    messages = [USER, {"role": "assistant", "content": "The answer is"}]
    assert messages_of(messages) == messages


def test_a_template_keeps_latex_braces():
    template = r"{Question} {n} \boxed{} \frac{1}{\sqrt{2}} {{n}} \boxed{{}} \text{{{n}}}"
    (problem,) = Dataset(
        train=[{"question": "{n}", "n": 2.0, "answer": 1}], prompt_template=template
    ).problems("train")
    assert (
        problem.messages[0]["content"] == r"{n} 2 \boxed{} \frac{1}{\sqrt{2}} {n} \boxed{} \text{2}"
    )


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([USER], {"prompt_template": "Solve: {question}"}, "Set env.prompt_field to question"),
        (repr([USER]), {"prompt_template": "{question}"}, "Set env.prompt_field to question"),
        (repr([USER])[:-4], {}, "looks like a list of messages"),
        (f"[{USER} ... {USER}]", {}, "looks like a list of messages"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "not a message"),
        (["Hi"], {}, "not a message"),
        ([{"role": "system", "content": "a"}, USER], {"system_prompt": "b"}, "gives another"),
        ("Hi", {"prompt_template": "{{question}}"}, "names no field"),
        ("Hi", {"prompt_template": "{questoin}"}, "Did you mean 'question'"),
        ("Hi", {"prompt_template": r"{question} \boxed{answer}"}, "show the model the answer"),
        (
            "Hi",
            {"prompt_template": "{question}", "prompt_field": "text"},
            "does not use that field",
        ),
    ],
)
def test_bad_prompts(prompt, settings, message):
    with pytest.raises(InputError, match=message):
        Dataset(train=[{"question": prompt, "answer": 1}], **settings).problems("train")
