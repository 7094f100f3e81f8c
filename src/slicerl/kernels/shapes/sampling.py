"""The sampler's shapes."""

import math
from dataclasses import dataclass

from slicerl.kernels.shapes.lanes import LANES


@dataclass(frozen=True, kw_only=True)
class SamplingShapes:
    most_slots: int
    gains_from_width: bool
    """Whether a wider batch decodes more tokens a second."""
    widest_batch: int | None = None
    narrower_widths: tuple[int, ...] = ()
    long_reply: int = 256
    """Where idle slots cost time and replies can be this long, these widths are compiled too."""
    decode_steps: int
    """How many steps one dispatch takes, between which requests come and go."""

    prefill_tokens: int
    prefill_sequences: int
    prefill_budget: int
    """The most tokens that running requests wait for in one dispatch."""

    least_head_size: int | None = None
    """If there is one, the cache pads each head to a power of two, and to at least this."""
    least_page_tokens: int
    most_sequence_pages: float = math.inf
    """Pages are doubled until the longest sequence has no more."""
    block_pages: int = 8
    most_block_tokens: int = 4096
    """Attention reads pages in blocks."""
    prefill_tile: int = 16
    shared_tile: int = 8
    """How many neighbouring tokens can read a block together, in prefill and in decoding."""

    def head_size(self, of_the_model: int) -> int:
        if self.least_head_size is None:
            return of_the_model
        return max(self.least_head_size, _power_of_two(of_the_model))

    def page_tokens(self, sequence_tokens: int) -> int:
        needed = math.ceil(sequence_tokens / self.most_sequence_pages)
        return max(self.least_page_tokens, _power_of_two(needed))


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


XLA_SAMPLING = SamplingShapes(
    most_slots=64,
    gains_from_width=True,
    decode_steps=8,
    prefill_tokens=64,
    prefill_sequences=8,
    prefill_budget=1024,
    least_page_tokens=16,
)

CPU_SAMPLING = SamplingShapes(
    most_slots=256,
    gains_from_width=False,
    widest_batch=64,
    narrower_widths=(8, 16, 32),
    decode_steps=8,
    prefill_tokens=64,
    prefill_sequences=8,
    prefill_budget=1024,
    least_page_tokens=16,
)

TPU_SAMPLING = SamplingShapes(
    most_slots=256,
    gains_from_width=True,
    decode_steps=32,
    prefill_tokens=1024,
    prefill_sequences=16,
    prefill_budget=16384,
    # Padded openly, the cache gives XLA no cause to transpose it.
    least_head_size=LANES,
    least_page_tokens=LANES,
    # The kernel's lists of pages must fit into scalar memory.
    most_sequence_pages=160,
    prefill_tile=64,
    shared_tile=16,
)

GPU_SAMPLING = SamplingShapes(
    most_slots=256,
    gains_from_width=True,
    decode_steps=32,
    prefill_tokens=1024,
    prefill_sequences=16,
    prefill_budget=8192,
    least_head_size=16,
    least_page_tokens=64,
    block_pages=4,
)
