"""Reads and writes files on any fsspec file system. A reader sees all of a write or none of it.

Transient errors are retried, and become a StorageError if they persist. A bucket that is missing or
denies access is an InputError, unless it has granted that access before, which makes it an outage.
FileNotFoundError and similar errors reach the caller unchanged.
A local file is written under a temporary name, as a draft, and then renamed.
"""

import contextlib
import errno
import functools
import logging
import os
import re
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
from slicerl.storage import access, faults

CONNECTIONS = 32
"""How many requests are worth making at once. One connection to a bucket gives about 100 MB/s."""

CLIENTS: dict[tuple[int, type, str], fsspec.AbstractFileSystem] = {}
"""The client of each bucket file system, by process id, class and options. Threads share it."""
_CLIENTS_LOCK = threading.Lock()
_DROPPED_AT: dict[type, float] = {}
_GCS_REQUEST_SECONDS = 300  # By default gcsfs waits for ever.
RETRY_SECONDS = 60.0
_OUTAGE_PATIENCE = 5
"""A bucket that has worked before is waited for this many times as long."""
_OUTAGES: dict[str, float] = {}
"""When each bucket that has worked before began to fail."""
_DRAFT_PREFIX = ".slicerl-draft-"

log = logging.getLogger(__name__)
# gcsfs logs a traceback with each error that it also raises.
logging.getLogger("gcsfs").addFilter(lambda record: record.levelno < logging.ERROR)


class StorageError(RunError):
    """The file system kept failing."""


def retry[T](verb: str, url: str, attempt: Callable[[], T]) -> T:
    """Calls `attempt`, which works on `url`, with the retries and errors of every function here."""
    return _retry(verb, url, attempt, RETRY_SECONDS)


