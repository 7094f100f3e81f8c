"""A model's architecture, and the one walk through its layers."""
