import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import cloudpickle
import pytest

from slicerl.envs.graders import exact_match, math_answer, regex, weighted_sum
from slicerl.envs.graders.maths import is_gradable, is_maths
from slicerl.envs.resident import Resident
from slicerl.errors import InputError
from slicerl.types import Score
from tests.envs.math_cases import RIGHT, WRONG


@pytest.mark.parametrize(("reply", "gold"), RIGHT)
def test_right_answers(reply, gold):
    assert math_answer(reply, gold) == 1


@pytest.mark.parametrize(("reply", "gold"), WRONG)
def test_wrong_answers(reply, gold):
    assert math_answer(reply, gold) == 0


def test_a_gold_answer_is_accepted_as_it_is_written():
    """`check` refuses a dataset otherwise."""
    golds = [gold for _, gold in RIGHT + WRONG if isinstance(gold, str)] + ["1 000", "- 5", "+5"]
    assert [gold for gold in golds if math_answer(gold, gold) != 1] == []


@pytest.mark.parametrize("gold", ["?", "", None, float("nan"), {"answer": 3}, [1, 2]])
def test_a_gold_answer_that_is_not_one_answer_cannot_be_graded(gold):
    assert math_answer("3", gold) is None


@pytest.mark.parametrize(
    "gold",
    [
        "$" + " + ".join(f"x^{{{power}}}" for power in range(99)) + "$",
        "It holds for 2 primes, but not for 3 or more.\n" * 20,
        "The answer is that it never ends. " * 20,
        "48 + 24 = 72\n#### 72",
        r"Halve it, to get $\boxed{\pi/2}$.",
    ],
    ids=lambda gold: gold[:20],
)
def test_a_boxed_copy_of_any_gold_answer_is_right(gold):
    assert math_answer(rf"So $\boxed{{ {gold.strip('$')} }}$.", gold) == 1
    assert math_answer(rf"So $\boxed{{{gold[:4]}}}$.", gold) == 0


def test_plain_words_can_be_graded_but_are_not_maths():
    golds = ["diverges", True, r"\text{diverges}", "so it is 5 million", "No", [1, 2]]
    assert list(map(is_gradable, golds)) == [True, True, True, True, True, False]
    assert list(map(is_maths, golds)) == [False, False, True, True, True, False]


def test_formulas_are_compared_off_the_main_thread():
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(math_answer, r"\boxed{\sqrt{12}}", r"2\sqrt{3}").result() == 1


@pytest.mark.parametrize(
    "answer",
    [
        *(
            "9**9**9",
            "9^{9^{9^9}}",
            "(9^{9999})^{9999}",
            "(10^{9})!",
            "1e999999999",
            "(x+1)^{9999}",
        ),
        *(
            r"\binom{10^{100}}{10^{50}}",
            "9" * 20_000,
            "{" * 20_000,
            "1 " * 20_000,
            "$a" * 20_000,
            " " * 20_000,
            "<answer>" * 3_000,
            r"\boxed{" * 3_000,
            "answer: " * 3_000,
            "answer is 1 or " * 3_000,
            "5" + r"\text{m}" * 60,
            "5" + " cats" * 95,
        ),
    ],
    ids=lambda answer: answer[:20],
)
def test_huge_answers_are_wrong_without_being_worked_out(answer):
    math_answer(r"\boxed{\sqrt{4}}", 2)  # Imports SymPy.
    start = time.process_time()
    for reply in (answer, f"#### {answer}", rf"\boxed{{{answer}}}"):
        assert math_answer(reply, 7) == math_answer(reply, r"\sqrt{7}") == 0
    assert time.process_time() - start < 3


def test_no_reply_reaches_sympys_eval(tmp_path, monkeypatch):
    import sympy.physics.units  # noqa: F401 (SymPy imports this late, and parses names of its own as it does)
    from sympy.parsing import sympy_parser

    parsed, parse = [], sympy_parser.stringify_expr
    monkeypatch.setattr(
        sympy_parser,
        "stringify_expr",
        lambda text, *args: parse(parsed.append(text) or text, *args),
    )
    monkeypatch.chdir(tmp_path)
    for code in (
        "open('made', 'w')",
        "__import__('os').mkdir('made')",
        "S(2)+3",
        "2*3+1",
        r"\text{exit()}+1",
    ):
        for reply in (
            code,
            f"#### {code}",
            f"${code}$",
            rf"\boxed{{{code}}}",
            rf"\boxed{{f(\text{{{code}}})}}",
        ):
            math_answer(reply, 7), math_answer(reply, "x+1")
    assert parsed
    assert all(text.isdigit() for text in parsed)
    assert not list(tmp_path.iterdir())


def test_exact_match():
    assert [
        exact_match(reply, "New York") for reply in (" New  York\n", "new york", "New York.", "")
    ] == [1, 0, 0, 0]
    assert [exact_match("7", gold) for gold in (7, 7.0, "007", ["seven", "7"], {"a": 7})] == [
        1,
        1,
        0,
        1,
        None,
    ]


def test_regex():
    assert [regex(r"^<think>")(reply, None) for reply in ("<think>a", "a<think>")] == [1, 0]
    assert [
        regex(r"Answer: (\w)")(reply, "B") for reply in ("Answer: A Answer: B", "Answer: A", "B")
    ] == [1, 0, 0]
    with pytest.raises(InputError, match="not a regular expression"):
        regex("(")


def test_a_weighted_sum_reports_its_parts_and_fails_with_any():
    grade = weighted_sum(right=(0.75, math_answer), boxed=(0.25, regex("boxed")))
    assert grade("3", 3) == Score(0.75, {"right": 1, "boxed": 0})
    assert grade(r"\boxed{4}", 3) == Score(0.25, {"right": 0, "boxed": 1})
    assert grade("3", [1, 2]) == Score(None, {"boxed": 0})
    with pytest.raises(InputError, match="part right"):
        weighted_sum(right=math_answer)


def test_unfinished_thinking_is_no_answer():
    for grade in (math_answer, exact_match, regex(r"(\d+)")):
        assert grade("<think>7", 7) == 0
        assert grade("<think>6</think>7", 7) == 1


@pytest.mark.parametrize("module", ["__main__", "__experiment__"])
def test_a_scripts_cached_helper_travels_with_its_grader(module):
    script = """
import functools

@functools.lru_cache(maxsize=7)
def factorial(n):
    return n * factorial(n - 1) if n else 1

def grade(response, answer):
    return factorial(answer), factorial.cache_info().maxsize
"""
    names = {"__name__": module}
    exec(script, names)
    assert cloudpickle.loads(cloudpickle.dumps(Resident(names["grade"])))("", 4) == (24, 7)
    assert cloudpickle.loads(cloudpickle.dumps(urlsplit)) is urlsplit
