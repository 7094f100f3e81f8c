"""The width of a TPU's vectors."""

LANES = 128
"""A TPU pads an array's last axis to a multiple of this."""
