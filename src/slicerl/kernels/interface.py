"""What a set of kernels provides. Nothing outside this package asks what it runs on."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from slicerl.devices.mesh import AnyMesh, for_each_row
from slicerl.kernels.shapes import SHAPES, Shapes

# Part: What a set's two halves, for training and for sampling, have in common.

EXCLUDED = -1e30
"""The score of what has no probability. Finite, so that 0 * log 0 is 0, also in a gradient."""

type Queries = Float[Array, "row token kv_head group size"]
"""Already scaled."""
type Keys = Float[Array, "row token kv_head size"]
type Sinks = Float[Array, "kv_head group"]
"""For each head, one more score in every softmax, which has no value."""
type Dense = Callable[[hax.nn.Linear, hax.NamedArray], hax.NamedArray]
type ToLogits = Callable[[Float32[Array, "... id"], Int[Array, " id"]], Float32[Array, "... id"]]
"""Makes the policy's logits of the head's products for some ids, each one by itself."""


@dataclass(frozen=True)
class KernelSet:
    """Every set computes the same values, up to rounding. Any set runs on any platform."""

    mesh: AnyMesh
    platform: str
    expert_parallel: int = 1
    """How many data shards divide a layer's experts between them."""
    name: ClassVar[str]
    """Also of the platform that the set is made for."""

    @property
    def shapes(self) -> Shapes:
        return SHAPES[self.name]

    @property
    def interpret(self) -> bool:
        """Whether the set's Pallas kernels run in the interpreter."""
        return self.platform != self.name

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


# Part: A pool of the delta rule's states, as one chip holds it. Place 0 is nobody's.

BLANK = -1


class Places(NamedTuple):
    """Where each sequence's state is, and where its next goes. None reads what another writes."""

    source: Int[Array, "*sequence"]
    """BLANK stands for zeros."""
    target: Int[Array, "*sequence"]

    def read(self, pool: PyTree) -> PyTree:
        def of_array(array: Array) -> Array:
            found = array.at[jnp.maximum(self.source, 0)].get(mode="promise_in_bounds")
            is_blank = jnp.expand_dims(self.source == BLANK, range(self.source.ndim, found.ndim))
            return jnp.where(is_blank, 0, found)

        return jax.tree.map(of_array, pool)

    def write(self, pool: PyTree, states: PyTree) -> PyTree:
        def of_array(array: Array, new: Array) -> Array:
            return array.at[self.target].set(new, mode="promise_in_bounds")

        return jax.tree.map(of_array, pool, states)


# Part: Cached keys and values, as one chip holds them.

type KVCache = Float[Array, "page kv_head 2 token size"]
"""One layer's pool: for each head of each page, keys and then values. Page 0 is in no sequence."""


class NewTokens(NamedTuple):
    """Keys and values on their way into a cache. Those of padding go to page 0."""

    entries: Float[Array, "token kv_head 2 size"]
    pages: Int[Array, " token"]
    offsets: Int[Array, " token"]


class Contexts(NamedTuple):
    """Each token attends to the first `lengths` tokens of its sequence. Padding has none."""

    pages: Int[Array, "sequence page"]
    sequence: Int[Array, " token"]
    lengths: Int[Array, " token"]


def pages_spanned(tokens: int, page_tokens: int) -> int:
    """The most pages that so many neighbouring tokens can lie in."""
    return (tokens - 2) // page_tokens + 2


# Part: What both the learner and the sampler ask of a set: routed experts, and the delta rule.

type Hidden = Float[Array, "row token embed"]
type Choices = Int[Array, "row token choice"]
"""Each token's experts. A negative number is none, and costs nothing."""
type Shares = Float32[Array, "row token choice"]
type Activate = Callable[[Array, Array], Array]
"""Joins the results of an MLP's gate and up projections, number by number."""


class ExpertLinear(NamedTuple):
    weight: Float[Array, "expert out inner"]
    bias: Float[Array, "expert out"] | None


class ExpertWeights(NamedTuple):
    gate: ExpertLinear
    up: ExpertLinear
    down: ExpertLinear

    @property
    def experts(self) -> int:
        return self.gate.weight.shape[0]


