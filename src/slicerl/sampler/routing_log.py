"""The experts of every token in the cache, kept in the host's memory page for page.

So whoever shares a page shares the record of how it was computed.
"""

from collections.abc import Sequence

import numpy as np

from slicerl.model.architecture import Architecture
from slicerl.sampler.inputs import PrefillBatch
from slicerl.sampler.routing import SharedPrompts
from slicerl.sampler.sequence import Copy, SequenceState
from slicerl.sampler.sizes import SamplerSizes


def entry_type(architecture: Architecture) -> np.dtype:
    """The least that can name any expert."""
    return np.min_scalar_type(architecture.experts.count - 1 if architecture.experts else 0)


class RoutingLog:
    """The programs give each token's entry flat, as [layer * choice]."""

    def __init__(self, architecture: Architecture, sizes: SamplerSizes) -> None:
        assert architecture.experts
        self._page_tokens = sizes.page_tokens
        self._entry = (architecture.routed_layers, architecture.experts.chosen)
        shape = (sizes.dp_ranks, 1 + sizes.pages, sizes.page_tokens, np.prod(self._entry))
        self._pages = np.zeros(shape, entry_type(architecture))
        self._prompts = SharedPrompts()

    def copy(self, by_rank: Sequence[Sequence[Copy]]) -> None:
        for pages, copies in zip(self._pages, by_rank, strict=True):
            for copy in copies:
                pages[copy.target] = pages[copy.source]

    def prefilled(self, batch: PrefillBatch[np.ndarray], entries: np.ndarray) -> None:
        live = ranks, _ = np.nonzero(batch.lengths)
        numbers, offsets = np.divmod(batch.lengths[live] - 1, self._page_tokens)
        pages = batch.pages[ranks, batch.sequence[live], numbers]
        self._pages[ranks, pages, offsets] = entries[live]

    def decoded(self, generation: SequenceState, entries: np.ndarray) -> None:
        """Call it before the scheduler hears of these steps.

        After a preemption, the request keeps the entries that its log-probs were made with.
        """
        stop = generation.cached + len(entries)
        self._pages[self._places(generation, generation.cached, stop)] = entries
        recorded = generation.request.routed_before + sum(map(len, generation.routing))
        generation.routing.append(self._pages[self._places(generation, recorded, stop)])

    def finish(self, generation: SequenceState) -> None:
        """Puts the record into the reply, with its group's prompt as a part by itself."""
        reply = generation.reply
        reply.routed_before = generation.request.routed_before
        record = np.concatenate(generation.routing).reshape(-1, *self._entry)
        record = record[: generation.length - 1 - reply.routed_before]
        parts = np.split(record, [] if reply.routed_before else [generation.shared])
        reply.routing = tuple(part.copy() for part in parts)
        self._prompts.unite(reply)

    def _places(
        self, generation: SequenceState, start: int, stop: int
    ) -> tuple[int, np.ndarray, np.ndarray]:
        numbers, offsets = np.divmod(np.arange(start, stop), self._page_tokens)
        return generation.dp_rank, np.array(generation.page_table)[numbers], offsets
