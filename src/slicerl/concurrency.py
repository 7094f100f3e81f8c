"""Runs coroutines and threads side by side, with plain errors rather than exception groups."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


def run_blocking[T](main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but it also works where a loop is running already, as in a notebook."""
    if not _is_loop_running():
        return asyncio.run(main)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, main).result()


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def until_done[T](main: Coroutine[Any, Any, T], *helpers: Coroutine[Any, Any, Any]) -> T:
    """Runs them all until `main` returns or any one raises, and then cancels the rest."""
    tasks = [asyncio.create_task(work) for work in (main, *helpers)]
    try:
        pending = set(tasks)
        while not tasks[0].done():
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def in_background[T](name: str, work: Callable[..., T], *args: object) -> Future[T]:
    """Calls `work` on a daemon thread, and returns the future of its result.

    An executor's threads would hold up the exit of the process, during an outage or after Ctrl-C.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # It can no longer be cancelled.

    def run() -> None:
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
