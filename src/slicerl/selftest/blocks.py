"""The block sizes that are worth trying for each kernel, and how a set takes them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from slicerl.kernels.gpu.gmm import Tile
from slicerl.kernels.interface import Kernels
from slicerl.selftest.plain import with_plain

USUAL = "usual"
PLAIN = "plain"

type Choices = Mapping[str, str]
"""For each kernel's name: `USUAL`, `PLAIN`, or the label of other blocks."""

_MIB = 2**20
_TPU_GMM = [{"weight_tile_bytes": 3 * _MIB // 2}, {"weight_tile_bytes": 6 * _MIB}]
_TPU_DELTA = [{"heads": 2}, {"heads": 8, "buffer_bytes": 8 * _MIB}]
_WIDE_TILE = Tile(128, 256, 64, warps=8, stages=3)
_CHANGES: dict[str, dict[str, list[Any]]] = {
    "tpu": {
        "attention": [{"tile": 1024}, {"tile": 256}, {"heads": 2}],
        "delta_rule": _TPU_DELTA,
        "experts": _TPU_GMM,
        "paged_prefill": [{"rows": 128}, {"rows": 512}],
        "paged_decoding": [{"tile_tokens": 16, "rows": 128}, {"fetch_bytes": 2 * _MIB}],
        "delta_prefill": _TPU_DELTA,
        "sampler_experts": _TPU_GMM,
    },
    "gpu": {
        "experts": [{"many_rows": _WIDE_TILE}, {"gradient": _WIDE_TILE}],
        "paged_prefill": [{"rows": 32}, {"rows": 128, "warps": 8}],
        "paged_decoding": [{"part_keys": 256}, {"part_keys": 1024}],
        "sampler_experts": [{"few_rows": Tile(32, 128, 128, warps=4, stages=3)}],
    },
}
"""For each set and kernel, some changes to the fields of its usual blocks."""
_ATTRIBUTES = {
    "attention": "splash_blocks",
    "paged_prefill": "prefill_blocks",
    "paged_decoding": "decoding_blocks",
}


def labels(kernels: Kernels, name: str) -> list[str]:
    """Returns all choices for a kernel: the usual blocks, then other blocks, then `PLAIN`."""
    return [USUAL, *_by_label(kernels.name, name), PLAIN]


def with_choices(kernels: Kernels, choices: Choices) -> Kernels:
    """Returns the same set, with the blocks or the plain kernels that were chosen."""
    chosen = type(kernels)
    for name, label in choices.items():
        if label not in (USUAL, PLAIN):
            chosen = _with_blocks(chosen, name, label)
    plain = [name for name, label in choices.items() if label == PLAIN]
    return with_plain(chosen(**vars(kernels)), plain)


def _by_label(set_name: str, name: str) -> dict[str, dict[str, Any]]:
    def shown(value: object) -> str:
        is_tile = isinstance(value, Tile)
        return "x".join(map(str, dataclasses.astuple(value)[:3])) if is_tile else str(value)  # type: ignore[call-overload]

    return {
        ",".join(f"{field}={shown(value)}" for field, value in changes.items()): changes
        for changes in _CHANGES.get(set_name, {}).get(name, [])
    }


@functools.cache
def _with_blocks(base: Any, name: str, label: str) -> type[Kernels]:
    changes = _by_label(base.name, name)[label]

    def gmm(self: Kernels) -> object:
        return dataclasses.replace(base.gmm.fget(self), **changes)

    def delta_launcher(self: Kernels, *arguments: object) -> object:
        usual = base.delta_launcher(self, *arguments)
        return dataclasses.replace(usual, blocks=usual.blocks._replace(**changes))

    if attribute := _ATTRIBUTES.get(name):
        members = {attribute: getattr(base, attribute)._replace(**changes)}
    elif name.startswith("delta"):
        members = {"delta_launcher": delta_launcher}
    else:
        members = {"gmm": property(gmm)}
    return type(base.__name__, (base,), members)
