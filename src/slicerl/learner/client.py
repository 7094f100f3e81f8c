"""The controller's interface to the learner's hosts: a few verbs on datums.

It packs datums into microbatches, and sends every host the same call with its own share of the
rows. It knows nothing of tickets or rewards, and loads no JAX.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from slicerl.algorithms.presets import scheduled_rate
from slicerl.checkpoints.journal import Journal
from slicerl.checkpoints.store import Checkpoint
from slicerl.checkpoints.tensors import FileChecker, FilesReport
from slicerl.config import Config
from slicerl.errors import InputError, LostError
from slicerl.learner.packing import Microbatch, Packing, lay_out
from slicerl.learner.sizes import LearnerSizes
from slicerl.types import Datum, Manifest, Version, WeightChunk
from slicerl.worker.gang import Gang, PerHost, long_running
from slicerl.worker.job import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LearnerFacts:
    """What a learner's host has chosen, and its controller needs to know."""

    sizes: LearnerSizes
    is_exact: bool
    """Whether matmuls are computed in full float32."""
    data_shards: tuple[int, ...]
    """Those on this host's devices. It is sent only what they hold of each microbatch."""


@dataclass(frozen=True)
class LossChoice:
    """The loss of one `forward_backward`, in place of the run's."""

    parameters: dict[str, float]
    """They are inputs of the program, so other values compile nothing."""
    function: bytes | None = None
    """The user's function, pickled. Without one, the parameters choose among the built-in ones."""

    @staticmethod
    def named(kind: str, clip_low: float, clip_high: float) -> "LossChoice":
        """Returns a built-in loss. `kind` is as `learner.clip`: none, ppo or truncate."""
        kinds = {name: float(name == kind) for name in ("none", "ppo", "truncate")}
        return LossChoice(kinds | {"clip_low": clip_low, "clip_high": clip_high})


@dataclass(frozen=True)
class UpdateChoices:
    """What one `optim_step` does otherwise than the run's settings say."""

    max_grad_norm: float | None = None
    adamw: dict[str, float] = field(default_factory=dict)
    """Any of `beta1`, `beta2`, `epsilon` and `weight_decay`."""


@dataclass(frozen=True, kw_only=True)
class PassMetrics:
    """The metrics of one `forward_backward`. `clipped` and the KL terms are means over tokens."""

    loss: float
    grad_norm: float
    """The norm of all the gradient that was accumulated since the last update."""
    trained_tokens: int
    clipped: float
    kl: float
    mismatch_kl: float
    mismatch_by_lag: dict[str, float]
    own: dict[str, float]
    """The metrics of the user's loss, as means over the tokens."""
    routing: dict[str, float]
    """The metrics of expert routing. A dense model has none."""
    logprobs: list[np.ndarray] = field(default_factory=list)
    """With a `LossChoice`, what `forward` would return."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class LearnerHost(Protocol):
    """The calls that each host's engine takes. `LearnerClient` says what the main ones do."""

    def facts(self) -> LearnerFacts: ...

    def restore(self, checkpoint: Checkpoint | None, with_optimizer: bool = True) -> None: ...

    def hold(self, key: int) -> None: ...

    def hold_saved(self, key: int, checkpoint: Checkpoint | None) -> None: ...

    def release(self, key: int) -> None: ...

    def check_loss(self, loss: LossChoice) -> InputError | None:
        """Returns what is wrong with the user's function. To raise it would end the gang."""

    def forward(
        self,
        microbatches: list[Microbatch[np.ndarray]],
        held: int | None = None,
        reference: bool = False,
    ) -> list[np.ndarray]:
        """Returns the log-probs of this host's share of the rows, in the shape that it came in."""

    def forward_backward(
        self, microbatches: list[Microbatch[np.ndarray]], loss: LossChoice | None = None
    ) -> PassMetrics: ...

    def repeat_good_batch(self) -> PassMetrics | None: ...

    def teacher_facts(self) -> LearnerFacts:
        """Returns the facts of the teacher on these devices, alone there or beside a learner."""

    def teacher_forward(self, microbatches: list[Microbatch[np.ndarray]]) -> list[np.ndarray]: ...

    def learning_rate(self, step: int) -> float | None: ...

    def optim_step(self, learning_rate: float, choices: UpdateChoices | None = None) -> bool: ...

    def zero_grad(self) -> None: ...

    def snapshot(self, held: int | None = None) -> None:
        """Keeps the current or the `held` weights for `upload`, as the forward pass uses them."""

    def upload(self, version: Version, evaluated: Version | None = None) -> list[WeightChunk]:
        """Puts this host's shards of the snapshot into the store. No update may overlap it.

        Of the earlier versions, only the `evaluated` one may still be asked for.
        """

    @long_running
    def set_aside(self) -> None:
        """Copies this host's shards of the weights and the optimiser's state to its memory."""

    @long_running
    def save(self, folder: str) -> list[str]:
        """Writes what was set aside, and returns the names of this host's files."""

    @long_running
    def check_files(self, folder: str, files: Sequence[str]) -> FilesReport:
        """Reads this host's share of a checkpoint's files."""

    def profile(self, folder: str | None) -> None: ...


