"""Copies metrics and sample replies to Weights & Biases and TensorBoard.

Each tracker runs on a thread of its own, so that it can neither slow a run nor stop it.
"""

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
from slicerl.config.settings import as_record
from slicerl.monitor.metrics import episode_record
from slicerl.monitor.progress import is_sample_due
from slicerl.monitor.text import (
    credited_transcripts,
    escape_controls,
    format_values,
    message_text,
    speaker,
    truncate_middle,
)
from slicerl.redaction import redacted
from slicerl.rundir.history import incarnation_folder, incarnations
from slicerl.rundir.records import Record, read_record
from slicerl.types import Episode, Group, Message

_COLUMNS = ("problem", "prompt", "reply", "answer", "reward", "parts", "advantage", "finish", "row")
_MAX_CELL_CHARACTERS = 8000
_MAX_SAMPLE_GROUPS = 8
_UPLOAD_SECONDS = 30.0
_CLOSING_SECONDS = 60.0

log = logging.getLogger(__name__)

type _Table = list[list[str | float | None]]
"""A row for each sample, and in it a cell for each of _COLUMNS."""


@dataclass(frozen=True)
class _Entry:
    """One item in a tracker's queue: the numbers or the tables of a step or an evaluation."""

    incarnation: int
    step: int
    numbers: dict[str, float] = field(default_factory=dict)
    tables: dict[str, _Table] = field(default_factory=dict)
    time: float = field(default_factory=time.time)


type _Tracker = Callable[[Config, Iterator[_Entry]], None]


class Trackers:
    """The trackers that the config turns on. They run while this context is open."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._incarnation = 0
        self._queues: dict[str, queue.SimpleQueue[_Entry | None]] = {}
        self._threads: list[threading.Thread] = []
        if config.trackers.wandb_project:
            self._add("Weights & Biases", _log_to_wandb)
        if config.trackers.tensorboard:
            self._add("TensorBoard", _log_to_tensorboard)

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
        self._send(_Entry(self._incarnation, metrics["step"], _numbers("train", metrics)))

    def samples(self, step: int, groups: Sequence[Group]) -> None:
        """Sends the step's best and worst replies, if they are due. Call it after `step`."""
        if self._queues and is_sample_due(self._config, step):
            tables = {"train/samples": _table(_best_and_worst(groups))}
            self._send(_Entry(self._incarnation, step, tables=tables))

    def evaluation(self, record: Record) -> None:
        entry = _Entry(record["incarnation"], record["version"], _numbers("eval", record["scores"]))
        for name, scores in record.get("sets", {}).items():
            entry.numbers.update(_numbers(f"eval/{name}", scores))
        if self._queues and self._config.trackers.samples_every and record.get("examples"):
            entry.tables["eval/samples"] = _table(record["examples"])
        self._send(entry)

    def _send(self, entry: _Entry | None) -> None:
        for waiting in list(self._queues.values()):
            waiting.put(entry)

    def _serve(self, name: str, tracker: _Tracker) -> None:
        try:
            tracker(self._config, iter(self._queues[name].get, None))
        except Exception as error:
            del self._queues[name]
            log.warning("%s failed, and the run goes on without it: %s", name, error)


def _best_and_worst(groups: Sequence[Group]) -> list[Record]:
    """Returns the best and the worst episode of the first groups, or one if they are equal."""
    samples = []
    for group in groups[:_MAX_SAMPLE_GROUPS]:
        chosen = group.episodes[:1]
        if graded := [episode for episode in group.episodes if episode.reward is not None]:
            best = max(graded, key=_reward)
            worst = min(graded, key=_reward)
            chosen = (best,) if best is worst else (best, worst)
        samples += [episode_record(group.ticket.problem, episode) for episode in chosen]
    return samples


def _reward(episode: Episode) -> float:
    return episode.reward or 0.0


def _numbers(prefix: str, record: Record) -> dict[str, float]:
    found = {}
    for name, value in record.items():
        if name not in ("step", "time") and isinstance(value, int | float):
            found[f"{prefix}/{name}"] = float(value)
    return found


def _table(samples: Sequence[Record]) -> _Table:
    rows = []
    for sample in map(redacted, samples):
        messages = sample["messages"]
        roles = [message.get("role") for message in messages]
        first_reply = roles.index("assistant") if "assistant" in roles else len(roles)
        messages = credited_transcripts(sample)[0]
        cells = sample | {
            "prompt": _conversation(messages[:first_reply]),
            "reply": _conversation(messages[first_reply:], has_credit="replies" in sample),
            "parts": format_values(sample["metrics"]),
        }
        rows.append([_cell(cells[name]) for name in _COLUMNS])
    return rows


def _conversation(messages: Sequence[Message], has_credit: bool = False) -> str:
    if len(messages) == 1 and not has_credit:
        return message_text(messages[0])
    return "\n".join(f"{speaker(message)}: {message_text(message)}" for message in messages)


def _cell(value: str | float | None) -> str | float | None:
    if not isinstance(value, str):
        return value
    return escape_controls(truncate_middle(value, _MAX_CELL_CHARACTERS))


def _log_to_tensorboard(config: Config, entries: Iterator[_Entry]) -> None:
    """Writes events to the run directory, a file for each batch, since buckets cannot append."""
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


def _as_text_tensor(rows: _Table) -> object:
    """Returns a matrix of text, which TensorBoard draws as a table. <pre> turns off Markdown."""
    from tensorboardX.proto.tensor_pb2 import TensorProto

    tensor = TensorProto(dtype="DT_STRING")
    tensor.tensor_shape.dim.add(size=len(rows) + 1)
    tensor.tensor_shape.dim.add(size=len(_COLUMNS))
    for cell in chain(_COLUMNS, *rows):
        text = html.escape("" if cell is None else str(cell))
        tensor.string_val.append(f"<pre>{text}</pre>".encode())
    return tensor


def _log_to_wandb(config: Config, entries: Iterator[_Entry]) -> None:
    """Logs to Weights & Biases, as one run across restarts."""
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
        config=as_record(config),
        dir=config.run_dir if storage.is_local(config.run_dir) else None,
        # W&B's own metadata has the command line and git's remote URL, with any secrets in them.
        settings=wandb.Settings(silent=True, console="off", x_disable_meta=True, disable_git=True),
    ) as run:
        # W&B's own step counter cannot go back, as ours does in a rollback.
        run.define_metric("*", step_metric="step")
        for entry in entries:
            logged = {"step": entry.step, **entry.numbers}
            for name, rows in entry.tables.items():
                logged[name] = wandb.Table(columns=list(_COLUMNS), data=rows)
            run.log(logged)
