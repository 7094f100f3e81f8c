import dataclasses
import datetime
import json
import math

import numpy as np
import pytest

from slicerl import InputError
from slicerl.types import Demonstration, Group, Problem, Ticket
from tests import engines
from tests.rundir.stored import GOOD


def group(problem, rewards=(1.0, 0.0)):
    episodes = []
    for sample, reward in enumerate(rewards):
        episode = engines.episode([0], [1], [0.0], reward, "stop")
        episodes.append(dataclasses.replace(episode, sample=sample, advantage=reward - 0.5))
    return Group(Ticket("train", 0, 0, problem), tuple(episodes))


def test_each_sequence_has_its_answer_row_and_advantage_whatever_the_answer_is(run):
    endless = []
    endless.append(endless)
    answers = [{(1, 2): np.arange(2), "on": datetime.date(2020, 1, 2)}, [1, math.nan], endless]
    origin = "https://me:secret@host/rows.jsonl, line 3"
    groups = [group(Problem("p", [], answer, origin=origin)) for answer in answers]
    with run.opened() as journal:
        journal.begin()
        journal.write_step({"step": 0} | GOOD, groups)
    rows = list(run.history().rollouts(0))
    stored = [{"(1, 2)": [0, 1], "on": "2020-01-02"}, [1, None], "[[...]]"]
    assert [row["answer"] for row in rows[::2]] == [row["answer"] for row in rows[1::2]] == stored
    assert [row["advantage"] for row in rows] == [0.5, -0.5] * 3
    assert {row["row"] for row in rows} == {"https://host/rows.jsonl, line 3"}
    json.dumps(rows, allow_nan=False)


def test_each_token_has_its_episodes_advantage_or_1_if_it_is_imitated(run):
    given = Demonstration("d", [], conversation=[], examples=())
    imitated = Group(Ticket("train", 0, 1, given), (engines.episode([0], [1], [0.0], None),))
    ungraded = dataclasses.replace(imitated, ticket=Ticket("train", 0, 2, Problem("q", [])))
    with run.opened() as journal:
        journal.begin()
        journal.write_step({"step": 0} | GOOD, [group(Problem("p", [])), imitated, ungraded])
    found = [row["advantages"] for row in run.history().rollouts(0)]
    assert found == [[0, 0.5], [0, -0.5], [0, 1], [0, 0]]


def test_evaluation_replies_are_those_of_the_surviving_history(run):
    for rewards in ([1.0], [0.0]):  # The first start saves nothing, and is rolled back.
        with run.opened() as journal:
            journal.begin()
            played = [group(Problem("p", [], eval_set="hard"), rewards)]
            journal.write_evaluation({"version": 1, "scores": {}}, played)
    (row,) = run.history().rollouts(split="eval")
    assert (row["step"], row["set"], row["reward"]) == (1, "hard", 0.0)
    with pytest.raises(InputError, match=r"after 7 steps\.\n.*such as 1"):
        list(run.history().rollouts(7, "eval"))
