import dataclasses

import haliax as hax
import jax
import numpy as np
import pytest
from levanter.layers.attention_mask import AttentionMask
from levanter.models.lm_model import LmHeadModel

from slicerl.errors import StaleWeightsError
from slicerl.kernels.shapes import SHAPES
from slicerl.sampler.requests import Command
from slicerl.types import Manifest, Version
from tests import engines, oracle, tiny
from tests.engines import generate, request
from tests.reference.cases import prompt


@pytest.fixture(scope="module")
def world(model):
    job = engines.make_job(model, {"sampling.slots": 8}, turns=3)
    learner = engines.Learner(job)
    manifest = learner.publish()
    return job, learner.weights(), manifest, engines.make_sampler(job, manifest)


@pytest.fixture(scope="module")
def two_versions(model, tmp_path_factory):
    values = {"sampling.slots": 4, "sampling.ignore_eos": True}
    other = tiny.make_model(tmp_path_factory.mktemp("other"), seed=1)
    job = engines.make_job(model, values)
    new = engines.Learner(engines.make_job(other, values))
    return job, new.weights(), (engines.Learner(job).publish(0), new.publish(1))


@pytest.fixture
def endless(two_versions):
    """A sampler that never stops early, with the older of two versions of its weights."""
    job, _, (old, _) = two_versions
    return *two_versions, engines.make_sampler(job, old)


def said(reply):
    return reply.tokens, reply.logprobs


