"""The gated delta rule and Mamba-2 in chunks of tokens, for training and for prefill.

It takes three steps, each of which a `Launcher` runs:

1. The convolution, for all chunks at once. Each is given the few earlier tokens that it reaches.
2. The terms that depend on no memory, for all chunks at once.
3. A scan that carries the memories from chunk to chunk.

Each step's backward pass is JAX's gradient of one chunk's function, run by the same launcher.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from slicerl.kernels.delta_launcher import Launcher, Memories, Operands, Shortcut
from slicerl.kernels.delta_rule import (
    ChunkKeys,
    ChunkTerms,
    ChunkValues,
    Dot,
    advance_chunk,
    channels,
    convolve,
    normalise,
    split_channels,
    token_pairs,
)
from slicerl.kernels.interface import (
    ZERO_STATE,
    DeltaFilters,
    DeltaInputs,
    DeltaOutputs,
    DeltaState,
    StateIndices,
)
from slicerl.kernels.keep import Keep
from slicerl.kernels.spans import SequenceSpans


@functools.partial(jax.jit, static_argnums=0, inline=True)
def packed_row(
    launcher: Launcher, positions: Int[Array, " token"], inputs: DeltaInputs, filters: DeltaFilters
) -> DeltaOutputs:
    """Computes the rule over one packed row for training.

    The scan carries two memories: the one after the last token, and the one after the last shared
    prompt, from which each later reply starts. Most chunks are *plain*: they neither read nor write
    the second.
    """
    length = len(positions)

    def padded(array: Array) -> Array:
        return jnp.pad(array, [(0, -length % launcher.chunk)] + [(0, 0)] * (array.ndim - 1))

    inputs = jax.tree.map(padded, inputs)
    spans = SequenceSpans.of(padded(positions))
    masks, last_tokens = _packed_masks(spans, launcher.chunk)
    reach = filters.reach
    halo = jax.lax.collapse(_going_back(spans.previous, last_tokens, reach), 1)
    earlier = _earlier_tokens(spans.previous, halo, reach)
    halos = [_rows(x, halo, 0) for x in inputs[:3]]
    terms, values = _chunk_terms(launcher, inputs, filters, halos, earlier, masks)
    is_plain = ~(masks.starts_from | masks.ends_at)[:, 1].any(-1)
    outputs = _scan(launcher, terms, values, is_plain)
    return _by_token(outputs, values, filters, inputs.v)[:length]


@functools.partial(jax.jit, static_argnums=0)
def prefill(
    launcher: Launcher,
    inputs: DeltaInputs,
    filters: DeltaFilters,
    pool: DeltaState,
    indices: StateIndices,
    counts: Int[Array, " chunk"],
) -> tuple[DeltaOutputs, DeltaState]:
    """Computes `Kernels.prefill_delta`."""
    chunk = min(launcher.chunk, len(inputs.q) // len(counts))
    chunks = len(inputs.q) // chunk
    indices, counts = _cut_chunks(indices, counts, chunks // len(counts), chunk)
    is_real = (jnp.arange(chunk) < counts[:, None]).reshape(-1)
    # Padding neither decays a memory nor writes to it.
    inputs = jax.tree.map(lambda array: jnp.where(is_real, array.T, 0).T, inputs)
    halo, recent = _prefill_history(channels(inputs), pool.recent, indices, counts)
    reach = halo.shape[1]
    before = jnp.arange(chunk) - jnp.arange(reach, 0, -1)[:, None]
    earlier = jnp.where(before < 0, before + chunk + reach, before)[:, None]
    masks = _ChunkMasks(
        ancestors=jnp.tri(chunk, dtype=bool)[None],
        starts_from=jnp.ones((1, 1, chunk), bool),
        ends_at=(jnp.arange(chunk) == chunk - 1)[None, None],
    )
    halos = split_channels(halo, inputs.k.shape[-1])
    terms, values = _chunk_terms(launcher, inputs, filters, halos, list(earlier), masks)
    outputs, memory = launcher.scan_pool(
        "prefill",
        functools.partial(advance_chunk, launcher.dot),
        terms,
        values,
        jax.lax.collapse(pool.memory, 1, 3),
        indices,
    )
    pool = DeltaState(recent, memory.reshape(pool.memory.shape))
    return _by_token(outputs, values, filters, inputs.v), pool


# Which tokens and memories each token depends on.


class _ChunkMasks(NamedTuple):
    """How the tokens of each chunk depend on each other and on the memories."""

    ancestors: Bool[Array, "#chunk token ancestor"]
    starts_from: Bool[Array, "#chunk memory token"]
    """A token whose sequence begins within the chunk starts from no memory."""
    ends_at: Bool[Array, "#chunk memory token"]
    """The token whose memory replaces each old one. With no such token, the old one stays."""


def _packed_masks(
    spans: SequenceSpans, chunk: int
) -> tuple[_ChunkMasks, Int[Array, "chunk memory"]]:
    """Returns a row's masks, and the last token in each memory that a chunk starts from, or -1."""
    indices = jnp.arange(len(spans.fork)).reshape(-1, chunk)
    is_fork = jnp.zeros(indices.size, bool).at[spans.fork].set(True, wrap_negative_indices=False)
    last_fork = jnp.where(is_fork.reshape(indices.shape), indices, -1).max(1, keepdims=True)
    spans = jax.tree.map(lambda array: array.reshape(indices.shape), spans)
    first = indices[:, :1]
    from_last_token = spans.contains(first[:, None] - 1)[..., 0]
    from_prompt = ~from_last_token & (spans.fork >= 0) & (spans.prompt.start < first)
    masks = _ChunkMasks(
        ancestors=spans.contains(indices[:, None]),
        starts_from=jnp.stack([from_last_token, from_prompt], 1),
        ends_at=jnp.stack([indices == indices[:, -1:], indices == last_fork], 1),
    )
    return masks, jnp.stack([first[:, 0] - 1, jnp.where(from_prompt, spans.fork, -1).max(1)], 1)


