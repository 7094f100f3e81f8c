"""Finds and kills the programs that one call of users' code starts, in a process that it shares.

A call with a process of its own needs none of this, since the fork server kills its descendants.
Here, each program gets a tag in its environment, which all its descendants inherit. A process of
`multiprocessing` may be a mere fork, which shows no new environment, so it is known by its id.
"""

import contextlib
import contextvars
import functools
import multiprocessing.process
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import psutil

_TAG_VARIABLE = "SLICERL_EPISODE"
_REAPER = f"import {__name__} as programs; programs.reap()"

_starting = threading.Lock()


class ProgramReaper:
    """Has a separate process kill all tracked programs when this one closes it, or is killed."""

    def __init__(self) -> None:
        self._prefix = secrets.token_hex(8)
        self._process: subprocess.Popen[bytes] | None = None

    def new_tag(self) -> str:
        """Returns a tag that no other call has, and starts the reaper if it is not running."""
        with _starting:
            self._process = self._process or contextvars.Context().run(self._start)
        return f"{self._prefix}/{secrets.token_hex(8)}/"

    def add(self, pid: int) -> None:
        """Tells the running reaper of a process that has no tag."""
        assert self._process is not None and self._process.stdin is not None
        if not self._process.stdin.closed:
            self._process.stdin.write(b"%d\n" % pid)

    def close(self) -> None:
        if self._process:
            self._process.communicate()

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _REAPER, self._prefix],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=True,
        )
        assert process.stdin is not None
        # The reaper acts when its input closes, so no fork may keep that open.
        os.register_at_fork(after_in_child=process.stdin.close)
        return process


class Programs:
    """The programs of one call."""

    def __init__(self, reaper: ProgramReaper) -> None:
        self.reaper = reaper
        self.started: list[subprocess.Popen[Any]] = []
        self.workers: list[psutil.Process] = []
        """Processes of `multiprocessing`. They may be a pool's, which later calls use too."""
        self.killers: list[Callable[[], None]] = []
        """Functions that end what the call has started in other ways, such as its sandboxes."""

    @functools.cached_property
    def tag(self) -> str:
        return self.reaper.new_tag()

    def track(self) -> None:
        """From now on, notes the programs that the current context starts."""
        _wrap_starters()
        _PROGRAMS.set(self)

    def kill(self, *, with_workers: bool) -> None:
        """Kills the programs, with their descendants."""
        for kill in self.killers:
            kill()
        workers = self.workers if with_workers else []
        if self.started or workers:
            _kill_tagged(self.tag, workers)
        for program in self.started:  # One that is only just starting shows no tag yet.
            with contextlib.suppress(PermissionError):
                program.kill()


_PROGRAMS: contextvars.ContextVar[Programs | None] = contextvars.ContextVar("call", default=None)


def with_programs_of_call(kill: Callable[[], None]) -> None:
    """Has `kill` called whenever the programs of the current call are killed."""
    if programs := _PROGRAMS.get():
        programs.killers.append(kill)


def reap() -> None:
    """The reaper's program. Its argument is the start of all tags, and its input lists ids."""
    untagged: list[psutil.Process] = []
    for line in sys.stdin:
        untagged = [process for process in untagged if process.is_running()]
        with contextlib.suppress(psutil.Error):
            untagged.append(psutil.Process(int(line)))
    _kill_tagged(sys.argv[1], untagged)


def child_environment() -> dict[str, str]:
    """Returns variables with which a new Python finds our modules, and claims no accelerator."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}


@functools.cache
def _wrap_starters() -> None:
    """Wraps the functions that start programs. Outside a tracked call, they behave as before."""
    start_program = subprocess.Popen.__init__  # asyncio and os.popen use it too.
    start_worker = multiprocessing.process.BaseProcess.start
    run_in_shell = os.system

    @functools.wraps(start_program)
    def start_tagged(program: subprocess.Popen[Any], *args: Any, **options: Any) -> None:
        if (programs := _PROGRAMS.get()) is None:
            return start_program(program, *args, **options)
        given = os.environ if options.get("env") is None else options["env"]
        options["env"] = {**given, _TAG_VARIABLE: programs.tag}
        start_program(program, *args, **options)
        programs.started.append(program)

    @functools.wraps(start_worker)
    def start_noted(worker: Any) -> None:
        if (programs := _PROGRAMS.get()) is None:
            return start_worker(worker)
        assert programs.tag  # A fork must inherit the tag, and the reaper must be running.
        start_worker(worker)
        programs.reaper.add(worker.pid)
        with contextlib.suppress(psutil.Error):
            programs.workers.append(psutil.Process(worker.pid))

    def system(command: Any) -> int:
        if _PROGRAMS.get() is None:
            return run_in_shell(command)
        code = subprocess.call(os.fspath(command), shell=True, close_fds=False)
        return -code if code < 0 else code << 8  # As `os.wait` encodes it.

    system.__module__, system.__qualname__ = "os", "system"  # So that it is pickled by name.
    subprocess.Popen.__init__ = start_tagged  # type: ignore[method-assign, assignment]
    multiprocessing.process.BaseProcess.start = start_noted  # type: ignore[method-assign, assignment]
    os.system = system


def _kill_tagged(prefix: str, others: Iterable[psutil.Process]) -> None:
    """Kills `others`, every process whose tag starts with `prefix`, and all their descendants."""
    killed: set[psutil.Process] = set()
    known = set(others)
    while found := {one for one in psutil.process_iter() if one in known or _has_tag(one, prefix)}:
        if found <= killed:
            return
        for process in list(found):
            with contextlib.suppress(psutil.Error):
                found.update(process.children(recursive=True))
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        killed |= found


def _has_tag(process: psutil.Process, prefix: str) -> bool:
    try:
        return process.environ().get(_TAG_VARIABLE, "").startswith(prefix)
    except psutil.Error:
        return False