class DeltaInputs(NamedTuple):
    """As the projections give them, before the convolution."""

    q: Float[Array, "*batch key_head key_size"]
    k: Float[Array, "*batch key_head key_size"]
    v: Float[Array, "*batch key_head group value_size"]
    log_decay: Float32[Array, "*batch key_head group"]
    beta: Float32[Array, "*batch key_head group"]
    """How much of the state's error a token corrects, from 0 to 1."""


class DeltaFilters(NamedTuple):
    """Of the convolution. The last tap meets the token itself."""

    q: Float[Array, "*row key_head key_size tap"]
    k: Float[Array, "*row key_head key_size tap"]
    v: Float[Array, "*row key_head group value_size tap"]


class DeltaState(NamedTuple):
    """All that a layer keeps of a sequence. It begins as zeros."""

    recent: Float[Array, "*sequence key_head tap-1 channel"]
    """The convolution's last inputs, oldest first. The channels are those of q, k and v."""
    memory: Float32[Array, "*sequence key_head group key_size value_size"]


type DeltaOutputs = Float[Array, "*batch key_head group value_size"]
type Delta = Callable[[DeltaInputs, DeltaFilters], DeltaOutputs]


class LayerKernels(KernelSet, abc.ABC):
    """For each token, the delta rule decays the memory S, adds `k (beta (v - S'k))'` and gives S'q.

    Before that q, k and v go through a causal convolution and a SiLU, and q and k are normalised.
    """

    @abc.abstractmethod
    def training_experts(
        self,
        x: Hidden,
        choices: Choices,
        shares: Shares,
        weights: ExpertWeights,
        activate: Activate,
    ) -> Hidden:
        """The sum of each token's experts' MLPs, weighted by their shares. No token is dropped."""

    @abc.abstractmethod
    def decoding_experts(
        self,
        x: Hidden,
        choices: Choices,
        shares: Shares,
        weights: ExpertWeights,
        activate: Activate,
    ) -> Hidden:
        """The same for prefill and decoding. It need not have a gradient."""

    @abc.abstractmethod
    def packed_delta(self, positions: Int[Array, "row token"]) -> Delta:
        """Over packed rows, where each reply goes on from its prompt. Each row has its filters."""

    @abc.abstractmethod
    def delta_chunk(
        self, inputs: DeltaInputs, filters: DeltaFilters, state: DeltaState, count: Int[Array, ""]
    ) -> tuple[DeltaOutputs, DeltaState]:
        """On one chip. One sequence goes on from its state by the first `count` of a few tokens."""


# Part: What the sampler asks of a set of kernels.

type ChipQueries = Float[Array, "token kv_head group size"]
type Reads = PyTree
"""What attention will read, in a form of the set's own. It is worked out once for all layers."""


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
    def prefill_reads(
        self, contexts: Contexts, page_tokens: int, window: int | None = None
    ) -> Reads:
        """The tokens of each sequence are side by side, and in order.

        With a `window`, a token sees only so many, with itself. No page before them is read.
        """

    @abc.abstractmethod
    def decode_reads(
        self,
        contexts: Contexts,
        page_tokens: int,
        shared_pages: Int[Array, " token"],
        most_shared: int,
        window: int | None = None,
    ) -> Reads:
        """Each sequence has one token. Neighbours tend to have their `shared_pages` in common."""

    @abc.abstractmethod
    def cached_attention(
        self, q: ChipQueries, cache: KVCache, reads: Reads, sinks: Sinks | None = None
    ) -> Float32[Array, "token kv_head group size"]:
        """The tokens themselves are in the cache already."""

    @abc.abstractmethod
    def write(self, cache: KVCache, new: NewTokens) -> KVCache:
        """Stores any tokens."""

    @abc.abstractmethod
    def append(self, cache: KVCache, new: NewTokens) -> KVCache:
        """Stores tokens of which no two are in one page, but for page 0."""

    @abc.abstractmethod
    def decoding_delta(
        self, inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, places: Places
    ) -> tuple[DeltaOutputs, DeltaState]:
        """Each sequence goes on by one token, from one place of the pool to another or the same."""


# Part: What the learner asks of a set of kernels.

