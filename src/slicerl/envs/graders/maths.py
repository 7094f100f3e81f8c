"""The `math_answer` grader, which finds a reply's final answer and compares it with the gold.

math-verify's own search for the answer is not used, since it rewards an answer that was withdrawn
or that is one of several candidates.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from slicerl.chat.messages import after_thinking
from slicerl.envs.graders.notation import (
    CHANGED_BY,
    IN_TEXT,
    QUALIFIER,
    FinalAnswer,
    Number,
    are_different_units,
    as_prose,
    as_text,
    ends_with,
    find_numbers,
    has_words,
    in_plain_latex,
    is_attached_unit,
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
_BOX_OR_BRACE = re.compile(rf"{_BOX.pattern}|\\.|[{{}}]")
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
    r"\b(?:actually|wait|no|correction|sorry|oops|mistake)\b"
    r"(?:.{0,80}?\banswer|\W{1,3}it)(?: is|'s| should be):? *+(.+)",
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
_SPELLED_NUMBER = re.compile(
    r"(?i:(?:(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred"
    r"|thousand|million|\w{3,5}teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)(?: and)?[ -]?)"
    r"{1,9}+(?:[a-z]+)?\**(?:[.,;!]\s|\n))"
)
# The words that state a number as the answer. A bare "Answer:" may also begin the working.
_STATEMENT = re.compile(
    r"(?:(?<!if the )\b(?:(?:answer(?: to [\w ]{1,30}?)?|final result)"
    r"(?: is| =| (?:must|should|would) be)|final answer"
    r"|answer(?=\**:[\s*]*+\S{0,20}\d\S{0,20}?(?: \w+)?\**(?:[.,;]\s|\n| \()))"
    r"|(?:^|\. |\n|\bso )(?=\S{1,20} is the answer))[*:]*+(?!\s*\n1\. )[\s*]*+"
    r"(?=(?:(?:about|just|thus|therefore|[a-z]+ly) |\w ?=)?[^\w\n]{0,6}[\d\\]"
    rf"|{_SPELLED_NUMBER.pattern})",
    re.IGNORECASE,
)
# The text between a stated number and the next ends the statement, unless it only links the two.
_ASIDE = re.compile(r"[.!;][\s*]|\n| \(|(?<![\\a-z])[a-z]{2}", re.IGNORECASE)
_LINK = re.compile(
    r"(?: \w+)?(?:(?:\W*+(?:or|maybe|perhaps|possibly))+\W*"
    r"|[ $)]*(?:[-+*/=\u00d7÷]|and|times|plus|minus|by|to)[ $(]*)",
    re.IGNORECASE,
)
# What may stand between two candidate answers, as in "4, or maybe 5".
_GLUE = r"[\s,;$*?.()]|\\[()\[\]]|\\q?quad|\\text\{|\}|\b(?:and|or|maybe|perhaps|possibly)\b"
_BETWEEN_CANDIDATES = re.compile(rf"(?:{_GLUE})*", re.IGNORECASE)
_JOINING_WORD = re.compile(r"\b(?:and|or|maybe|perhaps|possibly)\b", re.IGNORECASE)
# The words before a number or a mark that deny it, as in "is not 5" and "less than 5".
_DENIED_BEFORE = re.compile(
    r"(?:(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)?|\b(?:less|greater) than|\bnegative"
    r"|\b(?:minus|twice|one over|half of|root of)|[≠≤≥±]|!=|\s[<>]=?)[\s*$]*$",
    re.IGNORECASE,
)
_DENIED_MARK = re.compile(r"(?:\bis not |\bisn't |not be |(?<![-\w])-)[*$\\(]*$")
# The text around a number that makes it only a part of the answer, as in \sqrt{2} and 2\pi.
_FORMULA_BEFORE = re.compile(r"(?:\\sqrt\s*\{?|sqrt\(|√|\^[{(]?-?|\d\*\*|\\pm\s*)$")
_FORMULA_AFTER = re.compile(
    rf"\\pi|π|\^(?!\{{?\\circ)| or (?:more|less|fewer)\b| is (?:not|wrong)\b|{CHANGED_BY}"
)
_PROSE_UNIT = re.compile(r"[mgshlLAVW]|m[gsL]|[kKMGT][bB]")
_LETTERS = re.compile(r"[a-zA-Z]+")


@dataclass(frozen=True)
class _Mark:
    """A box, an <answer> tag, a #### line or a formula, with its place in the text."""

    start: int
    end: int
    answer: str
    """Its content, or "" if it is empty or was never closed."""


