"""Tinker's training and sampling clients, on the one trainer that is open at a time.

A trainer's adapters are fixed when it opens, so each training client gets a new one. Sampling
clients use whichever is open, if their weights fit it.
"""

import asyncio
import contextlib
import logging
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from tinker import types

from slicerl import storage
from slicerl.concurrency import in_background
from slicerl.driver.experiment import Experiment
from slicerl.driver.trainer import Trainer
from slicerl.errors import InputError, LearnerLostError, RunError
from slicerl.learner.own_loop.verbs import Snapshot
from slicerl.tinker import verbs, wire
from slicerl.tinker.experiment import SMALLEST, ServedExperiment
from slicerl.tinker.futures import RequestOrder, Turns
from slicerl.tinker.saves import STATE, RunStep, Saves, path_of

KEPT_SNAPSHOTS = 8
"""How many sets of adapters stay in the hosts' memory: those that were used last."""
SILENT_SECONDS = 60
"""A session with no heartbeat for this long has ended. The SDK sends one every 10 s."""
_AS_IT_IS = "as it is"
"""The key of the turns that need no other trainer than the open one."""

log = logging.getLogger(__name__)


@dataclass
class TrainingRun:
    """What the server knows of a training client."""

    request: types.CreateModelRequest
    order: RequestOrder = field(default_factory=RequestOrder)
    heard_at: float = field(default_factory=time.monotonic)
    ended: InputError | None = None
    """The refusal of its requests, once it has lost its trainer."""
    inflight: RunStep | None = None
    """The weights of its sampling clients of the kind "inflight"."""


@dataclass(frozen=True)
class SamplingSession:
    """The weights of a sampling client."""

    run_step: RunStep | None
    """None is the base model."""
    path: str | None = None
    is_inflight: bool = False


class _OpenTrainer:
    """A trainer, and the weights that it holds. Without a `run_id`, it only samples."""

    trainer: Trainer
    scorer: verbs.PromptScorer

    def __init__(self, lora: types.LoraConfig, run_id: str | None) -> None:
        self.lora = lora
        self.run_id = run_id
        self.held: dict[RunStep | None, asyncio.Future[Snapshot]] = {}
        self.rollbacks = 0
        """Those of its trainer that `held` and its training client have been told of."""
        self._is_closing = threading.Event()

    async def open(self, experiment: Experiment) -> None:
        """Opens it on a thread that lasts until it is closed, since Ray's processes end with that.

        It is a daemon thread, so that a long wait for a slice does not hold up the server's exit.
        """
        opened: Future[Trainer] = Future()

        def keep() -> None:
            with Trainer(experiment, has_sampler=True) as trainer:
                opened.set_result(trainer)
                self._is_closing.wait()

        self._closed = asyncio.wrap_future(in_background("slicerl-tinker", keep))
        either: list[asyncio.Future] = [self._closed, asyncio.wrap_future(opened)]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not opened.done():
            await self._closed
        self.trainer = opened.result()
        self.scorer = verbs.PromptScorer(self.trainer)

    async def close(self) -> None:
        """Saves if it can. An error that nobody has seen yet must not become the next client's."""
        self._is_closing.set()
        try:
            await self._closed
        except RunError as error:
            log.warning(
                "The last steps of %s are not saved: %s", self.trainer.config.run_dir, error
            )

    def fits(self, lora: types.LoraConfig | None) -> bool:
        return lora is None or _shape(lora) == _shape(self.lora)


