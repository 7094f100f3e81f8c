"""Opens sandboxes for tests, and skips those that need one where none can be had."""

import asyncio
import functools
import json
import secrets
import time

import psutil
import pytest

from slicerl.config import Config, EnvConfig
from slicerl.sandbox.opening import Sandboxes
from slicerl.sandbox.spec import NoSandboxError, SandboxError, SandboxSpec


def sandboxes(run_dir="runs/none", **env):
    return Sandboxes(SandboxSpec.of(Config(run_dir=str(run_dir), env=EnvConfig(**env))))


def in_box(use, image=None, **settings):
    """Returns `await use(box)` for a new sandbox with these `env` settings."""

    async def main():
        async with sandboxes(**settings).open(image) as box:
            return await use(box)

    return asyncio.run(main())


def results(*commands, **settings):
    async def use(box):
        return [await box.run(command, timeout=60) for command in commands]

    return in_box(use, **settings)


@functools.cache
def _why_none():
    try:
        (result,) = results("python3 -I -c pass")
    except (NoSandboxError, SandboxError) as error:
        return error.args[0]
    return result.output if result.exit_code else None


def require():
    """Skips the test if bubblewrap is missing, or may not make namespaces."""
    __tracebackhide__ = True  # So that the skip is reported at the test.
    if why := _why_none():
        pytest.skip(f"needs a sandbox: {why}")


def call(tool, command):
    """A reply that calls a tool with a command, in Qwen's form."""
    body = json.dumps({"name": tool, "arguments": {"command": command}})
    return f"<tool_call>\n{body}\n</tool_call>"


def marked_sleep():
    """A command that sleeps long, and that no other process on this host runs."""
    return f"sleep 600.{secrets.randbelow(10**12)}"


def count_running(command):
    return sum(one.info["cmdline"] == command.split() for one in psutil.process_iter(["cmdline"]))


def wait_until_running(command, count):
    deadline = time.monotonic() + 60
    while count_running(command) != count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def escaping(sleep):
    """A command that leaves `sleep` behind in a session of its own, with no parent."""
    return f"(setsid {sleep} > /dev/null 2>&1 &)"
