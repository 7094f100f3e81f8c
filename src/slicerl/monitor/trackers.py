"""Copies metrics and sample replies to Weights & Biases and TensorBoard."""

import html
import logging
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

from slicerl import storage
from slicerl.config import Config
from slicerl.config.settings import as_plain
from slicerl.monitor.samples import extremes, is_due
from slicerl.monitor.text import harmless, named_numbers, said, shortened, speaker
from slicerl.rundir.history import incarnation_folder, incarnations
from slicerl.rundir.records import Record, read_record
from slicerl.types import Group, Message

# Part: What a tracker is given: the numbers of a step, or a table of its samples.

COLUMNS = ("problem", "prompt", "reply", "answer", "reward", "parts", "advantage", "finish", "row")
_LONGEST_TEXT = 8000

type Table = list[list[str | float | None]]
"""A row for each sample, and in it a cell for each of COLUMNS."""


@dataclass(frozen=True)
class Entry:
    incarnation: int
    step: int
    numbers: dict[str, float] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    time: float = field(default_factory=time.time)


def numbers(prefix: str, record: Record) -> dict[str, float]:
    found = {}
    for name, value in record.items():
        if name not in ("step", "time") and isinstance(value, int | float):
            found[f"{prefix}/{name}"] = float(value)
    return found


def table(samples: Sequence[Record]) -> Table:
    rows = []
    for sample in samples:
        messages = sample["messages"]
        roles = [message.get("role") for message in messages]
        first_reply = roles.index("assistant") if "assistant" in roles else len(roles)
        cells = sample | {
            "prompt": _conversation(messages[:first_reply]),
            "reply": _conversation(messages[first_reply:]),
            "parts": named_numbers(sample["metrics"]),
        }
        rows.append([_cell(cells[name]) for name in COLUMNS])
    return rows


def _conversation(messages: Sequence[Message]) -> str:
    if len(messages) == 1:
        return said(messages[0])
    return "\n".join(f"{speaker(message)}: {said(message)}" for message in messages)


def _cell(value: str | float | None) -> str | float | None:
    return harmless(shortened(value, _LONGEST_TEXT)) if isinstance(value, str) else value


# Part: TensorBoard's event files, in the run directory.

_UPLOAD_SECONDS = 30.0


def to_tensorboard(config: Config, entries: Iterator[Entry]) -> None:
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
        for name, rows in entry.tables.items():
            text = summary.value.add(tag=name, tensor=_as_text_tensor(rows))
            text.metadata.plugin_data.plugin_name = "text"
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


def _as_text_tensor(rows: Table) -> object:
    """The text tab draws a matrix as a table. It reads a cell as Markdown, unless it is a <pre>."""
    from tensorboardX.proto.tensor_pb2 import TensorProto

    tensor = TensorProto(dtype="DT_STRING")
    tensor.tensor_shape.dim.add(size=len(rows) + 1)
    tensor.tensor_shape.dim.add(size=len(COLUMNS))
    for cell in chain(COLUMNS, *rows):
        text = html.escape("" if cell is None else str(cell))
        tensor.string_val.append(f"<pre>{text}</pre>".encode())
    return tensor


# Part: Weights & Biases, as one run across restarts.


def to_wandb(config: Config, entries: Iterator[Entry]) -> None:
    import wandb

    # The run's first claim is random and never changes, so every restart finds the same id in it.
    first = incarnation_folder(config.run_dir, incarnations(config.run_dir)[0])
    claim = read_record(f"{first}/claim.json")
    entity, _, project = (config.trackers.wandb_project or "").rpartition("/")
    with wandb.init(
        entity=entity or None,
        project=project,
        id=claim["token"][:16],
        name=config.trackers.wandb_name or config.run_dir.rpartition("/")[2],
        group=config.trackers.wandb_group,
        tags=config.trackers.wandb_tags or None,
        resume="allow",
        config=as_plain(config),
        dir=config.run_dir if storage.is_local(config.run_dir) else None,
        settings=wandb.Settings(silent=True, console="off"),
    ) as run:
        # Its own step counter cannot go back, and a rollback does.
        run.define_metric("*", step_metric="step")
        for entry in entries:
            logged = {"step": entry.step, **entry.numbers}
            for name, rows in entry.tables.items():
                logged[name] = wandb.Table(columns=list(COLUMNS), data=rows)
            run.log(logged)


# Part: Runs each tracker on a thread of its own, where it can neither slow a run nor stop it.

_CLOSING_SECONDS = 60.0

log = logging.getLogger(__name__)

type _Tracker = Callable[[Config, Iterator[Entry]], None]


class Trackers:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._incarnation = 0
        self._queues: dict[str, queue.SimpleQueue[Entry | None]] = {}
        self._threads: list[threading.Thread] = []
        if config.trackers.wandb_project:
            self._add("Weights & Biases", to_wandb)
        if config.trackers.tensorboard:
            self._add("TensorBoard", to_tensorboard)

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
        self._incarnation = metrics["incarnation"]
        self._send(Entry(self._incarnation, metrics["step"], numbers("train", metrics)))

    def samples(self, step: int, groups: Sequence[Group]) -> None:
        """Call it after `step`."""
        if self._queues and is_due(self._config, step):
            tables = {"train/samples": table(extremes(groups))}
            self._send(Entry(self._incarnation, step, tables=tables))

    def evaluation(self, record: Record) -> None:
        entry = Entry(record["incarnation"], record["version"], numbers("eval", record["scores"]))
        for name, scores in record.get("sets", {}).items():
            entry.numbers.update(numbers(f"eval/{name}", scores))
        if self._queues and self._config.trackers.samples_every and record.get("examples"):
            entry.tables["eval/samples"] = table(record["examples"])
        self._send(entry)

    def _send(self, entry: Entry | None) -> None:
        for waiting in list(self._queues.values()):
            waiting.put(entry)

    def _serve(self, name: str, tracker: _Tracker) -> None:
        try:
            tracker(self._config, iter(self._queues[name].get, None))
        except Exception as error:
            del self._queues[name]
            log.warning("%s failed, and the run goes on without it: %s", name, error)


__all__ = ["Trackers"]
