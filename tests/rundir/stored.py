"""Run directories that the real journal writes, with made-up steps and small checkpoints."""

import contextlib
import math

import numpy as np

from slicerl.checkpoints import tensors
from slicerl.checkpoints.journal import Journal
from slicerl.checkpoints.resume import check_resume, identity
from slicerl.checkpoints.store import Checkpoint
from slicerl.rundir.claim import Claim
from slicerl.rundir.history import History
from slicerl.types import Piece, Problem
from slicerl.weights import pieces
from tests import engines

BASIS = {"problems": "p", "grader": "g"}
GOOD = {"loss": 0.1, "grad_norm": 1.0, "mismatch_kl": 0.0, "entropy": 1.0}
GOOD |= {"trained_tokens": 8, "sampled_tokens": 8}
FLAT = {"loss": 0.0, "trained_tokens": 0}
NAN_IN_SAMPLER = FLAT | {"entropy": math.nan}
NAN_GRADIENT = {"grad_norm": math.nan}
NAN_IN_LEARNER = {"loss": math.nan, "mismatch_kl": math.nan}


class Run:
    def __init__(self, model, folder):
        self._model = model
        self.folder = folder
        self.settings = {"run_dir": str(folder), "steps": 100, "checkpoint_every": 1}

    def job(self, changes=None):
        return engines.make_job(self._model, self.settings | (changes or {}))

    @contextlib.contextmanager
    def opened(self, changes=None):
        job = self.job(changes)
        with Claim(str(self.folder)) as claim:
            yield Journal(job, claim, _identity(job, "data"), BASIS)

    def train(self, steps, saves, changes=None):
        with self.opened(changes) as journal:
            journal.begin()
            advance(journal, steps, saves)

    def resumes_from(self):
        assert self.errors() == []
        with self.opened() as journal:
            checkpoint = journal.begin()
        return checkpoint.step if checkpoint else 0

    def errors(self, changes=None, data="data", basis=BASIS):
        job = self.job(changes)
        return [str(error) for error in check_resume(job.config, _identity(job, data), basis)]

    def history(self):
        return History.open(str(self.folder))

    def on_disk(self):
        return sorted(int(path.name[5:13]) for path in self.folder.glob("checkpoints/step-*"))

    def file(self, step, name):
        (path,) = self.folder.glob(f"checkpoints/step-{step:08d}-*/{name}")
        return path


def _identity(job, data):
    return identity(job, [Problem("0", [], data)])


def advance(journal, steps, saves=(), **metrics):
    for step in steps:
        record = {"step": step, "incarnation": journal.incarnation} | GOOD | metrics
        journal.observe(record)
        journal.write_step(record, [])
        if step + 1 in saves:
            commit(journal, write(journal, step + 1))
        journal.write_evaluation({"version": step + 1, "scores": {"reward": journal.incarnation}})


def write(journal, step, value=1.0):
    folder = journal.prepare_save(step)
    weights = np.full(8192, value, np.float32)
    files = tensors.to_folder([(Piece("w", pieces.whole(weights.shape)), weights)], folder, "host")
    return Checkpoint(folder, step, tuple(files), {})


def commit(journal, checkpoint):
    journal.commit(checkpoint)
    journal.settle()
