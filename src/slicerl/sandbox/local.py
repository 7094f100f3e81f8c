"""Starts a supervisor on this host: under bubblewrap, or for `env.sandbox: none` by itself."""

import asyncio
import contextlib
import contextvars
import errno
import functools
import glob
import importlib.machinery
import importlib.util
import json
import marshal
import os
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

from slicerl.sandbox import seccomp
from slicerl.sandbox.spec import (
    NOBODY,
    SHARED_MEMORY_BYTES,
    SUPERVISOR,
    UNPROTECTED,
    NoSandboxError,
    SandboxSpec,
    variables,
)

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# The rest of /etc may hold credentials, as /etc/pip.conf and /etc/boto.cfg often do.
_OF_ETC = ("alternatives", "ld.so.cache", "localtime", "python3*", "java*", "ssl/certs")
_OF_PYTHON = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
_PYTHON = (sys.executable, "-I", "-S")
_COMPILED = "/etc/supervisor.pyc"
_END_SECONDS = 5.0
_INSTALL = (
    "On every node, install bubblewrap 0.8 or newer: `sudo sh infra/install_sandbox.sh` in "
    "slicerl's checkout does, and so does `apt-get install bubblewrap` from Debian 12 and "
    "Ubuntu 24.04 on."
)
_PERMIT = (
    "bubblewrap must be allowed to make user namespaces and to mount /proc. docs/sandbox.md says "
    "what a container or a Kubernetes pod must allow, and what Ubuntu's AppArmor needs."
)


@contextlib.asynccontextmanager
async def in_bubblewrap(spec: SandboxSpec) -> AsyncIterator[socket.socket]:
    """Yields the control socket of a new sandbox. Raises NoSandboxError if none starts."""
    machine = platform.machine()
    if sys.platform != "linux" or machine not in seccomp.MACHINES:
        cause = f"A local sandbox needs Linux on x86-64 or ARM64, not {sys.platform} on {machine}."
        raise NoSandboxError(cause, f"Run it there. {UNPROTECTED}")
    if (program := shutil.which("bwrap")) is None:
        cause = "The model's code needs a sandbox, and bubblewrap (bwrap) is not installed."
        raise NoSandboxError(cause, f"{_INSTALL} {UNPROTECTED}")
    async with contextlib.AsyncExitStack() as stack:
        with contextlib.ExitStack() as handing_over:
            inherited: list[int] = []

            def hand_over(descriptor: int) -> str:
                inherited.append(descriptor)
                handing_over.callback(os.close, descriptor)
                return str(descriptor)

            control, far = map(stack.enter_context, socket.socketpair())
            address = hand_over(far.detach())
            command = [program, *_isolation(), *_mounts(spec, hand_over)]
            command += ["--seccomp", hand_over(_file_of(seccomp.compiled_filter(machine)))]
            settings = {"processes": spec.processes, "folders": _writable_folders(spec)}
            mapping = None
            if os.geteuid() == 0:
                mapping, far = map(stack.enter_context, socket.socketpair())
                info, block = hand_over(os.dup(far.fileno())), hand_over(far.detach())
                command += ["--info-fd", info, "--userns-block-fd", block]
                for capability in ("CAP_CHOWN", "CAP_SETGID", "CAP_SETUID"):
                    command += ["--cap-add", capability]
                settings["user"] = NOBODY
            command += [*_PYTHON, _COMPILED, address]
            command.append(spec.supervisor_settings(**settings, inherited=inherited))
            env = variables() | {"PATH": _search_path("/usr/local/bin:/usr/bin:/bin")}
            process = await stack.enter_async_context(
                _running(command, control, env=env, pass_fds=inherited)
            )
        if mapping:
            await _map_users(mapping)
        await _until_ready(control, process)
        yield control


@contextlib.asynccontextmanager
async def unprotected(spec: SandboxSpec) -> AsyncIterator[socket.socket]:
    """Yields the control socket of a supervisor that has only a temporary folder to itself."""
    control, far = socket.socketpair()
    with control, far, tempfile.TemporaryDirectory(prefix="slicerl-", delete=False) as home:
        folder = Path(home, "sandbox")
        folder.mkdir()
        command = [*_PYTHON, SUPERVISOR, str(far.fileno()), spec.supervisor_settings(remove=home)]
        env = variables(home) | {"PATH": _search_path(os.environ.get("PATH", os.defpath))}
        options = {"env": env, "cwd": folder, "pass_fds": [far.fileno()]}
        async with _running(command, control, **options) as process:
            far.close()
            await _until_ready(control, process)
            yield control


def _search_path(rest: str) -> str:
    return f"{os.path.dirname(sys.executable)}:{rest}"


def _isolation() -> list[str]:
    return [
        *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--hostname", "sandbox"),
        *("--as-pid-1", "--new-session", "--die-with-parent"),
    ]


def _writable_folders(spec: SandboxSpec) -> list[str]:
    return ["/dev/shm", "/tmp", "/" if spec.has_writable_root else spec.folder]


