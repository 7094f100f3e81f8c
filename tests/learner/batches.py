"""The batch whose gradients torch has stored, as a learner takes it."""

import dataclasses

import numpy as np
import optax

from slicerl.checkpoints import tensors
from slicerl.checkpoints.store import Checkpoint
from slicerl.types import Piece
from slicerl.weights import pieces
from tests import engines, reference, tiny
from tests.reference import cases

# With plain SGD at rate 1 and no clipping, the change in the weights is the gradient.
SGD = {"learner.optimizer": optax.sgd(1.0), "learner.max_grad_norm": None}
AT_TEMPERATURE = {"sampling.temperature": cases.TEMPERATURE}


def stored(case):
    return reference.under(reference.load("gradients"), f"{case}/")


def stored_gradient(case):
    return reference.under(stored(case), "gradient/")


def datums(case="grpo"):
    sequences = cases.batch()
    ends = np.cumsum([len(sequence.said) for sequence in sequences])
    recorded = np.split(stored(case)["recorded"], ends[:-1])
    return [
        engines.datum(s.asked, s.said, logprobs, s.advantage, 1 / (12 * len(s.said)), s.group)
        for s, logprobs in zip(sequences, recorded, strict=True)
    ]


def learner_of(name, folder, values, devices=1, slices=1):
    """A learner with SGD that holds the case's policy."""
    case = cases.CASES[name]
    model = tiny.make_model(folder / "model", case.variant, **case.overrides)
    loss = {
        "learner.kl_coef": case.kl_coef,
        "learner.entropy_coef": case.entropy_coef,
        "learner.lora_rank": case.lora_rank,
    }
    job = engines.make_job(model, SGD | AT_TEMPERATURE | loss | values)
    shards = [(Piece(name, pieces.whole(a.shape)), a) for name, a in case.policy().items()]
    files = tensors.to_folder(shards, str(folder / "policy"), "host-0000")
    checkpoint = Checkpoint(str(folder / "policy"), 0, tuple(files), {})
    return engines.Learner(job, devices, checkpoint, slices)


def saved_state(learner, folder):
    learner.set_aside()
    return engines.read_all(tensors.from_folder(str(folder), learner.save(str(folder))))


def routed(datum, *parts):
    return dataclasses.replace(datum, routing=parts)


def random_record(tokens, layers=2, experts=4, chosen=2, seed=0):
    scores = np.random.RandomState(seed).normal(size=(tokens, layers, experts))
    return np.argsort(scores)[..., :chosen].astype(np.uint8)
