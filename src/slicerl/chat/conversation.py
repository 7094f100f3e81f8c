"""Conversations as token ids: the template, the stop ids, and turns joined as they were sampled."""

import functools
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched, chain

from slicerl.chat import harmony
from slicerl.chat.call_form import CallForm, call_form
from slicerl.chat.messages import as_text, is_continued, prefill, text_of, with_reply
from slicerl.chat.replies import Said
from slicerl.chat.template import Template, Tools
from slicerl.chat.thinking import CLOSING, OPENING
from slicerl.chat.tokenizer import load_tokenizer, parse, read_stop_ids
from slicerl.chat.tool_calls import Schema
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.types import Message, well_formed

_RAW = "none"
_BATCH = 1024
_TEMPLATE_REMEDY = f'Set model.chat_template to a file of Jinja, or to "{_RAW}" for raw text.'


def read_template(config: ModelConfig) -> str | None:
    """The text of the file that `config.chat_template` names. The driver reads it for everyone."""
    if config.chat_template is None or config.chat_template == _RAW:
        return None
    from slicerl import storage  # Graders import this package, and need no file system.

    try:
        return storage.read(config.chat_template).decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        file = f"{config.chat_template!r:.200}"
        cause = f"Cannot read the chat template file {file} ({type(error).__name__})."
        raise InputError(cause, _TEMPLATE_REMEDY) from error


