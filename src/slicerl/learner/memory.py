"""Estimates the learner's memory from the shapes of the model and the rows. It imports no JAX.

The peak is the state, plus what the forward pass keeps, plus the working arrays of the head or of
one layer. tests/compiled holds the sum against XLA's compiler for an H100.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from slicerl.devices.hardware import MeshShape
from slicerl.kernels.keep import Keep
from slicerl.kernels.shapes import DELTA_CHUNK, LANES, Shapes, pairs_per_round
from slicerl.model.architecture import Architecture
from slicerl.model.spec import AttentionSpec, DeltaSpec, ExpertsSpec, LayerSpec, MlpSpec
from slicerl.worker.job import Job

_INPUTS_IN_TRANSIT = 3
"""How many layers' inputs are on a chip while they are offloaded."""
_STATE_BYTES = {"kron": 12, "mars": 12, "soap": 25}
"""Of optimiser state for each weight, for Levanter's optimisers that have more than AdamW's 8."""
_ORTHOGONALIZING = ("muon", "muonh", "namo", "namod", "scion")


@dataclass(frozen=True)
class RowLayout:
    """Where a row's activations are computed and kept. The gradient does not depend on it."""

    sequence_parallel: int = 1
    offload_activations: bool = False
    expert_parallel: int = 1
    keep: Keep = Keep.INPUTS


