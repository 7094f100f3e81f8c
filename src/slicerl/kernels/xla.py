"""The plain set: short, and the reference for the others, which override what they do better."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import haliax as hax
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from slicerl.devices.mesh import MODEL, ROWS
from slicerl.kernels import delta_rule
from slicerl.kernels.delta_rule import packed_row
from slicerl.kernels.expert_parallel import Routed, over_chips
from slicerl.kernels.interface import (
    Activate,
    Attend,
    ChipQueries,
    Contexts,
    Delta,
    DeltaFilters,
    DeltaInputs,
    DeltaState,
    ExpertLinear,
    ExpertWeights,
    Kernels,
    Keys,
    KVCache,
    LayerKernels,
    LayerStack,
    NewTokens,
    Places,
    Queries,
    Reads,
    SamplingKernels,
    Sinks,
    Targets,
    TokenScores,
    ToLogits,
    TrainingKernels,
    Window,
    pages_spanned,
)
from slicerl.kernels.shapes import pairs_at_a_time
from slicerl.kernels.softmax import EXCLUDED

# Part: The paged cache, as plain array operations.


class Gathered(NamedTuple):
    """Each token gets its own copy of the pages that it may see."""

    pages: Int[Array, "token page"]
    visible: Bool[Array, "token key"]


def gathered(contexts: Contexts, page_tokens: int, window: int | None) -> Gathered:
    count = contexts.pages.shape[1]
    lengths = contexts.lengths[:, None]
    earliest = jnp.zeros_like(lengths)
    if window:
        count = min(count, pages_spanned(window, page_tokens))
        earliest = jnp.maximum(lengths - window, 0)
    first = earliest // page_tokens
    numbers = first + jnp.arange(count)
    keys = first * page_tokens + jnp.arange(count * page_tokens)
    pages = contexts.pages.at[contexts.sequence[:, None], numbers].get(mode="clip")
    return Gathered(pages, (earliest <= keys) & (keys < lengths))


def attend_gathered(q: ChipQueries, cache: KVCache, reads: Gathered, sinks: Sinks | None) -> Array:
    pages = cache[reads.pages]
    tokens, _, heads, _, _, size = pages.shape
    keys, values = pages.transpose(3, 0, 2, 1, 4, 5).reshape(2, tokens, heads, -1, size)
    scores = jnp.einsum("qhgd,qhtd->qhgt", q, keys, preferred_element_type=jnp.float32)
    scores = jnp.where(reads.visible[:, None, None], scores, EXCLUDED)
    if sinks is not None:
        scores = jnp.append(scores, jnp.broadcast_to(sinks, q.shape[:-1])[..., None], -1)
    weights = jax.nn.softmax(scores)[..., : keys.shape[2]].astype(values.dtype)
    return jnp.einsum("qhgt,qhtd->qhgd", weights, values, preferred_element_type=jnp.float32)


def scatter(cache: KVCache, new: NewTokens) -> KVCache:
    """By rows of a flat cache, which gives XLA no cause to transpose it."""
    _, heads, _, page_tokens, size = cache.shape
    matrices = new.pages[:, None] * 2 * heads + jnp.arange(2 * heads)
    rows = matrices * page_tokens + new.offsets[:, None]
    flat = cache.reshape(-1, size).at[rows].set(new.entries.reshape(*rows.shape, size))
    return flat.reshape(cache.shape)


# Part: One chip's experts: its pairs of a token and an expert are sorted, for three grouped
# products.

type Pairs = Float[Array, "pair width"]
type GroupedProduct = Callable[
    [Pairs, Float[Array, "expert out inner"], Int[Array, " expert"]], Pairs
]
"""Each expert has so many rows, in order. For any after the last it may give anything at all."""


def ragged_product(x: Pairs, weight: Array, sizes: Array) -> Pairs:
    return jax.lax.ragged_dot(x, weight.mT, sizes)


def sorted_experts(
    product: GroupedProduct, activate: Activate, routed: Routed, weights: ExpertWeights, chips: int
) -> Float[Array, "token embed"]:
    experts = routed.choices.ravel()
    order = jnp.argsort(experts, stable=True)
    mlp = functools.partial(_mlp, product, activate, weights)
    at_a_time = pairs_at_a_time(len(order), chips)
    if at_a_time < len(order):
        return _in_rounds(mlp, routed, order, weights.experts, at_a_time)
    back = jnp.argsort(order)
    x = _permuted(jnp.repeat(routed.x, routed.choices.shape[1], 0), order, back)
    results = _permuted(mlp(x, experts[order]), back, order).reshape(*routed.shares.shape, -1)
    return (results * routed.shares[..., None]).sum(1).astype(routed.x.dtype)


def _in_rounds(
    mlp: Callable[[Pairs, Array], Pairs], routed: Routed, order: Array, none: int, at_a_time: int
) -> Array:
    """Most pairs are other chips'. So rounds after the first are run only if the load is uneven."""
    rounds = math.ceil(len(order) / at_a_time)
    spare = 0, rounds * at_a_time - len(order)
    experts = jnp.pad(routed.choices.ravel()[order], spare, constant_values=none)
    experts = experts.reshape(rounds, at_a_time)
    pairs = jnp.pad(order, spare).reshape(rounds, at_a_time)

    def add(total: Array, pairs: Array, experts: Array) -> Array:
        tokens = pairs // routed.choices.shape[1]
        results = mlp(routed.x[tokens], experts) * routed.shares.ravel()[pairs, None]
        return total.at[tokens].add(results)

    @jax.checkpoint
    def add_any(total: Array, more: tuple[Array, Array]) -> tuple[Array, None]:
        pairs, experts = more
        return jax.lax.cond(experts[0] < none, add, lambda *_: total, total, pairs, experts), None

    @jax.checkpoint
    def add_rest(total: Array) -> Array:
        def run(total: Array) -> Array:
            return jax.lax.scan(add_any, total, (pairs[1:], experts[1:]))[0]

        return jax.lax.cond(experts[1, 0] < none, run, lambda total: total, total)

    total = add(jnp.zeros(routed.x.shape, jnp.float32), pairs[0], experts[0])
    return add_rest(total).astype(routed.x.dtype)