def math_answer(response: str, answer: object) -> float | None:
    r"""Returns 1 if the reply's final answer equals `answer`, and 0 if not.

    The final answer is the content of the last \boxed{}, <answer> or ####, or else what the reply
    states as its answer, or else its last number or formula. `answer` may be a number, a formula,
    words, or a worked solution that gives its answer in the same ways.

    Returns None, for no grade, if `answer` is none of those or the comparison runs out of time.
    """
    text = _gold_text(answer)
    if not text:
        return None
    gold = _read_gold(text)
    marked, rest = _marked_and_rest(in_plain_latex(after_thinking(response)))
    if _spelling(as_prose(marked or rest)) == _spelling(as_prose(text)):
        return 1.0
    written = _final_answer(marked, rest, gold) or ""
    given = read_answer(written)
    if gold.number and has_words(given.value) and not given.choice:
        given = read_answer(_number_in_words(written) or written)
    same = _is_same(given, gold)
    return None if same is None else float(same)


def is_gradable(answer: object) -> bool:
    """Returns whether `math_answer` can grade replies against this gold answer."""
    return bool(_gold_text(answer))


def is_maths(answer: object) -> bool:
    """Returns whether a gold answer is a value or is marked as an answer, unlike plain prose."""
    if isinstance(answer, bool) or not (text := _gold_text(answer)):
        return False
    gold = _read_gold(text)
    is_value = gold.choice or gold.number or not has_words(gold.value)
    return bool(is_value or _marks(text) or IN_TEXT.search(text))


def _gold_text(answer: object) -> str:
    """Returns a row's answer as text, or "" if it is empty or is not one answer."""
    if isinstance(answer, list | tuple) and len(answer) == 1:
        answer = answer[0]
    if answer is None or answer != answer or isinstance(answer, Mapping | list | tuple):
        return ""
    text = in_plain_latex(as_text(answer).strip())
    return text if re.search(r"[\w∞∅]", text) else ""


def _read_gold(text: str) -> FinalAnswer:
    marked = _last_answers(text, _marks(text))
    written = marked or text
    gold = read_answer(written)
    is_in_text = IN_TEXT.search(written)
    if gold.choice or not has_words(gold.value) or (is_in_text and len(find_numbers(written)) != 1):
        return gold
    # Words with no mark may be a worked solution.
    number = _number_in_words(written) if marked or is_in_text else _unmarked_number(written)
    return read_answer(number) if number else gold


def _number_in_words(written: str) -> str | None:
    """Returns the number that a phrase states: 5 for "She has 5 left", and None for "not 5"."""
    prose = as_prose(written)
    return None if QUALIFIER.search(prose) else _unmarked_number(prose)


def _is_same(given: FinalAnswer, gold: FinalAnswer) -> bool | None:
    """Compares two answers, with the cheapest tests first. None means that time ran out."""
    letter = given.choice or given.value.strip("()").upper()
    if gold.choice and len(letter) == 1 and letter.isalpha():
        return letter == gold.choice
    if given.choice and gold.value.strip("()") == given.choice.lower():
        return True

    if given.number and ", " in gold.value:  # The gold is a list, so 60,120 is two values.
        given = replace(given, value=given.value.replace(",", ", "))
    if not given.value or not gold.value or are_different_units(given.unit, gold.unit):
        return False
    # What looks like a unit may be a product: the km of 2km can be k times m.
    readings = [(given.value, gold.value), (given.value + given.unit, gold.value + gold.unit)]
    spell = (lambda text: _spelling(text).casefold()) if gold.is_text else _spelling
    if any(spell(one) == spell(other) for one, other in readings):
        return True
    if given.number and gold.number:
        variables = {given.variable, gold.variable} - {""}
        return len(variables) < 2 and same_number(given.number, gold.number)
    if has_words(given.value) or (gold.is_text and not gold.number):
        return False

    # SymPy takes a second to import, and numbers do not need it.
    from slicerl.envs.graders.formulas import same_formula

    same = same_formula(*readings[0])
    if same is False and bool(given.unit) != bool(gold.unit):
        return same_formula(*readings[1])
    return same


