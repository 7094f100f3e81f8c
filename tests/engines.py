"""Real engines on tiny models, driven without a controller."""

import asyncio

import jax
import numpy as np

from slicerl.algorithms.datums import episode_datums
from slicerl.config import settings
from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import build_mesh
from slicerl.kernels.choice import SETS
from slicerl.learner.client import LearnerClient
from slicerl.learner.engine import LearnerEngine
from slicerl.sampler import weights as staging
from slicerl.sampler.engine import SamplerEngine
from slicerl.sampler.requests import Command, Request, SamplingParams
from slicerl.types import Episode, Trace, Version
from slicerl.weights import pieces, published
from slicerl.weights.source import resolve
from slicerl.worker.job import Job
from tests import tiny


class LocalStore:
    """Stands in for Ray's object store."""

    def put(self, arrays):
        return [array.copy() for array in arrays]

    def get(self, handles):
        return list(handles)


STORE = LocalStore()
SMALL = {"sampling.max_prompt_tokens": 128, "sampling.max_new_tokens": 40, "sampling.group_size": 4}


def make_job(model, values=None, turns=1):
    exact = {} if jax.default_backend() == "cpu" else {"model.dtype": "float32"}
    config = settings.build({"model.name": model, **SMALL, **exact, **(values or {})})
    return Job(config, resolve(config.model), None, tiny.STOP_IDS, tiny.TOKENS, turns)


def make_kernels(name, data=1, model=1, replica=1):
    mesh = build_mesh(jax.devices()[: replica * data * model], MeshShape(replica, data, model))
    return SETS[name](mesh, "cpu")


def receive(chunks, leaves, targets):
    """Published weights, by the steps that a sampler takes."""
    weights = {}
    fetched = staging.fetch(published.from_store(tuple(chunks), STORE), leaves, targets)
    staging.swap_in(weights, fetched, targets)
    return weights


class InlineGang:
    """Runs each call on the event loop's own thread."""

    def __init__(self, engine):
        self._engine = engine

    async def call(self, method, *args):
        return [getattr(self._engine, method.__name__)(*args)]


class Learner:
    """A `LearnerClient` whose verbs block."""

    def __init__(self, job, devices=1, checkpoint=None, slices=1):
        gang = InlineGang(LearnerEngine(job, jax.devices()[:devices], STORE, slices))
        self._client = asyncio.run(LearnerClient.start(gang, checkpoint))

    def __getattr__(self, verb):
        return lambda *args: asyncio.run(getattr(self._client, verb)(*args))

    def run(self, function, *args):
        return asyncio.run(function(self._client, *args))

    def train(self, datums, rate):
        metrics = self.forward_backward(datums)
        assert self.optim_step(rate)
        return metrics

    def publish(self, step=0):
        async def uploaded(client):
            return await (await client.publish(Version(1, step)))

        return self.run(uploaded)

    def weights(self):
        return read_all(published.from_store(self.publish().chunks, STORE))


def file_weights(job):
    return read_all(pieces.from_model_files(job.source.tensors()))


def read_all(tensors):
    shapes = tensors.shapes()
    return {name: tensors.read(name, pieces.whole(shape)) for name, shape in shapes.items()}


def make_sampler(job, manifest, devices=1):
    sampler = SamplerEngine(job, jax.devices()[:devices], STORE)
    load(sampler, manifest)
    return sampler


def load(sampler, manifest):
    sampler.stage(manifest)
    sampler.swap(manifest.version)


def request(episode, prompt, new=12, *, shared=None, **params):
    return Request(
        episode=episode,
        tokens=tuple(prompt),
        params=SamplingParams(max_new_tokens=new, **({"seed": (7, episode)} | params)),
        shared=len(prompt) - 1 if shared is None else shared,
    )


def generate(sampler, requests):
    """Every reply by episode, and each dispatch's progress."""
    dispatches = [sampler.run(Command(admit=tuple(requests)))]
    while dispatches[-1].has_worked:
        dispatches.append(sampler.run(Command()))
    replies = [reply for progress in dispatches for reply in progress.replies]
    assert len({reply.episode for reply in replies}) == len(replies)
    return {reply.episode: reply for reply in replies}, dispatches


def episode(asked, sampled, logprobs, reward=0.0, finish="stop"):
    marks = np.arange(len(asked) + len(sampled)) >= len(asked)
    recorded = np.array([0.0] * len(asked) + list(logprobs), np.float32)
    tokens = np.array([*asked, *sampled], np.int32)
    return Episode(0, (Trace(tokens, marks, recorded, np.zeros_like(tokens)),), [], finish, reward)


def datum(asked, sampled, logprobs, advantage=1.0, weight=1.0, group=0):
    played = episode(asked, sampled, logprobs)
    (found,) = episode_datums(played, 0, group, advantage=advantage, weight=weight)
    return found
