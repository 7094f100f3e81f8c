import asyncio
import functools
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from slicerl.envs.graders.spec import load_grader
from slicerl.errors import GradingError
from slicerl.rollout.grading import GradingPool
from tests.rollout.scripted import gone


def with_pool(scenario, processes=1, timeout=20):
    async def main():
        pool = GradingPool(processes, timeout)
        try:
            return await scenario(pool)
        finally:
            await pool.close()

    return asyncio.run(main())


def test_a_child_is_reused_and_set_up_like_its_parent(tmp_path, monkeypatch, capfd):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "only_on_the_path.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")

    def look():
        print("noise")
        os.kill(os.getpid(), signal.SIGINT)
        heavy = {"jax", "ray", "transformers"} & sys.modules.keys()
        on_main = threading.current_thread() is threading.main_thread()
        value = __import__("only_on_the_path").VALUE
        return sys.stdin.read(), on_main, os.getcwd(), os.environ["JAX_PLATFORMS"], value, heavy

    async def scenario(pool):
        pid = await pool.run(os.getpid)
        assert await pool.run(look) == ("", True, str(tmp_path), "cpu", 7, set())
        assert await pool.run(bytes.upper, b"a" * 2**22) == b"A" * 2**22
        assert await pool.run(os.getpid) == pid != os.getpid()
        return pid

    assert gone(with_pool(scenario))
    assert tuple(capfd.readouterr()) == ("", "noise\n")


@pytest.mark.parametrize("processes", [0, 1])
def test_an_exception_names_the_users_line(processes):
    def grade():
        return int("seven")

    line = grade.__code__.co_firstlineno + 1

    async def scenario(pool):
        with pytest.raises(
            GradingError, match=rf"grade raised ValueError: .*test_grading.py, line {line}\)"
        ):
            await pool.run(grade)
        with pytest.raises(GradingError, match="SystemExit"):
            await pool.run(sys.exit, 1)
        assert (await pool.run(os.getpid) == os.getpid()) == (processes == 0)

    with_pool(scenario, processes)


def test_crashes_and_unpicklable_values_spoil_only_their_own_call():
    async def scenario(pool):
        with pytest.raises(GradingError, match=r"process died \(exit status 3\)"):
            await pool.run(os._exit, 3)
        with pytest.raises(GradingError, match="cannot be pickled"):
            await pool.run(lambda: threading.Lock())
        with pytest.raises(GradingError, match="cannot be pickled"):
            await pool.run(id, threading.Lock())
        assert await pool.run(abs, -2) == 2

    with_pool(scenario)


def test_more_hangs_than_processes_still_let_later_answers_through():
    async def scenario(pool):
        calls = [pool.run(time.sleep, 60) for _ in range(3)] + [pool.run(abs, -n) for n in range(3)]
        return await asyncio.gather(*calls, return_exceptions=True)

    results = with_pool(scenario, processes=2, timeout=0.4)
    assert [str(error) for error in results[:3]] == ["sleep timed out after 0.4 s"] * 3
    assert results[3:] == [0, 1, 2]


def test_loading_does_not_count_against_the_time_out():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (0.6,)

    assert with_pool(lambda pool: pool.run(repr, SlowToLoad()), timeout=0.4) == "None"


def test_cancelling_kills_the_child_and_its_children(tmp_path):
    def hang():
        sleeper = subprocess.Popen(["sleep", "60"])
        (tmp_path / "draft").write_text(f"{os.getpid()} {sleeper.pid}")
        (tmp_path / "draft").rename(tmp_path / "pids")
        sleeper.wait()

    async def scenario(pool):
        call = asyncio.create_task(pool.run(hang))
        while not (tmp_path / "pids").exists() and not call.done():
            await asyncio.sleep(0.01)
        call.cancel()
        assert await pool.run(abs, -1) == 1
        assert all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split())

    with_pool(scenario)


