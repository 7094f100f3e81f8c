"""Opens sandboxes, and keeps track of those of one episode, so that they end with it."""

import contextlib
import dataclasses
import socket
from collections.abc import AsyncIterator

from slicerl.sandbox.box import Sandbox
from slicerl.sandbox.local import in_bubblewrap, unprotected
from slicerl.sandbox.spec import NoSandboxError, SandboxError, SandboxSpec


class Sandboxes:
    """The sandboxes of one episode."""

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec
        self._open: set[Sandbox] = set()
        self._is_over = False

    @contextlib.asynccontextmanager
    async def open(self, image: str | None = None, **changes: object) -> AsyncIterator[Sandbox]:
        """Yields a new sandbox, which has no way out. `changes` are to fields of its spec."""
        spec = dataclasses.replace(self.spec, **changes)  # type: ignore[arg-type]
        spec = _with_image(spec, image)
        async with contextlib.AsyncExitStack() as stack:
            try:
                control = await stack.enter_async_context(_start(spec))
            except OSError as error:  # Other episodes may have used up the host for now.
                raise SandboxError(f"No sandbox could be started: {error}") from None
            box = Sandbox(spec, control)
            self._open.add(box)
            try:
                if self._is_over:
                    raise SandboxError("The episode is over.")
                yield box
            finally:
                self._open.discard(box)
                await box.close()

    def kill(self) -> None:
        """Ends those that are open, and refuses later ones. Any thread may call it."""
        self._is_over = True
        for box in list(self._open):
            box.kill()


def _with_image(spec: SandboxSpec, image: str | None) -> SandboxSpec:
    if image is None:
        return spec
    if not isinstance(image, str) or not image.strip():
        raise NoSandboxError(f"The image is {image!r:.60}.", 'Give a name, as in "python:3.12".')
    if not spec.allows_images:
        cause = f"The task asks for the image {image}, but env.sandbox is local."
        raise NoSandboxError(cause, "Set env.sandbox to auto or container.")
    return dataclasses.replace(spec, kind="container", image=image)


def _start(spec: SandboxSpec) -> contextlib.AbstractAsyncContextManager[socket.socket]:
    if spec.kind == "container":
        from slicerl.sandbox.container import in_container  # The SDK is slow to import.

        return in_container(spec)
    return unprotected(spec) if spec.kind == "none" else in_bubblewrap(spec)
