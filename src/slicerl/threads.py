"""Work that the process does not wait for when it ends."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background[T](name: str, work: Callable[..., T], *args: object) -> Future[T]:
    """Not an executor, whose threads would hold up an exit during an outage or after Ctrl-C."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
