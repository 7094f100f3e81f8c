"""How the sampler's arrays lie on the chips, and how to run a function on one chip's part of them.

Each chip holds the cache of one data-parallel rank and of its own heads. Page numbers are therefore
local to a chip, and no part of the cache ever moves between chips.
"""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from slicerl.devices.mesh import MODEL, ROWS, AnyMesh

CACHE_LAYOUT = P(ROWS, MODEL)
"""The sharding of a layer's cache, whose arrays begin with [page or state, head]."""
TOKEN_LAYOUT = P(ROWS, None, MODEL)
"""The sharding of a layer's inputs and outputs, which begin with [dp_rank, token, head]."""


def per_chip(function: Callable, mesh: AnyMesh, in_specs: PyTree, out_specs: PyTree) -> Callable:
    """Returns a function that runs `function` on each chip's part of its arguments."""
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def drop_rank_axis(tree: PyTree) -> PyTree:
    """Removes the leading axis, which has length 1 on a chip, since a chip is in one rank."""
    return jax.tree.map(lambda array: array[0], tree)
