"""The sampler's mesh and shapes, from the model and hardware alone, so hosts and `plan` agree."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from slicerl.devices.hardware import GIB, Hardware, MeshShape
from slicerl.errors import InputError
from slicerl.kernels.shapes import Shapes
from slicerl.model.spec import AttentionSpec, DeltaSpec
from slicerl.worker.job import Job

# Part: How a rank's free memory is divided among pages, the window layers' pages, and states.

if TYPE_CHECKING:
    pass

_MOST_SLOTS_PER_FULL_SEQUENCE = 32
"""More would only hold tickets that another worker could play."""
_TYPICAL_LENGTH = 0.25
"""Of the longest sequence. With running requests of this length, all pools fill up together."""


@dataclass(frozen=True)
class CacheBytes:
    """Over all layers of a kind, and all chips of a rank."""

    token: int
    window_token: int
    state: int

    @staticmethod
    def of(job: Job, sizes: "SamplerSizes") -> "CacheBytes":
        model = job.architecture
        entry = 2 * job.item_bytes * sizes.kv_heads * sizes.head_size
        sliding = sum(map(sizes.slides, model.attentions))
        states = [4 * it.state_values + job.item_bytes * it.history_values for it in model.deltas]
        return CacheBytes(entry * (len(model.attentions) - sliding), entry * sliding, sum(states))

    def held(self, pages: float, window_pages: float, states: float, page_tokens: int) -> float:
        paged = pages * self.token + window_pages * self.window_token
        return page_tokens * paged + states * self.state


def with_pools(job: Job, sizes: "SamplerSizes", free: float) -> "SamplerSizes":
    """Sets the pools. Slots that nobody asked for are cut to what the pools can serve."""
    sampling = job.config.sampling
    costs = CacheBytes.of(job, sizes)
    typical = math.ceil(_TYPICAL_LENGTH * sizes.sequence_pages)
    in_window = min(typical, sizes.window_span)
    # Its own, one that it forks from, and one in case the template rewrites its last turn.
    states_each = (2 if job.max_turns == 1 else 3) if costs.state else 0

    slots = sizes.slots
    if costs.state and not sampling.slots:
        sequences = free / costs.held(typical, in_window, states_each, sizes.page_tokens)
        slots = min(slots, max(1, int(sequences)))
    free -= slots * states_each * costs.state

    window_pages = 0
    if sizes.window:
        window_pages = slots * sizes.window_span + sizes.pages_for(sizes.prefill_budget)
    if sampling.cache_tokens:
        pages = sizes.pages_for(math.ceil(sampling.cache_tokens / sizes.dp_ranks))
    else:
        sequences = free / costs.held(typical, in_window, 0, sizes.page_tokens)
        window_pages = min(window_pages, max(sizes.window_span, int(sequences * in_window)))
        free -= costs.held(0, window_pages, 0, sizes.page_tokens)
        pages = slots * sizes.sequence_pages
        if costs.token:
            fitting = int(free / costs.token) // sizes.page_tokens
            pages = max(sizes.sequence_pages, min(fitting, pages))

    if not sampling.slots:
        whole = pages // sizes.sequence_pages
        if sizes.window:
            whole = min(whole, window_pages // sizes.window_span)
        slots = min(slots, _MOST_SLOTS_PER_FULL_SEQUENCE * max(1, whole))
    return dataclasses.replace(
        sizes,
        slots=slots,
        pages=pages,
        window_pages=min(window_pages, pages),
        states=slots * states_each,
    )


_USABLE_MEMORY = 0.85
_POOL_IN_HOST_MEMORY = 4 * GIB
_MOST_DELTA_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class SamplerSizes:
    """Each data-parallel rank has its own slots and pages. The counts here are for one."""

    mesh: MeshShape
    slots: int
    widths: tuple[int, ...]
    """The batch sizes that decoding is compiled for, from the least. More slots take turns."""
    pages: int
    page_tokens: int
    sequence_tokens: int
    prompt_tokens: int
    """The longest sequence, and the longest prompt that a group shares."""
    kv_heads: int
    head_size: int
    """In the cache, where heads may be copied and padded."""
    prefill_tokens: int
    prefill_sequences: int
    """The most of either in one batch."""
    prefill_budget: int
    decode_steps: int
    repeatable: bool
    window: int | None = None
    """The model's, if a sequence can outgrow it. Its layers then have pages of their own."""
    window_pages: int = 0
    states: int = 0
    delta_tokens: int = 1
    """The delta rule is prefilled in runs of this length, so a sequence is padded to whole ones."""

    @property
    def dp_ranks(self) -> int:
        return self.mesh.rows

    @property
    def pool_tokens(self) -> int:
        return self.pages * self.page_tokens

    @property
    def sequence_pages(self) -> int:
        return self.pages_for(self.sequence_tokens)

    @property
    def window_span(self) -> int:
        """The most window pages that a sequence needs for a dispatch of decoding."""
        if self.window is None:
            return 0
        return min(self.sequence_pages, 1 + self.pages_for(self.window + self.decode_steps - 2))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def in_whole_runs(self, tokens: int) -> int:
        return tokens + -tokens % self.delta_tokens

    def slides(self, mixer: AttentionSpec | DeltaSpec) -> bool:
        return bool(self.window and isinstance(mixer, AttentionSpec) and mixer.window)


