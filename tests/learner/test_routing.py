"""Replaying the sampler's choice of experts, and what is logged of it."""

import numpy as np
import pytest

from slicerl.learner.packing import lay_out, pack, require_routing
from slicerl.learner.scoring import RoutingSums
from tests import engines, tiny
from tests.learner import batches
from tests.learner.batches import random_record, routed
from tests.reference.cases import prompt

ASKED = prompt(20)


def group(replies=(9, 14, 5)):
    return [
        engines.datum(ASKED, prompt(count + 3)[3:], [-4] * count, (-1) ** number, 0.03)
        for number, count in enumerate(replies)
    ]


def test_a_prompt_is_shared_as_far_as_it_was_routed_alike_and_each_input_keeps_its_record():
    first = random_record(19)
    changed = first.copy()
    changed[12, 1] = changed[12, 1] + 1
    for prompts, shared in ((first, first, first), 19), ((first, first, changed), 12):
        datums = [
            routed(datum, part, random_record(len(datum.tokens) - 20, seed=len(datum.tokens)))
            for datum, part in zip(group(), prompts, strict=True)
        ]
        packed = pack(datums, 1, [128])
        (batch,) = packed.microbatches
        assert batch.is_input.sum() == sum(len(d.tokens) - 1 for d in datums) - 2 * shared
        record = batch.routing.reshape(128, 2, 2)
        assert (record[~batch.is_input[0]] == -1).all()
        for datum, place in zip(datums, packed.places, strict=True):
            last = batch.source[0, place.span][-1]
            its_own = (np.arange(128) <= last) & (last < batch.visible_until[0])
            np.testing.assert_array_equal(record[its_own], np.concatenate(datum.routing))


def test_a_missing_record_is_an_error():
    one, other, _ = group()
    whole = routed(one, random_record(28))
    require_routing([whole])
    with pytest.raises(ValueError, match="for 0 of a sequence's 33 inputs"):
        require_routing([other])
    with pytest.raises(ValueError, match="for 0 of"):
        pack([whole, other], 1, [128])
    with pytest.raises(ValueError, match="for 32 of"):
        pack([whole, routed(other, random_record(32))], 1, [128])


def test_the_metrics_count_trained_tokens_and_ignore_the_order_of_the_choices():
    recorded = np.array([[[[0, 1]], [[0, 1]], [[0, 2]], [[3, 2]]]])
    own = np.array([[[[1, 0]], [[0, 3]], [[0, 2]], [[0, 1]]]])
    counted = np.array([[True, True, True, False]])
    sums = RoutingSums.of(own, recorded, recorded, counted, 4)
    assert sums.load.tolist() == [[3, 2, 1, 0]]
    assert sums.metrics(3) == {"expert_imbalance": 2, "routing_differed": pytest.approx(1 / 3)}


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """A model with experts, and datums that hold a record which its router would not give."""
    model = tiny.make_model(tmp_path_factory.mktemp("experts"), "granitemoe")
    architecture = engines.make_job(model).architecture
    shape = architecture.routed_layers, architecture.experts.count, architecture.experts.chosen
    shared = random_record(19, *shape)
    return model, [routed(d, shared, random_record(len(d.tokens) - 20, *shape)) for d in group()]


def trained(model, datums, values):
    # Unlike the clipped losses, this one has a gradient at any ratio.
    values = batches.SGD | {"learner.algorithm": "cispo"} | values
    learner = engines.Learner(engines.make_job(model, values))
    before = learner.weights()
    before = {name: array.copy() for name, array in before.items()}
    metrics = learner.train(datums, 1.0)
    return metrics, {name: before[name] - array for name, array in learner.weights().items()}


def test_the_recorded_experts_are_trained_and_the_router_too_however_long_the_row(
    sampled, monkeypatch
):
    model, datums = sampled
    chosen = datums[0].routing[0].shape[-1]
    first_ones = [routed(d, *(part * 0 + np.arange(chosen) for part in d.routing)) for d in datums]
    metrics, gradient = trained(model, first_ones, {})
    for name, array in gradient.items():
        if ".experts." in name or "router" in name:
            assert array[:chosen].any((-1, -2) if array.ndim == 3 else -1).all(), name
            assert not array[chosen:].any(), name
    experts = engines.make_job(model).architecture.experts
    assert metrics.routing["expert_imbalance"] == pytest.approx(experts.count / chosen)
    assert metrics.routing["routing_differed"] > 0.5

    short, short_gradient = trained(model, datums, {})
    monkeypatch.setattr(
        "slicerl.learner.client.lay_out", lambda datums, rows, *_: lay_out(datums, rows, [40])
    )
    split, split_gradient = trained(model, datums, {})
    assert split.routing == short.routing
    for name, array in short_gradient.items():
        np.testing.assert_allclose(split_gradient[name], array, atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_without_replay_and_in_the_kl_reference_the_router_chooses(sampled):
    model, datums = sampled
    unrecorded, _ = trained(model, group(), {})
    assert "routing_differed" not in unrecorded.routing
    ignored, _ = trained(model, datums, {"learner.replay_routing": False, "learner.kl_coef": 0.1})
    assert ignored.mismatch_kl == pytest.approx(unrecorded.mismatch_kl, rel=1e-5)
    assert ignored.routing["expert_imbalance"] == unrecorded.routing["expert_imbalance"]
    assert ignored.routing["routing_differed"] > 0.5
    replayed, _ = trained(model, datums, {"learner.kl_coef": 0.1})
    assert ignored.kl < 1e-8 < 1e-5 < replayed.kl
