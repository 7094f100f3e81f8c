"""What `check` makes of rows that hold conversations: what is learned, shown and refused."""

import hashlib
import json

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest

from slicerl import Dataset, InputError
from slicerl.chat.messages import ConversationError, make_messages
from slicerl.checkpoints.released import problems_hash
from slicerl.preflight.check import check
from slicerl.preflight.problems import check_overlap
from tests import runs

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}:{% endfor %}{{ mood }}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(arguments, name="tide"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return assistant("", tool_calls=[call])


@pytest.fixture
def checked(model, tmp_path):
    """Checks one row for fine-tuning. Its answer is the whole row, unless it has an `answer`."""
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    values = runs.values(model, tmp_path, learner__algorithm="sft")
    given = {name: value for name, value in values.items() if not name.startswith(("env", "eval"))}
    given |= {"model.chat_template": str(tmp_path / "chat.jinja"), "env.grader_processes": 0}

    def checked(row, **changes):
        answer_field = "answer" if "answer" in row else None
        env = Dataset(train=[row], prompt_field="messages", answer_field=answer_field)
        return check(given | changes, env)

    return checked


def learned(found):
    assert found.errors == []
    ((tokens, trained),) = found.problems["train"][0].examples
    return found.chat.tokenizer.decode(tokens[trained])


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"masked": True}, {"loss": "0"}])
def test_a_marked_reply_is_only_context(checked, mark):
    found = checked({"messages": [user("a"), assistant("bad", **mark), user("b"), assistant("c")]})
    assert learned(found) == "c<|end|>"
    assert "bad" in found.first_prompt


def test_a_completion_may_have_several_turns(checked):
    prompt = [user("a"), assistant("old"), user("b")]
    found = checked({"messages": prompt, "answer": [assistant("c"), user("d"), assistant("e")]})
    assert learned(found) == "c<|end|>e<|end|>"


def test_an_answer_continues_a_reply_only_as_a_prefill(checked):
    row = {"messages": [user("a"), assistant("it is ")], "answer": 4}
    assert "not clear which to learn" in checked(row).errors[0].cause
    assert learned(checked(row, **{"env.prefill": True})) == "4<|end|>"


@pytest.mark.parametrize(("algorithm", "reply"), [("sft", "4<|end|>"), ("grpo", "")])
def test_columns_are_used_and_the_preview_is_the_very_tokens(checked, algorithm, reply):
    columns = {"system": "b", "tools": json.dumps(TOOLS), "chat_template_kwargs": {"mood": "calm"}}
    found = checked({"messages": "a", "answer": 4, **columns}, **{"learner.algorithm": algorithm})
    assert found.errors == []
    wanted = f"tide:calm<|system|>b<|end|><|user|>a<|end|><|assistant|>{reply}"
    assert found.first_prompt.removeprefix("<|bos|>") == wanted
    assert found.chat.tokenizer.decode(found.first_prompt_tokens) == found.first_prompt


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (assistant(" "), "is empty"),
        (assistant(None), "is empty"),
        (assistant("b", reasoning_content="hm"), "drops the thinking"),
        (calling({}), "drops the tool call"),
        (calling('{"port": '), "no JSON object"),
        (assistant("b", weight=0.5), "the weight 0.5"),
        (assistant("b", masked="no"), "the weight 'no'"),
        (assistant("b", weight=0), "no reply"),
        (assistant("b", weight=1, train=False), "disagree"),
        (assistant("b", train_detail=[]), "train_detail"),
        ({"role": "narrator", "content": "b"}, "unknown role"),
        (assistant([{"type": "image"}]), "not text"),
    ],
)
def test_a_reply_that_cannot_be_learned_as_it_is_refuses_its_row(checked, reply, words):
    (error,) = checked({"messages": [user("a"), reply]}).errors
    assert error.cause.startswith("train[0]: ")
    assert words in error.cause


@pytest.mark.parametrize(
    ("given", "wanted"), [('{"a": null}', {"a": None}), ("", {}), (None, {}), ("{", "{")]
)
def test_arguments_become_an_object_if_they_are_one(given, wanted):
    messages = make_messages([calling(given)])
    assert messages == make_messages(messages) == [calling(wanted)]


@pytest.mark.parametrize("given", [[], "a", [None], [{}], [user(None)], [calling({}, name=1)]])
def test_what_is_no_conversation_raises_an_error_that_an_episode_can_catch(given):
    with pytest.raises(ConversationError):
        make_messages(given)


PADDED = [
    {"messages": [user("a"), calling({"port": "Brest"})], "answer": {"x": 1}},
    {"messages": [user("b", name="c"), calling({"word": "d"})], "answer": {"y": [2]}},
]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "datasets", "pandas"])
def test_arrows_padding_is_no_data(tmp_path, kind):
    source = table = pyarrow.Table.from_pylist(PADDED)
    if kind == "parquet":
        pyarrow.parquet.write_table(table, source := tmp_path / "rows.parquet")
    elif kind == "datasets":
        source = pytest.importorskip("datasets").Dataset(table)
    elif kind == "pandas":
        source = table.to_pandas()
    problems = Dataset(train=source, prompt_field="messages").problems("train")
    assert [problem.messages for problem in problems] == [row["messages"] for row in PADDED]
    assert [problem.answer for problem in problems] == [row["answer"] for row in PADDED]


