"""Converts conversations to token ids, and sampled replies back to text and tool calls."""
