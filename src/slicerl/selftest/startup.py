"""The self-test with which an engine starts, which decides what kernels it runs.

A kernel that fails with tuned blocks is tried with its usual ones, and then gives way to the plain
kernel. Each host tests one of its own chips, and a kernel that fails on any host fails on all.
"""

import logging

from slicerl.devices.hardware import GIB
from slicerl.devices.mesh import describe
from slicerl.errors import InputError
from slicerl.kernels.interface import Kernels
from slicerl.selftest import records
from slicerl.selftest.blocks import PLAIN, USUAL, Choices, labels, with_choices
from slicerl.selftest.suite import Suite
from slicerl.selftest.trial import Finding

_SPARE_MEMORY = 0.1
"""The part of a chip's memory that every engine's sizes leave free."""
_REPORT_IT = "Please report it, with the output of `slicerl selftest` for this experiment."

log = logging.getLogger(__name__)


def is_due(kernels: Kernels) -> bool:
    """Returns whether these kernels run on hardware of their own, which no other test covers."""
    return kernels.name in ("gpu", "tpu") and not kernels.interpret


def trusted(suite: Suite) -> Kernels:
    """Returns the kernels that an engine should run. Raises InputError if some has no stand-in.

    Every host of the mesh must call it.
    """
    if not is_due(suite.kernels):
        return suite.kernels
    of_run = records.choices_of_run(suite)
    choices = first_hosts(suite, of_run or records.fastest(suite))
    in_doubt = suite.names if suite.job.config.cluster.self_test else []
    problems: dict[str, str] = {}
    for name in suite.names:
        if choices[name] == PLAIN:
            problems[name] = "failed earlier in this repeatable run"
            log.warning("The kernel %s %s, which keeps the plain one.", name, problems[name])
    while in_doubt:
        failures = _failures(suite, choices, in_doubt)
        for name, finding in failures.items():
            problem = _problem(finding)
            if choices[name] == PLAIN:
                cause = f"{problems[name]}. The plain kernel fails too: it {problem}"
                raise _stop(suite, name, cause, "Try other chips, or model.dtype: float32.")
            problems[name] = problem
            choices[name] = _next_choice(suite, name, choices[name], finding)
        in_doubt = list(failures)
    if choices != of_run:
        records.keep_choices_of_run(suite, choices)
    return with_choices(suite.kernels, choices)


def first_hosts(suite: Suite, choices: Choices) -> dict[str, str]:
    """Returns the first host's choices on every host, so that all compile the same programs."""
    known = {name: labels(suite.kernels, name) for name in choices}
    first, *_ = suite.from_all_hosts([known[name].index(choices[name]) for name in choices])
    return {name: known[name][index] for name, index in zip(choices, first, strict=True)}


def _failures(suite: Suite, choices: Choices, names: list[str]) -> dict[str, Finding | None]:
    """Tests what has not passed yet. A kernel that fails only on another host has no finding."""
    passed = records.passed(suite, {name: choices[name] for name in names})
    untested = {name: choices[name] for name in names if name not in passed}
    if untested:
        chip = suite.chip.device_kind
        log.info("Testing the %s's kernels on %s: %s.", suite.role, chip, ", ".join(untested))
    failed: dict[str, Finding] = {}
    for trial in suite.trials(with_choices(suite.kernels, choices), untested):
        finding, name = trial.finding(), trial.case.kernel
        if not finding.ok:
            failed.setdefault(name, finding)
        if finding.own.unchecked:
            log.warning("The kernel %s %s. It is used all the same.", name, _problem(finding))
        if not finding.ok or finding.own.unchecked:
            untested.pop(name, None)
    has_failed = suite.from_all_hosts([name in failed for name in names]).any(0)
    failures = {name: failed.get(name) for name, bad in zip(names, has_failed, strict=True) if bad}
    # The hosts share records, so one host's pass must not spare another's chip the test.
    records.keep_passes(suite, {name: untested[name] for name in untested if name not in failures})
    return failures


def _next_choice(suite: Suite, name: str, failed: str, finding: Finding | None) -> str:
    """Says what takes a failed kernel's place, and returns that."""
    problem = _problem(finding)
    if failed != USUAL:
        if finding:
            log.warning(
                "With %s, the kernel %s %s. It gets its usual blocks.", failed, name, problem
            )
        return USUAL
    needed = max(case.plain_bytes for case in suite.cases_of(name))
    memory = describe([suite.chip]).memory
    if memory and needed > _SPARE_MEMORY * memory:
        cause = (
            f"{problem}. The plain kernel would need about {needed / GIB:.1f} GiB of each chip, "
            f"and {_SPARE_MEMORY * memory / GIB:.1f} GiB is spare"
        )
        raise _stop(suite, name, cause, "Shorten the sequences, or use chips with more memory.")
    if finding:
        cost = f"about {needed / GIB:.2g} GiB of each chip"
        if finding.plain and finding.plain.seconds:
            cost += f", and {1000 * finding.plain.seconds:.3g} ms for a call of that size"
            if finding.own.seconds:
                cost += f" in place of {1000 * finding.own.seconds:.3g} ms"
        message = "The %s kernel %s %s. The run takes the plain kernel, which costs %s. %s"
        log.warning(message, suite.kernels.name, name, problem, cost, _REPORT_IT)
    return PLAIN


def _problem(finding: Finding | None) -> str:
    if finding is None:
        return "fails its test on another host"
    return f"{finding.problem}, for {finding.case.sizes}"


def _stop(suite: Suite, name: str, cause: str, remedy: str) -> InputError:
    return InputError(
        f"On {suite.chip.device_kind}, the {suite.kernels.name} kernel {name} {cause}.",
        f"{remedy} {_REPORT_IT} If the test itself is at fault, set cluster.self_test to false.",
    )
