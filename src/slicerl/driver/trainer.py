"""`slicerl.open_trainer`: the learner's and the sampler's verbs, for a loop of one's own.

The run is checked, claimed and launched as `slicerl train` does it. Its event loop then has a
thread of its own, so that the verbs are plain calls.
"""

import asyncio
import contextlib
import functools
import logging
import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from types import ModuleType, TracebackType
from typing import Any, Concatenate, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from slicerl.chat.conversation import Chat
from slicerl.chat.messages import make_messages, make_tools
from slicerl.checkpoints import saves
from slicerl.checkpoints.store import Checkpoint
from slicerl.concurrency import in_background, until_done
from slicerl.driver import launch
from slicerl.driver.experiment import Experiment
from slicerl.errors import InputError, RunError
from slicerl.learner.client import UpdateChoices
from slicerl.learner.own_loop import inputs
from slicerl.learner.own_loop.calls import settle
from slicerl.learner.own_loop.inputs import Loss, UserDatum, number
from slicerl.learner.own_loop.steps import checked_metrics
from slicerl.learner.own_loop.verbs import Snapshot, Verbs
from slicerl.monitor.progress import showing_logs
from slicerl.monitor.report.page import write_report
from slicerl.monitor.trackers import Trackers
from slicerl.preflight.trainer import check_trainer
from slicerl.rundir.history import History
from slicerl.sampler.requests import Reply, SamplingParams, reply_seed, safe_temperature
from slicerl.worker.job import is_levanter_config

