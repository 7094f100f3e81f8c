"""Parses numbers and answers as people write them: with separators, mark-up, units and choices.

Numbers become exact fractions, and no expression is evaluated. math-verify's own clean-up is not
used, since it takes the `ab` of `2ab` for a unit.
"""

import math
import operator
import re
import string
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

MAX_CHARACTERS = 500
"""The longest answer that is parsed. A longer one is only compared as it is written."""

# Numbers.
_SCALES = {
    "%": Fraction(1, 100),
    r"\%": Fraction(1, 100),
    "percent": Fraction(1, 100),
    "thousand": Fraction(10**3),
    "million": Fraction(10**6),
    "billion": Fraction(10**9),
    "trillion": Fraction(10**12),
}
# A separator of thousands: a comma or a non-breaking space, in plain text or in LaTeX.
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
# The text before the exponent of a unit, such as the 2 of cm^2, which is not a number of its own.
_UNIT_POWER = re.compile(r"(?:(?<![a-zA-Z])(?:[ck]?m|mm|ft|in|yd|units?)|[a-z]\})\^\{?$")
# A repeating decimal, such as 0.1\overline{6}.
_REPEATING = re.compile(
    r"(?<![\d.])(?P<whole>\d{0,20})\.(?P<fixed>\d{0,20})"
    r"\\(?:overline|bar|dot) ?(?:\{(?P<cycle>\d{1,50})\}|(?P<digit>\d))(?!\d|\\dot)"
)
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")

# Substitutions, applied in order, that remove what changes only the look of an answer.
_MARK_UP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf|it|sf)|mbox|underline)\s*\{", r"\\text{"),
        (r"\\(?:text)?color\{\w+\}\{|\{\\(?:bf|rm|it)\b", r"\\text{"),
        (r"\\varnothing|∅", r"\\emptyset"),
        (r"\$,\s*\$", ", "),
        (r"(?<=\d)(?:\\,|\{,\}|,\\!\s*)(?=\d{3})", ","),
        (r"\\?\$|(?<!\\)\\[()\[\]!]|\\(?:left|right|displaystyle)\b|[€£¥₹`]", ""),
        (r"\^\s*\{?\\circ\}?|°", "°"),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\s+", " "),
        (r"(?<=\d) ?(?:\\Omega|Ω)$", r"\\text{Ω}"),
        (r"\*\*(.+?)\*\*(?![\w(])|^ ?\*(.+)\*\.? ?$", r"\1\2"),
        (r"^ ?(?:\*\*|\\approx|≈)|\*\*\.? ?$", ""),
        (r"(?<=\d) (?=\d{3}(?: \d{3})*$)", ","),
    ]
]
_TEXT = re.compile(r"\\text\{((?:[^{}]|\{[^{}]*\})*)\}")
# What separates the values of a list, as in "3, 4 and 5".
_SEPARATOR = re.compile(r",? ?(?:\\text\{ ?(?:and|or) ?\}|\b(?:and|or)\b) ?|, |; ?")

# Units. The last \text{} or run of letters in an answer, with any power, may be one.
_LAST_LETTERS = re.compile(
    rf"(?:{_TEXT.pattern}|(?<![\\a-zA-Z])([a-zA-Z][a-zA-Z./']*))(?:\^\{{?-?[123]\}}?)?$"
)
_UNIT_TEXT = re.compile(r"(?:[a-zA-Zµμ°Ω ./'-]|\^\{?-?\d\}?|\\cdot)*")
# Abbreviations that are units even when they touch the number, as in 5cm.
_UNITS_ATTACHED = re.compile(r"[ckm]m|kg|ml|ft|oz|lbs?|hrs?|min|[km]ph|[ap]m")
_ORDINAL = re.compile(r"(?:1st|2nd|3rd|(?:[04-9]|1\d)th)$")
# Abbreviations and letters that are units only after a space, as in 5 mg.
_UNITS_APART = re.compile(r"m[gsiL]|in|yds?|sq|cu|yrs?|k?Hz|k[JWN]|[ap]\.m")
_UNIT_LETTERS = "mgslLh"
# These are units only after a measured value, such as 2.5 or 3e8.
_PHYSICAL_UNIT_LETTERS = "ACJKNVW"

# Words. Some runs of letters are products of variables, or names of functions.
_VARIABLES = re.compile(r"ab[a-z]|[a-z]{0,2}(?:xy|yz)[a-z]?")
_FUNCTIONS = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|exp|sqrt|inf|infinity")
_RUN_OF_LETTERS = re.compile(r"(?<![^\s(\"*-])[a-zA-Z]{3,}(?![^\s.,:;!?)'\"*-])")
# Words that deny a value or change it.
_QUALIFIER = re.compile(
    r"n't\b|\bthan\s*-?\d|\b(?:not|no|never|cannot|neither|or|except|wrong|incorrect|negative"
    r"|but|plus|minus|root|factorial|hundred|at least|at most"
    r"|(?:over|under|above|below|between|twice|double|triple|half of)(?= -?\d))\b"
    r"|\d (?:squared|cubed)\s*$",
    re.IGNORECASE,
)

