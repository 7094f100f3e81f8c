"""Runs with made-up episodes, which the real metrics and the real journal turn into files."""

import dataclasses
import random
import time

import numpy as np

from slicerl.algorithms.advantages import step_advantages
from slicerl.config import settings
from slicerl.monitor.metrics import evaluation, step_metrics
from slicerl.types import Episode, Group, Problem, Ticket, Trace
from tests.rundir import stored

CONFIG = settings.build({"alarms.top_reward": 1})
TIMES = {"step_seconds": 10.0, "train_seconds": 3.0, "learner_wait_seconds": 6.5}
TIMES |= {"rollout_wait_seconds": 0.1, "checkpoint_wait_seconds": 0.0}


def problem(number, eval_set=""):
    messages = [
        {"role": "system", "content": "Use the calculator."},
        {"role": "user", "content": f"What is {number} * 7?"},
    ]
    origin = f"sums.jsonl, line {number + 1}"
    return Problem(f"p{number}", messages, number * 7, origin=origin, eval_set=eval_set)


def episode(asked, sample, reward, turns=1, text=None, finish="stop"):
    messages = list(asked.messages)
    for turn in range(turns):
        call = {"function": {"name": "multiply", "arguments": {"a": turn, "b": 7}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "multiply", "content": str(turn * 7)})
    messages.append({"role": "assistant", "content": text or f"It is {asked.answer + sample}."})
    sampled = np.arange(4 + sample % 5) > 1
    ids = np.zeros(len(sampled), np.int32)
    trace = Trace(ids, sampled, -0.5 * sampled.astype(np.float32), ids)
    if reward is None:
        return Episode(sample, (trace,), messages, finish, None, error="The grader failed.")
    return Episode(sample, (trace,), messages, finish, reward, {"right": float(reward > 0.5)})


def group(asked, rewards, **options):
    episodes = [episode(asked, sample, one, **options) for sample, one in enumerate(rewards)]
    played = Group(Ticket("train", 0, 0, asked), tuple(episodes))
    (found,) = step_advantages([played], CONFIG.learner, 1)
    episodes = [dataclasses.replace(one, advantage=found.item(one.sample)) for one in episodes]
    return dataclasses.replace(played, episodes=tuple(episodes))


def rising(step, groups=16, size=32, speed=1.0):
    """Rewards that rise with the step. Later replies of a group do better than earlier ones."""
    chance = random.Random(f"{step} {speed}")
    found = []
    for index in range(groups):
        level = min(0.7, 0.1 + speed * step / 100)
        rewards = [round(level + chance.random() * 0.2 + n / size / 10, 3) for n in range(size)]
        found.append(group(problem((step * groups + index) % 100), rewards))
    return found


def metrics(step, groups, incarnation=1, **changes):
    learned = {"loss": 0.1 / (step + 1), "grad_norm": 1.0, "trained_tokens": 8, "signal": True}
    learned |= {"mismatch_kl": 0.001, "mismatch_by_lag": {"0": 0.001}, "redone_groups": 0}
    when = {"time": 10.0 * step, "incarnation": incarnation}
    return {"step": step} | step_metrics(step, groups) | learned | TIMES | when | changes


def write(
    model, folder, steps, evaluations=None, settings=None, cause=None, config=CONFIG, **changes
):
    """One start of a run. `steps` and `evaluations` hold the groups, by step and by version."""
    run = stored.Run(model, folder)
    with run.opened(settings) as journal:
        journal.begin(cause)
        for step, groups in steps.items():
            when = {"time": time.time() + 10.0 * (step - max(steps))}
            record = metrics(step, groups, journal.incarnation, **when | changes)
            journal.observe(record)
            journal.write_step(record, groups)
        for version, groups in (evaluations or {}).items():
            journal.write_evaluation(evaluation(version, groups, config), groups)
        if steps:
            stored.commit(journal, stored.write(journal, max(steps) + 1))
    return folder


def sweep(model, folder, rates=(0.0101, 0.0103, 0.0102), steps=20):
    """Runs with negative rewards, of which the one with the highest learning rate ends best."""
    folders = []
    for rate in rates:
        level = (rate - 0.0104) * 1e4
        groups = {
            step: [group(problem(step), [level + step / 100, level])] for step in range(steps)
        }
        evaluations = {
            0: held_out({1: [-5.0], 2: [-4.0]}),
            steps: held_out({1: [level], 2: [level]}),
        }
        values = {"steps": steps, "learner.learning_rate": rate}
        folders.append(
            str(write(model, folder / f"sweep-of-rates-{rate}", groups, evaluations, values))
        )
    return folders


def ranked(model, folder):
    """30 steps with `keep_best`. The best checkpoint is at 20, and some replies lack a grade."""
    values = {"steps": 30, "keep_best": "eval_reward", "keep_checkpoints": 3}
    for end, reward in ((10, 2.0), (20, 7.5), (30, 4.0)):
        steps = {step: [group(problem(step), [step, -3.0, None])] for step in range(end - 10, end)}
        evaluations = {end: held_out({1: [reward, None], 10: [reward, reward]})}
        write(model, folder, steps, evaluations, values, config=settings.build({}))
    return folder


def held_out(rewards_by_problem, eval_set=""):
    return [group(problem(n, eval_set), rewards) for n, rewards in rewards_by_problem.items()]
