"""Finds the faults of a chat template and its prompts that would silently cost reward."""

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, compress

from slicerl.chat.conversation import Chat
from slicerl.chat.messages import text_of
from slicerl.chat.template import ChatTemplate
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.types import Message

# A marker is a token that frames a turn. Ordinary tags, such as <answer> and <think>, do not match.
_MARKER = re.compile(
    r"<\|/?[A-Za-z][\w-]{2,40}\|>"
    r"|<\uff5c[^\s<>\uff5c]{1,40}\uff5c>"
    r"|<(?:(?:start|end)_of_turn|\|turn|turn\|)>"
    r"|<</?SYS>>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\]"
)
# In a prompt these may be HTML or the subject of a question. In a template they are markers.
_BOUNDARY = re.compile(r"</?s>|<[be]os>")
# Some models were trained on markers that take several tokens. These markers are always one token.
_ALWAYS_ONE_TOKEN = re.compile(r"_of_turn|im_start|im_end|_header_id|eot_id|begin_of_text|\uff5c")

_REPLY = "probe0reply"
_SYSTEM: Message = {"role": "system", "content": "a"}
_QUESTION: Message = {"role": "user", "content": "b"}
_ANSWER: Message = {"role": "assistant", "content": _REPLY}
_USE_OWN_TEMPLATE = (
    "Leave model.chat_template null to use the model's own template, or give one written for "
    "this tokenizer."
)
_WRITE_PLAIN = (
    "Write plain text or a list of messages: the chat template adds the model's own markers."
)
# Text that no tokenizer has a reason to change, and how much of it is tried.
_PLAIN_TEXT = re.compile(r"[A-Za-z0-9]+(?: [A-Za-z0-9]+)*")
_ROUND_TRIP_PROMPTS = 8
_ROUND_TRIP_CHARACTERS = 1000

type _Finding = InputError | str
"""An error, or the text of a warning."""


def check_template(
    chat: Chat, conversations: Sequence[list[Message]]
) -> tuple[list[InputError], list[str]]:
    """Returns the errors and the warnings for a chat template and the prompts that it will render.

    It takes linear time, and tokenizes only a few of the prompts.
    """
    native = _native_markers(chat)
    written = _written_markers(chat.template)
    foreign = [marker for marker in written if marker not in native]

    findings: list[_Finding] = []
    if foreign:
        findings.append(
            InputError(f"The chat template writes {_describe_foreign(foreign)}.", _USE_OWN_TEMPLATE)
        )
    if finding := _check_end_of_turn(chat, foreign):
        findings.append(finding)
    findings += _check_role_orders(chat, conversations)
    findings += _check_contents(chat, conversations, native, written)
    findings += _check_bos(chat)
    if finding := _check_round_trip(chat, conversations[:_ROUND_TRIP_PROMPTS]):
        findings.append(finding)
    errors = [finding for finding in findings if isinstance(finding, InputError)]
    warnings = [finding for finding in findings if isinstance(finding, str)]
    return errors, warnings


def unread_arguments(chat: Chat, config: ModelConfig) -> Iterator[str]:
    """Yields a warning for each entry of `model.template_args` that the template never reads.

    They are not errors, since one set of arguments may serve several models.
    """
    texts = [chat.template.text]
    if chat.template is chat.own_template and isinstance(chat.tokenizer.chat_template, dict):
        texts += chat.tokenizer.chat_template.values()
    # A template is not parsed for this, since transformers gives Jinja tags of its own.
    words = set(re.findall(r"\w+", " ".join(filter(None, texts))))
    for name in map(str, config.template_args):
        if name not in words:
            close = difflib.get_close_matches(name, words, n=1, cutoff=0.8)
            guess = f" Did you mean {close[0]}?" if close else ""
            yield f"model.template_args has {name}, which the chat template never reads.{guess}"


def _native_markers(chat: Chat) -> set[str]:
    """Returns the markers that the model knows: its tokens, and what its own template writes."""
    native = {token.strip() for token in chat.tokenizer.get_vocab() if "<" in token or "[" in token}
    for marker in _written_markers(chat.own_template):
        if not _ALWAYS_ONE_TOKEN.search(marker):
            native.add(marker)
    return native


def _written_markers(template: ChatTemplate) -> list[str]:
    """Returns the markers in a template's output. Its source may hold some that it never writes."""
    probes = [[_QUESTION], [_SYSTEM, _QUESTION], [_QUESTION, _ANSWER, _QUESTION]]
    text = "\n".join(_try_render(template, probe) for probe in probes)
    return list(dict.fromkeys(_MARKER.findall(text) + _BOUNDARY.findall(text)))


def _try_render(template: ChatTemplate, messages: list[Message], *, open_reply: bool = True) -> str:
    """Returns the rendered text, or "" if the template refuses this made-up conversation."""
    with suppress(InputError):
        return template.render(messages, open_reply=open_reply)
    return ""