# The letter that starts a multiple-choice answer, as in "(B) 5" or "Option C".
_CHOICE = re.compile(
    r"(?:(?:[Oo]ption|[Cc]hoice) )?"
    r"(?:\(([A-J])\)(?=$|[ .,:\d\\])|([A-J])(?=$|[).:,](?: |$)| (?:because|since)\b))[).:, ]*"
)
_LONE_CAPITAL = re.compile(r"(?<![\w\\°])[A-HJ](?!\w)")
_ASSIGNMENT = re.compile(r"(?:([a-zA-Z]) ?= ?)?")


@dataclass(frozen=True)
class Number:
    """A number that was found in a text. "50%" has the value 50 and the scale 1/100."""

    match: re.Match[str]

    @property
    def start(self) -> int:
        return self.match.start()

    @property
    def end(self) -> int:
        return self.match.end()

    @cached_property  # A reply has many numbers, and only the last few need a value.
    def value(self) -> Fraction | None:
        """The exact value, or None if there is none, as for 1/0."""
        return _number_value(self.match)

    @property
    def may_be_rounded(self) -> bool:
        return "." in self.match[0]

    @property
    def scale(self) -> Fraction:
        return _SCALES.get((self.match["scale"] or "").lower(), Fraction(1))


def find_numbers(text: str) -> list[Number]:
    """Returns every number in the text, in order."""
    numbers = []
    for match in _NUMBER.finditer(text):
        if not _UNIT_POWER.search(text, max(match.start() - 8, 0), match.start()):
            numbers.append(Number(match))
    return numbers


def same_number(a: Number, b: Number) -> bool:
    """Returns whether two numbers are equal, allowing for the rounding of a decimal.

    A question may ask "what percentage" or "how many million", so "50%" equals both 50 and 0.5.
    """
    if a.value is None or b.value is None:
        return False
    equal = is_close if a.may_be_rounded or b.may_be_rounded else operator.eq
    one_is_plain = 1 in (a.scale, b.scale)
    if one_is_plain and equal(a.value, b.value):
        return True
    return equal(a.value * a.scale, b.value * b.scale)


def is_close(a: Fraction, b: Fraction) -> bool:
    """Returns whether two values agree to six decimal places and five significant digits."""
    tolerance = min(Fraction(1, 2 * 10**6), abs(b) / 10**5)
    if a.denominator != 1 or b.denominator != 1:
        tolerance = max(tolerance, abs(b) / 10**15)  # The precision of a float.
    return abs(a - b) <= tolerance


def as_text(value: object) -> str:
    """Returns a value as a CSV cell would hold it, so that the float 72.0 gives "72"."""
    if isinstance(value, float | Decimal) and math.isfinite(value):
        return format(Decimal(str(value)).normalize(), "f")
    return str(value)


def in_plain_latex(text: str) -> str:
    r"""Rewrites `x²` as `x^{2}`, and `½` and `0.\overline{3}` as LaTeX fractions."""
    text = re.sub("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+", _latex_power, text)
    text = re.sub("[¼-¾⅐-⅞]", _vulgar_fraction, text)
    return _REPEATING.sub(_repeating_decimal, text)


def _as_number(text: str) -> Number | None:
    """Returns the number that is the whole of `text`, or None."""
    match = _NUMBER.fullmatch(text)
    return Number(match) if match else None


def _number_value(match: re.Match[str]) -> Fraction | None:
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


def _latex_power(match: re.Match[str]) -> str:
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


@dataclass(frozen=True)
class FinalAnswer:
    """An answer, split into its value, its unit and the letter of its choice.

    `x = 5 cm` has the value `x = 5` and the unit `cm`. `(B) 5` has the choice `B` and the value
    `5`.
    """

    value: str
    unit: str = ""
    choice: str = ""

    @property
    def variable(self) -> str:
        """The variable that the value assigns to, such as the x of "x = 5", or ""."""
        assignment = _ASSIGNMENT.match(self.value)
        return (assignment and assignment[1]) or ""

    @property
    def number(self) -> Number | None:
        """The value as a number, ignoring any "x =". None if it is a formula or a list."""
        text = self.value.partition("=")[2].strip() if self.variable else self.value
        if text.startswith("(") and text.endswith(")") and "," not in text:
            text = text[1:-1].strip()
        return _as_number(text)


