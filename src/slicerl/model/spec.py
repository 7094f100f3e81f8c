"""What a layer computes, in terms that no family owns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from slicerl.model.rope import Rope

type Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    """An RMS norm."""

    eps: float
    plus_one: bool = False
    """Whether it multiplies by one more than its weight."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    """It may turn only the first entries of a head."""
    scale: float
    """Multiplies the scores."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None
    """Whether queries and keys are normed head by head, or over all heads at once."""
    window: int | None = None
    """How many positions a token sees, its own included. None: back to the start."""
    sinks: bool = False
    """Whether each head has one more score in its softmax, which belongs to no value."""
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

    def others(self) -> Shapes:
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
    """The gated delta rule, after a short causal convolution. It keeps a state and no cache."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of the convolution, for one key head: its query, its key and its group's values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def state_values(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def history_values(self) -> int:
        """What the convolution has to remember of a sequence."""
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

    def others(self) -> Shapes:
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
    """An expert then computes gate * sigmoid(slope * gate) * (up + 1), both held to a limit."""

    slope: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """`count` gated MLPs, of which a router has `chosen` work on each token."""

    count: int
    chosen: int
    width: int
    activation: str
    normalised: bool = True
    """Whether the softmax that weighs the experts is over the chosen ones alone."""
    bias: bool = False
    """Of the router and the experts."""
    clamp: Clamp | None = None
    shared: MlpSpec | None = None
    """One more expert, which works on every token and has a gate of its own."""

    def routed(self, hidden: int) -> Shapes:
        """Each tensor holds all the experts' parts of one name, however the files store them."""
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
    """What a family calls each part of a layer. A norm that has no name is not there."""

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
    """Multiplies what is added."""

    def adaptable(self, hidden: int) -> list[str]:
        """The matrices that LoRA adapts: not those of a router, or of routed experts."""
        shapes = under(self.names.mixer, self.mixer.projections(hidden))
        if isinstance(self.mlp, MlpSpec):
            shapes |= under(self.names.mlp, self.mlp.projections(hidden))
        elif self.mlp.shared:
            shapes |= under(f"{self.names.mlp}.shared_expert", self.mlp.shared.projections(hidden))
        return [name for name in shapes if name.endswith(".weight")]

    def tensor_shapes(self, hidden: int) -> Shapes:
        """A stored run identifies its model by the tensors in this order, so it must stay."""
        if isinstance(self.mlp, ExpertsSpec):
            mlp = self.mlp.tensor_shapes(hidden, self.names.router)
        else:
            mlp = self.mlp.projections(hidden)
        return {
            **under(self.names.mixer, self.mixer.projections(hidden)),
            **under(self.names.mlp, mlp),
            **under(self.names.mixer, self.mixer.others()),
            **{f"{name}.weight": (hidden,) for name in self.names.norms},
        }


type Spelling = tuple[tuple[str, str], ...]
"""Parts of our names, each with what the files have in its place."""
type ExpertFormat = Literal["separate", "fused", "interleaved", "mxfp4"]


@dataclass(frozen=True, kw_only=True)
class FileSpec:
    """How a family's files may hold its tensors. The first of each choice is the published one."""

    spellings: tuple[Spelling, ...] = ((),)
    expert_formats: tuple[ExpertFormat, ...] = ("fused",)
    carried: tuple[str, ...] = ()
    """How the names begin of tensors that are no part of the text model. An export copies them."""
    text_model: str = "model"
    """The text model's place in transformers' class, by which an adapter names its modules."""


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _linear(name: str, outputs: int, inputs: int, biased: bool) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    if biased:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes


# Part: Finds the patterns in which unlike layers repeat, so that a scan compiles each only once.

type Run = list[range]
"""Whole periods that follow each other. For each place in a period, its layers' numbers."""

_LONGEST_PERIOD = 12


def periodic_runs(layers: Sequence[object]) -> list[Run]:
    runs = []
    start = 0
    while start < len(layers):
        stops = {period: _stop(layers, start, period) for period in range(1, _LONGEST_PERIOD + 1)}
        repeated = [period for period, stop in stops.items() if stop >= start + 2 * period]
        # The period that spares the most layers their own compilation.
        spared = {period: stops[period] - period for period in repeated}
        period = max(spared, key=spared.__getitem__, default=1)
        runs.append([range(start + place, stops[period], period) for place in range(period)])
        start = stops[period]
    return runs


def _stop(layers: Sequence[object], start: int, period: int) -> int:
    """Where the last whole period ends."""
    stop = start + period
    while stop < len(layers) and layers[stop] == layers[stop - period]:
        stop += 1
    return stop - (stop - start) % period
