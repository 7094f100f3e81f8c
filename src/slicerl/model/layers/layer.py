"""One decoder layer, built from its `LayerSpec`."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from slicerl.devices.mesh import AnyMesh, by_rows
from slicerl.kernels.accumulation import is_training_weight, read
from slicerl.kernels.interface import (
    Dense,
    ExpertIds,
    Mixers,
)
from slicerl.kernels.keep import Keep
from slicerl.model.layers.attention import Attention, KeysAndValues, RotaryTable
from slicerl.model.layers.delta import GatedDelta
from slicerl.model.layers.embedding import LayerEmbedding
from slicerl.model.layers.experts import ApplyExperts, MoE, RoutedMlps
from slicerl.model.layers.hidden import kept, normed, scaled, tokens_first
from slicerl.model.layers.latent import LatentAttention
from slicerl.model.layers.mamba import Mamba
from slicerl.model.layers.mlp import Mlp
from slicerl.model.layers.projections import is_linear
from slicerl.model.norm import Norm
from slicerl.model.rope import Rope
from slicerl.model.spec import (
    AttentionSpec,
    DeltaSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MambaSpec,
    MlpSpec,
)

type Mixer = Attention | LatentAttention | GatedDelta | Mamba


@dataclass(frozen=True, kw_only=True)
class ForwardContext:
    """What all the layers of one forward pass share."""

    mesh: AnyMesh
    dense: Dense
    experts: ApplyExperts
    rotary_tables: dict[Rope, RotaryTable]
    real: Bool[Array, "row token"] | None
    """False for padding, which goes to no routed expert."""

    def shard(self, x: hax.NamedArray) -> hax.NamedArray:
        """Shards hidden states over the data-parallel axes of the mesh, by rows."""
        x = tokens_first(x)
        if self.mesh.size == 1:
            return x
        return hax.named(jax.lax.with_sharding_constraint(x.array, by_rows(self.mesh)), x.axes)


class LayerInputs(NamedTuple):
    """What one layer is given beside the hidden states."""

    forced: ExpertIds | None = None
    """The experts that the tokens must go to, except where those are negative."""
    embedding: Float[Array, "row token latent"] | None = None


class LayerOutputs(NamedTuple):
    """What one layer gives beside the hidden states."""

    choices: ExpertIds | None
    """The router's own choices, if it has experts."""
    lent: KeysAndValues | None
    """Its keys and values, if later layers attend to them."""


