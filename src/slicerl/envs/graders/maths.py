"""The `math_answer` grader, which finds a reply's final answer and compares it with the gold.

math-verify's own search for the answer is not used, since it rewards an answer that was withdrawn
or that is one of several candidates.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from slicerl.chat.messages import after_thinking
from slicerl.envs.graders.notation import (
    FinalAnswer,
    Number,
    are_different_units,
    as_prose,
    as_text,
    find_numbers,
    has_words,
    in_plain_latex,
    is_attached_unit,
    is_qualified,
    read_answer,
    same_number,
)

# Choices in prose. Mark-up may stand on either side of the letter, as in **(C)**.
_OPENERS = r"""(?:[\s*_"'$(\[{:]|\\[a-z]{4,6}\{|\\\(){0,12}+"""
_CLOSERS = r"""(?:[*_"'$)\]}]|\\\)){0,12}+"""
_VERBS = (
    r"(?:answer|option|choice)(?: is| (?:must|should|would) be|\**:)"
    r"|pick|choose|select|go with|(?<!if )it(?:['\u2019]s| is)"
)
# "The answer is C" or "I pick C", with the letter `after`; "C is correct", with it `before`.
_PICK = re.compile(
    rf"""
      (?i:\b(?-x:{_VERBS})){_OPENERS}(?i:(?:option|choice){_OPENERS})?(?P<after>[A-J])(?![^\W_]|_\w{2}|_\d){_CLOSERS}
    | \b(?P<before>[A-J]){_CLOSERS}[ ]is[ ](?:the[ ])?(?:correct|right|answer)(?![-\w])
    """,
    re.VERBOSE,
)
_DOUBT_BEFORE = re.compile(rf"(?:n't|\b(?:not|never|nor|or|and|if))(?: option)?{_OPENERS}$", re.I)
_ANOTHER_OR_A_FORMULA = re.compile(
    rf"[ ,]*(?:\b(?:or|and)\b|[,/&]){_OPENERS}(?:maybe )?(?:[A-H]|J)\b| ?[+=^_]|'\w"
)
# What follows an "A" or "I" that is an ordinary word.
_NOUN_OR_VERB = re.compile(r" (?!because|since|as\b|is\b)[a-z]")
_LATER_ANSWER = re.compile(r"\banswer(?: is|\**:)|\b(?:that|this) is wrong", re.IGNORECASE)

# Marks: \boxed{5}, #### 5 and <answer>5</answer>.
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*(\S[^\n]*?)(?=####|\n|$)")
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)(</answer>)?", re.DOTALL | re.IGNORECASE)
# The words before an empty mark that is only mentioned, as in "I will put it in \boxed{}".
_MENTION_BEFORE = re.compile(r"\b(?:in|into|within|inside|us(?:e|ing))(?: an?| the)? [$`\\(]*$")
_AMOUNT = re.compile(r"[-$]*\d[\d,]*(?:\.\d+)?(?![\d.,])")
# What follows a mark to withdraw it ("no, that is wrong") or replace it ("wait, the answer is").
_RETRACTION = re.compile(
    r"(?:[$\\)]*|(?:(?!\b(?:if|whether)\b)\D){0,40}?\b(?:that|this|it|which))"
    r"(?:['\u2019]s| is| was) (?:wrong|incorrect|not (?:right|correct))",
    re.IGNORECASE,
)
_CORRECTION = re.compile(
    r"\b(?:actually|wait|no|correction|sorry|oops|mistake)\b.{0,80}?"
    r"\banswer (?:is|should be):? *+(.+)",
    re.IGNORECASE,
)

# Answers with no mark. A formula stands between $ $, $$ $$, \( \) or \[ \].
_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)"
    r"|\\\((.{1,300}?)\\\)|\\\[((?s:.){1,300}?)\\\]"
)
_LEAD_IN = re.compile(
    r"\b(?:answers?|option|choice)(?: is\b| are\b|\**:):?(?:\*\*(?=\s))?\s*+", re.IGNORECASE
)
# What may stand between two candidate answers, as in "4, or maybe 5".
_GLUE = r"[\s,;$*?.()]|\\[()\[\]]|\\q?quad|\\text\{|\}|\b(?:and|or|maybe|perhaps|possibly)\b"
_BETWEEN_CANDIDATES = re.compile(rf"(?:{_GLUE})*", re.IGNORECASE)
_JOINING_WORD = re.compile(r"\b(?:and|or|maybe|perhaps|possibly)\b", re.IGNORECASE)
# The words before a number or a mark that deny it, as in "is not 5" and "less than 5".
_DENIED_BEFORE = re.compile(
    r"(?:(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)?|\b(?:less|greater) than|\bnegative"
    r"|[≠≤≥±]|!=|\s[<>]=?)[\s*$]*$",
    re.IGNORECASE,
)
_DENIED_MARK = re.compile(r"(?:\bis not|\bisn't|not be) [*$\\(]*$")
# The text around a number that makes it only a part of the answer, as in \sqrt{2} and 2\pi.
_FORMULA_BEFORE = re.compile(r"(?:\\sqrt\s*\{?|sqrt\(|√|\^[{(]?-?|\d\*\*|\\pm\s*)$")
_FORMULA_AFTER = re.compile(r"\\pi|π|\^(?!\{?\\circ)| or (?:more|less|fewer)\b| is (?:not|wrong)\b")
_PROSE_UNIT = re.compile(r"[mgshlLAVW]|m[gsL]|[kKMGT][bB]")
_LETTERS = re.compile(r"[a-zA-Z]+")


