"""Direct preference optimisation: a pair of replies, and its loss as a pure function.

A reply's implicit reward is `beta` times its log-prob less the reference model's. A pair's margin
is the chosen reply's reward less the rejected one's, and its loss is `-log sigmoid(margin)`.
"""

from dataclasses import dataclass

import numpy as np

from slicerl.types import Demonstration, Example, Message


@dataclass(frozen=True, kw_only=True)
class Pair(Demonstration):
    """Two replies to one prompt. `conversation` ends with the chosen one."""

    rejected: list[Message]
    """The conversation that ends with the rejected reply."""
    chosen_examples: int
    """How many of the `examples` are the chosen reply's. The rejected one's follow."""

    @property
    def sides(self) -> list[tuple[list[Message], tuple[Example, ...]]]:
        """The conversation and the examples of the chosen reply, and then of the rejected one."""
        chosen = self.conversation, self.examples[: self.chosen_examples]
        return [chosen, (self.rejected, self.examples[self.chosen_examples :])]


@dataclass(frozen=True)
class PairScores:
    """The summed log-probs of some pairs' replies. Each array is [pair, chosen or rejected]."""

    policy: np.ndarray
    reference: np.ndarray
    beta: float

    @property
    def rewards(self) -> np.ndarray:
        return self.beta * (self.policy - self.reference)

    @property
    def margins(self) -> np.ndarray:
        return self.rewards[:, 0] - self.rewards[:, 1]

    @property
    def slopes(self) -> np.ndarray:
        """How fast each pair's loss falls with the chosen log-prob, and rises with the other."""
        return self.beta * np.exp(-np.logaddexp(0, self.margins))

    def metrics(self) -> dict[str, np.ndarray]:
        """Returns each pair's loss, and what is logged beside it. As in TRL, a tie is wrong."""
        return {
            "loss": np.logaddexp(0, -self.margins),
            "margin": self.margins,
            "accuracy": (self.margins > 0).astype(float),
            "chosen_reward": self.rewards[:, 0],
            "rejected_reward": self.rewards[:, 1],
            "chosen_logprob": self.policy[:, 0],
            "rejected_logprob": self.policy[:, 1],
        }
