"""A real Ray cluster whose nodes pretend to be TPU hosts. It talks to loopback alone."""

import contextlib
import os
import site
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from slicerl.cluster.connection import TOKEN
from slicerl.devices.backend import environment
from slicerl.devices.hardware import SliceType

_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8"}


@dataclass(frozen=True)
class Actor:
    pid: int
    host: tuple[str, int] | None
    """Its key in `PretendCluster.nodes`. None on the head."""


class PretendCluster:
    """While it exists, a process started from this one attaches to it."""

    def __init__(self, cluster, home):
        self._cluster = cluster
        self.home = home
        self.nodes = {}
        """By the slice's name and the host's worker id."""

    @property
    def address(self):
        return self._cluster.address

    @property
    def dashboard(self):
        return f"http://{self._cluster.webui_url}"

    def add_slice(self, name, kind, hosts=1):
        """Divides the chips of a v5e or v6e type between `hosts` nodes."""
        for host in range(hosts):
            self.add_host(name, kind, host, hosts)

    def add_host(self, name, kind, host, hosts, resources=None, variables=None):
        chips = SliceType.parse(kind).chips
        identity = {
            "TPU_NAME": name,
            "TPU_WORKER_ID": str(host),
            "TPU_ACCELERATOR_TYPE": kind,
            "TPU_TOPOLOGY": _TOPOLOGIES[chips],
        }
        resources = {"TPU": chips // hosts} | (resources or {})
        with environment(identity | (variables or {})):
            node = self._cluster.add_node(resources=resources, num_cpus=0)
        self.nodes[name, host] = node

    def remove_host(self, name, host):
        """Kills the node with no warning, as a preemption does."""
        self._cluster.remove_node(self.nodes.pop((name, host)), allow_graceful=False)

    def actors(self):
        """The live actors by name."""
        keys = {node.node_id: key for key, node in self.nodes.items()}
        return {
            actor["Name"]: Actor(actor["Pid"], keys.get(actor["Address"]["NodeID"]))
            for actor in self._cluster.global_state.actor_table(None).values()
            if actor["State"] == "ALIVE" and actor["Name"].startswith("slicerl/")
        }

    def groups(self):
        """The placement groups that hold or ask for anything."""
        groups = self._cluster.global_state.placement_group_table().values()
        return [group for group in groups if group["state"] != "REMOVED"]


@contextlib.contextmanager
def pretend_cluster(*, dashboard=False, head_variables=None, **head_options):
    """`ray job submit` needs the dashboard. Only the head and its jobs see `head_variables`."""
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="pod-", ignore_cleanup_errors=True) as home:
        # With this file in its home, Ray does not ask cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        Path(home, "tpu_logs").mkdir()
        settings = {
            # Ray would show what libtpu logged for other processes.
            "TPU_LOG_DIR": f"{home}/tpu_logs",
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "PYTHONUSERBASE": site.getuserbase(),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "JAX_PLATFORMS": "cpu",
            # Hosts start often, and compile the same again.
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": None,
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        with environment(settings):
            import ray
            from ray.cluster_utils import Cluster

            from slicerl.cluster import ray_compat

            ray_compat.stay_on_loopback()
            earlier = set(psutil.Process().children(recursive=True))
            cluster = Cluster()
            try:
                with environment(head_variables or {}):
                    head = {
                        "include_dashboard": dashboard,
                        "dashboard_port": 0,
                        "dashboard_agent_listen_port": 0,
                    }
                    cluster.add_node(num_cpus=1, resources={"TPU": 0}, **head, **head_options)
                os.environ["RAY_ADDRESS"] = cluster.address
                yield PretendCluster(cluster, Path(home))
            finally:
                ray.shutdown()
                ours = set(psutil.Process().children(recursive=True)) - earlier
                for process in ours:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                cluster.shutdown()


def wait_for(find, what, seconds=400):
    """Returns the first true value of `find`."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(0.2)
    return found
