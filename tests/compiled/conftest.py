import importlib
import json
from pathlib import Path

import pytest

from slicerl.devices.hardware import GIB, Hardware
from slicerl.plan.target import without_chips


@pytest.fixture
def benchmarks(monkeypatch):
    """Imports a module of benchmarks/, whose scripts import each other by their bare names."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def costs(benchmarks, tmp_path):
    """Returns the figures that benchmarks/compiled.py prints for a config.json and a workload."""
    script = benchmarks("compiled")
    if not script.has_compiler():
        pytest.skip("XLA's compiler for GPUs is missing: use `uv run --group cuda-compiler pytest`")

    def figures(config, workload, programs, settings=None, chips=1, slices=1, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        job = script.make_job(str(tmp_path), workload, settings or {}, chips)
        hardware = Hardware("gpu", chips, int(script.H100_GIB * GIB), slices)
        with without_chips():
            return script.Report(tuple(programs.split())).both(job, hardware, **options)

    return figures
