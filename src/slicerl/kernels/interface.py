"""`Kernels`, the interface of a set of kernels, and the types of its arguments.

Every set computes the same values up to rounding, and any set runs on any platform. No code outside
this package asks which device it runs on.

In the shapes, a `row` is several sequences packed into one for training, and `group` counts the
query heads that share one key-value head.
"""

import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from slicerl.devices.mesh import AnyMesh, for_each_row
from slicerl.kernels.accumulation import Weight
from slicerl.kernels.attention_metadata import Contexts
from slicerl.kernels.keep import Keep
from slicerl.kernels.kv_cache import KVCache, NewTokens
from slicerl.kernels.quantization import Matrix
from slicerl.kernels.shapes import SHAPES, Shapes

MASK_VALUE = -1e30
"""The score or logit of what is masked. It is finite, so that 0 * log 0 is 0, also in gradients."""
ZERO_STATE = -1
"""An index into a pool of delta-rule states that reads as zeros: a sequence's initial state."""

_TRAINING_OPTIONS: dict[str, dict[str, str | int]] = {
    # By default XLA keeps buffers alive to run more side by side, and leaves wide vectors unused.
    "cpu": {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_prefer_vector_width": 512,
    },
    "gpu": {
        # cuBLAS then reads a layer's weights in their stack, and adds their gradient into its sum.
        "xla_gpu_enable_dynamic_slice_fusion": True,
        "xla_gpu_enable_triton_gemm": False,
        # Joining the matmuls that share an input would copy their weights and their results.
        "xla_gpu_dot_merger_threshold_mb": 0,
    },
    # XLA would split a large matmul over its weight's shards, and add up the parts in bfloat16.
    "tpu": {"xla_jf_spmd_threshold_for_windowed_einsum_mib": "1000000"},
}
_SAMPLING_OPTIONS: dict[str, dict[str, str | int]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # These are XLA's defaults and WHILE. Without it, the host waits for each step of a loop.
    "gpu": {
        "xla_gpu_enable_command_buffer": (
            "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
        )
    },
}
# cuBLAS adds the residual itself, and its first choice is as fast as a tuned one, and repeatable.
_ONLY_CUBLAS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}

type Hidden = Float[Array, "row token embed"]
type Dense = Callable[[hax.nn.Linear, hax.NamedArray], hax.NamedArray]
"""Applies a linear layer to its input."""


# Attention in training.

type Queries = Float[Array, "row token kv_head group head_dim"]
"""Queries that are already scaled. Attention's output has the same shape."""
type Keys = Float[Array, "row token kv_head head_dim"]
"""Keys or values."""
type Sinks = Float[Array, "kv_head group"]
"""Attention sinks: one more score in each head's softmax, which has no value."""


class Attend(Protocol):
    """Attention whose mask is already fixed."""

    def __call__(self, q: Queries, k: Keys, v: Keys, sinks: Sinks | None = None, /) -> Queries: ...


class Window(NamedTuple):
    """A sliding window: a token sees the last `size` tokens of its sequence, with itself.

    It goes by `positions` in the sequence, since those tokens need not be neighbours in the row.
    """

    size: int
    positions: Int[Array, "row token"]


def windows_by_size(
    positions: Int[Array, "row token"], sizes: Iterable[int | None], longest: int
) -> dict[int | None, Window | None]:
    """Returns the window of each size, or None for one that covers the `longest` sequence."""
    windows = {}
    for size in sorted(sizes, key=lambda size: size or 0):
        windows[size] = Window(size, positions) if size and size < longest else None
    return windows


# The paged KV cache, as one chip holds it.

type ChipQueries = Float[Array, "token kv_head group head_dim"]
"""Attention's output for one chip's batch in prefill or decoding, in the type of its queries."""
type AttentionMetadata = PyTree
"""What a batch's attention reads and writes, in a form of the set's own. All layers share it."""


# Routed experts.

type ExpertIds = Int[Array, "row token choice"]
"""The experts that each token goes to. A negative id means none, and costs nothing."""
type RoutingWeights = Float32[Array, "row token choice"]
"""The weight of each chosen expert's output in the token's sum."""
type Activate = Callable[[Array | None, Array], Array]
"""Combines the outputs of an MLP's gate, if it has one, and its up projection, entry by entry."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertAdapter:
    """LoRA on one projection of all experts: it adds `scale * up @ down` to each one's weight."""

    down: Float[Array, "expert rank inner"]
    up: Float[Array, "expert out rank"]
    scale: float = field(metadata={"static": True})