_BELOW_ONE = float(np.nextafter(np.float32(1), 0))
_ABOVE_ZERO = float(np.finfo(np.float32).tiny)
_MOST_REPLIES = 2**20
"""Of one call."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampledReply:
    """One reply of `Trainer.sample`. Each list has an entry for each of its tokens."""

    tokens: list[int]
    """They include the token that stopped it."""
    logprobs: list[float]
    text: str
    finish: Literal["stop", "length"]
    versions: list[int]
    """How many steps had made the weights that sampled each token."""


class BackgroundVerbs:
    """A trainer's verbs as calls that return at once, each with a `concurrent.futures.Future`.

    The learner carries its calls out in the order given, and sampling goes on beside them.
    """

    def __init__(self, verbs: Verbs, chat: Chat) -> None:
        self._verbs = verbs
        self._job = verbs.job
        self._chat = chat
        self._lock = threading.Lock()
        self._step = verbs.step
        """The step that the trainer will have once its calls so far are done."""
        self._samples = 0
        """How often `sample` was called in that step."""
        self._rollbacks = 0

    def sample(
        self,
        prompts: Iterable[ArrayLike],
        n: int = 1,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop: Iterable[str | int] | None = None,
        seed: int | None = None,
        weights: Snapshot | None = None,
    ) -> Future[list[list[SampledReply]]]:
        """Samples `n` replies to each prompt, from the weights of the last `sync` or a snapshot's.

        `stop` has strings and token ids that end a reply, beside the model's own. What is None
        comes from `config.sampling`. With no `seed`, every call draws other replies.
        """
        job, sampling = self._job, self._job.config.sampling
        self._require_sampler()
        _check_snapshot(weights)
        longest = _or(max_new_tokens, sampling.max_new_tokens)
        longest = number("max_new_tokens", longest, 1, whole=True)
        tokens = inputs.token_lists("prompts", prompts, job, room=longest)
        n = number("n", n, 1, _MOST_REPLIES // max(1, len(tokens)), whole=True)
        strings, ids = inputs.stops(_or(stop, sampling.stop), job)
        temperature = float(number("temperature", _or(temperature, sampling.temperature), 0))
        params = functools.partial(
            SamplingParams,
            max_new_tokens=longest,
            temperature=safe_temperature(temperature),
            top_p=number("top_p", top_p, _ABOVE_ZERO, 1),
            top_k=None if top_k is None else number("top_k", top_k, 1, whole=True),
            stop=strings,
            stop_ids=ids,
        )
        call = self._next_call() if seed is None else (number("seed", seed, whole=True) % 2**64,)
        orders = [
            (prompt, [params(seed=reply_seed([*call, place, sample])) for sample in range(n)])
            for place, prompt in enumerate(tokens)
        ]
        return self._verbs.start_sampling(orders, weights, self._with_text)

    def logprobs(
        self, sequences: Iterable[ArrayLike], *, weights: Snapshot | None = None
    ) -> Future[list[np.ndarray]]:
        """Returns the learner's log-prob of each token, or a snapshot's. Entry 0 is 0."""
        _check_snapshot(weights)
        tokens = inputs.token_lists("sequences", sequences, self._job)
        return self._verbs.queue(lambda: self._verbs.logprobs(tokens, weights))

    def forward_backward(
        self,
        datums: Iterable[UserDatum],
        loss: Loss = "cross_entropy",
        *,
        parameters: Mapping[str, float] | None = None,
        with_logprobs: bool = False,
    ) -> Future[dict[str, Any]]:
        """Adds the gradient of the datums' loss to that of the next update, and returns metrics.

        `loss` is cross_entropy, importance_sampling, ppo, cispo, or a function as `learner.loss`
        is, which gets the `parameters` as keywords. `with_logprobs` adds the entry "logprobs".
        """
        choice = inputs.loss_choice(loss, parameters, self._job.config.learner)
        checked = inputs.learner_datums(datums, loss, self._job)
        verbs = self._verbs
        return verbs.queue(lambda: verbs.forward_backward(checked, choice, with_logprobs))

    def optim_step(
        self,
        learning_rate: float | None = None,
        *,
        beta1: float | None = None,
        beta2: float | None = None,
        epsilon: float | None = None,
        weight_decay: float | None = None,
        max_grad_norm: float | None = None,
    ) -> Future[dict[str, Any]]:
        """Updates the weights from the summed gradient, ends the step, and returns its metrics.

        What is None comes from `config.learner`. A `max_grad_norm` of `math.inf` clips nothing.
        """
        given = {
            "learning_rate": (learning_rate, 0, math.inf),
            "beta1": (beta1, 0, _BELOW_ONE),
            "beta2": (beta2, 0, _BELOW_ONE),
            "epsilon": (epsilon, _ABOVE_ZERO, math.inf),
            "weight_decay": (weight_decay, 0, math.inf),
        }
        values = {name: number(name, *one) for name, one in given.items() if one[0] is not None}
        self._check_optimizer_takes(values)
        if max_grad_norm not in (None, math.inf):
            max_grad_norm = number("max_grad_norm", max_grad_norm, _ABOVE_ZERO)
        rate = values.pop("learning_rate", None)
        choices = UpdateChoices(max_grad_norm, values)
        return self._queue_step(lambda: self._verbs.optim_step(rate, choices))

    def sync(self) -> Future[None]:
        """Gives the samplers the current weights. Every later `sample` has them from its start."""
        self._require_sampler()
        return self._verbs.queue_sync()

    def save(self, name: str | None = None) -> Future[int]:
        """Writes a checkpoint, and returns its step. One with a `name` is kept until `forget`."""
        if name is not None:
            saves.check_name(name)
        return self._verbs.queue(lambda: self._verbs.save(name))

    def forget(self, name: str) -> Future[None]:
        """Takes a save's name away. Its checkpoint then goes, unless something else keeps it."""
        return self._verbs.queue(lambda: self._verbs.forget(name))

    def load(
        self,
        save: str | int,
        *,
        run_dir: str | os.PathLike[str] | None = None,
        optimizer: bool = True,
    ) -> Future[None]:
        """Takes the weights of a save, by its name or step, and with `optimizer` Adam's state too.

        That counts as a step. "initial" names the run's first weights, and `run_dir` another run.
        """
        find = self._finder(save, run_dir, with_optimizer=optimizer)
        return self._queue_step(lambda: self._verbs.load(find, optimizer))

    def snapshot(
        self, save: str | int | None = None, *, run_dir: str | os.PathLike[str] | None = None
    ) -> Future[Snapshot]:
        """Returns the current weights, or those of a save, for `sample` and `logprobs` to use."""
        is_current = save is None and run_dir is None
        find = None if is_current else self._finder(save, run_dir, with_optimizer=False)
        return self._verbs.queue(lambda: self._verbs.snapshot(find))

    def log(self, metrics: Mapping[str, float | None], step: int | None = None) -> Future[None]:
        """Adds metrics to the step under way, or to the last if the next has not begun."""
        checked = checked_metrics(metrics)
        return self._verbs.queue(lambda: self._verbs.log(checked, step))

    def _queue_step[Result](self, work: Callable[[], Any]) -> Future[Result]:
        with self._lock:
            self._follow_rollback()
            self._step += 1
            self._samples = 0
            return self._verbs.queue(work)

    def _next_call(self) -> tuple[int, ...]:
        """Numbers a `sample` by the calls before it, so that its replies never depend on timing.

        A step's first call draws the numbers that the built-in loop would draw.
        """
        with self._lock:
            self._follow_rollback()
            self._samples += 1
            return self._job.config.seed, self._samples - 1, self._step

    def _follow_rollback(self) -> None:
        """Counts anew once the user has seen a loss, since all calls until then were refused."""
        if self._rollbacks != (rollbacks := self._verbs.calls.rollbacks):
            self._rollbacks, self._step, self._samples = rollbacks, self._verbs.step, 0

    def _with_text(self, groups: list[list[Reply]]) -> list[list[SampledReply]]:
        def public(reply: Reply) -> SampledReply:
            text = self._chat.decode(reply.tokens)
            return SampledReply(reply.tokens, reply.logprobs, text, reply.finish, reply.versions)

        return [list(map(public, replies)) for replies in groups]

    def _finder(
        self, save: object, run_dir: str | os.PathLike[str] | None, *, with_optimizer: bool
    ) -> Callable[[], Checkpoint | None]:
        journal = self._verbs.journal
        other = None if run_dir is None else os.fspath(run_dir)
        return lambda: saves.find(
            journal.history(), save, other, journal.checker, with_optimizer=with_optimizer
        )

    def _require_sampler(self) -> None:
        if not self._job.has_sampler:
            raise InputError("This trainer has no sampler.", "Open it with sampler=True.")

    def _check_optimizer_takes(self, values: Mapping[str, object]) -> None:
        optimizer = self._job.config.learner.optimizer
        taken = {"learning_rate"} if is_levanter_config(optimizer) else set()
        for name in sorted(values.keys() - taken) if optimizer is not None else ():
            cause = f"{name} would have no effect, because learner.optimizer replaces AdamW."
            raise InputError(cause, "Leave it out, and set it in that optimiser.")


