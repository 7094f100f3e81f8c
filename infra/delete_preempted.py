"""Runs on the head of gcp.yaml, and deletes this cluster's preempted slices.

They cannot be started again. Ray launches new ones but never deletes the old, which would use up
the quota.
"""

import logging
import sys
import time
from pathlib import Path

import yaml
from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError
from google.cloud import tpu_v2

log = logging.getLogger(__name__)


def delete_preempted(client: tpu_v2.TpuClient, cluster: dict) -> None:
    zone = "projects/{project_id}/locations/{availability_zone}".format(**cluster["provider"])
    for node in client.list_nodes(parent=zone):
        is_ours = node.labels.get("ray-cluster-name") == cluster["cluster_name"]
        if is_ours and node.state == tpu_v2.Node.State.PREEMPTED:
            log.info("Deleting %s", node.name)
            client.delete_node(name=node.name)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    while True:
        try:
            with tpu_v2.TpuClient() as client:
                delete_preempted(client, yaml.safe_load(Path(sys.argv[1]).read_text()))
        except (GoogleAPIError, GoogleAuthError) as error:
            log.warning("%s", error)
        time.sleep(60)