def _going_back(
    previous: Int[Array, " token"], tokens: Int[Array, "*batch"], count: int
) -> Int[Array, "*batch count"]:
    """Returns the `count` tokens that end with each of `tokens`, oldest first. -1 is none."""
    found = [tokens]
    while len(found) < count:
        found.insert(0, _rows(previous, found[0], -1))
    return jnp.stack(found, -1)[..., :count]


def _earlier_tokens(
    previous: Int[Array, " token"], halo: Int[Array, "chunk halo"], reach: int
) -> list[Int[Array, "chunk token"]]:
    """Returns `_Window.earlier`, given the row's indices of each chunk's halo."""
    wanted = _going_back(previous, previous.reshape(len(halo), -1), reach)
    chunk = wanted.shape[1]
    in_chunk = wanted - chunk * jnp.arange(len(halo))[:, None, None]
    in_halo = chunk + jnp.argmax(wanted[..., None] == halo[:, None, None], -1)
    found = jnp.where(wanted < 0, -1, jnp.where(in_chunk >= 0, in_chunk, in_halo))
    return list(jnp.unstack(found, axis=-1))


def _cut_chunks(
    indices: StateIndices, counts: Int[Array, " chunk"], parts: int, tokens: int
) -> tuple[StateIndices, Int[Array, " chunk*part"]]:
    """Cuts each chunk of a prefill into `parts` of so many `tokens`. An empty part is idle."""
    part = jnp.arange(parts)
    counts = jnp.clip(counts[:, None] - tokens * part, 0, tokens)
    target = jnp.where(counts > 0, indices.target[:, None], 0)
    source = jnp.where(counts > 0, jnp.where(part > 0, target, indices.source[:, None]), ZERO_STATE)
    return StateIndices(source.reshape(-1), target.reshape(-1)), counts.reshape(-1)


def _prefill_history(
    new: Float[Array, "token key_head channel"],
    pool: Float[Array, "state key_head reach channel"],
    indices: StateIndices,
    counts: Int[Array, " chunk"],
) -> tuple[Float[Array, "chunk reach key_head channel"], Array]:
    """Returns the convolution's inputs before each chunk, and the pool with those after each.

    A chunk may go on from an earlier one of this batch, and that one may be only a token long. So
    this links all inputs, stored and new, to the ones before them, and follows the links.
    """
    chunks, reach = len(counts), pool.shape[2]
    chunk = len(new) // chunks
    stored = indices.read(pool).swapaxes(1, 2)
    rows = jax.lax.collapse(jnp.concatenate([stored, _in_chunks(new, chunks)], 1), 0, 2)
    numbers = jnp.arange(chunks)
    first = numbers * (reach + chunk) + reach
    last = first + counts - 1
    is_after = numbers[:, None] > numbers
    continues = is_after & (indices.source[:, None] == indices.target)
    parent = jnp.where(continues, numbers, -1).max(1)
    before = jnp.where(parent < 0, first - 1, last[parent])
    previous = (jnp.arange(len(rows)) - 1).at[first].set(before)
    halo, after = rows[_going_back(previous, jnp.stack([before, last]), reach)]
    is_replaced = (is_after & (indices.target[:, None] == indices.target)).any(0)
    written = indices._replace(target=jnp.where(is_replaced, 0, indices.target))
    return halo, written.write(pool, after.swapaxes(1, 2))


