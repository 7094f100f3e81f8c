"""Each preset against a NumPy statement of its paper's objective."""

import jax
import numpy as np
import pytest

from slicerl import InputError, LearnerConfig
from slicerl.algorithms.advantages import step_advantages
from slicerl.algorithms.datums import rl_datums
from slicerl.algorithms.losses import LossInputs, kl_estimate, policy_loss
from slicerl.algorithms.presets import PRESETS, Algorithm, Clipping, scheduled_rate
from slicerl.config import Config, ReplayConfig, SamplingConfig
from slicerl.errors import AlarmError
from slicerl.learner.packing import pack
from slicerl.monitor.alarms import Alarms
from slicerl.types import Group, Problem, Ticket
from tests.engines import episode

LONGEST = 6
REWARDS = [[1.0, 0.0, 0.3, 0.0], [0.5, 0.5, 0.5, 0.5], [0.0, 2.0, 1.0, 1.0]]
LENGTHS = [[1, 3, 6, 2], [2, 2, 4, 5], [5, 1, 2, 3]]
_random = np.random.RandomState(0)
OLD = [[-_random.uniform(0.5, 3, length) for length in group] for group in LENGTHS]


def group_of(episodes):
    return Group(Ticket("train", 0, 0, Problem("p", [])), tuple(episodes))


def datums_of(groups, config, longest):
    return rl_datums(groups, step_advantages(groups, config, longest), 0, config, longest)


def advantages(rewards, config):
    group = group_of(episode([0], [1], [0.0], reward) for reward in rewards)
    return step_advantages([group], config, 1)[0]


def standardised(rewards):
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)


def clipped(ratio, advantage, low, high):
    return np.minimum(ratio * advantage, np.clip(ratio, 1 - low, 1 + high) * advantage)


def each(new, advantage_of):
    for rewards, news, olds in zip(REWARDS, new, OLD, strict=True):
        yield from zip(advantage_of(np.array(rewards)), news, olds, strict=True)


def grpo(new, _):
    return np.mean(
        [clipped(np.exp(n - o), a, 0.2, 0.2).mean() for a, n, o in each(new, standardised)]
    )


def dr_grpo(new, _):
    return np.mean(
        [
            clipped(np.exp(n - o), a, 0.2, 0.2).sum() / LONGEST
            for a, n, o in each(new, lambda r: r - r.mean())
        ]
    )


def rloo(new, _):
    return np.mean(
        [a * n.sum() for a, n, _ in each(new, lambda r: r - (r.sum() - r) / (len(r) - 1))]
    )


def dapo(new, _):
    # Flat groups and cut-off replies are filtered out.
    kept = [
        (a, n, o)
        for a, n, o in each(new, lambda r: standardised(r) if np.ptp(r) else [None] * 4)
        if a is not None
    ]
    return np.concatenate(
        [clipped(np.exp(n - o), a, 0.2, 0.28) for a, n, o in kept if len(n) < LONGEST]
    ).mean()


def gspo(new, _):
    return np.mean(
        [clipped(np.exp((n - o).mean()), a, 3e-4, 4e-4) for a, n, o in each(new, standardised)]
    )


def cispo(new, held):
    pairs = zip(each(new, standardised), each(held, standardised), strict=True)
    return np.concatenate(
        [np.minimum(np.exp(h - o), 5) * a * n for (a, n, o), (_, h, _) in pairs]
    ).mean()


def scalerl(new, held):
    # Groups with no variance are no part of the batch, and each other prompt counts the same.
    kept = [number for number, rewards in enumerate(REWARDS) if np.ptp(rewards)]
    centred = {number: REWARDS[number] - np.mean(REWARDS[number]) for number in kept}
    spread = np.concatenate(list(centred.values())).std(ddof=1) + 1e-6
    prompts = []
    for number in kept:
        replies = zip(centred[number], new[number], held[number], OLD[number], strict=True)
        terms = [np.minimum(np.exp(h - o), 5) * a / spread * n for a, n, h, o in replies]
        prompts.append(np.concatenate(terms).mean())
    return np.mean(prompts)


def nested(flat):
    parts = iter(np.split(flat, np.cumsum(LENGTHS)[:-1]))
    return [[next(parts) for _ in group] for group in LENGTHS]


