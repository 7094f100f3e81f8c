"""Keeps compiled programs in the run's storage too, so that a new slice need not compile them.

JAX can be pointed at a bucket, but would then wait out an outage, and leave half files on a disk.
"""

import logging
import os
import time
import zlib
from typing import Any, Protocol

from slicerl.concurrency import in_background
from slicerl.errors import without_secrets

_READ_SECONDS = 30.0
_REST_SECONDS = 300.0
"""How long the storage is not read after a fault, since each program would wait for it."""
_HEAD_START_SECONDS = 5.0
_CHECKSUM_BYTES = 4
_THREAD = "compile-cache"

log = logging.getLogger(__name__)


class Files(Protocol):
    """The package `slicerl.storage`, which this one may not import."""

    def exists(self, url: str, /) -> bool: ...

    def read(self, url: str, /) -> bytes: ...

    def write(self, url: str, /, *parts: bytes) -> None: ...


def share_compile_cache(folder: str, files: Files) -> None:
    """Call it after `configure_jax`, and before anything is compiled."""
    if os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        return
    # JAX has no public way to give it a cache, nor to let any host but the first write.
    import jax
    from jax._src import compilation_cache, compiler

    own_cache = compilation_cache.get_file_cache
    is_first = jax.process_index() == 0

    def with_the_runs(path: str) -> tuple[Any, str] | None:
        found = own_cache(path)
        return found and (SharedCache(folder, files, found[0], is_first), path)

    def write(key: str, seconds: float, name: str, backend: Any, executable: Any) -> None:
        if seconds < jax.config.jax_persistent_cache_min_compile_time_secs:
            return
        try:
            compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))
        except Exception as error:
            log.warning("Cannot keep the compiled program %s: %s", name, error)

    compilation_cache.get_file_cache = with_the_runs
    compilation_cache.reset_cache()
    if not is_first:
        compiler._cache_write = write  # type: ignore[assignment]


class SharedCache:
    """Stands in front of the host's own cache. A fault of the storage costs only a compile.

    Some back ends, such as the CPU's, give each host of a gang other keys. So the first host writes
    at once, and the others write what is still missing a little later.
    """

    def __init__(self, folder: str, files: Files, own: Any, is_first: bool) -> None:
        self._folder = folder
        self._files = files
        self._own = own
        self._path = own._path  # JAX logs it.
        self._is_first = is_first
        self._damaged: set[str] = set()
        self._rests_until = 0.0

    def get(self, key: str) -> bytes | None:
        if program := self._fetch(key):
            return program
        program = self._own.get(key)
        if program:
            # An earlier run compiled it here, and the next slice will not have it.
            in_background(_THREAD, self._store, key, program)
        return program

    def put(self, key: str, program: bytes) -> None:
        in_background(_THREAD, self._store, key, program)
        self._own.put(key, program)

    def _fetch(self, key: str) -> bytes | None:
        if time.monotonic() < self._rests_until:
            return None
        try:
            stored = in_background(_THREAD, self._files.read, self._url(key)).result(_READ_SECONDS)
        except FileNotFoundError:
            return None
        except Exception as error:
            self._rests_until = time.monotonic() + _REST_SECONDS
            self._warn("read", error)
            return None
        program = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(program):
            log.warning("%s is damaged, and is compiled again.", without_secrets(self._url(key)))
            self._damaged.add(key)
            return None
        return program

    def _store(self, key: str, program: bytes) -> None:
        try:
            if not self._is_first and key not in self._damaged:
                time.sleep(_HEAD_START_SECONDS)
                if self._files.exists(self._url(key)):
                    return
            self._files.write(self._url(key), _checksum(program), program)
        except Exception as error:
            self._warn("write", error)

    def _url(self, key: str) -> str:
        return f"{self._folder}/{key}"

    def _warn(self, verb: str, error: Exception) -> None:
        reason = str(error) or "no answer"
        message = f"Cannot {verb} compiled programs in {self._folder} ({reason}). The run goes on."
        log.warning("%s", without_secrets(message))


def _checksum(program: bytes) -> bytes:
    return zlib.crc32(program).to_bytes(_CHECKSUM_BYTES)
