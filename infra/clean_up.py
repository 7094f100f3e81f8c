"""Runs on the head of gcp.yaml, and deletes this cluster's slices that can no longer be used.

Ray never deletes a preempted or terminated slice, which would use up the quota. It watches only a
slice's first host, and so keeps one that has lost another, or whose chips have halted.
"""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml
from google.api_core.exceptions import GoogleAPIError
from google.cloud import tpu_v2

from slicerl.cluster.ray_compat import GcsClient, connect_to_head
from slicerl.cluster.slices import SICK_KEY

ROUND_SECONDS = 20
GRACE_SECONDS = 120
"""How long a slice that Ray has set up may lack a host."""
_ENDED = (tpu_v2.Node.State.PREEMPTED, tpu_v2.Node.State.TERMINATED)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hosts:
    """The addresses of Ray's live nodes, and of those on which a run has seen a chip halt."""

    alive: set[str]
    sick: set[str]


def hosts_in(gcs: GcsClient) -> Hosts:
    hosts = Hosts(set(), set())
    marks = gcs.internal_kv_keys(SICK_KEY.encode(), None, timeout=30)
    for node in gcs.get_all_node_info(timeout=30).values():
        if node.state == node.ALIVE:
            hosts.alive.add(node.node_manager_address)
            if (SICK_KEY + node.node_id.hex()).encode() in marks:
                hosts.sick.add(node.node_manager_address)
    return hosts


class CleanUp:
    def __init__(self, cluster: dict, ask_ray: Callable[[], Hosts]) -> None:
        self._name = cluster["cluster_name"]
        self._zone = "projects/{project_id}/locations/{availability_zone}".format(
            **cluster["provider"]
        )
        self._ask_ray = ask_ray
        self._incomplete_since: dict[str, float] = {}

    def run_once(self, client: tpu_v2.TpuClient) -> None:
        try:
            hosts = self._ask_ray()
        except Exception as error:
            log.warning("Ray does not answer: %s", error)
            hosts = Hosts(set(), set())
        for node in client.list_nodes(parent=self._zone):
            if node.labels.get("ray-cluster-name") != self._name:
                continue
            if fault := self._fault(node, hosts):
                log.info("Deleting %s, which is %s.", node.name, fault)
                try:
                    client.delete_node(name=node.name)
                except GoogleAPIError as error:
                    log.warning("%s", error)

    def _fault(self, node: tpu_v2.Node, hosts: Hosts) -> str | None:
        since = self._incomplete_since.pop(node.name, time.monotonic())
        if node.state in _ENDED:
            return node.state.name.lower()
        if node.state == tpu_v2.Node.State.DELETING:
            return None
        addresses = {endpoint.ip_address for endpoint in node.network_endpoints}
        if addresses & hosts.sick:
            return "sick"
        # With no live host at all, it is Ray that is away, or Ray will notice by itself.
        is_incomplete = addresses & hosts.alive and addresses - hosts.alive
        if is_incomplete and node.labels.get("ray-node-status") == "up-to-date":
            self._incomplete_since[node.name] = since
            if time.monotonic() - since >= GRACE_SECONDS:
                return "incomplete"
        return None


def _ask_this_head() -> Hosts:
    """Connects anew each time, since `ray up` starts Ray again and leaves this process running."""
    return hosts_in(connect_to_head())


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    clean_up = CleanUp(yaml.safe_load(Path(sys.argv[1]).read_text()), _ask_this_head)
    while True:
        try:
            with tpu_v2.TpuClient() as client:
                clean_up.run_once(client)
        except Exception:
            log.exception("This round failed.")
        time.sleep(ROUND_SECONDS)
