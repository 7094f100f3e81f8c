"""The model of a run's time and cost, against hand calculations and limiting cases."""

import dataclasses
import json
import statistics
import sys

import pytest
from click.testing import CliRunner

from slicerl.cli.commands import slicerl
from slicerl.devices.hardware import SliceType
from slicerl.errors import InputError
from slicerl.plan.bounds import sampler_bound
from slicerl.plan.forecast import Assumptions, checkpoint_bytes, make_forecast, rounded
from slicerl.plan.planner import Plan, WorkerPlan
from slicerl.plan.search import rank_options
from slicerl.plan.simulation import SimulatedWorker, long_tailed, step_seconds
from slicerl.plan.timing import SamplerTime, training_time, transfer_seconds
from slicerl.preflight.check import job_from_config_json
from slicerl.sampler.sizes import sampler_sizes
from slicerl.types import Version
from tests.plan.cases import HEADS_OF_128, LLAMA_8B, LLAMA_70B, sequences_of
from tests.plan.test_experts import MODELS

# Llama-3.1-8B.
LAYERS = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
HEAD = 128256 * 4096
PARAMETERS = 8_030_261_248

V6E_4, V6E_32 = SliceType.parse("v6e-4"), SliceType.parse("v6e-32")
SMALL_BATCH = {"sampling.prompts_per_step": 8, "sampling.max_new_tokens": 2048}

pytestmark = pytest.mark.usefixtures("without_libtpu")


@pytest.fixture
def job(experiment):
    def make(values, model=LLAMA_8B, learner="v6e-32", rollout="v6e-4"):
        return job_from_config_json(experiment(model, learner, rollout, values))

    return make


class SteadyTime:
    """A sampler whose decode step takes 10 ms whatever it holds, and whose prefill is free."""

    def __init__(self, job):
        self.sizes = sampler_sizes(job, V6E_4.hardware())

    def decode(self, running, cached):
        return 0.01

    def prefill(self, start, tokens):
        return 0


def test_lengths_have_the_median_and_a_long_tail():
    lengths = long_tailed(1001, 1000, 8000)
    assert statistics.median(lengths) == 1000
    # With a sigma of 1, 15.9% are above e times the median, and 1.9% above 8 times.
    assert sum(length > 2718 for length in lengths) == 159
    assert lengths.count(8000) == 19


@pytest.mark.parametrize("slices", [1, 2])
def test_the_learners_time_is_that_of_a_hand_calculation(job, slices):
    values = sequences_of(2048, microbatch_tokens=8192, keep_activations="inputs")
    planned = job(values | {"cluster.learner_slices": slices})
    time = training_time(planned, V6E_32, [1000])

    # A group's 16,000 tokens take 3 rows, each with the prompt. 64 groups fill 152.2 rows to 90%.
    microbatches = {1: 5, 2: 3}[slices]
    recomputed = LAYERS - 32 * 4096 * 14336
    matmuls = microbatches * slices * 32 * 8192 * (6 * LAYERS + 2 * recomputed + 8 * HEAD)
    pairs = 1024 * 1000 * (512 + 500) + 64 * 3 * 512 * 256
    attention = 9 * 2 * 32 * 4096 * pairs
    assert time.arithmetic == pytest.approx((matmuls + attention) / (slices * 32 * 0.4 * 918e12))
    gathered = 3 * 2 * PARAMETERS * 31 / 32
    assert time.between_chips == pytest.approx(microbatches * gathered / (0.6 * 2 * 90e9))
    summed = (slices - 1) * 4 * PARAMETERS / 32
    assert time.between_slices == pytest.approx(summed / (0.6 * 12.5e9))


def test_one_chip_has_no_traffic_and_two_passes_take_twice_as_long(job):
    one = SliceType.parse("v6e-1")
    once, twice = (
        training_time(job({"learner.updates_per_step": passes}, HEADS_OF_128), one, [50])
        for passes in (1, 2)
    )
    assert once.between_chips == once.between_slices == 0
    assert twice.seconds == pytest.approx(2 * once.seconds)


def test_the_samplers_time_is_that_of_a_hand_calculation(job):
    planned = job(sequences_of(2048) | {"sampling.tensor_parallel": 4})
    time = SamplerTime(planned, V6E_4)
    memory = 4 * 0.55 * 1638e9
    token_sums = 64 * 2 * 3 / 4 * 4096 * 2 / (0.6 * 2 * 90e9)
    read = 2 * (LAYERS + HEAD) + 100_000 * 32 * 2 * 1024 * 2
    # 100 sequences are decoded in a batch of 128.
    assert time.decode(100, 100_000) == pytest.approx(read / memory + 64e-5 + 128 * token_sums)
    flops = 1000 * (2 * LAYERS + 4 * 32 * 4096 * 500)
    assert time.prefill(0, 1000) == pytest.approx(flops / (4 * 0.4 * 918e12) + 1000 * token_sums)
    # Each of 8 hosts hands over an eighth, and the worker's one host fetches all.
    assert transfer_seconds(planned, V6E_32, V6E_4, 4) == pytest.approx(1.125 * PARAMETERS / 1e9)


