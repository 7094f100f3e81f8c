"""Describes what a layer computes and which tensors it has, in the same terms for every family.

The modules, the caches, the memory estimates and the checks of a model's files read these specs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self

from slicerl.kernels import shapes as kernel_shapes
from slicerl.model.rope import Rope

type Shapes = dict[str, tuple[int, ...]]
type Spelling = tuple[tuple[str, str], ...]
"""Pairs of a part of our tensor names, and what a model's files have in its place."""
type ExpertFormat = Literal["separate", "fused", "interleaved", "mxfp4"]
type LayerRun = list[range]
"""Layers that repeat with some period. For each place in the period, it has their numbers."""

_LONGEST_PERIOD = 12
_BUFFERS = (".e_score_correction_bias", ".layer_scalar")


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    """An RMS norm."""

    eps: float
    plus_one: bool = False
    """Whether it multiplies by one more than its weight."""


class CacheHeads(NamedTuple):
    """The heads of one layer's KV cache, over all the chips that share the layer."""

    kv_heads: int
    group: int
    """The query heads for each."""
    head_size: int
    """Half of the entries that a token takes in a head, padding included."""
    is_latent: bool = False


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal attention, in which several query heads may share a key-value head."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    """None for a layer with no rotary embedding."""
    scale: float
    """Multiplies the scores."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None
    """Whether queries and keys are normed head by head, or over all heads at once."""
    window: int | None = None
    """How many positions a token sees, its own included. With None it sees back to the start."""
    sinks: bool = False
    """Whether each head has an attention sink: a learned score in its softmax, with no value."""
    gated: bool = False
    """Whether each query comes with a gate for its head's output."""
    value_norm: bool = False
    """Whether each value is normed, with no weight."""
    values_from_keys: bool = False
    """Whether the keys' projection gives the values too, before any norm or rotation."""
    kv_layer: int | None = None
    """The earlier layer whose keys and values it attends to, if it has none of its own."""
    lends_kv: bool = False
    """Whether it is a later layer's `kv_layer`."""

    @property
    def cached_heads(self) -> int:
        """The heads in its KV cache."""
        return self.kv_heads

    @property
    def cached_dims(self) -> tuple[int, int]:
        """The sizes of a key and of a value in the cache."""
        return self.head_dim, self.head_dim

    def pair_entries(self, is_cached: bool) -> int:
        """Returns the entries of a key and a value that a head multiplies, for each token seen."""
        return 2 * self.head_dim

    def spread_over(self, chips: int) -> Self:
        """Returns the layer as a sampler holds it on so many chips, each with a head to cache."""
        return replace(self, kv_heads=max(self.kv_heads, chips))

    def in_cache(self, chips: int, shapes: kernel_shapes.Shapes) -> CacheHeads:
        kv_heads = max(self.cached_heads, chips)
        return CacheHeads(kv_heads, self.heads // kv_heads, shapes.cache_head_size(self.head_dim))

    def copied_weights(self, hidden: int, chips: int) -> int:
        """Returns how many more weights so many of a sampler's chips hold than a single one."""
        return _size(self.spread_over(chips).projections(hidden)) - _size(self.projections(hidden))

    def projections(self, hidden: int) -> Shapes:
        """Returns the shapes of the linear layers' tensors. The output projection comes last."""
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        shapes = _linear("q_proj", queries * (1 + self.gated), hidden, self.qkv_bias)
        if self.kv_layer is None:
            shapes |= _linear("k_proj", keys, hidden, self.qkv_bias)
        if self.kv_layer is None and not self.values_from_keys:
            shapes |= _linear("v_proj", keys, hidden, self.qkv_bias)
        return shapes | _linear("o_proj", hidden, queries, self.output_bias)

    def other_tensors(self) -> Shapes:
        """Returns the shapes of the tensors that belong to no linear layer."""
        shapes: Shapes = {}
        norms = {"q_norm": self.heads}
        if self.kv_layer is None:
            norms["k_norm"] = self.kv_heads
        for name, heads in norms.items() if self.qk_norm else ():
            normed_heads = heads if self.qk_norm == "whole" else 1
            shapes[f"{name}.weight"] = (normed_heads * self.head_dim,)
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        return shapes


@dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """Multi-head latent attention (MLA), in which all keys and values come from one narrow vector.

    A key has a plain part from that latent, and a rotated part that all heads share. Training makes
    each head's key and value, so `kv_heads` equals `heads`, and `head_dim` is the larger of the two
    sizes. A sampler caches only the latent and the rotated part.
    """

    rank: int
    """The size of the latent."""
    query_rank: int | None
    """The size of the queries' own latent, if they have one."""
    plain_dim: int
    rope_dim: int
    value_dim: int
    interleaved: bool
    """Whether the rope pairs neighbouring entries, rather than the two halves."""
    latent_norm: NormSpec
    copies: int = 1
    """How many chips of a sampler each cache the latent, for their own heads."""

    @property
    def cached_heads(self) -> int:
        return self.copies

    @property
    def cached_dims(self) -> tuple[int, int]:
        return self.rope_dim, self.rank

    def pair_entries(self, is_cached: bool) -> int:
        return self.rope_dim + 2 * self.rank if is_cached else 2 * self.head_dim

    def spread_over(self, chips: int) -> Self:
        return replace(self, copies=chips)

    def in_cache(self, chips: int, shapes: kernel_shapes.Shapes) -> CacheHeads:
        row = sum(map(shapes.head_size, self.cached_dims))
        return CacheHeads(chips, self.heads // chips, row // 2, is_latent=True)

    def copied_weights(self, hidden: int, chips: int) -> int:
        return (chips - 1) * hidden * ((self.query_rank or 0) + self.rank + self.rope_dim)

    def projections(self, hidden: int) -> Shapes:
        queries = self.heads * (self.plain_dim + self.rope_dim)
        shapes: Shapes = {"q_proj.weight": (queries, hidden)}
        if self.query_rank:
            shapes = _linear("q_a_proj", self.query_rank, hidden, self.qkv_bias)
            shapes["q_b_proj.weight"] = (queries, self.query_rank)
        return shapes | {
            **_linear("kv_a_proj_with_mqa", self.rank + self.rope_dim, hidden, self.qkv_bias),
            "kv_b_proj.weight": (self.heads * (self.plain_dim + self.value_dim), self.rank),
            **_linear("o_proj", hidden, self.heads * self.value_dim, self.output_bias),
        }

    def other_tensors(self) -> Shapes:
        ranks = {"q_a_layernorm.weight": self.query_rank, "kv_a_layernorm.weight": self.rank}
        return {name: (rank,) for name, rank in ranks.items() if rank}


class Fused(NamedTuple):
    """An axis that holds several parts one after another, each of them for all heads."""

    heads: int
    widths: tuple[int, ...]
    """Each part's entries for one head."""

    @property
    def size(self) -> int:
        return self.heads * sum(self.widths)


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """The gated delta rule, after a short causal convolution. It keeps a state, and no KV cache."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The length of the convolution's filters."""
    fused_projection: ClassVar[str] = "in_proj_qkv"

    @property
    def group(self) -> int:
        """The number of value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def convolved(self) -> Fused:
        """The convolution's channels: the queries, the keys and the values."""
        return Fused(self.key_heads, (self.key_dim, self.key_dim, self.group * self.value_dim))

    @property
    def projected(self) -> Fused:
        """The outputs of the `fused_projection`."""
        return self.convolved

    @property
    def channels(self) -> int:
        """The convolution's channels for one key head."""
        return sum(self.convolved.widths)

    @property
    def state_values(self) -> int:
        """The size of one sequence's recurrent state."""
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def history_values(self) -> int:
        """The size of one sequence's recent inputs, which the convolution has to keep."""
        return (self.taps - 1) * self.convolved.size

    def projections(self, hidden: int) -> Shapes:
        values = self.value_heads * self.value_dim
        return {
            "in_proj_qkv.weight": (self.projected.size, hidden),
            "in_proj_z.weight": (values, hidden),
            "in_proj_b.weight": (self.value_heads, hidden),
            "in_proj_a.weight": (self.value_heads, hidden),
            "out_proj.weight": (hidden, values),
        }

    def other_tensors(self) -> Shapes:
        """Returns the shapes of the tensors that belong to no linear layer."""
        return {
            "conv1d.weight": (self.convolved.size, 1, self.taps),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_dim,),
        }


@dataclass(frozen=True, kw_only=True)
class MambaSpec(DeltaSpec):
    """Mamba-2, in the delta rule's terms: C is the query, B the key, x the value, and dt is beta.

    Its groups are the key heads. It adds each value to the state as it is, and corrects nothing.
    """

    fused_projection: ClassVar[str] = "in_proj"

    @property
    def convolved(self) -> Fused:
        """The convolution's channels: the values, the keys and the queries."""
        return Fused(self.key_heads, super().convolved.widths[::-1])

    @property
    def projected(self) -> Fused:
        """The output's gate, the convolution's channels, and the time steps."""
        channels = self.convolved.widths
        return Fused(self.key_heads, (channels[0], *channels, self.group))

    def projections(self, hidden: int) -> Shapes:
        return {
            "in_proj.weight": (self.projected.size, hidden),
            "out_proj.weight": (hidden, self.value_heads * self.value_dim),
        }

    def other_tensors(self) -> Shapes:
        return super().other_tensors() | {
            "norm.weight": (self.value_heads * self.value_dim,),
            "conv1d.bias": (self.convolved.size,),
            "D": (self.value_heads,),
        }


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """An MLP. `activation` is Levanter's name for the function."""

    width: int
    activation: str
    bias: bool = False
    gated: bool = True

    def projections(self, hidden: int) -> Shapes:
        return {
            **(_linear("gate_proj", self.width, hidden, self.bias) if self.gated else {}),
            **_linear("up_proj", self.width, hidden, self.bias),
            **_linear("down_proj", hidden, self.width, self.bias),
        }


@dataclass(frozen=True, kw_only=True)
class Clamp:
    """gpt-oss's activation: gate * sigmoid(slope * gate) * (up + 1), with both inputs clamped."""

    slope: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class SigmoidRouter:
    """DeepSeek-V3's router: it weighs experts by a sigmoid, and chooses by that plus a bias.

    The experts form `groups`. A token's all come from the `open_groups` whose best two are best.
    """

    groups: int = 1
    open_groups: int = 1
    scale: float = 1.0
    """Multiplies the chosen experts' weights."""


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of `count` MLPs. A router sends each token to `chosen` of them."""

    count: int
    chosen: int
    width: int
    activation: str
    gated: bool = True
    sigmoid: SigmoidRouter | None = None
    """With None, the router weighs the experts by a softmax."""
    normalised: bool = True
    """Whether the weights are divided by the sum of the chosen ones."""
    bias: bool = False
    """Whether the router and the experts have biases."""
    clamp: Clamp | None = None
    shared: MlpSpec | None = None
    """One more expert, which works on every token."""
    shared_gate: bool = False
    """Whether a learned gate weighs that expert."""
    latent: int | None = None
    """The size to which tokens are projected for the routed experts, if they are."""
    norm: NormSpec | None = None
    """Gemma 4's: the router has a norm of its own, and a scale for each expert. The routed experts
    and the shared one each have a norm before and a norm after them."""

    @property
    def matrices(self) -> int:
        """The number of an expert's matrices."""
        return 2 + self.gated

    def inputs(self, hidden: int) -> int:
        """Returns the size of a routed expert's input and output."""
        return self.latent or hidden

    def routed(self, hidden: int) -> Shapes:
        """Returns the routed experts' shapes. Each tensor stacks all experts, whatever files do."""
        one = MlpSpec(width=self.width, activation="", bias=self.bias, gated=self.gated)
        shapes = one.projections(self.inputs(hidden))
        return {name: (self.count, *shape) for name, shape in shapes.items()}

    def projections(self, hidden: int) -> Shapes:
        """Returns the shapes of all linear layers but the router and a shared expert's gate."""
        shapes = under("experts", self.routed(hidden))
        if self.shared:
            shapes |= under("shared_expert", self.shared.projections(hidden))
        if self.latent:
            shapes["to_latent.weight"] = (self.latent, hidden)
            shapes["from_latent.weight"] = (hidden, self.latent)
        return shapes

    def tensor_shapes(self, hidden: int) -> Shapes:
        shapes = _linear("router", self.count, hidden, self.bias) | self.projections(hidden)
        if self.shared_gate:
            shapes["shared_expert_gate.weight"] = (1, hidden)
        if self.sigmoid:
            shapes["selection_bias"] = (self.count,)
        if self.norm:
            shapes |= {"router_scale": (hidden,), "expert_scale": (self.count,)}
            norms = "before_shared", "after_shared", "before_experts", "after_experts"
            shapes |= {f"{name}.weight": (hidden,) for name in norms}
        return shapes


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingSpec:
    """Gemma 4's embedding of each token for one layer, which a gate lets into the hidden state."""

    width: int
    activation: str

    def projections(self, hidden: int) -> Shapes:
        return {"gate.weight": (self.width, hidden), "projection.weight": (hidden, self.width)}


@dataclass(frozen=True, kw_only=True)
class LayerNames:
    """What a family calls each part of a layer. None means that the layer lacks that norm."""

    mixer: str = "self_attn"
    mlp: str = "mlp"
    before_mixer: str | None = "input_layernorm"
    before_mlp: str | None = "post_attention_layernorm"
    after_mixer: str | None = None
    after_mlp: str | None = None
    others: tuple[tuple[str, str], ...] = (("mlp.router", "mlp.gate"),)
    """Pairs of a path among the layer's modules, and the whole name that takes its place."""

    @property
    def norms(self) -> list[str]:
        """The fields of the norms that the layer has."""
        fields = "before_mixer", "before_mlp", "after_mixer", "after_mlp"
        return [field for field in fields if getattr(self, field)]

    def of(self, path: str) -> str:
        """Returns the name of the tensor at a path of fields, such as `mixer.q_proj.weight`."""
        for start, name in self.others:
            if f"{path}.".startswith(f"{start}."):
                return name + path.removeprefix(start)
        field, dot, rest = path.partition(".")
        return getattr(self, field, field) + dot + rest


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A mixer, which looks across tokens, and then an MLP. Each adds its output to its input.

    A layer may have only one of the two.
    """

    mixer: AttentionSpec | DeltaSpec | None
    mlp: MlpSpec | ExpertsSpec | None
    norm: NormSpec
    names: LayerNames = LayerNames()
    residual_scale: float = 1.0
    """Multiplies the output of each before it is added."""
    per_layer: LayerEmbeddingSpec | None = None
    """Adds its output after the MLP's. Optimisers would misread a path with "embedding" in it."""
    scales_output: bool = False
    """Whether a stored number multiplies the layer's whole result."""

    def adaptable(self, hidden: int) -> Shapes:
        """Returns the matrices that LoRA can adapt: all but routers and a shared expert's gate."""
        shapes: Shapes = {}
        for field in "mixer", "mlp", "per_layer":
            if part := getattr(self, field):
                shapes |= under(field, part.projections(hidden))
        return {self.names.of(path): shapes[path] for path in shapes if path.endswith(".weight")}

    def shapes_by_path(self, hidden: int) -> Shapes:
        """Returns all the layer's shapes. A stored run's fingerprint depends on their order."""
        shapes = under("mixer", self.mixer.projections(hidden)) if self.mixer else {}
        if isinstance(self.mlp, ExpertsSpec):
            shapes |= under("mlp", self.mlp.tensor_shapes(hidden))
        elif self.mlp:
            shapes |= under("mlp", self.mlp.projections(hidden))
        if self.mixer:
            shapes |= under("mixer", self.mixer.other_tensors())
        shapes |= {f"{field}.weight": (hidden,) for field in self.names.norms}
        if self.per_layer:
            own = self.per_layer.projections(hidden) | {"norm.weight": (hidden,)}
            shapes |= under("per_layer", own)
        return shapes | ({"layer_scalar": (1,)} if self.scales_output else {})

    def tensor_shapes(self, hidden: int) -> Shapes:
        """Returns the same shapes by the tensors' names."""
        return {self.names.of(path): shape for path, shape in self.shapes_by_path(hidden).items()}


@dataclass(frozen=True, kw_only=True)
class FileSpec:
    """How a family's files may hold its tensors. The first of each choice is the published one."""

    spellings: tuple[Spelling, ...] = ((),)
    expert_formats: tuple[ExpertFormat, ...] = ("fused",)
    carried: tuple[str, ...] = ()
    """Prefixes of tensors outside the text model, such as a vision tower. Exports copy them."""
    text_models: tuple[str, ...] = ("model",)
    """The text model's place in each class of transformers that loads the files."""


def is_buffer(name: str) -> bool:
    """Returns whether a tensor is never trained, and is held and exported in float32.

    One is a router's selection bias, whose experts differ by less than bfloat16 can tell apart.
    """
    return name.endswith(_BUFFERS)


def spelt(name: str, spelling: Spelling) -> str:
    """Returns one of slicerl's tensor names in another spelling."""
    for ours, theirs in spelling:
        name = name.replace(ours, theirs, 1)
    return name


def under(prefix: str, shapes: Shapes) -> Shapes:
    """Puts `prefix` and a dot before each name."""
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _linear(name: str, outputs: int, inputs: int, biased: bool) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    if biased:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes


def periodic_runs(layers: Sequence[object]) -> list[LayerRun]:
    """Divides layers into runs that repeat, so that a scan compiles each period only once."""
    runs = []
    start = 0
    while start < len(layers):
        stops = {period: _stop(layers, start, period) for period in range(1, _LONGEST_PERIOD + 1)}
        repeated = [period for period, stop in stops.items() if stop >= start + 2 * period]
        # Choose the period that saves the most layers from being compiled separately.
        spared = {period: stops[period] - period for period in repeated}
        period = max(spared, key=spared.__getitem__, default=1)
        runs.append([range(start + place, stops[period], period) for place in range(period)])
        start = stops[period]
    return runs


def _stop(layers: Sequence[object], start: int, period: int) -> int:
    """Returns where the last whole repetition of this period ends."""
    stop = start + period
    while stop < len(layers) and layers[stop] == layers[stop - period]:
        stop += 1
    return stop - (stop - start) % period
