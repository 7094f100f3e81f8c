"""What a check found, for a person and for a program."""

from slicerl.monitor.text import counted
from slicerl.preflight.check import Findings
from slicerl.rundir.records import Record


def describe(found: Findings) -> str:
    """As much as could be found out: the model, the batch in plain words, and the first prompt."""
    if found.job is None:
        return ""
    job, config, sampling = found.job, found.job.config, found.job.config.sampling
    stops = ", ".join(map(str, job.stop_ids))
    lines = [
        f"Model {config.model.name}: {job.architecture.parameters:,} parameters, stop ids {stops}."
    ]
    if count := len(found.problems.get("train", ())):
        episodes = sampling.prompts_per_step * sampling.group_size
        turns = f"up to {job.max_turns} replies of " if job.max_turns > 1 else ""
        lines.append(
            f"Each step takes {counted(sampling.prompts_per_step, 'problem')} and samples each {sampling.group_size} "
            f"times: {episodes} episodes of {turns}up to {sampling.max_new_tokens} new tokens. {config.steps} steps go "
            f"{config.steps * sampling.prompts_per_step / count:.2f} times through the {count:,} training problems; "
            f"{len(found.problems.get('eval', ())):,} more are held out."
        )
    if found.first_prompt is not None:
        lines.append(
            f"The first prompt, as the model sees it ({len(found.first_prompt_tokens or ())} tokens):"
        )
        lines += [f"  | {line}" for line in found.first_prompt.split("\n")]
    return "\n".join(lines)


def as_json(found: Findings) -> Record:
    return {
        "ok": not found.errors,
        "errors": [str(error) for error in found.errors],
        "warnings": found.warnings,
        "problems": {split: len(problems) for split, problems in found.problems.items()},
        "stop_ids": list(found.job.stop_ids) if found.job else None,
        "prompt": found.first_prompt,
        "prompt_tokens": found.first_prompt_tokens,
    }
