"""The sampler on one host. Every host of a slice gets the same commands and runs them alike."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from slicerl.devices.mesh import build_mesh, by_rows, collect, describe, distribute
from slicerl.devices.profiling import Profiled
from slicerl.kernels.choice import choose
from slicerl.model.skeleton import Weights
from slicerl.sampler import inputs, weights
from slicerl.sampler.client import SamplerHost
from slicerl.sampler.model_runner import Decoded, ModelRunner, SamplerSpec
from slicerl.sampler.requests import Command, DispatchResult
from slicerl.sampler.routing_log import RoutingLog
from slicerl.sampler.scheduler import Scheduler
from slicerl.sampler.sequence import Copy, Prefill, SequenceState
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Manifest, Version
from slicerl.weights import loading, pieces, published, shards
from slicerl.worker.job import Job


class SamplerEngine(Profiled, SamplerHost):
    def __init__(self, job: Job, devices: Sequence[jax.Device], store: published.Store) -> None:
        self._source = job.source
        self._store = store
        hardware = describe(devices)
        self._sizes = sampler_sizes(job, hardware)
        mesh = build_mesh(devices, self._sizes.mesh)
        self._by_rank = by_rows(mesh)
        spec = SamplerSpec.of(job, self._sizes)
        self._programs = ModelRunner(
            spec, choose(job.config.model.kernels, mesh, hardware.platform)
        )
        chat = functools.cache(job.chat)  # Only stop strings need the tokenizer.
        self._scheduler = Scheduler(
            self._sizes, spec.stop_ids, lambda ids: chat().decode(ids, continues=True)
        )
        self._caches = self._programs.new_caches()
        self._routing = None
        if job.architecture.experts:
            self._routing = RoutingLog(job.architecture, self._sizes)
        self._staged: dict[Version, dict[str, weights.HostShards]] = {}
        self._version = Version(-1, -1)
        self._is_warm = False
        self._head_copies = self._sizes.kv_heads // job.architecture.kv_heads
        self._weights: Weights = {}
        if base := self._programs.base:
            self._weights = self._from_model(base)

    def slots(self) -> int:
        return self._sizes.dp_ranks * self._sizes.slots

    def stage(self, manifest: Manifest) -> None:
        self._staged = {}  # What another host failed to stage must not take room.
        programs = self._programs
        if manifest.chunks:
            tensors = published.from_store(manifest.chunks, self._store)
            tensors = weights.with_copied_heads(tensors, programs.leaves, self._head_copies)
            fetched = weights.fetch(tensors, programs.leaves, programs.published)
        else:
            # Only `slicerl eval` loads the files, once and before it decodes, so programs may run.
            fetched = weights.by_device(self._from_model(programs.published))
        self._staged = {manifest.version: fetched}

    def swap(self, version: Version) -> None:
        weights.swap_in(self._weights, self._staged.pop(version), self._programs.published)
        self._version = version

    def run(self, command: Command) -> DispatchResult:
        if command.admit and not self._is_warm:
            self._warm_up()
        self._scheduler.cancel(command.cancel)
        for request in command.admit:
            self._scheduler.submit(request)
        works = self._scheduler.schedule(self._version)
        self._copy([work.early_copies for work in works])
        self._prefill([work.prefills for work in works])
        self._copy([work.late_copies for work in works])

        progress = self._scheduler.progress()
        widths = self._sizes.widths
        for start in range(0, max(len(work.decodes) for work in works), widths[-1]):
            by_rank = [work.decodes[start : start + widths[-1]] for work in works]
            width = min(width for width in widths if width >= max(map(len, by_rank)))
            decoded = self._decode(inputs.decode_state(by_rank, width, self._sizes))
            self._record(by_rank, decoded, progress)
        return progress

    def _from_model(self, targets: shards.Abstract) -> Weights:
        leaves = self._programs.leaves
        files = pieces.from_model_files(self._source.tensors())
        files = weights.files_with_copied_heads(files, leaves, self._head_copies)
        return loading.load(files, leaves, targets)

    def _warm_up(self) -> None:
        """Compiles the programs that may not be needed until much later, by giving them no work."""
        nothing = distribute(inputs.page_copies([], self._sizes), self._by_rank)
        self._caches = self._programs.copy_pages(self._caches, nothing)
        for width in self._sizes.widths:
            self._decode(inputs.decode_state([], width, self._sizes))
        self._is_warm = True

    def _copy(self, by_rank: list[list[Copy]]) -> None:
        if any(by_rank):
            copies = distribute(inputs.page_copies(by_rank, self._sizes), self._by_rank)
            self._caches = self._programs.copy_pages(self._caches, copies)
            if self._routing:
                self._routing.copy(by_rank)

    def _prefill(self, by_rank: list[list[Prefill]]) -> None:
        """All batches are under way before the first one's routing is awaited."""
        started = []
        for batch in inputs.prefill_batches(by_rank, self._sizes):
            placed = distribute(batch, self._by_rank)
            self._caches, entries = self._programs.prefill(self._weights, self._caches, placed)
            started.append((batch, entries))
        if self._routing:
            for batch, entries in started:
                self._routing.prefilled(batch, collect(entries))

    def _decode(self, state: inputs.DecodeState[np.ndarray]) -> Decoded:
        placed = distribute(state, self._by_rank)
        self._caches, decoded = self._programs.decode(self._weights, self._caches, placed)
        return collect(decoded)

    def _record(
        self, by_rank: list[list[SequenceState]], decoded: Decoded, progress: DispatchResult
    ) -> None:
        progress.slot_steps += int(decoded.steps) * decoded.tokens[0].size
        for dp_rank, generations in enumerate(by_rank):
            for slot, generation in enumerate(generations):
                at = decoded.tokens[:, dp_rank, slot] != inputs.NO_TOKEN, dp_rank, slot
                tokens = decoded.tokens[at].tolist()
                logprobs = decoded.logprobs[at].tolist()
                progress.sampled_tokens += len(tokens)
                if self._routing and decoded.routing is not None:
                    self._routing.decoded(generation, np.asarray(decoded.routing[at]))
                known = len(generation.reply.tokens)
                if reply := self._scheduler.record(generation, tokens, logprobs, self._version):
                    if self._routing:
                        self._routing.finish(generation)
                    progress.replies.append(reply)
                elif generation.request.streams:
                    progress.streamed[generation.request.episode] = generation.reply.tokens[known:]