class Layer(eqx.Module):
    """A mixer and an MLP, each with a residual connection. The fields are those of `LayerNames`."""

    mixer: Mixer | None
    mlp: Mlp | MoE | None
    before_mixer: Norm | None
    before_mlp: Norm | None
    after_mixer: Norm | None
    after_mlp: Norm | None
    per_layer: LayerEmbedding | None
    layer_scalar: hax.NamedArray | None
    residual_scale: float = eqx.field(static=True)

    @staticmethod
    def init(spec: LayerSpec, embed: hax.Axis, *, key: PRNGKeyArray) -> "Layer":
        def norm(name: str | None) -> Norm | None:
            return Norm.of(spec.norm, embed) if name else None

        mixer_key, mlp_key, embedding_key = jax.random.split(key, 3)
        mixer: Mixer | None = None
        match spec.mixer:
            case LatentSpec():
                mixer = LatentAttention.init(spec.mixer, embed, mixer_key)
            case AttentionSpec():
                mixer = Attention.init(spec.mixer, spec.norm, embed, mixer_key)
            case MambaSpec():
                mixer = Mamba.init(spec.mixer, spec.norm, embed, mixer_key)
            case DeltaSpec():
                mixer = GatedDelta.init(spec.mixer, spec.norm, embed, mixer_key)
        mlp: Mlp | MoE | None = None
        match spec.mlp:
            case ExpertsSpec():
                mlp = MoE.init(spec.mlp, embed, mlp_key)
            case MlpSpec():
                mlp = Mlp.init(spec.mlp, embed, mlp_key)
        embedding = None
        if spec.per_layer:
            embedding = LayerEmbedding.init(spec.per_layer, spec.norm, embed, embedding_key)
        return Layer(
            mixer=mixer,
            mlp=mlp,
            before_mixer=norm(spec.names.before_mixer),
            before_mlp=norm(spec.names.before_mlp),
            after_mixer=norm(spec.names.after_mixer),
            after_mlp=norm(spec.names.after_mlp),
            per_layer=embedding,
            layer_scalar=hax.ones(hax.Axis("scalar", 1)) if spec.scales_output else None,
            residual_scale=spec.residual_scale,
        )

    def __call__(
        self,
        x: hax.NamedArray,
        inputs: LayerInputs,
        *,
        mixers: Mixers,
        context: ForwardContext,
        borrowed: KeysAndValues | None = None,
    ) -> tuple[hax.NamedArray, LayerOutputs]:
        """Returns the new hidden states. `borrowed` is what the mixer's `kv_layer` has lent."""
        layer = _ready(self, context.dense)
        x = context.shard(x)
        choices = lent = None

        if layer.mixer is not None:
            own = normed(layer.before_mixer, x)
            update, lent = self._mix(layer.mixer, own, mixers, context, borrowed)
            if layer.after_mixer is not None:
                update = layer.after_mixer(kept(update, Keep.PROJECTIONS))
            x = context.shard(x + scaled(update, self.residual_scale))
            if layer.after_mixer is None and layer.mlp is not None:
                x = kept(x, Keep.PROJECTIONS)

        if layer.mlp is not None:
            own = normed(layer.before_mlp, x)
            if isinstance(layer.mlp, MoE):
                update, choices = layer.mlp(
                    own, inputs.forced, context.real, context.experts, context.mesh
                )
            else:
                update = layer.mlp(own)
            x = context.shard(x + scaled(normed(layer.after_mlp, update), self.residual_scale))

        if layer.per_layer is not None and inputs.embedding is not None:
            x = context.shard(x + layer.per_layer(x, inputs.embedding))
        if layer.layer_scalar is not None:
            x = (x.astype(jnp.float32) * layer.layer_scalar.array[0]).astype(x.dtype)
        return x, LayerOutputs(choices, lent)

    def _mix(
        self,
        mixer: Mixer,
        x: hax.NamedArray,
        mixers: Mixers,
        context: ForwardContext,
        borrowed: KeysAndValues | None,
    ) -> tuple[hax.NamedArray, KeysAndValues | None]:
        """Applies this layer's mixer, as `_ready` made it. Also returns what that lends."""
        if isinstance(mixer, GatedDelta | Mamba):
            return mixer(x, mixers.delta), None
        attend = mixers.attention[mixer.spec.window]
        rotary = context.rotary_tables[mixer.spec.rope] if mixer.spec.rope else None
        if isinstance(mixer, Attention):
            update, attended_to = mixer(x, rotary, attend, borrowed)
            return update, attended_to if mixer.spec.lends_kv else None
        assert rotary is not None
        if mixers.is_cached:
            kv_b_proj = cast(LatentAttention, self.mixer).kv_b_proj
            return mixer.absorbed(x, rotary, attend, kv_b_proj), None
        return mixer(x, rotary, attend), None


def _ready(layer: Layer, dense: Dense) -> Layer:
    """Reads a layer's weights, and replaces each linear layer by a call of the kernel `dense`.

    The weights of linear layers and routed experts are left for their kernels to read.
    """

    def is_unit(node: object) -> bool:
        return is_linear(node) or is_training_weight(node) or isinstance(node, RoutedMlps)

    def ready(node: object) -> object:
        if isinstance(node, RoutedMlps):
            return node
        return jax.tree_util.Partial(dense, node) if is_linear(node) else read(node)

    return jax.tree.map(ready, layer, is_leaf=is_unit)
