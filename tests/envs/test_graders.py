import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from slicerl.envs.graders import exact_match, math_answer, regex, weighted_sum
from slicerl.errors import InputError
from slicerl.types import Score

RIGHT = [
    ("$1,000.", 1000),
    ("5.00", 5),
    ("1/2", 0.5),
    ("It is 1000", "1,000"),
    ("So she has 72 clips.", "48 + 24 = <<48+24=72>>72\n#### 72"),
    ("#### 72\n\nQuestion: what is 3 + 4?", 72),
    ("#### 72 clips", 72.0),
    ("#### Step 1: add\n3 + 4 = 7", 7),
    ("#### 1. Add them\n3 + 4 = 7", 7),
    ("#### Answer\n7", 7),
    (r"\boxed{18} dollars for 2 days", "18"),
    (r"First \boxed{3}. No, I miscounted: \boxed{4}", 4),
    (r"\boxed{\$1{,}000}", 1000),
    (r"\boxed{10,\!000}", 10000),
    (r"\boxed{12 \text{ cm}^2}", 12),
    (r"\boxed{90^\circ}", 90),
    (r"\boxed{x = 5}", 5),
    (r"Put it in \boxed{}: 5", 5),
    ("The area is 12 cm^2.", 12),
    ("The loss is -$3", -3),
    ("It is \u22123", -3),
    ("Pages 3-4", 4),
    ("**42**", "42"),
    ("7", "007"),
    ("In 2020, 5 people came", 5),
    ("He pays $5 for one and $10 for two", 10),
    ("So $3 + 4 = 7$.", 7),
    ("50%", 0.5),
    ("50%", 50),
    ("1.5 million", 1500000),
    ("2 1/2", 2.5),
    ("0.333333", "1/3"),
    ("0.0000001", 1e-7),
    (r"It is $-\dfrac{3}{4}$", -0.75),
    ("<think>#### 3</think>4", 4),
    (r"\boxed{2^{10}}", 1024),
    (r"\boxed{\sqrt{8}}", r"2\sqrt{2}"),
    ("The answer is sqrt(8).", r"$2\sqrt{2}$"),
    (r"We get $(x+1)^2$.", "x^2 + 2x + 1"),
    (r"\boxed{\frac{\pi}{2}}", r"Halve it, to get $\boxed{\pi/2}$."),
    (r"\boxed{2} and \boxed{1}", "1, 2"),
    (r"\boxed{\left( 1, 2 \right]}", "(1,2]"),
    (r"\boxed{Evelyn}", r"\text{Evelyn}"),
]
WRONG = [
    ("-3", 3),
    ("3", -3),
    ("1,000", 0),
    ("1,000", 1),
    ("", 0),
    ("", "x"),
    ("No idea.", 0),
    ("172", 72),
    ("72.5", 72),
    ("1/2", 2),
    ("1/0", 0),
    ("0.33", "1/3"),
    ("0.0000001", 0),
    ("0.5%", "50%"),
    ("1000001", 1000000),
    (" ".join(map(str, range(73))), 72),
    (", ".join(map(str, range(100))), 72),
    ("1\n2\n3", 3),
    ("It is 4 or 5.", 5),
    ("4, 5", 5),
    ("#### 4 or 5", 5),
    ("#### 4 or 5", 4),
    ("#### 4\n#### 5", 5),
    (r"\boxed{4} or \boxed{5}", 5),
    (r"\boxed{4, 5}", 5),
    (r"\boxed{3} after 4 tries", 4),
    (r"It is $2\sqrt{3}$", 3),
    (r"It is 2\sqrt{3}", 3),
    (r"\boxed{2\pi}", 2),
    (r"\boxed{2x}", 2),
    ("2^3", 3),
    (r"\boxed{(2, 1)}", "(1, 2)"),
    (r"\boxed{x + 2}", "x + 1"),
]


@pytest.mark.parametrize(("reply", "gold"), RIGHT)
def test_right_answers(reply, gold):
    assert math_answer(reply, gold) == 1


@pytest.mark.parametrize(("reply", "gold"), WRONG)
def test_wrong_answers(reply, gold):
    assert math_answer(reply, gold) == 0


@pytest.mark.parametrize("gold", ["Paris", "", None, float("nan"), {"answer": 3}, [1, 2]])
def test_a_gold_answer_that_is_not_maths_cannot_be_graded(gold):
    assert math_answer("3", gold) is None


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
    assert grade("3", "Paris") == Score(None, {"boxed": 0})
    with pytest.raises(InputError, match="part right"):
        weighted_sum(right=math_answer)
