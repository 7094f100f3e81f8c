import re
from dataclasses import replace

import pytest

from slicerl.devices.hardware import GIB, Hardware
from slicerl.errors import InputError
from slicerl.learner.budget import divide
from slicerl.learner.sizes import learner_memory
from slicerl.plan.fit import check_fit
from slicerl.preflight.check import job_from_config_json
from slicerl.sampler.sizes import sampler_memory, sampler_sizes
from tests.devices.test_local_shares import pretend
from tests.runs import ROOT

H100 = Hardware("gpu", 1, int(0.94 * 79.18 * GIB))
LONG_REPLIES = {"sampling.max_new_tokens": 4096}
LORA = {"learner.lora_rank": 16, "sampling.max_new_tokens": 7936}


def job_of(model, values):
    workload = {
        "model.name": str(ROOT / "benchmarks/configs" / model),
        "sampling.prompts_per_step": 16,
        "sampling.group_size": 8,
        "sampling.max_prompt_tokens": 256,
    }
    return job_from_config_json(workload | values)


@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("qwen3-1.7b", LONG_REPLIES),
        ("qwen3-1.7b", LONG_REPLIES | {"replay.max_lag": 0}),
        ("qwen3-1.7b", LONG_REPLIES | {"cluster.rollout_workers": 2}),
        ("qwen3-8b", LORA),
    ],
)
def test_the_engines_fill_one_gpu_together_and_no_more(model, values):
    job = job_of(model, values)
    budget = divide(job, H100)
    samplers = job.rollout_workers * sampler_memory(job, budget.sampler)
    assert learner_memory(job, budget.learner) + samplers <= budget.total
    assert 0.85 * H100.memory < budget.total <= 0.9 * H100.memory
    assert sampler_sizes(job, budget.sampler).pool_tokens >= 8 * job.episode_tokens


def test_a_teacher_takes_its_room_from_the_cache():
    job = job_of("qwen3-1.7b", LONG_REPLIES)
    taught = replace(job, teacher=replace(job_of("qwen3-8b", LONG_REPLIES), is_teacher=True))
    alone, beside = divide(job, H100), divide(taught, H100)
    assert beside.total < 0.95 * H100.memory
    assert sampler_memory(job, beside.sampler) < sampler_memory(job, alone.sampler) - 8 * GIB


@pytest.mark.parametrize(("platform", "chips"), [("cuda", 1), ("cuda", 2), ("tpu", 8)])
def test_what_cannot_fit_this_host_is_refused_with_remedies_that_fit(monkeypatch, platform, chips):
    pretend(monkeypatch, platform, chips)
    (refusal,) = check_fit(job_of("qwen3-8b", {}))
    assert "of this host" in refusal.cause
    remedies = dict(re.findall(r"--(\S+) ([\w-]+)", refusal.remedy))
    assert "learner.lora_rank" in remedies
    for setting, value in remedies.items():
        assert not list(check_fit(job_of("qwen3-8b", {setting: int(value)})))
    assert not list(check_fit(job_of("qwen3-8b", {}), trains=False))


def test_a_refusal_names_what_other_programs_hold(monkeypatch):
    job = job_of("qwen3-1.7b", LONG_REPLIES)
    pretend(monkeypatch, "cuda", 1)
    assert not list(check_fit(job))
    pretend(monkeypatch, "cuda", 1, used=50 * 1024)
    (refusal,) = check_fit(job)
    assert "Other programs hold 50.0 GiB" in refusal.cause


@pytest.mark.parametrize("setting", ["sampling.quantize_weights", "sampling.quantize_cache"])
def test_float8_is_refused_on_chips_that_lack_it(monkeypatch, setting):
    job_of("qwen3-1.7b", {setting: "float8", "cluster.rollout_slice": "v6e-8"})
    job_of("qwen3-1.7b", {setting: "int8", "cluster.rollout_slice": "v5litepod-8"})
    with pytest.raises(InputError, match="a TPU v5litepod does not have"):
        job_of("qwen3-1.7b", {setting: "float8", "cluster.rollout_slice": "v5litepod-8"})
    pretend(monkeypatch, "cuda", 1)
    job_of("qwen3-1.7b", {setting: "float8"})
    pretend(monkeypatch, "cuda", 1, capability=8.0)
    with pytest.raises(InputError, match=r"compute capability 8\.0"):
        job_of("qwen3-1.7b", {setting: "float8"})
