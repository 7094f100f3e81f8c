"""Sound kernels pass with room to spare, and broken ones do not."""

import functools

import jax
import pytest

from slicerl.devices.hardware import Hardware
from slicerl.learner.sizes import learner_sizes
from slicerl.selftest.blocks import labels, with_choices
from slicerl.selftest.case import Random
from slicerl.selftest.suite import Suite
from tests import engines, tiny
from tests.selftest import suites as broken
from tests.selftest.suites import only, suites

BFLOAT16 = {"model.dtype": "bfloat16"}
SLOW = pytest.mark.slow


def findings(suite, kernels=None):
    return [trial.finding() for trial in suite.trials(kernels or suite.kernels, suite.names)]


@pytest.mark.parametrize(
    ("kernels", "variant", "name", "problem"),
    [
        (broken.SeesOneTooMany, "llama", "attention", "disagrees"),
        (broken.WrongGradient, "llama", "attention", "its gradient of k is off by 0.05"),
        (broken.WritesAnotherPage, "llama", "paged_prefill", "its cache is off"),
        pytest.param(broken.OneNan, "llama", "head", "is off by inf", marks=SLOW),
        pytest.param(broken.LosesAPair, "qwen3_moe", "experts", "disagrees", marks=SLOW),
        pytest.param(broken.KeepsOldStates, "qwen3_5", "delta_decoding", "states", marks=SLOW),
    ],
)
def test_a_broken_kernel_fails_even_in_bfloat16(tmp_path, kernels, variant, name, problem):
    model = tiny.make_model(tmp_path, variant)
    (finding,) = findings(only(name, *suites(model, kernels, BFLOAT16)))
    assert not finding.ok
    assert problem in finding.problem
    assert finding.plain.deviation < finding.tolerance


@SLOW
def test_float32_allows_no_rounding_to_bfloat16(model):
    (finding,) = findings(only("head", *suites(model, broken.RoundsToBfloat16)))
    assert not finding.ok


def test_a_run_has_cases_only_for_its_own_kernels(model, tmp_path):
    assert [one.names for one in suites(model)] == [
        ["attention", "head"],
        ["paged_prefill", "paged_decoding"],
    ]
    hybrid = tiny.make_model(tmp_path, "qwen3_5_moe")
    learner, sampler = suites(hybrid, values={"sampling.quantize_weights": "int8"})
    assert learner.names == ["attention", "delta_rule", "experts", "head"]
    assert sampler.names[2:] == [
        "delta_prefill",
        "delta_decoding",
        "sampler_experts",
        "matmul_8_bit",
    ]


@SLOW
@pytest.mark.parametrize(
    ("kernels", "variant", "dtype", "eight_bits"),
    [
        ("tpu", "gpt_oss", "bfloat16", None),
        ("tpu", "qwen3_5_moe", "float32", "int8"),
        ("gpu", "gpt_oss", "float32", None),
        ("gpu", "qwen3_5_moe", "bfloat16", "float8"),
        ("tpu", "deepseek_v3", "bfloat16", "int8"),
        ("gpu", "deepseek_v3", "float32", None),
        ("tpu", "nemotron_h_latent", "float32", None),
        ("gpu", "nemotron_h", "bfloat16", None),
        ("gpu", "gemma4", "bfloat16", None),
    ],
)
def test_sound_kernels_pass_with_room_to_spare(tmp_path, kernels, variant, dtype, eight_bits):
    quantized = dict.fromkeys(["sampling.quantize_weights", "sampling.quantize_cache"], eight_bits)
    model = tiny.make_model(tmp_path, variant)
    for suite in suites(model, kernels, {"model.dtype": dtype, **quantized}):
        for finding in findings(suite):
            assert not finding.problem
            assert finding.own.deviation < 0.6 * finding.case.tolerance(suite.dtype), finding


@pytest.mark.parametrize("kernels", ["tpu", "gpu"])
@SLOW
def test_every_choice_of_blocks_can_be_traced(tmp_path, kernels):
    for suite in suites(tiny.make_model(tmp_path, "qwen3_5_moe"), kernels, BFLOAT16):
        for name in suite.names:
            case = suite.cases_of(name)[0]
            arguments = case.draw(Random(suite.dtype))
            for label in labels(suite.kernels, name)[1:]:
                run = functools.partial(case.run, with_choices(suite.kernels, {name: label}))
                assert "output" in jax.eval_shape(run, *arguments)[0]


@SLOW
@pytest.mark.parametrize("kernels", ["tpu", "gpu"])
def test_a_chip_is_tested_with_its_part_of_the_heads_and_the_row(model, kernels):
    values = {"learner.sequence_parallel": 2, "learner.tensor_parallel": 2}
    job = engines.make_job(
        model, {"model.kernels": kernels, "learner.microbatch_tokens": 2048, **values}
    )
    sizes = learner_sizes(job, Hardware("cpu", 4))
    suite = Suite.of_learner(job, engines.make_kernels(kernels, 2, 2), sizes)
    (finding,) = findings(only("attention", suite))
    assert finding.case.sizes.startswith("1024 of 2048 tokens, 1x2 heads")
    assert finding.own.error < finding.tolerance
    assert finding.ok
