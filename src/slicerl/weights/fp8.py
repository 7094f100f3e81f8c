"""Widens matrices that are stored in block-scaled FP8, as DeepSeek and Qwen publish them.

Beside such a matrix is a smaller one, named with `_scale_inv`, which has a factor for each block of
its rows and columns. The last blocks may be short. A stack of experts has a stack of factors.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np

from slicerl.model.spec import Shapes
from slicerl.types import Box
from slicerl.weights.tensor_file import LazyTensor, ModelTensor, StoredTensor

type Block = tuple[int, int]

_SCALES = "_scale_inv"


def scale_shapes(shapes: Shapes, block: Block) -> Shapes:
    """Returns the shape that each tensor of factors among these must have."""
    wanted = {}
    for name, shape in shapes.items():
        if name + _SCALES in shapes and len(shape) > 1:
            blocks = (math.ceil(size / side) for size, side in zip(shape[-2:], block, strict=True))
            wanted[name + _SCALES] = (*shape[:-2], *blocks)
    return wanted


def widened(tensors: Mapping[str, StoredTensor], block: Block) -> dict[str, ModelTensor]:
    """Returns the tensors with each matrix that has factors in float32, and without the factors."""
    result: dict[str, ModelTensor] = dict(tensors)
    for name in scale_shapes({name: tensor.shape for name, tensor in tensors.items()}, block):
        matrix = name.removesuffix(_SCALES)
        read = functools.partial(_read, tensors[matrix], result.pop(name), block)
        result[matrix] = LazyTensor(np.dtype(np.float32), tensors[matrix].shape, read)
    return result


def _read(matrix: StoredTensor, scales: ModelTensor, block: Block, box: Box) -> np.ndarray:
    *experts, rows, columns = (slice(*side) for side in box)
    first = rows.start // block[0]
    factors = scales[*experts, first : math.ceil(rows.stop / block[0])].astype(np.float32)
    factors = factors.take(np.arange(rows.start, rows.stop) // block[0] - first, -2)
    values = matrix[*experts, rows, columns].astype(np.float32)
    values *= factors.take(np.arange(columns.start, columns.stop) // block[1], -1)
    return values