@pytest.mark.parametrize(
    ("values", "training", "expected"),
    [
        # The longest reply takes 20.48 s, the learner 5 s, and the weights 2 s.
        ({"replay.max_lag": 0}, 5, 27.48),
        ({"replay.max_lag": 0, "cluster.rollout_workers": 4}, 5, 27.48),
        ({"replay.max_lag": 1}, 5, 27.48 / 2),
        ({"replay.max_lag": 3, "cluster.rollout_workers": 500}, 5, 27.48 / 4),
        # The learner is never idle.
        ({"replay.max_lag": 2}, 100, 100),
        ({"replay.max_lag": 1000}, 5, 5),
    ],
)
def test_a_step_waits_for_its_longest_reply_or_for_the_learner(job, values, training, expected):
    planned = job(SMALL_BATCH | values, HEADS_OF_128)
    seconds = step_seconds(planned, SteadyTime(planned), [256] * 63 + [2048], training, 2)
    assert seconds == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("workers", [1, 2, 8])
def test_a_step_waits_for_its_tokens_if_slots_are_few(job, workers):
    values = {"sampling.slots": 4, "sampling.tensor_parallel": 4, "sampling.prompts_per_step": 64}
    planned = job(SMALL_BATCH | values | {"cluster.rollout_workers": workers}, HEADS_OF_128)
    seconds = step_seconds(planned, SteadyTime(planned), [256] * 512, 1, 1)
    assert seconds == pytest.approx(512 * 256 * 0.01 / (4 * workers), rel=0.01)


@pytest.mark.parametrize("model", [LLAMA_8B, *MODELS.values()], ids=["Llama", *MODELS])
def test_coarse_tokens_take_about_as_long_as_real_ones_in_a_full_cache(job, model):
    values = {"sampling.cache_tokens": 24_000, "sampling.slots": 32, "sampling.tensor_parallel": 4}
    planned = job(SMALL_BATCH | values | {"sampling.max_new_tokens": 4096}, model)
    time = SamplerTime(planned, V6E_4)

    def seconds(unit):
        worker = SimulatedWorker(planned, time, unit)
        for episode, length in enumerate(long_tailed(64, 1000, 4096)):
            worker.submit(episode, length)
        while worker.unfinished:
            worker.dispatch(Version(1, 0))
        return worker.seconds

    assert seconds(128) == pytest.approx(seconds(1), rel=0.1)


def test_cost_follows_from_the_step_and_no_worker_beats_its_bound(job):
    values = {"steps": 360, "cluster.rollout_workers": 3, "sampling.ignore_eos": True}
    planned = job(SMALL_BATCH | values)
    forecast = make_forecast(planned, Assumptions.of(planned, 100, 2.5))
    step = forecast.step_seconds
    found = forecast.as_json()
    assert [found[name] for name in ("hours", "chip_hours", "cost")] == pytest.approx(
        [step / 10, 44 * step / 10, 110 * step / 10]
    )
    assert found["range"]["step_seconds"] == pytest.approx([step / 1.5, 2 * step])
    bound = sampler_bound(planned, sampler_sizes(planned, V6E_4.hardware()), V6E_4)
    assert step > max(64 * 2048 / (3 * bound), forecast.training.seconds)


def test_fine_tuning_rents_no_workers(job):
    planned = job({"learner.algorithm": "sft"}, learner=None, rollout=None)
    option = rank_options(planned, "v5p", Assumptions(32)).as_json()["options"][0]
    assert (option["rollout_slice"], option["rollout_workers"]) == (None, 0)
    assert option["step_seconds"] == option["learner_seconds"] and option["cost"] is None


def test_a_checkpoint_holds_what_is_trained(job):
    assert checkpoint_bytes(job({}, LLAMA_70B)) == 12 * 70_553_706_496
    lora = {"learner.lora_rank": 16, "learner.lora_targets": ["*.q_proj"]}
    assert checkpoint_bytes(job(lora)) == 12 * 32 * 16 * (4096 + 4096)


