"""`Sandbox`, an episode's handle on a running supervisor: commands, files and the way out."""

import asyncio
import contextlib
import marshal
import os
import signal
import socket
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slicerl.sandbox.spec import MissingFileError, SandboxError, SandboxFileError, SandboxSpec

MOST_OUTPUT_BYTES = 2**18
MOST_FILE_BYTES = 2**24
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
        if (excess := len(self.data) - self._most) > 0:
            del self.data[self._most // 2 : self._most // 2 + excess]
            self._left_out += excess

    def __str__(self) -> str:
        gap = b"\n[%d bytes left out]\n" % self._left_out if self._left_out else b""
        middle = self._most // 2
        return (self.data[:middle] + gap + self.data[middle:]).decode(errors="replace")


class Process:
    """A command that has been started. Closing it kills it, if it is still running."""

    def __init__(self, channel: socket.socket, stdin: int, outputs: list[int]) -> None:
        self._channel = channel
        self._stdin: int | None = stdin
        self.outputs = outputs
        """The pipes of standard output and, if it is kept apart, of standard error."""
        self.exit_code: int | None = None
        self._waiting = asyncio.Lock()

    async def write(self, data: bytes) -> None:
        """Writes to its standard input. What it no longer reads is dropped."""
        loop = asyncio.get_running_loop()
        rest = memoryview(data)
        while rest and self._stdin is not None:
            try:
                rest = rest[os.write(self._stdin, rest[:_CHUNK_BYTES]) :]
            except BlockingIOError:
                await _until(self._stdin, loop.add_writer, loop.remove_writer)
            except BrokenPipeError:
                return

    def close_input(self) -> None:
        if self._stdin is not None:
            os.close(self._stdin)
            self._stdin = None

    async def chunks(self, stream: int = 0) -> AsyncIterator[bytes]:
        """Yields what it writes to one of `outputs`, until every writer has closed that."""
        loop = asyncio.get_running_loop()
        while self.outputs:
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

    def release(self) -> list[int]:
        """Kills it if it is running. Returns its output pipes, which the caller must close."""
        self._channel.close()
        self.close_input()
        outputs, self.outputs = self.outputs, []
        return outputs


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
        self._processes: set[Process] = set()
        self._held_pipes: list[int] = []
        """Those that a background program may still write to, which closing them would kill."""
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
        return (await self.read_bytes(path, MOST_FILE_BYTES + 1, whole=True)).decode(
            errors="replace"
        )

    async def read_bytes(self, path: str | os.PathLike[str], size: int, whole: bool) -> bytes:
        """Returns the first `size` bytes of a file. With `whole`, the file must be shorter."""
        content, errors = Output(size), Output(200)
        command = ["sh", "-c", _READ, "sh", os.fspath(path), str(size)]
        code, _ = await self.communicate(command, [content, errors], _FILE_SECONDS)
        if code == _MISSING_STATUS:
            raise MissingFileError(f"The sandbox has no file {path!s:.200}.")
        if code or (whole and len(content.data) == size):
            why = str(errors).strip() or "it is not a plain file" if code else "it is too large"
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
        if parts.scheme != "http" or parts.hostname not in ("127.0.0.1", "localhost"):
            raise SandboxError(f"A sandbox has no network, so it cannot reach {parts.hostname}.")
        port = parts.port or 80
        is_new = port not in self._routes
        self._routes.setdefault(port, set()).add(parts.path)
        if not is_new or self.spec.kind == "none":
            return
        from slicerl.sandbox.relay import relay  # Most sandboxes have no way out.

        loop = asyncio.get_running_loop()
        with await self._request({"port": port}, []) as channel:
            await _until(channel.fileno(), loop.add_reader, loop.remove_reader)
            _, descriptors, _, _ = socket.recv_fds(channel, 1, 1, socket.MSG_CMSG_CLOEXEC)
        if not descriptors:
            raise SandboxError(f"The sandbox cannot listen on its port {port}.")
        listener = socket.socket(fileno=descriptors[0])
        listener.setblocking(False)
        self._relays.append((listener, loop.create_task(relay(listener, port, self._routes[port]))))

    async def start(
        self, command: Command, env: Mapping[str, str] | None = None, streams: int = 1
    ) -> Process:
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
        process = Process(channel, stdin, outputs)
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
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._processes.discard(process)
            # A background program may keep a pipe open, so only what is in it now is read.
            for pipe, output in zip(process.release(), outputs, strict=False):
                output.add(_read_now(pipe, 2**20) or b"")
                if _read_now(pipe) == b"":
                    os.close(pipe)
                else:
                    self._held_pipes.append(pipe)

    def kill(self) -> None:
        """Ends all that runs in it. It does not wait, and any thread may call it."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        self.kill()
        for _, task in self._relays:
            task.cancel()
        # A command that another task waits for gets its error before its pipes are closed.
        await asyncio.gather(
            *(task for _, task in self._relays),
            *(asyncio.wait_for(process.wait(), _KILL_SECONDS) for process in self._processes),
            return_exceptions=True,
        )
        for listener, _ in self._relays:
            listener.close()
        loop = asyncio.get_running_loop()
        for process in self._processes:
            self._held_pipes += process.release()
        for pipe in self._held_pipes:
            loop.remove_reader(pipe)
        _close_all(self._held_pipes)

    async def _finish(self, process: Process, timeout: float | None) -> tuple[int, bool]:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(process.wait(), timeout), False
        process.signal(signal.SIGKILL)
        try:
            return await asyncio.wait_for(process.wait(), _KILL_SECONDS), True
        except TimeoutError:
            self.kill()
            return 128 + signal.SIGKILL, True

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
