import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from slicerl.envs.dataset import Dataset
from slicerl.errors import InputError

COMMIT = "a" * 40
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


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        _, _, rest = self.path.partition("?")[0].partition("datasets/")
        repo, tail = "/".join(rest.split("/")[:2]), rest.split("/")[2:]
        if repo not in REPOS:
            return self.answer(404, "", {"X-Error-Code": "RepoNotFound"})
        if tail[1:2] not in ([], ["main"], [COMMIT]):
            return self.answer(404, "", {"X-Error-Code": "RevisionNotFound"})
        if self.path.startswith("/api/"):
            files = [{"rfilename": name} for name in REPOS[repo]]
            return self.answer(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": files}), {})
        if repo == "lab/gated":
            return self.answer(403, "", {"X-Error-Code": "GatedRepo"})
        body = REPOS[repo]["/".join(tail[2:])]
        self.answer(
            200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body.encode()).hexdigest()}
        )

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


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
def test_configurations_and_splits(source, split, expected):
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
def test_refusals(source, message):
    with pytest.raises(InputError, match=message):
        answers(source)


def test_the_cache_serves_when_the_hub_is_down(hub, tmp_path):
    assert answers("hub:lab/sums:main") == ["001", "2"]
    hub.shutdown()
    hub.server_close()
    assert answers("hub:lab/sums:main") == ["001", "2"]
    with pytest.raises(InputError, match="cannot download"):
        answers("hub:lab/plain")
    next(tmp_path.rglob("train-00001-of-00002.csv")).unlink()
    with pytest.raises(InputError, match="only some of its files"):
        answers("hub:lab/sums:main")