def ours(config, new, learners_old):
    """The loss and its gradient by each token's log-prob, through the real weighing and packing."""
    numbers = nested(np.arange(len(new)))
    groups = [
        group_of(
            episode([0], ids, old, reward, "length" if len(old) == LONGEST else "stop")
            for ids, old, reward in zip(*columns, strict=True)
        )
        for columns in zip(numbers, OLD, REWARDS, strict=True)
    ]
    (batch,) = pack(datums_of(groups, config, LONGEST), 1, [64]).microbatches
    row = jax.tree.map(lambda array: array[0], batch)

    def loss(new):
        tokens = LossInputs(
            new[row.target], row.sampler_logprobs, row.advantages, None, row.lag, row.sequence
        )
        return (
            policy_loss(tokens, learners_old[row.target], Algorithm.of(config).clipping)
            * row.weights
        ).sum()

    return jax.value_and_grad(loss)(new)


# RLOO's paper is on-policy.
# GSPO's bounds are so narrow that both sides of them need a small shift to show.
@pytest.mark.parametrize(
    ("objective", "shift"),
    [
        (grpo, 0.4),
        (dr_grpo, 0.4),
        (rloo, 0.0),
        (dapo, 0.4),
        (gspo, 6e-4),
        (gspo, 0.4),
        (cispo, 1.5),
        (scalerl, 1.5),
    ],
)
def test_each_preset_is_its_papers_objective(objective, shift):
    old = np.concatenate([values for group in OLD for values in group])
    new = old + np.random.RandomState(1).normal(0, 1, len(old)) * shift
    loss, gradient = ours(LearnerConfig(algorithm=objective.__name__), new, old)

    def paper(at):
        return -objective(nested(at), nested(new))

    nudges = 1e-7 * np.eye(len(new))
    np.testing.assert_allclose(
        gradient, [(paper(new + d) - paper(new - d)) / 2e-7 for d in nudges], atol=2e-6
    )
    assert np.abs(gradient).max() > 0.01
    if objective is not rloo:  # REINFORCE and the ratio share a gradient, but not a value.
        assert loss == pytest.approx(paper(new), abs=1e-5)


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_against_the_learner_nothing_is_clipped_at_first_and_the_gap_weighs_each_token(name):
    sampled = np.concatenate([values for group in OLD for values in group])
    learners = sampled + np.random.RandomState(1).normal(0, 0.7, len(sampled))
    weights = np.minimum(np.exp(learners - sampled), 2)
    assert weights.min() < 0.8 and weights.max() == 2
    _, gradient = ours(LearnerConfig(algorithm=name, clip_against="learner"), learners, learners)
    on_policy = [np.full(len(n), -a / len(n) / 12) for a, n, _ in each(OLD, standardised)]
    np.testing.assert_allclose(gradient, weights * np.concatenate(on_policy), atol=1e-6)


@pytest.mark.parametrize(
    ("clip", "wanted"),
    [("truncate", [-0.8, -1, -1.2]), ("mask", [0, -1, 0]), ("ppo", [-0.5, -1, 0])],
)
def test_what_a_ratio_beyond_its_bounds_does(clip, wanted):
    def loss(logprobs):
        tokens = LossInputs(logprobs, np.zeros(3), np.ones(3), None, None, None)
        return policy_loss(tokens, None, Algorithm.of(LearnerConfig(clip=clip)).clipping).sum()

    np.testing.assert_allclose(jax.grad(loss)(np.log([0.5, 1.0, 2.0])), wanted, atol=1e-6)


@pytest.mark.parametrize("setting", ["quantize_weights", "quantize_cache"])
@pytest.mark.parametrize("name", [name for name in PRESETS if name not in ("sft", "dpo")])
def test_tokens_that_8_bits_sampled_give_the_learners_own_policy_gradient(name, setting):
    learners, samplers = np.array([0.5, 0.3, 0.15, 0.05]), np.array([0.35, 0.45, 0.1, 0.1])
    rewards = np.array([1.0, -1.0, 0.5, 2.0])
    config = Config(
        learner=LearnerConfig(algorithm=name),
        sampling=SamplingConfig(**{setting: "int8"}),
        replay=ReplayConfig(max_lag=0),
    )

    def expected_loss(logprobs):
        tokens = LossInputs(logprobs, np.log(samplers), rewards, None, None, np.arange(4))
        old = jax.lax.stop_gradient(logprobs)
        return samplers @ policy_loss(tokens, old, Clipping.of(config))

    found = jax.grad(expected_loss)(np.log(learners))
    np.testing.assert_allclose(found, -learners * rewards, rtol=1e-5)


@pytest.mark.parametrize("replay", [{"max_lag": 1}, {"max_lag": 0, "reuse_age": 2}])
def test_stale_tokens_are_clipped_against_the_sampler_in_8_bits_too(replay):
    config = Config(sampling=SamplingConfig(quantize_weights="int8"), replay=ReplayConfig(**replay))
    assert Clipping.of(config).against == "sampler"