def _rows(array: Array, indices: Int[Array, "..."], missing: int) -> Array:
    """Returns `array[indices]`, with `missing` for an index of -1."""
    return array.at[indices].get(mode="fill", fill_value=missing, wrap_negative_indices=False)


# From tokens to operands, and back.


def _chunk_terms(
    launcher: Launcher,
    inputs: DeltaInputs,
    filters: DeltaFilters,
    halos: Sequence[Float[Array, "chunk halo ..."]],
    earlier: Sequence[Int[Array, "#chunk token"]],
    masks: _ChunkMasks,
) -> tuple[ChunkTerms, ChunkValues]:
    """Computes all that depends on no memory, as operands. `halos` has those of q, k and v."""
    chunks = len(halos[0])

    def convolved(x: Array, halo: Array, taps: Array) -> Array:
        dim = x.shape[-1]

        def operand(array: Float[Array, "chunk token ..."], tokens: int) -> Array:
            by_head = array.reshape(*array.shape[:2], -1, dim).swapaxes(1, 2)
            padding = (0, tokens - array.shape[1]), (0, launcher.padded(dim) - dim)
            return jnp.pad(by_head, [(0, 0), (0, 0), *padding])

        taps = jnp.moveaxis(taps, -1, 0)[None].astype(jnp.float32)
        window = _Window(
            x=operand(_in_chunks(x, chunks), len(x) // chunks),
            halo=operand(halo, launcher.padded(halo.shape[1])),
            taps=jnp.unstack(operand(taps, taps.shape[1]), axis=2),
        )
        return _convolve(launcher, window, [indices[:, None] for indices in earlier])

    q, k, v = map(convolved, inputs[:3], halos, filters[:3])
    if not filters.is_mamba:
        q, k = normalise(q, k, inputs.k.shape[-1])
    log_decay, beta = (jax.lax.collapse(_in_chunks(gate, chunks), 2).mT for gate in inputs[3:])
    ancestors = masks.ancestors.astype(jnp.float32)
    log_decay = jnp.matmul(log_decay, ancestors.mT, precision="highest")
    mask = ancestors[:, None].astype(launcher.dtype)
    keys = ChunkKeys(q, k, mask, log_decay, None if filters.is_mamba else beta)
    solver, attention = _solve(launcher, keys)

    # These have the axes [chunk, head, memory, token].
    starts_from, ends_at = masks.starts_from[:, None], masks.ends_at[:, None]
    is_kept = (masks.ends_at[..., None] & masks.ancestors[:, None]).any(2)[:, None]
    log_decay = log_decay[:, :, None]
    log_at_end = jnp.where(ends_at, log_decay, 0).sum(-1, keepdims=True)
    left = jnp.where(starts_from, jnp.exp(log_decay), 0)
    kept = jnp.exp(jnp.where(is_kept, log_at_end - log_decay, -jnp.inf))
    stays = ~ends_at.any(-1, keepdims=True) & jnp.eye(ends_at.shape[2], dtype=bool)
    carried = stays + jnp.where(ends_at[:, :, :, None], left[:, :, None], 0).sum(-1)
    carried = jnp.broadcast_to(carried[..., None], (*carried.shape, v.shape[-1]))

    def by_memory(array: Array) -> tuple[Array, ...]:
        return jnp.unstack(array, axis=2)

    terms = ChunkTerms(q, k, beta, solver, attention, by_memory(left), by_memory(kept))
    return terms, ChunkValues(v, tuple(map(by_memory, by_memory(carried))))


def _in_chunks(array: Array, chunks: int) -> Array:
    return array.reshape(chunks, -1, *array.shape[1:])


def _by_token(
    outputs: Float[Array, "chunk head token padded"],
    values: ChunkValues,
    filters: DeltaFilters,
    v: Array,
) -> DeltaOutputs:
    """Adds any skip connection to the scan's outputs, and gives them the shape and type of `v`."""
    if filters.skip is not None:
        outputs += filters.skip.reshape(-1, 1, 1) * values.v
    return outputs[..., : v.shape[-1]].swapaxes(1, 2).reshape(v.shape).astype(v.dtype)


def _summed_like(gradients: Operands, operands: Operands) -> Operands:
    """Adds up the gradients of an operand that several chunks or heads share."""

    def summed(gradient: Array, operand: Array) -> Array:
        chunks, heads, *rest = operand.shape
        shared = gradient.reshape(-1, chunks, heads, gradient.shape[1] // heads, *rest)
        return shared.sum((0, 3)).astype(operand.dtype)

    return jax.tree.map(summed, gradients, operands)


def _kept(step: Callable[..., PyTree], *operands: Operands) -> PyTree:
    """Names a step's results, so that a backward pass with room for them need not run it again."""
    results = jax.jit(step)(*operands)  # JAX drops an unused `jit`, but no bare Pallas call.
    return jax.tree.map(lambda array: checkpoint_name(array, Keep.PROJECTIONS.name), results)


# Step 1: the convolution.


class _Window(NamedTuple):
    """What the convolution of one head's chunk reads."""

    x: Float[Array, "token dim"]
    halo: Float[Array, "halo dim"]
    """The tokens before the chunk that the convolution reaches."""
    taps: tuple[Float32[Array, " dim"], ...]


type _Earlier = list[Int[Array, " token"]]
"""For each tap but the last, the token that it multiplies: in `x`, then in `halo`, or -1."""


def _convolve_chunk(launcher: Launcher, dot: Dot, earlier: _Earlier, window: _Window) -> Array:
    history = [launcher.take(dot, (window.x, window.halo), indices) for indices in earlier]
    return convolve([*history, window.x], [tap[None] for tap in window.taps])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve(launcher: Launcher, window: _Window, earlier: _Earlier) -> Array:
    def function(earlier: _Earlier, window: _Window) -> tuple[tuple, Array]:
        return (), _convolve_chunk(launcher, launcher.dot, earlier, window)

    return launcher.map("convolve", function, earlier, window)[1]


def _convolve_forward(
    launcher: Launcher, window: _Window, earlier: _Earlier
) -> tuple[Array, tuple[_Window, _Earlier]]:
    return _convolve(launcher, window, earlier), (window, earlier)


def _convolve_backward(
    launcher: Launcher, residuals: tuple[_Window, _Earlier], grad: Array
) -> tuple[_Window, None]:
    def function(earlier: _Earlier, columns: tuple[_Window, Array]) -> tuple[tuple, _Window]:
        window, grad = columns
        forward = functools.partial(_convolve_chunk, launcher, launcher.differentiable_dot, earlier)
        return (), jax.vjp(forward, window)[1](grad)[0]

    window, earlier = residuals
    _, gradients = launcher.map("convolve_backward", function, earlier, (window, grad))
    return _summed_like(gradients, window), None


_convolve.defvjp(_convolve_forward, _convolve_backward)


# Step 2: `ChunkTerms.solver` and `ChunkTerms.attention`.

type _Solved = tuple[Array | None, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _solve(launcher: Launcher, keys: ChunkKeys) -> _Solved:
    def function(keys: ChunkKeys, _: Operands) -> tuple[_Solved, tuple]:
        overlap, attention = token_pairs(launcher.dot, keys)
        return (None if overlap is None else launcher.invert(overlap), attention), ()

    return launcher.map("solve", function, keys)[0]


def _solve_forward(
    launcher: Launcher, keys: ChunkKeys
) -> tuple[_Solved, tuple[ChunkKeys, Array | None]]:
    solver, attention = _kept(functools.partial(_solve, launcher), keys)
    return (solver, attention), (keys, solver)


def _solve_backward(
    launcher: Launcher, residuals: tuple[ChunkKeys, Array | None], grads: _Solved
) -> tuple[ChunkKeys]:
    def function(whole: Operands, _: Operands) -> tuple[tuple, tuple]:
        keys, solver, grad_solver, grad_attention = whole
        grad_overlap = None
        if solver is not None:
            grad_overlap = -launcher.dot(launcher.dot(solver, grad_solver, (0, 0)), solver, (1, 1))
        _, backward = jax.vjp(functools.partial(token_pairs, launcher.differentiable_dot), keys)
        return _without_mask(backward((grad_overlap, grad_attention))[0]), ()

    gradients, _ = launcher.map("solve_backward", function, (*residuals, *grads))
    return (_summed_like(gradients, _without_mask(residuals[0])),)


_solve.defvjp(_solve_forward, _solve_backward)


def _without_mask(keys: PyTree) -> PyTree:
    return keys._replace(ancestors=None)


# Step 3: the scan.

type _IsPlain = Bool[Array, " chunk"]
type _ScanResiduals = tuple[ChunkTerms, ChunkValues, _IsPlain, Memories]


def _advance(
    plain: bool, dot: Dot, terms: ChunkTerms, values: ChunkValues, memories: Memories
) -> tuple[Array, Memories]:
    """Computes `advance_chunk`. For a `plain` chunk, it passes the second memory by."""
    if not plain:
        return advance_chunk(dot, terms, values, memories)
    terms = terms._replace(left=terms.left[:1], kept=terms.kept[:1])
    values = values._replace(carried=(values.carried[0][:1],))
    outputs, (memory,) = advance_chunk(dot, terms, values, memories[:1])
    return outputs, (memory, memories[1])


def _both_ways(
    function: Callable[..., PyTree], is_plain: _IsPlain
) -> tuple[Callable[..., PyTree], Shortcut]:
    """Returns a function for any chunk, and its shortcut. Its first argument is `plain`."""
    return functools.partial(function, False), Shortcut(is_plain, functools.partial(function, True))


def _in_use(plain: bool, memories: Memories) -> PyTree:
    return (memories[0], None) if plain else memories


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(launcher: Launcher, terms: ChunkTerms, values: ChunkValues, is_plain: _IsPlain) -> Array:
    return _scan_chunks(launcher, False, terms, values, is_plain)[0]


def _scan_chunks(
    launcher: Launcher, saves: bool, terms: ChunkTerms, values: ChunkValues, is_plain: _IsPlain
) -> tuple[Array, Memories]:
    """Returns the outputs, and if it `saves` them, the memories that each chunk starts from."""

    def step(plain: bool, terms: ChunkTerms, values: ChunkValues, memories: Memories) -> PyTree:
        outputs, new_memories = _advance(plain, launcher.dot, terms, values, memories)
        return (outputs, _in_use(plain, memories) if saves else ()), new_memories

    function, shortcut = _both_ways(step, is_plain)
    return launcher.scan("scan", function, terms, values, _memories_of(terms), shortcut)


def _scan_forward(
    launcher: Launcher, terms: ChunkTerms, values: ChunkValues, is_plain: _IsPlain
) -> tuple[Array, _ScanResiduals]:
    scan = functools.partial(_scan_chunks, launcher, True)
    outputs, memories = _kept(scan, terms, values, is_plain)
    return outputs, (terms, values, is_plain, memories)


def _scan_backward(
    launcher: Launcher, residuals: _ScanResiduals, grad_outputs: Array
) -> tuple[ChunkTerms, ChunkValues, None]:
    """Scans back for the memories' gradients alone. The others follow for all chunks at once."""
    terms, values, is_plain, memories = residuals
    dot = launcher.differentiable_dot

    def of_memories(plain: bool, terms: ChunkTerms, columns: tuple, grad_new: Memories) -> PyTree:
        carried, grad_outputs = columns

        def advance(v: Array, memories: Memories) -> PyTree:
            return _advance(plain, dot, terms, ChunkValues(v, carried), memories)

        # A chunk is linear in v and the memories, so any values of them give this gradient. That of
        # v is unused, but Triton cannot lower a `dot` that the derivative passes by.
        _, backward = jax.vjp(advance, grad_outputs, grad_new)
        return _in_use(plain, grad_new), backward((grad_outputs, grad_new))[1]

    def of_terms(plain: bool, terms: ChunkTerms, columns: tuple) -> PyTree:
        values, memories, grads = columns
        advance = functools.partial(_advance, plain, dot, memories=memories)
        return jax.vjp(advance, terms, values)[1](grads)

    function, shortcut = _both_ways(of_memories, is_plain)
    columns: tuple = values.carried, grad_outputs
    grad_new = launcher.scan(
        "scan_backward", function, terms, columns, _memories_of(terms), shortcut, reverse=True
    )
    function, shortcut = _both_ways(of_terms, is_plain)
    columns = values, memories, (grad_outputs, grad_new)
    gradients = launcher.map("terms_backward", function, terms, columns, shortcut)
    grad_terms, grad_values = _summed_like(gradients, (terms, values))
    return grad_terms, grad_values, None


_scan.defvjp(_scan_forward, _scan_backward)


def _memories_of(terms: ChunkTerms) -> tuple[int, int]:
    return len(terms.left), terms.k.shape[-1]
