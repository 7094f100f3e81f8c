import pytest

from slicerl.devices.hardware import divide_gpus, divide_tpu_chips, local_shares
from slicerl.errors import InputError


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
def test_each_process_gets_a_block_of_tpu_chips(chips, workers, expected):
    shares = divide_tpu_chips([str(chip) for chip in range(chips)], workers)
    assert [share["TPU_VISIBLE_CHIPS"] for share in shares] == expected
    grids = {1: "1,1,1", 3: "1,2,1", 7: "2,2,1"}
    assert [share["TPU_CHIPS_PER_HOST_BOUNDS"] for share in shares] == [
        grids[len(names)] for names in expected
    ]
    assert len({share["TPU_PROCESS_PORT"] for share in shares}) == len(shares)


def test_a_tpu_chip_cannot_be_shared():
    with pytest.raises(InputError, match=r"(?s)1 TPU chip,.*debug"):
        divide_tpu_chips(["0"], 1)


@pytest.mark.parametrize(
    ("gpus", "workers", "expected"),
    [
        ("a", 1, [("a", "0.600"), ("a", "0.250")]),
        ("a", 2, [("a", "0.600"), ("a", "0.125"), ("a", "0.125")]),
        ("ab", 1, [("a",), ("b",)]),
        ("ab", 2, [("a", "0.850"), ("b", "0.425"), ("b", "0.425")]),
        ("abcd", 1, [("a,b",), ("c,d",)]),
    ],
)
def test_gpus_are_divided_or_else_their_memory(gpus, workers, expected):
    assert [tuple(share.values()) for share in divide_gpus(list(gpus), workers)] == expected


def test_a_cpu_is_not_divided():
    assert local_shares("cpu", 2) == [{}, {}, {}]
