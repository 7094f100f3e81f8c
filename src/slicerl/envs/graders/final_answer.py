"""Finds the one answer that a reply, or a worked solution, commits to."""

import re

from slicerl.envs.graders.numbers import Number, find_numbers, same_number

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*(\S[^\n]*?)(?=####|\n|$)")
_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)|\\\((.{1,300}?)\\\)|\\\[((?s:.){1,300}?)\\\]"
)
_LEAD_IN = re.compile(r".*\banswer(?: is:?|:)", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!sin|cos|tan|log|exp|sqrt)[a-zA-Z]{3,}")
_GLUE = r"[\s,;$*?.()]|\\[()\[\]]|\\q?quad|\\text\{|\}|\b(?:and|or|maybe|perhaps|possibly)\b"
_BETWEEN_CANDIDATES = re.compile(rf"(?:{_GLUE})*", re.IGNORECASE)
_OR = re.compile(r"\b(?:or|maybe|perhaps|possibly)\b", re.IGNORECASE)
_TEXT = re.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"\^\{?\\circ\}?|\\[!,; $()\[\]]|[$*`°~]")
_LABEL = re.compile(r"\s*(?:[a-zA-Z]\s*=|(?:[a-zA-Z]{2,}:?\s+)*)\s*")
_UNIT = re.compile(
    r"[\s.!]*|\s*(?!pi\b)(?:[a-zA-Z]{2,}|\s[mgslL]\b)(?:[a-zA-Z\s./'-]|\^\{?[23]\}?)*"
)
_PART_OF_A_FORMULA = re.compile(r"(?:\\sqrt\s*\{?|sqrt\(|√|\^[{(]?|\d\*\*)$")


def marked_answer(text: str) -> str | None:
    r"""What the last \boxed{} or #### holds. Several in a row come back as a list, which equals no single answer."""
    marks = sorted(_boxes(text) + _hashes(text), key=lambda mark: (mark[1], mark[0]))
    if not marks:
        return None
    start, _, last = marks.pop()
    answers = [last]
    while (
        marks and marks[-1][1] <= start and _BETWEEN_CANDIDATES.fullmatch(text, marks[-1][1], start)
    ):
        start, _, answer = marks.pop()
        answers.append(answer)
    return ", ".join(dict.fromkeys(reversed(answers)))


def unmarked_answer(text: str, numeric: bool) -> str | None:
    """The last number if a number is asked for, else the last formula."""
    spans = [(match.span(), match[match.lastindex or 0]) for match in _MATH_SPAN.finditer(text)]
    if not numeric:
        last_line = _LEAD_IN.sub("", text.strip().rpartition("\n")[2][-1000:])
        return spans[-1][1] if spans else last_line.strip().removesuffix(".") or None
    numbers = find_numbers(text)
    if not numbers or _lists_candidates(text, numbers):
        return None
    last = numbers[-1]
    for (start, end), formula in spans[-1:]:
        if start <= last.start < end and not has_words(formula):
            return formula.rpartition("=")[2]
    if _PART_OF_A_FORMULA.search(text, max(last.start - 10, 0), last.start) or text.startswith(
        ("\\pi", "π"), last.end
    ):
        return None
    return text[last.start : last.end]


def plain_number(answer: str) -> Number | None:
    """The number that `answer` is, apart from a currency, a unit or "x =". None for a formula or a list."""
    text = _TEXT.sub(r" \1", answer).replace("\\,", "")
    numbers = find_numbers(text)
    if len(numbers) != 1:
        return None
    before, after = (
        _DECORATION.sub("", part) for part in (text[: numbers[0].start], text[numbers[0].end :])
    )
    return numbers[0] if _LABEL.fullmatch(before) and _UNIT.fullmatch(after.rstrip(" €£")) else None


def has_words(text: str) -> bool:
    r"""Whether `text` is prose. Words inside \text{} or \begin{} belong to a formula."""
    return bool(
        _WORD.search(re.sub(r"\\(?:begin|end|operatorname)\{\w+\}", "", _TEXT.sub("", text)))
    )


def bare(answer: str) -> str:
    """`answer` without the spaces and mark-up that do not change it."""
    return re.sub(
        r"\s+|\$|\\left|\\right", "", _TEXT.sub(lambda match: match[1].lower(), answer)
    ).removesuffix(".")


def _boxes(text: str) -> list[tuple[int, int, str]]:
    closing, open_braces = {}, []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            open_braces.append(brace.end())
        elif brace[0] == "}" and open_braces:
            closing[open_braces.pop()] = brace.start()
    boxes = []
    for box in _BOX.finditer(text):
        if box[1]:
            boxes.append((*box.span(), box[1].removesuffix(".")))
        elif box.end() in closing and (content := text[box.end() : closing[box.end()]].strip()):
            boxes.append((box.start(), closing[box.end()] + 1, content))
    return boxes


def _hashes(text: str) -> list[tuple[int, int, str]]:
    """#### also starts a Markdown heading. One of those has words in it, and text below it."""
    marks = []
    end = len(text.rstrip())
    for match in _HASHES.finditer(text):
        content = match[1].strip()
        heading = (
            match.end() < end
            and has_words(content)
            and not re.match(r"[-$]*\d[\d,]*(?:\.\d+)?(?![\d.,])", content)
        )
        if not heading and not _BOX.search(content):
            marks.append((*match.span(), content))
    return marks


def _lists_candidates(text: str, numbers: list[Number]) -> bool:
    """Whether the reply ends as "4 or 5", "4, 5" or "3 4 5" do. "In 2020, 5 came" does not."""
    run = numbers[-1:]
    for number in reversed(numbers[-3:-1]):
        if not _BETWEEN_CANDIDATES.fullmatch(text, number.end, run[0].start):
            break
        run.insert(0, number)
    if all(same_number(number, run[-1]) for number in run[:-1]):
        return False
    between, after = text[run[-2].end : run[-1].start], text[run[-1].end :]
    if _OR.search(between) and not same_number(run[-2], run[-1]):
        return True
    distinct = len({number.value for number in run})
    return distinct == 3 or (
        between.strip() in (",", ";") and run[-2].value != run[-1].value and not has_words(after)
    )
