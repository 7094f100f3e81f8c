"""An estimate of the learner's memory, from the shapes alone. It errs on the high side."""

import math
from dataclasses import dataclass

from slicerl.devices.hardware import Hardware, MeshShape, host_memory
from slicerl.kernels.shapes import LANES, Shapes
from slicerl.worker.job import Job

# Splash's blocks of the mask: five for each key of a row, or six for each query of a part.
_MASK_BYTES_PER_TOKEN = 25_000
_MASK_BYTES_PER_PART_TOKEN = 31_000
_INPUTS_IN_TRANSIT = 3
"""How many layers' inputs are on a chip while they are offloaded."""
# The rest is for Ray's object store, the step's microbatches and checkpoints on their way out.
_OFFLOADING_SHARE = 0.4


@dataclass(frozen=True)
class RowLayout:
    """Where a row's activations are kept. The gradient does not depend on it."""

    sequence_parallel: int = 1
    offload_activations: bool = False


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
        layer_inputs = self.job.item_bytes * min(kept, len(model.layers)) * model.hidden * tokens
        logits = 2 * 4 * self.shapes.tokens_with_logits(math.ceil(tokens)) * model.vocab_size
        return (
            self.state
            + layer_inputs
            + logits / self.mesh.model
            + self._attention(length)
            # These never run at the same time.
            + max(self._lookup(tokens), self._one_layer(tokens), self._head(tokens))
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
        model = job.architecture
        trained = model.parameters
        if job.lora:
            trained = job.lora.rank * sum(map(sum, model.layer_matrices()))
        frozen = model.parameters if job.lora or job.config.learner.kl_coef else 0
        # In float32 the weights, two moments and the gradient sum. Then the cast, its gradient and
        # the snapshot. The embedding is looked up in float32.
        per_trained = 16 + 3 * job.item_bytes
        total = per_trained * trained + job.item_bytes * frozen + 4 * self._embedding
        return total / (self.mesh.data * self.mesh.model)

    @property
    def _embedding(self) -> int:
        return self.job.architecture.vocab_size * self.job.architecture.hidden

    def _lookup(self, tokens: float) -> float:
        """A chip looks up its few columns of the embedding for all rows, and trades them."""
        columns = math.ceil(self.job.architecture.hidden / self.mesh.data / LANES) * LANES
        return 2 * 4 * self.mesh.data * tokens * columns

    def _one_layer(self, tokens: float) -> float:
        """Its gathered weights, their gradient, and its activations with theirs."""
        model = self.job.architecture
        weights = (model.parameters - self._embedding * (1 if model.tied else 2)) / len(
            model.layers
        )
        activations = 8 * model.layer.mlp.width / self.mesh.model + 16 * model.hidden
        return self.job.item_bytes * (2 * weights / self.mesh.model + tokens * activations)

    def _head(self, tokens: float) -> float:
        """As much of it as is gathered at a time, and the hidden states, each with a gradient."""
        slices = self.shapes.vocabulary_slices(math.ceil(tokens))
        gathered = self._embedding / (slices * self.mesh.model)
        return (self.job.item_bytes + 4) * (gathered + 2 * tokens * self.job.architecture.hidden)

    def _attention(self, length: int) -> float:
        attention = self.job.architecture.layer.attention
        tokens = length / self.layout.sequence_parallel
        scores = 3 * 4 * attention.heads * tokens * length if self.shapes.holds_all_scores else 0
        if self.layout.sequence_parallel == 1:
            return scores / self.mesh.model + _MASK_BYTES_PER_TOKEN * length
        # One layer's keys and values are whole on every chip, with gradients summed in float32.
        whole = 2 * attention.kv_heads * attention.head_dim * (2 * self.job.item_bytes + 4) * length
        return (scores + whole) / self.mesh.model + _MASK_BYTES_PER_PART_TOKEN * tokens


def room_on_host(hardware: Hardware) -> float:
    """The bytes that each device may offload."""
    return _OFFLOADING_SHARE * (host_memory(hardware) or math.inf)
