"""The client of each file system. Threads share it, and it has connections enough for them."""

import contextlib
import os
import threading
from typing import Any

import fsspec

from slicerl.errors import InputError

CONNECTIONS = 32
"""How many requests are worth making at once. One connection to a bucket gives about 100 MB/s."""

CLIENTS: dict[tuple[int, type, str], fsspec.AbstractFileSystem] = {}
_STARTING = threading.Lock()
_GCS_REQUEST_SECONDS = 300  # By default gcsfs waits for ever.


def locate(url: str, *, has_checksums: bool = False) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of `url`, and the path within it."""
    options: dict[str, object] = {}
    if not is_local(url):
        options["use_listings_cache"] = False  # Other hosts write too.
    if url.startswith(("gs://", "gcs://")):
        options["requests_timeout"] = _GCS_REQUEST_SECONDS
    if url.startswith(("s3://", "s3a://")):
        options["config_kwargs"] = _botocore_config(has_checksums)
    try:
        fs, path = fsspec.url_to_fs(url, **options)
    except (ValueError, ImportError) as error:
        raise InputError(
            f"Cannot open {url}: {error}", "Use a local path, or a gs:// or s3:// URL."
        ) from error
    return (_shared(fs, path) if fs.async_impl else fs), path


def _shared(fs: fsspec.AbstractFileSystem, path: str) -> fsspec.AbstractFileSystem:
    """fsspec makes one for each thread, and a new client takes half a second to start."""
    key = os.getpid(), type(fs), repr(fs.storage_options)
    if key not in CLIENTS:
        with _STARTING:
            if key not in CLIENTS and "s3" in fs.protocol:
                # Until one request has gone out, s3fs starts a client for each. Any answer will do.
                with contextlib.suppress(Exception):
                    fs.call_s3("head_bucket", Bucket=path.partition("/")[0])
            CLIENTS.setdefault(key, fs)
    return CLIENTS[key]


def is_local(url: str) -> bool:
    return fsspec.utils.get_protocol(url) in ("file", "local")


def _botocore_config(has_checksums: bool) -> dict[str, Any]:
    config: dict[str, Any] = {"max_pool_connections": 2 * CONNECTIONS}
    if has_checksums:
        # botocore would hash each body again, on the one thread that serves all connections.
        config["request_checksum_calculation"] = "when_required"
        config["s3"] = {"payload_signing_enabled": False}
    return config | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
