"""The stored run."""
