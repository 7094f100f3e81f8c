"""The whole self-test of one engine: it checks and times each kernel, and tries other blocks."""

import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from slicerl.rundir.records import Record
from slicerl.selftest import records, startup
from slicerl.selftest.blocks import USUAL, labels, with_choices
from slicerl.selftest.suite import Suite
from slicerl.selftest.trial import PIECE_FACTOR, Finding, Trial, seconds_of

_LEAST_GAIN = 0.05
"""Blocks that save less of the time than this are not kept, since that may be noise."""


class Rates(NamedTuple):
    """A chip's limits: the FLOP/s of matmuls, and the bytes a second of its memory."""

    flops: float
    bandwidth: float


def measured_rates(chip: jax.Device, dtype: np.dtype) -> Rates:
    """Returns the rates of one large matmul and one large copy, for a chip with none published."""
    side = 1024 if chip.platform == "cpu" else 8192

    def seconds(step: Callable[[Array], Array], *shape: int) -> float:
        program = jax.jit(lambda _, array: (None, step(array)), donate_argnums=1)
        _, array = jax.block_until_ready(
            program(None, jax.device_put(jnp.zeros(shape, dtype), chip))
        )
        return seconds_of(program, None, array)

    copied = 2 * 2**27 * dtype.itemsize / seconds(lambda array: array + 1, 2**13, 2**14)
    return Rates(2 * side**3 / seconds(lambda array: array @ array, side, side), copied)


def examine(suite: Suite, rates: Rates) -> list[Record]:
    """Returns a record for each case, and keeps the passes and the fastest blocks for later runs.

    Every host of the mesh must call it. Where no run would use other blocks, it tries none.
    """
    findings, times = [], defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    for trial in suite.trials(suite.kernels, suite.names):
        finding = trial.finding()
        findings.append(finding)
        tried = _other_blocks(trial, finding.tolerance) if startup.is_due(suite.kernels) else {}
        usual = finding.own.seconds if finding.ok and not finding.own.unchecked else None
        for label, seconds in ({USUAL: usual} | tried).items():
            times[trial.case.kernel][label].append(seconds or math.inf)
    best = startup.first_hosts(suite, {name: _fastest(times[name]) for name in suite.names})
    is_sound = [math.inf not in times[name][best[name]] for name in suite.names]
    sound = zip(suite.names, suite.from_all_hosts(list(is_sound)).all(0), strict=True)
    if startup.is_due(suite.kernels):
        passes = {name: best[name] for name, everywhere in sound if everywhere}
        records.keep_passes(suite, passes)
        records.keep_fastest(suite, dict.fromkeys(best, USUAL) | passes)
    found = []
    for finding in findings:
        name = finding.case.kernel
        tried = {label: each.pop(0) for label, each in times[name].items()}
        found.append(
            _record(suite, finding, rates)
            | {
                "blocks": best[name],
                "tried": {label: _finite(seconds) for label, seconds in tried.items()},
            }
        )
    return found


def _other_blocks(trial: Trial, tolerance: float) -> dict[str, float | None]:
    """Returns the time with each of a kernel's other blocks, or None for those that fail."""
    name = trial.case.kernel
    others = labels(trial.kernels, name)[1:-1]
    variants = [with_choices(trial.kernels, {name: label}) for label in others]
    with ThreadPoolExecutor() as pool:
        list(pool.map(trial.compile, variants))
    return {
        label: found.seconds if found.deviation <= tolerance and not found.unchecked else None
        for label, found in zip(others, map(trial.measure, variants), strict=True)
    }


def _fastest(times: dict[str, list[float]]) -> str:
    totals = {label: sum(each) for label, each in times.items()}
    totals[USUAL] *= 1 - _LEAST_GAIN
    return min(totals, key=totals.__getitem__)


def _record(suite: Suite, finding: Finding, rates: Rates) -> Record:
    case, own = finding.case, finding.own
    return {
        "name": case.kernel,
        "role": suite.role,
        "sizes": case.sizes,
        "ok": finding.ok and not own.unchecked,
        "problem": finding.problem or None,
        "error": _finite(own.error),
        "tolerance": finding.tolerance,
        "piece_error": _finite(own.piece_error),
        "piece_tolerance": PIECE_FACTOR * finding.tolerance,
        "seconds": own.seconds,
        "least_seconds": max(case.flops / rates.flops, case.bytes / rates.bandwidth),
    }


def _finite(number: float | None) -> float | None:
    """JSON has no infinity."""
    return number if number is not None and math.isfinite(number) else None