_COMPILER_OPTIONS: dict[str, dict[str, str | int]] = {
    # By default XLA keeps buffers alive to run more side by side, and leaves wide vectors unused.
    "cpu": {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_prefer_vector_width": 512,
    },
    # XLA would split a large product over its weight's shards, and add up the parts in bfloat16.
    "tpu": {"xla_jf_spmd_threshold_for_windowed_einsum_mib": "1000000"},
}


class Attend(Protocol):
    def __call__(self, q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None, /) -> Queries: ...


class Window(NamedTuple):
    """A token sees only the last `size` of its sequence, which need not be its neighbours."""

    size: int
    positions: Int[Array, "row token"]


def windows_at(
    positions: Int[Array, "row token"], sizes: Iterable[int | None], longest: int
) -> dict[int | None, Window | None]:
    """A window that is as long as the `longest` sequence hides nothing."""
    windows = {}
    for size in sorted(sizes, key=lambda size: size or 0):
        windows[size] = Window(size, positions) if size and size < longest else None
    return windows


class Mixers(NamedTuple):
    """All that looks across the tokens of some packed rows."""

    attention: Mapping[int | None, Attend]
    """By the size of its window."""
    delta: Delta


class LayerStack(NamedTuple):
    """Layers that are alike."""

    step: Callable[[PyTree, hax.NamedArray, PyTree], tuple[hax.NamedArray, PyTree]]
    """Applies one to the hidden states. It also takes its `inputs`, and gives integer outputs."""
    layers: hax.nn.Stacked
    inputs: PyTree
    """Integer arrays, with an entry for each layer."""
    gradient_sum: hax.nn.Stacked | None
    """Only for a set that `sums_in_place`. The gradient of `layers` comes out added to it."""

    def layer(self, arrays: Sequence[Array]) -> PyTree:
        """The layer that has one entry of each of the arrays of `layers`."""
        first = jax.eval_shape(lambda: self.layers.get_layer(0))
        return jax.tree.unflatten(jax.tree.structure(first), arrays)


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


class TrainingKernels(LayerKernels, abc.ABC):
    @property
    def training_options(self) -> dict[str, str | int]:
        return _COMPILER_OPTIONS.get(self.platform, {})

    def packed_mixers(
        self,
        visible_until: Int[Array, "row token"],
        positions: Int[Array, "row token"],
        longest: int,
        windows: Iterable[int | None],
    ) -> Mixers:
        def delta(inputs: DeltaInputs, filters: DeltaFilters) -> Array:
            return self.packed_delta(positions)(inputs, for_each_row(filters, len(positions)))

        attention = {}
        for size, window in windows_at(positions, windows, longest).items():
            attention[size] = self.packed_attention(visible_until, longest, window)
        return Mixers(attention, delta)

    @abc.abstractmethod
    def packed_attention(
        self, visible_until: Int[Array, "row token"], longest: int, window: Window | None = None
    ) -> Attend:
        """Token i sees token j if j <= i < visible_until[j], and so at most `longest` tokens."""

    @abc.abstractmethod
    def part_attention(
        self,
        visible_until: Int[Array, "row token"],
        places: Int[Array, "row query"],
        window: Window | None = None,
    ) -> Attend:
        """The same, for the queries at some `places` of each row, and all of its keys.

        The places ascend, and come in whole blocks of `shapes.row_unit`.
        """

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
    def scan_stacks(
        self, x: hax.NamedArray, stacks: Sequence[LayerStack], offload: bool = False
    ) -> tuple[hax.NamedArray, list[PyTree]]:
        """Applies the first layer of each stack, then the second, and gives each stack's outputs.

        It decides what the backward pass computes again. To `offload` is to leave that only each
        layer's input, on the host.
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


__all__ = [
    "Activate",
    "Attend",
    "Delta",
    "DeltaFilters",
    "DeltaInputs",
    "DeltaOutputs",
    "DeltaState",
    "Dense",
    "ExpertLinear",
    "ExpertWeights",
    "Kernels",
    "Keys",
    "LayerKernels",
    "LayerStack",
    "Mixers",
    "Queries",
    "SamplingKernels",
    "Sinks",
    "Targets",
    "ToLogits",
    "TokenScores",
    "TrainingKernels",
    "Window",
    "windows_at",
]


class Kernels(TrainingKernels, SamplingKernels):
    """A whole set. Each set's package has a module for either half."""
