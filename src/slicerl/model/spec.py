"""Describes what a layer computes and which tensors it has, in the same terms for every family.

The modules, the caches, the memory estimates and the checks of a model's files read these specs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from slicerl.model.rope import Rope

type Shapes = dict[str, tuple[int, ...]]
type Spelling = tuple[tuple[str, str], ...]
"""Pairs of a part of our tensor names, and what a model's files have in its place."""
type ExpertFormat = Literal["separate", "fused", "interleaved", "mxfp4"]
type LayerRun = list[range]
"""Layers that repeat with some period. For each place in the period, it has their numbers."""

_LONGEST_PERIOD = 12


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    """An RMS norm."""

    eps: float
    plus_one: bool = False
    """Whether it multiplies by one more than its weight."""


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

    def projections(self, hidden: int) -> Shapes:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        return {
            **_linear("q_proj", queries * (1 + self.gated), hidden, self.qkv_bias),
            **_linear("k_proj", keys, hidden, self.qkv_bias),
            **_linear("v_proj", keys, hidden, self.qkv_bias),
            **_linear("o_proj", hidden, queries, self.output_bias),
        }

    def other_tensors(self) -> Shapes:
        """Returns the shapes of the tensors that belong to no linear layer."""
        shapes: Shapes = {}
        if self.qk_norm:
            for name, heads in ("q_norm", self.heads), ("k_norm", self.kv_heads):
                normed_heads = heads if self.qk_norm == "whole" else 1
                shapes[f"{name}.weight"] = (normed_heads * self.head_dim,)
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        return shapes


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """The gated delta rule, after a short causal convolution. It keeps a state, and no KV cache."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The length of the convolution's filters."""

    @property
    def group(self) -> int:
        """The number of value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The convolution's channels for one key head: its query, its key and its values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def state_values(self) -> int:
        """The size of one sequence's recurrent state."""
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def history_values(self) -> int:
        """The size of one sequence's recent inputs, which the convolution has to keep."""
        return (self.taps - 1) * self.key_heads * self.channels

    def projections(self, hidden: int) -> Shapes:
        values = self.value_heads * self.value_dim
        return {
            "in_proj_qkv.weight": (self.key_heads * self.channels, hidden),
            "in_proj_z.weight": (values, hidden),
            "in_proj_b.weight": (self.value_heads, hidden),
            "in_proj_a.weight": (self.value_heads, hidden),
            "out_proj.weight": (hidden, values),
        }

    def other_tensors(self) -> Shapes:
        """Returns the shapes of the tensors that belong to no linear layer."""
        return {
            "conv1d.weight": (self.key_heads * self.channels, 1, self.taps),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_dim,),
        }


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A gated MLP. `activation` is Levanter's name for the function."""

    width: int
    activation: str
    bias: bool = False

    def projections(self, hidden: int) -> Shapes:
        return {
            **_linear("gate_proj", self.width, hidden, self.bias),
            **_linear("up_proj", self.width, hidden, self.bias),
            **_linear("down_proj", hidden, self.width, self.bias),
        }


@dataclass(frozen=True, kw_only=True)
class Clamp:
    """gpt-oss's activation: gate * sigmoid(slope * gate) * (up + 1), with both inputs clamped."""

    slope: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of `count` gated MLPs. A router sends each token to `chosen` of them."""

    count: int
    chosen: int
    width: int
    activation: str
    normalised: bool = True
    """Whether the softmax that weighs the experts is over the chosen ones alone."""
    bias: bool = False
    """Whether the router and the experts have biases."""
    clamp: Clamp | None = None
    shared: MlpSpec | None = None
    """One more expert, which works on every token and has a gate of its own."""

    def routed(self, hidden: int) -> Shapes:
        """Returns the routed experts' shapes. Each tensor stacks all experts, whatever files do."""
        one = MlpSpec(width=self.width, activation=self.activation, bias=self.bias)
        return {name: (self.count, *shape) for name, shape in one.projections(hidden).items()}

    def tensor_shapes(self, hidden: int, router: str) -> Shapes:
        shapes = _linear(router, self.count, hidden, self.bias)
        shapes |= under("experts", self.routed(hidden))
        if self.shared:
            shapes |= under("shared_expert", self.shared.projections(hidden))
            shapes["shared_expert_gate.weight"] = (1, hidden)
        return shapes


@dataclass(frozen=True, kw_only=True)
class LayerNames:
    """What a family calls each part of a layer. None means that the layer lacks that norm."""

    mixer: str = "self_attn"
    mlp: str = "mlp"
    router: str = "gate"
    before_mixer: str | None = "input_layernorm"
    before_mlp: str | None = "post_attention_layernorm"
    after_mixer: str | None = None
    after_mlp: str | None = None

    @property
    def norms(self) -> list[str]:
        names = self.before_mixer, self.before_mlp, self.after_mixer, self.after_mlp
        return [name for name in names if name]


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A mixer, which looks across tokens, and then an MLP. Each adds its output to its input."""

    mixer: AttentionSpec | DeltaSpec
    mlp: MlpSpec | ExpertsSpec
    norm: NormSpec
    names: LayerNames = LayerNames()
    residual_scale: float = 1.0
    """Multiplies the output of each before it is added."""

    def adaptable(self, hidden: int) -> Shapes:
        """Returns the matrices that LoRA can adapt: all but routers and a shared expert's gate."""
        if isinstance(self.mlp, MlpSpec):
            mlp = self.mlp.projections(hidden)
        else:
            mlp = under("experts", self.mlp.routed(hidden))
            if self.mlp.shared:
                mlp |= under("shared_expert", self.mlp.shared.projections(hidden))
        mixer = self.mixer.projections(hidden)
        shapes = under(self.names.mixer, mixer) | under(self.names.mlp, mlp)
        return {name: shape for name, shape in shapes.items() if name.endswith(".weight")}

    def tensor_shapes(self, hidden: int) -> Shapes:
        """Returns all the layer's shapes. A stored run's fingerprint depends on their order."""
        if isinstance(self.mlp, ExpertsSpec):
            mlp = self.mlp.tensor_shapes(hidden, self.names.router)
        else:
            mlp = self.mlp.projections(hidden)
        return {
            **under(self.names.mixer, self.mixer.projections(hidden)),
            **under(self.names.mlp, mlp),
            **under(self.names.mixer, self.mixer.other_tensors()),
            **{f"{name}.weight": (hidden,) for name in self.names.norms},
        }


@dataclass(frozen=True, kw_only=True)
class FileSpec:
    """How a family's files may hold its tensors. The first of each choice is the published one."""

    spellings: tuple[Spelling, ...] = ((),)
    expert_formats: tuple[ExpertFormat, ...] = ("fused",)
    carried: tuple[str, ...] = ()
    """Prefixes of tensors outside the text model, such as a vision tower. Exports copy them."""
    text_models: tuple[str, ...] = ("model",)
    """The text model's place in each class of transformers that loads the files."""


def spelt(name: str, spelling: Spelling) -> str:
    """Returns one of slicerl's tensor names in another spelling."""
    for ours, theirs in spelling:
        name = name.replace(ours, theirs, 1)
    return name


def under(prefix: str, shapes: Shapes) -> Shapes:
    """Puts `prefix` and a dot before each name."""
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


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
