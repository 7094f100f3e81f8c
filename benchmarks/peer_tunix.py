"""Times Tunix's GRPO step on a workload. `speed.py` runs it with a Python that has Tunix.

Tunix 0.1.8 rotates by a base of 1e6 whatever the config says. That changes SmolLM2's replies,
but not their cost.
"""

import argparse
import json
import resource
import statistics
import time
from itertools import pairwise
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import optax
import transformers
import tunix
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from workloads import MODEL, WORKLOADS, Workload


def load(mesh: jax.sharding.Mesh) -> llama.Llama3:
    given = transformers.AutoConfig.from_pretrained(MODEL)
    config = llama.ModelConfig(
        num_layers=given.num_hidden_layers,
        vocab_size=given.vocab_size,
        embed_dim=given.hidden_size,
        hidden_dim=given.intermediate_size,
        num_heads=given.num_attention_heads,
        head_dim=given.head_dim,
        num_kv_heads=given.num_key_value_heads,
        rope_theta=given.rope_parameters["rope_theta"],
        norm_eps=given.rms_norm_eps,
        weight_tying=given.tie_word_embeddings,
    )
    folder = Path(huggingface_hub.hf_hub_download(MODEL, "model.safetensors")).parent
    return create_model_from_safe_tensors(str(folder), config, mesh, jax.numpy.float32)


def grpo(workload: Workload, gsm8k: Path, repeats: int) -> dict[str, float | str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompts = tokenizer.apply_chat_template(
        workload.conversations(gsm8k), add_generation_prompt=True, tokenize=False
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(1, 1), ("fsdp", "tp"))
    steps = repeats + 2  # The first two compile.
    config = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys(
            (tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT), mesh
        ),
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adamw(1e-6),
            eval_every_n_steps=steps + 1,
            max_steps=steps,
            mini_batch_size=workload.prompts,
            train_micro_batch_size=1,
            rollout_micro_batch_size=workload.prompts,
            compute_logps_micro_batch_size=workload.prompts,
        ),
        rollout_config=tunix.RolloutConfig(
            max_tokens_to_generate=workload.new_tokens,
            max_prompt_length=(longest := max(map(len, tokenizer(prompts)["input_ids"]))),
            kv_cache_size=longest + workload.new_tokens + 1,
            temperature=1.0,
            eos_tokens=[len(tokenizer)],  # No such token, so replies have their full length.
        ),
    )
    marks = []

    def length(completions: list[str], **_: object) -> list[int]:
        """The reward function. It is called once a step, so it also marks the steps' times."""
        marks.append(time.perf_counter())
        return list(map(len, completions))

    with mesh:
        cluster = tunix.RLCluster(actor=load(mesh), tokenizer=tokenizer, cluster_config=config)
        learner = tunix.GRPOLearner(
            cluster, tunix.GRPOConfig(num_generations=workload.samples, beta=0.0), length
        )
        learner.train([{"prompts": np.array(prompts)}] * steps)
    assert len(marks) == steps
    return {
        "step_seconds": statistics.median_low(
            later - earlier for earlier, later in pairwise(marks[1:])
        ),
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "version": tunix.__version__,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("repeats", type=int)
    given = parser.parse_args()
    print("\n" + json.dumps(grpo(WORKLOADS[given.workload], given.gsm8k, given.repeats)))
