"""The cases of the learner's kernels, each forward and backward."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from slicerl.devices.mesh import MODEL, for_each_row
from slicerl.kernels.accumulation import TrainingWeight
from slicerl.kernels.interface import ExpertLinear, ExpertWeights, Kernels, Targets, Window
from slicerl.kernels.keep import Keep
from slicerl.model.spec import AttentionSpec, DeltaSpec, ExpertsSpec
from slicerl.selftest import inputs
from slicerl.selftest.case import Case, Random, Results
from slicerl.worker.job import Job

# The plain kernels take too long, or too much memory, for more. The blocks are the same.
_LONGEST_ATTENTION_ROW = 32768
_LONGEST_DELTA_ROW = 4096
_LONGEST_HEAD_ROW = 2048
_MOST_EXPERT_TOKENS = 4096
_PADDING = 5


class _Layout(Protocol):
    @property
    def sequence_parallel(self) -> int: ...
    @property
    def expert_parallel(self) -> int: ...
    @property
    def keep(self) -> Keep: ...


class RowSizes(Protocol):
    """What the cases read of `LearnerSizes`."""

    @property
    def lengths(self) -> tuple[int, ...]: ...
    @property
    def layout(self) -> _Layout: ...


def training_cases(
    job: Job, kernels: Kernels, row_tokens: int, sequence_parallel: int = 1
) -> list[Case]:
    """Returns a case for each kernel that the learner uses, at one chip's sizes."""
    model = job.architecture
    learner = _Learner(job, kernels, row_tokens, sequence_parallel)
    kinds = {}
    for spec in model.attentions:
        window = spec.window if spec.window and spec.window < job.episode_tokens else 0
        kinds[window, spec.kv_heads, spec.head_dim] = spec
    cases = [learner.attention(kinds[kind], kind[0]) for kind in sorted(kinds)]
    if model.delta:
        cases.append(learner.delta_rule(model.delta))
    if model.experts:
        cases.append(learner.experts(model.experts))
    return [*cases, learner.head()]


