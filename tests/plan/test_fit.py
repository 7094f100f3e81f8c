import re

import optax
import pytest

from slicerl.config import settings
from slicerl.model.architecture import Architecture
from slicerl.plan.fit import check_fit
from slicerl.preflight.check import check
from slicerl.weights.source import ModelSource
from slicerl.worker.job import Job
from tests import runs, tiny
from tests.plan.cases import COMPILER, LLAMA_8B, LLAMA_70B

POD = {"cluster.learner_slice": "v5litepod-32", "cluster.rollout_slice": "v5litepod-8"}


def errors(shapes, changes=None):
    given = {"model.name": "acme/llama"} | POD | COMPILER["settings"]
    config = settings.build(given | (changes or {}))
    architecture = Architecture.from_config(tiny.make_config(**shapes))
    source = ModelSource("acme/llama", None, {}, architecture, fingerprint="", weights=())
    return list(map(str, check_fit(Job(config, source, None, (0,), architecture.vocab_size, 1))))


def test_what_the_tpu_compiler_has_fitted_passes():
    assert errors(LLAMA_8B) == []


def test_each_remedy_for_what_cannot_fit_passes():
    refusals = errors(LLAMA_70B)
    for who, refusal in zip(("The learner", "A rollout worker"), refusals, strict=True):
        assert refusal.startswith(f"{who} cannot fit v5litepod-")
        assert "cluster.check_fit" in refusal
        remedies = re.findall(r"--(\S+) ([\w-]+)", refusal)
        assert remedies
        for setting, value in remedies:
            change = {setting: int(value) if value.isdigit() else value}
            assert not [error for error in errors(LLAMA_70B, change) if error.startswith(who)]


@pytest.mark.parametrize("change", [{"cluster.check_fit": False}, {"cluster.platform": "cpu"}])
def test_the_override_and_pretend_slices_are_not_refused(change):
    assert errors(LLAMA_70B, change) == []


def test_an_optimiser_with_less_state_is_not_judged_as_adamw():
    small = {"cluster.learner_slice": "v5litepod-8", "learner.microbatch_tokens": 8192}
    small |= {"learner.offload_activations": False, "learner.sequence_parallel": 1}
    assert len(errors(LLAMA_8B, small)) == 1
    assert errors(LLAMA_8B, small | {"learner.optimizer": optax.sgd(1e-3)}) == []


def test_check_refuses_it_and_only_slices_stream_the_model(model, tmp_path):
    given = runs.values(model, tmp_path)
    assert not check(given).job.source.streams
    on_slices = {"cluster.mode": "auto", "cluster.platform": "auto", **POD}
    whole_rows = {"learner.microbatch_tokens": 2**21, "learner.sequence_parallel": 1}
    found = check(given | on_slices | whole_rows)
    assert found.job.source.streams
    assert any("The learner cannot fit" in str(error) for error in found.errors)
