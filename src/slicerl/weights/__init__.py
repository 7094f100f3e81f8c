"""Weights as pieces: in a model's files, in a checkpoint and on their way to a worker."""
