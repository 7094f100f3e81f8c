"""Reduces a final answer to its value: no mark-up, no unit, and any choice's letter set apart.

math-verify's own clean-up is not used for units: it takes the `ab` of `2ab` for one.
"""

import re
import string
from dataclasses import dataclass

from slicerl.envs.graders.numbers import SCALES, Number, as_number

MAX_CHARACTERS = 500
"""A longer answer is only compared as it is written."""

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
_SEPARATOR = re.compile(r",? ?(?:\\text\{ ?(?:and|or) ?\}|\b(?:and|or)\b) ?|, |; ?")
_LAST_LETTERS = re.compile(
    rf"(?:{_TEXT.pattern}|(?<![\\a-zA-Z])([a-zA-Z][a-zA-Z./']*))(?:\^\{{?-?[123]\}}?)?$"
)
_UNIT_TEXT = re.compile(r"(?:[a-zA-Zµμ°Ω ./'-]|\^\{?-?\d\}?|\\cdot)*")
_UNITS_ATTACHED = re.compile(r"[ckm]m|kg|ml|ft|oz|lbs?|hrs?|min|[km]ph|[ap]m")
_ORDINAL = re.compile(r"(?:1st|2nd|3rd|(?:[04-9]|1\d)th)$")
_UNITS_APART = re.compile(r"m[gsiL]|in|yds?|sq|cu|yrs?|k?Hz|k[JWN]|[ap]\.m")
_UNIT_LETTERS = "mgslLh"
_PHYSICAL_UNIT_LETTERS = "ACJKNVW"
_VARIABLES = re.compile(r"ab[a-z]|[a-z]{0,2}(?:xy|yz)[a-z]?")
_FUNCTIONS = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|exp|sqrt|inf|infinity")
_RUN_OF_LETTERS = re.compile(r"(?<![^\s(\"*-])[a-zA-Z]{3,}(?![^\s.,:;!?)'\"*-])")
_QUALIFIER = re.compile(
    r"n't\b|\bthan\s*-?\d|\b(?:not|no|never|cannot|neither|or|except|wrong|incorrect|negative"
    r"|but|plus|minus|root|factorial|hundred|at least|at most"
    r"|(?:over|under|above|below|between|twice|double|triple|half of)(?= -?\d))\b"
    r"|\d (?:squared|cubed)\s*$",
    re.IGNORECASE,
)
_CHOICE = re.compile(
    r"(?:(?:[Oo]ption|[Cc]hoice) )?"
    r"(?:\(([A-J])\)(?=$|[ .,:\d\\])|([A-J])(?=$|[).:,](?: |$)| (?:because|since)\b))[).:, ]*"
)
_LONE_CAPITAL = re.compile(r"(?<![\w\\°])[A-HJ](?!\w)")
_ASSIGNMENT = re.compile(r"(?:([a-zA-Z]) ?= ?)?")


@dataclass(frozen=True)
class FinalAnswer:
    """`x = 5 cm` has the value `x = 5` and the unit `cm`. `(B) 5` has the choice `B`."""

    value: str
    unit: str = ""
    choice: str = ""

    @property
    def variable(self) -> str:
        assignment = _ASSIGNMENT.match(self.value)
        return (assignment and assignment[1]) or ""

    @property
    def number(self) -> Number | None:
        """The number that the value is, apart from "x =". None for a formula or a list."""
        text = self.value.partition("=")[2].strip() if self.variable else self.value
        if text.startswith("(") and text.endswith(")") and "," not in text:
            text = text[1:-1].strip()
        return as_number(text)


def read_answer(text: str) -> FinalAnswer:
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
    value = _unwrapped(", ".join(values)).replace("°", "").strip().removesuffix(".")
    return FinalAnswer(value, unit)


def as_prose(text: str) -> str:
    """`text` as it would be read aloud, with its units and words."""
    return _unwrapped(_without_mark_up(text)) if len(text) <= MAX_CHARACTERS else text


def has_words(text: str) -> bool:
    return any(_is_word(letters[0]) for letters in _RUN_OF_LETTERS.finditer(text))


def is_qualified(text: str) -> bool:
    """Whether words change or deny the value, as in "not 5" and "5 or more"."""
    return bool(_QUALIFIER.search(text))


def is_attached_unit(number: str, letters: str) -> bool:
    """Whether letters that touch a number, as in 5cm, are a unit. Most could be variables."""
    if _ORDINAL.search(number[-2:] + letters):
        return True
    return bool(_UNITS_ATTACHED.fullmatch(letters)) or (len(letters) > 3 and _is_word(letters))


def are_different_units(first: str, second: str) -> bool:
    """Only abbreviations are told apart, since "metres" may stand for "m"."""
    if first.removesuffix("s") == second.removesuffix("s"):
        return False
    if len(first) == len(second) == 1:
        return first.lower() != second.lower()
    return all(_is_abbreviation(unit) or unit in list("mgs") for unit in (first, second))


def _is_abbreviation(letters: str) -> bool:
    return bool(_UNITS_ATTACHED.fullmatch(letters) or _UNITS_APART.fullmatch(letters))


def _is_word(letters: str) -> bool:
    """`abc` and `mgh` are products of variables."""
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


def _unwrapped(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1 ", text).split())


def _read_choice(text: str) -> FinalAnswer | None:
    plain = _unwrapped(text)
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
    """The value, and the letters of the unit that follows it."""
    value = text.removesuffix(".")
    unit = ""
    rest = value
    while (last := _LAST_LETTERS.search(rest)) and _is_unit(last, rest[: last.start()]):
        rest = re.sub(r"\s*(?:/|\\cdot)?\s*$", "", rest[: last.start()])
        ends_in_value = rest.endswith((*string.digits, *"})%°π", "\\pi", *SCALES))
        if (ends_in_value or last[1]) and re.search(r"[\d\\π]", _TEXT.sub("", rest)):
            value = rest
            unit = (last[1] or last[2]).strip(" .")
    return (text, "") if is_qualified(_unwrapped(text)) else (value, unit)


def _is_unit(last: re.Match[str], before: str) -> bool:
    if last[1] is not None:
        letters = last[1].strip()
        is_value = letters in ("i", "e", "pi", "x", "y", "z") or letters.partition(" ")[0] in SCALES
        return not is_value and bool(_UNIT_TEXT.fullmatch(letters))
    letters = last[2].partition("/")[0].rstrip(".")
    if letters in SCALES:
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
