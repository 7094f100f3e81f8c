"""Removes secrets from all that is stored, tracked or shown in an error.

A secret is known by its form, as in a URL's login, by its name, as in `api_key`, or by its value,
if the environment or the settings hold it under such a name. What the model saw or wrote is left as
it is.
"""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

REDACTED = "[redacted]"

# urllib cannot find URLs within text, and would end a password at a slash, which AWS keys contain.
_URL_PASSWORD = re.compile(r"(?<=://)[^\s/:]{0,256}:(?!:|\d+[/?])\S{0,2048}?@(?![^\s/]{0,256}@)")
_URL_TOKEN = re.compile(r"(?i)(https?://)[^\s/?]{1,2048}@")
_URL_QUERY = re.compile(r"(://[^\s?]{1,2048})\?[^\s=]{1,256}=\S*?(?=[.,:;)\]'\"]{0,4}(?:\s|$))")
_KEY_FORMS = re.compile(
    r"(?:(?<=\b[Bb]earer )|(?<=\bBasic ))(?![a-z]+(?![\w-]))[\w.~+/=-]{8,}"
    r"|(?<![\w/.-])(?:sk-[\w-]{20,}|(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|AIza[\w-]{35})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s\\+/=]*"
)
_NAME_IN_TEXT = re.compile(r"""(?<![\w-])([\w-]{3,64})\\?["']?(?: ?= ?|: ?)""")
_VALUE_IN_TEXT = re.compile(
    r"""b?\\?["'](?P<quoted>[^"'\\\n]{1,4096})"""
    r"""|(?P<bare>(?:(?i:bearer|basic|token) )?[^\s"'&,;()\[{}]{1,4096})"""
)

_SECRET_NAME = re.compile(
    r"(?:.*_)?(?:\w*password|passwd|passphrase|pwd|secret|auth|authorization|cookie|credential"
    r"|apikey|(?:api|access|secret|private|account|subscription|auth|license)_key)s?"
    r"|(?:.*_)?(?:api|access|auth)_?tokens?|sig|x_\w+_signature"
)
_TOKEN_NAME = re.compile(r"(?:.*_)?token")
_TEXT_TOKEN_NAME = re.compile(
    r"(?:.*_)?(?:bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|special|think|answer|per)_token"
)
_KEY_NAME = re.compile(r"(?:.*_)?(?:key|signature)")
_RANDOM_TEXT = re.compile(r"(?=.{0,64}[\dA-Z])[\w.~+/=%-]{12,}+")
_SHORTEST_KNOWN = 8
"""A shorter value, such as the key "EMPTY" of a local server, may as well be a word."""

# The fields of slicerl's own records and settings that are not searched.
_VERBATIM = re.compile(
    r"(?:\w+_)?(?:messages|transcripts|template|files)|system_prompt|stop|stop_tokens|grader"
    r"|problem|state"
)
# A weak password may also be a folder's name, which must stay if the folder is to be found.
_LOCATIONS = ("run_dir", "name", "base", "model_name", "model_base", "train", "eval")
# Those whose keys are the user's, each with whether its texts reach the model or the grader.
_USERS_MAPPINGS = {"task_args": False, "optimizer": False, "template_args": True, "answer": True}
_PROMPT_NAME = re.compile(r"(?:.*_)?(?:prompt|template|instruction|message)s?")

_NO_TEXT = int | float | None

_remembered: set[str] = set()
_is_verbatim = functools.lru_cache(maxsize=4096)(_VERBATIM.fullmatch)


