"""The sampler on one host. Every host of a slice gets the same commands, and so runs the same programs."""

import itertools
from collections.abc import Sequence
from typing import Any

from slicerl.devices.mesh import build_mesh, by_rows, collect, describe, distribute
from slicerl.model.skeleton import Weights
from slicerl.sampler.programs import Programs, Slots, Stretch
from slicerl.sampler.requests import Command, Progress
from slicerl.sampler.scheduler import Prefill, Scheduler
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Manifest, Version
from slicerl.weights import pieces, shards
from slicerl.worker.job import Job
from slicerl.worker.profiling import Profiled


class SamplerEngine(Profiled):
    def __init__(self, job: Job, devices: Sequence[Any], store: pieces.Store) -> None:
        self._source, self._store = job.source, store
        self._sizes = sampler_sizes(job, describe(devices))
        self._mesh = build_mesh(devices, self._sizes.mesh)
        self._programs = programs = Programs(job, self._sizes, self._mesh)
        self._scheduler = Scheduler(self._sizes, programs.stop_ids)
        self._caches = programs.new_caches()
        self._staged: tuple[Version, Weights] | None = None
        self._version = Version(-1, -1)

        # With LoRA only the adapters are published, and the base comes from the model's own files.
        leaves = programs.skeleton.leaves
        base = {
            name: w
            for name, w in programs.weights.items()
            if job.lora and not leaves[name].is_adapter
        }
        self._published = {
            name: weight for name, weight in programs.weights.items() if name not in base
        }
        self._weights = (
            shards.place(pieces.from_model_files(job.source.tensors()), leaves, base)
            if base
            else {}
        )

    def slots(self) -> int:
        return self._sizes.banks * self._sizes.slots

    def stage(self, manifest: Manifest) -> None:
        """Brings a whole version onto the devices, ready for a swap. It may overlap with `run`."""
        if manifest.chunks:
            tensors = pieces.from_store(manifest.chunks, self._store)
        else:
            tensors = pieces.from_model_files(self._source.tensors())
        self._staged = (
            manifest.version,
            shards.place(tensors, self._programs.skeleton.leaves, self._published),
        )

    def swap(self, version: Version) -> None:
        """Running sequences go on with the staged weights. Call it only once every host has staged them."""
        assert self._staged is not None and self._staged[0] == version
        self._weights |= self._staged[1]
        self._version, self._staged = version, None

    def run(self, command: Command) -> Progress:
        self._scheduler.cancel(command.cancel)
        for request in command.admit:
            self._scheduler.submit(request)

        work = self._scheduler.schedule(self._version)
        # Prompt rows first: a slot's own tokens attend to them.
        self._prefill([prefill for prefill in work if prefill.slot is None], into_slot=False)
        self._prefill([prefill for prefill in work if prefill.slot is not None], into_slot=True)
        return self._decode(sum(len(prefill.tokens) for prefill in work))

    def _prefill(self, work: list[Prefill], *, into_slot: bool) -> None:
        length = self._sizes.prefill_tokens
        queues = [
            [
                (p, done)
                for p in work
                if p.prompt.bank == bank
                for done in range(0, len(p.tokens), length)
            ]
            for bank in range(self._sizes.banks)
        ]
        for dispatch in itertools.zip_longest(*queues):
            stretch = Stretch.idle(self._sizes)
            for prefill, done in filter(None, dispatch):
                bank, tokens = prefill.prompt.bank, prefill.tokens[done : done + length]
                stretch.tokens[bank, : len(tokens)] = tokens
                stretch.count[bank] = len(tokens)
                stretch.prompt_row[bank] = prefill.prompt.index
                stretch.prompt_length[bank] = len(prefill.prompt.tokens) if into_slot else done
                if into_slot:
                    stretch.slot[bank], stretch.cached[bank] = prefill.slot, prefill.start + done
            placed = distribute(stretch, by_rows(self._mesh))
            self._caches = self._programs.prefill(
                self._weights, self._caches, placed, into_slot=into_slot
            )

    def _decode(self, prefilled: int) -> Progress:
        running = list(self._scheduler.running.values())
        if not running:
            return Progress([], 0, 0, prefilled)
        slots = Slots.idle(self._sizes)
        for slot in running:
            request = slot.request
            values = Slots(
                token=slot.next_input,
                remaining=request.max_new_tokens - len(slot.reply.tokens),
                cached=slot.cached,
                prompt_row=slot.prompt.index,
                prompt_length=len(slot.prompt.tokens),
                seat=slot.seat,
                seed=request.seed,
                temperature=request.temperature,
                top_p=request.top_p,
                top_k=request.top_k or 0,
            )
            for array, value in zip(slots, values, strict=True):
                array[slot.bank, slot.index] = value
        self._caches, decoded = self._programs.decode(
            self._weights, self._caches, distribute(slots, by_rows(self._mesh))
        )
        steps, tokens, logprobs = collect(decoded)

        replies = []
        for slot in running:
            made = tokens[:, slot.bank, slot.index] >= 0
            at = (made, slot.bank, slot.index)
            if reply := self._scheduler.record(
                slot, tokens[at].tolist(), logprobs[at].tolist(), self._version
            ):
                replies.append(reply)
        return Progress(replies, int((tokens >= 0).sum()), int(steps) * self.slots(), prefilled)
