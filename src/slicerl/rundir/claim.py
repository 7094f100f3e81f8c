"""The lock on a run directory.

The process that created the last incarnation owns the directory, for as long as it writes its
heartbeat.
"""

import contextlib
import logging
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Self

import psutil

from slicerl import storage
from slicerl.errors import InputError, RunError
from slicerl.rundir.history import checkpoint_versions, incarnation_folder, incarnations
from slicerl.rundir.records import Record, read_record_if_sound, write_record

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0

log = logging.getLogger(__name__)


class Claim:
    """Ownership of a run directory, as a context manager.

    Entering refuses a directory that is in use, and takes over one whose owner is dead.
    """

    def __init__(self, run_dir: str) -> None:
        self._run_dir = run_dir
        self._owner = {"token": uuid.uuid4().hex, "host": socket.gethostname(), **_this_process()}
        self._leaving = threading.Event()
        self._heartbeat_thread = threading.Thread(
            target=self._beat, name="slicerl-heartbeat", daemon=True
        )
        self.incarnation = 0

    def __enter__(self) -> Self:
        self.incarnation = max(incarnations(self._run_dir), default=0)
        if self.incarnation and not storage.names(self._folder()):
            # That incarnation has a folder but no claim yet, so it can still be taken.
            self.incarnation -= 1
        # Checkpoints may have outlived their incarnations, whose numbers must not be used again.
        for version in checkpoint_versions(self._run_dir):
            self.incarnation = max(self.incarnation, version.incarnation)
        self._wait_until_unowned()
        if not self._take_next():
            raise self._in_use(self._owner_of(self.incarnation + 1))
        storage.sweep(self._run_dir)
        self._heartbeat_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._heartbeat_thread.join()
        # If this fails, the next run waits out the silence instead.
        with contextlib.suppress(OSError, RunError, InputError):
            write_record(self._url("heartbeat"), {"time": time.time(), "released": True})

    def advance(self) -> None:
        """Starts the next incarnation, after a failure that rolls the run back."""
        self.check()
        if not self._take_next():
            raise self._taken_over()

    def check(self) -> None:
        """Raises RunError if this owner was silent for so long that another took its place."""
        if storage.exists(self._url("claim", self.incarnation + 1)):
            raise self._taken_over()

    def _take_next(self) -> bool:
        """Tries to claim the next incarnation, and returns whether this process got it."""
        url = self._url("claim", self.incarnation + 1)
        with contextlib.suppress(FileExistsError):
            write_record(url, self._owner, exclusive=True)
        # Read back, since a retried write finds its own first attempt in the way.
        if (read_record_if_sound(url) or {}).get("token") != self._owner["token"]:
            return False
        self.incarnation += 1
        return True

    def _wait_until_unowned(self) -> None:
        """Returns once the last owner is known to be gone. Raises InputError if it is alive.

        It watches for the heartbeat to change and ignores its time, so no two clocks need agree.
        """
        owner = self._owner_of(self.incarnation)
        before = self._heartbeat()
        first = read_record_if_sound(self._url("heartbeat"))
        if (first or {}).get("released") or not (owner or first) or _is_gone(owner):
            return
        log.info("%s is claimed%s. Waiting to see if it is alive.", self._run_dir, _named(owner))
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline and not _is_gone(owner):
            time.sleep(BEAT_SECONDS / 4)
            if self._heartbeat() != before:
                if (read_record_if_sound(self._url("heartbeat")) or {}).get("released"):
                    return
                raise self._in_use(owner)

    def _beat(self) -> None:
        while not self._leaving.wait(BEAT_SECONDS):
            try:
                write_record(self._url("heartbeat"), {"time": time.time()})
            except (OSError, RunError, InputError) as error:
                log.warning("Could not write the heartbeat: %s", error)

    def _heartbeat(self) -> bytes:
        """Returns the heartbeat's bytes. Parsing would warn of a damaged one at every look."""
        try:
            return storage.read(self._url("heartbeat"))
        except FileNotFoundError:
            return b""

    def _owner_of(self, incarnation: int) -> Record | None:
        return read_record_if_sound(self._url("claim", incarnation), needs=("host", "pids", "pid"))

    def _folder(self, incarnation: int | None = None) -> str:
        return incarnation_folder(self._run_dir, incarnation or self.incarnation)

    def _url(self, name: str, incarnation: int | None = None) -> str:
        return f"{self._folder(incarnation)}/{name}.json"

    def _in_use(self, owner: Record | None) -> InputError:
        return InputError(
            f"Another run is live in {self._run_dir}{_named(owner)}.",
            "Stop it first, or use another run_dir.",
        )

    def _taken_over(self) -> RunError:
        return RunError(f"Another run has taken over {self._run_dir}, so this one stops.")


def _this_process() -> Record:
    try:
        # Containers can share a host name and not see each other's processes.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pids = boot + os.readlink("/proc/self/ns/pid")
    except OSError:
        pids = socket.gethostname()
    return {"pids": pids, "pid": os.getpid()}


def _named(owner: Record | None) -> str:
    return f" (process {owner['pid']} on {owner['host']})" if owner else ""


def _is_gone(owner: Record | None) -> bool:
    """Whether the owner was a process on this very host, and has ended."""
    if owner is None or owner["pids"] != _this_process()["pids"]:
        return False
    try:
        return psutil.Process(owner["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
