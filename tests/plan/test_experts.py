"""Mixtures of experts on TPUs: what is lowered, and the slices that docs/planning.md names."""

import re
from pathlib import Path

import pytest

from slicerl.devices.hardware import Hardware, SliceType
from slicerl.errors import InputError
from slicerl.learner.sizes import learner_memory, learner_sizes
from slicerl.model.families import FAMILIES
from slicerl.preflight.check import job_from_config_json
from slicerl.sampler.model_runner import ModelRunner, SamplerSpec
from slicerl.sampler.sizes import CacheBytes, sampler_memory, sampler_sizes
from tests import engines
from tests.compiled.models import MODELS as CUT
from tests.compiled.models import WHOLE
from tests.plan.cases import FLASH, LLAMA_8B, plan, sequences_of, shapes


def in_full(config):
    """Spells out the defaults, in place of which a test's model would get the tiny sizes."""
    return {**FAMILIES[config["model_type"]].defaults, **config}


MODELS = {
    "Qwen3-30B-A3B": shapes(151936, 2048, 6144, 48, 32, 4, model_type="qwen3_moe", head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "Qwen3.5-35B-A3B": shapes(248320, 2048, 512, 40, 16, 2, model_type="qwen3_5_moe_text")
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512, "head_dim": 256, "partial_rotary_factor": 0.25}
    | {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4}
    | {"linear_num_value_heads": 32, "linear_value_head_dim": 128, "full_attention_interval": 4},
    "gpt-oss-20b": shapes(201088, 2880, 2880, 24, 64, 8, model_type="gpt_oss", head_dim=64)
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
    | {"attention_bias": True},
    **{
        name: in_full(WHOLE[name])
        for name in ("GLM-4.7-Flash", "Gemma-4-31B", "Nemotron-3-Nano", "DeepSeek-V3")
    },
}
GMM = ["gmm_forward", "gmm_grad_x", "gmm_grad_weight"]
DELTA = [
    f"delta_{step}{way}" for step in ("convolve", "solve", "scan") for way in ("", "_backward")
]
DELTA.append("delta_terms_backward")
PLANNING = Path(__file__).parents[2] / "docs" / "planning.md"

pytestmark = pytest.mark.usefixtures("without_libtpu")


def smallest(generation, job, memory):
    """The first slice that leaves a tenth of its memory free."""
    chip = SliceType.parse(f"{generation}-8").chip
    for kind in SliceType(chip, 0).larger():
        if memory(job, kind.hardware()) <= 0.9 * chip.memory:
            return kind.name
    return "None"


def table_row(experiment, name, generation):
    full, lora = (
        job_from_config_json(experiment(MODELS[name], values=sequences_of(8192, lora_rank=rank)))
        for rank in (0, 32)
    )
    cells = [smallest(generation, job, learner_memory) for job in (full, lora)]
    return [name, *cells, smallest(generation, full, sampler_memory)]


@pytest.mark.parametrize("generation", ["v5p", "v6e"])
@pytest.mark.parametrize("name", MODELS)
def test_the_manual_names_the_smallest_slices(experiment, name, generation):
    assert f"| {' | '.join(table_row(experiment, name, generation))} |" in PLANNING.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("generation", ["v5p", "v6e"])
@pytest.mark.parametrize("name", MODELS)
def test_they_are_lowered_for_those_slices_with_gmm(experiment, name, generation):
    _, full, lora, rollout = table_row(experiment, name, generation)
    learner, rank = (lora, 32) if full == "None" else (full, 0)
    planned = plan(experiment(MODELS[name], learner, rollout, sequences_of(8192, lora_rank=rank)))
    assert planned.learner.fits and planned.rollout.fits
    delta = DELTA if planned.job.architecture.delta else []
    has_experts = bool(planned.job.architecture.experts)
    assert set(planned.learner.kernels) == {*FLASH, *GMM * has_experts, *delta}
    assert {*GMM[:has_experts], "paged_attention"} <= set(planned.rollout.kernels)
    if billions := re.search(r"(\d+)b", name.lower()):
        assert planned.job.architecture.parameters / 1e9 == pytest.approx(int(billions[1]), abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["v5p-16", "v6e-16"])
@pytest.mark.parametrize(
    "name", ["MiniMax-M2", "GLM-4.5-Air", "Mixtral-8x7B", "Gemma-4-E2B", "Gemma-4-26B-A4B"]
)
def test_a_few_layers_of_the_other_families_are_lowered(experiment, name, kind):
    planned = plan(experiment(in_full(CUT[name]), kind, kind, sequences_of(2048)))
    assert set(FLASH) <= set(planned.learner.kernels)
    assert "paged_attention" in planned.rollout.kernels


@pytest.mark.parametrize(("hardware", "row"), [("tpu", 128 + 512), ("gpu", 64 + 512)])
def test_a_token_takes_only_its_latent_and_one_key_in_the_cache(experiment, hardware, row):
    job = job_from_config_json(experiment(in_full(CUT["GLM-4.7-Flash"]), "v5p-32", "v5p-8"))
    sizes = sampler_sizes(job, Hardware(hardware, 1, 95 * 2**30))
    assert CacheBytes.of(job, sizes).token == 4 * row * 2
    runner = ModelRunner(SamplerSpec.of(job, sizes), engines.make_kernels(hardware))
    assert runner.new_caches.eval_shape()[0].entries.shape[1:] == (1, 1, sizes.page_tokens, row)


@pytest.mark.slow
def test_a_pool_and_a_shared_row_are_lowered_for_a_hybrid(experiment):
    model = MODELS["Qwen3.5-35B-A3B"] | {"num_hidden_layers": 2, "full_attention_interval": 2}
    values = sequences_of(8192, expert_parallel=4, sequence_parallel=2)
    learner = plan(experiment(model, "v6e-16", values=values)).learner
    assert learner.sizes["expert_parallel"] == 4
    assert set(GMM) <= set(learner.kernels)


def test_experts_are_divided_where_that_decides_the_fit(experiment):
    hardware = SliceType.parse("v5litepod-256").hardware()
    large = MODELS["Qwen3-30B-A3B"] | {"num_hidden_layers": 8, "moe_intermediate_size": 4096}

    def job_with(**learner):
        return job_from_config_json(experiment(large, values=sequences_of(2048, **learner)))

    assert learner_memory(job_with(expert_parallel=1), hardware) > hardware.memory
    assert learner_memory(job_with(), hardware) < hardware.memory
    assert learner_sizes(job_with(), hardware).layout.expert_parallel > 1


@pytest.mark.parametrize(
    ("model", "learner", "message"),
    [
        (LLAMA_8B, {"expert_parallel": 2}, "has no experts"),
        (
            MODELS["gpt-oss-20b"],
            {"expert_parallel": 3},
            r"(?s)experts \(32\).*\[1, 2, 4, 8, 16, 32\]",
        ),
        (MODELS["gpt-oss-20b"], {"expert_parallel": 8, "tensor_parallel": 8}, r"\[1, 2, 4\]"),
    ],
)
def test_experts_that_cannot_be_divided_so_are_refused(experiment, model, learner, message):
    with pytest.raises(InputError, match=message):
        plan(experiment(model, "v6e-64", values=sequences_of(2048, **learner)))
