"""Compares two LaTeX formulas with math-verify, without ever running a reply as code.

math-verify's plain-expression extractor passes the reply to SymPy's `parse_expr`, which calls
`eval`. Its LaTeX parser builds the expression from a grammar instead, so only that is used. It is
called directly, since the extractor would treat `R` and `r` as one variable.
"""

import logging
import re
import threading
from fractions import Fraction

import math_verify
import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify.errors import TimeoutException
from math_verify.grader import should_treat_as_complex
from math_verify.utils import timeout

from slicerl.envs.graders.notation import MAX_CHARACTERS, is_close

TIMEOUT_SECONDS = 5
_LARGEST_ARGUMENT = 10_000
_LARGEST_DEGREE = 100
_LARGEST_VALUE = sympy.Float("1e100000")
_FAST_GROWING = (sympy.factorial, sympy.binomial, sympy.gamma, sympy.exp)
# The parser evaluates these as it reads them, before their size can be checked.
_EVALUATED_BY_PARSER = re.compile(
    r"\\[dt]?binom|\\choose|\\gcd|\\lcm|\\det|\\operatorname|\\[gG]amma\s*\(|matrix|\|_"
)
_LARGE = re.compile(r"\^\W*\w+\W*\^|\^\W*\d{3}|\d{5}|!")
_HUGE_LITERAL = re.compile(r"\d[eE][-+]?\d{4}")
_NUMERAL_IN_A_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, nits=True)
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_SYMBOLS = str.maketrans(
    {"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "\u00d7": r"\times ", "\u2212": "-"}
)

type _Formula = sympy.Basic | sympy.MatrixBase

# math-verify warns that its own time-out is off. Ours covers parsing and comparing together.
logging.getLogger("math_verify.grader").setLevel(logging.ERROR)


def same_formula(given: str, gold: str) -> bool | None:
    """Returns whether two LaTeX formulas are equal, or None if that takes too long to decide."""
    # The time-out is a signal, which only the main thread can have.
    seconds = TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
    try:
        return timeout(seconds)(_compare)(given, gold)
    except TimeoutException:
        return None
    except Exception:  # SymPy raises all kinds of errors on nonsense, which is a wrong answer.
        return False


def _compare(given: str, gold: str) -> bool:
    is_real = not should_treat_as_complex(f"{given} {gold}")
    bases = [_NUMERAL_IN_A_BASE.fullmatch(text) for text in (given, gold)]
    if bases[0] and bases[1]:  # The parser drops the base.
        return bases[0].groups() == bases[1].groups()
    if _repeat_different_values(given, gold):
        return False
    expected, found = _parse(gold, is_real), _parse(given, is_real)
    if expected is None or found is None:
        return False
    if _too_large(expected) or _too_large(found):
        return bool(expected == found)

    # math-verify rounds to six decimals, so it takes any two tiny numbers for equal.
    expected_values, found_values = sorted(_values(expected)), sorted(_values(found))
    if expected_values and len(expected_values) == len(found_values):
        if not all(map(is_close, found_values, expected_values)):
            return False
        if _are_decimals(expected, found):
            return True
    return math_verify.verify(
        expected, found, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True
    )


def _repeat_different_values(given: str, gold: str) -> bool:
    """Returns whether two lists differ only in what they repeat, as 3, 3, 5 and 3, 5, 5 do.

    The parser would turn both into the same set.
    """
    one, other = (sorted(map(str.strip, text.split(","))) for text in (given, gold))
    return len(one) == len(other) and set(one) == set(other) and one != other


def _are_decimals(*formulas: _Formula) -> bool:
    """Returns whether all are real numbers, and at least one is a decimal that may be rounded."""
    are_real = all(isinstance(f, sympy.Expr) and f.is_number and f.is_real for f in formulas)
    return are_real and any(formula.has(sympy.Float) for formula in formulas)


def _values(formula: _Formula) -> list[Fraction]:
    """Returns the real numbers that a formula lists or assigns, or its one term's coefficient."""
    if isinstance(formula, sympy.Eq):
        return _values(formula.rhs) if formula.lhs.is_Symbol else []
    if isinstance(formula, sympy.Interval):
        return _values(formula.start) + _values(formula.end)
    if isinstance(formula, sympy.MatrixBase | sympy.Tuple | sympy.FiniteSet):
        return [value for entry in formula for value in _values(entry)]
    if not isinstance(formula, sympy.Expr) or formula.has(sympy.UnevaluatedExpr):  # A percentage.
        return []
    as_written = {number: sympy.Rational(str(number)) for number in formula.atoms(sympy.Float)}
    value = formula.xreplace(as_written).doit().evalf(30)
    if value.is_Mul and all(factor.is_Atom for factor in value.args):
        value = value.as_coeff_Mul()[0]
    # A zero that SymPy cannot prove comes out as a tiny number with no significant digit.
    is_known = value.is_Number and value.is_finite and value.is_comparable
    return [Fraction(str(value))] if is_known else []


def _parse(text: str, is_real: bool) -> _Formula | None:
    """Parses LaTeX or plain notation. Returns None for text that is unsafe or would be misread."""
    if len(text) > MAX_CHARACTERS or _HUGE_LITERAL.search(text):
        return None
    if re.fullmatch(r"[\d.]+(?: [\d.]+)+", text):  # The parser would add up "3 4".
        return None
    if _EVALUATED_BY_PARSER.search(text) and _LARGE.search(text):
        return None
    latex = text.replace("**", "^").translate(_SYMBOLS)
    latex = re.sub(r"(?:(?<!\\)sqrt|√)(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}", latex)
    latex = re.sub(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)(?![a-zA-Z])", r"\\\1", latex)
    latex = re.sub(r"(\.\d+|^-?\d+(?=e[-+]?\d+$))e([-+]?\d+)", r"\1\\times10^{\2}", latex)
    return latex2sympy(
        latex, is_real=is_real, normalization_config=_NORMALIZATION, conversion_config=_CONVERSION
    )


def _too_large(expression: _Formula) -> bool:
    """Returns whether evaluating the expression would take too long.

    Inner parts are estimated first, so 9^{9^9} is found without being evaluated.
    """
    return any(map(_grows_too_fast, sympy.postorder_traversal(expression)))


def _grows_too_fast(node: sympy.Basic) -> bool:
    if isinstance(node, sympy.Pow):
        limit = _LARGEST_ARGUMENT if node.base.is_number else _LARGEST_DEGREE
        return _exceeds(node.exp, limit) or _exceeds(node, _LARGEST_VALUE)
    if isinstance(node, _FAST_GROWING):
        return any(_exceeds(argument, _LARGEST_ARGUMENT) for argument in node.args)
    return False


def _exceeds(node: sympy.Basic, limit: int | sympy.Float) -> bool:
    size = abs(node.evalf(5)) if node.is_number else None
    return size is not None and bool(size.is_Float and size > limit)
