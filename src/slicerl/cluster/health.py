"""What a run has learnt about the slices that it has seen."""

import time
from collections import Counter
from collections.abc import Sequence

from ray.experimental import internal_kv

from slicerl.cluster.demand import on_kuberay
from slicerl.cluster.faults import HungError, SickError
from slicerl.cluster.inventory import Slice
from slicerl.errors import LostError

SICK_KEY = "slicerl/sick/"
"""Followed by a node's id. infra/clean_up.py deletes the slices that are marked so."""
_ARRIVAL_SECONDS = 300.0
"""How long the hosts of a new slice may take to follow its first."""
_QUARANTINE_SECONDS = 900.0
"""Longer than the autoscaler keeps an idle slice. One that is still there may be all there is."""
_HANGS_OF_A_SICK_SLICE = 2


class Health:
    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()
        self._hangs: Counter[str] = Counter()
        self._first_seen: dict[str, float] = {}
        self._sick_since: dict[str, float] = {}

    def review(self, slices: Sequence[Slice]) -> None:
        now = time.monotonic()
        for one in slices:
            self._first_seen.setdefault(one.id, now)
        for slice_id, since in list(self._sick_since.items()):
            if now - since > _QUARANTINE_SECONDS:
                del self._sick_since[slice_id]
                internal_kv._internal_kv_del(SICK_KEY + slice_id)

    def blame(self, slices: Sequence[Slice], error: LostError) -> None:
        """`slices` are those of the worker that `error` ended."""
        self.failures.update(one.id for one in slices)
        if isinstance(error, SickError):
            self._condemn(slices[error.slice_number])
        elif isinstance(error, HungError):
            for one in slices:
                self._hangs[one.id] += 1
                if self._hangs[one.id] >= _HANGS_OF_A_SICK_SLICE:
                    self._condemn(one)

    def is_sick(self, one: Slice) -> bool:
        return one.id in self._sick_since

    def is_useless(self, one: Slice) -> bool:
        """Whether waiting for it is in vain."""
        if one.state == "incomplete":
            # KubeRay gives up on late hosts by itself, and must be asked for whole slices only.
            is_late = time.monotonic() - self._first_seen[one.id] > _ARRIVAL_SECONDS
            return is_late and not on_kuberay()
        return one.state in ("broken", "sick")

    def _condemn(self, one: Slice) -> None:
        self._sick_since[one.id] = time.monotonic()
        internal_kv._internal_kv_put(SICK_KEY + one.id, one.name)
