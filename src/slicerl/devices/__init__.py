"""Accelerators: what a host has, how JAX is started on them, and how a mesh is laid over them."""
