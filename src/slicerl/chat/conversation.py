"""Conversations as token ids: the template, the stop ids, and turns joined as they were sampled."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched, chain

from slicerl import storage
from slicerl.chat.template import Template, Tools
from slicerl.chat.tokenizer import load_tokenizer, parse, read_stop_ids
from slicerl.config import ModelConfig
from slicerl.errors import InputError
from slicerl.types import Message

_RAW = "none"
_BATCH = 1024
_TEMPLATE_REMEDY = f'Set model.chat_template to a file of Jinja, or to "{_RAW}" for raw text.'


def read_template(config: ModelConfig) -> str | None:
    """The text of the file that `config.chat_template` names. The driver reads it for everyone."""
    if config.chat_template is None or config.chat_template == _RAW:
        return None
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
        self.stop_ids = read_stop_ids(self.tokenizer, files, config)
        tokens = max(self.tokenizer.get_vocab().values()) + 1
        rows = parse(files, "config.json", config).get("vocab_size") or tokens
        self.vocab_size: int = min(tokens, rows)
        self._has_spare_tokens = tokens > self.vocab_size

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
        self.bos_id = self._find_bos()

    @property
    def supports_tools(self) -> bool:
        """Whether the template shows tools to the model. If not, passing any is refused."""
        return self.template.supports_tools

    def render(self, messages: Sequence[Message], tools: Tools = None) -> str:
        """The text that the model sees, up to where its reply begins."""
        text = self.template.render(messages, tools)
        if self.bos_id is None:
            return text
        bos = self.tokenizer.bos_token
        while text.lstrip().startswith(bos):
            text = text.lstrip().removeprefix(bos)
        return bos + text

    def encode(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        return self.encode_many([messages], tools)[0]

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
        try:
            batch = self.tokenizer(
                texts, add_special_tokens=False, return_attention_mask=False, verbose=False
            )
        except TypeError as error:
            raise InputError(
                "A prompt is not valid Unicode.", "Remove lone surrogates such as \\ud800."
            ) from error
        return batch["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        """A reply's text without its final stop token. Other special tokens, as <think>, stay."""
        body, _ = self._split_stop(ids)
        return self._spell(body)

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
        `encode(after)`.
        """
        body, stop = self._split_stop(reply_ids)
        # A tokenizer may add or strip a space at the start of a text, so work behind a token.
        anchor = stop or list(self.stop_ids[:1])
        anchor_text = self._spell(anchor)
        reply_text = self._spell(anchor + body).removeprefix(anchor_text)
        written = self.render(before, tools) + reply_text
        text = self.render(after, tools)
        if not text.startswith(written):
            return self.encode(after, tools)

        new = text.removeprefix(written)
        if stop and new.startswith(anchor_text):
            new = new.removeprefix(anchor_text)
        elif stop:
            # The template's own end of turn may follow another stop token, but no more reply may.
            stop_texts = tuple(self._spell([other]) for other in self.stop_ids)
            is_closed = new.startswith(stop_texts)
            answer = after[len(before)] if len(after) > len(before) else {}
            is_unedited = answer.get("content") == self._spell(body)
            if not (is_closed or is_unedited) or new.lstrip().startswith(anchor_text):
                return self.encode(after, tools)

        anchored, alone = self.tokenize([anchor_text + new, new])
        fresh = anchored[1:] if anchor and anchored[:1] == anchor else alone
        return [*map(int, seen), *body, *stop, *self._checked([fresh])[0]]

    def _split_stop(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        tokens = [int(token) for token in ids]
        if tokens and tokens[-1] in self.stop_ids:
            return tokens[:-1], tokens[-1:]
        return tokens, []

    def _spell(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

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