def _mlp(
    product: GroupedProduct,
    activate: Activate,
    weights: ExpertWeights,
    x: Pairs,
    experts: Int[Array, " pair"],
) -> Pairs:
    """Pairs with no expert come last. They give zeros, and get no gradient."""
    is_of = experts[:, None] == jnp.arange(weights.experts)
    sizes = is_of.sum(0, dtype=jnp.int32)
    is_real = experts[:, None] < weights.experts

    def project(linear: ExpertLinear, x: Pairs) -> Pairs:
        result = product(jnp.where(is_real, x, 0), linear.weight, sizes)
        if linear.bias is not None:
            # A look-up's gradient would be a scatter, summed in bfloat16.
            result += is_of.astype(x.dtype) @ linear.bias
        return jnp.where(is_real, result, 0)

    return project(weights.down, activate(project(weights.gate, x), project(weights.up, x)))


@jax.custom_vjp
def _permuted(rows: Pairs, order: Array, inverse: Array) -> Pairs:
    """Its gradient is a gather too, which a TPU does far faster than a scatter."""
    return rows[order]


_permuted.defvjp(
    lambda rows, order, inverse: (rows[order], inverse),
    lambda inverse, of_rows: (of_rows[inverse], None, None),
)


# Part: A product with a weight, summed in float32.


def product(
    x: Float[Array, "... inner"], weight: Float[Array, "out inner"]
) -> Float32[Array, "... out"]:
    flat = x.reshape(-1, x.shape[-1])
    result = jnp.einsum("ti,oi->to", flat, weight, preferred_element_type=jnp.float32)
    return result.reshape(*x.shape[:-1], -1)


