"""`math_answer`: finds the reply's answer and the gold one, and compares their values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from slicerl.chat.thinking import after_thinking
from slicerl.envs.graders.final_answer import final_answer, last_number, marked_answer
from slicerl.envs.graders.notation import (
    FinalAnswer,
    are_different_units,
    as_prose,
    has_words,
    is_qualified,
    read_answer,
)
from slicerl.envs.graders.numbers import as_text, find_numbers, in_plain_latex, same_number


@dataclass(frozen=True)
class _Gold:
    answer: FinalAnswer
    is_text: bool = False
    """Whether it is words, such as a name, which are compared as they are spelled."""


def math_answer(response: str, answer: object) -> float | None:
    r"""1 if the reply's final answer equals `answer`, else 0. None if `answer` is not maths.

    The final answer is what the last \boxed{}, <answer> or #### holds, or else the last number.
    `answer` may be a worked solution that marks its answer in the same ways.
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
    same = _same(given, gold)
    return None if same is None else float(same)


def is_maths(answer: object) -> bool:
    """Whether `math_answer` can grade replies against this gold answer."""
    return _read_gold(answer) is not None


def _read_gold(answer: object) -> _Gold | None:
    if isinstance(answer, list | tuple) and len(answer) == 1:
        answer = answer[0]
    if answer is None or isinstance(answer, bool | Mapping | list | tuple):
        return None
    text = in_plain_latex(as_text(answer).strip())
    marked = marked_answer(text)
    written = marked or text
    gold = read_answer(written)
    if gold.choice:
        return _Gold(gold)
    is_in_text = bool(re.search(r"\\(?:text|mbox)", written))
    if not has_words(gold.value):
        is_text = is_in_text and gold.value.isalpha()
        return _Gold(gold, is_text) if re.search(r"[\w∞∅]", gold.value) else None
    if is_in_text and len(find_numbers(written)) != 1:
        return _Gold(gold, is_text=True)
    if not marked and not is_in_text:
        number = last_number(written)  # Of a worked solution with no marks.
        return _Gold(read_answer(number)) if number else None
    stated = _number_in_words(written)
    return _Gold(stated) if stated else _Gold(gold, is_text=True)


def _number_in_words(written: str) -> FinalAnswer | None:
    """The 5 of "She has 5 left", but not that of "not 5"."""
    prose = as_prose(written)
    number = None if is_qualified(prose) else last_number(prose)
    return read_answer(number) if number else None


def _same(given: FinalAnswer, gold: _Gold) -> bool | None:
    expected = gold.answer
    if expected.choice:
        letter = given.choice or given.value.strip("()").upper()
        if len(letter) == 1 and letter.isalpha():
            return letter == expected.choice
    if given.choice and expected.value.strip("()") == given.choice.lower():
        return True
    if given.number and ", " in expected.value:  # Then 60,120 is two values.
        given = replace(given, value=given.value.replace(",", ", "))
    if not given.value or not expected.value or are_different_units(given.unit, expected.unit):
        return False
    if _squeezed(given.value) == _squeezed(expected.value):
        return True
    if _squeezed(_with_unit(given).value) == _squeezed(_with_unit(expected).value):
        return True
    if gold.is_text:
        return _squeezed(given.value).casefold() == _squeezed(expected.value).casefold()
    if given.variable and expected.variable and given.variable != expected.variable:
        return given.number is None and _same_formula(given, expected)
    if given.number and expected.number:
        return same_number(given.number, expected.number)
    if has_words(given.value):
        return False
    same = _same_formula(given, expected)
    if same is False and bool(given.unit) != bool(expected.unit):  # The km of 2km may be k times m.
        return _same_formula(_with_unit(given), _with_unit(expected))
    return same


def _with_unit(answer: FinalAnswer) -> FinalAnswer:
    return FinalAnswer(answer.value + answer.unit)


def _squeezed(value: str) -> str:
    """Without spaces, apart from those that keep two numbers apart."""
    return re.sub(r"(?<![\d,]) | (?!\d)", "", value)


def _same_formula(given: FinalAnswer, gold: FinalAnswer) -> bool | None:
    # SymPy takes a second to import, and numbers do not need it.
    from slicerl.envs.graders.formulas import same_formula

    return same_formula(given.value, gold.value)