def test_an_async_grader_runs_in_the_loop_under_the_time_out():
    async def grade(seconds):
        await asyncio.sleep(seconds)
        return os.getpid()

    async def scenario(pool):
        assert await pool.run(grade, 0) == os.getpid()
        with pytest.raises(GradingError, match=r"grade timed out after 0\.05 s"):
            await pool.run(grade, 60)
        with pytest.raises(GradingError, match="grade raised TypeError"):
            await pool.run(grade, "soon")

    with_pool(scenario, timeout=0.05)


def test_closing_fails_running_and_waiting_calls():
    async def scenario(pool):
        await pool.run(abs, 1)
        calls = asyncio.gather(pool.run(time.sleep, 60), pool.run(abs, 1), return_exceptions=True)
        await asyncio.sleep(0.05)
        await pool.close()
        return [type(result) for result in await calls]

    assert with_pool(scenario) == [GradingError, GradingError]


def test_a_child_that_holds_the_gil_dies_with_its_parent(tmp_path):
    # With no `if __name__` guard, the script would start again in a child that imported it.
    (tmp_path / "script.py").write_text(
        "import asyncio, ctypes, os\n"
        "from slicerl.rollout.grading import GradingPool\n"
        "def hang():\n"
        "    print(os.getpid())\n"
        "    ctypes.PyDLL(None).sleep(60)\n"
        "asyncio.run(GradingPool(1, 60).run(hang))\n"
    )
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stderr=subprocess.PIPE
    ) as parent:
        try:
            child = psutil.Process(int(parent.stderr.readline()))
            family = [child, child.parent()]
        finally:
            parent.kill()
    assert all(gone(process.pid) for process in family)


def test_a_slow_import_does_not_count_against_the_time_out(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        f"time.sleep(0 if os.getpid() == {os.getpid()} else 0.6)\n"
        "def grade(response, answer):\n"
        "    return 1\n"
    )
    grade = load_grader(f"{tmp_path}/slow.py:grade")
    assert with_pool(lambda pool: pool.run(grade, "", ""), timeout=0.4) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("processes", [0, 1])
def test_a_forked_copy_of_a_grader_never_answers(processes):
    def grade(number, ending):
        pid = os.fork()
        if pid == 0:
            return ending()
        return number, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    endings = [lambda: "the copy", sys.exit, lambda: sys.exit(3), lambda: 1 / 0]

    async def scenario(pool):
        return [await pool.run(grade, number, ending) for number, ending in enumerate(endings)]

    assert with_pool(scenario, processes) == [(0, 0), (1, 0), (2, 3), (3, 1)]


def test_a_death_is_noticed_while_a_fork_lives_on():
    def grade():
        if os.fork() == 0:
            time.sleep(60)
        os._exit(3)

    with pytest.raises(GradingError, match=r"process died \(exit status 3\)"):
        with_pool(lambda pool: pool.run(grade))


def test_an_async_grader_cannot_cancel_or_hold_up_its_episode():
    async def cancels():
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    async def lingers():
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            await asyncio.sleep(60)

    async def scenario(pool):
        with pytest.raises(GradingError, match="cancels raised CancelledError"):
            await pool.run(cancels)
        with pytest.raises(GradingError, match="lingers timed out"):
            await pool.run(lingers)

    with_pool(scenario, timeout=0.05)


SCRIPT = """
CALLS = []

def count(*_):
    CALLS.append(1)
    return len(CALLS)

class Game:
    def __init__(self):
        self.moves = 0

    def state(self):
        CALLS.append(1)
        return self.moves, len(CALLS)
"""


@pytest.mark.parametrize("module", ["__main__", "__experiment__"])
def test_a_scripts_code_keeps_its_state_while_instances_are_sent_anew(module):
    script = {"__name__": module}
    exec(SCRIPT, script)
    count = script["count"]
    game = script["Game"]()

    async def scenario(pool):
        assert await pool.run(count) == 1
        assert await pool.run(lambda: count()) == 2
        assert await pool.run(functools.partial(count, 0)) == 3
        assert await pool.run(game.state) == (0, 1)
        game.moves = 5
        assert await pool.run(game.state) == (5, 2)
        with pytest.raises(GradingError):
            await pool.run(os._exit, 1)
        assert await pool.run(count) == 1

    with_pool(scenario)
