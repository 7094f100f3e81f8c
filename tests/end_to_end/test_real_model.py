import pytest

from slicerl.rundir.history import History
from tests import runs


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_smollm2_learns_sums(seed, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    process = runs.start(
        "train", runs.ROOT / "experiments/arithmetic.py", "--run_dir", tmp_path, "--seed", seed
    )
    _, err = process.communicate()
    assert process.returncode == 0, err
    before, after = (
        record["scores"]["env/solved"] for record in History.open(str(tmp_path)).evaluations()
    )
    assert before < 0.25
    assert after >= 0.8
