"""Presets, advantages and losses, as pure functions."""