def sampler_sizes(job: Job, hardware: Hardware) -> SamplerSizes:
    """Decoding is bound by reading weights, so they are spread until they take little of a chip."""
    options = [_on_mesh(job, hardware, chips) for chips in _chips_to_a_layer(job, hardware)]
    roomy = [sizes for sizes in options if _holds_a_sequence(job, sizes)]
    if not roomy:
        raise _pool_too_small(job, options[-1].dp_ranks)
    weight_bytes = job.item_bytes * job.architecture.parameters
    uncopied = [sizes for sizes in roomy if sizes.kv_heads == job.architecture.kv_heads]
    for sizes in uncopied:
        if weight_bytes / sizes.mesh.model <= (hardware.memory or math.inf) / 8:
            return sizes
    # Copied heads take room too, so they pay only where the weights leave little else.
    return max(uncopied[-1:] + roomy[len(uncopied) :], key=lambda it: _room(job, it, hardware))


def sampler_memory(job: Job, hardware: Hardware) -> float:
    """An estimate of the bytes on each accelerator."""
    sizes = sampler_sizes(job, hardware)
    costs = CacheBytes.of(job, sizes)
    pools = costs.held(sizes.pages, sizes.window_pages, sizes.states, sizes.page_tokens)
    return _beside_the_pool(job, sizes) + pools / sizes.mesh.model


def cache_bytes_per_token(job: Job, sizes: SamplerSizes) -> int:
    heads = len(job.architecture.attentions) * sizes.kv_heads
    return 2 * job.item_bytes * heads * sizes.head_size


def _beside_the_pool(job: Job, sizes: SamplerSizes) -> float:
    model = job.architecture
    weights = model.parameters
    for attention in model.attentions:
        copied_heads = 2 * (sizes.kv_heads - attention.kv_heads)
        # XLA also lays the output projections out anew for its loop.
        weights += (copied_heads + attention.heads) * attention.head_dim * model.hidden
    logits = 3 * 4 * sizes.widths[-1] * model.vocab_size
    divided = job.item_bytes * weights + CacheBytes.of(job, sizes).held(1, 1, 1, sizes.page_tokens)
    if model.delta:
        # A step takes one layer's states out of their pool, and makes new ones.
        divided += 2 * 4 * sizes.widths[-1] * model.delta.state_values
    routed = 0
    if experts := model.experts:
        pairs = max(sizes.prefill_tokens, sizes.widths[-1]) * experts.chosen
        routed = 4 * pairs * (2 * model.hidden + 3 * experts.width)
    return divided / sizes.mesh.model + logits + routed


def _free(job: Job, sizes: SamplerSizes, hardware: Hardware) -> float:
    """The bytes that one rank has for its pools."""
    if not hardware.memory:
        return _POOL_IN_HOST_MEMORY
    return sizes.mesh.model * (_USABLE_MEMORY * hardware.memory - _beside_the_pool(job, sizes))


def _room(job: Job, sizes: SamplerSizes, hardware: Hardware) -> float:
    """How many tokens the memory of all ranks has room for."""
    return sizes.dp_ranks * _free(job, sizes, hardware) / cache_bytes_per_token(job, sizes)


