"""Windows, states and experts in the real sampler, against transformers and the NumPy pass."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slicerl.sampler import model_runner
from slicerl.sampler.requests import Command, join_routing
from slicerl.sampler.sampling import Sampled, sample
from slicerl.types import Manifest, Version
from tests import engines, oracle, reference, tiny
from tests.engines import generate, request
from tests.reference.cases import prompt

STORED = reference.load("logits")
FORCED = 12345
"""A request with this seed says the tokens that transformers' log-probs are stored for."""
QUICK = ("gpt_oss", "qwen3_5_moe_text")
_STEPS = itertools.count()


def forcing(logits, seeds, positions, *others):
    free = sample(logits, seeds, positions, *others)
    tokens = jnp.asarray(STORED["tokens"]).at[positions + 1].get(mode="clip")
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], 1)[:, 0]
    is_forced = seeds[:, 0] == FORCED
    return jax.tree.map(lambda *both: jnp.where(is_forced, *both), Sampled(tokens, logprobs), free)


class Sampler:
    """It is repeatable, and its pool holds little more than one sequence of the longest kind."""

    def __init__(self, folder, family, kernels="auto", devices=1, tensor=1, lag=0, **overrides):
        values = {
            "model.kernels": kernels,
            "replay.max_lag": lag,
            "sampling.tensor_parallel": tensor,
            "sampling.slots": 4 * devices // tensor,
            "sampling.ignore_eos": True,
            "sampling.max_prompt_tokens": 300,
            "sampling.max_new_tokens": 100,
        }
        if kernels in ("auto", "xla", "cpu"):
            values["sampling.cache_tokens"] = 400 * devices // tensor
        self.family = family
        self.job = engines.make_job(tiny.make_model(folder, family, **overrides), values)
        self.weights = engines.file_weights(self.job)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model_runner, "sample", forcing)
            self.engine = engines.make_sampler(self.job, Manifest(Version(1, 0), ()), devices)
            generate(self.engine, [request(0, [1], 1)])

    def forget(self):
        engines.load(self.engine, Manifest(Version(2, next(_STEPS)), ()))

    def answer(self, *requests):
        """Replies that are checked against the NumPy pass, and how many tokens were prefilled."""
        replies, dispatches = generate(self.engine, requests)
        for asked in requests:
            self.check(asked, replies[asked.episode])
        return replies, sum(progress.prefilled_tokens for progress in dispatches)

    def check(self, asked, reply):
        expected = oracle.logprobs(self.job, self.weights, asked.tokens, reply.tokens)
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)
        if not self.job.architecture.experts:
            assert reply.routing is None
            return
        choices = oracle.choices(self.job, self.weights, [*asked.tokens, *reply.tokens[:-1]])
        recorded = np.concatenate(reply.routing)
        assert recorded.dtype == np.uint8
        np.testing.assert_array_equal(np.sort(recorded), np.sort(choices[asked.routed_before :]))


