"""A decoder's modules, built from its spec out of Haliax's layers.

Levanter's own decoders are not used: they ignore some fields of config.json, and importing them
loads its trainer, which would double the time that a worker takes to start.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, PRNGKeyArray
from levanter.utils.activation import ActivationFunctionEnum

from slicerl.kernels.interface import (
    Activate,
    Attend,
    Choices,
    Delta,
    DeltaFilters,
    DeltaInputs,
    ExpertLinear,
    ExpertWeights,
    Hidden,
    Shares,
)
from slicerl.model.architecture import Architecture
from slicerl.model.rope import Rope
from slicerl.model.spec import (
    AttentionSpec,
    DeltaSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    periodic_runs,
)

type ApplyExperts = Callable[[Hidden, Choices, Shares, ExpertWeights, Activate], Hidden]

# Part: The small modules that several kinds of layer share.

TOKENS = ("batch", "position")


def tokens_first(x: hax.NamedArray) -> hax.NamedArray:
    return x.rearrange((*TOKENS, ...))


def times(x: hax.NamedArray, factor: float) -> hax.NamedArray:
    """In float32, since bfloat16 would round the factor the same way for every value."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


class _PlusOneNorm(hax.nn.RmsNorm):
    def __call__(self, x: hax.NamedArray) -> hax.NamedArray:
        wide = x.astype(jnp.float32)
        normed = wide * hax.rsqrt(hax.mean(hax.square(wide), axis=self.axis) + self.eps)
        return (normed * (1 + self.weight.astype(jnp.float32))).astype(x.dtype)


def new_norm(spec: NormSpec, axes: hax.AxisSpec) -> hax.nn.RmsNorm:
    kind = _PlusOneNorm if spec.plus_one else hax.nn.RmsNorm
    return kind.init(axes, eps=spec.eps, use_bias=False)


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


class Table(eqx.Module):
    """A weight and its bias, which their owner applies itself. LoRA passes them over."""

    weight: hax.NamedArray
    bias: hax.NamedArray | None

    @staticmethod
    def init(*axes: hax.Axis, bias: bool = False) -> "Table":
        return Table(hax.zeros(axes), hax.zeros(axes[:-1]) if bias else None)


def is_linear(node: object) -> bool:
    return isinstance(node, hax.nn.Linear)


# Part: The projections, gates and norm around the gated delta rule, which is a kernel's.


class GatedDelta(eqx.Module):
    """Levanter's has the tensors of Qwen3-Next, and lets state cross between packed sequences."""

    in_proj_qkv: hax.nn.Linear
    in_proj_z: hax.nn.Linear
    in_proj_b: hax.nn.Linear
    in_proj_a: hax.nn.Linear
    out_proj: hax.nn.Linear
    conv1d: Table
    A_log: hax.NamedArray
    dt_bias: hax.NamedArray
    norm: hax.nn.RmsNorm
    spec: DeltaSpec = eqx.field(static=True)

    @staticmethod
    def init(spec: DeltaSpec, norm: NormSpec, embed: hax.Axis, key: PRNGKeyArray) -> "GatedDelta":
        channels = spec.key_heads * spec.channels
        values = hax.Axis("delta", spec.value_heads * spec.value_dim)
        head = hax.Axis("value_head", spec.value_heads)

        def projection(size: int) -> hax.nn.Linear:
            return hax.nn.Linear.init(embed, hax.Axis("delta", size), key=key, use_bias=False)

        return GatedDelta(
            in_proj_qkv=projection(channels),
            in_proj_z=projection(values.size),
            in_proj_b=projection(head.size),
            in_proj_a=projection(head.size),
            out_proj=hax.nn.Linear.init(values, embed, key=key, use_bias=False),
            conv1d=Table.init(*hax.make_axes(channel=channels, input=1, tap=spec.taps)),
            A_log=hax.zeros(head),
            dt_bias=hax.zeros(head),
            # This one multiplies by its weight alone, whatever the model's other norms do.
            norm=new_norm(NormSpec(eps=norm.eps), hax.Axis("value_size", spec.value_dim)),
            spec=spec,
        )

    def __call__(self, x: hax.NamedArray, delta: Delta) -> hax.NamedArray:
        def projected(linear: hax.nn.Linear) -> Float[Array, "row token delta"]:
            return tokens_first(linear(x)).array

        def by_head(values: Array) -> Float32[Array, "row token key_head group"]:
            return values.reshape(*values.shape[:2], self.spec.key_heads, self.spec.group)

        step = jax.nn.softplus(projected(self.in_proj_a).astype(jnp.float32) + self.dt_bias.array)
        log_decay = -jnp.exp(self.A_log.array.astype(jnp.float32)) * step
        beta = jax.nn.sigmoid(projected(self.in_proj_b).astype(jnp.float32))
        q, k, v = self._split(projected(self.in_proj_qkv))
        taps = self._split(self.conv1d.weight.array[:, 0].T)
        filters = DeltaFilters(*(jnp.moveaxis(part, 0, -1) for part in taps))
        mixed = delta(DeltaInputs(q, k, v, by_head(log_decay), by_head(beta)), filters)

        axes = (*TOKENS, "key_head", "group", "value_size")
        normed = self.norm(hax.named(mixed.astype(x.dtype), axes)).rearrange(axes).array
        gate = jax.nn.silu(projected(self.in_proj_z).astype(jnp.float32))
        gated = (normed.reshape(gate.shape) * gate).astype(x.dtype)
        return self.out_proj(hax.named(gated, (*TOKENS, "delta")))

    def _split(self, channels: Float[Array, "*batch channel"]) -> tuple[Array, Array, Array]:
        """Into the queries, the keys and the values, each by key head."""
        spec = self.spec
        keys = spec.key_heads * spec.key_dim
        q, k, v = jnp.split(channels, [keys, 2 * keys], -1)
        heads = (*channels.shape[:-1], spec.key_heads)
        return q.reshape(*heads, -1), k.reshape(*heads, -1), v.reshape(*heads, spec.group, -1)


# Part: Rotary embeddings from a table of frequencies. Levanter's ignore several of YaRN's fields.


class CosSin(NamedTuple):
    """For each position and each entry of a head. The sine is negated in a head's first half."""

    cos: hax.NamedArray
    sin: hax.NamedArray

    def scaled(self, factor: float) -> "CosSin":
        return CosSin(self.cos * factor, self.sin * factor)

    def rotate(self, x: hax.NamedArray) -> hax.NamedArray:
        swapped = hax.roll(x, x.axis_size("head_size") // 2, "head_size")
        return (x * self.cos + swapped * self.sin).astype(x.dtype).rearrange(x.axes)


def turned(x: hax.NamedArray, cos_sin: CosSin | None, factor: float = 1) -> hax.NamedArray:
    """Heads times a factor, and rotated in as many of their first entries as the table has."""
    if cos_sin is None:
        return times(x, factor)
    if factor != 1:
        cos_sin = cos_sin.scaled(factor)
    width = cos_sin.cos.axis_size("head_size")
    if width == x.axis_size("head_size"):
        return cos_sin.rotate(x)
    first = cos_sin.rotate(x["head_size", :width])
    rest = times(x["head_size", width:], factor)
    return hax.named(jnp.concatenate([first.array, rest.array], -1), x.axes)


def cos_sin_at(rope: Rope, positions: hax.NamedArray) -> CosSin:
    frequencies = np.array(rope.frequencies, np.float32)
    angles = positions.array[..., None].astype(jnp.float32) * frequencies
    cos = rope.scale * jnp.cos(angles)
    sin = rope.scale * jnp.sin(angles)
    whole = jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)
    # Without the barrier, XLA computes the angles again for every head of every layer.
    cos, sin = jax.lax.optimization_barrier(whole)
    names = [axis.name for axis in positions.axes] + ["head_size"]
    return CosSin(hax.named(cos, names), hax.named(sin, names))


# Part: All of an attention layer but the attending, which differs between training and sampling.


class Attention(eqx.Module):
    """With the axes of Levanter's, which has no norm over all heads and keeps its gate apart."""

    q_proj: hax.nn.Linear
    k_proj: hax.nn.Linear
    v_proj: hax.nn.Linear
    o_proj: hax.nn.Linear
    q_norm: hax.nn.RmsNorm | None
    k_norm: hax.nn.RmsNorm | None
    sinks: hax.NamedArray | None
    spec: AttentionSpec = eqx.field(static=True)

    @staticmethod
    def init(
        spec: AttentionSpec, norm: NormSpec, embed: hax.Axis, key: PRNGKeyArray
    ) -> "Attention":
        kv_head = hax.Axis("kv_head", spec.kv_heads)
        group = hax.Axis("q_heads_per_group", spec.heads // spec.kv_heads)
        size = hax.Axis("head_size", spec.head_dim)
        query_size = size.resize(2 * size.size) if spec.gated else size
        heads = hax.Axis("heads", spec.heads)
        q_key, k_key, v_key, o_key = jax.random.split(key, 4)

        def projection(axes: hax.AxisSpec, key: PRNGKeyArray) -> hax.nn.Linear:
            return hax.nn.Linear.init(embed, axes, key=key, use_bias=spec.qkv_bias)

        def qk_norm(*head_axes: hax.Axis) -> hax.nn.RmsNorm | None:
            if spec.qk_norm is None:
                return None
            return new_norm(norm, (*head_axes, size) if spec.qk_norm == "whole" else size)

        return Attention(
            q_proj=projection((kv_head, group, query_size), q_key),
            k_proj=projection((kv_head, size), k_key),
            v_proj=projection((kv_head, size), v_key),
            o_proj=hax.nn.Linear.init((heads, size), embed, key=o_key, use_bias=spec.output_bias),
            q_norm=qk_norm(kv_head, group),
            k_norm=qk_norm(kv_head),
            sinks=hax.zeros((kv_head, group)) if spec.sinks else None,
            spec=spec,
        )

    def __call__(self, x: hax.NamedArray, cos_sin: CosSin | None, attend: Attend) -> hax.NamedArray:
        q = tokens_first(self.q_proj(x))
        k = tokens_first(self.k_proj(x))
        v = tokens_first(self.v_proj(x))
        gate = None
        if self.spec.gated:
            gate = q["head_size", self.spec.head_dim :]
            q = q["head_size", : self.spec.head_dim]
        if self.q_norm is not None and self.k_norm is not None:
            q = self.q_norm(q).rearrange(q.axes)
            k = self.k_norm(k).rearrange(k.axes)
        q = turned(q, cos_sin, self.spec.scale)
        k = turned(k, cos_sin)
        sinks = None if self.sinks is None else self.sinks.array.astype(jnp.float32)
        mixed = hax.named(attend(q.array, k.array, v.array, sinks).astype(x.dtype), q.axes)
        if gate is not None:
            mixed *= hax.nn.sigmoid(gate)
        return self.o_proj(mixed.flatten_axes(("kv_head", "q_heads_per_group"), "heads"))


class Routing(NamedTuple):
    """What one layer is told."""

    forced: Int[Array, "row token choice"] | None
    """The experts to use. Where they are negative, the router chooses."""
    real: Bool[Array, "row token"] | None
    """Other tokens go to no routed expert."""


class RoutedMlps(eqx.Module):
    gate_proj: Table
    up_proj: Table
    down_proj: Table

    @property
    def weights(self) -> ExpertWeights:
        def plain(table: Table) -> ExpertLinear:
            bias = None if table.bias is None else table.bias.array
            return ExpertLinear(table.weight.array, bias)

        return ExpertWeights(plain(self.gate_proj), plain(self.up_proj), plain(self.down_proj))


class MoE(eqx.Module):
    router: Table
    experts: RoutedMlps
    shared_expert: GatedMlp | None
    shared_expert_gate: Table | None
    spec: ExpertsSpec = eqx.field(static=True)

    @staticmethod
    def init(spec: ExpertsSpec, embed: hax.Axis, key: PRNGKeyArray) -> "MoE":
        expert, mlp, route = hax.make_axes(expert=spec.count, mlp=spec.width, route=spec.count)
        inward = Table.init(expert, mlp, embed, bias=spec.bias)
        return MoE(
            router=Table.init(route, embed, bias=spec.bias),
            experts=RoutedMlps(inward, inward, Table.init(expert, embed, mlp, bias=spec.bias)),
            shared_expert=GatedMlp.init(spec.shared, embed, key) if spec.shared else None,
            shared_expert_gate=Table.init(route.resize(1), embed) if spec.shared else None,
            spec=spec,
        )

    def __call__(
        self, x: hax.NamedArray, routing: Routing, apply: ApplyExperts
    ) -> tuple[hax.NamedArray, Choices]:
        """Also gives the router's own choices, whether they were followed or not."""
        x = tokens_first(x)
        scores = _scores(self.router, x.array)
        _, own = jax.lax.top_k(jax.lax.stop_gradient(scores), self.spec.chosen)
        used = own
        if routing.forced is not None:
            used = jnp.where(routing.forced < 0, own, routing.forced.astype(own.dtype))
        shares = self._shares(scores, used)
        if routing.real is not None:
            used = jnp.where(routing.real[..., None], used, -1)
        mixed = apply(x.array, used, shares, self.experts.weights, _Activation(self.spec))
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            gate = jax.nn.sigmoid(_scores(self.shared_expert_gate, x.array))
            mixed += gate * tokens_first(self.shared_expert(x)).array
        return hax.named(mixed.astype(x.dtype), x.axes), own

    def _shares(self, scores: Float32[Array, "row token expert"], used: Choices) -> Shares:
        def of_used(values: Array) -> Shares:
            # A sum and not a gather, whose gradient would be a scatter, which is slow on TPUs.
            is_used = used[..., None] == jnp.arange(self.spec.count)
            return jnp.where(is_used, values[..., None, :], 0).sum(-1)

        if self.spec.normalised:
            return jax.nn.softmax(of_used(scores))
        return of_used(jax.nn.softmax(scores))


def _scores(router: Table, x: Hidden) -> Float32[Array, "row token route"]:
    scores = jnp.einsum(
        "rte,ne->rtn",
        _rounded(x),
        _rounded(router.weight.array),
        precision=jax.lax.Precision.HIGHEST,
        preferred_element_type=jnp.float32,
    )
    return scores if router.bias is None else scores + _rounded(router.bias.array)


def _rounded(array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """XLA may skip a cast, and the learner would then route by digits that the sampler lacks."""
    if array.dtype == jnp.float32:
        return array
    kind = jnp.finfo(array.dtype)
    return jax.lax.reduce_precision(array, kind.nexp, kind.nmant)


@dataclass(frozen=True)
class _Activation:
    spec: ExpertsSpec

    def __call__(self, gate: Array, up: Array) -> Array:
        clamp = self.spec.clamp
        if clamp is None:
            return ActivationFunctionEnum(self.spec.activation).to_jax_fn()(gate) * up
        gate = jnp.minimum(gate, clamp.limit)
        up = jnp.clip(up, -clamp.limit, clamp.limit)
        return gate * jax.nn.sigmoid(clamp.slope * gate) * (up + 1)


class Layer(eqx.Module):
    """Its fields are those of `LayerNames`. `forward` applies it."""

    mixer: Attention | GatedDelta
    mlp: GatedMlp | MoE
    before_mixer: hax.nn.RmsNorm | None
    before_mlp: hax.nn.RmsNorm | None
    after_mixer: hax.nn.RmsNorm | None
    after_mlp: hax.nn.RmsNorm | None
    residual_scale: float = eqx.field(static=True)

    @staticmethod
    def init(spec: LayerSpec, embed: hax.Axis, *, key: PRNGKeyArray) -> "Layer":
        def norm(name: str | None) -> hax.nn.RmsNorm | None:
            return new_norm(spec.norm, embed) if name else None

        mixer: Attention | GatedDelta
        if isinstance(spec.mixer, DeltaSpec):
            mixer = GatedDelta.init(spec.mixer, spec.norm, embed, key)
        else:
            mixer = Attention.init(spec.mixer, spec.norm, embed, key)
        mlp: GatedMlp | MoE
        if isinstance(spec.mlp, ExpertsSpec):
            mlp = MoE.init(spec.mlp, embed, key)
        else:
            mlp = GatedMlp.init(spec.mlp, embed, key)
        return Layer(
            mixer=mixer,
            mlp=mlp,
            before_mixer=norm(spec.names.before_mixer),
            before_mlp=norm(spec.names.before_mlp),
            after_mixer=norm(spec.names.after_mixer),
            after_mlp=norm(spec.names.after_mlp),
            residual_scale=spec.residual_scale,
        )


class Decoder(eqx.Module):
    embed_tokens: hax.nn.Embedding
    layers: list[list[hax.nn.Stacked]] | list[Layer]
    """If stacked: for each of the `periodic_runs`, a stack for each place in its period."""
    norm: hax.nn.RmsNorm
    lm_head: hax.nn.Linear | None
    architecture: Architecture = eqx.field(static=True)

    @staticmethod
    def init(architecture: Architecture, key: PRNGKeyArray, *, stacked: bool) -> "Decoder":
        """Only the shapes are ever used."""
        embed = hax.Axis("embed", architecture.hidden)
        vocab = hax.Axis("vocab", architecture.vocab_size)
        specs = architecture.layers

        def stack(numbers: range) -> hax.nn.Stacked:
            init = hax.nn.Stacked.init(hax.Axis("layer", len(numbers)), Layer)
            return init(specs[numbers.start], embed, key=jax.random.split(key, len(numbers)))

        layers: list[list[hax.nn.Stacked]] | list[Layer]
        if stacked:
            layers = [list(map(stack, run)) for run in periodic_runs(specs)]
        else:
            kinds = {spec: Layer.init(spec, embed, key=key) for spec in set(specs)}
            layers = [kinds[spec] for spec in specs]
        head = hax.nn.Linear.init(embed, vocab, key=key, use_bias=False)
        return Decoder(
            embed_tokens=hax.nn.Embedding.init(vocab, embed, key=key),
            layers=layers,
            norm=new_norm(architecture.norm, embed),
            lm_head=None if architecture.tied else head,
            architecture=architecture,
        )

    def stack(self, run: int, place: int) -> hax.nn.Stacked:
        return cast(list[list[hax.nn.Stacked]], self.layers)[run][place]

    @property
    def head_weight(self) -> jax.Array:
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return head.weight.array
