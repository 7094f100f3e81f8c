"""The sampler on one host: the weights, the cache, and the work of one dispatch.

Every host of a slice gets the same commands and has its own copy of the scheduler, so all of them
run the same programs in the same order.

On an accelerator, `run` launches its dispatch and then waits for the one before. So the device has
work queued while the host records tokens, answers the controller and schedules again.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from slicerl.devices.hardware import Hardware
from slicerl.devices.mesh import build_mesh, by_rows, collect, describe, distribute
from slicerl.devices.profiling import Profiled
from slicerl.kernels.choice import choose
from slicerl.model.architecture import Architecture
from slicerl.model.decoder import Decoder
from slicerl.sampler import inputs
from slicerl.sampler.block_manager import Sequence
from slicerl.sampler.client import SamplerHost
from slicerl.sampler.model_runner import DecodeOutput, ModelRunner, SamplerSpec, routing_dtype
from slicerl.sampler.requests import Command, DispatchResult, PromptRoutingInterner
from slicerl.sampler.scheduler import PageCopy, Scheduler, SchedulerOutput
from slicerl.sampler.sizes import SamplerSizes, sampler_sizes
from slicerl.sampler.weights import Receiver
from slicerl.selftest.startup import trusted
from slicerl.selftest.suite import Suite
from slicerl.types import Manifest, Version
from slicerl.weights import published
from slicerl.weights.device_store import DeviceStore
from slicerl.worker.job import Job


class _DecodeBatch(NamedTuple):
    """Each rank's sequences in the order of their slots, and what the device makes of them."""

    by_rank: list[list[Sequence]]
    output: DecodeOutput


@dataclass
class _Dispatch:
    """Work that has been launched, with the arrays that the device is still filling."""

    scheduled: list[SchedulerOutput]
    version: Version
    result: DispatchResult
    prefills: list[tuple[inputs.PrefillBatch[np.ndarray], jax.Array | None]] = field(
        default_factory=list
    )
    """Each batch with its routing."""
    decodes: list[_DecodeBatch] = field(default_factory=list)


