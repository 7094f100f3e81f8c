"""Everything that depends on the kind of device. docs/kernels.md is the guide to this package.

A worker calls `choice.choose` once, and passes the resulting `Kernels` value to its model. There
are four such sets of kernels: the reference in `xla`, and one in each of `cpu`, `gpu` and `tpu`.
`interface` says what they compute. The other modules hold what several sets share.

This file and `shapes` import no JAX, so that the driver can size a run without it.
"""
