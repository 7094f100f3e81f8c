"""Chooses the sampler's mesh, its batch widths and the size of its cache.

All of it follows from the job and the kind of hardware, with no measuring. So the hosts of a slice
agree with each other, and with `slicerl plan`.
"""

import dataclasses
import math
from dataclasses import dataclass

from slicerl.devices.hardware import GIB, Hardware, MeshShape
from slicerl.errors import InputError
from slicerl.kernels.shapes import LANES, SHAPES, Shapes
from slicerl.model.spec import AttentionSpec, CacheHeads, DeltaSpec
from slicerl.worker.job import Job

_USABLE_MEMORY = 0.85
"""The part of a chip's memory that the weights, the working arrays and the cache may fill."""
_POOL_IN_HOST_MEMORY = 4 * GIB
"""The bytes of each rank's cache on a CPU."""
_SCALE_BYTES = 4
_MOST_DELTA_TOKENS = 64
_MOST_SLOTS_PER_FULL_SEQUENCE = 32
"""Further slots would only wait for pages, and hold tickets that another worker could play."""
_TYPICAL_LENGTH = 0.25
"""As a part of the longest sequence. With requests of this length, all pools fill up together."""


@dataclass(frozen=True, kw_only=True)
class SamplerSizes:
    """The sampler's mesh and fixed shapes. Counts of slots, pages and states are for one rank."""

    mesh: MeshShape
    slots: int
    """The most sequences that run at once."""
    widths: tuple[int, ...]
    """The batch sizes that decoding is compiled for, in rising order."""
    pages: int
    page_tokens: int
    sequence_tokens: int
    """The length of the longest sequence."""
    prompt_tokens: int
    """The length of the longest prompt that a group shares."""
    shapes: Shapes
    """Those of the set of kernels, which decide how the cache pads its heads."""
    prefill_tokens: int
    """The tokens in one prefill batch."""
    narrower_prefills: tuple[int, ...] = ()
    """The smaller numbers of tokens that prefill is also compiled for, in rising order."""
    prefill_sequences: int
    """The most sequences in one prefill batch."""
    prefill_budget: int
    """The most tokens that one dispatch prefills while other sequences decode."""
    decode_steps: int
    """The most tokens that one dispatch decodes for each sequence."""
    overlaps: bool = False
    """Whether a dispatch is scheduled and launched while the one before it still runs."""
    repeatable: bool
    """Whether results must not depend on timing, to the last bit."""
    quantize_cache: str | None = None
    """The 8-bit type of the cached keys and values, if they have one."""
    window: int | None = None
    """The model's sliding window, if a sequence can outgrow it. Its layers have their own pool."""
    window_pages: int = 0
    states: int = 0
    """How many states of the delta-rule layers the cache holds."""
    delta_tokens: int = 1
    """The delta rule is prefilled in chunks of this many tokens, each of a single sequence."""

    @property
    def dp_ranks(self) -> int:
        return self.mesh.rows

    @property
    def prefill_widths(self) -> tuple[int, ...]:
        return (*self.narrower_prefills, self.prefill_tokens)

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
        steps = self.decode_steps * (1 + self.overlaps)
        return min(self.sequence_pages, 1 + self.pages_for(self.window + steps - 2))

    def pages_for(self, tokens: int) -> int:
        """Returns how many pages hold this many tokens."""
        return -(-tokens // self.page_tokens)

    def pad_to_delta_chunks(self, tokens: int) -> int:
        return tokens + -tokens % self.delta_tokens

    def heads(self, attention: AttentionSpec) -> CacheHeads:
        """Returns the heads of a layer's cache, copies included."""
        return attention.in_cache(self.mesh.model, self.shapes)

    def slides(self, mixer: AttentionSpec | DeltaSpec | None) -> bool:
        """Returns whether this layer keeps its cache in the window layers' pool."""
        return bool(self.window and isinstance(mixer, AttentionSpec) and mixer.window)


@dataclass(frozen=True)
class CacheBytes:
    """The bytes that a token or a state takes, over all layers of its kind and chips of a rank."""

    token: int
    window_token: int
    state: int

    @staticmethod
    def of(job: Job, sizes: SamplerSizes, *, as_read: bool = False) -> "CacheBytes":
        """With `as_read`, a cache counts once for each layer that attends to it."""
        model = job.architecture
        tokens = {False: 0, True: 0}
        for attention in model.attentions if as_read else model.cached_attentions:
            tokens[sizes.slides(attention)] += _entry_bytes(job, sizes, attention)
        state = 0
        for delta in model.deltas:
            padding = -delta.value_dim % LANES if sizes.shapes is SHAPES["tpu"] else 0
            memory = delta.value_heads * delta.key_dim * (delta.value_dim + padding)
            state += 4 * memory + job.item_bytes * delta.history_values
        return CacheBytes(tokens[False], tokens[True], state)

    def held(self, pages: float, window_pages: float, states: float, page_tokens: int) -> float:
        """Returns the bytes of pools of these sizes."""
        paged = pages * self.token + window_pages * self.window_token
        return page_tokens * paged + states * self.state


def sampler_sizes(job: Job, hardware: Hardware) -> SamplerSizes:
    """Returns the sizes for a job on this hardware.

    Decoding is bound by reading the weights. So each layer is spread over the fewest chips that
    bring the weights down to an eighth of a chip's memory, and the other chips become more ranks.
    """
    options = [_sizes_for(job, hardware, chips) for chips in _tensor_parallel_sizes(job, hardware)]
    feasible = [sizes for sizes in options if _holds_a_sequence(job, sizes)]
    if not feasible:
        raise _pool_too_small(job, options[-1].dp_ranks)
    weight_bytes = bytes_per_weight(job) * job.architecture.parameters
    fewest_heads = min(attention.cached_heads for attention in job.architecture.attentions)
    uncopied = [sizes for sizes in feasible if sizes.mesh.model <= fewest_heads]
    for sizes in uncopied:
        if weight_bytes / sizes.mesh.model <= (hardware.memory or math.inf) / 8:
            return sizes
    # Copied heads enlarge the cache, so they pay only where the weights leave little room for it.
    widest = uncopied[-1:] + feasible[len(uncopied) :]
    return max(widest, key=lambda sizes: _cacheable_tokens(job, sizes, hardware))


def sampler_memory(job: Job, hardware: Hardware) -> float:
    """Returns an estimate of the bytes that the sampler takes on each chip."""
    sizes = sampler_sizes(job, hardware)
    costs = CacheBytes.of(job, sizes)
    pools = costs.held(sizes.pages, sizes.window_pages, sizes.states, sizes.page_tokens)
    return _bytes_beside_the_cache(job, sizes) + pools / sizes.mesh.model


def _entry_bytes(job: Job, sizes: SamplerSizes, attention: AttentionSpec) -> int:
    """Returns the bytes of one token's keys and values in one layer."""
    heads = sizes.heads(attention)
    if sizes.quantize_cache:
        return 2 * heads.kv_heads * (heads.head_size + _SCALE_BYTES)
    return 2 * heads.kv_heads * heads.head_size * job.item_bytes


def bytes_per_weight(job: Job) -> float:
    """Returns the bytes that a weight takes on average. In 8 bits, each row also has a scale."""
    if job.config.sampling.quantize_weights:
        return 1 + _SCALE_BYTES / job.architecture.hidden
    return job.item_bytes


def _bytes_beside_the_cache(job: Job, sizes: SamplerSizes) -> float:
    """Returns an estimate of each chip's bytes of weights and working arrays."""
    model = job.architecture
    weights = model.parameters
    for attention in model.attentions:
        weights += attention.copied_weights(model.hidden, sizes.mesh.model)
        # XLA also keeps a copy of the output projections, in the layout that its loop needs.
        weights += math.prod(attention.projections(model.hidden)["o_proj.weight"])
    logits = 3 * 4 * sizes.widths[-1] * model.vocab_size
    sharded = bytes_per_weight(job) * weights
    if job.lora:
        sharded += job.item_bytes * job.trained_parameters
    sharded += CacheBytes.of(job, sizes).held(1, 1, 1, sizes.page_tokens)
    if model.delta:
        # A step takes one layer's states out of their pool, and makes new ones.
        sharded += 2 * 4 * sizes.widths[-1] * model.delta.state_values
    expert_activations = 0
    if experts := model.experts:
        pairs = max(sizes.prefill_tokens, sizes.widths[-1]) * experts.chosen
        expert_activations = 4 * pairs * (2 * model.hidden + 3 * experts.width)
    return sharded / sizes.mesh.model + logits + expert_activations


def _bytes_for_the_cache(job: Job, sizes: SamplerSizes, hardware: Hardware) -> float:
    """Returns the bytes that the chips of one rank have left for their pools."""
    if not hardware.memory:
        return _POOL_IN_HOST_MEMORY
    on_each_chip = hardware.room(_USABLE_MEMORY) - _bytes_beside_the_cache(job, sizes)
    return sizes.mesh.model * on_each_chip


def _cacheable_tokens(job: Job, sizes: SamplerSizes, hardware: Hardware) -> float:
    """Returns how many tokens the memory of all ranks has room for."""
    free = sizes.dp_ranks * _bytes_for_the_cache(job, sizes, hardware)
    costs = CacheBytes.of(job, sizes)
    return free / (costs.token + costs.window_token)


def _tensor_parallel_sizes(job: Job, hardware: Hardware) -> list[int]:
    """Returns the numbers of chips that one layer can be spread over, in rising order.

    Each chip must get whole key-value heads, or a copy of one head and a part of its queries.
    """
    model = job.architecture
    kv_heads = sorted({attention.cached_heads for attention in model.attentions})
    common = math.gcd(model.attention.heads, *model.split_sizes.values(), hardware.devices)
    divisors = [chips for chips in range(1, common + 1) if common % chips == 0]
    possible = [
        chips for chips in divisors if all(n % chips == 0 or chips % n == 0 for n in kv_heads)
    ]
    asked = job.config.sampling.tensor_parallel
    if asked and asked not in possible:
        others = " and ".join(f"{name} ({size})" for name, size in model.split_sizes.items())
        raise InputError(
            f"sampling.tensor_parallel is {asked}. It must divide the devices "
            f"({hardware.devices}), the model's heads ({model.attention.heads}) and {others}, "
            f"and divide its key-value heads ({', '.join(map(str, kv_heads))}) or be a multiple.",
            f"Use one of {possible}, or null.",
        )
    return [asked] if asked else possible


def _sizes_for(job: Job, hardware: Hardware, chips: int) -> SamplerSizes:
    """Returns the sizes if each layer is spread over this many chips."""
    sampling = job.config.sampling
    shapes = job.kernel_shapes(hardware)
    mesh = MeshShape(1, hardware.devices // chips, chips)
    slots = math.ceil((sampling.slots or 0) / mesh.rows) or _default_slots(job, shapes, mesh)
    model = job.architecture
    page_tokens = shapes.page_tokens(job.eval_tokens)
    delta_tokens = math.gcd(_MOST_DELTA_TOKENS, page_tokens, shapes.prefill_tokens)
    is_long = sampling.max_new_tokens >= shapes.long_reply
    sizes = SamplerSizes(
        mesh=mesh,
        slots=slots,
        widths=_widths(job, shapes, slots),
        pages=0,
        page_tokens=page_tokens,
        sequence_tokens=job.eval_tokens,
        prompt_tokens=sampling.max_prompt_tokens,
        shapes=shapes,
        prefill_tokens=shapes.prefill_tokens,
        narrower_prefills=shapes.narrower_prefills if is_long and not job.is_repeatable else (),
        prefill_sequences=shapes.prefill_sequences,
        prefill_budget=shapes.prefill_budget,
        decode_steps=shapes.decode_steps,
        overlaps=shapes.overlaps_dispatches,
        repeatable=job.is_repeatable,
        quantize_cache=sampling.quantize_cache,
        window=model.window if model.window and model.window < job.eval_tokens else None,
        delta_tokens=delta_tokens if model.delta else 1,
    )
    sizes = _with_pools(job, sizes, _bytes_for_the_cache(job, sizes, hardware))
    return dataclasses.replace(sizes, widths=_widths(job, shapes, sizes.slots))


def _with_pools(job: Job, sizes: SamplerSizes, free: float) -> SamplerSizes:
    """Divides a rank's `free` bytes among pages, window pages and states.

    Unless the user has set the number of slots, that is cut to what the pools can serve.
    """
    sampling = job.config.sampling
    costs = CacheBytes.of(job, sizes)
    typical = math.ceil(_TYPICAL_LENGTH * sizes.sequence_pages)
    in_window = min(typical, sizes.window_span)
    # A sequence has its own state and the one that it forked. With several turns, it keeps a
    # third in case the template rewrites its last turn.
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


def _default_slots(job: Job, shapes: Shapes, mesh: MeshShape) -> int:
    """Returns as many slots as a rank can have episodes to play at once."""
    config = job.config
    # With lag, the groups of later steps can fill a wider batch.
    steps_at_once = config.replay.max_lag + 1 if shapes.gains_from_width else 1
    ranks = config.cluster.rollout_workers * mesh.rows
    groups = math.ceil(config.sampling.prompts_per_step * steps_at_once / ranks)
    return min(groups * config.sampling.group_size, shapes.max_slots)


def _widths(job: Job, shapes: Shapes, slots: int) -> tuple[int, ...]:
    """Returns the batch widths to compile decoding for.

    Short replies do not repay the compiling of narrower batches. The repeatable mode has a single
    width, since two widths may round differently. An idle slot then still takes its part of the
    matmuls, but none of attention or of the delta rule.
    """
    widest = min(slots, shapes.widest_batch or slots)
    narrower = tuple(width for width in shapes.narrower_widths if width < widest)
    if job.config.sampling.max_new_tokens < shapes.long_reply or not narrower:
        return (widest,)
    if not job.is_repeatable:
        return (*narrower, widest)
    # The last long replies of a step would leave most of the widest batch idle.
    return (widest if shapes.gains_from_width else min(widest, max(shapes.narrower_widths)),)


def _holds_a_sequence(job: Job, sizes: SamplerSizes) -> bool:
    """Returns whether each rank's share of `sampling.cache_tokens` fits the longest sequence."""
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
