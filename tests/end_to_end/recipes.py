"""The settings and rows of tiny runs of sft and distill."""

import json

from tests import runs
from tests.reference import updates

HELD_OUT = [{"role": "user", "content": "count!"}, {"role": "assistant", "content": "1, 2, 3"}]


def on_conversations(model, folder, **changes):
    folder.mkdir(exist_ok=True)
    for name, rows in {"train": updates.conversations(), "eval": [HELD_OUT]}.items():
        lines = [json.dumps({"messages": messages}) for messages in rows]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return {
        "run_dir": str(folder / "run"),
        "steps": 4,
        "model.name": model,
        "env.train": str(folder / "train.jsonl"),
        "env.eval": str(folder / "eval.jsonl"),
        "env.prompt_field": "messages",
        "env.answer_field": None,
        "sampling.max_episode_tokens": 64,
        "sampling.temperature": 0.5,
        "learner.algorithm": "sft",
        "learner.learning_rate": 0.01,
        "learner.microbatch_tokens": 128,
        "cluster.mode": "debug",
    } | {name.replace("__", "."): value for name, value in changes.items()}


def with_no_grader(model, teacher, folder, **changes):
    given = runs.values(
        model, folder, learner__algorithm="distill", teacher__name=teacher, **changes
    )
    del given["env.grader"]
    for name, rows in {"train": runs.QUESTIONS[:10], "eval": runs.QUESTIONS[10:]}.items():
        lines = [json.dumps({"question": row["question"]}) for row in rows]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return given
