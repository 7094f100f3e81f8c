"""Checks what users give a `Trainer`'s verbs, and turns it into the clients' own types.

All of it runs in the caller's thread and copies its input. So a mistake is raised at the line that
made it, and no engine ever fails on one.
"""

import difflib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import ArrayLike

from slicerl.algorithms.presets import PRESETS
from slicerl.config import LearnerConfig
from slicerl.errors import InputError
from slicerl.learner.client import LossChoice
from slicerl.types import Datum
from slicerl.worker.job import Job

type Loss = str | Callable[..., Any]

_CLIPPED_LOSSES = {"ppo": PRESETS["grpo"].clipping, "cispo": PRESETS["cispo"].clipping}
_NAMED_LOSSES = ("cross_entropy", "importance_sampling", *_CLIPPED_LOSSES)
_BOUNDS = {"clip_low": 1.0, "clip_high": math.inf}
"""The parameters of a clipped loss, each with its largest value, at which it clips nothing."""


@dataclass(frozen=True)
class UserDatum:
    """One sequence to learn from: `slicerl.Datum`. Entry i of each list is of token i.

    The loss is the sum over its tokens of each one's weight times its own loss. Nothing predicts
    the first token, so its entries never count.
    """

    tokens: ArrayLike
    weights: ArrayLike | None = None
    """A token of weight 0 is not trained. By default, those with an advantage have weight 1."""
    advantages: ArrayLike | None = None
    """One number stands for the same advantage at every token."""
    logprobs: ArrayLike | None = None
    """The sampler's log-probs, which are the denominator of the importance ratio."""
    scored_from: int | None = None
    """From this token on, log-probs are computed even where the weight is 0."""


def number(
    name: str,
    value: object,
    least: float = -math.inf,
    most: float = math.inf,
    *,
    whole: bool = False,
) -> Any:
    """Returns a finite number from `least` to `most`, or raises InputError."""
    if getattr(value, "shape", None) == ():  # As an optax schedule returns it.
        value = np.asarray(value).item()
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, kind) and least <= float(value) <= most and math.isfinite(value):
        return math.floor(value) if whole else float(value)
    limits = "" if least == -math.inf else f" of at least {least:g}"
    limits += "" if most == math.inf else f", and at most {most:g}"
    raise InputError(
        f"{name} is {value!r:.60}.", f"Give a {'whole' if whole else 'finite'} number{limits}."
    )


def token_lists(name: str, given: object, job: Job, room: int = 0) -> list[np.ndarray]:
    """Returns sequences of token ids as arrays. Each must leave `room` for a reply."""
    if not isinstance(given, Iterable) or isinstance(given, str | Mapping):
        raise InputError(f"{name} is {given!r:.60}.", "Give a list of lists of token ids.")
    return [token_ids(f"{name}[{at}]", one, job, room) for at, one in enumerate(given)]


def token_ids(name: str, given: object, job: Job, room: int = 0) -> np.ndarray:
    """Returns one sequence of token ids as an array, which the model can take."""
    tokens = _array(given)
    if tokens.ndim != 1 or not len(tokens) or tokens.dtype.kind not in "iu":
        raise InputError(
            f"{name} is {given!r:.60}, which is no list of token ids.",
            "Give at least one id, as `trainer.encode` returns them. "
            "`sample` and `logprobs` take a list of such lists.",
        )
    if len(wrong := tokens[(tokens < 0) | (tokens >= job.real_tokens)]):
        cause = f"{name} has the token id {wrong[0]}, and the model has {job.real_tokens} ids."
        raise InputError(cause, "Encode it with this model's tokenizer.")
    if len(tokens) + room > job.episode_tokens:
        reply = f", its reply may have {room}" if room else ""
        raise InputError(
            f"{name} has {len(tokens)} tokens{reply}, and this trainer has room for "
            f"{job.episode_tokens}.",
            "Shorten it, or open the trainer with a larger sampling.max_prompt_tokens or "
            "sampling.max_new_tokens. Their sum is the room, unless sampling.max_episode_tokens "
            "is set.",
        )
    return tokens.astype(np.int32)


def loss_choice(loss: Loss, parameters: object, config: LearnerConfig) -> LossChoice:
    """Returns a loss and its parameters as the learner takes them."""
    if not isinstance(parameters, Mapping | None):
        raise InputError(f"parameters is {parameters!r:.60}.", "Give a dict of numbers.")
    given = dict(parameters or {})
    if callable(loss):
        own = {str(name): number(f"The parameter {name}", one) for name, one in given.items()}
        return LossChoice(own, _pickled(loss))
    if loss not in _NAMED_LOSSES:
        close = difflib.get_close_matches(str(loss), _NAMED_LOSSES, n=1)
        guess = f"Did you mean {close[0]}? " if close else ""
        remedy = f"{guess}Give {', '.join(_NAMED_LOSSES)} or a function."
        raise InputError(f"There is no loss {loss!r:.60}.", remedy)
    clipping = _CLIPPED_LOSSES.get(loss)
    for name in given.keys() - (_BOUNDS.keys() if clipping else ()):
        remedy = "Its parameters are clip_low and clip_high." if clipping else "It takes none."
        raise InputError(f"The loss {loss} has no parameter {name!r:.60}.", remedy)
    if clipping is None:
        return LossChoice.named("none" if loss == "cross_entropy" else "ppo", **_BOUNDS)
    bounds = {"clip_low": clipping.low, "clip_high": clipping.high}
    for name, most in _BOUNDS.items():
        if (value := given.get(name, getattr(config, name))) is not None:
            bounds[name] = most if value == most else number(name, value, 0, most)
    return LossChoice.named(clipping.kind, **bounds)