def _waiting[**P, Result](
    verb: Callable[Concatenate[BackgroundVerbs, P], Future[Result]],
) -> Callable[Concatenate["Trainer", P], Result]:
    """Returns the method of `Trainer` that calls a verb and waits for its result."""

    @functools.wraps(verb, assigned=("__name__", "__doc__"))
    def call(self: "Trainer", /, *args: P.args, **kwargs: P.kwargs) -> Result:
        future = verb(self.background, *args, **kwargs)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, nobody wants the replies.

    return call


class Trainer:
    """A learner and its samplers, as `slicerl.open_trainer` returns them. Any thread may call it.

    Each verb waits for its result. `background` has the same verbs, which return futures.
    """

    sample = _waiting(BackgroundVerbs.sample)
    logprobs = _waiting(BackgroundVerbs.logprobs)
    forward_backward = _waiting(BackgroundVerbs.forward_backward)
    optim_step = _waiting(BackgroundVerbs.optim_step)
    sync = _waiting(BackgroundVerbs.sync)
    save = _waiting(BackgroundVerbs.save)
    forget = _waiting(BackgroundVerbs.forget)
    load = _waiting(BackgroundVerbs.load)
    snapshot = _waiting(BackgroundVerbs.snapshot)
    log = _waiting(BackgroundVerbs.log)

    def __init__(self, experiment: Experiment, *, has_sampler: bool) -> None:
        self._has_signal_handler = False
        with contextlib.ExitStack() as stack:
            stack.enter_context(showing_logs())
            check = functools.partial(check_trainer, has_sampler=has_sampler)
            found = launch.passing(experiment, check)
            journal = stack.enter_context(launch.claimed(found))
            assert found.job and found.chat
            job, self._chat = found.job, found.chat
            self.config = job.config
            self.tokenizer = self._chat.tokenizer
            self.vocab_size = job.real_tokens
            self.max_tokens = job.episode_tokens
            """The longest sequence, of a prompt and its reply together."""
            launch.announce_start(found, journal)
            trackers = stack.enter_context(Trackers(job.config))
            self._verbs = Verbs(job, journal, trackers.step)
            stack.callback(self._sum_up)
            stack.enter_context(_running(self._verbs))
            self.background = BackgroundVerbs(self._verbs, self._chat)
            self._stack = stack.pop_all()

    @property
    def step(self) -> int:
        """The number of steps made so far. After a resume, it says where to go on."""
        return self._verbs.step

    @property
    def rollbacks(self) -> int:
        """How many lost learners have been reported, to any thread, since it was opened."""
        return self._verbs.calls.rollbacks

    def encode(self, messages: str | Sequence[Mapping[str, Any]], tools: Any = None) -> list[int]:
        """Returns the token ids of a conversation's prompt. Text skips the chat template."""
        if isinstance(messages, str):
            return self._chat.encode_raw(messages)
        return self._chat.encode(make_messages(messages), make_tools(tools))

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text of token ids, without a final stop token."""
        return self._chat.decode(list(map(int, tokens)))

    def saves(self) -> dict[str, int]:
        """Returns the step of each named save."""
        return saves.named(History.open(self.config.run_dir))

    def close(self) -> None:
        """Waits for the learner's calls, saves the finished steps, and frees the devices."""
        self._stack.close()

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _leave)
            self._has_signal_handler = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            self._stack.__exit__(kind, error, _)
        finally:
            if self._has_signal_handler:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _sum_up(self) -> None:
        journal = self._verbs.journal
        if self._verbs.opened.done() and not self._verbs.opened.exception():
            journal.settle()
            write_report(self.config.run_dir)
            log.info(launch.describe_saved(journal))


