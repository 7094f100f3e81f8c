import gzip
import json
import re

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from slicerl.envs.data import formats, problems
from slicerl.envs.dataset import Dataset
from slicerl.errors import InputError

ROWS = [
    {"question": 'Café, "bar";\nhow much?', "answer": "007"},
    {"question": "Price in €?", "answer": "1,000"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
BODY = '"Café, ""bar"";\nhow much?"|007\nPrice in €?|"1,000"\n'
CSV = "question,answer\n" + BODY.replace("|", ",")
SAME = {
    "clean.jsonl": JSONL.encode(),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "capitals.jsonl": JSONL.replace('"question"', '" Question"').encode("utf-16"),
    "lines.json": JSONL.encode(),
    "no_ending": JSONL.encode(),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "list.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}).encode(),
    "pandas.json": json.dumps(
        {key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}
    ).encode(),
    "clean.csv": CSV.encode(),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "western.csv": CSV.encode("cp1252"),
    "unmarked.csv": CSV.encode("utf-16-be"),
    "semicolons.csv": ("sep=;\nquestion;answer\n" + BODY.replace("|", ";") + ";\n").encode(),
    "title.csv": (
        '"My sums, part 1\n\n QUESTION , Answer,\n,,\n' + BODY.replace("|", ",")
    ).encode(),
    "unicode.txt": ("question\tanswer\n" + BODY.replace("|", "\t")).encode("utf-16"),
    "packed.tsv.gz": gzip.compress(("question\tanswer\n" + BODY.replace("|", "\t")).encode()),
}
REFUSED = {
    "broken.jsonl": (JSONL + '\n{"question": x}', "line 4, column 14: invalid JSON"),
    "twice.jsonl": (
        '{"question": "a", "answer": 1, "answer": 2}',
        "line 1: the key 'answer' has two",
    ),
    "missing.jsonl": (
        JSONL + '{"question": "a", "answr": 1}',
        "(?s)line 3: there is no field 'answer'.*mean 'answr'",
    ),
    "null.json": ('[{"question": "a", "answer": null}]', "row 1: the answer .* is empty"),
    "list.jsonl": (JSONL + "[1, 2]", "line 3: the row is"),
    "half.jsonl": ('{"question": "\\ud83d", "answer": 1}', "line 1 holds half of a character"),
    "splits.json": (
        json.dumps({"train": ROWS, "test": ROWS}),
        "several lists of rows: train, test",
    ),
    "ragged.csv": (CSV + "How much?,1,000\n", "line 5 has 3 cells, but the header has 2"),
    "short.csv": (CSV + "Total\n", "line 5: the answer .* is empty"),
    "quote.csv": (CSV + '"Open,1\nNext,2\n', "line 5: a quote is not closed"),
    "columns.csv": ("question,answer,answer\na,1,2\n", "line 1: two columns are called 'answer'"),
    "cases.csv": ("question,Answer,ANSWER\na,1,2\n", "line 2: both 'Answer' and 'ANSWER'"),
    "header.csv": (
        "Title\nproblem;answer\na;1\n",
        "line 2: there is no field 'question'.*'problem', 'answer'",
    ),
    "decimal.csv": ("question;answer\na;0,5\n", "line 2: the answer '0,5' could be"),
    "mixed.csv": (CSV.encode() + "é,1\n".encode("cp1252"), "line 5: this is not UTF-8"),
    "russian.csv": ("question,answer\nСколько,1\n".encode("cp1251"), "line 2: this is not UTF-8"),  # noqa: RUF001
    "cut_utf16.csv": (CSV.encode("utf-16")[:-1], "line 4: this is not UTF-16"),
    "marked.csv": (CSV.encode("utf-8-sig") + b"\xe9,1\n", "line 5: this is not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "damaged gzip"),
    "empty.jsonl": ("\n", "has no rows"),
    "header_only.csv": ("question,answer\n", "has no rows"),
    "book.xlsx": (b"PK\x03\x04", "Excel workbook"),
    "cut.parquet": (b"PAR1...", "not a readable Parquet"),
}


def load(source, **settings):
    return Dataset(train=source, **settings).problems("train")


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_problems(tmp_path, name):
    (tmp_path / name).write_bytes(SAME[name])
    found = load(tmp_path / name)
    assert [(problem.messages, problem.answer) for problem in found] == [
        ([{"role": "user", "content": row["question"]}], row["answer"]) for row in ROWS
    ]
    assert found == load(ROWS)


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_line(tmp_path, name):
    content, message = REFUSED[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message) as error:
        load(tmp_path / name)
    assert name in error.value.cause


def test_parquet_with_messages_and_a_nested_answer(tmp_path):
    messages = [
        {"role": "system", "content": "Be brief.", "name": "a"},
        {"role": "user", "content": "2 + 2?"},
    ]
    pq.write_table(
        pa.Table.from_pylist([{"Prompt": messages, "gold": {"value": 4}, "x": 1}]),
        tmp_path / "a.parquet",
    )
    (problem,) = load(tmp_path / "a.parquet", prompt_field="prompt", answer_field="gold.value")
    assert (problem.messages, problem.answer) == (messages, 4)


def test_a_pattern_on_another_file_system_is_read_in_order(tmp_path):
    for number, line in reversed(list(enumerate(JSONL.splitlines()))):
        fsspec.filesystem("memory").pipe(f"{tmp_path}/part-{number}.jsonl", line.encode())
    assert load(f"memory://{tmp_path}/part-*.jsonl") == load(ROWS)


def test_missing_files_and_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for source in ("data/train", "other/train.jsonl", "data/*.csv"):
        with pytest.raises(InputError, match=r"env\.train: there is no file"):
            load(source)
    with pytest.raises(InputError, match="is a folder"):
        load("data")


def test_the_total_under_a_spreadsheet_is_no_problem(tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer\nSum,1\nb,2\n\nTotal:,3\n,\n" * 2)
    with pytest.raises(InputError, match=r"line 5: the last row looks like a spreadsheet's total"):
        load(tmp_path / "rows.csv")
    kept = load(tmp_path / "rows.csv", bad_rows="drop")
    assert [problem.answer for problem in kept] == ["1", "2", "1", "2"]


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(problems, "MAX_ROW_CHARACTERS", 100)
    big = gzip.compress(JSONL.encode() * 100)
    for members in (big, big + gzip.compress(b"\n")):
        (tmp_path / "big.jsonl.gz").write_bytes(members)
        with pytest.raises(InputError, match="holds more than the limit"):
            load(tmp_path / "big.jsonl.gz")
    with pytest.raises(InputError, match=r"train\[0\]: the row is longer than the limit"):
        load([{"question": "a" * 100, "answer": 1}])


def test_every_member_of_a_gzip_file_is_read(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()) * 3)
    assert len(load(tmp_path / "a.jsonl.gz")) == 3 * len(ROWS)


def test_a_gzip_file_is_read_only_as_far_as_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 2**20)
    # Reading to the end would report the damage instead.
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"a" * 2**20) * 2 + b"damage")
    with pytest.raises(InputError, match="holds more than the limit"):
        load(tmp_path / "a.jsonl.gz")


