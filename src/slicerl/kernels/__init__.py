"""All that depends on the kind of device. `choice.choose` gives a worker's one `Kernels` value.

`shapes` imports no JAX, so that the driver can size a run without it.
"""
