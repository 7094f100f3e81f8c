"""Gives an episode a thread and an event loop of its own.

A `play` that calls a blocking client would wait for a reply on the very loop that samples it.
"""

import asyncio
import contextlib
import contextvars
import logging
import weakref
from collections.abc import Coroutine
from typing import Any

from slicerl.concurrency import in_background

_blocked_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()

log = logging.getLogger(__name__)


def is_needed(loop: asyncio.AbstractEventLoop) -> bool:
    return loop in _blocked_loops


def use_from_now_on(loop: asyncio.AbstractEventLoop) -> None:
    if not is_needed(loop):
        _blocked_loops.add(loop)
        log.warning(
            "play waits for policy.base_url with a blocking call. Its episode begins again, and "
            "from now on each episode has a thread of its own."
        )


async def run[Result](play: Coroutine[Any, Any, Result]) -> Result:
    """If this is cancelled, so is `play`, as soon as it awaits anything."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(play, context=contextvars.copy_context())

    def work() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([task]))

    ended = in_background("slicerl-episode", work)
    ended.set_running_or_notify_cancel()
    try:
        await asyncio.wrap_future(ended)
    finally:
        with contextlib.suppress(RuntimeError):  # It has ended, and its loop is closed.
            loop.call_soon_threadsafe(task.cancel)
    return task.result()


async def on_loop[Result](
    loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Result]
) -> Result:
    # This raises in a process that `play` forked, which shares our channels to the graders.
    if asyncio.get_running_loop() is loop:
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