def read_answer(text: str) -> FinalAnswer:
    """Parses the text of an answer."""
    if len(text) > MAX_CHARACTERS:
        return FinalAnswer(text)
    text = _without_mark_up(text)
    if choice := _read_choice(text):
        return choice
    values = []
    unit = ""
    for part in _SEPARATOR.split(text):
        value, unit = _split_unit(part.strip())
        values.append(value)
    value = _without_text_commands(", ".join(values)).replace("°", "").strip().removesuffix(".")
    return FinalAnswer(value, unit)


def as_prose(text: str) -> str:
    """Returns `text` without its mark-up, and with its units and words."""
    return _without_text_commands(_without_mark_up(text)) if len(text) <= MAX_CHARACTERS else text


def has_words(text: str) -> bool:
    """Returns whether the text holds a word, as opposed to only numbers and formulas."""
    return any(_is_word(letters[0]) for letters in _RUN_OF_LETTERS.finditer(text))


def is_qualified(text: str) -> bool:
    """Returns whether words change or deny the value, as in "not 5" and "5 or more"."""
    return bool(_QUALIFIER.search(text))


def is_attached_unit(number: str, letters: str) -> bool:
    """Returns whether letters that touch a number, as in 5cm, are a unit and not variables."""
    if _ORDINAL.search(number[-2:] + letters):
        return True
    return bool(_UNITS_ATTACHED.fullmatch(letters)) or (len(letters) > 3 and _is_word(letters))


def are_different_units(first: str, second: str) -> bool:
    """Returns whether two units are certain to differ.

    Only abbreviations are compared, since "metres" may stand for "m".
    """
    if first.removesuffix("s") == second.removesuffix("s"):
        return False
    if len(first) == len(second) == 1:
        return first.lower() != second.lower()
    return all(_is_abbreviation(unit) or unit in list("mgs") for unit in (first, second))


def _is_abbreviation(letters: str) -> bool:
    return bool(_UNITS_ATTACHED.fullmatch(letters) or _UNITS_APART.fullmatch(letters))


def _is_word(letters: str) -> bool:
    """Returns whether letters form a word. `abc` and `mgh` are products of variables."""
    lower = letters.lower()
    if len(lower) < 3 or "".join(sorted(lower)) in string.ascii_lowercase:
        return False
    if _FUNCTIONS.fullmatch(lower) or _VARIABLES.fullmatch(lower):
        return False
    return any(vowel in lower for vowel in "aeiouy")


def _without_mark_up(text: str) -> str:
    for pattern, replacement in _MARK_UP:
        text = pattern.sub(replacement, text)
    return text.strip()


def _without_text_commands(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1 ", text).split())


def _read_choice(text: str) -> FinalAnswer | None:
    """Parses an answer that starts with the letter of one choice, or returns None."""
    plain = _without_text_commands(text)
    choice = _CHOICE.match(plain)
    if choice is None:
        return None
    letter = choice[1] or choice[2]
    rest = plain[choice.end() :]
    names_another = set(_LONE_CAPITAL.findall(rest)) - {letter}
    if names_another or rest.startswith(("+", "=", "^", "/")):
        return None
    answer = read_answer(rest)
    return FinalAnswer(answer.value, answer.unit, letter)


def _split_unit(text: str) -> tuple[str, str]:
    """Splits an answer into its value and the unit that follows it, which may be ""."""
    value = text.removesuffix(".")
    unit = ""
    rest = value
    while (last := _LAST_LETTERS.search(rest)) and _is_unit(last, rest[: last.start()]):
        rest = re.sub(r"\s*(?:/|\\cdot)?\s*$", "", rest[: last.start()])
        ends_in_value = rest.endswith((*string.digits, *"})%°π", "\\pi", *_SCALES))
        if (ends_in_value or last[1]) and re.search(r"[\d\\π]", _TEXT.sub("", rest)):
            value = rest
            unit = (last[1] or last[2]).strip(" .")
    return (text, "") if is_qualified(_without_text_commands(text)) else (value, unit)


def _is_unit(last: re.Match[str], before: str) -> bool:
    """Returns whether a match of `_LAST_LETTERS` is a unit, given the text `before` it."""
    if last[1] is not None:
        letters = last[1].strip()
        is_value = (
            letters in ("i", "e", "pi", "x", "y", "z") or letters.partition(" ")[0] in _SCALES
        )
        return not is_value and bool(_UNIT_TEXT.fullmatch(letters))
    letters = last[2].partition("/")[0].rstrip(".")
    if letters in _SCALES:
        return False
    if before.endswith("°"):
        return True
    if not before.endswith(" "):
        return before[-1:].isdigit() and is_attached_unit(before, letters)
    if len(letters) == 1:
        number = FinalAnswer(before.strip()).number
        if number is None:
            return False
        is_measured = number.may_be_rounded or bool(number.match["exponent"])
        return letters in _UNIT_LETTERS or (is_measured and letters in _PHYSICAL_UNIT_LETTERS)
    return _is_abbreviation(letters) or _is_word(letters)
