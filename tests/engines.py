"""Real engines on tiny models, and an independent statement of what they should compute."""

import functools

import haliax as hax
import jax
import numpy as np
from levanter.layers.attention import AttentionMask

from slicerl.algorithms.advantages import Example
from slicerl.config import settings
from slicerl.driver.debug import LocalStore
from slicerl.learner.engine import LearnerEngine
from slicerl.learner.packing import pack
from slicerl.model.skeleton import Skeleton
from slicerl.sampler.engine import SamplerEngine
from slicerl.sampler.requests import Command, Request
from slicerl.types import Episode, Manifest, Trace, Version
from slicerl.weights import pieces
from slicerl.weights.source import resolve
from slicerl.worker.job import Job
from tests import tiny

STORE = LocalStore()
SMALL = {"sampling.max_prompt_tokens": 128, "sampling.max_new_tokens": 40, "sampling.group_size": 4}


def make_job(model, values=None, turns=1):
    config = settings.build({"model.name": model, **SMALL, **(values or {})})
    return Job(config, resolve(config.model), None, tiny.STOP_IDS, tiny.TOKENS, turns)


def make_learner(job, devices=1):
    learner = LearnerEngine(job, jax.devices()[:devices], STORE)
    learner.restore(None)
    return learner


def publish(learner, step=0):
    learner.snapshot()
    return Manifest(Version(1, step), tuple(learner.upload()))


def published_weights(learner):
    return read_all(pieces.from_store(publish(learner).chunks, STORE))


def read_all(tensors):
    return {
        name: tensors.read(name, pieces.whole(shape)) for name, shape in tensors.shapes().items()
    }


def make_sampler(job, manifest, devices=1):
    sampler = SamplerEngine(job, jax.devices()[:devices], STORE)
    load(sampler, manifest)
    return sampler


def load(sampler, manifest):
    sampler.stage(manifest)
    sampler.swap(manifest.version)


def request(episode, prompt, new=12, **options):
    defaults = {"shared": len(prompt) - 1, "seed": (7, episode), "temperature": 1.0}
    return Request(
        episode=episode, tokens=tuple(prompt), max_new_tokens=new, **(defaults | options)
    )


def generate(sampler, requests):
    """Every reply by episode, and each dispatch's progress."""
    dispatches = [sampler.run(Command(admit=tuple(requests)))]
    while dispatches[-1].sampled_tokens:
        dispatches.append(sampler.run(Command()))
    replies = [reply for progress in dispatches for reply in progress.replies]
    assert len({reply.episode for reply in replies}) == len(replies)
    return {reply.episode: reply for reply in replies}, dispatches


def prompt(length, seed=0):
    return np.random.RandomState(seed).randint(8, tiny.TOKENS, length).tolist()


def episode(asked, sampled, logprobs, reward=0.0, finish="stop"):
    marks = np.arange(len(asked) + len(sampled)) >= len(asked)
    recorded = np.array([0.0] * len(asked) + list(logprobs), np.float32)
    trace = Trace(
        np.array([*asked, *sampled], np.int32), marks, recorded, np.zeros(len(marks), np.int32)
    )
    return Episode(0, (trace,), [], finish, reward)


def train(learner, groups: list[list[Example]], rate=None):
    sizes = learner.sizes()
    return learner.train(pack(groups, 0, sizes.mesh.rows, sizes.lengths), rate)


@functools.cache
def _levanter_forward(architecture):
    skeleton = Skeleton(architecture, stacked=False)

    def logits(weights, tokens):
        model = skeleton.fill(
            {name: weights[name].reshape(leaf.shape) for name, leaf in skeleton.leaves.items()}
        )
        return (
            model(hax.named(tokens, "position"), AttentionMask.causal())
            .rearrange(("position", "vocab"))
            .array
        )

    return jax.jit(logits)


def levanter_logits(job, weights, tokens):
    """Levanter's own forward pass over one whole sequence: no cache, packing or chunks."""
    padded = np.pad(np.array(tokens, np.int32), (0, 256 - len(tokens)))
    return _levanter_forward(job.architecture)(weights, padded)[: len(tokens)]


def expected_logprobs(job, weights, asked, sampled, temperature=1.0):
    logits = np.asarray(levanter_logits(job, weights, [*asked, *sampled]), np.float64)
    scaled = logits[len(asked) - 1 : -1, : tiny.TOKENS] / temperature
    return scaled[np.arange(len(sampled)), sampled] - np.log(np.exp(scaled).sum(-1))
