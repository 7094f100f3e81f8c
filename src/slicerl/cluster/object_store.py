"""Published weights in Ray's object store."""

from typing import Any

import numpy as np
import ray
from ray.exceptions import ObjectLostError

from slicerl.errors import StaleWeightsError


class ObjectStore:
    """A chunk stays on the host that put it until another fetches it, and dies with its owner."""

    def put(self, arrays: list[np.ndarray]) -> Any:
        return ray.put(arrays)

    def get(self, handle: Any) -> list[np.ndarray]:
        try:
            return ray.get(handle)
        except ObjectLostError as error:
            raise StaleWeightsError(type(error).__name__) from error