@dataclass(frozen=True)
class _GoldAnswer:
    """The reference answer of a problem."""

    answer: FinalAnswer
    is_text: bool = False
    """Whether it is words, such as a name, which are compared by their spelling."""


@dataclass(frozen=True)
class _Mark:
    """A box, an <answer> tag, a #### line or a formula, with its place in the text."""

    start: int
    end: int
    answer: str
    """Its content, or "" if it is empty or was never closed."""


def math_answer(response: str, answer: object) -> float | None:
    r"""Returns 1 if the reply's final answer equals `answer`, and 0 if not.

    The final answer is the content of the last \boxed{}, <answer> or ####, or else the last number.
    `answer` may be a worked solution that marks its answer in the same ways.

    Returns None, for no grade, if `answer` is not maths or the comparison runs out of time.
    """
    gold = _read_gold(answer)
    if gold is None:
        return None
    choice = bool(gold.answer.choice)
    numeric = gold.answer.number is not None and not choice
    written = final_answer(in_plain_latex(after_thinking(response)), numeric, choice)
    if written is None:
        return 0.0
    given = read_answer(written)
    if gold.answer.number is not None and has_words(given.value) and not given.choice:
        given = _number_in_words(written) or given
    same = _is_same(given, gold)
    return None if same is None else float(same)


def is_maths(answer: object) -> bool:
    """Returns whether `math_answer` can grade replies against this gold answer."""
    return _read_gold(answer) is not None


def _read_gold(answer: object) -> _GoldAnswer | None:
    """Parses a row's answer. Returns None if it is not maths."""
    if isinstance(answer, list | tuple) and len(answer) == 1:
        answer = answer[0]
    if answer is None or isinstance(answer, bool | Mapping | list | tuple):
        return None
    text = in_plain_latex(as_text(answer).strip())
    marked = marked_answer(text)
    written = marked or text
    gold = read_answer(written)
    if gold.choice:
        return _GoldAnswer(gold)
    is_in_text = bool(re.search(r"\\(?:text|mbox)", written))
    if not has_words(gold.value):
        is_text = is_in_text and gold.value.isalpha()
        return _GoldAnswer(gold, is_text) if re.search(r"[\w∞∅]", gold.value) else None
    if is_in_text and len(find_numbers(written)) != 1:
        return _GoldAnswer(gold, is_text=True)
    if not marked and not is_in_text:
        number = _last_number(written)  # It is a worked solution with no mark.
        return _GoldAnswer(read_answer(number)) if number else None
    stated = _number_in_words(written)
    return _GoldAnswer(stated) if stated else _GoldAnswer(gold, is_text=True)


