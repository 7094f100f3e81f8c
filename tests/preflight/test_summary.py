import pytest

from slicerl.preflight.check import check
from slicerl.preflight.summary import describe
from tests import runs


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, "up to 2 steps old. For textbook GRPO, add --replay.max_lag 0."),
        (
            {"replay.max_lag": 0, "learner.minibatches": 2, "learner.updates_per_step": 3},
            "each batch makes 6 updates. For textbook GRPO",
        ),
        ({"replay.reuse_age": 3, "learner.algorithm": "rloo"}, "5 steps old. For on-policy rloo"),
    ],
)
def test_the_summary_says_that_a_run_is_off_policy_and_its_flags_change_that(
    model, tmp_path, changes, said
):
    given = runs.values(model, tmp_path)
    del given["replay.max_lag"]
    (line,) = (one for one in describe(check(given | changes)).split("\n") if "off-policy" in one)
    assert said in line
    words = line.partition(", add ")[2].removesuffix(".").replace("--", "").split()
    found = check(given | changes | dict(zip(words[::2], words[1::2], strict=True)))
    assert found.errors == []
    assert "policy" not in describe(found).replace(model, "")
