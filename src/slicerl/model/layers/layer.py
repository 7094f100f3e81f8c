"""One decoder layer, built from its `LayerSpec`."""

from dataclasses import dataclass

import equinox as eqx
import haliax as hax
import jax
from jaxtyping import Array, Bool, PRNGKeyArray

from slicerl.devices.mesh import AnyMesh, by_rows
from slicerl.kernels.accumulation import is_training_weight, read
from slicerl.kernels.interface import (
    Dense,
    ExpertIds,
    Mixers,
)
from slicerl.kernels.keep import Keep
from slicerl.model.layers.attention import Attention, RotaryTable
from slicerl.model.layers.delta import GatedDelta
from slicerl.model.layers.experts import ApplyExperts, MoE, RoutedMlps
from slicerl.model.layers.hidden import kept, scaled, tokens_first
from slicerl.model.layers.mlp import GatedMlp
from slicerl.model.layers.projections import is_linear
from slicerl.model.norm import Norm
from slicerl.model.rope import Rope
from slicerl.model.spec import DeltaSpec, ExpertsSpec, LayerSpec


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


class Layer(eqx.Module):
    """A mixer and an MLP, each with a residual connection. The fields are those of `LayerNames`."""

    mixer: Attention | GatedDelta
    mlp: GatedMlp | MoE
    before_mixer: Norm | None
    before_mlp: Norm | None
    after_mixer: Norm | None
    after_mlp: Norm | None
    residual_scale: float = eqx.field(static=True)

    @staticmethod
    def init(spec: LayerSpec, embed: hax.Axis, *, key: PRNGKeyArray) -> "Layer":
        def norm(name: str | None) -> Norm | None:
            return Norm.of(spec.norm, embed) if name else None

        mixer_key, mlp_key = jax.random.split(key)
        mixer: Attention | GatedDelta
        if isinstance(spec.mixer, DeltaSpec):
            mixer = GatedDelta.init(spec.mixer, spec.norm, embed, mixer_key)
        else:
            mixer = Attention.init(spec.mixer, spec.norm, embed, mixer_key)
        mlp: GatedMlp | MoE
        if isinstance(spec.mlp, ExpertsSpec):
            mlp = MoE.init(spec.mlp, embed, mlp_key)
        else:
            mlp = GatedMlp.init(spec.mlp, embed, mlp_key)
        return Layer(
            mixer=mixer,
            mlp=mlp,
            before_mixer=norm(spec.names.before_mixer),
            before_mlp=norm(spec.names.before_mlp),
            after_mixer=norm(spec.names.after_mixer),
            after_mlp=norm(spec.names.after_mlp),
            residual_scale=spec.residual_scale,
        )

    def __call__(
        self,
        x: hax.NamedArray,
        forced: ExpertIds | None,
        *,
        mixers: Mixers,
        context: ForwardContext,
    ) -> tuple[hax.NamedArray, ExpertIds | None]:
        """Returns the new hidden states, and the router's own choices if the layer has experts."""
        layer = _ready(self, context.dense)
        mixer, mlp = layer.mixer, layer.mlp
        x = context.shard(x)

        normed = _normed(layer.before_mixer, x)
        if isinstance(mixer, Attention):
            rotary = context.rotary_tables[mixer.spec.rope] if mixer.spec.rope else None
            update = mixer(normed, rotary, mixers.attention[mixer.spec.window])
        else:
            update = mixer(normed, mixers.delta)
        if layer.after_mixer is None:
            x = kept(context.shard(x + scaled(update, self.residual_scale)), Keep.PROJECTIONS)
        else:
            update = layer.after_mixer(kept(update, Keep.PROJECTIONS))
            x = context.shard(x + scaled(update, self.residual_scale))

        normed = _normed(layer.before_mlp, x)
        if isinstance(mlp, MoE):
            update, choices = mlp(normed, forced, context.real, context.experts, context.mesh)
        else:
            update, choices = mlp(normed), None
        x = context.shard(x + scaled(_normed(layer.after_mlp, update), self.residual_scale))
        return x, choices


def _normed(norm: Norm | None, x: hax.NamedArray) -> hax.NamedArray:
    return x if norm is None else norm(x)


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
