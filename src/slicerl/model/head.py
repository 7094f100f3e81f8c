"""From the head's products to the policy's logits. Sampler and learner share it, so they agree."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from slicerl.kernels.softmax import EXCLUDED


@dataclass(frozen=True)
class PolicyLogits:
    """A `ToLogits`. Ids from `real_tokens` on are the model's padding, and have no probability."""

    temperature: float | Float32[Array, "slot 1"]
    real_tokens: int
    vocab_size: int

    def __call__(
        self, products: Float32[Array, "... id"], ids: Int[Array, " id"]
    ) -> Float32[Array, "... id"]:
        logits = products / self.temperature
        if self.real_tokens >= self.vocab_size:
            return logits
        return jnp.where(ids < self.real_tokens, logits, EXCLUDED)
