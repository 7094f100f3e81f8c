"""Parses numbers and answers as people write them: with separators, mark-up, units and choices.

Numbers become exact fractions, and no expression is evaluated. math-verify's own clean-up is not
used, since it takes the `ab` of `2ab` for a unit.
"""

import math
import operator
import re
import string
import unicodedata
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

MAX_CHARACTERS = 500
"""The longest answer that is parsed. A longer one is only compared as it is written."""

# Numbers.
_PARTS = ["third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth", "eleventh"]
_POWERS = ["thousand", "million", "billion", "trillion", "quadrillion", "quintillion"]
_MULTIPLES = {"hundred": 100} | {word: 1000**power for power, word in enumerate(_POWERS, 1)}
_DIVISORS = {word: parts for parts, word in enumerate([*_PARTS, "twelfth"], 3)}
_DIVISORS |= {"half": 2, "halve": 2, "quarter": 4} | {f"{w}th": n for w, n in _MULTIPLES.items()}
_MULTIPLES |= {"dozen": 12, "lakh": 10**5, "crore": 10**7, "mn": 10**6, "bn": 10**9}
# A word that scales the number before it. The "third" of "5 third graders" does not.
_SCALE = re.compile(
    rf"(%|per ?cent\b)|({'|'.join(_MULTIPLES)})s?\b"
    rf"|({'|'.join(_DIVISORS)})(?:s\b|\b(?![ -](?!of\b)[a-z]))",
    re.IGNORECASE,
)
# "minus 5", though not in "7 minus 5" or "plus or minus 5".
_SIGN = re.compile(r"(?i)(?<!\d )(?<!or )\b(?:minus|negative) ?(\}?)[ ~]?(?=[$*]*(?:\.?\d|\\))")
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
    (?P<scale>(?:(?:-|(?:[ *$~]|\\text\{{|\\[,;)]?){{0,5}})(?-x:{_SCALE.pattern})){{0,3}})
    """,
    re.VERBOSE | re.IGNORECASE,
)
# The text before the exponent of a unit, such as the 2 of cm^2, which is not a number of its own.
_UNIT_POWER = re.compile(r"(?:(?<![a-zA-Z])(?:[ck]?m|mm|ft|in|yd|units?)|[a-z]\})\^\{?$")
# A fraction in disguise: a sign such as ½, or a repeating decimal such as 0.1\overline{6}.
_FRACTION = re.compile(
    r"[¼-¾⅐-⅞]|(?<![\d.])(?P<whole>\d{0,20})\.(?P<fixed>\d{0,20})"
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
        (r"\*\*(.{1,500}?)\*\*(?![\w(])|^ ?\*(.+)\*\.? ?$", r"\1\2"),
        (r"^ ?(?:\*\*|\\approx|≈)|\*\*\.? ?$", ""),
        (r"(?<=\d) (?=\d{3}(?: \d{3}){0,9}$)", ","),
    ]
]
IN_TEXT = re.compile(r"\\(?:text|mbox)")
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
_SHORT_WORDS = {"no", "up", "on", "in", "go", "do", "to", "he", "we", "us", "ok"}
_FUNCTIONS = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|exp|sqrt|inf|infinity")
_RUN_OF_LETTERS = re.compile(r"(?<![^\s(\"*-])[a-zA-Z]{3,}(?![^\s.,:;!?)'\"*-])")
# Words after a number that make it part of another value, as in "5 and a half".
CHANGED_BY = (
    r" (?:factorial|pi|(?:squared|cubed)(?! \w)|(?:\w+ )?below zero|\w+(?:teen|tie)ths?"
    r"|and \w+[ -](?:half|thirds?|quarters?|\w+ths?)"
    r"|(?:times|over|point) (?:one|two|three|four|five|six|seven|eight|nine|ten))\b"
)
# Words that deny a value or change it, as in "not 5" and "5 or more".
QUALIFIER = re.compile(
    r"n't\b|\bthan\s*-?\d|\b(?:not|no|never|cannot|neither|or|except|wrong|incorrect|negative"
    r"|but|plus|minus|root|factorial|at least|at most"
    rf"|(?:over|under|above|below|between|twice|double|triple|half of)(?= -?\d))\b|\d{CHANGED_BY}",
    re.IGNORECASE,
)

# The letter that starts a multiple-choice answer, as in "(B) 5" or "Option C".
_CHOICE = re.compile(
    r"(?:(?:[Oo]ption|[Cc]hoice) )?"
    r"(?:\(([A-J])\)(?=$|[ .,:\d\\])|([A-J])(?=$|[).:,](?: |$)| (?:because|since)\b))[).:, ]*"
)
_LONE_CAPITAL = re.compile(r"(?<![\w\\°])[A-HJ](?!\w)")


@dataclass(frozen=True)
class Number:
    """A number that was found in a text, together with any scale, as in "5 million"."""

    match: re.Match[str]
    start: int
    end: int

    @cached_property  # A reply has many numbers, and only the last few need a value.
    def value(self) -> Fraction | None:
        """The exact value, or None if there is none, as for 1/0."""
        try:
            top = self._part("top", "short_top", "mixed_top", "plain")
            bottom = self._part("bottom", "short_bottom", "mixed_bottom", "divisor", default="1")
            power = Fraction(10) ** int(self._part("exponent"))
            value = self._part("whole", "mixed") + top / bottom * power
        except (ZeroDivisionError, ValueError):  # Python refuses to read more than 4,300 digits.
            return None
        for percent, times, part in _SCALE.findall(self.match["scale"].lower()):
            value *= Fraction(_MULTIPLES.get(times, 1), 100 if percent else _DIVISORS.get(part, 1))
        return -value if self.match["minus"] else value

    @property
    def may_be_rounded(self) -> bool:
        return "." in self.match[0]

    def _part(self, *names: str, default: str = "0") -> Fraction:
        text = next(filter(None, map(self.match.group, names)), default)
        return Fraction(re.sub(_THOUSANDS, "", text).replace("\u2212", "-"))


def find_numbers(text: str) -> list[Number]:
    """Returns every number in the text, in order."""
    numbers = (Number(match, *match.span()) for match in _NUMBER.finditer(text))
    return [number for number in numbers if not ends_with(_UNIT_POWER, text, number.start)]


def ends_with(pattern: re.Pattern[str], text: str, end: int) -> bool:
    """Returns whether `pattern`, which ends in $, matches the text just before `end`."""
    return bool(pattern.search(text, max(end - 20, 0), end))


def same_number(a: Number, b: Number) -> bool:
    """Returns whether two numbers are equal, allowing for the rounding of a decimal.

    A question may ask "what percentage", so "50%" equals both 50 and 0.5.
    """
    if a.value is None or b.value is None:
        return False
    equal = is_close if a.may_be_rounded or b.may_be_rounded else operator.eq
    a_factor, b_factor = (100 if re.search("(?i)%|cent", one.match[0]) else 1 for one in (a, b))
    return equal(a.value, b.value) or equal(a.value * a_factor, b.value * b_factor)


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
    r"""Rewrites `x²` as `x^{2}`, "minus 5" as -5, and `½` and `0.\overline{3}` as fractions."""
    text = re.sub("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+", r"^{\g<0>}", text).translate(_SUPERSCRIPTS)
    return _SIGN.sub(r"\1-", _FRACTION.sub(_latex_fraction, text))


def _latex_fraction(match: re.Match[str]) -> str:
    if cycle := match["cycle"] or match["digit"]:
        value = Fraction(f"0{match['whole']}.{match['fixed']}0")
        value += Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(match["fixed"]))
    else:
        value = Fraction(unicodedata.numeric(match[0])).limit_denominator(10)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


@dataclass(frozen=True)
class FinalAnswer:
    """An answer, split into its value, its unit and the letter of its choice.

    `(B) x = 5 cm` has the choice `B`, the value `x = 5` and the unit `cm`.
    """

    value: str
    unit: str = ""
    choice: str = ""
    is_text: bool = False
    """Whether it is words, such as a name, which are compared by their spelling."""

    @property
    def variable(self) -> str:
        """The variable that the value assigns to, such as the x of "x = 5", or ""."""
        return self.value[0] if re.match("[a-zA-Z] ?=", self.value) else ""

    @property
    def number(self) -> Number | None:
        """The value as a number, ignoring any "x =". None if it is a formula or a list."""
        text = self.value.partition("=")[2].strip() if self.variable else self.value
        if text.startswith("(") and text.endswith(")") and "," not in text:
            text = text[1:-1].strip()
        match = _NUMBER.fullmatch(text)
        return Number(match, *match.span()) if match else None


def read_answer(written: str) -> FinalAnswer:
    """Parses the text of an answer."""
    if len(written) > MAX_CHARACTERS:
        return FinalAnswer(as_prose(written).removesuffix("."), is_text=has_words(written))
    if choice := _read_choice(as_prose(written)):
        return choice
    parts = [_split_unit(part.strip()) for part in _SEPARATOR.split(_without_mark_up(written))]
    values, units = zip(*parts, strict=True)
    value = _without_text_commands(", ".join(values)).replace("°", "").strip().removesuffix(".")
    is_word = value.lower() in _SHORT_WORDS or (value.isalpha() and bool(IN_TEXT.search(written)))
    return FinalAnswer(value, units[-1], is_text=is_word or has_words(value))


def as_prose(text: str) -> str:
    """Returns `text` without its mark-up, and with its units and words."""
    return _without_text_commands(_without_mark_up(text))


def has_words(text: str) -> bool:
    """Returns whether the text holds a word, as opposed to only numbers and formulas."""
    return any(_is_word(letters[0]) for letters in _RUN_OF_LETTERS.finditer(text))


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


def _read_choice(plain: str) -> FinalAnswer | None:
    """Parses an answer that starts with the letter of one choice, or returns None."""
    choice = _CHOICE.match(plain)
    if choice is None:
        return None
    letter = choice[1] or choice[2]
    rest = plain[choice.end() :]
    names_another = set(_LONE_CAPITAL.findall(rest)) - {letter}
    if names_another or rest.startswith(("+", "=", "^", "/")):
        return None
    return replace(read_answer(rest), choice=letter)


def _split_unit(text: str) -> tuple[str, str]:
    """Splits an answer into its value and the unit that follows it, which may be ""."""
    rest = value = text.removesuffix(".")
    unit = ""
    while (last := _LAST_LETTERS.search(rest)) and _is_unit(last, rest[: last.start()]):
        rest = re.sub(r"\s*(?:/|\\cdot)?\s*$", "", rest[: last.start()])
        ends_in_value = rest.endswith((*string.digits, *"})%°π", "\\pi"))
        if (ends_in_value or last[1]) and re.search(r"[\d\\π]", _TEXT.sub("", rest)):
            value = rest
            unit = (last[1] or last[2]).strip(" .")
    return (text, "") if QUALIFIER.search(_without_text_commands(text)) else (value, unit)


def _is_unit(last: re.Match[str], before: str) -> bool:
    """Returns whether a match of `_LAST_LETTERS` is a unit, given the text `before` it."""
    letters = last[2].partition("/")[0].rstrip(".") if last[2] else last[1].strip()
    if _SCALE.match(letters) or (letters in ("i", "e", "k", "pi", "x", "y", "z") and not last[2]):
        return False
    if not last[2]:
        return bool(_UNIT_TEXT.fullmatch(letters))
    if before.endswith("°"):
        return True
    if not before.endswith(" "):
        return before[-1:].isdigit() and is_attached_unit(before, letters)
    if len(letters) == 1 and (number := FinalAnswer(before.strip()).number):
        is_measured = number.may_be_rounded or bool(number.match["exponent"])
        return letters in _UNIT_LETTERS or (is_measured and letters in _PHYSICAL_UNIT_LETTERS)
    return _is_abbreviation(letters) or _is_word(letters)
