"""Loads a model's tokenizer and stop tokens. Code among its files runs only if it is trusted."""

import importlib.util
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slicerl.config import ModelConfig
from slicerl.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

type Tokenizer = PreTrainedTokenizerBase

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", ".tiktoken")
# transformers picks a tokenizer by these. Other keys make it validate the model, or run its code.
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")


def load_tokenizer(files: Mapping[str, bytes], config: ModelConfig) -> Tokenizer:
    """Loads the tokenizer from a model's files, which are given by name and content."""
    settings = read_json(files, "tokenizer_config.json", config)
    model = read_json(files, "config.json", config)
    with _without_warnings(), tempfile.TemporaryDirectory() as folder:
        import transformers

        is_known = hasattr(transformers, str(settings.get("tokenizer_class")))
        has_own_code = bool(settings.get("auto_map")) and not is_known
        if has_own_code:
            _check_code_is_trusted(config)
        else:
            _check_vocabulary_files(files, config)

        short_config = json.dumps(
            {key: model[key] for key in _CONFIG_KEYS if key in model}
        ).encode()
        for name, content in {**files, "config.json": short_config}.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=config.trust_remote_code, local_files_only=True
            )
            if "tokenizer.json" in files:
                tokenizer = _as_in_tokenizer_json(tokenizer, folder)
            tokenizer.clean_up_tokenization_spaces = False  # Decoding must be exact.
            return tokenizer
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise InputError(
                f"The tokenizer of {config.name} does not load: {type(error).__name__}: {error}",
                "Copy its tokenizer files again.",
            ) from error


def read_stop_ids(
    tokenizer: Tokenizer, files: Mapping[str, bytes], config: ModelConfig
) -> tuple[int, ...]:
    """Returns the end-of-sequence ids of the tokenizer, config.json and generation_config.json.

    Models often name their end-of-turn token in only one of the three.
    """
    ids = {tokenizer.eos_token_id} - {None}
    for name in ("config.json", "generation_config.json"):
        content = read_json(files, name, config)
        value = content.get("eos_token_id")
        if value is None and isinstance(content.get("text_config"), dict):
            value = content["text_config"].get("eos_token_id")
        if value is None:
            continue
        values = value if isinstance(value, list) else [value]
        if any(type(item) is not int for item in values):
            raise InputError(
                f"{name} of {config.name} has eos_token_id = {json.dumps(value)}.",
                "Make it an id or a list of ids.",
            )
        ids.update(values)
    return tuple(sorted(ids))


def read_json(files: Mapping[str, bytes], name: str, config: ModelConfig) -> dict[str, Any]:
    """Parses one of the model's JSON files. A missing file gives an empty dict."""
    remedy = "Correct the file, or copy the model again."
    try:
        content = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise InputError(f"{name} of {config.name} is not valid JSON: {error}.", remedy) from None
    if not isinstance(content, dict):
        raise InputError(f"{name} of {config.name} is not a JSON object.", remedy)
    return content


def _check_code_is_trusted(config: ModelConfig) -> None:
    if not config.trust_remote_code:
        raise InputError(
            f"The tokenizer of {config.name} is Python code that comes with the model (auto_map).",
            "Read that code, and set model.trust_remote_code to true if you trust it.",
        )


def _check_vocabulary_files(files: Mapping[str, bytes], config: ModelConfig) -> None:
    vocabularies = [name for name in files if name.endswith(_VOCABULARIES)]
    if not vocabularies:
        raise InputError(
            f"{config.name} has no tokenizer.json.",
            "Copy the base model's tokenizer files to it. If it is a Hub model in the cache, "
            "go online once.",
        )
    if vocabularies == ["tokenizer.model"] and not importlib.util.find_spec("sentencepiece"):
        raise InputError(
            f"{config.name} has only a SentencePiece tokenizer.model, and the package that "
            "reads it is not installed.",
            "Run `uv pip install sentencepiece` or `pip install sentencepiece` on every node, "
            "or add the model's tokenizer.json.",
        )


def _as_in_tokenizer_json(tokenizer: Tokenizer, folder: str) -> Tokenizer:
    """Returns a tokenizer that follows all of tokenizer.json.

    transformers' class for a family takes only the vocabulary from that file, and splits text by
    its own rules. LlamaTokenizer, for example, then drops a byte-level vocabulary's spaces.
    """
    from transformers import TokenizersBackend

    if not type(tokenizer).__module__.startswith("transformers.models."):
        return tokenizer
    stored = TokenizersBackend.from_pretrained(folder, local_files_only=True)
    vocabulary = stored.get_vocab()
    # A config may leave the names of special tokens to the family's class.
    for name, token in tokenizer.special_tokens_map.items():
        if getattr(stored, name, None) is None and token in vocabulary:
            setattr(stored, name, token)
    return stored


@contextmanager
def _without_warnings() -> Iterator[None]:
    # transformers resets its logger's level on import, so only the global switch covers that.
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
