"""A layer's mixture of experts: its router, its routed experts and its shared one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Float32, Int, PRNGKeyArray
from levanter.utils.activation import ActivationFunctionEnum

from slicerl.devices.mesh import ROWS, AnyMesh
from slicerl.kernels.accumulation import read
from slicerl.kernels.interface import (
    Activate,
    ExpertAdapter,
    ExpertIds,
    ExpertLinear,
    ExpertWeights,
    Hidden,
    RoutingWeights,
)
from slicerl.kernels.keep import Keep
from slicerl.model.layers.hidden import TOKEN_AXES, kept, normed, tokens_first
from slicerl.model.layers.mlp import Mlp
from slicerl.model.layers.projections import AdaptedParameters, Parameters
from slicerl.model.norm import Norm, unit_rms
from slicerl.model.spec import ExpertsSpec

type ApplyExperts = Callable[[Hidden, ExpertIds, RoutingWeights, ExpertWeights, Activate], Hidden]


class RoutedMlps(eqx.Module):
    """The weights of a layer's routed experts, stacked along an "expert" axis."""

    gate_proj: Parameters | AdaptedParameters | None
    up_proj: Parameters | AdaptedParameters
    down_proj: Parameters | AdaptedParameters

    @property
    def weights(self) -> ExpertWeights:
        def plain(projection: Parameters | AdaptedParameters) -> ExpertLinear:
            if isinstance(projection, AdaptedParameters):
                assert projection.wrapped is not None
                down, up = projection.lora_A.weight.array, projection.lora_B.weight.array
                adapter = ExpertAdapter(down, up, projection.scale)
                return plain(projection.wrapped)._replace(adapter=adapter)
            bias = None if projection.bias is None else read(projection.bias.array)
            scale = None if projection.weight_scale is None else projection.weight_scale.array
            return ExpertLinear(projection.weight.array, bias, scale)

        gate = plain(self.gate_proj) if self.gate_proj else None
        return ExpertWeights(gate, plain(self.up_proj), plain(self.down_proj))

    def map(self, change: Callable[[Any], Parameters | AdaptedParameters]) -> "RoutedMlps":
        """Returns the experts with each projection changed."""
        return RoutedMlps(*(one and change(one) for one in vars(self).values()))


