"""Gemma 4's per-layer embedding, as one layer lets it into the hidden states."""

import equinox as eqx
import haliax as hax
import jax
from jaxtyping import Array, Float, PRNGKeyArray
from levanter.utils.activation import ActivationFunctionEnum

from slicerl.kernels.keep import Keep
from slicerl.model.layers.hidden import TOKEN_AXES, kept
from slicerl.model.norm import Norm
from slicerl.model.spec import LayerEmbeddingSpec, NormSpec


class LayerEmbedding(eqx.Module):
    """Computes `norm(projection(activation(gate(x)) * embedding))`."""

    gate: hax.nn.Linear
    projection: hax.nn.Linear
    norm: Norm
    activation: str = eqx.field(static=True)

    @staticmethod
    def init(
        spec: LayerEmbeddingSpec, norm: NormSpec, embed: hax.Axis, key: PRNGKeyArray
    ) -> "LayerEmbedding":
        latent = hax.Axis("latent", spec.width)
        gate_key, projection_key = jax.random.split(key)
        return LayerEmbedding(
            gate=hax.nn.Linear.init(embed, latent, key=gate_key, use_bias=False),
            projection=hax.nn.Linear.init(latent, embed, key=projection_key, use_bias=False),
            norm=Norm.of(norm, embed),
            activation=spec.activation,
        )

    def __call__(
        self, x: hax.NamedArray, embedding: Float[Array, "row token latent"]
    ) -> hax.NamedArray:
        gate = ActivationFunctionEnum(self.activation).to_fn()(kept(self.gate(x), Keep.GATE))
        gated = gate * hax.named(embedding, (*TOKEN_AXES, "latent"))
        return self.norm(kept(self.projection(gated), Keep.MATMULS))
