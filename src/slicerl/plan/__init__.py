"""`slicerl plan`: whether a run fits its TPU slices, found out with no TPU."""
