"""Carries the order of problems over a change of the data, the mixture or the step's size.

A checkpoint says how far each lesson has come only as a place in its order, and with which course
that was. After a change, a lesson goes on in the same pass, with the problems that this pass has
not trained on. That follows from the checkpoint alone, so a rollback across a change repeats it.
"""

import copy
import functools
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from slicerl import storage
from slicerl.checkpoints import released, store
from slicerl.checkpoints.changes import first_identity
from slicerl.config import Config
from slicerl.envs.data.fields import as_written
from slicerl.envs.mixture import lessons_of
from slicerl.envs.protocol import Environment
from slicerl.replay.schedule import LessonProgress, Schedule, shuffled
from slicerl.rundir.history import History, readable_sequences
from slicerl.rundir.records import Record, read_record_if_sound, write_listing
from slicerl.types import Problem

type _Key = tuple[str, str]
"""A problem's id without its lesson, and a hash of its content."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Trained:
    """What a lesson had been trained on when it was saved."""

    known: set[_Key]
    """The problems that it had."""
    epoch: int
    """How many passes it had finished."""
    passes: list[set[_Key]]
    """The problems that were trained in the next pass, and in any that had begun after it."""


class Course:
    """What decides the order of a start's problems: its data, its mixture and its step's size."""

    def __init__(self, config: Config, env: Environment, problems: Sequence[Problem]) -> None:
        self._config = config
        self._env = env
        self._problems = problems
        self._lessons = lessons_of(env)
        self._width = config.sampling.prompts_per_step
        self._carried: dict[str, Record] = {}
        """The last state that was carried over, since that may have read many transcripts."""
        self.notes: list[str] = []
        """Where each lesson whose problems have changed goes on, in words."""
        self.offset = 0
        """The schedule's `offset` at the checkpoint that `look_ahead` found."""

    def look_ahead(self) -> None:
        """Sets `offset` and `notes` by the run's newest checkpoint. It only reads."""
        if not storage.exists(f"{self._config.run_dir}/run.json"):
            return
        history = History.open(self._config.run_dir)
        is_allowed = self._config.resume_with_changes or history.run["data"] == self._data
        checkpoint = store.newest(history) if is_allowed else None
        if checkpoint and "schedule" in checkpoint.state:
            self.offset = self._schedule(checkpoint.state["schedule"], checkpoint.step).offset

    def schedule(self, state: Record | None, step: int) -> Schedule:
        """Returns the schedule that goes on from the `state` that was saved after `step` steps."""
        schedule = self._schedule(state, step)
        if self._config.epochs is not None and schedule.offset != self.offset:
            log.warning(
                "The run has gone back to before a change, so its steps will not make exactly "
                "`epochs` passes. Stop it and resume to have them counted again."
            )
        return schedule

    def write_problems(self) -> None:
        """Lists the problems in the run directory, so that a later change can tell them again."""
        url = self._listing_url(self._data)
        if not storage.exists(url):
            # Under the name `problem`, nothing is taken for a secret.
            lessons = ({"problem": [name, keys]} for name, keys in self._keys.items())
            write_listing(url, "lessons", lessons)

    @functools.cached_property
    def _data(self) -> str:
        return released.problems_hash(self._problems)

    @property
    def _record(self) -> Record:
        weights = {name: float(lesson.weight) for name, lesson in self._lessons.items()}
        return {"data": self._data, "width": self._width, "weights": weights}

    @functools.cached_property
    def _keys(self) -> dict[str, list[_Key]]:
        keys: dict[str, list[_Key]] = {name: [] for name in self._lessons}
        for problem in self._problems:
            name = "" if "" in keys else problem.lesson
            keys[name].append((_own_id(problem.id, name), _content_hash(problem)))
        return keys

    def _schedule(self, state: Record | None, step: int) -> Schedule:
        if state:
            key = json.dumps([step, state], default=repr)
            self._carried = {key: self._carried.get(key) or self._carried_over(state, step)}
            state = self._carried[key]
        schedule = Schedule(self._env, self._problems, self._config.seed, self._width, state)
        schedule.course = self._record | {"dropped": schedule.course.get("dropped", {})}
        return schedule

    def _carried_over(self, state: Record, step: int) -> Record:
        """Returns a saved schedule's state as it is for this course."""
        history = History.open(self._config.run_dir)
        first = first_identity(history.run)
        # A release stored no course, and its run could not change.
        was = self._record | {"data": first["data"], "width": first["prompts_per_step"]}
        was |= state.get("course", {})
        if all(was[name] == value for name, value in self._record.items()):
            return state

        saved = copy.deepcopy(was.get("dropped", {})) | _saved_lessons(state, was["data"])
        trained = self._trained(saved, history, step)
        carried: Record = {"lessons": {}, "steps": {}, "solved": {}, "worst_rewards": {}}
        self.notes = []
        position = 0
        for name, keys in self._keys.items():
            source = self._source(name, {other: trained[other] for other in saved})
            progress = LessonProgress()
            if source is not None:
                lesson = saved.pop(source)
                progress = self._progress(name, lesson["progress"], trained[source])
                kept = {key[0] for key in trained[source].known.intersection(keys)}
                solved = sorted(kept.intersection(lesson["solved"]))
                if len(solved) < len(keys):
                    carried["solved"][name] = [f"{name}/{own}" if name else own for own in solved]
                if lesson["worst_reward"] is not None:
                    carried["worst_rewards"][name] = lesson["worst_reward"]
            carried["lessons"][name] = progress.as_record()
            position += progress.position
            if was["data"] != self._data:
                self.notes.append(_describe(name, len(keys), progress))
        # Other weights alone leave `epochs` the number of steps that it had.
        is_same_length = (was["data"], was["width"]) == (self._data, self._width)
        offset = state.get("offset", 0) if is_same_length else position - step * self._width
        return carried | {"offset": offset, "course": {"dropped": saved}}

    def _source(self, name: str, unclaimed: dict[str, _Trained]) -> str | None:
        """Returns the saved lesson that this one continues: itself, or one that it renames."""
        if name in unclaimed:
            return name
        shared = {
            other: len(trained.known.intersection(self._keys[name]))
            for other, trained in unclaimed.items()
            if other not in self._lessons
        }
        return max(shared, key=shared.__getitem__) if any(shared.values()) else None

    def _progress(self, name: str, saved: Record, trained: _Trained) -> LessonProgress:
        """Returns the start of the lesson's pass, with the trained problems to be passed over."""
        keys = self._keys[name]
        before = LessonProgress.of(saved)
        if trained.known.isdisjoint(keys):
            return LessonProgress(open=before.open)
        ahead = set()
        for epoch, done in enumerate(trained.passes, trained.epoch):
            order = shuffled(self._config.seed, name, epoch, len(keys))
            numbered = enumerate(order.tolist(), epoch * len(keys))
            ahead |= {number for number, place in numbered if keys[place] in done}
        return replace(before, dealt=trained.epoch * len(keys), ahead=ahead, credit=0.0)

    def _trained(self, saved: Record, history: History, step: int) -> dict[str, _Trained]:
        """Returns what each saved lesson was trained on."""
        listings = {data: self._listing(data) for data in {one["data"] for one in saved.values()}}
        found = {}
        for name, lesson in saved.items():
            if keys := listings[lesson["data"]].get(name):
                found[name] = self._trained_by_order(name, lesson, keys)
        if found.keys() != saved.keys():
            log.info("The run has no list of its earlier problems, so its transcripts are read.")
            found = self._trained_by_transcripts(list(saved), history, step) | found
        return found

    def _trained_by_order(self, name: str, lesson: Record, keys: list[_Key]) -> _Trained:
        progress = LessonProgress.of(lesson["progress"])
        untrained = set(lesson["untrained"])
        first = min(untrained, default=progress.dealt) // len(keys)
        numbers = set(range(first * len(keys), progress.dealt)) - untrained | progress.ahead
        passes = []
        for epoch in range(first, max(numbers, default=0) // len(keys) + 1):
            order = shuffled(self._config.seed, name, epoch, len(keys))
            numbered = enumerate(order.tolist(), epoch * len(keys))
            passes.append({keys[place] for number, place in numbered if number in numbers})
        return _Trained(set(keys), first, passes)

    def _trained_by_transcripts(
        self, names: list[str], history: History, step: int
    ) -> dict[str, _Trained]:
        """Knows problems by their ids alone, and a new pass by a problem that comes again."""
        known: dict[str, set[str]] = {name: set() for name in names}
        in_pass: dict[str, set[str]] = {name: set() for name in names}
        epochs = dict.fromkeys(names, 0)
        for problem in _trained_ids(history, step):
            owners = [name for name in names if not name or problem.startswith(f"{name}/")]
            if not owners:
                continue
            name = max(owners, key=len)
            own = _own_id(problem, name)
            if own in in_pass[name]:
                in_pass[name].clear()
                epochs[name] += 1
            in_pass[name].add(own)
            known[name].add(own)
        current = [key for keys in self._keys.values() for key in keys]

        def keys_of(ids: set[str]) -> set[_Key]:
            return {key for key in current if key[0] in ids}

        return {
            name: _Trained(keys_of(known[name]), epochs[name], [keys_of(in_pass[name])])
            for name in names
        }

    def _listing(self, data: str) -> dict[str, list[_Key]]:
        """Returns each lesson's problems in the data with this hash, if they were listed."""
        if data == self._data:
            return self._keys
        listing = read_record_if_sound(self._listing_url(data), ("lessons",)) or {"lessons": []}
        lessons = (lesson["problem"] for lesson in listing["lessons"])
        return {name: list(map(tuple, keys)) for name, keys in lessons}

    def _listing_url(self, data: str) -> str:
        # A run directory may come from anyone, so no text of its own goes into a path.
        name = hashlib.sha256(str(data).encode()).hexdigest()[:16]
        return f"{self._config.run_dir}/problems/{name}.json.gz"


def _saved_lessons(state: Record, data: str) -> Record:
    """Returns all that a schedule's state holds on each lesson. A dropped one is stored so."""
    untrained = defaultdict(list)
    for tickets in state["steps"].values():
        for name, number in tickets:
            untrained[name].append(number)
    return {
        name: {
            "data": data,
            "progress": progress,
            "untrained": untrained[name],
            "solved": [_own_id(one, name) for one in state.get("solved", {}).get(name, ())],
            "worst_reward": state.get("worst_rewards", {}).get(name),
        }
        for name, progress in state["lessons"].items()
    }


def _trained_ids(history: History, steps: int) -> Iterator[str]:
    """Yields the problem of each ticket of the first so many steps, in order."""
    for step, url in sorted(history.rollout_files().items()):
        if step < steps:
            yield from {one["index"]: one["problem"] for one in readable_sequences(url)}.values()


def _own_id(problem_id: str, lesson: str) -> str:
    return problem_id.removeprefix(f"{lesson}/") if lesson else problem_id


def _content_hash(problem: Problem) -> str:
    """Tells apart problems whose ids are only numbers. Another system prompt changes none."""
    messages = [message for message in problem.messages if message["role"] != "system"]
    content = [as_written(messages), as_written(problem.answer)]
    text = json.dumps(content, default=released.reproducible_form)
    return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()


def _describe(name: str, problems: int, progress: LessonProgress) -> str:
    what = f"The lesson {name}" if name else "The task"
    if not progress.position:
        return f"{what} begins the first pass over its {problems:,} problems."
    epoch, done = divmod(progress.position, problems)
    return (
        f"{what} goes on in pass {epoch + 1}, which has {problems - done:,} of its "
        f"{problems:,} problems still to come."
    )
