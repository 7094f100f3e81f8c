"""The training runs below a server's `run_dir`, and the `tinker://` paths of what they saved.

Each training client has an ordinary run directory. A path is a small file in it, which names the
step of one of its checkpoints.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from tinker import types

from slicerl import storage
from slicerl.checkpoints import store
from slicerl.errors import InputError
from slicerl.rundir.history import History
from slicerl.rundir.records import read_record_if_any, write_record
from slicerl.tinker.wire import parse

STATE, FOR_SAMPLER = "weights", "sampler_weights"
"""The two kinds of path. Both have the optimiser's state, since they share their checkpoints."""
_RUN_ID = re.compile(r"[\w-]{1,64}:(train|sample):\d{1,9}", re.ASCII)
_NAME = re.compile(r"\w[\w.=+-]{0,199}", re.ASCII)
_PATH = re.compile(rf"tinker://([^/]*)/({STATE}|{FOR_SAMPLER})/(.*)")


class RunStep(NamedTuple):
    """The weights that a training client had after so many steps."""

    run_id: str
    step: int


@dataclass(frozen=True)
class Saves:
    """Reads and writes the names in the run directories below `root`. Its methods block."""

    root: str

    def run_dir(self, run_id: str) -> str:
        if not _RUN_ID.fullmatch(run_id):
            raise InputError(f"{run_id!r:.100} is no id of this server.", "Use one that it gave.")
        return f"{self.root}/{run_id.replace(':', '-')}"

    def add_run(self, run_id: str, request: types.CreateModelRequest) -> None:
        write_record(self._request_url(run_id), {"request": request.model_dump(mode="json")})

    def run(self, run_id: str) -> types.CreateModelRequest:
        """Returns what a run's training client asked for."""
        record = read_record_if_any(self._request_url(run_id), needs=["request"])
        if record is None:
            raise InputError(
                f"{self.root} has no training run {run_id}.",
                "Start the server with the run_dir that it had then.",
            )
        return parse(types.CreateModelRequest, record["request"])

    def check_free(self, path: str) -> None:
        if storage.exists(self._url(path)):
            raise InputError(f"{path} exists.", "Choose another name, or delete it first.")

    def add(self, path: str, step: int, user_metadata: dict[str, str] | None) -> None:
        now = datetime.now(UTC).isoformat()
        write_record(self._url(path), {"step": step, "time": now, "user_metadata": user_metadata})

    def find(self, path: str) -> RunStep:
        run_id, _, _ = _parts(path)
        self.run(run_id)
        record = read_record_if_any(self._url(path), needs=["step"])
        if record is None:
            known = [saved.tinker_path for saved in self.listed(run_id)[:5]]
            remedy = f"Use one that this run saved, such as {', '.join(known) or 'none so far'}."
            raise InputError(f"Nothing is saved as {path}.", remedy)
        return RunStep(run_id, record["step"])

    def checkpoint(self, run_step: RunStep) -> store.Checkpoint:
        for checkpoint in self._checkpoints(run_step.run_id):
            if checkpoint.step == run_step.step:
                return checkpoint
        raise InputError(
            f"The weights of {run_step.run_id} after {run_step.step} steps are no longer kept.",
            "To use weights for long, name them with save_weights_for_sampler.",
        )

    def newest_step(self, run_id: str) -> int:
        return next((checkpoint.step for checkpoint in self._checkpoints(run_id)), 0)

    def listed(self, run_id: str) -> list[types.Checkpoint]:
        """Returns what a run has saved, newest first."""
        base_model = self.run(run_id).base_model
        found = []
        for kind, kind_name in ((STATE, "training"), (FOR_SAMPLER, "sampler")):
            for file in storage.names(f"{self.run_dir(run_id)}/tinker/{kind}"):
                name = file.removesuffix(".json")
                path = path_of(run_id, kind, name)
                fields = {"checkpoint_id": f"{kind}/{name}", "checkpoint_type": kind_name}
                fields |= {"tinker_path": path, "base_model": base_model}
                if record := read_record_if_any(self._url(path)):
                    found.append(parse(types.Checkpoint, record | fields))
        return sorted(found, key=lambda saved: saved.time, reverse=True)

    def remove(self, path: str) -> None:
        """Removes a path, and then the checkpoints that none names, but for the run's newest."""
        run_id = self.find(path).run_id
        storage.remove(self._url(path))
        named = {self.find(saved.tinker_path).step for saved in self.listed(run_id)}
        for checkpoint in self._checkpoints(run_id)[1:]:
            if checkpoint.step not in named:
                store.remove(checkpoint.folder)

    def _checkpoints(self, run_id: str) -> list[store.Checkpoint]:
        return store.kept(History.open(self.run_dir(run_id)))

    def _request_url(self, run_id: str) -> str:
        return f"{self.run_dir(run_id)}/tinker/client.json"

    def _url(self, path: str) -> str:
        run_id, kind, name = _parts(path)
        return f"{self.run_dir(run_id)}/tinker/{kind}/{name}.json"


def path_of(run_id: str, kind: str, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r:.100} cannot name saved weights.",
            "Use up to 200 letters, digits and _ . = + -, and begin with a letter or a digit.",
        )
    return f"tinker://{run_id}/{kind}/{name}"


def _parts(path: str) -> tuple[str, str, str]:
    if not (match := _PATH.fullmatch(path)):
        remedy = "Use the path that save_state or save_weights_for_sampler returned."
        raise InputError(f"{path!r:.200} is no path of saved weights.", remedy)
    run_id, kind, name = match.groups()
    path_of(run_id, kind, name)
    return run_id, kind, name
