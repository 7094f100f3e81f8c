"""Divides the tiles of attention's mask among the programs of a GPU's kernel."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from slicerl.kernels.flash import Ref

TILE = 128
"""The number of queries, and of keys, in a tile."""
_SPARE_PROGRAMS = 64


class TileLists(NamedTuple):
    """The tiles that each program visits, all in one row of the mask. A row is a tile of tokens.

    A list has the partial tiles first, and then the full ones. Program `i` has row `i`, and any
    further programs take over parts of the longest rows.
    """

    row: Int[Ref, " program"]
    tiles: Int[Ref, "program column"]
    partial: Int[Ref, " program"]
    total: Int[Ref, " program"]

    @staticmethod
    def of(is_seen: Bool[Array, "row column"], is_full: Bool[Array, "row column"]) -> "TileLists":
        tiles = jnp.argsort(jnp.where(is_seen, is_full, 2), axis=1, stable=True)
        return TileLists(jnp.arange(len(tiles)), tiles, (is_seen & ~is_full).sum(1), is_seen.sum(1))

    def balanced(self) -> "TileLists":
        """Cuts the longest lists into pieces.

        All replies see their prompt, so the GPU would wait for the few programs that have its keys.
        """
        rows, columns = self.tiles.shape
        spare = jnp.arange(min(rows, _SPARE_PROGRAMS))
        longest = self.total.sum() // len(spare) + 1
        cuts = jnp.maximum(self.total - 1, 0) // longest
        # The programs that are left over begin past the end of the last row.
        spare_row = jnp.minimum((cuts.cumsum() <= spare[:, None]).sum(1), rows - 1)
        piece = spare - (cuts.cumsum() - cuts)[spare_row] + 1
        row = jnp.concatenate([self.row, spare_row])
        start = jnp.pad(piece * longest, (rows, 0))
        tiles = self.tiles[row[:, None], (start[:, None] + jnp.arange(columns)) % columns]
        partial, total = (jnp.clip(n[row] - start, 0, longest) for n in (self.partial, self.total))
        return TileLists(row, tiles, partial, total)

    def sum_by_row(
        self, results: Float[Array, "program_token head head_dim"], tokens: int
    ) -> Float[Array, "token head head_dim"]:
        """Adds up the programs' results for each row. A matmul does so in a fixed order."""
        by_program = results.reshape(len(self.row), -1)
        rows = len(self.row) * tokens // len(results)
        belongs = (jnp.arange(rows)[:, None] == self.row[rows:]).astype(results.dtype)
        total = by_program[:rows] + belongs @ by_program[rows:]
        return total.reshape(tokens, *results.shape[1:])


def list_tiles(
    is_seen: Bool[Array, "query_tile key_tile"], is_full: Bool[Array, "query_tile key_tile"]
) -> tuple[TileLists, TileLists]:
    """Returns the lists by query and by key."""
    return TileLists.of(is_seen, is_full), TileLists.of(is_seen.T, is_full.T).balanced()