class LearnerClient:
    """The learner on all of its hosts, as one object."""

    def __init__(self, gang: Gang[LearnerHost], hosts: Sequence[LearnerFacts]) -> None:
        self._gang = gang
        self._hosts = hosts
        self.facts = hosts[0]
        self.updates = 0
        """The number of updates begun. While it stays the same, so do the weights."""
        self._upload: asyncio.Task[Manifest] | None = None

    @staticmethod
    async def start(gang: Gang[LearnerHost], checkpoint: Checkpoint | None) -> "LearnerClient":
        """Loads a checkpoint, or with None the run's first weights, and returns a client."""
        await gang.call(LearnerHost.restore, checkpoint)
        return LearnerClient(gang, await gang.call(LearnerHost.facts))

    async def load(self, checkpoint: Checkpoint | None, *, with_optimizer: bool) -> None:
        """Replaces the weights as `start` does. The optimiser may begin anew."""
        await self._finish_upload()
        self.updates += 1
        await self._gang.call(LearnerHost.restore, checkpoint, with_optimizer)

    async def hold(self, key: int) -> None:
        """Copies the current weights to the hosts' memory, for calls that name them as `held`."""
        await self._gang.call(LearnerHost.hold, key)

    async def hold_saved(self, key: int, checkpoint: Checkpoint | None) -> None:
        """Like `hold`, for the weights of a checkpoint, or with None the run's first."""
        await self._gang.call(LearnerHost.hold_saved, key, checkpoint)

    async def release(self, key: int) -> None:
        await self._gang.call(LearnerHost.release, key)

    async def forward(
        self, datums: Sequence[Datum], held: int | None = None, reference: bool = False
    ) -> list[np.ndarray]:
        """Returns the log-prob of each datum's tokens, and 0 for those that are not trained.

        With `reference` they are those of the run's first weights, which the job must keep.
        """
        packing, rows = await asyncio.to_thread(_pack, datums, self._hosts)
        found = await self._gang.call(LearnerHost.forward, rows, held, reference)
        return _by_datum(found, self._hosts, datums, packing)

    async def forward_backward(
        self, datums: Sequence[Datum], loss: LossChoice | None = None
    ) -> PassMetrics:
        """Adds the gradient of the datums' loss to the one that the next update will use."""
        packing, rows = await asyncio.to_thread(_pack, datums, self._hosts)
        found = await self._gang.call(LearnerHost.forward_backward, rows, loss)
        if loss is None:
            return found[0]
        shares = [metrics.logprobs for metrics in found]
        return replace(found[0], logprobs=_by_datum(shares, self._hosts, datums, packing))

    async def check_loss(self, loss: LossChoice) -> None:
        """Raises InputError if the hosts cannot trace the user's function."""
        for error in filter(None, await self._gang.call(LearnerHost.check_loss, loss)):
            raise error

    async def repeat_good_batch(self) -> PassMetrics | None:
        """Runs the last batch that had a finite gradient again, to see if the weights diverged.

        It keeps no gradient, and returns None if there was no such batch.
        """
        metrics, *_ = await self._gang.call(LearnerHost.repeat_good_batch)
        return metrics

    async def learning_rate(self, step: int) -> float | None:
        """Returns a step's rate under a Levanter optimiser, and None under an optax one."""
        rate, *_ = await self._gang.call(LearnerHost.learning_rate, step)
        return rate

    async def optim_step(self, learning_rate: float, choices: UpdateChoices | None = None) -> bool:
        """Updates the weights from the accumulated gradient, and zeroes that.

        If there is no gradient or it is not finite, the weights stay and this returns false.
        """
        await self._finish_upload()
        self.updates += 1
        updated, *_ = await self._gang.call(LearnerHost.optim_step, learning_rate, choices)
        return updated

    async def zero_grad(self) -> None:
        await self._gang.call(LearnerHost.zero_grad)

    async def publish(
        self, version: Version, evaluated: Version | None = None, held: int | None = None
    ) -> asyncio.Task[Manifest]:
        """Starts to upload the current or the `held` weights. A gradient can be computed meanwhile.

        The version that is still being `evaluated` stays available beside them.
        """
        await self._gang.call(LearnerHost.snapshot, held)
        self._upload = asyncio.create_task(self._uploaded(version, evaluated))
        return self._upload

    async def set_aside(self) -> None:
        """Keeps the weights and the optimiser's state as they are now, for the next `save`."""
        await self._gang.call(LearnerHost.set_aside)

    async def save(self, folder: str) -> tuple[str, ...]:
        """Writes what was set aside and returns the files' names. Training can go on meanwhile."""
        return _concatenated(await self._gang.call(LearnerHost.save, folder))

    async def profile(self, folder: str | None) -> None:
        """Ends and stores the profile under way, if any. With a `folder`, starts the next."""
        await self._gang.call(LearnerHost.profile, folder)

    async def _finish_upload(self) -> None:
        """Waits for an upload, which may still be reading the arrays that are to be overwritten."""
        if self._upload:
            await asyncio.shield(self._upload)
            self._upload = None

    async def _uploaded(self, version: Version, evaluated: Version | None) -> Manifest:
        chunks = await self._gang.call(LearnerHost.upload, version, evaluated)
        return Manifest(version, _concatenated(chunks))


