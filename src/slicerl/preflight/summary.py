"""Presents the findings of `slicerl check` as text or as JSON."""

from slicerl.config import Config
from slicerl.monitor.text import NO_PASS_RATE, plural
from slicerl.preflight.check import Findings
from slicerl.preflight.grader import has_pass_rate
from slicerl.preflight.problems import rejected_row
from slicerl.redaction import without_secrets
from slicerl.rundir.records import Record
from slicerl.worker.job import Job


def describe(found: Findings) -> str:
    """Describes the model, the batch and the first prompt, as far as they could be found out."""
    job = found.job
    if job is None:
        return ""
    size = f"{job.architecture.parameters:,} parameters"
    stops = ", ".join(map(str, job.stop_ids))
    lines = [f"Model {without_secrets(job.config.model.name)}: {size}, stop ids {stops}."]
    if training := found.problems.get("train"):
        held_out = len(found.problems.get("eval", ()))
        offset = found.course.offset if found.course else 0
        lines.append(_describe_batch(job, len(training), held_out, offset))
        lines += found.course.notes if found.course else []
        if job.teacher:
            lines.append(_describe_teacher(job, job.teacher))
        if not job.is_supervised:
            lines += _describe_staleness(job.config)
            if job.is_graded and found.env is not None and not has_pass_rate(job.config, found.env):
                lines.append(NO_PASS_RATE)
    if found.first_prompt is not None:
        what = "row" if job.is_supervised else "prompt"
        shown = {f"The first {what}": (found.first_prompt, found.first_prompt_tokens or [])}
        if rejected := _first_rejected(found):
            (chosen,) = shown.values()
            shown = {"The first pair's chosen side": chosen, "Its rejected side": rejected}
        for title, (text, ids) in shown.items():
            lines.append(f"{title}, as the model sees it ({len(ids)} tokens):")
            lines += [f"  | {line}" for line in text.split("\n")]
    return "\n".join(lines)


def _first_rejected(found: Findings) -> tuple[str, list[int]] | None:
    training = found.problems.get("train")
    return rejected_row(training[0], found.chat) if training and found.chat else None


def _describe_batch(job: Job, training: int, held_out: int, offset: int) -> str:
    sampling = job.config.sampling
    turns = f"up to {job.max_turns} replies of " if job.max_turns > 1 else ""
    epochs = (job.config.steps * sampling.prompts_per_step + offset) / training
    go = "goes" if job.config.steps == 1 else "go"
    passes = (
        f"{plural(job.config.steps, 'step')} {go} {epochs:.2f} times "
        f"through the {training:,} training problems; {held_out:,} more are held out."
    )
    if job.is_supervised:
        sampling_too = ", and samples and grades replies" if job.has_sampler else " alone"
        learned, scores = f"the replies of {plural(sampling.prompts_per_step, 'row')}", "loss"
        if job.config.learner.algorithm == "dpo":
            learned = f"from {plural(sampling.prompts_per_step, 'pair')}, with sides"
            scores = "loss, margin and accuracy"
        evaluation = f" An evaluation finds their {scores}{sampling_too}." if held_out else ""
        length = f"of up to {job.episode_tokens:,} tokens"
        return f"Each step learns {learned} {length}. {passes}{evaluation}"
    return (
        f"Each step takes {plural(sampling.prompts_per_step, 'problem')} and samples each "
        f"{sampling.group_size} times: {job.episodes_per_step} episodes of {turns}up to "
        f"{sampling.max_new_tokens} new tokens. {passes}"
    )


def _describe_teacher(job: Job, teacher: Job) -> str:
    rewards = "Rewards are only logged" if job.is_graded else "Replies are not graded"
    if job.config.env.reward_model:
        weight = job.config.env.reward_model_weight
        score = "Its score" if weight == 1 else f"Its score times {weight:g}"
        rewards = f"{score} is {"added to the task's" if job.has_own_reward else 'the'} reward"
    size = f"{teacher.architecture.parameters:,} parameters"
    name = without_secrets(teacher.config.model.name)
    return f"The {job.teacher_role} is {name}, with {size}. {rewards}."


def _describe_staleness(config: Config) -> list[str]:
    """Says why the run is off-policy and which flags would change that, or nothing if it is not."""
    replay = config.replay
    learner = config.learner
    reasons = []
    if lag := replay.max_lag + replay.reuse_age:
        reasons.append(f"a reply may come from weights up to {plural(lag, 'step')} old")
    if (updates := learner.updates_per_step * learner.minibatches) > 1:
        reasons.append(f"each batch makes {updates} updates")
    if not reasons:
        return []
    excess = {
        "--replay.max_lag 0": replay.max_lag,
        "--replay.reuse_age 0": replay.reuse_age,
        "--learner.updates_per_step 1": learner.updates_per_step - 1,
        "--learner.minibatches 1": learner.minibatches - 1,
    }
    flags = " ".join(flag for flag, amount in excess.items() if amount)
    goal = "textbook GRPO" if learner.algorithm == "grpo" else f"on-policy {learner.algorithm}"
    return [f"The run is off-policy: {', and '.join(reasons)}. For {goal}, add {flags}."]


def as_json(found: Findings) -> Record:
    """Returns what `slicerl check --json` prints."""
    rejected = _first_rejected(found)
    return {
        "ok": not found.errors,
        "errors": [str(error) for error in found.errors],
        "warnings": found.warnings,
        "problems": {split: len(problems) for split, problems in found.problems.items()},
        "stop_ids": list(found.job.stop_ids) if found.job else None,
        "prompt": found.first_prompt,
        "prompt_tokens": found.first_prompt_tokens,
        **({"rejected": rejected[0], "rejected_tokens": rejected[1]} if rejected else {}),
    }