# Part: The plain set: experts and the delta rule.


class XlaLayers(LayerKernels):
    def training_experts(
        self, x: Array, choices: Array, shares: Array, weights: ExpertWeights, activate: Activate
    ) -> Array:
        on_one_chip = functools.partial(self.chip_experts, activate)
        rows = Routed(x, choices, shares)
        return over_chips(on_one_chip, rows, weights, self.mesh, self.expert_parallel)

    def decoding_experts(
        self, x: Array, choices: Array, shares: Array, weights: ExpertWeights, activate: Activate
    ) -> Array:
        return self.training_experts(x, choices, shares, weights, activate)

    def chip_experts(
        self, activate: Activate, routed: Routed, weights: ExpertWeights, chips: int
    ) -> Array:
        return sorted_experts(self.grouped_product, activate, routed, weights, chips)

    def grouped_product(self, x: Array, weight: Array, sizes: Array) -> Array:
        return ragged_product(x, weight, sizes)

    def packed_delta(self, positions: Array) -> Delta:
        on_each_chip = jax.shard_map(
            jax.vmap(packed_row),
            mesh=self.mesh,
            in_specs=(P(ROWS), P(ROWS, None, MODEL), P(ROWS, MODEL)),
            out_specs=P(ROWS, None, MODEL),
            check_vma=False,
        )
        return functools.partial(on_each_chip, positions)

    def delta_chunk(
        self, inputs: DeltaInputs, filters: DeltaFilters, state: DeltaState, count: Array
    ) -> tuple[Array, DeltaState]:
        return delta_rule.chunk(inputs, filters, state, count)


# Part: The plain set: sampling.


class XlaSampling(SamplingKernels):
    def decoding_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return linear(x)

    def decoding_logits(self, hidden: Array, weight: Array, to_logits: ToLogits) -> Array:
        return to_logits(product(hidden, weight), jnp.arange(len(weight)))

    def prefill_reads(
        self, contexts: Contexts, page_tokens: int, window: int | None = None
    ) -> Reads:
        return gathered(contexts, page_tokens, window)

    def decode_reads(
        self,
        contexts: Contexts,
        page_tokens: int,
        shared_pages: Array,
        most_shared: int,
        window: int | None = None,
    ) -> Reads:
        return gathered(contexts, page_tokens, window)

    def cached_attention(
        self, q: ChipQueries, cache: KVCache, reads: Reads, sinks: Sinks | None = None
    ) -> Array:
        return attend_gathered(q, cache, reads, sinks)

    def write(self, cache: KVCache, new: NewTokens) -> KVCache:
        return scatter(cache, new)

    def append(self, cache: KVCache, new: NewTokens) -> KVCache:
        return scatter(cache, new)

    def decoding_delta(
        self, inputs: DeltaInputs, filters: DeltaFilters, pool: DeltaState, places: Places
    ) -> tuple[Array, DeltaState]:
        outputs, states = delta_rule.step(inputs, filters, places.read(pool))
        return outputs, places.write(pool, states)


# Part: The plain set: training.

_LAYER_INPUT = "layer_input"
_TO_HOST = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=[_LAYER_INPUT],
    offload_src="device",
    offload_dst="pinned_host",
)
_QUERIES_AT_A_TIME = 256