class TeacherClient:
    """A teacher on all of its hosts, or a reward model, whose scores stand for log-probs.

    It calls them only when the first datums come, so the learner need not wait for it to load.
    """

    def __init__(self, gang: Gang[LearnerHost]) -> None:
        self._gang = gang
        self._hosts: list[LearnerFacts] = []

    async def forward(self, datums: Sequence[Datum]) -> list[np.ndarray]:
        """Returns log-probs as `LearnerClient.forward` does, but never replays expert routing."""
        datums = [replace(datum, routing=None) for datum in datums]
        self._hosts = self._hosts or await self._gang.call(LearnerHost.teacher_facts)
        while True:
            hosts = self._hosts
            packing, rows = await asyncio.to_thread(_pack, datums, hosts)
            found = await self._gang.call(LearnerHost.teacher_forward, rows)
            if len(hosts) > 1:
                # A slice that replaced a lost one may have its data shards on other hosts.
                self._hosts = await self._gang.call(LearnerHost.teacher_facts)
            if self._hosts == hosts:
                return _by_datum(found, hosts, datums, packing)


async def begin_incarnation(
    journal: Journal, gang: Gang[LearnerHost], config: Config, cause: str | None
) -> Checkpoint | None:
    """Starts an incarnation on these hosts, and returns the checkpoint that they are to load."""
    checker = checker_on_hosts(gang) if config.cluster.learner_slice else None
    checkpoint = await asyncio.to_thread(journal.begin, cause, checker)
    if checkpoint:
        log.info("Resuming from the checkpoint at step %d.", checkpoint.step)
    return checkpoint


async def step_rate(learner: LearnerClient, job: Job, step: int) -> float | None:
    """Returns the learning rate that the settings give a step. An optax optimiser has its own."""
    config = job.config
    if config.learner.optimizer is not None:
        return await learner.learning_rate(step)
    # A loop of the user's own may go on past `steps`, and then keeps the last rate.
    return scheduled_rate(config.learner, min(step, config.steps - 1), config.steps)


def checker_on_hosts(gang: Gang[LearnerHost]) -> FileChecker:
    """Returns a function with which other threads have the hosts read a checkpoint back.

    It raises LostError if the hosts are lost or released first.
    """
    loop = asyncio.get_running_loop()

    def check(folder: str, files: Sequence[str]) -> list[FilesReport]:
        with contextlib.suppress(concurrent.futures.CancelledError):
            if not loop.is_closed():
                call = gang.call(LearnerHost.check_files, folder, files)
                reports = asyncio.run_coroutine_threadsafe(call, loop)
                while not loop.is_closed() or reports.done():
                    with contextlib.suppress(TimeoutError):
                        return reports.result(timeout=1)
        raise LostError("the learner's hosts were released before they had read a checkpoint")

    return check


def _pack(datums: Sequence[Datum], hosts: Sequence[LearnerFacts]) -> tuple[Packing, Any]:
    """Lays datums out, and returns that with the argument that gives each host its microbatches."""
    sizes = hosts[0].sizes
    shards = [host.data_shards for host in hosts]
    parts = sizes.layout.sequence_parallel
    packing = lay_out(datums, sizes.rows, sizes.lengths, sizes.sparsity, parts, shards)

    def rows_for(rank: int) -> object:
        rows = packing.rows_for(shards[rank])
        return rows if packing.has_kept_routing else rows.with_routing()

    return packing, PerHost(rows_for) if len(hosts) > 1 else rows_for(0)


def _by_datum(
    found: list[list[np.ndarray]],
    hosts: Sequence[LearnerFacts],
    datums: Sequence[Datum],
    packing: Packing,
) -> list[np.ndarray]:
    """Unpacks log-probs from each host's share of the rows into one array for each datum."""
    count = len(packing.microbatches)
    stretch = packing.length // packing.parts
    by_shard = np.empty((count, hosts[0].sizes.mesh.rows, stretch), np.float32)
    for host, microbatches in zip(hosts, found, strict=True):
        by_shard[:, host.data_shards] = microbatches
    by_row = by_shard.reshape(count, -1, packing.length)
    results = []
    for datum, place in zip(datums, packing.places(), strict=True):
        logprobs = np.zeros(len(datum.tokens), np.float32)
        logprobs[datum.trained] = by_row[place]
        results.append(logprobs)
    return results


def _concatenated[T](per_host: list[list[T]]) -> tuple[T, ...]:
    return tuple(item for items in per_host for item in items)
