"""Faults of credentials, with the real gcsfs and s3fs against servers on loopback."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import gcsfs
import google.auth
import pytest
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from slicerl import Dataset, storage
from slicerl.cluster.handshake import Handshake
from slicerl.errors import InputError
from tests import s3

FILE = "gs://bucket/run/file"


class Google(Credentials):
    """A bucket that holds `FILE`, and the source of the credentials that it accepts."""

    valid = False  # So each request refreshes the token.

    def __init__(self):
        super().__init__()
        self.failed_lookups = 0
        self.failed_refreshes = 0
        self.refusals = []

    def default(self, scopes):
        if self.failed_lookups:
            self.failed_lookups -= 1
            raise DefaultCredentialsError("The metadata server is not up yet.")
        return self, "project"

    def refresh(self, request):
        if self.failed_refreshes:
            self.failed_refreshes -= 1
            raise RefreshError("The metadata server is away.")
        self.token = "token"

    def serve(self, request):
        request.get_data()
        if request.headers.get("Authorization") != "Bearer token":
            return self._error(401, "Anonymous caller does not have access")
        if self.refusals:
            return self._error(*self.refusals.pop())
        file = {"name": "run/file", "size": "4", "bucket": "bucket"}
        if request.args.get("alt") == "media":
            return Response(b"data")
        if request.method == "POST" or request.path.endswith("run/file"):
            return Response(json.dumps(file))
        if request.args.get("prefix") == "run/":
            return Response(json.dumps({"items": [file]}))
        return Response("{}") if request.path.endswith("/o") else self._error(404, "Not found")

    def _error(self, status, message):
        return Response(json.dumps({"error": {"code": status, "message": message}}), status)


def new_process():
    gcsfs.GCSFileSystem.clear_instance_cache()
    s3.forget_clients()


@pytest.fixture
def cloud(monkeypatch):
    cloud = Google()
    server = make_server("127.0.0.1", 0, Request.application(cloud.serve), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    # With an emulator's address, gcsfs asks no metadata server.
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.port}")
    monkeypatch.setattr(google.auth, "default", cloud.default)
    monkeypatch.setattr(gcsfs.credentials.GoogleCredentials, "tokens", {}, raising=False)
    monkeypatch.setattr(gcsfs.retry, "is_retriable", lambda _: False)  # Only the product retries.
    new_process()
    yield cloud
    new_process()
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def server():
    with s3.serving() as bucket:
        yield bucket


@pytest.fixture
def bucket(server):
    s3.forget_clients()
    storage.write(f"{server.url}/file", b"data")
    yield server
    server.fail(None, 0)


def test_a_token_that_cannot_be_refreshed_is_waited_for(cloud):
    storage.write(FILE, b"data")
    cloud.failed_refreshes = 2
    assert storage.read(FILE) == b"data" and not cloud.failed_refreshes


@pytest.mark.parametrize(
    "refusal", [(401, "Request had invalid authentication credentials."), (403, "Denied")]
)
def test_a_refusal_by_google_is_waited_for_and_is_no_answer(cloud, refusal):
    storage.write(FILE, b"data")
    cloud.refusals = [refusal] * 2
    assert storage.is_folder("gs://bucket/run") and not cloud.refusals
    assert not storage.is_folder(FILE) and not storage.is_folder("gs://bucket/other")


def test_a_new_host_whose_client_turned_anonymous_gets_another(cloud):
    storage.write(FILE, b"data")
    handshake = pickle.dumps(Handshake.of_driver(compare_source=False))
    assert b"slicerl.storage" not in handshake, "unpickling it must not import fsspec"
    new_process()
    cloud.failed_lookups = 2
    pickle.loads(handshake).adopt("a host")
    assert storage.read(FILE) == b"data" and not cloud.failed_lookups


def test_with_no_earlier_access_it_is_a_mistake_that_can_be_mended(cloud):
    cloud.failed_lookups = 1
    with pytest.raises(InputError, match="gcloud auth application-default login"):
        storage.read(FILE)
    assert storage.read(FILE) == b"data"
    cloud.refusals = [(403, "This account may only read")]
    with pytest.raises(InputError, match="may only read"):
        storage.write(FILE, b"data")


@pytest.mark.parametrize("refusal", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_a_refusal_by_s3_is_waited_for(bucket, refusal):
    left = bucket.fail(refusal, 1)
    assert storage.size(f"{bucket.url}/file") == 4 and not left
    left = bucket.fail(refusal, 1)
    storage.write(f"{bucket.url}/file", b"new")
    assert not left


@pytest.mark.parametrize("source", ["rows", "r*/*.jsonl"])
def test_data_files_are_found_and_read_whichever_request_is_refused(bucket, source):
    storage.write(f"{bucket.url}/rows/train.jsonl", b'{"question": "2 + 2?", "answer": 4}')
    refusals = [(403, "InvalidAccessKeyId")]
    requests = []
    bucket.fault = lambda *request: requests.append(request)
    rows = Dataset(train=f"{bucket.url}/{source}").problems("train")
    for number in range(len(requests)):
        faults = iter([None] * number + refusals)
        bucket.fault = lambda *_, faults=faults: next(faults, None)
        assert Dataset(train=f"{bucket.url}/{source}").problems("train") == rows
    assert len(rows) == 1 and requests


def test_credentials_that_have_been_replaced_are_found(bucket, monkeypatch):
    monkeypatch.setattr(s3, "KEY", "rotated")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "rotated")
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(storage.read, [f"{bucket.url}/file"] * 3)) == [b"data"] * 3


def test_a_refusal_that_stays_is_reported_with_its_remedy(cloud, monkeypatch):
    monkeypatch.setattr(storage.files, "RETRY_SECONDS", 0.01)
    storage.write(FILE, b"data")
    cloud.failed_refreshes = 100
    with pytest.raises(storage.StorageError, match=r"had access before.*Storage Object Admin"):
        storage.read(FILE)