class ExpertLinear(NamedTuple):
    """One projection of all experts of a layer."""

    weight: Float[Array, "expert out inner"]
    bias: Float[Array, "expert out"] | None
    scale: Float32[Array, "expert out"] | None = None
    """Each output's scale, if the weight is in 8 bits. Only a sampler's can be."""
    adapter: ExpertAdapter | None = None


class ExpertWeights(NamedTuple):
    """The MLPs of all experts of a layer."""

    gate: ExpertLinear | None
    up: ExpertLinear
    down: ExpertLinear

    @property
    def experts(self) -> int:
        return self.up.weight.shape[0]


# The gated delta rule and Mamba-2, which the module `delta_rule` defines.


class DeltaInputs(NamedTuple):
    """A delta-rule layer's inputs as its projections give them, before the convolution."""

    q: Float[Array, "*batch key_head key_dim"]
    k: Float[Array, "*batch key_head key_dim"]
    v: Float[Array, "*batch key_head group value_dim"]
    log_decay: Float32[Array, "*batch key_head group"]
    beta: Float32[Array, "*batch key_head group"]
    """How much of the memory's error a token corrects, from 0 to 1, or Mamba-2's time step."""


class DeltaFilters(NamedTuple):
    """The weights of the causal convolution. The last tap multiplies the token itself."""

    q: Float[Array, "*row key_head key_dim tap"]
    k: Float[Array, "*row key_head key_dim tap"]
    v: Float[Array, "*row key_head group value_dim tap"]
    skip: Float32[Array, "*row key_head group"] | None = None
    """Set for Mamba-2: how much of v goes straight to the output. A bias then precedes the taps."""

    @property
    def is_mamba(self) -> bool:
        return self.skip is not None

    @property
    def reach(self) -> int:
        """How many earlier tokens the convolution reads."""
        return self.q.shape[-1] - 1 - self.is_mamba


class DeltaState(NamedTuple):
    """All that a delta-rule layer keeps of a sequence. It begins as zeros."""

    recent: Float[Array, "*sequence key_head tap-1 channel"]
    """The convolution's last inputs, oldest first. The channels are those of q, k and v."""
    memory: Float32[Array, "*sequence key_head group key_dim value_dim"]
    """The recurrent state."""


type DeltaOutputs = Float[Array, "*batch key_head group value_dim"]
type Delta = Callable[[DeltaInputs, DeltaFilters], DeltaOutputs]
"""The delta rule over tokens whose sequences are already fixed."""


class StateIndices(NamedTuple):
    """Where in a pool each sequence's state is read from, and where its next state is written.

    In decoding, no sequence reads what another writes. Index 0 belongs to no sequence, and a
    `target` of 0 marks an idle slot.
    """

    source: Int[Array, "*sequence"]
    """`ZERO_STATE` for a sequence that has no state yet."""
    target: Int[Array, "*sequence"]

    def read(self, pool: PyTree) -> PyTree:
        def read_array(array: Array) -> Array:
            found = array.at[jnp.maximum(self.source, 0)].get(mode="promise_in_bounds")
            state_axes = range(self.source.ndim, found.ndim)
            return jnp.where(jnp.expand_dims(self.source == ZERO_STATE, state_axes), 0, found)

        return jax.tree.map(read_array, pool)

    def write(self, pool: PyTree, states: PyTree) -> PyTree:
        def write_array(array: Array, new: Array) -> Array:
            return array.at[self.target].set(new, mode="promise_in_bounds")

        return jax.tree.map(write_array, pool, states)


# The layers and the head.

type ToLogits = Callable[[Float32[Array, "... id"], Int[Array, " id"]], Float32[Array, "... id"]]
"""Turns the head's raw outputs for some token ids into the policy's logits, element by element."""


class Mixers(NamedTuple):
    """The sequence mixers of a batch: the operations that look across tokens."""

    attention: Mapping[int | None, Attend]
    """Attention for each size of sliding window. None is full attention."""
    delta: Delta
    is_cached: bool = False
    """Whether attention goes through a KV cache, to which latent attention hands its latents."""


