"""A Ray of the run's own on this host. It listens on loopback, and asks nothing of the network."""

import contextlib
import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from slicerl.devices.backend import environment
from slicerl.errors import AlarmError, InputError

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this keeps Ray on 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",  # There is no dashboard to show them.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_JOB_CONFIG_JSON_ENV_VAR": None,  # It names files that only a job's own cluster has.
}
# Ray reads its token once in a process, which may train several times.
TOKEN = secrets.token_hex(32)
# A socket's path may have 103 bytes on macOS and 107 on Linux, and Ray adds up to 68 to its folder.
_LONGEST_FOLDER = 35

log = logging.getLogger(__name__)


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Ray's processes end with this block, or with this process if it is killed."""
    token = os.environ.get("RAY_AUTH_TOKEN") or TOKEN
    with (
        environment(_SETTINGS | {"RAY_AUTH_TOKEN": token}),
        _folder_for_logs() as folder,
        _short_name_of(folder) as scratch,
    ):
        import ray
        from ray._private import ray_constants

        if ray.is_initialized():
            raise InputError(
                "This process is connected to a Ray already.",
                "Set cluster.mode to attach to use it.",
            )
        # In case Ray was imported before the variable was set.
        ray_constants.ENABLE_RAY_CLUSTER = False

        # Ray asks three cloud metadata addresses where it is, unless its home holds this file.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        for_ray = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}
        for_workers = {
            "HOME": str(Path.home()),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        ours: list[psutil.Process] = []
        try:
            with environment(for_ray):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": for_workers},
                    # Ray hands out no devices here. Seeing TPUs, it would ask a metadata address.
                    resources={"TPU": 0},
                    _temp_dir=scratch,
                )
            ours = _started_by_ray()
            yield
        finally:
            family = []
            for process in ours:
                family += [process, *_descendants(process)]
            ray.shutdown()
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(family, timeout=1)


@contextlib.contextmanager
def _folder_for_logs() -> Iterator[str]:
    """It is left behind only by a failure that Ray's logs might explain."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    os.makedirs(parent, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="slicerl-", dir=parent)
    is_kept = False
    try:
        yield folder
    except (InputError, AlarmError):
        raise
    except Exception:
        is_kept = True
        log.info("Ray's logs are in %s.", folder)
        raise
    finally:
        if not is_kept:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _short_name_of(folder: str) -> Iterator[str]:
    """A path to the folder that leaves room for Ray's sockets."""
    folder = os.path.abspath(folder)
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="slicerl-", dir="/tmp") as short:
        link = Path(short, "ray")
        link.symlink_to(folder)
        yield str(link)


def _started_by_ray() -> list[psutil.Process]:
    """By Ray's own list. The script may have children too, such as W&B's, and start them now."""
    from ray._private import worker

    processes = []
    for infos in worker._global_node.all_processes.values():
        for info in infos:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes.append(psutil.Process(info.process.pid))
    return processes


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []
