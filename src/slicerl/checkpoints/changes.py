"""Names what has changed in a run's training data and its mixture, lesson by lesson.

A fingerprint describes each lesson under `lessons`. One that a release stored does not.
"""

from slicerl.rundir.records import Record

COURSE = ("data", "content", "prompts_per_step")
"""The keys of a run's identity that `resume_with_changes` may change."""


def first_identity(run: Record) -> Record:
    """Returns the `data` and `prompts_per_step` that a run began with, given its run.json."""
    return run.get("first") or {name: run.get(name) for name in ("data", "prompts_per_step")}


def with_first(identity: Record, stored: Record | None) -> Record:
    """Returns an identity as it replaces the stored run.json, with what that began with."""
    first = first_identity(stored or identity)
    return identity if first == first_identity(identity) else identity | {"first": first}


def lessons_in(basis: Record) -> dict[str, Record]:
    return {lesson["name"]: lesson for lesson in basis.get("lessons", ())}


def lesson_changes(before: Record, after: Record) -> dict[str, list[str]]:
    """Says in detail how the parts `data` and `mixture` of two fingerprints differ."""
    old, new = lessons_in(before), lessons_in(after)
    if not (old and new):
        return {}
    data = [f"{_named(name)} was dropped" for name in old if name not in new]
    mixture = []
    for name, lesson in new.items():
        problems, weight = lesson["problems"], lesson["weight"]
        if name not in old:
            share = f" and the weight {weight:g}" if name else ""
            data.append(f"{_named(name)} was added, with {_counted(problems)}{share}")
            continue
        was = old[name]
        if was["content"] != lesson["content"]:
            owner = f" of the lesson {name}" if name else ""
            data.append(
                f"the training data{owner} has changed: it had {_counted(was['problems'])}, "
                f"and now has {problems:,}"
            )
        if was["weight"] != weight:
            mixture.append(
                f"the weight of the lesson {name} was {was['weight']:g}, and is now {weight:g}"
            )
        if was["conditions"] != lesson["conditions"]:
            mixture.append(f"`after` or `top_reward` of the lesson {name} has changed")
    if before["is_adaptive"] != after["is_adaptive"]:
        mixture.append(f"the mixture is {'now' if after['is_adaptive'] else 'no longer'} adaptive")
    return {"mixture": mixture} | ({"data": data, "train_rows": []} if data else {})


def _named(lesson: str) -> str:
    return f"the lesson {lesson}" if lesson else "the task without lessons"


def _counted(problems: int) -> str:
    return f"{problems:,} problem{'s' * (problems != 1)}"
