import pytest

from slicerl.cluster.inventory import choose, describe, slices_in
from slicerl.devices.hardware import SliceType
from tests.cluster.nodes import host, whole


def chosen(nodes, kind, count=1, available=None, taken=(), failures=None):
    found = choose(
        slices_in(nodes, available or {}), SliceType.parse(kind), count, taken, failures or {}
    )
    return found and [one.name for one in found]


@pytest.mark.parametrize(
    ("asked", "label", "hosts", "tpus"),
    [
        ("v4-8", "v4-8", 1, 4),
        ("v4-32", "v4-32", 4, 4),
        ("v5e-1", "v5litepod-1", 1, 1),
        ("v5litepod-32", "v5litepod-32", 8, 4),
        ("v5p-16", "v5p-16", 2, 4),
        ("v6e-8", "v6e-8", 1, 8),
        ("v6e-8", "v6e-8", 2, 4),
        ("tpu7x-16", "v7x-16", 2, 4),
        ("v7x-16", "v7x-16", 2, 8),
    ],
)
def test_a_slice_is_taken_only_with_all_its_hosts(asked, label, hosts, tpus):
    nodes = whole("a", label, hosts, tpus)
    assert SliceType.parse(asked).name == label
    assert chosen(nodes, asked) == ["a"]
    assert chosen(nodes[:-1], asked) is None


def test_one_host_is_never_taken_out_of_a_larger_slice():
    assert chosen(whole("a", "v6e-16", 4), "v6e-4") is None


def test_the_halves_of_two_broken_slices_make_no_whole():
    nodes = [host("a", "v4-16", 0), host("a", "v4-16", 1, alive=False), host("b", "v4-16", 1)]
    assert chosen(nodes, "v4-16") is None
    assert describe(slices_in(nodes, {})) == "1 v4-16 broken, 1 v4-16 incomplete"


def test_a_slice_that_was_replaced_under_its_name_is_whole_again():
    dead = [host("a", "v4-16", worker, alive=False, id=f"old/{worker}") for worker in range(2)]
    (found,) = slices_in([*dead, *reversed(whole("a", "v4-16", 2))], {})
    assert (found.state, [node.id for node in found.hosts]) == ("free", ["a/0", "a/1"])


def test_a_slice_that_is_arriving_under_an_old_name_is_not_broken():
    dead = [host("a", "v4-16", worker, alive=False, id=f"old/{worker}") for worker in range(2)]
    arriving = [*dead, host("a", "v4-16", 0)]
    assert describe(slices_in(arriving, {})) == "1 v4-16 incomplete"
    assert describe(slices_in([*arriving, host("a", "v4-16", 1, alive=False)], {})) == (
        "1 v4-16 broken"
    )


def test_a_host_that_joined_twice_does_not_stand_in_for_a_missing_one():
    assert chosen([host("a", "v4-16"), host("a", "v4-16", id="again")], "v4-16") is None


def test_single_hosts_with_one_name_are_slices_each():
    assert chosen([host("group", "v6e-4", id="x"), host("group", "v6e-4", id="y")], "v6e-4", 2) == [
        "group",
        "group",
    ]


def test_a_slice_with_any_chip_in_use_is_passed_over():
    nodes = [*whole("a", "v4-16", 2), *whole("b", "v4-16", 2)]
    assert chosen(nodes, "v4-16", available={"a/1": {"TPU": 3.0}}) == ["b"]
    assert chosen(nodes, "v4-16", available={"a/1": {}}, taken={"b/0"}) is None


def test_a_slice_that_failed_is_the_last_resort():
    nodes = [*whole("a", "v4-16", 2), *whole("b", "v4-16", 2)]
    assert chosen(nodes, "v4-16", failures={"a/0": 1}) == ["b"]
    assert chosen(nodes[:2], "v4-16", failures={"a/0": 1}) == ["a"]


def test_several_slices_come_together_and_alike():
    nodes = [*whole("a", "v6e-8", 1, 8), *whole("b", "v6e-8", 2), *whole("c", "v6e-8", 2)]
    assert chosen(nodes, "v6e-8", 2) == ["b", "c"]
    assert chosen(nodes[:3], "v6e-8", 2) is None


def test_a_cluster_with_only_a_head():
    assert (
        describe(slices_in([{"NodeID": "head", "Alive": True, "Labels": {}, "Resources": {}}], {}))
        == "no TPU slices"
    )
