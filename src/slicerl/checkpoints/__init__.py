"""Saving, verifying, keeping, resuming, exporting and loading checkpoints."""