def learner_datums(given: object, loss: Loss, job: Job) -> list[Datum]:
    """Returns the learner's datums. Those with the same untrained beginning are a group.

    A datum may have no trained token. If it brings no log-probs, the sampler's are NaN.
    """
    if not isinstance(given, Iterable):
        raise InputError(f"datums is {given!r:.60}.", "Give a list of slicerl.Datum.")
    groups: dict[bytes, int] = {}
    datums = []
    for at, one in enumerate(given):
        name = f"datums[{at}]"
        _check_fields(name, one, loss)
        tokens = token_ids(f"{name}.tokens", one.tokens, job)
        advantages = _per_token(f"{name}.advantages", one.advantages, tokens, absent=1.0)
        weights = _per_token(f"{name}.weights", one.weights, tokens, absent=advantages != 0)
        logprobs = _per_token(f"{name}.logprobs", one.logprobs, tokens, absent=math.nan)
        trained = weights != 0
        if one.scored_from is not None:
            trained[number(f"{name}.scored_from", one.scored_from, 0, whole=True) :] = True
        trained[0] = False
        if (logprobs[trained] > 0.01).any():  # Rounding can put a sure token's a little above 0.
            raise InputError(f"{name}.logprobs has a value above 0.", "Give log-probs.")
        datums.append(
            Datum(
                tokens=tokens,
                trained=trained,
                weights=weights,
                advantages=np.ones_like(weights) if loss == "cross_entropy" else advantages,
                sampler_logprobs=logprobs,
                lag=np.zeros_like(tokens),
                group=groups.setdefault(tokens[: trained.argmax()].tobytes(), len(groups)),
            )
        )
    return datums


def to_score(tokens: np.ndarray, first: int, group: int) -> Datum:
    """Returns the datum that asks for the log-probs of the tokens from `first` on."""
    zeros = np.zeros(len(tokens), np.float32)
    return Datum(
        tokens=tokens,
        trained=np.arange(len(tokens)) >= first,
        weights=zeros,
        advantages=zeros,
        sampler_logprobs=np.full_like(zeros, math.nan),
        lag=np.zeros_like(tokens),
        group=group,
    )


def stops(given: object, job: Job) -> tuple[tuple[str, ...], frozenset[int]]:
    """Returns the strings and the token ids that end a reply."""
    items: Sequence[Any] = [given]
    if isinstance(given, Iterable) and not isinstance(given, str):
        items = list(given)
    strings = tuple(item for item in items if isinstance(item, str))
    if "" in strings:
        raise InputError("stop has an empty string, which would end every reply.", "Remove it.")
    ids = [item for item in items if not isinstance(item, str)]
    most = job.real_tokens - 1
    return strings, frozenset(number("A token of stop", one, 0, most, whole=True) for one in ids)


def _check_fields(name: str, datum: object, loss: Loss) -> None:
    if not isinstance(datum, UserDatum):
        raise InputError(f"{name} is {datum!r:.60}.", "Give a slicerl.Datum.")
    needed: tuple[str, ...] = ("advantages", "logprobs")
    if loss == "cross_entropy":
        needed = ("weights",)
    elif callable(loss):
        needed = ("weights",) if datum.advantages is None else ()
    if datum.weights is None and np.ndim(_array(datum.advantages)) == 0:
        needed += ("weights",)  # Nothing else tells its prompt from its reply.
    for field in needed:
        if getattr(datum, field) is None:
            cause = f"{name} has no {field}, which this loss needs."
            raise InputError(cause, "Give one for each token, and 0 for those of the prompt.")


def _per_token(name: str, given: object, tokens: np.ndarray, absent: ArrayLike) -> np.ndarray:
    """Returns a float for each token, from a list of them or from one for all."""
    if given is None:
        return np.full(len(tokens), absent, np.float32)
    values = _array(given)
    if values.dtype.kind not in "biuf" or values.shape not in ((), tokens.shape):
        found = f"has {len(values)} entries" if values.ndim == 1 else f"is {given!r:.60}"
        raise InputError(
            f"{name} {found}, and it needs a number for each of the {len(tokens)} tokens.",
            "Entry i is of token i, with no shift. Give 0 for each token of the prompt.",
        )
    if not (np.abs(values.astype(float)) <= np.finfo(np.float32).max).all():
        raise InputError(
            f"{name} has a value that is not finite.",
            "If you divide by a group's standard deviation, add a small number to that.",
        )
    return np.full(len(tokens), values, np.float32)


def _array(given: object) -> np.ndarray:
    """Returns `given` as an array, which holds an object if its lists are ragged."""
    try:
        return np.asarray(given)
    except ValueError:
        return np.asarray(None)


def _pickled(loss: Callable[..., Any]) -> bytes:
    try:
        return cloudpickle.dumps(loss)
    except Exception as error:  # Any object can raise its own.
        cause = f"The loss cannot be pickled for the learner's hosts ({error})."
        raise InputError(cause, "Let it use only its arguments, numbers and arrays.") from error
