"""Environments that misbehave. Child processes import this module, so it imports little."""

import asyncio
import contextlib
import ctypes
import multiprocessing
import os
import re
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.random  # The fork server then holds its generator.

from slicerl import Problem

HI = [{"role": "user", "content": "hi"}]
# A child, and a grandchild that has a session of its own and whose parent has gone.
PROGRAMS = "echo $$ >> {0}; (setsid sleep 600 & echo $! >> {0}); exec sleep 600"


@dataclass
class Plays:
    """Plays each episode with the function that its first reply names, and logs that it did."""

    folder: Path

    def problems(self, split):
        return [Problem("p", HI)] * (split == "train")

    async def play(self, problem, policy):
        note(self.folder / "played", os.getpid())
        name = await policy.reply(HI)
        return await globals()[name.replace(" ", "_")](self.folder, policy)


class SharingPlays(Plays):
    shared_process = True


class StuckScoring(Plays):
    async def score_group(self, problem, outcomes, run):
        await with_programs(self.folder, None)


@dataclass
class Blocking:
    """Asks for a reply with a blocking client, in `play` itself."""

    folder: Path
    together: int = 1
    """Each episode blocks until so many have had their reply."""

    def problems(self, split):
        return [Problem("p", HI)] * (split == "train")

    async def play(self, problem, policy):
        import urllib.request

        note(self.folder / "played", os.getpid())
        body = b'{"messages": [{"role": "user", "content": "hi"}]}'
        urllib.request.urlopen(f"{policy.base_url}/chat/completions", body).read()
        note(self.folder / "answered", os.getpid())
        while len(noted(self.folder / "answered")) < self.together:
            time.sleep(0.5)
        return policy.sampled_tokens


@dataclass
class Judge:
    """An async grader whose reward is the number of calls that it has had in its process."""

    calls: int = 0

    async def __call__(self, response, answer):
        self.calls += 1
        return self.calls + 100 * os.getpid()


def note(file, value):
    with open(file, "a") as lines:
        lines.write(f"{value}\n")


def noted(file):
    return [int(line) for line in file.read_text().split()] if file.exists() else []


def start_programs(folder):
    before = len(noted(folder / "programs"))
    program = subprocess.Popen(PROGRAMS.format(folder / "programs"), shell=True)
    while len(noted(folder / "programs")) < before + 2:
        time.sleep(0.01)
    return program


async def prompt(folder, policy):
    await asyncio.sleep(0.01)
    return 1


async def pid(folder, policy):
    return os.getpid()


async def waiting(folder, policy):
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0)
        (folder / "cleaned up").touch()


async def deaf(folder, policy):
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)


async def sleeping(folder, policy):
    time.sleep(1000)


async def waking(folder, policy):
    time.sleep(2)
    (folder / "went on").touch()


async def spinning(folder, policy):
    async def spin():
        while True:
            pass

    await asyncio.gather(spin())


async def backtracking(folder, policy):
    re.match(r"(a+)+b", "a" * 99)


async def with_programs(folder, policy):
    start_programs(folder).wait()


async def with_programs_in_a_thread(folder, policy):
    await asyncio.to_thread(lambda: start_programs(folder).wait())


async def with_system(folder, policy):
    assert os.system("exit 3") == 3 << 8
    await asyncio.to_thread(os.system, PROGRAMS.format(folder / "programs"))


async def with_multiprocessing(folder, policy):
    def work():
        note(folder / "programs", os.getpid())
        note(folder / "programs", os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600"))
        time.sleep(600)

    multiprocessing.get_context("fork").Process(target=work).start()
    await asyncio.Event().wait()


async def with_thread(folder, policy):
    note(folder / "programs", os.getpid())
    await asyncio.to_thread(time.sleep, 1000)


async def leaving_programs(folder, policy):
    start_programs(folder)
    return 1


async def leaving_a_thread(folder, policy):
    note(folder / "programs", os.getpid())
    threading.Thread(target=time.sleep, args=[1000]).start()
    return 1


async def exiting(folder, policy):
    start_programs(folder)
    os._exit(3)


async def segfaulting(folder, policy):
    import faulthandler
    import resource

    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


async def raising(folder, policy):
    raise KeyError("typo")


async def talking(folder, policy):
    import logging

    print("printed")
    logging.getLogger("mine").warning("logged")
    return np.random.random()
