"""Keeps compiled programs in the run's storage too, so that a new slice need not compile them.

JAX's own cache can be pointed at a bucket, but it would then wait out any outage, and on a shared
disk it can leave half-written files.
"""

import logging
import os
import time
import zlib
from typing import Any

import jax

from slicerl import storage
from slicerl.concurrency import in_background
from slicerl.devices import jax_compat
from slicerl.redaction import without_secrets

_READ_SECONDS = 30.0
_BACKOFF_SECONDS = 300.0
"""How long the storage is skipped after a failed read, since every program would wait for it."""
_HEAD_START_SECONDS = 5.0
"""How long the other hosts wait for the first one to store a program."""
_CHECKSUM_BYTES = 4
_THREAD = "compile-cache"

log = logging.getLogger(__name__)
_shared_folders: list[str] = []


def share_compile_cache(folder: str) -> None:
    """Makes this process read and write compiled programs in `folder`, unless the user has a cache.

    Call it after `configure_jax`, and before anything is compiled.
    """
    if os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        return
    _shared_folders.append(folder)
    is_first = jax.process_index() == 0
    jax_compat.wrap_compilation_cache(lambda own: _SharedCache(folder, own, is_first))
    if not is_first:
        jax_compat.allow_cache_writes()


def cache_folders() -> list[str]:
    """Returns where this process keeps compiled programs: with the run first, then on its own."""
    return list(filter(None, [*_shared_folders, jax.config.jax_compilation_cache_dir]))


class _SharedCache:
    """A cache in the run's storage, in front of the host's own. A fault costs only a compile.

    Some back ends, such as the CPU's, give each host of a gang different keys. So the first host
    writes at once, and the others write what is still missing a little later.
    """

    def __init__(self, folder: str, own: Any, is_first: bool) -> None:
        self._folder = folder
        self._own = own
        self._is_first = is_first
        self._damaged: set[str] = set()
        self._backoff_until = 0.0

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
        if time.monotonic() < self._backoff_until:
            return None
        try:
            stored = in_background(_THREAD, storage.read, self._url(key)).result(_READ_SECONDS)
        except FileNotFoundError:
            return None
        except Exception as error:
            self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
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
                if storage.exists(self._url(key)):
                    return
            storage.write(self._url(key), _checksum(program), program)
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
