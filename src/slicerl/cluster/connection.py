"""Connects the driver to Ray: it attaches to a cluster, or starts a private Ray on this host.

Ray reads its settings when it is imported, so this module imports it only once they are set.
"""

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

from slicerl.cluster.handshake import regain_working_directory
from slicerl.config import Config
from slicerl.devices.backend import environment
from slicerl.errors import AlarmError, InputError

_PRIVATE_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this keeps Ray on 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",  # There is no dashboard to show them.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_JOB_CONFIG_JSON_ENV_VAR": None,  # It names files that only a job's own cluster has.
}
TOKEN = secrets.token_hex(32)
"""The private Ray's token. Ray reads it once in a process, which may train several times."""
_LONGEST_FOLDER = 35
"""A socket's path may have 103 bytes on macOS and 107 on Linux, and Ray's part is up to 68."""
_SUBMIT = "Submit the experiment with `ray job submit --working-dir . -- python EXPERIMENT.py`"
_STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
_SECONDS_TO_SAVE = 60

log = logging.getLogger(__name__)


@contextlib.contextmanager
def connect(config: Config) -> Iterator[None]:
    """Attaches to a cluster or starts a private Ray, as `cluster.mode` says.

    Import `supervisor`, and anything else that imports Ray, inside this block.
    """
    cluster = config.cluster
    attaches = cluster.mode == "attach" or (cluster.mode == "auto" and _is_in_job())
    if cluster.learner_slice and not attaches:
        raise InputError(
            "The experiment names TPU slices, but this is not a Ray job.",
            f"{_SUBMIT}, or set cluster.mode to attach on a node of the cluster.",
        )
    with _attached() if attaches else private_ray():
        from slicerl.cluster import ray_compat

        ray_compat.print_only_workers_output()
        yield


def warn_if_a_stop_cannot_save() -> None:
    """Warns if this is a Ray job that `ray job stop` would kill before it has saved.

    A job's driver inherits the variables of the Ray process that would stop it.
    """
    seconds = os.environ.get(_STOP_WAIT, "3")
    if _is_in_job() and not (seconds.isdecimal() and int(seconds) >= _SECONDS_TO_SAVE):
        log.warning(
            "`ray job stop` would kill this run after %s s, before it has saved. Set %s=600 on "
            "the head node, or in the job's --runtime-env-json.",
            seconds,
            _STOP_WAIT,
        )


def _is_in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextlib.contextmanager
def _attached() -> Iterator[None]:
    import ray

    address = os.environ.get("RAY_ADDRESS", "")
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            if "://" in address:
                cause = (
                    f"RAY_ADDRESS is {address}, but the driver must run on a node of the cluster."
                )
                raise InputError(cause, f"{_SUBMIT}.")
            try:
                ray.init(address="auto", logging_level=logging.ERROR)
            except ConnectionError as error:
                remedy = f"{_SUBMIT}, or set cluster.mode to local to train on this host."
                raise InputError(f"Cannot attach to a Ray cluster: {error}", remedy) from error
            stack.callback(ray.shutdown)
        stack.callback(regain_working_directory)
        yield


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Starts a Ray for this run alone. It listens on loopback, and asks nothing of the network.

    Ray's processes end with this block, or with this process if that is killed.
    """
    token = os.environ.get("RAY_AUTH_TOKEN") or TOKEN
    with (
        environment(_PRIVATE_SETTINGS | {"RAY_AUTH_TOKEN": token}),
        _folder_for_logs() as folder,
        _short_path_to(folder) as scratch,
    ):
        import ray

        from slicerl.cluster import ray_compat

        if ray.is_initialized():
            raise InputError(
                "This process is connected to a Ray already.",
                "Set cluster.mode to attach to use it.",
            )
        ray_compat.stay_on_loopback()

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
            # The script may have other children, such as W&B's, which must live on.
            ours = _processes(ray_compat.pids_started_by_ray())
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
    """Yields a folder for Ray, which is kept only after a failure that its logs might explain."""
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
def _short_path_to(folder: str) -> Iterator[str]:
    """Yields a path to the folder that is short enough for Ray's sockets, by a link if need be."""
    folder = os.path.abspath(folder)
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="slicerl-", dir="/tmp") as short:
        link = Path(short, "ray")
        link.symlink_to(folder)
        yield str(link)


def _processes(pids: list[int]) -> list[psutil.Process]:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    return processes


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []
