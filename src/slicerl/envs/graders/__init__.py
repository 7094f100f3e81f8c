"""The built-in graders. These four names are part of the public API."""

from slicerl.envs.graders.builtin import exact_match, regex, weighted_sum
from slicerl.envs.graders.maths import math_answer

__all__ = ["exact_match", "math_answer", "regex", "weighted_sum"]