def test_the_balanced_workers_are_no_more_than_the_batch_fills(job):
    def worker(bound):
        fields = dict.fromkeys(field.name for field in dataclasses.fields(WorkerPlan))
        known = {"fits": True, "sizes": {"slots": 256}, "tokens_per_second_bound": bound}
        return WorkerPlan(**fields | known)

    planned = job(sequences_of(2048))
    assert Plan(planned, worker(5), worker(1)).balanced_rollout_workers == 5
    assert Plan(planned, worker(150), worker(1)).balanced_rollout_workers == 3 * 1024 // 256


@pytest.mark.parametrize(
    ("model", "generation", "values"),
    [
        (LLAMA_8B, "v5e", SMALL_BATCH),
        pytest.param(MODELS["Qwen3-30B-A3B"], "v6e", sequences_of(32_512), marks=pytest.mark.slow),
        pytest.param(MODELS["gpt-oss-20b"], "v7x", sequences_of(8192), marks=pytest.mark.slow),
    ],
)
def test_a_search_ranks_options_that_the_batch_fills(job, model, generation, values):
    planned = job(values, model, None, None)
    assumed = Assumptions.of(planned, None, 1.0)
    ranking = rank_options(planned, generation, assumed)
    options = ranking.as_json()["options"]
    costs = [option["cost"] for option in options]
    assert len(options) > 3 and costs == sorted(costs)
    assert min(option["step_seconds"] for option in options) < options[0]["step_seconds"]
    for option in reversed(options):
        names = "learner_slice", "rollout_slice", "rollout_workers"
        chosen = job(values | {f"cluster.{name}": option[name] for name in names}, model)
        sizes = sampler_sizes(chosen, SliceType.existing(option["rollout_slice"]).hardware())
        slots = option["rollout_workers"] * sizes.dp_ranks * sizes.slots
        assert slots <= 3 * planned.episodes_per_step
    assert make_forecast(chosen, assumed).figures["cost"] == costs[0]
    assert f"--cluster.rollout_workers {options[0]['rollout_workers']}" in ranking.as_text()


@pytest.fixture
def command(experiment, monkeypatch):
    """Runs `slicerl plan` with a gs:// run_dir. Any use of that protocol fails the test."""
    import fsspec

    class Untouchable(fsspec.AbstractFileSystem):
        def __init__(self, *args, **kwargs):
            pytest.fail("plan opened the run's bucket")

    for protocol in "gs", "gcs":
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, protocol, Untouchable)

    def run(flags, model=HEADS_OF_128):
        words = ["plan", "--model.name", experiment(model)["model.name"], "--run_dir", "gs://b/run"]
        return CliRunner().invoke(slicerl, words + flags.split(), catch_exceptions=False).stdout

    return run


def test_the_command_searches_without_the_run_directory(command):
    option = json.loads(command("--search v6e --json"))["options"][0]
    assert option["assumed"]["reply_tokens"] == 16 and option["modelled"]
    assert "cheapest first (modelled)" in command("--search v6e --price-per-chip-hour 2")


@pytest.mark.slow
def test_the_command_gives_the_cost_of_named_slices(command):
    flags = "--cluster.learner_slice v6e-1 --cluster.rollout_slice v6e-1 --reply-tokens 20"
    found = json.loads(command(f"{flags} --price-per-chip-hour 3 --json"))
    assert found["cost"] == pytest.approx(3 * 2 * 200 * found["step_seconds"] / 3600)
    assert "200 steps on 2 chips (modelled)" in command(flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search v6e --reply-tokens 0", "a reply has 1 to 64 tokens"),
        ("--search v6e --reply-tokens 65", "raise sampling.max_new_tokens"),
        ("--search v6e --price-per-chip-hour -1", "is no price"),
        ("--search v6e --price-per-chip-hour nan", "is no price"),
        ("--search v6e --price-per-chip-hour inf", "is no price"),
        ("--search v6e-8", "not a TPU generation"),
        ("--search h100", "v5p, v6e"),
        ("--search=", "not a TPU generation"),
        ("--search v6e --epochs 2", "--epochs null --steps N"),
        ("--search v6e --learner.tensor_parallel 3", "learner.tensor_parallel is 3"),
        ("--reply-tokens 9", "--search v6e"),
        ("--reply-tokens 9 --cluster.learner_slice v6e-8", "cluster.rollout_slice is null"),
    ],
)
def test_wrong_values_are_refused(command, flags, message):
    with pytest.raises(InputError, match=message):
        command(flags)


def test_a_search_says_if_nothing_fits(command):
    with pytest.raises(InputError, match="the learner fits no v5litepod slice"):
        command("--search v5e", LLAMA_70B | {"num_hidden_layers": 400})


def test_figures_have_three_digits():
    assert list(map(rounded, [0, 0.012345, 19.26, 123456])) == ["0", "0.0123", "19.3", "123,000"]
