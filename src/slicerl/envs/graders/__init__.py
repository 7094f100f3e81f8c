"""The built-in graders. These names are public."""

from slicerl.envs.graders.builtin import (
    Regex,
    WeightedSum,
    exact_match,
    regex,
    score_reply,
    weighted_sum,
)
from slicerl.envs.graders.maths import math_answer

__all__ = [
    "Regex",
    "WeightedSum",
    "exact_match",
    "math_answer",
    "regex",
    "score_reply",
    "weighted_sum",
]
