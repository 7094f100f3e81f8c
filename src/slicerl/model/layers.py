"""The modules of one decoder layer, built from its `LayerSpec`.

Linear layers and activation functions are Haliax's and Levanter's. Whatever looks across
tokens is passed in as `Mixers`, so training, prefill and decoding run the same `Layer`.

Levanter's own `LlamaMlp` is not used, because importing its module loads Levanter's trainer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Float32, Int, PRNGKeyArray
from levanter.utils.activation import ActivationFunctionEnum

from slicerl.devices.mesh import ROWS, AnyMesh, by_rows
from slicerl.kernels.accumulation import is_training_weight, read
from slicerl.kernels.interface import (
    Activate,
    Attend,
    Delta,
    DeltaFilters,
    DeltaInputs,
    Dense,
    ExpertIds,
    ExpertLinear,
    ExpertWeights,
    Hidden,
    Mixers,
    RoutingWeights,
)
from slicerl.kernels.keep import Keep
from slicerl.model.norm import Norm
from slicerl.model.rope import Rope
from slicerl.model.spec import AttentionSpec, DeltaSpec, ExpertsSpec, LayerSpec, MlpSpec, NormSpec

TOKEN_AXES = ("batch", "position")

type ApplyExperts = Callable[[Hidden, ExpertIds, RoutingWeights, ExpertWeights, Activate], Hidden]


class RotaryTable(NamedTuple):
    """The cosines and sines of a rotary embedding, for each position and each entry of a head.

    The sine is negated in the first half of a head. Levanter's rotary classes are not used, because
    they ignore several of YaRN's fields.
    """

    cos: hax.NamedArray
    sin: hax.NamedArray

    @staticmethod
    def at(rope: Rope, positions: hax.NamedArray) -> "RotaryTable":
        frequencies = np.array(rope.frequencies, np.float32)
        angles = positions.array[..., None].astype(jnp.float32) * frequencies
        cos = rope.scale * jnp.cos(angles)
        sin = rope.scale * jnp.sin(angles)
        both_halves = jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)
        # Without the barrier, XLA computes the angles again for every head of every layer.
        cos, sin = jax.lax.optimization_barrier(both_halves)
        names = [axis.name for axis in positions.axes] + ["head_size"]
        return RotaryTable(hax.named(cos, names), hax.named(sin, names))

    def rotate(self, x: hax.NamedArray, factor: float = 1) -> hax.NamedArray:
        """Multiplies each head by `factor`, and rotates as many of its entries as the table has.

        `x` has the table's axes in their order, and perhaps others before the last.
        """
        width = self.cos.axis_size("head_size")
        if width < x.axis_size("head_size"):
            rotated = self.rotate(x["head_size", :width], factor)
            rest = scaled(x["head_size", width:], factor)
            return hax.named(jnp.concatenate([rotated.array, rest.array], -1), x.axes)
        # Haliax would broadcast the tables over the heads, and a scan would then hold those copies.
        shape = [axis.size if self.cos.has_axis(axis.name) else 1 for axis in x.axes]
        cos, sin = ((table.array * factor).reshape(shape) for table in self)
        swapped = jnp.roll(x.array, width // 2, -1)
        return hax.named((x.array * cos + swapped * sin).astype(x.dtype), x.axes)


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
        x = _tokens_first(x)
        if self.mesh.size == 1:
            return x
        return hax.named(jax.lax.with_sharding_constraint(x.array, by_rows(self.mesh)), x.axes)


class Layer(eqx.Module):
    """A mixer and an MLP, each with a residual connection. The fields are those of `LayerNames`."""

    mixer: "Attention | GatedDelta"
    mlp: "GatedMlp | MoE"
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
            x = _kept(context.shard(x + scaled(update, self.residual_scale)), Keep.PROJECTIONS)
        else:
            update = layer.after_mixer(_kept(update, Keep.PROJECTIONS))
            x = context.shard(x + scaled(update, self.residual_scale))

        normed = _normed(layer.before_mlp, x)
        if isinstance(mlp, MoE):
            update, choices = mlp(normed, forced, context.real, context.experts, context.mesh)
        else:
            update, choices = mlp(normed), None
        x = context.shard(x + scaled(_normed(layer.after_mlp, update), self.residual_scale))
        return x, choices


class Joined(eqx.Module):
    """Several projections of one input as a single one. The sampler's model has these."""

    AXIS: ClassVar[str] = "mlp"
    """The axis of all outputs. Each of its `blocks` has an equal share of each part, in order."""

    projection: Callable[[hax.NamedArray], hax.NamedArray]
    parts: tuple[tuple[str, hax.AxisSpec], ...] = eqx.field(static=True)
    """The field that each part replaces, and the axes of its output."""
    blocks: int = eqx.field(static=True)

    def __call__(self, x: hax.NamedArray) -> dict[str, hax.NamedArray]:
        widths = [hax.axis_size(axes) // self.blocks for _, axes in self.parts]
        # Attention's rows are its heads, so XLA can tell when `_norm_at_once` undoes this split.
        row = math.gcd(*widths)
        shape = {"block": self.blocks, "row": sum(widths) // row, "entry": row}
        joined = self.projection(x).unflatten_axis(self.AXIS, shape)
        outputs = {}
        start = 0
        for (field, axes), width in zip(self.parts, widths, strict=True):
            stop = start + width // row
            flat = joined["row", start:stop].flatten_axes(tuple(shape), self.AXIS)
            outputs[field] = flat.unflatten_axis(self.AXIS, axes)
            start = stop
        return outputs


def _project(
    module: "Attention | GatedDelta | GatedMlp", x: hax.NamedArray, *fields: str
) -> list[hax.NamedArray]:
    """Applies each of these projections of a module to `x`, whether or not they are joined."""
    joined = {} if module.joined is None else module.joined(x)
    apart = {field: getattr(module, field) for field in fields if field not in joined}
    # With adapters first, the backward pass sums the wide layers' gradients of `x` before theirs.
    # Tensor-parallel chips then exchange that sum once, and not each of its terms.
    updates = {field: one.update(x) for field, one in apart.items() if hasattr(one, "update")}
    for field, one in apart.items():
        joined[field] = updates[field] + one.wrapped(x) if field in updates else one(x)
    return [joined[field] for field in fields]


class Attention(eqx.Module):
    """The projections, norms and rotary embedding around an attention kernel.

    It has the axes of Levanter's `Attention`, which lacks a norm over all heads at once, and stores
    its gate apart from the queries.
    """

    q_proj: hax.nn.Linear
    k_proj: hax.nn.Linear
    v_proj: hax.nn.Linear
    o_proj: hax.nn.Linear
    q_norm: Norm | None
    k_norm: Norm | None
    sinks: hax.NamedArray | None
    spec: AttentionSpec = eqx.field(static=True)
    joined: Joined | None = None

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

        def qk_norm(*head_axes: hax.Axis) -> Norm | None:
            if spec.qk_norm is None:
                return None
            return Norm.of(norm, (*head_axes, size) if spec.qk_norm == "whole" else size)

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

    def __call__(
        self, x: hax.NamedArray, rotary: RotaryTable | None, attend: Attend
    ) -> hax.NamedArray:
        projected = _project(self, x, "q_proj", "k_proj", "v_proj")
        q, k, v = (_kept(_tokens_first(output), Keep.PROJECTIONS) for output in projected)
        gate = None
        if self.spec.gated:
            gate = q["head_size", self.spec.head_dim :]
            q = q["head_size", : self.spec.head_dim]
        if self.joined is not None and self.spec.qk_norm == "head":
            q, k = self._norm_at_once(q, k, v)
        elif self.q_norm is not None and self.k_norm is not None:
            q = self.q_norm(q).rearrange(q.axes)
            k = self.k_norm(k).rearrange(k.axes)
        if rotary is None:
            q = scaled(q, self.spec.scale)
        else:
            q = rotary.rotate(q, self.spec.scale)
            k = rotary.rotate(k)
        sinks = None if self.sinks is None else self.sinks.array.astype(jnp.float32)
        attended = hax.named(attend(q.array, k.array, v.array, sinks).astype(x.dtype), q.axes)
        if gate is not None:
            attended *= hax.nn.sigmoid(gate)
        return self.o_proj(attended.flatten_axes(("kv_head", "q_heads_per_group"), "heads"))

    def _norm_at_once(
        self, q: hax.NamedArray, k: hax.NamedArray, v: hax.NamedArray
    ) -> tuple[hax.NamedArray, hax.NamedArray]:
        """Norms queries and keys in one launch, over all heads as they left a joined projection."""
        assert self.q_norm is not None and self.k_norm is not None
        group = "q_heads_per_group"
        queries = q.axis_size(group)
        together = jnp.concatenate([q.array, k.array[..., None, :], v.array[..., None, :]], -2)
        heads = hax.named(together, q.axis_names)
        is_query = hax.arange(heads.resolve_axis(group)) < queries
        normed = hax.where(is_query, self.q_norm(heads), self.k_norm(heads)).rearrange(heads.axes)
        return normed[group, :queries], normed[group, queries]


class Parameters(eqx.Module):
    """A weight and a bias that the parent module applies itself. LoRA does not adapt them."""

    weight: hax.NamedArray
    bias: hax.NamedArray | None
    weight_scale: hax.NamedArray | None = None
    """Each output's scale, if the weight is in 8 bits."""

    @staticmethod
    def init(*axes: hax.Axis, key: PRNGKeyArray, bias: bool = False) -> "Parameters":
        """Initialises the weight as a linear layer's, with its inputs along the last axis."""
        weight = hax.random.truncated_normal(key, axes, -3, 3) / math.sqrt(axes[-1].size)
        return Parameters(weight, hax.zeros(axes[:-1]) if bias else None)


class GatedDelta(eqx.Module):
    """The projections, gates and norm around the gated delta rule's kernel.

    Levanter's layer has the tensors of Qwen3-Next, and lets state cross between packed sequences.
    """

    in_proj_qkv: hax.nn.Linear
    in_proj_z: hax.nn.Linear
    in_proj_b: hax.nn.Linear
    in_proj_a: hax.nn.Linear
    out_proj: hax.nn.Linear
    conv1d: Parameters
    A_log: hax.NamedArray
    dt_bias: hax.NamedArray
    norm: Norm
    spec: DeltaSpec = eqx.field(static=True)
    joined: Joined | None = None

    @staticmethod
    def init(spec: DeltaSpec, norm: NormSpec, embed: hax.Axis, key: PRNGKeyArray) -> "GatedDelta":
        channels = spec.key_heads * spec.channels
        values = hax.Axis("delta", spec.value_heads * spec.value_dim)
        head = hax.Axis("value_head", spec.value_heads)
        keys = iter(jax.random.split(key, 6))

        def projection(size: int) -> hax.nn.Linear:
            outputs = hax.Axis("delta", size)
            return hax.nn.Linear.init(embed, outputs, key=next(keys), use_bias=False)

        filters = hax.make_axes(channel=channels, input=1, tap=spec.taps)
        return GatedDelta(
            in_proj_qkv=projection(channels),
            in_proj_z=projection(values.size),
            in_proj_b=projection(head.size),
            in_proj_a=projection(head.size),
            out_proj=hax.nn.Linear.init(values, embed, key=next(keys), use_bias=False),
            conv1d=Parameters.init(*filters, key=next(keys)),
            A_log=hax.zeros(head),
            dt_bias=hax.zeros(head),
            # This norm multiplies by its weight alone, even where the model's others add one to it.
            norm=Norm.of(NormSpec(eps=norm.eps), hax.Axis("value_size", spec.value_dim)),
            spec=spec,
        )

    def __call__(self, x: hax.NamedArray, delta: Delta) -> hax.NamedArray:
        def by_head(values: Array) -> Float32[Array, "row token key_head group"]:
            return values.reshape(*values.shape[:2], self.spec.key_heads, self.spec.group)

        projected = _project(self, x, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        qkv, z, b, a = (_kept(_tokens_first(out).array, Keep.PROJECTIONS) for out in projected)
        step = jax.nn.softplus(a.astype(jnp.float32) + self.dt_bias.array)
        log_decay = -jnp.exp(self.A_log.array.astype(jnp.float32)) * step
        beta = jax.nn.sigmoid(b.astype(jnp.float32))
        q, k, v = self._split(qkv)
        taps = self._split(self.conv1d.weight.array[:, 0].T)
        filters = DeltaFilters(*(jnp.moveaxis(part, 0, -1) for part in taps))
        mixed = delta(DeltaInputs(q, k, v, by_head(log_decay), by_head(beta)), filters)

        axes = (*TOKEN_AXES, "key_head", "group", "value_size")
        normed = self.norm(hax.named(mixed.astype(x.dtype), axes)).rearrange(axes).array
        gate = jax.nn.silu(z.astype(jnp.float32))
        gated = (normed.reshape(gate.shape) * gate).astype(x.dtype)
        return self.out_proj(hax.named(gated, (*TOKEN_AXES, "delta")))

    def _split(self, channels: Float[Array, "*batch channel"]) -> tuple[Array, Array, Array]:
        """Splits the convolution's channels into queries, keys and values, each by key head."""
        spec = self.spec
        keys = spec.key_heads * spec.key_dim
        q, k, v = jnp.split(channels, [keys, 2 * keys], -1)
        heads = (*channels.shape[:-1], spec.key_heads)
        return q.reshape(*heads, -1), k.reshape(*heads, -1), v.reshape(*heads, spec.group, -1)


class GatedMlp(eqx.Module):
    """Computes `down(activation(gate(x)) * up(x))`."""

    gate_proj: hax.nn.Linear
    up_proj: hax.nn.Linear
    down_proj: hax.nn.Linear
    activation: str = eqx.field(static=True)
    joined: Joined | None = None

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
        gate, up = _project(self, x, "gate_proj", "up_proj")
        inner = activate(_kept(gate, Keep.GATE)) * _kept(up, Keep.MATMULS)
        return _kept(self.down_proj(inner), Keep.MATMULS)


class RoutedMlps(eqx.Module):
    """The weights of a layer's routed experts, stacked along an "expert" axis."""

    gate_proj: Parameters
    up_proj: Parameters
    down_proj: Parameters

    @property
    def weights(self) -> ExpertWeights:
        def plain(projection: Parameters) -> ExpertLinear:
            bias = None if projection.bias is None else read(projection.bias.array)
            scale = None if projection.weight_scale is None else projection.weight_scale.array
            return ExpertLinear(projection.weight.array, bias, scale)

        return ExpertWeights(plain(self.gate_proj), plain(self.up_proj), plain(self.down_proj))


class MoE(eqx.Module):
    """A mixture of experts: a router, its routed experts, and perhaps a shared one."""

    router: Parameters
    experts: RoutedMlps
    shared_expert: GatedMlp | None
    shared_expert_gate: Parameters | None
    spec: ExpertsSpec = eqx.field(static=True)

    @staticmethod
    def init(spec: ExpertsSpec, embed: hax.Axis, key: PRNGKeyArray) -> "MoE":
        expert, mlp, route = hax.make_axes(expert=spec.count, mlp=spec.width, route=spec.count)
        keys = iter(jax.random.split(key, 6))

        def parameters(*axes: hax.Axis, bias: bool = spec.bias) -> Parameters:
            return Parameters.init(*axes, key=next(keys), bias=bias)

        return MoE(
            router=parameters(route, embed),
            experts=RoutedMlps(
                gate_proj=parameters(expert, mlp, embed),
                up_proj=parameters(expert, mlp, embed),
                down_proj=parameters(expert, embed, mlp),
            ),
            shared_expert=GatedMlp.init(spec.shared, embed, next(keys)) if spec.shared else None,
            shared_expert_gate=parameters(route.resize(1), embed, bias=False)
            if spec.shared
            else None,
            spec=spec,
        )

    def __call__(
        self,
        x: hax.NamedArray,
        forced: Int[Array, "row token choice"] | None,
        real: Bool[Array, "row token"] | None,
        apply_experts: ApplyExperts,
        mesh: AnyMesh,
    ) -> tuple[hax.NamedArray, ExpertIds]:
        """Returns the output, and the router's own choices, whether or not they were followed.

        A token goes to the `forced` experts, except where those are negative. It goes to no routed
        expert unless it is `real`.
        """
        x = _tokens_first(x)
        scores = _kept(_router_scores(self.router, x.array), Keep.ATTENTION)
        own = _kept(_highest(jax.lax.stop_gradient(scores), self.spec.chosen, mesh), Keep.ATTENTION)
        used = own if forced is None else jnp.where(forced < 0, own, forced.astype(own.dtype))
        shares = self._shares(scores, used)
        if real is not None:
            used = jnp.where(real[..., None], used, -1)
        activate = _ExpertActivation(self.spec)
        output = apply_experts(x.array, used, shares, self.experts.weights, activate)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            gate = jax.nn.sigmoid(_router_scores(self.shared_expert_gate, x.array))
            output += gate * _tokens_first(self.shared_expert(x)).array
        return hax.named(output.astype(x.dtype), x.axes), own

    def _shares(
        self, scores: Float32[Array, "row token expert"], used: ExpertIds
    ) -> RoutingWeights:
        """Returns the weight of each used expert in its token's output."""

        def select(values: Array) -> RoutingWeights:
            # A sum and not a gather, whose gradient would be a scatter, which is slow on TPUs.
            is_used = used[..., None] == jnp.arange(self.spec.count)
            return jnp.where(is_used, values[..., None, :], 0).sum(-1)

        if self.spec.normalised:
            return jax.nn.softmax(select(scores))
        return select(jax.nn.softmax(scores))


def _router_scores(router: Parameters, x: Hidden) -> Float32[Array, "row token route"]:
    scores = jnp.einsum(
        "rte,ne->rtn",
        _rounded(x),
        _rounded(router.weight.array),
        preferred_element_type=jnp.float32,
    )
    return scores if router.bias is None else scores + _rounded(router.bias.array)


def _highest(scores: Float32[Array, "row token expert"], count: int, mesh: AnyMesh) -> ExpertIds:
    """Has each chip choose for its own rows. Under tensor parallelism, XLA would gather all."""

    def choose(scores: Array) -> Array:
        return jax.lax.top_k(scores, count)[1]

    if mesh.size == 1:
        return choose(scores)
    return jax.shard_map(choose, mesh=mesh, in_specs=P(ROWS), out_specs=P(ROWS))(scores)


def _rounded(array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Forces the rounding to the array's own type.

    XLA may skip a cast, and the learner would then route by digits that the sampler lacks.
    """
    if array.dtype == jnp.float32:
        return array
    kind = jnp.finfo(array.dtype)
    return jax.lax.reduce_precision(array, kind.nexp, kind.nmant)


@dataclass(frozen=True)
class _ExpertActivation:
    """Joins an expert's gate and up projections. It is a class so that equal ones hash alike."""

    spec: ExpertsSpec

    def __call__(self, gate: Array, up: Array) -> Array:
        clamp = self.spec.clamp
        if clamp is None:
            return ActivationFunctionEnum(self.spec.activation).to_jax_fn()(gate) * up
        gate = jnp.minimum(gate, clamp.limit)
        up = jnp.clip(up, -clamp.limit, clamp.limit)
        return gate * jax.nn.sigmoid(clamp.slope * gate) * (up + 1)


def _normed(norm: Norm | None, x: hax.NamedArray) -> hax.NamedArray:
    return x if norm is None else norm(x)


def scaled(x: hax.NamedArray, factor: float) -> hax.NamedArray:
    """Multiplies in float32, since rounding the factor to bfloat16 would bias every value alike."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


def _tokens_first(x: hax.NamedArray) -> hax.NamedArray:
    return x.rearrange((*TOKEN_AXES, ...))


def is_linear(node: object) -> bool:
    return isinstance(node, hax.nn.Linear)


def _kept[Result](result: Result, level: Keep) -> Result:
    """Marks a result that the backward pass does not recompute at this level and above."""
    return checkpoint_name(result, level.name)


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
