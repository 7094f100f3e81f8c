import json

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np

from slicerl.model.architecture import Architecture
from slicerl.model.layers import RotaryTable
from tests import tiny


def test_a_bfloat16_head_is_turned_by_the_true_angles_at_far_positions():
    """Sampler and learner both rotate through `RotaryTable`."""
    config = json.loads(tiny.make_files("llama")["config.json"])
    config |= {"head_dim": 128, "rope_theta": 1e6, "max_position_embeddings": 32768}
    rope = Architecture.from_config(config).attention.rope
    positions = np.int32([4095, 32767])
    first_half = jnp.tile(jnp.arange(128) < 64, (2, 1)).astype(jnp.bfloat16)

    @jax.jit
    def rotated(positions, x):
        table = RotaryTable.at(rope, hax.named(positions, ["position"]))
        return table.rotate(hax.named(x, ["position", "head_size"])).array

    angles = positions[:, None] * 1e6 ** (-np.arange(64) / 64)
    found = rotated(positions, first_half)
    assert found.dtype == jnp.bfloat16
    expected = np.concatenate([np.cos(angles), np.sin(angles)], 1)
    np.testing.assert_allclose(np.float32(found), expected, atol=0.01, rtol=0)
