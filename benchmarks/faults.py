"""Kills, freezes and removes parts of live runs on pretend slices, then audits what each run left behind.

python -m benchmarks.faults --seed 0
"""

import argparse
import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from slicerl.replay.schedule import Schedule
from slicerl.rundir.history import History
from slicerl.types import Problem
from tests import tiny
from tests.cluster.pretend import PretendCluster, pretend_cluster, wait_for

EXPERIMENT = Path(__file__).with_name("faults_experiment.py")
PROBLEMS, PROMPTS, SAMPLES, MAX_LAG = 50, 2, 8, 2
ACTORS = {
    "learner host": ("slicerl/learner/", "/host-"),
    "rollout host": ("slicerl/rollout-", "/host-"),
    "controller": ("slicerl/rollout-", "/controller"),
    "buffer": ("slicerl/buffer", ""),
}


class Fault(NamedTuple):
    action: str
    """kill, freeze, or remove (the target's whole node)."""
    target: str
    during: str | None = None

    @property
    def rolls_back(self) -> bool:
        return self.target in ("learner host", "buffer") or self[:2] == ("kill", "driver")

    def __str__(self) -> str:
        return f"{self.action} {self.target}" + (f" during {self.during}" if self.during else "")


KINDS = (
    *(Fault(action, target) for action in ("kill", "freeze") for target in (*ACTORS, "driver")),
    Fault("remove", "learner host"),
    Fault("remove", "rollout host"),
    Fault("kill", "learner host", "save"),
    Fault("kill", "learner host", "fetch"),
    Fault("kill", "rollout host", "fetch"),
    Fault("kill", "buffer", "upload"),
)


class Trial:
    """One run on a cluster that has a slice of each type, and a spare for each node that is to be removed."""

    def __init__(
        self,
        pod: PretendCluster,
        folder: Path,
        types: dict[str, str],
        watchdog: float,
        seed: str,
        overlap: bool = False,
    ) -> None:
        """With `overlap`, a fault does not wait for the recovery from the one before."""
        self._overlap = overlap
        self._pod, self._folder, self._types, self._watchdog = pod, folder, types, watchdog
        self._random = random.Random(seed)
        self._signals, self._run_dir = folder / "signals", folder / "run"
        self._frozen: list[int] = []
        self._signals.mkdir()
        tiny.make_model(folder / "model")

    @property
    def log(self) -> str:
        return (self._folder / "driver.log").read_text()

    def run(
        self,
        faults: Sequence[Fault],
        report: Callable[[Fault, float | None], None],
        seconds: float = math.inf,
    ) -> History:
        """After `seconds` the faults that remain are left out."""
        # Enough that the run outlasts its faults.
        self._steps = 4 + sum(5 if fault.rolls_back or self._overlap else 7 for fault in faults)
        deadline = time.monotonic() + seconds
        (self._signals / "slow").touch()
        self._submit()
        try:
            self._wait(self._history_so_far, "the first step")
            for fault in faults:
                report(fault, self._inject(fault))
                if time.monotonic() > deadline:
                    break
            (self._signals / "slow").unlink()
            assert self._driver.wait(180) == 0, "The run failed."
        except BaseException:
            print(self.log, file=sys.stderr)
            raise
        finally:
            self._driver.kill()
        wait_for(
            lambda: not self._pod.groups() and not self._pod.actors(), "the slices to be released"
        )
        wait_for(
            lambda: "frozen" not in map(_state, self._frozen), "the frozen processes to be killed"
        )
        history = History.open(str(self._run_dir))
        audit(history, self._steps)
        return history

    def _submit(self) -> None:
        flags = [
            f"--run_dir={self._run_dir}",
            f"--model.name={self._folder / 'model'}",
            f"--steps={self._steps}",
        ]
        flags += [f"--cluster.{role}_slice={kind}" for role, kind in self._types.items()]
        with (self._folder / "driver.log").open("a") as log:
            self._driver = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    EXPERIMENT,
                    *flags,
                    f"--cluster.watchdog_seconds={self._watchdog}",
                ],
                env=os.environ | {"FAULT_SIGNALS": str(self._signals)},
                stdout=log,
                stderr=log,
            )

    def _inject(self, fault: Fault) -> float | None:
        """Returns the seconds until a step is trained that needed the recovery, unless faults overlap."""
        time.sleep(self._random.uniform(0, 4 if self._overlap else 2))
        pid, node = self._aim(fault)
        began, last = time.time(), None if self._overlap else self._history_so_far()[-1]
        if fault.action == "remove":
            self._pod.remove_host(*node)
        elif fault.action == "kill":
            os.kill(pid, signal.SIGKILL)
        else:
            self._frozen.append(pid)
            os.kill(pid, signal.SIGSTOP)

        if fault.target == "driver" and fault.action == "kill":
            self._driver.wait()
            self._submit()
        elif fault.target == "driver":
            time.sleep(
                self._watchdog + 2
            )  # Nothing watches the driver. When it wakes it must blame nobody.
            began = time.time()
            os.kill(pid, signal.SIGCONT)
        if last is None:
            return None

        def resumed() -> list[float]:
            # With no rollback the buffer may hold the groups of a few more steps, and one more may have been under way.
            return [
                step["time"]
                for step in self._history_so_far()
                if (
                    step["incarnation"] > last["incarnation"]
                    if fault.rolls_back
                    else step["step"] > last["step"] + MAX_LAG + 1
                )
            ]

        return self._wait(resumed, f"training to go on after: {fault}")[0] - began

    def _aim(self, fault: Fault) -> tuple[int, Any]:
        held = None
        if fault.during:
            (self._signals / f"await-{fault.during}").touch()
            (reached,) = self._wait(
                lambda: list(self._signals.glob("reached-*")), f"a {fault.during}"
            )
            held = int(reached.name.removeprefix("reached-"))
            reached.unlink()
        if fault.target == "driver":
            return self._driver.pid, None
        start, middle = ACTORS[fault.target]

        def unharmed() -> list[tuple[int, Any]]:
            actors = sorted(self._pod.actors().items())
            places = [place for name, place in actors if name.startswith(start) and middle in name]
            return [
                (pid, node)
                for pid, node in places
                if _state(pid) == "running" and (node or fault.target == "buffer")
            ]

        found = self._wait(unharmed, f"a {fault.target}")
        return next((place for place in found if place[0] == held), self._random.choice(found))

    def _history_so_far(self) -> list[dict[str, Any]]:
        return (
            History.open(str(self._run_dir)).steps()
            if (self._run_dir / "run.json").exists()
            else []
        )

    def _wait(self, find: Callable[[], Any], what: str) -> Any:
        def found() -> Any:
            assert self._driver.poll() is None, f"The run ended before {what}."
            return find()

        return wait_for(found, what)


