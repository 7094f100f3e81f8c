"""The engine that samples replies, and its scheduler."""
