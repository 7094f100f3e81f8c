"""The row lengths, batch sizes, page sizes and block sizes that suit each set of kernels.

This module imports no JAX. The kernels and the memory estimates both read it, so they agree.
"""

import math
from dataclasses import dataclass

LANES = 128
"""The width of a TPU's vectors. A TPU pads an array's last axis to a multiple of this."""
TRITON_MIN_DOT_SIZE = 16
"""The least that Triton allows for each side of a matmul."""

DELTA_CHUNK = 64
"""The usual `Shapes.delta_chunk`."""

_MIN_PAIRS_PER_ROUND = 4096
_EXPERT_LOAD_MARGIN = 2
_MIN_EXPERT_BLOCK = 16


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """The shapes of one set of kernels."""

    # Training.
    row_unit: int
    """A packed row's length is a multiple of this."""
    longest_row: int
    """The longest packed row, unless a single sequence is longer."""
    shorter_rows: tuple[int, ...] = ()
    """More row lengths to compile, for a device on which compiling is quick and padding slow."""
    head_tokens: int | None
    """The learner holds as many logits at a time as this many tokens have. None: a whole row's."""
    slices_vocabulary: bool = False
    """Whether the head goes through slices of the vocabulary, rather than chunks of tokens."""
    holds_all_scores: bool = False
    """Whether attention holds a score for every pair of a row's tokens."""
    max_expert_block: int = _MIN_EXPERT_BLOCK
    """The most rows in a block of the grouped matmul, in decoding too."""
    delta_chunk: int = DELTA_CHUNK
    """The number of tokens for which the delta rule is solved at once. It is a power of two."""

    # Decoding.
    max_slots: int
    """The most requests that a data-parallel rank runs at once by default."""
    gains_from_width: bool
    """Whether a wider batch decodes more tokens a second."""
    widest_batch: int | None = None
    """The largest batch that is decoded at once. Any further slots take turns."""
    narrower_widths: tuple[int, ...] = ()
    """Smaller batch sizes to compile, for a device on which idle slots cost time."""
    long_reply: int = 256
    """Narrower batches are compiled only if a reply can be this long."""
    decode_steps: int
    """The number of steps in one dispatch. Requests come and go between dispatches."""
    overlaps_dispatches: bool = False
    """Whether the host schedules a dispatch while the device runs the one before. All slots must
    then fit one batch."""

    # Prefill.
    prefill_tokens: int
    prefill_sequences: int
    """The most tokens and the most sequences in one prefill batch."""
    narrower_prefills: tuple[int, ...] = ()
    """Smaller numbers of tokens to compile, for the few prompts that arrive during decoding."""
    prefill_budget: int
    """The most tokens that one dispatch prefills while other requests are decoding."""

    # The KV cache, and attention to it.
    min_head_size: int | None = None
    """If it is set, the cache pads each head to a power of two, and to at least this."""
    joins_small_heads: bool = False
    """Whether a key and its value share that padded size, if both fit."""
    min_page_tokens: int
    max_sequence_pages: float = math.inf
    """The page size is doubled until the longest sequence has no more pages than this."""

    def tokens_with_logits(self, row_length: int) -> int:
        """Returns how many tokens' worth of logits the learner holds at a time."""
        return min(self.head_tokens or row_length, row_length)

    def vocabulary_slices(self, row_length: int) -> int:
        """Returns the number of slices of the vocabulary that the head goes through."""
        if not self.slices_vocabulary:
            return 1
        return math.ceil(row_length / self.tokens_with_logits(row_length))

    def head_size(self, head_dim: int) -> int:
        """Returns the size to which kernels pad a head of the model."""
        if self.min_head_size is None:
            return head_dim
        return max(self.min_head_size, _next_power_of_two(head_dim))

    def cache_head_size(self, head_dim: int) -> int:
        """Returns the size of a head in the cache, where a key and its value may share a vector."""
        size = self.head_size(head_dim)
        return size // 2 if self.joins_small_heads and 2 * head_dim <= size else size

    def page_tokens(self, sequence_tokens: int) -> int:
        """Returns the page size for a run whose longest sequence has `sequence_tokens`."""
        needed = math.ceil(sequence_tokens / self.max_sequence_pages)
        return max(self.min_page_tokens, _next_power_of_two(needed))


SHAPES = {
    "xla": Shapes(
        row_unit=128,
        longest_row=2048,
        head_tokens=None,
        holds_all_scores=True,
        max_slots=64,
        gains_from_width=True,
        decode_steps=8,
        prefill_tokens=64,
        prefill_sequences=8,
        prefill_budget=1024,
        min_page_tokens=16,
    ),
    "cpu": Shapes(
        row_unit=1,
        longest_row=2048,
        # The lengths are closest together around the one at which a token costs least.
        shorter_rows=(128, 256, *range(384, 768, 32), 768, 1024, 1280, 1536, 2048),
        head_tokens=None,
        max_slots=256,
        gains_from_width=False,
        widest_batch=64,
        narrower_widths=(8, 16, 32),
        decode_steps=8,
        prefill_tokens=64,
        prefill_sequences=8,
        prefill_budget=1024,
        min_page_tokens=16,
    ),
    "tpu": Shapes(
        row_unit=512,
        longest_row=8192,
        head_tokens=512,
        slices_vocabulary=True,
        max_expert_block=256,
        delta_chunk=LANES,
        max_slots=256,
        gains_from_width=True,
        narrower_widths=(8, 32, 128, 256, 512),
        long_reply=64,
        decode_steps=16,
        overlaps_dispatches=True,
        prefill_tokens=1024,
        narrower_prefills=(256,),
        prefill_sequences=16,
        prefill_budget=16384,
        # With heads padded to whole vectors, XLA has no cause to transpose the cache.
        min_head_size=LANES,
        joins_small_heads=True,
        min_page_tokens=LANES,
        # Longer sequences are fetched in larger pieces, and their block tables stay short.
        max_sequence_pages=160,
    ),
    "gpu": Shapes(
        row_unit=512,
        longest_row=8192,
        head_tokens=1024,
        max_expert_block=128,
        max_slots=256,
        gains_from_width=True,
        narrower_widths=(8, 32, 128, 256, 512),
        long_reply=64,
        decode_steps=16,
        overlaps_dispatches=True,
        prefill_tokens=1024,
        narrower_prefills=(256,),
        prefill_sequences=16,
        prefill_budget=8192,
        min_head_size=TRITON_MIN_DOT_SIZE,
        min_page_tokens=64,
    ),
}


def set_name(setting: str, platform: str) -> str:
    """Returns the name of the set that `model.kernels` means. Each platform has its own set."""
    return platform if setting == "auto" else setting


def pairs_per_round(pairs: int, chips: int) -> int:
    """Returns how many (token, expert) pairs a chip computes at once, if `chips` share the experts.

    That is twice the chip's share under an even load. A greater load takes more rounds.
    """
    with_margin = math.ceil(_EXPERT_LOAD_MARGIN * pairs / chips)
    return min(pairs, max(_MIN_PAIRS_PER_ROUND, with_margin))


def expert_block_rows(pairs: int, experts: int, most: int) -> int:
    """Returns the rows in a block of the grouped matmul: about an expert's even share."""
    return min(most, max(_MIN_EXPERT_BLOCK, _next_power_of_two(pairs // experts)))


def expert_blocks(pairs: int, experts: int, block_rows: int) -> int:
    """Returns how many blocks hold so many pairs, and all the padding that experts can need."""
    return min(pairs, math.ceil((pairs + experts * (block_rows - 1)) / block_rows))


def _next_power_of_two(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()