@pytest.mark.slow
def test_a_gzip_file_of_more_than_2_gib_is_refused(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"a" * 2**20) * 2049)
    with pytest.raises(InputError, match="holds more than the limit of 2 GiB"):
        load(tmp_path / "a.jsonl.gz")


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


def test_a_folder_is_read_in_order_of_name(tmp_path):
    write_parquet(tmp_path / "part-1.parquet", ROWS[1:])
    write_parquet(tmp_path / "day=1/part-0.parquet", ROWS[:1])
    for other in ("_SUCCESS", "README.md", ".part-1.parquet.crc", "_temporary/a.parquet"):
        (tmp_path / other).parent.mkdir(exist_ok=True)
        (tmp_path / other).write_text("no rows")
    assert load(tmp_path) == load(f"{tmp_path}/") == load(ROWS)


def test_a_folder_of_several_splits_is_refused(tmp_path):
    write_parquet(tmp_path / "train-0.parquet", ROWS[:1])
    write_parquet(tmp_path / "test-0.parquet", ROWS[1:])
    with pytest.raises(InputError, match=r"(?s)several splits \(test, train\).*train\*\.parquet"):
        load(tmp_path)


GOOD_LINE = '{"question": "a", "answer": 1}\n'
THREE_BAD = {
    "rows.jsonl": f'{GOOD_LINE}{{"question": "b",\n{GOOD_LINE}oops\n{{"question": "c"}}\n',
    "rows.csv": "question;answer\nb;1;2\na;1\nc;0,5\nd\na;1\n",
}


@pytest.mark.parametrize("name", THREE_BAD)
def test_bad_rows_are_named_at_once_or_dropped(tmp_path, name, caplog):
    (tmp_path / name).write_text(THREE_BAD[name])
    named = r"(?s)3 of 5 train rows.*line 2\b.*line 4\b.*line 5\b"
    with pytest.raises(InputError, match=named + r".*set env\.bad_rows to drop"):
        load(tmp_path / name)
    kept = load(tmp_path / name, bad_rows="drop")
    assert [problem.messages[0]["content"] for problem in kept] == ["a", "a"]
    assert re.search(named, caplog.text)


def test_many_bad_rows_make_a_message_of_bounded_length(tmp_path):
    (tmp_path / "rows.jsonl").write_text((GOOD_LINE + "oops\n") * 1500)
    with pytest.raises(InputError, match=r"(?s)line 2000\.\s+And 500 more") as error:
        load(tmp_path / "rows.jsonl")
    assert len(str(error.value)) < 20_000


def test_dropping_does_not_hide_a_wrong_setting_or_a_broken_file(tmp_path):
    with pytest.raises(InputError, match="None of the 2 train rows"):
        load(ROWS, answer_field="gold", bad_rows="drop")
    (tmp_path / "cut.json").write_text(f"[\n{GOOD_LINE},\n{GOOD_LINE}")
    with pytest.raises(InputError, match="invalid JSON"):
        load(tmp_path / "cut.json", bad_rows="drop")


@pytest.mark.parametrize("levels", [200, 1200, 200_000])
@pytest.mark.parametrize("field", ["question", "answer", "unused"])
def test_deep_nesting_is_refused_by_its_limit(tmp_path, field, levels):
    row = json.dumps({"question": "a", "answer": 1, field: "DEEP"})
    (tmp_path / "deep.jsonl").write_text(row.replace('"DEEP"', "[" * levels + "]" * levels))
    with pytest.raises(InputError, match=r"line 1: .* the limit of 200 levels"):
        load(tmp_path / "deep.jsonl")
