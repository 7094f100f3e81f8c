"""infra/ and experiments/, against Ray's and the TPU API's schemas, the project and each other."""

import itertools
import json
import re
import runpy
import shutil
import subprocess
import tomllib
import zipfile
from importlib.metadata import requires
from pathlib import Path
from unittest import mock

import pytest
import yaml
from google.api_core.exceptions import FailedPrecondition
from google.cloud import tpu_v2, tpu_v2alpha1
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray._private.accelerators.tpu import (
    VALID_TPU_TOPOLOGY,
    get_num_tpu_visible_chips_per_host,
    get_total_chips_from_accelerator_type,
)
from ray._private.runtime_env.packaging import create_package
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config

from slicerl.config import settings
from slicerl.devices.backend import LIBTPU
from slicerl.devices.hardware import SliceType
from slicerl.driver import experiment
from slicerl.envs.tasks import make_env
from slicerl.preflight.settings import check_settings
from tests import runs

ROOT = Path(__file__).parents[1]
INFRA = ROOT / "infra"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINS = dict(re.findall(r"^([\w-]+)==(\S+)", (INFRA / "constraints.txt").read_text(), re.MULTILINE))
EXPERIMENTS = sorted(ROOT.glob("experiments/gsm8k_*.py"))


@pytest.fixture
def gcp():
    """With Ray's defaults filled in, as `ray up` sees it."""
    return prepare_config(yaml.safe_load((INFRA / "gcp.yaml").read_text()))


@pytest.fixture
def kuberay():
    _, cluster = yaml.safe_load_all((INFRA / "kuberay.yaml").read_text())
    cluster["metadata"]["namespace"] = "default"
    return cluster


def slices(gcp):
    return {
        name: node
        for name, node in gcp["available_node_types"].items()
        if name != gcp["head_node_type"]
    }


def load(path):
    return settings.build(experiment.load(str(path)).values)


@pytest.fixture
def infra(capsys):
    def run(provider, learner="v6e-32", rollout="v6e-8", *words, status=0):
        named = runs.flags({"cluster.learner_slice": learner, "cluster.rollout_slice": rollout})
        return runs.command(capsys, "infra", "--for", provider, *named, *words, status=status)

    return run


def read_launcher(text):
    config = prepare_config(yaml.safe_load(text))
    validate_config(config)
    return config


def read_groups(text):
    _, cluster = yaml.safe_load_all(text)
    cluster["metadata"]["namespace"] = "default"
    offered = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    return {
        group["groupName"]: group | {"offered": offered[group["groupName"]]["resources"]}
        for group in cluster["spec"]["workerGroupSpecs"]
    }


def commands_in(manifest):
    """Runs the commands at the top of a manifest, with stand-ins that print their arguments."""
    script = "\n".join(re.findall(r"^#   (.*)", manifest, re.MULTILINE))
    script = f'docker() {{ echo "$@"; }}; gcloud() {{ echo "$@"; }}\n{script}'
    return subprocess.check_output(["bash", "-ec", script], text=True).splitlines()


@pytest.mark.parametrize("provider", ["gcp", "kuberay"])
def test_the_files_are_what_the_command_prints_for_the_example(provider, capsys):
    words = ["infra", ROOT / "experiments/gsm8k_llama_8b.py", "--for", provider]
    assert runs.command(capsys, *words) == (INFRA / f"{provider}.yaml").read_text()


# From Google's tables: the runtime, and GKE's machine type, topology and number of hosts.
OFFERED = {
    "v4-8": ("tpu-ubuntu2204-base", "ct4p-hightpu-4t", "2x2x1", 1),
    "v4-256": ("tpu-ubuntu2204-base", "ct4p-hightpu-4t", "4x4x8", 32),
    "v5litepod-1": ("v2-alpha-tpuv5-lite", "ct5lp-hightpu-1t", "1x1", 1),
    "v5litepod-4": ("v2-alpha-tpuv5-lite", "ct5lp-hightpu-4t", "2x2", 1),
    "v5litepod-256": ("v2-alpha-tpuv5-lite", "ct5lp-hightpu-4t", "16x16", 64),
    "v5p-16": ("v2-alpha-tpuv5", "ct5p-hightpu-4t", "2x2x2", 2),
    "v5p-1024": ("v2-alpha-tpuv5", "ct5p-hightpu-4t", "8x8x8", 128),
    "v6e-1": ("v2-alpha-tpuv6e", "ct6e-standard-1t", "1x1", 1),
    "v6e-8": ("v2-alpha-tpuv6e", "ct6e-standard-8t", "2x4", 1),
    "v6e-32": ("v2-alpha-tpuv6e", "ct6e-standard-4t", "4x8", 8),
    "v7x-8": (None, "tpu7x-standard-4t", "2x2x1", 1),
    "v7x-64": (None, "tpu7x-standard-4t", "2x4x4", 8),
}


