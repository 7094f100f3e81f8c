"""A Ray of the run's own on this host. It listens on loopback, and asks nothing of the network."""

import contextlib
import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from slicerl.devices.backend import environment
from slicerl.errors import InputError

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


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Ray's processes end with this block, or with this process if it is killed."""
    token = os.environ.get("RAY_AUTH_TOKEN") or TOKEN
    with (
        environment(_SETTINGS | {"RAY_AUTH_TOKEN": token}),
        tempfile.TemporaryDirectory(prefix="slicerl-") as scratch,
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
        earlier = set(psutil.Process().children())
        try:
            with environment(for_ray):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": for_workers},
                    # Ray hands out no devices here. Seeing TPUs, it would ask a metadata address.
                    resources={"TPU": 0},
                )
            yield
        finally:
            family = []
            for process in set(psutil.Process().children()) - earlier:
                family += [process, *_descendants(process)]
            ray.shutdown()
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(family, timeout=1)


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []
