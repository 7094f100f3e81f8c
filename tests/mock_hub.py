"""A Hub on loopback, with as much of the Hugging Face protocol as its client needs to download."""

import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

TOKEN = "hf_mockTokenWithAccess"
_INFO = re.compile(r"/api/(?:models|datasets)/(?P<repo>[^/]+/[^/]+)(?:/revision/(?P<revision>.+))?")
_FILE = re.compile(r"(?:/datasets)?/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


@dataclass
class Repo:
    """A folder served as branch "main".

    Files that match `gated`, and all of a `private` one, need TOKEN. `sent` counts the bytes sent
    of each file. `status` makes every request fail with that code. `listed_commit` is a commit for
    the listing to name that is not the files' own, as a mirror's may. With a `signature`,
    weights are redirected to a delivery network, at an address that holds only until it changes.
    `fault` is asked before each of that network's answers, and gives None, a status, or "cut" to
    hang up halfway. `seen` counts look-ups of weights, and the tokens that reached the network.
    """

    folder: str | Path
    gated: str | None = None
    private: bool = False
    ranges: bool = True
    status: int | None = None
    listed_commit: str | None = None
    sent: dict[str, int] = field(default_factory=dict)
    signature: str | None = None
    fault: Callable[[], int | str | None] = lambda: None
    seen: Counter = field(default_factory=Counter)

    def files(self):
        paths = sorted(path for path in Path(self.folder).rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}

    @property
    def commit(self):
        contents = b"".join(name.encode() + data for name, data in self.files().items())
        return hashlib.sha1(contents).hexdigest()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    is_network = False


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if self.server.is_network:
            return self._deliver(*path[1:].split("/", 1))
        match = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if not match:
            return self._send(404)
        repo = self.server.repos.get(match["repo"])
        name = unquote(match.groupdict().get("file") or "")
        token = self.headers.get("Authorization")
        allowed = token == f"Bearer {TOKEN}"
        if repo is None or (repo.private and not allowed):
            return self._send(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        if repo.status:
            return self._send(repo.status)
        commit = repo.commit
        files = repo.files()
        if match["revision"] not in (None, "main", commit):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        if not name:
            siblings = [{"rfilename": file} for file in files]
            info = {"id": match["repo"], "sha": repo.listed_commit or commit, "siblings": siblings}
            return self._send(200, body=json.dumps(info).encode())
        if repo.gated and fnmatchcase(name, repo.gated) and not allowed:
            return self._send(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if repo.signature and name.endswith(".safetensors"):
            repo.seen["look-ups"] += 1
            headers = {
                "Location": f"{self.server.network}/{repo.signature}/{match['repo']}/{name}",
                "X-Repo-Commit": commit,
                "X-Linked-Etag": f'"{hashlib.sha256(files[name]).hexdigest()}"',
                "X-Linked-Size": str(len(files[name])),
            }
            return self._send(302, headers)
        return self._send_file(repo, name, files[name], commit)

    do_HEAD = do_GET

    def _deliver(self, signature, path):
        repo_id, _, name = path.rpartition("/")
        repo = self.server.repos[repo_id]
        repo.seen["tokens"] += "Authorization" in self.headers
        fault = 403 if signature != repo.signature else repo.fault()
        if fault == "cut":
            self.send_response(206)
            self.send_header("Content-Length", "100")
            self.send_header("Content-Range", self.headers["Range"].replace("=", " "))
            return self.end_headers()
        if fault:
            return self._send(fault)
        return self._send_file(repo, name, Path(repo.folder, name).read_bytes(), "")

    def _send_file(self, repo, name, body, commit):
        status = 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if repo.ranges:
            headers["Accept-Ranges"] = "bytes"
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                start = int(span[1])
                stop = min(int(span[2]) + 1, len(body))
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
                status = 206
                body = body[start:stop]
        if self.command == "GET":
            repo.sent[name] = repo.sent.get(name, 0) + len(body)
        self._send(status, headers, body)

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serve(repos, home, *, drop_connections=False):
    """Serves `repos` (Hub id to Repo) and gives the endpoint's URL.

    Meanwhile this process and its children use that endpoint, the cache under `home`, and no token
    until a test sets HF_TOKEN. With `drop_connections` the server hangs up on everyone, as a broken
    network does.
    """
    hub, network = servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2)]
    network.is_network = True
    # Under another name, or the client takes it for the Hub.
    hub.network = f"http://localhost:{network.server_port}"
    for server in servers:
        server.repos = repos
        server.verify_request = lambda *_: not drop_connections
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    paths = {"HF_HOME": str(home), "HF_HUB_CACHE": f"{home}/hub", "HF_TOKEN_PATH": f"{home}/token"}
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name in (
                "HF_TOKEN",
                "HUGGING_FACE_HUB_TOKEN",
                "HF_HUB_OFFLINE",
                "TRANSFORMERS_OFFLINE",
            ):
                patch.delenv(name, raising=False)
            for name, value in paths.items():
                patch.setenv(name, value)
                patch.setattr(constants, name, value)
            patch.setenv("HF_ENDPOINT", endpoint)
            # The client reads the environment only when it is imported.
            patch.setattr(constants, "ENDPOINT", endpoint)
            patch.setattr(
                constants,
                "HUGGINGFACE_CO_URL_TEMPLATE",
                endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            )
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            yield endpoint
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()
