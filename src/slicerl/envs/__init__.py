"""Environments: their protocol, and the datasets, graders and tasks that come with slicerl."""