class HeadAdapter(NamedTuple):
    """LoRA on the head, for some tokens. It adds `narrow @ up.T` to the head's raw outputs."""

    narrow: Float[Array, "*token rank"]
    """The hidden states times the adapter's first factor, and times its scale."""
    up: Float[Array, "vocab rank"]


class Targets(NamedTuple):
    """The tokens whose log-probs are wanted. They are at the front of each row."""

    hidden: Hidden
    """The final hidden state that predicts each token."""
    ids: Int[Array, "row token"]
    real: Bool[Array, "row token"]
    """False for padding."""
    adapter: HeadAdapter | None = None


class TokenScores(NamedTuple):
    """Each target's log-prob, and the entropy of the distribution that it came from."""

    logprobs: Float32[Array, "row token"]
    entropy: Float32[Array, "row token"]


@dataclass(frozen=True)
class Kernels(abc.ABC):
    """A set of kernels for one mesh: all that the learner and the sampler do differently by device.

    Methods whose arrays have an axis of rows work on the whole mesh. Those for the KV cache and for
    the sampler's delta-rule states work on one chip's arrays, inside the caller's `shard_map`.
    """

    mesh: AnyMesh
    platform: str
    expert_parallel: int = 1
    """The number of data shards that divide a layer's experts between them."""
    keep: Keep = Keep.INPUTS
    """What training's backward pass does not recompute."""
    is_repeatable: bool = False
    """Whether training must give the same bits in every run."""
    name: ClassVar[str]
    """The set's name, which is also that of the platform that it is made for."""

    @property
    def shapes(self) -> Shapes:
        return SHAPES[self.name]

    @property
    def interpret(self) -> bool:
        """Whether the set's Pallas kernels run in the interpreter."""
        return self.platform != self.name

    @property
    def can_queue_calls(self) -> bool:
        """Whether queueing calls is free. On a CPU, a queued call takes its memory at once."""
        return self.platform != "cpu"

    @property
    def compiles_ahead(self) -> bool:
        """Whether the learner compiles before its first batch. A CPU has no idle cores for that."""
        return self.platform != "cpu"

    @property
    def training_options(self) -> dict[str, str | int]:
        """XLA's options for the learner's programs."""
        options = _TRAINING_OPTIONS.get(self.platform, {})
        if self.is_repeatable and self.platform == "gpu":
            # XLA would sum the embedding's gradient with atomic additions, in any order.
            return options | {"xla_gpu_exclude_nondeterministic_ops": True}
        return options

    def sampling_options(self, *, has_8_bit_weights: bool) -> dict[str, str | int]:
        """Returns XLA's options for the sampler's programs."""
        options = _SAMPLING_OPTIONS.get(self.platform, {})
        # cuBLAS cannot widen 8 bits as it reads them, and only the `gpu` set has a kernel for that.
        uses_cublas = self.platform == "gpu" and (self.name == "gpu" or not has_8_bit_weights)
        return options | _ONLY_CUBLAS if uses_cublas else options

    def compute_dtype(self, setting: str) -> np.dtype:
        """Returns the type that the setting `model.dtype` means on this platform."""
        automatic = "float32" if self.platform == "cpu" else "bfloat16"
        return jnp.dtype(automatic if setting == "auto" else setting)

    def in_precision[F: Callable[..., Any]](self, dtype: np.dtype, program: F) -> F:
        """Returns `program` with its matmuls as exact as `dtype`. A CPU's always are."""
        return program if self.platform == "cpu" else unrounded(dtype, program)

    # Training.

    def packed_mixers(
        self,
        visible_until: Int[Array, "row token"],
        positions: Int[Array, "row token"],
        longest: int,
        windows: Iterable[int | None],
    ) -> Mixers:
        """Returns attention for each size of window, and the delta rule, over packed rows."""

        def delta(inputs: DeltaInputs, filters: DeltaFilters) -> DeltaOutputs:
            return self.packed_delta(positions)(inputs, for_each_row(filters, len(positions)))

        attention = {}
        for size, window in windows_by_size(positions, windows, longest).items():
            attention[size] = self.packed_attention(visible_until, longest, window)
        return Mixers(attention, delta)

    @abc.abstractmethod
    def packed_attention(
        self, visible_until: Int[Array, "row token"], longest: int, window: Window | None = None
    ) -> Attend:
        """Returns attention in which token i sees token j if j <= i < visible_until[j].

        `longest` is the longest sequence, so no token sees more tokens than that.
        """

    @abc.abstractmethod
    def part_attention(
        self,
        visible_until: Int[Array, "row token"],
        query_indices: Int[Array, "row query"],
        window: Window | None = None,
    ) -> Attend:
        """Returns `packed_attention` for a part of each row's queries, and all of its keys.

        It serves sequence parallelism. `query_indices` says where in the row the queries are. They
        ascend, and come in whole blocks of `shapes.row_unit`.
        """

    @abc.abstractmethod
    def packed_delta(self, positions: Int[Array, "row token"]) -> Delta:
        """Returns the delta rule over packed rows, in which each reply continues its prompt.

        The result takes a copy of the filters for each row.
        """

    @abc.abstractmethod
    def training_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        """Applies a linear layer, whose arrays are each a `Weight`, to whole rows of tokens."""

    @abc.abstractmethod
    def training_experts(
        self,
        x: Hidden,
        expert_ids: ExpertIds,
        routing_weights: RoutingWeights,
        weights: ExpertWeights,
        activate: Activate,
    ) -> Hidden:
        """Returns the weighted sum of the outputs of each token's experts. No token is dropped."""

    @abc.abstractmethod
    def head_logprobs(
        self,
        targets: Targets,
        weight: Weight,
        to_logits: ToLogits,
        *,
        with_entropy: bool,
    ) -> TokenScores:
        """Applies the language-model head, and returns the targets' log-probs and entropies.

        The scores of padding, and the entropy if it is not asked for, may be any number.
        """

    @abc.abstractmethod
    def jit_accumulate(
        self, accumulate: Callable[..., tuple[PyTree, list[Array]]], out_shardings: PyTree
    ) -> Any:
        """Compiles `accumulate(gradient_sum, ...)`, whose first argument is donated.

        `accumulate` returns its results and a list of its large activations, whose memory a set may
        reuse in the next call. The compiled function returns the results alone.
        """

    # Prefill and decoding. None of these needs a gradient.

    @abc.abstractmethod
    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        """Applies a linear layer to the few tokens of a prefill batch or a decode step."""

    @abc.abstractmethod
    def decoding_experts(
        self,
        x: Hidden,
        expert_ids: ExpertIds,
        routing_weights: RoutingWeights,
        weights: ExpertWeights,
        activate: Activate,
    ) -> Hidden:
        """Computes `training_experts` for the few tokens of a prefill batch or a decode step."""

    @abc.abstractmethod
    def decoding_logits(
        self,
        hidden: Float[Array, "slot embed"],
        weight: Matrix,
        to_logits: ToLogits,
    ) -> Float32[Array, "slot vocab"]:
        """Applies the language-model head, and returns all logits of each slot."""

    @abc.abstractmethod
    def attention_metadata(self, contexts: Contexts) -> AttentionMetadata:
        """Returns what `paged_attention` needs to know of a batch, once for all layers."""

    @abc.abstractmethod
    def paged_attention(
        self,
        new: NewTokens,
        cache: KVCache,
        metadata: AttentionMetadata,
        sinks: Sinks | None = None,
    ) -> tuple[ChipQueries, KVCache]:
        """Stores a batch's keys and values in the cache, and has its queries attend to that."""

    @abc.abstractmethod
    def prefill_delta(
        self,
        inputs: DeltaInputs,
        filters: DeltaFilters,
        pool: DeltaState,
        indices: StateIndices,
        counts: Int[Array, " chunk"],
    ) -> tuple[DeltaOutputs, DeltaState]:
        """Advances a state by the first `counts` tokens of each of a batch's chunks, in order.

        A chunk may read the state that an earlier one writes. One with no tokens writes index 0.
        """

    @abc.abstractmethod
    def decoding_delta(
        self, inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, indices: StateIndices
    ) -> tuple[DeltaOutputs, DeltaState]:
        """Advances each sequence's state by one token, and returns the outputs and the new pool."""


def unrounded[F: Callable[..., Any]](dtype: np.dtype, function: F) -> F:
    """Returns `function` with no matmul's inputs rounded, if it computes in float32.

    By default a TPU rounds them to bfloat16, and a GPU to TF32. The setting is read as each matmul
    is traced, so it reaches into libraries and Pallas kernels. A custom derivative's backward pass
    is covered only if `function` itself takes the gradient.
    """
    return jax.default_matmul_precision("highest")(function) if dtype == np.float32 else function