@pytest.mark.parametrize("name", OFFERED)
def test_the_launcher_gets_each_generation_that_the_tpu_api_has(name, infra):
    runtime, *_ = OFFERED[name]
    if runtime is None:
        assert "Use `--for kuberay`" in infra("gcp", "v6e-8", name, status=2)
        return
    config = read_launcher(infra("gcp", name, name))
    (node_type,) = slices(config).values()
    node = tpu_v2alpha1.Node.from_json(json.dumps(node_type["node_config"]))
    assert (node.accelerator_type, node.runtime_version) == (name, runtime)
    assert node_type["resources"]["TPU"] == get_num_tpu_visible_chips_per_host(name)


@pytest.mark.parametrize("name", OFFERED)
def test_kuberay_gets_each_generation_with_its_node_pools(name, infra):
    _, machine, topology, hosts = OFFERED[name]
    text = infra("kuberay", name, name)
    group = read_groups(text)[name]
    selector = group["template"]["spec"]["nodeSelector"]
    assert selector["cloud.google.com/gke-tpu-topology"] == topology
    assert topology in VALID_TPU_TOPOLOGY[name.partition("-")[0]]
    assert group["numOfHosts"] == hosts
    assert group["offered"][f"TPU-{name}-head"] == 1, "Ray must read the labels as this type"
    assert group["offered"]["TPU"] * hosts == get_total_chips_from_accelerator_type(name)

    commands = commands_in(text)
    pools = [line for line in commands if "node-pools create" in line]
    assert all(f"--machine-type {machine} " in line for line in pools)
    nodes = sum(int(re.search(r"--max-nodes (\d+)", line)[1]) for line in pools)
    assert nodes == group["maxReplicas"] * hosts
    policy = selector.get("cloud.google.com/placement-policy-name")
    assert bool(policy) == (name == "v7x-64")
    if policy:
        assert f"workload-policy {policy} " in commands[2] and commands[2].endswith(topology)
        assert all(f"--placement-policy {policy} " in line for line in pools)


def test_there_is_room_for_every_slice_of_a_run_and_one_spare(infra):
    words = runs.flags(
        {
            "cluster.learner_slices": 3,
            "cluster.rollout_workers": 5,
            "learner.algorithm": "distill",
            "teacher.slice": "v5litepod-32",
        }
    )
    expected = {"v5litepod-32": 3 + 1 + 1, "v6e-4": 5 + 1}
    config = read_launcher(infra("gcp", "v5e-32", "V6E-4", *words))
    assert {name: node["max_workers"] for name, node in slices(config).items()} == expected
    assert config["max_workers"] == 11
    groups = read_groups(infra("kuberay", "v5e-32", "V6E-4", *words))
    assert {name: group["maxReplicas"] for name, group in groups.items()} == expected
    assert list(read_groups(infra("kuberay", "v6e-8", None, "--learner.algorithm=sft"))) == [
        "v6e-8"
    ]


@pytest.mark.parametrize(
    ("learner", "rollout", "message"),
    [
        (None, None, "names no slice"),
        ("v6e-8", None, "Name both slices"),
        ("v6e-12", "v6e-8", "Use v6e-8 or v6e-16"),
        ("v3-8", "v6e-8", "not a TPU type"),
        ("v6e-8", "v6e-8; reboot", "not a TPU type"),
    ],
)
def test_slices_that_cannot_be_had_are_refused(learner, rollout, message, infra):
    assert message in infra("gcp", learner, rollout, status=2)


