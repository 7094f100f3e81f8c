"""The real sampler with overlapped dispatches, under swaps, cancels, stops and preemptions."""

import dataclasses
import random

import jax
import numpy as np
import pytest

from slicerl.kernels.shapes import SHAPES
from slicerl.learner.engine import LearnerEngine
from slicerl.learner.packing import pack
from slicerl.sampler.engine import SamplerEngine
from slicerl.sampler.requests import Command
from slicerl.types import Manifest, Version
from slicerl.weights.device_store import DeviceStore
from tests import engines, oracle, tiny
from tests.reference.cases import prompt

pytestmark = pytest.mark.slow

FIRST, SECOND = Version(1, 0), Version(1, 1)


def two_heads(job, devices, store):
    """Publishes two versions that differ in their heads alone, so that one cache serves both."""
    learner = LearnerEngine(job, devices, store)
    learner.restore(None)
    sizes = learner.facts().sizes
    datum = engines.datum(prompt(9), prompt(30, 1), [-4.0] * 30)
    manifests, weights = [], []
    for version in FIRST, SECOND:
        learner.snapshot()
        manifests.append(Manifest(version, tuple(learner.upload(version, FIRST))))
        weights.append(engines.file_weights(job) | jax.tree.map(np.array, learner._trained))
        if version == FIRST:
            learner.forward_backward(pack([datum], sizes.rows, sizes.lengths[:1]).microbatches)
            assert learner.optim_step(0.05)
    return manifests, weights


def check(job, weights, asked, reply, streamed):
    by_version = [oracle.logprobs(job, each, asked.tokens, reply.tokens) for each in weights]
    np.testing.assert_allclose(reply.logprobs, np.choose(reply.versions, by_version), atol=1e-4)
    assert reply.tokens[: len(streamed)] == streamed
    assert len(reply.tokens) - len(streamed) <= 16 or not asked.streams

    ends = [*tiny.STOP_IDS, *tiny.ids("".join(asked.params.stop))]
    assert not set(reply.tokens[:-1]) & set(ends)
    assert (reply.finish == "stop") == (reply.tokens[-1] in ends)
    assert reply.finish == "stop" or len(reply.tokens) == asked.params.max_new_tokens
    if job.architecture.experts:
        choices = oracle.choices(job, weights[0], [*asked.tokens, *reply.tokens[:-1]])
        np.testing.assert_array_equal(np.sort(np.concatenate(reply.routing)), np.sort(choices))


@pytest.mark.parametrize(
    ("family", "kernels", "lag", "chips", "tensor"),
    [
        ("gpt_oss", "cpu", 0, 2, 1),
        ("qwen3_5_moe_text", "cpu", 1, 2, 1),
        ("olmo3", "tpu", 1, 4, 4),
        ("qwen3_5_text", "gpu", 1, 2, 2),
    ],
)
def test_each_token_has_its_versions_logprob(
    tmp_path, monkeypatch, family, kernels, lag, chips, tensor
):
    changes = {"overlaps_dispatches": True, "gains_from_width": True, "narrower_widths": (2,)}
    monkeypatch.setitem(
        SHAPES, kernels, dataclasses.replace(SHAPES[kernels], long_reply=1, **changes)
    )
    ranks = chips // tensor
    values = {
        "model.kernels": kernels,
        "learner.freeze": ["model.*"],
        "replay.max_lag": lag,
        "sampling.max_prompt_tokens": 100,
        "sampling.max_new_tokens": 60,
        "sampling.tensor_parallel": tensor,
        "sampling.slots": 6 * ranks,
        "sampling.cache_tokens": (160 if kernels == "cpu" else 384) * ranks,
    }
    job = engines.make_job(tiny.make_model(tmp_path, family), values)
    devices, store = jax.devices()[:chips], DeviceStore()
    sampler = SamplerEngine(job, devices, store)
    manifests, weights = two_heads(job, devices, store)
    engines.load(sampler, manifests[0])

    chance = random.Random(0)
    pending, streamed, replies = {}, {}, []
    histories = [prompt(length, length) for length in (1, 17, 60, 64)]
    arriving = 150 if kernels == "cpu" else 40
    for dispatch in range(20 * arriving):
        cancel, admit = [], []
        if pending and chance.random() < 0.1:
            cancel.append(pending.pop(chance.choice(list(pending))).episode)
        if chance.random() < 0.3:
            engines.load(sampler, chance.choice(manifests))
        # Ids come back into use, as those of an episode's turns do.
        for number in {chance.randrange(12 * ranks) for _ in range(2)} - pending.keys():
            if dispatch < arriving:
                tokens = [*chance.choice(histories[-6:]), *prompt(chance.choice([0, 0, 5]), 3)]
                asked = engines.request(
                    number,
                    tokens,
                    chance.choice([1, 8, 16, 17, 60, 60, 60]),
                    seed=(dispatch, number),
                    stop=chance.choice([(), (), ("3", "4")]),
                )
                pending[number] = dataclasses.replace(asked, streams=chance.random() < 0.5)
                streamed[number] = []
                admit.append(pending[number])
        result = sampler.run(Command(tuple(cancel), tuple(admit)))
        assert result.has_worked or not pending
        for number, tokens in result.streamed.items():
            assert pending[number].streams
            streamed[number] += tokens
        for reply in result.replies:
            asked = pending.pop(reply.episode)
            check(job, weights, asked, reply, streamed[reply.episode])
            replies.append(reply)
            history = [*asked.tokens, *reply.tokens]
            histories.append(history if len(history) < 95 else prompt(len(history) % 90 + 1))
        if dispatch >= arriving and not pending:
            break

    assert not pending
    assert any(len(set(reply.versions)) > 1 for reply in replies)
    assert any(reply.preempted for reply in replies) or kernels != "cpu"
    sizes = sampler._sizes
    for rank in sampler._scheduler._ranks:
        assert rank.pool.available == sizes.pages
        assert not rank.windows or rank.windows.pool.available == sizes.window_pages
        assert not rank.states or rank.states.pool.available == sizes.states
