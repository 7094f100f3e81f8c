"""The learner's shapes. The CPU's are in `cpu_training`."""

import math
from dataclasses import dataclass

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
