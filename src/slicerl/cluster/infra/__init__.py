"""Writes the file that describes a cluster for an experiment's slices, for `slicerl infra`."""
