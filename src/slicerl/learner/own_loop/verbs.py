"""Carries out a `Trainer`'s verbs, with the clients and the saver that the built-in loop uses.

The learner takes its calls one at a time, in the order given. Sampling goes on beside them, and
waits only for the `sync` before it. All of this runs on one event loop, and loads no JAX.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slicerl.checkpoints.journal import Journal
from slicerl.checkpoints.saver import Saver
from slicerl.checkpoints.store import Checkpoint
from slicerl.concurrency import until_done
from slicerl.errors import (
    AlarmError,
    InputError,
    LearnerLostError,
    LostError,
    RunError,
    StaleWeightsError,
)
from slicerl.learner.client import (
    LearnerClient,
    LearnerHost,
    LossChoice,
    UpdateChoices,
    begin_incarnation,
    step_rate,
)
from slicerl.learner.own_loop.calls import Calls, begin, on_loop_when_done, settle
from slicerl.learner.own_loop.inputs import to_score
from slicerl.learner.own_loop.samples import SampleMemory
from slicerl.learner.own_loop.steps import StepTally
from slicerl.learner.passes import summed, warn_if_not_finite
from slicerl.rundir.async_writer import AsyncWriter
from slicerl.rundir.records import Record
from slicerl.sampler.pool import SamplerPool
from slicerl.sampler.requests import Reply, SamplingParams
from slicerl.types import Datum, Manifest, Version
from slicerl.worker.gang import Gang
from slicerl.worker.job import Job

_LEAST_SHARERS = 3
"""Scoring a prompt apart from its replies pays from this many on."""
_SNAPSHOT_KEYS = itertools.count(1)
"""They count for the whole process, so that no trainer mistakes another's snapshot for its own."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Weights that stay as they are while training goes on. They are freed with this object."""

    step: int
    """The number of steps that made them."""
    _key: int = dataclasses.field(repr=False)

    @property
    def _version(self) -> Version:
        """Its name among the samplers' versions. It sorts before all that `sync` makes."""
        return Version(-self._key, self.step)


class _LearnerCall(NamedTuple):
    work: Callable[[], Awaitable[Any]]
    future: Future[Any]


class _Later[Result](NamedTuple):
    """The rest of a call, for which the learner need not wait."""

    rest: Awaitable[Result]