def _retried[**P, T](
    verb: str,
) -> Callable[[Callable[Concatenate[str, P], T]], Callable[Concatenate[str, P], T]]:
    """Returns a decorator that retries an operation on a URL. `verb` names it in messages."""

    def decorate(operation: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
        @functools.wraps(operation)
        def retried(url: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return retry(verb, url, lambda: operation(url, *args, **kwargs))

        return retried

    return decorate


def locate(url: str, *, has_checksums: bool = False) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns the file system of `url`, and the path within it. See `write` for `has_checksums`."""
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
    return (_shared_client(fs, path) if fs.async_impl else fs), path


def is_local(url: str) -> bool:
    return fsspec.utils.get_protocol(url) in ("file", "local")


def absolute(url: str) -> str:
    """Returns `url` in a form that means the same in every process and working directory."""
    return str(Path(locate(url)[1]).resolve()) if is_local(url) else url.rstrip("/")


@_retried("find")
def exists(url: str) -> bool:
    fs, path = locate(url)
    return fs.exists(path)


@_retried("find")
def is_folder(url: str) -> bool:
    fs, path = locate(url)
    if "gs" not in fs.protocol:
        return fs.isdir(path)
    try:  # gcsfs's `isdir` takes a refusal or a lost connection for a no.
        return fs.info(path)["type"] == "directory"
    except FileNotFoundError:
        return False


def probe(url: str) -> None:
    """Creates a new file and removes it, with no retry, to learn at once whether writing works."""
    fs, path = locate(url)
    _retry("write", url, lambda: _put(fs, path, [b"probe"], exclusive=True), 0)
    _retry("remove", url, lambda: fs.rm_file(path), 0)


@_retried("read")
def size(url: str) -> int:
    fs, path = locate(url)
    return fs.size(path)


@_retried("list")
def names(url: str) -> list[str]:
    """Returns the sorted names in a folder, without drafts. A missing folder has none."""
    fs, path = locate(url)
    try:
        entries = [entry.rstrip("/") for entry in fs.ls(path, detail=False)]
    except FileNotFoundError as error:
        if faults.is_missing_bucket(error):
            raise
        return []
    found = (entry.rpartition("/")[2] for entry in entries if entry != path.rstrip("/"))
    return sorted(name for name in found if not name.startswith(_DRAFT_PREFIX))


@_retried("list")
def files_below(folder: str) -> list[str]:
    """Returns the sorted paths of all files in a folder, at any depth."""
    fs, path = locate(folder)
    return sorted(fs.find(path))


@_retried("list")
def matching(pattern: str) -> list[str]:
    """Returns the sorted paths that match a pattern such as `data/*.jsonl`."""
    fs, path = locate(pattern)
    if not access.is_bucket(pattern):
        return sorted(fs.glob(path))
    # In a bucket, `glob` takes a folder whose listing was refused for an empty one.
    folder = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    return sorted(filter(re.compile(fsspec.utils.glob_translate(path)).match, fs.find(folder)))


@_retried("list")
def stamps(folder: str) -> dict[str, str]:
    """Returns a tag for each file in a bucket's folder that changes with the file's contents.

    Files on a disk have no such tag, and are left out.
    """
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
    """Returns a file's bytes from `start` to `stop`. As in a slice, the range may pass the end."""
    if stop is not None and stop <= (start or 0):
        return b""  # A bucket ignores such a range, and sends the whole file.
    fs, path = locate(url)
    try:
        return fs.cat_file(path, start=start, end=stop)
    except Exception as error:
        if faults.http_status(error) == 416:
            return b""
        raise


@_retried("read")
def read_many(folder: str, files: list[str]) -> list[bytes]:
    """Reads small files, concurrently where that helps."""
    fs, path = locate(folder)
    if isinstance(fs, LocalFileSystem):
        return [Path(path, name).read_bytes() for name in files]
    return _map_concurrently(fs.cat_file, [f"{path}/{name}" for name in files])


@_retried("write")
def write(
    url: str, *parts: bytes | memoryview, exclusive: bool = False, has_checksums: bool = False
) -> None:
    """Writes `parts` as one file. With `exclusive`, an existing file raises FileExistsError.

    `has_checksums` says that the file has checksums of its own and will be read back, so the client
    need not compute any.
    """
    _put(*locate(url, has_checksums=has_checksums), parts, exclusive)


@_retried("remove")
def remove(url: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    # Not `fs.rm`, which reads [, * and ? in a path as a pattern.
    fs, path = locate(url)
    if not isinstance(fs, LocalFileSystem):
        _map_concurrently(functools.partial(_remove_object, fs), fs.find(path))
    elif os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, onexc=_ignore_missing)
    else:
        Path(path).unlink(missing_ok=True)


def sweep(folder: str) -> None:
    """Removes the drafts that killed writers left below a local folder.

    A live writer that loses its draft writes it again.
    """
    if is_local(folder):
        for draft in Path(locate(folder)[1]).rglob(f"{_DRAFT_PREFIX}*"):
            draft.unlink(missing_ok=True)


def _retry[T](verb: str, url: str, attempt: Callable[[], T], seconds: float) -> T:
    """Calls `attempt`, retries passing faults, and translates the final error.

    It retries for `seconds`, and for longer if the bucket has granted this access before.
    """
    had_access = bool(seconds) and access.needed_to(verb, url) in access.GRANTED

    # The deadline counts from the first failure, since one attempt can outlast all the waits.
    @functools.cache
    def deadline() -> float:
        now = time.monotonic()
        if not had_access:
            return now + seconds
        # Operations share an outage's patience, or a run would wait again for each as it ends.
        began = _OUTAGES.setdefault(access.bucket_of(url), now)
        return max(now + seconds, began + _OUTAGE_PATIENCE * seconds)

    def is_passing(error: BaseException) -> bool:
        return faults.is_transient(error) or (had_access and faults.is_refusal(error))

    def warn(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            reason = faults.reason(state.outcome.exception())
            left = deadline() - time.monotonic()
            log.warning("Cannot %s %s: %s. Trying again for %.0f s.", verb, url, reason, left)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_passing),
        wait=tenacity.wait_exponential(multiplier=0.25, max=8),
        stop=lambda _: deadline() <= time.monotonic(),
        before_sleep=warn,
        reraise=True,
    )
    try:
        return retrying(_try, verb, url, attempt)
    except Exception as error:
        cause = f"Cannot {verb} {url}: {faults.reason(error)}."
        if is_passing(error) and not faults.is_transient(error):
            advice = f"{faults.access_remedy(url)} Then run the same command again."
            raise StorageError(f"{cause} The run has had access before. {advice}") from error
        if input_error := faults.as_input_error(verb, url, error):
            raise input_error from error
        if seconds and (remedy := faults.remedy(error)):
            raise StorageError(f"{cause} {remedy}") from error
        raise


def _try[T](verb: str, url: str, attempt: Callable[[], T]) -> T:
    """Makes one attempt. For a bucket, it notes access that works, and drops a refused client."""
    if not access.is_bucket(url):
        return attempt()
    began = time.monotonic()
    try:
        result = attempt()
    except Exception as error:
        if faults.is_refusal(error):
            _drop_clients(fsspec.utils.get_protocol(url), began)
        raise
    access.count_on([access.needed_to(verb, url)])
    _OUTAGES.pop(access.bucket_of(url), None)
    return result


def _drop_clients(protocol: str, used_at: float) -> None:
    """Makes the next request start a new client, unless another thread has seen to that.

    A client looks for credentials only once. If gcsfs finds none then, it stays anonymous for good.
    """
    kind = fsspec.get_filesystem_class(protocol)
    with _CLIENTS_LOCK:
        if used_at >= _DROPPED_AT.get(kind, used_at):
            kind.clear_instance_cache()
            for key in [key for key in CLIENTS if key[1] is kind]:
                del CLIENTS[key]
            _DROPPED_AT[kind] = time.monotonic()


def _shared_client(fs: fsspec.AbstractFileSystem, path: str) -> fsspec.AbstractFileSystem:
    """Returns the process's one client like `fs`.

    fsspec would make one for each thread, and a new client takes half a second to start.
    """
    key = os.getpid(), type(fs), repr(fs.storage_options)
    if (client := CLIENTS.get(key)) is not None:
        return client
    with _CLIENTS_LOCK:
        if key not in CLIENTS and "s3" in fs.protocol:
            # s3fs starts a client for every request until one has completed, even by failing.
            with contextlib.suppress(Exception):
                fs.call_s3("head_bucket", Bucket=path.partition("/")[0])
        return CLIENTS.setdefault(key, fs)


def _botocore_config(has_checksums: bool) -> dict[str, Any]:
    config: dict[str, Any] = {"max_pool_connections": 2 * CONNECTIONS}
    if has_checksums:
        # botocore would hash each body again, on the one thread that serves all connections.
        config["request_checksum_calculation"] = "when_required"
        config["s3"] = {"payload_signing_enabled": False}
    return config | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})


def _map_concurrently[T](operation: Callable[[str], T], paths: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(operation, paths))


def _ignore_missing(_function: object, _path: str, error: BaseException) -> None:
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
        if faults.http_status(error) == 412:  # s3fs recognises only Amazon's wording of it.
            raise FileExistsError(path) from error
        raise


def _put_locally(target: Path, parts: Sequence[bytes | memoryview], exclusive: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{_DRAFT_PREFIX}{uuid.uuid4().hex}")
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
