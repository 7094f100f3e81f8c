"""Joins the Ray that a run trains on. Ray reads its settings on import, so it is imported late."""

import contextlib
import logging
import os
from collections.abc import Iterator

from slicerl.cluster.handshake import regain_working_directory
from slicerl.cluster.local_ray import private_ray
from slicerl.config import Config
from slicerl.errors import InputError

_SUBMIT = "Submit the experiment with `ray job submit --working-dir . -- python EXPERIMENT.py`"
_STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
_SECONDS_TO_SAVE = 60

log = logging.getLogger(__name__)


def warn_if_a_stop_cannot_save() -> None:
    """A job's driver has the variables of the Ray process that would stop it."""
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
def connect(config: Config) -> Iterator[None]:
    """Starts a private Ray or attaches to a cluster. Import `supervisor` inside this block."""
    cluster = config.cluster
    attaches = cluster.mode == "attach" or (cluster.mode == "auto" and _is_in_job())
    if cluster.learner_slice and not attaches:
        raise InputError(
            "The experiment names TPU slices, but this is not a Ray job.",
            f"{_SUBMIT}, or set cluster.mode to attach on a node of the cluster.",
        )
    with _attached() if attaches else private_ray():
        _show_only_processes_output()
        yield


def _show_only_processes_output() -> None:
    """Ray would also print all that libtpu ever logged on any host, which has no process id."""
    from ray._private.worker import global_worker_stdstream_dispatcher

    printers = global_worker_stdstream_dispatcher
    for name, show in list(printers.handlers):
        printers.remove_handler(name)
        printers.add_handler(name, lambda lines, show=show: lines.get("pid") and show(lines))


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
