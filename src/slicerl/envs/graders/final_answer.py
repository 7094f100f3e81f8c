"""Finds the one answer that a reply, or a worked solution, commits to."""

import re
from dataclasses import dataclass

from slicerl.envs.graders.numbers import Number, find_numbers, same_number

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*(\S[^\n]*?)(?=####|\n|$)")
_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)"
    r"|\\\((.{1,300}?)\\\)|\\\[((?s:.){1,300}?)\\\]"
)
_LEAD_IN = re.compile(r".*\banswer(?: is:?|:)", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!sin|cos|tan|log|exp|sqrt)[a-zA-Z]{3,}")
_GLUE = r"[\s,;$*?.()]|\\[()\[\]]|\\q?quad|\\text\{|\}|\b(?:and|or|maybe|perhaps|possibly)\b"
_BETWEEN_CANDIDATES = re.compile(rf"(?:{_GLUE})*", re.IGNORECASE)
_OR = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b", re.IGNORECASE)
_TEXT = re.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_NAMED = re.compile(r"\\(?:begin|end|operatorname)\{\w+\}")
_AMOUNT = re.compile(r"[-$]*\d[\d,]*(?:\.\d+)?(?![\d.,])")
_DECORATION = re.compile(r"\^\{?\\circ\}?|\\[!,; $()\[\]]|[$*`°~]")
_LABEL = re.compile(r"\s*(?:[a-zA-Z]\s*=|(?:[a-zA-Z]{2,}:?\s+)*)\s*")
_UNIT = re.compile(
    r"[\s.!]*|\s*(?!pi\b)(?:[a-zA-Z]{2,}|\s[mgslL]\b)(?:[a-zA-Z\s./'-]|\^\{?[23]\}?)*"
)
_PART_OF_A_FORMULA = re.compile(r"(?:\\sqrt\s*\{?|sqrt\(|√|\^[{(]?|\d\*\*)$")


@dataclass(frozen=True)
class _Mark:
    """A box or a #### line: its place in the text, and what it holds."""

    start: int
    end: int
    answer: str


def marked_answer(text: str) -> str | None:
    r"""What the last \boxed{} or #### holds.

    Several in a row come back as a list, which equals no single answer.
    """
    marks = sorted(_boxes(text) + _hashes(text), key=lambda mark: (mark.end, mark.start))
    if not marks:
        return None
    run = [marks.pop()]
    while marks and _side_by_side(text, marks[-1].end, run[-1].start):
        run.append(marks.pop())
    return ", ".join(dict.fromkeys(mark.answer for mark in reversed(run)))


def _side_by_side(text: str, end: int, next_start: int) -> bool:
    return end <= next_start and bool(_BETWEEN_CANDIDATES.fullmatch(text, end, next_start))


def unmarked_answer(text: str, numeric: bool) -> str | None:
    """The last number if a number is asked for, else the last formula."""
    return _last_number(text) if numeric else _last_formula(text)


def _last_formula(text: str) -> str | None:
    if span := _last_math_span(text):
        return _inside(span)
    last_line = text.strip().rpartition("\n")[2][-1000:]
    return _LEAD_IN.sub("", last_line).strip().removesuffix(".") or None


def _last_number(text: str) -> str | None:
    numbers = find_numbers(text)
    if not numbers or _lists_candidates(text, numbers):
        return None
    last = numbers[-1]
    span = _last_math_span(text)
    if span and span.start() <= last.start < span.end() and not has_words(_inside(span)):
        return _inside(span).rpartition("=")[2]
    after_operator = _PART_OF_A_FORMULA.search(text, max(last.start - 10, 0), last.start)
    if after_operator or text.startswith(("\\pi", "π"), last.end):
        return None
    return text[last.start : last.end]


def _last_math_span(text: str) -> re.Match[str] | None:
    spans = list(_MATH_SPAN.finditer(text))
    return spans[-1] if spans else None


def _inside(span: re.Match[str]) -> str:
    return span[span.lastindex or 0]


def plain_number(answer: str) -> Number | None:
    """The number that `answer` is, apart from a currency, a unit or "x =".

    None for a formula or a list.
    """
    text = _TEXT.sub(r" \1", answer).replace("\\,", "")
    numbers = find_numbers(text)
    if len(numbers) != 1:
        return None
    (number,) = numbers
    before = _DECORATION.sub("", text[: number.start])
    after = _DECORATION.sub("", text[number.end :]).rstrip(" €£")
    return number if _LABEL.fullmatch(before) and _UNIT.fullmatch(after) else None


def has_words(text: str) -> bool:
    r"""Whether `text` is prose. Words inside \text{} or \begin{} belong to a formula."""
    outside = _NAMED.sub("", _TEXT.sub("", text))
    return bool(_WORD.search(outside))


def bare(answer: str) -> str:
    """`answer` without the spaces and mark-up that do not change it."""
    unwrapped = _TEXT.sub(lambda match: match[1].lower(), answer)
    return re.sub(r"\s+|\$|\\left|\\right", "", unwrapped).removesuffix(".")


def _boxes(text: str) -> list[_Mark]:
    closing = _closing_braces(text)
    boxes = []
    for box in _BOX.finditer(text):
        if box[1]:
            boxes.append(_Mark(box.start(), box.end(), box[1].removesuffix(".")))
        elif box.end() in closing:
            end = closing[box.end()]
            if content := text[box.end() : end].strip():
                boxes.append(_Mark(box.start(), end + 1, content))
    return boxes


def _closing_braces(text: str) -> dict[int, int]:
    """Maps the place after each opening brace to that of the brace which closes it."""
    closing = {}
    open_braces = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            open_braces.append(brace.end())
        elif brace[0] == "}" and open_braces:
            closing[open_braces.pop()] = brace.start()
    return closing


def _hashes(text: str) -> list[_Mark]:
    """#### also starts a Markdown heading. One of those has words in it, and text below it."""
    marks = []
    end = len(text.rstrip())
    for match in _HASHES.finditer(text):
        content = match[1].strip()
        is_heading = match.end() < end and has_words(content) and not _AMOUNT.match(content)
        if not is_heading and not _BOX.search(content):
            marks.append(_Mark(match.start(), match.end(), content))
    return marks


def _lists_candidates(text: str, numbers: list[Number]) -> bool:
    """Whether the reply ends as "4 or 5", "4, 5" or "3 4 5" do. "In 2020, 5 came" does not."""
    run = numbers[-1:]
    for number in reversed(numbers[-3:-1]):
        if not _side_by_side(text, number.end, run[0].start):
            break
        run.insert(0, number)
    if all(same_number(number, run[-1]) for number in run[:-1]):
        return False
    if len({number.value for number in run}) == 3:
        return True

    previous, last = run[-2:]
    between = text[previous.end : last.start]
    if _OR.search(between) and not same_number(previous, last):
        return True
    ends_a_list = between.strip() in (",", ";") and not has_words(text[last.end :])
    return ends_a_list and previous.value != last.value