def assert_true_logprobs(job, weights, requests, replies):
    for asked in requests:
        reply = replies[asked.episode]
        temperature = asked.params.temperature
        expected = oracle.logprobs(job, weights, asked.tokens, reply.tokens, temperature)
        np.testing.assert_allclose(reply.logprobs, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("variant", "kernels", "devices", "tensor"),
    [
        ("tied", "cpu", 1, 1),
        ("qwen2", "cpu", 2, 1),
        ("qwen3", "cpu", 4, 2),
        ("mistral", "cpu", 2, 2),
        ("biased", "xla", 2, 1),
    ],
)
def test_decoding_matches_the_whole_forward_pass_and_the_learner(
    variant, kernels, devices, tensor, tmp_path
):
    values = {
        "model.kernels": kernels,
        "sampling.temperature": 0.7,
        "sampling.tensor_parallel": tensor,
        "sampling.slots": 8,
        "sampling.max_prompt_tokens": 160,
        "sampling.max_new_tokens": 80,
        "learner.microbatch_tokens": 256,
    }
    job = engines.make_job(tiny.make_model(tmp_path, variant), values)
    learner = engines.Learner(job)
    sampler = engines.make_sampler(job, learner.publish(), devices)
    prompts = [prompt(length, length) for length in (1, 2, 49, 151)]
    requests = [request(n, prompts[n // 4], 80, temperature=0.7) for n in range(16)]
    replies, _ = generate(sampler, requests)

    # Some prompt and some reply must span many pages.
    page = sampler._sizes.page_tokens
    assert max(map(len, prompts)) > 5 * page
    assert max(len(reply.tokens) for reply in replies.values()) > 4 * page
    assert_true_logprobs(job, learner.weights(), requests, replies)
    datums = [
        engines.datum(prompts[n // 4], reply.tokens, reply.logprobs, group=n // 4)
        for n, reply in replies.items()
    ]
    for datum, logprobs in zip(datums, learner.forward(datums), strict=True):
        np.testing.assert_allclose(logprobs, datum.sampler_logprobs, atol=2e-5)


@pytest.mark.parametrize(("kernels", "devices"), [("tpu", 4), ("gpu", 2)])
def test_an_accelerators_set_gives_true_logprobs_over_two_turns(kernels, devices, tmp_path):
    values = {
        "model.kernels": kernels,
        "sampling.slots": 6,
        "sampling.tensor_parallel": 2,
        "sampling.max_prompt_tokens": 300,
    }
    job = engines.make_job(tiny.make_model(tmp_path, "qwen3"), values, turns=2)
    sampler = engines.make_sampler(job, Manifest(Version(1, 0), chunks=()), devices)
    # Prompts of no whole page, and of several. The second of each pair copies a page.
    first = [request(n, prompt(1 + 135 * (n // 2), n // 2)) for n in range(5)]
    answers, _ = generate(sampler, first)
    second = [
        request(r.episode, [*r.tokens, *answers[r.episode].tokens, *prompt(30)], shared=r.shared)
        for r in first
    ]
    assert_true_logprobs(job, engines.file_weights(job), first, answers)
    assert_true_logprobs(job, engines.file_weights(job), second, generate(sampler, second)[0])


def test_the_engine_holds_a_levanter_model_whose_logits_are_those_that_it_samples_from(world):
    sampler = world[-1]
    asked = prompt(9)
    reply = generate(sampler, [request(0, asked)])[0][0]
    assert isinstance(sampler.model, LmHeadModel)
    tokens = hax.named(np.array([*asked, *reply.tokens[:-1]]), "position")
    logits = sampler.model(tokens, AttentionMask.causal()).array[8:, : tiny.TOKENS]
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(logits)), reply.tokens]
    np.testing.assert_allclose(reply.logprobs, expected, atol=2e-5)


def test_tokens_depend_on_neither_slot_nor_neighbours_nor_who_computed_the_prefix(world):
    sampler = world[-1]
    mine = request(99, prompt(50), 40)
    alone = generate(sampler, [mine])[0][99]
    for count in (3, 7, 13):
        engines.load(sampler, dataclasses.replace(world[2], version=Version(1, count)))
        others = [request(n, prompt(5 + 9 * n, n), 40) for n in range(1, count + 1)]
        others.append(request(98, [*mine.tokens[: 4 * count], 9, 9], 40))
        assert said(generate(sampler, [*others, mine])[0][99]) == said(alone)
    assert (
        generate(sampler, [request(0, mine.tokens, 40, seed=(8, 0))])[0][0].tokens != alone.tokens
    )


def test_every_request_ends_once_with_a_reason_when_they_outnumber_the_slots(world):
    job, weights, _, sampler = world
    requests = [request(n, prompt(10 + n // 4, n // 4), 1 + n % 23) for n in range(60)]
    replies, _ = generate(sampler, requests)
    assert sorted(replies) == list(range(60))
    for asked in requests:
        *body, last = replies[asked.episode].tokens
        assert not set(body) & set(tiny.STOP_IDS)
        assert replies[asked.episode].finish == ("stop" if last in tiny.STOP_IDS else "length")
        assert last in tiny.STOP_IDS or len(body) + 1 == asked.params.max_new_tokens
    assert {reply.tokens[-1] for reply in replies.values()} >= set(tiny.STOP_IDS)
    assert max(token for reply in replies.values() for token in reply.tokens) < tiny.TOKENS
    assert_true_logprobs(job, weights, requests, replies)


def test_a_group_is_prefilled_once_and_many_steps_make_one_dispatch(endless):
    _, dispatches = generate(endless[-1], [request(n, prompt(70, 5), 16) for n in range(4)])
    assert sum(progress.prefilled_tokens for progress in dispatches) == 69
    assert [progress.sampled_tokens for progress in dispatches] == [32, 32, 0]


def test_a_swap_marks_each_token_and_shares_no_prompt_cache_across_versions(endless):
    job, new_weights, (_, new), sampler = endless
    asked = prompt(20, 9)
    unswapped = generate(sampler, [request(0, asked, 20)])[0][0]
    sampler.run(Command(admit=(request(0, asked, 20),)))
    engines.load(sampler, new)
    late = request(1, asked, 20)
    replies, dispatches = generate(sampler, [late])

    assert replies[0].versions == [0] * 8 + [1] * 12
    assert replies[0].logprobs[:8] == unswapped.logprobs[:8]
    assert replies[0].logprobs[8] != unswapped.logprobs[8]
    assert replies[1].versions == [1] * 20
    assert dispatches[0].prefilled_tokens == 19
    assert_true_logprobs(job, new_weights, [late], replies)


def test_new_weights_reach_the_chips_only_in_the_swap_and_a_failed_fetch_changes_nothing(
    endless, monkeypatch
):
    _, _, (_, new), sampler = endless
    asked = [request(0, prompt(20, 9))]
    before = said(generate(sampler, asked)[0][0])

    def on_chips():
        return sum(array.nbytes for array in jax.live_arrays())

    def lost(handles):
        raise StaleWeightsError("OwnerDiedError")

    with monkeypatch.context() as patch, pytest.raises(StaleWeightsError):
        patch.setattr(engines.STORE, "get", lost)
        sampler.stage(new)
    assert said(generate(sampler, asked)[0][0]) == before

    at_rest = on_chips()
    held = []
    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *to: (held.append(on_chips()), put(*to))[1])
    sampler.stage(new)
    assert on_chips() <= at_rest
    sampler.swap(new.version)
    largest = max(weight.nbytes for weight in sampler._weights.values())
    assert held and max(held) <= at_rest + largest
    assert said(generate(sampler, asked)[0][0]) != before


@pytest.mark.parametrize("lag", [0, 1])
def test_a_small_pool_preempts_and_changes_no_reply(model, lag):
    """With no lag the run is repeatable, and not even a bit may change."""
    values = {
        "replay.max_lag": lag,
        "sampling.slots": 4,
        "sampling.ignore_eos": True,
        "sampling.cache_tokens": 168,
    }
    job = engines.make_job(model, values)
    sampler = engines.make_sampler(job, Manifest(Version(1, 0), chunks=()))
    requests = [request(n, prompt(5 + 11 * (n // 2), n // 2), 40) for n in range(8)]
    alone = {asked.episode: generate(sampler, [asked])[0][asked.episode] for asked in requests}
    assert not any(reply.preempted for reply in alone.values())

    for step, early in enumerate([requests, requests[5:]], 1):
        engines.load(sampler, Manifest(Version(1, step), chunks=()))
        sampler.run(Command(admit=tuple(early)))
        replies, _ = generate(sampler, [asked for asked in requests if asked not in early])
        assert any(reply.preempted for reply in replies.values())
        for episode, expected in alone.items():
            assert replies[episode].tokens == expected.tokens
            np.testing.assert_allclose(
                replies[episode].logprobs, expected.logprobs, rtol=0, atol=lag * 2e-5
            )


def test_requests_with_a_prompt_each_fill_all_slots(world):
    sampler = world[-1]
    requests = [request(n, prompt(128, 200 + n), 1) for n in range(sampler.slots())]
    assert len(sampler.run(Command(admit=tuple(requests))).replies) == sampler.slots()


@pytest.mark.slow
def test_more_chips_than_heads_copy_them_in_weights_biases_and_adapters(tmp_path):
    values = {"sampling.tensor_parallel": 4, "sampling.slots": 2, "learner.lora_rank": 2}
    job = engines.make_job(tiny.make_model(tmp_path, "qwen2"), values)
    assert job.architecture.kv_heads == 2
    learner = engines.Learner(job)
    asked = prompt(20)
    learner.train([engines.datum(asked, prompt(9, 1), [-4.0] * 9)], 0.05)
    sampler = engines.make_sampler(job, learner.publish(), devices=4)
    reply = generate(sampler, [request(0, asked)])[0][0]
    datum = engines.datum(asked, reply.tokens, reply.logprobs)
    np.testing.assert_allclose(learner.forward([datum])[0], datum.sampler_logprobs, atol=2e-5)
    base = oracle.logprobs(job, engines.file_weights(job), asked, reply.tokens, 1)
    assert np.abs(base - reply.logprobs).max() > 0.01


def test_more_slots_than_the_widest_batch_take_turns_and_the_rest_go_in_a_narrow_one(
    model, monkeypatch
):
    monkeypatch.setitem(
        SHAPES,
        "cpu",
        dataclasses.replace(SHAPES["cpu"], widest_batch=4, narrower_widths=(2,), long_reply=1),
    )
    job = engines.make_job(model, {"sampling.slots": 6, "sampling.ignore_eos": True})
    sampler = engines.make_sampler(job, Manifest(Version(1, 0), chunks=()))
    requests = [request(n, prompt(40, n // 3), 8) for n in range(6)]
    replies, (first, _) = generate(sampler, requests)
    assert first.sampled_tokens == first.slot_steps == 6 * 8
    assert_true_logprobs(job, engines.file_weights(job), requests, replies)


@pytest.fixture(scope="module")
def overlapping(two_versions):
    """A sampler that schedules as an accelerator's does, with the CPU's quick kernels."""
    job, _, (old, _) = two_versions
    job = engines.make_job(job.config.model.name, {"sampling.slots": 6})
    changes = {"narrower_widths": (2,), "narrower_prefills": (16,), "long_reply": 1}
    with pytest.MonkeyPatch.context() as patch:
        shapes = dataclasses.replace(SHAPES["cpu"], overlaps_dispatches=True, **changes)
        patch.setitem(SHAPES, "cpu", shapes)
        return job, engines.make_sampler(job, old)


def test_overlapped_dispatches_narrow_with_the_live_replies_and_change_no_token(
    overlapping, world, caplog
):
    job, sampler = overlapping
    requests = [request(n, prompt(5 + 9 * (n // 2), n // 2), 40 - 3 * n) for n in range(12)]
    expected, _ = generate(world[-1], requests)
    generate(sampler, [request(0, [1], 1)])
    with jax.log_compiles():
        replies, dispatches = generate(sampler, requests)
    assert "Compiling" not in caplog.text
    assert {reply.finish for reply in replies.values()} == {"stop", "length"}
    assert [replies[n].tokens for n in range(12)] == [expected[n].tokens for n in range(12)]
    assert_true_logprobs(job, world[1], requests, replies)
    assert dispatches[0].is_in_flight and not dispatches[0].sampled_tokens
    assert {done.slot_steps // done.steps for done in dispatches if done.steps} == {2, 6}


def test_a_dispatch_in_flight_keeps_its_version_and_drops_a_cancelled_request(
    overlapping, two_versions
):
    _, sampler = overlapping
    _, _, (old, new) = two_versions
    candidates = [request(0, prompt(9), 20, seed=(seed, 0)) for seed in range(20)]
    replies = (generate(sampler, [asked])[0][0] for asked in candidates)
    asked, alone = next(
        pair for pair in zip(candidates, replies, strict=True) if len(pair[1].tokens) > 8
    )
    sampler.run(Command(admit=(asked, request(1, prompt(9), 5))))
    engines.load(sampler, new)
    assert not sampler.run(Command(cancel=(1,), admit=(request(1, prompt(7), 1),))).replies
    replies, _ = generate(sampler, [])
    engines.load(sampler, old)
    assert replies[0].logprobs[:8] == alone.logprobs[:8]
    assert replies[0].versions[:9] == [0] * 8 + [1]
    assert replies[1].versions == [1]


@pytest.mark.parametrize(
    ("values", "joined"),
    [
        ({"learner.freeze": ["*.q_proj.*", "*.up_proj.*"]}, {"k_proj", "v_proj"}),
        pytest.param(
            {"learner.lora_rank": 2, "learner.lora_targets": ["*.q_proj.*", "*.v_proj.*"]},
            {"q_proj", "v_proj", "gate_proj", "up_proj"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_only_projections_that_are_trained_alike_are_joined(values, joined, tmp_path):
    values = values | {"sampling.tensor_parallel": 2, "sampling.slots": 2}
    job = engines.make_job(tiny.make_model(tmp_path, "qwen2"), values)
    learner = engines.Learner(job)
    asked = prompt(20)
    learner.train([engines.datum(asked, prompt(9, 1), [-4.0] * 9)], 0.05)
    sampler = engines.make_sampler(job, learner.publish(), devices=2)
    parts = [part for parts in sampler._runner.joined.values() for part in parts]
    assert {part.split(".")[4] for part in parts} == joined
    reply = generate(sampler, [request(0, asked)])[0][0]
    datum = engines.datum(asked, reply.tokens, reply.logprobs)
    np.testing.assert_allclose(learner.forward([datum])[0], datum.sampler_logprobs, atol=2e-5)


def test_a_cancelled_request_frees_its_slot_and_never_replies(endless):
    sampler = endless[-1]
    sampler.run(Command(admit=tuple(request(n, prompt(9), 30) for n in range(6))))
    sampler.run(Command(cancel=(0, 1, 2, 5)))
    assert sorted(generate(sampler, [])[0]) == [3, 4]


def test_a_later_turn_reuses_the_cache_even_if_its_end_was_rewritten(world):
    job, weights, _, sampler = world
    first = request(0, prompt(30, 77), 10)
    answer = generate(sampler, [first])[0][0].tokens
    second = request(0, [*first.tokens, *answer, *prompt(60, 1)], 10, shared=29)
    replies, dispatches = generate(sampler, [second])
    assert dispatches[0].prefilled_tokens == 60
    assert_true_logprobs(job, weights, [second], replies)

    rewritten = request(0, [*second.tokens[:-20], 3, *prompt(6, 2)], 10, shared=29)
    replies, dispatches = generate(sampler, [rewritten])
    assert 6 <= dispatches[0].prefilled_tokens < 6 + sampler._sizes.page_tokens
    assert_true_logprobs(job, weights, [rewritten], replies)


def test_greedy_top_k_and_top_p_apply_to_their_own_requests_only(world):
    job, weights, _, sampler = world
    assert (job.config.eval.top_k, job.config.eval.top_p) == (None, 1)
    asked = prompt(12, 3)
    requests = [
        request(0, asked, 20, temperature=0.0),
        request(1, asked, 20, top_k=3),
        request(2, asked, 20, top_p=0.3),
        request(3, asked, 20),
    ]
    replies, _ = generate(sampler, requests)

    def likelier(reply):
        """At worst, how many tokens were likelier than the sampled one, and by what mass."""
        logits = oracle.logits(job, weights, [*asked, *reply.tokens])[11:-1, : tiny.TOKENS]
        chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        above = chances > chances[np.arange(len(chances)), reply.tokens][:, None]
        return above.sum(-1).max(), (chances * above).sum(-1).max()

    assert likelier(replies[0]) == (0, 0)
    assert 0 < likelier(replies[1])[0] < 3 < likelier(replies[3])[0]
    assert 0 < likelier(replies[2])[1] < 0.3 < likelier(replies[3])[1]
    assert_true_logprobs(job, weights, requests[3:], replies)


def test_nothing_compiles_once_the_sampler_is_warm(world, caplog):
    _, _, manifest, sampler = world
    generate(sampler, [request(0, prompt(20, 40), shared=5)])
    with jax.log_compiles():
        engines.load(sampler, manifest)
        generate(
            sampler, [request(n, prompt(3 + 11 * n, n), 3 + 3 * n, shared=2 * n) for n in range(11)]
        )
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
