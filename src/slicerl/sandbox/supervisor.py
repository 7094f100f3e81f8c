"""The first process of a sandbox. It starts commands, watches their memory, and ends them.

It is run as a script, by an image's own Python if there is an image. So it imports only the
standard library, and the low-level modules of that, which start in half the time.

Each request is one byte on the control socket, with a socket of its own attached: its *channel*.
The channel carries the request, then signals for the command, and back comes its exit code. The
sandbox ends when the control socket closes, which it also does if its owner is killed.
"""

from __future__ import annotations

import _signal
import _socket
import ctypes
import marshal
import os
import resource
import select
import sys
import time

TYPE_CHECKING = False  # `typing` would take a third of the start.
if TYPE_CHECKING:
    from typing import Any

_WATCH_SECONDS = 0.1
_OPEN_FILES = 1024
_BYTES_PER_FILE = 1024
"""The kernel's memory for a file in a tmpfs, even an empty one."""
_NOT_STARTED = 127
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    """Serves the requests that arrive on the control socket."""

    def __init__(self, control: _socket.socket, settings: dict) -> None:
        self._control = control
        self._settings = settings
        self._channels: dict[int, int] = {}
        """The channel of each running command, by its process id."""
        self._wakeups, waker = os.pipe()
        os.set_blocking(waker, False)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        # Process 1 gets no signal from within its sandbox, unless it has a handler for it.
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)

    def run(self) -> None:
        self._control.send(b"!")
        watched = time.monotonic()
        while True:
            has_children = self._reap()
            if has_children and time.monotonic() - watched >= _WATCH_SECONDS:
                self._watch_memory()
                watched = time.monotonic()
            poll = select.poll()
            for source in (self._control.fileno(), self._wakeups, *self._channels.values()):
                poll.register(source, select.POLLIN)
            ready = dict(poll.poll(1000 * _WATCH_SECONDS if has_children else None))
            if self._wakeups in ready:
                os.read(self._wakeups, 4096)
            for pid, channel in list(self._channels.items()):
                if channel in ready:
                    self._pass_signal(pid, channel)
            if self._control.fileno() in ready and not self._take_request():
                return

    def _take_request(self) -> bool:
        """Carries out one request. Returns False if the owner has gone."""
        data, attached, _, _ = self._control.recvmsg(1, _socket.CMSG_SPACE(16))
        if not data:
            return False
        channel, *streams = memoryview(attached[0][2]).cast("i")
        for descriptor in (channel, *streams):
            os.set_inheritable(descriptor, False)
        try:
            with open(channel, "rb", buffering=0, closefd=False) as file:
                size = int.from_bytes(_read_exactly(file, 4), "big")
                request = marshal.loads(_read_exactly(file, size))
            if "command" in request:
                self._channels[self._start(request, streams)] = os.dup(channel)
            else:
                _send_socket(channel)
        except EOFError:  # The owner has withdrawn it.
            pass
        except OSError as error:  # In a container, the supervisor too may be out of processes.
            if streams:
                _quietly(os.write, streams[2], _not_started(error))
                _quietly(os.write, channel, bytes([_NOT_STARTED]))
        for descriptor in (channel, *streams):
            os.close(descriptor)
        return True

    def _start(self, request: dict, streams: list[int]) -> int:
        pid = os.fork()
        if pid:
            return pid
        try:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            os.setsid()
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # So all that it starts stays its descendant.
            for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these.
                _signal.signal(number, _signal.SIG_DFL)
            self._set_limits()
            command = request["command"]
            if isinstance(command, bytes):
                command = ["bash" if os.path.exists("/bin/bash") else "sh", "-c", command]
            os.execvpe(command[0], command, {**os.environ, **request["env"]})
        except BaseException as error:
            os.write(2, _not_started(error))
        finally:
            os._exit(_NOT_STARTED)

    def _set_limits(self) -> None:
        limits = {
            resource.RLIMIT_DATA: self._settings["memory"],
            resource.RLIMIT_FSIZE: self._settings["disk"],
            resource.RLIMIT_NPROC: self._settings.get("processes"),
            resource.RLIMIT_NOFILE: _OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        for kind, most in limits.items():
            if most is not None:
                _, hard = resource.getrlimit(kind)
                most = most if hard == resource.RLIM_INFINITY else min(most, hard)
                resource.setrlimit(kind, (most, most))

    def _pass_signal(self, pid: int, channel: int) -> None:
        """Passes on the signal whose number the channel holds. Its closing stands for SIGKILL."""
        try:
            number = os.read(channel, 1)
        except OSError:
            number = b""
        if not number:
            os.close(self._channels.pop(pid))
        if number and number[0] != _signal.SIGKILL:
            _send_signal(-pid, number[0])
            return
        _send_signal(-pid, _signal.SIGSTOP)
        _kill_descendants(pid)
        _send_signal(pid, _signal.SIGKILL)
        _send_signal(-pid, _signal.SIGKILL)

    def _reap(self) -> bool:
        """Reports the commands that have ended. Returns whether any process is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid in self._channels:
                is_killed = os.WIFSIGNALED(status)
                code = 128 + os.WTERMSIG(status) if is_killed else os.WEXITSTATUS(status)
                channel = self._channels.pop(pid)
                _quietly(os.write, channel, bytes([code]))
                os.close(channel)

    def _watch_memory(self) -> None:
        """Kills the largest processes while all of them together are over the limit."""
        room = self._settings["memory"]
        for folder in self._settings.get("folders", ()):
            usage = _quietly(os.statvfs, folder)
            room -= (usage.f_files - usage.f_ffree) * _BYTES_PER_FILE if usage else 0
        sizes = {pid: _resident_bytes(pid) for pid in _descendants(os.getpid())}
        if sum(sizes.values()) > room:  # Forks share pages, which takes longer to count.
            sizes = {pid: min(size, _proportional_bytes(pid)) for pid, size in sizes.items()}
        while sizes and sum(sizes.values()) > room:
            largest = max(sizes, key=sizes.__getitem__)
            _send_signal(largest, _signal.SIGKILL)
            del sizes[largest]


def _read_exactly(file: Any, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = file.read(size - len(data))
        if not more:
            raise EOFError
        data += more
    return data


def _not_started(error: BaseException) -> bytes:
    return f"The command could not be started: {error}\n".encode(errors="replace")


def _send_socket(channel: int) -> None:
    """Hands the owner a TCP socket of the sandbox's own network, to listen or to connect with."""
    inner = _socket.socket()
    to_owner = _socket.socket(fileno=os.dup(channel))
    try:
        descriptor = inner.fileno().to_bytes(4, sys.byteorder)
        to_owner.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])
    finally:
        inner.close()
        to_owner.close()


