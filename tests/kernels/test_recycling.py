import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import SingleDeviceSharding

from slicerl.kernels.cpu.recycling import Recycling


def test_calls_of_one_shape_share_memory_and_none_sees_what_the_last_one_left():
    def function(total, x):
        squares = x[:, None] * x
        return total + squares.sum(), [squares]

    recycling = Recycling(function, SingleDeviceSharding(jax.devices()[0]), options={})
    total, places = jnp.zeros(()), []
    for x in np.ones(64), np.full(64, 2), np.full(64, 3), np.ones(100), np.ones(64):
        total = recycling(total, x.astype(np.float32))
        places.append(recycling._spent[0].unsafe_buffer_pointer())
    assert total == 64**2 + 128**2 + 192**2 + 100**2 + 64**2
    assert places[0] == places[1] == places[2]
