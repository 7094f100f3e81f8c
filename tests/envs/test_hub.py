import pytest

from slicerl.envs.dataset import Dataset
from slicerl.errors import InputError
from tests import mock_hub

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: hard
  data_files: hard.csv
---
"""
REPOS = {
    "lab/sums": {
        "README.md": CARD,
        "main/train-00000-of-00002.csv": "question,answer\na,001\n",
        "main/train-00001-of-00002.csv": "question,answer\nb,2\n",
        "main/test-00000-of-00001.csv": "question,answer\nc,3\n",
        "hard.csv": "question,answer\nd,4\n",
    },
    "lab/plain": {
        "dataset_infos.json": "{}",
        "train.jsonl": '{"question": "e", "answer": "5"}',
        "data/valid.jsonl": '{"question": "f", "answer": "6"}',
    },
    "lab/gated": {"train.csv": ""},
    "lab/script": {"script.py": ""},
}


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    served = {}
    for name, files in REPOS.items():
        folder = tmp_path_factory.mktemp("repo")
        for file, text in files.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(text)
        served[name] = mock_hub.Repo(folder, gated="*" if name == "lab/gated" else None)
    return served


@pytest.fixture
def hub(repos, tmp_path):
    with mock_hub.serve(repos, tmp_path):
        yield


def answers(source, split="train"):
    return [problem.answer for problem in Dataset(**{split: source}).problems(split)]


@pytest.mark.parametrize(
    ("source", "split", "expected"),
    [
        ("hub:lab/sums:main", "train", ["001", "2"]),
        ("hub:lab/sums:main", "eval", ["3"]),
        ("hub:lab/sums@main:main:test", "train", ["3"]),
        ("lab/sums:hard", "train", ["4"]),
        ("lab/plain", "train", ["5"]),
        ("lab/plain", "eval", ["6"]),
        ("hub:lab/plain:validation", "train", ["6"]),
    ],
)
def test_configurations_and_splits(hub, source, split, expected):
    assert answers(source, split) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hub:lab/sums", "no default configuration. It has main, hard"),
        ("hub:lab/sums:easy:train", "no configuration 'easy'"),
        ("hub:lab/sums:main:dev", "no split 'dev'. It has train, test"),
        ("hub:lab/sums@v9:main", "no revision 'v9'"),
        ("lab/typo", "neither a file nor a dataset"),
        ("hub:lab/gated", "(?s)is gated.*/datasets/lab/gated.*HF_TOKEN"),
        ("hub:lab/script", "Loading scripts are never run"),
        ("hub:sums", "names no dataset"),
    ],
)
def test_refusals(hub, source, message):
    with pytest.raises(InputError, match=message):
        answers(source)


def test_the_cache_serves_when_the_hub_is_down(repos, tmp_path):
    with mock_hub.serve(repos, tmp_path):
        assert answers("hub:lab/sums:main") == ["001", "2"]
    with mock_hub.serve(repos, tmp_path, drop_connections=True):
        assert answers("hub:lab/sums:main") == ["001", "2"]
        with pytest.raises(InputError, match="cannot download"):
            answers("hub:lab/plain")
        next(tmp_path.rglob("train-00001-of-00002.csv")).unlink()
        with pytest.raises(InputError, match="only some of its files"):
            answers("hub:lab/sums:main")
