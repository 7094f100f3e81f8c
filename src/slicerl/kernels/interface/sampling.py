"""What the sampler asks of a set of kernels."""

import abc

import haliax as hax
from jaxtyping import Array, Bool, Float, Float32, Int

from slicerl.kernels.interface.common import KernelSet, ToLogits
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.softmax import Partial

type CacheQueries = Float[Array, "row kv_head query size"]


class SamplingKernels(KernelSet, abc.ABC):
    """Attention and the cache are as one chip sees them."""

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
