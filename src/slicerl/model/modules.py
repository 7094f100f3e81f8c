"""A decoder's modules, built from its spec out of Levanter's and Haliax's layers.

Levanter's own decoders are not used: they ignore some fields of config.json, and importing them
loads its trainer, which would double the time that a worker takes to start.
"""

import equinox as eqx
import haliax as hax
import jax
from jaxtyping import PRNGKeyArray
from levanter.layers.attention import Attention, AttentionConfig
from levanter.layers.normalization import RmsNormConfig
from levanter.utils.activation import ActivationFunctionEnum

from slicerl.model.architecture import Architecture
from slicerl.model.spec import LayerSpec, MlpSpec


class GatedMlp(eqx.Module):
    gate_proj: hax.nn.Linear
    up_proj: hax.nn.Linear
    down_proj: hax.nn.Linear
    activation: str = eqx.field(static=True)

    @staticmethod
    def init(spec: MlpSpec, embed: hax.Axis, key: PRNGKeyArray) -> "GatedMlp":
        mlp = hax.Axis("mlp", spec.width)
        gate_key, up_key, down_key = jax.random.split(key, 3)
        return GatedMlp(
            gate_proj=hax.nn.Linear.init(embed, mlp, key=gate_key, use_bias=spec.bias),
            up_proj=hax.nn.Linear.init(embed, mlp, key=up_key, use_bias=spec.bias),
            down_proj=hax.nn.Linear.init(mlp, embed, key=down_key, use_bias=spec.bias),
            activation=spec.activation,
        )

    def __call__(self, x: hax.NamedArray) -> hax.NamedArray:
        activate = ActivationFunctionEnum(self.activation).to_fn()
        return self.down_proj(activate(self.gate_proj(x)) * self.up_proj(x))


class Layer(eqx.Module):
    """Its fields are those of `LayerNames`. `forward` applies it, with attention of its choice."""

    attention: Attention
    mlp: GatedMlp
    attention_norm: hax.nn.RmsNorm
    mlp_norm: hax.nn.RmsNorm

    @staticmethod
    def init(spec: LayerSpec, embed: hax.Axis, *, key: PRNGKeyArray) -> "Layer":
        norm = _norm(spec)
        attention = AttentionConfig(
            Embed=embed,
            num_heads=spec.attention.heads,
            num_kv_heads=spec.attention.kv_heads,
            head_dim=spec.attention.head_dim,
            use_bias=spec.attention.qkv_bias,
            use_output_bias=spec.attention.output_bias,
            qk_norm=norm if spec.attention.qk_norm else None,
        )
        attention_key, mlp_key = jax.random.split(key)
        return Layer(
            attention=Attention.init(attention, key=attention_key),
            mlp=GatedMlp.init(spec.mlp, embed, mlp_key),
            attention_norm=norm.build(embed),
            mlp_norm=norm.build(embed),
        )


class Decoder(eqx.Module):
    embed_tokens: hax.nn.Embedding
    layers: hax.nn.Stacked | list[Layer]
    norm: hax.nn.RmsNorm
    lm_head: hax.nn.Linear | None
    architecture: Architecture = eqx.field(static=True)

    @staticmethod
    def init(architecture: Architecture, key: PRNGKeyArray, *, stacked: bool) -> "Decoder":
        embed = hax.Axis("embed", architecture.hidden)
        vocab = hax.Axis("vocab", architecture.vocab_size)
        depth = hax.Axis("layer", len(architecture.layers))
        if stacked:
            keys = jax.random.split(key, depth.size)
            layers = hax.nn.Stacked.init(depth, Layer)(architecture.layer, embed, key=keys)
        else:
            # Only their shapes are ever used, so one layer is traced for all.
            layers = [Layer.init(architecture.layer, embed, key=key)] * depth.size
        head = hax.nn.Linear.init(embed, vocab, key=key, use_bias=False)
        return Decoder(
            embed_tokens=hax.nn.Embedding.init(vocab, embed, key=key),
            layers=layers,
            norm=_norm(architecture.layer).build(embed),
            lm_head=None if architecture.tied else head,
            architecture=architecture,
        )

    @property
    def head_weight(self) -> jax.Array:
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return head.weight.array


def _norm(spec: LayerSpec) -> RmsNormConfig:
    return RmsNormConfig(use_weight=True, use_bias=False, eps=spec.norm_eps)
