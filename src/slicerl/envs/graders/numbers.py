"""Finds numbers as people write them, and compares them exactly. No expression is evaluated."""

import math
import operator
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

SCALES = {
    "%": Fraction(1, 100),
    r"\%": Fraction(1, 100),
    "percent": Fraction(1, 100),
    "thousand": Fraction(10**3),
    "million": Fraction(10**6),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}
_THOUSANDS = r"(?:,\\![ ]?|\{,\}|\\,|[,\u00a0\u2009\u202f])"
_DECIMAL = rf"(?:(?:[1-9]\d{{0,2}}(?:{_THOUSANDS}\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_TIMES_TEN_TO = r"[ ]?(?:\\times|\\cdot|[x*\u00d7\u00b7])[ ]?10(?:\^|\*\*)(?P<bracket>[({])?"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)\]}}%-])[-\u2212\u2013])?    # After a term it is a subtraction or a range.
    (?:\\?[$€£¥₹])?
    (?:
        (?:(?P<whole>\d{{1,9}})[ ]?)?\\[dt]?frac
            (?:\{{(?P<top>-?{_DECIMAL})\}}|(?P<short_top>\d))
            (?:\{{(?P<bottom>{_DECIMAL})\}}|(?P<short_bottom>\d))
      | (?P<mixed>\d{{1,9}})[ ](?P<mixed_top>\d{{1,2}})/(?P<mixed_bottom>\d{{1,3}})(?![\d/])
      | (?P<plain>{_DECIMAL})
            (?:
                (?:e|{_TIMES_TEN_TO})(?P<exponent>[-+\u2212]?\d{{1,3}})(?!\d)(?(bracket)[)}}])
              | [ ]?/[ ]?(?P<divisor>{_DECIMAL})
            )?
    )
    (?:[ ]?(?P<scale>\\?%|(?:percent|thousand|million|billion|trillion)\b))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_UNIT_POWER = re.compile(r"(?:(?<![a-zA-Z])(?:[ck]?m|mm|ft|in|yd|units?)|[a-z]\})\^\{?$")
_REPEATING = re.compile(
    r"(?<![\d.])(?P<whole>\d{0,20})\.(?P<fixed>\d{0,20})"
    r"\\(?:overline|bar|dot) ?(?:\{(?P<cycle>\d{1,50})\}|(?P<digit>\d))(?!\d|\\dot)"
)
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")


@dataclass(frozen=True)
class Number:
    """A number and its place in the text.

    `value` is None for 1/0. "50%" has the value 50 and the scale 1/100.
    """

    match: re.Match[str]
    start: int
    end: int

    @cached_property  # Of a reply's many numbers, only the last few are worked out.
    def value(self) -> Fraction | None:
        return _value(self.match)

    @property
    def may_be_rounded(self) -> bool:
        return "." in self.match[0]

    @property
    def scale(self) -> Fraction:
        return SCALES.get((self.match["scale"] or "").lower(), Fraction(1))


def find_numbers(text: str) -> list[Number]:
    numbers = []
    for match in _NUMBER.finditer(text):
        if not _UNIT_POWER.search(text, max(match.start() - 8, 0), match.start()):
            numbers.append(Number(match, match.start(), match.end()))
    return numbers


def as_number(text: str) -> Number | None:
    """None unless all of `text` is one number."""
    match = _NUMBER.fullmatch(text)
    return Number(match, 0, len(text)) if match else None


def in_plain_latex(text: str) -> str:
    r"""`x²` as `x^{2}`, and `½` and `0.\overline{3}` as fractions."""
    text = re.sub("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+", _power, text)
    text = re.sub("[¼-¾⅐-⅞]", _vulgar_fraction, text)
    return _REPEATING.sub(_repeating_decimal, text)


def _power(match: re.Match[str]) -> str:
    return f"^{{{match[0].translate(_SUPERSCRIPTS)}}}"


def _vulgar_fraction(match: re.Match[str]) -> str:
    return _as_latex(Fraction(unicodedata.numeric(match[0])).limit_denominator(10))


def _repeating_decimal(match: re.Match[str]) -> str:
    cycle = match["cycle"] or match["digit"]
    start = Fraction(f"0{match['whole']}.{match['fixed']}0")
    rest = Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(match["fixed"]))
    return _as_latex(start + rest)


def _as_latex(value: Fraction) -> str:
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def same_number(a: Number, b: Number) -> bool:
    """A question may ask "what percentage" or "how many million", so "50%" is both 50 and 0.5."""
    if a.value is None or b.value is None:
        return False
    equal = is_close if a.may_be_rounded or b.may_be_rounded else operator.eq
    one_is_plain = 1 in (a.scale, b.scale)
    if one_is_plain and equal(a.value, b.value):
        return True
    return equal(a.value * a.scale, b.value * b.scale)


def is_close(a: Fraction, b: Fraction) -> bool:
    """Six decimals are enough for a third. A small number needs five significant digits."""
    tolerance = min(Fraction(1, 2 * 10**6), abs(b) / 10**5)
    if a.denominator != 1 or b.denominator != 1:
        tolerance = max(tolerance, abs(b) / 10**15)  # All that a float holds.
    return abs(a - b) <= tolerance


def _value(match: re.Match[str]) -> Fraction | None:
    def part(*names: str, default: int) -> Fraction:
        text = next((match[name] for name in names if match[name]), None)
        return Fraction(default) if text is None else Fraction(re.sub(_THOUSANDS, "", text))

    try:
        top = part("top", "short_top", "mixed_top", "plain", default=0)
        bottom = part("bottom", "short_bottom", "mixed_bottom", "divisor", default=1)
        power = Fraction(10) ** int((match["exponent"] or "0").replace("\u2212", "-"))
        value = part("whole", "mixed", default=0) + top / bottom * power
    except (ZeroDivisionError, ValueError):  # Python refuses to read more than 4,300 digits.
        return None
    return -value if match["minus"] else value


def as_text(value: object) -> str:
    """A value as it would stand in a CSV cell. A column of floats stores 72 as 72.0."""
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return format(Decimal(str(value)).normalize(), "f")
    return str(value)