def _number_in_words(written: str) -> FinalAnswer | None:
    """Returns the number that a phrase states: 5 for "She has 5 left", and None for "not 5"."""
    prose = as_prose(written)
    number = None if is_qualified(prose) else _last_number(prose)
    return read_answer(number) if number else None


def _is_same(given: FinalAnswer, gold: _GoldAnswer) -> bool | None:
    """Compares two answers, with the cheapest tests first. None means that time ran out."""
    expected = gold.answer
    if expected.choice:
        letter = given.choice or given.value.strip("()").upper()
        if len(letter) == 1 and letter.isalpha():
            return letter == expected.choice
    if given.choice and expected.value.strip("()") == given.choice.lower():
        return True

    if given.number and ", " in expected.value:  # The gold is a list, so 60,120 is two values.
        given = replace(given, value=given.value.replace(",", ", "))
    if not given.value or not expected.value or are_different_units(given.unit, expected.unit):
        return False
    if _without_spaces(given.value) == _without_spaces(expected.value):
        return True
    if _without_spaces(_with_unit(given).value) == _without_spaces(_with_unit(expected).value):
        return True
    if gold.is_text:
        return _without_spaces(given.value).casefold() == _without_spaces(expected.value).casefold()

    if given.variable and expected.variable and given.variable != expected.variable:
        return given.number is None and _is_same_formula(given, expected)
    if given.number and expected.number:
        return same_number(given.number, expected.number)
    if has_words(given.value):
        return False
    same = _is_same_formula(given, expected)
    if same is False and bool(given.unit) != bool(expected.unit):
        # What looked like a unit may be a product: the km of 2km can be k times m.
        return _is_same_formula(_with_unit(given), _with_unit(expected))
    return same


def _with_unit(answer: FinalAnswer) -> FinalAnswer:
    """Returns the answer with its unit read as part of the value."""
    return FinalAnswer(answer.value + answer.unit)


def _without_spaces(value: str) -> str:
    """Removes all spaces but those that separate two numbers."""
    return re.sub(r"(?<![\d,]) | (?!\d)", "", value)


def _is_same_formula(given: FinalAnswer, gold: FinalAnswer) -> bool | None:
    # SymPy takes a second to import, and numbers do not need it.
    from slicerl.envs.graders.formulas import same_formula

    return same_formula(given.value, gold.value)


def final_answer(reply: str, numeric: bool, choice: bool = False) -> str | None:
    """Returns the text of the one answer that a reply commits to, or None.

    That is the marked answer, if there is one. Otherwise it is the last number if `numeric` is set,
    or else the last formula. With `choice`, a letter that the reply picks takes precedence over a
    formula.
    """
    marks = _marks(reply)
    if marks:
        last = marks[-1]
        retraction = _RETRACTION.match(reply, last.end)
        is_denied = _ends_with(_DENIED_MARK, reply, last.start)
        if last.answer and not retraction and not is_denied:
            marked = _correction(reply, last) or _last_answers(reply, marks)
            is_sentence = not numeric and _LEAD_IN.search(marked)
            return _stated_answer(marked, choice) if is_sentence else marked
        # An empty or unclosed box withdraws all before it, as "no, that is wrong" does.
        reply = reply[retraction.end() if retraction else last.end :]
    if not numeric:
        return _stated_answer(reply, choice)
    is_only_a_number = read_answer(reply).number is not None
    return reply if is_only_a_number else _last_number(reply)


def marked_answer(text: str) -> str | None:
    r"""Returns the content of the last \boxed{}, <answer> or ####, or None."""
    marks = [mark for mark in _marks(text) if mark.answer]
    return _last_answers(text, marks) if marks else None