def without_secrets(text: str) -> str:
    """Returns an error's text or a URL with no secrets. Each URL loses its login and its query."""
    text = _without_url_secrets(text)
    if len(text) < _SHORTEST_KNOWN:
        return text
    for secret in sorted(_remembered | _environment_secrets(), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _KEY_FORMS.sub(REDACTED, _without_named_values(text))


def redacted(value: Any, name: str = "") -> Any:
    """Returns a record, or settings, with no secrets at any depth. `name` is the value's key."""
    name = name.rpartition(".")[2]
    if _is_verbatim(name):
        return value
    if name in _USERS_MAPPINGS:
        return _redacted_by_name(value, "", keeps_text=_USERS_MAPPINGS[name])
    if isinstance(value, str):
        return _without_url_secrets(value) if name in _LOCATIONS else without_secrets(value)
    if isinstance(value, dict):
        return {
            key: item if isinstance(item, _NO_TEXT) else redacted(item, str(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return [redacted(item, name) for item in value]
    return value


def remember_secrets(options: Mapping[str, Any]) -> None:
    """Notes the secrets among a task's options, so that they are found in any text from now on."""
    for secret in _removed(options, _redacted_by_name(options, "", keeps_text=True)):
        last_word = secret.rpartition(" ")[2]  # As in "Bearer KEY".
        _remembered.update(text for text in (secret, last_word) if len(text) >= _SHORTEST_KNOWN)


def _redacted_by_name(value: Any, name: str, *, keeps_text: bool) -> Any:
    """Like `redacted`, for data whose keys are the user's. A secret's name covers all below it."""
    is_secret = _is_secret(name, value)
    keeps_text |= bool(_PROMPT_NAME.fullmatch(_snake_case(name)))
    if isinstance(value, Mapping):
        return {
            key: _redacted_by_name(item, name if is_secret else str(key), keeps_text=keeps_text)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = []
        for index, item in enumerate(value):
            # As in ["--api-key", KEY] and ["Authorization", KEY].
            before = value[index - 1] if index and isinstance(value[index - 1], str) else ""
            is_named = (before.startswith("--") or len(value) == 2) and _is_secret(before, item)
            own_name = before if is_named and not keeps_text else name
            items.append(_redacted_by_name(item, own_name, keeps_text=keeps_text))
        return items
    is_pin = "pass" in name.lower() and type(value) is int
    if is_secret and (is_pin or (isinstance(value, str | bytes) and value)):
        return REDACTED
    if keeps_text or isinstance(value, int | float | None):
        return value
    # An object, such as a client, is stored as its repr.
    return without_secrets(value if isinstance(value, str) else repr(value))


def _removed(given: Any, cleaned: Any) -> Iterator[str]:
    """Yields each text of `given` that is `REDACTED` in its cleaned copy."""
    if isinstance(given, Mapping):
        for key, item in given.items():
            yield from _removed(item, cleaned[key])
    elif isinstance(given, list | tuple):
        for item, cleaned_item in zip(given, cleaned, strict=True):
            yield from _removed(item, cleaned_item)
    elif cleaned == REDACTED != given:
        yield str(given)


def _without_url_secrets(text: str) -> str:
    if "://" not in text:
        return text
    text = _URL_PASSWORD.sub("", text)
    text = _URL_TOKEN.sub(r"\1", text)
    return _URL_QUERY.sub(r"\1", text)


def _without_named_values(text: str) -> str:
    """Removes the values in such text as `api_key=KEY` and `{'Authorization': 'Bearer KEY'}`."""
    parts = []
    done = 0
    for name in _NAME_IN_TEXT.finditer(text):
        value = _VALUE_IN_TEXT.match(text, name.end())
        if name.start() < done or value is None:
            continue
        kind = "quoted" if value["quoted"] else "bare"
        is_in_query = text.endswith(("?", "&"), 0, name.start())
        # As in "api_key: Field required".
        is_prose = kind == "bare" and ":" in name[0] and re.fullmatch(r"\w?[a-z.]*", value[kind])
        is_key = is_in_query and _KEY_NAME.fullmatch(_snake_case(name[1]))
        if is_key or (_is_secret(name[1], value[kind]) and not is_prose):
            parts += [text[done : value.start(kind)], REDACTED]
            done = value.end(kind)
    return "".join([*parts, text[done:]])


def _is_secret(name: str, value: object) -> bool:
    """Whether a value of this name is a secret. `max_tokens` and `answer_key` name none."""
    name = _snake_case(name)
    if _SECRET_NAME.fullmatch(name):
        return True
    if _TOKEN_NAME.fullmatch(name):
        return not _TEXT_TOKEN_NAME.fullmatch(name) and not str(value).startswith("<")
    return bool(_KEY_NAME.fullmatch(name) and _RANDOM_TEXT.fullmatch(str(value)))


@functools.lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _environment_secrets() -> set[str]:
    return _secrets_among(tuple(os.environ.items()))


@functools.lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> set[str]:
    # PWD and GOOGLE_APPLICATION_CREDENTIALS hold paths.
    return {
        value
        for name, value in variables
        if len(value) >= _SHORTEST_KNOWN and _is_secret(name, value) and not os.path.exists(value)
    }
