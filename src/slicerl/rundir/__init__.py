"""The run directory: its files, its history, and the claim of the run that owns it."""
