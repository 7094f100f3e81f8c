"""What the sampler asks of a set of kernels."""

import abc

import haliax as hax
from jaxtyping import Array, Float, Float32, Int

from slicerl.kernels.interface.common import KernelSet, ToLogits
from slicerl.kernels.kv_cache import Contexts, KVCache, NewTokens

type ChipQueries = Float[Array, "token kv_head group size"]
type Mixed = Float32[Array, "token kv_head group size"]


class SamplingKernels(KernelSet, abc.ABC):
    """Attention and the cache are as one chip sees them."""

    @property
    def sampling_options(self) -> dict[str, str | int]:
        """For the compiler. By default it leaves a CPU's wide vectors unused."""
        return {"xla_cpu_prefer_vector_width": 512} if self.platform == "cpu" else {}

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
    def prefill_attention(self, q: ChipQueries, cache: KVCache, contexts: Contexts) -> Mixed:
        """The tokens of each sequence are consecutive, in order, and in the cache already."""

    @abc.abstractmethod
    def decode_attention(
        self,
        q: ChipQueries,
        cache: KVCache,
        contexts: Contexts,
        shared_pages: Int[Array, " token"],
        most_shared: int,
    ) -> Mixed:
        """Each sequence has one token. Neighbours tend to have their `shared_pages` in common."""

    @abc.abstractmethod
    def write(self, cache: KVCache, new: NewTokens) -> KVCache:
        """Stores any tokens."""

    @abc.abstractmethod
    def append(self, cache: KVCache, new: NewTokens) -> KVCache:
        """Stores tokens of which no two are in one page, but for page 0."""
