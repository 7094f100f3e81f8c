"""Compares two LaTeX formulas with math-verify, by the one route in it that runs no text as code.

Its plain-expression extractor hands the reply to SymPy's `parse_expr`, which is `eval`. Its LaTeX
extractor builds the expression from a grammar instead, so only that one is used.
"""

import re
import threading

import math_verify
import sympy
from math_verify.errors import TimeoutException

MAX_CHARACTERS = 500
SECONDS = 5
_LARGEST_ARGUMENT = 10_000
_LARGEST_DEGREE = 100
_LARGEST_VALUE = sympy.Float("1e100000")
_FAST_GROWING = (sympy.factorial, sympy.binomial, sympy.gamma, sympy.exp)
# The parser works these out as it reads them, before their size can be checked.
_EAGER = re.compile(
    r"\\[dt]?binom|\\choose|\\gcd|\\lcm|\\det|\\operatorname|\\[gG]amma\s*\(|matrix|\|_"
)
_LARGE = re.compile(r"\^\W*\w+\W*\^|\^\W*\d{3}|\d{5}|!")
_HUGE_LITERAL = re.compile(r"\d[eE][-+]?\d{4}")

type _Formula = sympy.Basic | sympy.MatrixBase


def same_formula(given: str, gold: str) -> bool | None:
    """None if it cannot be decided in time."""
    # math-verify's time-out is a signal, which only the main thread can have.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None
    try:
        expected = _parse(gold, seconds)
        found = _parse(given, seconds)
        if expected is None or found is None:
            return False
        if _too_large(expected) or _too_large(found):
            return bool(expected == found)
        return math_verify.verify(expected, found, timeout_seconds=seconds, raise_on_error=True)
    except TimeoutException:
        return None
    except Exception:  # SymPy raises all kinds of errors on nonsense, which is a wrong answer.
        return False


def _parse(text: str, seconds: int | None) -> _Formula | None:
    if len(text) > MAX_CHARACTERS or _HUGE_LITERAL.search(text):
        return None
    if _EAGER.search(text) and _LARGE.search(text):
        return None
    latex = re.sub(r"(?<!\\)\$", "", text).replace("**", "^").replace("π", r"\pi ")
    latex = re.sub(r"(?:(?<!\\)sqrt|√)(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}", latex)
    found = math_verify.parse(
        f"\\boxed{{{latex}}}",
        [math_verify.LatexExtractionConfig(boxed_match_priority=0)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=seconds,
        raise_on_error=True,
    )
    return found[0] if found else None


def _too_large(expression: _Formula) -> bool:
    """Estimates the inner parts first, so 9^{9^9} is found without being worked out."""
    if isinstance(expression, sympy.MatrixBase):
        return any(map(_too_large, expression))
    return any(map(_explodes, sympy.postorder_traversal(expression)))


def _explodes(node: sympy.Basic) -> bool:
    if isinstance(node, sympy.Pow):
        limit = _LARGEST_ARGUMENT if node.base.is_number else _LARGEST_DEGREE
        return _exceeds(node.exp, limit) or _exceeds(node, _LARGEST_VALUE)
    if isinstance(node, _FAST_GROWING):
        return any(_exceeds(argument, _LARGEST_ARGUMENT) for argument in node.args)
    return False


def _exceeds(node: sympy.Basic, limit: int | sympy.Float) -> bool:
    size = abs(node.evalf(5)) if node.is_number else None
    return size is not None and bool(size.is_Float and size > limit)