class SamplerEngine(Profiled, SamplerHost):
    """One host's part of the sampler. `SamplerHost` documents its public methods."""

    def __init__(
        self,
        job: Job,
        devices: list[jax.Device],
        store: published.Store | DeviceStore,
        hardware: Hardware | None = None,
    ) -> None:
        """`hardware` is its budget, if other engines share the devices."""
        hardware = hardware or describe(devices)
        self._sizes = sampler_sizes(job, hardware)
        mesh = build_mesh(devices, self._sizes.mesh)
        self._by_rank = by_rows(mesh)
        spec = SamplerSpec.of(job, self._sizes)
        kernels = choose(job.config.model.kernels, mesh, hardware.platform)
        self._runner = ModelRunner(spec, trusted(Suite.of_sampler(job, kernels, self._sizes)))
        self._programs = self._runner.compiled  # They compile while the weights arrive.
        chat = functools.cache(job.chat)  # Only stop strings need the tokenizer.
        self._scheduler = Scheduler(
            self._sizes, spec.stop_ids, lambda ids: chat().decode(ids, continues=True)
        )
        self._caches = self._runner.new_caches()
        self._routing = None
        if job.architecture.experts:
            self._routing = _RoutingCache(job.architecture, self._sizes)
        self._version = Version(-1, -1)
        self._is_warm = False
        self._in_flight: _Dispatch | None = None
        self._last_tokens: jax.Array | None = None
        self._receiver = Receiver(job, self._runner, store)
        self._weights = self._receiver.arrays

    @property
    def model(self) -> Decoder:
        """The model that it samples from, a Levanter `LmHeadModel`. A swap frees its arrays."""
        return self._runner.model_of(self._weights)

    def slots(self) -> int:
        return self._sizes.dp_ranks * self._sizes.slots

    def stage(self, manifest: Manifest) -> None:
        self._receiver.stage(manifest)

    def swap(self, version: Version) -> None:
        jax.block_until_ready(self._caches)  # The dispatch in flight holds on to the old weights.
        self._receiver.swap(version)
        self._version = version

    def run(self, command: Command) -> DispatchResult:
        if command.admit and not self._is_warm:
            self._warm_up()
        self._scheduler.cancel(command.cancel)
        for request in command.admit:
            self._scheduler.submit(request)
        dispatch = self._launch(self._scheduler.schedule(self._version))
        if not self._sizes.overlaps:
            return self._finish(dispatch)
        result = self._finish(self._in_flight) if self._in_flight else DispatchResult()
        result.is_in_flight = bool(dispatch.prefills or dispatch.decodes)
        self._in_flight = dispatch
        return result

    def _warm_up(self) -> None:
        """Runs the programs with no work, so that none is compiled or loaded in mid-run."""
        self._copy_pages([])
        for width in self._sizes.widths:
            self._decode([], width)
        for width in self._sizes.narrower_prefills:
            self._prefill(inputs.prefill_batch([], width, self._sizes))
        self._programs["prefill"].result()  # It would take long, even with no work.
        self._is_warm = True

    def _launch(self, scheduled: list[SchedulerOutput]) -> _Dispatch:
        """Queues a dispatch's programs on the device, and waits for none of them."""
        dispatch = _Dispatch(scheduled, self._version, self._scheduler.progress())
        if any(copies := [rank.early_copies for rank in scheduled]):
            self._copy_pages(copies)
        for batch in inputs.prefill_batches([rank.prefills for rank in scheduled], self._sizes):
            dispatch.prefills.append((batch, self._prefill(batch)))
        if any(copies := [rank.late_copies for rank in scheduled]):
            self._copy_pages(copies)

        # Sequences that outnumber the widest batch take turns.
        widest = self._sizes.widths[-1]
        for start in range(0, max(len(rank.decodes) for rank in scheduled), widest):
            by_rank = [rank.decodes[start : start + widest] for rank in scheduled]
            width = inputs.narrowest(self._sizes.widths, max(map(len, by_rank)))
            dispatch.decodes.append(_DecodeBatch(by_rank, self._decode(by_rank, width)))
            for seqs in by_rank:
                self._scheduler.launch(seqs)
        return dispatch

    def _call(self, program: str, *arguments: object) -> Any:
        return self._programs[program].result()(*arguments)

    def _placed(self, arrays: Any) -> Any:
        """On one host a compiled program places NumPy arrays itself, in a seventh of the time."""
        return arrays if self._by_rank.is_fully_addressable else distribute(arrays, self._by_rank)

    def _copy_pages(self, by_rank: list[list[PageCopy]]) -> None:
        copies = self._placed(inputs.page_copies(by_rank, self._sizes))
        self._caches = self._call("copy", self._caches, copies)

    def _prefill(self, batch: inputs.PrefillBatch[np.ndarray]) -> jax.Array | None:
        program = self._runner.name_of("prefill", batch.tokens.shape[1])
        on_devices = self._placed(batch)
        self._caches, routing = self._call(program, self._weights, self._caches, on_devices)
        return routing

    def _decode(self, by_rank: list[list[Sequence]], width: int) -> DecodeOutput:
        state = self._placed(inputs.decode_state(by_rank, width, self._sizes))
        if self._last_tokens is not None:
            state = state._replace(previous_tokens=self._last_tokens)
        program = self._runner.name_of("decode", width)
        results = self._call(program, self._weights, self._caches, state)
        self._caches, output, self._last_tokens = results
        return jax.copy_to_host_async(output)

    def _finish(self, dispatch: _Dispatch) -> DispatchResult:
        """Waits for a dispatch, and records what it computed."""
        if self._routing:
            self._routing.copy_pages([rank.early_copies for rank in dispatch.scheduled])
            for batch, routing in dispatch.prefills:
                self._routing.store_prefill(batch, collect(routing))
            self._routing.copy_pages([rank.late_copies for rank in dispatch.scheduled])
        for by_rank, output in dispatch.decodes:
            self._record(by_rank, collect(output), dispatch)
        return dispatch.result

    def _record(
        self, by_rank: list[list[Sequence]], decoded: DecodeOutput, dispatch: _Dispatch
    ) -> None:
        """Hands each slot's new tokens to the scheduler, and adds what ended to the result."""
        result = dispatch.result
        result.steps += int(decoded.steps)
        result.slot_steps += int(decoded.steps) * decoded.tokens[0].size
        counts = (decoded.tokens != inputs.NO_TOKEN).sum(0).tolist()
        for dp_rank, seqs in enumerate(by_rank):
            tokens = decoded.tokens[:, dp_rank].T.tolist()
            logprobs = decoded.logprobs[:, dp_rank].T.tolist()
            for slot, seq in enumerate(seqs):
                if not seq.pages:
                    continue  # It ended, or was cancelled or preempted, after the launch.
                count = counts[dp_rank][slot]
                result.sampled_tokens += count
                if self._routing and decoded.routing is not None:
                    self._routing.store_decode(
                        seq, np.asarray(decoded.routing[:count, dp_rank, slot])
                    )
                known = len(seq.reply.tokens)
                new = tokens[slot][:count], logprobs[slot][:count]
                if reply := self._scheduler.record(seq, *new, dispatch.version):
                    if self._routing:
                        self._routing.add_to_reply(seq)
                    result.replies.append(reply)
                elif seq.request.streams:
                    result.streamed[seq.request.episode] = seq.reply.tokens[known:]


