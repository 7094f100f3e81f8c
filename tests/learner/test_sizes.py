"""What the learner does with the memory that it is given."""

import dataclasses
from pathlib import Path

import pytest

from slicerl.devices.hardware import GIB, Hardware
from slicerl.kernels.keep import Keep
from slicerl.learner.sizes import learner_memory, learner_sizes
from slicerl.preflight.check import job_from_config_json

CONFIGS = Path(__file__).parents[2] / "benchmarks" / "configs"
H100 = Hardware("gpu", 1, 74 * GIB)


def job_for(name, new_tokens=768, **learner):
    values = {
        "model.name": str(CONFIGS / name),
        "sampling.prompts_per_step": 8,
        "sampling.group_size": 8,
        "sampling.max_prompt_tokens": 256,
        "sampling.max_new_tokens": new_tokens,
    }
    return job_from_config_json(values | {f"learner.{key}": learner[key] for key in learner})


def test_experts_get_long_rows_with_nothing_set():
    assert learner_sizes(job_for("qwen3-30b-a3b-cut"), H100).lengths == (8192,)


def test_more_memory_goes_to_longer_rows_and_then_to_each_level_of_keeping():
    job = job_for("qwen3-1.7b")
    chosen = []
    for halves in range(1, 134):
        hardware = dataclasses.replace(H100, budget=halves * GIB / 2)
        sizes = learner_sizes(job, hardware)
        chosen.append((sizes.lengths[-1], sizes.layout.keep))
        if chosen[-1] != (1024, Keep.INPUTS):
            assert learner_memory(job, hardware) <= hardware.budget
    lengths = [length for length, _ in chosen]
    assert lengths == sorted(lengths) and (lengths[0], lengths[-1]) == (1024, 8192)
    levels = [keep for length, keep in chosen if length == 8192]
    assert levels == sorted(levels) and levels[-1] == Keep.LOGITS
    assert set(levels) >= {Keep.INPUTS, Keep.ATTENTION, Keep.PROJECTIONS, Keep.GATE}


def test_a_level_that_is_set_is_kept_and_the_rows_make_room_for_it():
    small = dataclasses.replace(H100, memory=44 * GIB)
    lean, full = (
        learner_sizes(job_for("qwen3-1.7b", keep_activations=level), small)
        for level in ("inputs", "matmuls")
    )
    assert (lean.layout.keep, full.layout.keep) == (Keep.INPUTS, Keep.MATMULS)
    assert full.lengths < lean.lengths


def test_a_cpu_keeps_everything_unless_it_offloads():
    cpu = Hardware("cpu", 1)
    assert learner_sizes(job_for("qwen3-1.7b"), cpu).layout.keep == Keep.LOGITS
    offloading = job_for("qwen3-1.7b", offload_activations=True)
    assert learner_sizes(offloading, cpu).layout.keep == Keep.INPUTS


@pytest.mark.parametrize(("new_tokens", "row"), [(4096, 8704), (2816, 9216), (6144, 8192)])
def test_a_row_does_not_just_miss_another_full_length_episode(new_tokens, row):
    assert learner_sizes(job_for("qwen3-1.7b", new_tokens), H100).lengths == (row,)