def test_padding_that_was_exported_as_json_is_known_by_the_tools():
    def offering(**properties):
        function = {"name": "tide", "parameters": {"properties": properties}}
        return [{"type": "function", "function": function}]

    messages = [user("a"), calling({"port": "Brest", "word": None})]
    row = {"question": messages, "answer": 1, "tools": offering(port={}, word=None)}
    (problem,) = Dataset(train=[row]).problems("train")
    assert (problem.messages[1], problem.tools) == (calling({"port": "Brest"}), offering(port={}))
    (problem,) = Dataset(train=[row | {"tools": offering(port={}, word={})}]).problems("train")
    assert problem.messages == messages


@pytest.mark.parametrize("column", [{"loss_mask": [0, 1]}, {"weight": 0}, {"label": False}])
def test_a_column_that_says_not_to_learn_refuses_its_row(checked, column):
    (error,) = checked({"messages": [user("a"), assistant("b")], **column}).errors
    assert "seems to say what to learn" in error.cause


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_a_completion_that_kto_calls_bad_is_not_learned(model, tmp_path, name):
    rows = [{"question": "a", "answer": text, "Label": text == "good"} for text in ("bad", "good")]
    write = pyarrow.csv.write_csv if name.endswith("csv") else pyarrow.parquet.write_table
    write(pyarrow.Table.from_pylist(rows), tmp_path / name)
    given = {"model.name": str(model), "run_dir": str(tmp_path / "run")}
    given |= {"learner.algorithm": "sft", "env.train": str(tmp_path / name)}
    given |= {"sampling.max_prompt_tokens": 32, "sampling.max_new_tokens": 8}
    (error,) = check(given).errors
    assert "'Label' seems to say what to learn" in error.cause

    kept = check(given | {"env.bad_rows": "drop"}).problems["train"]
    assert [problem.answer for problem in kept] == ["good"]
    assert len(check(given | {"env.answer_field": "label"}).problems["train"]) == 2


def test_a_null_in_a_frame_that_arrow_did_not_pad_is_data():
    answers = [{"x": None}, {"y": 1}]
    frame = pytest.importorskip("pandas").DataFrame({"question": ["a", "b"], "answer": answers})
    assert [problem.answer for problem in Dataset(train=frame).problems("train")] == answers


def test_a_null_in_arrows_json_type_is_data():
    column = pyarrow.array([json.dumps([user("a"), calling({"port": None})])], pyarrow.json_())
    dataset = Dataset(train=pyarrow.table({"question": column, "answer": [1]}))
    assert dataset.problems("train")[0].messages[1] == calling({"port": None})


def test_a_system_column_and_another_system_prompt_are_refused():
    row = {"question": "a", "answer": 1, "system": "b"}
    with pytest.raises(InputError, match="give another"):
        Dataset(train=[row], system_prompt="c").problems("train")
    (problem,) = Dataset(train=[row], prompt_template="{system}{question}").problems("train")
    assert problem.messages == [user("ba")]


@pytest.mark.parametrize(
    ("train", "held_out", "answer_field", "is_leaked"),
    [
        ([("a", 4), ("b", 5)], ("a", "4"), "answer", True),
        ([("a b", 4), ("b", 5)], ("a  b\n", 6), "answer", True),
        ([("a", 4), ("b", 5)], ("a", 4), None, True),
        ([([user("a"), assistant("b")], 4)], ([user("a"), assistant("c")], 4), None, True),
        ([("guess", 4), ("guess", 5)], ("guess", 6), "answer", False),
        ([("guess", 4), ("guess", 5)], ("guess", "5"), "answer", True),
    ],
)
def test_a_leak_is_found_by_its_prompt(train, held_out, answer_field, is_leaked):
    rows = [
        {"id": number, "question": question, "answer": answer}
        for number, (question, answer) in enumerate([*train, held_out])
    ]
    dataset = Dataset(train=rows[:-1], eval=rows[-1:], answer_field=answer_field)
    errors = check_overlap({split: dataset.problems(split) for split in ("train", "eval")})
    assert bool(errors) == is_leaked


WRITTEN = [
    [{"role": "Developer", "content": "a"}, user("b", weight=0.0, name=None)],
    [{"from": "human", "value": "a", "weight": None}, {"from": "gpt", "value": "b", "weight": 1}],
    [user([{"type": "text", "text": "a"}] * 2), calling('{"b": 1}') | {"content": None}],
    [{"content": "a", "role": "user"}, assistant("b", thinking="c", train=True), user("d")],
]


@pytest.mark.parametrize(
    ("answer_field", "wanted"), [("answer", "e52f55ab11550af0"), (None, "58a8d1e23b762e72")]
)
def test_ids_and_the_hash_of_the_data_are_those_of_the_last_release(tmp_path, answer_field, wanted):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PADDED), tmp_path / "a.parquet")
    lines = [json.dumps({"messages": messages, "answer": 1}) for messages in WRITTEN]
    (tmp_path / "b.jsonl").write_text("\n".join(lines))
    files = sorted(tmp_path.iterdir())
    dataset = Dataset(train=files, prompt_field="messages", answer_field=answer_field)
    problems = dataset.problems("train")
    found = " ".join([problems_hash(problems), *(problem.id for problem in problems)])
    assert hashlib.sha256(found.encode()).hexdigest()[:16] == wanted