def _spelling(value: str) -> str:
    """Removes a final full stop, and all spaces but those that separate two numbers."""
    return re.sub(r"(?<![\d,]) | (?!\d)|\.$", "", value)


def _marked_and_rest(reply: str, marks: list[_Mark] | None = None) -> tuple[str, str]:
    """Returns the marked answer that stands, or else "" and the text to look for one in."""
    marks = marks or _marks(reply)
    if not marks:
        return "", reply
    last = marks[-1]
    retraction = _RETRACTION.match(reply, last.end)
    if retraction or not last.answer or ends_with(_DENIED_MARK, reply, last.start):
        # An empty or unclosed box withdraws all before it, as "no, that is wrong" does.
        return "", reply[retraction.end() if retraction else last.end :]
    for correction in _CORRECTION.findall(reply, last.end)[-1:]:
        stated = _first_statement(correction)
        if re.search(r"\d", stated) and not has_words(stated):
            return stated, ""
    return _last_answers(reply, marks), ""


def _final_answer(marked: str, rest: str, gold: FinalAnswer) -> str | None:
    """Returns the text of the one answer that a reply commits to, of the gold's kind, or None."""
    if gold.number and not gold.choice:
        return marked or (rest if read_answer(rest).number else _unmarked_number(rest))
    if marked and not _LEAD_IN.search(marked):
        return marked
    letter = _picked_letter(marked or rest) if gold.choice else None
    return letter or _last_formula(marked or rest)


def _picked_letter(text: str) -> str | None:
    """Returns the C of "I pick C" or "C is correct", unless it is denied or one of several."""
    picks = list(_PICK.finditer(text))
    if not picks:
        return None
    # After "Answer: C", "A is correct" may be about a statement in the question.
    pick = max(picks, key=lambda pick: (bool(pick["after"]), pick.start()))
    letter = pick["after"] or pick["before"]
    if ends_with(_DOUBT_BEFORE, text, pick.start()) or _LATER_ANSWER.search(text, pick.end()):
        return None
    if pick["before"]:
        return letter
    is_a_word = pick[0][-1] in "AI" and _NOUN_OR_VERB.match(text, pick.end())
    return None if is_a_word or _ANOTHER_OR_A_FORMULA.match(text, pick.end()) else letter


def _unmarked_number(text: str) -> str | None:
    """Returns the number that the text last states as its answer, or else its last number."""
    numbers = find_numbers(text)
    start = max((statement.end() for statement in _STATEMENT.finditer(text)), default=len(text))
    if _SPELLED_NUMBER.match(text, start):  # It is not read, but it outranks a later number.
        return None
    stated = [number for number in numbers if number.start >= start]
    if not stated:
        return _last_number(text, numbers)
    for count, (number, following) in enumerate(pairwise(stated), 1):
        gap = text[number.end : following.start]
        is_result = count > 1 and "which" in gap  # As in "3 times 4, which is 12".
        if _ASIDE.search(gap) and not _LINK.fullmatch(gap) and not is_result:
            del stated[count:]
            break
    # A statement can be withdrawn or corrected, as a box can.
    mark = _Mark(start, stated[-1].end, _last_number(text, stated) or "")
    answer, rest = _marked_and_rest(text, [mark]) if mark.answer else ("", "")
    return answer or _last_number(rest, find_numbers(rest))


