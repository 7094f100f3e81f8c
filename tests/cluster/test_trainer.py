"""`slicerl.open_trainer` on Ray: on pretend slices that lose hosts, and on a private Ray."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import slicerl
from slicerl.rundir.history import History
from tests import reference, runs, trainers
from tests.cluster.pretend import pretend_cluster, wait_for
from tests.trainers import HELLO, assert_sampled_from, learn

pytestmark = pytest.mark.slow

ON_SLICES = {
    "cluster.mode": "attach",
    "cluster.platform": "cpu",
    "cluster.learner_slice": "v5litepod-4",
    "cluster.rollout_slice": "v6e-1",
    "cluster.watchdog_seconds": 300,  # A host that the test stops is to be killed, and not found.
}
SCRIPT = """
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import slicerl

with ThreadPoolExecutor() as short_lived:
    opened = short_lived.submit(slicerl.open_trainer, {config!r}).result()
with opened as trainer:
    prompt = trainer.encode("hi")
    (replies,) = trainer.sample([prompt], n=2)
    datum = slicerl.Datum(prompt + replies[0].tokens, weights=1)
    trainer.forward_backward([datum], lambda tokens: -tokens.logprobs)
    trainer.optim_step(0.01)
    trainer.sync()
    assert trainer.sample([prompt])[0][0].versions[0] == 1
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)
"""


def pid_of(pod, worker):
    return min(actor.pid for name, actor in pod.actors().items() if worker in name)


def test_the_verbs_on_slices_that_lose_a_sampler_and_the_learner(model, tmp_path):
    config = trainers.config(model, tmp_path) | ON_SLICES
    with pretend_cluster() as pod:
        pod.add_slice("learner", "v5litepod-4", hosts=2)
        pod.add_slice("sampler", "v6e-1")
        with slicerl.open_trainer(config) as trainer:
            with pytest.raises(slicerl.InputError, match="no attribute"):
                trainer.forward_backward(trainers.datums(), lambda tokens: tokens.logits)
            metrics = trainer.forward_backward(trainers.datums(), "ppo", with_logprobs=True)
            stored = reference.load("trainer")
            assert metrics["loss"] == pytest.approx(stored["ppo/loss"], rel=1e-4)
            for number, datum in enumerate(trainers.datums()):
                expected = stored[f"logprobs/{number}"] * (datum.weights != 0)
                np.testing.assert_allclose(metrics["logprobs"][number], expected, atol=1e-4)
            trainers.assert_gradient_is_torchs(trainer, "ppo")

            first = trainer.snapshot()
            learn(trainer)
            trainer.sync()
            assert trainer.save() == 2
            prompt = trainer.encode(HELLO)
            assert_sampled_from(trainer, prompt, trainer.sample([prompt], weights=first)[0], first)
            (replies,) = trainer.sample([prompt], n=4, seed=0)
            assert_sampled_from(trainer, prompt, replies)

            # The sampler holds the prompt when it dies.
            os.kill(sampler := pid_of(pod, "rollout-0"), signal.SIGSTOP)
            taken = trainer._verbs.pool.waiting
            again = trainer.background.sample([prompt], n=4, seed=0)
            trainer.logprobs([prompt])  # The learner answers while that sample is open.
            wait_for(lambda: not taken, "the sampler to take the prompt")
            os.kill(sampler, signal.SIGKILL)
            assert again.result() == [replies]

            learn(trainer)
            trainer.sync()
            os.kill(learner := pid_of(pod, "learner"), signal.SIGSTOP)
            futures = [trainer.background.logprobs([prompt]), trainer.background.optim_step()]
            os.kill(learner, signal.SIGKILL)
            wait_for(futures[0].done, "the loss to be noticed")
            futures.append(trainer.background.sample([prompt]))  # It is not yet known to the user.
            for future in futures:
                with pytest.raises(slicerl.LearnerLostError, match="Go on from step 2") as lost:
                    future.result()
            assert lost.value.step == trainer.step == 2
            assert trainer.sample([prompt], n=4, seed=0) == [replies]
            assert_sampled_from(trainer, prompt, replies)
            with pytest.raises(slicerl.InputError, match="lost with the learner"):
                trainer.logprobs([prompt], weights=first)
            learn(trainer)
    history = History.open(config["run_dir"])
    assert [(row["step"], row["incarnation"]) for row in history.steps()] == [
        (0, 1),
        (1, 1),
        (2, 2),
    ]
    assert len(history.failures()) == 1 and "learner" in history.starts[2]["cause"]
    assert slicerl.open_run(config["run_dir"]).checkpoints()[-1] == 3


def test_a_script_on_a_private_ray_saves_when_it_is_told_to_end(model, tmp_path):
    config = trainers.config(model, tmp_path, cluster__mode="local")
    (tmp_path / "loop.py").write_text(SCRIPT.format(config=config))
    process = subprocess.Popen(
        [sys.executable, tmp_path / "loop.py"],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
    )
    _, log = runs.finish(process, 128 + signal.SIGTERM)
    assert "The checkpoint at step 1 is saved" in log and "Traceback" not in log
