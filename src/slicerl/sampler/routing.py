from slicerl.sampler.requests import join_routing as joined  # noqa: F401
