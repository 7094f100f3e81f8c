"""Finds the faults of a chat template, and of the prompts that go through it, that would cost reward in silence."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from slicerl.chat import Chat
from slicerl.chat.template import Template, text_of
from slicerl.errors import InputError
from slicerl.types import Message

# Shapes that only turn markers have. Ordinary tags, such as <answer> and <think>, do not match.
_MARKER = re.compile(
    r"<\|/?[A-Za-z][\w-]{2,40}\|>"
    r"|<\uff5c[^\s<>\uff5c]{1,40}\uff5c>"
    r"|<(?:(?:start|end)_of_turn|\|turn|turn\|)>"
    r"|<</?SYS>>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\]"
)
# In a prompt these may be HTML or the subject of a question. In a template they can only be markers.
_BOUNDARY = re.compile(r"</?s>|<[be]os>")
# Some models were trained on markers spelt with several tokens, but never on these.
_ALWAYS_ONE_TOKEN = re.compile(r"_of_turn|im_start|im_end|_header_id|eot_id|begin_of_text|\uff5c")

_REPLY = "probe0reply"
_SYSTEM: Message = {"role": "system", "content": "a"}
_QUESTION: Message = {"role": "user", "content": "b"}
_ANSWER: Message = {"role": "assistant", "content": _REPLY}
_USE_OWN = "Leave model.chat_template null to use the model's own template, or give one written for this tokenizer."


def check_template(
    chat: Chat, conversations: Sequence[list[Message]]
) -> tuple[list[InputError], list[str]]:
    """The errors and the warnings. Its time is linear in the conversations' text, of which it tokenises none."""
    tokens = {token.strip() for token in chat.tokenizer.get_vocab() if "<" in token or "[" in token}
    own = {
        marker
        for marker in _written_markers(chat.own_template)
        if not _ALWAYS_ONE_TOKEN.search(marker)
    }
    native, written = tokens | own, _written_markers(chat.template)

    errors, warnings = [], []
    if foreign := [marker for marker in written if marker not in native]:
        errors.append(InputError(f"The chat template writes {_foreign(foreign)}.", _USE_OWN))
    for more_errors, more_warnings in (
        _check_end_of_turn(chat, foreign),
        _check_shapes(chat, conversations),
        _check_contents(chat, conversations, native, written),
    ):
        errors += more_errors
        warnings += more_warnings
    bos = chat.tokenizer.bos_token
    if chat.bos_id is not None and "".join(_try(chat.template, [_QUESTION]).split()).startswith(
        bos * 2
    ):
        warnings.append(f"The chat template writes a doubled BOS, {bos}{bos}. Only one is kept.")
    return errors, warnings


def _try(template: Template, messages: list[Message], *, open_reply: bool = True) -> str:
    """A template may refuse a made-up conversation and still serve the real ones."""
    with suppress(InputError):
        return template.render(messages, open_reply=open_reply)
    return ""


def _written_markers(template: Template) -> list[str]:
    """From its output, since the source of many templates holds markers in branches that are never taken."""
    probes = [[_QUESTION], [_SYSTEM, _QUESTION], [_QUESTION, _ANSWER, _QUESTION]]
    text = "\n".join(_try(template, probe) for probe in probes)
    return list(dict.fromkeys(_MARKER.findall(text) + _BOUNDARY.findall(text)))


