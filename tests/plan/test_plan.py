import importlib.util
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from slicerl.devices.hardware import CHIPS, GIB, SliceType
from slicerl.driver.experiment import load
from slicerl.errors import InputError
from slicerl.learner.sizes import learner_memory
from slicerl.plan.planner import job_from_config_json, plan
from slicerl.plan.target import absent_devices, without_chips
from slicerl.plan.text import as_text
from slicerl.sampler.sizes import sampler_memory
from tests import tiny

needs_libtpu = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None, reason="libtpu is not installed"
)
EXPERIMENTS = Path(__file__).parents[2] / "experiments"
COMPILER = json.loads((Path(__file__).parent / "compiled.json").read_text())
SPLASH = ["splash_mha_dkv_no_residuals", "splash_mha_dq_no_residuals", "splash_mha_fwd_residuals"]
FOR_CACHE = ["cache_append", "live_cache_attention"]


def shapes(vocab, hidden, mlp, layers, heads, kv_heads, **more):
    names = (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
    )
    sizes = dict(zip(names, (vocab, hidden, mlp, layers, heads), strict=True))
    return sizes | {"num_key_value_heads": kv_heads, "max_position_embeddings": 2**20, **more}


ODD_HEADS_OF_64 = shapes(1001, 192, 256, 2, 9, 3, head_dim=64)
HEADS_OF_128 = shapes(1536, 256, 512, 1, 4, 2, head_dim=128)
LLAMA_8B = shapes(128256, 4096, 14336, 32, 32, 8)
LLAMA_70B = shapes(128256, 8192, 28672, 80, 64, 8)
QWEN3_1_7B = shapes(151936, 2048, 6144, 28, 16, 8, model_type="qwen3", tie_word_embeddings=True)


@pytest.fixture
def experiment(tmp_path):
    """Makes an experiment whose model is a config.json and nothing else."""

    def make(model, learner=None, rollout=None, values=None):
        (tmp_path / "config.json").write_text(json.dumps(tiny.make_config(**model)))
        slices = {"cluster.learner_slice": learner, "cluster.rollout_slice": rollout}
        return {"model.name": str(tmp_path), **slices, **(values or {})}

    return make


@pytest.fixture
def compiled(monkeypatch):
    """The optimised text of each program that `plan` compiles, in order."""
    from jax.stages import Lowered

    texts, compile_it = [], Lowered.compile

    def recording(lowered):
        program = compile_it(lowered)
        texts.append(program.as_text())
        return program

    monkeypatch.setattr(Lowered, "compile", recording)
    return texts


def results(text, operations):
    """The shapes of what the operations make."""
    found = re.findall(rf"= \(?\w+\[([\d,]+)\]\S* (?:[^=]* )?(?:{operations})\(", text)
    return [tuple(map(int, shape.split(","))) for shape in found]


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
    assert found["learner"]["kernels"] == SPLASH
    assert found["rollout"]["kernels"] == FOR_CACHE
    for worker in found["learner"], found["rollout"]:
        assert worker["fits"] and 0 < worker["gib_per_chip"] < worker["gib_available"] == 15.75
    assert {"optimizer state", "gradient sum", "published snapshot"} < set(
        planned.learner.gib_parts
    )
    text = as_text(planned)
    assert "Learner on v5litepod-4: fits" in text and "not measurements" in text
    assert f"balanced cluster.rollout_workers is {found['balanced_rollout_workers']}" in text

    accumulate, _, decode, prefill = compiled
    assert (1, 1024, 768) in results(accumulate, r"[\w-]+"), "the logits of a slice"
    assert not [shape for shape in results(accumulate, r"[\w-]+") if {1024, 1536} <= set(shape)]
    sizes = planned.rollout.sizes
    caches = {
        sizes[rows] // 2 * sizes[f"{rows[:-1]}_tokens"] * 128 for rows in ("slots", "prompts")
    }
    assert caches <= {math.prod(shape) for shape in results(decode, "parameter")}
    assert not caches & {math.prod(shape) for shape in results(decode + prefill, "copy|transpose")}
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
    assert planned.learner.fits and planned.learner.kernels == SPLASH
    assert planned.rollout.fits and planned.rollout.kernels == FOR_CACHE
    assert ["tpu_custom_call" in text for text in compiled] == [True, False, True, True, True]


def test_a_model_that_is_too_large_gets_remedies_that_fit_and_no_compilation(experiment, compiled):
    planned = plan(experiment(LLAMA_8B, "v5litepod-4", "v5litepod-1", {"learner.kl_coef": 0.1}))
    assert not compiled and not planned.learner.fits and not planned.rollout.fits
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
    assert planned.rollout.gib_parts["staged weights"] == pytest.approx(2 * gib, abs=0.01)
    assert planned.learner.would_fit == [
        "LoRA: --learner.lora_rank 16",
        "a larger slice: --cluster.learner_slice v5litepod-16",
    ]
    assert planned.rollout.would_fit == ["a larger slice: --cluster.rollout_slice v5litepod-4"]
    assert "DOES NOT FIT" in as_text(planned)
    with pytest.raises(
        InputError, match=r"(?s)learner does not fit v5litepod-4.*LoRA.*rollout worker does not fit"
    ):
        planned.require_fit()


