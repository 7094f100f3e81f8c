"""The array shapes that suit each set of kernels."""

import math
from dataclasses import dataclass

# Part: The learner's shapes. The CPU's are in `cpu_training`.

DELTA_CHUNK = 64
DELTA_STRETCH = 16
"""The backward pass computes so many chunks again at a time, and holds only their memories."""
_FEW_PAIRS = 4096
_UNEVEN_LOAD = 2


@dataclass(frozen=True, kw_only=True)
class TrainingShapes:
    row_unit: int
    """A packed row's length is a multiple of this."""
    longest_row: int
    """Unless one sequence is longer."""
    shorter_rows: tuple[int, ...] = ()
    """Lengths that are compiled beside the longest, where compiling is quick and padding slow."""
    head_tokens: int | None
    """The learner holds as many logits at a time as this many tokens have. None: a whole row's."""
    slices_vocabulary: bool = False
    """Whether those are all tokens' for a slice of the vocabulary. If not, the head is whole."""
    holds_all_scores: bool = False
    """Whether attention holds a score for every pair of a row's tokens."""

    def tokens_with_logits(self, row_length: int) -> int:
        return min(self.head_tokens or row_length, row_length)

    def vocabulary_slices(self, row_length: int) -> int:
        if not self.slices_vocabulary:
            return 1
        return math.ceil(row_length / self.tokens_with_logits(row_length))


def pairs_at_a_time(pairs: int, chips: int) -> int:
    """How many pairs of a token and an expert a chip computes at once, if `chips` divide them."""
    return min(pairs, max(_FEW_PAIRS, math.ceil(_UNEVEN_LOAD * pairs / chips)))


def masks_of_a_window(size: int, block: int) -> int:
    """The most distinct blocks of the mask that a block of queries meets, under a window.

    No more can be in view. And the queries' stretches begin and end in at most eight blocks,
    between which lie four runs of equal ones.
    """
    return min(2 * (math.ceil(size / block) + 1), 8 + 4)


XLA_TRAINING = TrainingShapes(
    row_unit=128,
    longest_row=2048,
    head_tokens=None,
    holds_all_scores=True,
)

TPU_TRAINING = TrainingShapes(
    row_unit=512,
    longest_row=8192,
    head_tokens=512,
    slices_vocabulary=True,
)

GPU_TRAINING = TrainingShapes(
    row_unit=512,
    longest_row=8192,
    head_tokens=512,
)


# Part: The width of a TPU's vectors.

LANES = 128
"""A TPU pads an array's last axis to a multiple of this."""


# Part: The learner's shapes on a CPU, where compiling is quick and padding slow.

CPU_TRAINING = TrainingShapes(
    row_unit=1,
    longest_row=2048,
    # Finest around the length at which a token costs least.
    shorter_rows=(128, 256, *range(384, 768, 32), 768, 1024, 1280, 1536, 2048),
    head_tokens=None,
)


# Part: The sampler's shapes.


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
    block_pages=4,
    prefill_tile=32,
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


__all__ = ["LANES", "SHAPES", "Shapes", "set_name"]


@dataclass(frozen=True, kw_only=True)
class Shapes(TrainingShapes, SamplingShapes):
    """Of a whole set."""


SHAPES = {
    "xla": Shapes(**vars(XLA_TRAINING), **vars(XLA_SAMPLING)),
    "cpu": Shapes(**vars(CPU_TRAINING), **vars(CPU_SAMPLING)),
    "tpu": Shapes(**vars(TPU_TRAINING), **vars(TPU_SAMPLING)),
    "gpu": Shapes(**vars(GPU_TRAINING), **vars(GPU_SAMPLING)),
}


def set_name(setting: str, platform: str) -> str:
    """Which set `model.kernels` means on a platform. Each platform has a set of its own name."""
    return platform if setting == "auto" else setting
