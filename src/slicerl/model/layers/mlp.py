"""A layer's MLP.

Levanter's own `LlamaMlp` is not used, because importing its module loads Levanter's trainer.
"""

import equinox as eqx
import haliax as hax
import jax
from jaxtyping import PRNGKeyArray
from levanter.utils.activation import ActivationFunctionEnum

from slicerl.kernels.keep import Keep
from slicerl.model.layers.hidden import kept
from slicerl.model.layers.projections import Joined, project
from slicerl.model.spec import MlpSpec


class Mlp(eqx.Module):
    """Computes `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` with no gate."""

    gate_proj: hax.nn.Linear | None
    up_proj: hax.nn.Linear
    down_proj: hax.nn.Linear
    spec: MlpSpec = eqx.field(static=True)
    joined: Joined | None = None

    @staticmethod
    def init(spec: MlpSpec, embed: hax.Axis, key: PRNGKeyArray) -> "Mlp":
        mlp = hax.Axis("mlp", spec.width)
        gate_key, up_key, down_key = jax.random.split(key, 3)
        gate = hax.nn.Linear.init(embed, mlp, key=gate_key, use_bias=spec.bias)
        return Mlp(
            gate_proj=gate if spec.gated else None,
            up_proj=hax.nn.Linear.init(embed, mlp, key=up_key, use_bias=spec.bias),
            down_proj=hax.nn.Linear.init(mlp, embed, key=down_key, use_bias=spec.bias),
            spec=spec,
        )

    def __call__(self, x: hax.NamedArray) -> hax.NamedArray:
        activate = ActivationFunctionEnum(self.spec.activation).to_fn()
        if self.spec.gated:
            gate, up = project(self, x, "gate_proj", "up_proj")
            inner = activate(kept(gate, Keep.GATE)) * kept(up, Keep.MATMULS)
        else:
            inner = activate(kept(self.up_proj(x), Keep.MATMULS))
        return kept(self.down_proj(inner), Keep.MATMULS)
