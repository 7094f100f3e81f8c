"""Kills, freezes and removes parts of live runs on pretend slices, and audits what they stored.

python -m benchmarks.faults --seed 0
"""

import argparse
import contextlib
import fnmatch
import itertools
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
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.faults_experiment import PROBLEMS
from slicerl.replay.schedule import Schedule
from slicerl.rundir.history import History
from slicerl.rundir.records import Record
from slicerl.types import Problem
from tests import tiny
from tests.cluster.pretend import Actor, PretendCluster, pretend_cluster, wait_for

EXPERIMENT = (sys.executable, "-u", str(Path(__file__).with_name("faults_experiment.py")))
ACTORS = {
    "learner host": "slicerl/learner/*/host-*",
    "rollout host": "slicerl/rollout-*/host-*",
    "controller": "slicerl/rollout-*/controller",
    "buffer": "slicerl/buffer",
}


class Fault(NamedTuple):
    action: str
    """kill, freeze, or remove (the target's whole node)."""
    target: str
    during: str | None = None

    @property
    def rolls_back(self) -> bool:
        if self.target == "driver":
            return self.action == "kill"
        return self.target in ("learner host", "buffer")

    def __str__(self) -> str:
        return f"{self.action} {self.target}" + (f" during {self.during}" if self.during else "")


KINDS = (
    *(Fault("kill", target) for target in (*ACTORS, "driver")),
    *(Fault("freeze", target) for target in (*ACTORS, "driver")),
    Fault("remove", "learner host"),
    Fault("remove", "rollout host"),
    *(Fault("kill", target, "save") for target in ("learner host", "buffer", "driver")),
    Fault("kill", "learner host", "read-back"),
    Fault("freeze", "learner host", "save"),
    Fault("remove", "learner host", "save"),
    Fault("kill", "learner host", "fetch"),
    Fault("kill", "rollout host", "fetch"),
    Fault("kill", "buffer", "upload"),
)


@dataclass
class Trial:
    """One run with injected faults. The cluster needs a spare for each node that is removed."""

    pod: PretendCluster
    folder: Path
    settings: dict[str, object]
    """They name the slices, `steps` and `cluster.watchdog_seconds`."""
    seed: str
    overlap: bool = False
    """Whether a fault may fall into the recovery from the one before."""
    command: Sequence[str] = EXPERIMENT
    family: str = "llama"

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._signals = self.folder / "signals"
        self._run_dir = self.folder / "run"
        self._frozen: list[int] = []
        self._signals.mkdir()
        tiny.make_model(self.folder / "model", self.family)

    @property
    def log(self) -> str:
        return (self.folder / "driver.log").read_text()

    def run(
        self,
        faults: Sequence[Fault],
        report: Callable[[Fault, float | None], None],
        seconds: float = math.inf,
    ) -> History:
        """Runs to the end while it injects the faults. It injects none after `seconds`."""
        deadline = time.monotonic() + seconds
        (self._signals / "slow").touch()
        self._submit()
        try:
            self._wait(self._steps_so_far, "the first step")
            for fault in faults:
                report(fault, self._inject(fault))
                if time.monotonic() > deadline:
                    break
            (self._signals / "slow").unlink()
            assert self._driver.wait(400) == 0, "The run failed."
        except BaseException:
            print(self.log, file=sys.stderr)
            raise
        finally:
            self._driver.kill()
        wait_for(lambda: not self.pod.groups() and not self.pod.actors(), "the slices to be free")
        wait_for(lambda: "frozen" not in map(_state, self._frozen), "frozen processes to be killed")
        history = History.open(str(self._run_dir))
        audit(history)
        return history

    def _submit(self) -> None:
        places = {"run_dir": self._run_dir, "model.name": self.folder / "model"}
        flags = [f"--{name}={value}" for name, value in (places | self.settings).items()]
        with (self.folder / "driver.log").open("a") as log:
            self._driver = subprocess.Popen(
                [*self.command, *flags],
                env=os.environ | {"FAULT_SIGNALS": str(self._signals)},
                stdout=log,
                stderr=log,
            )

    def _inject(self, fault: Fault) -> float | None:
        """Returns the seconds until a step that needed the recovery, unless faults overlap."""
        time.sleep(self._random.uniform(0, 4 if self.overlap else 2))
        victim = self._aim(fault)
        last = None if self.overlap else self._steps_so_far()[-1]
        began = time.time()
        if fault.action == "remove":
            self.pod.remove_host(*victim.host)
        elif fault.action == "kill":
            os.kill(victim.pid, signal.SIGKILL)
        else:
            self._frozen.append(victim.pid)
            os.kill(victim.pid, signal.SIGSTOP)

        if fault.target == "driver" and fault.action == "kill":
            self._driver.wait()
            self._submit()
        elif fault.target == "driver":
            # Nothing watches the driver. When it wakes it must blame nobody.
            time.sleep(self.settings["cluster.watchdog_seconds"] + 2)
            began = time.time()
            os.kill(victim.pid, signal.SIGCONT)
        if last is None:
            return None

        def needed_the_recovery(step: Record) -> bool:
            if fault.rolls_back:
                return step["incarnation"] > last["incarnation"]
            # The buffer may hold the groups of a few more steps, and one may be under way.
            return step["step"] > last["step"] + max_lag + 1

        max_lag = _config(History.open(str(self._run_dir)))["replay"]["max_lag"]
        first = self._wait(
            lambda: next(filter(needed_the_recovery, self._steps_so_far()), None),
            f"training to go on after: {fault}",
        )
        return first["time"] - began

    def _aim(self, fault: Fault) -> Actor:
        held = self._hold(fault.during) if fault.during else None
        if fault.target == "driver":
            return Actor(self._driver.pid, None)

        def unharmed() -> list[Actor]:
            actors = self.pod.actors()
            found = []
            for name in sorted(fnmatch.filter(actors, ACTORS[fault.target])):
                is_placed = actors[name].host or fault.target == "buffer"
                if is_placed and _state(actors[name].pid) == "running":
                    found.append(actors[name])
            return found

        found = self._wait(unharmed, f"a {fault.target}")
        return next((actor for actor in found if actor.pid == held), self._random.choice(found))

    def _hold(self, moment: str) -> int:
        """Returns the id of the next process to reach that moment, where it waits a little."""
        (self._signals / f"await-{moment}").touch()
        (reached,) = self._wait(lambda: list(self._signals.glob("reached-*")), f"a {moment}")
        reached.unlink()
        return int(reached.name.removeprefix("reached-"))

    def _steps_so_far(self) -> list[Record]:
        if not (self._run_dir / "run.json").exists():
            return []
        return History.open(str(self._run_dir)).steps()

    def _wait[T](self, find: Callable[[], T], what: str) -> T:
        def found() -> T:
            assert self._driver.poll() is None, f"The run ended before {what}."
            return find()

        return wait_for(found, what)