@dataclass(frozen=True)
class _Learner:
    job: Job
    kernels: Kernels
    row_tokens: int
    sequence_parallel: int

    def attention(self, spec: AttentionSpec, window: int) -> Case:
        longest = self.job.episode_tokens
        kv_heads, group = self._on_a_chip(spec.kv_heads), spec.heads // spec.kv_heads
        tokens = min(self.row_tokens, _LONGEST_ATTENTION_ROW)
        visible_until, positions = self._packed_row(tokens)
        # A chip that shares a row has some of its blocks of queries.
        blocks = np.arange(tokens, dtype=np.int32).reshape(-1, self.kernels.shapes.row_unit)
        own = blocks[:: self.sequence_parallel].reshape(1, -1)
        q_shape = (*own.shape, kv_heads, group, spec.head_dim)
        k_shape = (1, tokens, kv_heads, spec.head_dim)

        def draw(random: Random) -> tuple[PyTree, None]:
            k, v = random.normal(*k_shape), random.normal(*k_shape)
            arrays = {"q": inputs.queries(random, *q_shape), "k": k, "v": v}
            if spec.sinks:
                arrays["sinks"] = inputs.sinks(random, kv_heads, group)
            return (arrays, random.normal(*q_shape), visible_until, positions, own), None

        def run(kernels: Kernels, given: PyTree, _: None) -> Results:
            arrays, grad_out, visible_until, positions, own = given
            sliding = Window(window, positions) if window else None
            if self.sequence_parallel > 1:
                attend = kernels.part_attention(visible_until, own, sliding)
            else:
                attend = kernels.packed_attention(visible_until, longest, sliding)
            results = _with_gradients(
                lambda q, k, v, sinks=None: attend(q, k, v, sinks), arrays, grad_out
            )
            return results, None

        heads = kv_heads * group
        pairs = int(np.minimum(positions[0, own] + 1, window or tokens).sum())
        return Case(
            kernel="attention",
            sizes=f"{own.size} of {tokens} tokens, {kv_heads}x{group} heads of {spec.head_dim}"
            + f", window {window}" * bool(window)
            + ", sinks" * spec.sinks,
            draw=draw,
            run=run,
            flops=7 * 2 * pairs * heads * spec.head_dim,
            bytes=4 * (math.prod(q_shape) + math.prod(k_shape)) * self.job.item_bytes,
            # It holds the scores of 256 queries, their softmax, and the gradients of both.
            plain_bytes=4 * 4 * 256 * self.row_tokens * heads,
        )

    def delta_rule(self, delta: DeltaSpec) -> Case:
        heads, tokens = self._on_a_chip(delta.key_heads), min(self.row_tokens, _LONGEST_DELTA_ROW)
        _, positions = self._packed_row(tokens)

        def draw(random: Random) -> tuple[PyTree, None]:
            new = inputs.delta_inputs(random, delta, heads, 1, tokens)
            arrays = {"inputs": new, "filters": inputs.delta_filters(random, delta, heads)}
            return (arrays, random.normal(*new.v.shape), positions), None

        def run(kernels: Kernels, given: PyTree, _: None) -> Results:
            arrays, grad_out, positions = given
            rule = kernels.packed_delta(positions)
            results = _with_gradients(
                lambda inputs, filters: rule(inputs, for_each_row(filters, 1)), arrays, grad_out
            )
            return results, None

        return Case(
            kernel="delta_rule",
            sizes=f"{tokens} tokens, {heads}x{delta.group} heads of "
            f"{delta.key_dim}x{delta.value_dim}, {delta.taps} taps",
            draw=draw,
            run=run,
            slack=inputs.DELTA_SLACK,
            flops=3 * 3 * 2 * tokens * heads * delta.group * delta.key_dim * delta.value_dim,
            bytes=4 * tokens * heads * delta.channels * self.job.item_bytes,
            plain_bytes=6 * 4 * self._chip_tokens * heads * delta.channels,
        )

    def experts(self, experts: ExpertsSpec) -> Case:
        hidden = experts.inputs(self.job.architecture.hidden)
        count = min(experts.count, inputs.MOST_EXPERTS)
        pooled = self._chip_tokens * self.kernels.expert_parallel
        tokens = min(inputs.expert_tokens(experts, pooled), _MOST_EXPERT_TOKENS)

        def draw(random: Random) -> tuple[PyTree, PyTree]:
            ids, shares = inputs.routing(random, experts, tokens)
            weights = list(filter(None, inputs.expert_weights(random, experts, hidden)))
            # The kernels find a layer in a stack, and add to the sums of its gradients there.
            stacks = [np.stack([one.weight[::-1], one.weight]) for one in weights]
            arrays = {"x": random.normal(1, tokens, hidden), "routing weights": shares}
            arrays["biases"] = [one.bias for one in weights]
            sums = [random.normal(*stack.shape, dtype=np.float32) for stack in stacks]
            return (arrays, stacks, ids, random.normal(1, tokens, hidden)), sums

        def run(kernels: Kernels, given: PyTree, sums: PyTree) -> Results:
            arrays, stacks, ids, grad_out = given
            refs = [jax.new_ref(total) for total in sums]

            def forward(stacks: list[Array], **arrays: PyTree) -> Array:
                *gate, up, down = (
                    ExpertLinear(cast(Array, TrainingWeight(stack, ref, jnp.int32(1))), bias)
                    for stack, ref, bias in zip(stacks, refs, arrays["biases"], strict=True)
                )
                weights = ExpertWeights(gate[0] if gate else None, up, down)
                x, shares = arrays["x"], arrays["routing weights"]
                return kernels.training_experts(x, ids, shares, weights, inputs.activate)

            results = _with_gradients(forward, arrays | {"stacks": stacks}, grad_out)
            del results["gradient of stacks"]
            return results, [jax.freeze(ref) for ref in refs]

        matrices = experts.matrices * hidden * experts.width
        return Case(
            kernel="experts",
            sizes=f"{tokens} tokens, {count} experts of {hidden}x{experts.width}"
            + ", biases" * experts.bias,
            draw=draw,
            run=run,
            stored=lambda sums: {"gradient of weights": sums},
            flops=3 * 2 * tokens * inputs.CHOICES * matrices,
            bytes=count * matrices * (2 * self.job.item_bytes + 8),
            plain_bytes=inputs.ragged_dot_bytes(self.job, self.kernels, self._chip_tokens),
        )

    def head(self) -> Case:
        model = self.job.architecture
        hidden, tokens = model.hidden, min(self._chip_tokens, _LONGEST_HEAD_ROW)
        size = inputs.vocabulary(model.vocab_size, hidden)

        def draw(random: Random) -> tuple[PyTree, PyTree]:
            real = np.arange(tokens)[None] < tokens - _PADDING
            weight = random.normal(size, hidden, scale=3 * hidden**-0.5)
            arrays = {"hidden": random.normal(1, tokens, hidden), "weight": weight}
            grad_out = random.normal(2, 1, tokens, dtype=np.float32)
            total = random.normal(size, hidden, scale=0.01, dtype=np.float32)
            return (arrays, random.integers(size, 1, tokens), real, grad_out), total

        def run(kernels: Kernels, given: PyTree, total: Array) -> Results:
            arrays, ids, real, grad_out = given
            ref = jax.new_ref(total)

            def forward(hidden: Array, weight: Array) -> Array:
                scores = kernels.head_logprobs(
                    Targets(hidden, ids, real),
                    TrainingWeight(weight, ref),
                    lambda raw, _: raw,
                    with_entropy=True,
                )
                # All log-probs are near -log(size), which would hide their errors.
                return jnp.where(real, jnp.stack([scores[0] + math.log(size), scores[1]]), 0)

            results = _with_gradients(forward, arrays, grad_out)
            del results["gradient of weight"]
            return results, jax.freeze(ref)

        return Case(
            kernel="head",
            sizes=f"{tokens} tokens, {size} ids of {hidden}"
            + ", logits kept" * (self.kernels.keep >= Keep.LOGITS),
            draw=draw,
            run=run,
            stored=lambda total: {"gradient of weight": total},
            flops=3 * 2 * tokens * size * hidden,
            bytes=size * hidden * (2 * self.job.item_bytes + 8),
            plain_bytes=3 * 4 * self._chip_tokens * self._on_a_chip(model.vocab_size),
        )

    @property
    def _chip_tokens(self) -> int:
        return self.row_tokens // self.sequence_parallel

    def _on_a_chip(self, count: int) -> int:
        return math.ceil(count / self.kernels.mesh.shape[MODEL])

    def _packed_row(self, tokens: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns `visible_until` and the positions of prompts with three replies each."""
        random = Random(np.dtype(np.float32))
        visible_until = np.arange(1, tokens + 1, dtype=np.int32)
        positions = np.zeros(tokens, np.int32)
        longest = min(self.job.episode_tokens, tokens // 3)
        start, end = 0, tokens - _PADDING
        while start < end:
            prompt = min(random.between(1, longest // 2), end - start)
            positions[start : start + prompt] = np.arange(prompt)
            stop = start + prompt
            for share in 1, 0.02, 0.3:
                reply = min(math.ceil(share * (longest - prompt)), end - stop)
                positions[stop : stop + reply] = prompt + np.arange(reply)
                visible_until[stop : stop + reply] = stop + reply
                stop += reply
            visible_until[start : start + prompt] = stop
            start = stop
        return visible_until[None], positions[None]


def _with_gradients(
    function: Callable[..., Array], arrays: dict[str, PyTree], grad_out: Array
) -> dict[str, PyTree]:
    """Returns `function(**arrays)`, and the gradient of each argument."""
    output, backward = jax.vjp(lambda arrays: function(**arrays), arrays)
    (gradients,) = backward(grad_out)
    return {"output": output} | {f"gradient of {name}": gradients[name] for name in arrays}
