import subprocess
from types import SimpleNamespace

import pytest

from slicerl.config import settings
from slicerl.devices import backend, shares
from slicerl.devices.hardware import GIB
from slicerl.errors import InputError

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def pretend(monkeypatch, platform, count, used=0, capability=9.0):
    """A host with so many TPU chips or GPUs of 80 GB, of which other programs hold `used` MiB."""
    monkeypatch.setenv("JAX_PLATFORMS", platform)
    for name in ("CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS", FRACTION, "XLA_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(backend, "local_tpu_chips", lambda: count)
    monkeypatch.setattr(backend, "local_gpus", lambda: count)
    monkeypatch.setattr(shares, "local_tpu_generation", lambda: "v5litepod")

    def run(command, **_):
        numbers = capability if "compute_cap" in command[1] else f"{used}, {81_080 - used}"
        return SimpleNamespace(
            stdout="".join(f"{n}, GPU-{n}abc, {numbers}\n" for n in range(count))
        )

    driver = SimpleNamespace(run=run, TimeoutExpired=subprocess.TimeoutExpired)
    monkeypatch.setattr(backend, "subprocess", driver)


@pytest.mark.parametrize(
    ("chips", "workers", "expected"),
    [
        (4, 1, ["0,1", "2,3"]),
        (4, 2, ["0,1", "2", "3"]),
        (4, 3, ["0", "1", "2", "3"]),
        (8, 1, ["0,1,2,3", "4,5,6,7"]),
        (8, 2, ["0,1,2,3", "4,5", "6,7"]),
        (8, 3, ["0,1,2,3", "4", "5", "6"]),
        (8, 5, ["0,1", "2", "3", "4", "5", "6"]),
    ],
)
def test_each_process_gets_a_block_of_tpu_chips(monkeypatch, chips, workers, expected):
    pretend(monkeypatch, "tpu", chips)
    found = [shares.variables_for("auto", ids) for ids in shares.local_shares("auto", workers)]
    assert [share["TPU_VISIBLE_CHIPS"] for share in found] == expected
    grids = {1: "1,1,1", 3: "1,2,1", 7: "2,2,1"}
    assert [share["TPU_CHIPS_PER_HOST_BOUNDS"] for share in found] == [
        grids[len(names)] for names in expected
    ]
    assert len({share["TPU_PROCESS_PORT"] for share in found}) == len(found)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    ("count", "workers", "lag", "expected"),
    [(1, 1, 1, True), (2, 2, 1, True), (8, 1, 0, True), (2, 1, 1, False), (4, 2, 0, False)],
)
def test_engines_share_devices_that_are_few_or_would_idle(
    monkeypatch, platform, count, workers, lag, expected
):
    pretend(monkeypatch, platform, count)
    config = settings.build({"model.name": "any", "replay.max_lag": lag})
    assert shares.is_colocated(config, workers) == expected


@pytest.mark.parametrize(("used", "fraction"), [(0, "0.94"), (40_000, "0.45")])
def test_jax_gets_what_other_programs_leave_of_a_gpu(monkeypatch, used, fraction):
    pretend(monkeypatch, "cuda", 2, used)
    assert shares.variables_for("auto", ["1"]) == {"CUDA_VISIBLE_DEVICES": "1", FRACTION: fraction}
    memory = shares.hardware_of("auto", ["GPU-1a"]).memory
    assert memory == pytest.approx(float(fraction) * 79.18 * GIB, rel=1e-3)


@pytest.mark.parametrize("name", [FRACTION, "XLA_CLIENT_MEM_FRACTION"])
def test_a_users_own_fraction_stays(monkeypatch, name):
    pretend(monkeypatch, "cuda", 1)
    monkeypatch.setenv(name, "0.5")
    assert shares.variables_for("auto", ["0"]) == {"CUDA_VISIBLE_DEVICES": "0"}
    assert shares.hardware_of("auto", ["0"]).memory == 81_080 * 2**19
    monkeypatch.setenv(name, "half")
    with pytest.raises(InputError, match="not a number"):
        shares.hardware_of("auto", ["0"])


def test_a_gpu_that_the_driver_does_not_list_is_left_to_jax(monkeypatch):
    pretend(monkeypatch, "cuda", 1)
    assert shares.hardware_of("auto", ["MIG-1234"]) is None
    assert FRACTION not in shares.variables_for("auto", ["MIG-1234"])


def test_a_cpu_is_not_divided():
    assert shares.local_shares("cpu", 2) == [[], [], []]
    assert shares.variables_for("cpu", []) == {}
