"""An estimate of the learner's memory, from the shapes alone. It errs on the high side."""

import math
from dataclasses import dataclass

from slicerl.devices.hardware import Hardware, MeshShape, host_memory
from slicerl.kernels.shapes import (
    DELTA_CHUNK,
    DELTA_STRETCH,
    LANES,
    TPU_TRAINING,
    Shapes,
    masks_of_a_window,
    pairs_at_a_time,
)
from slicerl.model.architecture import Architecture
from slicerl.model.spec import DeltaSpec, ExpertsSpec, LayerSpec, MlpSpec
from slicerl.worker.job import Job

# Splash's blocks of the mask: five for each key of a row, or six for each query of a part.
_MASK_BYTES_PER_TOKEN = 25_000
_MASK_BYTES_PER_PART_TOKEN = 31_000
_MASK_BYTES_PER_BLOCK_AND_TOKEN = 5_000
_INPUTS_IN_TRANSIT = 3
"""How many layers' inputs are on a chip while they are offloaded."""
# The rest is for Ray's object store, the step's microbatches and checkpoints on their way out.
_OFFLOADING_SHARE = 0.4


@dataclass(frozen=True)
class RowLayout:
    """Where a row's activations are computed and kept. The gradient does not depend on it."""

    sequence_parallel: int = 1
    offload_activations: bool = False
    expert_parallel: int = 1


PLAIN = RowLayout()