class Verbs:
    """The state of a trainer. `Trainer` says what each verb does.

    `on_metrics` gets each step's metrics, and then any that are logged for it.
    """

    def __init__(self, job: Job, journal: Journal, on_metrics: Callable[[Record], None]) -> None:
        self.job = job
        self.journal = journal
        self.calls = Calls()
        self.pool = SamplerPool(self._manifest_of)
        self.step = journal.saved_step
        self.opened: Future[None] = Future()
        """Ends once the first learner is up."""
        self.is_up = asyncio.Event()
        self._on_metrics = on_metrics
        self._queue: asyncio.Queue[_LearnerCall] = asyncio.Queue()
        self._held: set[int] = set()
        self._released: list[int] = []
        self._manifests: dict[Version, Manifest] = {}
        """Of the weights that were last synced, and perhaps of one snapshot."""
        self._syncs: list[asyncio.Event] = []
        """One for each `sync` that is queued, which is set when that has begun its upload."""
        self._later: set[asyncio.Task[None]] = set()
        self._sampling: set[asyncio.Task[None]] = set()
        self._sampling_error: Exception | None = None

    # The life of the workers.

    async def run(
        self,
        gang: Gang[LearnerHost],
        cause: str | None = None,
        failure: Callable[[], Coroutine[Any, Any, None]] | None = None,
        on_publish: Callable[[], object] = lambda: None,
    ) -> None:
        """Takes calls for one incarnation, until it is cancelled or the learner fails.

        `cause` says what ended the last one, and `failure` raises once these hosts are lost.
        """
        self._on_publish = on_publish
        await self._begin(gang, cause)
        watchers = [self._announce_uploads(), *([failure()] if failure else [])]
        try:
            await until_done(self._take_calls(), *watchers)
        except LostError as error:
            await self._saver.finish_what_can_be()
            self._held.clear()
            self._manifests = {}
            self.pool.announce(None)
            if self.is_up.is_set():  # If not, it has taken no call, and nothing is lost.
                self._roll_back(str(error))
            raise
        except Exception as error:
            await self._saver.save_before(error)
            await self._saver.finish_what_can_be()
            raise
        finally:
            self._saver.cancel()
            self._writer.cancel()
            for task in self._later:
                task.cancel()

    async def beside(self, part: Awaitable[object]) -> None:
        """Runs a part that sampling needs. If that fails, the learner can still train and save."""
        try:
            await part
        except Exception as error:
            self._sampling_error = error
            for task in self._sampling:
                task.cancel()

    async def _begin(self, gang: Gang[LearnerHost], cause: str | None) -> None:
        config = self.job.config
        checkpoint = await begin_incarnation(self.journal, gang, config, cause)
        if self.journal.saved_step != self.step and self.opened.done():
            self._roll_back(f"the checkpoint at step {self.step} cannot be used")
        self.step = self.journal.saved_step
        self._client = await LearnerClient.start(gang, checkpoint)
        self._writer = AsyncWriter()
        self._saver = Saver(
            config, self.journal, self._writer, self._client, None, threading.Event(), self.step
        )
        self._memory = SampleMemory(self.job)
        self._tally = StepTally()
        self._last_step: Record | None = None
        self._checked_losses: set[tuple[bytes, frozenset[str]]] = set()
        self._uploads: asyncio.Queue[asyncio.Task[Manifest]] = asyncio.Queue()
        self._synced: Version | None = None

    def _roll_back(self, cause: str) -> None:
        """Tells the user that all since the last checkpoint is void."""
        self.step = self.journal.saved_step
        self.is_up.clear()
        self.calls.fail(LearnerLostError(cause, self.step))

    async def _take_calls(self) -> None:
        if self.job.has_sampler:
            await self._sync()
        self.is_up.set()
        settle(self.opened.set_result, None)
        while True:
            await self._take(await self._queue.get())

    async def _take(self, call: _LearnerCall) -> None:
        if not begin(call.future):
            return
        self._saver.check()
        self._writer.check()
        while self._released:
            key = self._released.pop()
            self._held.discard(key)
            await self._client.release(key)
        try:
            result = await call.work()
        except (InputError, AlarmError) as error:
            settle(call.future.set_exception, error)
            return
        if isinstance(result, _Later):
            self._later.add(task := asyncio.create_task(_settle_later(call.future, result)))
            task.add_done_callback(self._later.remove)
        else:
            settle(call.future.set_result, result)

    # These three are for users' threads.

    def queue[Result](
        self, work: Callable[[], Awaitable[Result | _Later[Result]]]
    ) -> Future[Result]:
        """Has the learner do `work` after all that it was given before."""
        return self.calls.submit(lambda future: self._queue.put_nowait(_LearnerCall(work, future)))

    def queue_sync(self) -> Future[None]:
        """Queues a `sync`, for which all later samples wait."""

        def put(future: Future[None]) -> None:
            self._syncs.append(has_begun := asyncio.Event())
            on_loop_when_done(future, has_begun.set)
            self._queue.put_nowait(_LearnerCall(self._sync, future))

        return self.calls.submit(put)

    def start_sampling[Result](
        self,
        orders: Sequence[tuple[np.ndarray, Sequence[SamplingParams]]],
        weights: Snapshot | None,
        finish: Callable[[list[list[Reply]]], Result],
    ) -> Future[Result]:
        """Samples the replies to each prompt. The result is what `finish` makes of them."""

        async def sample(future: Future[Result], syncs: list[asyncio.Event]) -> None:
            try:
                replies = await self._sample(orders, weights, syncs)
                settle(future.set_result, await asyncio.to_thread(finish, replies))
            except (Exception, asyncio.CancelledError) as error:
                if self._sampling_error or isinstance(error, Exception):
                    settle(future.set_exception, self._sampling_error or error)

        def start(future: Future[Result]) -> None:
            self._syncs = [one for one in self._syncs if not one.is_set()]
            task = asyncio.create_task(sample(future, [] if weights else list(self._syncs)))
            self._sampling.add(task)
            task.add_done_callback(self._sampling.remove)
            on_loop_when_done(future, task.cancel)

        return self.calls.submit(start)

    # Sampling, and the weights for it.

    async def _sample(
        self,
        orders: Sequence[tuple[np.ndarray, Sequence[SamplingParams]]],
        weights: Snapshot | None,
        syncs: list[asyncio.Event],
    ) -> list[list[Reply]]:
        if self._sampling_error:
            raise self._sampling_error
        for event in self.is_up, *syncs:
            await event.wait()
        await self._uploads.join()
        self._key_of(weights)
        self._tally.has_begun = True
        exactly = weights._version if weights else None
        groups = await asyncio.gather(
            *(self.pool.sample(prompt.tolist(), params, exactly) for prompt, params in orders)
        )
        for (prompt, params), replies in zip(orders, groups, strict=True):
            for reply in replies:
                self._tally.add_reply(reply)
                self._memory.add(prompt, reply, self.step, params[0], bool(weights))
        return groups

    async def _sync(self) -> None:
        version = Version(self.journal.incarnation, self.step)
        if version == self._synced:
            return
        await self._uploads.join()
        # On shared devices a snapshot takes room, so it stays only while it is asked for.
        asked = (order.version for order in self.pool.waiting if order.is_exact)
        kept = next((one for one in asked if one in self._manifests), None)
        with self._timed("publish"):
            self._uploads.put_nowait(await self._publish(version, kept))
        self._synced = version

    async def _publish(
        self, version: Version, kept: Version | None, key: int | None = None
    ) -> asyncio.Task[Manifest]:
        """Starts to upload a version. Of the earlier ones, only `kept` can still be fetched."""
        self._manifests = {kept: self._manifests[kept]} if kept else {}
        self._on_publish()
        return await self._client.publish(version, kept, key)

    async def _announce_uploads(self) -> None:
        """Tells the samplers of each synced version, while the learner goes on."""
        while True:
            upload = await self._uploads.get()
            manifest = await upload
            self._manifests[manifest.version] = manifest
            self.pool.announce(manifest.version)
            self._uploads.task_done()

    async def _manifest_of(self, version: Version) -> Manifest:
        """Returns a version's manifest. A snapshot is published once the learner gets to that."""
        key = -version.incarnation
        is_done = asyncio.Event()

        async def publish() -> None:
            try:
                await self._uploads.join()
                if key in self._held and version not in self._manifests:
                    upload = await self._publish(version, self._synced, key)
                    self._manifests[version] = await upload
            finally:
                is_done.set()

        if key in self._held and version not in self._manifests:
            self._queue.put_nowait(_LearnerCall(publish, Future()))
            await is_done.wait()
        if version not in self._manifests:
            raise StaleWeightsError("a newer version has taken its place")
        return self._manifests[version]

    async def snapshot(self, find: Callable[[], Checkpoint | None] | None) -> Snapshot:
        """Holds the current weights, or those of what `find` returns: with None, the first."""
        key = next(_SNAPSHOT_KEYS)
        if find is None:
            await self._client.hold(key)
            step = self.step
        else:
            checkpoint = await self._found(find)
            await self._client.hold_saved(key, checkpoint)
            step = checkpoint.step if checkpoint else 0
        self._held.add(key)
        snapshot = Snapshot(step, key)
        weakref.finalize(snapshot, self._released.append, key)
        return snapshot

    def _key_of(self, weights: Snapshot | None) -> int | None:
        if weights and weights._key not in self._held:
            raise InputError(
                "That snapshot was lost with the learner, or is another trainer's.",
                "Take it again. One that `trainer.save(name)` has stored outlives the learner.",
            )
        return weights._key if weights else None

    # The learner's verbs. `queue` runs them.

    async def logprobs(
        self, sequences: Sequence[np.ndarray], weights: Snapshot | None
    ) -> list[np.ndarray]:
        key = self._key_of(weights)
        # Of the replies to one prompt, only the first scores that, and the others share it.
        first_scored = [1] * len(sequences)
        leaders = list(range(len(sequences)))
        groups = list(leaders)
        for prompt_tokens, (leader, *others) in self._memory.by_prompt(sequences):
            for number in others if 1 + len(others) >= _LEAST_SHARERS else ():
                first_scored[number], leaders[number] = prompt_tokens, leader
                groups[number] = others[0]
        datums = list(map(to_score, sequences, first_scored, groups))
        if not weights:
            datums = self._memory.completed(datums, self.step)
        scored = [datum for datum in datums if datum.trained.any()]
        with self._timed("train"):
            found = await self._client.forward(scored, held=key) if scored else []
        results = _with_zeros(found, datums)
        for logprobs, count, leader in zip(results, first_scored, leaders, strict=True):
            logprobs[:count] = results[leader][:count]
        return results

    async def forward_backward(
        self, datums: Sequence[Datum], loss: LossChoice, with_logprobs: bool
    ) -> Record:
        await self._check(loss)
        self._tally.has_begun = True
        trained = self._memory.completed([one for one in datums if one.trained.any()], self.step)
        passes = []
        found: list[np.ndarray] = []
        if trained:
            with self._timed("train"):
                result = await self._client.forward_backward(trained, loss)
            found = result.logprobs
            passes.append(dataclasses.replace(result, logprobs=[]))
        self._tally.passes += passes
        self._tally.tokens += sum(len(datum.tokens) for datum in trained)
        metrics = summed(passes, has_reference=self.job.has_reference)
        return metrics | {"logprobs": _with_zeros(found, datums)} if with_logprobs else metrics

    async def _check(self, loss: LossChoice) -> None:
        """Raises InputError for a function that cannot be traced. In a pass, it would be fatal."""
        if loss.function is None:
            return
        signature = loss.function, frozenset(loss.parameters)
        if signature not in self._checked_losses:
            await self._client.check_loss(loss)
            self._checked_losses.add(signature)

    async def optim_step(self, learning_rate: float | None, choices: UpdateChoices) -> Record:
        if learning_rate is None:
            learning_rate = await step_rate(self._client, self.job, self.step)
        metrics = summed(self._tally.passes, has_reference=self.job.has_reference)
        if learning_rate is not None:
            metrics["learning_rate"] = learning_rate
        self._saver.begin_step()
        with self._timed("train"):
            metrics["updated"] = await self._client.optim_step(learning_rate or 0.0, choices)
        warn_if_not_finite(self.step, metrics)
        await self._finish_step(metrics)
        return metrics

    async def load(self, find: Callable[[], Checkpoint | None], with_optimizer: bool) -> None:
        checkpoint = await self._found(find)
        self._saver.begin_step()
        await self._client.load(checkpoint, with_optimizer=with_optimizer)
        loaded = {"updated": True, "loaded_step": checkpoint.step if checkpoint else 0}
        await self._finish_step(summed([]) | loaded)

    async def _found(self, find: Callable[[], Checkpoint | None]) -> Checkpoint | None:
        """Looks a save up once no other is under way, so that none is removed while it is read."""
        await asyncio.gather(*self._later)
        await self._saver.finish()
        await self._writer.add(self.journal.settle)
        return await asyncio.to_thread(find)

    async def _finish_step(self, metrics: Record) -> None:
        tally, self._tally = self._tally, StepTally()
        place = {"step": self.step, "incarnation": self.journal.incarnation}
        await self._saver.finish_step(place | metrics | tally.logged, ())
        self.step += 1
        self._last_step = place | metrics
        self._store(metrics | tally.record())
        if self._saver.is_due:
            with self._timed("save"):
                await self._saver.begin_save(None)
        await self._writer.keep_up()

    def _store(self, metrics: Record) -> None:
        """Adds metrics to those of the last step."""
        assert self._last_step
        last = self._last_step = self._last_step | metrics
        self._writer.add(self.journal.write_step, last, ())
        self._on_metrics({"step": last["step"], "incarnation": last["incarnation"], **metrics})

    async def log(self, metrics: Record, step: int | None) -> None:
        open_steps = [self.step - 1, self.step] if self._last_step else [self.step]
        if step is None:
            step = open_steps[-1 if self._tally.has_begun else 0]
        if step not in open_steps:
            remedy = f"Give {' or '.join(map(str, open_steps))}, or no step."
            raise InputError(f"Step {step} takes no more metrics, or none yet.", remedy)
        if step == self.step:
            self._tally.logged |= metrics
        else:
            self._store(metrics)

    async def save(self, name: str | None) -> _Later[int]:
        """Sets the weights aside. The learner then goes on while they are written and read back."""
        step, journal = self.step, self.journal
        if journal.is_diverged:
            raise AlarmError(
                "These weights are not saved, since their output or gradient is not finite.\n"
                "  Fix: Lower the learning rate, check the loss, and open the trainer again. It "
                f"goes on from step {journal.saved_step}."
            )
        with self._timed("save"):
            await self._saver.begin_save(None, even_at_start=True)

        async def confirm() -> int:
            await self._saver.finish()
            if not await self._writer.add(journal.confirm, step, name):
                raise RunError(
                    f"The checkpoint at step {step} is discarded: when it was read back, it was "
                    "damaged, or its weights were not finite."
                )
            return step

        return _Later(confirm())

    async def forget(self, name: str) -> None:
        await asyncio.gather(*self._later)
        if not await self._writer.add(self.journal.forget, name):
            raise InputError(f"There is no save {name!r:.60}.", "`trainer.saves()` lists them.")

    async def finish(self) -> None:
        """Saves the finished steps. Metrics that wait for another step go to the last one."""
        if last := self._last_step:
            logged = self._tally.logged
            if new := {name: value for name, value in logged.items() if name not in last}:
                self._store(new)
        await self._saver.begin_save(None)
        await asyncio.gather(*self._later)
        await self._saver.finish_writing()

    @contextlib.contextmanager
    def _timed(self, kind: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._tally.seconds[kind] += time.monotonic() - began


async def _settle_later[Result](future: Future[Result], later: _Later[Result]) -> None:
    try:
        settle(future.set_result, await later.rest)
    except LostError:
        pass  # The rollback tells every open call.
    except Exception as error:
        settle(future.set_exception, error)


def _with_zeros(found: Sequence[np.ndarray], datums: Sequence[Datum]) -> list[np.ndarray]:
    """Returns each datum's log-probs, given those of the datums that have a trained token."""
    remaining = iter(found)
    return [
        next(remaining) if datum.trained.any() else np.zeros(len(datum.tokens), np.float32)
        for datum in datums
    ]
