"""Carries published weights from the learner to the samplers, through Ray's object store.

If every host fetched from the learner, the learner's network would decide how fast a version
spreads. So the hosts that need one tensor-parallel shard form a tree: the first to ask gets it from
the learner, and each host relays it to two more. A chunk moves on as soon as it has arrived.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import ray
from ray.actor import ActorHandle
from ray.exceptions import ObjectLostError, RayError

from slicerl.errors import StaleWeightsError

BUFFER_NAME = "slicerl/buffer"
_FAN_OUT = 2
"""To how many other hosts each host relays what it has fetched."""
_LEAST_RELAYED_BYTES = 2**20
_LOOKUP_SECONDS = 10.0


class StoredChunk(NamedTuple):
    """The handle of a chunk in the object store."""

    ref: ray.ObjectRef
    nbytes: int


class ObjectStore:
    """The `published.Store` of a run on Ray.

    A chunk stays on the host that put it until another fetches it, and is lost with that process.
    """

    def put(self, arrays: list[np.ndarray]) -> StoredChunk:
        return StoredChunk(ray.put(arrays), sum(array.nbytes for array in arrays))

    def get(self, handles: Sequence[StoredChunk]) -> list[list[np.ndarray]]:
        """Fetches the chunks of one shard, through a relay if they are large."""
        originals = [handle.ref for handle in handles]
        if sum(handle.nbytes for handle in handles) >= _LEAST_RELAYED_BYTES:
            try:
                return ray.get(_look_up_sources(originals))
            except (RayError, ValueError):
                pass  # A relay or the buffer is lost, which the supervisor reports.
        try:
            return ray.get(originals)
        except ObjectLostError as error:
            raise StaleWeightsError(type(error).__name__) from error


def _look_up_sources(originals: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
    host = ray.get_runtime_context().current_actor
    lookup = ray.get_actor(BUFFER_NAME).sources.remote(host, originals)
    return ray.get(lookup, timeout=_LOOKUP_SECONDS)


@dataclass
class _Receiver:
    host: ActorHandle
    sources: list[ray.ObjectRef]
    copies: list[ray.ObjectRef] | None = None
    """The host's copies. They have new ids, or Ray might fetch them from the learner after all."""


class Relays:
    """Decides from whom each host fetches each shard of one version. The buffer actor holds it."""

    def __init__(self) -> None:
        self._receivers: dict[ray.ObjectRef, list[_Receiver]] = defaultdict(list)

    def sources(self, host: ActorHandle, originals: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
        """Adds a host to a shard's tree, and returns the references that it should fetch."""
        receivers = self._receivers[originals[0]]
        sources = _copies(receivers[(len(receivers) - 1) // _FAN_OUT]) if receivers else originals
        receivers.append(_Receiver(host, sources))
        return sources


def _copies(relay: _Receiver) -> list[ray.ObjectRef]:
    # The copying runs in the host's own actor, since Ray would start a process for each task.
    if relay.copies is None:
        relay.copies = [relay.host.__ray_call__.remote(_identity, ref) for ref in relay.sources]
    return relay.copies


def _identity(_host: object, arrays: list[np.ndarray]) -> list[np.ndarray]:
    return arrays
