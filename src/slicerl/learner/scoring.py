"""The model's pass over a microbatch, which gives the log-prob of each trained token."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from slicerl.kernels.accumulation import read
from slicerl.kernels.interface import Kernels, Mixers, Targets, TokenScores
from slicerl.learner.packing import Microbatch
from slicerl.learner.sequence_parallel import RowParts, part_mixers
from slicerl.model.architecture import Architecture
from slicerl.model.decoder import Decoder, PolicyLogits

type LayerChoices = Int[Array, "row token layer choice"]


class RoutingSums(NamedTuple):
    """Counts of a model's expert routing, which add up over microbatches.

    They count only inputs that predict trained tokens, so neither padding nor a shared prompt
    changes them.
    """

    load: Int[Array, "layer expert"]
    differed: Int[Array, ""] | None
    """How many tokens the learner would route differently from the sampler, in some layer."""

    @staticmethod
    def of(
        own: LayerChoices,
        recorded: LayerChoices | None,
        used: LayerChoices,
        counted: Bool[Array, "row token"],
        experts: int,
    ) -> "RoutingSums":
        """Counts the router's `own` choices, the sampler's `recorded` ones and those `used`."""
        is_used = (used[..., None] == jnp.arange(experts)) & counted[..., None, None, None]
        load = is_used.sum((0, 1, 3))
        if recorded is None:
            return RoutingSums(load, None)
        was_recorded = (own[..., None] == recorded[..., None, :]).any(-1)
        return RoutingSums(load, (counted & ~was_recorded.all((2, 3))).sum())

    def metrics(self, tokens: int) -> dict[str, float]:
        busiest = self.load.max(1) / self.load.mean(1)
        metrics = {"expert_imbalance": float(busiest.mean())}
        if self.differed is not None:
            metrics["routing_differed"] = int(self.differed) / tokens
        return metrics


class Scored(NamedTuple):
    """The result of the model's pass over a microbatch."""

    scores: TokenScores
    """Each of the chips that share a row gets all of that row's."""
    routing: RoutingSums | None
    """These count each token once, however many chips share it. None for a dense model."""


class _ChipInputs(NamedTuple):
    """The input tokens that each chip computes with."""

    tokens: Array
    positions: Array
    is_input: Array
    recorded: LayerChoices | None


class _ChipTargets(NamedTuple):
    """The trained tokens that a chip's inputs predict."""

    source: Array
    ids: Array
    real: Array


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """Computes each trained token's log-prob, and the entropy there if it is asked for."""

    architecture: Architecture
    to_logits: PolicyLogits
    longest_sequence: int
    replay_routing: bool
    with_entropy: bool
    kernels: Kernels
    parts: RowParts
    offload: bool

    def __call__(self, model: Decoder, batch: Microbatch[Array]) -> Scored:
        """Scores a microbatch. The chips that share a row must each have a copy of it."""
        score_rows = self._score_whole_rows if self.parts.count == 1 else self._score_shared_rows
        scores, routing = score_rows(model, batch)
        logprobs = jnp.where(batch.sequence > 0, scores.logprobs, 0)
        return Scored(scores._replace(logprobs=logprobs), routing)

    def _score_whole_rows(self, model: Decoder, batch: Microbatch[Array]) -> Scored:
        mixers = self.kernels.packed_mixers(
            batch.visible_until,
            batch.positions,
            self.longest_sequence,
            self.architecture.windows,
        )
        targets = _ChipTargets(batch.source, batch.target, batch.sequence > 0)
        return self._score(model, self._inputs(batch), mixers, targets)

    def _score_shared_rows(self, model: Decoder, batch: Microbatch[Array]) -> Scored:
        parts = self.parts
        indices = parts.token_indices(*batch.tokens.shape)
        mixers = part_mixers(
            self.kernels, parts, batch, self.architecture.windows, self.longest_sequence
        )
        inputs = jax.tree.map(lambda array: _take_tokens(array, indices), self._inputs(batch))
        local = parts.local_targets(batch.source, batch.sequence > 0)
        targets = _ChipTargets(local.source, _take_tokens(batch.target, local.token), local.real)
        scores, routing = self._score(model, inputs, mixers, targets)
        scores = jax.tree.map(
            lambda part: _take_tokens(parts.all_gather(part), local.found_at), scores
        )
        return Scored(scores, routing)

    def _inputs(self, batch: Microbatch[Array]) -> _ChipInputs:
        recorded = batch.routing
        if recorded is not None:
            layers = self.architecture.routed_layers
            recorded = recorded.reshape(*batch.tokens.shape, layers, -1)
        return _ChipInputs(batch.tokens, batch.positions, batch.is_input, recorded)

    def _score(
        self,
        model: Decoder,
        inputs: _ChipInputs,
        mixers: Mixers,
        targets: _ChipTargets,
    ) -> Scored:
        replayed = inputs.recorded if self.replay_routing else None
        hidden, own = model.forward(
            inputs.tokens,
            inputs.positions,
            mixers,
            self.kernels,
            offload=self.offload,
            routing=replayed,
            real=inputs.is_input,
        )
        hidden = _take_tokens(hidden, targets.source)
        if self.architecture.is_classifier:  # Its one output stands for the next token's log-prob.
            (weight,) = read(model.head_weight)
            outputs = (hidden.astype(jnp.float32) * weight.astype(jnp.float32)).sum(-1)
            return Scored(TokenScores(outputs, jnp.zeros_like(outputs)), None)
        scores = self.kernels.head_logprobs(
            Targets(hidden, targets.ids, targets.real, model.head_adapter(hidden)),
            model.head_weight,
            self.to_logits,
            with_entropy=self.with_entropy,
        )
        experts = self.architecture.experts
        if own is None or experts is None:
            return Scored(scores, None)
        counted = jax.vmap(lambda none, source, real: none.at[source].max(real))(
            jnp.zeros_like(inputs.is_input), targets.source, targets.real
        )
        used = own if replayed is None else replayed
        return Scored(scores, RoutingSums.of(own, inputs.recorded, used, counted, experts.count))


def _take_tokens(rows: Array, indices: Array) -> Array:
    """Returns the tokens at `indices` of each row."""
    return jnp.take_along_axis(rows, indices.reshape(indices.shape + (1,) * (rows.ndim - 2)), 1)
