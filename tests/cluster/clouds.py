"""Ray's own autoscalers on the files in infra/, with the cloud behind them faked.

They read the demand from a real Ray. The hosts that they launch become pretend nodes of it.
"""

import contextlib
import copy
import itertools
import queue
import runpy
import subprocess
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import tenacity
import yaml
from google.cloud import tpu_v2
from ray._raylet import GcsClient
from ray.autoscaler._private import monitor, providers
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.kuberay import node_provider as kuberay_provider
from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer
from ray.autoscaler._private.load_metrics import LoadMetrics
from ray.autoscaler._private.util import prepare_config
from ray.autoscaler.v2.autoscaler import Autoscaler
from ray.autoscaler.v2.instance_manager import config as v2_config
from ray.autoscaler.v2.instance_manager.cloud_providers.kuberay import cloud_provider
from ray.autoscaler.v2.sdk import get_cluster_resource_state

from slicerl.devices.hardware import SliceType

ROOT = Path(__file__).parents[2]


class KubeRay:
    """The Kubernetes API, and the operator's rules for worker groups."""

    def __init__(self, pod, patch, *, boots, edit=lambda spec: None):
        self._pod = pod
        self._boots = boots
        _, self._cluster = yaml.safe_load_all((ROOT / "infra/kuberay.yaml").read_text())
        self._cluster["metadata"]["namespace"] = "default"
        spec = self._cluster["spec"]
        edit(spec)
        assert spec["autoscalerOptions"]["version"] == "v2"
        self._pods = {"head": _pod("head", "head", "headgroup")}
        self._replicas = {}
        """For each slice's name, its group and its pods by worker id."""
        self._numbers = itertools.count()
        self.created = []

        patch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
        for variable in spec["autoscalerOptions"].get("env", []):
            patch.setattr(v2_config, variable["name"], int(variable["value"]))
        for module in kuberay_provider, cloud_provider:
            patch.setattr(module, "KubernetesHttpApiClient", lambda **_: self)
        reader = v2_config.KubeRayConfigReader(AutoscalingConfigProducer("slicerl", "default"))
        self._autoscaler = Autoscaler("session", reader, GcsClient(pod.address))

    def get(self, path):
        if path.startswith("rayclusters/"):
            return copy.deepcopy(self._cluster)
        return {"metadata": {"resourceVersion": "1"}, "items": list(self._pods.values())}

    def patch(self, _path, operations):
        for operation in operations:
            *_, index, field = operation["path"].split("/")
            self._cluster["spec"]["workerGroupSpecs"][int(index)][field] = operation["value"]

    def lose_host(self, name, host):
        del self._pods[self._replicas[name][1][host]]
        self._pod.remove_host(name, host)

    def tick(self):
        assert self._autoscaler.update_autoscaling_state(), "The autoscaler has logged an error."
        for group in self._cluster["spec"]["workerGroupSpecs"]:
            doomed = set(group.get("scaleStrategy", {}).get("workersToDelete", []))
            for name, (kind, pods) in list(self._replicas.items()):
                is_whole = self._pods.keys() >= set(pods)
                if kind == group["groupName"] and (doomed & set(pods) or not is_whole):
                    self._delete(name)
            present = sum(kind == group["groupName"] for kind, _ in self._replicas.values())
            for _ in range(group["replicas"] - present):
                self._create(group)
        self._boot_one_host()

    def _create(self, group):
        kind = group["groupName"]
        names = (f"{kind}-{index}" for index in itertools.count())
        name = next(name for name in names if name not in self._replicas)
        pods = [f"pod-{next(self._numbers)}" for _ in range(group["numOfHosts"])]
        self._pods |= {pod: _pod(pod, "worker", kind) for pod in pods}
        self._replicas[name] = kind, pods
        self.created.append(kind)

    def _delete(self, name):
        for host, pod in enumerate(self._replicas.pop(name)[1]):
            self._pods.pop(pod, None)
            if (name, host) in self._pod.nodes:
                self._pod.remove_host(name, host)

    def _boot_one_host(self):
        """So the autoscaler sees each slice half arrived."""
        groups = {group["groupName"]: group for group in self._cluster["spec"]["workerGroupSpecs"]}
        for name, (kind, pods) in self._replicas.items():
            for host, pod in enumerate(pods):
                if self._boots and (name, host) not in self._pod.nodes:
                    own = {key: int(n) for key, n in groups[kind].get("resources", {}).items()}
                    variables = {"RAY_CLOUD_INSTANCE_ID": pod, "RAY_NODE_TYPE_NAME": kind}
                    _add_host(self._pod, name, kind, host, len(pods), own, variables)
                    return


