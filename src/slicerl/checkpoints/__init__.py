"""Saving, verifying, keeping, resuming and exporting checkpoints."""
