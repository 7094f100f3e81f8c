"""Copies metrics to Weights & Biases and TensorBoard, each on a thread that cannot stop a run."""

import logging
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from slicerl import storage
from slicerl.config import Config
from slicerl.config.settings import as_plain
from slicerl.rundir.history import incarnation_folder, incarnations
from slicerl.rundir.records import Record, read_record

_CLOSING_SECONDS = 60.0
_UPLOAD_SECONDS = 30.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    incarnation: int
    step: int
    numbers: dict[str, float]
    time: float

    @staticmethod
    def of(incarnation: int, step: int, prefix: str, record: Record) -> "_Entry":
        numbers = {}
        for name, value in record.items():
            if name not in ("step", "time") and isinstance(value, int | float):
                numbers[f"{prefix}/{name}"] = float(value)
        return _Entry(incarnation, step, numbers, time.time())


type _Tracker = Callable[[Config, Iterator[_Entry]], None]


class Trackers:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._queues: dict[str, queue.SimpleQueue[_Entry | None]] = {}
        self._threads: list[threading.Thread] = []
        if config.trackers.wandb_project:
            self._add("Weights & Biases", _wandb)
        if config.trackers.tensorboard:
            self._add("TensorBoard", _tensorboard)

    def _add(self, name: str, tracker: _Tracker) -> None:
        self._queues[name] = queue.SimpleQueue()
        thread = threading.Thread(target=self._serve, args=(name, tracker), daemon=True)
        self._threads.append(thread)

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._send(None)
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)

    def step(self, metrics: Record) -> None:
        self._send(_Entry.of(metrics["incarnation"], metrics["step"], "train", metrics))

    def evaluation(self, record: Record) -> None:
        self._send(_Entry.of(record["incarnation"], record["version"], "eval", record["scores"]))

    def _send(self, entry: _Entry | None) -> None:
        for waiting in list(self._queues.values()):
            waiting.put(entry)

    def _serve(self, name: str, tracker: _Tracker) -> None:
        try:
            tracker(self._config, iter(self._queues[name].get, None))
        except Exception as error:
            del self._queues[name]
            log.warning("%s failed, and the run goes on without it: %s", name, error)


def _wandb(config: Config, entries: Iterator[_Entry]) -> None:
    import wandb

    # The run's first claim is random and never changes, so every restart finds the same id in it.
    first = incarnation_folder(config.run_dir, incarnations(config.run_dir)[0])
    claim = read_record(f"{first}/claim.json")
    entity, _, project = (config.trackers.wandb_project or "").rpartition("/")
    with wandb.init(
        entity=entity or None,
        project=project,
        id=claim["token"][:16],
        name=config.run_dir.rpartition("/")[2],
        resume="allow",
        config=as_plain(config),
        dir=config.run_dir if storage.is_local(config.run_dir) else None,
        settings=wandb.Settings(silent=True, console="off"),
    ) as run:
        # Its own step counter cannot go back, and a rollback does.
        run.define_metric("*", step_metric="step")
        for entry in entries:
            run.log({"step": entry.step, **entry.numbers})


def _tensorboard(config: Config, entries: Iterator[_Entry]) -> None:
    """Each batch of events is a file of its own, since a bucket cannot append."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary

    events = []
    incarnation = None
    uploaded_at = time.monotonic()
    for entry in entries:
        if entry.incarnation != incarnation:
            # Tells TensorBoard to drop what was rolled back.
            start = SessionLog(status=SessionLog.START)
            events.append(Event(step=entry.step, wall_time=entry.time, session_log=start))
        incarnation = entry.incarnation
        summary = Summary()
        for name, value in entry.numbers.items():
            summary.value.add(tag=name, simple_value=value)
        events.append(Event(step=entry.step, wall_time=entry.time, summary=summary))
        if time.monotonic() - uploaded_at > _UPLOAD_SECONDS:
            _upload(events, config.run_dir)
            events.clear()
            uploaded_at = time.monotonic()
    if events:
        _upload(events, config.run_dir)


def _upload(events: Sequence[object], run_dir: str) -> None:
    from tensorboardX.event_file_writer import EventsWriter

    with tempfile.TemporaryDirectory() as scratch:
        writer = EventsWriter(f"{scratch}/events")
        for event in events:
            writer.write_event(event)
        writer.close()
        (file,) = Path(scratch).iterdir()
        name = f"events.out.tfevents.{time.time():.6f}.slicerl"
        storage.write(f"{run_dir}/tensorboard/{name}", file.read_bytes())
