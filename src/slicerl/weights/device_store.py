"""Passes published weights to samplers on the learner's own devices, with no trip to the host."""

from collections.abc import Callable, Mapping

from slicerl.errors import StaleWeightsError
from slicerl.model.skeleton import Leaf, Weights
from slicerl.types import TPShard, Version, WeightChunk

type Converter = Callable[[Weights, Mapping[str, Leaf]], Weights]
"""Makes a sampler's arrays from the learner's arrays and their leaves. It shares no memory."""


class DeviceStore:
    """Holds versions as the very arrays that the samplers compute with, so a swap copies nothing.

    It holds only the newest version and one that is being evaluated, which are all that the replay
    buffer can ask for. A sampler sets `convert` when it is built.
    """

    convert: Converter

    def __init__(self) -> None:
        self._versions: dict[Version, Weights] = {}

    def put(
        self,
        weights: Weights,
        leaves: Mapping[str, Leaf],
        version: Version,
        evaluated: Version | None,
    ) -> list[WeightChunk]:
        """Keeps a copy of the learner's weights, and returns the chunks for its manifest."""
        # The older ones go first, so that the new one can take their room.
        self._versions = {old: held for old, held in self._versions.items() if old == evaluated}
        self._versions[version] = self.convert(weights, leaves)
        return [WeightChunk(TPShard(0, 1), pieces=(), handle=version)]

    def get(self, version: Version) -> Weights:
        if version not in self._versions:
            raise StaleWeightsError("a newer version has taken its place")
        return self._versions[version]