@needs_libtpu
@pytest.mark.slow
def test_the_compiler_running_out_of_memory_is_a_plan_that_does_not_fit(experiment):
    deep = shapes(1536, 2048, 256, 200, 1, 1, head_dim=128)
    learner = plan(
        experiment(deep, "v5litepod-1", values={"learner.microbatch_tokens": 16384})
    ).learner
    assert learner.compiled and not learner.fits and learner.gib_per_chip > learner.gib_available
    assert learner.would_fit[0].startswith("a smaller microbatch: --learner.microbatch_tokens")


@needs_libtpu
@pytest.mark.parametrize("name", ["v4-16", "v5litepod-8", "v5p-128", "v6e-32", "v7x-8"])
def test_each_generation_has_the_devices_and_memory_that_the_compiler_knows(name):
    with without_chips():
        import jax

        from slicerl.devices.mesh import describe
        from slicerl.plan.programs import Program, Workload

        kind = SliceType.existing(name)
        devices = absent_devices(kind, slices=2)
        assert describe(devices, 2) == kind.hardware(2)
        huge = jax.ShapeDtypeStruct(
            (64, 2**14, 2**14), "float32", sharding=jax.sharding.SingleDeviceSharding(devices[0])
        )
        lowered = jax.jit(lambda x: x + 1).lower(huge)
        assert Workload({"huge": Program(lowered, 64 * GIB)}, {}).working_bytes() == 64 * GIB
        with pytest.raises(jax.errors.JaxRuntimeError) as error:
            lowered.compile()
    available = float(re.search(r"available HBM \(([\d.]+)G", str(error.value))[1])
    assert available - 0.75 < kind.chip.memory / GIB < available + 0.02


@pytest.mark.parametrize("prompts", [1, 64, 4096])
def test_llama_8b_leaves_room_on_v5e_by_default_whatever_the_batch(experiment, prompts):
    values = {
        "sampling.max_new_tokens": 1536,
        "sampling.prompts_per_step": prompts,
        "learner.kl_coef": 0.1,
    }
    job = job_from_config_json(experiment(LLAMA_8B, values=values))
    learner, rollout = (
        SliceType.parse(name).hardware() for name in ("v5litepod-32", "v5litepod-8")
    )
    assert learner_memory(job, learner) < 0.85 * learner.memory
    assert sampler_memory(job, rollout) < 0.85 * rollout.memory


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


@pytest.fixture
def without_libtpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)


@pytest.mark.usefixtures("without_libtpu")
@pytest.mark.parametrize("generation", ["v5litepod", "v6e"])
def test_without_libtpu_llama_8b_is_lowered_with_its_kernels_and_estimated(
    experiment, compiled, generation
):
    given = experiment(LLAMA_8B, f"{generation}-32", f"{generation}-8", COMPILER["settings"])
    planned = plan(given)
    planned.require_fit()
    found = json.loads(json.dumps(planned.as_json()))
    assert not compiled
    assert [part["compiled"] for part in (found, found["learner"], found["rollout"])] == [False] * 3
    assert found["learner"]["kernels"] == SPLASH
    assert found["rollout"]["kernels"] == FOR_CACHE
    assert "not compiled" in as_text(planned)

    for name in "learner", "rollout":
        worker = found[name]
        stored = COMPILER[name][worker["slice"]]
        assert stored["sizes"].items() <= (worker["sizes"] | worker["mesh"]).items()
        if "gib_per_chip" in stored:
            # An estimate may be cautious, but a run that it lets through must fit.
            assert 1 <= worker["gib_per_chip"] / stored["gib_per_chip"] < 1.1
            resident = {part: worker["gib_parts"][part] for part in stored["gib_resident"]}
            assert resident == pytest.approx(stored["gib_resident"], abs=0.006)


@pytest.mark.usefixtures("without_libtpu")
def test_odd_heads_lora_and_later_turns_are_lowered_too(experiment):
    values = {"learner.lora_rank": 4, "sampling.max_turns": 2, "sampling.slots": 3}
    planned = plan(experiment(ODD_HEADS_OF_64, "v6e-1", "v6e-1", values))
    assert planned.learner.fits and planned.learner.kernels == SPLASH
    assert planned.rollout.fits and planned.rollout.kernels == FOR_CACHE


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
        and planned.learner.kernels == SPLASH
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
    assert planned.learner.fits and planned.learner.kernels == SPLASH
    assert planned.rollout.fits and planned.rollout.kernels == FOR_CACHE