def _state(pid: int) -> str:
    with contextlib.suppress(psutil.NoSuchProcess):
        return {psutil.STATUS_STOPPED: "frozen", psutil.STATUS_ZOMBIE: "gone"}.get(
            psutil.Process(pid).status(), "running"
        )
    return "gone"


def audit(history: History, steps: int) -> None:
    """Every ticket once, with its own problem, within the lag, and sampled from the weights that survived."""
    schedule = Schedule(None, [Problem(str(n), []) for n in range(PROBLEMS)], 0, PROMPTS)
    tickets = [ticket for step in range(steps) for ticket in schedule.tickets(step)]
    rows = list(history.rollouts())
    expected = [
        (t.step, t.index, t.problem.id, sample) for t in tickets for sample in range(SAMPLES)
    ]
    assert [(row["step"], row["index"], row["problem"], row["sample"]) for row in rows] == expected
    for row in rows:
        lags = {
            row["step"] - version
            for version, mark in zip(row["versions"], row["sampled"], strict=True)
            if mark
        }
        assert lags and lags <= set(range(MAX_LAG + 1)), (
            f"Step {row['step']} has tokens with the lags {lags}."
        )
    assert [step["step"] for step in history.steps()] == list(range(steps))
    for step in history.steps():
        assert step["mismatch_by_lag"].get("0", 0) < 1e-8, (
            f"Step {step['step']} was sampled from other weights."
        )


def _run_on_new_cluster(first: int, faults: Sequence[Fault], arguments: argparse.Namespace) -> int:
    """Returns how many of the faults it injected."""
    injected: list[Fault] = []

    def report(fault: Fault, seconds: float | None) -> None:
        line = {
            "number": first + len(injected),
            "fault": str(fault),
            "seconds_to_resume": seconds and round(seconds, 1),
        }
        print(json.dumps(line), flush=True)
        injected.append(fault)

    hosts = {"learner": arguments.learner_hosts, "rollout": arguments.rollout_hosts}
    types = {
        "learner": f"v5litepod-{hosts['learner'] ** 2}",
        "rollout": f"v6e-{hosts['rollout'] ** 2}",
    }
    with pretend_cluster() as pod, tempfile.TemporaryDirectory() as folder:
        for role, kind in types.items():
            for number in range(1 + faults.count(Fault("remove", f"{role} host"))):
                pod.add_slice(f"{role}-{number}", kind, hosts[role])
        trial = Trial(
            pod,
            Path(folder),
            types,
            arguments.watchdog,
            f"{arguments.seed}/{first}",
            arguments.overlap,
        )
        history = trial.run(faults, report, arguments.run_seconds)
        print(trial.log, file=sys.stderr)
        losses = {
            "restarts": len(history.starts) - 1,
            "rollout_workers_replaced": len(history.failures()),
        }
        print(json.dumps({"audit": "passed", "steps": len(history.steps()), **losses}), flush=True)
    return len(injected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add(
        "--rounds",
        type=int,
        default=2,
        help=f"how often each of the {len(KINDS)} kinds of fault is injected",
    )
    add("--fault", action="append", choices=[str(kind) for kind in KINDS], help="inject just these")
    add("--first", type=int, default=0, help="the number of the fault to begin with")
    add("--runs", type=int, help="stop after this many runs")
    add("--per-run", type=int, default=8, help="most faults in one run")
    add(
        "--run-seconds",
        type=float,
        default=math.inf,
        help="a run that is this old gets no further fault",
    )
    add(
        "--overlap", action="store_true", help="let faults fall into the recovery from earlier ones"
    )
    add("--learner-hosts", type=int, choices=(1, 2), default=2)
    add("--rollout-hosts", type=int, choices=(1, 2), default=2)
    add("--watchdog", type=float, default=4, help="cluster.watchdog_seconds")
    arguments = parser.parse_args()

    faults = list(KINDS) * arguments.rounds
    random.Random(arguments.seed).shuffle(faults)
    if arguments.fault:
        faults = [kind for name in arguments.fault for kind in KINDS if str(kind) == name]
    first = arguments.first
    for _ in range(arguments.runs or len(faults)):
        if first < len(faults):
            first += _run_on_new_cluster(
                first, faults[first : first + arguments.per_run], arguments
            )


if __name__ == "__main__":
    main()