def _stated_answer(text: str, choice: bool) -> str | None:
    letter = _picked_letter(text) if choice else None
    return letter or _last_formula(text)


def _correction(reply: str, mark: _Mark) -> str | None:
    """Returns the answer that replaces a marked one, as in "Wait, the answer is 13", or None."""
    corrections = _CORRECTION.findall(reply, mark.end)
    stated = _first_statement(corrections[-1]) if corrections else ""
    return stated if re.search(r"\d", stated) and not has_words(stated) else None


def _picked_letter(text: str) -> str | None:
    """Returns the C of "I pick C" or "C is correct".

    Returns None if the letter is denied, withdrawn or one of several.
    """
    picks = list(_PICK.finditer(text))
    if not picks:
        return None
    # After "Answer: C", "A is correct" may be about a statement in the question.
    pick = max(picks, key=lambda pick: (bool(pick["after"]), pick.start()))
    letter = pick["after"] or pick["before"]
    if _DOUBT_BEFORE.search(text, max(pick.start() - 20, 0), pick.start()):
        return None
    if _LATER_ANSWER.search(text, pick.end()):
        return None
    if pick["before"]:
        return letter
    is_a_word = pick[0][-1] in "AI" and _NOUN_OR_VERB.match(text, pick.end())
    return None if is_a_word or _ANOTHER_OR_A_FORMULA.match(text, pick.end()) else letter


def _last_number(text: str) -> str | None:
    """Returns the last number, or None if it is denied, one of several or part of a formula."""
    numbers = find_numbers(text)
    if not numbers or _lists_candidates(text, numbers):
        return None
    last = numbers[-1]
    for span in _math_spans(text)[-1:]:
        if span.start <= last.start < span.end and not has_words(span.answer):
            is_denied = _ends_with(_DENIED_BEFORE, text, span.start)
            return None if is_denied else re.split(r"(?<![<>!])=|\\approx", span.answer)[-1]
    if _ends_with(_DENIED_BEFORE, text, last.start) or _is_in_formula(text, last):
        return None
    return text[last.start : last.end]


def _is_in_formula(text: str, number: Number) -> bool:
    letters = _LETTERS.match(text, number.end)
    # In prose, "5m" and "20g" are far more often quantities than products.
    if letters and not _PROSE_UNIT.fullmatch(letters[0]):
        return not is_attached_unit(number.match[0], letters[0])
    follows = _FORMULA_AFTER.match(text, number.end)
    return bool(follows) or _ends_with(_FORMULA_BEFORE, text, number.start)


def _ends_with(pattern: re.Pattern[str], text: str, end: int) -> bool:
    """Returns whether `pattern`, which ends in $, matches the text just before `end`."""
    return bool(pattern.search(text, max(end - 20, 0), end))


def _last_formula(text: str) -> str | None:
    """Returns what follows "the answer is", or else the last formula, or else the last line."""
    lead_ins = list(_LEAD_IN.finditer(text))
    if lead_ins:
        stated, _, later = text[lead_ins[-1].end() :].partition("\n")
        if stated and not _math_spans(later):
            return _first_statement(stated)
    if spans := _math_spans(text):
        return _last_answers(text, spans)
    return text.strip().rpartition("\n")[2] or None


def _first_statement(line: str) -> str:
    """Returns `line` up to the end of its first sentence, or up to the reason that it gives."""
    statement = re.split(r"(?<!\d)\. |\. (?=[A-Z])|,? (?:because|since|which|where)\b", line)[0]
    spans = _math_spans(statement)
    if spans and not statement.lstrip("*").startswith("("):
        return _last_answers(statement, spans)
    return statement


