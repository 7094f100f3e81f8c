"""Holds the kernels against the plain ones on a real chip, times them, and tunes their blocks."""
