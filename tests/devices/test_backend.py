"""Hosts with accelerators, as their device files and installed packages show them."""

import importlib.metadata
import sys

import pytest

from slicerl import InputError
from slicerl.config import ClusterConfig, Config
from slicerl.devices import backend
from slicerl.preflight.settings import check_cluster
from tests import runs

JAXLIB = importlib.metadata.version("jaxlib")


class Host:
    def __init__(self, root, monkeypatch):
        self._root = root
        self._monkeypatch = monkeypatch
        self._plugins = {}
        monkeypatch.setattr(backend, "_ROOT", root)
        monkeypatch.setitem(sys.modules, "libtpu", None)
        monkeypatch.setattr(importlib.metadata, "version", self._version)
        for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "TPU_LIBRARY_PATH"):
            monkeypatch.delenv(name, raising=False)

    def add_tpu(self, functions=1):
        self._write("sys/bus/pci/devices/0000:00:04.0/vendor", "0x1ae0\n")
        self._write("sys/bus/pci/devices/0000:00:04.0/device", "0x0063\n")
        for group in range(4 * functions):
            chip, function = divmod(group, functions)
            self._write(f"dev/vfio/{group}")
            self._write(f"sys/kernel/iommu_groups/{group}/devices/0000:00:0{chip}.{function}")

    def add_gpu(self):
        self._write("dev/nvidia0")
        self._write("dev/nvidiactl")

    def install_libtpu(self):
        self._write("packages/libtpu/__init__.py")
        self._monkeypatch.delitem(sys.modules, "libtpu")
        self._monkeypatch.syspath_prepend(self._root / "packages")

    def install_plugin(self, name, version):
        self._plugins[name] = version

    def _version(self, name):
        if not name.startswith("jax-cuda"):
            return importlib.metadata.distribution(name).version
        if name not in self._plugins:
            raise importlib.metadata.PackageNotFoundError(name)
        return self._plugins[name]

    def _write(self, name, text=""):
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        (self._root / name).write_text(text)


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path / "host", monkeypatch)


def errors(**cluster):
    config = Config(run_dir="s3://bucket/run", cluster=ClusterConfig(**cluster))
    return [str(error) for error in check_cluster(config)]


@pytest.mark.parametrize("mode", ["auto", "debug", "local", "attach"])
@pytest.mark.parametrize(
    ("add", "remedy"),
    [(Host.add_tpu, f"uv pip install {backend.LIBTPU}"), (Host.add_gpu, "--extra gpu")],
)
def test_an_accelerator_without_its_library_stops_every_mode(
    host, model, tmp_path, mode, add, remedy
):
    add(host)
    given = runs.values(model, tmp_path, cluster__mode=mode, env__grader_processes=0)
    with pytest.raises(InputError, match="JAX cannot use the") as caught:
        runs.train(given)
    assert remedy in caught.value.remedy
    assert "cluster.platform to cpu, or JAX_PLATFORMS=cpu" in caught.value.remedy
    assert not (tmp_path / "run").exists()


def test_a_host_of_a_slice_checks_itself_and_the_driver_does_not(host):
    host.add_tpu()
    assert errors(learner_slice="v6e-4", rollout_slice="v6e-4") == []
    with pytest.raises(InputError, match="libtpu is not installed"):
        backend.configure_jax("auto")


def test_a_tpu_with_libtpu_is_used(host):
    host.add_tpu()
    host.install_libtpu()
    assert backend.local_platform("auto") == "tpu"
    assert errors(rollout_workers=3) == errors(rollout_workers=4) == []
    assert backend.local_accelerators("auto") == ["0", "1", "2", "3"]
    assert backend.local_tpu_generation() == "v5litepod"


@pytest.mark.parametrize("plugin", ["jax-cuda12-plugin", "jax-cuda13-plugin"])
def test_a_gpu_needs_the_plugin_of_this_jaxlib(host, plugin):
    host.add_gpu()
    host.install_plugin(plugin, "0.4.30")
    assert f"{plugin} is version 0.4.30 and jaxlib is {JAXLIB}" in errors()[0]
    host.install_plugin(plugin, JAXLIB)
    assert errors() == []
    assert backend.local_platform("auto") == "cuda"


@pytest.mark.parametrize("add", [Host.add_tpu, Host.add_gpu])
def test_the_cpu_can_be_asked_for(host, add, monkeypatch):
    add(host)
    assert errors(platform="cpu") == []
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert errors() == []


@pytest.mark.parametrize("visible", ["", "-1"])
def test_a_hidden_gpu_is_no_gpu(host, visible, monkeypatch):
    host.add_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert backend.local_platform("auto") == "cpu"


def test_devices_that_do_not_start_are_an_input_error(monkeypatch):
    def refuse():
        raise RuntimeError("Unable to initialize backend 'cuda': the driver is too old")

    monkeypatch.setattr("jax.devices", refuse)
    with pytest.raises(InputError, match=r"JAX cannot start.*the driver is too old"):
        backend.start_devices("auto")


@pytest.fixture
def platforms(monkeypatch):
    """What JAX is told to start, which this process must not really be."""
    import jax

    jax.devices()
    told = {}
    monkeypatch.setattr("jax.config.update", told.__setitem__)
    return lambda setting: backend.configure_jax(setting) and told["jax_platforms"]


def test_an_accelerator_comes_first_and_the_cpu_stays(host, platforms, monkeypatch):
    assert platforms("auto") == "cpu"
    host.add_gpu()
    host.install_plugin("jax-cuda13-plugin", JAXLIB)
    assert platforms("auto") == "cuda,cpu"
    host.add_tpu()
    host.install_libtpu()
    assert platforms("auto") == "tpu,cpu"
    assert platforms("cpu") == "cpu"
    for chosen in "tpu", "tpu,cpu":
        monkeypatch.setenv("JAX_PLATFORMS", chosen)
        assert platforms("auto") == "tpu,cpu"


def test_the_cpu_never_stands_in_for_a_gpu_that_jax_skipped(host, platforms):
    host.add_gpu()
    host.install_plugin("jax-cuda13-plugin", JAXLIB)
    with pytest.raises(InputError, match=r"cannot start the cuda devices.*would use the CPU"):
        backend.start_devices("auto")


def test_the_two_devices_of_a_v7x_chip_are_one_chip(host):
    host.add_tpu(functions=2)
    assert backend.local_tpu_chips() == 4