def _last_answers(text: str, marks: list[_Mark]) -> str:
    """Returns the last mark's answer, together with those of the marks right before it.

    Several marks in a row make a list, which equals no single answer.
    """
    run = marks[-1:]
    for mark in reversed(marks[:-1]):
        if not mark.answer or not _are_adjacent(text, mark.end, run[-1].start):
            break
        run.append(mark)
    return ", ".join(dict.fromkeys(mark.answer for mark in reversed(run)))


def _are_adjacent(text: str, end: int, next_start: int) -> bool:
    return end <= next_start and bool(_BETWEEN_CANDIDATES.fullmatch(text, end, next_start))


def _marks(text: str) -> list[_Mark]:
    """Returns every box, #### line and <answer> tag, in the order in which they end."""
    marks = []
    for mark in _boxes(text) + _hashes(text) + _tags(text):
        if mark.answer or not _ends_with(_MENTION_BEFORE, text, mark.start):
            marks.append(mark)
    return sorted(marks, key=lambda mark: (mark.end, mark.start))


def _boxes(text: str) -> list[_Mark]:
    closing = _closing_braces(text)
    boxes = []
    unclosed = []
    for box in _BOX.finditer(text):
        if box[1]:
            boxes.append(_Mark(box.start(), box.end(), box[1].removesuffix(".")))
        elif box.end() in closing:
            end = closing[box.end()]
            boxes.append(_Mark(box.start(), end + 1, text[box.end() : end].strip()))
        else:
            unclosed.append(box.start())
    if unclosed and all(box.start < unclosed[-1] for box in boxes):
        line_end = text.find("\n", unclosed[-1])
        boxes.append(_Mark(unclosed[-1], len(text) if line_end < 0 else line_end, ""))
    return boxes


def _closing_braces(text: str) -> dict[int, int]:
    """Maps the position after each opening brace to that of the brace that closes it."""
    closing = {}
    open_braces = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            open_braces.append(brace.end())
        elif brace[0] == "}" and open_braces:
            closing[open_braces.pop()] = brace.start()
    return closing


def _hashes(text: str) -> list[_Mark]:
    """Returns the #### lines, except Markdown headings, which have words and text below them."""
    marks = []
    end = len(text.rstrip())
    for match in _HASHES.finditer(text):
        content = match[1].partition("</answer>")[0].strip()
        is_heading = match.end() < end and has_words(content) and not _AMOUNT.match(content)
        if not is_heading and not _BOX.search(content):
            marks.append(_Mark(match.start(), match.end(), content))
    return marks


def _tags(text: str) -> list[_Mark]:
    """Returns the <answer> tags, except those around a box or a #### line.

    An unclosed tag counts as empty, so the text after it is read like a reply with no mark.
    """
    marks = []
    for tag in _TAG.finditer(text):
        content = tag[1].strip()
        if _BOX.search(content) or "####" in content:
            continue
        if tag[2]:
            marks.append(_Mark(tag.start(), tag.end(), content))
        elif content and not has_words(content):
            marks.append(_Mark(tag.start(), tag.start(1), ""))
    return marks


def _math_spans(text: str) -> list[_Mark]:
    spans = _MATH_SPAN.finditer(text)
    return [_Mark(span.start(), span.end(), span[span.lastindex or 0]) for span in spans]


def _lists_candidates(text: str, numbers: list[Number]) -> bool:
    """Returns whether the text ends with several candidates, as in "4 or 5", "4, 5" or "3 4 5".

    "In 2020, 5 came" is not such a list.
    """
    run = numbers[-1:]
    for number in reversed(numbers[-3:-1]):
        if not _are_adjacent(text, number.end, run[0].start):
            break
        run.insert(0, number)
    if all(same_number(number, run[-1]) for number in run[:-1]):
        return False
    if len({number.value for number in run}) == 3:
        return True

    previous, last = run[-2:]
    between = text[previous.end : last.start]
    if _JOINING_WORD.search(between) and not same_number(previous, last):
        return True
    ends_a_list = between.strip(" $") in (",", ";") and not has_words(text[last.end :])
    return ends_a_list and previous.value != last.value
