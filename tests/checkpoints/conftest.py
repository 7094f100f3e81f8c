import pytest

from tests.rundir.stored import Run


@pytest.fixture
def run(model, tmp_path):
    return Run(model, tmp_path / "run")
