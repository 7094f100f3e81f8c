"""The sampler's shapes."""

from dataclasses import dataclass

from slicerl.kernels.shapes.lanes import LANES


@dataclass(frozen=True, kw_only=True)
class SamplingShapes:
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


XLA = SamplingShapes(
    most_slots=64,
    gains_from_width=True,
    prompt_blocks=(32,),
    slot_blocks=(16,),
    prefill_tokens=64,
    decode_steps=8,
)

CPU = SamplingShapes(
    most_slots=64,
    gains_from_width=False,
    # A block is copied out to be read, unless it is the whole row.
    prompt_blocks=(32, 64, 96, 128),
    slot_blocks=(16, 32, 48, 64),
    prefill_tokens=48,
    decode_steps=8,
)

TPU = SamplingShapes(
    most_slots=256,
    gains_from_width=True,
    # Padded openly, the cache gives XLA no cause to transpose it.
    head_size_unit=LANES,
    prompt_blocks=(256,),
    slot_blocks=(256,),
    prefill_tokens=256,
    decode_steps=32,
)

GPU = SamplingShapes(
    most_slots=256,
    gains_from_width=True,
    prompt_blocks=(256,),
    slot_blocks=(256,),
    prefill_tokens=256,
    decode_steps=32,
)
