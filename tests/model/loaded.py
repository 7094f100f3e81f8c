"""Tiny models as an engine holds them, and torch's logits for them."""

import jax
import numpy as np

from slicerl.devices.hardware import MeshShape
from slicerl.devices.mesh import build_mesh
from slicerl.model.skeleton import Skeleton
from slicerl.weights import loading, pieces, shards
from tests import reference, tiny

REFERENCE = reference.load("logits")
MODELS = [*tiny.VARIANTS, *tiny.FAMILIES]


def torchs_logits(variant):
    if variant in tiny.VARIANTS:
        return REFERENCE[variant]
    return reference.load("families")[f"{variant}/logits"]


def load(job, shape, *, stacked=True, fsdp=True):
    mesh = build_mesh(jax.devices()[: np.prod(shape)], MeshShape(*shape))
    skeleton = Skeleton(job.architecture, stacked=stacked)
    targets = shards.abstract(skeleton.leaves.values(), mesh, np.dtype("float32"), fsdp=fsdp)
    return (
        mesh,
        skeleton,
        loading.load(pieces.from_model_files(job.source.tensors()), skeleton.leaves, targets),
    )
