"""Moved to `sizes`."""

from slicerl.learner.sizes import PLAIN as PLAIN
from slicerl.learner.sizes import recorded_choices as recorded_choices
