"""The model families, one file each. Nothing outside this package knows one by name."""

from slicerl.model.families import llama, mistral, qwen2, qwen3
from slicerl.model.families.family import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "mistral": mistral.FAMILY,
}
"""By the `model_type` of config.json."""
