import json
import sys

import pytest

from tests import tiny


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

    def recording(lowered, *options):
        program = compile_it(lowered, *options)
        texts.append(program.as_text())
        return program

    monkeypatch.setattr(Lowered, "compile", recording)
    return texts


@pytest.fixture
def without_libtpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
