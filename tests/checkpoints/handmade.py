"""Run directories with a checkpoint of given tensors, which no training has made."""

import json
from pathlib import Path

from slicerl.checkpoints import tensors
from slicerl.checkpoints.journal import Journal
from slicerl.checkpoints.resume import identity
from slicerl.rundir.claim import Claim
from slicerl.rundir.history import checkpoint_folder
from slicerl.types import Piece, Version
from slicerl.weights import pieces
from tests import engines, runs


def run_with(model, trained, folder, **values):
    """Returns a run of `model` whose checkpoint, after three steps, holds these tensors."""
    run_dir = f"{folder}/run"
    job = engines.make_job(model, {"run_dir": run_dir, **values})
    with Claim(run_dir) as claim:
        Journal(job, claim, identity(job, []))
    (marker,) = runs.ROOT.glob("tests/stored/format-1/run/checkpoints/*/checkpoint.json")
    place = checkpoint_folder(run_dir, Version(incarnation=1, step=3))
    whole = [(Piece(name, pieces.whole(array.shape)), array) for name, array in trained.items()]
    files = tensors.to_folder(whole, place, "host")
    record = json.loads(marker.read_text()) | {"files": files}
    Path(place, marker.name).write_text(json.dumps(record))
    return run_dir