def _check_end_of_turn(chat: Chat, foreign: list[str]) -> tuple[list[InputError], list[str]]:
    stops = [
        chat.tokenizer.decode([token]) for token in chat.stop_ids if 0 <= token < chat.vocab_size
    ]
    if not stops:
        cause = "The model names no stop token that it can sample, so no reply would end."
        return [InputError(cause, "Set eos_token_id in its generation_config.json.")], []
    if chat.template.text is None:
        return [], []
    closing = _try(chat.template, [_QUESTION, _ANSWER], open_reply=False).partition(_REPLY)[2]
    start = closing.lstrip()
    if closing.startswith(tuple(stops)) or start.startswith(tuple(stops + foreign)):
        return [], []
    first = chat.tokenize([start])[0][:1]
    if (
        first
        and first[0] in chat.tokenizer.added_tokens_decoder
        and first[0] != chat.tokenizer.unk_token_id
    ):
        cause = (
            f"The chat template ends a reply with {chat.tokenizer.decode(first)} (id {first[0]}), which is not a stop "
            f"id. The stop ids are {list(chat.stop_ids)}, so replies would run on until they are cut off."
        )
        return [
            InputError(
                cause, f"Add {first[0]} to eos_token_id in the model's generation_config.json."
            )
        ], []
    # Some templates close a reply only by opening the next turn, with a token that is a stop id.
    between = _try(chat.template, [_QUESTION, _ANSWER, _QUESTION]).partition(_REPLY)[2].lstrip()
    if any(stop in closing for stop in stops) or between.startswith(tuple(stops)):
        return [], []
    if marker := _MARKER.match(start):
        cause = f"The chat template ends a reply with {marker[0]}, which is not one token and cannot be a stop id."
        return [
            InputError(
                cause, "End a reply with {{ eos_token }}, in a file given as model.chat_template."
            )
        ], []
    return [], [
        f"The chat template ends a reply with no stop token. A reply ends only at {' or '.join(stops)}."
    ]


def _check_shapes(
    chat: Chat, conversations: Sequence[list[Message]]
) -> tuple[list[InputError], list[str]]:
    """Renders one conversation for each order of roles."""
    examples = {tuple(str(m.get("role")) for m in messages): messages for messages in conversations}
    errors, folds = [], False
    for messages in examples.values() or [[_QUESTION]]:
        try:
            chat.render(messages)
            folds = folds or chat.template.folds(messages)
        except InputError as error:
            errors.append(error)
    folded = "The chat template drops or refuses the system prompt, so it is folded into the user's turn."
    return list({error.cause: error for error in errors}.values())[:3], [folded] if folds else []


def _check_contents(
    chat: Chat, conversations: Sequence[list[Message]], native: set[str], written: list[str]
) -> tuple[list[InputError], list[str]]:
    bos = chat.tokenizer.bos_token if chat.bos_id is not None else None
    foreign: dict[str, dict[str, None]] = defaultdict(dict)
    repeated: dict[str, None] = {}
    counts: Counter[str] = Counter()
    firsts: dict[str, int] = {}
    for number, messages in enumerate(conversations, 1):
        faults = set()
        for index, message in enumerate(messages):
            try:
                text = text_of(message)
            except InputError:
                continue  # Rendering reports it.
            place = "system prompt" if message.get("role") == "system" else "prompt"
            for marker in _MARKER.findall(text):
                if marker not in native:
                    foreign[place][marker] = None
                    faults.add(place)
                elif marker in written and marker != bos:
                    repeated[marker] = None
                    faults.add("repeated")
            starts_the_text = index == 0 and chat.template.text is None
            if bos and bos in (text.removeprefix(bos) if starts_the_text else text):
                faults.add("bos")
        for fault in faults:
            counts[fault] += 1
            firsts.setdefault(fault, number)

    def where(fault: str) -> str:
        return f"in {counts[fault]:,} of {len(conversations):,} problems, first in number {firsts[fault]:,}"

    plain = (
        "Write plain text or a list of messages: the chat template adds the model's own markers."
    )
    errors = [
        InputError(f"The {p} holds {_foreign(found)} ({where(p)}).", plain)
        for p, found in foreign.items()
    ]
    if counts["bos"]:
        errors.append(
            InputError(
                f"The prompt holds {bos}, which gives a doubled BOS ({where('bos')}).", plain
            )
        )
    if not repeated:
        return errors, []
    return errors, [
        f"The prompt holds {', '.join(repeated)}, which the chat template writes too ({where('repeated')}). "
        'If the prompts have been through a template already, set model.chat_template to "none".'
    ]


def _foreign(markers: Iterable[str]) -> str:
    return f"another family's turn markers, which are not tokens of this model: {', '.join(list(markers)[:6])}"
