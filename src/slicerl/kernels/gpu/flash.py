"""Chooses flash attention's kernels and their blocks for a GPU.

A Hopper GPU (H100, H200) gets those in Mosaic GPU for 16-bit heads of 33 to 256. Any other GPU,
type or head gets those in Triton, and so does the interpreter.
"""

import math
import re

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from slicerl.devices.mesh import AnyMesh
from slicerl.kernels.flash import FlashKernels, attention_by, row_masks
from slicerl.kernels.gpu.flash_tiles import TILE, list_tiles
from slicerl.kernels.gpu.flash_triton import FlashBlocks, TritonFlash
from slicerl.kernels.interface import Attend, Window
from slicerl.kernels.shapes import TRITON_MIN_DOT_SIZE

_TRITON_MAX_BLOCK = 64
# A kernel keeps up to six blocks in shared memory, of which the smaller GPUs have 99 KiB.
_TRITON_BLOCK_BYTES = 2**14


def flash_attention(
    visible_until: Int[Array, "row token"],
    query_indices: Int[Array, "row query"],
    window: Window | None,
    mesh: AnyMesh,
    *,
    interpret: bool,
) -> Attend:
    """Returns attention for the queries at `query_indices`. Each data shard has one row."""
    tile = math.gcd(query_indices.shape[1], TILE)
    suits_hopper = not interpret and _is_hopper(mesh) and tile == TILE

    def kernels_for(head_dim: int, dtype: jnp.dtype) -> tuple[FlashKernels, int]:
        padded_dim = max(TRITON_MIN_DOT_SIZE, pl.next_power_of_2(head_dim))
        if suits_hopper and dtype.itemsize == 2:
            # Mosaic GPU takes a quarter of a second to import, which other devices are spared.
            from slicerl.kernels.gpu.flash_hopper import HOPPER_KERNELS

            if padded_dim in HOPPER_KERNELS:
                return HOPPER_KERNELS[padded_dim], padded_dim
        fitting = max(TRITON_MIN_DOT_SIZE, _TRITON_BLOCK_BYTES // (padded_dim * dtype.itemsize))
        block = math.gcd(tile, fitting, _TRITON_MAX_BLOCK)
        # The sums of a head of 512 would not fit the registers of four warps.
        blocks = FlashBlocks(held=block, streamed=block, warps=8 if padded_dim > 256 else 4)
        return TritonFlash(tile, blocks, blocks, blocks, interpret), padded_dim

    masks = row_masks(visible_until, query_indices, window, tile, list_tiles)
    return attention_by(kernels_for, masks, mesh)


def _is_hopper(mesh: AnyMesh) -> bool:
    device = mesh.abstract_mesh.abstract_device
    return device is not None and re.search(r"\bG?H(20|[128]00)\b", device.device_kind) is not None
