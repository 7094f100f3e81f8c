"""Rows that are too long for one chip: what is chosen, and what is lowered."""

import dataclasses
import math
import re

import pytest

from slicerl.devices.hardware import GIB, SliceType
from slicerl.errors import InputError
from slicerl.kernels.keep import Keep
from slicerl.learner.sizes import PLAIN, learner_memory, learner_sizes
from slicerl.plan import programs
from slicerl.preflight.check import job_from_config_json
from tests.plan.cases import FLASH, LLAMA_8B, LLAMA_70B, QWEN3_8B, QWEN3_32B, plan, sequences_of

pytestmark = pytest.mark.usefixtures("without_libtpu")


@pytest.fixture
def lowered(monkeypatch):
    """The text of the program that adds up the gradient, for each plan that is made."""
    texts, learner_workload = [], programs.learner_workload

    def recording(*arguments):
        workload = learner_workload(*arguments)
        texts.append(workload.programs["accumulate"].lowered.as_text())
        return workload

    monkeypatch.setattr(programs, "learner_workload", recording)
    return texts


@pytest.mark.parametrize(
    ("model", "tokens", "name", "sharing"),
    [
        (QWEN3_8B, 32768, "v5litepod-64", 4),
        (QWEN3_32B, 16384, "v5litepod-256", 4),
        (LLAMA_70B, 8192, "v6e-256", 1),
    ],
)
def test_long_runs_of_large_models_are_lowered_and_fit_untuned(
    experiment, lowered, model, tokens, name, sharing
):
    planned = plan(experiment(model, name, values=sequences_of(tokens)))
    learner = planned.learner
    assert learner.fits and learner.gib_per_chip < 0.9 * learner.gib_available
    assert learner.basis == "estimate" and learner.kernels == FLASH
    chips = SliceType.parse(name).chips
    assert learner.mesh == {"replica": 1, "data": chips, "model": 1}
    assert (
        learner.sizes.items()
        >= {
            "microbatch_rows": chips // sharing,
            "microbatch_tokens": tokens,
            "sequence_parallel": sharing,
            "offload_activations": False,
            "expert_parallel": 1,
            "offloaded_bytes_per_chip": 0,
        }.items()
    )
    assert re.search(
        f"sequence_parallel +{sharing}: {tokens // sharing:,} tokens", planned.as_text()
    )
    weights = 4 * planned.job.architecture.parameters / chips / GIB
    assert learner.gib_parts["weights"] == pytest.approx(weights, abs=0.01)

    # Nothing is larger than the stack of the layers' inputs, which the estimate counts.
    (text,) = lowered
    arrays = {tuple(map(int, dims.split("x"))) for dims in re.findall(r"<([\dx]+)x\w+>", text)}
    stack = (model["num_hidden_layers"], chips, tokens // sharing, model["hidden_size"])
    assert stack in arrays
    assert max(map(math.prod, arrays)) == math.prod(stack)
    assert "pinned_host" not in text


def test_offloading_is_chosen_where_it_decides_the_fit_and_reaches_the_program(experiment, lowered):
    planned = plan(experiment(QWEN3_8B, "v6e-8", values=sequences_of(65536, sequence_parallel=2)))
    assert planned.learner.fits and planned.learner.sizes["offload_activations"] is True
    assert planned.learner.sizes["offloaded_bytes_per_chip"] == 2 * 36 * 32768 * 4096
    assert "true: 9.00 GiB of host memory per chip" in planned.as_text()
    to_host = re.findall(r'placement = "pinned_host".*-> tensor<(\w+)>', lowered[0])
    assert {shape.removeprefix("36x") for shape in to_host} == {"8x32768x4096xbf16"}


def test_what_was_ruled_out_is_offered_as_a_remedy(experiment):
    values = sequences_of(20480, sequence_parallel=1, offload_activations=False)
    learner = plan(experiment(LLAMA_8B, "v5litepod-32", values=values)).learner
    assert not learner.fits
    assert learner.would_fit[:2] == [
        "more chips to a row: --learner.sequence_parallel 2",
        "activations in host memory: --learner.offload_activations true",
    ]


@pytest.mark.parametrize("name", ["v5litepod-16", "v5litepod-64", "v6e-8", "v5p-16"])
def test_rows_stay_whole_while_they_fit_and_any_layout_that_fits_is_found(experiment, name):
    hardware = SliceType.parse(name).hardware()

    def job_with(tokens, **learner):
        return job_from_config_json(experiment(LLAMA_8B, values=sequences_of(tokens, **learner)))

    def fits(tokens, **learner):
        return learner_memory(job_with(tokens, **learner), hardware) <= hardware.memory

    layouts = set()
    for tokens in 1024, 2048, 8192, 20000, 65536, 2**17, 2**18, 2**19:
        sizes = learner_sizes(job_with(tokens), hardware)
        layout = dataclasses.replace(sizes.layout, keep=Keep.INPUTS)
        layouts.add(layout)
        whole_rows_fit = fits(tokens, sequence_parallel=1, offload_activations=False)
        assert (layout == PLAIN) == whole_rows_fit
        assert fits(tokens) or not fits(tokens, offload_activations=True)
        assert sizes.layout.offload_activations != fits(tokens, offload_activations=False)
        assert max(sizes.lengths) >= tokens
        assert max(sizes.lengths) % (512 * sizes.layout.sequence_parallel) == 0
    assert PLAIN in layouts and len(layouts) > 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (sequences_of(4096, sequence_parallel=3), r"(?s)is 3, .* devices \(8\).*\[1, 2, 4, 8\]"),
        (sequences_of(4096, sequence_parallel=0), "learner.sequence_parallel"),
        (
            sequences_of(4096, sequence_parallel=8, tensor_parallel=2),
            r"(?s)learner.tensor_parallel \(2\).*\[1, 2, 4\]",
        ),
        (
            sequences_of(4096, sequence_parallel=16) | {"cluster.learner_slices": 2},
            r"devices \(8\)",
        ),
        (
            sequences_of(2**17, sequence_parallel=1, offload_activations=True),
            r"(?s)32.0 GiB of host memory.*Raise learner.sequence_parallel",
        ),
    ],
)
def test_a_layout_that_cannot_be_is_refused(experiment, values, message):
    with pytest.raises(InputError, match=message):
        plan(experiment(LLAMA_8B, "v5litepod-8", values=values))
