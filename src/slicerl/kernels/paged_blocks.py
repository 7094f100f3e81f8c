"""The sizes by which the TPU's paged attention cuts its work.

This module imports no JAX, so that `plan` can count the kernel's steps.
"""

import math
from typing import NamedTuple


class TpuPagedBlocks(NamedTuple):
    """The limits of one step of the kernel."""

    tile_tokens: int
    rows: int
    """The most neighbouring tokens in a tile, and the most queries that they have for a KV head."""
    fetch_bytes: int = 4 * 2**20
    """The size of each of the two buffers for pages. Both fit a v4's 16 MiB of vector memory."""
    unrolled_heads: int = 8
    unrolled_scores: int = 2**16
    """The most heads of pages, and the most scores, whose matmuls the compiler may overlap."""

    def tokens_in_tile(self, tokens: int, group: int, cores: int) -> int:
        return max(1, min(self.tile_tokens, self.rows // group, math.ceil(tokens / cores)))

    def heads_in_step(self, kv_heads: int, head_bytes: int, scores: int) -> int:
        """Returns the KV heads of a step, given the bytes and the scores of one head of a page."""
        most = min(self.unrolled(scores), self.fetch_bytes // 2 // head_bytes)
        return largest_divisor(kv_heads, most)

    def pages_in_fetch(self, heads: int, head_bytes: int) -> int:
        return max(1, self.fetch_bytes // (heads * head_bytes))

    def steps(
        self, tokens: int, pages: float, heads: tuple[int, int], page_tokens: int, head_bytes: int
    ) -> int:
        """Returns the steps of one layer for so many tokens, which read so many `pages` each.

        `heads` is the KV heads and their group. Each further fetch for a tile counts as a step.
        """
        kv_heads, group = heads
        tile_tokens = self.tokens_in_tile(tokens, group, cores=1)
        in_step = self.heads_in_step(kv_heads, head_bytes, tile_tokens * group * page_tokens)
        fetches = math.ceil(tile_tokens * pages / self.pages_in_fetch(in_step, head_bytes))
        return kv_heads // in_step * math.ceil(tokens / tile_tokens) * fetches

    def unrolled(self, scores: int) -> int:
        return max(1, min(self.unrolled_heads, self.unrolled_scores // scores))


TPU_DECODING = TpuPagedBlocks(tile_tokens=8, rows=64)
TPU_PREFILL = TpuPagedBlocks(tile_tokens=128, rows=256)


def largest_divisor(number: int, most: int) -> int:
    """Returns the largest divisor of `number` up to `most`, and at least 1."""
    return max(count for count in range(1, max(1, most) + 1) if number % count == 0)