def _last_number(text: str, numbers: list[Number]) -> str | None:
    """Returns the last of `numbers`, or None if it is denied, one of several or in a formula."""
    if not numbers or _lists_candidates(text, numbers):
        return None
    last = numbers[-1]
    for span in _math_spans(text):
        if span.start <= last.start and last.end <= span.end and not has_words(span.answer):
            is_denied = ends_with(_DENIED_BEFORE, text, span.start)
            return None if is_denied else re.split(r"(?<![<>!])=|\\approx", span.answer)[-1]
    if ends_with(_DENIED_BEFORE, text, last.start) or _is_in_formula(text, last):
        return None
    return text[last.start : last.end]


def _is_in_formula(text: str, number: Number) -> bool:
    letters = _LETTERS.match(text, number.end)
    # In prose, "5m" and "20g" are far more often quantities than products.
    if letters and not _PROSE_UNIT.fullmatch(letters[0]):
        return not is_attached_unit(number.match[0], letters[0])
    follows = _FORMULA_AFTER.match(text, number.end)
    return bool(follows) or ends_with(_FORMULA_BEFORE, text, number.start)


def _last_formula(text: str) -> str:
    """Returns what follows "the answer is", or else the last formula, or else the last line."""
    for lead_in in list(_LEAD_IN.finditer(text))[-1:]:
        stated, _, later = text[lead_in.end() :].partition("\n")
        is_complete = " is" in lead_in[0] and stated.rstrip(" *").endswith((".", "$", "\\)"))
        if is_complete or (stated and not _math_spans(later)):
            return _first_statement(stated)
    return _last_answers(text, _math_spans(text)) or text.strip().rpartition("\n")[2]


def _first_statement(line: str) -> str:
    """Returns `line` up to the end of its first sentence, or up to the reason that it gives."""
    statement = re.split(r"(?<!\d)\. |\. (?=[A-Z])|,? (?:because|since|which|where)\b", line)[0]
    spans = [] if statement.lstrip("*").startswith("(") else _math_spans(statement)
    return _last_answers(statement, spans) or statement


def _last_answers(text: str, marks: list[_Mark]) -> str:
    """Returns the last mark's answer. Marks in a row make a list, which equals no single answer."""
    run = _last_run(text, [mark for mark in marks if mark.answer])
    return ", ".join(dict.fromkeys(mark.answer for mark in run))


def _last_run[Item: (_Mark, Number)](text: str, items: list[Item]) -> list[Item]:
    """Returns the last items, as far back as nothing but glue stands between them."""
    for index in reversed(range(1, len(items))):
        if not _BETWEEN_CANDIDATES.fullmatch(text, items[index - 1].end, items[index].start):
            return items[index:]
    return items


def _marks(text: str) -> list[_Mark]:
    """Returns every box, #### line and <answer> tag, in the order in which they end."""
    marks = _boxes(text)
    boxed = range(marks[-1].start, marks[-1].end) if marks else ()
    marks += [mark for mark in _hashes(text) + _tags(text) if mark.start not in boxed]
    made = (one for one in marks if one.answer or not ends_with(_MENTION_BEFORE, text, one.start))
    return sorted(made, key=lambda mark: (mark.end, mark.start))


def _boxes(text: str) -> list[_Mark]:
    """Returns the boxes in the order in which they end. An unclosed one ends with its line."""
    boxes = []
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token[1]:
            boxes.append(_Mark(*token.span(), token[1].removesuffix(".")))
        elif token[0] == "{" or _BOX.match(token[0]):
            opened.append(token)
        elif token[0] == "}" and opened and (box := opened.pop())[0] != "{":
            boxes.append(_Mark(box.start(), token.end(), text[box.end() : token.start()].strip()))
    for start in [token.start() for token in opened if token[0] != "{"][-1:]:
        if all(box.start < start for box in boxes):
            boxes.append(_Mark(start, f"{text}\n".index("\n", start), ""))
    return boxes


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
    run = _last_run(text, numbers[-3:])
    values = {number.value for number in run}
    if len(values) != 2 or same_number(*run[-2:]):
        return len(values) == 3
    between = text[run[-2].end : run[-1].start]
    ends_a_list = between.strip(" $") in (",", ";") and not has_words(text[run[-1].end :])
    return ends_a_list or bool(_JOINING_WORD.search(between))
