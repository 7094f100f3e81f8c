from slicerl import Config, ReplayConfig
from slicerl.replay.reuse import ReusePool
from slicerl.types import Group, Problem, Ticket
from tests import runs
from tests.engines import episode


def sources(config, *steps):
    """For steps written as S (signal) and f (flat): the step that each trained group came from."""
    pool, result = ReusePool(Config(replay=config)), []
    for step, kinds in enumerate(steps):
        groups = [
            Group(
                Ticket("train", step, index, Problem("p", [])),
                tuple(episode([0], [1], [0], r) for r in (0, kind == "S")),
            )
            for index, kind in enumerate(kinds)
        ]
        result.append([group.ticket.step for group in pool.refill(step, groups)[0]])
    return result


def test_reuse_is_off_by_default_and_keeps_to_its_limits():
    assert sources(ReplayConfig(), "SS", "ff") == [[0, 0], [1, 1]]
    assert sources(ReplayConfig(reuse_age=9, reuse_times=2), "Sf", "ff", "ff", "ff") == [
        [0, 0],
        [0, 1],
        [0, 2],
        [3, 3],
    ]
    assert sources(ReplayConfig(reuse_age=1, reuse_times=9), "Sf", "fS", "ff", "ff") == [
        [0, 0],
        [0, 1],
        [1, 2],
        [3, 3],
    ]


def test_a_run_logs_what_it_replayed_and_trains_on_it(model, tmp_path):
    rows = runs.train(
        runs.values(model, tmp_path, steps=6, replay__reuse_age=2, sampling__group_size=3)
    ).steps()
    replaying = [row for row in rows if row["replayed"]]
    assert replaying
    for row in replaying:
        assert row["replayed"] == len(row["reused"]) / 4 <= row["flat_groups"] / 4
        assert {str(row["step"] - used["from_step"]) for used in row["reused"]} == set(
            row["mismatch_by_lag"]
        ) - {"0"}