@dataclass(frozen=True)
class MemoryEstimate:
    """An estimate of the learner's memory, in bytes for each device."""

    job: Job
    shapes: Shapes
    mesh: MeshShape
    layout: RowLayout

    def on_device(self, length: int) -> float:
        """Returns the peak on the device, with rows of `length` tokens."""
        tokens = length / self.layout.sequence_parallel
        layers = set(self._model.layers)
        # These never run at the same time.
        working = max(
            self._lookup(tokens),
            self._head(tokens),
            *(self._layer(layer, tokens) for layer in layers),
        )
        return self.state + max(
            self._kept(tokens) + self._routing(length) + working, self._update()
        )

    def on_host(self, length: int) -> float:
        """Returns the activations that are offloaded to the host, with rows of `length` tokens."""
        if not self.layout.offload_activations:
            return 0
        tokens = length / self.layout.sequence_parallel
        return self.job.item_bytes * len(self._model.layers) * self._model.hidden * tokens

    @property
    def state(self) -> float:
        """The bytes that do not depend on the rows: weights, gradient and optimiser state."""
        job = self.job
        model = self._model
        trained = held = 0
        if job.lora:
            trained = job.lora.rank * sum(map(sum, model.layer_matrices()))
        elif not job.is_teacher:
            held = job.trainable.frozen_parameters(model)
            trained = model.parameters - held
        # Weights are held in float32, and once more rounded to the compute dtype.
        per_weight = 4 + job.item_bytes % 4
        per_trained = 4 + _STATE_BYTES.get(self._levanter_optimizer, 8)
        if job.config.sampling.quantize_weights and not job.lora:
            per_trained += 1
        total = per_weight * (trained + held) + per_trained * trained
        if job.lora or job.is_teacher or job.has_reference:
            total += job.item_bytes * model.parameters
        if job.teacher and job.config.teacher.slice is None:
            total += job.item_bytes * job.teacher.architecture.parameters
        return total / (self.mesh.data * self.mesh.model)

    @property
    def _model(self) -> Architecture:
        return self.job.architecture

    @property
    def _levanter_optimizer(self) -> str:
        """The lower-case name of `learner.optimizer`, if that is one of Levanter's configs."""
        optimizer = self.job.config.learner.optimizer
        if isinstance(optimizer, Mapping):
            return optimizer["type"].lower()
        return type(optimizer).__name__.removesuffix("Config").lower()

    def _update(self) -> float:
        """Returns the temporaries of an update that orthogonalises a whole stack at once.

        Levanter keeps two Gram matrices for each layer, whole on every chip.
        """
        job = self.job
        if self._levanter_optimizer not in _ORTHOGONALIZING or job.lora or job.is_teacher:
            return 0
        model = self._model
        grams = model.hidden**2
        if experts := model.experts:
            side = min(experts.width, model.hidden)
            grams = max(grams, experts.count * side**2 // self.mesh.model)
        return 2 * 4 * len(model.layers) * grams

    # What the forward pass keeps for the backward pass.

    def _kept(self, tokens: float) -> float:
        model = self._model
        inputs = _INPUTS_IN_TRANSIT if self.layout.offload_activations else len(model.layers)
        inputs = 1 if self.job.is_teacher else min(inputs, len(model.layers))
        values: float = inputs * model.hidden
        for layer in model.layers:
            by_level = self._results(layer)
            values += sum(size for level, size in by_level.items() if level <= self.layout.keep)
        return self.job.item_bytes * values * tokens

    def _results(self, layer: LayerSpec) -> dict[Keep, float]:
        """Returns how many values of a layer's results each level keeps for one token."""
        hidden = self._model.hidden
        mixer = layer.mixer
        shapes = mixer.projections(hidden).values()
        *inward, (_, mixed) = [shape for shape in shapes if len(shape) == 2]
        if isinstance(mixer, AttentionSpec):
            # Each head also has its softmax's normaliser, in float32.
            mixed = mixer.heads * (self.shapes.head_size(mixer.head_dim) + 4 // self.job.item_bytes)
        width = layer.mlp.width
        if isinstance(layer.mlp, ExpertsSpec):
            width = layer.mlp.chosen * width + (layer.mlp.shared.width if layer.mlp.shared else 0)
        chips = self.mesh.model
        return {
            Keep.ATTENTION: mixed / chips,
            Keep.PROJECTIONS: sum(outputs for outputs, _ in inward) / chips + hidden,
            Keep.GATE: width / chips,
            Keep.MATMULS: width / chips + (hidden if layer.names.after_mlp else 0),
        }

    def _routing(self, length: int) -> float:
        """Returns the row's recorded routing, and the router's choices for this chip's tokens."""
        tokens = length / self.layout.sequence_parallel
        return recorded_choices(self._model) * (2 * length + 2 * 4 * tokens)

    # The working arrays of each part of the model.

    def _lookup(self, tokens: float) -> float:
        """Returns the embedding lookup, in which a chip looks up its columns for all rows."""
        columns = math.ceil(self._model.hidden / self.mesh.data / LANES) * LANES
        return 2 * 4 * self.mesh.data * tokens * columns

    def _head(self, tokens: float) -> float:
        """Returns the logits, and the head's weight and hidden states, each with a gradient."""
        model = self._model
        item_bytes = self.job.item_bytes
        vocabulary = model.vocab_size / self.mesh.model
        logits = 2 * 4 * self.shapes.tokens_with_logits(math.ceil(tokens)) * vocabulary
        if self.layout.keep >= Keep.LOGITS:
            logits += item_bytes * tokens * vocabulary
        gathered = vocabulary * model.hidden / self.shapes.vocabulary_slices(math.ceil(tokens))
        return logits + (item_bytes + 4) * (gathered + 2 * tokens * model.hidden)

    def _layer(self, layer: LayerSpec, tokens: float) -> float:
        """Returns a layer's gathered weights and its activations, each with their gradient."""
        hidden = self._model.hidden
        weights = sum(map(math.prod, layer.tensor_shapes(hidden).values()))
        total = self.job.item_bytes * tokens * 16 * hidden
        if isinstance(layer.mixer, DeltaSpec):
            total += self._delta(layer.mixer, tokens)
        else:
            total += self._attention(layer.mixer, tokens)
        if isinstance(layer.mlp, ExpertsSpec):
            weights -= sum(map(math.prod, layer.mlp.routed(hidden).values()))
            total += self._experts(layer.mlp, tokens) + self._mlp(layer.mlp.shared, tokens)
        else:
            total += self._mlp(layer.mlp, tokens)
        return total + self.job.item_bytes * 2 * weights / self.mesh.model

    def _attention(self, attention: AttentionSpec, tokens: float) -> float:
        length = tokens * self.layout.sequence_parallel
        total = 3 * 4 * attention.heads * tokens * length if self.shapes.holds_all_scores else 0
        if self.layout.sequence_parallel > 1:
            # The row's keys and values are whole on every chip, with gradients summed in float32.
            values = 2 * attention.kv_heads * attention.head_dim * length
            total += (2 * self.job.item_bytes + 4) * values
        return total / self.mesh.model

    def _delta(self, delta: DeltaSpec, tokens: float) -> float:
        """Returns the delta rule's arrays. A chip runs the whole row, for some of the heads."""
        sharing = self.layout.sequence_parallel
        chips = self.mesh.model * math.gcd(sharing, delta.key_heads // self.mesh.model)
        # The convolution's inputs and outputs, and two memories for each chunk, with gradients.
        values = 4 * (delta.key_heads * delta.channels + delta.state_values / DELTA_CHUNK)
        values += delta.value_heads * (4 * DELTA_CHUNK + 2 * delta.key_dim + 2 * delta.value_dim)
        return self.job.item_bytes * values * tokens * sharing / chips

    def _mlp(self, mlp: MlpSpec | None, tokens: float) -> float:
        return self.job.item_bytes * tokens * 8 * mlp.width / self.mesh.model if mlp else 0

    def _experts(self, experts: ExpertsSpec, tokens: float) -> float:
        hidden = self._model.hidden
        chips = self.layout.expert_parallel * self.mesh.model
        pooled = math.ceil(tokens * self.layout.expert_parallel)
        pairs = pairs_per_round(pooled * experts.chosen, chips)
        # The gradient is transposed after the gmm, and with several rounds each adds to a sum.
        copies = (1 if self.job.lora else 3) + (pairs < pooled * experts.chosen)
        weights = copies * sum(map(math.prod, experts.routed(hidden).values())) / chips
        activations = pairs * (6 * experts.width + 3 * hidden)
        return self.job.item_bytes * (weights + activations) + 3 * 4 * pooled * hidden


def recorded_choices(model: Architecture) -> int:
    """Returns how many experts a token is routed to, in all layers together."""
    return model.routed_layers * model.experts.chosen if model.experts else 0
