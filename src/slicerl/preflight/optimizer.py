"""Checks that a resume's optimiser can go on from the state in the run's newest checkpoint."""

from slicerl import storage
from slicerl.checkpoints import store, tensors
from slicerl.checkpoints.basis import basis_of_start, compared_parts, start_of
from slicerl.errors import DamageError
from slicerl.rundir.history import History
from slicerl.rundir.records import Record
from slicerl.worker.job import Job


def check_optimizer_resumes(job: Job, basis: Record) -> None:
    """Raises InputError if the state is another optimiser's. Other arguments alone are fine."""
    run_dir = job.config.run_dir
    if not storage.exists(f"{run_dir}/run.json"):
        return
    history = History.open(run_dir)
    checkpoint = store.newest(history)
    if checkpoint is None:
        return
    start = start_of(history, checkpoint.step)
    stored = history.settings_of_start(start).get("learner.optimizer")
    is_built_in = stored is None and job.config.learner.optimizer is None
    if is_built_in or compared_parts(basis_of_start(history, start), basis).get("optimizer"):
        return
    try:
        saved = tensors.from_folder(checkpoint.folder, checkpoint.files).shapes()
    except DamageError:  # The run says so, and goes on from an older checkpoint.
        return
    # This imports JAX, so only a resume whose optimiser may have changed does it.
    from slicerl.learner.programs import optimizer_can_resume

    if not optimizer_can_resume(job, saved):
        raise checkpoint.other_optimizer_error()
