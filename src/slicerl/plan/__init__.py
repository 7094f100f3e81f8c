"""`slicerl plan`, which finds out whether a run fits its TPU slices, on a host that has no TPU."""