def test_the_users_text_stays_text(infra):
    words = ["--name=no", "--project=null", "--zone=europe-west4-a", "--image=1.0", "--on-demand"]
    config = read_launcher(text := infra("gcp", "v6e-8", "v6e-8", *words))
    assert (config["cluster_name"], config["provider"]["project_id"]) == ("no", "null")
    assert config["provider"]["region"] == "europe-west4" and "spot" not in text
    text = infra("kuberay", "v6e-8", "v6e-8", *words)
    assert read_groups(text)["v6e-8"]["template"]["spec"]["containers"][0]["image"] == "1.0"
    assert "spot" not in text
    for flag in "--name", "--project", "--zone", "--image":
        for bad in "", "a: b", "us-east5-a\n", "$(id)":
            assert f"{flag} is " in infra("kuberay", "v6e-8", "v6e-8", flag, bad, status=2)


def test_nodes_get_the_extras_that_the_experiment_needs(infra, tmp_path):
    words = ["--env.type=reasoning_gym", "--extra=verifiers"]
    assert "EXTRAS=gym verifiers " in commands_in(infra("kuberay", "v6e-8", "v6e-8", *words))[0]
    install = read_launcher(infra("gcp", "v6e-8", "v6e-8", *words))["setup_commands"][-1]

    # A node with no C compiler, whose installers only print their arguments.
    node, tools = tmp_path / "slicerl", tmp_path / "bin"
    shutil.copytree(INFRA, node / "infra", ignore=shutil.ignore_patterns("secrets.env"))
    shutil.copy(ROOT / "pyproject.toml", node)
    (node / "infra/requirements.txt").write_text("my-environment\n")
    tools.mkdir()
    for name in "sh", "dirname", "grep", "id":
        (tools / name).symlink_to(shutil.which(name))
    for name in "uv", "apt-get", "sudo":
        (tools / name).write_text('#!/bin/sh\necho "$@"\n')
        (tools / name).chmod(0o755)
    with (tools / "apt-get").open("a") as installer, (tools / "sudo").open("a") as sudo:
        for script in installer, sudo:  # Once bubblewrap is asked for, it is there.
            script.write(f'case "$*" in *bubblewrap) echo "echo --size" > {tools}/bwrap; esac\n')
    (tools / "bwrap").touch(0o755)
    variables = {"HOME": str(tmp_path), "PATH": str(tools)}
    printed = subprocess.check_output(install, shell=True, env=variables, text=True)
    _, compiler, _, sandbox, packages = printed.splitlines()
    assert " gcc " in compiler and sandbox.endswith(" bubblewrap")
    assert packages == (
        f"pip install --editable .[gcp,gym,verifiers] {LIBTPU} "
        "--requirements infra/requirements.txt --constraints infra/constraints.txt"
    )


@pytest.mark.parametrize(
    ("words", "rights"),
    [
        (["--env.type=code"], {"privileged": True}),
        (["--env.sandbox=local"], {"privileged": True}),
        (["--env.type=code", "--env.sandbox=none"], None),
        ([], None),
    ],
)
def test_only_pods_that_run_sandboxes_get_more_rights(infra, words, rights):
    _, cluster = yaml.safe_load_all(infra("kuberay", "v6e-8", "v6e-8", *words))
    (group,) = cluster["spec"]["workerGroupSpecs"]
    assert group["template"]["spec"]["containers"][0].get("securityContext") == rights


def test_the_launcher_config_is_valid_and_private(gcp):
    validate_config(gcp)
    assert gcp["auth_mode"] == "token"
    starts_head = " ".join(gcp["head_start_ray_commands"])
    assert re.findall(r"--dashboard-host=(\S+)", starts_head) == ["127.0.0.1"]
    assert gcp["max_workers"] >= sum(node["max_workers"] for node in slices(gcp).values())


def test_the_launcher_runs_only_its_own_commands_on_files_that_it_ships(gcp):
    assert gcp["head_setup_commands"] == gcp["worker_setup_commands"] == gcp["setup_commands"]
    assert all(remote == f"~/slicerl/{local}" for remote, local in gcp["file_mounts"].items())
    assert all((ROOT / local).exists() for local in gcp["file_mounts"].values())
    for command in (
        gcp["setup_commands"] + gcp["head_start_ray_commands"] + gcp["worker_start_ray_commands"]
    ):
        subprocess.run(["bash", "-n", "-c", command], check=True)
        assert all((ROOT / path).is_file() for path in re.findall(r"~/slicerl/([\w./]+)", command))


