"""slicerl's sandbox as a runtime of verifiers, for its agents, its tasks' hooks and its tools.

verifiers has a closed list of runtimes, so two of its private functions are wrapped here.
"""

import asyncio
import contextlib
import os
import signal
import sys
import urllib.parse
import uuid
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import verifiers.v1 as vf
from verifiers.v1 import runtimes
from verifiers.v1.errors import SandboxError as VerifiersError
from verifiers.v1.mcp import launch

from slicerl.sandbox.box import LOOPBACK_NAMES, MOST_FILE_BYTES, Output, Sandbox, SandboxProcess
from slicerl.sandbox.opening import Sandboxes
from slicerl.sandbox.spec import NoSandboxError, SandboxFileError

# It only passes calls on to a server that the user has set up, so it needs the network.
_BRIDGE = "verifiers.v1.tasksets.nemo_gym"


@dataclass
class Provider:
    """Where the runtimes of one episode, or the tools that all episodes share, get sandboxes."""

    sandboxes: Sandboxes
    packages: tuple[str, ...]
    """The files and folders of the task's own code, which its tool servers must import."""
    refusals: list[NoSandboxError] = field(default_factory=list)
    """Kept here, since verifiers would take them for the failure of one episode."""


PROVIDER: ContextVar[Provider | None] = ContextVar("provider", default=None)


class SandboxConfig(runtimes.DockerConfig):
    """Chooses the sandbox. It passes for Docker's config, so that a task may ask for isolation."""

    image: str = ""


class _LiveProcess(runtimes.RuntimeProcess):
    def __init__(self, process: SandboxProcess) -> None:
        self._process = process
        self._ending = asyncio.create_task(process.wait())
        self._ending.add_done_callback(lambda task: task.cancelled() or task.exception())
        self.stdout, self.stderr = process.chunks(0), process.chunks(1)

    async def write(self, data: bytes) -> None:
        await self._process.write(data)

    async def wait(self) -> int:
        return await asyncio.shield(self._ending)

    async def poll(self) -> int | None:
        return self._process.exit_code

    async def terminate(self) -> None:
        self._process.signal(signal.SIGTERM)

    async def kill(self) -> None:
        self._process.signal(signal.SIGKILL)


