"""A layer's mixture of experts: its router, its routed experts and its shared one."""

from collections.abc import Callable
from dataclasses import dataclass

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
from slicerl.model.layers.hidden import kept, tokens_first
from slicerl.model.layers.mlp import GatedMlp
from slicerl.model.layers.projections import AdaptedParameters, Parameters
from slicerl.model.spec import ExpertsSpec

type ApplyExperts = Callable[[Hidden, ExpertIds, RoutingWeights, ExpertWeights, Activate], Hidden]


class RoutedMlps(eqx.Module):
    """The weights of a layer's routed experts, stacked along an "expert" axis."""

    gate_proj: Parameters | AdaptedParameters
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
        x = tokens_first(x)
        scores = kept(_router_scores(self.router, x.array), Keep.ATTENTION)
        own = kept(_highest(jax.lax.stop_gradient(scores), self.spec.chosen, mesh), Keep.ATTENTION)
        used = own if forced is None else jnp.where(forced < 0, own, forced.astype(own.dtype))
        shares = self._shares(scores, used)
        if real is not None:
            used = jnp.where(real[..., None], used, -1)
        activate = _ExpertActivation(self.spec)
        output = apply_experts(x.array, used, shares, self.experts.weights, activate)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            gate = jax.nn.sigmoid(_router_scores(self.shared_expert_gate, x.array))
            output += gate * tokens_first(self.shared_expert(x)).array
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
