from concurrent.futures import wait

import jax

from slicerl.devices.hardware import GIB, Hardware
from slicerl.learner.engine import LearnerEngine
from slicerl.learner.packing import pack
from tests import engines


def test_an_accelerators_first_step_finds_its_programs_compiled(model, monkeypatch, caplog):
    on_cpu = engines.make_kernels("xla", data=2)
    monkeypatch.setattr("slicerl.learner.engine.choose", lambda *_: on_cpu)
    monkeypatch.setattr(type(on_cpu), "compiles_ahead", True)
    job = engines.make_job(model, {"model.kernels": "xla", "learner.microbatch_tokens": 256})
    engine = LearnerEngine(job, jax.devices()[:2], engines.STORE, 1, Hardware("gpu", 2, 16 * GIB))
    engine.restore(None)
    wait(engine._compiling)
    sizes = engine.facts().sizes
    datum = engines.datum([1, 2, 3], [4, 5], [-1.0, -1.0])
    batches = pack([datum], sizes.rows, sizes.lengths[-1:]).microbatches
    with jax.log_compiles():
        engine.forward_backward(batches)
        assert engine.optim_step(1e-3)
    assert not [line for line in caplog.messages if "XLA compilation" in line]
