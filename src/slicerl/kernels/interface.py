"""What a set of kernels provides. Nothing outside this package asks what it runs on."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import haliax as hax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from slicerl.devices.mesh import AnyMesh
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.shapes import Shapes
from slicerl.kernels.softmax import Partial

type Queries = Float[Array, "row token kv_head group size"]
"""Already scaled."""
type Keys = Float[Array, "row token kv_head size"]
type Attend = Callable[[Queries, Keys, Keys], Queries]
type CacheQueries = Float[Array, "row kv_head query size"]
type Dense = Callable[[hax.nn.Linear, hax.NamedArray], hax.NamedArray]
type LayerStep = Callable[[PyTree, hax.NamedArray], hax.NamedArray]
"""Applies one layer to the hidden states."""
type ToLogits = Callable[[Float32[Array, "... id"], Int[Array, " id"]], Float32[Array, "... id"]]
"""Makes the policy's logits of the head's products for some ids, each one by itself."""

_COMPILER_OPTIONS: dict[str, dict[str, str | int]] = {
    # By default XLA keeps buffers alive to run more side by side, and leaves wide vectors unused.
    "cpu": {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_prefer_vector_width": 512,
    },
    # XLA would split a large product over its weight's shards, and add up the parts in bfloat16.
    "tpu": {"xla_jf_spmd_threshold_for_windowed_einsum_mib": "1000000"},
}


class Targets(NamedTuple):
    """The tokens whose log-probs are wanted, at the front of each row."""

    hidden: Float[Array, "row token embed"]
    """The final hidden state that predicts each."""
    ids: Int[Array, "row token"]
    real: Bool[Array, "row token"]


class TokenScores(NamedTuple):
    logprobs: Float32[Array, "row token"]
    entropy: Float32[Array, "row token"]
    """Of the distribution that each token came from."""


@dataclass(frozen=True)
class Kernels(abc.ABC):
    """Every set computes the same values, up to rounding. Any set runs on any platform."""

    mesh: AnyMesh
    platform: str
    shapes: ClassVar[Shapes]

    def compute_dtype(self, setting: str) -> np.dtype:
        automatic = "float32" if self.platform == "cpu" else "bfloat16"
        return jnp.dtype(automatic if setting == "auto" else setting)

    def is_exact(self, dtype: np.dtype) -> bool:
        """Whether products are in full float32. Accelerators round their inputs in any type."""
        return dtype == np.float32 and self.platform == "cpu"

    @property
    def can_queue_calls(self) -> bool:
        """On CPU a call takes its working memory as soon as it is queued."""
        return self.platform != "cpu"

    @property
    def training_options(self) -> dict[str, str | int]:
        return _COMPILER_OPTIONS.get(self.platform, {})

    # Training.

    @abc.abstractmethod
    def packed_attention(self, visible_until: Int[Array, "row token"], longest: int) -> Attend:
        """Token i sees token j if j <= i < visible_until[j], and so at most `longest` tokens."""

    @abc.abstractmethod
    def training_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray: ...

    @abc.abstractmethod
    def head_logprobs(
        self,
        targets: Targets,
        weight: Float[Array, "vocab embed"],
        to_logits: ToLogits,
        *,
        with_entropy: bool,
    ) -> TokenScores:
        """What is not asked for, or belongs to no real target, may come back as any number."""

    @abc.abstractmethod
    def scan_layers(
        self,
        step: LayerStep,
        x: hax.NamedArray,
        layers: hax.nn.Stacked,
        gradient_sum: hax.nn.Stacked | None,
    ) -> hax.NamedArray:
        """Applies each layer in turn, and decides what the backward pass computes again.

        Only a set that `sums_in_place` is given a `gradient_sum`. The gradient of `layers` then
        comes out with that added to it.
        """

    @property
    @abc.abstractmethod
    def sums_in_place(self) -> bool: ...

    @abc.abstractmethod
    def jit_accumulate(
        self, accumulate: Callable[..., tuple[PyTree, list[Array]]], out_shardings: PyTree
    ) -> Any:
        """Compiles `accumulate(gradient_sum, ...)`, which uses up its first argument.

        It returns its results and its large activations. A call gives the results alone.
        """

    # Sampling. Attention and the cache are as one chip sees them.

    @abc.abstractmethod
    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray: ...

    @abc.abstractmethod
    def decoding_logits(
        self,
        hidden: Float[Array, "slot embed"],
        weight: Float[Array, "vocab embed"],
        to_logits: ToLogits,
    ) -> Float32[Array, "slot vocab"]: ...

    @abc.abstractmethod
    def prefill_attention(
        self, q: CacheQueries, own: KVCache, mask: Bool[Array, "query token"]
    ) -> Partial:
        """Attention of a chunk of tokens to one another."""

    @abc.abstractmethod
    def cached_attention(
        self,
        q: CacheQueries,
        cache: KVCache,
        lengths: Int[Array, " row"],
        *,
        block: int,
        tile_rows: int,
    ) -> Partial:
        """Attention to the first `lengths[row]` tokens of each row.

        `block` divides the rows' length. `tile_rows` neighbouring rows tend to be live together.
        """

    @abc.abstractmethod
    def write(self, cache: KVCache, row: Int[Array, ""], new: NewTokens) -> KVCache:
        """Stores many tokens in one row."""

    @abc.abstractmethod
    def append(self, cache: KVCache, new: NewTokens) -> KVCache:
        """Stores one token in each row."""
