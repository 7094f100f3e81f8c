"""An S3 server on loopback that is as slow as a real one: a delay for each request, and a limit on
each connection. It keeps its objects in memory, checks no signatures, and runs in its own process.
"""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import numpy as np

from slicerl.devices.backend import keep_freed_memory

_STRIDE = 2**20
_COUNTS = "/_counts"


@dataclass(frozen=True)
class SlowBucket:
    port: int
    url: str = "s3://bucket"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point a process at this server, with no look-up of credentials."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def counts(self) -> Counter[str]:
        """Returns the `requests` so far, and the bytes that were `read` and `written`."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", _COUNTS)
            return Counter(json.load(connection.getresponse()))


@contextlib.contextmanager
def serving(delay: float = 0.05, bytes_per_second: float = 100e6) -> Iterator[SlowBucket]:
    words = [sys.executable, __file__, str(delay), str(bytes_per_second)]
    # It ends when its input closes, and so also if this process is killed.
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield SlowBucket(port=int(server.stdout.readline()))


@dataclass(frozen=True)
class _Object:
    parts: list[memoryview]
    tag: str = field(default_factory=lambda: f'"{uuid.uuid4().hex}"')

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def between(self, start: int, stop: int) -> Iterator[memoryview]:
        for part in self.parts:
            yield part[max(start, 0) : max(stop, 0)]
            start -= len(part)
            stop -= len(part)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, delay: float, bytes_per_second: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.delay = delay
        self.bytes_per_second = bytes_per_second
        self.objects: dict[str, _Object] = {}
        self.uploads: dict[str, dict[int, memoryview]] = {}
        self.counts: Counter[str] = Counter()
        self.lock = threading.Lock()

    def count(self, **amounts: int) -> None:
        with self.lock:
            self.counts.update(amounts)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def do_GET(self) -> None:
        if self.path == _COUNTS:
            return self._answer(200, json.dumps(self.server.counts))
        self.server.count(requests=1)
        url = urlsplit(self.path)
        key = unquote(url.path).lstrip("/").partition("/")[2]
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        with contextlib.suppress(ConnectionError):  # A client may be killed at any moment.
            body = self._receive()
            time.sleep(self.server.delay)
            self._serve(key, query, body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _serve(self, key: str, query: dict[str, str], body: memoryview) -> None:
        if not key:
            self._list(query.get("prefix", ""), query.get("delimiter", ""))
        elif "uploads" in query or "uploadId" in query:
            self._upload_in_parts(key, query, body)
        elif self.command == "PUT":
            self._store(key, _Object([body]))
        elif self.command == "DELETE":
            self.server.objects.pop(key, None)
            self._answer(204)
        elif stored := self.server.objects.get(key):
            self._send(stored)
        else:
            self._refuse(404, "NoSuchKey")

    def _strides(self, size: int) -> Iterator[slice]:
        """Yields the slices of a body, no faster than the connection's limit allows."""
        began = time.monotonic()
        for start in range(0, size, _STRIDE):
            stop = min(start + _STRIDE, size)
            time.sleep(max(0, began + stop / self.server.bytes_per_second - time.monotonic()))
            yield slice(start, stop)

    def _receive(self) -> memoryview:
        body = np.empty(int(self.headers.get("Content-Length", 0)), np.uint8).data
        for stride in self._strides(len(body)):
            if self.rfile.readinto(body[stride]) < len(body[stride]):
                raise ConnectionError
        self.server.count(written=len(body))
        return body

    def _store(self, key: str, new: _Object, answer: str = "") -> None:
        if self.headers.get("If-None-Match") != "*":
            self.server.objects[key] = new
        elif self.server.objects.setdefault(key, new) is not new:
            return self._refuse(412, "PreconditionFailed")
        self._answer(200, answer, {"ETag": new.tag})

    def _upload_in_parts(self, key: str, query: dict[str, str], body: memoryview) -> None:
        uploads = self.server.uploads
        if "uploads" in query:
            upload = uuid.uuid4().hex
            uploads[upload] = {}
            self._answer(200, f"<Result><UploadId>{upload}</UploadId></Result>")
        elif self.command == "PUT":
            uploads[query["uploadId"]][int(query["partNumber"])] = body
            self._answer(200, headers={"ETag": f'"{query["partNumber"]}"'})
        elif self.command == "POST":
            parts = uploads.pop(query["uploadId"])
            self._store(key, _Object([parts[number] for number in sorted(parts)]), "<Result/>")
        else:
            uploads.pop(query["uploadId"], None)
            self._answer(204)

    def _send(self, stored: _Object) -> None:
        headers = {"ETag": stored.tag}
        start = 0
        stop = stored.size
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start = int(span[1])
            stop = min(int(span[2] or stop) + 1, stop)
            if start >= stop:
                return self._refuse(416, "InvalidRange")
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stored.size}"
        self._answer(206 if span else 200, headers=headers | {"Content-Length": str(stop - start)})
        if self.command == "GET":
            self.server.count(read=stop - start)
            for part in stored.between(start, stop):
                for stride in self._strides(len(part)):
                    self.wfile.write(part[stride])

    def _list(self, prefix: str, delimiter: str) -> None:
        entries = {}
        for key, stored in sorted(self.server.objects.copy().items()):
            if not key.startswith(prefix):
                continue
            if delimiter and delimiter in key[len(prefix) :]:
                folder = escape(key[: key.index(delimiter, len(prefix)) + 1])
                entries[folder] = f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>"
            else:
                facts = f"<Key>{escape(key)}</Key><Size>{stored.size}</Size>"
                entries[key] = f"<Contents>{facts}<ETag>{stored.tag}</ETag></Contents>"
        count = f"<KeyCount>{len(entries)}</KeyCount><IsTruncated>false</IsTruncated>"
        self._answer(200, f"<Result>{count}{''.join(entries.values())}</Result>")

    def _refuse(self, status: int, code: str) -> None:
        self._answer(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")

    def _answer(self, status: int, text: str = "", headers: dict[str, str] | None = None) -> None:
        body = text.encode()
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    keep_freed_memory()  # A real bucket's page faults cost its client nothing.
    server = _Server(*map(float, sys.argv[1:]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