def _chips_to_a_layer(job: Job, hardware: Hardware) -> list[int]:
    """Each chip has whole key-value heads, or a copy of one and a part of its queries."""
    model = job.architecture
    kv_heads = model.kv_heads
    common = math.gcd(model.attention.heads, *model.split_sizes.values(), hardware.devices)
    divisors = [chips for chips in range(1, common + 1) if common % chips == 0]
    possible = [chips for chips in divisors if kv_heads % chips == 0 or chips % kv_heads == 0]
    asked = job.config.sampling.tensor_parallel
    if asked and asked not in possible:
        others = " and ".join(f"{name} ({size})" for name, size in model.split_sizes.items())
        raise InputError(
            f"sampling.tensor_parallel is {asked}. It must divide the devices "
            f"({hardware.devices}), the model's heads ({model.attention.heads}) and {others}, "
            f"and divide its key-value heads ({kv_heads}) or be a multiple.",
            f"Use one of {possible}, or null.",
        )
    return [asked] if asked else possible


def _on_mesh(job: Job, hardware: Hardware, chips: int) -> SamplerSizes:
    sampling = job.config.sampling
    shapes = job.kernel_shapes(hardware)
    mesh = MeshShape(1, hardware.devices // chips, chips)
    slots = math.ceil((sampling.slots or 0) / mesh.rows) or _useful_slots(job, shapes, mesh)
    model = job.architecture
    page_tokens = shapes.page_tokens(job.eval_tokens)
    delta_tokens = math.gcd(_MOST_DELTA_TOKENS, page_tokens, shapes.prefill_tokens)
    sizes = SamplerSizes(
        mesh=mesh,
        slots=slots,
        widths=_widths(job, shapes, slots),
        pages=0,
        page_tokens=page_tokens,
        sequence_tokens=job.eval_tokens,
        prompt_tokens=sampling.max_prompt_tokens,
        kv_heads=max(model.kv_heads, chips),
        head_size=shapes.head_size(model.attention.head_dim),
        prefill_tokens=shapes.prefill_tokens,
        prefill_sequences=shapes.prefill_sequences,
        prefill_budget=shapes.prefill_budget,
        decode_steps=shapes.decode_steps,
        repeatable=job.is_repeatable,
        window=model.window if model.window and model.window < job.eval_tokens else None,
        delta_tokens=delta_tokens if model.delta else 1,
    )
    sizes = with_pools(job, sizes, _free(job, sizes, hardware))
    return dataclasses.replace(sizes, widths=_widths(job, shapes, sizes.slots))


def _useful_slots(job: Job, shapes: Shapes, mesh: MeshShape) -> int:
    config = job.config
    # Lag allows later steps to fill a wider batch.
    steps_at_once = config.replay.max_lag + 1 if shapes.gains_from_width else 1
    ranks = config.cluster.rollout_workers * mesh.rows
    groups = math.ceil(config.sampling.prompts_per_step * steps_at_once / ranks)
    return min(groups * config.sampling.group_size, shapes.most_slots)


def _widths(job: Job, shapes: Shapes, slots: int) -> tuple[int, ...]:
    """Two widths may round in two ways, and short replies do not repay the compiling."""
    widest = min(slots, shapes.widest_batch or slots)
    narrower = tuple(width for width in shapes.narrower_widths if width < widest)
    if job.config.sampling.max_new_tokens < shapes.long_reply or not narrower:
        return (widest,)
    if job.is_repeatable:
        # The last long replies of a step would leave most of the widest batch idle.
        return (min(widest, max(shapes.narrower_widths)),)
    return (*narrower, widest)


def _holds_a_sequence(job: Job, sizes: SamplerSizes) -> bool:
    asked = job.config.sampling.cache_tokens
    return asked is None or asked >= sizes.dp_ranks * job.eval_tokens


def _pool_too_small(job: Job, dp_ranks: int) -> InputError:
    cause = (
        f"sampling.cache_tokens is {job.config.sampling.cache_tokens:,}, "
        f"but one sequence can reach {job.eval_tokens:,} tokens"
    )
    if dp_ranks > 1:
        cause += f", and the pool is divided among {dp_ranks} copies of the model"
    least = dp_ranks * job.eval_tokens
    return InputError(
        f"{cause}.", f"Make it at least {least} or null, or lower sampling.max_new_tokens."
    )
