"""Moto's S3 server on loopback, behind a front that can be made to fail as a real one does."""

import contextlib
import io
import logging
import os
import socket
import threading
import uuid

import pytest
import s3fs
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

from slicerl import storage

KEY = "testing"


class Bucket:
    def __init__(self):
        self.url = f"s3://bucket-{uuid.uuid4().hex[:8]}"
        self.fault = lambda method, path: None
        """None serves a request, "drop" hangs up, "lose" does both, and (status, code) refuses."""
        self._moto = create_backend_app("s3")

    def fail(self, fault, times):
        """The next so many requests meet `fault`. Returns the list of those still to come."""
        left = [fault] * times
        self.fault = lambda method, path: left.pop() if left else None
        return left

    def __call__(self, environ, start_response):
        environ["wsgi.input"] = io.BytesIO(
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        )
        is_known = f"Credential={KEY}/" in environ.get("HTTP_AUTHORIZATION", "")
        fault = (
            self.fault(environ["REQUEST_METHOD"], environ["PATH_INFO"])
            if is_known
            else (403, "InvalidAccessKeyId")
        )
        if fault is None:
            return self._moto(environ, start_response)
        if fault == "lose":
            list(self._moto(environ, lambda *_: None))
        if fault in ("drop", "lose"):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionError
        status, code = fault
        start_response(f"{status} {code}", [("Content-Type", "application/xml")])
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]


@contextlib.contextmanager
def serving():
    """A new bucket, which this process and its children reach with no look-up of credentials."""
    bucket = Bucket()
    server = make_server("127.0.0.1", 0, bucket, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # So that the retries under test are the product's.
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        forget_clients()
        try:
            fs, path = storage.locate(bucket.url)
            fs.mkdir(path)
            yield bucket
        finally:
            forget_clients()
            server.shutdown()
            server.server_close()


def forget_clients():
    """A client reads its environment variables only once. What access has worked is forgotten."""
    s3fs.S3FileSystem.clear_instance_cache()
    storage.files.CLIENTS.clear()
    storage.access.GRANTED.clear()
