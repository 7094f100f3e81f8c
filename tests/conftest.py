import compileall
import functools
import gc
import os
import tempfile
from pathlib import Path

import pytest

import slicerl
from tests import tiny

# Before JAX is imported: four virtual devices for the mesh tests, and no look-up of a TPU.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Tiny models take far longer to compile than to run. XLA's older emitters halve that time again.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0"
    " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"


def pytest_addoption(parser):
    parser.addoption(
        "--platform",
        choices=("cpu", "cuda", "tpu"),
        default="cpu",
        help="where engines compute. Use it with `-m accelerator`",
    )


def pytest_configure(config):
    gc.set_threshold(20_000, 20, 20)
    if (platform := config.getoption("platform")) != "cpu":
        os.environ["JAX_PLATFORMS"] = f"{platform},cpu"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ.pop("XLA_FLAGS")
    if hasattr(config, "workerinput"):
        return
    startup = str(Path(__file__).with_name("startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), startup]))
    # Where Python is told to write no bytecode, each process would compile the source again.
    compileall.compile_dir(Path(slicerl.__file__).parent, quiet=1)
    # Tests and their processes share compiled programs, but none with an earlier run of the suite.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="slicerl-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name


@pytest.fixture(scope="session", autouse=True)
def shared_programs():
    """Engines with equal specs and kernels share their programs, which are then traced once."""
    from slicerl.learner import engine as learner
    from slicerl.sampler import engine as sampler

    gc.freeze()  # Or each collection walks through all that JAX has imported.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learner, "LearnerPrograms", functools.cache(learner.LearnerPrograms))
        patch.setattr(sampler, "ModelRunner", functools.cache(sampler.ModelRunner))
        yield
    gc.freeze()  # pytest collects several times at its end.


def make_room_for_programs():
    """Frees compiled programs before they use up Linux's 65,530 memory maps, which crashes XLA."""
    if len(Path("/proc/self/maps").read_bytes().splitlines()) > 30_000:
        import jax

        from slicerl.learner import engine as learner
        from slicerl.sampler import engine as sampler

        learner.LearnerPrograms.cache_clear()
        sampler.ModelRunner.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="module", autouse=True)
def room_for_a_module():
    make_room_for_programs()


@pytest.fixture(autouse=True)
def room_for_a_slow_test(request):
    """One module's slow tests may compile every family."""
    if request.node.get_closest_marker("slow"):
        make_room_for_programs()


@pytest.fixture(autouse=True)
def devices_of_a_run(request, monkeypatch):
    """A run in this process takes one device, unless the test is marked `mesh`."""
    from slicerl.driver import debug

    if not request.node.get_closest_marker("mesh"):
        start_devices = debug.start_devices
        monkeypatch.setattr(debug, "start_devices", lambda platform: start_devices(platform)[:1])


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny Llama. Tests must not change it."""
    return tiny.make_model(tmp_path_factory.mktemp("llama"))
