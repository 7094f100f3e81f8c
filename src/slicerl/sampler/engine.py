"""The sampler on one host: the weights, the cache, and the work of one dispatch.

Every host of a slice gets the same commands and has its own copy of the scheduler, so all of them
run the same programs in the same order.
"""

import functools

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
from slicerl.sampler.scheduler import PageCopy, Prefill, Scheduler
from slicerl.sampler.sizes import SamplerSizes, sampler_sizes
from slicerl.sampler.weights import Receiver
from slicerl.types import Manifest, Version
from slicerl.weights import published
from slicerl.weights.device_store import DeviceStore
from slicerl.worker.job import Job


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
        self._runner = ModelRunner(spec, choose(job.config.model.kernels, mesh, hardware.platform))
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
        self._receiver.swap(version)
        self._version = version

    def run(self, command: Command) -> DispatchResult:
        if command.admit and not self._is_warm:
            self._warm_up()
        self._scheduler.cancel(command.cancel)
        for request in command.admit:
            self._scheduler.submit(request)
        outputs = self._scheduler.schedule(self._version)
        self._copy_pages([output.early_copies for output in outputs])
        self._prefill([output.prefills for output in outputs])
        self._copy_pages([output.late_copies for output in outputs])

        # Sequences that outnumber the widest batch take turns.
        result = self._scheduler.progress()
        widest = self._sizes.widths[-1]
        for start in range(0, max(len(output.decodes) for output in outputs), widest):
            by_rank = [output.decodes[start : start + widest] for output in outputs]
            needed = max(map(len, by_rank))
            width = min(width for width in self._sizes.widths if width >= needed)
            self._record(by_rank, self._decode(by_rank, width), result)
        return result

    def _warm_up(self) -> None:
        """Compiles the programs that may not be needed until much later, by giving them no work."""
        no_copies = distribute(inputs.page_copies([], self._sizes), self._by_rank)
        self._caches = self._runner.copy_pages(self._caches, no_copies)
        for width in self._sizes.widths:
            self._decode([], width)
        self._is_warm = True

    def _copy_pages(self, by_rank: list[list[PageCopy]]) -> None:
        if any(by_rank):
            copies = distribute(inputs.page_copies(by_rank, self._sizes), self._by_rank)
            self._caches = self._runner.copy_pages(self._caches, copies)
            if self._routing:
                self._routing.copy_pages(by_rank)

    def _prefill(self, by_rank: list[list[Prefill]]) -> None:
        launched = []
        for batch in inputs.prefill_batches(by_rank, self._sizes):
            on_devices = distribute(batch, self._by_rank)
            self._caches, routing = self._runner.prefill(self._weights, self._caches, on_devices)
            launched.append((batch, routing))
        # Reading a result waits for the device, so every batch is launched first.
        if self._routing:
            for batch, routing in launched:
                self._routing.store_prefill(batch, collect(routing))

    def _decode(self, by_rank: list[list[Sequence]], width: int) -> DecodeOutput:
        state = distribute(inputs.decode_state(by_rank, width, self._sizes), self._by_rank)
        self._caches, decoded = self._runner.decode(self._weights, self._caches, state)
        return collect(decoded)

    def _record(
        self, by_rank: list[list[Sequence]], decoded: DecodeOutput, result: DispatchResult
    ) -> None:
        """Hands each slot's new tokens to the scheduler, and adds what ended to `result`."""
        result.steps += int(decoded.steps)
        result.slot_steps += int(decoded.steps) * decoded.tokens[0].size
        for dp_rank, seqs in enumerate(by_rank):
            for slot, seq in enumerate(seqs):
                live_steps = decoded.tokens[:, dp_rank, slot] != inputs.NO_TOKEN
                at = live_steps, dp_rank, slot
                tokens = decoded.tokens[at].tolist()
                logprobs = decoded.logprobs[at].tolist()
                result.sampled_tokens += len(tokens)
                if self._routing and decoded.routing is not None:
                    self._routing.store_decode(seq, np.asarray(decoded.routing[at]))
                known = len(seq.reply.tokens)
                if reply := self._scheduler.record(seq, tokens, logprobs, self._version):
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
