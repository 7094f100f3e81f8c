from slicerl.cluster.connection import private_ray  # noqa: F401
