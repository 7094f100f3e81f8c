import re
from pathlib import Path

import pytest

import slicerl
from slicerl.kernels.choice import SETS, choose
from tests import engines


@pytest.mark.parametrize("platform", ["cpu", "tpu", "gpu"])
def test_auto_goes_by_the_platform_and_any_other_choice_that_is_slow_says_so(platform, caplog):
    mesh = engines.make_kernels("xla").mesh
    assert type(choose("auto", mesh, platform)) is SETS[platform]
    dtype = choose("auto", mesh, platform).compute_dtype("auto")
    assert dtype.name == ("float32" if platform == "cpu" else "bfloat16")
    assert "slow" not in caplog.text
    assert choose("tpu", mesh, platform).interpret == (platform != "tpu")
    assert ("slow" in caplog.text) == (platform != "tpu")


def test_no_program_asks_what_it_runs_on():
    source = Path(slicerl.__file__).parent
    asking = re.compile(r"""default_backend|platform\w*(\(.*\))? (==|!=|in) """)
    assert asking.search((source / "kernels" / "interface.py").read_text())
    for package in "model", "learner", "sampler", "rollout", "algorithms", "weights":
        for path in (source / package).rglob("*.py"):
            assert not asking.search(path.read_text()), path
