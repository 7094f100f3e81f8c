"""Scores `math_answer` beside math-verify, on GSM8K and on the hard cases of the tests.

Usage: python -m benchmarks.grader_accuracy train.jsonl test.jsonl
"""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import math_verify

from slicerl.envs.dataset import Dataset
from slicerl.envs.graders import math_answer
from slicerl.envs.graders.notation import as_text
from tests.envs.math_cases import RIGHT, WRONG

type Grader = Callable[[str, object], float | None]


@dataclass(frozen=True)
class Case:
    kind: str
    reply: str
    gold: object
    reward: int


def value_of(solution: str) -> int:
    """Returns a solution's answer, read without the grader so that its mistakes cannot hide."""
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


def hard_cases() -> Iterator[Case]:
    yield from (Case("hard_right", reply, gold, 1) for reply, gold in RIGHT)
    yield from (Case("hard_wrong", reply, gold, 0) for reply, gold in WRONG)


def math_verify_alone(reply: str, gold: object) -> float:
    text = as_text(gold)
    is_solution = "####" in text or r"\boxed" in text
    expected = math_verify.parse(text if is_solution else rf"\boxed{{{text}}}")
    return float(math_verify.verify(expected, math_verify.parse(reply)))


def report(grader: Grader, cases: list[Case]) -> bool:
    """Prints how many of each kind it gets right, and returns whether that is all."""
    totals = Counter(case.kind for case in cases)
    right: Counter[str] = Counter()
    start = time.process_time()
    for case in cases:
        right[case.kind] += grader(case.reply, case.gold) == case.reward
    microseconds = round((time.process_time() - start) / len(cases) * 1e6)
    scores = {kind: f"{right[kind]}/{totals[kind]}" for kind in totals}
    print(json.dumps({"grader": grader.__name__, **scores, "microseconds": microseconds}))
    return right == totals


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="GSM8K files")
    parser.add_argument("--every", type=int, default=20, help="math-verify gets every Nth")
    args = parser.parse_args()
    solutions = []
    for file in args.files:
        solutions += [problem.answer for problem in Dataset(train=file).problems("train")]

    is_perfect = report(math_answer, [*gsm8k_cases(solutions), *hard_cases()])
    cases = [*gsm8k_cases(solutions[:: args.every]), *hard_cases()]
    report(math_verify_alone, cases)
    return 0 if is_perfect else 1


if __name__ == "__main__":
    sys.exit(main())
