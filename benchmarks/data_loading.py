"""Times the loading of made-up files of two sizes, each in a fresh process, to show its growth.

Usage: python benchmarks/data_loading.py [--rows 1000000]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from slicerl.envs.dataset import Dataset

FORMATS = {
    "jsonl": ("", '{{"question": "{}", "answer": "{}"}}\n'),
    "csv": ("question,answer\n", "{},{}\n"),
}


def measure(path: Path) -> None:
    start = time.process_time()
    rows = len(Dataset(train=path).problems("train"))
    seconds = round(time.process_time() - start, 1)
    units_per_mib = 2**20 if sys.platform == "darwin" else 2**10
    peak = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mib)
    result = {"format": path.suffix, "rows": rows, "cpu_seconds": seconds, "peak_mib": peak}
    print(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--file", type=Path, help="measure this file instead")
    args = parser.parse_args()
    if args.file:
        return measure(args.file)
    with tempfile.TemporaryDirectory() as folder:
        for ending, (header, row) in FORMATS.items():
            for count in (args.rows // 4, args.rows):
                path = Path(folder, f"rows.{ending}")
                with path.open("w") as file:
                    file.write(header)
                    file.writelines(row.format(f"What is {n} + 7?", n + 7) for n in range(count))
                subprocess.run([sys.executable, __file__, "--file", path], check=True)


if __name__ == "__main__":
    main()
