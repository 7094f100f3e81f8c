"""Moved to `programs`."""

from slicerl.learner.programs import LearnerSpec as LearnerSpec
