"""Tiny trainers, the datums that torch has results for, and what a checkpoint holds."""

import numpy as np

import slicerl
from slicerl.checkpoints import store, tensors
from slicerl.rundir.history import History
from slicerl.weights import pieces
from tests import reference
from tests.reference import trainer as calls

HELLO = [{"role": "user", "content": "hi."}]


def config(model, folder, **changes):
    """It has the shapes of `runs.values`, and so shares its sampler's programs."""
    return {
        "run_dir": str(folder / "run"),
        "model.name": model,
        "sampling.max_prompt_tokens": 32,
        "sampling.max_new_tokens": 8,
        "learner.microbatch_tokens": 128,
        "replay.max_lag": 0,
        "cluster.mode": "debug",
    } | {name.replace("__", "."): value for name, value in changes.items()}


def datums():
    stored = reference.load("trainer")
    return [
        slicerl.Datum(one["tokens"], one["weights"], one["advantages"], stored[f"recorded/{at}"])
        for at, one in enumerate(calls.sequences())
    ]


def reply_datum(prompt, reply, advantage=1.0):
    return slicerl.Datum(
        tokens=prompt + reply.tokens,
        weights=[0] * len(prompt) + [1] * len(reply.tokens),
        advantages=advantage,
        logprobs=[0] * len(prompt) + reply.logprobs,
    )


def learn(trainer, rate=0.01):
    trainer.forward_backward(datums())
    return trainer.optim_step(rate)


def saved(trainer):
    """Saves, and returns every tensor of that checkpoint."""
    step = trainer.save()
    checkpoint = store.choose(History.open(trainer.config.run_dir), step)
    held = tensors.from_folder(checkpoint.folder, checkpoint.files)
    return {name: held.read(name, pieces.whole(shape)) for name, shape in held.shapes().items()}


def assert_sketches(found, prefix):
    expected = reference.under(reference.load("trainer"), prefix)
    assert len(expected) > 20
    for name, sums in expected.items():
        scale = np.abs(sums).max()
        np.testing.assert_allclose(
            reference.sketch(found[name]), sums, atol=2e-4 * scale, err_msg=name
        )


def assert_gradient_is_torchs(trainer, case):
    """Ends the step and leaves the weights. With no momentum, Adam's mean is the gradient."""
    trainer.optim_step(0, beta1=0, max_grad_norm=np.inf)
    assert_sketches(reference.under(saved(trainer), "optimizer/0/mu/"), f"{case}/gradient/")


def assert_sampled_from(trainer, prompt, replies, weights=None):
    found = trainer.logprobs([prompt + reply.tokens for reply in replies], weights=weights)
    for reply, logprobs in zip(replies, found, strict=True):
        np.testing.assert_allclose(logprobs[len(prompt) :], reply.logprobs, atol=1e-4)
