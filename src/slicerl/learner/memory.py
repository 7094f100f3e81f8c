"""Estimates the learner's memory from the shapes of the model and the rows. It imports no JAX.

The peak is the state, plus what the forward pass keeps, plus the working arrays of the head or of
one layer. tests/compiled holds the sum against XLA's compiler for an H100.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from slicerl.devices.hardware import MeshShape
from slicerl.kernels.keep import Keep
from slicerl.kernels.shapes import (
    LANES,
    SHAPES,
    Shapes,
    expert_block_rows,
    expert_blocks,
    pairs_per_round,
)
from slicerl.model.architecture import Architecture
from slicerl.model.spec import (
    AttentionSpec,
    DeltaSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    periodic_runs,
)
from slicerl.worker.job import Job

_MARGIN = 1.05
"""XLA lays all temporaries out in one buffer, which is about this much larger than they are."""
_TPU_MARGIN = 1.15
"""More, since the terms were not fitted to a TPU's compiler."""
_CUBLAS_ALIGNMENT = 8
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
        # These never run at the same time.
        steps = (self._step(layers, tokens) for layers in _scan_steps(self._model.layers))
        working = max(self._lookup(tokens), self._head(tokens), *steps)
        backward_pass = self._kept(tokens) + self._routing(length) + self._rearranged() + working
        margin = _TPU_MARGIN if self._is_for_tpu else _MARGIN
        reordering = 3 * 4 * self._by_head / (self.mesh.data * self.mesh.model)
        return self.state + max(margin * backward_pass, self._update(), reordering)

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
        trained = job.trained_parameters
        held = model.parameters - trained if self._trains_all else 0
        # Weights are held in float32, and once more rounded to the compute dtype.
        per_weight = 4 + job.item_bytes % 4
        per_trained = 4 + _STATE_BYTES.get(self._levanter_optimizer, 8)
        if job.config.sampling.quantize_weights and not job.lora:
            per_trained += 1
        total = per_weight * (trained + held) + per_trained * trained
        if job.lora or job.is_teacher or job.keeps_reference:
            total += job.item_bytes * model.parameters
        if job.teacher and job.config.teacher.slice is None:
            total += job.item_bytes * job.teacher.architecture.parameters
        if self._trains_all and model.vocab_size % self.mesh.model:  # Each TP shard has all of it.
            total += (self.mesh.model - 1) * (per_weight + per_trained) * _tables(model)
        # These are put back in order to be published. In float32 the passes have a copy too.
        total += (2 if job.item_bytes == 2 else 8) * self._by_head
        return total / (self.mesh.data * self.mesh.model)

    @property
    def _model(self) -> Architecture:
        return self.job.architecture

    @property
    def _is_for_tpu(self) -> bool:
        return self.shapes is SHAPES["tpu"]

    @property
    def _trains_all(self) -> bool:
        return not (self.job.lora or self.job.is_teacher)

    @functools.cached_property
    def _trains_experts(self) -> bool:
        """Whether routed experts or their adapters have a gradient, which needs their inputs."""
        experts = (name for name in self._model.adaptable() if ".experts." in name)
        return self._trains_all or any(map(self.job.trainable.adapts, experts))

    @property
    def _by_head(self) -> int:
        """The trained weights that `HeadOrder` reorders. Adapters have too few to count."""
        model = self._model
        if self.mesh.model == 1 or not self._trains_all:
            return 0
        return sum(delta.projected.size * model.hidden for delta in model.deltas)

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
        if self._levanter_optimizer not in _ORTHOGONALIZING or not self._trains_all:
            return 0
        model = self._model
        grams = model.hidden**2
        if experts := model.experts:
            side = min(experts.width, model.hidden)
            grams = max(grams, experts.count * side**2 // self.mesh.model)
        return 2 * 4 * len(model.layers) * grams

    # What stays from the forward pass until the backward pass.

    def _kept(self, tokens: float) -> float:
        model = self._model
        inputs = _INPUTS_IN_TRANSIT if self.layout.offload_activations else len(model.layers)
        inputs = 1 if self.job.is_teacher else min(inputs, len(model.layers))
        results = sum(self._kept_results(layer, tokens) for layer in model.layers)
        # The layers' embeddings are held with their projection and their gradient.
        results += 3 * len(model.layers) * model.layer_embedding * tokens
        lenders = (attention for attention in model.attentions if attention.lends_kv)
        results += sum(4 * one.kv_heads * one.head_dim for one in lenders) * tokens
        return self.job.item_bytes * (inputs * model.hidden * tokens + results)

    def _kept_results(self, layer: LayerSpec, tokens: float) -> float:
        levels = self._results(layer, tokens)
        return sum(values for level, values in levels.items() if level <= self.layout.keep)

    def _results(self, layer: LayerSpec, tokens: float) -> dict[Keep, float]:
        """Returns how many values of a layer's results each level adds."""
        hidden = self._model.hidden
        mixer = layer.mixer
        chips = self.mesh.model
        projections = attended = 0.0
        if mixer:
            shapes = mixer.projections(hidden).values()
            *inward, _ = [shape[0] for shape in shapes if len(shape) == 2]
            projections = tokens * (sum(inward) / chips + hidden * bool(layer.mlp))
        if isinstance(mixer, AttentionSpec):
            # Each head also has its softmax's normaliser, in float32.
            per_head = self.shapes.head_size(mixer.head_dim) + 4 / self.job.item_bytes
            attended = tokens * mixer.heads * per_head / chips
        elif mixer:
            projections += self._delta_results(mixer, tokens)
        inner = self._inner(layer, tokens)
        normed_outputs = bool(layer.names.after_mlp) + bool(layer.per_layer)
        return {
            Keep.ATTENTION: attended,
            Keep.PROJECTIONS: projections,
            Keep.GATE: inner if layer.mlp and layer.mlp.gated else 0,
            Keep.MATMULS: inner + normed_outputs * tokens * hidden,
        }

    def _inner(self, layer: LayerSpec, tokens: float) -> float:
        """Returns how many values the up projections of a layer's MLPs give."""
        dense = _dense_mlp(layer)
        values = tokens * dense.width / self.mesh.model if dense else 0
        if isinstance(layer.mlp, ExpertsSpec):
            values += self._expert_rows(layer.mlp, tokens) * layer.mlp.width
        return values

    def _routing(self, length: int) -> float:
        """Returns the row's recorded routing, and the router's choices for this chip's tokens."""
        tokens = length / self.layout.sequence_parallel
        return recorded_choices(self._model) * (2 * length + 2 * 4 * tokens)

    def _rearranged(self) -> float:
        """Returns a GPU's copy of its shards of the layers, with the gathered axis first."""
        if self.mesh.data == 1 or self._is_for_tpu:
            return 0
        model = self._model
        weights = model.parameters - _tables(model)
        return self.job.item_bytes * weights / (self.mesh.data * self.mesh.model)

    # The working arrays of each part of the model. The multiples are those of compiled programs.

    def _lookup(self, tokens: float) -> float:
        """Returns the embedding lookup, in which a chip looks up its columns for all rows."""
        model = self._model
        widest = max(model.hidden, len(model.layers) * model.layer_embedding)
        columns = math.ceil(widest / self.mesh.data / LANES) * LANES
        return 2 * 4 * self.mesh.data * tokens * columns

    def _head(self, tokens: float) -> float:
        """Returns the logits, the hidden states, and the weight if it is gathered."""
        model = self._model
        item_bytes = self.job.item_bytes
        is_divided = self._is_for_tpu or model.vocab_size % self.mesh.model == 0
        vocabulary = model.vocab_size / (self.mesh.model if is_divided else 1)
        chunk = self.shapes.tokens_with_logits(math.ceil(tokens))
        # A chunk is in float32. Beside it is its gradient, or what is kept of all chunks.
        rounded = math.ceil(tokens / chunk) * chunk if self.layout.keep == Keep.LOGITS else chunk
        total = (4 * chunk + item_bytes * rounded) * vocabulary
        if math.prod(self.mesh) > 1:
            slices = self.shapes.vocabulary_slices(math.ceil(tokens))
            total += (item_bytes + 4 * self._trains_all) * vocabulary * model.hidden / slices
            if self._trains_all and self.layout.keep == Keep.LOGITS:
                # Only the backward pass has the weight's gradient, and its chunks are rounded.
                total -= (4 - item_bytes) * chunk * vocabulary
        if model.vocab_size % _CUBLAS_ALIGNMENT and not self._is_for_tpu:
            # XLA pads a copy of the weight or of its gradient.
            total += (4 if self._trains_all else item_bytes) * vocabulary * model.hidden
        if self.layout.keep >= Keep.MATMULS:
            # Outside a loop, XLA does not recompute even norms and activation functions.
            alone = _unrepeated(model.layers)
            total += item_bytes * sum(self._waiting(layer, tokens) for layer in alone)
        return total + 4 * item_bytes * tokens * model.hidden

    def _step(self, layers: tuple[LayerSpec, ...], tokens: float) -> float:
        """Returns the peak of one step of the scan: a layer at work, while the others wait."""
        waiting = sum(self._waiting(layer, tokens) for layer in layers)
        more = max(self._layer(layer, tokens) - self._waiting(layer, tokens) for layer in layers)
        return self.job.item_bytes * (waiting + more)

    def _waiting(self, layer: LayerSpec, tokens: float) -> float:
        """Returns the values for its weights' gradients, which XLA leaves to the end of a step."""
        results = self._results(layer, tokens)
        values = results[Keep.PROJECTIONS]
        if isinstance(layer.mlp, MlpSpec):
            values += self._gathered(layer)
        if isinstance(layer.mixer, DeltaSpec):
            values -= self._delta_results(layer.mixer, tokens)
        values += (2 + _norms(layer)) * self._model.hidden * tokens
        if isinstance(layer.mlp, ExpertsSpec) and layer.mlp.norm:
            # The norms around them hold on to the experts' inputs and outputs, row by row.
            values += 2 * self._expert_rows(layer.mlp, tokens) * self._model.hidden
        if not isinstance(layer.mlp, ExpertsSpec) or self._trains_experts:
            gates = (1 if self.layout.keep >= Keep.GATE else 2) * results[Keep.GATE]
            values += gates + 2 * self._inner(layer, tokens)
        return values

    def _layer(self, layer: LayerSpec, tokens: float) -> float:
        """Returns the values that a layer's backward pass recomputes, and their gradients."""
        hidden = self._model.hidden
        values = (4 + _norms(layer)) * hidden * tokens - self._kept_results(layer, tokens)
        if isinstance(layer.mixer, DeltaSpec):
            values += self._delta(layer.mixer, tokens)
            if self.layout.keep >= Keep.PROJECTIONS:  # Its kernels take copies of what was kept.
                values += self._delta_results(layer.mixer, tokens)
        elif layer.mixer:
            values += self._attention(layer.mixer, tokens)
        if dense := _dense_mlp(layer):
            # The gate, the up projection and their product, and gradients in two more arrays.
            values += (3 + 2 * dense.gated) * dense.width * tokens / self.mesh.model
        if isinstance(layer.mlp, ExpertsSpec):
            values += self._experts(layer.mlp, tokens)
        return values + self._gathered(layer)

    def _experts(self, experts: ExpertsSpec, tokens: float) -> float:
        """Returns how many values routed experts hold. Frozen ones need not hold their inputs."""
        hidden = experts.inputs(self._model.hidden)
        if self._trains_experts:
            per_row = 2 * (experts.matrices + experts.bias) * experts.width + 3 * hidden
        else:
            per_row = (1 + experts.gated) * experts.width + hidden + max(experts.width, hidden)
        values = self._expert_rows(experts, tokens) * per_row
        pooled = math.ceil(tokens * self.layout.expert_parallel)
        pairs = pooled * experts.chosen
        chips = self.layout.expert_parallel * self.mesh.model
        if self._is_for_tpu or pairs_per_round(pairs, chips) == pairs:
            return values
        # Rounds sum the pool's tokens in float32. The multiple is fitted to a GPU's compiler.
        return values + 13 * pooled * hidden * 4 / self.job.item_bytes

    def _gathered(self, layer: LayerSpec) -> float:
        """Returns how many values of a layer's whole weights and their gradients a chip holds."""
        if math.prod(self.mesh) == 1:
            return 0
        hidden = self._model.hidden
        weights: float = sum(map(math.prod, layer.tensor_shapes(hidden).values()))
        if isinstance(layer.mlp, ExpertsSpec):
            routed = sum(map(math.prod, layer.mlp.routed(hidden).values()))
            # The experts' three matrices and their gradients are never all there at once.
            share = 0.75 if self._trains_all and not self._is_for_tpu else 1
            weights += share * routed / self.layout.expert_parallel - routed
        # A TPU computes one layer while the next one's weights are on their way.
        layers = 2 if self._is_for_tpu else 1
        return layers * (1 + self._trains_all) * weights / self.mesh.model

    def _attention(self, attention: AttentionSpec, tokens: float) -> float:
        """Returns how many values attention holds: queries, keys, values and results."""
        length = tokens * self.layout.sequence_parallel
        head_size = self.shapes.head_size(attention.head_dim)
        values = 3 * attention.heads * (1 + attention.gated) * head_size * tokens
        # The whole row's keys and values are on every chip that shares it.
        values += 5 * attention.kv_heads * head_size * length
        if self.shapes.holds_all_scores:
            values += 3 * attention.heads * tokens * length * 4 / self.job.item_bytes
        return values / self.mesh.model

    def _delta(self, delta: DeltaSpec, tokens: float) -> float:
        """Returns how many values the delta rule holds. A chip runs some heads of the whole row."""
        chunk = self.shapes.delta_chunk
        # The convolution's inputs and outputs, and two memories for each chunk, with gradients.
        values = 4 * (delta.key_heads * delta.channels + delta.state_values / chunk)
        values += delta.value_heads * (4 * chunk + 2 * delta.key_dim + 2 * delta.value_dim)
        return values * tokens * self.layout.sequence_parallel / self._delta_chips(delta)

    def _delta_results(self, delta: DeltaSpec, tokens: float) -> float:
        """Returns the values of its outputs, and of each chunk's two matrices and two memories."""
        chunk = self.shapes.delta_chunk
        values = delta.value_heads * (delta.value_dim + 2 * chunk) + 2 * delta.state_values / chunk
        return values * tokens * self.layout.sequence_parallel / self._delta_chips(delta)

    def _delta_chips(self, delta: DeltaSpec) -> int:
        """Returns among how many chips a row's heads are divided. Any further ones repeat work."""
        heads = delta.key_heads // self.mesh.model
        return self.mesh.model * math.gcd(self.layout.sequence_parallel, heads)

    def _expert_rows(self, experts: ExpertsSpec, tokens: float) -> int:
        """Returns the rows of a chip's grouped matmuls, with each expert's in whole blocks."""
        chips = self.layout.expert_parallel * self.mesh.model
        pairs = math.ceil(tokens * self.layout.expert_parallel) * experts.chosen
        own = math.ceil(experts.count / chips)
        block = expert_block_rows(pairs // chips, own, self.shapes.max_expert_block)
        return block * expert_blocks(pairs_per_round(pairs, chips), own, block)


@functools.cache
def _scan_steps(layers: tuple[LayerSpec, ...]) -> set[tuple[LayerSpec, ...]]:
    """Returns the layers of each step of a scan. Those that do not repeat are like one step."""
    runs = periodic_runs(layers)
    steps = {tuple(layers[place[0]] for place in run) for run in runs if len(run[0]) > 1}
    return steps | {_unrepeated(layers)} - {()}


@functools.cache
def _unrepeated(layers: tuple[LayerSpec, ...]) -> tuple[LayerSpec, ...]:
    return tuple(layers[run[0][0]] for run in periodic_runs(layers) if len(run[0]) == 1)


def _tables(model: Architecture) -> int:
    """Returns the weights that have an axis of token ids."""
    columns = (1 if model.tied else 2) * model.hidden + len(model.layers) * model.layer_embedding
    return model.vocab_size * columns


def _norms(layer: LayerSpec) -> int:
    """Returns how many norms of the hidden states a layer has."""
    in_experts = 5 if isinstance(layer.mlp, ExpertsSpec) and layer.mlp.norm else 0
    return len(layer.names.norms) + in_experts


def _dense_mlp(layer: LayerSpec) -> MlpSpec | None:
    """Returns the MLP that all of a layer's tokens go through."""
    return layer.mlp.shared if isinstance(layer.mlp, ExpertsSpec) else layer.mlp


def recorded_choices(model: Architecture) -> int:
    """Returns how many experts a token is routed to, in all layers together."""
    return model.routed_layers * model.experts.chosen if model.experts else 0
