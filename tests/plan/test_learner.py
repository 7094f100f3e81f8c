import json

import pytest

from slicerl.devices.hardware import GIB, SliceType
from slicerl.errors import InputError
from slicerl.learner.sizes import learner_memory
from slicerl.preflight.check import job_from_config_json
from tests.plan.cases import COMPILER, FLASH, LLAMA_8B, ODD_HEADS_OF_64, needs_libtpu, plan, shapes


def test_a_model_that_is_too_large_gets_remedies_that_fit_and_no_compilation(experiment, compiled):
    planned = plan(experiment(LLAMA_8B, "v5litepod-4", values={"learner.kl_coef": 0.1}))
    assert not compiled and not planned.learner.fits
    gib = 8_030_261_248 / GIB
    resident = {
        "weights": 4,
        "optimizer state": 8,
        "gradient sum": 4,
        "published snapshot": 2,
        "KL reference": 2,
    }
    for name, size in resident.items():
        assert planned.learner.gib_parts[name] == pytest.approx(size * gib / 4, abs=0.01)
    assert planned.learner.gib_parts.keys() - {"working memory"} == resident.keys()
    assert planned.learner.would_fit == [
        "LoRA: --learner.lora_rank 16",
        "a larger slice: --cluster.learner_slice v5litepod-16",
    ]
    assert "DOES NOT FIT" in planned.as_text()
    with pytest.raises(InputError, match=r"(?s)learner does not fit v5litepod-4.*LoRA"):
        planned.require_fit()


@needs_libtpu
@pytest.mark.slow
def test_the_compiler_running_out_of_memory_is_a_plan_that_does_not_fit(experiment):
    deep = shapes(1536, 2048, 256, 200, 1, 1, head_dim=128)
    learner = plan(
        experiment(
            deep,
            "v5litepod-1",
            values={"learner.microbatch_tokens": 16384, "learner.offload_activations": False},
        )
    ).learner
    assert learner.compiled and not learner.fits and learner.gib_per_chip > learner.gib_available
    assert learner.would_fit[0].startswith("a smaller microbatch: --learner.microbatch_tokens")


@pytest.mark.parametrize("prompts", [1, 64, 4096])
def test_llama_8b_leaves_room_on_v5e_by_default_whatever_the_batch(experiment, prompts):
    values = {
        "sampling.max_new_tokens": 1536,
        "sampling.prompts_per_step": prompts,
        "learner.kl_coef": 0.1,
    }
    job = job_from_config_json(experiment(LLAMA_8B, values=values))
    learner = SliceType.parse("v5litepod-32").hardware()
    assert learner_memory(job, learner) < 0.85 * learner.memory


@pytest.mark.usefixtures("without_libtpu")
@pytest.mark.parametrize("generation", ["v5litepod", "v6e"])
def test_without_libtpu_llama_8b_is_lowered_with_its_kernels_and_estimated(
    experiment, compiled, generation
):
    values = COMPILER["settings"] | {"learner.keep_activations": "inputs"}
    planned = plan(experiment(LLAMA_8B, f"{generation}-32", values=values))
    planned.require_fit()
    found = json.loads(json.dumps(planned.as_json()))
    worker = found["learner"]
    assert not compiled and not found["compiled"] and not worker["compiled"]
    assert worker["kernels"] == FLASH
    assert "not compiled" in planned.as_text()

    stored = COMPILER["learner"][worker["slice"]]
    assert stored["sizes"].items() <= (worker["sizes"] | worker["mesh"]).items()
    if "gib_per_chip" in stored:
        # The program that was compiled also made a rounded copy of the weights, and its gradient.
        compiled_gib = stored["gib_per_chip"] - 2 * stored["gib_resident"]["published snapshot"]
        # An estimate may be cautious, but a run that it lets through must fit.
        assert 1 <= worker["gib_per_chip"] / compiled_gib < 1.1
        resident = {part: worker["gib_parts"][part] for part in stored["gib_resident"]}
        assert resident == pytest.approx(stored["gib_resident"], abs=0.006)


@pytest.mark.usefixtures("without_libtpu")
def test_odd_heads_lora_and_later_turns_are_lowered_too(experiment):
    values = {"learner.lora_rank": 4, "sampling.max_turns": 2}
    planned = plan(experiment(ODD_HEADS_OF_64, "v6e-1", values=values))
    assert planned.learner.fits and planned.learner.kernels == FLASH
