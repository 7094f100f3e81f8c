import json
import math
import os
import re
import subprocess
import sys

import pytest

from slicerl.devices.hardware import CHIPS, GIB, SliceType
from slicerl.driver.experiment import load
from slicerl.errors import InputError
from slicerl.plan.target import absent_devices, without_chips
from tests.plan.cases import (
    EXPERIMENTS,
    FLASH,
    FOR_CACHE,
    HEADS_OF_128,
    LLAMA_8B,
    LLAMA_70B,
    ODD_HEADS_OF_64,
    QWEN3_1_7B,
    needs_libtpu,
    plan,
    results,
)


@needs_libtpu
def test_a_small_model_compiles_for_v5e_with_the_kernels_and_moves_no_cache_or_weight(
    experiment, compiled
):
    values = {
        "sampling.tensor_parallel": 2,
        "sampling.slots": 20,
        "learner.microbatch_tokens": 1024,
    }
    variables = dict(os.environ)
    planned = plan(experiment(HEADS_OF_128, "v5litepod-4", "v5e-4", values))
    planned.require_fit()
    assert {name for name in os.environ if "TPU" in name} == {
        name for name in variables if "TPU" in name
    }

    found = json.loads(json.dumps(planned.as_json()))
    assert found["compiled"]
    assert found["learner"]["kernels"] == FLASH
    assert found["rollout"]["kernels"] == FOR_CACHE
    for worker in found["learner"], found["rollout"]:
        assert worker["fits"] and 0 < worker["gib_per_chip"] < worker["gib_available"] == 15.75
    assert {"optimizer state", "gradient sum", "published snapshot"} < set(
        planned.learner.gib_parts
    )
    text = planned.as_text()
    assert "Learner on v5litepod-4: fits" in text and "not measurements" in text
    assert f"balanced cluster.rollout_workers is {found['balanced_rollout_workers']}" in text

    accumulate, _, decode, prefill, copy = compiled
    assert (1, 1024, 768) in results(accumulate, r"[\w-]+"), "the logits of a slice"
    assert not [shape for shape in results(accumulate, r"[\w-]+") if {1024, 1536} <= set(shape)]
    sizes = planned.rollout.sizes
    caches = {(sizes["cache_tokens"] // 2 + sizes["page_tokens"]) * 2 * 128}
    assert caches <= {math.prod(shape) for shape in results(decode, "parameter")}
    assert not caches & {
        math.prod(shape) for shape in results(decode + prefill + copy, "copy|transpose")
    }
    assert not caches & {math.prod(shape) for shape in results(decode, "copy-start|copy-done")}
    assert max(map(math.prod, results(decode, "all-gather")), default=0) < 128 * 256, (
        "the smallest matrix"
    )


@needs_libtpu
def test_odd_heads_lora_and_later_turns_compile_for_v6e(experiment, compiled):
    values = {
        "learner.lora_rank": 4,
        "sampling.max_turns": 2,
        "sampling.max_prompt_tokens": 128,
        "sampling.slots": 3,
    }
    planned = plan(
        experiment(ODD_HEADS_OF_64, "v6e-1", "v6e-1", values | {"learner.microbatch_tokens": 512})
    )
    assert planned.learner.fits and planned.learner.kernels == FLASH
    assert planned.rollout.fits and planned.rollout.kernels == FOR_CACHE
    assert ["tpu_custom_call" in text for text in compiled] == [True, False, True, True, False]


@needs_libtpu
@pytest.mark.parametrize("name", ["v4-16", "v5litepod-8", "v5p-128", "v6e-32", "v7x-8"])
def test_each_generation_has_the_devices_and_memory_that_the_compiler_knows(name):
    with without_chips():
        import jax

        from slicerl.devices.mesh import describe, everywhere
        from slicerl.plan.programs import Program, Workload

        kind = SliceType.existing(name)
        devices = absent_devices(kind, slices=2)
        assert describe(devices, 2) == kind.hardware(2)
        mesh = jax.sharding.Mesh(devices[:1], ("data",))
        huge = jax.ShapeDtypeStruct((64, 2**14, 2**14), "float32", sharding=everywhere(mesh))
        program = Program(jax.jit(lambda x: x + 1), (huge,), mesh)
        assert Workload({"huge": program}, {}).working_bytes() == 64 * GIB
        with pytest.raises(jax.errors.JaxRuntimeError) as error:
            program.lowered.compile()
    available = float(re.search(r"available HBM \(([\d.]+)G", str(error.value))[1])
    assert available - 0.75 < kind.chip.memory / GIB < available + 0.02


@pytest.mark.parametrize(
    ("learner", "values", "message"),
    [
        (None, {}, "no TPU slice is named"),
        ("v5litepod-24", {}, "v5litepod-16 or v5litepod-32"),
        ("a100-8", {}, "not a TPU type"),
        ("v6e-8", {"learner.tensor_parallel": 3}, "learner.tensor_parallel is 3"),
        ("v6e-8", {"learner.lora_rnak": 3}, "Did you mean learner.lora_rank"),
    ],
)
def test_wrong_input_is_refused(experiment, learner, values, message):
    with pytest.raises(InputError, match=message):
        plan(experiment(LLAMA_8B, learner, values=values))


@pytest.mark.slow
@pytest.mark.parametrize(
    "chip", [chip for chip in CHIPS if chip.cores_in_name == 2], ids=lambda chip: chip.generation
)
def test_the_other_generations_compile_with_a_learner_on_two_slices(experiment, chip):
    name, values = (
        f"{chip.generation}-8",
        {"cluster.learner_slices": 2, "learner.tensor_parallel": 2},
    )
    planned = plan(experiment(HEADS_OF_128, name, name, values))
    assert (
        planned.learner.fits
        and planned.learner.kernels == FLASH
        and planned.learner.mesh["replica"] == 2
    )
    assert planned.rollout.fits and planned.rollout.kernels == FOR_CACHE


@pytest.mark.slow
def test_the_command_prints_json_alone_and_exits_with_2_if_it_does_not_fit(experiment):
    values = experiment(LLAMA_70B, "v5litepod-8", "v5litepod-8")
    flags = [word for name, value in values.items() for word in (f"--{name}", value)]
    done = subprocess.run(
        [sys.executable, "-m", "slicerl", "plan", "--json", *flags], capture_output=True, text=True
    )
    assert done.returncode == 2 and "Fix:" in done.stderr and "Traceback" not in done.stderr
    assert [json.loads(done.stdout)[worker]["fits"] for worker in ("learner", "rollout")] == [
        False,
        False,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "model"), [("gsm8k_llama_8b.py", LLAMA_8B), ("gsm8k_qwen3.py", QWEN3_1_7B)]
)
def test_the_experiments_fit_their_slices(experiment, script, model):
    planned = plan(
        load(str(EXPERIMENTS / script), {"model.name": experiment(model)["model.name"]}).values
    )
    assert planned.learner.fits and planned.learner.kernels == FLASH
    assert planned.rollout.fits and planned.rollout.kernels == FOR_CACHE