def test_each_slice_is_a_spot_node_of_the_tpu_api_that_may_reach_a_bucket(gcp):
    for name, node_type in slices(gcp).items():
        # Ray's schema stops at node_config. This parser refuses a field that the API does not have.
        node = tpu_v2alpha1.Node.from_json(json.dumps(node_type["node_config"]))
        assert node.accelerator_type == name and node.scheduling_config.spot
        assert node.service_account.email and "cloud-platform" in node.service_account.scope[0]
        assert node_type["resources"]["TPU"] == get_num_tpu_visible_chips_per_host(name)
        assert node_type["min_workers"] == 0


def test_kuberay_offers_the_same_slices_to_the_autoscaler(gcp, kuberay):
    offered = _derive_autoscaling_config_from_ray_cr(kuberay)["available_node_types"]
    groups = {group["groupName"]: group for group in kuberay["spec"]["workerGroupSpecs"]}
    assert groups.keys() == slices(gcp).keys()
    for name, group in groups.items():
        resources = offered[name]["resources"]
        assert resources[f"TPU-{name}-head"] == 1
        assert resources["TPU"] == slices(gcp)[name]["resources"]["TPU"]
        assert resources["TPU"] * group["numOfHosts"] == SliceType.parse(name).chips
        if SliceType.parse(name).chips > 4:
            assert resources[f"TPU-{name}-chips"] == resources["TPU"]
        assert group["maxReplicas"] == slices(gcp)[name]["max_workers"]
    assert kuberay["spec"]["authOptions"] == {"mode": "token"}
    assert kuberay["spec"]["headGroupSpec"]["serviceType"] == "ClusterIP"


def test_the_constraints_are_in_step_with_pyproject():
    extras = PROJECT["optional-dependencies"]
    for line in itertools.chain(PROJECT["dependencies"], *extras.values()):
        wanted = Requirement(line)
        version = PINS.get(canonicalize_name(wanted.name))
        assert version and wanted.specifier.contains(version, prereleases=True), (
            f"{line}: see constraints.txt's header"
        )
    assert "://" not in (INFRA / "constraints.txt").read_text()
    needs_of_ray = [Requirement(line).name for line in requires("ray") if ";" not in line]
    assert set(map(canonicalize_name, needs_of_ray)) <= PINS.keys()


def test_every_node_is_installed_by_the_script_that_names_libtpu(gcp, kuberay):
    assert gcp["worker_setup_commands"][-1] == "sh ~/slicerl/infra/install.sh"
    assert (INFRA / "Dockerfile").read_text().endswith("RUN sh infra/install.sh $EXTRAS\n")
    for group in kuberay["spec"]["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        assert container["image"] == "IMAGE"


def test_the_docs_and_messages_name_the_pinned_libtpu():
    assert PROJECT["optional-dependencies"]["tpu"] == [LIBTPU]
    docs = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert set(re.findall(r"libtpu==[\d.]*\d", docs)) == {LIBTPU}


def test_versions_that_are_written_twice_agree(gcp, kuberay):
    dockerfile = (INFRA / "Dockerfile").read_text()
    setup = " ".join(gcp["setup_commands"])
    python = (ROOT / ".python-version").read_text().strip()
    assert kuberay["spec"]["rayVersion"] == PINS["ray"]
    assert f"FROM python:{python}-" in dockerfile and f"--python {python} " in setup
    assert re.search(r"uv==(\S+)", dockerfile)[1] == re.search(r"/uv/([\d.]+)/", setup)[1]
    copied = " ".join(re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE)).split()
    assert copied and all(list(ROOT.glob(path)) for path in copied)


def test_secrets_reach_a_nodes_processes_and_stay_out_of_a_jobs_upload(tmp_path):
    project = tmp_path / "slicerl"
    (project / "infra").mkdir(parents=True)
    (project / ".gitignore").write_text((ROOT / ".gitignore").read_text())
    (project / "infra/secrets.env").write_text("HF_TOKEN=dummy\n")
    command = ["bash", "-c", f". {INFRA}/environment.sh; printenv HF_TOKEN"]
    variables = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    assert (
        subprocess.run(command, env=variables, capture_output=True, text=True).stdout == "dummy\n"
    )

    create_package(str(project), tmp_path / "upload.zip", include_gitignore=True)
    assert zipfile.ZipFile(tmp_path / "upload.zip").namelist() == [".gitignore"]


