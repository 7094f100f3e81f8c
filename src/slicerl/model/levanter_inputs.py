"""Adapts the arguments of Levanter's `LmHeadModel.activations` to the decoder's forward pass.

Each argument is honoured as Levanter defines it, or refused by name.
"""

import functools

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int
from levanter.layers.attention import dot_product_attention
from levanter.layers.attention_mask import AttentionMask

from slicerl.errors import InputError
from slicerl.kernels.delta_chunks import packed_row
from slicerl.kernels.delta_launcher import Launcher
from slicerl.kernels.interface import (
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    Keys,
    Mixers,
    Queries,
    Sinks,
    unrounded,
)
from slicerl.kernels.shapes import DELTA_CHUNK
from slicerl.model.architecture import Architecture
from slicerl.model.spec import AttentionSpec, DeltaSpec

_POSITION = "position"
_KEY_POSITION = "key_position"
_HEADS = ("kv_head", "q_heads_per_group")
# Levanter uses flash attention for lengths that this divides, and plain attention for others.
_FLASH_BLOCK = 512
_USE_CAUSAL = "Pass AttentionMask.causal(), with segment ids if the rows are packed."


class LevanterInputs(eqx.Module):
    """Tokens with any batch axes, their positions, and the mask between them.

    The forward pass sees the batch axes as one axis of rows. This class also serves it as
    `CachedMixers` that keep no cache.
    """

    tokens: hax.NamedArray
    positions: hax.NamedArray
    mask: AttentionMask

    @staticmethod
    def checked(
        architecture: Architecture,
        input_ids: hax.NamedArray,
        attn_mask: AttentionMask | hax.NamedArray | None,
        pos_ids: hax.NamedArray | None,
    ) -> "LevanterInputs":
        """Raises `InputError` for arguments that this architecture cannot honour."""
        if not isinstance(input_ids, hax.NamedArray) or _POSITION not in input_ids.axis_names:
            raise InputError(
                f'input_ids has no axis named "{_POSITION}".',
                f'Pass a NamedArray, such as hax.named(ids, ("batch", "{_POSITION}")).',
            )
        position = input_ids.resolve_axis(_POSITION)
        if pos_ids is None:
            pos_ids = hax.arange(position)
        if not isinstance(pos_ids, hax.NamedArray) or not set(pos_ids.axes) <= set(input_ids.axes):
            raise InputError(
                f"pos_ids does not match input_ids, whose axes are {input_ids.shape}.",
                "Pass a NamedArray with some or all of those axes.",
            )
        if attn_mask is None:
            attn_mask = AttentionMask()
        elif isinstance(attn_mask, hax.NamedArray):
            attn_mask = AttentionMask.explicit(attn_mask)
        elif not isinstance(attn_mask, AttentionMask):
            raise InputError(f"attn_mask is a {type(attn_mask).__name__}.", _USE_CAUSAL)
        _check_mask(architecture, attn_mask, position.size)
        return LevanterInputs(input_ids, pos_ids, attn_mask)

    def as_rows(self, values: hax.NamedArray) -> Int[Array, "row token"]:
        """Broadcasts a value for each token over the batch axes, and flattens those."""
        axes = self._token_axes
        return hax.broadcast_to(values, axes).rearrange(axes).array.reshape(-1, axes[-1].size)

    def named(self, rows: Array, *inner: str) -> hax.NamedArray:
        """Restores the tokens' axes to an array of shape [row, token, *inner]."""
        axes = self._token_axes
        unflattened = rows.reshape(*(axis.size for axis in axes), *rows.shape[2:])
        return hax.named(unflattened, (*axes, *inner)).rearrange((*self.tokens.axes, *inner))

    def mixers(self, architecture: Architecture) -> Mixers:
        windows = architecture.windows
        return Mixers(
            {size: functools.partial(self._attend, size) for size in windows}, self._delta
        )

    def attend(
        self, cache: None, spec: AttentionSpec, q: Queries, k: Keys, v: Keys, sinks: Sinks | None
    ) -> tuple[Queries, None]:
        return self._attend(spec.window, q, k, v, sinks), cache

    def delta(
        self, cache: None, spec: DeltaSpec, inputs: DeltaInputs, filters: DeltaFilters
    ) -> tuple[DeltaOutputs, None]:
        return self._delta(inputs, filters), cache

    @property
    def _token_axes(self) -> tuple[hax.Axis, ...]:
        """The batch axes, and then the position."""
        return tuple(sorted(self.tokens.axes, key=lambda axis: axis.name == _POSITION))

    def _attend(
        self, window: int | None, q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None
    ) -> Queries:
        """Applies Levanter's own attention, under the mask and the layer's window."""
        mask = self.mask
        if window is not None and window < self.tokens.axis_size(_POSITION):
            mask = mask.with_sliding_window(min(window, mask.sliding_window or window))

        def by_key_position(rows: Keys) -> hax.NamedArray:
            return self.named(rows, "kv_head", "head_size").rename({_POSITION: _KEY_POSITION})

        attended = dot_product_attention(
            _POSITION,
            _KEY_POSITION,
            "head_size",
            self.named(q, *_HEADS, "head_size"),
            by_key_position(k),
            by_key_position(v),
            mask,
            attention_dtype=jnp.float32,
            flash_block_size=_FLASH_BLOCK,
            scaling_factor=1.0,  # The queries are already scaled.
            attn_sink=None if sinks is None else hax.named(sinks, _HEADS),
        )
        return attended.rearrange((*self._token_axes, *_HEADS, "head_size")).array.reshape(q.shape)

    def _delta(self, inputs: DeltaInputs, filters: DeltaFilters) -> DeltaOutputs:
        """Applies the delta rule, with a state of its own for each segment."""
        if self.mask.segment_ids is None:
            segments = jnp.zeros(inputs.q.shape[:2], jnp.int32)
        else:
            segments, key_segments = (
                self.as_rows(ids.rename({_KEY_POSITION: _POSITION}))
                for ids in self.mask.segment_ids
            )
            message = "The delta rule needs the same segment_ids for queries and keys."
            segments = eqx.error_if(segments, segments != key_segments, message)
        return jax.vmap(_delta_by_segment, (0, 0, None))(segments, inputs, filters)


