"""Files on any fsspec file system. A reader sees all of a write or none of it.

Passing faults are retried, and one that does not pass is a StorageError. A bucket that is missing
or refuses is an InputError. FileNotFoundError and its kin reach the caller.
"""

import contextlib
import errno
import functools
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from slicerl.errors import InputError, RunError
from slicerl.storage import faults

# Part: The client of each file system. Threads share it, and it has connections enough for them.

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


RETRY_SECONDS = 60.0
_DRAFT = ".slicerl-draft-"

log = logging.getLogger(__name__)
# gcsfs logs a traceback with each error that it also raises.
logging.getLogger("gcsfs").addFilter(lambda record: record.levelno < logging.ERROR)


class StorageError(RunError):
    """The file system kept failing."""


def _retried[**P, T](
    verb: str,
) -> Callable[[Callable[Concatenate[str, P], T]], Callable[Concatenate[str, P], T]]:
    def decorate(operation: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
        @functools.wraps(operation)
        def retried(url: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return _persist(verb, url, lambda: operation(url, *args, **kwargs), RETRY_SECONDS)

        return retried

    return decorate


def _persist[T](verb: str, url: str, attempt: Callable[[], T], seconds: float) -> T:
    # Counted from the first failure, since one attempt can take longer than all the waits.
    deadline = functools.cache(lambda: time.monotonic() + seconds)

    def warn(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            reason = faults.reason(state.outcome.exception())
            log.warning("Cannot %s %s: %s. Trying again for %.0f s.", verb, url, reason, seconds)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(faults.may_pass),
        wait=tenacity.wait_exponential(multiplier=0.25, max=8),
        stop=lambda _: deadline() <= time.monotonic(),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except Exception as error:
        if refusal := faults.refusal(verb, url, error):
            raise refusal from error
        if seconds and (advice := faults.advice(error)):
            raise StorageError(f"Cannot {verb} {url}: {faults.reason(error)}. {advice}") from error
        raise


def absolute(url: str) -> str:
    """`url` in a form that means the same in every process and working directory."""
    return str(Path(locate(url)[1]).resolve()) if is_local(url) else url.rstrip("/")


@_retried("find")
def exists(url: str) -> bool:
    fs, path = locate(url)
    return fs.exists(path)


@_retried("find")
def is_folder(url: str) -> bool:
    fs, path = locate(url)
    return fs.isdir(path)


def probe(url: str) -> None:
    """Creates a new file and removes it, with no retry, to learn at once whether writing works."""
    fs, path = locate(url)
    _persist("write", url, lambda: _put(fs, path, [b"probe"], exclusive=True), 0)
    _persist("remove", url, lambda: fs.rm_file(path), 0)


@_retried("read")
def size(url: str) -> int:
    fs, path = locate(url)
    return fs.size(path)


@_retried("list")
def names(url: str) -> list[str]:
    """The sorted names directly inside a folder, which may be missing. Drafts are left out."""
    fs, path = locate(url)
    try:
        entries = [entry.rstrip("/") for entry in fs.ls(path, detail=False)]
    except FileNotFoundError as error:
        if faults.lacks_bucket(error):
            raise
        return []
    found = (entry.rpartition("/")[2] for entry in entries if entry != path.rstrip("/"))
    return sorted(name for name in found if not name.startswith(_DRAFT))


@_retried("list")
def stamps(folder: str) -> dict[str, str]:
    """For each file in a bucket's folder, a tag that changes with its bytes. A disk has none."""
    fs, path = locate(folder)
    try:
        entries = fs.ls(path, detail=True)
    except FileNotFoundError:
        return {}
    found = {}
    for entry in entries:
        if tag := entry.get("ETag") or entry.get("generation"):
            found[entry["name"].rpartition("/")[2]] = f"{tag} {entry['size']}"
    return found


@_retried("read")
def read(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    """Like a slice of the file's bytes, also where the range is empty or beyond the end."""
    if stop is not None and stop <= (start or 0):
        return b""  # A bucket ignores such a range, and sends the whole file.
    fs, path = locate(url)
    try:
        return fs.cat_file(path, start=start, end=stop)
    except Exception as error:
        if faults.status(error) == 416:
            return b""
        raise


@_retried("read")
def read_many(folder: str, files: list[str]) -> list[bytes]:
    """Reads small files, concurrently where that helps."""
    fs, path = locate(folder)
    if isinstance(fs, LocalFileSystem):
        return [Path(path, name).read_bytes() for name in files]
    return _each(fs.cat_file, [f"{path}/{name}" for name in files])


@_retried("write")
def write(
    url: str, *parts: bytes | memoryview, exclusive: bool = False, has_checksums: bool = False
) -> None:
    """Writes `parts` as one file. With `exclusive`, an existing one raises FileExistsError.

    A file that `has_checksums` of its own, and will be read back, travels without the client's.
    """
    _put(*locate(url, has_checksums=has_checksums), parts, exclusive)


@_retried("remove")
def remove(url: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    # Not `fs.rm`, which reads [, * and ? in a path as a pattern.
    fs, path = locate(url)
    if not isinstance(fs, LocalFileSystem):
        _each(functools.partial(_remove_object, fs), fs.find(path))
    elif os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, onexc=_unless_gone)
    else:
        Path(path).unlink(missing_ok=True)


def sweep(folder: str) -> None:
    """Removes the drafts of killed writers below a local folder. A live writer writes again."""
    if is_local(folder):
        for draft in Path(locate(folder)[1]).rglob(f"{_DRAFT}*"):
            draft.unlink(missing_ok=True)


def _each[T](operation: Callable[[str], T], paths: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(operation, paths))


def _unless_gone(_function: object, _path: str, error: BaseException) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _remove_object(fs: fsspec.AbstractFileSystem, path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        fs.rm_file(path)


def _put(
    fs: fsspec.AbstractFileSystem, path: str, parts: Sequence[bytes | memoryview], exclusive: bool
) -> None:
    if isinstance(fs, LocalFileSystem):
        _put_locally(Path(path), parts, exclusive)
        return
    try:
        # botocore wraps bytes in a stream, which costs a round trip and a copy of every chunk.
        body = (bytearray() if "s3" in fs.protocol else b"").join(parts)
        fs.pipe_file(path, body, mode="create" if exclusive else "overwrite")
    except OSError as error:
        if faults.status(error) == 412:  # s3fs knows this answer only in Amazon's own words.
            raise FileExistsError(path) from error
        raise


def _put_locally(target: Path, parts: Sequence[bytes | memoryview], exclusive: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{_DRAFT}{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        publish = os.link if exclusive else os.replace
        try:
            publish(draft, target)
        except FileNotFoundError as error:
            raise OSError(errno.EAGAIN, "Its draft was swept away") from error
    finally:
        draft.unlink(missing_ok=True)