class SandboxRuntime(vf.Runtime):
    """A sandbox that starts when it is first used, so a task that runs nothing needs none."""

    type = "subprocess"
    """verifiers then runs a tool server with this Python, and installs nothing for it."""

    def __init__(self, config: SandboxConfig, name: str | None = None) -> None:
        super().__init__(name)
        self.config = config
        self.info = runtimes.DockerRuntimeInfo(**config.model_dump(), id="/tmp")
        self._provider = PROVIDER.get()
        self._stack = contextlib.AsyncExitStack()
        self._starting = asyncio.Lock()
        self._box: Sandbox | None = None
        self._urls: list[str] = []
        """Those of the worker that it may reach, and has not been told of yet."""
        self._outer_hosts: set[str] = set()

    async def start(self) -> None:
        pass

    async def teardown(self) -> None:
        async with self._starting:
            await self._stack.aclose()

    async def run(self, argv: list[str], env: dict[str, str]) -> runtimes.ProgramResult:
        outputs = Output(MOST_FILE_BYTES), Output()
        box = await self._sandbox()
        code, _ = await box.communicate(_command(argv), outputs, env=self.process_env(env))
        return runtimes.ProgramResult(code, *map(str, outputs))

    async def open_process(self, argv: list[str], env: dict[str, str]) -> _LiveProcess:
        box = await self._sandbox()
        return _LiveProcess(await box.start(_command(argv), self.process_env(env), streams=2))

    async def run_background(self, argv: list[str], env: dict[str, str], log: str) -> None:
        await self.run(["sh", "-c", '"$@" > "$0" 2>&1 &', log, *_command(argv)], env)

    async def prepare_uv_script(self, script: str | bytes, *_: object, **__: object) -> list[str]:
        """There is no network to install from, so a script gets the packages of this Python."""
        path = f"{self.scripts_dir}/{uuid.uuid4().hex}.py"
        await self.write(path, script)
        return ["python3", path]

    async def write(self, path: str, data: str | bytes) -> None:
        async with self._files() as box:
            await box.write(path, data)

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        async with self._files() as box:
            size = box.spec.disk + 1 if max_bytes is None else max_bytes
            return await box.read_bytes(path, size)

    def host_url(self, url: str) -> str:
        self._outer_hosts.add(urllib.parse.urlsplit(url).netloc)
        if urllib.parse.urlsplit(url).hostname in LOOPBACK_NAMES:
            self._urls.append(url)
            if url.endswith("/state"):  # A tool server also fetches its task, from beside it.
                self._urls.append(url.removesuffix("state") + "task")
            if self._box:  # A server that runs in it already may be sent no further command.
                allowing = asyncio.create_task(self._sandbox())
                self._stack.callback(allowing.cancel)
        return url

    async def expose(self, port: int) -> str:
        return f"http://127.0.0.1:{await (await self._sandbox()).expose(port)}"

    async def url_for_worker(self, url: str) -> str:
        """Returns where the worker finds a server that programs inside find at `url`."""
        parts = urllib.parse.urlsplit(url)
        if parts.netloc in self._outer_hosts or parts.hostname not in LOOPBACK_NAMES:
            return url
        return await self.expose(parts.port or 80) + url.partition(parts.netloc)[2]

    @contextlib.asynccontextmanager
    async def _files(self) -> AsyncIterator[Sandbox]:
        try:
            yield await self._sandbox()
        except SandboxFileError as error:
            if isinstance(error, FileNotFoundError):  # Tasks catch either, as runtimes differ.
                raise _MissingError(str(error)) from None
            raise VerifiersError(str(error)) from None

    async def _sandbox(self) -> Sandbox:
        async with self._starting:
            if self.stopped:
                raise VerifiersError("The sandbox has ended.")
            self._box = self._box or await self._open()
            while self._urls:
                await self._box.allow(self._urls.pop())
            return self._box

    async def _open(self) -> Sandbox:
        assert self._provider is not None
        sandboxes, packages = self._provider.sandboxes, self._provider.packages
        opening = sandboxes.open(
            folder=self.config.workdir or "/app",
            has_writable_root=True,
            visible=sandboxes.spec.visible + packages,
        )
        try:
            refuse_image(self.config.image)
            box = await self._stack.enter_async_context(opening)
        except NoSandboxError as error:
            self._provider.refusals.append(error)
            raise
        if packages:
            box.variables["PYTHONPATH"] = os.pathsep.join(map(os.path.dirname, packages))
        return box


class _MissingError(VerifiersError, FileNotFoundError):
    pass


def refuse_image(image: str | None) -> None:
    """Such a task changes the image's own files, which verifiers' own containers allow."""
    if image:
        raise NoSandboxError(
            f"A task of env.task needs the image {image}.",
            "Give its agent a container: set env.task_args.agent.runtime to "
            "{type: docker, allow: []}. The empty list keeps it off the network.",
        )


def is_sandboxed(toolset: Any) -> bool:
    """Returns whether a toolset's server would run on the worker, and so gets a sandbox."""
    config = toolset.config
    is_here = isinstance(config.runtime, runtimes.SubprocessConfig) and not config.url
    return is_here and not type(toolset).__module__.startswith(_BRIDGE)


def _command(argv: list[str]) -> list[str]:
    return ["python3" if argv[0] == sys.executable else argv[0], *argv[1:]]


def _runtime_class(config: Any, others: Any = runtimes._runtime_cls) -> Any:
    return SandboxRuntime if isinstance(config, SandboxConfig) else others(config)


def _serve(toolset: Any, *args: Any, serve: Any = launch._serve, **options: Any) -> Any:
    """Any tool may run what the model wrote, and nothing tells which do."""
    if PROVIDER.get() and is_sandboxed(toolset):
        toolset.config = toolset.config.model_copy(update={"runtime": SandboxConfig()})
    return serve(toolset, *args, **options)


runtimes._runtime_cls = _runtime_class
launch._serve = _serve