class XlaTraining(XlaLayers, TrainingKernels):
    def packed_attention(
        self, visible_until: Array, longest: int, window: Window | None = None
    ) -> Attend:
        places = jnp.arange(visible_until.shape[1])[None]
        return functools.partial(_attend, visible_until, window, places)

    def part_attention(
        self, visible_until: Array, places: Array, window: Window | None = None
    ) -> Attend:
        return functools.partial(_attend_part, visible_until, window, places)

    def training_dense(self, linear: hax.nn.Linear, x: hax.NamedArray) -> hax.NamedArray:
        return linear(x)

    def head_logprobs(
        self, targets: Targets, weight: Array, to_logits: ToLogits, *, with_entropy: bool
    ) -> TokenScores:
        logits = to_logits(product(targets.hidden, weight), jnp.arange(len(weight)))
        logprobs = jax.nn.log_softmax(logits)
        return TokenScores(
            logprobs=jnp.take_along_axis(logprobs, targets.ids[..., None], -1)[..., 0],
            entropy=-(jnp.exp(logprobs) * logprobs).sum(-1),
        )

    def scan_stacks(
        self, x: hax.NamedArray, stacks: Sequence[LayerStack], offload: bool = False
    ) -> tuple[hax.NamedArray, list[PyTree]]:
        kept = _TO_HOST if offload else self.worth_keeping()
        steps = [_recomputed(stack, kept) for stack in stacks]

        def period(x: hax.NamedArray, entries: list) -> tuple[hax.NamedArray, list]:
            outputs = []
            for step, (layer, given) in zip(steps, entries, strict=True):
                x, output = step(layer, x, given)
                outputs.append(output)
            return x, outputs

        # Haliax's scan names its inputs, and JAX then keeps a second copy of all the weights.
        entries = [(jax.tree.leaves(stack.layers), stack.inputs) for stack in stacks]
        return jax.lax.scan(period, x, entries)

    def worth_keeping(self) -> Callable[..., bool]:
        """An accelerator is short of memory, so the backward pass is left each layer's input."""
        return jax.checkpoint_policies.nothing_saveable

    @property
    def sums_in_place(self) -> bool:
        return False

    def jit_accumulate(
        self, accumulate: Callable[..., tuple[PyTree, list[Array]]], out_shardings: PyTree
    ) -> Any:
        def results(*arguments: PyTree) -> PyTree:
            return accumulate(*arguments)[0]

        return jax.jit(
            results,
            donate_argnums=0,
            out_shardings=out_shardings,
            compiler_options=self.training_options,
        )


def _recomputed(stack: LayerStack, kept: Callable[..., Any]) -> Callable[..., Any]:
    def step(layer: list[Array], x: hax.NamedArray, given: PyTree) -> tuple[hax.NamedArray, PyTree]:
        return stack.step(stack.layer(layer), checkpoint_name(x, _LAYER_INPUT), given)

    return jax.checkpoint(step, policy=kept, prevent_cse=False)


def _attend_part(
    visible_until: Array,
    window: Window | None,
    places: Array,
    q: Queries,
    k: Keys,
    v: Keys,
    sinks: Sinks | None = None,
) -> Queries:
    """A row is shared because it is long, so only a few queries have scores at a time."""

    @jax.checkpoint
    def attend_one(query: tuple[Array, Array]) -> Array:
        place, vector = query
        return _attend(visible_until, window, place[:, None], vector[:, None], k, v, sinks)[:, 0]

    queries = places.swapaxes(0, 1), q.swapaxes(0, 1)
    return jax.lax.map(attend_one, queries, batch_size=_QUERIES_AT_A_TIME).swapaxes(0, 1)


def _attend(
    visible_until: Int[Array, "row token"],
    window: Window | None,
    places: Int[Array, "#row query"],
    q: Queries,
    k: Keys,
    v: Keys,
    sinks: Sinks | None = None,
) -> Queries:
    key = jnp.arange(visible_until.shape[1])
    query = places[:, None, None, :, None]
    mask = (key <= query) & (query < visible_until[:, None, None, None])
    if window is not None:
        asking = jnp.take_along_axis(window.positions, places, 1)
        mask &= (asking[..., None] - window.positions[:, None] < window.size)[:, None, None]
    scores = jnp.einsum("rqhgd,rthd->rhgqt", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(mask, scores, EXCLUDED)
    weights = jax.nn.softmax(scores)
    if sinks is not None:
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1) - sinks[..., None])[..., None]
    return jnp.einsum("rhgqt,rthd->rqhgd", weights.astype(v.dtype), v)


class XlaKernels(XlaTraining, XlaSampling, Kernels):
    name = "xla"
