"""Runs those scorers of reasoning-gym in a sandbox that evaluate the reply as Python.

Importing the package takes seconds, so a sandbox serves many replies, each in a fork of its own.
It is replaced as soon as a reply leaves a process or a file behind.
"""

import asyncio
import contextlib
import contextvars
import inspect
import os
import pickle
import re
import sys
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from slicerl.errors import GradingError
from slicerl.sandbox.box import Sandbox, SandboxProcess
from slicerl.sandbox.opening import Sandboxes
from slicerl.sandbox.spec import NoSandboxError, SandboxError, SandboxSpec

_EVALUATES = re.compile(r"\b(eval|exec|sympify|parse_expr|parse_latex)\(|\.score_answer\(")
_LOAD_SECONDS = 120.0
_MOST_SCORERS = 8
# The fork reads its request itself, so no reply's code finds another reply in its memory.
_SERVER = """
import ctypes, os, pickle, sys

def request():
    return pickle.loads(bytes.fromhex(open(0, closefd=False).readline()))

def files():
    folders = os.getcwd(), "/tmp", "/dev/shm"
    walked = [(top, names) for folder in folders for top, _, names in os.walk(folder)]
    paths = [os.path.join(top, name) for top, names in walked for name in [".", *names]]
    return [(path, os.lstat(path).st_ctime_ns) for path in paths]

ctypes.CDLL(None).prctl(4, ctypes.c_ulong(0), 0, 0, 0)  # No fork may look into this process.
results, null = os.fdopen(os.dup(1), "w", buffering=1), os.open(os.devnull, os.O_RDWR)
os.dup2(null, 1)
scorer = request()()
os.dup2(null, 2)
before = files()
print("ready", file=results)
while True:
    readable, writable = os.pipe()
    if not os.fork():
        try:
            results.close()
            answer, entry = request()
            os.dup2(null, 0)
            os.write(writable, str(float(scorer.score_answer(answer, entry))).encode())
        except Exception as error:
            os.write(writable, type(error).__name__.encode())
        finally:
            os._exit(0)
    os.close(writable)
    os.wait()
    os.set_blocking(readable, False)
    score = os.read(readable, 64)
    os.close(readable)
    processes = set(filter(str.isdigit, os.listdir("/proc")))
    print(score.hex(), len(processes) == 2 and files() == before, file=results)
"""


def evaluates_replies(kind: type) -> bool:
    """Returns whether a task's scorer may run a reply as code, to judge by its module's source."""
    module = sys.modules[kind.score_answer.__module__]  # type: ignore[attr-defined]
    is_default = module.__name__ == "reasoning_gym.dataset"
    return not is_default and bool(_EVALUATES.search(inspect.getsource(module)))


@dataclass
class _Scorer:
    box: Sandbox
    server: SandboxProcess
    lines: AsyncIterator[bytes]


class SandboxedScorers:
    """The sandboxes that score for one task, on one event loop. They end with that loop."""

    def __init__(self, spec: SandboxSpec, make_task: Callable[[], object]) -> None:
        self._spec = spec
        self._make_task = make_task
        self._places = asyncio.Semaphore(min(os.cpu_count() or 1, _MOST_SCORERS))
        self._idle: list[_Scorer] = []
        self._holders: set[asyncio.Task[None]] = set()

    async def score(self, answer: str, entry: object) -> float:
        """Returns the task's `score_answer`. Raises GradingError if that fails or hangs."""
        async with self._places:
            scorer = self._idle.pop() if self._idle else await self._start()
            is_clean = False
            try:
                async with asyncio.timeout(self._spec.timeout):
                    await scorer.server.write(_line((answer, entry)))
                    said, _, state = (await anext(scorer.lines, b"")).partition(b" ")
                is_clean = state == b"True\n"
            except TimeoutError:
                raise GradingError(f"The scorer timed out after {self._spec.timeout:g} s") from None
            finally:
                if is_clean:
                    self._idle.append(scorer)
                else:
                    scorer.box.kill()
        text = bytes.fromhex(said.decode())
        with contextlib.suppress(ValueError):
            if 0 <= float(text) <= 1:
                return float(text)
        raise GradingError(f"The scorer gave {text.decode(errors='replace') or 'nothing'}")

    async def _start(self) -> _Scorer:
        ready: asyncio.Future[_Scorer] = asyncio.Future()
        # In a context of its own, so that it is no part of the episode that came first.
        holder = asyncio.create_task(self._hold(ready), context=contextvars.Context())
        self._holders.add(holder)
        holder.add_done_callback(self._holders.discard)
        return await ready

    async def _hold(self, ready: asyncio.Future[_Scorer]) -> None:
        package = os.path.dirname(sys.modules["reasoning_gym"].__path__[0])
        packages = (package,) if self._spec.kind == "local" else ()
        try:
            async with Sandboxes(self._spec).open(visible=self._spec.visible + packages) as box:
                command = ["python3", "-c", _SERVER]
                server = await box.start(command, {"PYTHONPATH": "".join(packages)}, streams=2)
                scorer = _Scorer(box, server, server.chunks())
                async with asyncio.timeout(_LOAD_SECONDS):
                    await server.write(_line(self._make_task))
                    if await anext(scorer.lines, b"") != b"ready\n":
                        said = b"".join([chunk async for chunk in server.chunks(1)])[-300:]
                        raise NoSandboxError(
                            f"reasoning-gym does not load in the sandbox: {said.decode().strip()}",
                            "Install it in this Python's environment, or in env.sandbox_image.",
                        )
                if not ready.cancelled():
                    ready.set_result(scorer)
                    await server.wait()
        except Exception as error:
            if not ready.done():
                is_late = isinstance(error, TimeoutError)
                ready.set_exception(SandboxError("The scorer did not load") if is_late else error)


_scorers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, SandboxedScorers]] = (
    weakref.WeakKeyDictionary()
)


def scorers_of_this_loop() -> dict[str, SandboxedScorers]:
    """Returns the running event loop's scorers, by a description of their task."""
    return _scorers.setdefault(asyncio.get_running_loop(), {})


def _line(value: object) -> bytes:
    return pickle.dumps(value).hex().encode() + b"\n"
