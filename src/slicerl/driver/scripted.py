"""Lets users test an environment with replies that they write themselves."""

from collections.abc import Sequence

from slicerl.concurrency import run_blocking
from slicerl.config import Config, settings
from slicerl.driver.experiment import Experiment, Given
from slicerl.envs.protocol import Environment
from slicerl.errors import InputError, raise_all
from slicerl.preflight import settings as combinations
from slicerl.preflight.check import Findings, check_model
from slicerl.preflight.problems import join_text_parts, read_problems
from slicerl.rollout.scripted import ScriptedSampler
from slicerl.types import Episode, Problem, Ticket


def play_scripted(
    env: Environment,
    scripts: Sequence[str | Sequence[str]],
    *,
    config: Given | None = None,
    problem: Problem | None = None,
) -> list[Episode]:
    """Plays one group, with an episode for each script: one reply, or a list of one for each turn.

    The tokenizer, template and limits are those of `config`, and no weights are loaded. `problem`
    is by default the first of training. What `play` raises is raised here.
    """
    turns = _turns_of(scripts)
    built = settings.build(Experiment.of({} if config is None else config, env).values)
    raise_all(combinations.check_own_env(Config(), env))  # `env` may be made from `config`.
    found = Findings(env=env)
    check_model(found, built)
    raise_all(found.errors)
    assert found.job and found.chat
    if problem is None:
        problem = read_problems(env, "train", built, found.warnings, is_needed=True)[0]
    elif not isinstance(problem, Problem):
        raise InputError(f"problem is {problem!r:.60}.", 'Give one of env.problems("train").')
    (problem,) = join_text_parts([problem], found.chat)
    sampler = ScriptedSampler(found.chat, turns)
    return list(run_blocking(sampler.play(found.job, env, Ticket("train", 0, 0, problem))))


def _turns_of(scripts: Sequence[str | Sequence[str]]) -> list[Sequence[str]]:
    if isinstance(scripts, list | tuple) and scripts:
        turns = [script if isinstance(script, list | tuple) else [script] for script in scripts]
        if all(isinstance(reply, str) for script in turns for reply in script):
            return list(turns)
    raise InputError(
        f"scripts is {scripts!r:.60}.",
        'Give a list with an entry for each episode, as in ["one reply", ["first", "second"]].',
    )
