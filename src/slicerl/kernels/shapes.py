"""The array shapes that suit each set of kernels."""

from dataclasses import dataclass

LANES = 128
"""A TPU pads an array's last axis to a multiple of this."""


@dataclass(frozen=True, kw_only=True)
class Shapes:
    row_unit: int
    """A packed row's length is a multiple of this."""
    longest_row: int
    """Unless one sequence is longer."""
    shorter_rows: tuple[int, ...] = ()
    """Lengths that are compiled beside the longest, where compiling is quick and padding slow."""
    head_tokens: int | None
    """The learner holds as many logits at a time as this many tokens have. None: a whole row's."""
    holds_all_scores: bool = False
    """Whether attention holds a score for every pair of a row's tokens."""

    most_slots: int
    gains_from_width: bool
    """Whether a wider batch decodes more tokens a second."""
    head_size_unit: int = 1
    """The cache pads each head to a multiple of this."""
    prompt_blocks: tuple[int, ...]
    slot_blocks: tuple[int, ...]
    """Attention reads each part of the cache in blocks of one of these lengths."""
    prefill_tokens: int
    decode_steps: int
    """How many steps one dispatch takes, between which requests come and go."""

    def tokens_with_logits(self, row_length: int) -> int:
        return min(self.head_tokens or row_length, row_length)


SHAPES = {
    "xla": Shapes(
        row_unit=128,
        longest_row=2048,
        head_tokens=None,
        holds_all_scores=True,
        most_slots=64,
        gains_from_width=True,
        prompt_blocks=(32,),
        slot_blocks=(16,),
        prefill_tokens=64,
        decode_steps=8,
    ),
    "cpu": Shapes(
        row_unit=1,
        longest_row=2048,
        shorter_rows=(128, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048),
        head_tokens=256,
        most_slots=64,
        gains_from_width=False,
        # A block is copied out to be read, unless it is the whole row.
        prompt_blocks=(32, 64, 96, 128),
        slot_blocks=(16, 32, 48, 64),
        prefill_tokens=48,
        decode_steps=8,
    ),
    "tpu": Shapes(
        row_unit=512,
        longest_row=8192,
        head_tokens=512,
        most_slots=256,
        gains_from_width=True,
        # Padded openly, the cache gives XLA no cause to transpose it.
        head_size_unit=LANES,
        prompt_blocks=(256,),
        slot_blocks=(256,),
        prefill_tokens=256,
        decode_steps=32,
    ),
    "gpu": Shapes(
        row_unit=512,
        longest_row=8192,
        head_tokens=512,
        most_slots=256,
        gains_from_width=True,
        prompt_blocks=(256,),
        slot_blocks=(256,),
        prefill_tokens=256,
        decode_steps=32,
    ),
}


def set_name(setting: str, platform: str) -> str:
    """Which set `model.kernels` means on a platform. Each platform has a set of its own name."""
    return platform if setting == "auto" else setting
