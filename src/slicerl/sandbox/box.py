"""`Sandbox`, an episode's handle on a running supervisor: commands, files and the way out."""

import asyncio
import contextlib
import functools
import marshal
import os
import signal
import socket
import urllib.parse
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slicerl.sandbox.relay import accept_all, pass_in, pass_out
from slicerl.sandbox.spec import MissingFileError, SandboxError, SandboxFileError, SandboxSpec

MOST_OUTPUT_BYTES = 2**18
MOST_FILE_BYTES = 2**24
LOOPBACK_NAMES = ("127.0.0.1", "localhost")
_LOOPBACK = LOOPBACK_NAMES[0]
_CHUNK_BYTES = 2**16
_FILE_SECONDS = 30.0
_KILL_SECONDS = 10.0
_SHELL_OUTPUT_BYTES = 4000
_MISSING_STATUS = 44
_READ = f'test -e "$1" || exit {_MISSING_STATUS}; test -f "$1" && exec head -c "$2" -- "$1"'
_WRITE = 'mkdir -p -- "$2" && { test -f "$1" || test ! -e "$1"; } && exec cat > "$1"'

type Command = str | Sequence[str]
"""A line for the shell, or a program with its arguments."""


@dataclass(frozen=True)
class CommandResult:
    """How a command ended."""

    exit_code: int
    """As a shell gives it: 128 plus the signal's number, if one killed the command."""
    output: str
    """Standard output and error, in the order written. Past the limit, its middle is left out."""
    timed_out: bool


