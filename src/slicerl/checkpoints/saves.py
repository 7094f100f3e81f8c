"""Finds the checkpoint that a `Trainer` is asked to load, in its own run or in another."""

import numbers

from slicerl.checkpoints import store
from slicerl.checkpoints.basis import start_of
from slicerl.checkpoints.manager import NAMES
from slicerl.checkpoints.resume import other_weights
from slicerl.checkpoints.store import Checkpoint
from slicerl.checkpoints.tensors import FileChecker
from slicerl.errors import InputError
from slicerl.rundir.history import History

INITIAL = "initial"
"""The name of the weights that a run began with."""
_LONGEST_NAME = 200


def check_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME or name == INITIAL:
        raise InputError(
            f"A save cannot have the name {name!r:.60}.",
            f"Give a text of up to {_LONGEST_NAME} characters, other than {INITIAL!r}.",
        )


def named(history: History) -> dict[str, int]:
    """Returns the step of each named save. A name that was given twice is the later one's."""
    oldest_first = reversed(store.kept(history))
    return {name: one.step for one in oldest_first for name in one.state.get(NAMES, ())}


def find(
    own: History,
    save: object,
    run_dir: str | None,
    checker: FileChecker | None,
    *,
    with_optimizer: bool,
) -> Checkpoint | None:
    """Returns a sound checkpoint that the run `own` can load, or None for its initial weights."""
    history = History.open(run_dir) if run_dir else own
    if difference := other_weights(history, own.run):
        cause = f"The run in {history.run_dir} was started with {difference}."
        raise InputError(cause, "Open the trainer with the same, or give that run as model.name.")
    if save == INITIAL:
        return None
    names = named(history)
    step = names.get(save) if isinstance(save, str) else save
    if not isinstance(step, numbers.Integral):
        options = ", ".join(map(repr, [*list(names)[-10:], INITIAL]))
        cause = f"{history.run_dir} has no save {save!r:.60}."
        raise InputError(cause, f"Give a number of steps, or one of {options}.")
    checkpoint = store.choose(history, int(step), form="{}")
    starts = (history, start_of(history, checkpoint.step)), (own, max(own.starts))
    theirs, ours = (run.settings_of_start(start).get("learner.optimizer") for run, start in starts)
    if with_optimizer and theirs != ours:
        cause = f"The checkpoint {checkpoint.folder} holds the state of another optimiser."
        raise InputError(cause, "Load it with optimizer=False.")
    if not store.read_back(checkpoint, checker):
        raise InputError(f"The weights in {checkpoint.folder} are not finite.", "Load others.")
    return checkpoint
