import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import SingleDeviceSharding

from slicerl.kernels.cpu.accumulation import BufferReusingJit


def test_calls_of_one_shape_share_memory_and_none_sees_what_the_last_one_left():
    def function(total, x):
        squares = x[:, None] * x
        return total + squares.sum(), [squares]

    compiled = BufferReusingJit(function, SingleDeviceSharding(jax.devices()[0]), options={})
    total, addresses = jnp.zeros(()), []
    for x in np.ones(64), np.full(64, 2), np.full(64, 3), np.ones(100), np.ones(64):
        total = compiled(total, x.astype(np.float32))
        addresses.append(compiled._buffers[0].unsafe_buffer_pointer())
    assert total == 64**2 + 128**2 + 192**2 + 100**2 + 64**2
    assert addresses[0] == addresses[1] == addresses[2]
