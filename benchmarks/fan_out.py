"""How many bytes each host sends while one version spreads to many rollout hosts.

python -m benchmarks.fan_out --workers 8

The hosts are pretend ones with no model. Ray's object store, the buffer and the code that cuts,
stores and fetches weights are real. Bytes are what `ss` reports for each raylet's sockets.
"""

import argparse
import asyncio
import json
import re
import subprocess
import time
from collections import Counter
from typing import Any

import numpy as np

from slicerl.cluster.connection import connect
from slicerl.config import ClusterConfig, Config
from slicerl.types import Box, Manifest, Piece, Version, WeightChunk
from slicerl.weights import published
from tests.cluster.pretend import PretendCluster, pretend_cluster

WIDTH = 1024
MIB = 2**20


class WeightsOnly:
    """An engine that only moves weights. Learner hosts hold columns, and rollout hosts rows."""

    def __init__(self, matrices: int) -> None:
        self._names = [str(number) for number in range(matrices)]

    def upload(self, host: int, hosts: int, lanes: int) -> list[WeightChunk]:
        from slicerl.cluster.object_store import ObjectStore

        box = (0, WIDTH), _share(host, hosts)
        shards = [(Piece(name, box), _values(name, box)) for name in self._names]
        cuts = dict.fromkeys(self._names, published.Cut(0, WIDTH, lanes))
        return published.to_store(shards, ObjectStore(), cuts, limit=8 * MIB)

    def fetch(self, manifest: Manifest, host: int, hosts: int) -> None:
        from slicerl.cluster.object_store import ObjectStore

        box = _share(host, hosts), (0, WIDTH)
        tensors = published.from_store(manifest.chunks, ObjectStore())
        for name in self._names:
            assert np.array_equal(tensors.read(name, box), _values(name, box))


def _share(host: int, hosts: int) -> tuple[int, int]:
    return WIDTH * host // hosts, WIDTH * (host + 1) // hosts


def _values(name: str, box: Box) -> np.ndarray:
    rows, columns = (np.arange(*side, dtype=np.int32) for side in box)
    return int(name) + rows[:, None] * WIDTH + columns


def _traffic(pod: PretendCluster, counter: str) -> Counter[tuple[str, int]]:
    listing = subprocess.run(["ss", "-tinpHO"], capture_output=True, text=True, check=True).stdout
    hosts = {node.all_processes["raylet"][0].process.pid: key for key, node in pod.nodes.items()}
    counts: Counter[tuple[str, int]] = Counter()
    for pid, count in re.findall(rf"pid=(\d+).* {counter}:(\d+)", listing):
        if int(pid) in hosts:
            counts[hosts[int(pid)]] += int(count)
    return counts


async def _measure(pod: PretendCluster, arguments: argparse.Namespace) -> None:
    import ray

    from slicerl.cluster.buffer import DriverBufferClient
    from slicerl.cluster.calls import on_node

    buffer = DriverBufferClient(Config())
    await buffer.reset(1)
    remote = ray.remote(num_cpus=0, max_concurrency=4)(WeightsOnly)
    hosts: dict[tuple[str, int], Any] = {}
    for key, node in pod.nodes.items():
        hosts[key] = remote.options(**on_node(node.node_id)).remote(arguments.mib // 4)
    learners = [key for key in hosts if key[0] == "learner"]
    workers = [key for key in hosts if key not in learners]
    size = arguments.mib * MIB

    for step in range(arguments.versions):
        uploads = [hosts[key].upload.remote(key[1], 2, arguments.hosts) for key in learners]
        chunks = [chunk for some in await asyncio.gather(*uploads) for chunk in some]
        manifest = Manifest(Version(1, step), tuple(chunks))
        await buffer.publish(manifest, [])
        sent = _traffic(pod, "bytes_acked")
        received = _traffic(pod, "bytes_received")
        began = time.monotonic()
        await asyncio.gather(
            *(hosts[key].fetch.remote(manifest, key[1], arguments.hosts) for key in workers)
        )
        seconds = time.monotonic() - began
        sent = _traffic(pod, "bytes_acked") - sent
        received = _traffic(pod, "bytes_received") - received
        held = size / arguments.hosts
        line = {
            "copies_sent_by_the_learner": sum(sent[key] for key in learners) / size,
            "most_sent_by_a_rollout_host_per_share": max(sent[key] for key in workers) / held,
            "most_received_by_a_rollout_host_per_share": max(map(received.get, workers)) / held,
            "seconds": seconds,
        }
        print(json.dumps({name: round(value, 3) for name, value in line.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--hosts", type=int, default=1, help="of a worker, which share each layer")
    parser.add_argument("--mib", type=int, default=128, help="the size of a version")
    parser.add_argument("--versions", type=int, default=3)
    arguments = parser.parse_args()
    with pretend_cluster() as pod:
        pod.add_slice("learner", "v5litepod-8", hosts=2)
        for worker in range(arguments.workers):
            pod.add_slice(f"rollout-{worker}", "v6e-4", arguments.hosts)
        with connect(Config(cluster=ClusterConfig(mode="attach"))):
            asyncio.run(_measure(pod, arguments))


if __name__ == "__main__":
    main()
