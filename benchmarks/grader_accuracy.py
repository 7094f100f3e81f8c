"""Checks `math_answer` on GSM8K: a solution must score 1 for its own answer, and 0 for another.

Usage: python benchmarks/grader_accuracy.py train.jsonl test.jsonl
"""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from slicerl.envs.dataset import Dataset
from slicerl.envs.graders import math_answer


@dataclass(frozen=True)
class Case:
    kind: str
    reply: str
    gold: str | int
    reward: int


def value_of(solution: str) -> int:
    """Read without the grader's help, so that its own mistakes cannot hide."""
    return int(solution.rpartition("####")[2].replace(",", ""))


def gsm8k_cases(solutions: list[str]) -> Iterator[Case]:
    for index, solution in enumerate(solutions):
        value = value_of(solution)
        later = solutions[index + 1 :] + solutions[:index]
        other = next(text for text in later if value_of(text) != value)
        yield Case("own_solution", solution, solution, 1)
        yield Case("own_number", solution, value, 1)
        yield Case("boxed", rf"So it is $\boxed{{{value:,}}}$.", solution, 1)
        yield Case("last_number", f"It costs ${value:,}.", solution, 1)
        yield Case("other_solution", solution, other, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="GSM8K files")
    solutions = []
    for file in parser.parse_args().files:
        solutions += [problem.answer for problem in Dataset(train=file).problems("train")]
    cases = list(gsm8k_cases(solutions))

    right: Counter[str] = Counter()
    start = time.perf_counter()
    for case in cases:
        right[case.kind] += math_answer(case.reply, case.gold) == case.reward
    microseconds = round((time.perf_counter() - start) / len(cases) * 1e6)
    result = {"solutions": len(solutions), "right": right, "microseconds_per_reply": microseconds}
    print(json.dumps(result))
    return 0 if right.total() == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
