"""Turns a self-test's results into text that can be pasted into a bug report. It needs no JAX."""

from slicerl.rundir.records import Record

_COLUMNS = "kernel", "result", "error", "allowed", "ms", "of limit", "sizes"


def as_text(result: Record) -> str:
    """Returns the text for what `slicerl selftest --json` prints."""
    lines = [", ".join(f"{name} {version}" for name, version in result["versions"].items())]
    for worker in result["workers"]:
        kernels = [one for one in result["kernels"] if one["role"] == worker["role"]]
        lines += ["", *_heading(worker), *_table(kernels), *_notes(kernels), *_network(worker)]
    if rate := result.get("transfer_bytes_per_second"):
        lines += ["", f"Weights reach a sampler's host from the learner at {rate / 1e9:.2f} GB/s."]
    lines += ["", *result["problems"]] if result["problems"] else ["", "No problems found."]
    return "\n".join(lines)


def _heading(worker: Record) -> list[str]:
    return [
        f"The {worker['role']}: {worker['devices']} x {worker['chip']}, the {worker['set']} "
        f"kernels{' in the interpreter' * worker['interpreted']}, {worker['dtype']}",
        f"A device's limit ({worker['limit']}): {worker['flops'] / 1e12:.3g} TFLOP/s, "
        f"{worker['bandwidth'] / 1e9:.0f} GB/s",
    ]


def _table(kernels: list[Record]) -> list[str]:
    rows = [_COLUMNS, *map(_row, kernels)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _row(kernel: Record) -> tuple[str, ...]:
    error, seconds = kernel["error"], kernel["seconds"]
    return (
        kernel["name"],
        "ok" if kernel["ok"] else "FAILED",
        "-" if error is None else f"{error:.1e}",
        f"{kernel['tolerance']:.1e}",
        f"{1000 * seconds:.3f}" if seconds else "-",
        f"{kernel['least_seconds'] / seconds:.0%}" if seconds else "-",
        kernel["sizes"],
    )


def _notes(kernels: list[Record]) -> list[str]:
    notes = []
    for kernel in kernels:
        if len(kernel["tried"]) > 1:
            times = "; ".join(
                f"{label} {f'{1000 * seconds:.3f} ms' if seconds else 'fails'}"
                for label, seconds in kernel["tried"].items()
            )
            notes.append(f"  Blocks of {kernel['name']}: {times}. Kept: {kernel['blocks']}")
    return notes


def _network(worker: Record) -> list[str]:
    lines = []
    if rate := worker.get("all_gather_bytes_per_second"):
        lines.append(f"  In an all-gather, each device receives {rate / 1e9:.2f} GB/s.")
    if "hosts_with_storage" in worker:
        reached = f"{worker['hosts_with_storage']} of {worker['hosts']}"
        lines.append(f"  {reached} hosts can read and write the run's storage.")
    return lines
