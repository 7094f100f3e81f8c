"""Published weights in Ray's object store.

Hosts that all ask at once would each be served by the learner, whose network then decides how fast
a version spreads. So only the first to ask for a lane gets it from the learner, and each host
passes it on to two more. A chunk moves on as soon as it has arrived.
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
    host = ray.get_runtime_context().current_actor
    asking = ray.get_actor(BUFFER_NAME).sources.remote(host, originals)
    return ray.get(asking, timeout=_ASKING_SECONDS)


@dataclass
class _Receiver:
    host: ActorHandle
    sources: list[ray.ObjectRef]
    copies: list[ray.ObjectRef] | None = None
    """Stored by `host` under ids of their own, so that Ray cannot take them from the learner."""


class Relays:
    """Who fetches each lane of one version from whom. The buffer keeps it."""

    def __init__(self) -> None:
        self._receivers: dict[ray.ObjectRef, list[_Receiver]] = defaultdict(list)

    def sources(self, host: ActorHandle, originals: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
        receivers = self._receivers[originals[0]]
        sources = _copies(receivers[(len(receivers) - 1) // _FAN_OUT]) if receivers else originals
        receivers.append(_Receiver(host, sources))
        return sources


def _copies(relay: _Receiver) -> list[ray.ObjectRef]:
    # In the host's own process, since Ray would start a new one for each task that waits.
    if relay.copies is None:
        relay.copies = [relay.host.__ray_call__.remote(_same, ref) for ref in relay.sources]
    return relay.copies


def _same(_host: object, arrays: list[np.ndarray]) -> list[np.ndarray]:
    return arrays
