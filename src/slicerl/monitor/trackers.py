"""Copies metrics to Weights & Biases and TensorBoard. Each has a thread of its own, so neither can stop training."""

import logging
import queue
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

from slicerl import storage
from slicerl.config import Config
from slicerl.config.settings import as_plain
from slicerl.rundir.history import incarnation_folder, incarnations
from slicerl.rundir.records import Record, read_record

type Entry = tuple[int, dict[str, float]]
type Tracker = Callable[[Config, Iterator[Entry]], None]

_CLOSING_SECONDS = 60.0
_UPLOAD_SECONDS = 30.0

log = logging.getLogger(__name__)


class Trackers:
    def __init__(self, config: Config) -> None:
        self._config = config
        wanted = {"Weights & Biases": _wandb} if config.trackers.wandb_project else {}
        wanted |= {"TensorBoard": _tensorboard} if config.trackers.tensorboard else {}
        self._queues: dict[str, queue.SimpleQueue[Entry | None]] = {
            name: queue.SimpleQueue() for name in wanted
        }
        self._threads = [
            threading.Thread(target=self._serve, args=item, daemon=True) for item in wanted.items()
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._send(None)
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)

    def step(self, metrics: Record) -> None:
        self._send((metrics["step"], _numbers("train", metrics)))

    def evaluation(self, record: Record) -> None:
        self._send((record["version"], _numbers("eval", record["scores"])))

    def _send(self, entry: Entry | None) -> None:
        for waiting in list(self._queues.values()):
            waiting.put(entry)

    def _serve(self, name: str, tracker: Tracker) -> None:
        try:
            tracker(self._config, iter(self._queues[name].get, None))
        except Exception as error:
            del self._queues[name]
            log.warning("%s failed, and the run goes on without it: %s", name, error)


def _numbers(prefix: str, record: Record) -> dict[str, float]:
    kept = {name: value for name, value in record.items() if name not in ("step", "time")}
    return {
        f"{prefix}/{name}": float(value)
        for name, value in kept.items()
        if isinstance(value, int | float)
    }


def _wandb(config: Config, entries: Iterator[Entry]) -> None:
    import wandb

    # The run's first claim is random and never changes, so every restart finds the same id in it.
    first = read_record(
        f"{incarnation_folder(config.run_dir, incarnations(config.run_dir)[0])}/claim.json"
    )
    entity, _, project = (config.trackers.wandb_project or "").rpartition("/")
    with wandb.init(
        entity=entity or None,
        project=project,
        id=first["token"][:16],
        name=config.run_dir.rpartition("/")[2],
        resume="allow",
        config=as_plain(config),
        dir=config.run_dir if storage.is_local(config.run_dir) else None,
        settings=wandb.Settings(silent=True, console="off"),
    ) as run:
        # Its own step counter cannot go back, and a rollback does.
        run.define_metric("*", step_metric="step")
        for step, numbers in entries:
            run.log({"step": step, **numbers})


def _tensorboard(config: Config, entries: Iterator[Entry]) -> None:
    """Each batch of events is a file of its own, since the run directory may be a bucket, which cannot append."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import masked_crc32c

    def record(**fields: object) -> bytes:
        body = Event(wall_time=time.time(), **fields).SerializeToString()
        size = struct.pack("<Q", len(body))
        return (
            size
            + struct.pack("<I", masked_crc32c(size))
            + body
            + struct.pack("<I", masked_crc32c(body))
        )

    pending: list[bytes] = []
    written_at, expected = time.monotonic(), None

    def write() -> None:
        name = f"events.out.tfevents.{time.time():.6f}.slicerl"
        storage.write(
            f"{config.run_dir}/tensorboard/{name}", record(file_version="brain.Event:2"), *pending
        )
        pending.clear()

    for step, numbers in entries:
        if expected is None or step < expected:  # Tells TensorBoard to drop what was rolled back.
            pending.append(record(step=step, session_log=SessionLog(status=SessionLog.START)))
        expected = step
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        pending.append(record(step=step, summary=Summary(value=values)))
        if time.monotonic() - written_at > _UPLOAD_SECONDS:
            write()
            written_at = time.monotonic()
    if pending:
        write()