def test_8_bits_leave_a_choice_of_clipping_alone():
    sampling = SamplingConfig(quantize_weights="int8")
    learner = LearnerConfig(clip_against="sampler")
    chosen = Config(learner=learner, sampling=sampling, replay=ReplayConfig(max_lag=0))
    assert Clipping.of(chosen).against == Clipping.of(Config()).against == "sampler"


@pytest.mark.parametrize("setting", ["quantize_weights", "quantize_cache"])
def test_the_mismatch_alarm_allows_for_8_bits_and_names_them(setting):
    config = Config(sampling=SamplingConfig(**{setting: "float8"}))
    alarms = Alarms(config, True, [])
    metrics = {"step": 0, "reward": 0.5, "grad_norm": 1, "entropy": 1, "trained_tokens": 8}
    metrics["signal"] = True
    alarms.watch(metrics | {"mismatch_kl": 0.03}, [], alarms.mismatch_limit)
    with pytest.raises(AlarmError, match="int8 or null"):
        alarms.watch(metrics | {"mismatch_kl": 0.2}, [], alarms.mismatch_limit)


def test_the_kl_estimate_averages_to_the_kl():
    p, q = np.array([0.7, 0.2, 0.1]), np.array([0.3, 0.3, 0.4])
    assert (p * kl_estimate(np.log(p), np.log(q))).sum() == pytest.approx(
        (p * np.log(p / q)).sum(), rel=1e-5
    )


def test_one_token_of_ten_is_a_tenth_in_one_microbatch_or_two():
    group = group_of([episode([0], [1], [0.0], 1.0), episode([0], [0] * 9, [0.0] * 9, 0.0)])
    datums = datums_of([group], LearnerConfig(aggregation="token"), 9)
    for length, count in ((16, 1), (9, 2)):
        batches = pack(datums, 1, [length]).microbatches
        assert len(batches) == count
        assert sum((batch.weights * batch.target).sum() for batch in batches) == pytest.approx(0.1)


def test_advantages_are_bounded_or_exactly_zero():
    config = LearnerConfig()
    assert np.abs(advantages([0.35] * 7 + [0.0], config)).max() == pytest.approx(
        7 / 8**0.5, rel=1e-4
    )
    for rewards in ([0.35] * 8, [0.1] * 3, [1.0], [1, 1, None], [None, None]):
        assert advantages(rewards, config).tolist() == [0.0] * len(rewards)
    assert advantages([1, None, 0], LearnerConfig(scaling="none")).tolist() == [
        0.5,
        0,
        -0.5,
    ]


def test_a_flat_group_costs_nothing_unless_the_loss_has_another_term():
    groups = [group_of([episode([0], [1], [0.0], 1.0)] * 2)]
    for config, kept in ((LearnerConfig(), 0), (LearnerConfig(kl_coef=0.1), 2)):
        assert len(datums_of(groups, config, 1)) == kept


def test_own_advantages_see_only_graded_rewards_and_are_checked():
    assert advantages([3, None, 1], LearnerConfig(advantages=lambda r: r - r.min())).tolist() == [
        2,
        0,
        0,
    ]
    with pytest.raises(InputError, match="advantages returned"):
        advantages([1, 1], LearnerConfig(advantages=lambda r: r * np.nan))


def test_batch_scaling_divides_by_the_spread_of_all_the_graded_rewards():
    rewards = [[1.0, None, 0.0], [4.0, 4.0]]
    groups = [group_of(episode([0], [1], [0.0], reward) for reward in own) for own in rewards]
    first, flat = step_advantages(groups, LearnerConfig(scaling="batch"), 1)
    np.testing.assert_allclose(first, np.array([0.5, 0, -0.5]) / np.std([1, 0, 4, 4], ddof=1), 1e-5)
    assert not flat.any()


def test_the_soft_length_penalty_is_dapos():
    config = LearnerConfig(scaling="none", overlong_tokens=4, overlong_penalty=2.0)
    group = group_of(episode([0], [1] * n, [0.0] * n, 1.0) for n in (1, 6, 7, 10))
    (found,) = step_advantages([group], config, 10)
    np.testing.assert_allclose(found - found[0], [0, 0, -0.5, -2])


def test_the_learning_rate_warms_up_and_decays():
    def rates(decay):
        config = LearnerConfig(learning_rate=1.0, warmup_steps=2, decay=decay)
        return [scheduled_rate(config, step, 6) for step in range(6)]

    floored = LearnerConfig(learning_rate=1.0, min_learning_rate=0.2, decay="linear")
    assert [scheduled_rate(floored, step, 4) for step in range(4)] == pytest.approx(
        [1, 0.8, 0.6, 0.4]
    )
    assert rates("none") == [0.5, 1, 1, 1, 1, 1]
    assert rates("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates("cosine") == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)