def test_ray_job_stop_waits_for_a_save_on_both_heads(gcp, kuberay, tmp_path):
    assert (
        "environment.sh; RAY_enable_autoscaler_v2=0 ray start" in gcp["head_start_ray_commands"][1]
    )
    command = ["bash", "-c", f". {INFRA}/environment.sh; printenv RAY_JOB_STOP_WAIT_TIME_S"]
    variables = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    assert subprocess.run(command, env=variables, capture_output=True).stdout == b"600\n"
    (head,) = kuberay["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert {"name": "RAY_JOB_STOP_WAIT_TIME_S", "value": "600"} in head["env"]


class Zone:
    """The TPU API's list of slices, and what the clean-up deletes from it."""

    def __init__(self, gcp):
        self.script = runpy.run_path(str(INFRA / "clean_up.py"))
        self.hosts = self.script["Hosts"](set(), set())
        self.now = 0
        self.client = mock.create_autospec(tpu_v2.TpuClient, instance=True)
        self.client.list_nodes.return_value = []
        self.ask_ray = mock.Mock(return_value=self.hosts)
        self._clean_up = self.script["CleanUp"](gcp, self.ask_ray)

    def add(self, name, state="READY", alive=(0, 1), cluster="slicerl", status="up-to-date"):
        self.hosts.alive.update(f"{name}/{host}" for host in alive)
        node = tpu_v2.Node(
            name=name,
            state=state,
            labels={"ray-cluster-name": cluster, "ray-node-status": status},
            network_endpoints=[{"ip_address": f"{name}/{host}"} for host in range(2)],
        )
        self.client.list_nodes.return_value.append(node)

    def deleted_after(self, seconds):
        self.now += seconds
        self.client.delete_node.reset_mock()
        with mock.patch("time.monotonic", return_value=self.now):
            self._clean_up.run_once(self.client)
        return [call.kwargs["name"] for call in self.client.delete_node.mock_calls]


def test_this_clusters_ended_and_sick_slices_are_deleted(gcp):
    zone = Zone(gcp)
    zone.add("preempted", "PREEMPTED", alive=())
    zone.add("terminated", "TERMINATED", alive=())
    zone.add("theirs", "PREEMPTED", alive=(), cluster="other")
    zone.add("working")
    zone.add("sick")
    zone.hosts.sick.add("sick/0")
    zone.client.delete_node.side_effect = FailedPrecondition("Another operation is under way.")
    assert zone.deleted_after(0) == ["preempted", "terminated", "sick"]
    zone.ask_ray.side_effect = ConnectionError
    assert zone.deleted_after(0) == zone.deleted_after(1000) == ["preempted", "terminated"]


def test_a_slice_is_deleted_once_it_has_lacked_a_host_for_two_minutes(gcp):
    zone = Zone(gcp)
    zone.add("broken", alive=[0])
    zone.add("starting", alive=[0], status="setting-up")
    zone.add("unknown to Ray", alive=())
    zone.add("mended", alive=[0])
    assert zone.deleted_after(0) == []
    zone.hosts.alive.add("mended/1")
    assert zone.deleted_after(100) == []
    zone.hosts.alive.remove("mended/1")
    assert zone.deleted_after(20) == ["broken"]


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_an_experiment_is_short_and_fits_the_cluster(path, gcp):
    text = path.read_text()
    assert len(text.splitlines()) <= 50
    assert text.endswith('if __name__ == "__main__":\n    slicerl.main(config)\n')
    config = load(path)
    assert not list(check_settings(config))
    cluster = config.cluster
    asked = [cluster.learner_slice] * cluster.learner_slices
    asked += [cluster.rollout_slice] * cluster.rollout_workers
    assert all(asked.count(name) <= slices(gcp)[name]["max_workers"] for name in asked if name)


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_an_experiment_reads_rows_in_the_shape_of_gsm8k(path, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(
        json.dumps({"question": "What is 6 times 12?", "answer": "6*12=<<6*12=72>>72\n#### 72"})
    )
    config = settings.build(experiment.load(str(path), {"env.train": str(rows)}).values)
    (problem,) = make_env(config.env).problems("train")
    assert problem.messages[-1]["content"].startswith("What is 6 times 12?\nWork step by step")
