"""What the learner asks of a set of kernels."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import haliax as hax
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from slicerl.kernels.interface.common import KernelSet, Keys, Queries, ToLogits

type Attend = Callable[[Queries, Keys, Keys], Queries]
type LayerStep = Callable[[PyTree, hax.NamedArray], hax.NamedArray]
"""Applies one layer to the hidden states."""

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


class TrainingKernels(KernelSet, abc.ABC):
    @property
    def training_options(self) -> dict[str, str | int]:
        return _COMPILER_OPTIONS.get(self.platform, {})

    @abc.abstractmethod
    def packed_attention(self, visible_until: Int[Array, "row token"], longest: int) -> Attend:
        """Token i sees token j if j <= i < visible_until[j], and so at most `longest` tokens."""

    @abc.abstractmethod
    def part_attention(
        self, visible_until: Int[Array, "row token"], places: Int[Array, "row query"]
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

    @abc.abstractmethod
    def scan_offloading(
        self, step: LayerStep, x: hax.NamedArray, layers: hax.nn.Stacked
    ) -> hax.NamedArray:
        """Like `scan_layers`. The backward pass is left only each layer's input, on the host."""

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
