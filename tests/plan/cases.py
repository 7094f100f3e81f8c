"""Models to plan for, and what is expected of their programs."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from slicerl.plan.planner import make_plan
from slicerl.preflight.check import job_from_config_json

needs_libtpu = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None, reason="libtpu is not installed"
)
EXPERIMENTS = Path(__file__).parents[2] / "experiments"
COMPILER = json.loads((Path(__file__).parent / "compiled.json").read_text())
FLASH = ["flash_backward", "flash_forward"]
FOR_CACHE = ["paged_attention", "paged_write"]


def shapes(vocab, hidden, mlp, layers, heads, kv_heads, **more):
    names = (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
    )
    sizes = dict(zip(names, (vocab, hidden, mlp, layers, heads), strict=True))
    return sizes | {"num_key_value_heads": kv_heads, "max_position_embeddings": 2**20, **more}


ODD_HEADS_OF_64 = shapes(1001, 192, 256, 2, 9, 3, head_dim=64)
HEADS_OF_128 = shapes(1536, 256, 512, 1, 4, 2, head_dim=128)
LLAMA_8B = shapes(128256, 4096, 14336, 32, 32, 8)
LLAMA_70B = shapes(128256, 8192, 28672, 80, 64, 8)
QWEN3_1_7B = shapes(151936, 2048, 6144, 28, 16, 8, model_type="qwen3", tie_word_embeddings=True)
QWEN3_8B = shapes(151936, 4096, 12288, 36, 32, 8, model_type="qwen3", head_dim=128)
QWEN3_32B = shapes(151936, 5120, 25600, 64, 64, 8, model_type="qwen3", head_dim=128)


def plan(given):
    """Does what `slicerl plan` does with these settings."""
    return make_plan(job_from_config_json(given))


def sequences_of(tokens, **learner):
    return {
        "sampling.prompts_per_step": 64,
        "sampling.group_size": 16,
        "sampling.max_prompt_tokens": 512,
        "sampling.max_new_tokens": tokens - 512,
        **{f"learner.{name}": value for name, value in learner.items()},
    }


def results(text, operations):
    """The shapes of what the operations make."""
    found = re.findall(rf"= \(?\w+\[([\d,]+)\]\S* (?:[^=]* )?(?:{operations})\(", text)
    return [tuple(map(int, shape.split(","))) for shape in found]
