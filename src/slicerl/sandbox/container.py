"""Starts a supervisor in a container, through the Docker SDK. Podman serves the same API.

The engine must run on this host, since the control socket is mounted into the container. The
supervisor ends when that socket closes, and the engine then removes the container.
"""

import asyncio
import contextlib
import os
import socket
import tempfile
from collections.abc import AsyncIterator
from typing import Any

import docker
from docker.types import Mount

from slicerl.sandbox.spec import (
    NOBODY,
    SHARED_MEMORY_BYTES,
    SUPERVISOR,
    NoSandboxError,
    SandboxError,
    SandboxSpec,
    variables,
)

_START_SECONDS = 60.0
_INSIDE = "/run/slicerl"


@contextlib.asynccontextmanager
async def in_container(spec: SandboxSpec) -> AsyncIterator[socket.socket]:
    """Yields the control socket of a new container. The image is pulled if the host lacks it."""
    async with contextlib.AsyncExitStack() as stack:
        client = await asyncio.to_thread(_connect)
        stack.callback(client.close)
        with (
            tempfile.TemporaryDirectory(prefix="slicerl-") as folder,
            socket.socket(socket.AF_UNIX) as listener,
        ):
            address = os.path.join(folder, "control")
            listener.bind(address)
            os.chmod(address, 0o666)  # Only we can enter its folder.
            listener.listen(1)
            listener.setblocking(False)
            container = await asyncio.to_thread(_start, client, spec, address)
            stack.push_async_callback(asyncio.to_thread, _remove, container)
            loop = asyncio.get_running_loop()
            try:
                async with asyncio.timeout(_START_SECONDS):
                    control = stack.enter_context((await loop.sock_accept(listener))[0])
                    is_ready = bool(await loop.sock_recv(control, 1))
            except TimeoutError:
                is_ready = False
        if not is_ready:
            raise SandboxError(
                f"The container of {spec.image} did not come up. Its engine must run on this "
                "host, and its python3 must be 3.8 or newer."
            )
        yield control


def _connect() -> Any:
    try:
        return docker.from_env()
    except docker.errors.DockerException as error:
        raise NoSandboxError(
            f"A sandbox with an image needs a container engine, and none answers: {error}",
            "Start Docker on every worker, or Podman's service with DOCKER_HOST set to its socket.",
        ) from None


def _start(client: Any, spec: SandboxSpec, address: str) -> Any:
    shown = {f"{_INSIDE}/control": address, f"{_INSIDE}/supervisor.py": SUPERVISOR}
    shown |= {path: path for path in spec.visible_paths()}
    tmpfs = f"rw,exec,nosuid,nodev,size={spec.disk}"
    folders = {"/tmp": tmpfs, spec.folder: f"{tmpfs},uid={NOBODY},gid={NOBODY}"}
    try:
        return client.containers.run(
            spec.image,
            entrypoint=["python3", "-I", "-S", f"{_INSIDE}/supervisor.py"],
            command=[f"{_INSIDE}/control", spec.supervisor_settings()],
            detach=True,
            auto_remove=True,
            working_dir=spec.folder,
            environment=variables(),
            use_config_proxy=False,  # A proxy's address may hold a password.
            user=f"{NOBODY}:{NOBODY}",
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            network_mode="none",
            read_only=True,
            mounts=[Mount(to, path, "bind", read_only=True) for to, path in shown.items()],
            tmpfs=folders,
            shm_size=SHARED_MEMORY_BYTES,
            # Here the files count as memory too.
            mem_limit=spec.memory + spec.disk,
            memswap_limit=spec.memory + spec.disk,
            pids_limit=spec.processes,
        )
    except docker.errors.APIError as error:
        cause = f"No container of {spec.image} could be started: {error.explanation}"
        if error.is_server_error():
            raise SandboxError(cause) from None
        remedy = "Name an image that every worker can pull, with python3 on its PATH."
        raise NoSandboxError(cause, remedy) from None
    except OSError as error:
        raise SandboxError(f"The container engine did not answer: {error}") from None


def _remove(container: Any) -> None:
    with contextlib.suppress(OSError):  # The SDK's errors too: the engine may have removed it.
        container.remove(force=True, v=True)