class Clients:
    """Carries out what the SDK's clients ask for. It calls `on_open` for each new trainer."""

    def __init__(self, experiment: ServedExperiment, on_open: Callable[[], None]) -> None:
        self._on_open = on_open
        self.experiment = experiment
        self.saves = Saves(experiment.root)
        self._runs: dict[str, TrainingRun] = {}
        self._open: _OpenTrainer | None = None
        self._turns = Turns()
        self._opening = asyncio.Lock()

    def run(self, run_id: str) -> TrainingRun:
        if run_id not in self._runs:
            raise InputError(
                f"There is no training client {run_id!r:.100}. None outlasts its server.",
                "Make one, from saved state if it is to go on.",
            )
        return self._runs[run_id]

    def hear(self, session_id: str, *, has_ended: bool = False) -> None:
        """Notes a session's heartbeat, or its end."""
        if self._open and self._open.run_id:
            run = self._runs[self._open.run_id]
            if run.request.session_id == session_id:
                run.heard_at = -np.inf if has_ended else time.monotonic()

    async def create(
        self,
        run_id: str,
        request: types.CreateModelRequest,
        start: RunStep | None = None,
        with_optimizer: bool = False,
    ) -> None:
        """Gives a new training client the chips. The one before it is saved and ended."""
        self.experiment.check_base_model(request.base_model)
        if request.lora_config is None or request.optimizer_config.type != "adamw":
            raise InputError(
                "Only LoRA with Adam is served.",
                "Call create_lora_training_client, and leave out its optimizer.",
            )
        if await asyncio.to_thread(storage.exists, self.saves.run_dir(run_id)):
            raise InputError(f"{run_id} was created before.", "Make a new ServiceClient.")
        async with self._turns.turn(run_id):
            opened = await self._reopen(request.lora_config, run_id)
            self._runs[run_id] = TrainingRun(request)
            await asyncio.to_thread(self.saves.add_run, run_id, request)
            if start:
                run_dir = self.saves.run_dir(start.run_id)
                load = opened.trainer.background.load
                await asyncio.wrap_future(
                    load(start.step, run_dir=run_dir, optimizer=with_optimizer)
                )
        log.info(
            "The training client %s has the run directory %s.",
            run_id,
            opened.trainer.config.run_dir,
        )

    @contextlib.asynccontextmanager
    async def training(self, run_id: str, seq_id: int) -> AsyncIterator[Trainer]:
        """Waits for the turn of a training client's request, and yields its trainer."""
        run = self.run(run_id)
        async with run.order.turn(seq_id), self._turns.turn(_AS_IT_IS):
            self._check_alive(run)
            assert self._open
            try:
                yield self._open.trainer
            except LearnerLostError:
                run.ended = _lost()
            self._check_alive(run)

    async def save(self, trainer: Trainer, path: str, metadata: dict[str, str] | None) -> None:
        step = await asyncio.wrap_future(trainer.background.save())
        await asyncio.to_thread(self.saves.add, path, step, metadata)

    async def freeze(self, trainer: Trainer, run_id: str, *, is_inflight: bool) -> SamplingSession:
        """Returns a sampling client of a training client's weights as they are now."""
        assert self._open
        run_step = RunStep(run_id, trainer.step)
        if run_step not in self._open.held:
            self._open.held[run_step] = asyncio.wrap_future(trainer.background.snapshot())
        await self._held(self._open, run_step)
        if is_inflight:
            await asyncio.wrap_future(trainer.background.sync())
            self._runs[run_id].inflight = run_step
        return SamplingSession(run_step, is_inflight=is_inflight)

    async def sample(
        self, session: SamplingSession, request: types.SampleRequest, prompt: np.ndarray, count: int
    ) -> bytes:
        """Returns `count` samples, and the prompt's log-probs if the request asks for them."""
        while True:
            try:
                return await self._sample(session, request, prompt, count)
            except LearnerLostError:
                if session.run_step and not session.path:  # Other weights can be read again.
                    raise _lost() from None

    async def _sample(
        self, session: SamplingSession, request: types.SampleRequest, prompt: np.ndarray, count: int
    ) -> bytes:
        run_step = session.run_step
        if run_step and session.is_inflight:
            run_step = self._runs[run_step.run_id].inflight
        async with self._fitting(run_step) as opened:
            self._note_rollback()
            weights = await self._held(opened, run_step)
            scores = None
            if request.prompt_logprobs:
                scores = np.array(await opened.scorer.logprobs(weights, prompt))
                wanted = request.prompt_logprobs_last_n or len(prompt) - 1
                scores[: len(prompt) - wanted] = np.nan
            if not count:
                return wire.sample_result([], scores)
            is_synced = run_step and run_step.run_id == opened.run_id and not opened.rollbacks
            sequences = await verbs.sample(
                opened.trainer,
                None if session.is_inflight and is_synced else weights,
                prompt,
                count,
                request.sampling_params,
            )
            return wire.sample_result(sequences, scores)

    async def close(self, why: str) -> None:
        """Closes the open trainer. Its training client's state is saved, so that none is lost."""
        opened, self._open = self._open, None
        if opened is None:
            return
        if opened.run_id is None:
            await opened.close()
            await asyncio.to_thread(storage.remove, opened.trainer.config.run_dir)
            return
        run = self._runs[opened.run_id]
        cause = run.ended.cause if run.ended else f"This training client was ended, because {why}."
        run.ended = InputError(cause, "Make a new one.")
        await opened.close()
        if step := await asyncio.to_thread(self.saves.newest_step, opened.run_id):
            path = path_of(opened.run_id, STATE, f"ended-at-{step}")
            await asyncio.to_thread(self.saves.add, path, step, None)
            remedy = f"To go on, call create_training_client_from_state_with_optimizer({path!r})."
            run.ended = InputError(cause, remedy)
            log.info("The training client's last state is %s.", path)

    def _check_alive(self, run: TrainingRun) -> None:
        self._note_rollback()
        if run.ended:
            raise run.ended.with_traceback(None)

    def _note_rollback(self) -> None:
        """Ends the training client if the learner was lost. Its program cannot go back in time.

        The error may have reached only a task that no request awaits any more.
        """
        opened = self._open
        if opened and opened.rollbacks != opened.trainer.rollbacks:
            opened.rollbacks = opened.trainer.rollbacks
            opened.held.clear()
            if opened.run_id:
                self._runs[opened.run_id].ended = _lost()

    @contextlib.asynccontextmanager
    async def _fitting(self, run_step: RunStep | None) -> AsyncIterator[_OpenTrainer]:
        """Yields a trainer that can hold these weights, and keeps it open meanwhile."""
        lora = None
        if run_step and run_step.run_id in self._runs:
            lora = self._runs[run_step.run_id].request.lora_config
        elif run_step:
            lora = (await asyncio.to_thread(self.saves.run, run_step.run_id)).lora_config
        async with self._turns.turn(_AS_IT_IS):
            if self._open and self._open.fits(lora):
                yield self._open
                return
            self._check_not_training()
        async with self._turns.turn(_shape(lora or SMALLEST)):
            async with self._opening:
                if not (self._open and self._open.fits(lora)):
                    self._check_not_training()
                    await self._reopen(lora or SMALLEST, None)
            assert self._open
            yield self._open

    def _check_not_training(self) -> None:
        self._note_rollback()
        run = self._runs.get(self._open.run_id or "") if self._open else None
        if run and not run.ended and time.monotonic() - run.heard_at < SILENT_SECONDS:
            raise InputError(
                "These weights have another rank or other matrices than those of the training "
                "client that has the chips.",
                "Close that client's ServiceClient, or wait a minute after its program has ended.",
            )

    async def _reopen(self, lora: types.LoraConfig, run_id: str | None) -> _OpenTrainer:
        run_dir = self.saves.run_dir(run_id or f"{secrets.token_hex(8)}:sample:0")
        experiment = await asyncio.to_thread(self.experiment.for_adapters, lora, run_dir)
        await self.close("another client took the chips, and one is served at a time")
        log.info("Loading %s, with adapters of rank %d.", self.experiment.name, lora.rank)
        opened = _OpenTrainer(lora, run_id)
        await opened.open(experiment)
        self._open = opened
        self._on_open()
        return opened

    async def _held(self, opened: _OpenTrainer, run_step: RunStep | None) -> Snapshot:
        """Returns weights from the hosts' memory, or else reads them from their checkpoint."""
        held = opened.held
        if run_step not in held:
            held[run_step] = asyncio.create_task(self._hold(opened, run_step))
        holding = held[run_step] = held.pop(run_step)
        for unused in list(held)[:-KEPT_SNAPSHOTS]:
            del held[unused]
        try:
            return await asyncio.shield(holding)
        except Exception:
            held.pop(run_step, None)
            raise

    async def _hold(self, opened: _OpenTrainer, run_step: RunStep | None) -> Snapshot:
        take = opened.trainer.background.snapshot
        if run_step is None:
            return await asyncio.wrap_future(take("initial"))
        await asyncio.to_thread(self.saves.checkpoint, run_step)
        return await asyncio.wrap_future(
            take(run_step.step, run_dir=self.saves.run_dir(run_step.run_id))
        )


def _lost() -> InputError:
    return InputError(
        "The learner was lost, and with it all weights that were not saved by name.",
        "Make a new client from the path that was saved last.",
    )


def _shape(lora: types.LoraConfig) -> tuple[int, bool, bool, bool]:
    return lora.rank, lora.train_attn, lora.train_mlp, lora.train_unembed
