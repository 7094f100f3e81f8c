"""Converts conversations to token ids and back.

Text can be tokenized in several ways, so a later turn reuses the ids that the model sampled instead
of tokenizing their text again.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched, chain

from slicerl import storage
from slicerl.chat import harmony
from slicerl.chat.arguments import Schema
from slicerl.chat.call_format import CallFormat, probe_call_format
from slicerl.chat.messages import (
    CLOSING,
    OPENING,
    ConversationError,
    is_continued,
    prefill,
    text_of,
    with_reply,
    with_text_content,
)
from slicerl.chat.template import ChatTemplate, Tools
from slicerl.chat.tokenizer import load_tokenizer, read_json, read_stop_ids
from slicerl.chat.tool_calls import ParsedReply
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.types import Message, well_formed

_NO_TEMPLATE = "none"
_ENCODE_BATCH = 1024
_TEMPLATE_REMEDY = (
    f'Set model.chat_template to a file of Jinja, or to "{_NO_TEMPLATE}" for raw text.'
)

# GLM and Gemma 4 end a reply that calls tools with the token that opens the first result.
_RESULT_OPENINGS = ("<|observation|>", "<|tool_response>")
_SPACE_AND_THINKING_TAGS = re.compile(rf"\s+|{OPENING.pattern}|{CLOSING.pattern}")


class Chat:
    """Converts between conversations and token ids, with a model's tokenizer and chat template.

    `files` is `ModelSource.files`, and `template` comes from `read_template`.

    `vocab_size` is one more than the highest token id, and embedding rows beyond it are padding.
    `bos_id` is None for a model whose sequences start with no BOS token. `own_template` is the
    template that came with the model, and `template` is the one in use.
    """

    def __init__(
        self, files: dict[str, bytes], config: ModelConfig, template: str | None = None
    ) -> None:
        self.tokenizer = load_tokenizer(files, config)
        tokenizer_size = max(self.tokenizer.get_vocab().values()) + 1
        embedding_size = read_json(files, "config.json", config).get("vocab_size")
        self.vocab_size: int = min(tokenizer_size, embedding_size or tokenizer_size)
        self._has_tokens_without_embedding = tokenizer_size > self.vocab_size
        stop_ids = {self._stop_id(token, config) for token in config.stop_tokens}
        stop_ids.update(read_stop_ids(self.tokenizer, files, config))

        own = self.tokenizer.chat_template
        own = own if isinstance(own, dict) else {"default": own}
        special = self.tokenizer.special_tokens_map
        self.own_template = ChatTemplate(
            own.get("default") or None, own.get("tool_use"), special, config
        )
        template = read_template(config) if template is None else template
        if template is not None or config.chat_template == _NO_TEMPLATE:
            self.template = ChatTemplate(template, None, special, config)
        elif self.own_template.text is not None:
            self.template = self.own_template
        else:
            raise InputError(
                f"{config.name} has no chat template. It may be a base model.", _TEMPLATE_REMEDY
            )

        # Not every model names the token that ends a call.
        ends = [token for token in _RESULT_OPENINGS if token in (self.template.text or "")]
        ends += harmony.STOP_TOKENS if self.template.is_harmony else ()
        if ends:
            vocabulary = self.tokenizer.get_vocab()
            stop_ids.update(vocabulary[end] for end in ends if end in vocabulary)
        self.stop_ids = tuple(sorted(stop_ids))
        self.bos_id = self._find_bos()

    @functools.cached_property
    def call_format(self) -> CallFormat:
        """How the template writes tool calls."""
        return probe_call_format(self.template)

    @functools.cached_property
    def stop_tokens(self) -> dict[str, int]:
        """The stop tokens that the model can sample, as a map from text to id."""
        possible = [token for token in self.stop_ids if 0 <= token < self.vocab_size]
        return {self._decode_all([token]): token for token in possible}

    @functools.cached_property
    def longest_token(self) -> int:
        """An upper bound on the number of characters that one token stands for."""
        return max(map(len, self.tokenizer.get_vocab()))

    @property
    def supports_tools(self) -> bool:
        """Whether the template shows tools to the model. If not, passing any is refused."""
        return self.template.supports_tools

    def render(
        self, messages: Sequence[Message], tools: Tools = None, *, open_reply: bool = True
    ) -> str:
        """Returns the text that the model sees. See `ChatTemplate.render` for `open_reply`."""
        return self._with_one_bos(self.template.render(messages, tools, open_reply=open_reply))

    def opened_thinking(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """Returns the start of the thinking that the template opens for the reply, or ""."""
        return self.template.opened_thinking(messages, tools)

    def encode(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """Returns the token ids of the prompt for one conversation."""
        return self.encode_many([messages], tools)[0]

    def encode_many(
        self, conversations: Iterable[Sequence[Message]], tools: Tools = None
    ) -> list[list[int]]:
        """Returns the token ids of the prompt for each conversation."""
        encoded: list[list[int]] = []
        for batch in batched(conversations, _ENCODE_BATCH):
            texts = [self.render(messages, tools) for messages in batch]
            encoded += self._check_in_vocabulary(self.tokenize(texts))
        if not all(encoded):
            raise ConversationError(
                "A prompt has no tokens, so there is nothing to continue.",
                "Remove the empty prompt.",
            )
        return encoded

    def encode_raw(self, text: str) -> list[int]:
        """Returns the token ids of a prompt that skips the template. BOS is still added."""
        return self._check_in_vocabulary(self.tokenize([self._with_one_bos(text)]))[0]

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Returns the token ids of exactly these texts, with no special token added."""
        batch = self.tokenizer(
            [well_formed(text) for text in texts],
            add_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
        )
        return batch["input_ids"]

    def tokenize_continuation(self, text: str, after_ids: Sequence[int] = ()) -> list[int]:
        """Tokenizes text that continues a sequence.

        A tokenizer may add a space at the start of a text, so the text is tokenized after the one
        token in `after_ids`, or else after a stop token, which is then removed.
        """
        anchor = list(after_ids or self.stop_ids[:1])
        anchored, alone = self.tokenize([self._decode_all(anchor) + text, text])
        ids = anchored[1:] if anchor and anchored[:1] == anchor else alone
        return self._check_in_vocabulary([ids])[0]

    def decode(self, ids: Sequence[int], *, continues: bool = False) -> str:
        """Returns a reply's text without its final stop token. Other special tokens stay.

        A reply that `continues` a message keeps its leading space, which some tokenizers strip.
        """
        body, _ = self.split_stop(ids)
        return self.decode_continuation(body) if continues else self._decode_all(body)

    def decode_continuation(self, ids: list[int]) -> str:
        """Decodes ids that continue a text.

        A tokenizer may strip a space at the start of a text, so the ids are decoded after a stop
        token, whose text is then removed.
        """
        anchor = list(self.stop_ids[:1])
        return self._decode_all(anchor + ids).removeprefix(self._decode_all(anchor))

    def token_bytes(self, token: int) -> bytes:
        """Returns the UTF-8 bytes of one token, which may be only a part of a character."""
        text = self.decode_continuation([token])
        if "\ufffd" in text:
            piece = self.tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):  # As SentencePiece spells it.
                return bytes.fromhex(byte[1])
            if (alphabet := _byte_alphabet()).keys() >= set(piece):
                return bytes(alphabet[letter] for letter in piece)
        return text.encode()

    def split_stop(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """Splits a reply's ids into its body and its final stop token, if it has one."""
        tokens = [int(token) for token in ids]
        if tokens and tokens[-1] in self.stop_ids:
            return tokens[:-1], tokens[-1:]
        return tokens, []

    def extend(
        self,
        seen: Sequence[int],
        before: Sequence[Message],
        reply_ids: Sequence[int],
        after: Sequence[Message],
        tools: Tools = None,
    ) -> list[int]:
        """Returns the token ids of the prompt for the next turn, reusing the sampled ids.

        The model was given the ids `seen` for the messages `before`, and sampled `reply_ids`. The
        conversation is now `after`. If its text continues what the model saw and wrote, the result
        starts with `seen` and `reply_ids`. Otherwise the template or the environment has rewritten
        the history, and the result is `encode(after)`.

        If `after` asks for more of the same reply, that reply's stop token is left out.
        """
        body, stop = self.split_stop(reply_ids)
        separator = self.template.part_separator
        before = with_text_content(before, separator)
        after = _merge_continued_reply(before, with_text_content(after, separator))
        answered = with_reply(before, self.decode(reply_ids, continues=bool(prefill(before))))
        added = self._added_to_reply(before, answered, after, tools)
        if added is not None:
            return [*map(int, seen), *body, *self.tokenize_continuation(added)]

        written = self.render(before, tools) + self.decode_continuation(body)
        text = self.render(after, tools)
        if not text.startswith(written):
            return self.encode(after, tools)

        new = text.removeprefix(written)
        stop_text = self._decode_all(stop)
        if new.startswith(stop_text):
            new = new.removeprefix(stop_text)
        else:
            # The template ends the turn with other text than the sampled stop token. That is
            # acceptable, as long as `new` does not add to the reply itself.
            is_closed = new.startswith(tuple(self._decode_all([other]) for other in self.stop_ids))
            answer = (
                after[len(answered) - 1].get("content") if len(after) >= len(answered) else None
            )
            is_unedited = answer == answered[-1]["content"]
            if not (is_closed or is_unedited) or new.lstrip().startswith(stop_text):
                return self.encode(after, tools)
        return [*map(int, seen), *body, *stop, *self.tokenize_continuation(new, after_ids=stop)]

    def _added_to_reply(
        self,
        before: Sequence[Message],
        answered: list[Message],
        after: Sequence[Message],
        tools: Tools,
    ) -> str | None:
        """Returns the text that `after` appends to the last reply, if it continues that reply."""
        if list(after[:-1]) != answered[:-1] or not is_continued(after):
            return None
        reply = answered[-1]["content"]
        for start in (self.opened_thinking(before, tools) + reply, reply):
            if prefill(after).startswith(start):
                return prefill(after).removeprefix(start)
        return None

    def _decode_all(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def _with_one_bos(self, text: str) -> str:
        if self.bos_id is None:
            return text
        bos = self.tokenizer.bos_token
        while text.lstrip().startswith(bos):
            text = text.lstrip().removeprefix(bos)
        return bos + text

    def _check_in_vocabulary(self, encoded: list[list[int]]) -> list[list[int]]:
        """Returns `encoded`, after refusing any id that the model has no embedding for.

        JAX would clamp such an id to the last row in silence.
        """
        if not self._has_tokens_without_embedding:
            return encoded
        highest = max(chain.from_iterable(encoded), default=0)
        if highest >= self.vocab_size:
            raise ConversationError(
                f"A prompt holds the token {self._decode_all([highest])!r}, for which the model "
                "has no embedding.",
                "Remove it, or use the tokenizer that the model was trained with.",
            )
        return encoded

    def _stop_id(self, token: str, config: ModelConfig) -> int:
        """Returns the id of a token that is spelt as in the vocabulary, or as in a text."""
        known = self.tokenizer.get_vocab().get(token)
        ids = self.tokenize([token])[0] if known is None else [known]
        is_exact = known is not None or self._decode_all(ids) == token
        if len(ids) != 1 or not is_exact or ids[0] >= self.vocab_size:
            raise InputError(
                f"model.stop_tokens holds {token!r}, which is not one token of {config.name}.",
                "Spell it as tokenizer.json does. Longer text belongs in sampling.stop.",
            )
        return ids[0]

    def _find_bos(self) -> int | None:
        """Returns the BOS id if the tokenizer or a template adds that token, or else None.

        Many tokenizers name a BOS token that their model never sees.
        """
        bos = self.tokenizer.bos_token_id
        if bos is None or self.tokenizer("a")["input_ids"][:1] == [bos]:
            return bos
        for template in (self.own_template, self.template):
            # A broken template is reported when it is used, and the model's own may never be.
            with suppress(InputError):
                if template.writes_bos():
                    return bos
        return None


def read_template(config: ModelConfig) -> str | None:
    """Returns the text of the file that `config.chat_template` names, or None if it names none.

    The driver reads it and sends the text, since workers may not have the file.
    """
    if config.chat_template is None or config.chat_template == _NO_TEMPLATE:
        return None
    try:
        return storage.read(config.chat_template).decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        file = f"{config.chat_template!r:.200}"
        cause = f"Cannot read the chat template file {file} ({type(error).__name__})."
        raise InputError(cause, _TEMPLATE_REMEDY) from error


def ids_after_calls(
    chat: Chat,
    before: Sequence[Message],
    after: Sequence[Message],
    tools: Sequence[Schema] | None,
    reply: ParsedReply,
    *,
    sampled_stop: Sequence[int],
) -> list[int] | None:
    """Returns the ids that follow a reply with tool calls, in the prompt for the next turn.

    The model gave `reply` to the messages `before`, and the conversation is now `after`. The
    template may write the calls differently from how they were sampled, so only the text after the
    reply's turn is tokenized. The result starts with that turn's stop token, unless the model's
    own `sampled_stop` takes its place.

    Returns None if the template changes more than spaces, empty thinking and the calls' spelling.
    """
    stop_texts = (chat.decode_continuation([stop]) for stop in chat.stop_ids)
    stops = re.compile("|".join(re.escape(stop) for stop in stop_texts if stop))
    prompt = chat.render(before, tools)
    text = chat.render(after, tools)
    ends = list(stops.finditer(text))[len(stops.findall(prompt)) :]
    if not ends:
        return None
    end = ends[0]  # The stop token that ends the reply's turn.

    known = _without_space_and_tags(prompt)
    history = _without_space_and_tags(text[: end.start()])
    if not history.startswith(known):
        return None
    turn = history.removeprefix(known)
    must_remain = [reply.thinking or "", *(call.name for call in reply.calls)]
    if not all(_without_space_and_tags(part) in turn for part in must_remain):
        return None

    (stop,) = chat.tokenize([end[0]])
    rest = chat.tokenize_continuation(text[end.end() :], after_ids=stop[-1:])
    # No other token can stand for one that opens the results.
    is_ended = list(sampled_stop) == stop if end[0] in _RESULT_OPENINGS else bool(sampled_stop)
    return rest if is_ended else [*stop, *rest]


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Returns the byte that each letter of a byte-level vocabulary stands for."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}


def _merge_continued_reply(
    before: Sequence[Message], after: Sequence[Message]
) -> Sequence[Message]:
    """Returns `after` with a continued message and its reply merged, if it holds them as two."""
    count = len(before)
    if not is_continued(before) or len(after) <= count or list(after[:count]) != list(before):
        return after
    reply = after[count]
    if reply.get("role") != "assistant":
        return after
    whole: Message = {**reply, "content": prefill(before) + text_of(reply)}
    return [*before[:-1], whole, *after[count + 1 :]]


def _without_space_and_tags(text: str) -> str:
    return _SPACE_AND_THINKING_TAGS.sub("", text)
