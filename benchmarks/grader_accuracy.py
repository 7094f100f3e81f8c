"""Checks `math_answer` on GSM8K: each solution must score 1 against itself, and 0 against a different answer.

Usage: python benchmarks/grader_accuracy.py train.jsonl test.jsonl
"""

import argparse
import json
import sys
import time

from slicerl.envs.dataset import Dataset
from slicerl.envs.graders import math_answer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="GSM8K files")
    solutions = [
        p.answer
        for file in parser.parse_args().files
        for p in Dataset(train=file).problems("train")
    ]
    # Read without the grader's help, so that its own mistakes cannot hide.
    values = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    count = len(solutions)
    others = [
        next(j % count for j in range(i + 1, i + count) if values[j % count] != values[i])
        for i in range(count)
    ]
    checks = {
        "own_solution": [(text, text, 1) for text in solutions],
        "own_number": [(text, value, 1) for text, value in zip(solutions, values, strict=True)],
        "boxed": [
            (f"So it is $\\boxed{{{value:,}}}$.", text, 1)
            for text, value in zip(solutions, values, strict=True)
        ],
        "last_number": [
            (f"It costs ${value:,}.", text, 1)
            for text, value in zip(solutions, values, strict=True)
        ],
        "other_solution": [
            (text, solutions[other], 0) for text, other in zip(solutions, others, strict=True)
        ],
    }
    start = time.perf_counter()
    right = {
        name: sum(math_answer(reply, gold) == score for reply, gold, score in cases)
        for name, cases in checks.items()
    }
    microseconds = (time.perf_counter() - start) / (count * len(checks)) * 1e6
    print(
        json.dumps(
            {"solutions": count, "right": right, "microseconds_per_reply": round(microseconds)}
        )
    )
    return 0 if set(right.values()) == {count} else 1


if __name__ == "__main__":
    sys.exit(main())