def _mounts(spec: SandboxSpec, hand_over: Callable[[int], str]) -> list[str]:
    """Returns bubblewrap's options for the file system. Later mounts cover earlier ones."""

    def tmpfs(path: str, size: int = spec.disk, mode: str = "1777") -> list[str]:
        return ["--perms", mode, "--size", str(size), "--tmpfs", path]

    options = tmpfs("/") if spec.has_writable_root else tmpfs(spec.folder, mode="0755")
    options += ["--proc", "/proc", "--dev", "/dev", *tmpfs("/dev/shm", SHARED_MEMORY_BYTES)]
    options += [*tmpfs("/tmp"), "--dir", spec.folder]
    shown = [*_system_paths(), *spec.visible_paths()]
    hidden = _hidden_folders(spec, shown)
    for path in sorted([*shown, *hidden], key=lambda path: path.rstrip("/").count("/")):
        if path in hidden:
            options += ["--tmpfs", path]
        elif path in _SYSTEM and os.path.islink(path):
            options += ["--symlink", os.readlink(path), path]
        else:  # Left to itself, bubblewrap makes parents that only their owner may enter.
            options += ["--dir", os.path.dirname(path), "--ro-bind", path, path]
    user, group = (NOBODY, NOBODY) if os.geteuid() == 0 else (os.getuid(), os.getgid())
    files = {
        "/etc/passwd": f"sandbox:x:{user}:{group}::/tmp:/bin/sh\n",
        "/etc/group": f"sandbox:x:{group}:\n",
        "/etc/hosts": "127.0.0.1 localhost sandbox\n",
    }
    contents = {path: text.encode() for path, text in files.items()}
    for path, content in (contents | {_COMPILED: _compiled_supervisor()}).items():
        options += ["--perms", "0444", "--file", hand_over(_file_of(content)), path]
    for path in [*hidden, "/dev", *([] if spec.has_writable_root else ["/"])]:
        options += ["--remount-ro", path]
    return [*options, "--chdir", spec.folder]


@functools.cache
def _compiled_supervisor() -> bytes:
    """Returns it as a .pyc file, since compiling it would take a tenth of each start."""
    code = importlib.machinery.SourceFileLoader("supervisor", SUPERVISOR).get_code("supervisor")
    return importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code)


@functools.cache
def _system_paths() -> list[str]:
    """Returns the system's programs and libraries, and this Python with its packages."""
    paths = [*_SYSTEM, *(path for name in _OF_ETC for path in glob.glob(f"/etc/{name}"))]
    # A virtual environment may reach its Python through links, as those of uv do.
    prefixes = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
    link = sys.executable
    while os.path.islink(link):
        link = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
        prefixes.add(os.path.dirname(os.path.dirname(link)))
    for prefix in sorted(prefixes - {"/", "/usr", "/usr/local"}):
        paths += [os.path.join(prefix, name) for name in _OF_PYTHON]
    return list(filter(os.path.exists, paths))


def _hidden_folders(spec: SandboxSpec, shown: Sequence[str]) -> list[str]:
    """Returns where the run, the home and the current folder would show within `shown`."""
    hidden = set()
    for secret in map(os.path.realpath, (*spec.hidden, os.path.expanduser("~"), os.curdir)):
        for path in shown if os.path.isdir(secret) else ():
            real = os.path.realpath(path)
            if secret != real and _is_within(secret, [real]) and path not in _SYSTEM[1:]:
                hidden.add(os.path.join(path, os.path.relpath(secret, real)))
    # A system account's home may be such a folder as /usr/sbin.
    needed = [*map(os.path.realpath, _SYSTEM), "/usr/local/bin", "/usr/local/lib", "/usr/share"]
    hidden = {path for path in hidden if not any(_is_within(one, [path]) for one in needed)}
    return sorted(hidden - set(shown))


def _is_within(path: str, folders: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _file_of(data: bytes) -> int:
    descriptor = os.memfd_create("slicerl")
    os.pwrite(descriptor, data, 0)
    return descriptor


async def _map_users(mapping: socket.socket) -> None:
    """Gives root's sandbox a second user, which the supervisor becomes.

    bubblewrap would map only root, which may read every file and has no limit on processes.
    """
    mapping.setblocking(False)
    info = b""
    while not info.rstrip().endswith(b"}"):
        if not (more := await asyncio.get_running_loop().sock_recv(mapping, 4096)):
            return  # bubblewrap has failed, and says why.
        info += more
    pid = json.loads(info)["child-pid"]
    try:
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{pid}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
    except OSError as error:
        raise NoSandboxError(
            f"A sandbox of root's runs as the user {NOBODY}, which failed: {error.strerror}.",
            "Run as another user, or keep the capabilities SETUID, SETGID and SETFCAP. "
            f"{UNPROTECTED}",
        ) from None
    finally:
        mapping.close()  # This lets bubblewrap go on.


@contextlib.asynccontextmanager
async def _running(
    command: list[str], control: socket.socket, **options: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs a supervisor. At the end of the block, it and all that it started are gone."""
    starting = asyncio.create_subprocess_exec(
        *command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        **options,
    )
    # In an empty context it is not tracked as a program of the episode, which is slow to end.
    process = await asyncio.create_task(starting, context=contextvars.Context())
    try:
        yield process
    finally:
        with contextlib.suppress(OSError):
            control.shutdown(socket.SHUT_RDWR)
        try:
            await asyncio.wait_for(process.wait(), _END_SECONDS)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                process.kill()


async def _until_ready(control: socket.socket, process: asyncio.subprocess.Process) -> None:
    control.setblocking(False)
    if await asyncio.get_running_loop().sock_recv(control, 1):
        return
    assert process.stderr is not None
    said = (await process.stderr.read()).decode(errors="replace").strip()[-500:]
    if any(os.strerror(code) in said for code in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE)):
        raise OSError(said)
    remedy = _INSTALL if "Unknown option" in said else _PERMIT
    raise NoSandboxError(
        f"No sandbox can be started on this host: {said}", f"{remedy} {UNPROTECTED}"
    )