class Chat:
    """A model's tokenizer and chat template.

    `files` is `ModelSource.files`, and `template` is from `read_template`. `vocab_size` is one
    more than the highest token id; rows of the model beyond it are padding. `bos_id` is None for
    a model whose sequences start with no BOS token.
    """

    def __init__(
        self, files: dict[str, bytes], config: ModelConfig, template: str | None = None
    ) -> None:
        self.tokenizer = load_tokenizer(files, config)
        tokens = max(self.tokenizer.get_vocab().values()) + 1
        rows = parse(files, "config.json", config).get("vocab_size") or tokens
        self.vocab_size: int = min(tokens, rows)
        self._has_spare_tokens = tokens > self.vocab_size
        stop_ids = {self._stop_id(token, config) for token in config.stop_tokens}
        stop_ids.update(read_stop_ids(self.tokenizer, files, config))

        own = self.tokenizer.chat_template
        own = own if isinstance(own, dict) else {"default": own}
        special = self.tokenizer.special_tokens_map
        self.own_template = Template(
            own.get("default") or None, own.get("tool_use"), special, config
        )
        template = read_template(config) if template is None else template
        if template is not None or config.chat_template == _RAW:
            self.template = Template(template, None, special, config)
        elif self.own_template.text is not None:
            self.template = self.own_template
        else:
            raise InputError(
                f"{config.name} has no chat template. It may be a base model.", _TEMPLATE_REMEDY
            )
        if self.template.is_harmony:  # Not every such model names the token that ends a call.
            vocabulary = self.tokenizer.get_vocab()
            stop_ids.update(vocabulary[stop] for stop in harmony.STOP_TOKENS if stop in vocabulary)
        self.stop_ids = tuple(sorted(stop_ids))
        self.bos_id = self._find_bos()

    @functools.cached_property
    def call_form(self) -> CallForm:
        return call_form(self.template)

    @functools.cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self.tokenizer.get_vocab()))

    @property
    def supports_tools(self) -> bool:
        """Whether the template shows tools to the model. If not, passing any is refused."""
        return self.template.supports_tools

    def render(
        self, messages: Sequence[Message], tools: Tools = None, *, open_reply: bool = True
    ) -> str:
        """The text that the model sees. A last message of the assistant is left open."""
        return self._with_one_bos(self.template.render(messages, tools, open_reply=open_reply))

    def _with_one_bos(self, text: str) -> str:
        if self.bos_id is None:
            return text
        bos = self.tokenizer.bos_token
        while text.lstrip().startswith(bos):
            text = text.lstrip().removeprefix(bos)
        return bos + text

    def opened_thinking(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """The opening of a <think> block that the template wrote for the reply, or else ""."""
        return self.template.opened_thinking(messages, tools)

    def encode(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        return self.encode_many([messages], tools)[0]

    def encode_raw(self, text: str) -> list[int]:
        """The ids of a prompt that goes through no template."""
        return self._checked(self.tokenize([self._with_one_bos(text)]))[0]

    def encode_many(
        self, conversations: Iterable[Sequence[Message]], tools: Tools = None
    ) -> list[list[int]]:
        encoded: list[list[int]] = []
        for batch in batched(conversations, _BATCH):
            texts = [self.render(messages, tools) for messages in batch]
            encoded += self._checked(self.tokenize(texts))
        if not all(encoded):
            raise InputError(
                "A prompt has no tokens, so there is nothing to continue.",
                "Remove the empty prompt.",
            )
        return encoded

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """The ids of exactly these texts, with nothing added."""
        batch = self.tokenizer(
            [well_formed(text) for text in texts],
            add_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
        )
        return batch["input_ids"]

    def decode(self, ids: Sequence[int], *, continues: bool = False) -> str:
        """A reply's text without its final stop token. Other special tokens, as <think>, stay.

        One that `continues` a message keeps its leading space, which some tokenizers would strip.
        """
        body, _ = self.split_stop(ids)
        return self.spell_within(body) if continues else self._spell(body)

    def extend(
        self,
        seen: Sequence[int],
        before: Sequence[Message],
        reply_ids: Sequence[int],
        after: Sequence[Message],
        tools: Tools = None,
    ) -> list[int]:
        """The ids for `after`, when the model was given `seen` for `before` and sampled a reply.

        They start with `seen` and `reply_ids` if the template's text for `after` continues those.
        Otherwise the template or the environment has rewritten history, and they are
        `encode(after)`. Where `after` asks for more of that same reply, its stop token is left out.
        """
        body, stop = self.split_stop(reply_ids)
        before = as_text(before, self.template.part_separator)
        after = _joined(before, as_text(after, self.template.part_separator))
        answered = with_reply(before, self.decode(reply_ids, continues=bool(prefill(before))))
        added = self._added_to_reply(before, answered, after, tools)
        if added is not None:
            return [*map(int, seen), *body, *self.tokenize_within(added)]

        written = self.render(before, tools) + self.spell_within(body)
        text = self.render(after, tools)
        if not text.startswith(written):
            return self.encode(after, tools)

        new = text.removeprefix(written)
        stop_text = self._spell(stop)
        if new.startswith(stop_text):
            new = new.removeprefix(stop_text)
        else:
            # The template's own end of turn may follow another stop token, but no more reply may.
            is_closed = new.startswith(tuple(self._spell([other]) for other in self.stop_ids))
            answer = after[len(answered) - 1] if len(after) >= len(answered) else {}
            is_unedited = answer.get("content") == answered[-1]["content"]
            if not (is_closed or is_unedited) or new.lstrip().startswith(stop_text):
                return self.encode(after, tools)
        return [*map(int, seen), *body, *stop, *self.tokenize_within(new, behind=stop)]

    def _added_to_reply(
        self,
        before: Sequence[Message],
        answered: list[Message],
        after: Sequence[Message],
        tools: Tools,
    ) -> str | None:
        """What `after` adds to the last reply, if it asks for that very reply to be continued."""
        if list(after[:-1]) != answered[:-1] or not is_continued(after):
            return None
        reply = answered[-1]["content"]
        for start in (self.opened_thinking(before, tools) + reply, reply):
            if prefill(after).startswith(start):
                return prefill(after).removeprefix(start)
        return None

    def spell_within(self, ids: list[int]) -> str:
        """A tokenizer may strip a space at the start of a text, so this works behind a token."""
        anchor = list(self.stop_ids[:1])
        return self._spell(anchor + ids).removeprefix(self._spell(anchor))

    def tokenize_within(self, text: str, behind: Sequence[int] = ()) -> list[int]:
        """A tokenizer may add a space at the start of a text, so this works behind a token."""
        anchor = list(behind or self.stop_ids[:1])
        anchored, alone = self.tokenize([self._spell(anchor) + text, text])
        ids = anchored[1:] if anchor and anchored[:1] == anchor else alone
        return self._checked([ids])[0]

    def _stop_id(self, token: str, config: ModelConfig) -> int:
        """`token` is spelt as the vocabulary has it, or as it reads in a text."""
        known = self.tokenizer.get_vocab().get(token)
        ids = self.tokenize([token])[0] if known is None else [known]
        is_exact = known is not None or self._spell(ids) == token
        if len(ids) != 1 or not is_exact or ids[0] >= self.vocab_size:
            raise InputError(
                f"model.stop_tokens holds {token!r}, which is not one token of {config.name}.",
                "Spell it as tokenizer.json does. Longer text belongs in sampling.stop.",
            )
        return ids[0]

    def split_stop(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """A reply's ids, and apart from them its final stop token, if it has one."""
        tokens = [int(token) for token in ids]
        if tokens and tokens[-1] in self.stop_ids:
            return tokens[:-1], tokens[-1:]
        return tokens, []

    def _spell(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def _checked(self, encoded: list[list[int]]) -> list[list[int]]:
        """JAX would clamp an id beyond the embedding to its last row, in silence."""
        if not self._has_spare_tokens:
            return encoded
        highest = max(chain.from_iterable(encoded), default=0)
        if highest >= self.vocab_size:
            raise InputError(
                f"A prompt holds the token {self._spell([highest])!r}, for which the model has "
                "no embedding.",
                "Remove it, or use the tokenizer that the model was trained with.",
            )
        return encoded

    def _find_bos(self) -> int | None:
        """Many tokenizers name a BOS that is never used. It counts if they or a template add it."""
        bos = self.tokenizer.bos_token_id
        if bos is None or self.tokenizer("a")["input_ids"][:1] == [bos]:
            return bos
        for template in (self.own_template, self.template):
            # A broken template is reported when it is used, and the model's own may never be.
            with suppress(InputError):
                if template.writes_bos():
                    return bos
        return None


def _joined(before: Sequence[Message], after: Sequence[Message]) -> Sequence[Message]:
    """Makes one message of a continued one and its reply, where `after` has them as two."""
    count = len(before)
    if not is_continued(before) or len(after) <= count or list(after[:count]) != list(before):
        return after
    reply = after[count]
    if reply.get("role") != "assistant":
        return after
    whole = {**reply, "content": prefill(before) + text_of(reply)}
    return [*before[:-1], whole, *after[count + 1 :]]


# Part: Continues the sampled ids past a reply that called tools, however its calls are spelt now.

_OF_NO_MEANING = re.compile(rf"\s+|{OPENING.pattern}|{CLOSING.pattern}")


def ids_after_calls(
    chat: Chat,
    before: Sequence[Message],
    after: Sequence[Message],
    tools: Sequence[Schema] | None,
    said: Said,
    *,
    has_stopped: bool,
) -> list[int] | None:
    """What follows the reply to `before` in the prompt for `after`, whose next message it is.

    None if the template rewrites more than spaces, empty thinking and the spelling of the calls.
    The reply's turn ends at a stop token, which is left out if the model sampled its own.
    """
    spelt = (chat.spell_within([stop]) for stop in chat.stop_ids)
    stops = re.compile("|".join(re.escape(stop) for stop in spelt if stop))
    prompt = chat.render(before, tools)
    text = chat.render(after, tools)
    ends = list(stops.finditer(text))[len(stops.findall(prompt)) :]
    if not ends:
        return None
    end = ends[0]
    known = _squeezed(prompt)
    history = _squeezed(text[: end.start()])
    kept = [said.thinking or "", *(call.name for call in said.calls)]
    turn = history.removeprefix(known)
    if not history.startswith(known) or not all(_squeezed(part) in turn for part in kept):
        return None
    (stop,) = chat.tokenize([end[0]])
    rest = chat.tokenize_within(text[end.end() :], behind=stop[-1:])
    return rest if has_stopped else [*stop, *rest]


def _squeezed(text: str) -> str:
    return _OF_NO_MEANING.sub("", text)