def _quietly(function: Any, *args: object) -> Any:
    """Returns the result, or None after an OSError: any process may end at any moment."""
    try:
        return function(*args)
    except OSError:
        return None


def _send_signal(pid: int, number: int) -> None:
    _quietly(os.kill, pid, number)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, _quietly(os.listdir, "/proc") or ()):
        fields = _read(f"/proc/{name}/stat").rpartition(b")")[2].split()
        if fields:
            children.setdefault(int(fields[1]), []).append(int(name))
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, ())
    return found


def _kill_descendants(root: int) -> None:
    """Stops them all first, so that none can fork while the others are killed."""
    stopped: set[int] = set()
    while True:
        running = set(_descendants(root)) - stopped
        if not running:
            break
        for pid in running:
            _send_signal(pid, _signal.SIGSTOP)
        stopped |= running
    for pid in stopped:
        _send_signal(pid, _signal.SIGKILL)


def _bytes_in(path: str, names: tuple[bytes, ...]) -> int:
    lines = _read(path).splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(names))


def _resident_bytes(pid: int) -> int:
    """Asks the threads in turn, since the first shows no memory once it has ended."""
    for thread in _quietly(os.listdir, f"/proc/{pid}/task") or ():
        size = _bytes_in(f"/proc/{pid}/task/{thread}/status", (b"RssAnon", b"RssShmem", b"VmPTE"))
        if size:
            return size
    return 0


def _proportional_bytes(pid: int) -> int:
    return _bytes_in(f"/proc/{pid}/smaps_rollup", (b"Pss:",)) or sys.maxsize


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _prefer_to_be_killed() -> None:
    """If the host runs out of memory, Linux then kills in a sandbox, and not the worker."""
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def main() -> None:
    """The arguments are the control socket, by descriptor or path, and the marshalled settings."""
    address, settings = sys.argv[1], marshal.loads(bytes.fromhex(sys.argv[2]))
    if address.isdigit():
        control = _socket.socket(fileno=int(address))
    else:
        control = _socket.socket(_socket.AF_UNIX)
        control.connect(address)
    os.closerange(3, control.fileno())
    os.closerange(control.fileno() + 1, max(settings.get("inherited", ()), default=0) + 1)
    os.set_inheritable(control.fileno(), False)
    _quietly(_prefer_to_be_killed)
    user = settings.get("user")
    if user is not None:
        os.chown(".", user, user)
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)  # This also drops the capabilities that it took.
    _prctl(_PR_SET_DUMPABLE, 0)  # No command can then trace it, or open its descriptors.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        Supervisor(control, settings).run()
    finally:
        if "remove" in settings:  # There is no namespace whose end would do this.
            import shutil

            _kill_descendants(os.getpid())
            shutil.rmtree(settings["remove"], ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