@tenacity.retry(
    retry=tenacity.retry_if_exception_message(match="The current node timed out"),
    stop=tenacity.stop_after_attempt(3),
    reraise=True,
)
def _add_host(pod, *host):
    """Of so many nodes on one busy machine, one now and then fails to start."""
    pod.add_host(*host)


def _pod(name, role, group):
    return {
        "metadata": {"name": name, "labels": {"ray.io/node-type": role, "ray.io/group": group}},
        "spec": {"containers": [{"name": "ray", "resources": {}}]},
        "status": {"containerStatuses": [{"name": "ray", "state": {"running": {}}}]},
    }


class Gcp:
    """The TPU and Compute APIs, SSH, and the hosts' addresses. The head runs the clean-up too."""

    def __init__(self, pod, patch, *, boots, cleans_up=True):
        self._pod = pod
        self._boots = boots
        self._cleans_up = cleans_up
        self._gcs = GcsClient(pod.address)
        self._starts = queue.Queue()
        self._addresses = {}
        """Of every node that ever joined, by its id."""
        self.slices = {}
        self.created = []

        # Google's client is part of what is faked, so it need not be installed.
        client = mock.MagicMock()
        client.errors.HttpError = type("HttpError", (Exception,), {})
        patch.setitem(sys.modules, "googleapiclient", client)
        for module in "discovery", "errors", "http":
            patch.setitem(sys.modules, f"googleapiclient.{module}", getattr(client, module))
        for module in "google_auth_httplib2", "httplib2":
            patch.setitem(sys.modules, module, mock.MagicMock())
        from ray.autoscaler._private.gcp import node_provider as gcp_provider

        patch.chdir(ROOT)
        config = prepare_config(yaml.safe_load((ROOT / "infra/gcp.yaml").read_text()))
        config = gcp_provider.GCPNodeProvider.fillout_available_node_types_resources(config)
        assert "RAY_enable_autoscaler_v2=0" in " ".join(config["head_start_ray_commands"])
        clients = None, None, self._compute_api(), self._tpu_api()
        patch.setattr(gcp_provider, "construct_clients_from_provider_config", lambda _: clients)
        patch.setattr(providers, "_provider_instances", {})
        patch.setattr(monitor, "get_cluster_resource_state", self._state_with_addresses)
        metrics = LoadMetrics()
        ssh = types.SimpleNamespace(check_call=self._ssh, check_output=self._ssh)
        self._autoscaler = StandardAutoscaler(
            lambda: copy.deepcopy(config),
            metrics,
            self._gcs,
            process_runner=ssh,
            update_interval_s=0,
            max_failures=0,
        )
        self._monitor = types.SimpleNamespace(
            gcs_client=self._gcs,
            autoscaler=self._autoscaler,
            load_metrics=metrics,
            readonly_config=None,
        )
        script = runpy.run_path(str(ROOT / "infra/clean_up.py"))
        patch.setitem(script["CleanUp"].run_once.__globals__, "GRACE_SECONDS", 2)
        self._clean_up = script["CleanUp"](config, lambda: script["hosts_in"](self))

    def lose_host(self, name, host):
        self._pod.remove_host(name, host)

    def tick(self):
        while self._boots and any(up.is_alive() for up in self._autoscaler.updaters.values()):
            with contextlib.suppress(queue.Empty):
                self._boot(*self._starts.get(timeout=0.05))
        monitor.Monitor.update_load_metrics(self._monitor)
        self._autoscaler.update()
        if self._cleans_up:
            self._clean_up.run_once(self)

    def _boot(self, name, host, started):
        assert (name, host) not in self._pod.nodes
        node = self.slices[name]
        _add_host(self._pod, name, node["acceleratorType"], host, len(node["networkEndpoints"]))
        self._addresses[self._pod.nodes[name, host].node_id] = f"{name}.{host}.invalid"
        started.set()

    def _ssh(self, command, **_):
        if "ray start" not in command[-1] or not self._boots:
            return b""
        target = next(word for word in command if word.startswith("ubuntu@"))
        name, host, _ = target.removeprefix("ubuntu@").split(".")
        started = threading.Event()
        self._starts.put((name, int(host), started))
        while not started.wait(1):
            if not self._pod.home.exists():  # The test is over.
                raise subprocess.CalledProcessError(255, command)
        return b""

    def _state_with_addresses(self, gcs):
        state = get_cluster_resource_state(gcs)
        for node in state.node_states:
            node.node_ip_address = self._addresses.get(node.node_id.hex(), "head.invalid")
        return state

    # The clean-up's view of Ray, and its client of the TPU API.

    def internal_kv_keys(self, *args, **options):
        return self._gcs.internal_kv_keys(*args, **options)

    def get_all_node_info(self, **options):
        nodes = self._gcs.get_all_node_info(**options)
        for node in nodes.values():
            node.node_manager_address = self._addresses.get(node.node_id.hex(), "head.invalid")
        return nodes

    def list_nodes(self, parent):
        return [
            tpu_v2.Node(
                name=node["name"],
                state=node["state"],
                labels=node["labels"],
                network_endpoints=[
                    {"ip_address": e["ipAddress"]} for e in node["networkEndpoints"]
                ],
            )
            for node in list(self.slices.values())
        ]

    def delete_node(self, name):
        del self.slices[name]
        for key in [key for key in self._pod.nodes if key[0] == name]:
            self._pod.remove_host(*key)

    # The autoscaler's clients.

    def _compute_api(self):
        labels = {"ray-node-type": "head", "ray-user-node-type": "head"}
        head = {
            "name": "head-compute",
            "status": "RUNNING",
            "labels": labels | {"ray-node-status": "up-to-date"},
            "networkInterfaces": [{"networkIP": "head.invalid"}],
        }
        api = mock.Mock()
        api.instances().list = _request(lambda **_: {"items": [head]})
        return api

    def _tpu_api(self):
        api = mock.Mock()
        zone = api.projects().locations()
        zone.operations().get = _request(lambda name: {"response": {}})
        nodes = zone.nodes()
        nodes.list = _request(lambda parent: {"nodes": list(self.slices.values())})
        nodes.get = _request(lambda name: self.slices[name])
        nodes.create = _request(self._create)
        nodes.patch = _request(lambda name, body, **_: self.slices[name].update(body))
        nodes.delete = _request(self.delete_node)
        return api

    def _create(self, parent, body, nodeId):
        kind = SliceType.parse(body["acceleratorType"])
        hosts = range(1 if kind.may_be_one_host else kind.chips // 4)
        endpoints = [{"ipAddress": f"{nodeId}.{host}.invalid"} for host in hosts]
        made = {"name": nodeId, "state": "READY", "networkEndpoints": endpoints}
        self.slices[nodeId] = body | made
        self.created.append(kind.name)


def _request(answer):
    """As in Google's client, nothing happens before `execute`. A change returns an operation."""

    def build(**arguments):
        return types.SimpleNamespace(execute=lambda **_: answer(**arguments) or {"name": "done"})

    return build
