"""Reads the SDK's requests into arrays, and writes the results that it wants as protobuf."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pydantic
from google.protobuf.message import DecodeError
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from slicerl.errors import InputError
from slicerl.learner.own_loop.inputs import number
from slicerl.tinker.losses import Inputs, TinkerLoss, counted

MOST_SAMPLES = 1024
_DTYPES: dict[int, np.dtype] = {
    proto.DTYPE_FLOAT32: np.dtype("<f4"),
    proto.DTYPE_INT64: np.dtype("<i8"),
}
_NOT_COMPUTED = (
    "topk_prompt_logprobs",
    "topk_sample_logprobs",
    "target_prompt_logprobs",
    "prompt_alt_tokens_k",
)
_USE_SDK = "Send it with the tinker SDK, in the version that slicerl's `tinker` extra installs."


@dataclass(frozen=True)
class TokenLimits:
    """What a sequence must keep to."""

    vocabulary: int
    context: int

    def checked(self, tokens: Sequence[int] | np.ndarray, who: str) -> np.ndarray:
        if not 0 < len(tokens) <= self.context:
            raise InputError(
                f"{who} has {len(tokens):,} tokens, and may have 1 to {self.context:,}.",
                "For longer ones, start the server with a larger --sampling.max_episode_tokens.",
            )
        ids = np.asarray(tokens)
        if ids.min() < 0 or ids.max() >= self.vocabulary:
            raise InputError(
                f"{who} has a token id outside 0 to {self.vocabulary - 1}.",
                "Use the tokenizer of the model that is served.",
            )
        return ids.astype(np.int32)


@dataclass(frozen=True)
class SdkExample:
    """A datum of the SDK. Its arrays are shifted: entry i is about `tokens[i + 1]`."""

    tokens: np.ndarray
    """The input, and then the last target."""
    inputs: Inputs
    is_next: np.ndarray
    """Which targets are the next input. Some recipes fill a prompt's with zeros instead."""


def parse[Body: pydantic.BaseModel](kind: type[Body], fields: object) -> Body:
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        cause = f"The request's field {where:.120} is wrong: {fault['msg']}."
        raise InputError(cause, _USE_SDK) from None


def parse_pass(body: bytes) -> proto.ForwardBackwardRequest:
    try:
        return proto.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise InputError("The body is no ForwardBackwardRequest in protobuf.", _USE_SDK) from None


def read_pass(
    request: proto.ForwardBackwardRequest, limits: TokenLimits
) -> tuple[TinkerLoss, list[SdkExample]]:
    """Returns the loss and the data of a forward pass, with or without a backward one."""
    options = dict(request.loss_fn_config)
    for key, value in request.loss_fn_config_v2.items():
        options[key] = value.text if value.HasField("text") else value.number
    loss = TinkerLoss.of(request.loss_fn, options)
    if request.head_losses or not request.data:
        raise InputError("The request has no data, or has losses for further heads.", _USE_SDK)
    numbered = enumerate(request.data)
    return loss, [_example(datum, f"Datum {n}", loss, limits) for n, datum in numbered]


def _example(datum: proto.Datum, who: str, loss: TinkerLoss, limits: TokenLimits) -> SdkExample:
    if not all(chunk.HasField("encoded_text") for chunk in datum.model_input):
        raise _not_text(who)
    packed = b"".join(chunk.encoded_text.tokens for chunk in datum.model_input)
    given = limits.checked(np.frombuffer(packed, "<i4", len(packed) // 4), who)
    tensors = datum.loss_fn_inputs.items()
    inputs = {name: _vector(tensor, len(given), f"{who}'s {name:.60}") for name, tensor in tensors}
    targets = inputs.pop("target_tokens", None)
    if targets is None or targets.dtype.kind != "i":
        raise InputError(f"{who} has no integer target_tokens.", "Add them to its loss_fn_inputs.")
    loss.check(inputs, who)
    tokens = limits.checked(np.append(given, targets[-1]), f"{who}, with its last target,")
    is_next = targets == tokens[1:]
    if len(others := np.flatnonzero(counted(inputs) & ~is_next)):
        raise InputError(
            f"{who}'s target {others[0]} is not the next token of its model_input.",
            "Give tokens[:-1] as the input and tokens[1:] as the targets. No others are served.",
        )
    return SdkExample(tokens, {name: inputs[name].astype(np.float32) for name in inputs}, is_next)


def _vector(tensor: proto.Tensor, length: int, who: str) -> np.ndarray:
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None or len(tensor.shape) > 1 or len(tensor.dense) != length * dtype.itemsize:
        raise InputError(
            f"{who} has the shape {list(tensor.shape[:8])}, and its input has {length} tokens.",
            "Give one number for each token. Several targets for one position are not served.",
        )
    values = np.frombuffer(tensor.dense, dtype)
    if not np.isfinite(values).all():
        raise InputError(f"{who} has a number that is not finite.", "Give only finite numbers.")
    return values


def _not_text(who: str) -> InputError:
    return InputError(f"{who} has an image or audio.", "Send only text, as token ids.")


def read_prompt(request: types.SampleRequest, limits: TokenLimits) -> np.ndarray:
    """Returns the prompt of a request for samples, or refuses what that cannot have."""
    for name in _NOT_COMPUTED:
        if getattr(request, name):
            remedy = "Leave it out. Only the log-probs of given and sampled tokens are computed."
            raise InputError(f"{name} is not served.", remedy)
    if not all(isinstance(chunk, types.EncodedTextChunk) for chunk in request.prompt.chunks):
        raise _not_text("The prompt")
    prompt = limits.checked(request.prompt.to_ints(), "The prompt")
    number("num_samples", request.num_samples, 1, MOST_SAMPLES, whole=True)
    if request.prompt_logprobs_last_n is not None:
        number("prompt_logprobs_last_n", request.prompt_logprobs_last_n, 1, len(prompt) - 1)
    return prompt


def pass_result(logprobs: Sequence[np.ndarray], loss: float) -> bytes:
    """Returns a ForwardBackwardOutput."""
    parts = [values.astype("<f4").tobytes() for values in logprobs]
    offsets = np.cumsum([0, *map(len, parts)], dtype="<i8").tobytes()
    tensor = proto.BatchedTensor(data=b"".join(parts), offsets=offsets, dtype=proto.DTYPE_FLOAT32)
    record = proto.ArrayRecord(fields={"logprobs": tensor}, num_datums=len(parts))
    return proto.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", loss_fn_outputs=[record], metrics={"loss:sum": loss}
    ).SerializeToString()


def sampled_sequence(
    tokens: Sequence[int], logprobs: Sequence[float], finish: str
) -> proto.SampledSequence:
    return proto.SampledSequence(
        stop_reason=proto.STOP_REASON_STOP if finish == "stop" else proto.STOP_REASON_LENGTH,
        tokens=np.asarray(tokens, "<i4").tobytes(),
        logprobs=np.asarray(logprobs, "<f4").tobytes(),
    )


def sample_result(
    sequences: Sequence[proto.SampledSequence], prompt_logprobs: np.ndarray | None
) -> bytes:
    """Returns a SampleResponse. The SDK shows a prompt's log-prob of NaN as None."""
    packed = None if prompt_logprobs is None else prompt_logprobs.astype("<f4").tobytes()
    return proto.SampleResponse(sequences=sequences, prompt_logprobs=packed).SerializeToString()