@contextlib.contextmanager
def _running(verbs: Verbs) -> Iterator[None]:
    """Runs the workers on a thread, from when the learner is up. It saves on the way out."""
    closing: Future[None] = Future()

    async def main(runtime: ModuleType) -> None:
        verbs.calls.attach()
        await until_done(_wait_for(closing), runtime.run_own_loop(verbs))

    def run() -> None:
        cause: BaseException = RunError("The trainer is closed.")
        try:
            # A private Ray ends with the thread that started it, and the caller's may end early.
            with launch.open_runtime(verbs.job.config) as runtime:
                asyncio.run(main(runtime))
        except BaseException as error:
            cause = error
            settle(verbs.opened.set_exception, error)
        verbs.calls.fail(cause)

    thread = in_background("slicerl-trainer", run)
    try:
        verbs.opened.result()
        try:
            yield
        except BaseException:
            verbs.calls.cancel()
            with contextlib.suppress(Exception):  # The first error is the one to report.
                _finish(verbs)
            raise
        _finish(verbs)
    finally:
        closing.set_result(None)
        wait([thread])


async def _wait_for(future: Future[None]) -> None:
    await asyncio.shield(asyncio.wrap_future(future))


def _finish(verbs: Verbs) -> None:
    """Saves, or raises the error that stands in the way if the user has not seen that."""
    calls = verbs.calls
    is_replaced = not verbs.is_up.is_set() and not calls.are_open
    if calls.is_refusal_seen or (is_replaced and not calls.refusal):
        return
    verbs.queue(verbs.finish).result()


def _leave(received: int, _: object) -> None:
    """Makes SIGTERM leave the `with` block, so that the trainer saves."""
    signal.signal(received, signal.SIG_IGN)  # A launcher may pass the signal on once more.
    raise SystemExit(128 + received)


def _check_snapshot(weights: object) -> None:
    if not isinstance(weights, Snapshot | None):
        raise InputError(f"weights is {weights!r:.60}.", "Give what `trainer.snapshot` returns.")


def _or(given: object, default: object) -> object:
    return default if given is None else given
