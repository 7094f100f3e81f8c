"""Published weights in Ray's object store.

Hosts that all ask at once would each be served by the learner, whose network then decides how fast
a version spreads. So the first two to ask for a lane get it from the learner, and each host passes
it on to two more. A chunk moves on as soon as it has arrived.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import ray
from ray.exceptions import ObjectLostError, RayError

from slicerl.cluster.calls import on_node
from slicerl.errors import StaleWeightsError

BUFFER_NAME = "slicerl/buffer"
_FAN_OUT = 2
_WORTH_RELAYING_BYTES = 2**20
_ASKING_SECONDS = 10.0


class Stored(NamedTuple):
    ref: ray.ObjectRef
    nbytes: int


class ObjectStore:
    """A chunk stays on the host that put it until another fetches it, and dies with its owner."""

    def put(self, arrays: list[np.ndarray]) -> Stored:
        return Stored(ray.put(arrays), sum(array.nbytes for array in arrays))

    def get(self, handles: Sequence[Stored]) -> list[list[np.ndarray]]:
        originals = [handle.ref for handle in handles]
        if sum(handle.nbytes for handle in handles) >= _WORTH_RELAYING_BYTES:
            try:
                return ray.get(_sources(originals))
            except (RayError, ValueError):
                pass  # A relay or the buffer is lost, which the supervisor reports.
        try:
            return ray.get(originals)
        except ObjectLostError as error:
            raise StaleWeightsError(type(error).__name__) from error


def _sources(originals: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
    node = ray.get_runtime_context().get_node_id()
    asking = ray.get_actor(BUFFER_NAME).sources.remote(node, originals)
    return ray.get(asking, timeout=_ASKING_SECONDS)


@dataclass
class _Receiver:
    node: str
    sources: list[ray.ObjectRef]
    copies: list[ray.ObjectRef] | None = None
    """Stored on `node` under ids of their own, so that Ray cannot take them from the learner."""


class Relays:
    """Who fetches each lane of one version from whom. The buffer keeps it."""

    def __init__(self) -> None:
        self._receivers: dict[ray.ObjectRef, list[_Receiver]] = defaultdict(list)

    def sources(self, node: str, originals: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
        receivers = self._receivers[originals[0]]
        for receiver in receivers:
            if receiver.node == node:
                return receiver.sources
        if len(receivers) < _FAN_OUT:
            sources = originals
        else:
            sources = _copies(receivers[len(receivers) // _FAN_OUT - 1])
        receivers.append(_Receiver(node, sources))
        return sources


def _copies(relay: _Receiver) -> list[ray.ObjectRef]:
    if relay.copies is None:
        copy = _copy.options(**on_node(relay.node))
        relay.copies = [copy.remote(source) for source in relay.sources]
    return relay.copies


@ray.remote(num_cpus=0, max_retries=0, enable_task_events=False)
def _copy(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return arrays
