"""The sampler on one host. Every host of a slice gets the same commands and runs them alike."""

import functools
from collections.abc import Sequence

import jax

from slicerl.devices.mesh import build_mesh, by_rows, collect, describe, distribute
from slicerl.kernels.choice import choose
from slicerl.model.skeleton import Weights
from slicerl.sampler.client import SamplerHost
from slicerl.sampler.inputs import decode_state, prefill_batches
from slicerl.sampler.programs import NO_TOKEN, Decoded, Programs, SamplerSpec
from slicerl.sampler.requests import Command, Progress, Reply
from slicerl.sampler.scheduler import Prefill, Scheduler
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Manifest, Version
from slicerl.weights import pieces, published, shards
from slicerl.worker.job import Job
from slicerl.worker.profiling import Profiled


class SamplerEngine(Profiled, SamplerHost):
    def __init__(self, job: Job, devices: Sequence[jax.Device], store: published.Store) -> None:
        self._source = job.source
        self._store = store
        hardware = describe(devices)
        self._sizes = sampler_sizes(job, hardware)
        mesh = build_mesh(devices, self._sizes.mesh)
        self._by_rank = by_rows(mesh)
        spec = SamplerSpec.of(job, self._sizes)
        self._programs = Programs(spec, choose(job.config.model.kernels, mesh, hardware.platform))
        chat = functools.cache(job.chat)  # Only stop strings need the tokenizer.
        self._scheduler = Scheduler(
            self._sizes, spec.stop_ids, lambda ids: chat().decode(ids, continues=True)
        )
        self._caches = self._programs.new_caches()
        self._staged: dict[Version, Weights] = {}
        self._version = Version(-1, -1)
        self._weights: Weights = {}
        if base := self._programs.base:
            self._weights = shards.place(self._model_files(), self._programs.leaves, base)

    def slots(self) -> int:
        return self._sizes.dp_ranks * self._sizes.slots

    def stage(self, manifest: Manifest) -> None:
        self._staged = {}  # What another host failed to stage must not take room.
        if manifest.chunks:
            tensors = published.from_store(manifest.chunks, self._store)
        else:
            tensors = self._model_files()
        weights = shards.place(tensors, self._programs.leaves, self._programs.published)
        self._staged = {manifest.version: weights}

    def swap(self, version: Version) -> None:
        self._weights |= self._staged.pop(version)
        self._version = version

    def run(self, command: Command) -> Progress:
        self._scheduler.cancel(command.cancel)
        for request in command.admit:
            self._scheduler.submit(request)
        work = self._scheduler.schedule(self._version)
        prefilled = sum(len(prefill.tokens) for prefill in work)

        # Prompt rows first: a slot's own tokens attend to them.
        self._prefill([prefill for prefill in work if prefill.slot is None], into_slot=False)
        self._prefill([prefill for prefill in work if prefill.slot is not None], into_slot=True)
        if not self._scheduler.running:
            return Progress([], 0, 0, prefilled)
        decoded = self._decode()
        return Progress(
            replies=self._record(decoded),
            sampled_tokens=int((decoded.tokens != NO_TOKEN).sum()),
            slot_steps=int(decoded.steps) * self.slots(),
            prefilled_tokens=prefilled,
        )

    def _model_files(self) -> pieces.Tensors:
        return pieces.from_model_files(self._source.tensors())

    def _prefill(self, work: list[Prefill], *, into_slot: bool) -> None:
        for batch in prefill_batches(work, self._sizes):
            self._caches = self._programs.prefill(
                self._weights, self._caches, distribute(batch, self._by_rank), into_slot=into_slot
            )

    def _decode(self) -> Decoded:
        state = decode_state(self._scheduler.running.values(), self._sizes)
        self._caches, decoded = self._programs.decode(
            self._weights, self._caches, distribute(state, self._by_rank)
        )
        return collect(decoded)

    def _record(self, decoded: Decoded) -> list[Reply]:
        replies = []
        for slot in list(self._scheduler.running.values()):
            made = decoded.tokens[:, slot.dp_rank, slot.index] != NO_TOKEN
            at = made, slot.dp_rank, slot.index
            tokens = decoded.tokens[at].tolist()
            logprobs = decoded.logprobs[at].tolist()
            if reply := self._scheduler.record(slot, tokens, logprobs, self._version):
                replies.append(reply)
        return replies