@pytest.fixture(
    scope="module",
    params=[
        name if name in (*QUICK, "deepseek_v3_fp8") else pytest.param(name, marks=pytest.mark.slow)
        for name in tiny.FAMILIES
    ],
)
def compiled(request, tmp_path_factory):
    return Sampler(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def sampler(compiled):
    compiled.forget()
    return compiled


def check_against_transformers(sampler):
    tokens = STORED["tokens"].tolist()
    expected = reference.load("families")[f"{sampler.family}/next"]
    starts = (1, 77, 150)
    requests = [
        request(start, tokens[:start], min(100, len(tokens) - start), seed=(FORCED, 0))
        for start in starts
    ]
    replies, _ = generate(sampler.engine, requests)
    for start in starts:
        np.testing.assert_allclose(replies[start].logprobs, expected[start - 1 :][:100], atol=1e-4)


def check_groups_and_turns(sampler, length, new):
    first = [request(n, prompt(length, n // 2), new) for n in range(4)]
    answers, prefilled = sampler.answer(*first)
    assert prefilled == 2 * (length - 1)
    history = [*first[0].tokens, *answers[0].tokens]
    goes_on = request(0, history + prompt(21, 7), new, shared=length - 1)
    goes_on = dataclasses.replace(goes_on, routed_before=len(history) - 1)
    rewritten = [*first[1].tokens, *answers[1].tokens[:3], *prompt(21, 8)]
    later, prefilled = sampler.answer(goes_on, request(1, rewritten, new, shared=length - 1))
    assert prefilled < 2 * length
    if sampler.job.architecture.experts:
        assert answers[0].routing[0] is answers[1].routing[0] is later[1].routing[0]
        assert sum(map(len, join_routing([answers[0], later[0]]))) == len(goes_on.tokens) + new - 1


@pytest.mark.accelerator
def test_decoded_logprobs_are_transformers(sampler):
    check_against_transformers(sampler)


@pytest.mark.accelerator
def test_groups_and_later_turns_go_on_from_the_cache(sampler):
    check_groups_and_turns(sampler, length=90, new=30)


@pytest.mark.accelerator
def test_neither_neighbours_nor_a_prefix_hit_nor_a_preemption_changes_a_bit(sampler):
    system = prompt(37, 99)
    requests = [request(n, system + prompt(3 + 9 * (n // 2), n // 2), 100) for n in range(6)]
    alone = {}
    for asked in requests:
        alone |= generate(sampler.engine, [asked])[0]
        sampler.forget()
    replies, _ = sampler.answer(*requests)
    assert any(reply.preempted for reply in replies.values())
    for episode, reply in replies.items():
        assert (reply.tokens, reply.logprobs) == (alone[episode].tokens, alone[episode].logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("family", QUICK)
def test_with_lag_a_preempted_reply_is_prefilled_and_keeps_its_tokens(family, tmp_path):
    sampler = Sampler(tmp_path, family, lag=1)
    requests = [request(n, prompt(30 + n, n), 100) for n in range(4)]
    replies, _ = sampler.answer(*requests)
    assert any(reply.preempted for reply in replies.values())
    for asked in requests:
        assert sampler.answer(asked)[0][asked.episode].tokens == replies[asked.episode].tokens
    check_groups_and_turns(sampler, length=90, new=30)


@pytest.mark.slow
def test_a_token_keeps_its_first_experts_when_other_weights_compute_it_again(tmp_path):
    sampler = Sampler(tmp_path / "old", "granitemoe", lag=1)
    other = engines.make_job(tiny.make_model(tmp_path / "new", "granitemoe", seed=1))
    requests = [request(n, prompt(30, n), 100) for n in range(4)]
    sampler.engine.run(Command(admit=tuple(requests)))
    engines.load(sampler.engine, engines.Learner(other).publish(1))
    youngest = generate(sampler.engine, [])[0][3]
    assert youngest.preempted
    early = [*requests[3].tokens, *youngest.tokens][: 29 + youngest.versions.count(0)]
    recorded = np.sort(np.concatenate(youngest.routing)[: len(early)])
    old, new = (
        np.sort(oracle.choices(job, engines.file_weights(job), early))
        for job in (sampler.job, other)
    )
    assert (recorded == old).all() and (recorded != new).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kernels", "devices", "tensor"),
    [
        ("gpt_oss", "xla", 2, 1),
        ("gpt_oss_mxfp4", "cpu", 4, 4),
        ("gpt_oss", "tpu", 2, 2),
        ("gpt_oss", "gpu", 1, 1),
        ("qwen3_5_moe", "cpu", 4, 2),
        ("qwen3_5_moe_text", "tpu", 2, 2),
        ("qwen3_5_text", "gpu", 1, 1),
        ("qwen3_5_text", "xla", 1, 1),
        ("olmo3", "cpu", 4, 4),
        ("qwen3_moe", "cpu", 4, 4),
        ("deepseek_v3", "xla", 1, 1),
        ("deepseek_v3", "gpu", 1, 1),
        ("deepseek_v3_fp8", "cpu", 4, 2),
        ("glm4_moe_lite", "tpu", 2, 2),
        ("minimax_m2", "cpu", 4, 4),
        ("gemma4_text", "gpu", 1, 1),
        ("gemma4_text", "tpu", 2, 2),
        ("gemma4", "cpu", 4, 4),
        ("nemotron_h", "gpu", 1, 1),
        ("nemotron_h", "tpu", 2, 2),
        ("nemotron_h_latent", "cpu", 4, 4),
    ],
)
def test_every_set_and_a_sharded_mesh_agree(family, kernels, devices, tensor, tmp_path):
    sampler = Sampler(tmp_path, family, kernels, devices, tensor, lag=1)
    check_against_transformers(sampler)
    check_groups_and_turns(sampler, length=140, new=12)
    for name, array in sampler.engine._weights.items():
        if ".experts." in name:
            assert array.sharding.shard_shape(array.shape)[0] * tensor == len(array)