class _RoutingCache:
    """The experts that computed each cached token, kept in host memory page for page.

    A request that shares a page therefore gets the routing of that page too. The programs give
    each token's routing as one flat row, [layer * choice].
    """

    def __init__(self, architecture: Architecture, sizes: SamplerSizes) -> None:
        assert architecture.experts
        self._page_tokens = sizes.page_tokens
        self._token_shape = (architecture.routed_layers, architecture.experts.chosen)
        shape = (sizes.dp_ranks, 1 + sizes.pages, sizes.page_tokens, np.prod(self._token_shape))
        self._pages = np.zeros(shape, routing_dtype(architecture))
        self._interner = PromptRoutingInterner()

    def copy_pages(self, by_rank: list[list[PageCopy]]) -> None:
        for pages, copies in zip(self._pages, by_rank, strict=True):
            for copy in copies:
                pages[copy.target] = pages[copy.source]

    def store_prefill(self, batch: inputs.PrefillBatch[np.ndarray], routing: np.ndarray) -> None:
        live = ranks, _ = np.nonzero(batch.lengths)
        numbers, offsets = np.divmod(batch.lengths[live] - 1, self._page_tokens)
        pages = batch.pages[ranks, batch.sequence[live], numbers]
        self._pages[ranks, pages, offsets] = routing[live]

    def store_decode(self, seq: Sequence, routing: np.ndarray) -> None:
        """Stores the routing of decoded steps. Call it before the scheduler records them.

        The sequence also gets a copy, so that after a preemption it still has the routing that
        its log-probs were computed with.
        """
        stop = seq.cached + len(routing)
        self._pages[self._index(seq, seq.cached, stop)] = routing
        recorded = seq.request.routed_before + sum(map(len, seq.routing))
        seq.routing.append(self._pages[self._index(seq, recorded, stop)])

    def add_to_reply(self, seq: Sequence) -> None:
        """Sets a finished reply's routing, with its group's prompt as an array of its own."""
        reply = seq.reply
        reply.routed_before = seq.request.routed_before
        routing = np.concatenate(seq.routing).reshape(-1, *self._token_shape)
        routing = routing[: seq.length - 1 - reply.routed_before]
        parts = np.split(routing, [] if reply.routed_before else [seq.shared])
        reply.routing = tuple(part.copy() for part in parts)
        self._interner.intern(reply)

    def _index(self, seq: Sequence, start: int, stop: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Returns the rank, pages and offsets of the sequence's tokens from `start` to `stop`."""
        numbers, offsets = np.divmod(np.arange(start, stop), self._page_tokens)
        return seq.dp_rank, np.array(seq.page_table)[numbers], offsets