def _check_end_of_turn(chat: Chat, foreign: list[str]) -> _Finding | None:
    """Checks that the template ends a reply with a token at which sampling stops."""
    tokenizer = chat.tokenizer
    stops = tuple(chat.stop_tokens)
    if not stops:
        cause = "The model names no stop token that it can sample, so no reply would end."
        remedy = "Name one in model.stop_tokens, or as eos_token_id in generation_config.json."
        return InputError(cause, remedy)
    if chat.template.text is None:
        return None

    closing = _try_render(chat.template, [_QUESTION, _ANSWER], open_reply=False).partition(_REPLY)[
        2
    ]
    start = closing.lstrip()
    if closing.startswith(stops) or start.startswith((*stops, *foreign)):
        return None
    first = next(iter(chat.tokenize([start])[0]), None)
    if first in tokenizer.added_tokens_decoder and first != tokenizer.unk_token_id:
        token = tokenizer.decode([first])
        return InputError(
            f"The chat template ends a reply with {token} (id {first}), which "
            f"is not a stop id. The stop ids are {list(chat.stop_ids)}, so replies would run on "
            "until they are cut off.",
            f"Set model.stop_tokens to {json.dumps([token], ensure_ascii=False)}.",
        )

    # Some templates close a reply only by opening the next turn, with a token that is a stop id.
    between = (
        _try_render(chat.template, [_QUESTION, _ANSWER, _QUESTION]).partition(_REPLY)[2].lstrip()
    )
    if any(stop in closing for stop in stops) or between.startswith(stops):
        return None
    if marker := _MARKER.match(start):
        return InputError(
            f"The chat template ends a reply with {marker[0]}, which is not one token and cannot "
            "be a stop id.",
            "End a reply with {{ eos_token }}, in a file given as model.chat_template.",
        )
    return (
        "The chat template ends a reply with no stop token. "
        f"A reply ends only at {' or '.join(stops)}."
    )


def _check_role_orders(chat: Chat, conversations: Sequence[list[Message]]) -> Iterator[_Finding]:
    """Tries one conversation with each order of roles.

    An error means that the template renders nothing. Any other fault makes a bad row.
    """
    examples = {}
    for messages in conversations or [[_QUESTION]]:
        roles = tuple(str(message.get("role")) for message in messages)
        examples[roles] = messages

    errors = []
    folds = False
    for messages in examples.values():
        try:
            chat.render(messages)
            folds = folds or chat.template.folds_system_message(messages)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(examples) and not _try_render(chat.template, [_QUESTION]):
        yield errors[0]
    if folds:
        yield (
            "The chat template drops or refuses the system prompt, so it is folded into the "
            "user's turn."
        )


@dataclass
class _MarkerUses:
    """The markers that show one fault, and the numbers of the problems that hold them."""

    markers: dict[str, None] = field(default_factory=dict)
    problems: set[int] = field(default_factory=set)

    def add(self, marker: str, problem: int) -> None:
        self.markers[marker] = None
        self.problems.add(problem)

    def where(self, total: int) -> str:
        first = min(self.problems)
        return f"in {len(self.problems):,} of {total:,} problems, first in number {first:,}"


def _check_contents(
    chat: Chat, conversations: Sequence[list[Message]], native: set[str], written: list[str]
) -> Iterator[_Finding]:
    """Checks the prompts for markers: another family's, this template's own, or a second BOS."""
    bos = chat.tokenizer.bos_token if chat.bos_id is not None else None
    foreign: dict[str, _MarkerUses] = defaultdict(_MarkerUses)
    repeated = _MarkerUses()
    doubled = _MarkerUses()
    for number, messages in enumerate(conversations, 1):
        for index, message in enumerate(messages):
            try:
                text = text_of(message)
            except InputError:
                continue  # Rendering reports it.
            place = "system prompt" if message.get("role") == "system" else "prompt"
            for marker in _MARKER.findall(text):
                if marker not in native:
                    foreign[place].add(marker, number)
                elif marker in written and marker != bos:
                    repeated.add(marker, number)
            starts_the_text = index == 0 and chat.template.text is None
            if bos and bos in (text.removeprefix(bos) if starts_the_text else text):
                doubled.add(bos, number)

    total = len(conversations)
    for place, seen in foreign.items():
        cause = f"The {place} holds {_describe_foreign(seen.markers)} ({seen.where(total)})."
        yield InputError(cause, _WRITE_PLAIN)
    if doubled.problems:
        cause = f"The prompt holds {bos}, which gives a doubled BOS ({doubled.where(total)})."
        yield InputError(cause, _WRITE_PLAIN)
    if repeated.problems:
        yield (
            f"The prompt holds {', '.join(repeated.markers)}, which the chat template writes too "
            f"({repeated.where(total)}). If the prompts have been through a template already, "
            'set model.chat_template to "none".'
        )


def _check_bos(chat: Chat) -> Iterator[_Finding]:
    """Warns if the template itself writes BOS twice."""
    bos = chat.tokenizer.bos_token
    text = "".join(_try_render(chat.template, [_QUESTION]).split())
    if chat.bos_id is not None and text.startswith(bos * 2):
        yield f"The chat template writes a doubled BOS, {bos}{bos}. Only one is kept."


def _check_round_trip(chat: Chat, conversations: Sequence[list[Message]]) -> InputError | None:
    """Checks that plain words from the prompts survive being tokenized and decoded."""
    phrases = []
    for message in chain.from_iterable(conversations):
        with suppress(InputError):  # Rendering reports it.
            phrases += _PLAIN_TEXT.findall(text_of(message)[:_ROUND_TRIP_CHARACTERS])
    for phrase in dict.fromkeys(phrases):
        words = phrase.split()
        # A small vocabulary may lack a letter, and says so with its unknown token.
        is_known = [chat.tokenizer.unk_token_id not in ids for ids in chat.tokenize(words)]
        text = " ".join(compress(words, is_known))
        returned = chat.tokenizer.decode(
            chat.tokenize([text])[0], clean_up_tokenization_spaces=False
        )
        if returned.strip() != text:
            return InputError(
                f"Plain text does not survive the tokenizer's round trip: {text[:80]!r} comes back "
                f"as {returned[:80]!r}. The model would see other prompts, and graders other "
                "replies.",
                "Use the tokenizer.json that the model was trained with.",
            )
    return None


def _describe_foreign(markers: Iterable[str]) -> str:
    some = ", ".join(list(markers)[:6])
    return f"another family's turn markers, which are not tokens of this model: {some}"
