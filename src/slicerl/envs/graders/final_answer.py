"""Finds the one answer that a reply, or a worked solution, commits to.

math-verify's own search pays for an answer that was withdrawn or is one of several candidates.
"""

import re
from dataclasses import dataclass

from slicerl.envs.graders.notation import has_words, is_attached_unit, read_answer
from slicerl.envs.graders.numbers import Number, find_numbers, same_number

# Part: Finds the letter that a reply in prose picks, in a question with choices.

_OPENERS = r"""(?:[\s*_"'$(\[{:]|\\[a-z]{4,6}\{|\\\(){0,12}+"""
_CLOSERS = r"""(?:[*_"'$)\]}]|\\\)){0,12}+"""
_VERBS = (
    r"(?:answer|option|choice)(?: is| (?:must|should|would) be|\**:)"
    r"|pick|choose|select|go with|(?<!if )it(?:['\u2019]s| is)"
)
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
_NOUN_OR_VERB = re.compile(r" (?!because|since|as\b|is\b)[a-z]")
_LATER_ANSWER = re.compile(r"\banswer(?: is|\**:)|\b(?:that|this) is wrong", re.IGNORECASE)


def picked_letter(text: str) -> str | None:
    """The C of "I pick C" or "C is correct". None if it is denied, withdrawn or one of several."""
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


_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*(\S[^\n]*?)(?=####|\n|$)")
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)(</answer>)?", re.DOTALL | re.IGNORECASE)
_MENTION_BEFORE = re.compile(r"\b(?:in|into|within|inside|us(?:e|ing))(?: an?| the)? [$`\\(]*$")
_AMOUNT = re.compile(r"[-$]*\d[\d,]*(?:\.\d+)?(?![\d.,])")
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
_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)"
    r"|\\\((.{1,300}?)\\\)|\\\[((?s:.){1,300}?)\\\]"
)
_LEAD_IN = re.compile(
    r"\b(?:answers?|option|choice)(?: is\b| are\b|\**:):?(?:\*\*(?=\s))?\s*+", re.IGNORECASE
)
_GLUE = r"[\s,;$*?.()]|\\[()\[\]]|\\q?quad|\\text\{|\}|\b(?:and|or|maybe|perhaps|possibly)\b"
_BETWEEN_CANDIDATES = re.compile(rf"(?:{_GLUE})*", re.IGNORECASE)
_JOINING_WORD = re.compile(r"\b(?:and|or|maybe|perhaps|possibly)\b", re.IGNORECASE)
_DENIED_BEFORE = re.compile(
    r"(?:(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)?|\b(?:less|greater) than|\bnegative"
    r"|[≠≤≥±]|!=|\s[<>]=?)[\s*$]*$",
    re.IGNORECASE,
)
_DENIED_MARK = re.compile(r"(?:\bis not|\bisn't|not be) [*$\\(]*$")
_FORMULA_BEFORE = re.compile(r"(?:\\sqrt\s*\{?|sqrt\(|√|\^[{(]?-?|\d\*\*|\\pm\s*)$")
_FORMULA_AFTER = re.compile(r"\\pi|π|\^(?!\{?\\circ)| or (?:more|less|fewer)\b| is (?:not|wrong)\b")
_PROSE_UNIT = re.compile(r"[mgshlLAVW]|m[gsL]|[kKMGT][bB]")
_LETTERS = re.compile(r"[a-zA-Z]+")


@dataclass(frozen=True)
class _Mark:
    """A box, a tag, a #### line or a formula: its place in the text, and what it holds."""

    start: int
    end: int
    answer: str


def final_answer(reply: str, numeric: bool, choice: bool = False) -> str | None:
    """The marked answer. With none, the last number if `numeric`, or else the last formula.

    With `choice`, a letter that the reply picks goes before a formula.
    """
    marks = _marks(reply)
    if marks:
        last = marks[-1]
        retraction = _RETRACTION.match(reply, last.end)
        is_denied = _ends_with(_DENIED_MARK, reply, last.start)
        if last.answer and not retraction and not is_denied:
            marked = _correction(reply, last) or _last_run(reply, marks)
            is_sentence = not numeric and _LEAD_IN.search(marked)
            return _stated(marked, choice) if is_sentence else marked
        # An empty or unclosed box withdraws all before it, as "no, that is wrong" does.
        reply = reply[retraction.end() if retraction else last.end :]
    if not numeric:
        return _stated(reply, choice)
    is_only_a_number = read_answer(reply).number is not None
    return reply if is_only_a_number else last_number(reply)


def _stated(text: str, choice: bool) -> str | None:
    letter = picked_letter(text) if choice else None
    return letter or _last_formula(text)


def _correction(reply: str, mark: _Mark) -> str | None:
    """The 13 of "Wait, the answer is 13", after a mark."""
    corrections = _CORRECTION.findall(reply, mark.end)
    stated = _first_statement(corrections[-1]) if corrections else ""
    return stated if re.search(r"\d", stated) and not has_words(stated) else None


def marked_answer(text: str) -> str | None:
    r"""What the last \boxed{}, <answer> or #### holds."""
    marks = [mark for mark in _marks(text) if mark.answer]
    return _last_run(text, marks) if marks else None


def last_number(text: str) -> str | None:
    """None if that number is denied, one of several, or only a part of a formula."""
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
    return bool(pattern.search(text, max(end - 20, 0), end))


def _last_formula(text: str) -> str | None:
    """What follows "the answer is", unless a later line has a formula."""
    lead_ins = list(_LEAD_IN.finditer(text))
    if lead_ins:
        stated, _, later = text[lead_ins[-1].end() :].partition("\n")
        if stated and not _math_spans(later):
            return _first_statement(stated)
    if spans := _math_spans(text):
        return _last_run(text, spans)
    return text.strip().rpartition("\n")[2] or None


def _first_statement(line: str) -> str:
    """`line` up to the end of its sentence, or to the reason that it gives."""
    statement = re.split(r"(?<!\d)\. |\. (?=[A-Z])|,? (?:because|since|which|where)\b", line)[0]
    spans = _math_spans(statement)
    if spans and not statement.lstrip("*").startswith("("):
        return _last_run(statement, spans)
    return statement


def _last_run(text: str, marks: list[_Mark]) -> str:
    """The last mark's answer. Several in a row are a list, which equals no single answer."""
    run = marks[-1:]
    for mark in reversed(marks[:-1]):
        if not mark.answer or not _side_by_side(text, mark.end, run[-1].start):
            break
        run.append(mark)
    return ", ".join(dict.fromkeys(mark.answer for mark in reversed(run)))


def _side_by_side(text: str, end: int, next_start: int) -> bool:
    return end <= next_start and bool(_BETWEEN_CANDIDATES.fullmatch(text, end, next_start))


def _marks(text: str) -> list[_Mark]:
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
        content = match[1].partition("</answer>")[0].strip()
        is_heading = match.end() < end and has_words(content) and not _AMOUNT.match(content)
        if not is_heading and not _BOX.search(content):
            marks.append(_Mark(match.start(), match.end(), content))
    return marks


def _tags(text: str) -> list[_Mark]:
    """A tag around a box or a #### line leaves the answer to that.

    An unclosed tag holds nothing, so what follows it is read as a reply with no mark is.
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
    if _JOINING_WORD.search(between) and not same_number(previous, last):
        return True
    ends_a_list = between.strip(" $") in (",", ";") and not has_words(text[last.end :])
    return ends_a_list and previous.value != last.value
