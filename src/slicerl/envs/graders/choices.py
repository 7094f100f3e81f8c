"""Finds the letter that a reply in prose picks, in a question with choices."""

import re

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
