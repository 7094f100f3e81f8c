import jax
import numpy as np
import pytest

from slicerl.algorithms.advantages import Example
from slicerl.sampler.requests import Command
from tests import engines, tiny
from tests.engines import generate, prompt, request


@pytest.fixture(scope="module")
def world(model):
    job = engines.make_job(model, {"sampling.slots": 8, "eval.top_k": 3}, turns=3)
    learner = engines.make_learner(job)
    manifest = engines.publish(learner)
    return job, engines.published_weights(learner), manifest, engines.make_sampler(job, manifest)


@pytest.fixture(scope="module")
def endless(model, tmp_path_factory):
    """A sampler that never stops early, and two versions of its weights."""
    jobs = [
        engines.make_job(name, {"sampling.slots": 4, "sampling.ignore_eos": True})
        for name in (model, tiny.make_model(tmp_path_factory.mktemp("other"), seed=1))
    ]
    learners = [engines.make_learner(job) for job in jobs]
    manifests = [engines.publish(learner, step) for step, learner in enumerate(learners)]
    return (
        jobs[0],
        engines.published_weights(learners[1]),
        manifests,
        engines.make_sampler(jobs[0], manifests[0]),
    )


def assert_true_logprobs(job, weights, requests, replies):
    for asked in requests:
        reply = replies[asked.episode]
        expected = engines.expected_logprobs(
            job, weights, asked.tokens, reply.tokens, asked.temperature
        )
        np.testing.assert_allclose(reply.logprobs, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("variant", "devices", "tensor"),
    [("tied", 1, 1), ("qwen2", 2, 1), ("qwen3", 4, 2), ("mistral", 2, 2)],
)
def test_decoding_matches_the_whole_forward_pass_and_the_learner(
    variant, devices, tensor, tmp_path
):
    values = {"sampling.temperature": 0.7, "sampling.tensor_parallel": tensor, "sampling.slots": 8}
    values |= {"sampling.max_prompt_tokens": 160, "sampling.max_new_tokens": 80}
    job = engines.make_job(tiny.make_model(tmp_path, variant), values)
    learner = engines.make_learner(job)
    sampler = engines.make_sampler(job, engines.publish(learner), devices)
    prompts = [prompt(length, length) for length in (1, 2, 49, 141)]
    requests = [
        request(4 * i + j, p, 80, temperature=0.7) for i, p in enumerate(prompts) for j in range(4)
    ]
    replies, _ = generate(sampler, requests)

    sizes = sampler._sizes
    assert max(map(len, prompts)) > sizes.prompt_block + 1, (
        "no prompt reached the second block of the cache"
    )
    assert max(len(reply.tokens) for reply in replies.values()) > sizes.slot_block, "no reply did"
    assert_true_logprobs(job, engines.published_weights(learner), requests, replies)
    episodes = [
        engines.episode(r.tokens, replies[r.episode].tokens, replies[r.episode].logprobs)
        for r in requests
    ]
    figures = engines.train(
        learner, [[Example(e, 1.0, 1.0) for e in episodes[i : i + 4]] for i in range(0, 16, 4)]
    )
    assert figures["mismatch_kl"] < 1e-9


def test_tokens_depend_on_neither_slot_nor_neighbours_nor_the_last_user(world):
    sampler = world[-1]
    mine = request(0, prompt(30), 40)
    alone = generate(sampler, [mine])[0][0]
    for count in (3, 7, 13):
        others = [request(n, prompt(5 + 9 * n, n), 40) for n in range(1, count + 1)]
        assert generate(sampler, [*others, mine])[0][0] == alone
    assert generate(sampler, [request(0, prompt(30), 40, seed=(8, 0))])[0][0].tokens != alone.tokens


def test_every_request_ends_once_with_a_reason_when_they_outnumber_the_slots(world):
    job, weights, _, sampler = world
    requests = [request(n, prompt(10 + n // 4, n // 4), 1 + n % 23) for n in range(60)]
    replies, _ = generate(sampler, requests)
    assert sorted(replies) == list(range(60))
    for asked in requests:
        *body, last = replies[asked.episode].tokens
        assert not set(body) & set(tiny.STOP_IDS)
        assert replies[asked.episode].finish == ("stop" if last in tiny.STOP_IDS else "length")
        assert last in tiny.STOP_IDS or len(body) + 1 == asked.max_new_tokens
    assert {reply.tokens[-1] for reply in replies.values()} >= set(tiny.STOP_IDS)
    assert max(token for reply in replies.values() for token in reply.tokens) < tiny.TOKENS
    assert_true_logprobs(job, weights, requests, replies)


def test_a_group_is_prefilled_once_and_many_steps_make_one_dispatch(endless):
    _, dispatches = generate(endless[-1], [request(n, prompt(70, 5), 16) for n in range(4)])
    assert sum(progress.prefilled_tokens for progress in dispatches) == 69
    assert [progress.sampled_tokens for progress in dispatches] == [32, 32, 0]


def test_a_swap_marks_each_token_and_shares_no_prompt_cache_across_versions(endless):
    job, new_weights, (old, new), sampler = endless
    engines.load(sampler, old)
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


def test_a_cancelled_request_frees_its_slot_and_never_replies(endless):
    sampler = endless[-1]
    sampler.run(Command(admit=tuple(request(n, prompt(9), 30) for n in range(6))))
    sampler.run(Command(cancel=(0, 1, 2, 5)))
    assert sorted(generate(sampler, [])[0]) == [3, 4]


def test_a_later_turn_reuses_the_cache_even_if_its_end_was_rewritten(world):
    job, weights, _, sampler = world
    first = request(0, prompt(30, 77), 10, may_continue=True)
    said = generate(sampler, [first])[0][0].tokens
    second = request(0, [*first.tokens, *said, *prompt(60, 1)], 10, shared=29, may_continue=True)
    replies, dispatches = generate(sampler, [second])
    assert dispatches[0].prefilled_tokens == 60
    assert_true_logprobs(job, weights, [second], replies)

    rewritten = request(0, [*second.tokens[:-20], 3, *prompt(6, 2)], 10, shared=29)
    replies, dispatches = generate(sampler, [rewritten])
    assert dispatches[0].prefilled_tokens == 6
    assert_true_logprobs(job, weights, [rewritten], replies)


def test_greedy_and_top_k_apply_to_their_own_requests_only(world):
    job, weights, _, sampler = world
    asked = prompt(12, 3)
    requests = [
        request(0, asked, 20, temperature=0.0),
        request(1, asked, 20, top_k=3),
        request(2, asked, 20),
    ]
    replies, _ = generate(sampler, requests)

    def worst_rank(reply):
        logits = np.asarray(engines.levanter_logits(job, weights, [*asked, *reply.tokens]))[
            11:-1, : tiny.TOKENS
        ]
        return max(
            (row > row[token]).sum() for row, token in zip(logits, reply.tokens, strict=True)
        )

    assert worst_rank(replies[0]) == 0
    assert 0 < worst_rank(replies[1]) < 3
    assert_true_logprobs(job, weights, requests[2:], replies)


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
