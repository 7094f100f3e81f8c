"""What a layer computes, in terms that no family owns."""

from dataclasses import dataclass

from slicerl.model.rope import Rope

type Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    """How far back a token sees. None: to the start."""

    def projections(self, hidden: int) -> Shapes:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        return {
            **_linear("q_proj", queries, hidden, self.qkv_bias),
            **_linear("k_proj", keys, hidden, self.qkv_bias),
            **_linear("v_proj", keys, hidden, self.qkv_bias),
            **_linear("o_proj", hidden, queries, self.output_bias),
        }

    def norms(self) -> Shapes:
        names = ("q_norm.weight", "k_norm.weight") if self.qk_norm else ()
        return dict.fromkeys(names, (self.head_dim,))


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
class LayerNames:
    """What a family's checkpoints call each part of a layer."""

    attention: str
    mlp: str
    attention_norm: str
    mlp_norm: str


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Attention and then an MLP, each after an RMS norm and added to its input."""

    attention: AttentionSpec
    mlp: MlpSpec
    norm_eps: float
    names: LayerNames

    def tensor_shapes(self, hidden: int) -> Shapes:
        """A stored run identifies its model by the tensors in this order, so it must stay."""
        return {
            **under(self.names.attention, self.attention.projections(hidden)),
            **under(self.names.mlp, self.mlp.projections(hidden)),
            **under(self.names.attention, self.attention.norms()),
            f"{self.names.attention_norm}.weight": (hidden,),
            f"{self.names.mlp_norm}.weight": (hidden,),
        }


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _linear(name: str, outputs: int, inputs: int, biased: bool) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    if biased:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes
