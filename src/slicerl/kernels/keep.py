"""`Keep`: how much of the forward pass the learner keeps for the backward pass.

This module imports no JAX. The kernels and the memory estimates both read it, so they agree.
"""

import enum


class Keep(enum.IntEnum):
    """A level keeps what it names and all that the lower levels keep. The rest is recomputed.

    A result joins a level with `checkpoint_name(result, level.name)`. Norms, rotations and
    activation functions are always recomputed, which costs about as much as reading them back.
    """

    INPUTS = 0
    """Each layer's input."""
    ATTENTION = 1
    """What attention's kernel returns, the routing, and norms' factors."""
    PROJECTIONS = 2
    """The results of the delta rule, and of the linear layers around it and around attention."""
    GATE = 3
    """The result of each MLP's gate projection."""
    MATMULS = 4
    """Those of its up and down projections. No matmul of a layer is recomputed."""
    LOGITS = 5
    """The head's logits."""
