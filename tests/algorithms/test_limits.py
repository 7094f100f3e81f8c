"""Running into a limit never pays, whatever the range of the rewards."""

import json
from dataclasses import replace

import pytest

import slicerl
from slicerl.algorithms.advantages import step_advantages
from slicerl.algorithms.limits import rewarded_within_group, rewarded_within_run
from slicerl.checkpoints.ranking import Ranking
from slicerl.config import LearnerConfig, settings
from slicerl.replay.schedule import Schedule
from slicerl.types import Group, Problem, Ticket
from tests import engines

LIMIT = "limit"


def group(rewards, split="train", lesson="", top=None):
    episodes = []
    for reward in rewards:
        if reward == LIMIT:
            episode = engines.episode([0], [1], [0.0], None, "turn_limit")
        else:
            episode = engines.episode([0], [1] * 4, [0.0] * 4, reward, "stop")
        episodes.append(replace(episode, takes_worst_reward=reward == LIMIT, top_reward=top))
    ticket = Ticket(split, 0, 0, Problem("p", [], lesson=lesson))
    return Group(ticket, rewarded_within_group(episodes))


def rewards(groups, earlier=None):
    rewarded = rewarded_within_run(groups, earlier or {})
    return [[episode.reward for episode in own.episodes] for own in rewarded]


def test_a_limit_gets_0_or_the_worst_reward_of_its_group():
    groups = [group([-1, -3, LIMIT, None]), group([1, LIMIT]), group([-9, LIMIT])]
    assert rewards(groups) == [[-1, -3, -3, None], [1, 0], [-9, -9]]


def test_with_no_finished_episode_beside_it_a_limit_gets_the_worst_of_its_lesson():
    groups = [group([LIMIT] * 2), group([-2, -1]), group([LIMIT], lesson="other")]
    assert rewards(groups) == [[-2, -2], [-2, -1], [0]]
    assert rewards(groups, {"": -5, "other": 0}) == [[-5, -5], [-2, -1], [0]]
    assert rewards([group([LIMIT], "eval", top=1), group([LIMIT], "eval", top=0)]) == [[0], [None]]


def test_a_step_in_which_nothing_has_finished_yet_is_not_the_best():
    ranking = Ranking("reward")
    assert ranking.score_in({"reward": 0, "turn_limit": 0.75, "truncated": 0.25}) is None
    assert ranking.score_in({"reward": 0, "turn_limit": 0.75, "truncated": 0}) == 0


def test_an_evaluation_does_not_gain_when_only_easy_problems_are_finished():
    groups = [group([-0.1, LIMIT], "eval"), group([LIMIT, LIMIT], "eval")]
    assert rewards(groups, {"": -4}) == [[-0.1, -4], [-4, -4]]


def test_the_length_penalty_does_not_make_a_limit_the_better_end():
    config = LearnerConfig(overlong_tokens=2)
    (found,) = step_advantages([group([0, 2, LIMIT])], config, max_new_tokens=4)
    assert found[2] == found[0] < found[1]


def test_a_checkpoint_keeps_the_worst_reward():
    env = slicerl.Dataset()
    schedule = Schedule(env, [Problem("p", [])], seed=0, width=1)
    schedule.tickets(0)
    schedule.observe(0, [group([-3, LIMIT])])
    state = json.loads(json.dumps(schedule.state()))
    assert Schedule(env, [Problem("p", [])], 0, 1, state).worst_rewards == {"": -3}


def test_the_setting_takes_a_number_auto_or_null():
    for given, value in [("auto", "auto"), ("-1", -1.0), (0, 0.0), (None, None)]:
        assert settings.build({"env.limit_reward": given}).env.limit_reward == value
    with pytest.raises(slicerl.InputError, match="a number, or auto, or null"):
        settings.build({"env.limit_reward": "worst"})
