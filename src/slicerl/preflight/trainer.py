"""Checks the settings of `slicerl.open_trainer`, which needs no task and follows no recipe."""

import dataclasses
import re

from slicerl.checkpoints.fingerprint import own_loop_fingerprint
from slicerl.checkpoints.ranking import check_keep_best
from slicerl.checkpoints.resume import check_resume, identity, kept_settings
from slicerl.config import settings
from slicerl.errors import raise_all
from slicerl.plan.fit import check_fit
from slicerl.preflight.check import Findings, check_model, check_run_dir
from slicerl.preflight.optimizer import check_optimizer_resumes
from slicerl.preflight.settings import check_cluster, check_job, check_recipe, check_settings
from slicerl.preflight.template import check_template

# What the user's loop decides. The task's and the evaluation's settings are left for it to read.
_OF_RECIPES = re.compile(
    r"epochs|(teacher|alarms)\..*|replay\.(?!max_lag).*|sampling\.thinking_tokens"
    r"|env\.reward_model.*"
    r"|learner\.(algorithm|baseline|scaling|ratio|clip|clip_against|aggregation|mask_.*|dpo_.*"
    r"|overlong_.*|updates_per_step|minibatches|loss|advantages)"
)


def check_trainer(given: settings.Flat, *, has_sampler: bool = True) -> Findings:
    """Checks a trainer's settings, model, cluster and run directory, as `slicerl check` would."""
    values, errors = settings.validate(given)
    found = Findings(errors)
    unused = [name for name in values if _OF_RECIPES.fullmatch(name)]
    if changed := [name for name in unused if values[name] != settings.SETTINGS[name].default]:
        found.warnings.append(f"Your own loop takes the place of {', '.join(changed)}.")
    values = {name: value for name, value in values.items() if name not in unused}
    config = settings.build(values)
    run_dir = None
    with found.collecting():
        run_dir = check_run_dir(config.run_dir)
        config = settings.build(kept_settings(run_dir) | values | {"run_dir": run_dir})
    with found.collecting():
        check_model(found, config, run_dir)

    # These two checks ask what the built-in loop would need: a sampler, and `learner.loss`.
    learner = dataclasses.replace(config.learner, reference_logprobs=False)
    found.errors += check_settings(dataclasses.replace(config, learner=learner))
    learner = dataclasses.replace(learner, algorithm="grpo" if has_sampler else "sft")
    found.errors += check_cluster(dataclasses.replace(config, learner=learner))
    found.errors += check_keep_best(config, held_out=())
    if not (found.job and found.chat):
        return found

    job = found.job = dataclasses.replace(found.job, has_sampler=has_sampler, has_own_loop=True)
    errors, warnings = check_template(found.chat, [])
    found.errors += [*errors, *check_recipe(job, has_held_out=False), *check_job(job)]
    found.warnings += warnings
    with found.collecting():
        raise_all(check_fit(job))
    if not found.errors:
        found.identity = identity(job, ())
        found.basis = own_loop_fingerprint(job)
        with found.collecting():
            raise_all(check_resume(config, found.identity, found.basis))
            check_optimizer_resumes(job, found.basis)
    return found