@dataclass(frozen=True)
class Estimate:
    """Bytes for each device, with rows of some `length`."""

    job: Job
    shapes: Shapes
    mesh: MeshShape
    layout: RowLayout

    def on_device(self, length: int) -> float:
        model = self.job.architecture
        tokens = length / self.layout.sequence_parallel
        kept = _INPUTS_IN_TRANSIT if self.layout.offload_activations else len(model.layers)
        kept = 1 if self.job.is_teacher else kept
        layer_inputs = self.job.item_bytes * min(kept, len(model.layers)) * model.hidden * tokens
        logits = 2 * 4 * self.shapes.tokens_with_logits(math.ceil(tokens)) * model.vocab_size
        return (
            self.state
            + layer_inputs
            + logits / self.mesh.model
            + self._attention(length)
            + self._routing(length)
            # These never run at the same time.
            + max(self._lookup(tokens), self._largest_layer(tokens), self._head(tokens))
        )

    def on_host(self, length: int) -> float:
        if not self.layout.offload_activations:
            return 0
        model = self.job.architecture
        tokens = length / self.layout.sequence_parallel
        return self.job.item_bytes * len(model.layers) * model.hidden * tokens

    @property
    def state(self) -> float:
        """What does not depend on the rows."""
        job = self.job
        trained, frozen = self._trained_and_frozen()
        # In float32 the weights, two moments and the gradient sum. Then the cast, its gradient and
        # the snapshot. The embedding is looked up in float32.
        total = (16 + 3 * job.item_bytes) * trained + frozen + 4 * self._embedding
        if job.teacher and job.config.teacher.slice is None:
            total += job.item_bytes * job.teacher.architecture.parameters
        return total / (self.mesh.data * self.mesh.model)

    def _trained_and_frozen(self) -> tuple[int, int]:
        """The number of trained weights, and the bytes of the others."""
        job = self.job
        model = job.architecture
        whole = job.item_bytes * model.parameters
        if job.is_teacher:
            return 0, whole
        if job.lora:
            return job.lora.rank * sum(map(sum, model.layer_matrices())), whole
        held = job.trainable.frozen_parameters(model)
        return model.parameters - held, (4 + job.item_bytes) * held + whole * job.has_reference

    @property
    def _embedding(self) -> int:
        return self.job.architecture.vocab_size * self.job.architecture.hidden

    def _lookup(self, tokens: float) -> float:
        """A chip looks up its few columns of the embedding for all rows, and trades them."""
        columns = math.ceil(self.job.architecture.hidden / self.mesh.data / LANES) * LANES
        return 2 * 4 * self.mesh.data * tokens * columns

    def _largest_layer(self, tokens: float) -> float:
        return max(self._layer(layer, tokens) for layer in set(self.job.architecture.layers))

    def _layer(self, layer: LayerSpec, tokens: float) -> float:
        """Its gathered weights, their gradient, and its activations with theirs."""
        hidden = self.job.architecture.hidden
        weights = sum(map(math.prod, layer.tensor_shapes(hidden).values()))
        total = self.job.item_bytes * tokens * 16 * hidden
        if isinstance(layer.mixer, DeltaSpec):
            total += self._delta(layer.mixer, tokens)
        if isinstance(layer.mlp, ExpertsSpec):
            weights -= sum(map(math.prod, layer.mlp.routed(hidden).values()))
            total += self._experts(layer.mlp, tokens) + self._mlp(layer.mlp.shared, tokens)
        else:
            total += self._mlp(layer.mlp, tokens)
        return total + self.job.item_bytes * 2 * weights / self.mesh.model

    def _mlp(self, mlp: MlpSpec | None, tokens: float) -> float:
        return self.job.item_bytes * tokens * 8 * mlp.width / self.mesh.model if mlp else 0

    def _experts(self, experts: ExpertsSpec, tokens: float) -> float:
        hidden = self.job.architecture.hidden
        chips = self.layout.expert_parallel * self.mesh.model
        pooled = math.ceil(tokens * self.layout.expert_parallel)
        pairs = pairs_at_a_time(pooled * experts.chosen, chips)
        # The gradient is transposed after the grouped product. Rounds each add theirs to a sum.
        copies = (1 if self.job.lora else 3) + (pairs < pooled * experts.chosen)
        weights = copies * sum(map(math.prod, experts.routed(hidden).values())) / chips
        activations = pairs * (8 * experts.width + 4 * hidden)
        return self.job.item_bytes * (weights + activations) + 3 * 4 * pooled * hidden

    def _delta(self, delta: DeltaSpec, tokens: float) -> float:
        """A chip goes through the whole row, for its share of the heads."""
        sharing = self.layout.sequence_parallel
        chips = self.mesh.model * math.gcd(sharing, delta.key_heads // self.mesh.model)
        length = tokens * sharing
        channels = delta.key_heads * delta.channels
        # What each tap meets, and in float32 the rule's inputs and outputs with their gradients.
        of_the_row = length * channels * ((delta.taps + 2) * self.job.item_bytes + 3 * 4)
        # Two memories and what each recalls, and some ten arrays of every pair of tokens.
        of_a_chunk = 4 * delta.state_values + 10 * delta.value_heads * DELTA_CHUNK * LANES
        stretches = length / (DELTA_CHUNK * DELTA_STRETCH)
        memories = 4 * (DELTA_STRETCH * of_a_chunk + stretches * 2 * delta.state_values)
        return (of_the_row + memories) / chips

    def _head(self, tokens: float) -> float:
        """As much of it as is gathered at a time, and the hidden states, each with a gradient."""
        slices = self.shapes.vocabulary_slices(math.ceil(tokens))
        gathered = self._embedding / (slices * self.mesh.model)
        return (self.job.item_bytes + 4) * (gathered + 2 * tokens * self.job.architecture.hidden)

    def _attention(self, length: int) -> float:
        attention = self.job.architecture.attention
        tokens = length / self.layout.sequence_parallel
        scores = 3 * 4 * attention.heads * tokens * length if self.shapes.holds_all_scores else 0
        masks = tokens * sum(map(self._mask_bytes, self.job.architecture.windows))
        if self.layout.sequence_parallel == 1:
            return scores / self.mesh.model + masks
        # One layer's keys and values are whole on every chip, with gradients summed in float32.
        whole = 2 * attention.kv_heads * attention.head_dim * (2 * self.job.item_bytes + 4) * length
        return (scores + whole) / self.mesh.model + masks

    def _mask_bytes(self, window: int | None) -> int:
        if window and window < self.job.episode_tokens:
            return _MASK_BYTES_PER_BLOCK_AND_TOKEN * masks_of_a_window(
                window, TPU_TRAINING.row_unit
            )
        is_whole = self.layout.sequence_parallel == 1
        return _MASK_BYTES_PER_TOKEN if is_whole else _MASK_BYTES_PER_PART_TOKEN

    def _routing(self, length: int) -> float:
        """The row's record, and for this chip's tokens that and the router's own choices."""
        tokens = length / self.layout.sequence_parallel
        return recorded_choices(self.job.architecture) * (2 * length + 2 * 4 * tokens)


def recorded_choices(model: Architecture) -> int:
    """How many experts a token has, in all layers together."""
    return model.routed_layers * model.experts.chosen if model.experts else 0


def room_on_host(hardware: Hardware) -> float:
    """The bytes that each device may offload."""
    return _OFFLOADING_SHARE * (host_memory(hardware) or math.inf)