class Output:
    """What a command writes to one stream. It keeps the start and the end, `most` bytes in all."""

    def __init__(self, most: int = MOST_OUTPUT_BYTES) -> None:
        self._most = most
        self._left_out = 0
        self.data = bytearray()

    def add(self, chunk: bytes) -> None:
        self.data += chunk
        if len(self.data) > 2 * self._most:
            self._trim()

    def __str__(self) -> str:
        self._trim()
        gap = b"\n[%d bytes left out]\n" % self._left_out if self._left_out else b""
        middle = self._most // 2
        return (self.data[:middle] + gap + self.data[middle:]).decode(errors="replace")

    def _trim(self) -> None:
        excess = max(0, len(self.data) - self._most)
        del self.data[self._most // 2 : self._most // 2 + excess]
        self._left_out += excess


class SandboxProcess:
    """A command that has been started. Its pipes are closed once nothing refers to it."""

    def __init__(self, channel: socket.socket, stdin: int, outputs: list[int]) -> None:
        self._channel = channel
        self._stdin = [stdin]
        """Empty once it is closed."""
        self.outputs = outputs
        """The pipes of standard output and, if it is kept apart, of standard error."""
        self.exit_code: int | None = None
        self._waiting = asyncio.Lock()
        self.close = weakref.finalize(self, _close_process, channel, self._stdin, outputs)

    async def write(self, data: bytes) -> None:
        """Writes to its standard input. What it no longer reads is dropped."""
        loop = asyncio.get_running_loop()
        rest = memoryview(data)
        while rest and self._stdin:
            try:
                rest = rest[os.write(self._stdin[0], rest[:_CHUNK_BYTES]) :]
            except BlockingIOError:
                await _until(self._stdin[0], loop.add_writer, loop.remove_writer)
            except BrokenPipeError:
                return

    def close_input(self) -> None:
        _close_all(self._stdin)

    async def chunks(self, stream: int = 0) -> AsyncIterator[bytes]:
        """Yields what it writes to one of `outputs`, until every writer has closed that."""
        loop = asyncio.get_running_loop()
        while True:
            await _until(self.outputs[stream], loop.add_reader, loop.remove_reader)
            chunk = _read_now(self.outputs[stream])
            if chunk == b"":
                return
            if chunk:
                yield chunk

    async def wait(self) -> int:
        """Returns its exit code. Raises SandboxError if the sandbox ends first."""
        async with self._waiting:
            if self.exit_code is None:
                with contextlib.suppress(OSError):
                    code = await asyncio.get_running_loop().sock_recv(self._channel, 1)
                    self.exit_code = code[0] if code else None
        if self.exit_code is None:
            raise SandboxError("The sandbox ended while a command ran in it.")
        return self.exit_code

    def signal(self, number: int) -> None:
        """Signals its process group. SIGKILL also reaches all else that it has started."""
        with contextlib.suppress(OSError):
            self._channel.send(bytes([number]))


class Sandbox:
    """A place where commands run apart from the worker. `policy.sandbox()` opens one.

    Files and background programs last from one command to the next. Paths are relative to its
    working folder, and are resolved inside it, so no link can lead out.
    """

    def __init__(self, spec: SandboxSpec, control: socket.socket) -> None:
        self.spec = spec
        self.variables: dict[str, str] = {}
        """Environment variables for every later command."""
        self._control = control
        self._processes: set[SandboxProcess] = set()
        """Those that run, or whose background programs would die if their pipes were closed."""
        self._routes: dict[int, set[str]] = {}
        self._relays: list[tuple[socket.socket, asyncio.Task[None]]] = []

    async def run(
        self,
        command: Command,
        timeout: float | None = None,
        *,
        env: Mapping[str, str] | None = None,
        input: str | bytes = b"",
    ) -> CommandResult:
        """Runs a line of shell, or a program with a list of arguments, in the working folder.

        After `timeout` seconds it is killed with all that it started. Without one, it may run until
        `env.episode_timeout` ends the episode. `input` is its standard input.
        """
        output = Output()
        code, timed_out = await self.communicate(command, [output], timeout, env, _encoded(input))
        return CommandResult(code, str(output), timed_out)

    async def write(self, path: str | os.PathLike[str], text: str | bytes) -> None:
        """Writes a file, and makes the folders that lead to it."""
        command = ["sh", "-c", _WRITE, "sh", os.fspath(path), os.path.dirname(path) or "."]
        result = await self.run(command, _FILE_SECONDS, input=text)
        if result.exit_code:
            why = result.output.strip() or "it is not a plain file"
            raise SandboxFileError(f"The sandbox cannot write {path!s:.200}: {why:.200}")

    async def read(self, path: str | os.PathLike[str]) -> str:
        """Returns a file's text. Raises an OSError if it is missing, or larger than 16 MiB."""
        content = await self.read_bytes(path, MOST_FILE_BYTES + 1)
        if len(content) > MOST_FILE_BYTES:
            raise SandboxFileError(f"The sandbox's file {path!s:.200} is too large to read.")
        return content.decode(errors="replace")

    async def read_bytes(self, path: str | os.PathLike[str], size: int) -> bytes:
        """Returns the first `size` bytes of a file."""
        content, errors = Output(size), Output(200)
        command = ["sh", "-c", _READ, "sh", os.fspath(path), str(size)]
        code, _ = await self.communicate(command, [content, errors], _FILE_SECONDS)
        if code == _MISSING_STATUS:
            raise MissingFileError(f"The sandbox has no file {path!s:.200}.")
        if code:
            why = str(errors).strip() or "it is not a plain file"
            raise SandboxFileError(f"The sandbox cannot read {path!s:.200}: {why}")
        return bytes(content.data)

    @property
    def shell(self) -> Callable[[str], Awaitable[str]]:
        """A tool for `reply_with_tools`, with which the model runs commands here."""

        async def shell(command: str) -> str:
            """Runs a shell command, and returns its output.

            Args:
                command: The command. Files last from one command to the next.
            """
            output = Output(_SHELL_OUTPUT_BYTES)
            seconds = 0.9 * self.spec.timeout  # A tool is cancelled at the whole of it.
            code, timed_out = await self.communicate(str(command), [output], seconds)
            ending = f"[killed after {seconds:g} s]" if timed_out else f"[exit code {code}]"
            return f"{output}\n{ending}".lstrip("\n") if code or not output.data else str(output)

        return shell

    async def allow(self, url: str) -> None:
        """Lets programs inside reach a URL on the worker's loopback, and the paths below it."""
        parts = urllib.parse.urlsplit(url)
        if parts.scheme != "http" or parts.hostname not in LOOPBACK_NAMES:
            raise SandboxError(f"A sandbox has no network, so it cannot reach {parts.hostname}.")
        port = parts.port or 80
        is_new = port not in self._routes
        self._routes.setdefault(port, set()).add(parts.path)
        if not is_new or self.spec.kind == "none":
            return
        listener = await self._inner_socket()
        try:
            listener.bind((_LOOPBACK, port))
        except OSError as error:
            listener.close()
            raise SandboxError(f"The sandbox's port {port} is taken: {error.strerror}") from None
        self._serve(listener, functools.partial(pass_out, port, self._routes[port]))

    async def expose(self, port: int) -> int:
        """Returns a port of the worker's loopback that leads to this port inside."""
        listener = socket.create_server((_LOOPBACK, 0))
        self._serve(listener, functools.partial(pass_in, port, self._inner_socket))
        return listener.getsockname()[1]

    async def start(
        self, command: Command, env: Mapping[str, str] | None = None, streams: int = 1
    ) -> SandboxProcess:
        """Starts a command. With two `streams`, standard error has a pipe of its own."""
        words = _encoded(command) if isinstance(command, str) else list(map(_encoded, command))
        variables = {**self.variables, **(env or {})}
        request = {"command": words, "env": {name: str(variables[name]) for name in variables}}
        theirs, stdin = os.pipe()
        outputs, writers = map(list, zip(*(os.pipe() for _ in range(streams)), strict=True))
        for descriptor in (theirs, *writers):
            os.fchmod(descriptor, 0o666)  # Or another user could not open /dev/stdout.
        try:
            channel = await self._request(request, [theirs, writers[0], writers[-1]])
        except BaseException:
            _close_all([stdin, *outputs])
            raise
        finally:
            _close_all([theirs, *writers])
        for descriptor in (stdin, *outputs):
            os.set_blocking(descriptor, False)
        process = SandboxProcess(channel, stdin, outputs)
        self._processes.add(process)
        return process

    async def communicate(
        self,
        command: Command,
        outputs: Sequence[Output],
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        input: bytes = b"",
    ) -> tuple[int, bool]:
        """Runs a command to its end. Returns its exit code, and whether it ran out of time."""
        process = await self.start(command, env, len(outputs))

        async def feed() -> None:
            await process.write(input)
            process.close_input()

        async def collect(stream: int) -> None:
            async for chunk in process.chunks(stream):
                outputs[stream].add(chunk)

        tasks = [asyncio.create_task(work) for work in (feed(), *map(collect, range(len(outputs))))]
        try:
            return await self._finish(process, timeout)
        finally:
            if process.exit_code is None:
                process.signal(signal.SIGKILL)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            # A background program may keep a pipe open, so only what is in it now is read.
            for pipe, output in zip(process.outputs, outputs, strict=True):
                output.add(_read_now(pipe, 2**20) or b"")
            if all(_read_now(pipe) == b"" for pipe in process.outputs):
                self._processes.discard(process)
                process.close()

    def kill(self) -> None:
        """Ends all that runs in it. It does not wait, and any thread may call it."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self.kill()
        self._processes.clear()
        for _, task in self._relays:
            task.cancel()
        await asyncio.gather(*(task for _, task in self._relays), return_exceptions=True)
        for listener, _ in self._relays:
            listener.close()

    async def _finish(self, process: SandboxProcess, timeout: float | None) -> tuple[int, bool]:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(process.wait(), timeout), False
        process.signal(signal.SIGKILL)
        try:
            return await asyncio.wait_for(process.wait(), _KILL_SECONDS), True
        except TimeoutError:
            self.kill()
            return 128 + signal.SIGKILL, True

    def _serve(self, listener: socket.socket, handle: Callable[..., Any]) -> None:
        listener.listen()
        listener.setblocking(False)
        self._relays.append((listener, asyncio.create_task(accept_all(listener, handle))))

    async def _inner_socket(self) -> socket.socket:
        loop = asyncio.get_running_loop()
        descriptors: list[int] = []
        with await self._request({}, []) as channel, contextlib.suppress(OSError):
            await _until(channel.fileno(), loop.add_reader, loop.remove_reader)
            _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
        if not descriptors:
            raise SandboxError("The sandbox has ended.")
        inner = socket.socket(fileno=descriptors[0])
        inner.set_inheritable(False)
        inner.setblocking(False)
        return inner

    async def _request(self, request: dict[str, Any], streams: list[int]) -> socket.socket:
        """Sends the supervisor a request, and returns our end of its channel."""
        body = marshal.dumps(request, 4)
        channel, far = socket.socketpair()
        channel.setblocking(False)
        try:
            with far:
                while not self._send_now([far.fileno(), *streams]):
                    await asyncio.sleep(0.01)
            await asyncio.get_running_loop().sock_sendall(channel, len(body).to_bytes(4) + body)
        except BaseException as error:
            channel.close()
            if isinstance(error, OSError):
                raise SandboxError("The sandbox has ended.") from None
            raise
        return channel

    def _send_now(self, descriptors: list[int]) -> bool:
        with contextlib.suppress(BlockingIOError):
            return bool(socket.send_fds(self._control, [b"?"], descriptors))
        return False


def _encoded(text: str | bytes | os.PathLike[str]) -> bytes:
    return text if isinstance(text, bytes) else os.fspath(text).encode(errors="replace")


def _read_now(pipe: int, size: int = _CHUNK_BYTES) -> bytes | None:
    """Returns what a pipe holds: b"" at its end, and None if it is empty for now."""
    with contextlib.suppress(BlockingIOError):
        return os.read(pipe, size)
    return None


def _close_process(channel: socket.socket, stdin: list[int], outputs: list[int]) -> None:
    channel.close()
    _close_all(stdin)
    _close_all(outputs)


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


async def _until(descriptor: int, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
    """Waits until a descriptor is ready, given the event loop's two methods for that."""
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)