def _delta_by_segment(
    segments: Int[Array, " token"], inputs: DeltaInputs, filters: DeltaFilters
) -> DeltaOutputs:
    """Sorts one row by segment, so that a segment's tokens need not be neighbours."""
    order = jnp.argsort(segments, stable=True)
    in_order = segments[order]
    positions = jnp.arange(len(order)) - jnp.searchsorted(in_order, in_order)
    inputs = jax.tree.map(lambda array: array[order], inputs)
    launcher = _UnroundedLauncher if inputs.v.dtype == jnp.float32 else Launcher
    outputs = packed_row(launcher(DELTA_CHUNK), positions, inputs, filters)
    return outputs[jnp.argsort(order)]


def _check_mask(architecture: Architecture, mask: AttentionMask, length: int) -> None:
    """Refuses a mask that layers with a window or the delta rule could not follow."""
    family = architecture.family
    if architecture.deltas:
        for name in "explicit_mask", "causal_offset", "sliding_window", "bidirectional_window":
            if getattr(mask, name) is not None:
                cause = f"attn_mask has a {name}, which {family}'s delta-rule layers cannot honour."
                raise InputError(cause, _USE_CAUSAL)
    if mask.is_causal or mask.explicit_mask is not None or mask.sliding_window is not None:
        return
    if architecture.deltas or (architecture.window or length) < length:
        layers = "delta-rule layers" if architecture.deltas else "layers with a sliding window"
        cause = f"attn_mask is None or not causal, but {family} has {layers}, which only look back."
        raise InputError(cause, _USE_CAUSAL)


class _UnroundedLauncher(Launcher):
    """Sets its own precision, since the model's user takes the gradient at any other."""

    def dot(self, a: Array, b: Array, axes: tuple[int, int] = (1, 0), /) -> Array:
        return unrounded(self.dtype, super().dot)(a, b, axes)
