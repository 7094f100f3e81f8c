"""The job whose costs `tpu_costs.py` counts, and how it finds arrays in a compiled program."""

import dataclasses
import re

from slicerl.config import settings
from slicerl.model.architecture import Architecture
from slicerl.weights.source import ModelSource
from slicerl.worker.job import Job

PROMPT, REPLY = 512, 1536
LLAMA = Architecture.from_config(
    {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }
)
LAYERS = len(LLAMA.layers)
HEAD = LLAMA.vocab_size * LLAMA.hidden
ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\](\{[^}]*\})?")


def job_with(layers: int) -> Job:
    values = {
        "max_prompt_tokens": PROMPT,
        "max_new_tokens": REPLY,
        "prompts_per_step": 64,
        "group_size": 8,
    }
    config = settings.build({f"sampling.{name}": value for name, value in values.items()})
    source = ModelSource(
        "llama", None, {}, dataclasses.replace(LLAMA, layers=LLAMA.layers[:layers]), "", ()
    )
    return Job(config, source, None, (0,), LLAMA.vocab_size, 1)
