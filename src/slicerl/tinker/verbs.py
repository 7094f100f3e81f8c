"""The SDK's passes and samples, made of an open trainer's verbs."""

import asyncio
import collections
import math
import secrets
from collections.abc import Sequence

import numpy as np
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from slicerl.driver.trainer import SampledReply, Trainer
from slicerl.errors import InputError
from slicerl.learner.own_loop.inputs import UserDatum
from slicerl.learner.own_loop.verbs import Snapshot
from slicerl.tinker import wire
from slicerl.tinker.losses import TinkerLoss, counted
from slicerl.tinker.wire import SdkExample

_SHARED_FROM = 3
"""From this many datums with one prompt, it pays to score that prompt by itself."""


async def forward(trainer: Trainer, loss: TinkerLoss, examples: Sequence[SdkExample]) -> bytes:
    return _pass_result(loss, examples, await _logprobs(trainer, examples))


async def forward_backward(
    trainer: Trainer, loss: TinkerLoss, examples: Sequence[SdkExample]
) -> bytes:
    """Adds the loss's gradient to the one that the next update will use."""
    if not loss.takes_two_passes:
        return _pass_result(loss, examples, await _accumulate(trainer, loss, examples))
    logprobs = await _logprobs(trainer, examples)
    linear = [
        SdkExample(
            example.tokens, {"weights": -loss.evaluate(own, example.inputs)[1]}, example.is_next
        )
        for example, own in zip(examples, logprobs, strict=True)
    ]
    await _accumulate(trainer, TinkerLoss("cross_entropy", {}), linear)
    return _pass_result(loss, examples, logprobs)


async def _logprobs(trainer: Trainer, examples: Sequence[SdkExample]) -> list[np.ndarray]:
    sequences = [example.tokens for example in examples]
    found = await asyncio.wrap_future(trainer.background.logprobs(sequences))
    return [logprobs[1:] for logprobs in found]


async def _accumulate(
    trainer: Trainer, loss: TinkerLoss, examples: Sequence[SdkExample]
) -> list[np.ndarray]:
    """Runs the backward pass, and returns the log-probs of all targets, as the SDK promises.

    The learner shares only tokens that it does not score. So a prompt that many examples have is
    scored as one more datum, and they are scored from its end on.
    """
    prompts = [example.tokens[: 1 + counted(example.inputs).argmax()] for example in examples]
    uses = collections.Counter(prompt.tobytes() for prompt in prompts)
    shared = {
        prompt.tobytes(): UserDatum(tokens=prompt, **_no_loss(loss, len(prompt)), scored_from=1)
        for prompt in prompts
        if len(prompt) > 1 and uses[prompt.tobytes()] >= _SHARED_FROM
    }
    datums = [
        _datum(example, len(prompt) if prompt.tobytes() in shared else 1)
        for example, prompt in zip(examples, prompts, strict=True)
    ]
    bounds = loss.bounds and {"clip_low": 1 - loss.bounds[0], "clip_high": loss.bounds[1] - 1}
    running = trainer.background.forward_backward(
        [*datums, *shared.values()], loss.name, parameters=bounds, with_logprobs=True
    )
    found = (await asyncio.wrap_future(running))["logprobs"]
    of_prompt = dict(zip(shared, found[len(datums) :], strict=True))
    for logprobs, prompt in zip(found, prompts, strict=False):
        if prompt.tobytes() in shared:
            logprobs[: len(prompt)] = of_prompt[prompt.tobytes()]
    return [logprobs[1:] for logprobs in found[: len(datums)]]


def _datum(example: SdkExample, scored_from: int) -> UserDatum:
    inputs = {"weights": counted(example.inputs), **example.inputs}
    unshifted = {name: np.append(0.0, values) for name, values in inputs.items()}
    return UserDatum(tokens=example.tokens, **unshifted, scored_from=scored_from)


def _no_loss(loss: TinkerLoss, length: int) -> dict[str, np.ndarray]:
    return dict.fromkeys(("weights", *loss.inputs), np.zeros(length))


def _pass_result(
    loss: TinkerLoss, examples: Sequence[SdkExample], logprobs: Sequence[np.ndarray]
) -> bytes:
    pairs = list(zip(examples, logprobs, strict=True))
    total = sum(loss.evaluate(own, example.inputs)[0] for example, own in pairs)
    return wire.pass_result([np.where(example.is_next, own, 0) for example, own in pairs], total)


async def optim_step(trainer: Trainer, adam: object) -> dict[str, float]:
    """Updates the weights, and returns the step's metrics."""
    if not isinstance(adam, types.AdamParams):
        raise InputError("Only Adam is served.", "Give tinker.AdamParams.")
    running = trainer.background.optim_step(
        adam.learning_rate,
        beta1=adam.beta1,
        beta2=adam.beta2,
        epsilon=adam.eps,
        weight_decay=adam.weight_decay,
        max_grad_norm=adam.grad_clip_norm or math.inf,
    )
    metrics = await asyncio.wrap_future(running)
    numbers = {name: metrics.get(name) for name in ("grad_norm", "updated")}
    return {name: float(value) for name, value in numbers.items() if value is not None}


async def sample(
    trainer: Trainer,
    weights: Snapshot | None,
    prompt: np.ndarray,
    count: int,
    params: types.SamplingParams,
) -> list[proto.SampledSequence]:
    """Samples `count` replies, which end where the context does at the latest."""
    room = trainer.max_tokens - len(prompt)
    longest = room if params.max_tokens is None else min(params.max_tokens, room)
    seed = secrets.randbits(48) if params.seed is None else params.seed

    async def replies(after: list[int], n: int, seed: int) -> list[SampledReply]:
        running = trainer.background.sample(
            [[*prompt.tolist(), *after]],
            n,
            max_new_tokens=longest - len(after),
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=min(params.top_k, trainer.vocab_size) if params.top_k > 0 else None,
            stop=params.stop,
            seed=seed,
            weights=weights,
        )
        return (await asyncio.wrap_future(running))[0]

    async def to_full_length(
        number: int, tokens: list[int], logprobs: list[float]
    ) -> proto.SampledSequence:
        while len(tokens) < longest:
            (more,) = await replies(tokens, 1, seed + 1 + number)
            tokens, logprobs = [*tokens, *more.tokens], [*logprobs, *more.logprobs]
        return wire.sampled_sequence(tokens, logprobs, "length")

    first = await replies([], count, seed)
    if params.stop is None or params.stop:
        return [wire.sampled_sequence(one.tokens, one.logprobs, one.finish) for one in first]
    # An empty list turns off the model's own stop tokens, at which the sampler always ends.
    return await asyncio.gather(
        *(to_full_length(number, one.tokens, one.logprobs) for number, one in enumerate(first))
    )


class PromptScorer:
    """Computes prompts' log-probs. The SDK asks for each alone, so those that wait go together."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._busy = asyncio.Lock()
        self._waiting: dict[Snapshot, tuple[list[np.ndarray], asyncio.Task]] = {}

    async def logprobs(self, weights: Snapshot, prompt: np.ndarray) -> np.ndarray:
        if weights not in self._waiting:
            self._waiting[weights] = [], asyncio.create_task(self._score(weights))
        prompts, scoring = self._waiting[weights]
        prompts.append(prompt)
        place = len(prompts) - 1
        return (await asyncio.shield(scoring))[place]

    async def _score(self, weights: Snapshot) -> list[np.ndarray]:
        async with self._busy:
            prompts, _ = self._waiting.pop(weights)
            running = self._trainer.background.logprobs(prompts, weights=weights)
            return await asyncio.wrap_future(running)
