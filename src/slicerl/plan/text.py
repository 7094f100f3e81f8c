"""A plan, for people to read."""

from slicerl.plan.planner import Plan, WorkerPlan


def as_text(plan: Plan) -> str:
    job, learner, rollout = plan.job, plan.learner, plan.rollout
    billions = job.architecture.parameters / 1e9
    lines = [
        f"{job.source.name}: {billions:.3g} billion parameters, sequences of up to {job.episode_tokens:,} tokens"
    ]
    if learner:
        microbatch = "{microbatch_rows:,} x {microbatch_tokens:,} tokens".format(**learner.sizes)
        slices = job.config.cluster.learner_slices
        lines += _worker(
            "Learner" + (f" ({slices} slices)" if slices > 1 else ""),
            learner,
            {"microbatch": microbatch},
        )
    else:
        lines += ["", "Learner: not planned, since cluster.learner_slice is null"]
    if rollout:
        slots = "{slots:,} of {slot_tokens:,} tokens, which share {prompts:,} prompts of {prompt_tokens:,}"
        lines += _worker("Each rollout worker", rollout, {"slots": slots.format(**rollout.sizes)})
    else:
        lines += ["", "Rollout workers: not planned, since cluster.rollout_slice is null"]
    lines += [
        "",
        "Speeds are upper bounds, calculated from the chips' peak rates for prompts and replies of full length.",
        "They are not measurements, and a real run is slower.",
    ]
    return "\n".join(lines + _balance(plan))


def _worker(title: str, worker: WorkerPlan, sizes: dict[str, str]) -> list[str]:
    needs = f"{'' if worker.compiled else 'more than '}{worker.gib_per_chip:.2f}"
    facts = {
        "mesh": " x ".join(f"{axis} {size}" for axis, size in worker.mesh.items()),
        **sizes,
        "kernels": ", ".join(worker.kernels) or "none",
        "upper bound": f"{worker.tokens_per_second_bound:,} sampled tokens/s",
    }
    return [
        "",
        f"{title} on {worker.slice}: {'fits' if worker.fits else 'DOES NOT FIT'}",
        f"  {'memory per chip':<22}{needs} of {worker.gib_available:.2f} GiB",
        *(f"    {name:<20}{gib:.2f}" for name, gib in worker.gib_parts.items()),
        *(f"  {name:<22}{fact}" for name, fact in facts.items()),
    ]


def _balance(plan: Plan) -> list[str]:
    workers, config = plan.balanced_rollout_workers, plan.job.config
    if workers is None or plan.rollout is None:
        return []
    lines = [
        f"At the bounds, the balanced cluster.rollout_workers is {workers}. It is {config.cluster.rollout_workers}."
    ]
    slots = workers * plan.rollout.sizes["slots"]
    in_flight = (
        (config.replay.max_lag + 1) * config.sampling.prompts_per_step * config.sampling.group_size
    )
    if in_flight < slots:
        lines.append(
            f"So many have {slots:,} slots, but only {in_flight:,} sequences can be under way at once. "
            "To fill them, raise sampling.prompts_per_step or replay.max_lag."
        )
    return lines
