"""The model's pass over one microbatch, whose rows may be whole or shared by several chips."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from slicerl.kernels.interface import Kernels, Mixers, Targets, TokenScores
from slicerl.learner.objective import Choices, RoutingSums
from slicerl.learner.packing import Microbatch
from slicerl.learner.sequence_parallel import RowParts, part_mixers
from slicerl.learner.spec import LearnerSpec
from slicerl.model import forward
from slicerl.model.modules import Decoder


class Scored(NamedTuple):
    scores: TokenScores
    """The chips that share a row each get all of these."""
    routing: RoutingSums | None
    """Here they count each token once. None for a model with no experts."""


class _Inputs(NamedTuple):
    """Of the tokens that each chip computes."""

    tokens: Array
    positions: Array
    is_input: Array
    recorded: Choices | None


class _Wanted(NamedTuple):
    """The trained tokens that a chip's inputs predict."""

    source: Array
    ids: Array
    real: Array


@dataclass(frozen=True)
class Scorer:
    """Finds each trained token's log-prob, and the entropy there if the loss can use that."""

    spec: LearnerSpec
    kernels: Kernels
    parts: RowParts
    offload: bool

    def __call__(
        self, model: Decoder, batch: Microbatch[Array], gradient_sum: Decoder | None = None
    ) -> Scored:
        """The chips that share a row each have a copy of it."""
        of_rows = self._of_whole_rows if self.parts.count == 1 else self._of_shared_rows
        scores, routing = of_rows(model, batch, gradient_sum)
        logprobs = jnp.where(batch.sequence > 0, scores.logprobs, 0)
        return Scored(scores._replace(logprobs=logprobs), routing)

    def _of_whole_rows(
        self, model: Decoder, batch: Microbatch[Array], gradient_sum: Decoder | None
    ) -> Scored:
        mixers = self.kernels.packed_mixers(
            batch.visible_until,
            batch.positions,
            self.spec.longest_sequence,
            self.spec.architecture.windows,
        )
        wanted = _Wanted(batch.source, batch.target, batch.sequence > 0)
        return self._scored(model, self._inputs(batch), mixers, wanted, gradient_sum)

    def _of_shared_rows(
        self, model: Decoder, batch: Microbatch[Array], gradient_sum: Decoder | None
    ) -> Scored:
        parts = self.parts
        places = parts.places(*batch.tokens.shape)
        mixers = part_mixers(self.kernels, parts, batch, self.spec)
        inputs = jax.tree.map(lambda array: _at(array, places), self._inputs(batch))
        listed = parts.listed(batch.source, batch.sequence > 0)
        wanted = _Wanted(listed.source, _at(batch.target, listed.token), listed.real)
        scores, routing = self._scored(model, inputs, mixers, wanted, gradient_sum)
        scores = jax.tree.map(lambda part: _at(parts.joined(part), listed.found_at), scores)
        return Scored(scores, routing)

    def _inputs(self, batch: Microbatch[Array]) -> _Inputs:
        recorded = batch.routing
        if recorded is not None:
            layers = self.spec.architecture.routed_layers
            recorded = recorded.reshape(*batch.tokens.shape, layers, -1)
        return _Inputs(batch.tokens, batch.positions, batch.is_input, recorded)

    def _scored(
        self,
        model: Decoder,
        inputs: _Inputs,
        mixers: Mixers,
        wanted: _Wanted,
        gradient_sum: Decoder | None,
    ) -> Scored:
        spec = self.spec
        replayed = inputs.recorded if spec.replay_routing else None
        hidden, own = forward.scanned(
            model,
            inputs.tokens,
            inputs.positions,
            mixers,
            self.kernels,
            gradient_sum,
            offload=self.offload,
            routing=replayed,
            real=inputs.is_input,
        )
        scores = self.kernels.head_logprobs(
            Targets(_at(hidden, wanted.source), wanted.ids, wanted.real),
            model.head_weight,
            spec.to_logits,
            with_entropy=bool(spec.entropy_coef) or spec.own_loss is not None,
        )
        experts = spec.architecture.experts
        if own is None or experts is None:
            return Scored(scores, None)
        counted = jax.vmap(lambda none, source, real: none.at[source].max(real))(
            jnp.zeros_like(inputs.is_input), wanted.source, wanted.real
        )
        used = own if replayed is None else replayed
        return Scored(scores, RoutingSums.of(own, inputs.recorded, used, counted, experts.count))


def _at(rows: Array, places: Array) -> Array:
    """Some tokens of each row."""
    return jnp.take_along_axis(rows, places.reshape(places.shape + (1,) * (rows.ndim - 2)), 1)
