"""What a sandbox does, under bubblewrap and unprotected alike."""

import asyncio
import os
import subprocess
import sys

import pytest

from slicerl import GradingError
from slicerl.sandbox.box import MOST_FILE_BYTES, MOST_OUTPUT_BYTES, CommandResult
from tests.sandbox import boxes


@pytest.fixture(params=["local", "none"])
def kind(request):
    if request.param == "local":
        boxes.require()
    return request.param


def test_commands_and_files(kind):
    async def use(box):
        assert await box.run("echo a; echo b >&2; exit 3") == CommandResult(3, "a\nb\n", False)
        await box.write("deep/er/-é $(x).txt", "héllo\0\n" * 50_000)
        assert await box.read("deep/er/-é $(x).txt") == "héllo\0\n" * 50_000
        assert (await box.run(["wc", "-c"], input="four")).output == "4\n"
        assert (await box.run("echo $A; cat", env={"A": "b"})).output == "b\n"
        assert (await box.run("python -c 'import numpy' && ls")).output == "deep\n"
        assert (await box.run("printf '\\377' > /dev/stderr")).output == "\ufffd"
        assert (await box.run("kill -TERM $$")).exit_code == 143
        both = await asyncio.gather(box.run("mkfifo p; cat p"), box.run(_WRITE_TO_PIPE))
        assert both[0].output == "through\n"

    boxes.in_box(use, sandbox=kind)


_WRITE_TO_PIPE = "until test -p p; do sleep 0.01; done; echo through > p"


def test_what_the_model_can_cause_is_a_result_or_costs_only_the_grade(kind):
    async def use(box):
        for command in ("echo \0", "echo " + "a" * 2**18, ["no-such-program"]):
            result = await box.run(command)
            assert (result.exit_code, "could not be started" in result.output) == (127, True)
        assert (await box.run("echo \ud800")).exit_code == 0
        await box.run(f"mkfifo pipe; mkdir folder; truncate -s {MOST_FILE_BYTES + 1} large")
        with pytest.raises(FileNotFoundError, match="no file missing") as caught:
            await box.read("missing")
        assert isinstance(caught.value, GradingError)
        for path in ("pipe", "folder", "large"):
            with pytest.raises(GradingError, match=path):
                await box.read(path)
        for path in ("pipe", "folder"):
            with pytest.raises(GradingError, match=path):
                await box.write(path, "")
        return box

    box = boxes.in_box(use, sandbox=kind)
    with pytest.raises(GradingError, match="has ended"):
        asyncio.run(box.run("true"))


def test_output_keeps_its_start_and_its_end(kind):
    (result,) = boxes.results("echo first; head -c 3000000 /dev/zero; echo last", sandbox=kind)
    left_out = 3_000_011 - MOST_OUTPUT_BYTES
    assert result.output.replace("\0", "") == f"first\n\n[{left_out} bytes left out]\nlast\n"


def test_a_time_out_ends_what_the_command_started_and_closing_ends_the_rest(kind):
    earlier, own, cancelled = (boxes.marked_sleep() for _ in range(3))

    async def use(box):
        assert (await box.run(f"{earlier} &")).exit_code == 0  # It holds the output open.
        assert await box.run(own, timeout=0.05) == CommandResult(137, "", True)
        running = asyncio.create_task(box.run(f"{boxes.escaping(cancelled)}; {cancelled}"))
        await asyncio.to_thread(boxes.wait_until_running, cancelled, 2)
        running.cancel()
        for command, count in ((cancelled, 0), (own, 0), (earlier, 1)):
            await asyncio.to_thread(boxes.wait_until_running, command, count)
        return (await box.run("pwd")).output.strip()

    folder = boxes.in_box(use, sandbox=kind)
    boxes.wait_until_running(earlier, 0)
    assert kind == "local" or not os.path.exists(folder)


def test_all_in_it_ends_when_its_owner_is_killed(kind):
    sleep = boxes.marked_sleep()
    command = f"{boxes.escaping(sleep)}; {sleep}"
    program = f"""
import asyncio, slicerl
from slicerl.sandbox.opening import Sandboxes, SandboxSpec
async def main():
    config = slicerl.Config(env=slicerl.EnvConfig(sandbox={kind!r}))
    async with Sandboxes(SandboxSpec.of(config)).open() as box:
        await box.run({command!r})
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program]) as owner:
        try:
            boxes.wait_until_running(sleep, 2)
        finally:
            owner.kill()
    boxes.wait_until_running(sleep, 0)
