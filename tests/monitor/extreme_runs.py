"""Stored runs that strain a report: one full of hostile text, and one of 10,000 steps."""

import json
import random
import shutil

from slicerl.rundir.history import entry_name
from slicerl.rundir.records import read_record, write_listing, write_record
from tests import runs
from tests.monitor import played

STORED = runs.ROOT / "tests/stored/format-1/run"
ATTACK = (
    '</script><script>document.title="owned"</script>'
    "<img src=x onerror=\"document.title='owned'\">\x1b[2J\u202e<!--"
)


def make_hostile(tmp_path):
    """A stored run in which all that a model or a data file could have written is an attack."""
    run = shutil.copytree(STORED, tmp_path / "run")
    for path in run.glob("incarnations/*/rollouts/*"):
        record = read_record(str(path))
        for row in record["sequences"]:
            row |= {
                "problem": ATTACK,
                "error": ATTACK,
                "answer": ATTACK,
                "row": ATTACK,
                "metrics": {ATTACK: 1.0},
                "messages": [{"role": ATTACK, "content": ATTACK}] * 2,
            }
        write_listing(str(path), "sequences", record["sequences"])
    for path in run.glob("incarnations/*/steps/*"):
        write_record(str(path), read_record(str(path)) | {f"env/{ATTACK}": 1.0})
    return run


def make_long(tmp_path):
    """10,000 steps of noise, which does not compress, with long replies of the same."""
    chance = random.Random(0)
    run = shutil.copytree(STORED, tmp_path / "run")
    folder = max(run.glob("incarnations/*"))
    rollouts = max(folder.glob("rollouts/*"))
    record = read_record(str(rollouts))
    for sequence in record["sequences"]:
        sequence["messages"][-1]["content"] = chance.randbytes(7000).hex()
    write_listing(str(rollouts), "sequences", record["sequences"])
    row = read_record(str(max(folder.glob("steps/*"))))
    row |= played.metrics(2, played.rising(0, 2, 4), incarnation=2, time=row["time"], kl=0.1)
    noisy = [name for name, value in row.items() if isinstance(value, float) and name != "time"]
    for step in range(3, 10_000):
        own = {name: chance.random() for name in noisy} | {"step": step, "time": row["time"] + step}
        (folder / "steps" / entry_name("steps", step)).write_text(
            json.dumps({"format": 1} | row | own)
        )
        (folder / "rollouts" / entry_name("rollouts", step)).hardlink_to(rollouts)
    return run
