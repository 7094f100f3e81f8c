"""What a sandbox is to be like, and the errors of sandboxes."""

import marshal
import os
from dataclasses import dataclass
from typing import Self

from slicerl.config import Config
from slicerl.errors import GradingError, InputError

SUPERVISOR = os.path.join(os.path.dirname(__file__), "supervisor.py")
NOBODY = 65534
"""The user and group that commands run as, so that none runs as root."""
SHARED_MEMORY_BYTES = 64 * 2**20
UNPROTECTED = "To let the model's code run on the worker unprotected, set env.sandbox to none."


class NoSandboxError(InputError):
    """This host cannot start the sandbox that is asked for."""


class SandboxError(GradingError):
    """A sandbox has ended, or cannot do as it is asked. Uncaught, it costs the episode's grade."""


class SandboxFileError(SandboxError, OSError):
    """A file in a sandbox cannot be read or written."""


class MissingFileError(SandboxFileError, FileNotFoundError):
    """A sandbox has no such file, perhaps because the model removed it."""


@dataclass(frozen=True, kw_only=True)
class SandboxSpec:
    """The kind, the limits and the layout of a sandbox. Sizes are in bytes."""

    kind: str
    """local, container or none."""
    image: str
    memory: int
    disk: int
    processes: int
    timeout: float
    """The seconds for one run of a task's tests, or one call of the shell tool."""
    visible: tuple[str, ...]
    """Paths of the host that it may read besides the system."""
    hidden: tuple[str, ...]
    """Folders of the host that it must not see, even if they lie within the system."""
    allows_images: bool = True
    folder: str = "/sandbox"
    has_writable_root: bool = False
    """Whether it may make folders in /, as tasks that were written for a container do."""

    @classmethod
    def of(cls, config: Config) -> Self:
        env = config.env
        return cls(
            kind="local" if env.sandbox == "auto" else env.sandbox,
            image=env.sandbox_image,
            memory=env.sandbox_memory_mb * 2**20,
            disk=env.sandbox_disk_mb * 2**20,
            processes=env.sandbox_processes,
            timeout=env.grader_timeout,
            visible=tuple(env.sandbox_paths),
            hidden=(config.run_dir,),
            allows_images=env.sandbox != "local",
        )

    def visible_paths(self) -> list[str]:
        """Returns `visible` as absolute paths. Raises NoSandboxError if this host lacks one."""
        paths = [os.path.abspath(os.path.expanduser(path)) for path in self.visible]
        for path in paths:
            if not os.path.exists(path):
                cause = f"env.sandbox_paths names {path}, which does not exist."
                raise NoSandboxError(cause, "Correct it, or install that on every worker.")
        return paths

    def supervisor_settings(self, **more: object) -> str:
        """Returns the supervisor's second argument, in a format that every Python reads."""
        return marshal.dumps({"memory": self.memory, "disk": self.disk, **more}, 4).hex()


def variables(home: str = "/tmp") -> dict[str, str]:
    """Returns the environment variables that every sandbox has."""
    return {
        "HOME": home,
        "TMPDIR": home,
        "USER": "sandbox",
        "LANG": "C.UTF-8",
        # Numerical libraries would start a thread for each core, and run into the limits.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