def _state(pid: int) -> str:
    states = {psutil.STATUS_STOPPED: "frozen", psutil.STATUS_ZOMBIE: "gone"}
    with contextlib.suppress(psutil.NoSuchProcess):
        return states.get(psutil.Process(pid).status(), "running")
    return "gone"


def _config(history: History) -> Record:
    return history.starts[min(history.starts)]["config"]


def audit(history: History) -> None:
    """Checks that each ticket was trained once, within the lag, from surviving weights."""
    config = _config(history)
    sampling = config["sampling"]
    problems = [Problem(str(number), []) for number in range(PROBLEMS)]
    schedule = Schedule(None, problems, config["seed"], sampling["prompts_per_step"])
    expected = []
    for step in range(config["steps"]):
        for ticket in schedule.tickets(step):
            for sample in range(sampling["group_size"]):
                expected.append((step, ticket.index, ticket.problem.id, sample))
    rows = list(history.rollouts())
    assert [(row["step"], row["index"], row["problem"], row["sample"]) for row in rows] == expected

    allowed = set(range(config["replay"]["max_lag"] + 1))
    for row in rows:
        versions = itertools.compress(row["versions"], row["sampled"])
        lags = {row["step"] - version for version in versions}
        assert lags and lags <= allowed, f"Step {row['step']} has tokens with the lags {lags}."
    assert [step["step"] for step in history.steps()] == list(range(config["steps"]))
    for step in history.steps():
        mismatch = step["mismatch_by_lag"].get("0", 0)
        assert mismatch < 1e-8, f"Step {step['step']} was sampled from other weights."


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

    settings = {
        # Enough that the run outlasts its faults.
        "steps": 4 + sum(5 if fault.rolls_back or arguments.overlap else 7 for fault in faults),
        "cluster.watchdog_seconds": arguments.watchdog,
    }
    with pretend_cluster() as pod, tempfile.TemporaryDirectory() as folder:
        for role, generation, hosts in (
            ("learner", "v5litepod", arguments.learner_hosts),
            ("rollout", "v6e", arguments.rollout_hosts),
        ):
            kind = settings[f"cluster.{role}_slice"] = f"{generation}-{hosts**2}"
            removals = sum(fault[:2] == ("remove", f"{role} host") for fault in faults)
            for number in range(1 + removals):
                pod.add_slice(f"{role}-{number}", kind, hosts)
        seed = f"{arguments.seed}/{first}"
        trial = Trial(pod, Path(folder), settings, seed, arguments.overlap, family=arguments.family)
        history = trial.run(faults, report, arguments.run_seconds)
        print(trial.log, file=sys.stderr)
        result = {
            "audit": "passed",
            "steps": len(history.steps()),
            "restarts": len(history.starts) - 1,
            "rollout_workers_replaced": len(history.failures()),
        }
        print(json.dumps(result), flush=True)
    return len(injected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add(
        "--rounds",
        type=int,
        default=5,
        help=f"how often each of the {len(KINDS)} kinds of fault is injected",
    )
    kinds = {str(kind): kind for kind in KINDS}
    add("--fault", action="append", choices=list(kinds), help="inject just these")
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
    add("--family", default="granitemoe", help="of the tiny model. With experts, routing is kept")
    add("--learner-hosts", type=int, choices=(1, 2), default=2)
    add("--rollout-hosts", type=int, choices=(1, 2), default=2)
    add("--watchdog", type=float, default=4, help="cluster.watchdog_seconds")
    arguments = parser.parse_args()

    faults = list(KINDS) * arguments.rounds
    random.Random(arguments.seed).shuffle(faults)
    if arguments.fault:
        faults = [kinds[name] for name in arguments.fault]
    first = arguments.first
    for _ in range(arguments.runs or len(faults)):
        if first < len(faults):
            first += _run_on_new_cluster(
                first, faults[first : first + arguments.per_run], arguments
            )


if __name__ == "__main__":
    main()