class MoE(eqx.Module):
    """A mixture of experts: a router, its routed experts, and perhaps a shared one.

    `ExpertsSpec` says which of the other parts it has.
    """

    router: Parameters
    experts: RoutedMlps
    shared_expert: Mlp | None
    shared_expert_gate: Parameters | None
    selection_bias: hax.NamedArray | None
    to_latent: hax.nn.Linear | None
    from_latent: hax.nn.Linear | None
    router_scale: hax.NamedArray | None
    expert_scale: hax.NamedArray | None
    before_shared: Norm | None
    after_shared: Norm | None
    before_experts: Norm | None
    after_experts: Norm | None
    spec: ExpertsSpec = eqx.field(static=True)

    @staticmethod
    def init(spec: ExpertsSpec, embed: hax.Axis, key: PRNGKeyArray) -> "MoE":
        expert, mlp, route = hax.make_axes(expert=spec.count, mlp=spec.width, route=spec.count)
        inputs = embed.resize(spec.inputs(embed.size))
        latent = inputs.alias("latent")
        keys = iter(jax.random.split(key, 8))

        def parameters(*axes: hax.Axis, bias: bool = spec.bias) -> Parameters:
            return Parameters.init(*axes, key=next(keys), bias=bias)

        def projection(In: hax.Axis, Out: hax.Axis) -> hax.nn.Linear | None:
            linear = hax.nn.Linear.init(In, Out, key=next(keys), use_bias=False)
            return linear if spec.latent else None

        def norm() -> Norm | None:
            return Norm.of(spec.norm, embed) if spec.norm else None

        shared_gate = parameters(route.resize(1), embed, bias=False)
        return MoE(
            router=parameters(route, embed),
            experts=RoutedMlps(
                gate_proj=parameters(expert, mlp, inputs) if spec.gated else None,
                up_proj=parameters(expert, mlp, inputs),
                down_proj=parameters(expert, inputs, mlp),
            ),
            shared_expert=Mlp.init(spec.shared, embed, next(keys)) if spec.shared else None,
            shared_expert_gate=shared_gate if spec.shared_gate else None,
            selection_bias=hax.zeros(route) if spec.sigmoid else None,
            to_latent=projection(embed, latent),
            from_latent=projection(latent, embed),
            router_scale=hax.ones(embed) if spec.norm else None,
            expert_scale=hax.ones(route) if spec.norm else None,
            before_shared=norm(),
            after_shared=norm(),
            before_experts=norm(),
            after_experts=norm(),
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
        x = tokens_first(x)
        scores = kept(_router_scores(self.router, self._router_input(x)), Keep.ATTENTION)
        ranked = scores
        if self.selection_bias is not None:
            ranked = jax.nn.sigmoid(scores) + self.selection_bias.array
        own = kept(_highest(jax.lax.stop_gradient(ranked), self.spec, mesh), Keep.ATTENTION)
        used = own if forced is None else jnp.where(forced < 0, own, forced.astype(own.dtype))
        shares = self._shares(scores, used)
        if real is not None:
            used = jnp.where(real[..., None], used, -1)

        inputs = normed(self.before_experts, x)
        if self.to_latent is not None:
            inputs = kept(tokens_first(self.to_latent(inputs)), Keep.PROJECTIONS)
        activate = _ExpertActivation(self.spec)
        routed = apply_experts(inputs.array, used, shares, self.experts.weights, activate)
        output = hax.named(routed, inputs.axes)
        if self.from_latent is not None:
            output = self.from_latent(output.astype(x.dtype))
        output = normed(self.after_experts, output)
        if self.shared_expert is not None:
            shared = normed(self.after_shared, self.shared_expert(normed(self.before_shared, x)))
            if self.shared_expert_gate is not None:
                gate = jax.nn.sigmoid(_router_scores(self.shared_expert_gate, x.array))
                shared *= hax.named(gate[..., 0], TOKEN_AXES)
            output += shared
        return tokens_first(output).astype(x.dtype), own

    def _router_input(self, x: hax.NamedArray) -> Hidden:
        if self.spec.norm is None or self.router_scale is None:
            return x.array
        unit = unit_rms(x, ("embed",), self.spec.norm.eps).array
        return (unit * self.router_scale.array * unit.shape[-1] ** -0.5).astype(x.dtype)

    def _shares(
        self, scores: Float32[Array, "row token expert"], used: ExpertIds
    ) -> RoutingWeights:
        """Returns the weight of each used expert in its token's output."""

        def select(values: Array) -> RoutingWeights:
            # A sum and not a gather, whose gradient would be a scatter, which is slow on TPUs.
            is_used = used[..., None] == jnp.arange(self.spec.count)
            return jnp.where(is_used, values[..., None, :], 0).sum(-1)

        if sigmoid := self.spec.sigmoid:
            shares = jax.nn.sigmoid(select(scores))
            total = shares.sum(-1, keepdims=True) + 1e-20 if self.spec.normalised else 1
            return sigmoid.scale * shares / total
        if not self.spec.normalised:
            return select(jax.nn.softmax(scores))
        shares = jax.nn.softmax(select(scores))
        return shares if self.expert_scale is None else shares * select(self.expert_scale.array)


def _router_scores(router: Parameters, x: Hidden) -> Float32[Array, "row token route"]:
    scores = jnp.einsum(
        "rte,ne->rtn",
        _rounded(x),
        _rounded(router.weight.array),
        preferred_element_type=jnp.float32,
    )
    return scores if router.bias is None else scores + _rounded(router.bias.array)


def _highest(
    scores: Float32[Array, "row token expert"], spec: ExpertsSpec, mesh: AnyMesh
) -> ExpertIds:
    """Has each chip choose for its own rows. Under tensor parallelism, XLA would gather all."""

    def choose(scores: Array) -> Array:
        if (router := spec.sigmoid) and router.open_groups < router.groups:
            grouped = scores.reshape(*scores.shape[:2], router.groups, -1)
            best = jax.lax.top_k(grouped, 2)[0].sum(-1)
            better = (best[..., None, :] > best[..., None]).sum(-1, keepdims=True)
            scores = jnp.where(better < router.open_groups, grouped, -jnp.inf).reshape(scores.shape)
        return jax.lax.top_k(scores, spec.chosen)[1]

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

    def __call__(self, gate: Array | None, up: Array) -> Array:
        clamp = self.spec.clamp
        if clamp is None or gate is None:
            activate = ActivationFunctionEnum(self.spec.activation).to_jax_fn()
            return activate(up) if gate is None else activate(gate) * up
        gate = jnp.minimum(gate, clamp.limit)
        up = jnp.clip(up, -clamp.limit, clamp.limit)
        return gate * jax.nn.sigmoid(clamp.slope * gate) * (up + 1)
