import json

import pytest

from slicerl.devices.hardware import GIB, SliceType
from slicerl.errors import InputError
from slicerl.plan.planner import job_from_config_json, plan
from slicerl.plan.text import as_text
from slicerl.sampler.sizes import sampler_memory
from tests.plan.cases import (
    COMPILER,
    FOR_CACHE,
    LLAMA_8B,
    ODD_HEADS_OF_64,
)


def test_a_model_that_is_too_large_gets_remedies_that_fit_and_no_compilation(experiment, compiled):
    planned = plan(experiment(LLAMA_8B, rollout="v5litepod-1"))
    assert not compiled and not planned.rollout.fits
    gib = 8_030_261_248 / GIB
    assert planned.rollout.gib_parts["staged weights"] == pytest.approx(2 * gib, abs=0.01)
    assert planned.rollout.would_fit == ["a larger slice: --cluster.rollout_slice v5litepod-4"]
    assert "DOES NOT FIT" in as_text(planned)
    with pytest.raises(InputError, match=r"rollout worker does not fit v5litepod-1"):
        planned.require_fit()


@pytest.mark.parametrize("prompts", [1, 64, 4096])
def test_llama_8b_leaves_room_on_v5e_by_default_whatever_the_batch(experiment, prompts):
    values = {
        "sampling.max_new_tokens": 1536,
        "sampling.prompts_per_step": prompts,
    }
    job = job_from_config_json(experiment(LLAMA_8B, values=values))
    rollout = SliceType.parse("v5litepod-8").hardware()
    assert sampler_memory(job, rollout) < 0.85 * rollout.memory


@pytest.mark.usefixtures("without_libtpu")
@pytest.mark.parametrize("generation", ["v5litepod", "v6e"])
def test_without_libtpu_llama_8b_is_lowered_with_its_kernels_and_estimated(
    experiment, compiled, generation
):
    planned = plan(experiment(LLAMA_8B, rollout=f"{generation}-8", values=COMPILER["settings"]))
    planned.require_fit()
    found = json.loads(json.dumps(planned.as_json()))
    worker = found["rollout"]
    assert not compiled and not found["compiled"] and not worker["compiled"]
    assert worker["kernels"] == FOR_CACHE
    assert "not compiled" in as_text(planned)

    stored = COMPILER["rollout"][worker["slice"]]
    assert stored["sizes"].items() <= (worker["sizes"] | worker["mesh"]).items()
    if "gib_per_chip" in stored:
        # An estimate may be cautious, but a run that it lets through must fit.
        assert 1 <= worker["gib_per_chip"] / stored["gib_per_chip"] < 1.1
        resident = {part: worker["gib_parts"][part] for part in stored["gib_resident"]}
        assert resident == pytest.approx(stored["gib_resident"], abs=0.006)


@pytest.mark.usefixtures("without_libtpu")
def test_odd_heads_lora_and_later_turns_are_lowered_too(experiment):
    values = {"learner.lora_rank": 4, "sampling.max_turns": 2, "sampling.slots": 3}
    planned = plan(experiment(ODD_HEADS_OF_64, rollout="v6e-1", values=values))
    assert planned.rollout.fits and planned.rollout.kernels == FOR_CACHE
