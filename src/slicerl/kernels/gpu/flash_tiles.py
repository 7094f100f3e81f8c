"""Divides the tiles of attention's mask among the programs of a GPU's kernel."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from slicerl.kernels.flash import Ref

TILE = 128
"""The number of queries, and of keys, in a tile."""
_SPARE_PROGRAMS = 64
_SUMMED_AT_ONCE = 4096


class TileLists(NamedTuple):
    """The tiles that each program visits, all in one row of the mask. A row is a tile of tokens.

    A list has the partial tiles first, and then the full ones. Program `i` has row `i`, and any
    further programs take over pieces of the longest rows.
    """

    row: Int[Ref, " program"]
    tiles: Int[Ref, "program column"]
    partial: Int[Ref, " program"]
    total: Int[Ref, " program"]
    first_piece: Int[Ref, " row+1"] | None = None
    """The first of the further programs of each row, and the end of the last row's."""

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
        first_piece = jnp.pad(cuts.cumsum(), (1, 0))
        # The programs that are left over begin past the end of the last row.
        spare_row = (first_piece[1:-1] <= spare[:, None]).sum(1)
        piece = spare - first_piece[spare_row] + 1
        row = jnp.concatenate([self.row, spare_row])
        start = jnp.pad(piece * longest, (rows, 0))
        tiles = self.tiles[row[:, None], (start[:, None] + jnp.arange(columns)) % columns]
        partial, total = (jnp.clip(n[row] - start, 0, longest) for n in (self.partial, self.total))
        return TileLists(row, tiles, partial, total, rows + first_piece)

    def sum_by_row(
        self, results: Sequence[Float[Array, "program_token head head_dim"]], *, interpret: bool
    ) -> list[Float[Array, "token head head_dim"]]:
        """Adds the results of each row's pieces to those of its own program, in place."""
        assert self.first_piece is not None
        programs, rows = len(self.row), len(self.first_piece) - 1
        flat = [array.reshape(programs, -1) for array in results]
        width = math.gcd(flat[0].shape[1], _SUMMED_AT_ONCE)
        sums = pl.pallas_call(
            functools.partial(_add_pieces, width),
            name="add_pieces",
            grid=(flat[0].shape[1] // width, rows),
            out_shape=[jax.ShapeDtypeStruct(array.shape, array.dtype) for array in flat],
            input_output_aliases={1 + number: number for number in range(len(flat))},
            compiler_params=triton.CompilerParams(),
            interpret=interpret,
        )(self.first_piece, flat)
        return [array[:rows].reshape(-1, *results[0].shape[1:]) for array in sums]


def _add_pieces(width: int, first_piece: Ref, _: Sequence[Ref], *results: Ref) -> None:
    columns, row = pl.ds(pl.program_id(0) * width, width), pl.program_id(1)
    start, stop = first_piece[row], first_piece[row + 1]

    def add(piece: Array, sums: list[Array]) -> list[Array]:
        return [total + ref[piece, columns] for total, ref in zip(sums, results, strict=True)]

    @pl.when(start < stop)
    def _store() -> None:
        own = [ref[row, columns].astype(jnp.float32) for ref in results]
        for ref, total in zip(results, jax.lax.fori_loop(start, stop, add, own), strict=True):
            ref[row, columns] = total.astype(ref.dtype)


def list_tiles(
    is_seen: Bool[Array, "query_tile key_tile"], is_full: Bool[Array, "query_tile key_tile"]
) -> tuple[TileLists, TileLists]:
    """Returns the lists by query and by key."""
    return TileLists.of(is_seen, is_full), TileLists.of(is_seen.T, is_full.T).balanced()
